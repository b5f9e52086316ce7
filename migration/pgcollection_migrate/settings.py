"""``[tool.pgcollection]`` in the nearest pyproject.toml."""

from __future__ import annotations

import dataclasses
import tomllib
from pathlib import Path
from typing import Any

from pgcollection_migrate.analysis.rules import Rule
from pgcollection_migrate.errors import UsageError

DEFAULT_ALLOWLIST = "pgcollection-allowlist.txt"
_KEYS: dict[str, type] = {
    "allowlist": str,
    "exclude": list,
    "ignore": list,
    "line-length": int,
    "respect-gitignore": bool,
    "strict": bool,
    "unsafe-fixes": bool,
}


@dataclasses.dataclass(frozen=True)
class Settings:
    #: The project's folder. Patterns are relative to it.
    root: Path
    allowlist: str = DEFAULT_ALLOWLIST
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    line_length: int | None = None
    respect_gitignore: bool = True
    strict: bool = False
    unsafe_fixes: bool = False

    def __post_init__(self) -> None:
        for code in self.ignore:
            find_rule(code)


def find_rule(code: str) -> Rule:
    for rule in Rule:
        if code.upper() == rule.value or code == rule.title:
            return rule
    raise UsageError(f"{code!r} is not a code; they are {', '.join(rule.value for rule in Rule)}")


def load(start: Path, config: Path | None = None) -> Settings:
    """Look from ``start`` upwards, as far as the top of its repository."""
    if config:
        return _settings(config.resolve(), _tools(config))
    found: list[Settings] = []
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if file.is_file():
            tools = _tools(file)
            if "pgcollection" in tools:
                return _settings(file, tools)
            found.append(_settings(file, tools))
        if (folder / ".git").exists():
            found.append(Settings(folder))
            break
    here = Path.cwd()
    return found[0] if found else Settings(here if start.is_relative_to(here) else start)


def _tools(file: Path) -> dict[str, Any]:
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {})
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{file}: {error}") from None
    return (
        {k: v for k, v in tools.items() if isinstance(v, dict)} if isinstance(tools, dict) else {}
    )


def _settings(file: Path, tools: dict[str, Any]) -> Settings:
    lengths = (tools.get(name, {}).get("line-length") for name in ("ruff", "black"))
    values: dict[str, Any] = {"line_length": next((n for n in lengths if type(n) is int), None)}
    for key, value in tools.get("pgcollection", {}).items():
        if key not in _KEYS:
            known = ", ".join(_KEYS)
            raise UsageError(f"{file}: [tool.pgcollection] has no key {key!r}; it takes {known}")
        items = value if isinstance(value, list) else []
        if type(value) is not _KEYS[key] or not all(isinstance(item, str) for item in items):
            kind = "list of strings" if _KEYS[key] is list else _KEYS[key].__name__
            raise UsageError(f"{file}: [tool.pgcollection] {key} must be a {kind}, not {value!r}")
        values[key.replace("-", "_")] = tuple(value) if isinstance(value, list) else value
    return Settings(file.parent, **values)

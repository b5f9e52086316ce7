"""``[tool.pgcollection]`` in the nearest pyproject.toml."""

from __future__ import annotations

import dataclasses
import functools
import tomllib
from pathlib import Path
from typing import Any

from pgcollection_migrate import releases
from pgcollection_migrate.errors import UsageError
from pgcollection_migrate.reasons import Assumption
from pgcollection_migrate.rules import find_rule

DEFAULT_ALLOWLIST = "pgcollection-allowlist.txt"
_KEYS: dict[str, type] = {
    "allowlist": str,
    "assume": list,
    "exclude": list,
    "ignore": list,
    "megatron-version": str,
    "respect-gitignore": bool,
    "strict": bool,
    "unsafe-fixes": bool,
}


@dataclasses.dataclass(frozen=True)
class MigrateSettings:
    #: The project's folder. Patterns are relative to it.
    root: Path
    allowlist: str = DEFAULT_ALLOWLIST
    assume: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    megatron_version: str | None = None
    respect_gitignore: bool = True
    strict: bool = False
    unsafe_fixes: bool = False

    def __post_init__(self) -> None:
        for code in self.ignore:
            find_rule(code)
        names = [item.value for item in Assumption]
        for name in set(self.assume).difference(names):
            raise UsageError(f"{name!r} is not an assumption; they are {', '.join(names)}")

    @property
    def assumed(self) -> frozenset[Assumption]:
        return frozenset(Assumption if self.unsafe_fixes else map(Assumption, self.assume))

    @functools.cached_property
    def releases(self) -> releases.Releases:
        return releases.choose(self.root, self.megatron_version)


def load(start: Path, config: Path | None = None) -> MigrateSettings:
    """Look from ``start`` upwards, as far as the top of its repository."""
    if config:
        return _settings(config.resolve(), _tools(config))
    found: list[MigrateSettings] = []
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if file.is_file():
            tools = _tools(file)
            if "pgcollection" in tools:
                return _settings(file, tools)
            found.append(_settings(file, tools))
        if (folder / ".git").exists():
            found.append(MigrateSettings(folder))
            break
    here = Path.cwd()
    return found[0] if found else MigrateSettings(here if start.is_relative_to(here) else start)


def _tools(file: Path) -> dict[str, Any]:
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {})
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{file}: {error}") from None
    return (
        {k: v for k, v in tools.items() if isinstance(v, dict)} if isinstance(tools, dict) else {}
    )


def _settings(file: Path, tools: dict[str, Any]) -> MigrateSettings:
    values: dict[str, Any] = {}
    for key, value in tools.get("pgcollection", {}).items():
        if key == "line-length":  # Stored settings may have it. The formatter wraps the lines.
            continue
        if key not in _KEYS:
            known = ", ".join(_KEYS)
            raise UsageError(f"{file}: [tool.pgcollection] has no key {key!r}; it takes {known}")
        items = value if isinstance(value, list) else []
        if type(value) is not _KEYS[key] or not all(isinstance(item, str) for item in items):
            kind = "list of strings" if _KEYS[key] is list else _KEYS[key].__name__
            raise UsageError(f"{file}: [tool.pgcollection] {key} must be a {kind}, not {value!r}")
        values[key.replace("-", "_")] = tuple(value) if isinstance(value, list) else value
    return MigrateSettings(file.parent, **values)

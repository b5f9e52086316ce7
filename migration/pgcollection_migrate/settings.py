"""``[tool.pgcollection]`` in the nearest pyproject.toml."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any

from pgcollection_migrate import releases
from pgcollection_migrate.errors import UsageError
from pgcollection_migrate.reasons import ASSUMPTIONS
from pgcollection_migrate.scanner import find_rule


@dataclasses.dataclass
class MigrateSettings:
    #: The project's folder. Patterns are relative to it.
    root: Path
    allowlist: str = "pgcollection-allowlist.txt"
    assume: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    megatron_version: str = ""
    respect_gitignore: bool = True
    strict: bool = False
    unsafe_fixes: bool = False

    def __post_init__(self) -> None:
        self.ignore = tuple(find_rule(code).code for code in self.ignore)
        for name in set(self.assume).difference(ASSUMPTIONS):
            raise UsageError(f"{name!r} is not an assumption; they are {', '.join(ASSUMPTIONS)}")
        self.assumed = frozenset(ASSUMPTIONS if self.unsafe_fixes else self.assume)
        self.releases = releases.choose(self.root, self.megatron_version)


def load(start: Path, config: Path | None, flags: dict[str, Any]) -> MigrateSettings:
    """Those of the project around ``start``, with the flags over them. A list grows by its flag."""
    file = config.resolve() if config else _root(start) / "pyproject.toml"
    table: dict[str, Any] = {}
    if config or file.is_file():
        table = _table(file) or {}
    table.pop("line-length", None)  # Stored settings may have it. The formatter wraps the lines.
    fields = {item.name.replace("_", "-"): item for item in dataclasses.fields(MigrateSettings)[1:]}
    for key in sorted(table.keys() - fields):
        known = ", ".join(fields)
        raise UsageError(f"{file}: [tool.pgcollection] has no key {key!r}; it takes {known}")
    values: dict[str, Any] = {}
    for key, field in fields.items():
        value, kind = table.get(key, field.default), type(field.default)
        if isinstance(value, list) and set(map(type, value)) <= {str}:
            value = tuple(value)
        if type(value) is not kind:
            wanted = "list of strings" if field.default == () else kind.__name__
            raise UsageError(f"{file}: [tool.pgcollection] {key} must be a {wanted}, not {value!r}")
        values[field.name] = value
        flag = flags.get(field.name)
        if isinstance(flag, list):
            values[field.name] += tuple(flag)
        elif flag is not None:
            values[field.name] = flag
    return MigrateSettings(file.parent, **values)


def _root(start: Path) -> Path:
    """The nearest folder with settings, up to the top of the repository; or else a project's."""
    roots = []
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if file.is_file():
            if _table(file) is not None:
                return folder
            roots.append(folder)
        if (folder / ".git").exists():
            roots.append(folder)
            break
    roots.append(Path.cwd() if start.is_relative_to(Path.cwd()) else start)
    return roots[0]


def _table(file: Path) -> dict[str, Any] | None:
    try:
        return dict(tomllib.loads(file.read_text(encoding="utf-8-sig"))["tool"]["pgcollection"])
    except KeyError:
        return None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{file}: {error}") from None

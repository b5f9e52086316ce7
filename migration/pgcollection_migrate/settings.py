"""``[tool.pgcollection]`` in the nearest pyproject.toml."""

import dataclasses
import functools
import tomllib
from pathlib import Path
from typing import Any

from pgcollection_migrate import releases
from pgcollection_migrate.errors import UsageError
from pgcollection_migrate.reasons import Assumption
from pgcollection_migrate.rules import find_rule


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
        for name in set(self.assume).difference(Assumption):
            raise UsageError(f"{name!r} is not an assumption; they are {', '.join(Assumption)}")

    @property
    def assumed(self) -> frozenset[Assumption]:
        return frozenset(Assumption if self.unsafe_fixes else map(Assumption, self.assume))

    @functools.cached_property
    def releases(self) -> releases.Releases:
        return releases.choose(self.root, self.megatron_version)


def load(start: Path, config: Path | None = None) -> MigrateSettings:
    """Look from ``start`` upwards, as far as the top of its repository."""
    if config:
        return _settings(config.resolve(), _table(config) or {})
    roots = []
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if file.is_file():
            if (table := _table(file)) is not None:
                return _settings(file, table)
            roots.append(folder)
        if (folder / ".git").exists():
            roots.append(folder)
            break
    roots.append(Path.cwd() if start.is_relative_to(Path.cwd()) else start)
    return MigrateSettings(roots[0])


def _table(file: Path) -> dict[str, Any] | None:
    try:
        return dict(tomllib.loads(file.read_text(encoding="utf-8-sig"))["tool"]["pgcollection"])
    except KeyError:
        return None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{file}: {error}") from None


def _settings(file: Path, table: dict[str, Any]) -> MigrateSettings:
    fields = dataclasses.fields(MigrateSettings)[1:]
    kinds = {field.name.replace("_", "-"): type(field.default) for field in fields}
    table.pop("line-length", None)  # Stored settings may have it. The formatter wraps the lines.
    values: dict[str, Any] = {}
    for key, value in table.items():
        if key not in kinds:
            known = ", ".join(kinds)
            raise UsageError(f"{file}: [tool.pgcollection] has no key {key!r}; it takes {known}")
        if isinstance(value, list) and set(map(type, value)) <= {str}:
            value = tuple(value)
        if type(value) is not kinds[key]:
            kind = "list of strings" if kinds[key] is tuple else kinds[key].__name__
            raise UsageError(f"{file}: [tool.pgcollection] {key} must be a {kind}, not {value!r}")
        values[key.replace("-", "_")] = value
    return MigrateSettings(file.parent, **values)

"""The releases of megatron-core on which the rewritten code must run."""

import contextlib
import dataclasses
import importlib.metadata
import re
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from pgcollection import accessors
from pgcollection_migrate import megatron_tables
from pgcollection_migrate.errors import UsageError

_DECLARING = ("pyproject.toml", "setup.cfg", "setup.py", "requirements*.txt", "requirements/*")
_CLAUSE = r"\s*[<>=!~]=?=?\s*\d[\w.*+]*"
#: A requirement reads the same in all those files. Poetry puts `` = "`` after the name.
_REQUIREMENT = re.compile(
    r"""(?im)^[^#\n]*?\bmegatron[-_.]core(?:\[[^\]]*\])?(?: = ["']|\s*\()?"""
    rf"({_CLAUSE}(?:\s*,{_CLAUSE})*)"
)


@dataclasses.dataclass(frozen=True)
class Releases:
    #: Such as "0.16", oldest first. Each has a table.
    names: tuple[str, ...]
    #: Why these, for the summary.
    source: str

    def __str__(self) -> str:
        oldest, newest = self.names[0], self.names[-1]
        span = oldest if oldest == newest else f"{oldest} to {newest}"
        return f"megatron-core {span} ({self.source})"

    def lack_some(self, fields: list[str]) -> bool:
        """Whether the oldest lacks one of these fields, which only the helper then fills in."""
        backported = set(fields).intersection(accessors.BACKPORTED_FIELDS)
        return any(accessors.FIELDS[field] > _minor(self.names[0]) for field in backported)

    def plainest(self, field: str) -> str:
        """``dp`` for ``dp_gtp_remat``, if none of the releases has the axis that parts them."""
        plain, axis = accessors.SPANS_GTP.get(field, (field, "tp"))
        return plain if accessors.FIELDS[axis] > _minor(self.names[-1]) else field


def choose(root: Path, setting: str) -> Releases:
    """By the setting, or else the project's requirements, or else the installed release."""
    declared = _declared(root)
    if setting:
        names = _allowed_by(f">={setting}" if setting[0].isdigit() else setting)
        if declared and setting[0].isdigit():  # It gives only the oldest.
            names = tuple(name for name in names if name <= declared.names[-1]) or names
        return Releases(names, "by `megatron-version`")
    if declared:
        return declared
    try:
        installed = importlib.metadata.version("megatron-core")
    except importlib.metadata.PackageNotFoundError:
        return Releases(tuple(megatron_tables.tables()), "the project declares no range")
    return Releases(_allowed_by(f"=={installed}"), "as installed; the project declares no range")


def _declared(root: Path) -> Releases | None:
    """Every release that one of the project's requirements allows."""
    names: set[str] = set()
    files = []
    for pattern in _DECLARING:
        for file in sorted(filter(Path.is_file, root.glob(pattern))):
            for text in _REQUIREMENT.findall(file.read_text("utf-8-sig", errors="replace")):
                with contextlib.suppress(UsageError):  # It was prose, or another tool's syntax.
                    names.update(_allowed_by(text))
                    files.append(file.relative_to(root).as_posix())
    if not names:
        return None
    return Releases(tuple(sorted(names)), f"declared in {', '.join(dict.fromkeys(files))}")


def _allowed_by(text: str) -> tuple[str, ...]:
    """The releases with a table in a range. For a range beyond them all, the nearest."""
    try:
        specifier = SpecifierSet(text, prereleases=True)
    except InvalidSpecifier:
        raise UsageError(
            f"{text!r} is no range of megatron-core; give `megatron-version` a release such as "
            "0.16, or a range such as '>=0.16,<0.20'"
        ) from None
    known = list(megatron_tables.tables())
    versions = [f"{name}.{patch}" for name in known for patch in range(10)]
    versions += [clause.version.removesuffix(".*") for clause in specifier]
    minors = {_minor(version) for version in specifier.filter(versions)}
    if names := tuple(name for name in known if _minor(name) in minors):
        return names
    is_newer = any(_minor(clause.version) >= _minor(known[-1]) for clause in specifier)
    return (known[-1],) if is_newer else (known[0],)


def _minor(version: str) -> int:
    """16 for 0.16.1. A major release counts as a thousand."""
    major, minor, *_ = *map(int, re.findall(r"\d+", version)), 0
    return 1000 * major + minor

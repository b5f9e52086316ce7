"""The reads that a project still has. Its text names no line, so moving code changes nothing."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from pgcollection_migrate.errors import UsageError

VERSION = 1
_HEADER = f"""\
# pgcollection allowlist, version {VERSION}
# Reads of Megatron's global grid that are yet to be migrated: file::scope accessor count
# Refresh with `pgcollection-migrate check --update-allowlist`.
"""
_VERSION_LINE = re.compile(r"# pgcollection allowlist, version (\d{1,9})")
_ENTRY = re.compile(r"(.+)::(\S+)\s+(\w+)\s+(\d{1,9})")


class Key(NamedTuple):
    file: str
    scope: str
    accessor: str


def load(path: Path) -> Counter[Key]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{path}: the allowlist cannot be read: {error}") from None
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        return Counter()
    version = _VERSION_LINE.fullmatch(numbered[0][1])
    if version is None:
        raise UsageError(f"{path}:1: an allowlist starts with {_HEADER.splitlines()[0]!r}")
    if int(version[1]) != VERSION:
        raise UsageError(f"{path}:1: allowlist version {version[1]} needs a newer pgcollection")
    entries: Counter[Key] = Counter()
    for number, line in numbered:
        if entry := _ENTRY.fullmatch(line.removeprefix("./")) if line[0] != "#" else None:
            entries[Key(entry[1], entry[2], entry[3])] += int(entry[4])
        elif line[0] != "#":
            raise UsageError(
                f"{path}:{number}: expected 'file::scope accessor count', not {line!r}"
            )
    return entries


def dump(entries: Counter[Key]) -> str:
    lines = (
        f"{'./' * key.file.startswith('#')}{key.file}::{key.scope} {key.accessor} {count}\n"
        for key, count in sorted(entries.items())
    )
    return _HEADER + "".join(lines)

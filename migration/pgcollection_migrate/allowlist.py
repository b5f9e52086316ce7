"""The violations that a project still has. It names no line, so moving code changes nothing."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pgcollection_migrate.errors import UsageError
from pgcollection_migrate.report import printable
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.storage import write_atomically

#: Every version has the same form. It tells which kinds of finding existed when it was written.
VERSION = 3
_HEADER = f"""\
# pgcollection allowlist, version {VERSION}
# What is yet to be migrated off the global grid: file::scope name count
# Refresh with `pgcollection-migrate check --update-allowlist`.
"""
_VERSION_LINE = re.compile(r"# pgcollection allowlist, version (\d{1,9})")
_ENTRY = re.compile(r"(.+)::(\S+)\s+(\w+)\s+(\d{1,9})")


class AllowlistKey(NamedTuple):
    file: str
    scope: str
    name: str


class Ratchet:
    """An allowlist, of which only the entries under the ``checked`` paths can be judged."""

    def __init__(self, path: Path, checked: list[Path], failed: list[Path]) -> None:
        self.path = path
        self.version, self._entries = (
            _load(path) if path.exists() else (VERSION, Counter[AllowlistKey]())
        )
        self._checked = set()
        for key in self._entries:
            file = Path(os.path.abspath(path.parent / key.file))
            if any(map(file.is_relative_to, checked)) and not any(map(file.is_relative_to, failed)):
                self._checked.add(key)

    def knows(self, violation: Violation) -> bool:
        return violation.since <= self.version

    def uncovered(self, violations: list[Violation]) -> set[Violation]:
        """The last of each kind in a scope are taken for the new ones."""
        seen: Counter[AllowlistKey] = Counter()
        found = set()
        for violation in sorted(violations, key=lambda item: not self.knows(item)):
            if violation.counts:
                key = self._key(violation)
                seen[key] += 1
                if seen[key] > self._entries[key]:
                    found.add(violation)
        return found

    def stale(self, violations: list[Violation]) -> list[str]:
        found = self._counted(violations)
        return [
            f"stale entry: {key.file}::{key.scope} {key.name} allows {self._entries[key]},"
            f" found {found[key]}; run `check --update-allowlist`"
            for key in sorted(self._checked)
            if found[key] < self._entries[key]
        ]

    def update(self, violations: list[Violation], elsewhere: list[Violation]) -> None:
        """What only warned ``elsewhere`` in the project is entered too, since it now counts."""
        kept = {key: number for key, number in self._entries.items() if key not in self._checked}
        warned = [violation for violation in elsewhere if not self.knows(violation)]
        self.version = VERSION
        self._entries = Counter(kept | self._counted([*violations, *warned]))
        lines = (
            f"{'./' * key.file.startswith('#')}{key.file}::{key.scope} {key.name} {number}\n"
            for key, number in sorted(self._entries.items())
        )
        write_atomically(self.path, (_HEADER + "".join(lines)).encode())

    def _counted(self, violations: Iterable[Violation]) -> Counter[AllowlistKey]:
        return Counter(self._key(violation) for violation in violations if violation.counts)

    def _key(self, violation: Violation) -> AllowlistKey:
        file = Path(os.path.relpath(violation.module.path, self.path.parent)).as_posix()
        return AllowlistKey(printable(file), violation.scope.qualname, violation.name)


def _load(path: Path) -> tuple[int, Counter[AllowlistKey]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{path}: the allowlist cannot be read: {error}") from None
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        return 1, Counter()
    version = _VERSION_LINE.fullmatch(numbered[0][1])
    if version is None:
        raise UsageError(f"{path}:1: an allowlist starts with {_HEADER.splitlines()[0]!r}")
    if not 1 <= int(version[1]) <= VERSION:
        raise UsageError(f"{path}:1: allowlist version {version[1]} needs a newer pgcollection")
    entries: Counter[AllowlistKey] = Counter()
    for number, line in numbered:
        if line.startswith("#"):
            continue
        entry = _ENTRY.fullmatch(line.removeprefix("./"))
        if entry is None:
            raise UsageError(f"{path}:{number}: expected 'file::scope name count', not {line!r}")
        entries[AllowlistKey(entry[1], entry[2], entry[3])] += int(entry[4])
    return int(version[1]), entries

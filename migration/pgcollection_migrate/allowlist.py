"""The violations that a project still has. It names no line, so moving code changes nothing."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pgcollection_migrate.discovery import Workspace
from pgcollection_migrate.errors import UsageError, printable
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax.source import SourceFile

#: Every version has the same form. It tells which kinds of finding existed when it was written.
VERSION = 3
_HEADER = f"""\
# pgcollection allowlist, version {VERSION}
# What is yet to be migrated off the global grid: file::scope name count
# Refresh with `pgcollection-migrate check --update-allowlist`.
"""
_VERSION_LINE = re.compile(r"# pgcollection allowlist, version (\d{1,9})")
_ENTRY = re.compile(r"(.+)::(\S+)\s+(\w+)\s+(\d{1,9})")
#: A file, a scope, and an accessor or a callee.
_Key = tuple[str, str, str]


class Allowlist:
    """Only its entries for the files that were checked can be judged."""

    def __init__(self, path: Path, workspace: Workspace) -> None:
        self.path = path
        self.version, self._entries = _load(path)
        self._judged = set()
        failed = [error.path for error in workspace.errors]
        for key in self._entries:
            is_under = Path(os.path.abspath(path.parent / key[0])).is_relative_to
            if any(map(is_under, workspace.paths)) and not any(map(is_under, failed)):
                self._judged.add(key)

    def uncovered(self, violations: list[Violation]) -> set[Violation]:
        """The last of each kind in a scope are taken for the new ones."""
        allowed, found = self._entries.copy(), set()
        for violation in sorted(violations, key=lambda item: item.since > self.version):
            if violation.counts:
                key = self._key(violation)
                allowed[key] -= 1
                if allowed[key] < 0:
                    found.add(violation)
        return found

    def stale(self, violations: list[Violation]) -> list[str]:
        found, texts = self._counted(violations), []
        for key in sorted(self._judged):
            if found[key] < self._entries[key]:
                entry = "{}::{} {} allows {}, found {}".format(*key, self._entries[key], found[key])
                texts.append(f"stale entry: {entry}; run `check --update-allowlist`")
        return texts

    def update(self, checked: list[Violation], in_project: list[Violation]) -> None:
        """What only warned elsewhere in the project is entered too, since it now counts."""
        kept = {key: number for key, number in self._entries.items() if key not in self._judged}
        warned = [violation for violation in in_project if violation.since > self.version]
        self.version, self._entries = VERSION, Counter(kept | self._counted({*checked, *warned}))
        text = _HEADER
        for (file, scope, name), number in sorted(self._entries.items()):
            text += f"{'./' * file.startswith('#')}{file}::{scope} {name} {number}\n"
        SourceFile(self.path, text.encode()).write()

    def _counted(self, violations: Iterable[Violation]) -> Counter[_Key]:
        return Counter(self._key(violation) for violation in violations if violation.counts)

    def _key(self, violation: Violation) -> _Key:
        path, scope, name = violation.key
        return printable(Path(os.path.relpath(path, self.path.parent)).as_posix()), scope, name


def _load(path: Path) -> tuple[int, Counter[_Key]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except FileNotFoundError:
        return VERSION, Counter()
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
    entries: Counter[_Key] = Counter()
    for number, line in numbered:
        if line.startswith("#"):
            continue
        entry = _ENTRY.fullmatch(line.removeprefix("./"))
        if entry is None:
            raise UsageError(f"{path}:{number}: expected 'file::scope name count', not {line!r}")
        entries[entry[1], entry[2], entry[3]] += int(entry[4])
    return int(version[1]), entries

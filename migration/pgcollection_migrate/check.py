"""``check``: report the reads that the allowlist does not cover."""

from __future__ import annotations

import os
import sys
from collections import Counter
from pathlib import Path

from pgcollection_migrate import allowlist, report
from pgcollection_migrate.allowlist import Key
from pgcollection_migrate.analysis.reads import Finder, Read
from pgcollection_migrate.discovery import Workspace, progress
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.decide import Decider
from pgcollection_migrate.planning.reasons import Reason
from pgcollection_migrate.report import Finding, count
from pgcollection_migrate.settings import Settings
from pgcollection_migrate.storage import write_atomically

#: A larger file is parsed only if it is named, or if its text could hold a read.
_ALWAYS_PARSED_BYTES = 2048


def check(
    workspace: Workspace, settings: Settings, *, output_format: str, statistics: bool, update: bool
) -> bool:
    """Print the report. Tell whether the project passes."""
    finder = Finder(workspace.project, settings.ignore)
    reads = _reads(workspace, finder)
    ratchet = _Ratchet(workspace, settings.root / settings.allowlist, reads)
    if update:
        ratchet.update()
    failing = {*ratchet.new, *(read for read in reads if read.guarded and settings.strict)}

    # Guarded reads are data to a program, and noise to someone who asked what fails.
    with_guarded = output_format == "json" or statistics
    listed = [read for read in reads if read in failing or (read.guarded and with_guarded)]
    decider = Decider(finder, set(workspace.targets), unsafe=settings.unsafe_fixes)
    findings = [_finding(decider, read) for read in listed]
    _print(findings, output_format, statistics)
    notes = sys.stderr if output_format == "json" else sys.stdout
    for line in ratchet.stale_lines(output_format):
        print(line, file=notes)
    if output_format == "text":
        print(_summary(reads, ratchet, findings))
    return not failing and not ratchet.stale


def _reads(workspace: Workspace, finder: Finder) -> list[Read]:
    reads: list[Read] = []
    named = set(workspace.paths)
    for module in progress(workspace.targets, "Checking"):
        try:
            if finder.may_read(module):
                reads += finder.reported(module) if module.tree else []
            elif module.path in named or len(module.data) <= _ALWAYS_PARSED_BYTES:
                module.check_syntax()
        except FileError as error:
            workspace.errors.append(error)
    return reads


def _finding(decider: Decider, read: Read) -> Finding:
    reason = decider.decide(read)
    return report.finding(read, reason.label if isinstance(reason, Reason) else None)


def _print(findings: list[Finding], output_format: str, statistics: bool) -> None:
    if output_format == "json":
        print(report.as_json(report.statistics(findings) if statistics else findings))
    elif statistics:
        from tabulate import tabulate  # Slow to import, and rarely needed.

        print(tabulate(report.statistics(findings), headers="keys"))
    elif output_format == "github":
        for item in findings:
            print(
                report.annotation(
                    "error", item.code, item.path, item.line, item.column, item.message
                )
            )
    else:
        for line in report.as_text(findings):
            print(line)


def _summary(reads: list[Read], ratchet: _Ratchet, findings: list[Finding]) -> str:
    guarded = sum(read.guarded for read in reads)
    allowed = len(reads) - guarded - len(ratchet.new)
    lines = [
        f"Found {count(len(ratchet.new), 'global read')}"
        f" ({guarded} more guarded, {allowed} more on the allowlist)."
    ]
    if fixable := sum(item.fixable for item in findings):
        lines.append(f"[*] {fixable} fixable with `pgcollection-migrate fix`.")
    return "\n".join(lines)


class _Ratchet:
    """The unguarded reads, held against the allowlist's entries for the paths checked."""

    def __init__(self, workspace: Workspace, path: Path, reads: list[Read]) -> None:
        self.path = path
        self.entries = allowlist.load(path) if path.exists() else Counter[Key]()
        self._keys = {read: self._key(read) for read in reads if not read.guarded}
        self._found = Counter(self._keys.values())
        failed = [error.path for error in workspace.errors]
        self._checked = {
            key
            for key in self.entries
            if any(
                map(
                    (file := Path(os.path.abspath(path.parent / key.file))).is_relative_to,
                    workspace.paths,
                )
            )
            and not any(map(file.is_relative_to, failed))
        }

    def _key(self, read: Read) -> Key:
        file = Path(os.path.relpath(read.module.path, self.path.parent)).as_posix()
        return Key(report.printable(file), read.scope.qualname, read.accessor)

    @property
    def new(self) -> list[Read]:
        """The last reads of each kind in a scope are taken for the new ones."""
        seen: Counter[Key] = Counter()
        found = []
        for read, key in self._keys.items():
            seen[key] += 1
            if seen[key] > self.entries[key]:
                found.append(read)
        return found

    @property
    def stale(self) -> list[Key]:
        return sorted(key for key in self._checked if self._found[key] < self.entries[key])

    def stale_lines(self, output_format: str) -> list[str]:
        path, lines = report.shown(self.path), []
        for key in self.stale:
            text = (
                f"stale entry: {key.file}::{key.scope} {key.accessor} allows {self.entries[key]},"
                f" found {self._found[key]}; run `check --update-allowlist`"
            )
            github = report.annotation("error", "stale", path, 1, 1, text)
            lines.append(github if output_format == "github" else f"{path}: {text}")
        return lines

    def update(self) -> None:
        kept = {key: number for key, number in self.entries.items() if key not in self._checked}
        self.entries = Counter(kept | self._found)
        write_atomically(self.path, allowlist.dump(self.entries).encode())

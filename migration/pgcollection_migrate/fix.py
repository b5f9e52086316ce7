"""``fix``: plan, rewrite in memory until nothing more changes, and only then write."""

from __future__ import annotations

import bisect
import dataclasses
import difflib
import re
import sys
from collections import Counter
from pathlib import Path
from typing import TextIO

from pgcollection_migrate import report
from pgcollection_migrate.analysis.project import Project
from pgcollection_migrate.analysis.reads import Finder
from pgcollection_migrate.discovery import Workspace, progress
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.decide import Decider, UseCollection
from pgcollection_migrate.planning.plan import Plan
from pgcollection_migrate.planning.reasons import Reason
from pgcollection_migrate.report import count
from pgcollection_migrate.rewrite.files import Rewriter
from pgcollection_migrate.settings import Settings
from pgcollection_migrate.storage import write_atomically
from pgcollection_migrate.syntax.nodes import last_name
from pgcollection_migrate.syntax.scopes import Module

#: One rewrite can make another possible, as a longer fallback does. Two rounds are usual.
_MAX_ROUNDS = 8
_OWNER = re.compile(rb"""owner=["'](\w+\.)?\Z""")


@dataclasses.dataclass(frozen=True, order=True)
class Remark:
    """Something left to do by hand."""

    path: Path
    line: int
    column: int
    subject: str
    reason: Reason = dataclasses.field(compare=False)


@dataclasses.dataclass
class Outcome:
    #: Each changed file, before and after.
    files: dict[Path, tuple[Module, Module]] = dataclasses.field(default_factory=dict)
    fixed: int = 0
    fallbacks: int = 0
    #: Of the fixed reads, those whose accessor still answers when no collection is passed.
    kept: Counter[Reason] = dataclasses.field(default_factory=Counter)
    left: list[Remark] = dataclasses.field(default_factory=list)
    left_calls: list[Remark] = dataclasses.field(default_factory=list)


def migrate(workspace: Workspace, settings: Settings, *, diff: bool) -> Outcome:
    """Work out the new content of every file. Nothing is written."""
    project, outcome = workspace.project, Outcome()
    editable = {module.path for module in workspace.targets}
    for _ in range(_MAX_ROUNDS):
        modules = {project.modules[path] for path in editable}
        finder = Finder(project, ignore=settings.ignore)
        for module in progress(workspace.targets, "Searching"):
            finder.reads(project.modules[module.path])
        plan = Plan(Decider(finder, modules, unsafe=settings.unsafe_fixes))
        results, errors = Rewriter(plan, settings.line_length).rewrite_all()
        if errors:  # Their callers must not pass what they will not take, so plan anew.
            workspace.errors += errors
            editable -= {error.path for error in errors}
            continue
        changed = {new.path: new for new in results if new.data != project.modules[new.path].data}
        if not (diff and outcome.files):  # With --diff, only the first round's places are real.
            _remark(outcome, plan, {} if diff else changed)
        _record(outcome, plan, changed)
        if not changed:
            break
        project = Project((project.modules | changed).values(), project.roots)
    for module in progress(workspace.targets, "Parsing"):
        try:
            module.check_syntax()
        except FileError as error:
            workspace.errors.append(error)
    return outcome


def _record(outcome: Outcome, plan: Plan, changed: dict[Path, Module]) -> None:
    for path, new in changed.items():
        old, _ = outcome.files.get(path, (plan.decider.project.modules[path], None))
        outcome.files[path] = old, new
    for fix in plan.fixes if changed else ():
        outcome.fixed += not fix.read.guarded
        outcome.fallbacks += fix.read.guarded
        if isinstance(fix, UseCollection) and fix.keep:
            outcome.kept[fix.keep] += 1
        elif fix in plan.unplaced:
            outcome.kept[Reason.NO_PLACE] += 1


def _remark(outcome: Outcome, plan: Plan, written: dict[Path, Module]) -> None:
    """List what the plan leaves, at its place in the files as they will be on disk."""
    outcome.left = [
        Remark(read.module.path, *read.place, f"{read.rule.value} `{read.accessor}` is left", why)
        for read, why in plan.left.items()
        if not read.guarded
    ]
    for use, why in plan.left_calls.items():
        old, name = use.scope.module, use.callee.qualname.removesuffix(".__init__")
        place = _follow(last_name(use.node), old.end(use.node), old, written.get(old.path, old))
        outcome.left_calls.append(Remark(old.path, *place, f"`{name}` gets no collection", why))


def _follow(name: str, end: int, old: Module, new: Module) -> tuple[int, int]:
    """A rewrite neither adds nor drops a mention of a callee, except as a quoted ``owner``."""
    word = name.encode()
    before, after = (
        [at for at in module.find(word) if not _OWNER.search(module.data, max(at - 200, 0), at)]
        for module in (old, new)
    )
    index = bisect.bisect_left(before, end) - 1
    return new.place(after[index]) if 0 <= index < len(after) else old.place(end - len(word))


def fix(workspace: Workspace, settings: Settings, *, diff: bool) -> bool:
    """Write the files, or print the diff. Tell whether nothing is left to do."""
    outcome = migrate(workspace, settings, diff=diff)
    if diff:
        for old, new in outcome.files.values():
            sys.stdout.buffer.write(_diff(old, new))
        sys.stdout.buffer.flush()
    else:
        _write(outcome)
    _print(outcome, sys.stderr if diff else sys.stdout, "Would fix" if diff else "Fixed")
    return not outcome.left and not (diff and outcome.files)


def _write(outcome: Outcome) -> None:
    """Callers and callees change together, so a write that fails takes back the others."""
    written: list[Module] = []
    try:
        for old, new in outcome.files.values():
            write_atomically(new.path, new.encoded())
            written.append(old)
    except (FileError, KeyboardInterrupt):
        for old in written:
            write_atomically(old.path, old.encoded())
        raise


def _diff(old: Module, new: Module) -> bytes:
    name = report.shown(old.path).encode(errors="surrogateescape")
    before, after = (module.encoded().splitlines(keepends=True) for module in (old, new))
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in difflib.diff_bytes(difflib.unified_diff, before, after, name, name)
    )


def _print(outcome: Outcome, stream: TextIO, verb: str) -> None:
    for remark in sorted({*outcome.left, *outcome.left_calls}):
        reason, path = remark.reason, report.printable(report.shown(remark.path))
        print(f"{path}:{remark.line}:{remark.column}: {remark.subject}: {reason.why}", file=stream)
        print(f"    by hand: {reason.remedy}", file=stream)
        if reason.assumption:
            print(f"    --unsafe-fixes assumes that {reason.assumption}", file=stream)
    for reason, number in outcome.kept.most_common():
        print(
            f"Kept the accessor as the fallback of {count(number, 'read')}: {reason.why}.",
            file=stream,
        )
    if outcome.left_calls:
        print(
            f"{count(len(set(outcome.left_calls)), 'call')} will fall back to the globals.",
            file=stream,
        )
    fallbacks = f" and {count(outcome.fallbacks, 'fallback')}" if outcome.fallbacks else ""
    files = count(len(outcome.files), "file")
    print(
        f"{verb} {count(outcome.fixed, 'read')}{fallbacks} in {files}; {len(outcome.left)} left.",
        file=stream,
    )

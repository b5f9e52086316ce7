"""``fix``: plan, rewrite in memory until nothing more changes, and only then write."""

import contextlib
import difflib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pgcollection_migrate.analysis.project import Project
from pgcollection_migrate.discovery import Workspace
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.planning.sites import Sites
from pgcollection_migrate.rewrite.apply import rewrite_files
from pgcollection_migrate.rules.base import Codebase
from pgcollection_migrate.scanner import scan
from pgcollection_migrate.settings import MigrateSettings
from pgcollection_migrate.summary import summarize
from pgcollection_migrate.syntax.scopes import Module

#: One rewrite can make another possible, as a new attribute does. Two rounds are usual.
_MAX_ROUNDS = 12


def fix(workspace: Workspace, *, diff: bool) -> bool:
    """Write the files, or print the diff. Tell whether nothing is left to do."""
    plans = migrate(workspace.project, workspace.settings)
    workspace.check_syntax()
    old, new = workspace.project.modules, plans[-1].codebase.project.modules
    named = set(workspace.targets)
    ordered = _callees_first(named, plans, set())
    changed = [path for path in ordered if new.get(path) is not old.get(path)]
    if diff:
        for path in sorted(changed):
            sys.stdout.buffer.writelines(_diff(old[path], new[path]))
        sys.stdout.buffer.flush()
    else:
        _replace_all([(old[path], new[path]) for path in changed])
    lines, left = summarize(plans, named, set(changed), is_written=not diff)
    print(*lines, sep="\n", file=sys.stderr if diff else sys.stdout)
    return not left and not (diff and changed)


def migrate(project: Project, settings: MigrateSettings) -> list[ProjectPlan]:
    """The plan of each round. The last has the rewritten project, and nothing more to change."""
    plans = []
    for _ in range(_MAX_ROUNDS):
        codebase = Codebase(project, settings.releases, settings.ignore)
        plans.append(ProjectPlan(Sites(codebase, scan(codebase)), settings.assumed))
        if not (changed := rewrite_files(plans[-1])):
            break
        project = Project((project.modules | changed).values(), project.roots)
    return plans


def _callees_first(paths: set[Path], plans: list[ProjectPlan], seen: set[Path]) -> Iterator[Path]:
    """These files, each after those whose new signatures it relies on.

    Written in that order, the project runs wherever the writing is cut short.
    """
    for path in sorted(paths):
        if path not in seen:
            seen.add(path)
            for plan in plans:
                yield from _callees_first(plan.relies_on[path], plans, seen)
            yield path


def _replace_all(changes: list[tuple[Module, Module]]) -> None:
    """Write each new content over the old, in order. A write that fails takes back the others."""
    written = []
    try:
        for old, new in changes:
            _replace(old, new)
            written.append((old, new))
    except (FileError, KeyboardInterrupt):
        for old, new in reversed(written):
            with contextlib.suppress(FileError):  # It was saved since, and is now the user's.
                _replace(new, old)
        raise


def _replace(old: Module, new: Module) -> None:
    if Module.read(old.path).encoded() != old.encoded():
        raise FileError(old.path, "was saved while `fix` ran, so run it again")
    new.write()


def _diff(old: Module, new: Module) -> Iterator[bytes]:
    """As git writes it, so that ``git apply`` and ``patch -p1`` take it."""
    name = os.fsencode(os.path.relpath(old.path))
    name += b"\t" * (b" " in name)
    before, after = io.BytesIO(old.encoded()).readlines(), io.BytesIO(new.encoded()).readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"

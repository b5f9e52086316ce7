"""``fix``: plan, rewrite in memory until nothing more changes, and only then write."""

from __future__ import annotations

import dataclasses
import difflib
import io
import os
import sys
from collections import defaultdict
from pathlib import Path

from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.project import Project
from pgcollection_migrate.discovery import Workspace, progress
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.function import Rewrite
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.planning.sites import Sites
from pgcollection_migrate.rewrite.files import rewrite_file, touched
from pgcollection_migrate.scanner import Scanner
from pgcollection_migrate.settings import MigrateSettings
from pgcollection_migrate.storage import replace_all
from pgcollection_migrate.summary import summary
from pgcollection_migrate.syntax.scopes import Module

#: One rewrite can make another possible, as a new attribute does. Two rounds are usual.
_MAX_ROUNDS = 12


@dataclasses.dataclass
class Migration:
    """The whole project, rewritten in memory."""

    #: The plan of each round. The last has nothing more to change.
    plans: list[ProjectPlan]
    #: Each changed file, before and after.
    files: dict[Path, tuple[Module, Module]]
    errors: list[FileError]

    def needed_for(self, named: set[Path]) -> list[Path]:
        """The changed files among these, each after those whose new signatures it relies on.

        Written in that order, the project runs wherever the writing is cut short.
        """
        relies_on: dict[Path, set[Path]] = defaultdict(set)
        for plan in self.plans:
            for path, others in plan.relies_on.items():
                relies_on[path] |= others
        ordered, seen = [], set()

        def visit(path: Path) -> None:
            seen.add(path)
            for other in sorted(relies_on[path]):
                if other not in seen:
                    visit(other)
            ordered.append(path)

        for path in sorted(named):
            if path not in seen:
                visit(path)
        return [path for path in ordered if path in self.files]

    def rewrites_in(self, paths: list[Path]) -> list[Rewrite]:
        every = (rewrite for plan in self.plans for rewrite in plan.rewrites)
        return [rewrite for rewrite in every if rewrite.site.module.path in paths]


def migrate(project: Project, settings: MigrateSettings) -> Migration:
    migration, original = Migration([], {}, []), project.modules
    for _ in range(_MAX_ROUNDS):
        sites = Sites(Scanner(Codebase(project, settings.releases), settings.ignore))
        plan = ProjectPlan(sites, settings.assumed, {error.path for error in migration.errors})
        changed, errors = _apply(plan)
        if errors:  # Their callers must not pass what they will not take, so plan anew.
            migration.errors += errors
            continue
        migration.plans.append(plan)
        migration.files |= {path: (original[path], new) for path, new in changed.items()}
        if not changed:
            break
        project = Project((project.modules | changed).values(), project.roots)
    return migration


def _apply(plan: ProjectPlan) -> tuple[dict[Path, Module], list[FileError]]:
    changed, errors = {}, []
    for module in touched(plan):
        try:
            changed[module.path] = rewrite_file(plan, module)
        except FileError as error:
            errors.append(error)
    return changed, errors


def fix(workspace: Workspace, settings: MigrateSettings, *, diff: bool) -> bool:
    """Write the files, or print the diff. Tell whether no read is left."""
    migration = migrate(workspace.project, settings)
    named = {module.path for module in workspace.targets}
    workspace.errors += [error for error in migration.errors if error.path in named]
    for module in progress(workspace.targets, "Parsing"):
        try:
            module.check_syntax()
        except FileError as error:
            workspace.errors.append(error)

    chosen = migration.needed_for(named)
    if diff:
        sys.stdout.buffer.write(b"".join(_diff(*migration.files[path]) for path in sorted(chosen)))
        sys.stdout.buffer.flush()
    else:
        replace_all([migration.files[path] for path in chosen])

    # With --diff, only the first round's places are those of the files on disk.
    lines, left = summary(
        migration.plans[0 if diff else -1],
        migration.plans[-1],
        migration.rewrites_in(chosen),
        named=named,
        changed=set(chosen),
        verb="Would fix" if diff else "Fixed",
    )
    print(*lines, sep="\n", file=sys.stderr if diff else sys.stdout)
    return not left and not (diff and chosen)


def _diff(old: Module, new: Module) -> bytes:
    """As git writes it, so that ``git apply`` and ``patch -p1`` take it."""
    name = os.fsencode(os.path.relpath(old.path))
    name += b"\t" * (b" " in name)
    before, after = (io.BytesIO(module.encoded()).readlines() for module in (old, new))
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in lines
    )

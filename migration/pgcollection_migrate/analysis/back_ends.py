"""Tell code that serves Megatron alone from code that other back ends share."""

import ast
from pathlib import Path

from pgcollection_migrate.analysis.project import STATE, Project, Value, as_external
from pgcollection_migrate.search import each_once, memoized
from pgcollection_migrate.syntax.scopes import Module, Scope


@memoized
def is_shared(project: Project, scope: Scope) -> bool:
    """Whether the code can run without importing Megatron."""
    importers = scope.outwards[::-1]
    for importer in each_once(importers):
        for imported in _imports(project, importer):
            if as_external(imported).name.partition(".")[0] in ("megatron", "pgcollection"):
                return False
            if isinstance(imported, Path) and "/megatron/core/" in f"{imported.as_posix()}/":
                return False
        for imported in _imports(project, importer):  # Only now, since this parses more files.
            module = isinstance(imported, Path) and project.load(imported)
            if module and project.parses(module):
                importers.append(module.top)
    return True


def may_import_more(project: Project, module: Module) -> bool:
    """Whether a new import from Megatron is safe at the top of this file.

    One that imports only ``parallel_state`` may well run against a stub of just that. Within
    Megatron, the import could close a cycle.
    """
    names = {as_external(item).name for item in _imports(project, module.top)} - {STATE}
    return not module.is_in_megatron and any(name.startswith("megatron.core.") for name in names)


@memoized
def _imports(project: Project, scope: Scope) -> list[Value]:
    """Those that always run."""
    found = []
    for statement in scope.node.body if scope is scope.named else ():
        if isinstance(statement, ast.Import):
            found += [project.imported(item, item.name) for item in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            found.append(origin := project.origin(statement))
            if isinstance(origin, Path):
                found += [origin / item.name for item in statement.names]
    return found

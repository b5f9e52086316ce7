"""Tell code that serves Megatron alone from code that other back ends share."""

import ast
from collections.abc import Iterator
from pathlib import Path

from pgcollection_migrate.analysis.project import STATE, Project, Value, as_external
from pgcollection_migrate.search import memoized, reachable
from pgcollection_migrate.syntax.scopes import Module, Scope


class BackEnds:
    def __init__(self, project: Project) -> None:
        self._project = project

    @memoized
    def is_shared(self, scope: Scope) -> bool:
        """Whether the code can run without importing Megatron."""
        for importer in reachable(reversed(scope.outwards), self._imported_files):
            if any(map(_is_megatron, self._imports(importer))):
                return False
        return True

    def may_import_more(self, module: Module) -> bool:
        """Whether a new import from Megatron is safe at the top of this file.

        One that imports only ``parallel_state`` may well run against a stub of just that. Within
        Megatron, the import could close a cycle.
        """
        names = {as_external(item).name for item in self._imports(module.top)} - {STATE}
        return not module.is_in_megatron and any(n.startswith("megatron.core.") for n in names)

    def _imported_files(self, scope: Scope) -> Iterator[Scope]:
        for path in self._imports(scope):
            module = isinstance(path, Path) and self._project.load(path)
            if module and self._project.parses(module):
                yield module.top

    @memoized
    def _imports(self, scope: Scope) -> list[Value]:
        """Those that always run."""
        found = []
        for statement in scope.node.body if scope is scope.named else ():
            if isinstance(statement, ast.Import):
                found += [self._project.imported(item, item.name) for item in statement.names]
            elif isinstance(statement, ast.ImportFrom):
                found.append(origin := self._project.origin(statement))
                if isinstance(origin, Path):
                    found += [origin / item.name for item in statement.names]
        return found


def _is_megatron(imported: Value) -> bool:
    if isinstance(imported, Path):
        return "/megatron/core/" in f"{imported.as_posix()}/"
    return as_external(imported).name.partition(".")[0] in ("megatron", "pgcollection")

"""Tell code that serves Megatron alone from code that other back ends share."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

from pgcollection_migrate.analysis.project import STATE, External, Project, Value
from pgcollection_migrate.syntax.scopes import Module, Scope


class BackEnds:
    """Code serves Megatron alone if it cannot run without importing Megatron."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[Scope, bool] = {}

    def is_shared(self, scope: Scope) -> bool:
        return not any(self._needs_megatron(item) for item in reversed([*scope.outwards()]))

    def may_import_more(self, module: Module) -> bool:
        """Whether a new import from Megatron is safe at the top of this file.

        One that imports only ``parallel_state`` may well run against a stub of just that.
        """
        if module.is_in_megatron:
            return False  # It could close an import cycle.
        names = [item.name for item in self._imports(module.top) if isinstance(item, External)]
        return any(name.startswith("megatron.core.") and name != STATE for name in names)

    def _needs_megatron(self, start: Scope) -> bool:
        """Search the imports that always run, nearest first."""
        reached = [start]
        seen = {start}
        for scope in reached:
            if self._known.get(scope) is False:
                continue
            imported = list(self._imports(scope))
            if self._known.get(scope) or any(map(_is_megatron, imported)):
                self._known[start] = True
                return True
            for path in imported:
                module = self._project.load(path) if isinstance(path, Path) else None
                if module and self._project.parses(module) and module.top not in seen:
                    seen.add(module.top)
                    reached.append(module.top)
        self._known |= dict.fromkeys(reached, False)
        return False

    def _imports(self, scope: Scope) -> Iterator[Value]:
        body = getattr(scope.node, "body", None)
        for statement in body if isinstance(body, list) else ():
            if isinstance(statement, ast.Import):
                yield from (self._project.imported(scope.module, a.name) for a in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                origin = self._project.origin(scope.module, statement)
                yield origin
                if isinstance(origin, Path):
                    yield from (origin / alias.name for alias in statement.names)


def _is_megatron(imported: Value) -> bool:
    if isinstance(imported, External):
        return imported.name.partition(".")[0] in ("megatron", "pgcollection")
    return isinstance(imported, Path) and "/megatron/core/" in f"{imported.as_posix()}/"

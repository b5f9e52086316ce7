"""Where to call the helper, so that no read runs earlier, more often or on a stale grid."""

from __future__ import annotations

import ast
import dataclasses

from pgcollection_migrate.planning.fallbacks import Fallback
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.scopes import Scope
from pgcollection_migrate.syntax.source import Placed


@dataclasses.dataclass(eq=False)
class Resolution:
    """A call of the helper just before ``statement``, or else the one that ``statement`` is."""

    statement: ast.stmt
    fields: list[str] = dataclasses.field(default_factory=list)
    existing: Fallback | None = None


class Placement:
    """The helper's calls in one function. Ask for the reads in the order of `order`."""

    def __init__(self, function: Scope, barriers: list[int], existing: list[Resolution]) -> None:
        self.function = function
        self.module = function.module
        self.barriers = barriers
        self.resolutions = list(existing)

    def order(self, node: Placed) -> tuple[int, bool, int]:
        module = self.module
        statement = module.statement(node)
        return module.start(statement), not flow.always_runs(module, node), module.start(node)

    def serve(self, node: Placed, field: str) -> Resolution | None:
        """The call whose result the read can use; None if it must make its own, in place."""
        if flow.is_deferred(self.module, node):
            return None
        found = next((item for item in reversed(self.resolutions) if self._holds(item, node)), None)
        if found is None:
            statement = self.module.statement(node)
            found = Resolution(statement)
            hoistable = flow.always_runs(self.module, node) and not flow.is_elif(
                self.module, statement
            )
            if not hoistable or not self._holds(found, node):
                return None
            self.resolutions.append(found)
        if field not in found.fields:
            found.fields.append(field)
        return found

    def _holds(self, resolution: Resolution, node: Placed) -> bool:
        module, statement = self.module, resolution.statement
        since = module.end(statement) if resolution.existing else module.start(statement)
        until = module.start(node)
        if not since <= until < flow.block_end(module, statement):
            return False
        # In a loop that began since, a later line runs before the read's next turn.
        loops = flow.loops(module, node, self.function.node)
        until = max([until, *(module.end(loop) for loop in loops if module.start(loop) >= since)])
        return not any(
            since < offset <= until for offset in self.barriers + self._rebinds(resolution)
        )

    def _rebinds(self, resolution: Resolution) -> list[int]:
        variable = resolution.existing.variable if resolution.existing else ""
        nodes = (binding.node for binding in self.function.bindings.get(variable, []))
        return [self.module.end(node) for node in nodes if isinstance(node, ast.expr)]

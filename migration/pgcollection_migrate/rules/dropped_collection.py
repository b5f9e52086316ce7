from __future__ import annotations

from collections.abc import Iterable, Iterator

from pgcollection_migrate.analysis import lifecycle
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.signatures import optional_collection
from pgcollection_migrate.rules._project_calls import ProjectCallRule, falls_back
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax.scopes import Scope


class DroppedCollection(ProjectCallRule):
    """A collection is on its way to one of the project's functions, and is not seen to arrive. The
    function is handed over as a value, or called with unpacked arguments, or called from one that
    takes no collection although its own caller has one.

        - def step(batch):
        -     return mean_loss(batch)
        + def step(batch, *, pg_collection=None):
        +     return mean_loss(batch, pg_collection=pg_collection)
    """

    code = "PG013"
    name = "dropped-collection"
    since = 3

    def search(self, earlier: Iterable[Violation]) -> Iterator[Violation]:
        for fallback in earlier:  # Such a function takes no collection, but an optional group.
            for call in [] if optional_collection(fallback.scope.named) else fallback.triggers:
                is_bound = lifecycle.is_under_binding(call.scope, call.node)
                if self.has_collection(call) and not (is_bound or call.scope.module.holds_tests):
                    yield self.violation(call)
        for invocation in self.omissions():
            callee = invocation.callee
            if lifecycle.is_under_binding(invocation.scope, invocation.node):
                continue
            if self.has_collection(invocation):
                is_dropped = self.passes(invocation) is None or not self.can_be_given_one(
                    invocation
                )
            else:
                is_heir = not optional_collection(callee)  # It stands for its base.
                is_dropped = is_heir or self._has_one_above(invocation)
            if is_dropped and isinstance(callee, Scope) and falls_back(self.codebase, callee):
                yield self.violation(invocation)

    def _has_one_above(self, invocation: Invocation) -> bool:
        functions = [invocation.scope.outermost]
        for function in functions:  # The list grows by their callers.
            for caller in self.codebase.calls.callers(function) if function.is_function else ():
                scope = caller.scope
                if scope.module.holds_tests or lifecycle.is_under_binding(scope, caller.node):
                    continue
                if self.has_collection(caller):
                    return True
                if scope.outermost not in functions:
                    functions.append(scope.outermost)
        return False

    def message(self, violation: Violation) -> str:
        return f"the collection stops short of `{violation.name}`, which falls back; pass it on"

"""Tests such as ``if is_initialized():``, which must now let a given collection through too."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Iterator

from pgcollection_migrate.planning import lifecycle
from pgcollection_migrate.planning.decide import Decider
from pgcollection_migrate.planning.supplies import Supply
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.scopes import Scope

Place = tuple[Scope, ast.expr]


@dataclasses.dataclass(frozen=True)
class Gate:
    scope: Scope
    test: ast.expr
    #: What the test answers when there is a global grid.
    opens_on: bool
    supply: Supply


def find_gates(decider: Decider, changed: Iterable[Place], left: Iterable[Place]) -> list[Gate]:
    """The gates before code that now takes a collection, unless some still needs the globals."""
    closed = {gate.test for place in left for gate in _before(decider, *place)}
    gates = dict.fromkeys(gate for place in changed for gate in _before(decider, *place))
    return [gate for gate in gates if gate.test not in closed]


def _before(decider: Decider, scope: Scope, node: ast.expr) -> Iterator[Gate]:
    module, function = scope.module, scope.outermost
    if "initialized" not in (function.text if function.is_function else ""):
        return
    for test, truth in flow.conditions(module, node, function.node):
        if lifecycle.asks_for_grid(decider.project, module, test) == truth:
            supply = decider.supply(module.scope_of(test), test)
            if (
                isinstance(supply, Supply)
                and not _is_open(scope, test, supply)
                and supply.is_raw
                and supply == decider.supply(scope, node)
                and not lifecycle.sets_up_grid(function)
            ):
                yield Gate(module.scope_of(test), test, truth, supply)


def _is_open(scope: Scope, test: ast.expr, supply: Supply) -> bool:
    facts = flow.conditions(scope.module, test, scope.module.statement(test))
    return any(supply.text in scope.module.text(fact) for fact, _ in facts)

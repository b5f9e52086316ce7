"""Where a function calls the helper: once, at the latest point that precedes all its reads."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Sequence

from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.fallbacks import FallbackCall, fallbacks_in
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.scopes import Scope

_Reads = Sequence[ast.expr | ast.stmt]


@dataclasses.dataclass(eq=False)
class HelperCall:
    """``variable = resolve_process_groups(given, ...)``, just above ``statement``."""

    scope: Scope
    given: str
    statement: ast.stmt
    fields: list[str] = dataclasses.field(default_factory=list)
    #: The call, if it is there already and only its list of fields grows.
    existing: FallbackCall | None = None


def place(scope: Scope, given: str, reads: _Reads, raising: _Reads | None) -> HelperCall | Reason:
    """A new call. It raises without a grid, so it may stand only where the old code did too.

    ``raising`` are the reads that raise then. It is None if there is sure to be a grid.
    """
    module = scope.module
    if any(flow.is_deferred(module, read) for read in reads):
        return reasons.NO_PLACE
    statement = flow.head(module, reads[0])
    while not all(_follows(scope, statement, read) for read in reads):
        statement = flow.head(module, module.parent(statement))
    for loop in flow.loops(module, statement, scope.node):  # There it would run on each turn.
        if _is_unbroken(scope, loop, reads):
            statement = loop
    if not _is_unbroken(scope, statement, reads):
        return reasons.NO_PLACE
    if raising is not None and not _fails_without_grid(scope, statement, raising):
        return reasons.EARLY_ANSWER
    return HelperCall(scope, given, statement)


def reusable(scope: Scope, given: str, reads: _Reads, new: list[HelperCall]) -> HelperCall | None:
    """A call that has run by then: an earlier run's, or that of the function around a closure."""
    for fallback in fallbacks_in(scope):
        is_own = fallback.is_helper and fallback.holds and fallback.given == given
        assignments = len(scope.bindings.get(fallback.variable, ())) - (fallback.variable == given)
        if is_own and assignments == 1:
            statement = fallback.statement
            are_after = all(flow.precedes(scope.module, statement, read) for read in reads)
            if are_after and _is_unbroken(scope, statement, reads):
                return HelperCall(scope, given, statement, list(fallback.holds), fallback)
    for call in new:
        if call.scope is scope.parent and call.given == given and _runs_within(scope, call):
            return call
    return None


def _follows(scope: Scope, statement: ast.stmt, read: ast.expr | ast.stmt) -> bool:
    module = scope.module
    return module.start(statement) <= module.start(read) < flow.block_end(module, statement)


def _is_unbroken(scope: Scope, statement: ast.stmt, reads: _Reads) -> bool:
    """Whether no other code runs between the statement's start and any run of a read."""
    module, since = scope.module, scope.module.start(statement)
    until = max(map(module.start, reads))
    for read in reads:  # In a loop that began since, a later line runs before the next turn.
        for loop in flow.loops(module, read, scope.node):
            if module.start(loop) >= since:
                until = max(until, module.end(loop))
    return not any(since < module.end(pause) <= until for pause in scope.pauses)


def _runs_within(closure: Scope, call: HelperCall) -> bool:
    """Whether a closure is only called, by the function around it, and after the helper."""
    outer, module = call.scope, closure.module
    if closure.decorators or closure.pauses or outer.pauses:
        return False
    for use in outer.uses(closure.name):
        if not module.call_of(use) or module.scope_of(use).named is not outer:
            return False
    return _follows(outer, call.statement, closure.definition)


def _fails_without_grid(function: Scope, statement: ast.stmt, raising: Iterable[ast.AST]) -> bool:
    """Whether one of the ``raising`` reads has run before a statement, or is sure to run after."""
    module, proofs = function.module, set()
    for node in raising:
        if module.scope_of(node).named is function and flow.always_runs(module, node):
            proofs.add(module.statement(node))
    pauses = [module.statement(pause) for pause in function.pauses]
    for proof in proofs:
        is_around = proof in module.parents(statement, module.tree)
        is_before = is_around or flow.precedes(module, proof, statement)
        is_recent = not any(proof.lineno <= item.lineno < statement.lineno for item in pauses)
        if is_before and is_recent and not flow.is_elif(module, proof):
            return True
    return flow.always_reaches(module, statement, proofs, pauses.__contains__)

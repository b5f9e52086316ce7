"""Where a function calls the helper: once, at the latest point that precedes all its reads."""

import ast
from collections.abc import Sequence

from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import Scope

_Reads = Sequence[ast.expr | ast.stmt]


def place(function: Scope, reads: _Reads) -> ast.stmt | None:
    """The statement above which it stands. None if the grid may change before some read runs."""
    if any(flow.is_deferred(read, function.node) for read in reads):
        return None
    statement = flow.head(reads[0])
    while not all(flow.leads_to(statement, read) for read in reads):
        statement = flow.head(tree.parent(statement))
    for loop in flow.loops(statement, function.node):  # There it would run on each turn.
        if _is_unbroken(function, loop, reads):
            statement = loop
    return statement if _is_unbroken(function, statement, reads) else None


def _is_unbroken(function: Scope, statement: ast.stmt, reads: _Reads) -> bool:
    """Whether no other code runs between the statement's start and any run of a read."""
    since, until = tree.start(statement), max(map(tree.start, reads))
    for read in reads:  # In a loop that began since, a later line runs before the next turn.
        for loop in flow.loops(read, function.node):
            if tree.start(loop) >= since:
                until = max(until, tree.end(loop))
    return not any(since < tree.end(pause) <= until for pause in function.pauses)


def fails_without_grid(function: Scope, statement: ast.stmt, raising: _Reads) -> bool:
    """Whether one of the ``raising`` reads is sure to run after a statement's start.

    The helper raises without a grid, so it may stand only where the old code did too.
    """
    proofs = {tree.statement(read) for read in raising if flow.always_runs(read)}
    return flow.always_reaches(statement, proofs, set(map(tree.statement, function.pauses)))

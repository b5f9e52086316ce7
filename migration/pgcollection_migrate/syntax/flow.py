"""Control flow inside one function: what runs first, always, or only under a condition."""

import ast
from collections.abc import Container, Iterator

from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.tree import Comprehension, Function, dotted

#: A test, and the truth value that it is known to have had.
Condition = tuple[ast.expr, bool]

_CONSUMERS = ("all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple")
_JUMPS = ast.Return | ast.Raise | ast.Continue | ast.Break


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    """The blocks of a compound statement, in order."""
    found = [getattr(node, "body", [])]
    for clause in getattr(node, "handlers", None) or getattr(node, "cases", []):
        found.append(clause.body)
    found += [getattr(node, "orelse", []), getattr(node, "finalbody", [])]
    return list(filter(None, found))


def block_of(statement: ast.stmt) -> list[ast.stmt]:
    return next(block for block in blocks(tree.parent(statement)) if statement in block)


def leads_to(statement: ast.stmt, node: tree.Placed) -> bool:
    """Whether ``statement`` has always started by the time that ``node`` is reached."""
    return tree.start(statement) <= tree.start(node) < tree.end(block_of(statement)[-1])


def precedes(statement: ast.stmt, node: tree.Placed) -> bool:
    """Whether it has always finished by then."""
    return tree.end(statement) <= tree.start(node) and leads_to(statement, node)


def loops(node: ast.AST, top: ast.AST) -> list[ast.stmt]:
    """Those around ``node``, from the innermost outwards."""
    around = tree.parents(node, top)
    return [item for item in around if isinstance(item, ast.For | ast.AsyncFor | ast.While)]


def is_deferred(node: ast.AST, top: ast.AST) -> bool:
    """Whether ``node`` is in a closure or a generator expression of ``top``, and may run later."""
    for parent in tree.parents(node, top)[:-1]:
        is_consumed = dotted(getattr(tree.parent(parent), "func", None)) in _CONSUMERS
        is_lazy = isinstance(parent, ast.GeneratorExp) and not is_consumed
        if is_lazy or isinstance(parent, Function | ast.Lambda):
            return True
    return False


def always_runs(node: ast.AST) -> bool:
    """Whether ``node`` is sure to be evaluated whenever its statement starts."""
    for child, parent in tree.ancestry(node, tree.statement(node)):
        if isinstance(parent, ast.Lambda | Comprehension | ast.ExceptHandler | ast.match_case):
            return False
        if isinstance(parent, ast.BoolOp) and child is not parent.values[0]:
            return False
        if isinstance(parent, ast.IfExp | ast.Assert) and child is not parent.test:
            return False
        if isinstance(parent, ast.Compare) and child in parent.comparators[1:]:
            return False
    return True


def head(node: ast.AST) -> ast.stmt:
    """The statement above which a line can stand so that it runs before ``node``."""
    statement = tree.statement(node)
    parent = tree.parent(statement)
    while isinstance(parent, ast.If) and parent.col_offset == statement.col_offset:  # an ``elif``
        statement, parent = parent, tree.parent(parent)
    return statement


def conditions(node: ast.AST, top: ast.AST) -> Iterator[Condition]:
    """What is known to hold whenever ``node`` runs, from the innermost test outwards."""
    for child, parent in tree.ancestry(node, top):
        if isinstance(child, ast.stmt):
            block = block_of(child)
            for earlier in block[: block.index(child)]:
                yield from _proven_by_passing(earlier)
            if isinstance(parent, ast.If):
                yield from split(parent.test, block is parent.body)
        elif isinstance(parent, ast.IfExp) and child is not parent.test:
            yield from split(parent.test, child is parent.body)
        elif isinstance(parent, ast.BoolOp) and isinstance(child, ast.expr):
            for value in parent.values[: parent.values.index(child)]:
                yield from split(value, isinstance(parent.op, ast.And))


def _proven_by_passing(statement: ast.stmt) -> Iterator[Condition]:
    if isinstance(statement, ast.Assert):
        yield from split(statement.test, True)
    elif isinstance(statement, ast.If):
        if isinstance(statement.body[-1], _JUMPS):
            yield from split(statement.test, False)
        elif statement.orelse and isinstance(statement.orelse[-1], _JUMPS):
            yield from split(statement.test, True)


def split(test: ast.expr, truth: bool) -> Iterator[Condition]:
    """The simpler facts that follow from ``bool(test) == truth``."""
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, truth = test.operand, not truth
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == truth:
        for value in test.values:
            yield from split(value, truth)
    else:
        yield test, truth


def always_reaches(start: ast.stmt, goals: Container[ast.stmt], stops: Container[ast.stmt]) -> bool:
    """Whether every path from ``start`` raises or runs a goal, before it leaves or meets a stop."""

    def follow(block: list[ast.stmt]) -> bool | None:
        """None if some paths run past the block's end, and the others reach a goal."""
        for statement in block:
            if statement in goals or isinstance(statement, ast.Raise):
                return True
            if statement in stops or isinstance(statement, _JUMPS):
                return False
            if not isinstance(statement, Function | ast.ClassDef):
                outcomes = list(map(follow, blocks(statement)))
                if False in outcomes:
                    return False
                if isinstance(statement, ast.If) and outcomes == [True, True]:
                    return True
        return None

    block = block_of(start)
    outcome = follow(block[block.index(start) :])
    while outcome is None and isinstance(parent := tree.parent(start), ast.If | ast.With):
        start, block = parent, block_of(parent)
        outcome = follow(block[block.index(start) + 1 :])
    return bool(outcome)

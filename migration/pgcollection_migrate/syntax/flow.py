"""Control flow inside one function: what runs first, always, or only under a condition."""

from __future__ import annotations

import ast
from collections.abc import Callable, Container, Iterator
from typing import TypeAlias

from pgcollection_migrate.syntax.nodes import Comprehension, Function, called_name, dotted
from pgcollection_migrate.syntax.source import Placed, SourceFile

#: A test, and the truth value that it is known to have had.
Condition = tuple[ast.expr, bool]

Loop: TypeAlias = ast.For | ast.AsyncFor | ast.While

_CATCHING_MANAGERS = frozenset({"suppress", "raises", "assertRaises", "assertRaisesRegex"})
_BLOCKS = ("body", "orelse", "finalbody")
_JUMPS = ast.Return | ast.Raise | ast.Continue | ast.Break
_CONSUMERS = frozenset(
    {"all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple"}
)


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    """The blocks that a compound statement runs, in order. A definition runs none."""
    if isinstance(node, Function | ast.ClassDef):
        return []
    clauses = getattr(node, "handlers", None) or getattr(node, "cases", [])
    rest = [getattr(node, name, None) for name in ("orelse", "finalbody")]
    every = [getattr(node, "body", None), *(clause.body for clause in clauses), *rest]
    return [block for block in every if block]


def block_of(source: SourceFile, statement: ast.stmt) -> list[ast.stmt]:
    parent = source.parent(statement)
    candidates: list[list[ast.stmt]] = [getattr(parent, name, []) for name in _BLOCKS]
    return next(block for block in candidates if _holds(block, statement))


def _holds(block: list[ast.stmt], statement: ast.AST) -> bool:
    return (
        isinstance(statement, ast.stmt)
        and bool(block)
        and _place(block[0]) <= _place(statement) <= _place(block[-1])
    )


def _place(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def block_end(source: SourceFile, statement: ast.stmt) -> int:
    return source.end(block_of(source, statement)[-1])


def precedes(source: SourceFile, statement: ast.stmt, node: Placed) -> bool:
    """Whether ``statement`` has always run by the time that ``node`` is reached."""
    return source.end(statement) <= source.start(node) < block_end(source, statement)


def loops(source: SourceFile, node: ast.AST, top: ast.AST) -> list[ast.stmt]:
    return [parent for parent in source.parents(node, top) if isinstance(parent, Loop)]


def is_deferred(source: SourceFile, node: ast.AST) -> bool:
    """Whether ``node`` may run after its statement: in a lambda or a generator expression."""
    for _, parent in source.ancestry(node, source.statement(node)):
        if isinstance(parent, ast.Lambda):
            return True
        if isinstance(parent, ast.GeneratorExp):
            user = source.parent(parent)
            if not (isinstance(user, ast.Call) and dotted(user.func) in _CONSUMERS):
                return True
    return False


def always_runs(source: SourceFile, node: ast.AST) -> bool:
    """Whether ``node`` is evaluated whenever its statement starts."""
    below = None
    for child, parent in source.ancestry(node, source.statement(node)):
        if isinstance(parent, Comprehension):
            if child is not parent.generators[0] or below is not parent.generators[0].iter:
                return False
        elif _may_skip(parent, child):
            return False
        below = child
    return True


def _may_skip(parent: ast.AST, child: ast.AST) -> bool:
    if isinstance(parent, ast.BoolOp):
        return child is not parent.values[0]
    if isinstance(parent, ast.IfExp | ast.Assert):
        return child is not parent.test
    if isinstance(parent, ast.Compare):
        return child in parent.comparators[1:]
    return isinstance(parent, ast.Lambda | ast.ExceptHandler | ast.match_case)


def is_elif(source: SourceFile, statement: ast.stmt) -> bool:
    parent = source.parent(statement)
    in_else = isinstance(parent, ast.If) and parent.orelse == [statement]
    return in_else and statement.col_offset == getattr(parent, "col_offset", None)


def head(source: SourceFile, node: ast.AST) -> ast.stmt:
    """The statement above which a line can stand so that it runs before ``node``."""
    statement = source.statement(node)
    while is_elif(source, statement):
        statement = source.statement(source.parent(statement))
    return statement


def conditions(source: SourceFile, node: ast.AST, top: ast.AST) -> Iterator[Condition]:
    """What is known to hold whenever ``node`` runs, from the innermost test outwards."""
    for child, parent in source.ancestry(node, top):
        if isinstance(child, ast.stmt):
            for earlier in block_of(source, child):
                if earlier is child:
                    break
                yield from _after(earlier)
        if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
            taken = child is parent.body or (
                isinstance(parent, ast.If) and _holds(parent.body, child)
            )
            yield from split(parent.test, taken)
        elif isinstance(parent, ast.BoolOp):
            for value in parent.values:
                if value is child:
                    break
                yield from split(value, isinstance(parent.op, ast.And))


def _after(statement: ast.stmt) -> Iterator[Condition]:
    """What getting past a statement proves."""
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


def caught(source: SourceFile, node: ast.AST, top: ast.AST, among: set[str]) -> set[str]:
    """Which of these exceptions the innermost block that catches any of them catches."""
    for child, parent in source.ancestry(node, top):
        kinds: list[ast.expr | None] = []
        if isinstance(parent, ast.Try | ast.TryStar) and _holds(parent.body, child):
            kinds = [handler.type for handler in parent.handlers]
        elif isinstance(parent, ast.With) and isinstance(child, ast.stmt):
            for item in (item.context_expr for item in parent.items):
                if isinstance(item, ast.Call) and called_name(item) in _CATCHING_MANAGERS:
                    kinds += item.args
        names = {
            dotted(item) or "BaseException"
            for kind in kinds
            for item in (kind.elts if isinstance(kind, ast.Tuple) else [kind])
        }
        if names & among:
            return names & among
    return set()


def always_reaches(
    source: SourceFile,
    start: ast.stmt,
    goals: Container[ast.stmt],
    stops: Callable[[ast.stmt], bool],
) -> bool:
    """Whether every path from ``start`` raises or runs a goal, before a statement that stops."""
    block = block_of(source, start)
    outcome = _follow(block[block.index(start) :], goals, stops)
    while outcome is None and isinstance(parent := source.parent(start), ast.If | ast.With):
        start, block = parent, block_of(source, parent)
        outcome = _follow(block[block.index(start) + 1 :], goals, stops)
    return bool(outcome)


def _follow(
    block: list[ast.stmt], goals: Container[ast.stmt], stops: Callable[[ast.stmt], bool]
) -> bool | None:
    """True if all paths reach a goal, False if one may leave first, None if some run past it."""
    for statement in block:
        if statement in goals or isinstance(statement, ast.Raise):
            return True
        if isinstance(statement, _JUMPS) or stops(statement):
            return False
        outcomes = [_follow(inner, goals, stops) for inner in blocks(statement)]
        if False in outcomes:
            return False
        if isinstance(statement, ast.If) and outcomes == [True, True]:
            return True
        if isinstance(statement, ast.With) and outcomes == [True]:
            return not any(
                called_name(i.context_expr) in _CATCHING_MANAGERS for i in statement.items
            )
    return None

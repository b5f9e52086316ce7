"""Where a node stands: in its tree, and in its file."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

Placed: TypeAlias = ast.expr | ast.stmt | ast.arg | ast.keyword | ast.alias


def link(root: ast.Module) -> dict[type, list[Any]]:
    """Tell each node its parent. Give all the nodes by their type."""
    nodes: list[Any] = [root]
    by_type = defaultdict(list)
    for node in nodes:  # The list grows. ``ast.walk`` would take three times as long.
        by_type[type(node)].append(node)
        if type(node) is ast.Name or type(node) is ast.Constant:  # These are half of all nodes.
            continue
        for field in node._fields:
            value = getattr(node, field)
            if isinstance(value, list):
                for child in value:
                    if isinstance(child, ast.AST):
                        child.parent = node  # type: ignore[attr-defined]
                        nodes.append(child)
            elif isinstance(value, ast.AST) and field != "ctx":
                value.parent = node  # type: ignore[attr-defined]
                nodes.append(value)
    return by_type


def parent(node: ast.AST) -> ast.AST:
    return node.parent  # type: ignore[attr-defined, no-any-return]


def ancestry(node: ast.AST, top: ast.AST | None = None) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each (child, parent) on the way from ``node`` up to ``top``, or to the module."""
    while node is not top and not isinstance(node, ast.Module):
        child, node = node, parent(node)
        yield child, node


def parents(node: ast.AST, top: ast.AST | None = None) -> list[ast.AST]:
    return [above for _, above in ancestry(node, top)]


def statement(node: ast.AST) -> ast.stmt:
    while not isinstance(node, ast.stmt):
        node = parent(node)
    return node


def call_of(node: ast.AST) -> ast.Call | None:
    """The call in which ``node`` is what is called."""
    above = parent(node)
    return above if isinstance(above, ast.Call) and above.func is node else None


def call_taking(node: ast.AST) -> ast.Call | None:
    """The call to which ``node`` is an argument."""
    above = parent(node)
    if isinstance(above, ast.keyword):
        above = parent(above)
    return above if isinstance(above, ast.Call) and above.func is not node else None


def target_of(node: ast.AST) -> ast.expr | None:
    """What ``node`` is assigned to."""
    above = parent(node)
    if isinstance(above, ast.Assign) and above.value is node:
        return above.targets[0]
    return above.target if isinstance(above, ast.AnnAssign) and above.value is node else None


def start(node: Placed) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end(node: Placed) -> tuple[int, int]:
    return last_line(node), node.end_col_offset or 0


def first_line(node: ast.stmt) -> int:
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    return decorators[0].lineno if decorators else node.lineno


def last_line(node: Placed) -> int:
    return node.end_lineno or node.lineno

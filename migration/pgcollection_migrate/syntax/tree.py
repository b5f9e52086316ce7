"""Small questions about an ``ast`` node: what it spells, and where it stands."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Import: TypeAlias = ast.Import | ast.ImportFrom
Comprehension: TypeAlias = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Placed: TypeAlias = ast.expr | ast.stmt | ast.arg | ast.keyword | ast.alias


def dotted(node: ast.AST | None) -> str:
    """``a.b.c`` for a chain of attributes on a name, and "" for anything else."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST | None) -> str:
    """The name in which an expression ends: ``c`` for ``c``, ``a.b.c`` and ``f().c``."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def called_name(node: ast.AST | None) -> str:
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def string(node: ast.AST | None) -> str:
    """The text of a string literal, and "" for anything else."""
    value = constant(node)
    return value if isinstance(value, str) else ""


def strings(node: ast.AST | None) -> list[str]:
    """The items of a list or tuple that holds only string literals."""
    items = node.elts if isinstance(node, ast.List | ast.Tuple) else []
    texts = list(filter(None, map(string, items)))
    return texts if len(texts) == len(items) else []


def constant(node: ast.AST | None) -> object:
    return node.value if isinstance(node, ast.Constant) else None


def argument(call: ast.Call, index: int) -> ast.expr | None:
    return call.args[index] if index < len(call.args) else None


def keyword(call: ast.Call, name: str | None) -> ast.expr | None:
    """The argument passed under ``name``; for None, the first ``**`` argument."""
    return next((item.value for item in call.keywords if item.arg == name), None)


def code_of(owner: Function | ast.ClassDef | ast.Module) -> list[ast.stmt]:
    """Its body without the docstring."""
    has_docstring = ast.get_docstring(owner, clean=False) is not None
    return owner.body[has_docstring:]


def is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def words_in(node: ast.expr | None) -> set[str]:
    """The names in an expression, such as an annotation, quoted or not."""
    return set(re.findall(r"\w+", ast.unparse(node))) if node else set()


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

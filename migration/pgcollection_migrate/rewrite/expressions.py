"""The text of the expressions that replace reads."""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Iterable

from pgcollection_migrate.planning.supplies import Supply
from pgcollection_migrate.syntax.scopes import Module, Scope
from pgcollection_migrate.syntax.source import Placed


class Binds(enum.IntEnum):
    """How tightly an expression holds together."""

    TERNARY = 0
    BOOLEAN = 1
    COMPARISON = 2
    ATOM = 3


def fitted(module: Module, node: Placed, text: str, binds: Binds) -> str:
    """``text`` as it must be written in the place of ``node``."""
    before = module.slice(max(module.start(node) - 80, 0), module.start(node))
    after = module.slice(module.end(node), module.end(node) + 80)
    enclosed = before.rstrip().endswith("(") and after.lstrip().startswith(")")
    if binds < _asked(module.parent(node), node) and not enclosed:
        text = f"({text})"
    for _, parent in module.ancestry(node, module.statement(node)):
        if isinstance(parent, ast.JoinedStr):  # Python 3.11 forbids its own quote inside it.
            opened = re.findall(r"""(?i)\b(?:fr?|rf)(["'])""", module.text(parent))
            return text if opened[:1] == ["'"] else text.replace('"', "'")
    return text


def _asked(parent: ast.AST, node: ast.AST) -> Binds:
    if isinstance(parent, ast.Call):
        return Binds.ATOM if node is parent.func else Binds.TERNARY
    if isinstance(parent, ast.BoolOp) or (isinstance(parent, ast.UnaryOp) and is_not(parent)):
        return Binds.COMPARISON
    if isinstance(parent, ast.IfExp | ast.If | ast.While | ast.comprehension | ast.FormattedValue):
        return Binds.BOOLEAN
    loose = ast.stmt | ast.keyword | ast.Tuple | ast.List | ast.Set | ast.Dict | ast.Lambda
    return Binds.TERNARY if isinstance(parent, loose) else Binds.ATOM


def is_not(node: ast.AST) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def listed(fields: Iterable[str]) -> str:
    return "[" + ", ".join(f'"{field}"' for field in fields) + "]"


def helper_call(helper: str, supply: Supply, scope: Scope, fields: Iterable[str]) -> str:
    """The owner is what a caller passes the collection to: a function, or a class."""
    is_argument = supply.text.isidentifier()
    function = supply.holder if supply.holder and is_argument else scope.outermost
    if function.cls and (function.name == "__init__" or not is_argument):
        owner = function.cls.name
    else:
        owner = f"{function.cls.name}.{function.name}" if function.cls else function.name
    return f'{helper}({supply.text}, owner="{owner}", required={listed(fields)})'

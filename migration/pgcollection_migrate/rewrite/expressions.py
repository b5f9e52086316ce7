"""Fit a new expression into the place of an old one."""

from __future__ import annotations

import ast
import enum
import re

from pgcollection_migrate.syntax.scopes import Module


class Precedence(enum.IntEnum):
    CONDITIONAL = 0
    BOOLEAN = 1
    COMPARISON = 2
    ATOM = 3


_OF_NODE = {
    ast.IfExp: Precedence.CONDITIONAL,
    ast.BoolOp: Precedence.BOOLEAN,
    ast.Compare: Precedence.COMPARISON,
}


def fitted(module: Module, node: ast.expr, text: str) -> str:
    """``text`` with the parentheses and quotes that it needs in the place of ``node``."""
    new = ast.parse(f"({text}\n)", mode="eval").body
    if _OF_NODE.get(type(new), Precedence.ATOM) < _asked(module.parent(node), node):
        text = f"({text})"
    for parent in module.parents(node, module.statement(node)):
        if isinstance(parent, ast.JoinedStr):  # Python 3.11 forbids its own quote inside it.
            opened = re.findall(r"""(?i)\b(?:fr?|rf)(["'])""", module.text(parent))
            return text if opened[:1] == ["'"] else text.replace('"', "'")
    return text


def _asked(parent: ast.AST, node: ast.AST) -> Precedence:
    if isinstance(parent, ast.Call):
        return Precedence.ATOM if node is parent.func else Precedence.CONDITIONAL
    if isinstance(parent, ast.Subscript):
        return Precedence.ATOM if node is parent.value else Precedence.CONDITIONAL
    if isinstance(parent, ast.BoolOp):
        return Precedence.COMPARISON
    if isinstance(parent, ast.IfExp | ast.If | ast.While | ast.comprehension | ast.FormattedValue):
        return Precedence.BOOLEAN
    loose = ast.stmt | ast.keyword | ast.Tuple | ast.List | ast.Set | ast.Dict | ast.Lambda
    return Precedence.CONDITIONAL if isinstance(parent, loose) else Precedence.ATOM

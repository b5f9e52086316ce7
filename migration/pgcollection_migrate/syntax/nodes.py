"""Small questions about single ``ast`` nodes."""

from __future__ import annotations

import ast
import re
from typing import TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Import: TypeAlias = ast.Import | ast.ImportFrom
Comprehension: TypeAlias = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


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


def string(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def strings(node: ast.AST | None) -> list[str] | None:
    """The items of a list or tuple of string literals."""
    if not isinstance(node, ast.List | ast.Tuple):
        return None
    items = [text for item in node.elts if (text := string(item)) is not None]
    return items if len(items) == len(node.elts) else None


def keyword(call: ast.Call, name: str | None) -> ast.expr | None:
    """The argument passed under ``name``; for None, the first ``**`` argument."""
    return next((item.value for item in call.keywords if item.arg == name), None)


def positional(function: Function | ast.Lambda) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args]


def parameters(function: Function | ast.Lambda) -> list[ast.arg]:
    args = function.args
    every = [*positional(function), args.vararg, *args.kwonlyargs, args.kwarg]
    return [parameter for parameter in every if parameter]


def defaults(function: Function | ast.Lambda) -> dict[str, ast.expr]:
    args = function.args
    pairs = [
        *zip(reversed(positional(function)), reversed(args.defaults), strict=False),
        *zip(args.kwonlyargs, args.kw_defaults, strict=True),
    ]
    return {parameter.arg: value for parameter, value in pairs if value}


def docstring(owner: Function | ast.ClassDef | ast.Module) -> ast.Expr | None:
    first = owner.body[0] if owner.body else None
    return first if isinstance(first, ast.Expr) and string(first.value) is not None else None


def is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def annotation_words(annotation: ast.expr | None) -> set[str]:
    """The names in an annotation, quoted or not."""
    return set(re.findall(r"\w+", ast.unparse(annotation))) if annotation else set()

"""Small questions about single ``ast`` nodes."""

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

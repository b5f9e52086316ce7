"""Autograd functions, whose inputs are positional and each need a gradient from ``backward``."""

from __future__ import annotations

import ast

from pgcollection_migrate.analysis.classes import Hierarchy, own_method
from pgcollection_migrate.syntax.nodes import called_name, is_none, positional
from pgcollection_migrate.syntax.scopes import Scope

#: Methods whose arguments or results mirror the inputs too.
_MIRRORS = frozenset({"setup_context", "jvp", "vjp", "vmap", "symbolic", "apply"})


def is_autograd_method(hierarchy: Hierarchy, function: Scope) -> bool:
    return (
        function.cls is not None
        and function.name in {"forward", "backward", *_MIRRORS}
        and any(base.endswith("Function") for base in hierarchy.outside_bases(function.cls))
    )


def can_gain_input(hierarchy: Hierarchy, cls: Scope) -> bool:
    forward, backward = own_method(cls, "forward"), own_method(cls, "backward")
    if not (forward and backward and forward.first_parameter and backward.first_parameter):
        return False
    if _MIRRORS & cls.bindings.keys() or len(hierarchy.family(cls)) > 1:
        return False
    if not all(_is_indexed(cls, use) for use in cls.spelt("needs_input_grad")):
        return False  # That tuple would grow.
    arguments = forward.function.args
    if arguments.vararg or arguments.kwarg or arguments.kwonlyargs:
        return False
    returned = [item for item in backward.statements if isinstance(item, ast.Return)]
    return all(gradient_count(item, inputs(forward)) for item in returned)


def _is_indexed(cls: Scope, node: ast.expr) -> bool:
    parent = cls.module.parent(node)
    return isinstance(parent, ast.Subscript) and isinstance(parent.slice, ast.Constant)


def inputs(forward: Scope) -> list[str]:
    return [parameter.arg for parameter in positional(forward.function)[1:]]


def gradient_count(statement: ast.Return, names: list[str]) -> int | None:
    """How many gradients ``backward`` returns here, where that can be seen."""
    value = statement.value
    if isinstance(value, ast.Tuple):
        starred = any(isinstance(item, ast.Starred) for item in value.elts)
        return None if starred else len(value.elts)
    may_be_tuple = called_name(value) in ("tuple", "backward", "grad") or (
        isinstance(value, ast.BinOp) and ast.Tuple in (type(value.left), type(value.right))
    )
    return 1 if value and not may_be_tuple and (len(names) == 1 or is_none(value)) else None

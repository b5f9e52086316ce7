"""Autograd functions, whose inputs are positional and each need a gradient from ``backward``."""

import ast

from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.nodes import called_name, constant, is_none
from pgcollection_migrate.syntax.scopes import Scope

#: Further methods whose arguments or results mirror the inputs.
HOOKS = frozenset({"setup_context", "jvp", "vjp", "vmap", "symbolic", "apply"})


def can_gain_input(cls: Scope) -> bool:
    forward, backward = cls.method("forward"), cls.method("backward")
    if not (forward and backward and forward.positional) or HOOKS & cls.bindings.keys():
        return False
    if len(forward.parameters) > len(forward.positional):
        return False
    for use in cls.spelt("needs_input_grad"):  # That tuple would grow.
        if constant(getattr(tree.parent(use), "slice", None)) is None:
            return False
    return all(gradient_count(statement.value, forward) for statement in backward.returns)


def gradient_count(returned: ast.expr | None, forward: Scope) -> int:
    """How many gradients ``backward`` returns here, or 0 where that cannot be seen."""
    match returned:
        case ast.Tuple(elts=items):
            return 0 if any(isinstance(item, ast.Starred) for item in items) else len(items)
        case None | ast.BinOp(left=ast.Tuple()) | ast.BinOp(right=ast.Tuple()):
            return 0
    if called_name(returned) in ("tuple", "backward", "grad"):
        return 0
    return int(is_none(returned) or len(forward.positional) == 2)  # ``ctx`` and one input

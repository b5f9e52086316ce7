"""What a call passes already, and what can be added to it."""

from __future__ import annotations

import ast

from pgcollection_migrate.planning import autograd
from pgcollection_migrate.planning.callers import Use
from pgcollection_migrate.planning.supplies import Supply
from pgcollection_migrate.syntax.nodes import dotted, keyword, positional


def passed_for(use: Use, name: str) -> ast.expr | None:
    """What the call passes for a parameter of the callee."""
    if use.call is None or not use.callee.is_function:
        return None
    names = [parameter.arg for parameter in positional(use.callee.function)]
    index = names.index(name) - use.implicit if name in names else len(use.call.args)
    return keyword(use.call, name) or next(iter(use.call.args[index : index + 1]), None)


def forwards_own_kwargs(use: Use) -> bool:
    function = use.scope.named
    kwargs = function.function.args.kwarg if function.is_function else None
    unpacked = [item.value for item in use.call.keywords if not item.arg] if use.call else []
    return kwargs is not None and [*map(dotted, unpacked)] == [kwargs.arg]


def by_keyword(use: Use, call: ast.Call, name: str, supply: Supply, *, is_new: bool) -> str | None:
    """The argument to add, unless the call may already fill the parameter by unpacking."""
    callee = use.callee.function if use.callee.is_function else None
    could_arrive = not is_new or (callee and callee.args.kwarg)
    taken_out = forwards_own_kwargs(use) and supply.holder is use.scope.named
    if keyword(call, None) and could_arrive and not taken_out:
        return None
    is_positional = callee and any(parameter.arg == name for parameter in positional(callee))
    if (is_positional and not _is_plain(use, call)) or _is_fragile(use, call, supply):
        return None
    return f"{name}={supply.text}"


def by_position(use: Use, call: ast.Call, name: str, supply: Supply) -> str | None:
    """The arguments to add to ``apply``: the defaults that the call left out, then the supply."""
    forward = use.callee
    names = [*autograd.inputs(forward), name]
    skipped = [forward.default(item) for item in names[len(call.args) : names.index(name)]]
    literals = [forward.module.text(item) for item in skipped if isinstance(item, ast.Constant)]
    if call.keywords or len(literals) < len(skipped) or not _is_plain(use, call):
        return None
    return None if _is_fragile(use, call, supply) else ", ".join([*literals, supply.text])


def _is_plain(use: Use, call: ast.Call) -> bool:
    """Whether all of its positional arguments can be counted: no ``*``, and no ``partial``."""
    return call.func is use.node and not any(isinstance(item, ast.Starred) for item in call.args)


def _is_fragile(use: Use, call: ast.Call, supply: Supply) -> bool:
    """In an f-string, Python 3.11 may misplace a node, and allows few quotes."""
    module = use.scope.module
    parents = (parent for _, parent in module.ancestry(call, module.statement(call)))
    if not any(isinstance(parent, ast.JoinedStr) for parent in parents):
        return False
    misplaced = not module.text(call).startswith(dotted(call.func) or "\0")
    prints_source = module.slice(module.end(call), module.end(call) + 4).lstrip().startswith("=")
    return misplaced or prints_source or '"' in supply.text

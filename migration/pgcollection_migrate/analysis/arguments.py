"""What a call's arguments hold, as far as the function writes it out."""

from __future__ import annotations

import ast

from pgcollection_migrate.syntax.nodes import dotted, is_none, string
from pgcollection_migrate.syntax.scopes import Scope

#: Among the keys: there may be any others.
UNKNOWN = None


def unpacked_keys(scope: Scope, call: ast.Call) -> set[str | None]:
    keys: set[str | None] = set()
    for item in call.keywords:
        if item.arg is None:
            keys |= _keys(scope.named, item.value)
    return keys


def may_be_none(scope: Scope, argument: ast.expr | None) -> bool:
    """None itself, or a variable that starts as None and that the function never tests."""
    if not isinstance(argument, ast.Name):
        return is_none(argument)
    for binding in scope.lookup(argument.id, argument):
        is_parameter = isinstance(binding.node, ast.arg)
        if is_none(binding.scope.default(argument.id) if is_parameter else binding.value):
            return binding.scope.is_function and not binding.scope.tests(argument.id)
    return False


def _keys(scope: Scope, value: ast.expr) -> set[str | None]:
    if isinstance(value, ast.Dict):
        return set(map(string, value.keys))
    if isinstance(value, ast.Call) and dotted(value.func) == "dict" and not value.args:
        return {item.arg for item in value.keywords}
    if isinstance(value, ast.IfExp):
        return _keys(scope, value.body) | _keys(scope, value.orelse)
    if isinstance(value, ast.Name) and scope.is_function and value.id in scope.bindings:
        return _keys_of_local(scope, value.id)
    return {UNKNOWN}


def _keys_of_local(scope: Scope, name: str) -> set[str | None]:
    keys: set[str | None] = {UNKNOWN} if scope.parameter(name) else set()
    for use in scope.uses(name):
        parent = scope.module.parent(use)
        is_unpacked = isinstance(parent, ast.keyword) and parent.arg is None
        if isinstance(parent, ast.Assign) and name not in map(dotted, ast.walk(parent.value)):
            keys |= _keys(scope, parent.value)
        elif not is_unpacked:
            keys.add(string(getattr(parent, "slice", None)))
    return keys

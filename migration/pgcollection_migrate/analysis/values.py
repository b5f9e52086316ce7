"""Follow a function or a class that is kept in a variable or a table to where it is called."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import TypeAlias

from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.project import Place
from pgcollection_migrate.syntax.nodes import Function, defaults, dotted, is_load, last_name
from pgcollection_migrate.syntax.scopes import Module, Scope

#: For an argument of a call, the function of the project that gets it and the parameter's name.
Receiver: TypeAlias = Callable[[Module, ast.expr], tuple[Scope, str] | None]


def calls_of_value(
    hierarchy: Hierarchy, start: Place, receiver: Receiver | None = None
) -> list[tuple[Module, ast.Call]]:
    """The calls that may run a value. With ``receiver``, it is followed into functions too."""
    calls, places = [], [start]
    for module, node in places:  # The list grows.
        if call := module.call_of(node):
            calls.append((module, call))
            continue
        following = _next_places(hierarchy, module, node)
        if receiver and (parameter := receiver(module, node)):
            following = _loads(*parameter)
        places += [place for place in following if place not in places]
    return calls


def _next_places(hierarchy: Hierarchy, module: Module, node: ast.expr) -> list[Place]:
    """The expressions to which ``node`` gives its value. A table stands for its entries."""
    parent = module.parent(node)
    if isinstance(parent, ast.IfExp | ast.BoolOp | ast.Dict | ast.List | ast.Tuple):
        return [(module, parent)]
    if isinstance(parent, ast.Subscript) and parent.value is node:
        return [(module, parent)]
    if isinstance(parent, ast.Attribute) and parent.attr == "get":
        return [(module, module.call_of(parent) or node)]
    if isinstance(parent, ast.Assign) and parent.value is node:
        return _uses_of_target(hierarchy, module, parent.targets[0])
    if isinstance(parent, ast.AnnAssign) and parent.value is node:
        return _uses_of_target(hierarchy, module, parent.target)
    if isinstance(parent, ast.arguments) and isinstance(owner := module.parent(parent), Function):
        names = {default: name for name, default in defaults(owner).items()}
        return _loads(module.scope(owner), names[node])
    return []


def _uses_of_target(hierarchy: Hierarchy, module: Module, target: ast.expr) -> list[Place]:
    while isinstance(target, ast.Subscript):
        target = target.value
    scope, name = module.scope_of(target), last_name(target)
    cls = scope if scope.is_class else scope.outermost.cls
    places: list[Place] = []
    if cls and (scope.is_class or dotted(target) == f"self.{name}"):
        for member in hierarchy.family(cls):
            places += _loads(member, f"self.{name}") + _loads(member, f"cls.{name}")
    elif scope.is_function and dotted(target):
        places = _loads(scope, dotted(target))
    elif isinstance(target, ast.Name):
        for user, node in hierarchy.project.references(name):
            if is_load(node) and (user is module or user.mentions(module.package_name)):
                places.append((user, node))
    return places


def _loads(scope: Scope, name: str) -> list[Place]:
    return [(scope.module, use) for use in scope.uses(name) if is_load(use)]

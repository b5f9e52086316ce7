"""A single group that is already at hand, such as a ``cp_group`` argument."""

from __future__ import annotations

import ast
import re

from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.reads import Finder, Read
from pgcollection_migrate.analysis.rules import Rule
from pgcollection_migrate.planning.arguments import passed_for
from pgcollection_migrate.planning.callers import Callers
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import dotted, is_none
from pgcollection_migrate.syntax.scopes import Binding, Scope

#: A ``dp_group`` is as often the group with context parallelism as the one without.
_UNAMBIGUOUS = ("tp", "pp", "cp", "ep")


def group_at_hand(finder: Finder, hierarchy: Hierarchy, read: Read) -> str | None:
    """An expression for the read's own group, where one is sure to hold it."""
    function, name = read.scope.named, f"{read.field}_group"
    if read.field not in _UNAMBIGUOUS or read.guards or not function.is_function:
        return None
    if read.field == "tp" and re.search(rb"(?i)expert", read.module.data):
        return None  # Expert layers keep their expert-TP group under the same name.
    bindings = read.scope.lookup(name)
    if bindings and bindings[0].scope is function and function.parameter(name):
        usable = _is_required(hierarchy, function, name)
        return name if usable or _falls_back(finder, read, bindings, read.node) else None
    method = function.outermost
    if not method.cls or not method.receiver or method.name == "__init__":
        return None
    stores = [
        item for cls in hierarchy.family(method.cls) for item in hierarchy.attribute(cls, name)
    ]
    if len(set(stores)) == 1 and _is_kept_argument(finder, hierarchy, read, stores[0]):
        return f"{method.receiver}.{name}"
    return None


def _is_required(hierarchy: Hierarchy, function: Scope, name: str) -> bool:
    """An argument that every caller passes, with no sign that it may be None."""
    optional = rf"\b{name}( (is|or|if)\b|:[^,]*(Optional|None))|(if|not) {name}\b"
    return (
        len(function.bindings[name]) == 1
        and function.default(name) is None
        and not re.search(optional, function.text)
        and not any(
            _may_be_none(use.scope, passed_for(use, name))
            for use in Callers(hierarchy).of(function)
        )
    )


def _may_be_none(scope: Scope, argument: ast.expr | None) -> bool:
    """None itself, or a variable that is set to it or has it as its default."""
    if not isinstance(argument, ast.Name):
        return is_none(argument)
    return any(
        is_none(item.value)
        or (isinstance(item.node, ast.arg) and is_none(item.scope.default(argument.id)))
        for item in scope.lookup(argument.id, argument)
    )


def _falls_back(finder: Finder, read: Read, bindings: list[Binding], use: ast.expr) -> bool:
    """Whether, before ``use``, a missing argument was replaced by the read's own group."""
    if len(bindings) != 2:
        return False
    module, assigned = bindings[1].scope.module, bindings[1]
    statement = module.statement(assigned.node)
    for other in finder.reads(module):
        if module.statement(other.node) is statement and _is_fallback_for(other, read):
            test = statement if other.call is not assigned.value else module.parent(statement)
            plain = not isinstance(getattr(test, "test", None), ast.BoolOp)
            return plain and isinstance(test, ast.stmt) and flow.precedes(module, test, use)
    return False


def _is_fallback_for(other: Read, read: Read) -> bool:
    plain = other.call is not None and not (other.call.args or other.call.keywords)
    guarded = [dotted(guard) for guard in other.guards] == [f"{read.field}_group"]
    return plain and guarded and other.rule is Rule.GROUP and other.field == read.field


def _is_kept_argument(finder: Finder, hierarchy: Hierarchy, read: Read, store: Binding) -> bool:
    init, name, module = store.scope, f"{read.field}_group", store.scope.module
    statement = module.statement(store.node)
    if init.name != "__init__" or not store.value or module.parent(statement) is not init.node:
        return False
    if not init.parameter(name) or re.search(
        rf"{init.receiver}\.\w+\(",
        module.slice(module.start(init.function), module.start(statement)),
    ):
        return False
    if dotted(store.value) != name:  # ``self.tp_group = tp_group or get_..._group()``
        others = (item for item in finder.reads(module) if module.statement(item.node) is statement)
        return any(_is_fallback_for(other, read) for other in others)
    # Whoever builds a layer may hand it the expert group, so a name proves nothing for TP.
    by_name = read.field != "tp" and _is_required(hierarchy, init, name)
    return by_name or _falls_back(finder, read, init.bindings[name], store.value)

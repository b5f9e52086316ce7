"""A Megatron config that is at hand, which holds the number of virtual pipeline stages."""

from __future__ import annotations

import re

from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.project import External
from pgcollection_migrate.analysis.reads import Read
from pgcollection_migrate.planning.translate import VIRTUAL_SIZE
from pgcollection_migrate.syntax.nodes import parameters
from pgcollection_migrate.syntax.scopes import Scope

_CONFIG = re.compile(r"megatron\.core\.(.*\.)?(ModelParallel|(MLA)?Transformer)Config")
_HOLDS_CONFIG = re.compile(r"megatron\.core\..*(Module|Model|Layer|Block)")


def config_at_hand(hierarchy: Hierarchy, read: Read) -> str | None:
    """The one config in reach, unless the code sets its size or compares it with the globals."""
    method, module = read.scope.outermost, read.module
    if not method.is_function or VIRTUAL_SIZE in module.text(module.statement(read.node)):
        return None
    if re.search(rf"\.{VIRTUAL_SIZE} *=(?!=)", method.text):
        return None
    found = [
        item.arg
        for scope in read.scope.outwards()
        if scope.is_function
        for item in parameters(scope.function)
        if [binding.node for binding in read.scope.lookup(item.arg)] == [item]
        and scope.default(item.arg) is None
        and _is_config(hierarchy, hierarchy.project.resolve(module, item.annotation))
    ]
    if not found and method.cls and _has_config(hierarchy, method.cls, method):
        found = [f"{method.receiver}.config"]
    return found[0] if len(found) == 1 else None


def _is_config(hierarchy: Hierarchy, cls: object) -> bool:
    if isinstance(cls, Scope) and cls.is_class:
        return any(map(_CONFIG.fullmatch, hierarchy.outside_bases(cls)))
    return isinstance(cls, External) and bool(_CONFIG.fullmatch(cls.name))


def _has_config(hierarchy: Hierarchy, cls: Scope, method: Scope) -> bool:
    """Megatron's modules keep theirs as ``config``; one that a subclass sets must be such too."""
    if not method.receiver or method.name == "__init__":
        return False
    for store in hierarchy.attribute(cls, "config"):
        argument = store.scope.parameter(getattr(store.value, "id", ""))
        annotation = argument and argument.annotation
        if not _is_config(hierarchy, hierarchy.project.resolve(store.scope.module, annotation)):
            return False
    return any(map(_HOLDS_CONFIG.fullmatch, hierarchy.outside_bases(cls)))

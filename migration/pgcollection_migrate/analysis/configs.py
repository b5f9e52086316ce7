"""A Megatron config that is at hand, which holds the number of virtual pipeline stages."""

from __future__ import annotations

import re

from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.project import External, Value
from pgcollection_migrate.syntax.nodes import parameters
from pgcollection_migrate.syntax.scopes import NameBinding, Scope

VIRTUAL_SIZE = "virtual_pipeline_model_parallel_size"
VIRTUAL_ACCESSOR = "get_virtual_pipeline_model_parallel_world_size"

_CONFIG = re.compile(r"megatron\.core\.(.*\.)?(ModelParallel|(MLA)?Transformer)Config")
_HOLDS_CONFIG = re.compile(r"megatron\.core\..*(Module|Model|Layer|Block)")


def config_at_hand(hierarchy: Hierarchy, scope: Scope) -> str | None:
    """The one config in reach: an annotated argument, or that of a Megatron module."""
    found = [
        item.arg
        for function in scope.outwards()
        if function.is_function
        for item in parameters(function.function)
        if [binding.node for binding in scope.lookup(item.arg)] == [item]
        and function.default(item.arg) is None
        and _is_config(hierarchy, hierarchy.project.resolve(scope.module, item.annotation))
    ]
    method = scope.outermost
    if not found and method.cls and method.receiver and method.name != "__init__":
        is_module = any(map(_HOLDS_CONFIG.fullmatch, hierarchy.outside_bases(method.cls)))
        stores = hierarchy.attribute(method.cls, "config")
        if is_module and all(_stores_config(hierarchy, store) for store in stores):
            found = [f"{method.receiver}.config"]
    return found[0] if len(found) == 1 else None


def _is_config(hierarchy: Hierarchy, cls: Value) -> bool:
    if isinstance(cls, Scope) and cls.is_class:
        return any(map(_CONFIG.fullmatch, hierarchy.outside_bases(cls)))
    return isinstance(cls, External) and bool(_CONFIG.fullmatch(cls.name))


def _stores_config(hierarchy: Hierarchy, store: NameBinding) -> bool:
    argument = store.scope.parameter(getattr(store.value, "id", ""))
    annotation = argument.annotation if argument else None
    return _is_config(hierarchy, hierarchy.project.resolve(store.scope.module, annotation))

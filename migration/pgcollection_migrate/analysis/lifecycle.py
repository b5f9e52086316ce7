"""Code that sets up, replaces or destroys the global grid, and code that asks whether it exists."""

from __future__ import annotations

import ast
import re

from pgcollection import accessors
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.guards import missing_groups
from pgcollection_migrate.analysis.project import Project
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.syntax.nodes import called_name
from pgcollection_migrate.syntax.scopes import Module, Scope

_SETS_UP = ("initialize_model_parallel", "destroy_model_parallel")
#: Frameworks wrap the set-up under names such as ``initialize_megatron``.
_SOUNDS_LIKE_SET_UP = re.compile(
    r"(init|initialize|destroy)_(\w+_)?(model_parallel|parallel_state|megatron|process_groups?)\w*"
)


def is_entry_point(function: Scope) -> bool:
    if function.name == "main" and not function.cls:
        return True
    return any(_SOUNDS_LIKE_SET_UP.fullmatch(called_name(call)) for call in function.calls)


def is_under_binding(scope: Scope, node: ast.AST) -> bool:
    """Inside ``with use_process_groups(other)``, the globals stand for that other grid."""
    if not scope.module.mentions("use_process_groups"):
        return False
    for child, parent in scope.module.ancestry(node, scope.module.tree):
        if isinstance(parent, ast.With) and isinstance(child, ast.stmt):
            managers = [called_name(item.context_expr) for item in parent.items]
            if "use_process_groups" in managers:
                return True
    return False


def ties_to_global_grid(project: Project) -> list[tuple[Module, ast.Call, Reason]]:
    """The calls that read no group, and still make no sense on another grid."""
    found = [(module, call, reasons.SETS_UP_GRID) for module, call in project.calls_of(*_SETS_UP)]
    for module, call in project.calls_of(*sorted(accessors.INITIALIZATION_TESTS)):
        if project.member_of_state(module, call.func):
            scope = module.scope_of(call)
            is_fallback = missing_groups(scope, call, gives_group=False)
            if not is_fallback and not is_under_binding(scope, call):
                found.append((module, call, reasons.ASKS_FOR_GRID))
    return found

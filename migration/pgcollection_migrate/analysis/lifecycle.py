"""Code that sets up, replaces or destroys the global grid, and code that asks whether it exists."""

import ast
import re
from collections.abc import Iterator

from pgcollection import accessors
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.guards import missing_groups
from pgcollection_migrate.analysis.project import Project
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.nodes import called_name
from pgcollection_migrate.syntax.scopes import Scope

#: Frameworks wrap the set-up under names such as ``initialize_megatron``.
_SOUNDS_LIKE_SET_UP = re.compile(
    r"(init|initialize|destroy)_(\w+_)?(model_parallel|parallel_state|megatron|process_groups?)\w*"
)


def is_entry_point(function: Scope) -> bool:
    is_main = function.name == "main" and not function.cls
    return is_main or any(map(_SOUNDS_LIKE_SET_UP.fullmatch, map(called_name, function.calls)))


def is_under_binding(node: ast.AST) -> bool:
    """Inside ``with use_process_groups(other)``, the globals stand for that other grid."""
    for child, parent in tree.ancestry(node):
        if isinstance(parent, ast.With) and isinstance(child, ast.stmt):
            managers = [called_name(item.context_expr) for item in parent.items]
            if "use_process_groups" in managers:
                return True
    return False


def ties_to_global_grid(project: Project) -> Iterator[tuple[ast.Call, reasons.Reason]]:
    """The calls that read no group, and still make no sense on another grid."""
    for call in project.calls_of("initialize_model_parallel", "destroy_model_parallel"):
        yield call, reasons.SETS_UP_GRID
    for call in project.calls_of(*sorted(accessors.INITIALIZATION_TESTS)):
        is_megatrons = project.external(call.func).member
        if is_megatrons and not missing_groups(call) and not is_under_binding(call):
            yield call, reasons.USED_AS_TEST

"""Code that sets up, replaces or destroys the global grid, and code that tests it."""

from __future__ import annotations

import ast
import re

from pgcollection.accessors import INITIALIZATION_TESTS
from pgcollection_migrate.analysis.project import Project
from pgcollection_migrate.analysis.reads import Finder, Read
from pgcollection_migrate.syntax.nodes import called_name, dotted
from pgcollection_migrate.syntax.scopes import Module, Scope

_SETS_UP = ("initialize_model_parallel", "destroy_model_parallel")
#: Frameworks wrap the set-up under names such as ``initialize_megatron``.
_SOUNDS_LIKE_SET_UP = re.compile(
    r"(?:init|initialize|setup|destroy|reset)_(?:\w+_)?"
    r"(?:model_parallel|parallel_state|distributed|megatron|process_groups?)\w*|use_process_groups"
)


def sets_up_grid(function: Scope) -> bool:
    mentioned = any(name in function.text for name in _SETS_UP)
    return mentioned and any(called_name(call) in _SETS_UP for call in function.calls)


def may_initialize(function: Scope) -> bool:
    return any(_SOUNDS_LIKE_SET_UP.fullmatch(called_name(call)) for call in function.calls)


def is_under_binding(scope: Scope, node: ast.AST) -> bool:
    """Inside ``with use_process_groups(other)``, the globals stand for that other grid."""
    return scope.module.mentions("use_process_groups") and any(
        called_name(item.context_expr) == "use_process_groups"
        for child, parent in scope.module.ancestry(node, scope.outermost.node)
        if isinstance(parent, ast.With) and isinstance(child, ast.stmt)
        for item in parent.items
    )


def asks_for_grid(project: Project, module: Module, node: ast.AST) -> bool | None:
    """For a call such as ``is_initialized()``, what it answers when there is a global grid."""
    name = project.member_of_state(module, node.func) if isinstance(node, ast.Call) else ""
    return name != "is_unitialized" if name in INITIALIZATION_TESTS else None


def is_write(read: Read) -> bool:
    if isinstance(read.node, ast.Call):
        return dotted(read.node.func) == "setattr"
    return not isinstance(getattr(read.node, "ctx", None), ast.Load)


def holds_tests(module: Module) -> bool:
    return bool(re.fullmatch(r"test_\w*|\w*_test|conftest", module.path.stem))


class Barriers:
    """The places after which a collection resolved earlier may no longer be the global grid."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        project = finder.project
        writers = [
            _called_as(read.scope)
            for module in project.modules.values()
            for read in finder.reads(module)
            if is_write(read)
        ]
        self._names = list(dict.fromkeys([*_SETS_UP, "use_process_groups", *writers]))
        for name in filter(None, self._names):  # The list grows with the callers, at any depth.
            spelt = name.removeprefix("self.")
            among = {m for m in project.mentioning(spelt.encode()) if name.encode() in m.data}
            for module, node in project.references(spelt, among):
                call, caller = module.parent(node), _called_as(module.scope_of(node))
                if caller not in self._names and self._is_barrier(call):
                    self._names.append(caller)

    def within(self, function: Scope) -> list[int]:
        """The offsets at which each barrier has taken effect."""
        module = function.module
        nodes: list[ast.expr] = [call for call in function.calls if self._is_barrier(call)]
        nodes += [read.node for read in self._finder.reads(module) if is_write(read)]
        for node in module.walk(function.node, module.lines_with([b"yield", b"await"])):
            if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await):
                nodes.append(node)
        return [module.end(node) for node in nodes if module.scope_of(node).named is function]

    def _is_barrier(self, call: ast.AST) -> bool:
        name = called_name(call)
        spellings = (name, dotted(getattr(call, "func", None)))
        known = any(item and item in self._names for item in spellings)
        return known or bool(_SOUNDS_LIKE_SET_UP.fullmatch(name))


def _called_as(scope: Scope) -> str:
    function = scope.named
    if not function.is_function or holds_tests(scope.module):
        return ""
    if function.cls and function.name.startswith("__"):
        return function.cls.name
    # Names such as ``forward`` are too common to tell anything of another object's method.
    return f"self.{function.name}" if function.receiver else function.name

"""What the project replaces at run time: by assignment, ``setattr`` or ``mock.patch``."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator

from pgcollection_migrate.analysis.project import External, Project, Value
from pgcollection_migrate.syntax.nodes import called_name, dotted, is_load, string
from pgcollection_migrate.syntax.scopes import Module, Scope

_PATCHERS = ("setattr", "patch", "object", "register_patch")


@dataclasses.dataclass(frozen=True)
class Replacement:
    """``owner.name = ...``, in any form. For ``self.name = ...`` the owner is the file."""

    owner: Value | Module
    target: Value
    module: Module
    line: int


class Patches:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._found: dict[str, list[Replacement]] = {}

    def under(self, name: str, *, in_tests: bool = False) -> list[Replacement]:
        """Whatever the project's source, or else its tests, replace under this name."""
        project = self.project
        if name not in self._found:
            modules = project.parsed_with(name)
            self._found[name] = [item for module in modules for item in self._search(module, name)]
        return [item for item in self._found[name] if project.serves_tests(item.module) == in_tests]

    def replaces(self, callee: Scope | External) -> bool:
        """Whether other code, with a signature of its own, may answer a call of ``callee``."""
        home = callee.module if isinstance(callee, Scope) and callee.cls else None
        return any(
            item.target == callee or (home and item.owner is home)
            for item in self.under(callee.name.rpartition(".")[2])
            if callee.name != "__init__"
        )

    def is_installed(self, function: Scope) -> bool:
        """Whether it is patched into another's place, so that its callers are not the project's."""
        if function.cls is None and function.first_parameter == "self":
            return True
        places: list[tuple[Module, ast.expr]]
        places = [(function.module, node) for node in function.module.spelt(function.name)]
        if function.parent is function.module.top:
            places = list(self.project.references(function.name))
        return any(
            _is_installed_here(module, node) and self.project.resolve(module, node) is function
            for module, node in places
            if not self.project.serves_tests(module)
        )

    def _search(self, module: Module, name: str) -> Iterator[Replacement]:
        project = self.project
        for node in module.nodes_beside(name):
            if isinstance(node, ast.Attribute) and node.attr == name and not is_load(node):
                on_self = dotted(node.value) == "self"
                owner = module if on_self else project.resolve(module, node.value)
                yield Replacement(owner, project.resolve(module, node), module, node.lineno)
            elif isinstance(node, ast.Call) and called_name(node) in _PATCHERS and node.args:
                path, _, last = (string(node.args[0]) or "").rpartition(".")
                if path and last == name:
                    found = self._at(module, path)
                elif len(node.args) > 1 and string(node.args[1]) == name:
                    found = project.resolve(module, node.args[0])
                else:
                    continue
                yield Replacement(found, project.member(found, name), module, node.lineno)

    def _at(self, module: Module, path: str) -> Value:
        """A dotted path may go on past its module, as ``package.module.Class`` does."""
        found = self.project.imported(module, path)
        above, _, name = path.rpartition(".")
        if above and isinstance(found, External):
            return self.project.member(self._at(module, above), name)
        return found


def _is_installed_here(module: Module, node: ast.expr) -> bool:
    """As in ``other.name = node``, ``other.name = wrap(node)`` and ``setattr(..., node)``."""
    parent = module.parent(node)
    if isinstance(parent, ast.Attribute):
        return parent.attr == "__get__"
    if isinstance(parent, ast.Call) and parent.func is not node:
        if called_name(parent) in _PATCHERS:
            return True
        parent = parent if called_name(parent) == "partial" else module.parent(parent)
    targets = parent.targets if isinstance(parent, ast.Assign) else []
    return any(isinstance(item, ast.Attribute) and dotted(item.value) != "self" for item in targets)

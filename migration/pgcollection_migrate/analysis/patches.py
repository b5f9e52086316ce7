"""What the project replaces at run time: by assignment, ``setattr`` or ``mock.patch``."""

import ast
import dataclasses

from pgcollection_migrate.analysis.project import External, Project, Value
from pgcollection_migrate.search import memoized
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.nodes import argument, called_name, dotted, is_load, string
from pgcollection_migrate.syntax.scopes import Scope, scope_of

_PATCHERS = ("setattr", "patch", "object", "register_patch")


@dataclasses.dataclass(frozen=True)
class Patch:
    """``target = ...``, in any form."""

    node: ast.expr
    target: Value


class Patches:
    def __init__(self, project: Project) -> None:
        self.project = project

    @memoized
    def under(self, name: str, in_tests: bool = False) -> list[Patch]:
        """Whatever the project's source, or else its tests, replace under this name."""
        project, found = self.project, []
        for module in project.mentioning(name):
            if project.serves_tests(module) != in_tests:
                continue
            for node in module.spelt(name):
                if isinstance(node, ast.Attribute) and not is_load(node):
                    found.append(Patch(node, project.resolve(node)))
            for call in module.top.calls_of(*_PATCHERS):
                path, _, last = string(argument(call, 0)).rpartition(".")
                if last == name or string(argument(call, 1)) == name:
                    owner = self._at(call, path) if path else project.resolve(call.args[0])
                    found.append(Patch(call, project.member(owner, name)))
        return found

    def _at(self, call: ast.Call, path: str) -> Value:
        """A dotted path may go on past its module, as ``package.module.Class`` does."""
        found = self.project.imported(call, path)
        above, _, name = path.rpartition(".")
        if above and isinstance(found, External):
            return self.project.member(self._at(call, above), name)
        return found

    def replaces(self, callee: Scope | External) -> bool:
        """Whether other code, with a signature of its own, may answer a call of ``callee``."""
        if callee.name == "__init__":
            return False
        home = callee.module if isinstance(callee, Scope) and callee.cls else None
        for patch in self.under(callee.name.rpartition(".")[2]):
            is_beside = scope_of(patch.node).module is home
            if patch.target == callee or (is_beside and dotted(patch.node).startswith("self.")):
                return True
        return False

    def is_installed(self, function: Scope) -> bool:
        """Whether it is patched into another's place, so that its callers are not the project's."""
        if function.cls is None and function.first_parameter == "self":
            return True
        uses = function.module.spelt(function.name)
        if function.parent is function.module.top:
            uses = self.project.references(function.name)
        for node in filter(_is_installed_here, uses):
            is_in_test = self.project.serves_tests(scope_of(node).module)
            if not is_in_test and self.project.resolve(node) is function:
                return True
        return False


def _is_installed_here(node: ast.expr) -> bool:
    """As in ``other.name = node``, ``other.name = wrap(node)`` and ``setattr(..., node)``."""
    parent = tree.parent(node)
    if isinstance(parent, ast.Attribute):
        return parent.attr == "__get__"
    if isinstance(parent, ast.Call) and node in parent.args:
        if called_name(parent) in _PATCHERS:
            return True
        if called_name(parent) != "partial":
            node = parent
    target = tree.target_of(node)
    return isinstance(target, ast.Attribute) and dotted(target.value) != "self"

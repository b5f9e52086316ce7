"""What the project replaces at run time: by assignment, ``setattr`` or ``mock.patch``."""

import ast

from pgcollection_migrate.analysis.project import External, Project, Value
from pgcollection_migrate.search import memoized
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.scopes import Scope, scope_of
from pgcollection_migrate.syntax.tree import argument, called_name, dotted, is_load, string

_PATCHERS = ("setattr", "patch", "object", "register_patch")


@memoized
def patched(project: Project, name: str, in_tests: bool = False) -> dict[ast.expr, Value]:
    """Each place where the source, or else a test, replaces something of this name, and what."""
    found: dict[ast.expr, Value] = {}
    for module in project.mentioning(name):
        if project.serves_tests(module) != in_tests:
            continue
        for node in module.spelt(name):
            if isinstance(node, ast.Attribute) and not is_load(node):
                found[node] = project.resolve(node)
        for call in module.top.calls_of(*_PATCHERS):
            path, _, last = string(argument(call, 0)).rpartition(".")
            if last == name or string(argument(call, 1)) == name:
                owner = _at(project, call, path) if path else project.resolve(call.args[0])
                found[call] = project.member(owner, name)
    return found


def _at(project: Project, call: ast.Call, path: str) -> Value:
    """A dotted path may go on past its module, as ``package.module.Class`` does."""
    found = project.imported(call, path)
    above, _, name = path.rpartition(".")
    if above and isinstance(found, External):
        return project.member(_at(project, call, above), name)
    return found


def is_replaced(project: Project, callee: Scope | External) -> bool:
    """Whether other code, with a signature of its own, may answer a call of ``callee``."""
    if callee.name == "__init__":
        return False
    home = callee.module if isinstance(callee, Scope) and callee.cls else None
    for node, target in patched(project, callee.name.rpartition(".")[2]).items():
        is_on_instance = dotted(node).startswith("self.") and scope_of(node).module is home
        if is_on_instance or target == callee:
            return True
    return False


def is_installed(project: Project, function: Scope) -> bool:
    """Whether it is patched into another's place, so that its callers are not the project's."""
    if function.cls is None and function.first_parameter == "self":
        return True
    uses = function.module.spelt(function.name)
    if function.parent is function.module.top:
        uses = project.references(function.name)
    for node in filter(_is_installed_here, uses):
        if not project.serves_tests(scope_of(node).module) and project.resolve(node) is function:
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

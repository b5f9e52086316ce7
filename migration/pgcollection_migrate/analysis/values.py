"""Follow values through variables: what a call's arguments hold, and where a callee is called."""

import ast
from collections.abc import Iterator

from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.scopes import opened_by, scope_of
from pgcollection_migrate.syntax.tree import dotted, is_none, string

#: Among the keys of a mapping: there may be any others.
UNKNOWN = ""


def keywords(call: ast.Call) -> set[str]:
    """The names under which a call passes arguments, also within ``**``."""
    found = set()
    for item in call.keywords:
        found |= {item.arg} if item.arg else _keys(item.value)
    return found


def _keys(mapping: ast.expr) -> set[str]:
    match mapping:
        case ast.Dict():
            return set(map(string, mapping.keys))
        case ast.Call(func=ast.Name(id="dict"), args=[]):
            return {item.arg or UNKNOWN for item in mapping.keywords}
        case ast.IfExp():
            return _keys(mapping.body) | _keys(mapping.orelse)
    function, name = scope_of(mapping).named, dotted(mapping)
    if not (isinstance(mapping, ast.Name) and function.is_function and name in function.bindings):
        return {UNKNOWN}
    keys = {UNKNOWN} if name in function.parameters else set()
    for use in function.uses(name):
        parent = tree.parent(use)
        if isinstance(parent, ast.Assign) and name not in map(dotted, ast.walk(parent.value)):
            keys |= _keys(parent.value)
        elif not is_unpacked(use):  # Any use but ``variable["key"]`` may add anything.
            keys.add(string(getattr(parent, "slice", None)))
    return keys


def is_unpacked(node: ast.expr) -> bool:
    parent = tree.parent(node)
    return isinstance(parent, ast.keyword) and parent.arg is None


def may_be_none(argument: ast.expr | None) -> bool:
    """None itself, or a variable that starts as None and that its function never tests."""
    if not isinstance(argument, ast.Name):
        return is_none(argument)
    name = argument.id
    for binding in scope_of(argument).lookup(name, argument):
        is_parameter = isinstance(binding.node, ast.arg)
        if is_none(binding.scope.defaults.get(name) if is_parameter else binding.value):
            return binding.scope.is_function and not binding.scope.tests(name)
    return False


def flows_to(hierarchy: Hierarchy, node: ast.expr) -> Iterator[ast.expr]:
    """The expressions to which ``node`` gives its value. A table stands for its entries."""
    match parent := tree.parent(node):
        case ast.IfExp() | ast.BoolOp() | ast.Dict() | ast.List() | ast.Tuple():
            yield parent
        case ast.Subscript() if parent.value is node:
            yield parent
        case ast.Attribute(attr="get") if call := tree.call_of(parent):
            yield call
        case ast.arguments():
            function = opened_by(tree.parent(parent))
            for name, default in function.defaults.items():
                if default is node:
                    yield from function.loads(name)
    if not (target := tree.target_of(node)):
        return
    while isinstance(target, ast.Subscript):
        target = target.value
    scope, name = scope_of(target), tree.last_name(target)
    cls = scope if scope.is_class else scope.outermost.cls
    if cls and (scope.is_class or dotted(target) == f"self.{name}"):
        for member in hierarchy.family(cls):
            yield from member.loads(f"self.{name}") + member.loads(f"cls.{name}")
    elif scope.is_function and dotted(target):
        yield from scope.loads(dotted(target))
    elif isinstance(target, ast.Name):
        for use in filter(tree.is_load, hierarchy.project.references(name)):
            user = scope_of(use).module
            if user is scope.module or scope.module.import_path.name in user.words:
                yield use

"""The class of an object, where the function that holds it makes it or annotates it."""

from __future__ import annotations

import ast

from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.syntax.nodes import annotation_words, dotted
from pgcollection_migrate.syntax.scopes import Module, NameBinding, Scope

_MAX_STEPS = 8


def class_of(hierarchy: Hierarchy, module: Module, node: ast.AST | None) -> Scope | None:
    """A class of the project. A list stands for its members."""
    for _ in range(_MAX_STEPS):
        if isinstance(node, ast.Call):
            made = hierarchy.project.resolve(module, node.func)
            return made if isinstance(made, Scope) and made.is_class else None
        if isinstance(node, ast.List | ast.Tuple) and node.elts:
            node = node.elts[0]
        elif isinstance(node, ast.ListComp):
            node = node.elt
        elif isinstance(node, ast.Subscript):
            node = node.value
        elif binding := _only_binding(hierarchy, module, node):
            if isinstance(binding.node, ast.arg):
                return _annotated(hierarchy, binding.scope, binding.node)
            module = binding.scope.module
            node = binding.value or getattr(module.parent(binding.node), "iter", None)
    return None


def _only_binding(hierarchy: Hierarchy, module: Module, node: ast.AST | None) -> NameBinding | None:
    bindings = []
    if isinstance(node, ast.Name):
        bindings = module.scope_of(node).lookup(node.id, node)
    elif isinstance(node, ast.Attribute) and dotted(node.value) == "self":
        cls = module.scope_of(node).outermost.cls
        bindings = hierarchy.attribute(cls, node.attr) if cls else []
    return bindings[0] if len(bindings) == 1 else None


def _annotated(hierarchy: Hierarchy, function: Scope, parameter: ast.arg) -> Scope | None:
    named = [
        hierarchy.project.named(function, word) for word in annotation_words(parameter.annotation)
    ]
    classes = [item for item in named if isinstance(item, Scope) and item.is_class]
    return classes[0] if len(classes) == 1 else None

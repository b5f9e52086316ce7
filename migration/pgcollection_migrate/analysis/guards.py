"""Tell a fallback, which reads the globals only when no group was passed, from a plain read."""

from __future__ import annotations

import ast
import itertools
import re

from pgcollection_migrate.analysis.project import PARAMETER, attribute_bindings
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import (
    annotation_words,
    called_name,
    dotted,
    is_none,
    last_name,
    string,
)
from pgcollection_migrate.syntax.scopes import NameBinding, Scope

#: A collection named for a role, such as ``teacher_groups``, need not be of the grid that was read.
_NEUTRAL_NAMES = ("pg", "pgs", "groups", "process_groups", "collection", "model_comm_pgs")
_FLAG_NAME = re.compile(r"(is|has|use|with|per|num|n|enable|need|should)_\w+")
_GROUP_NAME = re.compile(r"(\w*_)?(group|pgs?|pg_collection|process_groups)(_gloo)?|groups")


def missing_groups(scope: Scope, node: ast.expr, *, gives_group: bool) -> tuple[ast.expr, ...]:
    """The passed groups of which one is missing whenever ``node`` runs; empty if it always may."""
    found = []
    for test, truth in flow.conditions(scope.module, node, scope.outermost.node):
        subjects = absent(test, truth)
        if subjects and all(_is_passed_group(scope, item, node, gives_group) for item in subjects):
            found.append(tuple(subjects))
    # A missing collection says the most: no caller that passes one gets here.
    found.sort(key=lambda subjects: not are_of_collection(scope, subjects))
    return found[0] if found else ()


def are_of_collection(scope: Scope, subjects: tuple[ast.expr, ...]) -> bool:
    """Whether each is the collection, or one of its fields."""
    functions = [item for item in scope.outwards() if item.is_function]
    names = {PARAMETER, f"_{PARAMETER}", *map(collection_parameter, functions)}
    return bool(subjects) and all(names & annotation_words(subject) for subject in subjects)


def collection_parameter(function: Scope) -> str | None:
    """The name under which a function already takes a collection."""
    if function.parameter(PARAMETER):
        return PARAMETER
    for name in _NEUTRAL_NAMES:
        types = annotation_words(getattr(function.parameter(name), "annotation", None))
        if types - {"Optional", "None"} == {"ProcessGroupCollection"}:
            return name
    return None


def _is_passed_group(scope: Scope, subject: ast.expr, read: ast.expr, gives_group: bool) -> bool:
    is_group = _names_group(scope, subject) or (gives_group and _stands_in(scope, read, subject))
    return is_group and _may_be_passed(scope, subject, read)


def is_flag(scope: Scope, subject: ast.expr) -> bool:
    """Whether something with a group's name, such as ``is_expert_group``, only chooses one."""
    name, function = last_name(subject), scope.named
    parameter = function.parameter(name)
    if parameter and annotation_words(parameter.annotation) & {"bool", "int", "str"}:
        return True
    default = function.default(name)
    if isinstance(default, ast.Constant) and default.value is not None:
        return True
    return bool(_FLAG_NAME.fullmatch(name))


def is_group_name(name: str) -> bool:
    return name.endswith("group") and not _FLAG_NAME.fullmatch(name)


def _first_absent(test: ast.expr, truth: bool) -> list[ast.expr]:
    for fact in flow.split(test, truth):
        if subjects := absent(*fact):
            return subjects
    return []


def absent(test: ast.expr, truth: bool) -> list[ast.expr]:
    """The things of which at least one is None, unset or false, given a test's outcome."""
    if isinstance(test, ast.BoolOp):  # ``a is None or b is None``
        parts = [_first_absent(value, truth) for value in test.values]
        return list(itertools.chain(*parts)) if all(parts) else []
    if not isinstance(test, ast.Compare):
        return [] if truth else [test]
    operator, right = test.ops[0], test.comparators[0]
    if is_none(right) and truth == isinstance(operator, ast.Is | ast.Eq):
        return [test.left]
    if isinstance(operator, ast.In | ast.NotIn) and truth == isinstance(operator, ast.NotIn):
        return [test.left] if string(test.left) else []  # ``"tp_group" not in kwargs``
    return []


def tests_only(test: ast.expr, name: str) -> bool:
    """Whether a test asks nothing but whether ``name`` is None."""
    (fact, _), *others = flow.split(test, True)
    if isinstance(fact, ast.Compare) and is_none(fact.comparators[0]):
        fact = fact.left
    return not others and dotted(fact) == name


def _names_group(scope: Scope, subject: ast.expr) -> bool:
    names = dotted(subject).split(".")[-2:]  # ``tp_group``, or ``pg_collection.tp``
    if isinstance(subject, ast.Call) and called_name(subject) in ("getattr", "hasattr", "get"):
        names = [string(argument) or last_name(argument) for argument in subject.args[:2]]
    elif isinstance(subject, ast.Subscript | ast.Constant):
        names = [string(getattr(subject, "slice", subject)) or ""]
    elif isinstance(subject, ast.NamedExpr):
        names = [subject.target.id]
    elif len(names) == 2 and not names[0].endswith(("collection", "pgs", "groups")):
        names = names[1:]
    parameter = scope.named.parameter(names[-1]) if names else None
    types = annotation_words(parameter.annotation if parameter else None)
    if types & {"ProcessGroup", "ProcessGroupCollection"}:
        return True
    return any(map(_GROUP_NAME.fullmatch, names))


def _stands_in(scope: Scope, node: ast.expr, subject: ast.expr) -> bool:
    """Whether the read takes the subject's place, which shows that the subject is a group."""
    name, parent = dotted(subject), scope.module.parent(node)
    if isinstance(parent, ast.Assign):
        return bool(name) and dotted(parent.targets[0]) == name
    if isinstance(parent, ast.IfExp):
        return bool(name) and name in (dotted(parent.body), dotted(parent.orelse))
    return isinstance(parent, ast.BoolOp) and isinstance(parent.op, ast.Or)


def _may_be_passed(scope: Scope, subject: ast.expr, read: ast.expr) -> bool:
    """A variable that holds only None or the read's own result is a cache, not an argument."""
    method = scope.outermost
    bindings: list[NameBinding] = []
    if isinstance(subject, ast.Name):
        bindings = scope.lookup(subject.id, subject)
        if bindings and not bindings[-1].scope.parent:
            return False
    elif isinstance(subject, ast.Attribute) and dotted(subject.value) == method.receiver:
        bindings = attribute_bindings(method.cls, subject.attr) if method.cls else []
        if not any(is_none(binding.value) for binding in bindings):
            return True  # a base class sets it
        if method.cls and method.cls.decorators and subject.attr in method.cls.bindings:
            return True  # a dataclass field
    return not bindings or not all(is_none(item.value) or item.value is read for item in bindings)

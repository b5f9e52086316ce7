"""Fallbacks: the reads that run only when no group was passed, and the collections they make."""

import ast
import re

from pgcollection_migrate.analysis.project import ATTRIBUTE, PARAMETER, RESOLVE, SHIM
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import Scope, scope_of
from pgcollection_migrate.syntax.tree import called_name, dotted, is_none, last_name, string

#: A collection named for a role, such as ``teacher_groups``, need not be of the grid that was read.
_NEUTRAL_NAMES = ("pg", "pgs", "groups", "process_groups", "collection", "model_comm_pgs")
_FLAG_NAME = re.compile(r"(is|has|use|with|per|num|n|enable|need|should)_\w+")
_GROUP_NAME = re.compile(r"(\w*_)?(group|pgs?|pg_collection|process_groups)(_gloo)?|groups")
#: Among the fields that a collection holds or some code needs: every one.
ANY_FIELD = "*"


def collection_parameter(function: Scope) -> str | None:
    """The name under which a function already takes a collection."""
    if PARAMETER in function.parameters:
        return PARAMETER
    for name in _NEUTRAL_NAMES:
        if function.types(name) - {"Optional", "None"} == {"ProcessGroupCollection"}:
            return name
    return None


def missing_groups(read: ast.expr, *, gives_group: bool = False) -> list[ast.expr]:
    """The passed groups of which one is missing whenever a read runs; empty if it always may."""
    innermost: list[ast.expr] = []
    for test, truth in flow.conditions(read, scope_of(read).outermost.node):
        subjects = absent(test, truth)
        for subject in subjects:
            is_group = _is_named_as_group(subject) or (gives_group and _stands_in(read, subject))
            if not is_group or _is_cache(subject, read):
                break
        else:
            if are_of_collection(subjects):
                return subjects  # That says the most: no caller that passes one gets here.
            innermost = innermost or subjects
    return innermost


def is_under_binding(node: ast.AST) -> bool:
    """Inside ``with use_process_groups(other)``, the globals stand for that other grid."""
    for child, parent in tree.ancestry(node):
        if isinstance(parent, ast.With) and isinstance(child, ast.stmt):
            managers = [called_name(item.context_expr) for item in parent.items]
            if "use_process_groups" in managers:
                return True
    return False


def are_of_collection(subjects: list[ast.expr]) -> bool:
    """Whether there are any, and each is the collection or one of its fields."""
    for subject in subjects:
        names = {PARAMETER, ATTRIBUTE, *map(collection_parameter, scope_of(subject).functions)}
        if names.isdisjoint(tree.words_in(subject)):
            return False
    return bool(subjects)


def is_flag(subject: ast.expr) -> bool:
    """Whether something with a group's name, such as ``is_expert_group``, only chooses one."""
    name, function = last_name(subject), scope_of(subject).named
    has_plain_type = function.types(name) & {"bool", "int", "str"}
    has_plain_default = tree.constant(function.defaults.get(name)) is not None
    return bool(has_plain_type or has_plain_default or _FLAG_NAME.fullmatch(name))


def is_group_name(name: str) -> bool:
    return name.endswith("group") and not _FLAG_NAME.fullmatch(name)


def absent(test: ast.expr, truth: bool) -> list[ast.expr]:
    """The things of which at least one is None, unset or false, given a test's outcome."""
    if isinstance(test, ast.BoolOp):  # ``a is None or b is None``
        found = []
        for value in test.values:
            subjects = (absent(*fact) for fact in flow.split(value, truth))
            if not (first := next(filter(None, subjects), None)):
                return []
            found += first
        return found
    if not isinstance(test, ast.Compare):
        return [] if truth else [test]
    operator = test.ops[0]
    if isinstance(operator, ast.In | ast.NotIn):  # ``"tp_group" not in kwargs``
        is_absent = bool(string(test.left)) and truth == isinstance(operator, ast.NotIn)
    else:
        is_absent = is_none(test.comparators[0]) and truth == isinstance(operator, ast.Is | ast.Eq)
    return [test.left] if is_absent else []


def tests_only(test: ast.expr, name: str) -> bool:
    """Whether a test asks nothing but whether ``name`` is None."""
    (fact, _), *others = flow.split(test, True)
    if isinstance(fact, ast.Compare) and is_none(fact.comparators[0]):
        fact = fact.left
    return not others and dotted(fact) == name


def _is_named_as_group(subject: ast.expr) -> bool:
    names = [last_name(subject)] if dotted(subject) else [""]
    match subject:
        case ast.Call(args=[_, *_]) if called_name(subject) in ("getattr", "hasattr", "get"):
            names = [string(argument) or last_name(argument) for argument in subject.args[:2]]
        case ast.Subscript(slice=key) | (ast.Constant() as key):
            names = [string(key)]
        case ast.NamedExpr():
            names = [subject.target.id]
        case ast.Attribute() if dotted(subject.value).endswith(("collection", "pgs", "groups")):
            names = [last_name(subject.value), subject.attr]  # ``pg_collection.tp``
    types = scope_of(subject).named.types(names[-1])
    is_annotated = bool(types & {"ProcessGroup", "ProcessGroupCollection"})
    return is_annotated or any(map(_GROUP_NAME.fullmatch, names))


def _stands_in(read: ast.expr, subject: ast.expr) -> bool:
    """Whether the read takes the subject's place, which shows that the subject is a group."""
    match tree.parent(read):
        case ast.Assign(targets=[target, *_]):
            return dotted(subject) == dotted(target) != ""
        case ast.IfExp(body=body, orelse=orelse):
            return dotted(subject) in {dotted(body), dotted(orelse)} - {""}
        case ast.BoolOp(op=ast.Or()):
            return True
    return False


def _is_cache(subject: ast.expr, read: ast.expr) -> bool:
    """A global, or a variable that holds only None and the read's own result, is no argument."""
    scope = scope_of(read)
    cls, bindings = scope.outermost.cls, []
    if isinstance(subject, ast.Name):
        bindings = scope.lookup(subject.id, subject)
        if bindings and not bindings[-1].scope.parent:
            return True
    elif cls and dotted(subject) == f"{scope.outermost.receiver}.{last_name(subject)}":
        bindings = cls.attribute(last_name(subject))
        is_set_by_base = not any(is_none(binding.value) for binding in bindings)
        is_dataclass_field = cls.decorators and last_name(subject) in cls.bindings
        if is_set_by_base or is_dataclass_field:
            return False
    return bool(bindings) and all(is_none(item.value) or item.value is read for item in bindings)


class Fallback:
    """A call of ``use_mpu_process_groups`` or of ``resolve_process_groups``."""

    def __init__(self, call: ast.Call) -> None:
        self.call = call
        #: The argument that names the fields. Without one, the shim gives them all.
        self.listing = tree.argument(call, 0) or tree.keyword(call, "required_pgs")
        self.listing = self.listing or tree.keyword(call, None)
        if called_name(call) == RESOLVE:
            self.listing = tree.keyword(call, "required") or call
        elif is_none(self.listing):
            self.listing = None
        self.holds = tuple(tree.strings(self.listing)) if self.listing else (ANY_FIELD,)

        value: ast.AST = call
        while isinstance(tree.parent(value), ast.IfExp | ast.BoolOp):
            value = tree.parent(value)
        #: The name or attribute to which the result is assigned, or "".
        self.variable = dotted(tree.target_of(value))
        #: The statement after which the variable holds a collection, whatever was given.
        self.statement = tree.statement(call)
        test = tree.parent(self.statement)
        if isinstance(test, ast.If) and tests_only(test.test, self.variable):
            self.statement = flow.head(test)


def fallbacks_in(function: Scope, variable: str) -> list[Fallback]:
    """Those that a function itself assigns to a variable."""
    found = map(Fallback, function.calls_of(SHIM, RESOLVE))
    return [item for item in found if item.variable == variable and scope_of(item.call) is function]

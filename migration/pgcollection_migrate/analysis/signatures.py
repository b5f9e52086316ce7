"""Which functions take a collection, and which can gain one without any caller noticing."""

import ast
import re

from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis import patches, values
from pgcollection_migrate.analysis.calls import CallGraph, Invocation
from pgcollection_migrate.analysis.fallbacks import collection_parameter
from pgcollection_migrate.analysis.project import PARAMETER, External, Project, Value
from pgcollection_migrate.search import each_once, memoized
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.scopes import Scope, opened_by, scope_of
from pgcollection_migrate.syntax.tree import is_none, keyword, last_name, string

#: Frameworks wrap the set-up under names such as ``initialize_megatron``.
_SETS_UP = re.compile(
    r"(init|initialize|destroy)_(\w+_)?(model_parallel|parallel_state|megatron|process_groups?)\w*"
)
#: Decorators that pass a keyword argument on.
_TRANSPARENT = re.compile(
    r"(static|class|abstract)method|override|final|wraps|deprecated|(async)?contextmanager|compile"
    r"|dataclass|total_ordering|(no|enable)_grad|inference_mode|autocast|custom_[fb]wd|record_function"
)
#: A collection is neither hashable nor a type that TorchScript or a command line accepts.
_FIXING = re.compile(
    r"(cached_)?property|[gs]etter|deleter|(lru_)?cache|script(_method)?|jit(_fuser)?|custom_op"
    r"|overload|command|(field_|model_)?validator|fixture"
)


def optional_collection(callee: Value) -> str | None:
    """The name of its parameter for a collection, if a call may leave that out."""
    if isinstance(callee, External):
        for entry in megatron_tables.in_any_release(callee.name):
            if any(parameter.name == PARAMETER for parameter in entry.parameters):
                return PARAMETER
    elif isinstance(callee, Scope):
        name = collection_parameter(callee)
        if name and is_none(callee.defaults.get(name)):
            return name
    return None


def forwards_to_base(invocation: Invocation) -> bool:
    """Whether it is the ``super().__init__(**kwargs)`` of an ``__init__`` with no collection."""
    init = invocation.scope
    if not (init.cls and init.name == last_name(invocation.node) == "__init__"):
        return False
    if init.module.holds_tests or collection_parameter(init) or invocation.argument(PARAMETER):
        return False
    is_forwarded = invocation.call in given_kwargs(init)
    return is_forwarded and not _keeps_kwargs(init) and not _uses_the_name(init)


def given_kwargs(function: Scope) -> list[ast.Call]:
    """The calls into which a function unpacks its ``**kwargs``."""
    unpacked = filter(values.is_unpacked, function.uses(function.kwargs))
    return list(filter(None, map(tree.call_taking, unpacked)))


@memoized
def takers(calls: CallGraph) -> list[Scope]:
    """The project's functions that take a collection, and let a call leave it out.

    An ``__init__`` counts that takes it within ``**kwargs``, for a base that is a taker.
    """
    found: list[Scope] = []
    for word in (PARAMETER, "ProcessGroupCollection"):
        for module in calls.project.mentioning(word):
            functions = [*module.every(ast.FunctionDef), *module.every(ast.AsyncFunctionDef)]
            found += filter(optional_collection, map(opened_by, functions))
    for call in filter(forwards_to_base, calls.into_megatron):
        if optional_collection(call.callee):
            found.append(call.scope)
    for taker in each_once(found):
        found += [call.scope for call in calls.callers(taker) if forwards_to_base(call)]
    return list(each_once(found))


def obstacle(calls: CallGraph, function: Scope) -> reasons.Reason | None:
    """Why it cannot gain the parameter; of several reasons, one that no assumption lifts."""
    is_main = function.name == "main" and not function.cls
    if is_main or any(_SETS_UP.fullmatch(last_name(call.func)) for call in function.calls):
        return reasons.SETS_UP_GRID
    if _is_fixed(calls, function):
        return reasons.FIXED_SIGNATURE
    if _uses_the_name(function):
        return reasons.NAME_TAKEN
    if is_obscured(calls.project, function):
        return reasons.DECORATOR
    if _forwards_out_of_sight(calls, function):
        return reasons.FORWARDED_KWARGS
    return None


def is_obscured(project: Project, definition: Scope) -> bool:
    """Whether a decorator of this function or class may turn a keyword argument away."""
    for decorator in definition.node.decorator_list:
        name = decorator.func if isinstance(decorator, ast.Call) else decorator
        if isinstance(project.resolve(name), Scope) or not _TRANSPARENT.fullmatch(last_name(name)):
            return True
    return False


def _is_fixed(calls: CallGraph, function: Scope) -> bool:
    name, cls = function.name, function.cls
    is_special = name.startswith("__") and name.endswith("__")
    if is_special and name not in ("__init__", "__call__"):
        return True
    for call in function.calls_of("locals", "vars", "save_hyperparameters"):
        if last_name(call.func) != "vars" or not call.args:
            return True  # It would see the new variable.
    has_twin = function.parent and len(function.parent.bindings[name]) > 1
    if has_twin or any(map(_FIXING.fullmatch, function.decorators)):
        return True
    # Callers of a patch or an override know only the signature that it stands in for.
    if cls is None:
        return patches.is_installed(calls.project, function)
    if name != "__init__":
        return any(name in other.bindings for other in {*calls.hierarchy.family(cls)} - {cls})
    for base in calls.hierarchy.ancestors(cls):  # These get the arguments before ``__init__``.
        metaclass = keyword(base.node, "metaclass")
        if "__new__" in base.bindings or (metaclass and last_name(metaclass) != "ABCMeta"):
            return True
    return False


def _forwards_out_of_sight(calls: CallGraph, start: Scope) -> bool:
    """Whether its ``**kwargs`` reach code out of sight, which may well take a collection."""
    receivers = [start]
    for function in each_once(receivers):
        if _keeps_kwargs(function):
            return True
        for call in given_kwargs(function):
            callee = getattr(calls.at(call.func), "callee", None)
            if isinstance(callee, Scope):
                if not collection_parameter(callee):
                    receivers.append(callee)
            elif isinstance(callee, External):
                if not (callee.name.startswith("torch.") or optional_collection(callee)):
                    return True
            elif last_name(call.func) != "__init__":  # A plain base takes none.
                return True
    return False


def _keeps_kwargs(function: Scope) -> bool:
    """Whether its ``**kwargs`` go anywhere as a whole, other than into a call by ``**``."""
    for use in function.uses(function.kwargs):
        parent = tree.parent(use)
        is_lookup = last_name(parent) in ("get", "pop", "setdefault")
        asks_one_key = is_lookup or isinstance(parent, ast.Subscript | ast.Compare)
        if not (asks_one_key or values.is_unpacked(use)):
            return True
    return False


def _uses_the_name(function: Scope) -> bool:
    """Whether ``pg_collection`` is a global to it, or a key of its ``**kwargs``."""
    for use in function.uses(PARAMETER):
        if not any(binding.scope.parent for binding in scope_of(use).lookup(PARAMETER, use)):
            return True
    return bool(function.kwargs) and PARAMETER in map(string, ast.walk(function.node))

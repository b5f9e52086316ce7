"""Which functions take a collection, and which can gain one without any caller noticing."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis import values
from pgcollection_migrate.analysis.calls import CallGraph, Invocation
from pgcollection_migrate.analysis.fallbacks import collection_parameter
from pgcollection_migrate.analysis.patches import Patches
from pgcollection_migrate.analysis.project import PARAMETER, External, Value
from pgcollection_migrate.search import reachable
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.nodes import is_none, keyword, last_name, string
from pgcollection_migrate.syntax.scopes import Scope, opened_by, scope_of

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


class Signatures:
    def __init__(self, calls: CallGraph, patches: Patches) -> None:
        self.calls, self.patches = calls, patches
        self.hierarchy, self.project = calls.hierarchy, calls.project

    @cached_property
    def takers(self) -> list[Scope]:
        """The project's functions that take a collection, and let a call leave it out.

        An ``__init__`` counts that takes it within ``**kwargs``, for a base that is a taker.
        """
        found: list[Scope] = []
        for word in (PARAMETER, "ProcessGroupCollection"):
            for module in self.project.mentioning(word):
                functions = [*module.every(ast.FunctionDef), *module.every(ast.AsyncFunctionDef)]
                found += filter(optional_collection, map(opened_by, functions))
        for call in filter(forwards_to_base, self.calls.into_megatron):
            if optional_collection(call.callee):
                found.append(call.scope)
        return list(reachable(found, self._heirs))

    def _heirs(self, taker: Scope) -> list[Scope]:
        return [call.scope for call in self.calls.callers(taker) if forwards_to_base(call)]

    def obstacle(self, function: Scope) -> reasons.Reason | None:
        """Why it cannot gain the parameter; of several reasons, one that no assumption lifts."""
        is_main = function.name == "main" and not function.cls
        if is_main or any(_SETS_UP.fullmatch(last_name(call.func)) for call in function.calls):
            return reasons.SETS_UP_GRID
        if _is_fixed(function) or self._is_called_by_others(function):
            return reasons.FIXED_SIGNATURE
        if _uses_the_name(function):
            return reasons.NAME_TAKEN
        if self.is_obscured(function):
            return reasons.DECORATOR
        if any(map(self._forwards_out_of_sight, reachable([function], self._forwards_to))):
            return reasons.FORWARDED_KWARGS
        return None

    def is_obscured(self, definition: Scope) -> bool:
        """Whether a decorator of this function or class may turn a keyword argument away."""
        for decorator in definition.node.decorator_list:
            name = decorator.func if isinstance(decorator, ast.Call) else decorator
            is_the_projects = isinstance(self.project.resolve(name), Scope)
            if is_the_projects or not _TRANSPARENT.fullmatch(last_name(name)):
                return True
        return False

    def _is_called_by_others(self, function: Scope) -> bool:
        """Callers of a patch or an override know only the signature that it stands in for."""
        cls = function.cls
        if cls is None:
            return self.patches.is_installed(function)
        if function.name == "__init__":
            return any(map(_makes_its_instances, self.hierarchy.ancestors(cls)))
        relatives = set(self.hierarchy.family(cls)) - {cls}
        return any(function.name in relative.bindings for relative in relatives)

    def _forwards_to(self, function: Scope) -> Iterator[Scope]:
        """The project's functions that get its ``**kwargs``, and name no collection."""
        for call in given_kwargs(function):
            callee = getattr(self.calls.at(call.func), "callee", None)
            if isinstance(callee, Scope) and not collection_parameter(callee):
                yield callee

    def _forwards_out_of_sight(self, function: Scope) -> bool:
        """A callee out of sight, as a wrapper's is, may well take a collection."""
        for call in given_kwargs(function):
            callee = getattr(self.calls.at(call.func), "callee", None)
            if isinstance(callee, External):
                if not (callee.name.startswith("torch.") or optional_collection(callee)):
                    return True
            elif callee is None and last_name(call.func) != "__init__":  # A plain base takes none.
                return True
        return _keeps_kwargs(function)


def _is_fixed(function: Scope) -> bool:
    name = function.name
    is_special = name.startswith("__") and name.endswith("__")
    if is_special and name not in ("__init__", "__call__"):
        return True
    for call in function.calls_of("locals", "vars", "save_hyperparameters"):
        if last_name(call.func) != "vars" or not call.args:
            return True  # It would see the new variable.
    has_twin = function.parent and len(function.parent.bindings[name]) > 1
    return bool(has_twin or any(map(_FIXING.fullmatch, function.decorators)))


def _makes_its_instances(cls: Scope) -> bool:
    """Whether ``__new__`` or a metaclass gets the arguments before ``__init__`` does."""
    metaclass = keyword(cls.node, "metaclass")
    return "__new__" in cls.bindings or bool(metaclass and last_name(metaclass) != "ABCMeta")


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

"""Whether a function can gain a keyword argument that is of use, without any caller noticing."""

from __future__ import annotations

import ast
import re
from functools import cached_property

from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis import lifecycle
from pgcollection_migrate.analysis.calls import CallGraph, Invocation
from pgcollection_migrate.analysis.guards import collection_parameter
from pgcollection_migrate.analysis.patches import Patches
from pgcollection_migrate.analysis.project import PARAMETER, External, Value
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.syntax.nodes import (
    Function,
    dotted,
    is_none,
    keyword,
    last_name,
    string,
)
from pgcollection_migrate.syntax.scopes import Scope

_TRANSPARENT = re.compile(
    r"(static|class|abstract)method|override|final|wraps|deprecated|(async)?contextmanager|compile"
    r"|dataclass|total_ordering|(no|enable)_grad|inference_mode|autocast|custom_[fb]wd|record_function"
)
# A collection is neither hashable nor a type that TorchScript or a command line accepts.
_FIXING = re.compile(
    r"(cached_)?property|[gs]etter|deleter|(lru_)?cache|script(_method)?|jit(_fuser)?|custom_op"
    r"|overload|command|(field_|model_)?validator|fixture"
)


def optional_collection(callee: Value) -> str | None:
    """The name of its parameter for a collection, if a call may leave that out."""
    if isinstance(callee, External):
        entries = megatron_tables.in_any_release(callee.name)
        taken = any(item.name == PARAMETER for entry in entries for item in entry.parameters)
        return PARAMETER if taken else None
    if isinstance(callee, Scope) and callee.is_function:
        name = collection_parameter(callee)
        return name if name and is_none(callee.default(name)) else None
    return None


class Signatures:
    def __init__(self, calls: CallGraph, patches: Patches) -> None:
        self.calls = calls
        self.patches = patches
        self.hierarchy = calls.hierarchy
        self.project = calls.project

    @cached_property
    def takers(self) -> list[Scope]:
        """The project's functions that take a collection, and let a call leave it out."""
        found = []
        for word in (PARAMETER, "ProcessGroupCollection"):
            for module in self.project.parsed_with(word):
                for node in module.nodes_beside(word):
                    if isinstance(node, Function) and optional_collection(module.scope(node)):
                        found.append(module.scope(node))
        return [*dict.fromkeys(found), *self._heirs(found)]

    def _heirs(self, takers: list[Scope]) -> list[Scope]:
        """Each ``__init__`` that takes it within ``**kwargs``, for a base that takes it by name."""
        calls = [item for _, item in self.calls.into_megatron]
        calls += [item for taker in takers for item in self.calls.callers(taker)]
        heirs = []
        for invocation in calls:  # The list grows by the calls of the heirs.
            is_taken = optional_collection(invocation.callee) or invocation.callee in heirs
            if is_taken and self.inherited_call(invocation.scope) is invocation:
                heirs.append(invocation.scope)
                calls += self.calls.callers(invocation.scope)
        return heirs

    def inherited_call(self, init: Scope) -> Invocation | None:
        """The ``super().__init__(**kwargs)`` of an ``__init__`` that names no collection."""
        if init.name != "__init__" or not init.cls or init.module.holds_tests:
            return None
        if collection_parameter(init) or _keeps_kwargs(init) or _uses_the_name(init):
            return None
        for invocation in self.forwarding(init):
            if last_name(invocation.node) == "__init__" and not invocation.argument(
                PARAMETER, None
            ):
                return invocation
        return None

    def obstacle(self, function: Scope) -> Reason | None:
        """Why it cannot gain the parameter; of several reasons, one that no assumption lifts."""
        if lifecycle.is_entry_point(function):
            return reasons.SETS_UP_GRID
        if self._is_fixed(function) or self._is_called_by_others(function):
            return reasons.FIXED_SIGNATURE
        if _uses_the_name(function):
            return reasons.NAME_TAKEN
        if self.is_obscured(function):
            return reasons.DECORATOR
        return reasons.FORWARDED_KWARGS if self._forwards_to_unknown(function) else None

    def is_obscured(self, definition: Scope) -> bool:
        """Whether a decorator of this function or class may turn a keyword argument away."""
        decorators = definition.definition.decorator_list
        return not all(self._is_transparent(definition, item) for item in decorators)

    def forwarding(self, function: Scope) -> list[Invocation]:
        """The calls that get its ``**kwargs``, as far as their callees are known."""
        found = (self.calls.at(function.module, call.func) for call in _given_kwargs(function))
        return [item for item in found if item]

    def _is_fixed(self, function: Scope) -> bool:
        name, cls = function.name, function.cls
        is_special = name.startswith("__") and name.endswith("__")
        if is_special and name not in ("__init__", "__call__"):
            return True
        if cls and name == "__init__":
            for base in self.hierarchy.ancestors(cls):
                if "__new__" in base.bindings or _has_metaclass(base):
                    return True
        sees_its_variables = function.calls_of("locals", "save_hyperparameters") or any(
            not call.args for call in function.calls_of("vars")
        )
        has_twin = function.parent and len(function.parent.bindings[name]) > 1
        return bool(
            sees_its_variables or has_twin or any(map(_FIXING.fullmatch, function.decorators))
        )

    def _is_called_by_others(self, function: Scope) -> bool:
        """Whoever calls an override or a patch knows only the signature that it stands in for."""
        cls = function.cls
        if cls is None:
            return self.patches.is_installed(function)
        if function.name == "__init__":
            return False
        relatives = (member for member in self.hierarchy.family(cls) if member is not cls)
        return any(function.name in member.bindings for member in relatives)

    def _forwards_to_unknown(self, function: Scope) -> bool:
        """A callee out of sight, as a wrapper's is, may well take a collection."""
        senders = [function]
        for sender in senders:  # The list grows.
            if _keeps_kwargs(sender):
                return True
            for call in _given_kwargs(sender):
                callee = getattr(self.calls.at(sender.module, call.func), "callee", None)
                if isinstance(callee, Scope):
                    if callee not in senders and not collection_parameter(callee):
                        senders.append(callee)
                elif isinstance(callee, External):
                    if not (callee.name.startswith("torch.") or optional_collection(callee)):
                        return True
                elif last_name(call.func) != "__init__":  # That of a plain base takes nothing.
                    return True
        return False

    def _is_transparent(self, function: Scope, decorator: ast.expr) -> bool:
        """Whether it is known, or seen in its source, to pass keyword arguments on."""
        name = decorator.func if isinstance(decorator, ast.Call) else decorator
        definition = self.project.resolve(function.module, name)
        if not isinstance(definition, Scope):
            return bool(_TRANSPARENT.fullmatch(last_name(name)))
        wrappers = [
            definition.module.scope_of(call).named
            for call in definition.calls
            if isinstance(call.func, ast.Name) and _is_parameter(definition, call.func)
        ]
        if wrappers:
            return all(wrapper.is_function and _given_kwargs(wrapper) for wrapper in wrappers)
        return definition.is_function and _returns_its_argument(definition)


def _given_kwargs(function: Scope) -> list[ast.Call]:
    kwargs = function.function.args.kwarg
    if kwargs is None:
        return []
    return [call for call in function.calls if dotted(keyword(call, None)) == kwargs.arg]


def _keeps_kwargs(function: Scope) -> bool:
    """Whether its ``**kwargs`` go anywhere as a whole, other than into a call by ``**``."""
    kwargs = function.function.args.kwarg
    for use in function.uses(kwargs.arg) if kwargs else ():
        parent = function.module.parent(use)
        is_unpacked = isinstance(parent, ast.keyword) and parent.arg is None
        asks_one_key = getattr(parent, "attr", "") in ("get", "pop", "setdefault")
        if not (is_unpacked or asks_one_key or isinstance(parent, ast.Subscript | ast.Compare)):
            return True
    return False


def _uses_the_name(function: Scope) -> bool:
    """Whether ``pg_collection`` is a global to it, or a key of its ``**kwargs``."""
    module, kwargs = function.module, function.function.args.kwarg
    for use in function.uses(PARAMETER):
        if not any(item.scope.parent for item in module.scope_of(use).lookup(PARAMETER, use)):
            return True
    return bool(kwargs) and PARAMETER in map(string, ast.walk(function.node))


def _has_metaclass(cls: Scope) -> bool:
    keywords: list[ast.keyword] = getattr(cls.node, "keywords", [])
    return any(item.arg == "metaclass" and last_name(item.value) != "ABCMeta" for item in keywords)


def _is_parameter(decorator: Scope, name: ast.Name) -> bool:
    bindings = decorator.module.scope_of(name).lookup(name.id, name)
    return any(isinstance(binding.node, ast.arg) for binding in bindings)


def _returns_its_argument(decorator: Scope) -> bool:
    """As one does that only registers the function. A factory returns such a decorator."""
    returned = [item.value for item in decorator.statements if isinstance(item, ast.Return)]
    bindings = [item for value in returned for item in decorator.lookup(dotted(value))]
    return len(bindings) == len(returned) > 0 and all(
        isinstance(item.node, ast.arg)
        or (
            isinstance(item.node, ast.FunctionDef)
            and item.scope is decorator
            and _returns_its_argument(decorator.module.scope(item.node))
        )
        for item in bindings
    )

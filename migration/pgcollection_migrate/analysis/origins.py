"""Where the code at some place gets the collection that it already has."""

from __future__ import annotations

import ast
import dataclasses

from pgcollection.accessors import FIELDS
from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis import autograd
from pgcollection_migrate.analysis.classes import is_record
from pgcollection_migrate.analysis.fallbacks import ANY_FIELD, FallbackCall, fallbacks_in
from pgcollection_migrate.analysis.guards import collection_parameter
from pgcollection_migrate.analysis.project import PARAMETER, External
from pgcollection_migrate.analysis.signatures import Signatures
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import (
    annotation_words,
    called_name,
    dotted,
    is_none,
    string,
)
from pgcollection_migrate.syntax.scopes import NameBinding, Scope

#: A new attribute is private: Megatron takes any ``pg_collection`` attribute for a real collection.
ATTRIBUTE = "_pg_collection"


@dataclasses.dataclass(frozen=True)
class CollectionOrigin:
    """An expression that gives a collection, and what is known of it."""

    text: str
    #: The function whose callers pass it.
    holder: Scope | None = None
    #: Whether the holder must gain the parameter, and whether it must store it for other methods.
    needs_parameter: bool = False
    needs_store: bool = False
    #: Whether it is None when the caller passed nothing.
    is_optional: bool = True
    #: Whether it is just what a caller passed to a parameter such as ``fix`` writes.
    is_as_passed: bool = False
    #: The fields that it holds when the caller passed nothing, and the fallback that lists them.
    holds: tuple[str, ...] | None = None
    fallback: FallbackCall | None = None
    #: What must be assumed in order to use it.
    doubt: Reason | None = None
    #: Whether it is there only if the holder stores it for its own class's sake.
    is_borrowed: bool = False

    def lacks(self, field: str) -> bool:
        return self.holds is not None and not {field, ANY_FIELD} & set(self.holds)

    def is_resolved_in(self, scope: Scope) -> bool:
        """Whether this function rebinds it to the helper's result, whose fields can grow."""
        fallback = self.fallback
        if fallback is None or not (fallback.is_helper and fallback.holds):
            return False
        return fallback.scope is scope.named and fallback.given == self.text


class ExistingOrigins:
    def __init__(self, signatures: Signatures, releases: tuple[str, ...]) -> None:
        self.signatures = signatures
        self.hierarchy = signatures.hierarchy
        self._releases = releases
        self._attributes: dict[Scope, CollectionOrigin | Reason | None] = {}

    def existing(self, scope: Scope, node: ast.expr) -> CollectionOrigin | Reason | None:
        """A parameter, an attribute of the object, or a local variable."""
        functions = [item for item in scope.outwards() if item.is_function]
        for function in functions:
            if name := collection_parameter(function):
                origin = self._of_method(function, node) if function.name == "__init__" else None
                if not isinstance(origin, CollectionOrigin) or origin.is_optional:
                    origin = self._parameter(function, name, node)
                return unless_hidden(origin, scope, function)
        if functions and (origin := self._of_method(scope.outermost, node)):
            return unless_hidden(origin, scope, scope.outermost)
        for function in functions:
            if _has_own_local(function):
                return unless_hidden(_local(function, node), scope, function)
        return None

    def _parameter(
        self, function: Scope, name: str, node: ast.expr | None
    ) -> CollectionOrigin | Reason:
        """What a parameter holds at ``node``, or on entry."""
        parameter = function.parameter(name)
        types = annotation_words(parameter.annotation if parameter else None)
        if "MultiModuleProcessGroupCollection" in types:
            return reasons.NAME_TAKEN
        if builds_collection(function, name):
            return reasons.BUILDS_COLLECTION
        has_default = function.default(name) is not None
        is_declared = types == {"ProcessGroupCollection"} and not function.tests(name)
        is_optional = has_default or not (is_declared or _is_never_none(function, name))
        is_keyword = parameter in function.function.args.kwonlyargs
        is_ours = has_default and (
            is_keyword or autograd.is_autograd_method(self.hierarchy, function)
        )
        origin = CollectionOrigin(name, function, is_optional=is_optional, is_as_passed=is_ours)
        return self._after_fallback(origin, function, node) if node else origin

    def _after_fallback(
        self, origin: CollectionOrigin, function: Scope, node: ast.expr
    ) -> CollectionOrigin | Reason:
        """What a parameter holds at ``node``, in a function that may assign to it."""
        module = function.module
        fallbacks = [item for item in fallbacks_in(function) if item.variable == origin.text]
        assigned = [
            item
            for item in function.bindings[origin.text]
            if item.node is not function.parameter(origin.text)
        ]
        if len(assigned) > len(fallbacks):
            return CollectionOrigin(origin.text, doubt=reasons.PARTIAL_COLLECTION)
        is_deferred = module.scope_of(node).named is not function or flow.is_deferred(module, node)
        earlier = [
            item
            for item in fallbacks
            if is_deferred or module.end(item.statement) <= module.start(node)
        ]
        if not earlier:
            return origin
        if len(fallbacks) > 1 or not flow.precedes(module, fallbacks[0].statement, node):
            return reasons.FALLBACK_LACKS_IT
        return _resolved(origin, fallbacks[0])

    def _of_method(self, method: Scope, node: ast.expr) -> CollectionOrigin | Reason | None:
        cls = method.cls
        if not cls or not keeps_receiver(method):
            return None
        if method.name == "__init__":
            calls = [method.module.statement(call) for call in method.calls_of("__init__")]
            is_built = any(flow.precedes(method.module, call, node) for call in calls)
            sets_own = f"{method.receiver}.{PARAMETER}" in method.bindings
            return self._of_megatron(cls) if is_built and not sets_own else None
        if cls not in self._attributes:
            self._attributes[cls] = self._attribute(cls)
        origin = self._attributes[cls]
        if isinstance(origin, CollectionOrigin):
            text = origin.text.replace("self", f"{method.receiver}")
            return dataclasses.replace(origin, text=text)
        return origin

    def _attribute(self, cls: Scope) -> CollectionOrigin | Reason | None:
        for name in (PARAMETER, ATTRIBUTE):
            if bindings := self.hierarchy.attribute(cls, name):
                stored = self._stored(f"self.{name}", bindings)
                holder = stored.holder if isinstance(stored, CollectionOrigin) else None
                return None if holder and not self.runs_init(cls, holder) else stored
            if inherited := self._of_megatron(cls):
                return inherited
            for base in self.hierarchy.ancestors(cls):
                if base.uses(f"self.{name}"):
                    return CollectionOrigin(f"self.{name}", doubt=reasons.LOCAL_COLLECTION)
                if any(_names_attribute(call, name) for call in base.calls_of("setattr")):
                    return reasons.NAME_TAKEN
        return None

    def _of_megatron(self, cls: Scope) -> CollectionOrigin | None:
        for base in self.hierarchy.outside_bases(cls):
            entry = megatron_tables.common(base, self._releases)
            if entry and entry.holds and self.runs_init(cls, External(base)):
                return CollectionOrigin(f"self.{PARAMETER}", is_optional=False, holds=entry.holds)
        return None

    def runs_init(self, cls: Scope, wanted: Scope | External) -> bool:
        """Whether making an object runs an ``__init__``. Some subclasses skip their base's."""
        reached = [self.hierarchy.provider(cls, "__init__")]
        for init in reached:  # The list grows.
            if isinstance(init, Scope):
                for call in init.calls_of("__init__"):
                    invocation = self.signatures.calls.at(init.module, call.func)
                    if invocation and invocation.callee not in reached:
                        reached.append(invocation.callee)
        return wanted in reached

    def _stored(self, text: str, bindings: list[NameBinding]) -> CollectionOrigin | Reason:
        """The origin of an attribute, which is that of the argument if ``__init__`` keeps one."""
        if not any(map(self._is_always_set, bindings)):
            return reasons.NAME_TAKEN
        stores = [item for item in bindings if item.value and not is_none(item.value)]
        unknown = CollectionOrigin(text, doubt=reasons.PARTIAL_COLLECTION)
        if not stores or any(item.scope.name != "__init__" for item in stores):
            return unknown
        init, value = stores[0].scope, stores[0].value
        name = collection_parameter(init)
        if not name or not value or sum(item.scope is init for item in stores) > 1:
            return unknown
        argument = self._parameter(init, name, value)
        if isinstance(argument, Reason):
            return unknown
        argument = dataclasses.replace(argument, text=text)
        for fallback in fallbacks_in(init):
            if fallback.variable == dotted(stores[0].node) and fallback.given == name:
                return _resolved(argument, fallback)
        return argument if dotted(value) == name else unknown

    def _is_always_set(self, binding: NameBinding) -> bool:
        """Whether an attribute exists by the time that any other method can run."""
        scope, module = binding.scope, binding.scope.module
        if scope.is_class:
            return binding.value is not None or is_record(scope)
        statement = module.statement(binding.node)
        if scope.name != "__init__" or module.parent(statement) is not scope.node:
            return False
        earlier = (call for call in scope.calls if module.end(call) < module.start(statement))
        return not any(self.may_call_back(scope, call) for call in earlier)

    def may_call_back(self, init: Scope, call: ast.Call) -> bool:
        """Whether a call in ``__init__`` may run one of the object's other methods."""
        if init.cls is None:
            return False
        if called_name(call) == "__init__":
            inherited = self.hierarchy.provider(init.cls, "__init__", after=init.cls)
            if isinstance(inherited, Scope):
                return any(self.may_call_back(inherited, item) for item in inherited.calls)
            if inherited and inherited.name.startswith(("megatron.", "torch.")):
                return bool(self.hierarchy.attribute(init.cls, "reset_parameters"))
            return inherited is not None
        on_self = dotted(getattr(call.func, "value", None)) == init.receiver
        family = self.hierarchy.family(init.cls) if on_self else []
        return any(called_name(call) in member.bindings for member in family)


def _resolved(origin: CollectionOrigin, fallback: FallbackCall) -> CollectionOrigin:
    return dataclasses.replace(
        origin,
        is_optional=False,
        is_as_passed=origin.needs_parameter,
        holds=fallback.holds,
        fallback=fallback,
    )


def _has_own_local(function: Scope) -> bool:
    """Whether its ``pg_collection`` is more than a fallback, which may become the parameter's."""
    bindings = function.bindings.get(PARAMETER, [])
    fallbacks = fallbacks_in(function) if bindings else []
    plain = [item.call for item in fallbacks if not (item.is_helper or item.given)]
    return any(binding.value not in plain for binding in bindings)


def _local(function: Scope, node: ast.expr) -> CollectionOrigin | Reason:
    module = function.module
    if builds_collection(function, PARAMETER):
        return reasons.BUILDS_COLLECTION
    statements = [module.statement(item.node) for item in function.bindings[PARAMETER]]
    if not any(flow.precedes(module, statement, node) for statement in statements):
        return reasons.NAME_TAKEN
    origin = CollectionOrigin(PARAMETER, doubt=reasons.LOCAL_COLLECTION)
    for fallback in fallbacks_in(function):
        if fallback.variable == PARAMETER and flow.precedes(module, fallback.statement, node):
            return _resolved(origin, fallback)
    return dataclasses.replace(origin, is_optional=not _is_never_none(function, PARAMETER))


def unless_hidden(
    origin: CollectionOrigin | Reason, scope: Scope, function: Scope
) -> CollectionOrigin | Reason:
    """A scope between the code and the function may give the name another meaning."""
    if isinstance(origin, CollectionOrigin):
        name = origin.text.partition(".")[0]
        for inner in scope.outwards():
            if inner is function:
                break
            if name in inner.bindings:
                return reasons.NAME_TAKEN
    return origin


def builds_collection(function: Scope, name: str) -> bool:
    values = (binding.value for binding in function.bindings.get(name, []))
    sets_fields = any(key.startswith(f"{name}.") for key in function.bindings)
    return sets_fields or "ProcessGroupCollection" in map(called_name, values)


def _is_never_none(function: Scope, name: str) -> bool:
    """Whether the function takes a field of the variable on each call, without any test."""
    module = function.module
    for use in function.uses(name):
        statement = module.statement(use)
        takes_field = getattr(module.parent(use), "attr", "") in FIELDS
        is_at_top = module.parent(statement) is function.node
        if takes_field and is_at_top and flow.always_runs(module, use):
            tests = flow.conditions(module, use, function.node)
            return not any(name in map(dotted, ast.walk(test)) for test, _ in tests)
    return False


def keeps_receiver(method: Scope) -> bool:
    """Whether the method has a ``self``, which stays the same object."""
    name = method.receiver
    if name is None or len(method.bindings[name]) > 1:
        return False
    deleted = (item.targets for item in method.statements if isinstance(item, ast.Delete))
    return not any(name in map(dotted, targets) for targets in deleted)


def _names_attribute(call: ast.Call, name: str) -> bool:
    return len(call.args) > 1 and dotted(call.args[0]) == "self" and string(call.args[1]) == name

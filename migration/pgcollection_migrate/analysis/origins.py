"""Where the code at some place gets its collection: the one that it has, or one to be given."""

import ast
import dataclasses
from functools import cached_property

from pgcollection_migrate import megatron_tables, reasons
from pgcollection_migrate.analysis import back_ends, fallbacks, patches, signatures
from pgcollection_migrate.analysis.calls import CallGraph, Invocation
from pgcollection_migrate.analysis.classes import can_gain_input, is_record
from pgcollection_migrate.analysis.fallbacks import ANY_FIELD, collection_parameter, fallbacks_in
from pgcollection_migrate.analysis.project import ATTRIBUTE, PARAMETER, RESOLVE, SHIM, External
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.search import each_once, memoized
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import Binding, Scope, scope_of
from pgcollection_migrate.syntax.tree import called_name, dotted, last_name

#: A class with one of these controls or exposes its attributes, or is meant to be pickled.
_GUARDS_ITS_STATE = frozenset(
    {"__slots__", "__setattr__", "__getstate__", "__reduce__", "__reduce_ex__", "__deepcopy__"}
)


@dataclasses.dataclass(frozen=True)
class Origin:
    """An expression that gives a collection, and what is known of it."""

    text: str
    #: The function whose callers pass it.
    holder: Scope | None = None
    #: Whether the holder must gain the parameter, and whether it must store it for other methods.
    needs_parameter: bool = False
    needs_store: bool = False
    #: Whether it is there only if the holder stores it for its own class's sake.
    is_borrowed: bool = False
    #: Whether it is None when the caller passed nothing.
    is_optional: bool = True
    #: Whether it is just what a caller passed to a parameter such as ``fix`` writes.
    is_as_passed: bool = False
    #: The fields that it holds when the caller passed nothing.
    holds: tuple[str, ...] = (ANY_FIELD,)
    #: What must be assumed in order to use it.
    doubt: Reason | None = None


class Origins:
    def __init__(self, calls: CallGraph, releases: tuple[str, ...]) -> None:
        self.calls, self.releases = calls, releases
        self.hierarchy, self.project = calls.hierarchy, calls.project

    @memoized
    def at(self, node: ast.expr) -> Origin | Reason:
        """The collection that the code has, or else the one that it can be given."""
        scope = scope_of(node)
        function = scope.outermost
        if not function.is_function:
            return reasons.OUTSIDE_FUNCTION
        if scope.module.holds_tests:
            return reasons.TEST
        if fallbacks.is_under_binding(node):
            return reasons.MEANS_THE_GLOBALS
        if _outlives_the_call(node):
            return reasons.STORED_GLOBALLY
        if function.name in (SHIM, RESOLVE):  # The helper may rest on these.
            return reasons.FALLBACK
        if origin := self.existing(node):
            return origin
        for closure in scope.functions[: scope.functions.index(function)]:
            if patches.is_installed(self.project, closure):
                return reasons.FIXED_SIGNATURE  # A patch serves every grid in the process.
        return _as_seen_at(node, self._new(function), function)

    def may_arrive_twice(self, call: Invocation, position: int | None) -> bool:
        """Whether what a call unpacks may hold the collection. A function's own kwargs do not."""
        if position is not None and call.unpacks_positions:
            return True
        origin = self.at(call.node)
        is_parameter = isinstance(origin, Origin) and origin.holder and origin.text == PARAMETER
        return not (is_parameter and call.forwards_own_kwargs)

    # The collection that the code has

    def has_collection(self, node: ast.expr) -> bool:
        return isinstance(self.existing(node), Origin)

    @memoized
    def existing(self, node: ast.expr) -> Origin | Reason | None:
        """A parameter, an attribute of the object, or a local variable."""
        scope = scope_of(node)
        for function in scope.functions:
            if name := collection_parameter(function):
                origin = self._set_by_base(function, node) or self._parameter(function, name)
                return _as_seen_at(node, origin, function)
        method = scope.outermost
        if found := self._set_by_base(method, node):
            return _as_seen_at(node, found, method)
        is_built = method.name != "__init__" and _keeps_receiver(method)
        if method.cls and is_built and (kept := self._attribute(method.cls, method.positional[0])):
            return _as_seen_at(node, kept, method)
        for function in scope.functions:
            if local := _local(function, node):
                return local
        return None

    def _parameter(self, function: Scope, name: str) -> Origin | Reason:
        """What a parameter holds on entry."""
        types = function.types(name)
        if "MultiModuleProcessGroupCollection" in types or function.deletes(name):
            return reasons.NAME_TAKEN
        if _builds_collection(function, name):
            return reasons.BUILDS_COLLECTION
        if function.defaults.get(name) is None:
            is_declared = types == {"ProcessGroupCollection"} and not function.tests(name)
            return Origin(name, function, is_optional=not is_declared)
        is_ours = name not in function.positional or self.hierarchy.is_autograd_method(function)
        return Origin(name, function, is_as_passed=is_ours)

    def _set_by_base(self, init: Scope, node: ast.expr) -> Origin | None:
        """In an ``__init__``, the collection that a base from Megatron has stored by then."""
        text, calls = f"{init.receiver}.{PARAMETER}", init.calls_of("__init__")
        has_run = any(flow.precedes(tree.statement(call), node) for call in calls)
        if init.cls and init.name == "__init__" and has_run and text not in init.bindings:
            return self._of_megatron(init.cls, text)
        return None

    def _of_megatron(self, cls: Scope, text: str) -> Origin | None:
        for base in self.hierarchy.outside_bases(cls):
            entry = megatron_tables.common(base, self.releases)
            if entry and entry.holds and self.runs_init(cls, External(base)):
                return Origin(text, is_optional=False, holds=entry.holds)
        return None

    @memoized
    def _attribute(self, cls: Scope, receiver: str) -> Origin | Reason | None:
        for name in (PARAMETER, ATTRIBUTE):
            text = f"{receiver}.{name}"
            if bindings := self.hierarchy.attribute(cls, name):
                return self._stored(cls, text, bindings)
            if inherited := self._of_megatron(cls, text):
                return inherited
            for base in self.hierarchy.ancestors(cls):
                if base.uses(f"self.{name}"):  # Code out of sight sets it.
                    return Origin(text, doubt=reasons.DOUBTFUL_COLLECTION)
                for call in base.calls_of("setattr"):
                    if list(map(ast.unparse, call.args[:2])) == ["self", repr(name)]:
                        return reasons.NAME_TAKEN
        return None

    def _stored(self, cls: Scope, text: str, bindings: list[Binding]) -> Origin | Reason | None:
        """An attribute's origin is that of the argument, if ``__init__`` just keeps one."""
        if not any(map(self._is_always_set, bindings)):
            return reasons.NAME_TAKEN
        unknown = Origin(text, doubt=reasons.DOUBTFUL_COLLECTION)
        stores = [item for item in bindings if item.value and not tree.is_none(item.value)]
        if {item.scope.name for item in stores} != {"__init__"}:
            return unknown
        init, value = stores[0].scope, stores[0].value
        is_only_store = all(item.scope is not init for item in stores[1:])
        if not (value and is_only_store and dotted(value) == collection_parameter(init)):
            return unknown
        argument = _as_seen_at(value, self._parameter(init, dotted(value)), init)
        if isinstance(argument, Reason):
            return unknown
        if argument.holder and not self.runs_init(cls, init):
            return None
        return dataclasses.replace(argument, text=text)

    def _is_always_set(self, binding: Binding) -> bool:
        """Whether an attribute exists by the time that any other method can run."""
        scope, statement = binding.scope, tree.statement(binding.node)
        if scope.is_class:
            return binding.value is not None or is_record(scope)
        if scope.name != "__init__" or tree.parent(statement) is not scope.node:
            return False
        return not self.calls_back_before(scope, statement)

    def calls_back_before(self, init: Scope, node: tree.Placed) -> bool:
        earlier = [call for call in init.calls if tree.end(call) < tree.end(node)]
        return any(self._may_call_back(init, call) for call in earlier)

    def runs_init(self, cls: Scope, wanted: Scope | External) -> bool:
        """Whether making an object runs an ``__init__``. Some subclasses skip their base's."""
        inits = [self.hierarchy.provider(cls, "__init__")]
        for init in each_once(inits):
            if isinstance(init, Scope):
                for call in init.calls_of("__init__"):
                    inits += self.calls.callees(call)
        return wanted in inits

    def _may_call_back(self, init: Scope, call: ast.Call) -> bool:
        """Whether a call in ``__init__`` may run one of the object's other methods."""
        assert init.cls
        if called_name(call) != "__init__":
            is_on_self = dotted(call.func) == f"{init.receiver}.{called_name(call)}"
            return is_on_self and self.hierarchy.defines(init.cls, called_name(call))
        inherited = self.hierarchy.provider(init.cls, "__init__", after=init.cls)
        if isinstance(inherited, Scope):
            return any(self._may_call_back(inherited, item) for item in inherited.calls)
        if inherited and inherited.name.startswith(("megatron.", "torch.")):
            return self.hierarchy.defines(init.cls, "reset_parameters")
        return inherited is not None

    # The collection that it can be given

    @memoized
    def _new(self, function: Scope) -> Origin | Reason:
        """An attribute for a method whose class can keep one, and otherwise a parameter."""
        cls = function.cls
        if cls and self.hierarchy.is_autograd_method(function):
            is_alone = function.name == "forward" and self.hierarchy.family(cls) == [cls]
            can_gain = is_alone and can_gain_input(cls)
            return self._new_parameter(function) if can_gain else reasons.AUTOGRAD
        if cls and function.receiver:
            for base in self.hierarchy.outside_bases(cls):
                if "megatron" in base.lower() and "megatron.core." not in base:
                    return reasons.FOREIGN_BASE  # No table tells of another library's classes.
        if cls and function.name == "__init__":
            kept = self._attribute(cls, "self")
            if isinstance(kept, Reason) or (kept and kept.doubt):
                return reasons.NAME_TAKEN  # The object is handed its collection in another way.
        if self._has_another_source(function):
            return reasons.HAS_ANOTHER_SOURCE
        is_plain_method = function.name != "__init__" and PARAMETER not in function.bindings
        if cls and is_plain_method and _keeps_receiver(function):
            return self._new_attribute(cls, function)
        return self._new_parameter(function)

    def _has_another_source(self, function: Scope) -> bool:
        """Such as ``self.config._pg_collection``, or the project's ``get_pg_collection(model)``."""
        owner = function.cls or function
        for node in filter(tree.is_load, owner.spelt(PARAMETER) + owner.spelt(ATTRIBUTE)):
            if dotted(getattr(node, "value", None)).endswith(("config", "model")):
                return True
        has_model = any(name.endswith("model") for name in function.parameters)
        return has_model and bool(self.project.mentioning("get_pg_collection"))

    def _new_parameter(self, function: Scope) -> Origin | Reason:
        if _builds_collection(function, PARAMETER):
            return reasons.BUILDS_COLLECTION
        doubt = signatures.obstacle(self.calls, function)
        if doubt and not doubt.assumption:
            return doubt
        # Callers may have been passing it a collection all along, through its ``**kwargs``.
        swallows = function.kwargs and not function.uses(function.kwargs)
        return Origin(PARAMETER, function, True, is_as_passed=not swallows, doubt=doubt)

    def _new_attribute(self, cls: Scope, method: Scope) -> Origin | Reason:
        if back_ends.is_shared(self.project, cls) and self.hierarchy.subclasses(cls):
            return reasons.SHARED_CODE
        init = self.hierarchy.provider(cls, "__init__")
        if not isinstance(init, Scope) or not self._can_store(cls, method):
            return self._new_parameter(method)
        if name := collection_parameter(init):
            argument = self._parameter(init, name)
        elif PARAMETER in init.bindings:
            return reasons.NAME_TAKEN
        else:
            argument = self._new_parameter(init)
        if isinstance(argument, Reason):
            return argument
        text, is_borrowed = f"{method.receiver}.{ATTRIBUTE}", init.cls is not cls
        return dataclasses.replace(argument, text=text, needs_store=True, is_borrowed=is_borrowed)

    def _can_store(self, cls: Scope, method: Scope) -> bool:
        """Whether the object can have a further attribute, and the method is sure to find it."""
        for base in self.hierarchy.outside_bases(cls):
            if base.endswith(("BaseModel", "Enum", "NamedTuple", "Config")):
                return False
        for member in self.hierarchy.family(cls):
            guards_state = _GUARDS_ITS_STATE & member.bindings.keys()
            if guards_state or is_record(member) or member in self._exposed:
                return False
        for node in self.project.references(cls.name):  # ``Other.forward = Class.forward``
            if last_name(tree.parent(node)) == method.name:
                user = scope_of(node).outermost.cls
                if not user or cls not in self.hierarchy.ancestors(user):
                    return False
        return True

    @cached_property
    def _exposed(self) -> set[Scope | None]:
        """The classes whose attributes are seen to be listed, by ``vars`` or ``__dict__``."""
        objects = [call.args[0] for call in self.project.calls_of("vars") if call.args]
        objects += [getattr(node, "value", node) for node in self.project.references("__dict__")]
        found = set()
        for node in objects:
            is_own = dotted(node) == "self"
            found.add(scope_of(node).outermost.cls if is_own else self.hierarchy.class_of(node))
        return found


def _as_seen_at(node: ast.expr, origin: Origin | Reason, function: Scope) -> Origin | Reason:
    """What a function's collection is at ``node``: it may be hidden, or assigned to, by then."""
    if isinstance(origin, Reason):
        return origin
    variable = origin.text.partition(".")[0]
    if _is_hidden(variable, node, function):
        return reasons.NAME_TAKEN
    if variable != origin.text:
        return origin
    own = fallbacks_in(function, variable)
    assignments = len(function.bindings.get(variable, ())) - (variable in function.parameters)
    if assignments > len(own):
        return Origin(variable, doubt=reasons.DOUBTFUL_COLLECTION)
    may_run_last = flow.is_deferred(node, function.node)
    if not any(may_run_last or tree.end(item.statement) <= tree.start(node) for item in own):
        return origin
    fallback, *others = own
    if others or not flow.precedes(fallback.statement, node):
        return reasons.FALLBACK_LACKS_IT
    is_new, holds = origin.needs_parameter, fallback.holds
    return dataclasses.replace(origin, is_optional=False, is_as_passed=is_new, holds=holds)


def _is_hidden(variable: str, node: ast.expr, function: Scope) -> bool:
    """Whether a scope between the code and the function gives the name another meaning."""
    scopes = scope_of(node).outwards
    return any(variable in scope.bindings for scope in scopes[: scopes.index(function)])


def _local(function: Scope, node: ast.expr) -> Origin | Reason | None:
    """A variable ``pg_collection``, unless it is only the shim's, and may become a parameter."""
    bindings = function.bindings.get(PARAMETER, [])
    if all(called_name(binding.value) == SHIM for binding in bindings):
        return None
    if _builds_collection(function, PARAMETER):
        return reasons.BUILDS_COLLECTION
    is_set = any(flow.precedes(tree.statement(binding.node), node) for binding in bindings)
    if not is_set or _is_hidden(PARAMETER, node, function) or fallbacks_in(function, PARAMETER):
        return reasons.NAME_TAKEN
    return Origin(PARAMETER, doubt=reasons.DOUBTFUL_COLLECTION)


def _builds_collection(function: Scope, name: str) -> bool:
    made = [called_name(binding.value) for binding in function.bindings.get(name, [])]
    sets_fields = any(key.startswith(f"{name}.") for key in function.bindings)
    return sets_fields or "ProcessGroupCollection" in made


def _keeps_receiver(method: Scope) -> bool:
    """Whether the method has a ``self``, which stays the same object."""
    name = method.receiver
    return name is not None and len(method.bindings[name]) == 1 and not method.deletes(name)


def _outlives_the_call(node: ast.expr) -> bool:
    """Whether what is read may go into a global or a class, where the first grid would win."""
    function = scope_of(node).named
    if function.own(ast.Global):
        return True
    for target in getattr(tree.statement(node), "targets", ()):
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        bindings = function.lookup(dotted(target))
        if dotted(target) == "cls" or any(item.scope.parent is None for item in bindings):
            return True
    return False

"""Where the code at some place gets its collection from, or could get it from."""

from __future__ import annotations

import ast
import dataclasses
import re

from pgcollection_migrate.analysis.classes import Hierarchy, is_record, own_method
from pgcollection_migrate.analysis.project import RESOLVE, SHIM, methods
from pgcollection_migrate.planning import autograd
from pgcollection_migrate.planning.fallbacks import Fallback, Fallbacks
from pgcollection_migrate.planning.reasons import Reason
from pgcollection_migrate.planning.signatures import PARAMETER, Signatures, collection_parameter
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import called_name, dotted, is_none
from pgcollection_migrate.syntax.scopes import Binding, Scope

# New attributes are private: Megatron takes any `pg_collection` attribute for a real collection.
_NO_DOT = re.compile(rb"(?!\.)")
# The second name is for classes that, like some of Megatron's, already use the first.
_NEW_ATTRIBUTES = ("_pg_collection", "_given_pg_collection")
#: Signs that a class controls or exposes its attributes, or is meant to be pickled.
_GUARDS_ITS_STATE = re.compile(
    r"__slots__|def __(setattr|getstate|reduce|reduce_ex|deepcopy)__|self\.__dict__|vars\(self\)"
)


@dataclasses.dataclass(frozen=True)
class Store:
    """An attribute that ``holder`` must set to ``value``, for other methods to read."""

    attribute: str
    value: str
    holder: Scope


@dataclasses.dataclass(frozen=True)
class Supply:
    #: The expression that gives the collection, or None.
    text: str
    #: The function whose callers pass it; a class stands for an ``__init__`` yet to be written.
    holder: Scope | None = None
    #: Whether the holder must gain the parameter. No collection arrives there today.
    is_new: bool = False
    store: Store | None = None
    #: Whether it is None whenever the caller passed nothing.
    is_raw: bool = True
    #: The existing fallbacks that take the place of that None.
    fallbacks: tuple[Fallback, ...] = ()
    #: Whether code out of sight made it, with unknown fields.
    is_foreign: bool = False
    assumption: Reason | None = None


class Supplies:
    def __init__(self, hierarchy: Hierarchy, fallbacks: Fallbacks) -> None:
        self.hierarchy = hierarchy
        self.fallbacks = fallbacks
        self.signatures = Signatures(hierarchy)
        self._of_function: dict[Scope, Supply | Reason] = {}

    def at(self, scope: Scope, node: ast.expr) -> Supply | Reason:
        outermost = scope.outermost
        if not outermost.is_function:
            return Reason.OUTSIDE_FUNCTION
        if outermost.name in (SHIM, RESOLVE):  # The helper may rest on these.
            return Reason.FALLBACK
        inner = [] if scope is outermost else list(scope.outwards())
        inner = inner[: inner.index(outermost)] if inner else []
        closure = next((item for item in inner if item.is_function and _has_own(item)), None)
        function = closure or outermost
        if function not in self._of_function:
            self._of_function[function] = self._for(function)
        supply = self._of_function[function]
        if isinstance(supply, Reason):
            return supply
        root = re.split(r"[.,]", supply.text.removeprefix("getattr("))[0]
        if any(
            root in item.bindings for item in inner[: inner.index(closure) if closure else None]
        ):
            return Reason.NAME_TAKEN
        if supply.assumption is Reason.LOCAL_COLLECTION and not _is_set_before(function, node):
            return Reason.NAME_TAKEN
        return supply

    def _for(self, function: Scope) -> Supply | Reason:
        name = collection_parameter(function)
        if any(key.startswith(f"{name or PARAMETER}.") for key in function.bindings) or re.search(
            rf"\b{name or PARAMETER} = ProcessGroupCollection\(", function.text
        ):
            return Reason.BUILDS_COLLECTION
        if name:
            return self._parameter(function, name)
        if function.cls and autograd.is_autograd_method(self.hierarchy, function):
            return self._autograd(function.cls, function)
        if function.cls and function.receiver and _can_ask_receiver(function):
            found = self._existing_attribute(function.cls, function.receiver)
            if not found and not self._is_lent(function.cls, function):
                found = self._new_attribute(function.cls, function.receiver)
            if found:
                return found
        if PARAMETER in function.bindings:
            return self._local(function)
        return self._new_parameter(function)

    def _parameter(self, function: Scope, name: str) -> Supply | Reason:
        parameter = function.parameter(name)
        annotation = parameter and parameter.annotation
        if annotation and "MultiModule" in function.module.text(annotation):
            return Reason.NAME_TAKEN
        fallbacks = self.fallbacks.feeding(function, name)
        rebound = len(function.bindings[name]) - 1
        return Supply(
            name,
            function,
            is_raw=not rebound,
            fallbacks=fallbacks,
            is_foreign=rebound > len(fallbacks),
        )

    def _local(self, function: Scope) -> Supply | Reason:
        fallbacks = self.fallbacks.feeding(function, PARAMETER)
        bindings = function.bindings[PARAMETER]
        if [binding.value for binding in bindings] == [fallback.call for fallback in fallbacks]:
            # ``pg_collection = use_mpu_process_groups()`` becomes the parameter's fallback.
            supply = self._new_parameter(function) if function is function.outermost else None
            if isinstance(supply, Supply) and supply.is_new:
                return dataclasses.replace(supply, is_raw=False, fallbacks=fallbacks)
            return supply if isinstance(supply, Reason) else Reason.NAME_TAKEN
        return Supply(
            PARAMETER,
            is_raw=False,
            fallbacks=fallbacks,
            is_foreign=True,
            assumption=Reason.LOCAL_COLLECTION,
        )

    def _new_parameter(self, function: Scope) -> Supply | Reason:
        kwargs = function.function.args.kwarg
        if kwargs and self.signatures.takes_it_in_kwargs(function):
            changed = re.search(rf"""(pop\(|setdefault\(|\[)["']{PARAMETER}""", function.text)
            return Reason.NAME_TAKEN if changed else Supply(f'{kwargs.arg}.get("{PARAMETER}")')
        obstacle = self.signatures.obstacle(function)
        if obstacle and not obstacle.assumption:
            return obstacle
        return Supply(PARAMETER, function, is_new=True, assumption=obstacle)

    def _autograd(self, cls: Scope, method: Scope) -> Supply | Reason:
        forward = own_method(cls, "forward")
        if not forward:
            return Reason.AUTOGRAD
        if name := collection_parameter(forward):
            supply = self._parameter(forward, name)
        elif autograd.can_gain_input(self.hierarchy, cls) and PARAMETER not in forward.bindings:
            supply = self._new_parameter(forward)
        else:
            return Reason.AUTOGRAD
        if isinstance(supply, Reason) or method is forward:
            return supply
        if method.name != "backward" or "setup_context" in cls.bindings:
            return Reason.AUTOGRAD
        text = f"{autograd.context(method)}.{PARAMETER}"
        kept = forward.bindings.get(f"{autograd.context(forward)}.{PARAMETER}", [])
        if any(dotted(binding.value) != supply.text for binding in kept):
            return Reason.NAME_TAKEN
        store = None if kept else Store(PARAMETER, supply.text, forward)
        return dataclasses.replace(supply, text=text, store=store)

    def _existing_attribute(self, cls: Scope, receiver: str) -> Supply | None:
        for attribute in (*reversed(_NEW_ATTRIBUTES), PARAMETER):
            every = self.hierarchy.attribute(cls, attribute)
            stores = [item for item in every if not is_none(item.value)]
            used = (
                f"{receiver}.{attribute}" in base.text for base in self.hierarchy.ancestors(cls)
            )
            if not stores and not any(used):
                continue
            text = f"{receiver}.{attribute}"
            if not _is_always_set(every):
                text = f'getattr({receiver}, "{attribute}", None)'
            return self._stored(text, stores) or Supply(text, is_raw=False, is_foreign=True)
        return None

    def _stored(self, text: str, stores: list[Binding]) -> Supply | None:
        """The supply of an attribute that only ``__init__`` sets, from its own argument."""
        if not stores or any(item.scope.name != "__init__" or not item.value for item in stores):
            return None
        init = stores[0].scope
        argument = self._for(init)
        if isinstance(argument, Reason) or argument.holder is None:
            return None
        own = [item for item in stores if item.scope is init]
        direct = self.fallbacks.feeding(init, dotted(own[0].node))
        if argument.is_new and not argument.fallbacks and len(direct) < len(own):
            return None
        rebinds = init.bindings.get(argument.text, [])[0 if argument.is_new else 1 :]
        if all(_line(rebind) > _line(own[-1]) for rebind in rebinds):
            argument = dataclasses.replace(argument, is_raw=True, fallbacks=(), is_foreign=False)
        copies = sum(dotted(item.value) == argument.text for item in own)
        return dataclasses.replace(
            argument,
            text=text,
            is_raw=argument.is_raw and copies == len(own),
            fallbacks=argument.fallbacks + direct,
            is_foreign=argument.is_foreign
            or copies + len(direct) < len(own)
            or any(self.fallbacks.feeding(item.scope, PARAMETER) for item in stores[len(own) :]),
        )

    def _new_attribute(self, cls: Scope, receiver: str) -> Supply | None:
        ancestors, outside = self.hierarchy.ancestors(cls), self.hierarchy.outside_bases(cls)
        family = self.hierarchy.family(cls)
        if any(map(is_record, ancestors)) or any(
            _GUARDS_ITS_STATE.search(member.text) for member in family
        ):
            return None
        if any(base.endswith(("BaseModel", "Enum", "NamedTuple", "Config")) for base in outside):
            return None
        attribute = _NEW_ATTRIBUTES[any(base.startswith("megatron.core.") for base in outside)]
        init = self.hierarchy.method(cls, "__init__")
        if init and init.receiver:
            argument = self._for(init)
        elif not outside and self._can_gain_init(cls):
            init = ancestors[-1]
            argument = Supply(PARAMETER, init, is_new=True)
        else:
            return None
        if isinstance(argument, Reason) or argument.assumption is Reason.LOCAL_COLLECTION:
            return None
        # It is stored before any fallback, so the object holds no group unless it was given one.
        store = Store(attribute, argument.text, init)
        text = f"{receiver}.{attribute}"
        assumption = None if argument.assumption is Reason.SETS_UP_GRID else argument.assumption
        return Supply(text, argument.holder, argument.is_new, store, assumption=assumption)

    def _is_lent(self, cls: Scope, method: Scope) -> bool:
        """As by ``Other.forward = Class.forward``: its ``self`` may then lack a new attribute."""
        project, spelt = self.hierarchy.project, f"{cls.name}.{method.name}".encode()
        among = {item for item in project.mentioning(cls.name.encode()) if spelt in item.data}
        for module, node in project.references(method.name, among):
            if isinstance(node, ast.Attribute) and project.resolve(module, node) is method:
                user = module.scope_of(node).outermost.cls
                if not user or cls not in self.hierarchy.ancestors(user):
                    return True
        return False

    def _can_gain_init(self, cls: Scope) -> bool:
        """A mixin cannot: its ``__init__`` would hide that of the class that it is mixed with."""
        root = self.hierarchy.ancestors(cls)[-1]
        if any("__init__" in base.bindings for base in self.hierarchy.ancestors(cls)):
            return False
        if root.name.startswith("Test") or root.decorators or not methods(root):
            return False
        return (
            not any(
                "Mixin" in member.name
                or len(self.hierarchy.project.bases(member)) > 1
                or is_record(member)  # Its generated ``__init__`` would not take the argument.
                for member in self.hierarchy.family(root)
            )
            and not {"__new__", "__slots__"} & root.bindings.keys()
        )


def _can_ask_receiver(method: Scope) -> bool:
    """Whether ``self`` is a finished object, and stays the same one."""
    module, name = method.module, method.receiver or ""
    return method.name != "__init__" and not any(
        isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load)
        for node in module.walk(method.node, module.lines_before(name, _NO_DOT))
    )


def _line(binding: Binding) -> int:
    return binding.scope.module.statement(binding.node).lineno


def _has_own(closure: Scope) -> bool:
    """A function that is patched onto a class or a module serves every grid in the process."""
    installed = rf"(?<!self)\.\w+ = (\w+\()?{closure.name}\b(?!\()|setattr\(.*\b{closure.name}\)"
    is_patch = re.search(installed, closure.outermost.text)
    return bool(PARAMETER in closure.bindings or collection_parameter(closure) or is_patch)


def _is_set_before(function: Scope, node: ast.expr) -> bool:
    module = function.module
    return any(
        flow.precedes(module, module.statement(binding.node), node)
        for binding in function.bindings[PARAMETER]
    )


def _is_always_set(bindings: list[Binding]) -> bool:
    """Whether an attribute exists by the time that any other method can run."""
    for binding in bindings:
        scope, module = binding.scope, binding.scope.module
        if scope.is_class and binding.value:
            return True
        statement = module.statement(binding.node)
        if scope.name == "__init__" and module.parent(statement) is scope.node:
            earlier = [call for call in scope.calls if module.end(call) < module.start(statement)]
            if not any(_may_call_back(scope, call) for call in earlier):
                return True
    return False


def _may_call_back(init: Scope, call: ast.Call) -> bool:
    if called_name(call) == "__init__":
        bases: list[ast.expr] = getattr(init.cls and init.cls.node, "bases", [])
        return not all(dotted(base).endswith("Module") for base in bases)
    return dotted(getattr(call.func, "value", None)) == init.receiver

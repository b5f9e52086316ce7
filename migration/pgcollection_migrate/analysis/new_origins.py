"""How code that has no collection can be given one: a parameter, or an attribute of its object."""

from __future__ import annotations

import ast
import dataclasses
from functools import cached_property

from pgcollection_migrate import reasons
from pgcollection_migrate.analysis import autograd, lifecycle
from pgcollection_migrate.analysis.back_ends import BackEnds
from pgcollection_migrate.analysis.classes import is_record
from pgcollection_migrate.analysis.guards import collection_parameter
from pgcollection_migrate.analysis.objects import class_of
from pgcollection_migrate.analysis.origins import (
    ATTRIBUTE,
    CollectionOrigin,
    ExistingOrigins,
    builds_collection,
    keeps_receiver,
    unless_hidden,
)
from pgcollection_migrate.analysis.project import PARAMETER, RESOLVE, SHIM, External
from pgcollection_migrate.analysis.signatures import Signatures
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.syntax.nodes import (
    dotted,
    is_load,
    parameters,
)
from pgcollection_migrate.syntax.scopes import Scope

#: A class with one of these controls or exposes its attributes, or is meant to be pickled.
_GUARDS_ITS_STATE = frozenset(
    {"__slots__", "__setattr__", "__getstate__", "__reduce__", "__reduce_ex__", "__deepcopy__"}
)


class Origins(ExistingOrigins):
    def __init__(self, signatures: Signatures, releases: tuple[str, ...]) -> None:
        super().__init__(signatures, releases)
        self.back_ends = BackEnds(signatures.project)
        self._new: dict[Scope, CollectionOrigin | Reason] = {}

    def at(self, scope: Scope, node: ast.expr) -> CollectionOrigin | Reason:
        """The collection that the code has, or else the one that it can be given."""
        function = scope.outermost
        if not function.is_function:
            return reasons.OUTSIDE_FUNCTION
        if scope.module.holds_tests:
            return reasons.TEST
        if lifecycle.is_under_binding(scope, node):
            return reasons.MEANS_THE_GLOBALS
        if _outlives_the_call(scope, node):
            return reasons.STORED_GLOBALLY
        if function.name in (SHIM, RESOLVE):  # The helper may rest on these.
            return reasons.FALLBACK
        if scope.lookup(RESOLVE) and not isinstance(
            self.hierarchy.project.named(scope, RESOLVE), External
        ):
            return reasons.NAME_TAKEN
        if found := self.existing(scope, node):
            return found
        closures = [item for item in scope.outwards() if item.is_function and item is not function]
        if any(map(self.signatures.patches.is_installed, closures)):
            return reasons.FIXED_SIGNATURE  # A patch serves every grid in the process.
        if function not in self._new:
            self._new[function] = self._new_origin(function)
        origin = self._new[function]
        if isinstance(origin, CollectionOrigin) and origin.text in function.bindings:
            origin = self._after_fallback(origin, function, node)
        return unless_hidden(origin, scope, function)

    def _new_origin(self, function: Scope) -> CollectionOrigin | Reason:
        cls = function.cls
        if builds_collection(function, PARAMETER):
            return reasons.BUILDS_COLLECTION
        if cls and autograd.is_autograd_method(self.hierarchy, function):
            can_gain = function.name == "forward" and autograd.can_gain_input(self.hierarchy, cls)
            return self._new_parameter(function) if can_gain else reasons.AUTOGRAD
        if cls and function.receiver and self._has_foreign_base(cls):
            return reasons.FOREIGN_BASE
        inherited = self._attribute(cls) if cls and function.name == "__init__" else None
        if isinstance(inherited, Reason) or (inherited and inherited.doubt):
            return reasons.NAME_TAKEN  # The object is handed its collection in another way.
        if self._has_another_source(function):
            return reasons.HAS_ANOTHER_SOURCE
        is_plain_method = function.name != "__init__" and PARAMETER not in function.bindings
        if cls and is_plain_method and keeps_receiver(function):
            if self.back_ends.is_shared(cls) and self.hierarchy.descendants(cls):
                return reasons.SHARED_CODE
            if stored := self._new_attribute(cls, function):
                return stored
        return self._new_parameter(function)

    def _has_foreign_base(self, cls: Scope) -> bool:
        """As another library's ``MegatronModel`` is, of which no table tells."""
        bases = self.hierarchy.outside_bases(cls)
        return any("megatron" in base.lower() and "megatron.core." not in base for base in bases)

    def _has_another_source(self, function: Scope) -> bool:
        """Such as ``self.config._pg_collection``, or the project's ``get_pg_collection(model)``."""
        for name in (PARAMETER, ATTRIBUTE):
            for node in (function.cls or function).spelt(name):
                holder = dotted(getattr(node, "value", None))
                if holder.endswith(("config", "model")) and is_load(node):
                    return True
        has_model = any(item.arg.endswith("model") for item in parameters(function.function))
        return has_model and bool(self.hierarchy.project.mentioning("get_pg_collection"))

    def _new_parameter(self, function: Scope) -> CollectionOrigin | Reason:
        obstacle = self.signatures.obstacle(function)
        if obstacle and not obstacle.assumption:
            return obstacle
        # Callers may have been passing it a collection all along, through its ``**kwargs``.
        kwargs = function.function.args.kwarg
        swallows = kwargs is not None and not function.uses(kwargs.arg)
        return CollectionOrigin(
            PARAMETER, function, True, is_as_passed=not swallows, doubt=obstacle
        )

    def _new_attribute(self, cls: Scope, method: Scope) -> CollectionOrigin | Reason | None:
        """From a new argument of ``__init__``. None if the method is to take one itself."""
        init = self.hierarchy.method(cls, "__init__")
        if init is None or not self._can_store(cls) or self._is_lent(cls, method):
            return None
        if name := collection_parameter(init):
            argument = self._parameter(init, name, None)
        elif PARAMETER in init.bindings:
            return reasons.NAME_TAKEN
        else:
            argument = self._new_parameter(init)
        if isinstance(argument, Reason):
            return argument
        text, is_borrowed = f"{method.receiver}.{ATTRIBUTE}", init.cls is not cls
        return dataclasses.replace(argument, text=text, needs_store=True, is_borrowed=is_borrowed)

    def _can_store(self, cls: Scope) -> bool:
        outside = self.hierarchy.outside_bases(cls)
        if any(base.endswith(("BaseModel", "Enum", "NamedTuple", "Config")) for base in outside):
            return False
        family = self.hierarchy.family(cls)
        if any(
            is_record(member) or _GUARDS_ITS_STATE & member.bindings.keys() for member in family
        ):
            return False
        return self._exposed.isdisjoint(family)

    @cached_property
    def _exposed(self) -> set[Scope | None]:
        """The classes whose attributes are seen to be listed, by ``vars`` or ``__dict__``."""
        project, found = self.hierarchy.project, set()
        objects = [(module, call.args[0]) for module, call in project.calls_of("vars") if call.args]
        for module, node in project.references("__dict__"):
            objects.append((module, getattr(node, "value", node)))
        for module, node in objects:
            own = module.scope_of(node).outermost.cls if dotted(node) == "self" else None
            found.add(own or class_of(self.hierarchy, module, node))
        return found

    def _is_lent(self, cls: Scope, method: Scope) -> bool:
        """As by ``Other.forward = Class.forward``: its ``self`` may then lack a new attribute."""
        for module, node in self.hierarchy.project.references(cls.name):
            if getattr(module.parent(node), "attr", "") == method.name:
                user = module.scope_of(node).outermost.cls
                if not user or cls not in self.hierarchy.ancestors(user):
                    return True
        return False


def _outlives_the_call(scope: Scope, node: ast.expr) -> bool:
    """Whether what is read may go into a global or a class, where the first grid would win."""
    if any(isinstance(item, ast.Global) for item in scope.named.statements):
        return True
    for target in getattr(scope.module.statement(node), "targets", ()):
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        bindings = scope.named.lookup(dotted(target))
        if dotted(target) == "cls" or any(item.scope.parent is None for item in bindings):
            return True
    return False

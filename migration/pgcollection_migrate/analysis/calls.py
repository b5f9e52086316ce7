"""What a call reaches, and the calls that reach a function."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from pgcollection_migrate import megatron_tables
from pgcollection_migrate.analysis import autograd
from pgcollection_migrate.analysis.arguments import UNKNOWN, unpacked_keys
from pgcollection_migrate.analysis.classes import Hierarchy, own_method
from pgcollection_migrate.analysis.objects import class_of
from pgcollection_migrate.analysis.project import External, Place, Value
from pgcollection_migrate.analysis.values import Receiver, calls_of_value
from pgcollection_migrate.syntax.nodes import called_name, dotted, is_load, keyword, parameters
from pgcollection_migrate.syntax.scopes import Module, Scope


@dataclasses.dataclass(frozen=True, eq=False)
class Invocation:
    """A mention of ``callee``. Without ``call``, it is handed over as a value."""

    #: A function of the project, or a function or a class outside it.
    callee: Scope | External
    scope: Scope
    node: ast.expr
    call: ast.Call | None
    #: How many of the callee's leading parameters the call fills without naming them. It is
    #: negative where the call's first argument is none of them, as in ``partial(callee, ...)``.
    implicit: int = 0
    #: Lists what else the same call may reach: overrides, or the other entries of a table. Finding
    #: overrides parses every subclass's file, so it waits until a call is to be rewritten.
    rivals: Callable[[], list[Value]] = list
    #: Whether code out of sight could put another function in the callee's place.
    is_overridable: bool = False
    #: Whether the callee comes from a variable or a table, which may hold others too.
    is_indirect: bool = False
    #: Whether it is a method of an object that was made elsewhere.
    is_inferred: bool = False

    def argument(self, name: str, position: int | None) -> ast.expr | None:
        """What the call passes for a parameter."""
        if self.call is None:
            return None
        if position is not None and not self.unpacks_positions:
            index = position - self.implicit
            if 0 <= index < len(self.call.args):
                return self.call.args[index]
        return keyword(self.call, name)

    def passes(self, name: str, position: int | None) -> bool | None:
        """Whether the call gives a parameter a value. None if ``*`` or ``**`` may hide one."""
        keys = unpacked_keys(self.scope, self.call) if self.call else set()
        if self.argument(name, position) or name in keys:
            return True
        if UNKNOWN in keys or (position is not None and self.unpacks_positions):
            return None
        return False

    @property
    def unpacks_positions(self) -> bool:
        arguments = self.call.args if self.call else []
        return any(isinstance(item, ast.Starred) for item in arguments)

    @property
    def forwards_own_kwargs(self) -> bool:
        function = self.scope.outermost
        kwargs = function.function.args.kwarg if function.is_function else None
        if kwargs is None or self.call is None:
            return False
        return [dotted(item.value) for item in self.call.keywords if not item.arg] == [kwargs.arg]


class CallGraph:
    def __init__(self, hierarchy: Hierarchy) -> None:
        self.hierarchy = hierarchy
        self.project = hierarchy.project
        self._at: dict[ast.expr, Invocation | None] = {}
        self._callers: dict[Scope, list[Invocation]] = {}

    def at(self, module: Module, node: ast.expr) -> Invocation | None:
        """What is run when ``node`` is called, where that can be seen."""
        if node not in self._at:
            self._at[node] = self._named(module, node) or self._of_receiver(module, node)
        return self._at[node]

    def callers(self, callee: Scope) -> list[Invocation]:
        """The calls of a function, and the places that hand it over."""
        if callee not in self._callers:
            found: list[Invocation] = []
            for mention in self._mentions(self._candidates(callee)):
                if mention.callee is not callee:
                    continue
                indirect = list(self._calls_through(mention))
                is_in_table = indirect and not mention.scope.outermost.is_function
                is_type = callee.name == "__init__" and not mention.call
                found += indirect if is_in_table or is_type else [mention, *indirect]
            self._callers[callee] = list(dict.fromkeys(found))
        return self._callers[callee]

    @cached_property
    def into_megatron(self) -> list[tuple[str, Invocation]]:
        """The calls of whatever has a name in the tables. In Megatron, those are its own."""
        found: list[tuple[str, Invocation]] = []
        for name in sorted(megatron_tables.names()):
            calls = self.calls_of_megatrons(name)
            found += [(name, item) for item in calls if not item.scope.module.is_in_megatron]
        return found

    def calls_of_megatrons(self, name: str) -> list[Invocation]:
        """The calls of Megatron's function or class of this name, also through a subclass."""
        users = [item for item in self.project.mentioning(name) if item.mentions("megatron")]
        if not any(self._takes_from_megatron(module, name) for module in users):
            return []  # This spares parsing every file that has a word such as `train`.
        places = list(self.project.references(name))
        for subclass in self.hierarchy.derived_from(name):
            places += self._constructor_candidates(subclass)
        found: list[Invocation] = []
        for mention in self._mentions(places):
            callee = mention.callee
            if isinstance(callee, External) and callee.is_megatrons(name):
                found += [mention] if mention.call else self._calls_through(mention, self._receiver)
        return list(dict.fromkeys(found))

    def callees(self, module: Module, call: ast.Call) -> list[Scope | External]:
        """What a call runs, or what it binds if it is one of ``partial``."""
        found = (self.at(module, node) for node in [call.func, *call.args[:1]])
        return [item.callee for item in found if item and item.call is call]

    def reachable(self, functions: Iterable[Scope]) -> set[Scope]:
        """These functions, and those of the project that they call at any depth."""
        found = list(functions)
        seen = set(found)
        for function in found:
            for call in function.calls:
                callee = getattr(self.at(function.module, call.func), "callee", None)
                if isinstance(callee, Scope) and callee not in seen:
                    seen.add(callee)
                    found.append(callee)
        return seen

    def _takes_from_megatron(self, module: Module, name: str) -> bool:
        if not self.project.parses(module):
            return False
        values = [self.project.resolve(module, node) for node in module.spelt(name)]
        for node in module.nodes_beside(name):
            if isinstance(node, ast.ImportFrom):
                values.append(self.project.member(self.project.origin(module, node), name))
        return any(isinstance(value, External) and value.is_megatrons(name) for value in values)

    def _mentions(self, places: Iterable[Place]) -> Iterator[Invocation]:
        for module, node in dict.fromkeys(places):
            if is_load(node) and (mention := self.at(module, node)):
                yield mention

    def _calls_through(
        self, mention: Invocation, receiver: Receiver | None = None
    ) -> Iterator[Invocation]:
        """Where a callee that is kept in a variable or a table is called from there."""
        if mention.call:
            return
        home, table = mention.scope.module, mention.scope.module.parent(mention.node)
        entries: list[Value] = [None]
        if isinstance(table, ast.Dict):
            entries = [self._callee(home, value) for value in table.values]
        for module, call in calls_of_value(self.hierarchy, (home, mention.node), receiver):
            direct = self.at(module, call.func)
            if direct and direct.callee == mention.callee:
                yield direct  # The variable can hold nothing else.
            else:
                yield dataclasses.replace(
                    mention,
                    scope=module.scope_of(call),
                    node=call.func,
                    call=call,
                    rivals=entries.copy,
                    is_overridable=True,
                    is_indirect=True,
                )

    def _receiver(self, module: Module, argument: ast.expr) -> tuple[Scope, str] | None:
        parent = module.parent(argument)
        call = module.parent(parent) if isinstance(parent, ast.keyword) else parent
        invocation = self.at(module, call.func) if isinstance(call, ast.Call) else None
        if invocation and isinstance(callee := invocation.callee, Scope):
            for item in parameters(callee.function):
                if invocation.argument(item.arg, callee.position(item.arg)) is argument:
                    return callee, item.arg
        return None

    def _callee(self, module: Module, node: ast.expr) -> Value:
        value = self.project.resolve(module, node)
        if isinstance(value, Scope) and value.is_class:
            return self.hierarchy.provider(value, "__init__")
        return value

    def _candidates(self, callee: Scope) -> Iterator[Place]:
        """The names in the project that may stand for it."""
        project, cls = self.project, callee.cls
        if cls is None:
            yield from project.references(callee.name)
        elif callee.name == "__init__":
            yield from self._constructor_candidates(cls)
        elif autograd.is_autograd_method(self.hierarchy, callee):
            for module, node in project.references(cls.name):
                if isinstance(parent := module.parent(node), ast.Attribute):
                    yield module, parent
        else:  # An object of unknown class cannot be followed anyway.
            for member in [cls, *self.hierarchy.descendants(cls)]:
                for module in project.parsed_with(member.name):
                    yield from ((module, node) for node in module.spelt(callee.name))

    def _constructor_candidates(self, cls: Scope) -> Iterator[Place]:
        for member in [cls, *self.hierarchy.descendants(cls)]:
            yield from self.project.references(member.name)
            for node in member.spelt("__init__") + member.uses("cls"):
                yield member.module, node

    def _named(self, module: Module, node: ast.expr) -> Invocation | None:
        """A function or a class that is named, as in ``f``, ``Class.method`` or ``Class.apply``."""
        if isinstance(node, ast.Attribute) and node.attr == "apply":
            cls = self.project.resolve(module, node.value)
            forward = own_method(cls, "forward") if isinstance(cls, Scope) else None
            if forward and autograd.is_autograd_method(self.hierarchy, forward):
                return self._invocation(forward, module, node, implicit=1)
        value = self.project.resolve(module, node)
        if isinstance(value, External):
            cls = External(value.name.removesuffix(".__init__"), value.indirect)
            return self._invocation(cls, module, node, implicit=0 if cls == value else -1)
        if not isinstance(value, Scope) or isinstance(module.parent(node), ast.Attribute):
            return None
        if value.is_function:
            return self._invocation(value, module, node, int("classmethod" in value.decorators))
        init = self._callee(module, node)
        return self._invocation(init, module, node, _bound_arguments(init))

    def _of_receiver(self, module: Module, node: ast.expr) -> Invocation | None:
        """``self.name``, ``super().name``, ``cls(...)``, or a method of an object just made."""
        name = node.attr if isinstance(node, ast.Attribute) else "__init__"
        receiver = node.value if isinstance(node, ast.Attribute) else node
        method = module.scope_of(node).outermost
        cls = None if "staticmethod" in method.decorators else method.cls
        if receiver is node and not ("classmethod" in method.decorators and module.call_of(node)):
            return None
        if cls and called_name(receiver) == "super":
            named = [dotted(item) for item in getattr(receiver, "args", [])[:1]]
            is_own = named in ([], [cls.name])
            return self._dispatched(cls, name, module, node, after=cls) if is_own else None
        if cls and dotted(receiver) == method.first_parameter:
            return self._dispatched(cls, name, module, node)
        known = class_of(self.hierarchy, module, receiver) if receiver is not node else None
        if known is None:
            return None
        value = receiver
        if isinstance(receiver, ast.Name):
            value = module.scope_of(receiver).lookup(receiver.id, receiver)[0].value or receiver
        if isinstance(value, ast.Call):  # It is made here, so no subclass stands in.
            callee = self.hierarchy.method(known, name)
            return self._invocation(callee, module, node, _bound_arguments(callee))
        found = self._dispatched(known, name, module, node) if module.call_of(node) else None
        return found and dataclasses.replace(found, is_inferred=True)

    def _dispatched(
        self, cls: Scope, name: str, module: Module, node: ast.expr, after: Scope | None = None
    ) -> Invocation | None:
        find = self.hierarchy.provider if name == "__init__" else self.hierarchy.method
        callee = find(cls, name, after=after)
        found = self._invocation(callee, module, node, _bound_arguments(callee))
        if found is None or isinstance(callee, External):
            return found
        is_private = name.startswith("_") and not name.endswith("__")

        def overrides() -> list[Value]:
            return [find(member, name, after=after) for member in self.hierarchy.descendants(cls)]

        is_overridable = not (after or is_private)
        return dataclasses.replace(found, rivals=overrides, is_overridable=is_overridable)

    def _invocation(
        self, callee: Value, module: Module, node: ast.expr, implicit: int
    ) -> Invocation | None:
        if not isinstance(callee, Scope | External):
            return None
        parent, scope = module.parent(node), module.scope_of(node)
        if (
            isinstance(parent, ast.Call)
            and parent.args[:1] == [node]
            and self.project.external_name(module, parent.func) == "functools.partial"
        ):
            return Invocation(callee, scope, node, parent, implicit - 1)
        return Invocation(callee, scope, node, module.call_of(node), implicit)


def _bound_arguments(method: Value) -> int:
    return int(isinstance(method, Scope) and "staticmethod" not in method.decorators)

"""What a call reaches, and the calls that reach a function."""

import ast
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from pgcollection_migrate import megatron_tables
from pgcollection_migrate.analysis import values
from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.project import External, Value, as_external
from pgcollection_migrate.search import each_once, memoized
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.scopes import Scope, scope_of
from pgcollection_migrate.syntax.tree import argument, called_name, dotted, is_load, keyword


@dataclasses.dataclass(eq=False)
class Invocation:
    """A mention of ``callee``. Without ``call``, it is handed over as a value."""

    #: A function of the project, or a function or a class outside it.
    callee: Scope | External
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

    def __post_init__(self) -> None:
        self.scope, callee = scope_of(self.node), self.callee
        #: What a reader calls the callee: its class, if it is ``__init__`` or ``forward``.
        self.name = callee.name.rpartition(".")[2]
        if isinstance(callee, Scope) and callee.cls and callee.name in ("__init__", "forward"):
            self.name = callee.cls.name
        self.unpacks_positions = self.forwards_own_kwargs = False
        if self.call:
            self.unpacks_positions = ast.Starred in map(type, self.call.args)
            unpacked = [dotted(item.value) for item in self.call.keywords if not item.arg]
            kwargs = self.scope.outermost.kwargs
            self.forwards_own_kwargs = bool(kwargs) and unpacked == [kwargs]

    @property
    def function(self) -> Scope:
        assert isinstance(self.callee, Scope)
        return self.callee

    def argument(self, name: str, position: int | None = None) -> ast.expr | None:
        """What the call passes for a parameter, which may have a position too."""
        if self.call is None:
            return None
        if position is not None and position >= self.implicit and not self.unpacks_positions:
            return argument(self.call, position - self.implicit) or keyword(self.call, name)
        return keyword(self.call, name)

    def passes(self, name: str, position: int | None) -> bool | None:
        """Whether the call gives a parameter a value. None if ``*`` or ``**`` may hide one."""
        keys = values.keywords(self.call) if self.call else set()
        if name in keys or self.argument(name, position):
            return True
        if values.UNKNOWN in keys or (position is not None and self.unpacks_positions):
            return None
        return False


class CallGraph:
    def __init__(self, hierarchy: Hierarchy) -> None:
        self.hierarchy = hierarchy
        self.project = hierarchy.project

    # From a call to its callee

    @memoized
    def at(self, node: ast.expr) -> Invocation | None:
        """What is run when ``node`` is called, where that can be seen."""
        return self._named(node) or self._on_own_object(node) or self._on_other_object(node)

    def callees(self, call: ast.Call) -> list[Scope | External]:
        """What a call runs, or what it binds if it is one of ``partial``."""
        found = filter(None, map(self.at, [call.func, *call.args[:1]]))
        return [item.callee for item in found if item.call is call]

    def _named(self, node: ast.expr) -> Invocation | None:
        """A function or a class that is named, as in ``f``, ``Class.method`` or ``Class.apply``."""
        if isinstance(node, ast.Attribute) and node.attr == "apply":
            cls = self.project.resolve(node.value)
            forward = isinstance(cls, Scope) and cls.method("forward")
            if forward and self.hierarchy.is_autograd_method(forward):
                return self._invocation(forward, node, implicit=1)
        value = self.project.resolve(node)
        if isinstance(value, External):
            if value.name.endswith(".__init__"):  # It is given ``self``.
                return self._invocation(External(value.name.removesuffix(".__init__")), node, -1)
            return self._invocation(value, node, implicit=0)
        if not isinstance(value, Scope) or isinstance(tree.parent(node), ast.Attribute):
            return None
        if value.is_function:
            return self._invocation(value, node, int("classmethod" in value.decorators))
        return self._method(value, "__init__", node)

    def _on_own_object(self, node: ast.expr) -> Invocation | None:
        """``self.name``, ``super().name`` or ``cls(...)``."""
        method = scope_of(node).outermost
        cls = method.cls
        if cls is None or "staticmethod" in method.decorators:
            return None
        match node:
            case ast.Attribute(value=ast.Call() as call) if called_name(call) == "super":
                if not call.args or dotted(call.args[0]) == cls.name:
                    return self._dispatched(cls, node.attr, node, after=cls)
            case ast.Attribute() if dotted(node.value) == method.first_parameter:
                return self._dispatched(cls, node.attr, node)
            case ast.Name() if node.id == method.first_parameter and tree.call_of(node):
                if "classmethod" in method.decorators:
                    return self._dispatched(cls, "__init__", node)
        return None

    def _on_other_object(self, node: ast.expr) -> Invocation | None:
        if not isinstance(node, ast.Attribute) or not (cls := self.hierarchy.class_of(node.value)):
            return None
        source: ast.expr | None = node.value
        if isinstance(source, ast.Name):
            source = scope_of(source).lookup(source.id, source)[0].value
        if isinstance(source, ast.Call):  # It is made here, so no subclass stands in.
            return self._method(cls, node.attr, node)
        found = self._dispatched(cls, node.attr, node) if tree.call_of(node) else None
        return found and dataclasses.replace(found, is_inferred=True)

    def _dispatched(
        self, cls: Scope, name: str, node: ast.expr, after: Scope | None = None
    ) -> Invocation | None:
        """A method of an object that may be of a subclass."""
        found = self._method(cls, name, node, after)
        if found is None or isinstance(found.callee, External):
            return found

        def overrides() -> list[Value]:
            subclasses = self.hierarchy.descendants(cls)[1:]
            return [self.hierarchy.provider(item, name, after) for item in subclasses]

        is_private = name.startswith("_") and not name.endswith("__")
        is_overridable = not (after or is_private)
        return dataclasses.replace(found, rivals=overrides, is_overridable=is_overridable)

    def _method(
        self, cls: Scope, name: str, node: ast.expr, after: Scope | None = None
    ) -> Invocation | None:
        callee = self.hierarchy.provider(cls, name, after)
        if isinstance(callee, Scope):
            return self._invocation(callee, node, int("staticmethod" not in callee.decorators))
        if isinstance(callee, External) and name == "__init__":  # That is a call of the class.
            return self._invocation(callee, node, implicit=0)
        return None

    def _invocation(self, callee: Scope | External, node: ast.expr, implicit: int) -> Invocation:
        call = tree.call_taking(node)
        is_first = call and argument(call, 0) is node
        if call and is_first and self.project.external(call.func).name == "functools.partial":
            return Invocation(callee, node, call, implicit - 1)
        return Invocation(callee, node, tree.call_of(node), implicit)

    # From a callee to its calls

    @memoized
    def callers(self, callee: Scope) -> list[Invocation]:
        """The calls of a function, and the places that hand it over."""
        candidates: list[ast.expr] = []  # The names that may stand for it.
        if callee.cls is None:
            candidates += self.project.references(callee.name)
        elif callee.name == "__init__":
            candidates += self._constructors(callee.cls)
        elif self.hierarchy.is_autograd_method(callee):
            for node in self.project.references(callee.cls.name):
                if isinstance(parent := tree.parent(node), ast.Attribute):
                    candidates.append(parent)
        else:  # An object of unknown class cannot be followed anyway.
            for member in self.hierarchy.descendants(callee.cls):
                for module in self.project.mentioning(member.name, callee.name):
                    candidates += module.spelt(callee.name)
        found = []
        for mention in self._mentions(candidates):
            if mention.callee is callee:
                indirect = self._indirect_calls(mention, into_functions=False)
                is_in_table = indirect and not mention.scope.outermost.is_function
                is_type = callee.name == "__init__" and not mention.call
                if not (is_in_table or is_type):
                    found.append(mention)
                found += indirect
        return list(dict.fromkeys(found))

    @cached_property
    def into_megatron(self) -> list[Invocation]:
        """The calls of whatever has a name in the tables. In Megatron, those are its own."""
        found = []
        for name in sorted(megatron_tables.names()):
            found += self.calls_of_megatrons(name)
        return [item for item in found if not item.scope.module.is_in_megatron]

    def calls_of_megatrons(self, name: str) -> list[Invocation]:
        """The calls of Megatron's function or class of this name, also through a subclass."""
        uses: list[ast.AST] = []
        for module in self.project.mentioning(name, "megatron"):
            uses += module.imports_of(name) + module.spelt(name)
        if not any(self.project.external(use).is_megatrons(name) for use in uses):
            return []  # This spares parsing every file that has a word such as `train`.
        candidates = list(self.project.references(name))
        for subclass in self.hierarchy.derived_from(name):
            candidates += self._constructors(subclass)
        found = []
        for mention in self._mentions(candidates):
            if as_external(mention.callee).is_megatrons(name):
                if mention.call:
                    found.append(mention)
                found += self._indirect_calls(mention, into_functions=True)
        return list(dict.fromkeys(found))

    def calls_of_value(self, start: ast.expr, *, into_functions: bool = False) -> list[ast.Call]:
        """The calls that may run a value, after it has gone through variables and tables."""
        holders = [start]
        for node in each_once(holders):
            call = tree.call_taking(node)
            taker = self.at(call.func) if call and into_functions else None
            if taker and isinstance(callee := taker.callee, Scope):
                for name in callee.parameters:
                    if taker.argument(name, callee.position(name)) is node:
                        holders += callee.loads(name)
            holders += values.flows_to(self.hierarchy, node)
        return list(filter(None, map(tree.call_of, each_once(holders))))

    def _indirect_calls(self, mention: Invocation, *, into_functions: bool) -> list[Invocation]:
        if mention.call:
            return []
        entries: list[Value] = [None]  # A variable may hold anything.
        if isinstance(table := tree.parent(mention.node), ast.Dict):
            entries = [getattr(self._named(entry), "callee", None) for entry in table.values]
        indirect = dataclasses.replace(
            mention, rivals=entries.copy, is_overridable=True, is_indirect=True
        )
        found = []
        for call in self.calls_of_value(mention.node, into_functions=into_functions):
            direct = self.at(call.func)
            if direct and direct.callee == mention.callee:
                found.append(direct)  # The variable can hold nothing else.
            else:
                found.append(dataclasses.replace(indirect, node=call.func, call=call))
        return found

    def _mentions(self, candidates: Iterable[ast.expr]) -> Iterator[Invocation]:
        return filter(None, map(self.at, filter(is_load, dict.fromkeys(candidates))))

    def _constructors(self, cls: Scope) -> Iterator[ast.expr]:
        for member in self.hierarchy.descendants(cls):
            yield from self.project.references(member.name)
            yield from member.spelt("__init__") + member.uses("cls")

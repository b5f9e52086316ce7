"""Python's scoping rules: which binding a name refers to."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from pgcollection_migrate.syntax import flow, nodes, tree
from pgcollection_migrate.syntax.nodes import Comprehension, Function, Import, dotted, last_name
from pgcollection_migrate.syntax.source import SourceFile

_Node = TypeVar("_Node", bound=ast.AST)
_OPENS_SCOPE = ast.Module | Function | ast.ClassDef | ast.Lambda | Comprehension
_ALWAYS_BINDS = ast.Assign | ast.AnnAssign | Import | ast.ClassDef | Function


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """One place that gives a name a value. ``value`` is set where it is a plain assignment."""

    scope: Scope
    node: Any
    value: ast.expr | None = None


class Module(SourceFile):
    """A file whose nodes know their parents and their scopes."""

    @cached_property
    def _by_type(self) -> dict[type, list[Any]]:
        found = tree.link(self.tree)
        for kind in get_args(_OPENS_SCOPE):
            for node in found[kind]:
                node.scope = Scope(self, node)
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[ast.expr]]:
        found: dict[str, list[ast.expr]] = defaultdict(list)
        for name in self.every(ast.Name):
            found[name.id].append(name)
        for attribute in self.every(ast.Attribute):
            found[attribute.attr].append(attribute)
        return found

    def every(self, kind: type[_Node]) -> list[_Node]:
        return self._by_type[kind]

    def spelt(self, word: str) -> list[ast.expr]:
        """Every name and attribute of this spelling, whatever it stands for."""
        return self._by_name.get(word, [])

    def imports_of(self, word: str) -> list[ast.alias]:
        return [item for item in self.every(ast.alias) if item.name.rpartition(".")[2] == word]

    @cached_property
    def top(self) -> Scope:
        return opened_by(self.every(ast.Module)[0])

    @cached_property
    def holds_tests(self) -> bool:
        return bool(re.fullmatch(r"test_\w*|\w*_test|conftest", self.path.stem))

    @property
    def is_in_megatron(self) -> bool:
        return "/megatron/core/" in self.path.as_posix()

    @property
    def import_path(self) -> Path:
        """Its path as an import spells it: without the suffix, or ``__init__``."""
        return self.path.parent if self.path.stem == "__init__" else self.path.with_suffix("")


def opened_by(owner: ast.AST) -> Scope:
    """The scope of a module, function, class, lambda or comprehension."""
    return cast(Scope, vars(owner)["scope"])


def scope_of(node: ast.AST) -> Scope:
    """Where a node is evaluated: decorators, defaults, bases and first iterables are outside."""
    below = None
    for child, parent in tree.ancestry(node):
        if isinstance(parent, Comprehension):
            is_inside = below is not parent.generators[0].iter
        elif isinstance(parent, ast.Lambda):
            is_inside = child is parent.body
        else:
            is_inside = isinstance(child, ast.stmt) and isinstance(parent, _OPENS_SCOPE)
        if is_inside:
            return opened_by(parent)
        below = child
    raise AssertionError("every node is in a module")


class Scope:
    def __init__(self, module: Module, node: Any) -> None:
        self.module = module
        self.node = node
        self.name: str = getattr(node, "name", "")
        self.is_function = isinstance(node, Function)
        self.is_class = isinstance(node, ast.ClassDef)

    @cached_property
    def parent(self) -> Scope | None:
        return None if isinstance(self.node, ast.Module) else scope_of(self.node)

    @cached_property
    def outwards(self) -> list[Scope]:
        """This scope and those around it."""
        return [self, *self.parent.outwards] if self.parent else [self]

    @property
    def functions(self) -> list[Scope]:
        return [scope for scope in self.outwards if scope.is_function]

    @property
    def named(self) -> Scope:
        """This scope, or the nearest around it that is not a lambda or a comprehension."""
        return self.parent.named if self.parent and not self.name else self

    @cached_property
    def outermost(self) -> Scope:
        """The function or method that holds this one; itself unless it is a closure."""
        scope = self.named
        while scope.is_function and scope.parent and scope.parent.is_function:
            scope = scope.parent
        return scope

    @property
    def qualname(self) -> str:
        return ".".join(scope.name for scope in reversed(self.outwards) if scope.name) or "<module>"

    @cached_property
    def decorators(self) -> set[str]:
        listed = getattr(self.node, "decorator_list", [])
        return {last_name(item) or nodes.called_name(item) for item in listed}

    # Functions

    @property
    def cls(self) -> Scope | None:
        """The class of which this function is a method."""
        return self.parent if self.is_function and self.parent and self.parent.is_class else None

    @cached_property
    def positional(self) -> list[str]:
        return [parameter.arg for parameter in nodes.positional(self.node)]

    @property
    def first_parameter(self) -> str | None:
        return next(iter(self.positional), None)

    @property
    def receiver(self) -> str | None:
        """What an instance method calls ``self``."""
        on_class = self.name in ("__new__", "__init_subclass__", "__class_getitem__")
        if not self.cls or on_class or self.decorators & {"staticmethod", "classmethod"}:
            return None
        return self.first_parameter

    @property
    def kwargs(self) -> str:
        """What a function calls its ``**kwargs``, or ""."""
        return getattr(self.node.args.kwarg, "arg", "") if self.is_function else ""

    @cached_property
    def parameters(self) -> dict[str, ast.arg]:
        if not isinstance(self.node, Function | ast.Lambda):
            return {}
        return {parameter.arg: parameter for parameter in nodes.parameters(self.node)}

    def position(self, name: str) -> int | None:
        """A parameter's index, if it can be passed by position."""
        return self.positional.index(name) if name in self.positional else None

    def default(self, name: str) -> ast.expr | None:
        return nodes.defaults(self.node).get(name) if name in self.parameters else None

    def types(self, name: str) -> set[str]:
        """The names in a parameter's annotation."""
        return nodes.words_in(getattr(self.parameters.get(name), "annotation", None))

    @property
    def returns(self) -> list[ast.Return]:
        return [statement for statement in self.statements if isinstance(statement, ast.Return)]

    @cached_property
    def pauses(self) -> list[ast.expr]:
        """Each ``yield`` and ``await`` of its own, at which any other code may run."""
        every = self.module.every
        found: list[ast.expr] = [*every(ast.Yield), *every(ast.YieldFrom), *every(ast.Await)]
        return [node for node in found if scope_of(node).named is self]

    # Classes

    @cached_property
    def methods(self) -> list[Scope]:
        return [opened_by(node) for node in self.statements if isinstance(node, Function)]

    def method(self, name: str) -> Scope | None:
        """The one function that the class's own body defines under a name."""
        bindings = self.bindings.get(name, [])
        is_one = len(bindings) == 1 and isinstance(bindings[0].node, Function)
        return opened_by(bindings[0].node) if is_one else None

    def attribute(self, name: str) -> list[Binding]:
        """Where the class's body, or one of its methods on ``self``, sets an attribute."""
        found = list(self.bindings.get(name, []))
        if not all(map(nodes.is_load, self.spelt(name))):
            for method in self.methods:
                found += method.bindings.get(f"{method.receiver}.{name}", [])
        return found

    # Names. What stands in an inner scope counts too.

    def _within(self, candidates: list[Any]) -> list[Any]:
        if self.parent is None:
            return candidates
        first, last = self.node.lineno, self.node.end_lineno
        return [node for node in candidates if first <= node.lineno <= last]

    def spelt(self, word: str) -> list[ast.expr]:
        return self._within(self.module.spelt(word))

    def uses(self, name: str) -> list[ast.expr]:
        """Every occurrence of a name such as ``x`` or ``self.x``."""
        return [node for node in self.spelt(name.rpartition(".")[2]) if dotted(node) == name]

    def loads(self, name: str) -> list[ast.expr]:
        return list(filter(nodes.is_load, self.uses(name)))

    def tests(self, name: str) -> bool:
        """Whether a variable is compared, or asked for its truth."""
        kinds = ast.Compare | ast.BoolOp | ast.UnaryOp | ast.If | ast.IfExp
        return any(isinstance(tree.parent(use), kinds) for use in self.uses(name))

    @cached_property
    def calls(self) -> list[ast.Call]:
        return self._within(self.module.every(ast.Call))

    def calls_of(self, *names: str) -> list[ast.Call]:
        return [call for call in self.calls if last_name(call.func) in names]

    # Bindings

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """Its own, at every depth and in order."""
        return list(flow.statements(self.node.body)) if self is self.named else []

    @cached_property
    def bindings(self) -> dict[str, list[Binding]]:
        """In order. Star imports are under "*", and ``self.x`` under that dotted name."""
        bound: list[_Bound] = [(name, node, None) for name, node in self.parameters.items()]
        for generator in getattr(self.node, "generators", []):
            bound += _assigned(generator.target)
        for statement in self.statements:
            bound += _bound_by(statement)
        for walrus in self.module.every(ast.NamedExpr):
            if scope_of(walrus).named is self:
                bound += _assigned(walrus.target, walrus.value)
        found: dict[str, list[Binding]] = {}
        for name, node, value in bound:
            found.setdefault(name, []).append(Binding(self, node, value))
        return found

    def lookup(self, name: str, use: ast.expr | None = None) -> list[Binding]:
        """The bindings that may have given ``name`` its value at ``use``, or at the end."""
        found: list[Binding] = []
        for scope in self.outwards:
            if scope.is_class and scope is not self:
                continue
            if scope.parent is None:
                for declaration in self.module.every(ast.Global):
                    if name in declaration.names:
                        found += scope_of(declaration).bindings[name][1:]
            bindings = scope.bindings.get(name, [])
            if bindings and isinstance(bindings[0].node, ast.Global | ast.Nonlocal):
                found += bindings[1:]
            elif bindings:
                return found + scope._reaching(bindings, use if scope is self else None)
        return found

    def _reaching(self, bindings: list[Binding], use: ast.expr | None) -> list[Binding]:
        """Drop the bindings that a later one always replaces, and those that come after the use."""
        for index in reversed(range(1, len(bindings))):
            statement = tree.statement(bindings[index].node)
            has_run = flow.precedes(statement, use) if use else tree.parent(statement) is self.node
            if has_run and isinstance(statement, _ALWAYS_BINDS):
                bindings = bindings[index:]
                break
        if use is None or len(bindings) == 1 or flow.loops(use, self.node):
            return bindings
        earlier = [
            item for item in bindings if tree.end(item.value or item.node) <= tree.start(use)
        ]
        return earlier or bindings


#: A name, the node that binds it, and the value if it is a plain assignment.
_Bound = tuple[str, ast.AST, ast.expr | None]


def _bound_by(statement: ast.stmt) -> Iterator[_Bound]:
    match statement:
        case ast.Assign():
            for target in statement.targets:
                yield from _assigned(target, statement.value)
        case ast.AnnAssign():
            yield from _assigned(statement.target, statement.value)
        case ast.Import() | ast.ImportFrom():
            for alias in statement.names:
                yield alias.asname or alias.name.partition(".")[0], alias, None
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield statement.name, statement, None
        case ast.AugAssign() | ast.For() | ast.AsyncFor():
            yield from _assigned(statement.target)
        case ast.With() | ast.AsyncWith():
            for item in statement.items:
                yield from _assigned(item.optional_vars)
        case ast.Global() | ast.Nonlocal():
            for name in statement.names:
                yield name, statement, None
        case ast.Try() | ast.TryStar():
            for handler in statement.handlers:
                if handler.name and handler.type:
                    yield handler.name, handler.type, None
        case ast.Match():
            for case in statement.cases:
                for pattern in ast.walk(case.pattern):
                    if capture := getattr(pattern, "name", None) or getattr(pattern, "rest", None):
                        yield capture, pattern, None


def _assigned(target: ast.expr | None, value: ast.expr | None = None) -> Iterator[_Bound]:
    match target:
        case ast.Name() | ast.Attribute(value=ast.Name()):
            yield dotted(target), target, value
        case ast.Starred():
            yield from _assigned(target.value)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            values = value.elts if isinstance(value, ast.Tuple) else []
            for index, item in enumerate(items):
                yield from _assigned(item, values[index] if len(values) == len(items) else None)

"""Python's scoping rules: which binding a name refers to."""

from __future__ import annotations

import ast
import dataclasses
import itertools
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
#: The further nodes that bind a name, with the field that holds it.
_BINDING_FIELDS: dict[type, str] = {
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), "name"),
    **dict.fromkeys((ast.ExceptHandler, ast.MatchAs, ast.MatchStar), "name"),
    ast.arg: "arg",
    ast.MatchMapping: "rest",
}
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
    def bindings(self) -> dict[Scope, dict[str, list[Binding]]]:
        found: dict[Scope, dict[str, list[Binding]]] = defaultdict(dict)
        for name, node in sorted(self._binders(), key=lambda pair: tree.start(pair[1])):
            parent = tree.parent(node)
            scope = opened_by(tree.parent(parent)) if isinstance(node, ast.arg) else scope_of(node)
            if isinstance(parent, ast.NamedExpr):
                scope = scope.named
            found[scope].setdefault(name, []).append(Binding(scope, node, _assigned_value(node)))
        return found

    def _binders(self) -> Iterator[tuple[str, Any]]:
        every = self._by_type
        for node in every[ast.Name] + every[ast.Attribute]:
            if isinstance(node.ctx, ast.Store) and dotted(node):
                yield dotted(node), node
        for node in every[ast.alias]:
            yield node.asname or node.name.partition(".")[0], node
        for node in every[ast.Global] + every[ast.Nonlocal]:
            yield from zip(node.names, itertools.repeat(node))
        for kind, field in _BINDING_FIELDS.items():
            for node in every[kind]:
                if name := getattr(node, field):
                    yield name, node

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
        return [parameter.arg for parameter in self.node.args.posonlyargs + self.node.args.args]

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
        args = self.node.args
        every = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
        return {parameter.arg: parameter for parameter in every if parameter}

    @cached_property
    def defaults(self) -> dict[str, ast.expr]:
        if not self.parameters:
            return {}
        args = self.node.args
        found = dict(zip(reversed(self.positional), reversed(args.defaults), strict=False))
        for parameter, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
            if default:
                found[parameter.arg] = default
        return found

    def position(self, name: str) -> int | None:
        """A parameter's index, if it can be passed by position."""
        return self.positional.index(name) if name in self.positional else None

    def types(self, name: str) -> set[str]:
        """The names in a parameter's annotation."""
        return nodes.words_in(getattr(self.parameters.get(name), "annotation", None))

    @property
    def returns(self) -> list[ast.Return]:
        return self.own(ast.Return)

    @cached_property
    def pauses(self) -> list[ast.expr]:
        """Each ``yield`` and ``await``, at which any other code may run."""
        return self.own(ast.Yield, ast.YieldFrom, ast.Await)

    # Classes

    @cached_property
    def methods(self) -> list[Scope]:
        return list(map(opened_by, self.own(*get_args(Function))))

    def method(self, name: str) -> Scope | None:
        """The one function that the class's own body defines under a name."""
        bindings = self.bindings.get(name, [])
        is_one = len(bindings) == 1 and isinstance(bindings[0].node, Function)
        return opened_by(bindings[0].node) if is_one else None

    def attribute(self, name: str) -> list[Binding]:
        """Where the class's body, or one of its methods on ``self``, sets an attribute."""
        found = list(self.bindings.get(name, []))
        for method in self.methods:
            found += method.bindings.get(f"{method.receiver}.{name}", [])
        return found

    # Contents. What stands in an inner scope counts too.

    def _within(self, candidates: list[Any]) -> list[Any]:
        if self.parent is None:
            return candidates
        first, last = self.node.lineno, self.node.end_lineno
        return [node for node in candidates if first <= node.lineno <= last]

    def own(self, *kinds: type[ast.AST]) -> list[Any]:
        """Its nodes of these types, without those of inner functions and classes."""
        within = self._within([node for kind in kinds for node in self.module.every(kind)])
        return [node for node in within if scope_of(node).named is self]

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

    @property
    def bindings(self) -> dict[str, list[Binding]]:
        """In order. Star imports are under "*", and ``self.x`` under that dotted name."""
        return self.module.bindings[self]

    def deletes(self, name: str) -> bool:
        return any(isinstance(tree.parent(use), ast.Delete) for use in self.uses(name))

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
        place = tree.start(use)
        return [item for item in bindings if tree.end(item.value or item.node) <= place] or bindings


def _assigned_value(target: Any) -> ast.expr | None:
    match parent := tree.parent(target):
        case ast.Assign() | ast.AnnAssign() | ast.NamedExpr():
            return parent.value
        case ast.Tuple(elts=targets) if isinstance(value := _assigned_value(parent), ast.Tuple):
            if len(targets) == len(value.elts):
                return value.elts[targets.index(target)]
    return None

"""Python's scoping rules: which binding a name refers to."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import cast

from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import (
    Comprehension,
    Function,
    defaults,
    dotted,
    last_name,
    parameters,
    positional,
)
from pgcollection_migrate.syntax.source import SourceFile, last_line

_OPENS_SCOPE = Function | ast.ClassDef | ast.Lambda | Comprehension


@dataclasses.dataclass(frozen=True, eq=False)
class NameBinding:
    """One place that gives a name a value. ``value`` is set where it is a plain assignment."""

    scope: Scope
    node: ast.AST
    value: ast.expr | None = None


class Module(SourceFile):
    """A file with its scopes, each built when first asked for."""

    def __init__(self, path: Path, data: bytes, encoding: str = "utf-8") -> None:
        super().__init__(path, data, encoding)
        self._spelt: dict[str, list[ast.Name | ast.Attribute | ast.alias]] = {}
        self._scopes: dict[ast.AST, Scope] = {}

    @property
    def top(self) -> Scope:
        return self.scope(self.tree)

    def scope(self, owner: ast.AST) -> Scope:
        """The scope that this function, class, lambda or comprehension opens."""
        if owner not in self._scopes:
            self._scopes[owner] = Scope(self, owner)
        return self._scopes[owner]

    def scope_of(self, node: ast.AST) -> Scope:
        """The scope in which this node is evaluated."""
        below = None
        for child, parent in self.ancestry(node, self.tree):
            if isinstance(parent, _OPENS_SCOPE) and _is_inside(parent, child, below):
                return self.scope(parent)
            below = child
        return self.top

    @property
    def is_parallel_state(self) -> bool:
        return self.path.parts[-3:] == ("megatron", "core", "parallel_state.py")

    @cached_property
    def is_in_megatron(self) -> bool:
        return "/megatron/core/" in self.path.as_posix()

    @property
    def holds_tests(self) -> bool:
        return bool(re.fullmatch(r"test_\w*|\w*_test|conftest", self.path.stem))

    @property
    def package_name(self) -> str:
        """The last part of the name by which it is imported."""
        return self.path.parent.name if self.path.stem == "__init__" else self.path.stem

    @cached_property
    def assignment_expressions(self) -> list[ast.NamedExpr]:
        return [node for node in self.nodes_beside(":=") if isinstance(node, ast.NamedExpr)]

    @cached_property
    def bound_as_global(self) -> dict[str, list[NameBinding]]:
        """What functions bind to the names that they declare ``global``."""
        found: dict[str, list[NameBinding]] = defaultdict(list)
        for node in self.nodes_beside("global "):
            if isinstance(node, ast.Global):
                for name in node.names:
                    found[name] += self.scope_of(node).bindings[name][1:]
        return dict(found)

    def spelt(self, word: str) -> list[ast.Name | ast.Attribute]:
        """Every name and attribute of this spelling, whatever it stands for."""
        return [node for node in self._occurrences(word) if not isinstance(node, ast.alias)]

    def renamings(self, word: str) -> Iterator[tuple[str, Scope]]:
        """Each name that ``import word as name`` or ``name = word`` binds, with its scope."""
        for node in self._occurrences(word):
            parent = self.parent(node)
            if isinstance(node, ast.alias) and node.asname:
                yield node.asname, self.scope_of(node)
            elif isinstance(parent, ast.Assign | ast.AnnAssign) and parent.value is node:
                target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
                if isinstance(target, ast.Name):
                    yield target.id, self.scope_of(node)

    def _occurrences(self, word: str) -> list[ast.Name | ast.Attribute | ast.alias]:
        if self.mentions(word) and word not in self._spelt:
            found = self._spelt[word] = []
            for node in self.nodes_beside(word):
                is_imported = isinstance(node, ast.alias) and node.name.split(".")[-1] == word
                if is_imported or last_name(node) == word:
                    found.append(cast("ast.Name | ast.Attribute | ast.alias", node))
        return self._spelt.get(word, [])

    def call_of(self, node: ast.AST) -> ast.Call | None:
        """The call in which ``node`` is what is called."""
        parent = self.parent(node)
        return parent if isinstance(parent, ast.Call) and parent.func is node else None


def _is_inside(owner: ast.AST, child: ast.AST, grandchild: ast.AST | None) -> bool:
    """Decorators, defaults, bases and a comprehension's first iterable are evaluated outside."""
    if isinstance(owner, ast.Lambda):
        return child is owner.body
    if isinstance(owner, Comprehension):
        first = owner.generators[0]
        return not (child is first and grandchild is first.iter)
    return isinstance(child, ast.stmt)


class Scope:
    def __init__(self, module: Module, node: ast.AST) -> None:
        self.module = module
        self.node = node
        self.name: str = getattr(node, "name", "")
        self.is_function = isinstance(node, Function)
        self.is_class = isinstance(node, ast.ClassDef)

    @property
    def function(self) -> Function:
        assert isinstance(self.node, Function)
        return self.node

    @property
    def definition(self) -> Function | ast.ClassDef:
        assert isinstance(self.node, Function | ast.ClassDef)
        return self.node

    @cached_property
    def parent(self) -> Scope | None:
        return None if isinstance(self.node, ast.Module) else self.module.scope_of(self.node)

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    @property
    def named(self) -> Scope:
        """This scope, or the nearest around it that is not a lambda or a comprehension."""
        return next(scope for scope in self.outwards() if scope.name or not scope.parent)

    @property
    def outermost(self) -> Scope:
        """The function or method that holds this one; itself unless it is a closure."""
        scope = self.named
        while scope.is_function and scope.parent and scope.parent.is_function:
            scope = scope.parent
        return scope

    @cached_property
    def qualname(self) -> str:
        names = [scope.name for scope in self.outwards() if scope.name]
        return ".".join(reversed(names)) or "<module>"

    @cached_property
    def decorators(self) -> set[str]:
        listed: list[ast.expr] = getattr(self.node, "decorator_list", [])
        return {last_name(item.func if isinstance(item, ast.Call) else item) for item in listed}

    @property
    def cls(self) -> Scope | None:
        """The class of which this function is a method."""
        return self.parent if self.is_function and self.parent and self.parent.is_class else None

    @property
    def first_parameter(self) -> str | None:
        return next((parameter.arg for parameter in positional(self.function)), None)

    @property
    def receiver(self) -> str | None:
        """What an instance method calls ``self``."""
        on_class = self.name in ("__new__", "__init_subclass__", "__class_getitem__")
        if not self.cls or on_class or self.decorators & {"staticmethod", "classmethod"}:
            return None
        return self.first_parameter

    def spelt(self, word: str) -> list[ast.Name | ast.Attribute]:
        """Its names and attributes of this spelling, with those of inner scopes."""
        found = self.module.spelt(word)
        if self.parent is None:
            return found
        first, last = self.definition.lineno, last_line(self.definition)
        return [node for node in found if first <= node.lineno <= last]

    def uses(self, name: str) -> list[ast.Name | ast.Attribute]:
        """Every occurrence of a name such as ``x`` or ``self.x``, with those in inner scopes."""
        return [node for node in self.spelt(name.rpartition(".")[2]) if dotted(node) == name]

    def tests(self, name: str) -> bool:
        """Whether a variable is compared, or asked for its truth."""
        kinds = ast.Compare | ast.BoolOp | ast.UnaryOp | ast.If | ast.IfExp
        return any(isinstance(self.module.parent(use), kinds) for use in self.uses(name))

    def calls_of(self, *names: str) -> list[ast.Call]:
        """Its calls of anything that is spelt as one of ``names``, with those of inner scopes."""
        calls = (self.module.call_of(node) for name in names for node in self.spelt(name))
        return [call for call in calls if call]

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """Its statements at every depth, in order, without those of inner scopes."""
        body = getattr(self.node, "body", None)
        found: list[ast.stmt] = []
        stack = body[::-1] if isinstance(body, list) else []
        while stack:
            statement = stack.pop()
            found.append(statement)
            if hasattr(statement, "body") or isinstance(statement, ast.Match):
                for block in reversed(flow.blocks(statement)):
                    stack += block[::-1]
        return found

    @cached_property
    def calls(self) -> list[ast.Call]:
        """Its calls, with those of inner scopes."""
        return [node for node in self.module.walk(self.node) if isinstance(node, ast.Call)]

    @cached_property
    def pauses(self) -> list[ast.expr]:
        """Each ``yield`` and ``await`` of its own, at which any other code may run."""
        kinds = ast.Yield | ast.YieldFrom | ast.Await
        found = [node for node in self.module.walk(self.node) if isinstance(node, kinds)]
        return [node for node in found if self.module.scope_of(node).named is self]

    @cached_property
    def bindings(self) -> dict[str, list[NameBinding]]:
        """Its names' bindings, in order. Star imports are under "*"."""
        found = defaultdict(list)
        for name, node, value in self._bound():
            found[name].append(NameBinding(self, node, value))
        return dict(found)

    def _bound(self) -> Iterator[tuple[str, ast.AST, ast.expr | None]]:
        node = self.node
        if isinstance(node, Function | ast.Lambda):
            yield from ((parameter.arg, parameter, None) for parameter in parameters(node))
        elif isinstance(node, Comprehension):
            for generator in node.generators:
                yield from _assigned(generator.target, None)
        for statement in self.statements:
            if not isinstance(statement, ast.Expr | ast.If | ast.Return):
                yield from _bound_by(statement)
        for named in self.module.assignment_expressions:
            if self.module.scope_of(named).named is self:
                yield named.target.id, named.target, named.value

    def parameter(self, name: str) -> ast.arg | None:
        first = self.bindings.get(name, [None])[0]
        return first.node if first and isinstance(first.node, ast.arg) else None

    def position(self, name: str) -> int | None:
        """A parameter's index, if it can be passed by position."""
        names = [parameter.arg for parameter in positional(self.function)]
        return names.index(name) if name in names else None

    def default(self, name: str) -> ast.expr | None:
        node = self.node
        return defaults(node).get(name) if isinstance(node, Function | ast.Lambda) else None

    def lookup(self, name: str, use: ast.AST | None = None) -> list[NameBinding]:
        """The bindings that may have given ``name`` its value at ``use``."""
        shared: list[NameBinding] = []
        for scope in self.outwards():
            if scope.is_class and scope is not self:
                continue
            bindings = scope.bindings.get(name, [])
            if scope.parent is None:
                shared = self.module.bound_as_global.get(name, [])
            if any(isinstance(item.node, ast.Global | ast.Nonlocal) for item in bindings):
                shared += bindings[1:]
            elif bindings:
                return shared + scope.reaching(bindings, use if scope is self else None)
        return shared

    def reaching(self, bindings: list[NameBinding], use: ast.AST | None) -> list[NameBinding]:
        """Drop the bindings that a later one always replaces before ``use``, or before the end."""
        module = self.module
        for index in range(len(bindings) - 1, 0, -1):
            statement = module.statement(bindings[index].node)
            if not isinstance(statement, _ALWAYS_BINDS):
                continue
            if use is None and module.parent(statement) is self.node:
                return bindings[index:]
            if isinstance(use, ast.expr) and flow.precedes(module, statement, use):
                bindings = bindings[index:]
                break
        if isinstance(use, ast.expr) and not flow.loops(module, use, self.node):
            place = module.start(use)
            return [item for item in bindings if _takes_effect(item) <= place] or bindings
        return bindings


_ALWAYS_BINDS = ast.Assign | ast.AnnAssign | ast.Import | ast.ImportFrom | ast.ClassDef | Function


def _takes_effect(binding: NameBinding) -> int:
    module, node = binding.scope.module, binding.value or binding.node
    return module.end(node) if isinstance(node, ast.expr | ast.arg | ast.alias | Function) else 0


def _bound_by(statement: ast.stmt) -> Iterator[tuple[str, ast.AST, ast.expr | None]]:
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from _assigned(target, statement.value)
    elif isinstance(statement, ast.Import | ast.ImportFrom):
        for alias in statement.names:
            yield alias.asname or alias.name.partition(".")[0], alias, None
    elif isinstance(statement, Function | ast.ClassDef):
        yield statement.name, statement, None
    elif isinstance(statement, ast.AnnAssign):
        yield from _assigned(statement.target, statement.value)
    elif isinstance(statement, ast.AugAssign | ast.For | ast.AsyncFor):
        yield from _assigned(statement.target, None)
    elif isinstance(statement, ast.With | ast.AsyncWith):
        for item in statement.items:
            yield from _assigned(item.optional_vars, None)
    elif isinstance(statement, ast.Global | ast.Nonlocal):
        yield from ((name, statement, None) for name in statement.names)
    elif isinstance(statement, ast.Try | ast.TryStar):
        yield from ((item.name, item, None) for item in statement.handlers if item.name)
    elif isinstance(statement, ast.Match):
        for case in statement.cases:
            for pattern in ast.walk(case.pattern):
                if name := getattr(pattern, "name", None) or getattr(pattern, "rest", None):
                    yield name, pattern, None


def _assigned(
    target: ast.expr | None, value: ast.expr | None
) -> Iterator[tuple[str, ast.AST, ast.expr | None]]:
    """The names that a target binds. ``self.x`` counts, under that dotted name."""
    if isinstance(target, ast.Name):
        yield target.id, target, value
    elif isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name):
        yield f"{target.value.id}.{target.attr}", target, value
    elif isinstance(target, ast.Starred):
        yield from _assigned(target.value, None)
    elif isinstance(target, ast.Tuple | ast.List):
        values = value.elts if isinstance(value, ast.Tuple) else []
        for index, item in enumerate(target.elts):
            yield from _assigned(item, values[index] if len(values) == len(target.elts) else None)

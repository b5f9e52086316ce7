"""Python's scoping rules: which binding a name refers to."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, get_args

from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.source import SourceFile
from pgcollection_migrate.syntax.tree import Comprehension, Function, Import, dotted, last_name

_Node = TypeVar("_Node", bound=ast.AST)
_OPENS_SCOPE = {ast.Module, ast.ClassDef, ast.Lambda, *get_args(Function | Comprehension)}
#: The further nodes that bind a name, with the field that holds it.
_BINDING_FIELDS: dict[type, str] = {
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), "name"),
    **dict.fromkeys((ast.ExceptHandler, ast.MatchAs, ast.MatchStar), "name"),
    ast.arg: "arg",
    ast.MatchMapping: "rest",
}
_ALWAYS_BINDS = ast.Assign | ast.AnnAssign | Import | ast.ClassDef | Function
_NO_ARGUMENTS = ast.arguments([], [], None, [], [], None, [])


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """One place that gives a name a value. ``value`` is set where it is a plain assignment."""

    scope: Scope
    node: Any
    value: ast.expr | None = None


class Module(SourceFile):
    """A file whose nodes know their parents and their scopes."""

    def __init__(self, path: Path, data: bytes, encoding: str = "utf-8") -> None:
        super().__init__(path, data, encoding)
        self.holds_tests = bool(re.fullmatch(r"test_\w*|\w*_test|conftest", path.stem))
        self.is_in_megatron = "/megatron/core/" in path.as_posix()
        #: Its path as an import spells it: without the suffix, or ``__init__``.
        self.import_path = path.parent if path.stem == "__init__" else path.with_suffix("")

    @cached_property
    def _by_type(self) -> dict[type, list[Any]]:
        vars(self.tree)["scope"] = Scope(self, self.tree, None)
        return tree.link(self.tree)

    @cached_property
    def top(self) -> Scope:
        return opened_by(self.every(ast.Module)[0])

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
        every = self._by_type
        binders: list[tuple[str, Any]] = []
        for node in every[ast.Name] + every[ast.Attribute]:
            if isinstance(node.ctx, ast.Store):
                binders.append((dotted(node), node))
        for node in every[ast.alias]:
            binders.append((node.asname or node.name.partition(".")[0], node))
        for node in every[ast.Global] + every[ast.Nonlocal]:
            binders += [(name, node) for name in node.names]
        for kind, field in _BINDING_FIELDS.items():
            binders += [(getattr(node, field), node) for node in every[kind]]

        found: dict[Scope, dict[str, list[Binding]]] = defaultdict(dict)
        for name, node in sorted(binders, key=lambda pair: tree.start(pair[1])):
            parent = tree.parent(node)
            scope = opened_by(tree.parent(parent)) if isinstance(node, ast.arg) else scope_of(node)
            if isinstance(parent, ast.NamedExpr):
                scope = scope.named
            if name:
                binding = Binding(scope, node, _assigned_value(node))
                found[scope].setdefault(name, []).append(binding)
        return found


def opened_by(owner: ast.AST) -> Scope:
    """The scope of a module, function, class, lambda or comprehension."""
    scope: Scope | None = vars(owner).get("scope")
    if scope is None:
        parent = scope_of(owner)
        scope = vars(owner)["scope"] = Scope(parent.module, owner, parent)
    return scope


def scope_of(node: ast.AST) -> Scope:
    """Where a node is evaluated: decorators, defaults, bases and first iterables are outside."""
    below = None
    for child, parent in tree.ancestry(node):
        if type(parent) in _OPENS_SCOPE:
            is_inside = isinstance(child, ast.stmt)
            if isinstance(parent, Comprehension):
                is_inside = below is not parent.generators[0].iter
            elif isinstance(parent, ast.Lambda):
                is_inside = child is parent.body
            if is_inside:
                return opened_by(parent)
        below = child
    raise AssertionError("every node is in a module")


class Scope:
    """A module, a class, a function, a lambda or a comprehension."""

    def __init__(self, module: Module, node: Any, parent: Scope | None) -> None:
        self.module, self.node, self.parent = module, node, parent
        self.name: str = getattr(node, "name", "")
        self.is_function = isinstance(node, Function)
        self.is_class = isinstance(node, ast.ClassDef)
        listed = getattr(node, "decorator_list", [])
        self.decorators = {last_name(item) or tree.called_name(item) for item in listed}

        #: This scope and those around it.
        self.outwards: list[Scope] = [self]
        #: This scope, or the nearest around it that is not a lambda or a comprehension.
        self.named: Scope = self
        #: The function or method that holds this one; itself unless it is a closure.
        self.outermost: Scope = self
        #: The class of which this function is a method.
        self.cls: Scope | None = None
        if parent:
            self.outwards += parent.outwards
            if not self.name:
                self.named, self.outermost = parent.named, parent.outermost
            elif self.is_function and parent.is_function:
                self.outermost = parent.outermost
            elif self.is_function and parent.is_class:
                self.cls = parent
        self.functions = [scope for scope in self.outwards if scope.is_function]
        names = [scope.name for scope in reversed(self.outwards) if scope.name]
        self.qualname = ".".join(names) or "<module>"
        self._read_signature(getattr(node, "args", _NO_ARGUMENTS))

    def _read_signature(self, args: ast.arguments) -> None:
        self.positional = [parameter.arg for parameter in args.posonlyargs + args.args]
        every = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
        self.parameters = {parameter.arg: parameter for parameter in every if parameter}
        self.defaults = dict(zip(reversed(self.positional), reversed(args.defaults), strict=False))
        for parameter, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
            if default:
                self.defaults[parameter.arg] = default
        #: What a function calls its ``**kwargs``, or "".
        self.kwargs: str = getattr(args.kwarg, "arg", "")
        self.first_parameter = next(iter(self.positional), None)
        #: What an instance method calls ``self``.
        self.receiver: str | None = None
        on_class = self.name in ("__new__", "__init_subclass__", "__class_getitem__")
        if self.cls and not on_class and not self.decorators & {"staticmethod", "classmethod"}:
            self.receiver = self.first_parameter

    # Functions

    def position(self, name: str) -> int | None:
        """A parameter's index, if it can be passed by position."""
        return self.positional.index(name) if name in self.positional else None

    def types(self, name: str) -> set[str]:
        """The names in a parameter's annotation."""
        return tree.words_in(getattr(self.parameters.get(name), "annotation", None))

    @cached_property
    def pauses(self) -> list[ast.expr]:
        """Each ``yield`` and ``await``, at which any other code may run."""
        return self.own(ast.Yield, ast.YieldFrom, ast.Await)

    # Classes

    @cached_property
    def methods(self) -> list[Scope]:
        return list(map(opened_by, self.own(ast.FunctionDef, ast.AsyncFunctionDef)))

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
        return list(filter(tree.is_load, self.uses(name)))

    def tests(self, name: str) -> bool:
        """Whether a variable is compared, or asked for its truth."""
        kinds = ast.Compare | ast.BoolOp | ast.UnaryOp | ast.If | ast.IfExp
        return any(isinstance(tree.parent(use), kinds) for use in self.uses(name))

    @cached_property
    def calls(self) -> list[ast.Call]:
        return self._within(self.module.every(ast.Call))

    def calls_of(self, *names: str) -> list[ast.Call]:
        found: list[ast.Call] = []
        for name in names:
            found += filter(None, map(tree.call_of, self.spelt(name)))
        return found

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

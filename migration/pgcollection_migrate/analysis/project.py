"""The files of a project, and what a name in one of them stands for."""

import ast
import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from pgcollection.accessors import ACCESSORS, INITIALIZATION_TESTS, NOT_READS, SETTERS
from pgcollection_migrate import megatron_tables
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.search import each_once, memoized
from pgcollection_migrate.syntax import tree
from pgcollection_migrate.syntax.scopes import Binding, Module, Scope, opened_by, scope_of
from pgcollection_migrate.syntax.tree import Function, argument, dotted, is_none, string

STATE = "megatron.core.parallel_state"
COLLECTION = "megatron.core.process_groups_config.ProcessGroupCollection"
SHIM = "use_mpu_process_groups"
RESOLVE = "resolve_process_groups"
PARAMETER = "pg_collection"
#: A new attribute is private: Megatron takes any ``pg_collection`` attribute for a real collection.
ATTRIBUTE = "_pg_collection"

_PUBLIC_NAMES = frozenset({*ACCESSORS, *SETTERS, *INITIALIZATION_TESTS, *NOT_READS})
#: Most of Megatron's modules have no ``__all__``, and so hand on whatever they import.
_HANDED_ON = frozenset({*ACCESSORS, "mpu", "parallel_state", "ProcessGroupCollection"})
#: No real chain of imports and assignments is this long, and Python's stack still holds it.
_MAX_DEPTH = 60


@dataclasses.dataclass(frozen=True)
class External:
    """Something outside the project, by its dotted name."""

    name: str
    #: Whether code of the project decides at run time whether to hand it out.
    indirect: bool = False

    @property
    def member(self) -> str:
        """Its name within ``parallel_state``, or ""."""
        module, _, name = self.name.rpartition(".")
        return name if module == STATE else ""

    def is_megatrons(self, name: str) -> bool:
        return self.name.startswith("megatron.") and self.name.endswith(f".{name}")


#: A path stands for a module or a package of the project, and has no suffix.
Value: TypeAlias = External | Path | Scope | None


def as_external(value: Value) -> External:
    """What is not outside the project has no name there."""
    return value if isinstance(value, External) else External("")


class Project:
    """``modules`` are searched for callers and subclasses; others are read when imported."""

    def __init__(self, modules: Iterable[Module], roots: list[Path]) -> None:
        self.modules = {module.path: module for module in modules}
        self.roots = roots
        self._by_word: dict[str, list[Module]] = defaultdict(list)
        for module in self.modules.values():
            for word in module.words:
                self._by_word[word].append(module)
        self._known: dict[object, Value] = {}
        self._open: set[object] = set()

    # Searching

    @memoized
    def parses(self, module: Module) -> bool:
        try:
            return bool(module.tree)
        except FileError:
            return False

    @memoized
    def serves_tests(self, module: Module) -> bool:
        """Whether it holds tests, or lies in a folder of them."""
        if module.holds_tests or not module.path.is_relative_to(self.roots[0]):
            return module.holds_tests
        return not {"test", "tests"}.isdisjoint(module.path.relative_to(self.roots[0]).parts)

    def mentioning(self, word: str, *others: str) -> list[Module]:
        """The files that have all these words. No other is parsed in search of them."""
        modules = self._by_word.get(word, [])
        return [item for item in modules if item.words.issuperset(others) and self.parses(item)]

    @memoized
    def references(self, name: str) -> list[ast.expr]:
        """Every name or attribute that is spelt as ``name`` or as one of its aliases."""
        found = []
        spellings = [(module, name) for module in self.mentioning(name)]
        for module, word in each_once(spellings):
            found += module.spelt(word)
            renamed: list[tuple[ast.AST, str | None]] = []
            for alias in module.imports_of(word):  # ``import word as other``
                renamed.append((alias, alias.asname))
            for use in module.spelt(word):  # ``other = word``
                renamed.append((use, getattr(tree.target_of(use), "id", None)))
            for node, other in renamed:
                if other and scope_of(node).is_function:
                    spellings.append((module, other))
                elif other:
                    spellings += [(user, other) for user in self.mentioning(other)]
        return found

    def calls_of(self, *names: str) -> Iterator[ast.Call]:
        """Every call of anything that is spelt as one of ``names``."""
        for name in names:
            yield from filter(None, map(tree.call_of, self.references(name)))

    # Resolving

    def resolve(self, node: ast.AST | None) -> Value:
        """What an expression or an import stands for, where that shows without running anything."""
        return self._once(self._resolve, node)

    def external(self, node: ast.AST | None) -> External:
        return as_external(self.resolve(node))

    def member(self, owner: Value, name: str) -> Value:
        if isinstance(owner, External):
            return External(_canonical(f"{owner.name}.{name}"), owner.indirect)
        if isinstance(owner, Path):
            return self._once(self._module_member, owner, name)
        if isinstance(owner, Scope) and owner.is_class:
            return self._once(self._class_member, owner, name)
        return None

    def named(self, scope: Scope, name: str, use: ast.expr | None = None) -> Value:
        bindings, top = scope.lookup(name, use), scope.module.top
        if all(binding.scope is top for binding in bindings):
            for star in reversed(top.bindings.get("*", [])):
                is_later = all(star.node.lineno > binding.node.lineno for binding in bindings)
                if is_later and (value := self._once(self._starred, star, name, bool(bindings))):
                    return value
        return self.bound(bindings)

    def bound(self, bindings: list[Binding]) -> Value:
        return _merge([self._binding(item) for item in bindings if not is_none(item.value)])

    def bases(self, cls: Scope) -> list[Value]:
        found: list[Value] = []
        for base in cls.node.bases:
            plain = base.value if isinstance(base, ast.Subscript) else base
            found.append(self.resolve(plain) or External(dotted(plain)))
        return found

    def _once(self, compute: Callable[..., Value], *arguments: object) -> Value:
        """Remember an answer, and cut the cycles that imports and assignments can form."""
        key = compute, arguments
        if key in self._known or key in self._open or len(self._open) > _MAX_DEPTH:
            return self._known.get(key)
        self._open.add(key)
        value = compute(*arguments)
        self._open.remove(key)
        if not self._open:  # An answer found within a cycle may be incomplete.
            self._known[key] = value
        return value

    def _resolve(self, node: ast.AST | None) -> Value:
        match node:
            case ast.Name():
                return self.named(scope_of(node), node.id, node)
            case ast.Attribute():
                method = scope_of(node).outermost
                if method.cls and method.receiver == dotted(node.value):
                    return self._held(method.cls, node.attr)
                return self.member(self.resolve(node.value), node.attr)
            case ast.alias():
                if isinstance(statement := tree.parent(node), ast.ImportFrom):
                    return self.member(self.origin(statement), node.name)
                return self.imported(node, node.name if node.asname else node.name.split(".")[0])
            case ast.Subscript() if dotted(node.value) == "sys.modules":
                return self.imported(node, string(node.slice))
            case ast.Call():
                return self._result(node)
            case ast.IfExp() | ast.BoolOp():
                arms = [node.body, node.orelse] if isinstance(node, ast.IfExp) else node.values
                return _merge([self.resolve(arm) for arm in arms if not is_none(arm)])
        return None

    def _binding(self, binding: Binding) -> Value:
        node, scope = binding.node, binding.scope
        if isinstance(node, Function | ast.ClassDef):
            full_name = ".".join([*scope.module.import_path.parts[-3:], node.name])
            return External(COLLECTION) if full_name == COLLECTION else opened_by(node)
        if isinstance(node, ast.alias):
            return self.resolve(node)
        if isinstance(node, ast.arg):  # ``def f(state=mpu)``
            return _if_state(self.resolve(scope.defaults.get(node.arg)))
        value = self.resolve(binding.value)
        member = as_external(value).member
        # Taking a global's value, or an accessor for local use, is the read. Later uses are not.
        return None if member and (member[0] == "_" or scope.is_function) else value

    def _held(self, cls: Scope, name: str) -> Value:
        """``self.mpu``, after ``self.mpu = mpu`` in the class or in a base."""
        bindings = cls.attribute(name)
        if not bindings:
            for base in self.bases(cls):
                if isinstance(base, Scope) and base.is_class:
                    bindings += base.attribute(name)
        return _if_state(self.bound(bindings))

    def _result(self, call: ast.Call) -> Value:
        first = string(argument(call, 0))
        if tree.called_name(call) == "import_module":
            return self.imported(call, first)
        if dotted(call.func) == "__import__":
            is_whole = argument(call, 3) or tree.keyword(call, "fromlist")
            return self.imported(call, first if is_whole else first.partition(".")[0])
        if dotted(call.func) == "getattr" and (name := string(argument(call, 1))):
            return self.member(self.resolve(call.args[0]), name)
        callee = None if call.args or call.keywords else self.resolve(call.func)
        if isinstance(callee, Scope):  # a lazy import: ``_mpu().get_...``
            return _if_state(_merge([self.resolve(item.value) for item in callee.own(ast.Return)]))
        return None

    def _class_member(self, cls: Scope, name: str) -> Value:
        if name in cls.bindings:
            return self.bound(cls.lookup(name))
        inherited = (self.member(base, name) for base in self.bases(cls))
        return next(filter(None, inherited), None)

    def _module_member(self, path: Path, name: str) -> Value:
        if path.parts[-2:] == ("megatron", "core") and name in ("mpu", "parallel_state"):
            return External(STATE)
        module = self.load(path)
        if module and (name in module.words or b"import *" in module.data) and self.parses(module):
            value = self.named(module.top, name)
            bindings = module.top.bindings.get(name, [])
            if value or not all(isinstance(item.node, ast.alias) for item in bindings):
                return value
        if self.load(path / name) or (path / name).is_dir():
            return path / name
        if not (module and "__getattr__" in module.words and self.parses(module)):
            return None
        # Follow a module's ``__getattr__`` that returns ``getattr(other, name)``.
        hook = self.named(module.top, "__getattr__")
        if not isinstance(hook, Scope) or not (calls := hook.calls_of("getattr")):
            return None
        target = self.member(self.resolve(argument(calls[0], 0)), name)
        if isinstance(target, External) and tree.code_of(hook.node) != hook.own(ast.Return):
            return External(target.name, indirect=True)
        return target

    def _starred(self, star: Binding, name: str, is_bound: bool) -> Value:
        origin = self.origin(tree.statement(star.node))
        if isinstance(origin, Path):  # A star import does not ask a module's ``__getattr__``.
            source = self.load(origin)
            return self.named(source.top, name) if source and self.parses(source) else None
        package = as_external(origin).name
        is_public = package == STATE and name in _PUBLIC_NAMES
        is_known = name in _HANDED_ON or name in megatron_tables.names()
        if is_public or (package.startswith("megatron.") and is_known and not is_bound):
            return self.member(origin, name)
        return None

    # Importing

    def origin(self, statement: ast.stmt) -> Value:
        """The module that a ``from`` import names."""
        assert isinstance(statement, ast.ImportFrom)
        name = statement.module or ""
        if not statement.level:
            return self.imported(statement, name)
        package = scope_of(statement).module.path
        for _ in range(statement.level):
            package = package.parent
        path = package.joinpath(*name.split("."))
        return External(STATE) if ".".join(path.parts[-3:]) == STATE else path

    def imported(self, place: ast.AST, name: str) -> Value:
        """The module that the code at ``place`` would import under a name."""
        return self._locate(self._search_path(scope_of(place).module), name) if name else None

    @memoized
    def _search_path(self, module: Module) -> tuple[Path, ...]:
        """The folders around a file that are no packages, and then the roots."""
        folders = []
        for folder in module.path.parents:
            if not (folder / "__init__.py").exists():
                folders.append(folder)
            if folder in self.roots and set(folder.parents).isdisjoint(self.roots):
                break
        return tuple(dict.fromkeys([*folders, *self.roots]))

    @memoized
    def _locate(self, search_path: tuple[Path, ...], name: str) -> Value:
        if _canonical(name) == STATE:
            return External(STATE)
        paths = [root.joinpath(*name.split(".")) for root in search_path]
        found = list(filter(self.load, paths))
        if name not in ("megatron", "megatron.core", "torch"):  # A mere folder hides none of these.
            found += filter(Path.is_dir, paths)
        return found[0] if found else External(_canonical(name))

    @memoized
    def load(self, path: Path) -> Module | None:
        for file in (path / "__init__.py", path.parent / f"{path.name}.py"):
            if os.path.isfile(file):
                with contextlib.suppress(FileError):
                    return self.modules.get(file) or Module.read(file)
        return None


def _canonical(name: str) -> str:
    """Megatron offers the module, its accessors and the collection under several names."""
    if not name.startswith("megatron."):
        return name
    last = name.rpartition(".")[2]
    if last in ("mpu", "parallel_state"):
        return STATE
    # The inference package has stage predicates of its own, which take a group.
    if last in ACCESSORS and (last.startswith("get_") or ".inference." not in name):
        return f"{STATE}.{last}"
    return COLLECTION if last == "ProcessGroupCollection" else name


def _if_state(value: Value) -> Value:
    """Only ``parallel_state`` itself is followed through parameters, attributes and results."""
    return External(STATE, indirect=True) if as_external(value).name == STATE else None


def _merge(values: list[Value]) -> Value:
    """One value for a name with several bindings. Megatron's wins, since it may be read."""
    if len(set(values)) == 1:
        return values[0]
    for value in map(as_external, values):
        if value.name.startswith((STATE, COLLECTION)):
            return External(value.name, indirect=True)
    return None

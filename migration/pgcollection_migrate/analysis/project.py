"""The files of a project, and what a name in one of them stands for."""

from __future__ import annotations

import ast
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from pgcollection.accessors import ACCESSORS, INITIALIZATION_TESTS, NOT_READS, SETTERS
from pgcollection_migrate import megatron_tables
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.syntax.nodes import (
    Function,
    called_name,
    dotted,
    is_none,
    keyword,
    string,
)
from pgcollection_migrate.syntax.scopes import Module, NameBinding, Scope

STATE = "megatron.core.parallel_state"
COLLECTION = "megatron.core.process_groups_config.ProcessGroupCollection"
SHIM = "use_mpu_process_groups"
RESOLVE = "resolve_process_groups"
PARAMETER = "pg_collection"
PUBLIC_NAMES = frozenset({*ACCESSORS, *SETTERS, *INITIALIZATION_TESTS, *NOT_READS})
_HANDED_ON = ("mpu", "parallel_state", "ProcessGroupCollection")
_TEST_FOLDERS = frozenset({"test", "tests"})


@dataclasses.dataclass(frozen=True)
class External:
    """Something outside the project, by its dotted name.

    It is ``indirect`` where code of the project decides at run time whether to hand it out.
    """

    name: str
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
Place: TypeAlias = tuple[Module, ast.expr]


class Project:
    """``modules`` are searched for callers and subclasses; others are read when imported."""

    def __init__(self, modules: Iterable[Module], roots: Iterable[Path]) -> None:
        self.modules = {module.path: module for module in modules}
        self.roots = list(roots)
        self._loaded: dict[Path, Module | None] = {}
        self._tops = {root for root in self.roots if set(root.parents).isdisjoint(self.roots)}
        self._search_paths: dict[Module | Path, tuple[Path, ...]] = {}
        self._located: dict[tuple[tuple[Path, ...], str], Value] = {}
        self._references: dict[str, list[Place]] = {}
        self._resolved: dict[ast.AST | None, Value] = {}
        self._broken: set[Module] = set()
        self._open: set[object] = set()

    def parses(self, module: Module) -> bool:
        if module not in self._broken:
            try:
                return bool(module.tree)
            except FileError:
                self._broken.add(module)
        return False

    def serves_tests(self, module: Module) -> bool:
        """Whether it holds tests, or lies in a folder of them."""
        folders = (item for item in module.path.parents if self.roots[0] in item.parents)
        return module.holds_tests or any(folder.name in _TEST_FOLDERS for folder in folders)

    def mentioning(self, word: str) -> list[Module]:
        """The files that have a word. No other is parsed in search of it."""
        return self._index.get(word, [])

    @cached_property
    def _index(self) -> dict[str, list[Module]]:
        found = defaultdict(list)
        for module in self.modules.values():
            for word in module.words:
                found[word].append(module)
        return found

    def parsed_with(self, word: str) -> list[Module]:
        return list(filter(self.parses, self.mentioning(word)))

    def references(self, name: str) -> list[Place]:
        """Every name or attribute that is spelt as ``name`` or as one of its aliases."""
        if name not in self._references:
            searches = [(module, name) for module in self.parsed_with(name)]
            for module, word in searches:  # The list grows with each alias.
                for alias, scope in module.renamings(word):
                    users = [module] if scope.is_function else self.parsed_with(alias)
                    searches += [(user, alias) for user in users if (user, alias) not in searches]
            self._references[name] = [(m, node) for m, word in searches for node in m.spelt(word)]
        return self._references[name]

    def calls_of(self, *names: str) -> Iterator[tuple[Module, ast.Call]]:
        """Every call of anything that is spelt as one of ``names``."""
        for name in names:
            for module, node in self.references(name):
                if call := module.call_of(node):
                    yield module, call

    def resolve(self, module: Module, node: ast.AST | None) -> Value:
        """What an expression stands for, where that is known without running anything."""
        if self._open:  # An answer found while a cycle is cut may be incomplete.
            return self._resolve(module, node)
        if node not in self._resolved:
            self._resolved[node] = self._resolve(module, node)
        return self._resolved[node]

    def _resolve(self, module: Module, node: ast.AST | None) -> Value:
        if isinstance(node, ast.Name):
            return self.named(module.scope_of(node), node.id, node)
        if isinstance(node, ast.Attribute):
            return self._once(node, lambda: self._attribute(module, node))
        if isinstance(node, ast.Subscript) and dotted(node.value) == "sys.modules":
            return self.imported(module, string(node.slice) or "")
        if isinstance(node, ast.Call):
            return self._once(node, lambda: self._result(module, node))
        if isinstance(node, ast.IfExp | ast.BoolOp):
            arms = [node.body, node.orelse] if isinstance(node, ast.IfExp) else node.values
            return _merge([self.resolve(module, arm) for arm in arms if not is_none(arm)])
        return None

    def member_of_state(self, module: Module, node: ast.AST | None) -> str:
        value = self.resolve(module, node)
        return value.member if isinstance(value, External) else ""

    def external_name(self, module: Module, node: ast.AST | None) -> str:
        value = self.resolve(module, node)
        return value.name if isinstance(value, External) else ""

    def named(self, scope: Scope, name: str, use: ast.AST | None = None) -> Value:
        bindings = scope.lookup(name, use)
        top = scope.module.top
        stars = top.bindings.get("*", [])
        if stars and all(binding.scope is top for binding in bindings):
            defined = max((getattr(item.node, "lineno", 0) for item in bindings), default=0)
            for star in reversed(stars):
                if getattr(star.node, "lineno", 0) > defined and (
                    value := self._starred(star, name, is_bound=bool(bindings))
                ):
                    return value
        return self.bound(bindings)

    def bound(self, bindings: list[NameBinding]) -> Value:
        return _merge([self._binding(item) for item in bindings if not is_none(item.value)])

    def member(self, owner: Value, name: str) -> Value:
        if isinstance(owner, External):
            return External(_canonical(f"{owner.name}.{name}"), owner.indirect)
        if isinstance(owner, Path):
            return self._once((owner, name), lambda: self._module_member(owner, name))
        if isinstance(owner, Scope) and owner.is_class:
            if name in owner.bindings:
                return self.bound(owner.reaching(owner.bindings[name], None))
            for base in self.bases(owner):
                if value := self._once((owner, base), lambda b=base: self.member(b, name)):  # type: ignore[misc]
                    return value
        return None

    def bases(self, cls: Scope) -> list[Value]:
        listed: list[ast.expr] = getattr(cls.node, "bases", [])
        bases = [base.value if isinstance(base, ast.Subscript) else base for base in listed]
        return [self.resolve(cls.module, base) or External(dotted(base)) for base in bases]

    def _once(self, key: object, compute: Callable[[], Value]) -> Value:
        """Cut the cycles that imports and assignments can form, and absurdly long chains."""
        if key in self._open or len(self._open) > 40:
            return None
        self._open.add(key)
        try:
            return compute()
        finally:
            self._open.discard(key)

    def _binding(self, binding: NameBinding) -> Value:
        node, module = binding.node, binding.scope.module
        if isinstance(node, Function | ast.ClassDef):
            if ".".join([*module.path.parts[-3:-1], module.path.stem, node.name]) == COLLECTION:
                return External(COLLECTION)
            return module.scope(node)
        if isinstance(node, ast.alias):
            return self._once(node, lambda: self._alias(module, node))
        if isinstance(node, ast.arg):  # ``def f(state=mpu)``
            default = self.resolve(module, binding.scope.default(node.arg))
            return _indirect(default) if _is_state(default) else None
        value = self._once(node, lambda: self.resolve(module, binding.value))
        member = value.member if isinstance(value, External) else ""
        # Taking a global's value, or an accessor for local use, is the read. Later uses are not.
        return None if member and (member[0] == "_" or binding.scope.is_function) else value

    def _alias(self, module: Module, alias: ast.alias) -> Value:
        statement = module.parent(alias)
        if isinstance(statement, ast.ImportFrom):
            return self.member(self.origin(module, statement), alias.name)
        return self.imported(module, alias.name if alias.asname else alias.name.partition(".")[0])

    def origin(self, module: Module, statement: ast.ImportFrom) -> Value:
        """The module that a ``from`` import names."""
        if not statement.level:
            return self.imported(module, statement.module or "")
        if statement.level > len(module.path.parents):
            return None
        package = module.path.parents[statement.level - 1]
        return _at(package.joinpath(*(statement.module or "").split(".")))

    def imported(self, module: Module, name: str) -> Value:
        if module not in self._search_paths:
            self._search_paths[module] = self._search_path(module.path.parent)
        key = self._search_paths[module], name
        if name and key not in self._located:
            self._located[key] = self._locate(*key)
        return self._located.get(key)

    def _search_path(self, folder: Path) -> tuple[Path, ...]:
        """Where the files of a folder may find their imports: around them, then at the roots."""
        if folder not in self._search_paths:
            own = () if (folder / "__init__.py").exists() else (folder,)
            is_top = folder in self._tops or folder == folder.parent
            above = self.roots if is_top else self._search_path(folder.parent)
            self._search_paths[folder] = tuple(dict.fromkeys([*own, *above]))
        return self._search_paths[folder]

    def _locate(self, search_path: tuple[Path, ...], name: str) -> Value:
        if _canonical(name) != STATE:
            paths = [root.joinpath(*name.split(".")) for root in search_path]
            # A mere folder does not hide an installed package of its name.
            may_be_namespace = name not in ("megatron", "megatron.core", "torch")
            folders = (path for path in paths if may_be_namespace and path.is_dir())
            if found := next(filter(self.load, paths), None) or next(folders, None):
                return found
        return External(_canonical(name))

    def load(self, path: Path) -> Module | None:
        if path not in self._loaded:
            self._loaded[path] = None
            for file in (path / "__init__.py", path.parent / f"{path.name}.py"):
                try:
                    module = self.modules.get(file) or (file.is_file() and Module.read(file))
                except FileError:
                    continue
                if isinstance(module, Module):
                    self._loaded[path] = module
                    break
        return self._loaded[path]

    def _module_member(self, path: Path, name: str) -> Value:
        if path.parts[-2:] == ("megatron", "core") and name in ("mpu", "parallel_state"):
            return External(STATE)
        module = self.load(path)
        if module and (module.mentions(name) or b"import *" in module.data) and self.parses(module):
            value = self.named(module.top, name)
            bindings = module.top.bindings.get(name, [])
            if value or any(not isinstance(item.node, ast.alias) for item in bindings):
                return value
        if self.load(path / name) or (path / name).is_dir():
            return _at(path / name)
        if module and module.mentions("__getattr__") and self.parses(module):
            return self._forwarded(module, name)
        return None

    def _forwarded(self, module: Module, name: str) -> Value:
        """Follow a module's ``__getattr__`` that returns ``getattr(other, name)``."""
        hook = self.named(module.top, "__getattr__")
        if not isinstance(hook, Scope):
            return None
        body = [item for item in hook.statements if not string(getattr(item, "value", None))]
        for call in hook.calls_of("getattr"):
            if call.args:
                target = self.member(self.resolve(hook.module, call.args[0]), name)
                return target if len(body) == 1 else _indirect(target)
        return None

    def _starred(self, star: NameBinding, name: str, *, is_bound: bool) -> Value:
        module = star.scope.module
        statement = module.parent(star.node)
        origin = self.origin(module, statement) if isinstance(statement, ast.ImportFrom) else None
        if isinstance(origin, Path):  # A star import does not ask a module's ``__getattr__``.
            source = self.load(origin)
            if source is None or not self.parses(source):
                return None
            return self._once((source, name), lambda: self.named(source.top, name))
        if not isinstance(origin, External):
            return None
        if origin.name == STATE and name in PUBLIC_NAMES:
            return self.member(origin, name)
        # Most of Megatron's modules have no ``__all__``, and so hand on whatever they import.
        known = name in ACCESSORS or name in _HANDED_ON or name in megatron_tables.names()
        if origin.name.startswith("megatron.") and known and not is_bound:
            return self.member(origin, name)
        return None

    def _attribute(self, module: Module, node: ast.Attribute) -> Value:
        if isinstance(node.value, ast.Name):
            method = module.scope_of(node).outermost
            if method.cls and method.receiver == node.value.id:  # ``self.mpu = mpu``
                return self._held(method.cls, node.attr)
        return self.member(self.resolve(module, node.value), node.attr)

    def _held(self, cls: Scope, name: str) -> Value:
        bindings = attribute_bindings(cls, name)
        for base in [] if bindings else self.bases(cls):
            if isinstance(base, Scope) and base is not cls:
                bindings += attribute_bindings(base, name)
        held = self.bound(bindings)
        return _indirect(held) if _is_state(held) else None

    def _result(self, module: Module, call: ast.Call) -> Value:
        if called_name(call) == "import_module" and call.args:
            return self.imported(module, string(call.args[0]) or "")
        if dotted(call.func) == "__import__" and call.args:
            name = string(call.args[0]) or ""
            is_whole = len(call.args) > 3 or keyword(call, "fromlist")
            return self.imported(module, name if is_whole else name.partition(".")[0])
        if dotted(call.func) == "getattr" and len(call.args) > 1 and string(call.args[1]):
            return self.member(self.resolve(module, call.args[0]), string(call.args[1]) or "")
        callee = None if call.args or call.keywords else self.resolve(module, call.func)
        if isinstance(callee, Scope) and callee.is_function:  # a lazy import: ``_mpu().get_...``
            returned = [item.value for item in callee.statements if isinstance(item, ast.Return)]
            value = _merge([self.resolve(callee.module, item) for item in returned])
            return _indirect(value) if _is_state(value) else None
        return None


def methods(cls: Scope) -> list[Scope]:
    return [cls.module.scope(node) for node in cls.statements if isinstance(node, Function)]


def attribute_bindings(cls: Scope, name: str) -> list[NameBinding]:
    """Where a class's body, or one of its methods on ``self``, sets an attribute."""
    found = list(cls.bindings.get(name, []))
    for method in methods(cls) if cls.spelt(name) else ():
        if method.spelt(name):
            found += method.bindings.get(f"{method.receiver}.{name}", [])
    return found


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


def _at(path: Path) -> Value:
    return External(STATE) if ".".join(path.parts[-3:]) == STATE else path


def _is_state(value: Value) -> bool:
    return isinstance(value, External) and value.name == STATE


def _indirect(value: Value) -> Value:
    return External(value.name, indirect=True) if isinstance(value, External) else value


def _merge(values: list[Value]) -> Value:
    """One value for a name with several bindings. Megatron's wins, since it may be read."""
    if len(set(values)) == 1:
        return values[0]
    for value in values:
        if isinstance(value, External) and value.name.startswith((STATE, COLLECTION)):
            return _indirect(value)
    return None

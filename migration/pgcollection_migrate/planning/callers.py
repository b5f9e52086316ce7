"""Find the calls that reach a function: direct, through ``self``, ``super()`` or a class."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterator

from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.project import Value
from pgcollection_migrate.planning import autograd
from pgcollection_migrate.planning.patches import patched
from pgcollection_migrate.syntax.nodes import called_name, dotted, positional
from pgcollection_migrate.syntax.scopes import Module, Scope

_SET_OR_QUOTED = re.compile(rb"""\s*=[^=]|["']""")


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """A mention of ``callee``. Without ``call``, it is handed over as a value."""

    callee: Scope
    scope: Scope
    node: ast.expr
    call: ast.Call | None
    #: What else the same call may reach, on subclasses in the project. None is unknown code.
    rivals: tuple[Scope | None, ...] = ()
    #: Whether a subclass outside the project could put its own method in the callee's place.
    is_overridable: bool = False
    #: How many of the callee's leading parameters the call fills without naming them.
    implicit: int = 0


class Callers:
    def __init__(self, hierarchy: Hierarchy) -> None:
        self.hierarchy = hierarchy
        self.project = hierarchy.project
        self._replaced: dict[str, set[Value | Module]] = {}

    def of(self, callee: Scope) -> Iterator[Use]:
        """A class stands for the ``__init__`` that it is about to gain."""
        cls = callee if callee.is_class else callee.cls
        if cls and (callee is cls or callee.name == "__init__"):
            return self._of_constructor(cls, callee)
        if cls and autograd.is_autograd_method(self.hierarchy, callee):
            return self._of_apply(cls, callee)
        return self._of_function(callee)

    def at(self, module: Module, call: ast.Call) -> Use | None:
        """What one call reaches, where that is a function of the project."""
        callee, name = self.project.resolve(module, call.func), called_name(call)
        if isinstance(callee, Scope):
            bound = int(callee.is_class or "classmethod" in callee.decorators)
            callee = self.hierarchy.method(callee, "__init__") if callee.is_class else callee
            return self._use(callee, module, call.func, implicit=bound) if callee else None
        cls = module.scope_of(call).outermost.cls
        if cls is None or not isinstance(call.func, ast.Attribute):
            return None
        after = cls if called_name(call.func.value) == "super" else None
        method = self.hierarchy.method(cls, name, after=after)
        return self._dispatched(method, module, call.func, name) if method else None

    def is_replaced(self, definition: Scope) -> bool:
        """Whether the project patches something else into the place of a function or a class."""
        name = definition.name
        if name not in self._replaced:
            self._replaced[name] = set(self._replacements(name))
        found = self._replaced[name]
        return definition in found or bool(definition.cls and definition.module in found)

    def _replacements(self, name: str) -> Iterator[Value | Module]:
        """What is replaced under this name. A module, for ``self.name =``, is all its methods."""
        project = self.project
        for module in project.mentioning(name.encode()):
            if not module.lines_before(name, _SET_OR_QUOTED) or not project.parses(module):
                continue
            for node in module.walk(module.tree, module.lines_with([name.encode()])):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    if node.attr == name:
                        yield project.resolve(module, node)
                        yield module if dotted(node.value) == "self" else None
                # A plain mock takes any argument.
                elif isinstance(node, ast.Call) and len(node.args) + len(node.keywords) > 1:
                    yield patched(project, module, node)[1]

    def _of_function(self, callee: Scope) -> Iterator[Use]:
        among = None
        if callee.cls:  # An object of unknown class cannot be followed anyway.
            classes = [callee.cls, *self.hierarchy.descendants(callee.cls)]
            among = {cls.module for cls in classes}
            for cls in classes:
                places = self.project.references(cls.name, self.project.spellings(callee.name))
                among.update(m for m, node in places if self.project.resolve(m, node) is cls)
        for module, node in self.project.references(callee.name, among):
            if not isinstance(getattr(node, "ctx", None), ast.Load):
                continue
            if self.project.resolve(module, node) is callee:
                bound = int("classmethod" in callee.decorators)
                if not isinstance(module.parent(node), ast.Attribute):
                    yield self._use(callee, module, node, implicit=bound)
            elif callee.cls:
                use = self._dispatched(callee, module, node, callee.name)
                if use := use or self._on_instance(callee, module, node):
                    yield use

    def _on_instance(self, callee: Scope, module: Module, node: ast.expr) -> Use | None:
        """The use, if the receiver is ``Class()`` or a variable that holds just that."""
        made = getattr(node, "value", None)
        if isinstance(made, ast.Name):
            bindings = module.scope_of(made).lookup(made.id, made)
            made = bindings[0].value if len(bindings) == 1 else None
        cls = self.project.resolve(module, made.func) if isinstance(made, ast.Call) else None
        if isinstance(cls, Scope) and self.hierarchy.method(cls, callee.name) is callee:
            implicit = int("staticmethod" not in callee.decorators)
            return self._use(callee, module, node, implicit=implicit) if cls.is_class else None
        return None

    def _of_apply(self, cls: Scope, forward: Scope) -> Iterator[Use]:
        for module, node in self.project.references(cls.name):
            apply = module.parent(node)
            is_ours = self.project.resolve(module, node) is cls
            if is_ours and isinstance(apply, ast.Attribute) and apply.attr == "apply":
                yield self._use(forward, module, apply, implicit=1)

    def _of_constructor(self, cls: Scope, init: Scope) -> Iterator[Use]:
        for member in [cls, *self.hierarchy.descendants(cls)]:
            if self._find(member, "__init__", init) is init:
                yield from self._of_class(member, init)
            module = member.module
            for node in module.walk(member.node, module.lines_with([b"__init__", b"cls"])):
                if isinstance(node, ast.Attribute) and node.attr == "__init__":
                    use = self._dispatched(init, module, node, "__init__")
                elif isinstance(node, ast.Call) and dotted(node.func) == "cls":
                    use = self._dispatched(init, module, node.func, "__init__")
                else:
                    continue
                if use and use.scope.outermost.cls is member:
                    yield use

    def _of_class(self, cls: Scope, init: Scope) -> Iterator[Use]:
        for module, node in self.project.references(cls.name):
            if self.project.resolve(module, node) is not cls:
                continue
            parent = module.parent(node)
            explicit = isinstance(parent, ast.Attribute) and parent.attr == "__init__"
            named = parent if explicit and isinstance(parent, ast.expr) else node
            use = self._use(init, module, named, implicit=int(not explicit))
            if use.call:
                yield use

    def _dispatched(self, callee: Scope, module: Module, node: ast.expr, name: str) -> Use | None:
        """The use, if ``self.name``, ``cls.name``, ``super().name`` or ``cls`` is the callee."""
        method = module.scope_of(node).outermost
        cls, receiver = method.cls, getattr(node, "value", node)
        if cls is None or "staticmethod" in method.decorators:
            return None
        first = [parameter.arg for parameter in positional(method.function)[:1]]
        through_super = called_name(receiver) == "super" and all(
            dotted(argument) == cls.name for argument in getattr(receiver, "args", [])[:1]
        )
        if not through_super and [dotted(receiver)] != first:
            return None
        after = cls if through_super else None
        if self._find(cls, name, callee, after) is not callee:
            return None
        below = self.hierarchy.descendants(cls)
        private = name.startswith("_") and not name.endswith("__")
        use = self._use(callee, module, node, implicit=int("staticmethod" not in callee.decorators))
        return dataclasses.replace(
            use,
            rivals=tuple(self._find(member, name, callee, after) for member in below),
            is_overridable=not (through_super or private),
        )

    def _find(
        self, cls: Scope, name: str, wanted: Scope, after: Scope | None = None
    ) -> Scope | None:
        found = self.hierarchy.method(cls, name, after=after)
        inherits = wanted.is_class and wanted is not after and wanted in self.hierarchy.lineage(cls)
        return wanted if inherits and found is None else found

    def _use(self, callee: Scope, module: Module, node: ast.expr, *, implicit: int) -> Use:
        parent, scope = module.parent(node), module.scope_of(node)
        if isinstance(parent, ast.Call) and parent.func is node:
            return Use(callee, scope, node, parent, implicit=implicit)
        if (
            isinstance(parent, ast.Call)
            and parent.args[:1] == [node]
            and self.project.external_name(module, parent.func) == "functools.partial"
        ):
            return Use(callee, scope, node, parent, implicit=implicit - 1)
        return Use(callee, scope, node, None)

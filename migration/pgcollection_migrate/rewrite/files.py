"""Apply a plan to each file, in memory."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.decide import Fix, UseCollection, UseGroup
from pgcollection_migrate.planning.lifecycle import Barriers
from pgcollection_migrate.planning.plan import Pass, Plan
from pgcollection_migrate.planning.supplies import Store
from pgcollection_migrate.rewrite.bodies import Body, open_gate, use_group
from pgcollection_migrate.rewrite.declarations import Declarations
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rewrite.imports import Imports
from pgcollection_migrate.rewrite.shims import Shims
from pgcollection_migrate.rewrite.wrap import wrap
from pgcollection_migrate.syntax.scopes import Module, Scope


class Rewriter:
    def __init__(self, plan: Plan, line_length: int | None) -> None:
        self.plan = plan
        self._given_line_length = line_length
        self._fixes: dict[Module, list[Fix]] = defaultdict(list)
        self._passes: dict[Module, list[Pass]] = defaultdict(list)
        for fix in plan.fixes:
            self._fixes[fix.read.module].append(fix)
        for item in plan.passes:
            if item.argument:
                self._passes[item.use.scope.module].append(item)

    @cached_property
    def _modules(self) -> list[Module]:
        plan = self.plan
        holders = [*plan.gaining, *(store.holder for store in plan.stores)]
        holders += [fallback.read.scope for fallback in plan.widened]
        touched = {*self._fixes, *self._passes, *(holder.module for holder in holders)}
        return sorted(touched & plan.decider.editable, key=lambda module: module.path)

    def rewrite_all(self) -> tuple[list[Module], list[FileError]]:
        results, errors = [], []
        for module in self._modules:
            try:
                results.append(self._rewrite(module))
            except FileError as error:
                errors.append(error)
        return results, errors

    def _rewrite(self, module: Module) -> Module:
        """The file as it will be, parsed again to be sure of it."""
        editor = Editor(module)
        self._edit(editor)
        data = editor.result()
        wrapped = wrap(data.decode(), module.data.decode(), self._line_length, editor.step)
        for attempt in (wrapped.encode(), data):
            result = Module(module.path, attempt, module.encoding)
            if self.plan.decider.project.parses(result):
                return result
        raise FileError(module.path, "is left unchanged: the rewritten file would not parse")

    def _edit(self, editor: Editor) -> None:
        plan, module = self.plan, editor.module
        imports = Imports(editor, plan.decider.project)
        declarations = Declarations(editor, imports, plan.decider.hierarchy)
        for holder in plan.gaining:
            if holder.module is module and holder.is_function:
                declarations.add_parameter(holder)
        for store in plan.stores:
            if store.holder.module is module and not self._is_inherited(store):
                declarations.add_store(store)
        for item in self._passes[module]:
            if item.use.call and item.argument:
                editor.append_argument(item.use.call, item.argument)
        for gate in plan.gates:
            if gate.scope.module is module:
                open_gate(editor, gate)
        shims = Shims(editor, imports, plan)
        bodies: dict[tuple[Scope, str], list[UseCollection]] = defaultdict(list)
        for fix in self._fixes[module]:
            if isinstance(fix, UseGroup):
                use_group(editor, imports, fix, fix.group)
            elif isinstance(fix, UseCollection):
                bodies[fix.read.scope.named, fix.supply.text].append(fix)
        for fixes in bodies.values():
            Body(editor, imports, shims, plan, fixes).rewrite(self._barriers.within)
        shims.finish()
        imports.finish()

    def _is_inherited(self, store: Store) -> bool:
        """Whether ``__init__`` hands the collection to a base that stores it under this name."""
        inits = [store.holder]
        for init in inits:
            inits += [
                item.use.callee
                for item in self._passes[init.module]
                if item.use.scope is init
                and getattr(item.use.node, "attr", "") == "__init__"
                and item.use.callee not in inits
            ]
        stores = (other for other in self.plan.stores if other.attribute == store.attribute)
        return any(other.holder in inits[1:] for other in stores)

    @cached_property
    def _barriers(self) -> Barriers:
        return Barriers(self.plan.decider.finder)

    @cached_property
    def _line_length(self) -> int:
        """The configured limit, or else the usual one that the project seems to keep to."""
        if self._given_line_length:
            return self._given_line_length
        longest = sorted(_long_line(module) for module in self._modules)
        typical = longest[len(longest) * 2 // 3]
        return next((limit for limit in (88, 100) if typical <= limit), 120)


def _long_line(module: Module) -> int:
    """The length that all but the odd line keeps within."""
    lengths = sorted(map(len, module.data.splitlines()))
    return lengths[len(lengths) * 99 // 100]

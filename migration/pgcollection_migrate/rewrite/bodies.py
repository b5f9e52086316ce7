"""Rewrite the reads in the body of one function."""

from __future__ import annotations

import ast
import itertools
from collections import defaultdict
from collections.abc import Callable

from pgcollection_migrate.planning.decide import UseCollection, UseGroup
from pgcollection_migrate.planning.gates import Gate
from pgcollection_migrate.planning.plan import Plan
from pgcollection_migrate.planning.reasons import Reason
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rewrite.expressions import Binds, fitted, helper_call, is_not
from pgcollection_migrate.rewrite.idioms import Choice, Idioms
from pgcollection_migrate.rewrite.imports import Imports
from pgcollection_migrate.rewrite.placement import Placement, Resolution
from pgcollection_migrate.rewrite.shims import Shims
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.scopes import Scope
from pgcollection_migrate.syntax.source import Placed


def use_group(editor: Editor, imports: Imports, fix: UseGroup | UseCollection, group: str) -> None:
    """Replace the read by its translation on ``group``."""
    node, module = _call(fix), editor.module
    parent = module.parent(node)
    negated = fix.translation.is_comparison and is_not(parent)
    text = _translated(imports, fix, group, negated=negated)
    _replace(
        editor, imports, fix, parent if negated and isinstance(parent, ast.expr) else node, text
    )


def open_gate(editor: Editor, gate: Gate) -> None:
    module = editor.module
    parent = module.parent(gate.test)
    node = parent if is_not(parent) and isinstance(parent, ast.expr) else gate.test
    joint = "is not None or" if gate.opens_on == (node is gate.test) else "is None and"
    text = f"{gate.supply.text} {joint} {module.text(node)}"
    editor.replace(node, fitted(module, node, text, Binds.BOOLEAN))


def _translated(
    imports: Imports, fix: UseGroup | UseCollection, group: str, *, negated: bool = False
) -> str:
    dist = imports.distributed(fix.read) if "{dist}" in fix.translation.template else ""
    return fix.translation.on(group, dist, negated=negated)


def _replace(
    editor: Editor, imports: Imports, fix: UseGroup | UseCollection, node: Placed, text: str
) -> None:
    binds = Binds.COMPARISON if fix.translation.is_comparison else Binds.ATOM
    editor.replace(node, fitted(editor.module, node, text, binds))
    imports.drop(fix.read)


def _call(fix: UseGroup | UseCollection) -> ast.expr:
    return fix.read.call or fix.read.node


class Body:
    """All of one function's ``fixes`` have the same supply."""

    def __init__(
        self, editor: Editor, imports: Imports, shims: Shims, plan: Plan, fixes: list[UseCollection]
    ) -> None:
        self.editor, self.imports, self.shims, self.plan = editor, imports, shims, plan
        self.fixes = fixes
        self.module = editor.module
        self.function = fixes[0].read.scope.named
        self.supply = fixes[0].supply
        self._kept = [fix for fix in fixes if fix.keep]
        self._idioms = Idioms([fix for fix in fixes if not fix.keep])

    def rewrite(self, barriers: Callable[[Scope], list[int]]) -> None:
        exact = [fix for fix in self.fixes if not fix.keep]
        if self.shims.has_checked(self.supply, self.function):
            for fix in exact:
                self._use(fix, self.supply.text)
        elif exact:
            self._resolve(exact, barriers(self.function))
        self._keep()

    def _resolve(self, fixes: list[UseCollection], barriers: list[int]) -> None:
        existing = self.shims.resolutions(self.function, self.supply)
        placement = Placement(self.function, barriers, existing)
        idioms = {fix: self._idioms.around(fix) for fix in fixes}
        served: dict[UseCollection, Resolution] = {}
        for fix in sorted(fixes, key=lambda fix: placement.order(idioms[fix] or _call(fix))):
            if resolution := placement.serve(idioms[fix] or _call(fix), fix.translation.field):
                served[fix] = resolution
            else:
                self._resolve_in_place(fix)
        new = placement.resolutions[len(existing) :]
        alone = len(new) == 1 and len(served) == len(fixes) and not barriers
        name = self.supply.text if alone and self._may_rebind() else self._free_name("groups")
        for resolution in new:
            first = next(fix for fix in served if served[fix] is resolution)
            self.editor.before(
                resolution.statement, f"{name} = {self._helper(first, resolution.fields)}"
            )
        for fix, resolution in served.items():
            if resolution.existing:
                self.shims.widen(resolution.existing, resolution.fields)
            variable = resolution.existing.variable if resolution.existing else name
            self._use_instead_of(fix, idioms[fix], variable)

    def _may_rebind(self) -> bool:
        """Whether nothing else needs to know that the caller passed None."""
        plan, function = self.plan, self.function
        if self._kept or not self.supply.is_new or self.supply.holder is not function:
            return False
        users = [item.use.scope for item in plan.passes]
        users += [gate.scope for gate in plan.gates]
        users += [store.holder for store in plan.stores]
        nearby = (fix for fix in plan.fixes if fix.read.module is self.module)
        users += [fix.read.scope for fix in nearby if fix not in self.fixes]
        return self.supply.text.isidentifier() and not any(
            user.module is self.module and function in user.outwards() for user in users
        )

    def _resolve_in_place(self, fix: UseCollection) -> None:
        is_local = self.supply.assumption is Reason.LOCAL_COLLECTION
        if fix.translation.template.count("{group}") > 1 and not (fix.read.guards or is_local):
            self._kept.append(fix)  # Shorter than two calls of the helper.
            self.plan.unplaced.add(fix)
        else:
            self._use(fix, self._helper(fix, [fix.translation.field]))

    def _keep(self) -> None:
        """Ask the collection if there is one, and otherwise the accessor, exactly as before."""
        source = self.supply.text
        whole = [fix for fix in self._kept if not fix.tests_field]
        if whole:
            name = self._free_name("pgs")
            fields = dict.fromkeys(fix.translation.field for fix in whole)
            self._ahead_of(
                whole, f"{name} = {source} and {self._helper(whole[0], [*fields], at_top=True)}"
            )
            for fix in whole:
                self._choose(fix, name, f"{name}.{fix.translation.field}")
        by_field = defaultdict(list)
        for fix in self._kept:
            if fix.tests_field:
                by_field[fix.translation.field].append(fix)
        for field, fixes in by_field.items():
            name = self._free_name(f"{field}_group")
            self._ahead_of(fixes, f'{name} = getattr({source}, "{field}", None)')
            for fix in fixes:
                self._choose(fix, name, name)

    def _ahead_of(self, fixes: list[UseCollection], line: str) -> None:
        """Put a line that reads no global where it runs before all of these reads."""
        first = min(map(_call, fixes), key=self.module.start)
        *_, (outermost, _) = self.module.ancestry(first, self.function.node)
        self.editor.before(self.module.statement(outermost), line)

    def _choose(self, fix: UseCollection, test: str, group: str) -> None:
        node = _call(fix)
        new, old = _translated(self.imports, fix, group), self.module.text(node)
        if new == test:
            text, binds = f"{new} or {old}", Binds.BOOLEAN
        else:
            text, binds = f"{new} if {test} else {old}", Binds.TERNARY
        self.editor.replace(node, fitted(self.module, node, text, binds))

    def _use_instead_of(self, fix: UseCollection, idiom: Choice | None, collection: str) -> None:
        group = f"{collection}.{fix.translation.field}"
        if idiom is None:
            self._use(fix, collection)
        elif isinstance(idiom, ast.IfExp):
            _replace(self.editor, self.imports, fix, idiom, _translated(self.imports, fix, group))
        else:
            self.imports.drop(fix.read)
            statement = self.module.statement(_call(fix))
            if statement is flow.block_of(self.module, statement)[0]:
                lines = self._idioms.merged(idiom, collection)
                self.editor.replace(idiom, f"\n{self.module.indent(idiom.lineno)}".join(lines))

    def _use(self, fix: UseCollection, collection: str) -> None:
        use_group(self.editor, self.imports, fix, f"{collection}.{fix.translation.field}")

    def _helper(self, fix: UseCollection, fields: list[str], *, at_top: bool = False) -> str:
        helper = self.imports.helper(fix.read, at_top=at_top)
        return helper_call(helper, self.supply, self.function, fields)

    def _free_name(self, name: str) -> str:
        names = itertools.chain([name], (f"{prefix}_{name}" for prefix in ("own", "given")))
        numbered = (f"grid{number}_{name}" for number in itertools.count(2))
        outermost = self.function.outermost.node
        taken = {item for scope in self.function.outwards() for item in scope.bindings}
        return next(
            item
            for item in itertools.chain(names, numbered)
            if item not in taken and not self.module.uses(item, outermost)
        )

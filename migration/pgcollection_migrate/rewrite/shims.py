"""Turn ``use_mpu_process_groups`` into the helper, and lengthen the lists of existing fallbacks."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from pgcollection_migrate.analysis.rules import Rule
from pgcollection_migrate.planning.decide import ReplaceShim
from pgcollection_migrate.planning.fallbacks import Fallback
from pgcollection_migrate.planning.plan import Plan
from pgcollection_migrate.planning.supplies import Supply
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rewrite.expressions import Binds, fitted, helper_call, listed
from pgcollection_migrate.rewrite.imports import Imports
from pgcollection_migrate.rewrite.placement import Resolution
from pgcollection_migrate.syntax.scopes import Scope


class Shims:
    def __init__(self, editor: Editor, imports: Imports, plan: Plan) -> None:
        self.editor, self.imports, self.plan = editor, imports, plan
        self.module = editor.module
        self._fixes = {fix.fallback: fix for fix in plan.fixes if isinstance(fix, ReplaceShim)}
        self._fallbacks = plan.decider.fallbacks.of(self.module).values()

    def widen(self, fallback: Fallback, fields: Iterable[str]) -> None:
        self.plan.widened[fallback].update(fields)

    def resolutions(self, function: Scope, supply: Supply) -> list[Resolution]:
        """The statements that, once rewritten, assign the helper's result for this supply."""
        return [
            Resolution(statement, existing=fallback)
            for fallback in self._fallbacks
            if fallback.read.scope is function
            and self._source(fallback) == supply.text
            and (statement := self._assignment(fallback))
        ]

    def has_checked(self, supply: Supply, function: Scope) -> bool:
        """Whether an attribute holds a collection that ``__init__`` always put to the helper."""
        if (
            len(supply.fallbacks) != 1
            or supply.is_foreign
            or not re.fullmatch(r"\w+\.\w+", supply.text)
        ):
            return False
        fallback = supply.fallbacks[0]
        init, statement = fallback.read.scope, self._assignment(fallback)
        always = statement is not None and init.module.parent(statement) is init.node
        return always and init.name == "__init__" and init is not function.outermost

    def _source(self, fallback: Fallback) -> str:
        if fallback in self._fixes:
            return self._fixes[fallback].supply.text
        return self.module.text(fallback.call.args[0]) if fallback.call.args else ""

    def _assignment(self, fallback: Fallback) -> ast.stmt | None:
        fix = self._fixes.get(fallback)
        is_helper = fallback.read.rule is Rule.FALLBACK or (fix and fallback.can_be_helper)
        if not is_helper or not fallback.variable or fallback.fields is None:
            return None
        whole = (fix and fix.idiom) or fallback.call
        if isinstance(whole, ast.If):
            return whole
        parent = fallback.read.module.parent(whole)
        return parent if isinstance(parent, ast.Assign | ast.AnnAssign) else None

    def finish(self) -> None:
        for fallback in self._fallbacks:
            held = fallback.fields or []
            added = sorted(self.plan.widened.get(fallback, set()).difference(held))
            fix = self._fixes.get(fallback)
            if fix and not fallback.can_be_helper:
                text = f"{fix.supply.text} or {self.module.text(fallback.call)}"
                self.editor.replace(
                    fallback.call, fitted(self.module, fallback.call, text, Binds.BOOLEAN)
                )
            elif fix:
                self._to_helper(fallback, fix.supply, held + added, fix.idiom or fallback.call)
            elif added and fallback.listing and fallback.fields is not None:
                if fallback.read.rule is Rule.FALLBACK:
                    self.editor.replace(fallback.listing, listed(held + added))
                elif fallback.can_be_helper:  # The shim does not know every field on every release.
                    self._to_helper(fallback, Supply("None"), held + added, fallback.call)

    def _to_helper(
        self, fallback: Fallback, supply: Supply, fields: list[str], node: ast.AST
    ) -> None:
        read, module = fallback.read, self.module
        text = helper_call(self.imports.helper(read), supply, read.scope, fields)
        self.imports.drop(read)
        if isinstance(node, ast.If):
            self.editor.replace(node, f"{fallback.variable} = {text}")
        elif isinstance(node, ast.expr):
            self.editor.replace(node, fitted(module, node, text, Binds.ATOM))

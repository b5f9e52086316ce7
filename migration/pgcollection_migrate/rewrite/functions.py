"""Write out the rewrites of one function: the helper's call, and the reads."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import json
import re
from typing import cast

from pgcollection_migrate import edits
from pgcollection_migrate.analysis.project import PARAMETER, RESOLVE
from pgcollection_migrate.edits import AddArgument, Edit, InsertBefore, Replace
from pgcollection_migrate.planning.function import Rewrite
from pgcollection_migrate.planning.placement import HelperCall
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rewrite.expressions import fitted
from pgcollection_migrate.rewrite.imports import ImportEditor
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import is_load
from pgcollection_migrate.syntax.scopes import Scope


class FunctionWriter:
    def __init__(
        self, editor: Editor, imports: ImportEditor, plan: ProjectPlan, function: Scope
    ) -> None:
        self.editor, self.imports, self.plan = editor, imports, plan
        self.module, self.function = editor.module, function
        self.rewrites = plan.functions[function].rewrites
        self.helpers = plan.functions[function].helpers
        self._variables = {call: self._variable(call) for call in self.helpers}

    def write(self) -> None:
        for call in self.helpers:
            if call.existing is None:
                self._write_helper(call)
            elif call.existing.listing:
                self.editor.replace(call.existing.listing, json.dumps(call.fields))
        for rewrite in self.rewrites:
            for edit in _conditional(rewrite) if rewrite.keep else rewrite.fix.edits:
                self._apply(rewrite, edit)

    def _write_helper(self, call: HelperCall) -> None:
        first = next(item.violation for item in self.rewrites if item.helper is call)
        helper = self.imports.name(f"pgcollection.{RESOLVE}", call.statement, first)
        owner = json.dumps(_owner(call.scope, call.given), ensure_ascii=False)
        arguments = f"{call.given}, owner={owner}, required={json.dumps(call.fields)}"
        self.editor.before(call.statement, f"{self._variables[call]} = {helper}({arguments})")

    def _variable(self, call: HelperCall) -> str:
        """``pg_collection``, unless other code must still see what the caller passed."""
        if call.existing:
            return call.existing.variable
        if call.given == PARAMETER and self._may_rebind(call):
            return PARAMETER
        names = [PARAMETER] if call.given != PARAMETER else []
        numbered = (f"groups_{number}" for number in itertools.count(2))
        candidates = itertools.chain(names, ["groups", "resolved_groups"], numbered)
        scope = call.scope
        return next(name for name in candidates if not (scope.uses(name) or scope.parameter(name)))

    def _may_rebind(self, call: HelperCall) -> bool:
        """A fallback holds only some fields, and must not be taken for the argument."""
        module, function = self.module, self.function
        if call.scope is not function or len(self.helpers) > 1:
            return False
        if flow.loops(module, call.statement, function.node):
            return False
        raw = self._raw_uses()
        for node in raw:
            if module.scope_of(node).named is not function or flow.is_deferred(module, node):
                return False  # A closure may run last.
        if function in self.plan.storing:  # The store may follow the base's ``__init__``.
            raw += function.calls_of("__init__")
        return all(module.end(node) <= module.start(call.statement) for node in raw)

    def _raw_uses(self) -> list[ast.expr | ast.stmt]:
        """Where the parameter will be needed as it was passed."""
        found: list[ast.expr | ast.stmt] = list(filter(is_load, self.function.uses(PARAMETER)))
        for rewrite in self.rewrites:
            if rewrite.helper and rewrite.fix.given:  # Its conditional goes.
                vanishing = set(ast.walk(rewrite.anchor))
                found = [node for node in found if node not in vanishing]
            for edit in rewrite.fix.edits:
                if rewrite.keep or "$given" in edit.text:
                    found.append(edit.node)
        return found

    def _apply(self, rewrite: Rewrite, edit: Edit) -> None:
        text = self._filled_in(rewrite, edit)
        if isinstance(edit, AddArgument):
            self.editor.append_argument(edit.node, f"{edit.name}={text}" if edit.name else text)
        elif isinstance(edit, InsertBefore):
            self.editor.before(edit.node, text)
        else:
            node, parent = edit.node, self.module.parent(edit.node)
            is_negated = isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)
            if is_negated and re.fullmatch(r"\S+ == \S+( - 1)?", text):
                node, text = cast(ast.expr, parent), text.replace(" == ", " != ")
            self.editor.replace(node, fitted(self.module, node, text))

    def _filled_in(self, rewrite: Rewrite, edit: Edit) -> str:
        violation, given = rewrite.violation, rewrite.origin.text if rewrite.origin else ""
        groups = self._variables[rewrite.helper] if rewrite.helper else given
        text = edits.IMPORT.sub(
            lambda match: self.imports.name(match[1], edit.node, violation), edit.text
        )
        return text.replace("$groups", groups).replace("$given", given)


def _conditional(rewrite: Rewrite) -> tuple[Edit, ...]:
    """Ask the collection if there is one, and otherwise do exactly what the code did before."""
    found = []
    for edit in rewrite.fix.edits:
        if "$groups" in edit.text:
            old = rewrite.violation.module.text(edit.node) if isinstance(edit, Replace) else "None"
            new = edit.text.replace("$groups", "$given")
            edit = dataclasses.replace(edit, text=f"{new} if $given is not None else {old}")
        found.append(edit)
    return tuple(found)


def _owner(scope: Scope, given: str) -> str:
    """What a caller passes the collection to: a function, or a class."""
    closures = (item for item in scope.outwards() if item.is_function and item.parameter(given))
    function = next(closures, scope.outermost)
    if function.cls and (
        function.name == "__init__" or "." in given or function.first_parameter == "ctx"
    ):
        return function.cls.name
    return f"{function.cls.name}.{function.name}" if function.cls else function.name

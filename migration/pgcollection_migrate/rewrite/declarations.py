"""Give functions the parameter, and classes a place to keep it."""

from __future__ import annotations

import ast

from pgcollection_migrate.analysis import autograd
from pgcollection_migrate.analysis.classes import own_method
from pgcollection_migrate.analysis.guards import collection_parameter
from pgcollection_migrate.analysis.origins import ATTRIBUTE
from pgcollection_migrate.analysis.project import PARAMETER
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rewrite.imports import ImportEditor
from pgcollection_migrate.syntax.nodes import called_name, docstring, dotted, parameters
from pgcollection_migrate.syntax.scopes import Scope


class Declarations:
    def __init__(self, editor: Editor, imports: ImportEditor, plan: ProjectPlan) -> None:
        self.editor, self.imports, self.plan = editor, imports, plan
        self.hierarchy = plan.codebase.hierarchy

    def add_parameter(self, function: Scope) -> None:
        node, cls = function.function, function.cls
        texts = [self._declared(PARAMETER, function)]
        if cls and autograd.is_autograd_method(self.hierarchy, function):
            self._add_gradient(cls, autograd.inputs(function))
        elif not node.args.vararg and not node.args.kwonlyargs:
            texts.insert(0, "*")
        self.editor.append_parameters(node, texts)

    def add_store(self, init: Scope) -> None:
        cls = init.cls
        assert cls
        others = (item for item in self.plan.storing if item is not init)
        if any(self.plan.codebase.origins.runs_init(cls, other) for other in others):
            return  # The collection reaches a base's ``__init__``, which stores it.
        # Subclasses that skip ``__init__``, and objects pickled before the change, find this.
        first = cls.definition.body[bool(docstring(cls.definition))]
        self.editor.before(first, self._declared(ATTRIBUTE, init, " = ") + "\n")

        body = init.function.body[bool(docstring(init.function)) :]
        text = f"{init.first_parameter}.{ATTRIBUTE} = {collection_parameter(init) or PARAMETER}"
        if opening := self._opening_super_call(init, body):
            self.editor.after(opening, text)
        elif body and isinstance(body[0], ast.Pass):
            self.editor.replace(body[0], text)
        elif body:
            self.editor.before(body[0], text, first=True)
        else:
            self.editor.after(init.function.body[0], text)

    def _declared(self, name: str, like: Scope, equals: str = "=") -> str:
        """With its type, if the function has annotations."""
        node = like.function
        if node.returns or any(item.annotation for item in parameters(node)):
            return f"{name}: {self.imports.annotation()} = None"
        return f"{name}{equals}None"

    def _opening_super_call(self, init: Scope, body: list[ast.stmt]) -> ast.stmt | None:
        """The call after which to store, unless the attribute may be needed sooner."""
        for statement in body:
            call = statement.value if isinstance(statement, ast.Expr) else None
            if isinstance(call, ast.Call) and called_name(call) == "__init__":
                return None if self.plan.codebase.origins.may_call_back(init, call) else statement
            for node in ast.walk(statement):
                if isinstance(node, ast.Return) or dotted(node) in (init.receiver, PARAMETER):
                    return None
        return None

    def _add_gradient(self, cls: Scope, inputs: list[str]) -> None:
        """torch ignores a trailing None, so callers that pass no collection are unaffected."""
        backward, module = own_method(cls, "backward"), cls.module
        for statement in backward.statements if backward else ():
            if isinstance(statement, ast.Return) and (value := statement.value):
                count = autograd.gradient_count(statement, inputs) or 0
                nones = ["None"] * (len(inputs) + 1 - count)
                if isinstance(value, ast.Tuple):
                    self.editor.append_elements(value, nones)
                else:
                    self.editor.insert(module.end(statement), ", None" * len(nones))

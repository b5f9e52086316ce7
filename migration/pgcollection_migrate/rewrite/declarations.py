"""Give functions the parameter, and classes and autograd functions a place to keep it."""

from __future__ import annotations

import ast
import re

from pgcollection_migrate.analysis.classes import Hierarchy, own_method
from pgcollection_migrate.analysis.project import methods
from pgcollection_migrate.planning import autograd
from pgcollection_migrate.planning.signatures import PARAMETER
from pgcollection_migrate.planning.supplies import Store
from pgcollection_migrate.rewrite.docstrings import document
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rewrite.imports import Imports
from pgcollection_migrate.syntax.nodes import called_name, docstring, parameters
from pgcollection_migrate.syntax.scopes import Scope


class Declarations:
    def __init__(self, editor: Editor, imports: Imports, hierarchy: Hierarchy) -> None:
        self.editor = editor
        self.imports = imports
        self.hierarchy = hierarchy

    def add_parameter(self, function: Scope) -> None:
        node, cls = function.function, function.cls
        texts = [f"{PARAMETER}{self._defaults_to_none(function) or '=None'}"]
        if cls and autograd.is_autograd_method(self.hierarchy, function):
            self._add_gradient(cls, autograd.inputs(function))
        elif not node.args.vararg and not node.args.kwonlyargs:
            texts.insert(0, "*")
        self.editor.append_parameters(node, texts)
        if not document(self.editor, node) and cls and function.name == "__init__":
            document(self.editor, cls.definition)

    def add_store(self, store: Store) -> None:
        holder = store.holder
        if holder.is_class:
            self._add_default(holder, store, methods(holder)[0])
            self._add_init(holder, store)
            return
        text = f"{autograd.context(holder)}.{store.attribute} = {store.value}"
        body = holder.function.body[bool(docstring(holder.function)) :]
        if holder.name == "__init__" and holder.cls:
            self._add_default(holder.cls, store, holder)
            if opening := self._opening_super_call(holder.cls, holder, body):
                self.editor.after(opening, text)
                return
        if body and isinstance(body[0], ast.Pass):
            self.editor.replace(body[0], text)
        elif body:
            self.editor.before(body[0], text)
        else:
            self.editor.after(holder.function.body[0], text)

    def _defaults_to_none(self, function: Scope) -> str | None:
        """``: Type = None``, for a function that has annotations."""
        node = function.function
        annotated = node.returns or any(item.annotation for item in parameters(node))
        annotation = self.imports.annotation() if annotated else None
        return annotation and f": {annotation} = None"

    def _add_default(self, cls: Scope, store: Store, like: Scope) -> None:
        """Subclasses that skip ``__init__``, and objects pickled before the change, find this."""
        body = cls.definition.body[bool(docstring(cls.definition)) :]
        text = store.attribute + (self._defaults_to_none(like) or " = None")
        spaced = not isinstance(body[0], ast.Assign | ast.AnnAssign)
        self.editor.before(body[0], text + "\n" * spaced)

    def _add_init(self, cls: Scope, store: Store) -> None:
        first, step = methods(cls)[0], self.editor.step
        typed = self._defaults_to_none(first)
        lines = [
            f"def __init__(self, *, {PARAMETER}{typed or '=None'}){' -> None' if typed else ''}:"
        ]
        if getattr(cls.node, "bases", None):
            lines.append(f"{step}super().__init__()")
        lines.append(f"{step}self.{store.attribute} = {store.value}\n")
        self.editor.before(first.function, "\n".join(lines))

    def _opening_super_call(self, cls: Scope, init: Scope, body: list[ast.stmt]) -> ast.stmt | None:
        """The call after which to store. A base in the project may call back, so not after its."""
        if len(self.hierarchy.ancestors(cls)) > 1 and self.hierarchy.method(
            cls, "__init__", after=cls
        ):
            return None
        for statement in body:
            if isinstance(statement, ast.Expr) and called_name(statement.value) == "__init__":
                return statement
            if re.search(rf"\b({init.receiver}|{PARAMETER}|return)\b", cls.module.text(statement)):
                break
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

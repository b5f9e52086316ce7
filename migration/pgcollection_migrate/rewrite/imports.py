"""Add the imports that a rewrite needs.

A new import is as lazy and as optional as the one through which the old code reached Megatron.
The project's linter sorts it, and removes those that are now unused.
"""

import ast
from collections import defaultdict

from pgcollection_migrate.analysis.back_ends import is_shared, may_import_more
from pgcollection_migrate.analysis.project import COLLECTION, External, Project, as_external
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import Module, scope_of
from pgcollection_migrate.syntax.tree import Function, Import, code_of, dotted

_TYPE_MODULE, _, _TYPE = COLLECTION.rpartition(".")
_TYPE_IMPORT = f"from {_TYPE_MODULE} import {_TYPE}"


class ImportEditor(Editor):
    def __init__(self, module: Module, project: Project) -> None:
        super().__init__(module)
        self.project = project
        #: The new lines, by the statement that they stand with. None is the top of the file.
        self._wanted: dict[ast.stmt | None, set[str]] = defaultdict(set)
        self._is_type_checked = False
        self._leading: list[ast.stmt] = []
        for statement in self.module.tree.body:
            if isinstance(statement, Function | ast.ClassDef):
                break
            if isinstance(statement, Import):
                self._leading.append(statement)
        self._of_core = [item for item in self._leading if " megatron.core" in ast.unparse(item)]

    def name(self, target: str, place: ast.expr | ast.stmt, site: Violation) -> str:
        """How ``target`` is spelt at ``place``, once the imports are added."""
        package, _, name = target.rpartition(".")
        spellings = {"torch": ["dist", target], "functools": [name, target]}.get(package, [name])
        for spelling in spellings:
            if self._means(spelling, target, place):
                return spelling
        is_eager = package == "functools" or (package == "pgcollection" and self._of_core)
        lines = self._wanted[None if is_eager else self._lazy_import(site, place)]
        scope = scope_of(place)
        if package == "torch" and not scope.lookup("torch"):
            lines.add("import torch")
            return target
        meanings = {self.project.bound([binding]) for binding in scope.lookup(name)}
        if package == "torch" or meanings - {External(target)}:
            alias = f"{package.partition('.')[0]}_{name}"
            lines.add(f"from {package} import {name} as {alias}")
            return alias
        lines.add(f"from {package} import {name}")
        return name

    def annotation(self) -> str:
        """The optional collection's type. Naming it must not import Megatron any sooner."""
        bindings, is_real = self.module.top.bindings, False
        if _TYPE in bindings:
            is_real = tree.parent(bindings[_TYPE][0].node) in self._leading
        elif self._of_core and may_import_more(self.project, self.module):
            self._wanted[None].add(_TYPE_IMPORT)
            is_real = True
        else:
            self._is_type_checked = True
        quote = "" if is_real or "annotations" in bindings else '"'
        if "Optional" in bindings:
            return f"Optional[{quote}{_TYPE}{quote}]"
        return f"{quote}{_TYPE} | None{quote}"

    def result(self) -> bytes:
        at_top = self._wanted.pop(None, set())
        for statement, lines in self._wanted.items():
            for line in sorted(lines - at_top):
                assert statement
                if isinstance(statement, Import):
                    self.after(statement, line)
                else:
                    self.before(statement, line, first=True)
        for line in sorted(at_top):
            self._add_at_top(line, self._of_core or self._leading)
        if self._is_type_checked:
            self._add_for_type_checkers()
        return super().result()

    def _means(self, spelling: str, target: str, place: ast.expr | ast.stmt) -> bool:
        """Whether the file already has the target under this spelling, by the time of ``place``."""
        scope, (root, _, member) = scope_of(place), spelling.partition(".")
        value = self.project.named(scope, root)
        found = as_external(self.project.member(value, member) if member else value).name.split(".")
        # Megatron and pgcollection hand their names on through several modules.
        wanted = target.split(".")
        is_same = (found[0], found[-1]) == (wanted[0], wanted[-1])
        if not is_same and not (self.module.is_in_megatron and value and root == wanted[-1]):
            return False
        for binding in scope.lookup(root):
            statement = tree.statement(binding.node)
            is_at_top = isinstance(tree.parent(statement), ast.Module | ast.Try)
            if flow.precedes(statement, place) or (is_at_top and not binding.scope.parent):
                return True
        return False

    def _lazy_import(self, site: Violation, place: ast.expr | ast.stmt) -> ast.stmt | None:
        """The statement with which a new import must stand, unless the top of the file will do."""
        node = site.reference.node
        bindings = site.scope.lookup(dotted(node).partition(".")[0], node)
        if bindings and isinstance(statement := tree.statement(bindings[0].node), Import):
            if tree.parent(statement) is self.module.tree:
                return None
            if bindings[0].scope is self.module.top or flow.precedes(statement, place):
                return statement
        return flow.head(place) if is_shared(self.project, self.module.top) else None

    def _add_for_type_checkers(self) -> None:
        for block in self.module.tree.body:
            if isinstance(block, ast.If) and dotted(block.test).endswith("TYPE_CHECKING"):
                return self.before(block.body[0], _TYPE_IMPORT)
        text = f"\nif TYPE_CHECKING:\n{self.step}{_TYPE_IMPORT}"
        if "TYPE_CHECKING" not in self.module.top.bindings:
            text = f"from typing import TYPE_CHECKING\n{text}"
        self._add_at_top(text, self._leading)

    def _add_at_top(self, text: str, earlier: list[ast.stmt]) -> None:
        """After the last of these imports, since those above it may prepare for Megatron."""
        if not earlier:
            line = tree.first_line(code_of(self.module.tree)[0])
            return self.insert(self.module.line_start(line), f"{text}\n")
        if "E402" in self.module.line(earlier[-1].lineno):
            text += "  # noqa: E402"
        self.insert(self.line_end(tree.last_line(earlier[-1])), f"\n{text}")

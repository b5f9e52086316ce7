"""Add the imports that a rewrite needs.

A new import is as lazy and as optional as the one through which the old code reached Megatron.
The project's linter merges it with its neighbours, and removes those that are now unused.
"""

from __future__ import annotations

import ast
import itertools
import sys
from collections import defaultdict

from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.project import COLLECTION, External
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import Function, Import, docstring, dotted
from pgcollection_migrate.syntax.source import first_line, last_line

_TYPE_MODULE, _, _TYPE = COLLECTION.rpartition(".")
_TYPE_IMPORT = f"from {_TYPE_MODULE} import {_TYPE}"


class ImportEditor:
    def __init__(self, editor: Editor, codebase: Codebase) -> None:
        self.editor, self.module = editor, editor.module
        self.project, self.back_ends = codebase.project, codebase.origins.back_ends
        #: The new lines, by the statement that they stand with. None is the top of the file.
        self._wanted: dict[ast.stmt | None, set[str]] = defaultdict(set)
        self._is_type_checked = False
        head = itertools.takewhile(
            lambda item: not isinstance(item, Function | ast.ClassDef), self.module.tree.body
        )
        self._leading: list[ast.stmt] = [item for item in head if isinstance(item, Import)]
        self._of_megatron = [item for item in self._leading if _is_from(item, "megatron.core")]

    def name(self, target: str, place: ast.expr | ast.stmt, violation: Violation) -> str:
        """How ``target`` is spelt at ``place``, once the imports are added."""
        package, _, name = target.rpartition(".")
        for spelling in ("dist" if package == "torch" else name, target):
            if self._means(spelling, target, place):
                return spelling
        is_eager = package == "functools" or (package == "pgcollection" and self._of_megatron)
        lines = self._wanted[None if is_eager else self._lazy_import(violation, place)]
        scope = self.module.scope_of(place)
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
        bindings = self.module.top.bindings
        if _TYPE in bindings:
            is_real = self.module.parent(bindings[_TYPE][0].node) in self._leading
        elif is_real := self.back_ends.may_import_more(self.module) and bool(self._of_megatron):
            self._wanted[None].add(_TYPE_IMPORT)
        else:
            self._is_type_checked = True
        if is_real or "annotations" in bindings:
            return f"Optional[{_TYPE}]" if "Optional" in bindings else f"{_TYPE} | None"
        return f'Optional["{_TYPE}"]' if "Optional" in bindings else f'"{_TYPE} | None"'

    def finish(self) -> None:
        block = self._add_type_checking() if self._is_type_checked else None
        at_top = self._wanted.pop(None, set())
        for line in sorted(at_top, key=_order):
            self._add_at_top(line)
        for statement, lines in self._wanted.items():
            assert statement
            for line in sorted(lines - at_top, key=_order):
                self._add_beside(statement, line)
        if block:
            self._insert_after_imports(block)

    def _means(self, spelling: str, target: str, place: ast.expr | ast.stmt) -> bool:
        """Whether the file already has the target under this spelling, by the time of ``place``."""
        module, scope = self.module, self.module.scope_of(place)
        root, *rest = spelling.split(".")
        value = self.project.named(scope, root)
        for name in rest:
            value = self.project.member(value, name)
        # Megatron and pgcollection hand their names on through several modules.
        found = value.name.split(".") if isinstance(value, External) else [""]
        wanted = target.split(".")
        is_same = (found[0], found[-1]) == (wanted[0], wanted[-1])
        if not is_same and not (module.is_in_megatron and value and root == wanted[-1]):
            return False
        for binding in scope.lookup(root):
            statement = module.statement(binding.node)
            is_at_top = isinstance(module.parent(statement), ast.Module | ast.Try)
            if flow.precedes(module, statement, place) or (is_at_top and not binding.scope.parent):
                return True
        return False

    def _lazy_import(self, violation: Violation, place: ast.expr | ast.stmt) -> ast.stmt | None:
        """The statement with which a new import must stand, unless the top of the file will do."""
        module, node = self.module, violation.reference.node
        for binding in violation.scope.lookup(dotted(node).partition(".")[0], node)[:1]:
            statement = module.statement(binding.node)
            if not isinstance(statement, Import):
                break
            if module.parent(statement) is module.tree:
                return None
            if binding.scope is module.top or flow.precedes(module, statement, place):
                return statement if module.begins_line(statement) else flow.head(module, place)
        return flow.head(module, place) if self.back_ends.is_shared(module.top) else None

    def _add_type_checking(self) -> str | None:
        """Import the type for type checkers alone. Return the block to add, if there is none."""
        for block in self.module.tree.body:
            if isinstance(block, ast.If) and dotted(block.test).endswith("TYPE_CHECKING"):
                self._add_beside(block.body[0], _TYPE_IMPORT)
                return None
        if "TYPE_CHECKING" not in self.module.top.bindings:
            self._wanted[None].add("from typing import TYPE_CHECKING")
        return f"if TYPE_CHECKING:\n{self.editor.step}{_TYPE_IMPORT}"

    def _add_at_top(self, line: str) -> None:
        is_standard = _is_standard(line)
        others = [item for item in self._leading if not _is_from(item, "__future__")]
        peers = [item for item in others if _is_standard(ast.unparse(item)) == is_standard]
        if self._of_megatron and not is_standard:
            self._add_beside(self._of_megatron[0], line)
        elif peers:
            self._add_beside(peers[0], line)
        elif others and is_standard:
            self.editor.insert(self.module.line_start(others[0].lineno), f"{line}\n\n")
        else:
            self._insert_after_imports(line)

    def _add_beside(self, statement: ast.stmt, line: str) -> None:
        """In sorted order among the imports from this one on: those above may prepare for it."""
        module = self.module
        if not (isinstance(statement, Import) and module.begins_line(statement)):
            self.editor.before(statement, line, first=True)
            return
        block = flow.block_of(module, statement)
        anchor: ast.stmt = statement
        for following in block[block.index(statement) + 1 :]:
            is_adjacent = (
                isinstance(following, Import) and following.lineno <= last_line(anchor) + 1
            )
            if not is_adjacent or _order(ast.unparse(following)) > _order(line):
                break
            anchor = following
        if "E402" in module.comments_on(anchor):
            line += "  # noqa: E402"
        text = f"{module.indent(anchor.lineno)}{line}"
        if _order(line) < _order(ast.unparse(anchor)) and "megatron" not in line:
            self.editor.insert(module.line_start(anchor.lineno), f"{text}\n")
        else:
            self.editor.insert(self.editor.line_end(last_line(anchor)), f"\n{text}")

    def _insert_after_imports(self, text: str) -> None:
        module = self.module
        if self._leading:
            self.editor.insert(module.line_start(last_line(self._leading[-1]) + 1), f"\n{text}\n")
        else:
            first = module.tree.body[bool(docstring(module.tree))]
            gap = 1 + isinstance(first, Function | ast.ClassDef)
            self.editor.insert(module.line_start(first_line(first)), text + "\n" * (1 + gap))


def _is_from(statement: ast.stmt, package: str) -> bool:
    return ast.unparse(statement).split()[1].startswith(package)


def _is_standard(line: str) -> bool:
    return line.split()[1].partition(".")[0] in sys.stdlib_module_names


def _order(line: str) -> tuple[bool, bool, str]:
    kind, _, rest = line.partition(" ")
    return rest.startswith("."), kind == "from", rest.lower()

"""Add the imports that a rewrite needs where isort would, and drop those that it leaves unused."""

from __future__ import annotations

import ast
import itertools
import re
import sys
from collections import defaultdict

from pgcollection_migrate.analysis.import_order import is_first_import
from pgcollection_migrate.analysis.project import COLLECTION, RESOLVE, External, Project, Value
from pgcollection_migrate.analysis.reads import Read
from pgcollection_migrate.rewrite.editor import Editor
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import docstring, dotted
from pgcollection_migrate.syntax.scopes import Binding, Module, Scope
from pgcollection_migrate.syntax.source import first_line, last_line

_Import = ast.Import | ast.ImportFrom
_HELPER = f"from pgcollection import {RESOLVE}"
_TYPE_MODULE, _, _TYPE = COLLECTION.rpartition(".")
_TYPE_IMPORT = f"from {_TYPE_MODULE} import {_TYPE}"
_STANDARD, _THIRD_PARTY, _FIRST_PARTY = range(3)


class Imports:
    def __init__(self, editor: Editor, project: Project) -> None:
        self.editor = editor
        self.module = editor.module
        self.project = project
        self._wanted: set[str] = set()
        #: For each use of a new import, the function-level one that the old read came through.
        self._beside: dict[str, list[ast.stmt | None]] = defaultdict(list)
        self._dropped: list[ast.Name] = []
        self._is_annotating = False
        self._leading = self._leading_imports()
        self._is_in_megatron_core = "/megatron/core/" in self.module.path.as_posix()

    def helper(self, read: Read, *, at_top: bool = False) -> str:
        """The helper's name, for a call at the read or, ``at_top``, outside its blocks."""
        if not self._is_bound(RESOLVE, read):
            self._beside[_HELPER].append(self._local_import(read, at_top=at_top))
        return RESOLVE

    def _local_import(self, read: Read, *, at_top: bool = False) -> ast.stmt | None:
        bindings = self._imports_behind(read.node)
        statement = self.module.statement(bindings[0].node) if len(bindings) == 1 else None
        if not isinstance(statement, _Import) or not bindings[0].scope.is_function:
            return None
        if at_top and self.module.parent(statement) is not bindings[0].scope.node:
            return None
        return statement if flow.precedes(self.module, statement, read.node) else None

    def distributed(self, read: Read) -> str:
        """How ``torch.distributed`` is spelt here."""
        for name, meaning in (("dist", "torch.distributed"), ("torch", "torch")):
            meant = self.project.named(read.scope, name, read.node) == External(meaning)
            if meant and self._is_bound(name, read):
                return "dist" if name == "dist" else "torch.distributed"
        if not read.scope.lookup("torch"):
            self._beside["import torch"].append(self._local_import(read))
            return "torch.distributed"
        line = "import torch.distributed as torch_distributed"
        self._beside[line].append(self._local_import(read))
        return "torch_distributed"

    def annotation(self) -> str | None:
        """The optional collection's type, unless naming it would import Megatron any sooner."""
        bindings = self.module.top.bindings
        if _TYPE in bindings:
            if self.module.parent(bindings[_TYPE][0].node) not in self._leading:
                return None
        elif any(map(_is_of_megatron, self._leading)) and not self._is_in_megatron_core:
            self._wanted.add(_TYPE_IMPORT)
        else:
            return None
        self._is_annotating = True
        return f"Optional[{_TYPE}]" if "Optional" in bindings else f"{_TYPE} | None"

    def drop(self, read: Read) -> None:
        """Note that the read's text is gone."""
        if root := _root(read.node):
            self._dropped.append(root)

    def finish(self) -> None:
        # Where Megatron is imported only on use, it is optional, and so must the new imports be.
        local: dict[ast.stmt, list[str]] = defaultdict(list)
        for line in sorted(self._beside, key=_order):
            if None in self._beside[line]:
                self._wanted.add(line)
            else:
                statements = filter(None, self._beside[line])
                for statement in dict.fromkeys(self._paragraph(item)[0] for item in statements):
                    local[statement].append(line)
        unused = self._unused()
        for statement, lines in local.items():
            paragraph = self._paragraph(statement)
            is_gone = len(unused.get(statement, ())) == len(getattr(statement, "names", ()))
            if is_gone and len(paragraph) == 1:
                del unused[statement]
                self.editor.replace(statement, lines.pop())
            for line in lines:
                self._add_locally(line, paragraph)
        anchors = [self._add(line) for line in sorted(self._wanted, key=_order)]
        gone = [item for item, bindings in unused.items() if self._remove(item, bindings)]
        self._delete(gone, anchors)

    def _is_bound(self, name: str, read: Read) -> bool:
        module = self.module
        statements = (module.statement(item.node) for item in read.scope.lookup(name, read.node))
        return any(
            flow.precedes(module, statement, read.node)
            or module.parent(statement) is module.tree
            or isinstance(module.parent(statement), ast.Try)
            for statement in statements
        )

    def _imports_behind(self, node: ast.expr) -> list[Binding]:
        root = _root(node)
        bindings = self.module.scope_of(root).lookup(root.id, root) if root else []
        aliased = bindings[0].value if len(bindings) == 1 else None  # ``state = mpu``
        earlier = aliased and self.module.end(aliased) < self.module.start(node)
        return self._imports_behind(aliased) if aliased and earlier else bindings

    def _leading_imports(self) -> list[ast.stmt]:
        """The top-level imports that come before the first definition."""
        head = itertools.takewhile(
            lambda item: (
                not isinstance(item, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            ),
            self.module.tree.body,
        )
        return [item for item in head if isinstance(item, _Import)]

    def _section(self, statement: ast.stmt) -> int:
        top = _module_name(statement).partition(".")[0]
        if top in sys.stdlib_module_names:
            return _STANDARD
        own = isinstance(statement, ast.ImportFrom) and self.project.origin(self.module, statement)
        if not top or (own and not isinstance(own, External)):
            return _FIRST_PARTY
        inside = top == "megatron" and self._is_in_megatron_core
        return _FIRST_PARTY if inside else _THIRD_PARTY

    def _paragraph(self, statement: ast.stmt) -> list[ast.stmt]:
        """The imports that stand with this one on adjacent lines."""
        module, found = self.module, [statement]
        block = flow.block_of(module, statement)
        index = block.index(statement)
        for side in (block[:index][::-1], block[index + 1 :]):
            for near, far in itertools.pairwise([statement, *side]):
                adjacent = 1 in (far.lineno - last_line(near), near.lineno - last_line(far))
                if not (adjacent and isinstance(far, _Import)):
                    break
                found.append(far)
        return sorted(found, key=module.start)

    def _add_locally(self, line: str, paragraph: list[ast.stmt]) -> None:
        editor, module = self.editor, self.module
        earlier = [item for item in paragraph if _order(module.text(item)) < _order(line)]
        if not earlier:
            editor.before(paragraph[0], line)
        elif len(paragraph) == 1:
            editor.after(earlier[-1], line)
        else:  # At the next line's start, since the line above may be deleted.
            offset = module.line_start(last_line(earlier[-1]) + 1)
            editor.insert(offset, f"{module.indent(earlier[-1].lineno)}{line}\n")

    def _add(self, line: str) -> ast.stmt | None:
        """Insert an import, and return the one in whose paragraph it stands."""
        editor, module = self.editor, self.module
        sections, run = defaultdict(list), self._run(line)
        for statement in run:
            sections[self._section(statement)].append(statement)
        peers = run if line == _TYPE_IMPORT else sections[_THIRD_PARTY]
        together = sorted(self._wanted - {_TYPE_IMPORT}, key=_order)
        first, last = [line] == together[:1], [line] == together[-1:]
        if any(re.search(r"# noqa:.*\bE402", module.line(item.lineno)) for item in run):
            line += "  # noqa: E402"
        if peers:
            pairs = itertools.pairwise(peers)  # Later paragraphs are sections of the project's own.
            breaks = (b for a, b in pairs if not module.line(last_line(a) + 1).strip())
            peers = peers[: peers.index(end) if (end := next(breaks, None)) else None]
            earlier = [item for item in peers if _order(module.text(item)) < _order(line)]
            if earlier:
                editor.insert(module.line_start(last_line(earlier[-1]) + 1), f"{line}\n")
                return earlier[-1]
            editor.insert(module.line_start(peers[0].lineno), f"{line}\n")
            return peers[0]
        if sections[_STANDARD]:
            editor.after(sections[_STANDARD][-1], "\n" * first + line)
        elif sections[_FIRST_PARTY]:
            editor.insert(
                module.line_start(sections[_FIRST_PARTY][0].lineno), line + "\n" * (1 + last)
            )
        else:
            body = module.tree.body[bool(docstring(module.tree)) :]
            gap = 1 + isinstance(body[0], ast.FunctionDef | ast.ClassDef)
            editor.insert(module.line_start(first_line(body[0])), line + "\n" * (1 + gap * last))
        return None

    def _run(self, line: str) -> list[ast.stmt]:
        """The first unbroken run of imports that is not only of the standard library.

        The type's starts at Megatron's first import, since the code above may prepare for that.
        """
        body = self.module.tree.body
        runs = [
            list(run)
            for leading, run in itertools.groupby(body, key=self._leading.__contains__)
            if leading
        ]
        if line == _TYPE_IMPORT:
            start = next(filter(_is_of_megatron, self._leading))
            return next(run[run.index(start) :] for run in runs if start in run)
        mixed = (run for run in runs if any(self._section(item) != _STANDARD for item in run))
        return next(mixed, runs[0] if runs else [])

    def _unused(self) -> dict[ast.stmt, list[Binding]]:
        """The bindings that only dropped reads used, by statement."""
        module = self.module
        unused: dict[ast.stmt, list[Binding]] = defaultdict(list)
        for name in self._dropped:  # An alias that goes takes its own use with it.
            for binding in module.scope_of(name).lookup(name.id, name):
                statement = module.statement(binding.node)
                if binding in unused.get(statement, ()) or self._is_used(name.id, binding):
                    continue
                if isinstance(binding.node, ast.alias):
                    unused[statement].append(binding)
                elif (
                    binding.scope.is_function
                    and isinstance(statement, ast.Assign)
                    and statement.targets == [binding.node]
                    and dotted(statement.value)
                ):
                    unused[statement].append(binding)
                    self._dropped += filter(None, [_root(statement.value)])
        return unused

    def _is_used(self, name: str, binding: Binding) -> bool:
        module, dropped = self.module, set(self._dropped)
        for use in module.uses(name):
            live = isinstance(use.ctx, ast.Load) and use not in dropped
            if live and binding in module.scope_of(use).lookup(name, use):
                return True
        if binding.scope.parent:
            return False
        if name == _TYPE and self._is_annotating:
            return True
        if re.search(r"noqa(:.*F401|\s*$)", module.line(module.statement(binding.node).lineno)):
            return True
        exported = module.path.stem == "__init__" or re.search(
            rf"""["'](Optional\[)?{name}(]| \| None)?["']|\b{name} as {name}\b""".encode(),
            module.data,
        )
        return bool(exported) or self._is_imported_elsewhere(name)

    def _is_imported_elsewhere(self, name: str) -> bool:
        own = self.module.path.with_suffix("")
        for other in self.project.mentioning(own.name.encode()):
            if other is not self.module and other.mentions(name) and self.project.parses(other):
                nodes = other.walk(other.tree, other.lines_with([name.encode(), own.name.encode()]))
                if any(self._taken_from(other, node, name) == own for node in nodes):
                    return True
        return False

    def _taken_from(self, module: Module, node: ast.AST, name: str) -> Value:
        if isinstance(node, ast.ImportFrom) and {name, "*"} & {item.name for item in node.names}:
            return self.project.origin(module, node)
        if isinstance(node, ast.Attribute) and node.attr == name:
            return self.project.resolve(module, node.value)
        return None

    def _remove(self, statement: ast.stmt, bindings: list[Binding]) -> bool:
        """Take names out of a statement. Tell whether all of its lines should go instead."""
        module, editor = self.module, self.editor
        aliases: list[ast.alias] = getattr(statement, "names", [])
        gone = {binding.node for binding in bindings}
        kept = [alias for alias in aliases if alias not in gone]
        last = last_line(statement)
        scope = bindings[0].scope
        sets_order = not scope.parent and is_first_import(self.project, module, statement)
        if kept and not sets_order:
            self._remove_aliases(aliases, kept)
        elif sets_order or _may_be_probe(scope, statement):
            if "noqa" not in module.line(statement.lineno):
                editor.insert(editor.line_end(statement.lineno), "  # noqa: F401")
        elif not module.begins_line(statement) or ";" in module.line(last).partition("#")[0]:
            editor.replace(statement, "pass")
        else:
            return True
        return False

    def _remove_aliases(self, aliases: list[ast.alias], kept: list[ast.alias]) -> None:
        module, editor = self.module, self.editor
        lines = [alias.lineno for alias in aliases]
        if len(set(lines)) == len(lines) and all(map(module.begins_line, aliases)):
            for alias in aliases:
                if alias not in kept:
                    after = re.sub(
                        r"^\s*,?\s*",
                        "",
                        module.slice(module.end(alias), editor.line_end(alias.lineno)),
                    )
                    if after and not after.startswith("#"):
                        editor.splice(module.start(alias), editor.line_end(alias.lineno), after)
                    else:
                        editor.delete_lines(alias.lineno, alias.lineno)
            return
        tail = aliases.index(kept[-1]) + 1
        for alias, following in itertools.pairwise(aliases[:tail]):
            if alias not in kept:
                editor.splice(module.start(alias), module.start(following), "")
        if aliases[tail:]:
            editor.splice(module.end(kept[-1]), module.end(aliases[-1]), "")

    def _delete(self, statements: list[ast.stmt], anchors: list[ast.stmt | None]) -> None:
        """Delete whole statements, and the blank line of a paragraph that they leave empty."""
        module, editor = self.module, self.editor
        for statement in statements:
            first, last = statement.lineno, last_line(statement)
            above = module.line(first - 1).strip() if first > 1 else ""
            alone = not module.line(last + 1).strip() and (
                not above or above.endswith((":", '"""'))
            )
            if alone and statement not in anchors:
                first, last = (first - 1, last) if first > 1 and not above else (first, last + 1)
            editor.delete_lines(first, last)


def _may_be_probe(scope: Scope, statement: ast.stmt) -> bool:
    """An import under ``try`` may be how the code learns whether Megatron is there."""
    module = scope.module
    in_try = isinstance(module.parent(statement), ast.Try | ast.ExceptHandler)
    return isinstance(statement, _Import) and (in_try or len(flow.block_of(module, statement)) == 1)


def _root(node: ast.expr) -> ast.Name | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node if isinstance(node, ast.Name) else None


def _module_name(statement: ast.stmt) -> str:
    if isinstance(statement, ast.ImportFrom):
        return "" if statement.level else statement.module or ""
    return statement.names[0].name if isinstance(statement, ast.Import) else ""


def _is_of_megatron(statement: ast.stmt) -> bool:
    return _module_name(statement).startswith("megatron.core")


def _order(line: str) -> tuple[bool, str]:
    kind, name = line.split()[:2]
    return kind == "from", name.lower()

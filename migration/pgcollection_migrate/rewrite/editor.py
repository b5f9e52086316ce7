"""Collect text edits to one file, in the file's own indentation and line endings."""

import ast
import re
import textwrap
from collections import defaultdict

from pgcollection_migrate.errors import FileError
from pgcollection_migrate.search import memoized
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.scopes import Module, Scope
from pgcollection_migrate.syntax.tree import Placed, first_line, last_line


class Editor:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._edits: list[tuple[int, int, str]] = []
        #: The arguments to add to each call.
        self.arguments: dict[ast.Call, list[str]] = defaultdict(list)
        self._preludes: dict[ast.stmt, list[str]] = defaultdict(list)
        line_ending = re.search(rb"\r\n|\r|\n", module.data)
        self._newline = line_ending[0].decode() if line_ending else "\n"
        #: One level of indentation.
        self.step = "\t" if b"\n\t" in module.data else "    "

    def splice(self, start: int, end: int, text: str) -> None:
        self._edits.append((start, end, re.sub(r"\r\n|\r|\n", self._newline, text)))

    def insert(self, offset: int, text: str) -> None:
        self.splice(offset, offset, text)

    def replace(self, node: Placed, text: str) -> None:
        """Comments within the node move above its statement."""
        module = self.module
        for line in range(node.lineno, last_line(node)):
            if (comment := module.comments.get(line, "")) not in text:
                self.before(flow.head(node), comment)
        self.splice(module.start(node), module.end(node), text)

    def line_end(self, line: int) -> int:
        return self.module.line_start(line) + len(self.module.line(line).encode())

    def before(self, statement: ast.stmt, text: str, *, first: bool = False) -> None:
        """Put lines ahead of a statement, and of the comments that introduce it."""
        texts = self._preludes[statement]
        texts.insert(0 if first else len(texts), text)

    def after(self, statement: ast.stmt, text: str) -> None:
        module, end = self.module, self.line_end(last_line(statement))
        if self._code(module.end(statement), end).strip():
            end = module.end(statement)
        self.insert(end, f"\n{textwrap.indent(text, self._open(flow.block_of(statement)[0]))}")

    @memoized
    def _open(self, first: ast.stmt) -> str:
        """A block's indentation. One on its header's line, as in ``if x: y``, moves below it."""
        start, indent = self.module.start(first), self.module.indent(first.lineno)
        if not self.module.begins_line(first):
            indent += self.step
            self.splice(self.module.data.rindex(b":", 0, start) + 1, start, f"\n{indent}")
        return indent

    def _place_arguments(self, call: ast.Call, texts: list[str]) -> None:
        module, text = self.module, ", ".join(texts)
        items: list[Placed] = [*call.args, *call.keywords]
        close = module.end(call) - 1
        last = max(items, key=module.end, default=None)
        if isinstance(last, ast.GeneratorExp) and module.end(last) > close:
            self.insert(module.start(last), "(")  # It had borrowed the call's parentheses.
            self.insert(close, f"), {text}")
        elif last is None:
            self.insert(close, text)
        elif isinstance(last, ast.keyword) and last.arg is None:
            self._insert_item(module.start(last), texts)
        else:
            self._append_items(items, module.end(last), close, texts)

    def append_results(self, statement: ast.Return, texts: list[str]) -> None:
        """Make a ``return`` give these values too."""
        module, value = self.module, statement.value
        if isinstance(value, ast.Tuple):
            last, close = module.end(value.elts[-1]), module.end(value)
            # Parentheses that are the tuple's own close after its last element's have.
            opened = self._code(module.start(value), module.start(value.elts[0])).count(b"(")
            closed = self._code(module.end(value.elts[0]), close).partition(b",")[0].count(b")")
            self._append_items([*value.elts], last, close - (opened > closed), texts)
        else:
            self.insert(module.end(statement), "".join(f", {text}" for text in texts))

    def append_parameters(self, function: Scope, texts: list[str]) -> None:
        """Add parameters at the end, but before ``**kwargs``."""
        module = self.module
        if kwargs := function.node.args.kwarg:
            self._insert_item(module.data.rindex(b"**", 0, module.start(kwargs)), texts)
            return
        items: list[Placed] = [*function.parameters.values()]
        ends = map(module.end, [*items, *function.defaults.values()])
        start = max(ends, default=module.data.index(b"(", module.start(function.node)))
        tail = self._code(start, module.start(function.node.body[0]))
        close = start + re.split(rb"->|:", tail)[0].rindex(b")")
        if items:
            self._append_items(items, start, close, texts)
        else:
            self.insert(close, ", ".join(texts))

    def _insert_item(self, offset: int, texts: list[str]) -> None:
        line = self.module.line_of(offset)
        indent = self.module.indent(line)
        has_own_line = self.module.line_start(line) + len(indent) == offset
        separator = f",\n{indent}" if has_own_line else ", "
        self.insert(offset, separator.join(texts) + separator)

    def _append_items(self, items: list[Placed], start: int, close: int, texts: list[str]) -> None:
        module = self.module
        tail = self._code(start, close).rstrip()
        end, has_comma = start + len(tail), tail.endswith(b",")
        lines = [item.lineno for item in items]
        one_a_line = len(set(lines)) == len(lines) and (has_comma or len(lines) > 1)
        if one_a_line and module.line_of(end) < module.line_of(close):
            indent = module.indent(max(lines))
            added = ",".join(f"\n{indent}{text}" for text in texts)
            self.insert(end, "" if has_comma else ",")
            self.insert(self.line_end(module.line_of(end)), added + "," * has_comma)
        else:
            self.insert(end - has_comma, "".join(f", {text}" for text in texts))

    def _code(self, start: int, end: int) -> bytes:
        """A stretch that holds no string, with its comments blanked."""
        text = self.module.data[start:end]
        return re.sub(rb"#[^\r\n]*", lambda comment: b" " * len(comment[0]), text)

    def result(self) -> bytes:
        for call, texts in self.arguments.items():
            self._place_arguments(call, texts)
        for statement, texts in self._preludes.items():
            self._place_prelude(statement, texts)
        data, pieces, done = self.module.data, [], 0
        for start, end, text in sorted(self._edits, key=lambda edit: edit[:2]):
            if start < done:
                message = "two rewrites overlap here; split the statement"
                raise FileError(self.module.path, message, *self.module.place(start))
            pieces += [data[done:start], text.encode()]
            done = end
        return b"".join([*pieces, data[done:]])

    def _place_prelude(self, statement: ast.stmt, texts: list[str]) -> None:
        module, block = self.module, flow.block_of(statement)
        start, indent = module.start(statement), self._open(block[0])
        lines = textwrap.indent("\n".join(texts) + "\n", indent)
        if module.begins_line(statement):
            line, index = first_line(statement), block.index(statement)
            floor = last_line(block[index - 1]) if index else 0
            while line - 1 > floor and module.line(line - 1).startswith(f"{indent}#"):
                line -= 1
            self.insert(module.line_start(line), lines)
        elif statement is block[0]:
            self.insert(start, lines.lstrip() + indent)
        else:
            self.splice(module.data.rindex(b";", 0, start), start, f"\n{lines}{indent}")

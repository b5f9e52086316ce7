"""One Python file: its bytes, its tree, and the way between the two."""

import ast
import bisect
import io
import itertools
import shutil
import tokenize
import warnings
from functools import cached_property
from pathlib import Path
from typing import Self

from pgcollection_migrate.errors import FileError
from pgcollection_migrate.syntax.tree import Placed, last_line

MAX_BYTES = 2 * 1024 * 1024
_WORDS_ONLY = bytes(c if c > 127 or chr(c).isalnum() or c == ord("_") else 32 for c in range(256))


class SourceFile:
    """A file's content. Offsets count bytes of its UTF-8 form, as ``ast`` columns do."""

    def __init__(self, path: Path, data: bytes, encoding: str = "utf-8") -> None:
        self.path = path
        self.data = data
        self.encoding = encoding

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise FileError(path, f"cannot be read: {error.strerror}") from None
        if len(raw) > MAX_BYTES:
            raise FileError(path, f"is larger than the limit of {MAX_BYTES >> 20} MiB; exclude it")
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(raw).readline)
            return cls(path, raw.decode(encoding).encode(), encoding)
        except (SyntaxError, UnicodeError, LookupError) as error:
            line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
            remedy = "save it as UTF-8, or declare its encoding"
            raise FileError(path, f"cannot be decoded ({error}); {remedy}", line) from None

    def write(self) -> None:
        """A reader sees the old content or the new, and never a part."""
        target = self.path.resolve()  # A symbolic link stays one.
        # The name is the same on each run, so that the next one takes over what a killed run left.
        draft = target.with_name(f".{target.name}.pgcollection.tmp")
        try:
            draft.write_bytes(self.encoded())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        except OSError as error:
            raise FileError(self.path, f"cannot be written: {error.strerror}") from None
        finally:
            draft.unlink(missing_ok=True)

    def encoded(self) -> bytes:
        """The content as it is stored, with its BOM if it had one."""
        return self.data.decode().encode(self.encoding)

    @cached_property
    def tree(self) -> ast.Module:
        return self._parse()

    def check_syntax(self, *, keep: bool) -> None:
        """Raise unless it parses. All of a project's trees would take gigabytes to keep."""
        if "tree" not in vars(self):
            tree = self._parse()
            if keep:
                self.tree = tree

    def _parse(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):  # the user's invalid escapes
                return ast.parse(self.data.decode())
        except SyntaxError as error:
            place = error.lineno or 1, error.offset or 1
            raise FileError(self.path, f"does not parse: {error.msg}", *place) from None
        except ValueError as error:  # A null byte, before Python 3.11.4.
            raise FileError(self.path, f"does not parse: {error}") from None
        except (RecursionError, MemoryError):
            raise FileError(self.path, "is nested past the limit of Python's parser") from None

    @cached_property
    def words(self) -> frozenset[str]:
        """Every word of the text. Asking this is far cheaper than parsing."""
        return frozenset(self.data.translate(_WORDS_ONLY).decode().split())

    @cached_property
    def comments(self) -> dict[int, str]:
        """The comment on each line that has one."""
        tokens = tokenize.generate_tokens(io.StringIO(self.data.decode(), newline=None).readline)
        return {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.data.splitlines(keepends=True)))]

    def line_start(self, line: int) -> int:
        return self._line_starts[min(line, len(self._line_starts)) - 1]

    def line_of(self, offset: int) -> int:
        return min(bisect.bisect_right(self._line_starts, offset), len(self._line_starts) - 1)

    def line(self, line: int) -> str:
        return self.data[self.line_start(line) : self.line_start(line + 1)].decode().rstrip("\r\n")

    def indent(self, line: int) -> str:
        text = self.line(line)
        return text[: len(text) - len(text.lstrip())]

    def start(self, node: Placed) -> int:
        return self.line_start(node.lineno) + node.col_offset

    def end(self, node: Placed) -> int:
        return self.line_start(last_line(node)) + (node.end_col_offset or 0)

    def text(self, node: Placed) -> str:
        return self.data[self.start(node) : self.end(node)].decode(errors="replace")

    def place(self, offset: int) -> tuple[int, int]:
        """The line and the column, in characters, both counted from 1."""
        line = self.line_of(offset)
        return line, len(self.data[self.line_start(line) : offset].decode(errors="replace")) + 1

    def begins_line(self, node: Placed) -> bool:
        above = node.lineno - 1
        continued = above > 0 and self.line(above).endswith("\\") and above not in self.comments
        return len(self.indent(node.lineno)) == node.col_offset and not continued

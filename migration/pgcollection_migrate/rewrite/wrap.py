"""Break the lines that a rewrite made too long, as black would. No other line is touched."""

from __future__ import annotations

import re
from collections.abc import Iterator

_STRING = (
    r'"""(?:[^"\\]|\\.|"(?!""))*+"""'
    r"|'''(?:[^'\\]|\\.|'(?!''))*+'''"
    r'|"(?:[^"\\\n]|\\.)*+"'
    r"|'(?:[^'\\\n]|\\.)*+'"
)
_OPAQUE = re.compile(rf"{_STRING}|#[^\r\n]*", re.DOTALL)
_CLOSES = re.compile(r"\s*\)")
_LINES = re.compile(r"([^\r\n]*)(\r\n|\r|\n|\Z)")
#: Where a line may break inside brackets, loosest first. The break replaces the matched space.
_DELIMITERS = [
    re.compile(pattern)
    for pattern in (
        r" (?=for )",
        r"(?<=,) ",
        r" (?=(?:if|else) )",
        r" (?=or )",
        r" (?=and )",
    )
]
_STATEMENT = re.compile(r"((?:return|if|elif|while) |[\w.\[\]\"', ]+ [-+*/]*= )(.*?)(:?)")


def wrap(text: str, original: str, limit: int, step: str) -> str:
    old = set(original.splitlines())
    masked = _OPAQUE.sub(_mask, text)
    pieces, depth, counted = [], 0, 0
    newline = next((end for _, end in _LINES.findall(text[:4096]) if end), "\n")
    for match in _LINES.finditer(text):
        line, (start, end) = match[1], match.span(1)
        if len(line) > limit and line not in old and not _is_joined(masked, start, end):
            shape = masked[start:end]
            depth += _balance(masked[counted:start])
            counted = start
            width = len(shape.partition("#")[0].rstrip())
            indent = line[: len(line) - len(line.lstrip())]
            code = _Code(line[len(indent) : width], shape[len(indent) : width])
            if depth and len(indent + code.text) > limit and _CLOSES.match(masked, end):
                code = code.with_trailing_comma()
            lines = _Splitter(limit, step).lines(code, indent, depth > 0)
            line = newline.join(lines) + line[width:]
        pieces += [line, match[2]]
    return "".join(pieces)


def comments(code: str) -> list[str]:
    return [text for text in _OPAQUE.findall(code) if text[0] == "#"]


def _mask(match: re.Match[str]) -> str:
    """Blank a string or a comment. NULs mark a string of several lines, which must not break."""
    text = match[0]
    return "#" * len(text) if text[0] == "#" else ("\0" if "\n" in text else "_") * len(text)


def _is_joined(masked: str, start: int, end: int) -> bool:
    """Whether a line is part of a string of several lines, or tied to another by a backslash."""
    return "\0" in masked[start : end + 1] or "\\" in masked[max(start - 3, 0) : end]


def _balance(shape: str) -> int:
    return sum(map(shape.count, "([{")) - sum(map(shape.count, ")]}"))


class _Code:
    """A piece of a line, beside the same piece with its strings blanked."""

    def __init__(self, text: str, shape: str) -> None:
        self.text, self.shape = text, shape

    def __getitem__(self, part: slice) -> _Code:
        return _Code(self.text[part], self.shape[part])

    def with_trailing_comma(self) -> _Code:
        """For a list of items that is about to be broken into one a line."""
        parts = self.parts()
        comma = "," * (parts[0].text.endswith(",") and not self.text.endswith(","))
        return _Code(self.text + comma, self.shape + comma)

    def pairs(self) -> Iterator[tuple[int, int]]:
        """The outermost brackets that open and close within it."""
        opened: list[int] = []
        for index, character in enumerate(self.shape):
            if character in "([{":
                opened.append(index)
            elif character in ")]}" and opened:
                start = opened.pop()
                if not opened:
                    yield start, index

    def outline(self) -> str:
        """Its shape with the content of brackets blanked too."""
        shape = self.shape
        for start, end in self.pairs():
            shape = shape[:start] + "_" * (end + 1 - start) + shape[end + 1 :]
        return shape

    def parts(self) -> list[_Code]:
        """The pieces between its loosest delimiters."""
        outline = self.outline()
        for delimiter in _DELIMITERS:
            cuts = [match.start() for match in delimiter.finditer(outline)]
            if cuts and not re.search(r"[][(){}]|\blambda\b", outline[: cuts[-1]]):
                bounds = zip([-1, *cuts], [*cuts, None], strict=True)
                return [self[start + 1 : end] for start, end in bounds]
        return [self]


class _Splitter:
    def __init__(self, limit: int, step: str) -> None:
        self.limit, self.step = limit, step

    def lines(self, code: _Code, indent: str, in_brackets: bool) -> list[str]:
        if len(indent + code.text) <= self.limit:
            return [indent + code.text]
        if in_brackets:
            parts = code.parts()
            named = re.fullmatch(r"(\w+=|_+: )(.*?)(,?)", code.shape)
            if named and len(parts) > 1 and not parts[0].text.endswith(","):
                return self._parenthesised(code, named, indent)
            if len(parts) > 1:
                return [line for part in parts for line in self.lines(part, indent, True)]
        elif statement := _STATEMENT.fullmatch(code.shape):
            value = code[statement.start(2) : statement.end(2)]
            ends_in_call = len(value.parts()) == 2 and value.text.endswith("])")
            whole = not re.search(r"[][(){};]|: ", value.outline())
            if whole and len(value.parts()) > 1 and not ends_in_call:
                return self._parenthesised(code, statement, indent)
        return self._opened(code, indent)

    def _parenthesised(self, code: _Code, match: re.Match[str], indent: str) -> list[str]:
        value, inner = code[match.start(2) : match.end(2)], indent + self.step
        fits = len(inner + value.text) <= self.limit
        body = self.lines(value if fits else value.with_trailing_comma(), inner, True)
        return [f"{indent}{code.text[: match.end(1)]}(", *body, f"{indent}){match[3]}"]

    def _opened(self, code: _Code, indent: str) -> list[str]:
        pairs = [(start, end) for start, end in code.pairs() if end > start + 1]
        if not pairs:
            return [indent + code.text]
        is_signature = code.text.startswith(("def ", "async def "))
        start, end = pairs[0] if is_signature else max(pairs, key=lambda pair: pair[1] - pair[0])
        body, inner = code[start + 1 : end], indent + self.step
        if len(inner + body.text) > self.limit:
            body = body.with_trailing_comma()
        head, tail = code[: start + 1], code[end:]
        return [indent + head.text, *self.lines(body, inner, True), indent + tail.text]

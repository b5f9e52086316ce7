"""Violations as text, JSON or GitHub annotations."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from pgcollection_migrate.errors import FileError
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.base import Violation


@dataclasses.dataclass(frozen=True)
class Diagnostic:
    """A violation as it is reported. These fields are the keys of the JSON."""

    path: str
    line: int
    column: int
    code: str
    #: The accessor that is read, or the callee that gets no group.
    accessor: str
    scope: str
    field: str | None
    message: str
    guarded: bool
    #: Whether ``fix`` would rewrite it, given the same assumptions; if not, why not.
    fixable: bool
    reason: str | None
    #: The assumption that would lift that reason.
    assumption: str | None
    #: "error", "note", or "warning" for a kind of finding that is newer than the allowlist.
    severity: str


def diagnostic(violation: Violation, reason: Reason | None, severity: str) -> Diagnostic:
    line, column = violation.place
    return Diagnostic(
        path=shown(violation.module.path),
        line=line,
        column=column,
        code=violation.rule.code,
        accessor=violation.name,
        scope=violation.scope.qualname,
        field=violation.field,
        message=violation.rule.message(violation),
        guarded=violation.guarded,
        fixable=reason is None,
        reason=reason.label if reason else None,
        assumption=reason.assumption.value if reason and reason.assumption else None,
        severity=severity,
    )


def shown(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def as_text(item: Diagnostic) -> str:
    marks = "[*] " * item.fixable + "(guarded) " * item.guarded
    if item.severity != "error":
        marks += f"({item.severity}) "
    return f"{printable(item.path)}:{item.line}:{item.column}: {item.code} {marks}{item.message}"


def as_annotation(item: Diagnostic) -> str:
    level = "notice" if item.severity == "note" else item.severity
    return annotation(level, item.code, item.path, item.line, item.column, item.message)


def as_json(items: Iterable[object]) -> str:
    return json.dumps(list(items), indent=2, default=vars)


def annotation(level: str, title: str, path: str, line: int, column: int, text: str) -> str:
    """A workflow command for GitHub Actions."""
    place = f"file={_escaped(path, ':,')},line={line},col={column}"
    return f"::{level} title=pgcollection ({title}),{place}::{_escaped(text)}"


def _escaped(text: str, also: str = "") -> str:
    return re.sub(f"[%\r\n{also}]", lambda match: f"%{ord(match[0]):02X}", text)


def statistics(diagnostics: Sequence[Diagnostic]) -> list[dict[str, object]]:
    """For each accessor, how many reads are unguarded, guarded and fixable."""
    total = Counter((item.code, item.accessor) for item in diagnostics)
    guarded = Counter((item.code, item.accessor) for item in diagnostics if item.guarded)
    fixable = Counter((item.code, item.accessor) for item in diagnostics if item.fixable)
    return [
        {
            "code": key[0],
            "accessor": key[1],
            "unguarded": number - guarded[key],
            "guarded": guarded[key],
            "fixable": fixable[key],
        }
        for key, number in sorted(total.items(), key=lambda pair: (-pair[1], pair[0]))
    ]


def error_line(error: FileError) -> str:
    return f"{printable(shown(error.path))}:{error.line}:{error.column}: error: {error}"


def printable(text: str) -> str:
    """A file's name stays on its line, and sends the terminal no commands."""
    return text if text.isprintable() else ascii(text)[1:-1]

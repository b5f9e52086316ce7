"""Findings as text, JSON or GitHub annotations."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from pgcollection.accessors import ACCESSORS, Reads
from pgcollection_migrate.analysis.reads import Read
from pgcollection_migrate.analysis.rules import Rule
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.translate import Translation, translate


@dataclasses.dataclass(frozen=True)
class Finding:
    """A read as it is reported. These fields are the keys of the JSON."""

    path: str
    line: int
    column: int
    code: str
    accessor: str
    scope: str
    field: str | None
    message: str
    guarded: bool
    #: Whether ``fix`` would rewrite it, given the same ``--unsafe-fixes``; if not, why not.
    fixable: bool
    reason: str | None


def finding(read: Read, reason: str | None) -> Finding:
    line, column = read.place
    return Finding(
        path=shown(read.module.path),
        line=line,
        column=column,
        code=read.rule.value,
        accessor=read.accessor,
        scope=read.scope.qualname,
        field=read.field,
        message=message(read),
        guarded=read.guarded,
        fixable=reason is None,
        reason=reason,
    )


def message(read: Read) -> str:
    if read.rule is Rule.FALLBACK:
        return f"`{read.accessor}` falls back to the global grid; use `require_process_groups`"
    translation = translate(read)
    if isinstance(translation, Translation):
        remedy = f"use `{translation.on(f'pg_collection.{read.field}')}`"
    elif read.field:
        kind = ACCESSORS[read.accessor].reads if read.accessor in ACCESSORS else Reads.GROUP
        remedy = f"{'use' if kind is Reads.GROUP else 'ask'} `pg_collection.{read.field}`"
    elif read.rule is Rule.NO_FIELD:
        remedy = "no field holds this, so pass the value in"
    else:
        remedy = "take a `pg_collection` from the caller"
    return f"`{read.accessor}` reaches the global grid; {remedy}"


def shown(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def as_text(findings: Iterable[Finding]) -> Iterable[str]:
    for item in findings:
        marks = "[*] " * item.fixable + "(guarded) " * item.guarded
        yield f"{printable(item.path)}:{item.line}:{item.column}: {item.code} {marks}{item.message}"


def as_json(items: Iterable[object]) -> str:
    return json.dumps(list(items), indent=2, default=vars)


def annotation(level: str, title: str, path: str, line: int, column: int, text: str) -> str:
    """A workflow command for GitHub Actions."""
    place = f"file={_escaped(path, ':,')},line={line},col={column}"
    return f"::{level} title=pgcollection ({title}),{place}::{_escaped(text)}"


def _escaped(text: str, also: str = "") -> str:
    return re.sub(f"[%\r\n{also}]", lambda match: f"%{ord(match[0]):02X}", text)


def statistics(findings: Sequence[Finding]) -> list[dict[str, object]]:
    """For each accessor, how many reads are unguarded, guarded and fixable."""
    total = Counter((item.code, item.accessor) for item in findings)
    guarded = Counter((item.code, item.accessor) for item in findings if item.guarded)
    fixable = Counter((item.code, item.accessor) for item in findings if item.fixable)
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

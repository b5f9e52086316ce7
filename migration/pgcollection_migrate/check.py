"""``check``: report the violations that the allowlist does not cover."""

import argparse
import json
import os
import re
import sys
from collections import Counter
from typing import Any

from pgcollection_migrate.allowlist import Allowlist
from pgcollection_migrate.discovery import Workspace
from pgcollection_migrate.errors import UsageError, printable, relative
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.planning.sites import Sites
from pgcollection_migrate.reasons import NEVER_PASSED, Reason
from pgcollection_migrate.rules.base import Codebase, Violation
from pgcollection_migrate.scanner import scan
from pgcollection_migrate.summary import count

#: A violation as it is reported, under the keys of the JSON.
_Finding = dict[str, Any]


def check(workspace: Workspace, options: argparse.Namespace) -> bool:
    """Print the report. Tell whether the project passes."""
    settings, form = workspace.settings, options.output_format
    if options.allowlist and not options.update_allowlist and not os.path.exists(options.allowlist):
        raise UsageError(f"{options.allowlist} does not exist; create it with --update-allowlist")
    codebase = Codebase(workspace.project, settings.releases, settings.ignore)
    in_project = scan(codebase)
    violations = [item for item in in_project if item.module.path in workspace.targets]
    workspace.check_syntax()
    allowlist = Allowlist(settings.root / settings.allowlist, workspace)
    if options.update_allowlist:
        allowlist.update(violations, in_project)
    new = allowlist.uncovered(violations)
    warnings = {item for item in new if item.since > allowlist.version}
    failing = (new - warnings) | {item for item in violations if item.guarded and settings.strict}

    # Guarded reads are data to a program, and noise to someone who asked what fails.
    with_guarded = form == "json" or options.statistics or settings.strict
    listed = [v for v in violations if v in new or v.rule.is_note or (v.guarded and with_guarded)]
    left = ProjectPlan(Sites(codebase, in_project), settings.assumed).left if listed else {}
    findings = [_finding(item, left.get(item), item in warnings) for item in listed]
    rows = _statistics(findings) if options.statistics else findings
    if form == "json":
        print(json.dumps(rows, indent=2))
    elif options.statistics:
        from tabulate import tabulate  # Slow to import, and rarely needed.

        print(tabulate(rows, headers="keys"))
    else:
        for item in findings:
            print(_as_line(item, form))
    stale, path = allowlist.stale(violations), relative(allowlist.path)
    for text in stale:
        if form == "github":
            print(_annotation("error", "stale", path, 1, 1, text))
        else:
            print(f"{path}: {text}", file=sys.stderr if form == "json" else sys.stdout)
    if form == "text":
        _print_totals(violations, new, len(warnings), sum(item["fixable"] for item in findings))
    return not failing and not stale


def _finding(violation: Violation, reason: Reason | None, is_warning: bool) -> _Finding:
    severity = "warning" if is_warning else "error"
    if violation.rule.is_note:
        severity, reason = "note", NEVER_PASSED
    return {
        "path": relative(violation.module.path),
        "line": violation.place[0],
        "column": violation.place[1],
        "code": violation.rule.code,
        "accessor": violation.name,
        "scope": violation.scope.qualname,
        "field": violation.field,
        "message": violation.rule.message(violation),
        "guarded": violation.guarded,
        "fixable": reason is None,
        "reason": reason and reason.label,
        "assumption": reason and reason.assumption,
        "severity": severity,
    }


def _as_line(item: _Finding, form: str) -> str:
    path, line, column, severity = item["path"], item["line"], item["column"], item["severity"]
    if form == "github":
        level = "notice" if severity == "note" else severity
        return _annotation(level, item["code"], path, line, column, item["message"])
    marks = "[*] " * item["fixable"] + "(guarded) " * item["guarded"]
    if severity != "error":
        marks += f"({severity}) "
    return f"{printable(path)}:{line}:{column}: {item['code']} {marks}{item['message']}"


def _annotation(level: str, title: str, path: str, line: int, column: int, text: str) -> str:
    """A workflow command for GitHub Actions."""

    def escaped(text: str, also: str = "") -> str:
        return re.sub(f"[%\r\n{also}]", lambda match: f"%{ord(match[0]):02X}", text)

    place = f"file={escaped(path, ':,')},line={line},col={column}"
    return f"::{level} title=pgcollection ({title}),{place}::{escaped(text)}"


def _statistics(findings: list[_Finding]) -> list[_Finding]:
    """For each accessor, how many reads are unguarded, guarded and fixable. The most come first."""
    rows: dict[tuple[str, str], _Finding] = {}
    for item in sorted(findings, key=lambda item: (item["code"], item["accessor"])):
        code, accessor = item["code"], item["accessor"]
        empty = {"code": code, "accessor": accessor, "unguarded": 0, "guarded": 0, "fixable": 0}
        row = rows.setdefault((code, accessor), empty)
        row["guarded" if item["guarded"] else "unguarded"] += 1
        row["fixable"] += item["fixable"]
    return sorted(rows.values(), key=lambda row: row["unguarded"] + row["guarded"], reverse=True)


def _print_totals(every: list[Violation], new: set[Violation], warned: int, fixable: int) -> None:
    totals = Counter((item.rule.is_read, item in new) for item in every if item.counts)
    guarded = sum(item.guarded for item in every)
    reads, allowed = count(totals[True, True], "global read"), totals[True, False]
    print(f"Found {reads} ({guarded} more guarded, {allowed} more on the allowlist).")
    if totals[False, True] or totals[False, False]:
        calls, allowed = count(totals[False, True], "call"), totals[False, False]
        print(f"Found {calls} without a group ({allowed} more on the allowlist).")
    if warned:
        warnings = count(warned, "warning")
        print(f"{warnings} of newer kinds, which count once the allowlist is updated.")
    if fixable:
        print(f"[*] {fixable} fixable with `pgcollection-migrate fix`.")

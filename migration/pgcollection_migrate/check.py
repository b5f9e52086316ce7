"""``check``: report the violations that the allowlist does not cover."""

from __future__ import annotations

import sys
from typing import cast

from pgcollection_migrate import report
from pgcollection_migrate.allowlist import Ratchet
from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.discovery import Workspace, progress
from pgcollection_migrate.errors import FileError
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.planning.sites import Sites
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.report import Diagnostic, count
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.scanner import Scanner
from pgcollection_migrate.settings import MigrateSettings

#: A larger file is parsed only if it is named, or if its text could hold a violation.
_ALWAYS_PARSED_BYTES = 2048


def check(
    workspace: Workspace,
    settings: MigrateSettings,
    *,
    output_format: str,
    statistics: bool,
    update: bool,
) -> bool:
    """Print the report. Tell whether the project passes."""
    scanner = Scanner(Codebase(workspace.project, settings.releases), settings.ignore)
    _check_syntax(workspace, scanner)
    targets = set(workspace.targets)
    violations = [item for item in scanner.violations if item.module in targets]
    failed = [error.path for error in workspace.errors]
    ratchet = Ratchet(settings.root / settings.allowlist, workspace.paths, failed)
    if update:
        ratchet.update(
            violations, [item for item in scanner.violations if item.module not in targets]
        )
    new = ratchet.uncovered(violations)
    warnings = {violation for violation in new if not ratchet.knows(violation)}
    failing = (new - warnings) | {item for item in violations if item.guarded and settings.strict}

    # Guarded reads are data to a program, and noise to someone who asked what fails.
    with_guarded = output_format == "json" or statistics
    listed = []
    for item in violations:
        if item in new or item in failing or item.rule.is_note or (item.guarded and with_guarded):
            listed.append(item)
    left = ProjectPlan(Sites(scanner), settings.assumed).left if listed else {}
    diagnostics = [_diagnostic(item, left.get(item), item in warnings) for item in listed]
    _print(diagnostics, output_format, statistics)
    stale = ratchet.stale(violations)
    for text in stale:
        _print_stale(text, ratchet, output_format)
    if output_format == "text":
        print(*_summary(violations, new, warnings, diagnostics), sep="\n")
    return not failing and not stale


def _diagnostic(violation: Violation, reason: Reason | None, is_warning: bool) -> Diagnostic:
    if violation.rule.is_note:
        return report.diagnostic(violation, cast(Reason, violation.rule.fix(violation)), "note")
    return report.diagnostic(violation, reason, "warning" if is_warning else "error")


def _print_stale(text: str, ratchet: Ratchet, output_format: str) -> None:
    path = report.shown(ratchet.path)
    if output_format == "github":
        print(report.annotation("error", "stale", path, 1, 1, text))
    else:
        print(f"{path}: {text}", file=sys.stderr if output_format == "json" else sys.stdout)


def _check_syntax(workspace: Workspace, scanner: Scanner) -> None:
    named, words = set(workspace.paths), {*scanner.words, "megatron", "pg_collection"}
    for module in progress(workspace.targets, "Parsing"):
        try:
            if not module.words.isdisjoint(words):
                _ = module.tree  # The scan will need it, so it is kept.
            elif module.path in named or len(module.data) <= _ALWAYS_PARSED_BYTES:
                module.check_syntax()
        except FileError as error:
            workspace.errors.append(error)


def _print(diagnostics: list[Diagnostic], output_format: str, statistics: bool) -> None:
    if output_format == "json":
        print(report.as_json(report.statistics(diagnostics) if statistics else diagnostics))
    elif statistics:
        from tabulate import tabulate  # Slow to import, and rarely needed.

        print(tabulate(report.statistics(diagnostics), headers="keys"))
    else:
        for item in diagnostics:
            print(report.as_annotation(item) if output_format == "github" else report.as_text(item))


def _summary(
    violations: list[Violation],
    new: set[Violation],
    warnings: set[Violation],
    diagnostics: list[Diagnostic],
) -> list[str]:
    reads = {item for item in violations if item.rule.is_read and not item.guarded}
    calls = {item for item in violations if not item.rule.is_read and item.counts}
    guarded = sum(item.guarded for item in violations)
    found, allowed = count(len(reads & new), "global read"), len(reads - new)
    lines = [f"Found {found} ({guarded} more guarded, {allowed} more on the allowlist)."]
    if calls:
        found, allowed = count(len(calls & new), "call"), len(calls - new)
        lines.append(f"Found {found} without a group ({allowed} more on the allowlist).")
    if warnings:
        found = count(len(warnings), "warning")
        lines.append(f"{found} of newer kinds, which count once the allowlist is updated.")
    if fixable := sum(item.fixable for item in diagnostics):
        lines.append(f"[*] {fixable} fixable with `pgcollection-migrate fix`.")
    return lines

"""What ``fix`` prints: what is left to do by hand, and the counts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from pgcollection_migrate import reasons
from pgcollection_migrate.planning.function import Rewrite
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.reasons import Assumption, Reason
from pgcollection_migrate.report import count, printable, shown
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax.scopes import scope_of


def summary(
    placed: ProjectPlan,
    final: ProjectPlan,
    rewrites: list[Rewrite],
    *,
    named: set[Path],
    changed: set[Path],
    verb: str,
) -> tuple[list[str], int]:
    """The lines, and the number of reads left. ``placed`` is the plan whose places are printed."""
    left = _unguarded(final, named)
    lasting = set(map(_identity, left))  # A later round may fix what an earlier one left.
    remarked = _unguarded(placed, named).items()
    lines = list(_remarks({item: why for item, why in remarked if _identity(item) in lasting}))
    reads = [item for item in rewrites if item.site.rule.is_read]
    kept = Counter(item.keep for item in reads if item.keep)
    for reason, number in kept.most_common():
        lines.append(
            f"Kept the accessor in a conditional for {count(number, 'read')}: {reason.why}."
        )
    lines += _offers(final, named)
    lines += _mocks(placed, rewrites)
    if beyond := sorted(changed - named):
        files = ", ".join(printable(shown(path)) for path in beyond)
        lines.append(
            f"These files change too, since the paths given pass them the collection: {files}"
        )
    calls_left = sum(not violation.rule.is_read for violation in left)
    passed = len(rewrites) - len(reads)
    if passed or calls_left:
        calls = count(passed, "more call")
        lines.append(f"A group or the collection is passed in {calls}; {calls_left} fall back.")

    lines.append(f"Written for {final.codebase.releases}.")
    reads_left = len(left) - calls_left
    return [*lines, _last_line(verb, reads, len(changed), reads_left)], reads_left


def _last_line(verb: str, reads: list[Rewrite], files: int, left: int) -> str:
    fixed = [item for item in reads if not item.keep]
    fallbacks = sum(item.site.guarded for item in fixed)
    line = f"{verb} {count(len(fixed) - fallbacks, 'read')}"
    if fallbacks:
        line += f" and {count(fallbacks, 'fallback')}"
    line += f" in {count(files, 'file')}; "
    if kept := len(reads) - len(fixed):
        line += f"{kept} kept; "
    return f"{line}{left} left."


def _unguarded(plan: ProjectPlan, named: set[Path]) -> dict[Violation, Reason]:
    return {
        item: why
        for item, why in plan.left.items()
        if item.module.path in named and not item.guarded
    }


def _identity(violation: Violation) -> tuple[Path, str, str]:
    """What stays the same while a file is rewritten."""
    return violation.module.path, violation.scope.qualname, violation.name


def _remarks(left: dict[Violation, Reason]) -> Iterator[str]:
    """Each read that needs an edit has its own remark. Those that only wait for it share one."""
    alike: dict[object, list[Violation]] = defaultdict(list)
    for violation in sorted(left, key=lambda item: (item.module.path, item.place)):
        reason = left[violation]
        key: object = (violation.module, violation.name, reason)
        if reason.label == "other-read" or reason is reasons.SHARED_CODE:
            key = reason
        elif violation.rule.is_read:
            key = violation
        alike[key].append(violation)
    for first, *others in alike.values():
        reason, (line, column) = left[first], first.place
        outcome = "is left" if first.rule.is_read else "gets no collection"
        subject = f"{first.rule.code} `{first.name}` {outcome}"
        if others:
            subject += f", here and in {count(len(others), 'more place')}"
        yield f"{printable(shown(first.module.path))}:{line}:{column}: {subject}: {reason.why}"
        yield f"    by hand: {reason.remedy}"
        if reason.assumption:
            yield f"    --assume {reason.assumption.value}: {reason.assumption.meaning}"


def _offers(plan: ProjectPlan, named: set[Path]) -> Iterator[str]:
    """How many more reads would lose their accessor under each assumption, and under all."""
    liftable = {why.assumption for item, why in plan.left.items() if item.module.path in named}

    def gain(assumed: frozenset[Assumption]) -> int:
        rewrites = ProjectPlan(plan.sites, plan.assumed | assumed).rewrites
        reads = [item.site for item in rewrites if item.site.rule.is_read and not item.keep]
        return sum(read.module.path in named for read in reads)

    gains = {item: gain(frozenset({item})) for item in Assumption if item in liftable}
    for assumption, number in gains.items():
        if number:
            yield f"`--assume {assumption.value}` would fix {number} more: {assumption.meaning}."
    if gains and (together := gain(frozenset(Assumption))) > max(gains.values()):
        yield f"`--unsafe-fixes`, which assumes all that, would fix {together} more."


def _mocks(plan: ProjectPlan, rewrites: list[Rewrite]) -> Iterator[str]:
    """The tests that replace something of which the source now makes another use."""
    names = {rewrite.site.name for rewrite in rewrites if not rewrite.keep}
    places: dict[Path, tuple[int, str]] = {}
    for name in sorted(names and {*names, "mpu", "parallel_state"}):
        for mock in plan.codebase.patches.under(name, True):
            places.setdefault(scope_of(mock.node).module.path, (mock.node.lineno, name))
    for path, (line, name) in sorted(places.items()):
        yield f"{printable(shown(path))}:{line}: this test replaces `{name}`, whose users changed"
    if places:
        yield "    by hand: let each pass a collection, which may be a mock, in place of its patch"

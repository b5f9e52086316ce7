"""What ``fix`` prints: what is left to do by hand, and the counts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from pgcollection_migrate.analysis.patches import patched
from pgcollection_migrate.errors import shown
from pgcollection_migrate.planning.function import Rewrite
from pgcollection_migrate.planning.plan import ProjectPlan
from pgcollection_migrate.reasons import ASSUMPTIONS, SHARED_CODE
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax.scopes import scope_of


def summarize(
    plans: list[ProjectPlan], named: set[Path], changed: set[Path], *, is_written: bool
) -> tuple[list[str], int]:
    """The lines, and the number of reads left."""
    final = plans[-1]
    on_disk = final if is_written else plans[0]  # Its places are those that the reader will find.
    left = [item for item in final.left if item.module.path in named and not item.guarded]
    rewrites = []
    for plan in plans:
        rewrites += [item for item in plan.rewrites if item.site.module.path in changed]
    reads = [item for item in rewrites if item.site.rule.is_read]
    kept = Counter(item.keep for item in reads if item.keep)

    lines = list(_remarks(on_disk, left))
    for reason, number in kept.most_common():
        lines.append(f"Kept the accessor as a fallback for {count(number, 'read')}: {reason.why}.")
    lines += _offers(final, named)
    lines += _mocks(on_disk, rewrites)
    if beyond := ", ".join(map(shown, sorted(changed - named))):
        lines.append(f"These change too, since the paths given pass them the collection: {beyond}")
    reads_left = sum(item.rule.is_read for item in left)
    passed, calls_left = len(rewrites) - len(reads), len(left) - reads_left
    if passed or calls_left:
        calls = count(passed, "more call")
        lines.append(f"A group or the collection is passed in {calls}; {calls_left} fall back.")
    lines.append(f"Written for {final.codebase.releases}.")

    fallbacks = sum(item.site.guarded for item in reads if not item.keep)
    last = "Fixed " if is_written else "Would fix "
    last += count(len(reads) - kept.total() - fallbacks, "read")
    if fallbacks:
        last += f" and {count(fallbacks, 'fallback')}"
    last += f" in {count(len(changed), 'file')}; "
    if kept:
        last += f"{kept.total()} kept; "
    return [*lines, f"{last}{reads_left} left."], reads_left


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _remarks(plan: ProjectPlan, left: list[Violation]) -> Iterator[str]:
    """Each read that needs an edit has its own remark. Those that only wait for it share one."""
    lasting = {item.key for item in left}  # A later round may fix what this plan leaves.
    alike: dict[object, list[Violation]] = defaultdict(list)
    for item in sorted(plan.left, key=lambda item: (item.module.path, item.place)):
        reason = plan.left[item]
        if item.guarded or item.key not in lasting:
            continue
        if reason.label == "other-read" or reason is SHARED_CODE:
            alike[reason].append(item)
        else:
            alike[item if item.rule.is_read else (item.module, item.name, reason)].append(item)
    for first, *others in alike.values():
        reason, (line, column) = plan.left[first], first.place
        outcome = "is left" if first.rule.is_read else "gets no collection"
        subject = f"{first.rule.code} `{first.name}` {outcome}"
        if others:
            subject += f", here and in {count(len(others), 'more place')}"
        yield f"{shown(first.module.path)}:{line}:{column}: {subject}: {reason.why}"
        yield f"    by hand: {reason.remedy}"
        if reason.assumption:
            yield f"    --assume {reason.assumption}: {ASSUMPTIONS[reason.assumption]}"


def _offers(plan: ProjectPlan, named: set[Path]) -> Iterator[str]:
    """How many more reads would lose their accessor under each assumption, and under all."""

    def gain(*assumed: str) -> int:
        rewrites = ProjectPlan(plan.sites, plan.assumed.union(assumed)).rewrites
        fixed = [item.site for item in rewrites if not item.keep]
        return sum(site.rule.is_read and site.module.path in named for site in fixed)

    liftable = {why.assumption for item, why in plan.left.items() if item.module.path in named}
    gains = {name: gain(name) for name in ASSUMPTIONS if name in liftable}
    for assumption, number in gains.items():
        if number:
            yield f"`--assume {assumption}` would fix {number} more: {ASSUMPTIONS[assumption]}."
    if gains and (together := gain(*ASSUMPTIONS)) > max(gains.values()):
        yield f"`--unsafe-fixes`, which assumes all that, would fix {together} more."


def _mocks(plan: ProjectPlan, rewrites: list[Rewrite]) -> Iterator[str]:
    """The tests that replace something of which the source now makes another use."""
    names = {rewrite.site.name for rewrite in rewrites if not rewrite.keep}
    places: dict[Path, tuple[int, str]] = {}
    for name in sorted(names and {*names, "mpu", "parallel_state"}):
        for mock in patched(plan.codebase.project, name, True):
            places.setdefault(scope_of(mock).module.path, (mock.lineno, name))
    for path, (line, name) in sorted(places.items()):
        yield f"{shown(path)}:{line}: this test replaces `{name}`, whose users changed"
    if places:
        yield "    by hand: let each pass a collection, which may be a mock, in place of its patch"

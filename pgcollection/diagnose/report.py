"""The outcome of an analysis, as text and as JSON."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pgcollection.diagnose.findings import Finding, Side
from pgcollection.grid.ranges import format_ranks, name_ranks

_SIDES_SHOWN = 12
_WIDTH = 100


@dataclass(frozen=True)
class Crash:
    ranks: list[int]
    traceback: str
    remark: str = ""


@dataclass
class Report:
    findings: list[Finding]
    rank_count: int
    call_count: int
    notes: list[str] = field(default_factory=list)
    """What could not be read or judged."""
    crashes: list[Crash] = field(default_factory=list)
    complete: bool = True
    """Whether every rank could be followed, so that finding nothing means something."""

    @property
    def exit_status(self) -> int:
        return 1 if self.findings else 0 if self.complete else 2

    def render(self, output_format: str) -> str:
        if output_format == "json":
            return json.dumps(self._as_json(), indent=2)
        text = "\n\n".join(self._paragraphs())
        # Names come from files, and must not drive the terminal.
        return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)

    def _as_json(self) -> dict[str, Any]:
        return {
            "findings": [_finding_as_json(finding) for finding in self.findings],
            "crashes": [vars(crash) for crash in self.crashes],
            "notes": self.notes,
            "complete": self.complete,
            "ranks_analysed": self.rank_count,
            "calls_analysed": self.call_count,
        }

    def _paragraphs(self) -> Iterator[str]:
        for finding in self.findings:
            yield "\n".join(_finding_lines(finding))
        for crash in self.crashes:
            headline = _wrap(f"{name_ranks(crash.ranks)} did not finish. {crash.remark}")
            yield f"{headline}\n{textwrap.indent(crash.traceback, '  ')}"
        for note in self.notes:
            first, newline, rest = note.partition("\n")
            yield _wrap(f"Note: {first}") + newline + rest
        count = _plural(len(self.findings), "finding") if self.findings else "No finding"
        scope = f"{_plural(self.call_count, 'call')} on {_plural(self.rank_count, 'rank')}"
        yield f"{count} in {scope}{'' if self.complete else '; the analysis is incomplete'}."


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "group": finding.groups[0],
        "groups": finding.groups,
        "ranks": finding.ranks,
        "hazard": finding.hazard,
        "summary": finding.summary,
        "sides": [{**vars(side), "site": list(map(str, side.site))} for side in finding.sides],
        "remedy": finding.remedy,
    }


def _finding_lines(finding: Finding) -> Iterator[str]:
    yield _wrap(f"{finding.kind} on {' and '.join(finding.groups)}: {finding.summary}")
    for side in finding.sides[:_SIDES_SHOWN]:
        on = f" [{side.group}]" if side.group and finding.groups != (side.group,) else ""
        made, before, due = side.action.partition(" before its ")  # The group is the first call's.
        yield f"  {_who(side)}: {made}{on}{before}{due}"
        for depth, frame in enumerate(side.site):
            yield f"      {'from' if depth else 'at'} {frame}"
    if (hidden := len(finding.sides) - _SIDES_SHOWN) > 0:
        yield f"  ... and {hidden} more, which --output-format json lists"
    yield _wrap(f"  Remedy: {finding.remedy}")


def _who(side: Side) -> str:
    place = "; ".join(f"{axis} {format_ranks(at, 4)}" for axis, at in side.coordinates.items())
    return name_ranks(side.ranks) + (f" ({place})" if place else "")


def _wrap(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

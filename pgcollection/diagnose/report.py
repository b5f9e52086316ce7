"""The outcome of an analysis, as text and as JSON."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from pgcollection.diagnose.analysis.findings import FindingSide, HangFinding
from pgcollection.grid.ranges import format_ranks, name_ranks

_SIDES_SHOWN = 12
_HOSTS_SHOWN = 2
_WIDTH = 100
_SECOND_SENTENCE = re.compile(r"\. [A-Z].*")  # Of an exception's message, which can be long.
_END_OF_FIRST_CALL = re.compile(" before its |, behind those|, after it handled ")


@dataclass(frozen=True)
class Crash:
    ranks: list[int]
    traceback: str
    remark: str = ""


@dataclass(frozen=True)
class Suspects:
    """The ranks to look at first. With none, `reason` says why the evidence points to none."""

    ranks: list[int] = field(default_factory=list)
    coordinates: dict[str, list[int]] = field(default_factory=dict)
    hosts: list[str] = field(default_factory=list)
    reason: str = ""


@dataclass
class HangReport:
    findings: list[HangFinding]
    suspects: Suspects
    rank_count: int
    call_count: int
    notes: list[str] = field(default_factory=list)
    """What could not be read or judged."""
    crashes: list[Crash] = field(default_factory=list)
    complete: bool = True
    """Whether every rank could be followed, so that finding nothing means something."""
    from_logs_only: bool = False
    files_written: list[str] = field(default_factory=list)
    """By the script of a preflight."""

    @property
    def exit_status(self) -> int:
        return 1 if self.findings else 0 if self.complete else 2

    def render(self, output_format: str) -> str:
        if output_format == "json":
            return json.dumps(self._as_json(), indent=2)
        return printable("\n\n".join(self._paragraphs()))

    def _as_json(self) -> dict[str, object]:
        return {
            "suspects": self.suspects.ranks,
            "hosts": self.suspects.hosts,
            "headline": self._headline(),
            "findings": [_finding_as_json(finding) for finding in self.findings],
            "crashes": [vars(crash) for crash in self.crashes],
            "notes": self.notes,
            "files_written": self.files_written,
            "complete": self.complete,
            "ranks_analysed": self.rank_count,
            "calls_analysed": self.call_count,
        }

    def _headline(self) -> str:
        suspects = self.suspects
        reason = _SECOND_SENTENCE.sub("", suspects.reason).rstrip(". ")
        if suspects.ranks:
            if len(suspects.ranks) > 1:
                reason = re.sub("^it ", "each ", reason)
            return f"Look first at {_who(suspects)}: {reason}."
        if suspects.hosts:
            return f"Look first at {' and '.join(suspects.hosts[:_HOSTS_SHOWN])}: {reason}."
        if self.findings:
            return f"The evidence points to no one rank: {reason}."
        if self.complete:
            return "No rank is at fault in this evidence."
        return "No rank is named, and none is cleared: see why below."

    def _paragraphs(self) -> Iterator[str]:
        yield self._headline()
        for finding in self.findings:
            yield "\n".join(_finding_lines(finding))
        for crash in self.crashes:
            headline = _wrap(f"{name_ranks(crash.ranks)} did not finish. {crash.remark}")
            yield f"{headline}\n{textwrap.indent(crash.traceback, '  ')}"
        for note in self.notes:
            first, newline, rest = note.partition("\n")
            yield _wrap(f"Note: {first}") + newline + rest
        yield self._tally()

    def _tally(self) -> str:
        ranks = _plural(self.rank_count, "rank")
        scope = f"{_plural(self.call_count, 'call')} on {ranks}"
        if self.from_logs_only:
            scope = f"evidence from {ranks}" if self.rank_count else "the log"
        if self.findings:
            remark = "" if self.complete else "; the analysis is incomplete"
            return f"{_plural(len(self.findings), 'finding')} in {scope}{remark}."
        if self.complete:
            return f"No finding in {scope}."
        return f"The analysis of {scope} is incomplete, and proves nothing."


def printable(text: str) -> str:
    """Text that came from a file must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _finding_as_json(finding: HangFinding) -> dict[str, object]:
    return {
        "kind": finding.kind,
        "group": finding.labels[0] if finding.labels else None,
        "groups": finding.labels,
        "ranks": finding.ranks,
        "hazard": finding.hazard,
        "summary": finding.summary,
        "sides": [{**vars(side), "site": list(map(str, side.site))} for side in finding.sides],
        "remedy": finding.remedy,
        "suspects": finding.suspects,
        "proved": finding.proved,
        "inferred": finding.inferred,
    }


def _finding_lines(finding: HangFinding) -> Iterator[str]:
    yield _wrap(f"{finding.title}: {finding.summary}")
    for side in finding.sides[:_SIDES_SHOWN]:
        on = f" [{side.group}]" if side.group and finding.labels != [side.group] else ""
        end = _END_OF_FIRST_CALL.search(side.action)  # The group is the first call's.
        cut = end.start() if end else len(side.action)
        yield f"  {_who(side)}: {side.action[:cut]}{on}{side.action[cut:]}"
        for depth, frame in enumerate(side.site):
            yield f"      {'from' if depth else 'at'} {frame}"
    if (hidden := len(finding.sides) - _SIDES_SHOWN) > 0:
        yield f"  ... and {hidden} more, which --output-format json lists"
    if finding.proved:
        yield _wrap(f"  Proved: {finding.proved}.")
    if finding.inferred:
        yield _wrap(f"  Inferred: {finding.inferred}.")
    yield _wrap(f"  Remedy: {finding.remedy}")


def _who(side: FindingSide | Suspects) -> str:
    places = [f"{axis} {format_ranks(at, 4)}" for axis, at in side.coordinates.items()]
    if len(side.hosts) > _HOSTS_SHOWN:
        places.append(f"on {len(side.hosts)} hosts")
    elif side.hosts:
        places.append(f"on {', '.join(side.hosts)}")
    return name_ranks(side.ranks) + (f" ({'; '.join(places)})" if places else "")


def _wrap(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Who waits for whom. `replay` and `waits` each make this graph, and `rules` reads it.

A node is a call that has not completed. An edge is a member that the call lacks, and leads to the
calls that hold that rank up. A rank that nothing holds up is an absentee: the end of a line.

    all_reduce on dp ──rank 4──▶ all_reduce on tp ──rank 5──▶ (in no call: loading data)
"""

import graphlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from pgcollection.diagnose.model import Call
from pgcollection.diagnose.report import Finding, Side, describe


@dataclass(eq=False, slots=True)
class OpenCall:
    call: Call  # As one of its ranks made it.
    calls: dict[int, Call]  # Of the ranks that are in it.
    members: Sequence[int] = ()  # Empty if they are not all known.
    verb: str = "enters"
    lacks: dict[int, Sequence["OpenCall"]] = field(default_factory=dict)
    sequence: int | None = None  # Its number on its group, where a log gives that.
    mismatch: Finding | None = None  # Then it lacks nobody: whoever comes, it cannot succeed.
    skips: dict[int, bool] | None = None  # Whether a rank leaves it out, where a trace tells.
    clues: Sequence[Side] = ()

    def sides(self, remark: str = "") -> list[Side]:
        return [Side.at(c, r, f"{self.verb} {describe(c)}{remark}") for r, c in self.calls.items()]

    @property
    def reach(self) -> tuple[bool, float]:
        """Least for the call that a rank would make next: the collective on its innermost group."""
        span = abs(self.members[-1] - self.members[0]) if self.members else float("inf")
        return self.call.is_transfer, span


class Standing(IntEnum):
    """How well the evidence shows that a rank is in no call, the best first."""

    RAISED = 0
    ENDED = 1  # It finished, or went on. The others may only have been killed, wherever they were.
    BUSY = 2  # It was seen outside any call.
    BEHIND = 3  # It has not made the call, but may be waiting for something that we cannot follow.
    # These are listed, and never blamed.
    SILENT = 4  # It left nothing. It may be frozen, or its lines or its file may be lost.
    UNKNOWN = 5  # It may be waiting for a rank that left nothing.


class Absentee(NamedTuple):
    standing: Standing
    side: Side
    reason: str = ""  # By default, that it never joins the call.
    proved: str = ""
    inferred: str = ""


class Edge(NamedTuple):
    """`call` lacks `ranks`, which are in `holder`."""

    call: OpenCall
    ranks: list[int]
    holder: OpenCall

    def skippers(self) -> list[int]:
        """The ranks that leave the call out, and do not just make it later.

        A stuck rank's future is unknown, but a barrier says that it is done with what came before.
        """
        is_done = "barrier" in self.holder.call.op and "barrier" not in self.call.call.op
        return [rank for rank in self.ranks if (self.call.skips or {}).get(rank, is_done)]


@dataclass
class WaitGraph:
    calls: list[OpenCall]
    absentees: dict[int, Absentee]
    hazards: Sequence[list[Edge]] = ()  # Cycles that the job may get through.
    from_logs: bool = False  # A log shows only where ranks ended up, and not the calls before.
    is_whole: bool = True  # Every call that each rank is in is known, so that a cycle is real.
    gap: str = ""  # Why the evidence may point to no rank.

    def cycles(self) -> Iterator[list[Edge]]:
        """All pairs of calls that wait for each other; then longer cycles that share no call."""
        edges: dict[OpenCall, dict[OpenCall, Edge]] = {call: {} for call in self.calls}
        unpaired = dict(edges)
        for call in self.calls:
            for rank, holders in call.lacks.items():
                for holder in holders:
                    edges[call].setdefault(holder, Edge(call, [], holder)).ranks.append(rank)
            for holder, edge in edges[call].items():
                if holder is not call and call in edges.get(holder, ()):
                    unpaired[call] = unpaired[holder] = {}
                    yield [edges[holder][call], edge]
        while True:
            try:
                graphlib.TopologicalSorter(unpaired).prepare()
                return
            except graphlib.CycleError as error:
                cycle = error.args[1]  # Each call holds up the next, and the last is the first.
            yield [edges[call][holder] for holder, call in itertools.pairwise(cycle)]
            unpaired |= {call: {} for call in cycle}

"""Who waits for whom. Traces and logs are each turned into this graph, and `rules` reads it.

A node is a call that has not completed. An edge is a member that the call lacks, and leads to the
calls that hold that rank up. A rank that nothing holds up is an absentee: the end of a line.

    all_reduce on dp ──rank 4──▶ all_reduce on tp ──rank 5──▶ (in no call: loading data)
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from pgcollection.diagnose.analysis.faults import RankAction, describe
from pgcollection.diagnose.model import NO_GROUP, Call


@dataclass(eq=False)
class OpenCall:
    call: Call
    """As one of its ranks made it."""
    calls: dict[int, Call]
    """The ranks that are in it."""
    members: Sequence[int] = ()
    """Empty if they are not all known."""
    lacks: dict[int, Sequence["OpenCall"]] = field(default_factory=dict)
    verb: str = "enters"
    sequence: int | None = None
    """Its number on its group, where a log gives that."""
    comparable: bool = True
    """Whether a difference between `calls` is a fault."""
    skipped_by: Collection[int] = ()
    """Ranks that finish with fewer calls on this group than their peers."""
    joined_later_by: Collection[int] = ()
    clues: Sequence[RankAction] = ()

    def action(self, rank: int) -> RankAction:
        return RankAction(rank, f"{self.verb} {describe(self.calls[rank])}", self.calls[rank])

    @property
    def reach(self) -> tuple[bool, float]:
        """Least for the call that a rank would make next: the collective on its innermost group."""
        span = abs(self.members[-1] - self.members[0]) if self.members else float("inf")
        return self.call.is_transfer, span


class Standing(IntEnum):
    """How well the evidence shows that a rank is in no call, the best first."""

    ENDED = 0
    """It finished or raised. The others may only have been killed, wherever they were."""
    BUSY = 1
    """It was seen outside any call."""
    BEHIND = 2
    """It has surely not made the call, but may be waiting for something that we cannot follow."""
    SILENT = 3
    """It left nothing, in evidence that looks whole."""
    UNKNOWN = 4
    """Evidence is missing, so it is not blamed."""


class Absentee(NamedTuple):
    standing: Standing
    action: RankAction
    error: str = ""
    reason: str = ""
    """By default, that it never joins the call."""
    proved: str = ""
    inferred: str = ""


class Edge(NamedTuple):
    """`call` lacks `ranks`, which are in `holder`."""

    call: OpenCall
    ranks: list[int]
    holder: OpenCall


@dataclass
class WaitGraph:
    calls: list[OpenCall]
    absentees: dict[int, Absentee]
    from_logs: bool = False
    """A log shows only where ranks ended up, and not the calls before."""
    is_whole: bool = True
    """Whether every call that each rank is in is known, so that a cycle is real."""
    gap: str = ""
    """Why the evidence may point to no rank."""

    def cycles(self) -> Iterator[list[Edge]]:
        """All pairs of calls that wait for each other; then longer cycles that share no call."""
        edges = {call: _edges_of(call) for call in self.calls}
        paired: set[OpenCall] = set()
        order = {call: index for index, call in enumerate(edges)}
        for call, targets in edges.items():
            for other in targets:
                if order.get(other, -1) > order[call] and call in edges[other]:
                    paired |= {call, other}
                    yield [targets[other], edges[other][call]]
        for cycle in _disjoint_cycles({c: edges[c] for c in edges if c not in paired}):
            yield [edges[call][cycle[(n + 1) % len(cycle)]] for n, call in enumerate(cycle)]

    def behind(self, ranks: Collection[int]) -> Iterator[RankAction]:
        """Every other waiting rank once: those that wait for `ranks`, then for those, and so on."""
        waiting_for: defaultdict[int, list[OpenCall]] = defaultdict(list)
        for call in sorted(self.calls, key=lambda call: call.reach):
            # A call that a rank has only queued, behind one that is stuck, waits for that rank too.
            for rank in (*call.lacks, *call.calls):
                waiting_for[rank].append(call)
        told, queue = set(ranks), list(ranks)
        for awaited in queue:
            for call in waiting_for.pop(awaited, ()):
                for rank in call.calls.keys() - told:
                    told.add(rank)
                    queue.append(rank)
                    words = f"{call.verb} {describe(call.calls[rank], values=False)}, behind those"
                    brief = RankAction(rank, words, Call(call.call.op, call.call.group))
                    # With no group, the site is all that tells one call from another.
                    yield call.action(rank) if call.call.group is NO_GROUP else brief
        for call in sorted(self.calls, key=lambda call: len(call.calls)):
            yield from map(call.action, call.calls.keys() - told)
            told.update(call.calls)


def _edges_of(call: OpenCall) -> dict[OpenCall, Edge]:
    edges: dict[OpenCall, Edge] = {}
    for rank, holders in call.lacks.items():
        for holder in holders:
            edges.setdefault(holder, Edge(call, [], holder)).ranks.append(rank)
    return edges


def _disjoint_cycles(edges: Mapping[OpenCall, Iterable[OpenCall]]) -> Iterator[list[OpenCall]]:
    """A depth-first walk that tries each edge once, and drops the calls of each cycle it finds."""
    untried = {call: iter(targets) for call, targets in edges.items()}
    for start in edges:
        path = {start: None} if start in untried else {}  # An ordered set.
        while path:
            target = next(untried[next(reversed(path))], None)
            if target is None:
                del untried[path.popitem()[0]]
            elif target in path:
                cycle = list(path)[list(path).index(target) :]
                yield cycle
                for call in cycle:
                    del untried[call], path[call]
            elif target in untried:
                path[target] = None

"""The graph of waits that traces show: play their calls against each other until none can go on.

The replay is at first stricter than the backends: a rank waits in each collective, even an
asynchronous one, until all members have come. Whatever gets through that has one order on every
rank. A cycle there is a hazard, and a deadlock if it stays when ranks wait only where they must.
"""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from pgcollection.diagnose.analysis.graph import Absentee, Edge, OpenCall, Standing, WaitGraph
from pgcollection.diagnose.analysis.mismatches import creation_disputes, disagreement
from pgcollection.diagnose.model import Call, Channel, Ending, Evidence, Trace, is_nccl, unseen
from pgcollection.diagnose.report import Side, describe_on_group
from pgcollection.grid.ranges import name_ranks

_ELSEWHERE = OpenCall(Call(""), {})  # Holds a rank up, and leads nowhere.
_DIVERGES = "earlier, at the first call that came from different lines, was here"


class _Lane:
    """The state of one channel."""

    def __init__(self, channel: Channel, traces: Mapping[int, Trace]) -> None:
        self.members = channel.members
        self.is_collective = not channel.pair and not channel.creation
        self.untraced = unseen(self.members, traces)
        self.dropped = {r: traces[r].dropped.get(channel, 0) for r in self.members if r in traces}
        self.counts = dict(self.dropped)
        self.cut = [rank for rank in self.dropped if traces[rank].ending is Ending.CUT]
        self.threads: dict[int, int] = {}  # On each rank, the thread that makes these calls.
        self.open: dict[int, _Match] = {}
        self.divergence: Mapping[int, Call] = {}  # The first calls that came from different lines.

    def awaited_at(self, number: int) -> set[int]:
        """The members whose traces would show that call, had they made it."""
        awaited = {rank for rank, count in self.dropped.items() if count <= number}
        for rank in self.cut:
            if self.counts[rank] <= number:
                awaited.discard(rank)
        return awaited


@dataclass(eq=False, slots=True, kw_only=True)
class _Match(OpenCall):
    """The n-th call on a channel, on all its members."""

    awaited: set[int]
    waiters: list[Iterator["_Match"]] = field(default_factory=list)
    stuck: int = 0  # How many of its ranks may never have got out of it.
    is_over: bool = False


def graph_of_traces(evidence: Evidence) -> WaitGraph:
    unpaired = set()  # What a receive from any rank took is unknown, and so is what was left.
    for trace in evidence.traces:
        for call in set(trace.calls()):
            if call.op == "recv" and call.peer is None:
                unpaired.add((call.group, trace.rank))
    if unpaired:
        ranks = name_ranks(rank for _, rank in unpaired)
        evidence.notes.append(f"Not judged: transfers to {ranks}, received from any source.")
    graph = _Replay(evidence, unpaired, strict=True).run()
    cycles = [cycle for cycle in graph.cycles() if not any(map(Edge.skippers, cycle))]
    if cycles:
        graph = _Replay(evidence, unpaired, strict=False).run()
        graph.hazards = cycles
    return graph


class _Replay:
    def __init__(self, evidence: Evidence, unpaired: Container[object], *, strict: bool) -> None:
        self._evidence, self._unpaired, self._strict = evidence, unpaired, strict
        self._traces = {trace.rank: trace for trace in evidence.traces}
        self._lanes: dict[Channel, _Lane] = {}
        self._held_by: dict[tuple[int, int], list[OpenCall]] = {}  # By rank and thread.
        self._disputes, self._reached = creation_disputes(evidence.traces), set[object]()
        self._ready = deque(chain.from_iterable(map(self._threads, evidence.traces)))

    def run(self) -> WaitGraph:
        """Go on until every thread has ended or is held. Each event is played once."""
        while self._ready:
            if match := next(thread := self._ready.popleft(), None):
                match.waiters.append(thread)
        reached = [self._disputes[group] for group in self._disputes if group in self._reached]
        # After one dispute, every later name is off too.
        calls = [OpenCall(Call(""), {}, mismatch=finding) for finding in reached[:1]]
        missing, absentees = set(), {}
        for lane in self._lanes.values():
            missing.update(lane.untraced)
            oldest = min(lane.open, default=None)
            for number, match in lane.open.items():
                if number == oldest or match.waiters:
                    calls.append(self._link(lane, number))
        # A frozen or dead rank writes no dump. But its file may as well have been lost.
        reason = f"there is no file of {name_ranks(missing)}, so get that, the log or the stacks"
        for rank in set(chain.from_iterable(call.lacks for call in calls)):
            if rank in missing:
                absentees[rank] = Absentee(Standing.SILENT, Side([rank], "left no trace"), reason)
            else:
                absentees[rank] = _traced(self._traces[rank], others_are_missing=bool(missing))
        return WaitGraph(calls, absentees)

    def _threads(self, trace: Trace) -> list[Iterator[_Match]]:
        """Sort the events by thread, and number the calls on each channel."""
        rank, unpaired, lanes = trace.rank, self._unpaired, dict[object, _Lane]()
        for call in dict.fromkeys(trace.calls()):
            channel = call.channel(rank)
            is_judged = rank in call.group.ranks
            if call.is_transfer:
                is_judged = bool(channel.pair) and (call.group, channel.pair[1]) not in unpaired
            if is_judged:
                if channel not in self._lanes:
                    self._lanes[channel] = _Lane(channel, self._traces)
                lanes[call] = self._lanes[channel]
                lanes[call].threads[rank] = call.thread
        steps, numbers = defaultdict(list), [0] * len(trace.events)
        for index, event in enumerate(trace.events):
            steps[trace.call_at(index).thread].append(index)
            if lane := lanes.get(event):
                numbers[index] = lane.counts[rank]
                lane.counts[rank] += 1
        return [self._play(trace, own, lanes, numbers) for own in steps.values()]

    def _play(
        self, trace: Trace, steps: list[int], lanes: Mapping[object, _Lane], numbers: list[int]
    ) -> Iterator[_Match]:
        """One thread. It yields each call that holds it up, and goes on when that is over."""
        key, last = (trace.rank, trace.call_at(steps[0]).thread), trace.last_call()
        has_finished = trace.ending is Ending.FINISHED and not self._evidence.simulated
        entered: dict[int, _Match] = {}
        for index in steps:
            if isinstance(event := trace.events[index], int):
                match, holds = entered.pop(event, None), True
            elif self._disputes and event.group in self._disputes:
                self._reached.add(event.group)
                self._held_by[key] = [_ELSEWHERE]
                return
            elif lane := lanes.get(event):
                match = self._arrive(lane, numbers[index], trace.rank, event, index == last)
                holds = event.blocking or (self._strict and lane.is_collective)
                if not event.blocking:
                    entered[index] = match
            else:
                continue
            if match is None or match.is_over:
                continue
            if has_finished and not self._strict:
                # NCCL's host ends even if its GPU hangs. So only a call that can pass is let pass.
                call = match.calls[trace.rank]
                holds &= not call.is_one_way and (call.blocking or call.is_transfer)
            # NCCL can hold the host inside an asynchronous call too, while it connects.
            is_inside = index == len(trace.events) - 1 and trace.ending is Ending.STOPPED
            if holds or match.mismatch or is_inside:
                self._held_by[key] = [match if holds else _ELSEWHERE]
                yield match
                del self._held_by[key]

    def _arrive(self, lane: _Lane, number: int, rank: int, call: Call, is_last: bool) -> _Match:
        if (match := lane.open.get(number)) is None:
            match = _Match(call, {}, lane.members, awaited=lane.awaited_at(number))
            lane.open[number] = match
        match.calls[rank] = call
        match.awaited.discard(rank)
        match.stuck += call.pending or is_last
        if match.awaited:
            return match
        for other in match.calls.values():
            if other.terms != call.terms or other.sends or other.totals:
                match.mismatch = disagreement(match.calls)
                break
            if not lane.divergence and other.site != call.site and not call.is_transfer:
                lane.divergence = match.calls
        # If they wait for an untraced rank, playing on would do what their GPUs never got to.
        if not match.mismatch and not (lane.untraced and match.stuck == len(match.calls)):
            lane.open.pop(number).is_over = True
            self._ready += match.waiters
        return match

    def _link(self, lane: _Lane, number: int) -> OpenCall:
        """Fill in whom an open call lacks, and what the rest of their traces tells."""
        match = lane.open[number]
        match.mismatch, match.skips = disagreement(match.calls), {}
        if match.mismatch:
            return match
        for rank in sorted(match.awaited):
            match.lacks[rank] = self._held_by.get((rank, lane.threads.get(rank, 0)), ())
            has_finished = self._traces[rank].ending is Ending.FINISHED
            if has_finished and lane.counts[rank] < lane.counts[min(match.calls)]:
                match.skips[rank] = True
            elif lane.counts[rank] > number:
                match.skips[rank] = False
        if match.stuck == len(match.calls):
            match.lacks |= dict.fromkeys(lane.untraced, ())
        # If the calls after a skipped one look alike, the gap shows late.
        match.clues = [Side.at(call, rank, _DIVERGES) for rank, call in lane.divergence.items()]
        return match


def _traced(trace: Trace, *, others_are_missing: bool) -> Absentee:
    standing, fate, reason = Standing.ENDED, "finishes", ""
    if trace.ending is Ending.RAISED:
        standing, fate = Standing.RAISED, f"raises {trace.error}"
        reason = f"it {fate}, while its peers wait"
    elif trace.ending is not Ending.FINISHED:
        standing, fate = Standing.BUSY, "is busy elsewhere or was killed"
        on_nccl = any(is_nccl(group.backend) for group in trace.groups)
        # Ranks dump at different moments, and NCCL's host waits for its GPU outside any call.
        if others_are_missing and (trace.was_at_work if trace.is_dump else on_nccl):
            standing = Standing.UNKNOWN
            reason = "the ranks may be waiting for others, whose files are not here"
    side = Side([trace.rank], f"never joins; {fate}")
    if calls := trace.calls():
        side.action += f"; its last call is {describe_on_group(calls[-1])}"
        side.site = calls[-1].site
    return Absentee(standing, side, reason)

"""Play the ranks' calls against each other until none can go on.

The replay is stricter than the backends: a rank waits in each collective, even an asynchronous one,
until all members have come. Whatever gets through that has one order on every rank. Sends and
receives hold a rank only where it waited for them. Each event is played once.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pgcollection.diagnose.analysis.compare import disagreement
from pgcollection.diagnose.model import Call, Channel, Ending, Group, Site, Trace, unseen


class ChannelState:
    """One channel: which of its calls each member's trace covers, and those still open."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.counts: dict[int, int] = {}
        """For each rank, the calls that it made here, dropped ones included."""
        self.threads: dict[int, int] = {}
        self.open: dict[int, CallMatch] = {}
        self.first_divergence: Mapping[int, Call] = {}
        """The first calls that agreed but came from different lines."""
        self.untraced: list[int] = []
        self._spans: dict[int, tuple[int, float]] = {}
        self._starts: list[int] = []
        self._stops: list[float] = []

    def cover(self, traces: Mapping[int, Trace]) -> None:
        """A member is awaited only at calls that its trace would show, had it made them."""
        if self.channel.receiver is not None and self.channel.sender is None:
            return
        members = self.channel.members
        self.untraced = unseen(members, traces)
        for rank in members if len(members) <= len(traces) else traces:
            if (trace := traces.get(rank)) is not None and (not self.untraced or rank in members):
                stop = self.counts.get(rank, 0) if trace.ending is Ending.CUT else float("inf")
                start = trace.dropped.get(self.channel, 0)
                self._spans[rank] = start, max(start, stop)
        self._starts = sorted(start for start, _ in self._spans.values())
        self._stops = sorted(stop for _, stop in self._spans.values())

    def expected_count(self, number: int) -> int:
        return bisect_right(self._starts, number) - bisect_right(self._stops, number)

    def expected(self, number: int) -> Iterator[int]:
        return (rank for rank, (start, stop) in self._spans.items() if start <= number < stop)


@dataclass(slots=True, eq=False)
class CallMatch:
    """The n-th call on a channel, on all its members."""

    state: ChannelState
    number: int
    awaited: int
    calls: dict[int, Call] = field(default_factory=dict)
    waiters: list["ReplayThread"] = field(default_factory=list)
    stuck: int = 0
    """How many of its ranks may never have got out of it."""
    over: bool = False
    failed: bool = False

    def waits_for_untraced(self) -> bool:
        """Playing on from such a call would have its ranks do what their GPUs never got to."""
        return bool(self.state.untraced) and self.stuck == len(self.calls)

    def absent(self) -> list[int]:
        return [rank for rank in self.state.expected(self.number) if rank not in self.calls]


@dataclass(slots=True, eq=False)
class ReplayThread:
    trace: Trace
    steps: Iterator[int]
    """Indices of the events still to play."""
    states: list[ChannelState | None]
    numbers: list[int]
    last_call: int | None
    blocked_at: CallMatch | None = None
    only_strictly: bool = False
    """Blocked by the replay's strictness: the real call was asynchronous."""
    unwaited: dict[int, CallMatch] = field(default_factory=dict)
    let_pass: set[tuple[ChannelState, Site, bool]] = field(default_factory=set)


class Replay:
    def __init__(self, traces: Sequence[Trace], disputed: Collection[Group] = ()) -> None:
        """Ranks stop where they create one of the `disputed` groups."""
        self.traces = {trace.rank: trace for trace in traces}
        self.states: dict[Channel, ChannelState] = {}
        self.threads: dict[int, dict[int, ReplayThread]] = {t.rank: self._split(t) for t in traces}
        self.disputes_reached: set[Group] = set()
        self._disputed = disputed
        for state in self.states.values():
            state.cover(self.traces)
        self._ready = deque(t for threads in self.threads.values() for t in threads.values())

    def run(self) -> None:
        """Go on until every thread has ended or is blocked."""
        while self._ready:
            self._advance(self._ready.popleft())

    def release(self, thread: ReplayThread) -> None:
        """Let a thread go past its match now, and whenever it makes that call again."""
        if (match := thread.blocked_at) is not None:
            match.waiters.remove(thread)
            site = match.calls[thread.trace.rank].site
            thread.let_pass.add((match.state, site, thread.only_strictly))
            self._wake(thread)

    def open_matches(self) -> Iterator[CallMatch]:
        """The oldest match of each channel that is not over, and any other that a thread is in."""
        for state in self.states.values():
            if state.channel.creation and state.channel.group in self._disputed:
                continue
            oldest = min(state.open, default=None)
            yield from (
                m for m in state.open.values() if m.number == oldest or m.waiters or m.failed
            )

    def thread_due(self, match: CallMatch, rank: int) -> ReplayThread | None:
        """The rank's thread that makes the calls on this channel."""
        return self.threads[rank].get(match.state.threads.get(rank, 0))

    def _split(self, trace: Trace) -> dict[int, ReplayThread]:
        """Number the calls on each channel, and sort the events by thread."""
        rank, events = trace.rank, trace.events
        states: list[ChannelState | None] = [None] * len(events)
        numbers = [0] * len(events)
        steps: defaultdict[int, list[int]] = defaultdict(list)
        state_of = self._states_of(trace)
        for index, event in enumerate(events):
            if isinstance(event, int):
                steps[getattr(events[event], "thread", 0)].append(index)
                continue
            steps[event.thread].append(index)
            state = states[index] = state_of[event]
            numbers[index] = state.counts[rank]
            state.counts[rank] += 1
        last = trace.last_call()
        return {
            key: ReplayThread(trace, iter(own), states, numbers, last) for key, own in steps.items()
        }

    def _states_of(self, trace: Trace) -> dict[Call, ChannelState]:
        channels = {call: call.channel(trace.rank) for call in dict.fromkeys(trace.calls())}
        # What a receive from any rank took is unknown, so no receive beside it can be paired.
        blurred = {
            c.group for c in channels.values() if c.receiver is not None and c.sender is None
        }
        for group in blurred:
            for sender in group.ranks:
                for tag in {channel.tag for channel in channels.values()}:
                    trace.dropped[Channel(group, False, sender, trace.rank, tag)] = 1 << 62
        states = {}
        for call, channel in channels.items():
            if trace.rank not in channel.members or (call.op == "recv" and call.group in blurred):
                channel = Channel(call.group, receiver=trace.rank)  # It meets nobody.
            if (state := self.states.get(channel)) is None:
                state = self.states[channel] = ChannelState(channel)
            state.counts[trace.rank] = trace.dropped.get(channel, 0)
            state.threads[trace.rank] = call.thread
            states[call] = state
        return states

    def _advance(self, thread: ReplayThread) -> None:
        events = thread.trace.events
        for index in thread.steps:
            event = events[index]
            if isinstance(event, int):
                match, must_wait = thread.unwaited.pop(event, None), True
                if match is None or match.over:
                    continue
            else:
                match, must_wait = self._arrive(thread, index, event), event.blocking
                if match is None:
                    continue
                if not must_wait:
                    thread.unwaited[index] = match
                if not (must_wait or match.failed or _is_ordered(match.state.channel)):
                    continue
            if thread.let_pass and not match.failed:
                site = match.calls[thread.trace.rank].site
                if (match.state, site, not must_wait) in thread.let_pass:
                    continue
            thread.blocked_at, thread.only_strictly = match, not must_wait
            match.waiters.append(thread)
            return

    def _arrive(self, thread: ReplayThread, index: int, call: Call) -> CallMatch | None:
        """Enter a call. Returns its match unless that is now over."""
        state, number = thread.states[index], thread.numbers[index]
        assert state is not None
        if (match := state.open.get(number)) is None:
            match = state.open[number] = CallMatch(state, number, state.expected_count(number))
        match.calls[thread.trace.rank] = call
        match.awaited -= 1
        match.stuck += call.pending or index == thread.last_call
        if self._disputed and call.op == "new_group" and call.group in self._disputed:
            self.disputes_reached.add(call.group)
            match.failed = True
        if match.awaited > 0 or match.failed:
            return match
        for other in match.calls.values():
            if other.terms != call.terms or other.sends or other.totals:
                match.failed = disagreement(match.calls) is not None  # Nobody gets past that.
                break
            if not state.first_divergence and other.site != call.site:
                state.first_divergence = match.calls
        if match.failed or match.waits_for_untraced():
            return match
        match.over = True
        del state.open[number]
        for waiter in match.waiters:
            self._wake(waiter)
        return None

    def _wake(self, thread: ReplayThread) -> None:
        thread.blocked_at = None
        self._ready.append(thread)


def _is_ordered(channel: Channel) -> bool:
    return channel.receiver is None and not channel.creation

"""Play the ranks' calls against each other until none can go on.

The replay is stricter than the backends: a rank waits in each collective, even an asynchronous one,
until all members have come. Whatever gets through that has one order on every rank. Sends and
receives hold a rank only where it waited for them. Each event is played once.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pgcollection.diagnose.compare import disagreement
from pgcollection.diagnose.faults import Fault
from pgcollection.diagnose.model import Call, Channel, Ending, Group, Site, Trace


class Ledger:
    """One channel: which of its calls each member's trace covers, and those still open."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.counts: dict[int, int] = {}
        """For each rank, the calls that it made here, dropped ones included."""
        self.threads: dict[int, int] = {}
        self.open: dict[int, Meeting] = {}
        self.first_parting: Mapping[int, Call] = {}
        """The first calls that agreed but came from different lines."""
        self.untraced: list[int] = []
        self._spans: dict[int, tuple[int, float]] = {}
        self._starts: list[int] = []
        self._stops: list[float] = []

    def cover(self, traces: Mapping[int, Trace]) -> None:
        """A member is awaited only at calls that its trace would show, had it made them."""
        if self.channel.receiver is not None and self.channel.sender is None:
            return
        for rank in self.channel.members:
            if (trace := traces.get(rank)) is not None:
                stop = self.counts.get(rank, 0) if trace.ending is Ending.CUT else float("inf")
                start = trace.dropped.get(self.channel, 0)
                self._spans[rank] = start, max(start, stop)
            else:
                self.untraced.append(rank)
        self._starts = sorted(start for start, _ in self._spans.values())
        self._stops = sorted(stop for _, stop in self._spans.values())

    def expected_count(self, number: int) -> int:
        return bisect_right(self._starts, number) - bisect_right(self._stops, number)

    def expected(self, number: int) -> Iterator[int]:
        return (rank for rank, (start, stop) in self._spans.items() if start <= number < stop)


@dataclass(slots=True, eq=False)
class Meeting:
    """The n-th call on a channel, on all its members."""

    ledger: Ledger
    number: int
    awaited: int
    calls: dict[int, Call] = field(default_factory=dict)
    waiters: list["Thread"] = field(default_factory=list)
    over: bool = False
    failed: bool = False

    def absent(self) -> list[int]:
        return [rank for rank in self.ledger.expected(self.number) if rank not in self.calls]


@dataclass(slots=True, eq=False)
class Thread:
    trace: Trace
    steps: Iterator[int]
    """Indices of the events still to play."""
    ledgers: list[Ledger | None]
    numbers: list[int]
    blocked_at: Meeting | None = None
    only_strictly: bool = False
    """Blocked by the replay's strictness: the real call was asynchronous."""
    unwaited: dict[int, Meeting] = field(default_factory=dict)
    let_pass: set[tuple[Ledger, Site, bool]] = field(default_factory=set)


class Replay:
    def __init__(self, traces: Sequence[Trace], disputed: Collection[Group] = ()) -> None:
        """Ranks stop where they create one of the `disputed` groups."""
        self.traces = {trace.rank: trace for trace in traces}
        self.ledgers: dict[Channel, Ledger] = {}
        self.threads: dict[int, dict[int, Thread]] = {t.rank: self._split(t) for t in traces}
        self.mismatches: list[Fault] = []
        self.disputes_reached: list[Group] = []
        self._disputed = disputed
        for ledger in self.ledgers.values():
            ledger.cover(self.traces)
        self._ready = deque(t for threads in self.threads.values() for t in threads.values())

    def run(self) -> None:
        """Go on until every thread has ended or is blocked."""
        while self._ready:
            self._advance(self._ready.popleft())

    def release(self, thread: Thread) -> None:
        """Let a thread go past its meeting now, and whenever it makes that call again."""
        if (meeting := thread.blocked_at) is not None:
            meeting.waiters.remove(thread)
            site = meeting.calls[thread.trace.rank].site
            thread.let_pass.add((meeting.ledger, site, thread.only_strictly))
            self._wake(thread)

    def open_meetings(self) -> Iterator[Meeting]:
        """The oldest meeting of each channel that some member has not come to."""
        return (led.open[min(led.open)] for led in self.ledgers.values() if led.open)

    def judge(self, meeting: Meeting) -> None:
        """Compare the calls so far. Nobody gets past a meeting at which they disagree."""
        if not meeting.failed and (fault := disagreement(meeting.calls)) is not None:
            meeting.failed = True
            self.mismatches.append(fault)

    def _split(self, trace: Trace) -> dict[int, Thread]:
        """Number the calls on each channel, and sort the events by thread."""
        rank, events = trace.rank, trace.events
        ledgers: list[Ledger | None] = [None] * len(events)
        numbers = [0] * len(events)
        steps: defaultdict[int, list[int]] = defaultdict(list)
        ledger_of = self._ledgers_of(trace)
        for index, event in enumerate(events):
            if isinstance(event, int):
                steps[getattr(events[event], "thread", 0)].append(index)
                continue
            steps[event.thread].append(index)
            ledger = ledgers[index] = ledger_of[event]
            numbers[index] = ledger.counts[rank]
            ledger.counts[rank] += 1
        return {key: Thread(trace, iter(own), ledgers, numbers) for key, own in steps.items()}

    def _ledgers_of(self, trace: Trace) -> dict[Call, Ledger]:
        channels = {call: call.channel(trace.rank) for call in dict.fromkeys(trace.calls())}
        # What a receive from any rank took is unknown, so no receive beside it can be paired.
        blurred = {
            c.group for c in channels.values() if c.receiver is not None and c.sender is None
        }
        for group in blurred:
            for sender in group.ranks:
                for tag in {channel.tag for channel in channels.values()}:
                    trace.dropped[Channel(group, False, sender, trace.rank, tag)] = 1 << 62
        ledgers = {}
        for call, channel in channels.items():
            if trace.rank not in channel.members or (call.op == "recv" and call.group in blurred):
                channel = Channel(call.group, receiver=trace.rank)  # It meets nobody.
            if (ledger := self.ledgers.get(channel)) is None:
                ledger = self.ledgers[channel] = Ledger(channel)
            ledger.counts[trace.rank] = trace.dropped.get(channel, 0)
            ledger.threads[trace.rank] = call.thread
            ledgers[call] = ledger
        return ledgers

    def _advance(self, thread: Thread) -> None:
        events = thread.trace.events
        for index in thread.steps:
            event = events[index]
            if isinstance(event, int):
                meeting, must_wait = thread.unwaited.pop(event, None), True
                if meeting is None or meeting.over:
                    continue
            else:
                meeting, must_wait = self._arrive(thread, index, event), event.blocking
                if meeting is None:
                    continue
                if not must_wait:
                    thread.unwaited[index] = meeting
                if not (must_wait or meeting.failed or _is_ordered(meeting.ledger.channel)):
                    continue
            if thread.let_pass and not meeting.failed:
                site = meeting.calls[thread.trace.rank].site
                if (meeting.ledger, site, not must_wait) in thread.let_pass:
                    continue
            thread.blocked_at, thread.only_strictly = meeting, not must_wait
            meeting.waiters.append(thread)
            return

    def _arrive(self, thread: Thread, index: int, call: Call) -> Meeting | None:
        """Enter a call. Returns its meeting unless that is now over."""
        ledger, number = thread.ledgers[index], thread.numbers[index]
        assert ledger is not None
        if (meeting := ledger.open.get(number)) is None:
            meeting = ledger.open[number] = Meeting(ledger, number, ledger.expected_count(number))
        meeting.calls[thread.trace.rank] = call
        meeting.awaited -= 1
        if self._disputed and call.op == "new_group" and call.group in self._disputed:
            self.disputes_reached.append(call.group)
            meeting.failed = True
        if meeting.awaited > 0 or meeting.failed:
            return meeting
        for other in meeting.calls.values():
            if other.terms != call.terms or other.sends or other.totals:
                self.judge(meeting)
                break
            if not ledger.first_parting and other.site != call.site:
                ledger.first_parting = meeting.calls
        if meeting.failed:
            return meeting
        meeting.over = True
        del ledger.open[number]
        for waiter in meeting.waiters:
            self._wake(waiter)
        return None

    def _wake(self, thread: Thread) -> None:
        thread.blocked_at = None
        self._ready.append(thread)


def _is_ordered(channel: Channel) -> bool:
    return channel.receiver is None and not channel.creation

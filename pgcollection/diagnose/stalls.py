"""When no rank can go on: who waits for whom, and who is at the end of the line."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from pgcollection.diagnose.compare import LOSS_TRACKER_REMEDY, reduces_loss_tracker
from pgcollection.diagnose.faults import Fault, Kind, Part, describe
from pgcollection.diagnose.model import NEW_GROUP, Call, Channel, Ending, Trace
from pgcollection.diagnose.replay import Meeting, Replay, Thread

CREATION_REMEDY = (
    "Every rank of the job must make every new_group call, in the same order and with the same "
    "ranks, also for groups that it is not in. For one group a rank, use "
    "torch.distributed.new_subgroups_by_enumeration."
)
ORDER_REMEDY = (
    "Issue these calls in one order on every rank. If the order follows the data or the timing of "
    "backward hooks, finish one before starting the other. If one side never makes the call that "
    "the other is in, remove the condition that skips it."
)
P2P_ORDER_REMEDY = (
    "Let one side send first and the other receive first, or put both calls in one "
    "batch_isend_irecv."
)


class Link(NamedTuple):
    """`meeting` waits for these threads, which are all blocked at the cycle's next meeting."""

    meeting: Meeting
    threads: list[Thread]


def find_cycles(replay: Replay) -> Iterator[list[Link]]:
    """All pairs of meetings that wait for each other; then, in one walk, longer cycles."""
    edges = {
        meeting: _waits_for(replay, meeting)
        for ledger in replay.ledgers.values()
        for meeting in ledger.open.values()
        if meeting.waiters and not meeting.failed
    }
    order = {meeting: index for index, meeting in enumerate(edges)}
    pairs = [
        [meeting, other]
        for meeting, targets in edges.items()
        for other in targets
        if order.get(other, -1) > order[meeting] and meeting in edges[other]
    ]
    paired = {meeting for pair in pairs for meeting in pair}
    rest = {meeting: targets for meeting, targets in edges.items() if meeting not in paired}
    for cycle in (*pairs, *_disjoint_cycles(rest)):
        steps = zip(cycle, cycle[1:] + cycle[:1], strict=True)
        yield [Link(meeting, edges[meeting][following]) for meeting, following in steps]


def _disjoint_cycles(edges: Mapping[Meeting, Iterable[Meeting]]) -> Iterator[list[Meeting]]:
    untried = {meeting: iter(targets) for meeting, targets in edges.items()}
    for start in edges:
        path, depths = ([start], {start: 0}) if start in untried else ([], {})
        while path:
            target = next(untried[path[-1]], None)
            if target is None or target in depths:
                done = len(path) - 1 if target is None else depths[target]
                if target is not None:
                    yield path[done:]
                for meeting in path[done:]:
                    del untried[meeting], depths[meeting]
                del path[done:]
            elif target in untried:
                depths[target] = len(path)
                path.append(target)


def _waits_for(replay: Replay, meeting: Meeting) -> dict[Meeting, list[Thread]]:
    targets: dict[Meeting, list[Thread]] = {}
    for rank in meeting.absent():
        thread = _thread_due(replay, meeting, rank)
        if thread and thread.blocked_at:
            targets.setdefault(thread.blocked_at, []).append(thread)
    return targets


def _thread_due(replay: Replay, meeting: Meeting, rank: int) -> Thread | None:
    return replay.threads[rank].get(meeting.ledger.threads.get(rank, 0))


def skipped_call(replay: Replay, cycle: list[Link]) -> Fault | None:
    """The fault behind a cycle that is there because one side leaves a call out."""
    for meeting, threads in cycle:
        if ranks := [thread.trace.rank for thread in threads if _skips(meeting, thread)]:
            return _absence(replay, meeting, ranks)
    return None


def _skips(meeting: Meeting, thread: Thread) -> bool:
    rank, counts = thread.trace.rank, meeting.ledger.counts
    caller, call = next(iter(meeting.calls.items()))
    if thread.trace.ending is Ending.FINISHED:
        return counts.get(rank, 0) < counts[caller]
    # A stuck rank's future is unknown, but a barrier says that it is done with what came before.
    assert thread.blocked_at is not None
    in_barrier = thread.blocked_at.calls[rank].op.endswith("barrier")
    return in_barrier and not call.op.endswith("barrier") and counts.get(rank, 0) <= meeting.number


def _any_call(meeting: Meeting) -> Call:
    return next(iter(meeting.calls.values()))


def cycle_fault(cycle: list[Link], *, hazard: str = "") -> Fault:
    """`hazard` says why the job may get through, if it may."""
    parts = []
    for link in cycle:
        wanted = _any_call(link.meeting)
        for thread in link.threads:
            rank = thread.trace.rank
            assert thread.blocked_at is not None
            call = thread.blocked_at.calls[rank]
            due = {"send": "recv", "recv": "send"}.get(wanted.op, wanted.op)
            due += f" with tag {wanted.tag}" if wanted.tag != call.tag else ""
            parts.append(Part(rank, f"enters {_brief(call)} before its {due}", call))
    calls = [part.call for part in parts if part.call]
    groups = tuple(dict.fromkeys(call.group for call in calls))
    if any(call.op == NEW_GROUP for call in calls):
        summary = "the ranks create groups in different orders"
        return Fault("group-creation", groups, summary, tuple(parts), CREATION_REMEDY, bool(hazard))
    summary = "each side waits in a call that the other has not reached: a deadlock"
    if hazard:
        summary = (
            f"the ranks issue these calls in different orders. {hazard}, so this is a hazard, "
            "not a proven deadlock"
        )
    remedy = P2P_ORDER_REMEDY if all(call.peer is not None for call in calls) else ORDER_REMEDY
    if any(map(reduces_loss_tracker, calls)):
        remedy = LOSS_TRACKER_REMEDY
    return Fault("order-cycle", groups, summary, tuple(parts), remedy, bool(hazard))


def _brief(call: Call) -> str:
    return describe(call, values=False)


def find_absences(replay: Replay, *, other_faults: bool) -> list[Fault]:
    """Meetings that a member will never come to, though nothing else holds it up."""
    sure: list[Fault] = []
    doubtful: list[Fault] = []
    behind_untraced = {t.rank for t in replay.traces.values() if _untraced_partners(replay, t)}
    blamed = set(behind_untraced)
    candidates = []
    for meeting in replay.open_meetings():
        absent = [] if meeting.failed else meeting.absent()
        if ended := [rank for rank in absent if not _is_held_up(replay, meeting, rank)]:
            candidates.append((len(ended) < len(absent), len(meeting.calls), meeting, ended))
    # A rank that has ended is missed by all its groups in turn. Name it once, at the call that it
    # most likely was to make next: one that lacks nobody else, in the smallest group.
    for *_, meeting, ended in sorted(candidates, key=lambda candidate: candidate[:2]):
        absent = [rank for rank in ended if rank not in blamed]
        blamed.update(absent)
        # When one rank fails, the launcher kills the rest wherever they are.
        certain = [rank for rank in absent if replay.traces[rank].ending is not Ending.STOPPED]
        if certain or absent:
            (sure if certain else doubtful).append(_absence(replay, meeting, certain or absent))
    if sure or other_faults:
        return sure
    return doubtful or list(_waits_for_untraced(replay, behind_untraced))


def _is_held_up(replay: Replay, meeting: Meeting, rank: int) -> bool:
    thread = _thread_due(replay, meeting, rank)
    if thread is None or thread.blocked_at is not None:
        return thread is not None
    # NCCL can hold the host inside an asynchronous call too, while it connects.
    last = thread.unwaited.get(len(thread.trace.events) - 1)
    return thread.trace.ending is Ending.STOPPED and last is not None and not last.over


def _absence(replay: Replay, meeting: Meeting, absent: list[int]) -> Fault:
    call, ledger = _any_call(meeting), meeting.ledger
    parts = [_whereabouts(replay, meeting, rank) for rank in absent]
    parts += [Part(rank, f"enters {describe(c)}", c) for rank, c in meeting.calls.items()]
    kind: Kind = "missing-rank"
    summary = f"not every member joins {call.op}"
    remedy = (
        "Every member must make this call. Look for a condition, an empty container or an early "
        "return that lets the absent rank pass it by; else see that rank's log and stack."
    )
    finished = all(replay.traces[rank].ending is Ending.FINISHED for rank in absent)
    if call.op == NEW_GROUP:
        kind, summary, remedy = "group-creation", "not every member creates it", CREATION_REMEDY
    elif call.peer is not None and finished:
        kind, summary = "p2p-mismatch", f"nothing answers a {call.op}"
        remedy = "Pair each send with one recv on the same group; `src` and `dst` are global ranks."
    elif reduces_loss_tracker(call):
        remedy = LOSS_TRACKER_REMEDY
    elif call.peer is None:  # If the calls after a skipped one look alike, the gap shows late.
        parts += [
            Part(rank, "earlier, at the first call that came from different lines, was here", c)
            for rank, c in ledger.first_parting.items()
        ]
    return Fault(kind, (call.group,), summary, tuple(parts), remedy)


def _whereabouts(replay: Replay, meeting: Meeting, rank: int) -> Part:
    trace, thread = replay.traces[rank], _thread_due(replay, meeting, rank)
    if thread and thread.blocked_at:
        call = thread.blocked_at.calls[rank]
        return Part(rank, f"never joins; goes on to {_brief(call)}", call)
    fate = {Ending.FINISHED: "finishes", Ending.RAISED: f"raises {trace.error}"}.get(
        trace.ending, "is busy elsewhere or was killed"
    )
    last = next((event for event in reversed(trace.events) if isinstance(event, Call)), None)
    if last is None:
        return Part(rank, f"never joins; {fate}")
    return Part(rank, f"never joins; {fate}; its last call is {_brief(last)}", last)


def _untraced_partners(replay: Replay, trace: Trace) -> list[int]:
    """The ranks without a trace that this one was last seen waiting for."""
    call = trace.last_call()
    if call is None or trace.ending in (Ending.FINISHED, Ending.CUT):
        return []
    ledger = replay.ledgers.get(call.channel(trace.rank))
    return ledger.untraced if ledger else []


def _waits_for_untraced(replay: Replay, ranks: Iterable[int]) -> Iterator[Fault]:
    stuck: dict[Channel, list[Part]] = {}
    for rank in sorted(ranks):
        trace = replay.traces[rank]
        call = trace.last_call()
        assert call is not None
        if (channel := call.channel(rank)) not in stuck:
            stuck[channel] = [Part(r, "left no trace") for r in _untraced_partners(replay, trace)]
        stuck[channel].append(Part(rank, f"last seen in {describe(call)}", call))
    # A call that lacks a traced member too merely waits behind one that does not.
    first = [parts for channel, parts in stuck.items() if len(parts) == len(channel.members)]
    for parts in first or stuck.values():
        call = parts[-1].call
        assert call is not None
        yield Fault(
            "missing-rank",
            (call.group,),
            f"the traced members agree on {call.op}, so they probably wait for one with no trace",
            tuple(parts),
            "Find that rank's file, or see its log: a rank that dies, or that never enters the "
            "call, writes no Flight Recorder dump.",
        )

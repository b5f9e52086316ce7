"""Replay the traces until no rank can go on. What is then open is the graph of waits."""

from collections.abc import Sequence

from pgcollection.diagnose.analysis import rules
from pgcollection.diagnose.analysis.compare import creation_disputes, crossed_sends
from pgcollection.diagnose.analysis.faults import (
    Fault,
    RankAction,
    are_few,
    describe,
)
from pgcollection.diagnose.analysis.graph import Absentee, Edge, OpenCall, Standing, WaitGraph
from pgcollection.diagnose.analysis.replay import CallMatch, Replay, ReplayThread
from pgcollection.diagnose.model import NO_GROUP, Call, Ending, Evidence, Trace, is_nccl

_ELSEWHERE = OpenCall(Call("", NO_GROUP), {})
"""Holds a rank up, and leads nowhere."""


def faults_in_traces(evidence: Evidence) -> list[Fault]:
    """A cycle that the job may get through is noted and stepped over, to see what else is wrong."""
    disputes = creation_disputes(evidence.traces)
    replay = Replay(evidence.traces, disputes)
    hazards: list[Fault] = []
    while True:
        replay.run()
        graph, matches = _graph(replay, evidence)
        faults = rules.mismatched_calls(graph)
        noted = len(hazards)
        for cycle in graph.cycles():
            threads = [_threads(replay, edge, matches[edge.call]) for edge in cycle]
            if excuse := _excuse(cycle, threads, evidence.simulated):
                hazards.append(rules.deadlock(graph, cycle, hazard=excuse))
                _step_over(replay, [thread for side in threads for thread in side])
        if len(hazards) == noted:
            break
    # After one dispute, every later name is off too.
    faults[:0] = [fault for group, fault in disputes.items() if group in replay.disputes_reached][
        :1
    ]
    if not faults and not hazards and not any(graph.cycles()):
        faults += crossed_sends(evidence.traces)
    faults = rules.faults_in(graph, faults)
    certain = {frozenset(fault.groups) for fault in faults if fault.kind == "order-cycle"}
    return faults + [fault for fault in hazards if frozenset(fault.groups) not in certain]


def _threads(replay: Replay, edge: Edge, match: CallMatch) -> list[ReplayThread]:
    return [thread for rank in edge.ranks if (thread := replay.thread_due(match, rank))]


def _excuse(cycle: list[Edge], sides: list[list[ReplayThread]], simulated: bool) -> str:
    """Why the job may get through this cycle, or "" if it cannot."""
    if any(map(rules.skippers, cycle)):
        return ""
    if any(all(thread.only_strictly for thread in side) for side in sides):
        return "They need not block the caller"
    if simulated or any(t.trace.ending is not Ending.FINISHED for side in sides for t in side):
        return ""
    # With NCCL the code runs to its end even if the GPU hangs, so some call must be able to pass.
    for call in (call for edge in cycle for call in edge.call.calls.values()):
        if call.is_one_way or not (call.blocking or call.is_transfer):
            return "This run reached its end"
    return ""


def _step_over(replay: Replay, threads: list[ReplayThread]) -> None:
    for thread in [thread for thread in threads if thread.only_strictly] or threads:
        replay.release(thread)


def _graph(replay: Replay, evidence: Evidence) -> tuple[WaitGraph, dict[OpenCall, CallMatch]]:
    nodes = {match: _open_call(replay, match) for match in replay.open_matches()}
    absentees = {}
    missing = {rank for state in replay.states.values() for rank in state.untraced}
    for match, node in nodes.items():
        for rank in match.absent():
            node.lacks[rank] = holders = _holders(replay.thread_due(match, rank), nodes)
            if not holders and rank not in absentees:
                absentees[rank] = _traced(replay.traces[rank], others_are_missing=bool(missing))
        if match.waits_for_untraced():
            node.lacks |= dict.fromkeys(match.state.untraced, ())
    standing, inferred = (
        Standing.SILENT,
        "that it is frozen or dead, and its dump was not just lost",
    )
    reason = "other ranks wait for it, and it has left no dump here"
    if not _could_not_dump(missing, evidence):
        standing, inferred = Standing.UNKNOWN, ""
        reason = "ranks wait for others whose files are not here, and may be waiting too"
    for rank in missing:
        action = RankAction(rank, "left no trace")
        absentees[rank] = Absentee(standing, action, reason=reason, inferred=inferred)
    return WaitGraph(list(nodes.values()), absentees), {n: m for m, n in nodes.items()}


def _open_call(replay: Replay, match: CallMatch) -> OpenCall:
    state, (caller, call) = match.state, next(iter(match.calls.items()))
    made = {rank: state.counts.get(rank, 0) for rank in match.absent()}
    finished = {rank for rank in made if replay.traces[rank].ending is Ending.FINISHED}
    skipped_by = {rank for rank in finished if made[rank] < state.counts[caller]}
    # If the calls after a skipped one look alike, the gap shows late.
    words = "earlier, at the first call that came from different lines, was here"
    divergence = {} if call.is_transfer else state.first_divergence
    return OpenCall(
        call,
        match.calls,
        state.channel.members,
        skipped_by=skipped_by,
        joined_later_by={rank for rank in made if made[rank] > match.number},
        clues=[RankAction(rank, words, earlier) for rank, earlier in divergence.items()],
    )


def _holders(thread: ReplayThread | None, nodes: dict[CallMatch, OpenCall]) -> Sequence[OpenCall]:
    if thread is None:
        return ()
    if thread.blocked_at:
        return [nodes.get(thread.blocked_at, _ELSEWHERE)]
    # NCCL can hold the host inside an asynchronous call too, while it connects.
    last = thread.unwaited.get(len(thread.trace.events) - 1)
    return [_ELSEWHERE] if thread.trace.ending is Ending.STOPPED and last and not last.over else ()


def _traced(trace: Trace, *, others_are_missing: bool) -> Absentee:
    last = next((event for event in reversed(trace.events) if isinstance(event, Call)), None)
    standing, fate, reason = Standing.ENDED, f"raises {trace.error}", ""
    if trace.ending is Ending.FINISHED:
        fate = "finishes"
    elif trace.ending is not Ending.RAISED:
        standing, fate = Standing.BUSY, "is busy elsewhere or was killed"
        on_nccl = any(is_nccl(group.backend) for group in trace.groups)
        # Ranks dump at different moments, and NCCL's host waits for its GPU outside any call.
        if others_are_missing and (trace.was_at_work if trace.is_dump else on_nccl):
            standing = Standing.UNKNOWN
            reason = "a rank that seems busy may be waiting for one that left no trace"
    if last:
        fate += f"; its last call is {describe(last, values=False)}"
    action = RankAction(trace.rank, f"never joins; {fate}", last)
    return Absentee(standing, action, trace.error, reason)


def _could_not_dump(missing: set[int], evidence: Evidence) -> bool:
    """A frozen or dead rank writes no dump. But every rank begins a trace, and a folder that was
    not copied takes away the dumps of a whole host, whose ranks are neighbours.
    """
    are_dumps = all(trace.is_dump for trace in evidence.traces)
    are_apart = not any(rank + 1 in missing for rank in missing)
    return are_dumps and are_apart and are_few(missing, evidence.traces) and not evidence.unread

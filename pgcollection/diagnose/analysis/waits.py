"""The graph of waits that logs, stacks and NCCL's counters show.

A rank that reports no stuck call may be the cause. But its report may as well have been cut from
the log, or have come too late to be printed. `_is_really_silent` tells those cases apart.
"""

import signal
from collections import Counter, defaultdict
from collections.abc import Collection

from pgcollection.diagnose import model
from pgcollection.diagnose.analysis.graph import Absentee, OpenCall, Standing, WaitGraph
from pgcollection.diagnose.analysis.grid import KnownGrid
from pgcollection.diagnose.analysis.mismatches import are_few, disagreement
from pgcollection.diagnose.model import NO_GROUP, Call, Evidence, Group, Process, Symptom, Wait
from pgcollection.diagnose.report import Side, field_of, plural
from pgcollection.diagnose.sites import entered_call, site_of
from pgcollection.grid.ranges import name_ranks

_MANY = 7
"""A host's other ranks. A log is unlikely to hold so many reports and end just before the last."""
Waits = dict[int, list[Wait]]


def graph_of_logs(evidence: Evidence, grid: KnownGrid) -> WaitGraph:
    waits, processes = _first_waits(evidence) | _unclear_stacks(evidence), evidence.processes
    counted = [] if evidence.is_moving else _counted_calls(evidence, grid)
    calls, proofs = [], _furthest_behind(counted)
    for group, by_rank in _reported_calls(waits, grid):
        calls.append(_node(group, by_rank, evidence, grid))
        proofs = _lagging(calls[-1], by_rank, evidence) | proofs
    calls += counted
    held = _link(calls, proofs)

    idle = {rank for rank in processes if not _was_in_a_call(processes[rank])}
    idle = idle.union(model.unseen(range(grid.world_size), processes)) - held
    awaited = idle & {rank for call in calls for rank in call.lacks}
    if not awaited and (vague := [call for call in calls if not call.members]):
        awaited = idle  # A call whose members are unknown may lack anyone.
        nearest = min(vague, key=lambda call: (call.call.is_transfer, -len(call.calls)))
        nearest.lacks |= dict.fromkeys(sorted(idle), ())
    absentees = _absentees(evidence, waits, awaited, proofs, is_alone=len(idle) == 1)

    # Where all members are in a call, the network or a GPU may be what holds everything up.
    held_up = {rank for call in calls if call.lacks for rank in call.calls}
    is_full = any(c.members and not c.lacks and held_up.isdisjoint(c.calls) for c in calls)
    is_whole = (evidence.ended or evidence.aborted) and not (evidence.damage or idle or is_full)
    if counted:  # NCCL has asked every rank about every communicator.
        is_whole = all(each.standing is not Standing.BUSY for each in absentees.values())
    gap = _gap(evidence, idle, is_full)
    return WaitGraph(calls, absentees, from_logs=True, is_whole=is_whole, gap=gap)


def _first_waits(evidence: Evidence) -> Waits:
    """Once one rank has gone, the others fail in calls that have nothing to do with the cause."""
    first = {}
    for rank, process in sorted(evidence.processes.items()):
        for symptom in Symptom:
            if waits := [wait for wait in process.waits if wait.symptom is symptom]:
                grouped = sorted((w for w in waits if w.group), key=lambda w: w.sequence or 0)
                first[rank] = grouped or [max(waits, key=lambda w: (bool(w.stack), bool(w.op)))]
                break
    return first


def _unclear_stacks(evidence: Evidence) -> Waits:
    """Under NCCL a rank waits at its next `.item()`, which a stack of Python frames does not show.

    So ranks at a line that says nothing are taken to wait, but for a few that alone stand apart.
    """
    sampled = {rank: process for rank, process in evidence.processes.items() if process.stack}
    waits, places = {}, defaultdict(set)
    for rank, process in sampled.items():
        if not (process.waits or process.works_at or process.moved):
            waits[rank] = [Wait(Symptom.STACK, stack=process.stack)]
            places[process.stack[0]].add(rank)
    if len(places) in (1, 2) and not any(process.works_at for process in sampled.values()):
        odd = min(places.values(), key=len)
        is_rarest = len(places) == 1 or 2 * len(odd) < len(waits)
        if is_rarest and (len(odd) == 1 or are_few(odd, sampled.keys() - odd)):
            return {rank: waits[rank] for rank in waits if rank not in odd}
    return waits


def _reported_calls(waits: Waits, grid: KnownGrid) -> list[tuple[Group, dict[int, Wait]]]:
    """Sort the ranks' reports by the call that they tell of."""
    # The groups of one `split_group` can have one name. Then two ranks claim one position.
    claims = Counter(c for own in waits.values() for c in {(w.group, w.position) for w in own})
    ambiguous = {"", *(group.name for (group, _), count in claims.items() if group and count > 1)}
    calls: defaultdict[tuple[Group, object], dict[int, Wait]] = defaultdict(dict)
    for rank, own in waits.items():
        reported = set()
        for wait in own:
            if wait.group is None:  # Ranks with equal stacks are taken to be in one call.
                calls[NO_GROUP, (wait.symptom, wait.op, wait.stack)][rank] = wait
                continue
            name, description = wait.group.name, wait.group.description
            if members := grid.members(field_of(description), rank):
                name = description
            elif name in ambiguous:
                name = f"of rank {rank}"
            group = Group(name, members, description)
            if Call(wait.op).is_transfer:  # Each rank numbers those for itself.
                calls[group, "transfer"].setdefault(rank, wait)
            elif group not in reported:
                reported.add(group)
                calls[group, wait.sequence][rank] = wait
    return [(group, by_rank) for (group, _), by_rank in calls.items()]


def _node(group: Group, waits: dict[int, Wait], evidence: Evidence, grid: KnownGrid) -> OpenCall:
    # The watchdog calls a barrier an all-reduce, and the log may have only some ranks' stacks.
    barriers = {(w.op, w.elements) for w in waits.values() if "barrier" in entered_call(w.stack)}
    calls = {}
    for rank, wait in waits.items():
        op, shapes = _op_in(wait), () if wait.elements is None else ((wait.elements,),)
        if (wait.op, wait.elements) in barriers:
            op, shapes = "barrier", ()
        calls[rank] = Call(op, group, site_of(wait.stack), shapes=shapes)
    rank, wait = next(iter(waits.items()))
    node = OpenCall(calls[rank], calls, group.ranks, wait.symptom.value)
    # A log says neither who is a transfer's peer, nor which collectives were coalesced.
    if wait.group is None or (node.call.is_transfer and len(group.ranks) != 2):
        node.members = ()
        return node
    ops = {each.op for each in waits.values()}
    if not node.call.is_transfer:
        node.sequence = wait.sequence
        if "" not in ops and ("coalesced call" not in ops or len(ops) == 1):
            node.mismatch = disagreement(calls)
    if node.mismatch:
        node.mismatch.proved = "they time out at one sequence number of one group"
        if 2 * (len(calls) - len(node.mismatch.suspects)) <= len(group.ranks):
            node.mismatch.suspects = list(calls)  # An excerpt's majority is none.
        return node
    members = group.ranks or grid.sure_members(field_of(group.description), rank)
    absent = [member for member in members if member in evidence.processes and member not in waits]
    node.lacks = dict.fromkeys(absent + model.unseen(members, evidence.processes), ())
    return node


def _op_in(wait: Wait) -> str:
    if op := wait.op or entered_call(wait.stack):
        return op
    if any("p2p_communication" in frame.file for frame in wait.stack):
        return "batch_isend_irecv"
    return "a synchronisation" if wait.symptom is Symptom.STACK else "a call"


def _lagging(call: OpenCall, waits: dict[int, Wait], evidence: Evidence) -> dict[int, str]:
    """What proves of some ranks that they have not made the call."""
    group, processes = next(iter(waits.values())).group, evidence.processes
    if group is None or call.sequence is None:
        return {}
    proofs = {}
    for rank in call.lacks.keys() & processes.keys():
        only_lost_peers = {wait.symptom for wait in processes[rank].waits} == {Symptom.ERROR}
        if processes[rank].enqueued.get(group.name, call.sequence) < call.sequence:
            proofs[rank] = "its own status line shows that it never made this call"
        elif processes[rank].saw_timeout and only_lost_peers and not evidence.damage:
            proofs[rank] = "it saw its peers time out, and failed only when they had gone"
    if len(proofs) > len(waits):  # The one that is ahead is then the odd one.
        proofs = {}
    for rank, wait in waits.items():
        for position in processes[rank].lagging.get((wait.position, call.sequence), ()):
            if position < len(call.members) and call.members[position] in call.lacks:
                proofs[call.members[position]] = "torch's desync report says that it never joined"
    return proofs


def _counted_calls(evidence: Evidence, grid: KnownGrid) -> list[OpenCall]:
    """On each communicator, the ranks that have launched the most calls wait for the others."""
    counts: defaultdict[model.Tally, dict[int, int]] = defaultdict(dict)
    for rank, process in sorted(evidence.processes.items()):
        for tally, count in process.launched.items():
            counts[tally][rank] = count
    calls = []
    for (name, op, size, most), by_rank in counts.items():
        members = model.compact(list(by_rank))
        group = Group(name, members, grid.field_with(members, size))
        ahead = {rank: evidence.processes[rank] for rank in members if by_rank[rank] == most}
        stacks = {rank: process.stack for rank, process in ahead.items() if not process.works_at}
        if size == grid.world_size and any("barrier" in entered_call(s) for s in stacks.values()):
            op = "barrier"
        made = {rank: Call(op, group, site_of(stack)) for rank, stack in stacks.items()}
        calls.append(OpenCall(Call(op, group), made, members, "has launched"))
        calls[-1].lacks = {rank: () for rank in members if rank not in ahead}
    return calls


def _furthest_behind(calls: list[OpenCall]) -> dict[int, str]:
    """A rank that waits for another lags on some communicators. That other lags on one more."""
    lags = Counter(rank for call in calls for rank in call.lacks)
    ahead = {rank for call in calls for rank in call.calls}
    most = max((lags[rank] for rank in lags.keys() - ahead), default=0)
    proof = "NCCL counts fewer calls from it than from its peers"
    return {rank: proof for rank, count in lags.items() if count == most}


def _link(calls: list[OpenCall], lagging: Collection[int]) -> set[int]:
    """Lead each edge to the calls that hold its rank up. Returns the ranks that are held."""
    holders = defaultdict(list)
    for call in calls:
        for rank in call.calls:
            # What we cannot follow does not excuse a rank that is known to lag.
            if rank not in lagging or call.call.group is not NO_GROUP:
                holders[rank].append(call)
    for call in calls:
        call.lacks = {rank: holders.get(rank, ()) for rank in call.lacks}
    return set(holders)


def _was_in_a_call(process: Process) -> bool:
    """The watchdog ends a waiting rank by aborting it. The heartbeat monitor aborts others too."""
    by_monitor = process.stuck_watchdog or process.saw_timeout
    return process.exit_code == -signal.SIGABRT and not by_monitor


def _absentees(
    evidence: Evidence, waits: Waits, awaited: set[int], proofs: dict[int, str], *, is_alone: bool
) -> dict[int, Absentee]:
    """Those of the awaited ranks that something shows to be in no call."""
    others = f"{plural(len(waits), 'rank')} wait{'s' * (len(waits) == 1)}"
    symptoms, is_moving = {own[0].symptom for own in waits.values()}, evidence.is_moving
    unranked = {wait.symptom for process in evidence.unranked for wait in process.waits}
    silence_counts = (
        not evidence.damage
        and unranked <= {Symptom.STACK}  # Else any of those reports may be this rank's.
        and not symptoms <= {Symptom.HINT, Symptom.STACK}
        and len(awaited) <= len(waits)  # Else the others may not have timed out yet.
    )
    absentees = {}
    for rank in sorted(awaited):
        process = evidence.processes.get(rank) or Process()
        if process.stack and rank not in waits:
            if symptoms != {Symptom.HINT} and not (process.moved and is_moving):
                absentees[rank] = _seen_elsewhere(rank, process, others)
        elif rank in proofs:
            site = site_of(waits[rank][0].stack if rank in waits else ())
            side = Side([rank], "has not made the call", site)
            inferred = "that it is neither waiting for another rank, nor just about to come"
            absentees[rank] = Absentee(Standing.BEHIND, side, "", proofs[rank], inferred)
        elif silence_counts and _is_really_silent(rank, evidence, waits, symptoms, is_alone):
            reason = f"it{' alone' * is_alone} reports no stuck call, while {others}"
            absentees[rank] = _silent(rank, process, reason)
    return absentees


def _seen_elsewhere(rank: int, process: Process, others: str) -> Absentee:
    pace, inferred = "is stuck", ""
    if process.moved:
        pace = "is slow, but still moves,"
    elif not process.works_at:
        pace, inferred = "stands apart", "that it is not waiting for its GPU there"
    side = Side([rank], f"is in no call, and {pace} here", site_of(process.stack))
    reason = f"it {pace} in {process.works_at or side.site[0].function}, while {others}"
    proved = "its stack shows it outside torch.distributed"
    return Absentee(Standing.BUSY, side, reason, proved, inferred)


def _is_really_silent(
    rank: int, evidence: Evidence, waits: Waits, symptoms: set[Symptom], is_alone: bool
) -> bool:
    process, has_many = evidence.processes.get(rank) or Process(), len(waits) >= _MANY
    if Symptom.TIMEOUT not in symptoms:  # Peers that lose a connection have lost a rank that ended.
        return is_alone and process.exit_code is not None
    if process.saw_timeout or process.stuck_watchdog:
        return evidence.aborted or evidence.ended or (is_alone and has_many)
    if not is_alone or rank not in evidence.audible or (process.exit_code or 0) > 0:
        return False  # With that exit code it printed a traceback, which is not here.
    # A Gloo rank that waits fails as soon as its peer does. The first NCCL rank to time out may
    # get the others stopped before their turn.
    on_gloo = not any(wait.group or wait.op for own in waits.values() for wait in own)
    return (evidence.ended and (on_gloo or len(waits) > 1)) or (evidence.aborted and has_many)


def _silent(rank: int, process: Process, reason: str) -> Absentee:
    standing, action, premise = Standing.SILENT, "reports nothing", "that the log is whole, and "
    if process.stuck_watchdog or process.saw_timeout:
        news = "that its watchdog is stuck" if process.stuck_watchdog else "another rank's timeout"
        standing, action, premise = Standing.BUSY, f"is alive, and reports only {news}", ""
    inferred = (
        f"{premise}that it never made the call. It may also have made it with a smaller tensor, "
        "which can let one rank through"
    )
    proved = "other ranks wait in calls, and the log has none for this one"
    return Absentee(standing, Side([rank], action), reason, proved, inferred)


def _gap(evidence: Evidence, idle: Collection[int], is_full: bool) -> str:
    """Why no rank may be named, or "" if ranks that wait are no sign of a hang."""
    symptoms, is_counted = evidence.symptoms, any(each.launched for each in evidence.everyone)
    if symptoms <= {Symptom.STACK} and (evidence.is_moving or not (symptoms or is_counted)):
        return ""
    if evidence.damage:
        return f"{evidence.damage}, so a rank that reports nothing may have been waiting too"
    if idle:
        return (
            f"there is no report from {name_ranks(idle)}, but this may be an excerpt, or the job "
            "may have been stopped before they had timed out"
        )
    return "every rank in the evidence waits" + ", and all members are in one call" * is_full

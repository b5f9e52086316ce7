"""The graph of waits that logs, stacks and NCCL's counters show.

A rank that reports no stuck call may be the cause. But its report may as well have been cut from
the log, or have come too late to be printed. `_Silence` tells those cases apart.
"""

import signal
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from pgcollection.diagnose.analysis.faults import RankAction, are_few, place_of
from pgcollection.diagnose.analysis.graph import Absentee, OpenCall, Standing, WaitGraph
from pgcollection.diagnose.analysis.grid import KnownGrid, field_of
from pgcollection.diagnose.model import (
    NO_GROUP,
    Call,
    Group,
    JobLog,
    LoggedGroup,
    ProcessLog,
    Symptom,
    Wait,
    name_unseen,
    unseen,
)
from pgcollection.diagnose.sites import entered_call

_MANY = 7
"""The other ranks of one host. A log is unlikely to hold so many reports and end just before the
one that is missing.
"""
_NEVER_CAME = (
    "that it never made the call. It may also have made it with a smaller tensor, which can let "
    "one rank through"
)


def graph_of(log: JobLog, grid: KnownGrid) -> WaitGraph:
    waits = {rank: own for rank, p in sorted(log.ranks.items()) if (own := _first_waits(p))}
    waits |= _unclear_stacks(log)
    calls, behind = _reported_calls(waits, log, grid)
    counted = [] if log.is_moving else list(_counted_calls(log, grid))
    behind |= _furthest_behind(counted)
    calls += counted
    holders: defaultdict[int, list[OpenCall]] = defaultdict(list)
    for call in calls:
        for rank in call.calls:
            # What we cannot follow does not excuse a rank that is known to lag.
            if rank not in behind or call.call.group is not NO_GROUP:
                holders[rank].append(call)
    for call in calls:
        call.lacks = {rank: holders.get(rank, ()) for rank in call.lacks}

    idle = {*log.ranks, *unseen(range(grid.world_size), log.ranks)} - holders.keys()
    idle -= {rank for rank, process in log.ranks.items() if _was_in_a_call(process)}
    awaited = idle & {rank for call in calls for rank in call.lacks}
    if not awaited and (vague := [call for call in calls if not call.members]):
        awaited = idle  # A call whose members are unknown may lack anyone.
        nearest = min(vague, key=lambda call: (call.call.is_transfer, -len(call.calls)))
        nearest.lacks |= dict.fromkeys(sorted(idle), ())
    silence = _Silence(log, waits, idle, awaited)
    absentees = {rank: silence.absentee(rank, behind.get(rank, "")) for rank in sorted(awaited)}

    # Where all members are in a call, the network or a GPU may be what holds everything up.
    held_up = {rank for call in calls if call.lacks for rank in call.calls}
    is_full = any(c.members and not c.lacks and held_up.isdisjoint(c.calls) for c in calls)
    is_whole = not log.damage and (log.ended or log.aborted) and not idle and not is_full
    if counted:  # NCCL has asked every rank about every communicator.
        is_whole = all(each.standing is not Standing.BUSY for each in absentees.values())
    return WaitGraph(calls, absentees, True, is_whole, _gap(log, grid, idle, is_full))


def _first_waits(process: ProcessLog) -> list[Wait]:
    """Once one rank has gone, the others fail in calls that have nothing to do with the cause."""
    for symptom in Symptom:
        if waits := [wait for wait in process.waits if wait.symptom is symptom]:
            oldest = sorted(waits, key=lambda wait: wait.sequence or 0)
            with_group = [wait for wait in oldest if wait.group]
            return with_group or [max(waits, key=lambda wait: (bool(wait.stack), bool(wait.op)))]
    return []


def _unclear_stacks(log: JobLog) -> dict[int, list[Wait]]:
    """Under NCCL a rank waits at its next `.item()`, which a stack of Python frames does not show.

    So ranks at a line that says nothing are taken to wait, but for a few that alone stand apart.
    """
    stacks = {rank: process for rank, process in log.ranks.items() if process.stack}
    places: defaultdict[object, list[int]] = defaultdict(list)
    for rank, process in stacks.items():
        if not (process.waits or process.works_at or process.moved):
            places[process.stack[0]].append(rank)
    sides = sorted(places.values(), key=len)
    if 0 < len(sides) <= 2 and not any(process.works_at for process in stacks.values()):
        others = stacks.keys() - sides[0]
        is_rarest = len(sides) == 1 or len(sides[0]) < len(sides[1])
        if is_rarest and (len(sides[0]) == 1 or are_few(sides[0], others)):
            del sides[0]
    return {r: [Wait(Symptom.STACK, stack=stacks[r].stack)] for side in sides for r in side}


def _reported_calls(
    waits: dict[int, list[Wait]], log: JobLog, grid: KnownGrid
) -> tuple[list[OpenCall], dict[int, str]]:
    """The calls that ranks report, and what proves of some ranks that they have not made one."""
    shared_names = _shared_names(waits)
    groups: dict[object, Group] = {}
    reports: defaultdict[tuple[Group, object], dict[int, Wait]] = defaultdict(dict)
    for rank, own in waits.items():
        reported: set[Group] = set()
        for wait in own:
            if wait.group is None:  # Ranks with equal stacks are taken to be in one call.
                reports[NO_GROUP, (wait.symptom, wait.op, wait.stack)][rank] = wait
                continue
            name, description, _ = wait.group
            members = grid.members(field_of(description), rank)
            key = description, members or (rank if not name or name in shared_names else name)
            group = groups.setdefault(key, Group(name or "?", members, description, "nccl"))
            if Call(wait.op, group).is_transfer:  # Each rank numbers those for itself.
                reports[group, "transfer"].setdefault(rank, wait)
            elif group not in reported:
                reported.add(group)
                reports[group, wait.sequence][rank] = wait
    calls: list[OpenCall] = []
    behind: dict[int, str] = {}
    for (group, _), by_rank in reports.items():
        calls.append(_open_call(group, by_rank, log, grid))
        behind |= _lagging(calls[-1], by_rank, log)
    return calls, behind


def _shared_names(waits: dict[int, list[Wait]]) -> set[str]:
    """The groups of one `split_group` can have one name. Then two ranks claim one position."""
    claims: Counter[LoggedGroup] = Counter()
    for own in waits.values():
        claims.update({wait.group for wait in own if wait.group})
    return {group.name for group, count in claims.items() if count > 1}


def _open_call(group: Group, waits: dict[int, Wait], log: JobLog, grid: KnownGrid) -> OpenCall:
    # The watchdog calls a barrier an all-reduce, and the log may have only some ranks' stacks.
    barriers = {(w.op, w.elements) for w in waits.values() if "barrier" in entered_call(w.stack)}
    calls = {}
    for rank, wait in waits.items():
        if (wait.op, wait.elements) in barriers:
            calls[rank] = Call("barrier", group, place_of(wait.stack))
        else:
            shapes = () if wait.elements is None else ((wait.elements,),)
            calls[rank] = Call(wait.op or _op_in(wait), group, place_of(wait.stack), shapes=shapes)
    rank, wait = next(iter(waits.items()))
    node = OpenCall(calls[rank], calls, group.ranks, verb=wait.symptom.value)
    ops = {each.op for each in waits.values()}
    # A log says neither which collectives were coalesced, nor who is a transfer's peer.
    is_vague = "" in ops or ("coalesced collective" in ops and len(ops) > 1)
    node.comparable = group is not NO_GROUP and not node.call.is_transfer and not is_vague
    if node.call.is_transfer and len(group.ranks) != 2:
        node.members = ()
    elif wait.group:
        node.sequence = None if node.call.is_transfer else wait.sequence
        members = group.ranks or grid.sure_members(field_of(group.description), rank)
        seen = members if len(members) <= len(log.ranks) else log.ranks
        followed = [*(r for r in seen if r in members), *unseen(members, log.ranks)]
        node.lacks = dict.fromkeys((r for r in followed if r not in waits), ())
    return node


def _op_in(wait: Wait) -> str:
    otherwise = "a synchronisation" if wait.symptom is Symptom.STACK else "a call"
    in_pipeline = any("p2p_communication" in frame.file for frame in wait.stack)
    return entered_call(wait.stack) or ("batch_isend_irecv" if in_pipeline else otherwise)


def _lagging(call: OpenCall, waits: dict[int, Wait], log: JobLog) -> dict[int, str]:
    wait = next(iter(waits.values()))
    if wait.group is None or call.sequence is None:
        return {}
    lagging = {}
    for rank in call.lacks.keys() & log.ranks.keys():
        process = log.ranks[rank]
        only_lost_peers = {own.symptom for own in process.waits} == {Symptom.ERROR}
        if process.enqueued.get(wait.group.name, call.sequence) < call.sequence:
            lagging[rank] = "its own status line shows that it never made this call"
        elif process.saw_timeout and only_lost_peers and not log.damage:
            lagging[rank] = "it saw its peers time out, and failed only when they had gone"
    if len(lagging) > len(waits):  # The one that is ahead is then the odd one.
        lagging = {}
    blamed: set[int] = set()
    for rank, own in waits.items():
        place = own.group.group_rank if own.group else -1
        blamed.update(log.ranks[rank].lagging.get((place, call.sequence), ()))
    for position in blamed:
        if position < len(call.members) and call.members[position] in call.lacks:
            lagging[call.members[position]] = "torch's desync report says that it never joined"
    return lagging


def _counted_calls(log: JobLog, grid: KnownGrid) -> Iterator[OpenCall]:
    """On each communicator, the ranks that have launched the most calls wait for the others."""
    counts: defaultdict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for rank, process in sorted(log.ranks.items()):
        for key, count in process.launched.items():
            counts[key][rank] = count
    for (name, op), by_rank in counts.items():
        (size, most), members = log.communicators[name, op], list(by_rank)
        field = grid.field_with(members) if len(members) == size else ""
        field = "world" if size == grid.world_size else field
        group = Group(
            name.partition("/")[0], members, "default_pg" if field == "world" else field, "nccl"
        )
        ahead = [r for r in members if by_rank[r] == most and not log.ranks[r].works_at]
        if field == "world" and any("barrier" in entered_call(log.ranks[r].stack) for r in ahead):
            op = "barrier"
        calls = {rank: Call(op, group, place_of(log.ranks[rank].stack)) for rank in ahead}
        lacks = dict.fromkeys((rank for rank in members if by_rank[rank] < most), ())
        call = next(iter(calls.values()), Call(op, group))
        yield OpenCall(call, calls, members, dict(lacks), "has launched", comparable=False)


def _furthest_behind(calls: list[OpenCall]) -> dict[int, str]:
    """A rank that waits for another lags on some communicators. That other lags on one more."""
    lags = Counter(rank for call in calls for rank in call.lacks)
    ahead = {rank for call in calls for rank in call.calls}
    most = max((count for rank, count in lags.items() if rank not in ahead), default=0)
    proof = "NCCL counts fewer calls from it than from its peers"
    return {rank: proof for rank, count in lags.items() if count == most}


def _was_in_a_call(process: ProcessLog) -> bool:
    """The watchdog ends a waiting rank by aborting it. The heartbeat monitor aborts others too."""
    by_monitor = process.stuck_watchdog or process.saw_timeout
    return process.exit_code == -signal.SIGABRT and not by_monitor


@dataclass
class _Silence:
    """Whether ranks that report no call really are in none."""

    log: JobLog
    waits: dict[int, list[Wait]]
    idle: Collection[int]
    awaited: Collection[int]

    def __post_init__(self) -> None:
        self._symptoms = {own[0].symptom for own in self.waits.values()}
        self._is_moving = self.log.is_moving
        count = len(self.waits)
        self._others = "1 rank waits" if count == 1 else f"{count:,} ranks wait"
        unranked = {wait.symptom for process in self.log.unranked for wait in process.waits}
        self._counts = (
            not self.log.damage
            and unranked <= {Symptom.STACK}  # Else any of those reports may be this rank's.
            and not self._symptoms <= {Symptom.HINT, Symptom.STACK}
            and len(self.awaited) <= count  # The others may not have timed out yet.
        )

    def absentee(self, rank: int, proof: str) -> Absentee:
        process = self.log.ranks.get(rank) or ProcessLog()
        if process.stack and not process.waits and rank not in self.waits:
            return self._seen(rank, process)
        stack = self.waits[rank][0].stack if rank in self.waits else process.stack
        action = RankAction(rank, _last_words(process, proof), site=place_of(stack))
        if proof:
            inferred = "that it is neither waiting for another rank, nor just about to come"
            return Absentee(Standing.BEHIND, action, proved=proof, inferred=inferred)
        is_alive = process.saw_timeout or process.stuck_watchdog
        standing = Standing.BUSY if is_alive else Standing.SILENT
        return Absentee(
            standing if self._counts and self._is_believable(rank, process) else Standing.UNKNOWN,
            action,
            reason=f"it{' alone' * (len(self.idle) == 1)} reports no stuck call, while "
            + self._others,
            proved=f"{self._others} in calls, and the log has none for this one",
            inferred=_NEVER_CAME if is_alive else f"that the log is whole, and {_NEVER_CAME}",
        )

    def _seen(self, rank: int, process: ProcessLog) -> Absentee:
        site = place_of(process.stack)
        pace = "is stuck" if process.works_at else "stands apart"
        pace = "is slow, but still moves," if process.moved else pace
        activity = process.works_at or site[0].function
        is_lead = not (process.moved and self._is_moving) and self._symptoms != {Symptom.HINT}
        return Absentee(
            Standing.BUSY if is_lead else Standing.UNKNOWN,
            RankAction(rank, f"is in no call, and {pace} here", site=site),
            reason=f"it {pace} in {activity}, while {self._others}",
            proved="its stack shows it outside torch.distributed",
            inferred="" if process.works_at else "that it is not waiting for its GPU there",
        )

    def _is_believable(self, rank: int, process: ProcessLog) -> bool:
        log, is_alone = self.log, len(self.idle) == 1
        if Symptom.TIMEOUT not in self._symptoms:
            return is_alone and self._has_exited(process)
        if process.saw_timeout or process.stuck_watchdog:
            return log.aborted or log.ended or (is_alone and len(self.waits) >= _MANY)
        # A lost file looks like a frozen rank, unless a launcher or its neighbours vouch for it.
        has_neighbours = log.ranks_share_files and rank + 1 in log.ranks
        is_covered = (process.host or has_neighbours) and not log.has_empty_file
        if not is_alone or not is_covered or log.is_filtered or (process.exit_code or 0) > 0:
            return False  # With that exit code it printed a traceback, which is not here.
        # A Gloo rank that waits fails as soon as its peer does. The first NCCL rank to time out
        # may get the others stopped before their turn.
        on_gloo = not any(wait.group or wait.op for own in self.waits.values() for wait in own)
        if log.ended and (on_gloo or len(self.waits) > 1):
            return True
        return log.aborted and len(self.waits) >= _MANY

    def _has_exited(self, process: ProcessLog) -> bool:
        """Peers that lose a connection have lost a rank that ended by itself."""
        if process.exit_code is not None:
            return True
        stopped = sum(each.stopped_by_launcher for each in self.log.ranks.values())
        all_listed = self.log.ended and stopped >= self.log.stopped_count and bool(process.host)
        return all_listed and not process.stopped_by_launcher and not process.saw_timeout


def _last_words(process: ProcessLog, proof: str) -> str:
    if proof:
        return "has not made the call"
    if process.stuck_watchdog:
        return "reports no call, but that its watchdog is stuck"
    if process.saw_timeout:
        return "reports no call; it is alive, and saw another rank's timeout"
    if process.exit_code:
        return f"reports no call, and exits with status {process.exit_code}"
    return "reports nothing"


def _gap(log: JobLog, grid: KnownGrid, idle: Collection[int], is_full: bool) -> str:
    """Why no rank may be named, or "" if ranks that wait are no sign of a hang."""
    shown = {wait.symptom for process in log.ranks.values() for wait in process.waits}
    if shown <= {Symptom.STACK} and (log.is_moving or not (shown or log.communicators)):
        return ""
    if log.damage:
        return f"{log.damage}, so a rank that reports nothing may have been waiting too"
    if idle:
        heard = {*log.ranks} - {*idle}
        return (
            f"there is no report from {name_unseen(grid.world_size, heard)}. If their output is "
            "here, look at their hosts; but this may be an excerpt, or the job may have been "
            "stopped before they had timed out"
        )
    if is_full:
        return "every rank waits, and all members are in one of the calls"
    return "every rank in the evidence waits"

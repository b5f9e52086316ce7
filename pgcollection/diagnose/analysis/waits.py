"""The graph of waits that logs, stacks and NCCL's counters show.

A rank that has left no line may be the cause. But its report may as well have been cut from the
log, so it is only listed. A rank is blamed by its own lines, or by lines of others that name it.
"""

import signal
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from pgcollection.diagnose import model
from pgcollection.diagnose.analysis.graph import Absentee, OpenCall, Standing, WaitGraph
from pgcollection.diagnose.analysis.grid import KnownGrid, are_few
from pgcollection.diagnose.analysis.mismatches import disagreement, furthest_behind
from pgcollection.diagnose.model import NO_GROUP, Call, Evidence, Group, Process, Symptom, Wait
from pgcollection.diagnose.report import Side, field_of
from pgcollection.diagnose.sites import entered_call, site_of
from pgcollection.grid.ranges import name_ranks

_MANY = 7  # A host's other ranks. A log seldom holds so many reports and ends just before the last.
_NEVER_CAME = "that no line is lost: it never made the call, or got through with a smaller tensor"
_NOT_COMING = "that it is neither waiting for another rank, nor just about to come"


class ReportedWaits:
    def __init__(self, evidence: Evidence, grid: KnownGrid) -> None:
        self._evidence, self._grid = evidence, grid
        self._processes = dict(sorted(evidence.processes.items()))
        self._waits = {r: _first_waits(each) for r, each in self._processes.items() if each.waits}
        self._waits |= self._unclear_stacks()
        self._symptoms = {own[0].symptom for own in self._waits.values()}
        self._proofs: dict[int, str] = {}  # What proves that a rank has not made a call.

    def graph(self) -> WaitGraph:
        evidence = self._evidence
        calls = [self._open_call(group, waits) for (group, _), waits in self._by_call().items()]
        counted = [] if evidence.is_moving else list(self._counted_calls())
        calls += counted
        idle = self._link(calls)
        awaited = idle.intersection(chain.from_iterable(call.lacks for call in calls))
        vague = [call for call in calls if not call.members]
        if vague and not awaited:
            awaited = idle  # A call whose members are unknown may lack anyone.
            nearest = min(vague, key=lambda call: (call.call.is_transfer, -len(call.calls)))
            nearest.lacks |= dict.fromkeys(sorted(idle), ())
        absentees = dict(self._absentees(awaited, is_alone=len(idle) == 1))

        # Where all members are in a call, the network or a GPU may be what holds everything up.
        held_up = set(chain.from_iterable(call.calls for call in calls if call.lacks))
        is_full = any(c.members and not c.lacks and held_up.isdisjoint(c.calls) for c in calls)
        is_whole = (evidence.ended or evidence.aborted) and not (evidence.damage or idle or is_full)
        if counted:  # NCCL has asked every rank about every communicator.
            is_whole = all(each.standing is not Standing.BUSY for each in absentees.values())
        return WaitGraph(calls, absentees, from_logs=True, is_whole=is_whole, gap=self._gap(idle))

    def _unclear_stacks(self) -> dict[int, list[Wait]]:
        """Under NCCL a rank waits at its next `.item()`, which Python's frames do not show.

        So ranks at a line that says nothing are taken to wait, but for a few that stand apart.
        """
        sampled = {rank: process for rank, process in self._processes.items() if process.stack}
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

    def _by_call(self) -> dict[tuple[Group, object], dict[int, Wait]]:
        """Sort the ranks' reports by the call that they tell of."""
        # The groups of one `split_group` can have one name. Then two ranks claim one position.
        claims: dict[tuple[str, int], int] = {}
        ambiguous = {""}
        for rank, own in self._waits.items():
            for wait in own:
                if wait.group and claims.setdefault((wait.group.name, wait.position), rank) != rank:
                    ambiguous.add(wait.group.name)
        calls: defaultdict[tuple[Group, object], dict[int, Wait]] = defaultdict(dict)
        for rank, own in self._waits.items():
            reported = set()
            for wait in own:
                if wait.group is None:  # Ranks with equal stacks are taken to be in one call.
                    calls[NO_GROUP, (wait.symptom, wait.op, wait.stack)][rank] = wait
                    continue
                name, about = wait.group.name, wait.group.description
                members = self._grid.members(field_of(about), rank)
                if members or name in ambiguous:
                    name = about if members else f"of rank {rank}"
                    about = about.removeprefix("undefined") or "an unnamed group"
                group = Group(name, members, about)
                if Call(wait.op).is_transfer:  # Each rank numbers those for itself.
                    calls[group, "transfer"].setdefault(rank, wait)
                elif group not in reported:
                    reported.add(group)
                    calls[group, wait.sequence][rank] = wait
        return calls

    def _open_call(self, group: Group, waits: dict[int, Wait]) -> OpenCall:
        calls, (rank, wait) = _calls(group, waits), next(iter(waits.items()))
        # A log says neither who is a transfer's peer, nor which collectives were coalesced.
        if wait.group is None or (calls[rank].is_transfer and len(group.ranks) != 2):
            return OpenCall(calls[rank], calls, (), wait.symptom.value)
        node = OpenCall(calls[rank], calls, group.ranks, wait.symptom.value)
        ops = {each.op for each in waits.values()}
        is_vague = node.call.is_transfer or "" in ops or ("coalesced call" in ops and len(ops) > 1)
        if not is_vague and (mismatch := disagreement(calls)):
            node.mismatch, mismatch.proved = mismatch, "they wait at one sequence number"
            if 2 * (len(calls) - len(mismatch.suspects)) <= len(group.ranks):
                mismatch.suspects = list(calls)  # An excerpt's majority is none.
            return node
        members = group.ranks or self._grid.sure_members(field_of(group.description), rank)
        absent = [member for member in members if member in self._processes and member not in waits]
        node.lacks = dict.fromkeys(absent + model.unseen(members, self._processes), ())
        if wait.sequence is not None and not node.call.is_transfer:
            node.sequence = wait.sequence
            self._prove_lags(node, waits, wait.group.name, wait.sequence)
        return node

    def _prove_lags(self, call: OpenCall, waits: dict[int, Wait], group: str, number: int) -> None:
        proofs = {}
        for rank in call.lacks.keys() & self._processes.keys():
            process = self._processes[rank]
            only_lost_peers = {wait.symptom for wait in process.waits} == {Symptom.ERROR}
            if process.enqueued.get(group, number) < number:
                proofs[rank] = "its own status line shows that it never made this call"
            elif process.saw_timeout and only_lost_peers and not self._evidence.damage:
                proofs[rank] = "it saw its peers time out, and failed only when they had gone"
        if len(proofs) <= len(waits):  # Else the one that is ahead is the odd one.
            self._proofs |= proofs
        for rank, wait in waits.items():
            for position in self._processes[rank].lagging.get((wait.position, number), ()):
                if position < len(call.members) and (late := call.members[position]) in call.lacks:
                    self._proofs[late] = "torch's desync report says that it never joined"

    def _counted_calls(self) -> Iterator[OpenCall]:
        """On each communicator, the ranks that have launched the most calls wait for the others."""
        counts: defaultdict[model.Tally, dict[int, int]] = defaultdict(dict)
        furthest = set(furthest_behind(self._processes.values()))
        for rank, process in self._processes.items():
            if process in furthest:
                self._proofs[rank] = "NCCL counts fewer calls from it than from its peers"
            for tally, count in process.launched.items():
                counts[tally][rank] = count
        for (name, op, size, most), by_rank in counts.items():
            members = model.compact(list(by_rank))
            group = Group(name.partition("/")[0], members, self._grid.field_with(members, size))
            ahead = {rank: self._processes[rank] for rank in members if by_rank[rank] == most}
            stacks = {rank: each.stack for rank, each in ahead.items() if not each.works_at}
            if group.description == "world" and "barrier" in map(entered_call, stacks.values()):
                op = "barrier"
            calls = {rank: Call(op, group, site_of(stack)) for rank, stack in stacks.items()}
            behind = dict.fromkeys((rank for rank in members if rank not in ahead), ())
            yield OpenCall(Call(op, group), calls, members, "has launched", dict(behind))

    def _link(self, calls: list[OpenCall]) -> set[int]:
        """Lead each edge to the calls that hold its rank up. Returns the ranks that are in none."""
        holders = defaultdict(list)
        for call in calls:
            for rank in call.calls:
                # What we cannot follow does not excuse a rank that is known to lag.
                if rank not in self._proofs or call.call.group is not NO_GROUP:
                    holders[rank].append(call)
        for call in calls:
            call.lacks = {rank: holders.get(rank, ()) for rank in call.lacks}
        idle = set(model.unseen(range(self._grid.world_size), self._processes))
        for rank, each in self._processes.items():
            # The watchdog ends a waiting rank by aborting it. The heartbeat monitor aborts any.
            if each.exit_code != -signal.SIGABRT or each.is_alive:
                idle.add(rank)
        return idle - holders.keys()

    def _absentees(self, awaited: set[int], *, is_alone: bool) -> Iterator[tuple[int, Absentee]]:
        """What the evidence shows of the awaited ranks, which are in no known call."""
        evidence, count, is_moving = self._evidence, len(self._waits), self._evidence.is_moving
        others = "while 1 rank waits" if count == 1 else f"while {count:,} ranks wait"
        quiet = {}
        for rank in sorted(awaited):
            process = self._processes.get(rank) or Process()
            if process.stack and rank not in self._waits:
                if self._symptoms != {Symptom.HINT} and not (process.moved and is_moving):
                    yield rank, _seen_elsewhere(rank, process, others)
            elif rank in self._proofs:
                stack = self._waits[rank][0].stack if rank in self._waits else ()
                side = Side([rank], "has not made the call", site_of(stack))
                yield rank, Absentee(Standing.BEHIND, side, "", self._proofs[rank], _NOT_COMING)
            else:
                quiet[rank] = process

        # A report with no rank may be a quiet rank's. And while fewer ranks wait than are awaited,
        # the others may not have timed out yet.
        unranked = chain.from_iterable(process.waits for process in evidence.unranked)
        looks_whole = (
            not evidence.damage
            and Symptom.TIMEOUT in self._symptoms
            and all(wait.symptom is Symptom.STACK for wait in unranked)
            and len(awaited) <= count
            and (evidence.aborted or evidence.ended or (is_alone and count >= _MANY))
        )
        if looks_whole and all(process.is_alive for process in quiet.values()):
            reason = f"it{' alone' if is_alone else ''} reports no stuck call, {others}"
            proved = "other ranks wait in calls, and this one's own lines tell of none"
            for rank in quiet:
                side = Side([rank], "is alive, but reports no call")
                yield rank, Absentee(Standing.BUSY, side, reason, proved, _NEVER_CAME)
        elif looks_whole and is_alone and count > 1:
            (rank,) = quiet
            reason = f"nothing is heard from rank {rank}, {others}, so get its log or its stack"
            side = Side([rank], "not heard from; get its log")
            yield rank, Absentee(Standing.SILENT, side, reason)

    def _gap(self, idle: set[int]) -> str:
        """Why no rank may be named, or "" if ranks that wait are no sign of a hang."""
        evidence, shown = self._evidence, self._evidence.symptoms
        is_counted = any(process.launched for process in evidence.everyone)
        if shown <= {Symptom.STACK} and (evidence.is_moving or not (shown or is_counted)):
            return ""
        if evidence.damage:
            return f"{evidence.damage}, so a rank that reports nothing may have been waiting too"
        if idle:
            return f"no call of {name_ranks(idle)} shows here, so get the whole log, or the stacks"
        return "every rank in the evidence waits"


def _first_waits(process: Process) -> list[Wait]:
    """Once one rank has gone, the others fail in calls that tell nothing of the cause."""
    waits = next(filter(None, map(process.waits_with, Symptom)))
    grouped = [wait for wait in waits if wait.group]
    grouped.sort(key=lambda wait: wait.sequence or 0)
    return grouped or [max(waits, key=lambda wait: (bool(wait.stack), bool(wait.op)))]


def _calls(group: Group, waits: dict[int, Wait]) -> dict[int, Call]:
    # The watchdog calls a barrier an all-reduce, and the log may have only some ranks' stacks.
    barriers = {(w.op, w.elements) for w in waits.values() if "barrier" in entered_call(w.stack)}
    calls = {}
    for rank, wait in waits.items():
        op = wait.op or entered_call(wait.stack)
        shapes = () if wait.elements is None else ((wait.elements,),)
        if (wait.op, wait.elements) in barriers:
            op, shapes = "barrier", ()
        elif not op and any("p2p_communication" in frame.file for frame in wait.stack):
            op = "batch_isend_irecv"
        elif not op:
            op = "a synchronisation" if wait.symptom is Symptom.STACK else "a call"
        calls[rank] = Call(op, group, site_of(wait.stack), shapes=shapes)
    return calls


def _seen_elsewhere(rank: int, process: Process, others: str) -> Absentee:
    pace, inferred = "is stuck", ""
    if process.moved:
        pace = "is slow, but still moves,"
    elif not process.works_at:
        pace, inferred = "stands apart", "that it is not waiting for its GPU there"
    side = Side([rank], f"is in no call, and {pace} here", site_of(process.stack))
    reason = f"it {pace} in {process.works_at or side.site[0].function}, {others}"
    return Absentee(Standing.BUSY, side, reason, "its stack is outside torch.distributed", inferred)

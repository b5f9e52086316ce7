"""Each rule finds one kind of first cause: in the graph of waits, or stated in the evidence."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain

from pgcollection.diagnose.analysis.graph import Absentee, Edge, OpenCall, Standing, WaitGraph
from pgcollection.diagnose.analysis.grid import are_few
from pgcollection.diagnose.analysis.mismatches import disagreement, furthest_behind, odd_ones_out
from pgcollection.diagnose.errors import is_own_error
from pgcollection.diagnose.model import NEW_GROUP, NO_GROUP, Evidence, Process, Site, Symptom
from pgcollection.diagnose.report import Finding, Side, describe, describe_on_group, label
from pgcollection.diagnose.sites import entered_call, site_of
from pgcollection.grid.ranges import name_ranks

_CRASH = "Set PYTHONFAULTHANDLER=1 to have the rank print where it crashed."
_SIGNALS = {  # Those that no launcher sends first, as Linux numbers them.
    -9: ("SIGKILL", "That is most often the kernel's out-of-memory killer: see that host's dmesg."),
    -7: ("SIGBUS", "That is most often a full /dev/shm, or a mapped file that went away."),
    -4: ("SIGILL", _CRASH),
    -8: ("SIGFPE", _CRASH),
    -11: ("SIGSEGV", _CRASH),
}
_FROZEN = "See that host's dmesg, and whether the process is there, stopped or swapped out."
_NAMES_SHOWN = 4
_Missed = defaultdict[OpenCall, dict[int, Absentee]]


def proven_causes(graph: WaitGraph) -> list[Finding]:
    """What would hang the job however long it were given."""
    findings = [call.mismatch for call in graph.calls if call.mismatch]
    findings += list(out_of_step(graph)) or cycles(graph)
    return findings + absent_ranks(graph, Standing.RAISED) + absent_ranks(graph, Standing.ENDED)


def likely_causes(graph: WaitGraph) -> list[Finding]:
    """The ranks that are best shown to be in no call. They may only have been slow."""
    findings = absent_ranks(graph, Standing.BUSY) or absent_ranks(graph, Standing.BEHIND)
    return findings or odd_stack(graph)


def unaccounted(graph: WaitGraph) -> list[Finding]:
    """The calls that lack ranks of which too little is known to blame them."""
    return absent_ranks(graph, Standing.SILENT) or absent_ranks(graph, Standing.UNKNOWN)


def out_of_step(graph: WaitGraph) -> Iterator[Finding]:
    """The members of one group wait at different sequence numbers, and so in different calls."""
    by_group = defaultdict(list)
    for call in graph.calls:
        if call.sequence is not None and not call.mismatch:
            by_group[call.call.group].append(call)
    for group, calls in by_group.items():
        if len(calls) == 1 or graph.absentees:  # Without a member, a broadcast's root gets ahead.
            continue
        most = max(calls, key=lambda call: len(call.calls))
        sides = [side for call in calls for side in call.sides(f", number {call.sequence}")]
        finding = Finding("sequence-mismatch", "its members are out of step", sides, [group])
        finding.proved = "they have made different numbers of calls on one group"
        all_wait = all(most.lacks.values())
        if all_wait and 2 * len(most.calls) > len(most.members or finding.ranks):
            finding.suspects = {*finding.ranks} - most.calls.keys()
            finding.inferred = "that the minority is the side that is wrong"
        yield finding


def cycles(graph: WaitGraph) -> list[Finding]:
    """Each is a deadlock, unless a rank closes it by leaving a call out."""
    deadlocks = []
    skipped: _Missed = defaultdict(dict)
    proved = "each side waits for the other"
    inferred = "that the rank in the barrier left the step early" if graph.from_logs else ""
    for cycle in graph.cycles() if graph.is_whole else ():
        if not any(map(Edge.skippers, cycle)):
            deadlocks.append(_deadlock(graph, cycle))
        for edge in cycle:
            for rank in edge.skippers():
                later = edge.holder.calls[rank]
                action = f"never joins; goes on to {describe_on_group(later)}"
                side = Side([rank], action, later.site)
                skipped[edge.call][rank] = Absentee(Standing.ENDED, side, "", proved, inferred)
    return _absences(skipped) + deadlocks


def hazards(graph: WaitGraph, known: list[Finding]) -> list[Finding]:
    """Cycles that the job may get through, on groups where none is certain."""
    certain = [finding.groups for finding in known]
    findings = [_deadlock(graph, cycle, hazard=True) for cycle in graph.hazards]
    return [finding for finding in findings if finding.groups not in certain]


def _deadlock(graph: WaitGraph, cycle: list[Edge], *, hazard: bool = False) -> Finding:
    sides, missed = [], {}
    for edge in cycle:
        for rank in edge.ranks:
            call, wanted = edge.holder.calls[rank], edge.call.call
            due = {"send": "recv", "recv": "send"}.get(wanted.op, wanted.op)
            due += f" with tag {wanted.tag}" if wanted.tag != call.tag else ""
            action = f"enters {describe(call, values=False)} before its {due}"
            sides.append(Side.at(call, rank, action))
            missed[rank] = edge.call
    sides.sort(key=lambda side: side.ranks)
    is_creation = any(edge.call.call.op == NEW_GROUP for edge in cycle)
    kind = "group-creation" if is_creation else "order-cycle"
    summary = "each side is in a call that the other has not reached"
    finding = Finding(kind, summary, sides, {side.group for side in sides}, hazard=hazard)
    finding.suspects = odd_ones_out(missed)
    if graph.from_logs:
        finding.proved = "each of these calls lacks a rank that waits in another of them"
        finding.inferred = "that they came in different orders, or after a call that did not match"
    return finding


def absent_ranks(graph: WaitGraph, standing: Standing) -> list[Finding]:
    """Calls lack ranks that nothing holds up."""
    missed: _Missed = defaultdict(dict)
    for call in graph.calls:
        for rank, holders in call.lacks.items():
            absentee = graph.absentees.get(rank)
            if absentee and absentee.standing is standing and not holders:
                missed[call][rank] = absentee
    return _absences(missed)


def _absences(missed: _Missed) -> list[Finding]:
    """An absent rank is missed by all its groups in turn. It is named once, at the call that it
    most likely was to make next: one that lacks nobody else, in the innermost group.
    """
    findings, named = [], set[int]()
    for call in sorted(missed, key=lambda call: (len(missed[call]) < len(call.lacks), call.reach)):
        absent = {rank: each for rank, each in missed[call].items() if rank not in named}
        if absent:
            named.update(absent)
            findings.append(_absence(call, absent))
    return findings


def _absence(node: OpenCall, absent: dict[int, Absentee]) -> Finding:
    call, (standing, _, reason, proved, inferred) = node.call, next(iter(absent.values()))
    kind, summary, groups = "missing-rank", f"not every member joins {call.op}", [call.group]
    if call.op == NEW_GROUP:
        kind = "group-creation"
    elif not node.members:
        summary, groups = "some ranks wait, and others do not", []
    elif call.is_transfer and standing is Standing.ENDED:
        kind = "p2p-mismatch"
    where = f"{call.op} on {label(call.group) or 'its group'}"
    suspects, reason = list(absent), reason or f"it never joins {where}"
    if standing >= Standing.SILENT:
        suspects, summary = [], f"not every member is seen in {call.op}"
    elif standing is Standing.ENDED and len(node.calls) == 1 < len(absent):
        suspects, reason = list(node.calls), f"it alone enters {where}"
    elif standing is not Standing.RAISED and len({each.reason for each in absent.values()}) > 1:
        reason = "it is in no call, while its peers wait"
    sides = [*(each.side for each in absent.values()), *node.sides(), *node.clues]
    return Finding(kind, summary, sides, groups, suspects, reason, proved, inferred)


def odd_stack(graph: WaitGraph) -> list[Finding]:
    """Every rank waits, and all but a few at one place. A stack does not say for whom."""
    calls = sorted(graph.calls, key=lambda call: len(call.calls))
    if [call.verb for call in calls] != [Symptom.STACK.value] * 2:
        return []
    odd, rest = calls
    # The stages of a pipeline stand at different places whatever has stopped them.
    if any(c.lacks or c.call.is_transfer for c in calls) or not are_few(odd.calls, rest.calls):
        return []
    summary, sides = "every rank waits, but not at one place", odd.sides() + rest.sides()
    reason = f"it waits in {odd.call.op} and most ranks elsewhere, so it or a peer is out of step"
    proved = "these ranks' stacks differ from all the others'"
    inferred = "that they took another path, and are not waiting for a peer that skipped their call"
    return [Finding("odd-stack", summary, sides, (), odd.calls, reason, proved, inferred)]


def unexplained_waits(graph: WaitGraph) -> list[Finding]:
    if not graph.calls or not graph.gap:
        return []
    summary = "ranks wait in vain, and the evidence does not show for whom"
    sides, groups = list(waiting_behind(graph, [])), {call.call.group for call in graph.calls}
    return [Finding("timeout", summary, sides, groups, (), graph.gap, "they wait in these calls")]


def waiting_behind(graph: WaitGraph, findings: list[Finding]) -> Iterator[Side]:
    """Every other waiting rank once: those that wait for these, then for those, and so on."""
    waiting_for = defaultdict(list)
    for call in sorted(graph.calls, key=lambda call: call.reach):
        # A call that a rank has only queued, behind one that is stuck, waits for that rank too.
        if call.call.group is not NO_GROUP:
            for rank in (*call.lacks, *call.calls):
                waiting_for[rank].append(call)
    sides = chain.from_iterable(finding.sides for finding in findings)
    queue = list(chain.from_iterable(side.ranks for side in sides))
    told = set(queue)
    for awaited in queue:
        for call in waiting_for.pop(awaited, ()):
            fresh = sorted(call.calls.keys() - told)
            told.update(fresh)
            queue += fresh
            if fresh:
                yield Side(fresh, f"{call.verb} {call.call.op}, behind those", (), call.call.group)
    for call in sorted(graph.calls, key=lambda call: len(call.calls)):
        yield from (side for side in call.sides() if told.isdisjoint(side.ranks))
        told.update(call.calls)


def own_failures(evidence: Evidence) -> list[Finding]:
    """What ended a rank; failing that, exceptions that a rank printed on its way to the hang."""
    others_wait = bool(evidence.symptoms)
    others_in_step = not all(map(_only_in_barriers, evidence.processes.values()))
    sure, likely = [], []
    for rank, process in sorted(evidence.processes.items()):
        error, code = process.error, 0 if process.waits else process.exit_code or 0
        # It never joined its peers again, or went to a barrier without them, as in a `finally`.
        left_the_step = not process.waits or (others_in_step and _only_in_barriers(process))
        if error and (error.fatal or code > 0):
            sure.append(_failure(rank, f"raises {error.message}", error.stack))
        elif code in _SIGNALS:
            name, remedy = _SIGNALS[code]
            sure.append(_failure(rank, f"is killed by {name}", process.stack, remedy))
        elif process.frozen:
            sure.append(_failure(rank, process.frozen, process.stack, _FROZEN))
        elif error and others_wait and left_the_step:
            likely.append(_failure(rank, f"raises {error.message}", error.stack))
    return sure or likely


def raised_in_traces(evidence: Evidence) -> list[Finding]:
    own = [trace for trace in evidence.traces if trace.error and is_own_error(trace.error)]
    return [_failure(trace.rank, f"raises {trace.error}") for trace in own]


def _only_in_barriers(process: Process) -> bool:
    return all(entered_call(wait.stack).endswith("barrier") for wait in process.waits)


def _failure(rank: int, action: str, stack: Site = (), remedy: str = "") -> Finding:
    summary, sides = f"a rank {action.partition(':')[0]}", [Side([rank], action, site_of(stack))]
    finding = Finding("rank-failure", summary, sides, (), [rank], f"it {action}", remedy=remedy)
    finding.proved = "this is the rank's own failure, and no timeout or lost connection"
    finding.inferred = "that any timeouts and errors of the other ranks follow from it"
    return finding


def reported_mismatch(evidence: Evidence) -> list[Finding]:
    """Torch or Gloo compared the calls itself, but names neither the group nor the peer's rank."""
    finding = Finding("size-mismatch", "the members of one group are in different calls", [])
    quoted = list(chain.from_iterable(process.mismatch for process in evidence.everyone))
    if not quoted:
        finding.proved = evidence.size_error
        finding.remedy = "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL, which names the call and sizes."
        return [finding] if evidence.size_error else []
    among_all, own = disagreement(dict(enumerate(quoted))), {}
    finding.kind = among_all.kind if among_all else "op-mismatch"
    finding.proved = "torch found " + " against ".join(map(describe, quoted[:2]))
    for rank, process in sorted(evidence.processes.items()):
        if process.mismatch:
            own[rank] = process.mismatch[0]
            stacks = (wait.stack for wait in process.waits_with(Symptom.ERROR))
            finding.sides.append(Side([rank], describe(own[rank]), site_of(next(stacks, ()))))
    among_ranks = own and disagreement(own)
    # In a tie, a rank that did not get to print would decide which side is the odd one.
    if among_ranks and not len(among_ranks.suspects) == len(own) < evidence.least_world_size:
        finding.suspects = among_ranks.suspects
    return [finding]


def broken_links(evidence: Evidence) -> list[Finding]:
    """One bad host is at an end of every broken link. Of a single link, either end may be bad."""
    links = sorted(evidence.broken_links)
    ends = Counter(host for link in links for host in reversed(link) if host)
    finding, most = Finding("network", "InfiniBand transfers fail", []), max([0, *ends.values()])
    finding.hosts = [host for host, count in ends.items() if count == most]
    routes = [f"{host or 'a host'} to {peer}" for host, peer in links[:_NAMES_SHOWN]]
    finding.proved = f"NCCL reports failed transfers from {', '.join(routes)}"
    finding.inferred = "that the host or its link failed, and not just a process on it"
    return [finding] if links else []


def named_processes(evidence: Evidence) -> list[Finding]:
    """Processes whose ranks the evidence does not give: failed ones, and those that lag."""
    for process in evidence.unranked:
        if process.error and process.error.fatal:
            reason = f"{process.name} raises {process.error.message}"
            return [Finding("rank-failure", reason, [], reason=reason)]
    frozen = [process for process in evidence.unranked if process.frozen]
    if not (odd := frozen or furthest_behind(evidence.unranked)):
        return []
    reason = f"{odd[0].name} {odd[0].frozen or 'has launched fewer calls than its peers'}"
    finding = Finding("rank-failure" if frozen else "missing-rank", reason, [], reason=reason)
    finding.hosts = sorted({process.host for process in odd})
    finding.proved = f"that holds for {', '.join(each.name for each in odd[:_NAMES_SHOWN])}"
    finding.inferred = "" if frozen else "that the job is stuck. Counts differ while it runs, too"
    finding.remedy = "Pass the folder of `pgcollection stacks` too, which gives its rank and stack."
    return [finding]


def stuck_watchdogs(evidence: Evidence, world_size: int) -> list[Finding]:
    """Where no rank could report a call. A stuck collective can block the watchdog too, so only a
    minority is blamed, in a job that the launcher ended before the rest had complained.
    """
    ranks = sorted(rank for rank, process in evidence.processes.items() if process.stuck_watchdog)
    summary = f"NCCL's watchdog is stuck on {name_ranks(ranks)}, so it could report no call"
    finding = Finding("stuck-watchdog", summary, [Side(ranks, "reports a stuck watchdog")])
    finding.proved = "the heartbeat monitor saw the watchdog stand still"
    finding.inferred = "that the cause is on that rank. A stuck collective can block CUDA calls too"
    if evidence.ended and not evidence.damage and world_size - len(ranks) >= max(len(ranks), 2):
        finding.suspects = ranks
    return [finding] if ranks and evidence.symptoms <= {Symptom.HINT} else []

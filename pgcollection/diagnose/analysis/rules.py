"""What a graph of waits says. Each rule finds one kind of first cause."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from pgcollection.diagnose.analysis.graph import Absentee, Edge, OpenCall, Standing, WaitGraph
from pgcollection.diagnose.analysis.mismatches import are_few, odd_ones_out
from pgcollection.diagnose.model import NEW_GROUP, NO_GROUP, Symptom
from pgcollection.diagnose.report import Finding, Side, describe, label


def proven_causes(graph: WaitGraph) -> list[Finding]:
    """What would hang the job however long it were given."""
    findings = [call.mismatch for call in graph.calls if call.mismatch]
    findings += list(out_of_step(graph)) or cycles(graph)
    return findings + absent_ranks(graph, Standing.RAISED) + absent_ranks(graph, Standing.ENDED)


def likely_causes(graph: WaitGraph) -> list[Finding]:
    """The ranks that are best shown to be in no call. They may only have been slow."""
    for standing in (Standing.BUSY, Standing.BEHIND, Standing.SILENT, Standing.UNKNOWN):
        if findings := absent_ranks(graph, standing):
            return findings
    return odd_stack(graph)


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
        if 2 * len(most.calls) > len(most.members or finding.ranks):
            finding.suspects = {*finding.ranks} - most.calls.keys()
            finding.inferred = "that the minority is the side that is wrong"
        yield finding


def cycles(graph: WaitGraph) -> list[Finding]:
    """Each is a deadlock, unless a rank closes it by leaving a call out."""
    deadlocks = []
    skipped: defaultdict[OpenCall, dict[int, Absentee]] = defaultdict(dict)
    for cycle in graph.cycles() if graph.is_whole else ():
        skippers = [(edge, rank) for edge in cycle for rank in edge.skippers()]
        if not skippers:
            deadlocks.append(_deadlock(graph, cycle))
        for edge, rank in skippers:
            later = edge.holder.calls[rank]
            side = Side.at(later, rank, f"never joins; goes on to {describe(later, values=False)}")
            inferred = "that the rank in the barrier left the step early" if graph.from_logs else ""
            proved = "each side waits for the other"
            skipped[edge.call][rank] = Absentee(Standing.ENDED, side, "", proved, inferred)
    return _absences(skipped) + deadlocks


def hazards(graph: WaitGraph, known: list[Finding]) -> list[Finding]:
    """Cycles that the job may get through, on groups where none is certain."""
    certain = [finding.groups for finding in known]
    findings = [_deadlock(graph, cycle, hazard=True) for cycle in graph.hazards]
    return [finding for finding in findings if finding.groups not in certain]


def _deadlock(graph: WaitGraph, cycle: list[Edge], *, hazard: bool = False) -> Finding:
    sides = []
    for edge in cycle:
        for rank in edge.ranks:
            call, wanted = edge.holder.calls[rank], edge.call.call
            due = {"send": "recv", "recv": "send"}.get(wanted.op, wanted.op)
            due += f" with tag {wanted.tag}" if wanted.tag != call.tag else ""
            action = f"enters {describe(call, values=False)} before its {due}"
            sides.append(Side.at(call, rank, action))
    sides.sort(key=lambda side: side.ranks)
    is_creation = any(edge.call.call.op == NEW_GROUP for edge in cycle)
    kind = "group-creation" if is_creation else "order-cycle"
    summary = "each side is in a call that the other has not reached"
    finding = Finding(kind, summary, sides, {side.group for side in sides}, hazard=hazard)
    finding.suspects = odd_ones_out(edge.ranks for edge in cycle)
    if graph.from_logs:
        finding.proved = "each of these calls lacks a rank that waits in another of them"
        finding.inferred = "that they came in different orders, or after a call that did not match"
    return finding


def absent_ranks(graph: WaitGraph, standing: Standing) -> list[Finding]:
    """Calls lack ranks that nothing holds up."""
    ranks = {rank: each for rank, each in graph.absentees.items() if each.standing is standing}
    missed = {}
    for call in graph.calls:
        missed[call] = {r: ranks[r] for r in call.lacks if r in ranks and not call.lacks[r]}
    return _absences(missed)


def _absences(missed: dict[OpenCall, dict[int, Absentee]]) -> list[Finding]:
    """An absent rank is missed by all its groups in turn. It is named once, at the call that it
    most likely was to make next: one that lacks nobody else, in the innermost group.
    """
    findings, named = [], set[int]()
    for call in sorted(missed, key=lambda call: (len(missed[call]) < len(call.lacks), call.reach)):
        if absent := {rank: each for rank, each in missed[call].items() if rank not in named}:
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
    if standing is Standing.UNKNOWN:
        suspects = []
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
    sides, groups = list(waiting_behind(graph, ())), {call.call.group for call in graph.calls}
    return [Finding("timeout", summary, sides, groups, (), graph.gap, "they wait in these calls")]


def waiting_behind(graph: WaitGraph, ranks: Collection[int]) -> Iterator[Side]:
    """Every other waiting rank once: those that wait for `ranks`, then for those, and so on."""
    waiting_for = defaultdict(list)
    for call in sorted(graph.calls, key=lambda call: call.reach):
        # A call that a rank has only queued, behind one that is stuck, waits for that rank too.
        for rank in (*call.lacks, *call.calls) if call.call.group is not NO_GROUP else ():
            waiting_for[rank].append(call)
    told, queue = set(ranks), list(ranks)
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

"""What a graph of waits says. Each rule finds one kind of first cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pgcollection.diagnose.analysis.compare import disagreement
from pgcollection.diagnose.analysis.faults import (
    CREATION_REMEDY,
    P2P_ORDER_REMEDY,
    Fault,
    Kind,
    RankAction,
    are_few,
    describe,
    known_remedy,
    odd_ones_out,
)
from pgcollection.diagnose.analysis.graph import Absentee, Edge, OpenCall, Standing, WaitGraph
from pgcollection.diagnose.analysis.grid import label
from pgcollection.diagnose.model import NEW_GROUP, NO_GROUP, Group, Symptom

_ORDER_REMEDY = (
    "Issue these calls in one order on every rank. If the order follows the data or the timing of "
    "backward hooks, finish one before starting the other. If one side never makes the call that "
    "the other is in, remove the condition that skips it."
)
_SKIP_REMEDY = (
    "Every member must make this call. Look for a condition, an empty container, an exception or "
    "an early return that lets a rank pass it by."
)
_ABSENT_REMEDY = (
    "See that rank's stack, its last lines, its host and its GPU. It may be slow or stuck outside "
    "torch.distributed, as in loading data or saving, or have passed the call by."
)


def faults_in(graph: WaitGraph, known: Sequence[Fault] = ()) -> list[Fault]:
    """`known` are faults that were found otherwise, and can explain why ranks stopped early."""
    faults = [*known, *mismatched_calls(graph), *out_of_step(graph)]
    cycles = list(graph.cycles()) if graph.is_whole else []
    faults += skipped_calls(graph, cycles)
    faults += [deadlock(graph, cycle) for cycle in cycles if not any(map(skippers, cycle))]
    faults += absent_ranks(graph, Standing.ENDED)
    for standing in (Standing.BUSY, Standing.BEHIND, Standing.SILENT):
        faults = faults or list(absent_ranks(graph, standing))
    if not graph.from_logs:
        return faults or list(absent_ranks(graph, Standing.UNKNOWN))
    if faults and not faults[0].kind.endswith("mismatch"):
        told = dict.fromkeys(action.rank for fault in faults for action in fault.actions)
        faults[0] = replace(faults[0], actions=(*faults[0].actions, *graph.behind(told)))
    return faults or list(odd_stack(graph)) or list(unexplained_waits(graph))


def mismatched_calls(graph: WaitGraph) -> list[Fault]:
    """The ranks in one call disagree on it. It then leaves the graph: whom it lacks is moot."""
    faults: dict[OpenCall, Fault] = {}
    for call in graph.calls:
        if call.comparable and len(call.calls) > 1 and (fault := disagreement(call.calls)):
            agreeing = len(call.calls) - len(fault.suspects)
            if graph.from_logs and 2 * agreeing <= len(call.members):
                fault = replace(fault, suspects=list(call.calls))  # An excerpt's majority is none.
            proved = "they time out at one sequence number of one group" if graph.from_logs else ""
            faults[call] = replace(fault, proved=proved)
    graph.calls = [call for call in graph.calls if call not in faults]
    return list(faults.values())


def out_of_step(graph: WaitGraph) -> Iterator[Fault]:
    """The members of one group wait at different sequence numbers, and so in different calls."""
    if any(each.standing < Standing.UNKNOWN for each in graph.absentees.values()):
        return  # The root of a broadcast gets ahead while another member is absent.
    by_group: defaultdict[Group, list[OpenCall]] = defaultdict(list)
    for call in graph.calls:
        if call.sequence is not None:
            by_group[call.call.group].append(call)
    for group, calls in by_group.items():
        if len(calls) == 1:
            continue
        graph.calls = [call for call in graph.calls if call not in calls]
        most = max(calls, key=lambda call: len(call.calls))
        odd = [rank for call in calls if call is not most for rank in call.calls]
        has_majority = 2 * len(most.calls) > (len(most.members) or len(most.calls) + len(odd))
        actions = [
            RankAction(rank, f"{call.verb} {describe(own)}, number {call.sequence}", own)
            for call in calls
            for rank, own in call.calls.items()
        ]
        yield Fault(
            "sequence-mismatch",
            (group,),
            "its members wait at different sequence numbers",
            tuple(actions),
            "The side with the lower number has left out a call on this group, or the other has "
            "made one more, or got through one that did not match. Compare their last calls.",
            suspects=odd if has_majority else (),
            reason=f"it is out of step with most of {label(group)}" if has_majority else "",
            proved="they have made different numbers of calls on one group",
            inferred="that the minority is the side that is wrong" if has_majority else "",
        )


def skippers(edge: Edge) -> list[int]:
    """The ranks that close a cycle because they leave a call out, and not for their order.

    A stuck rank's future is unknown, but a barrier says that it is done with what came before.
    """
    call = edge.call
    is_done = edge.holder.call.is_barrier and not call.call.is_barrier
    ranks = (rank for rank in edge.ranks if is_done and rank not in call.joined_later_by)
    return sorted({*ranks, *(rank for rank in edge.ranks if rank in call.skipped_by)})


def skipped_calls(graph: WaitGraph, cycles: list[list[Edge]]) -> Iterator[Fault]:
    missed: dict[OpenCall, dict[int, Absentee]] = {}
    for edge in (edge for cycle in cycles for edge in cycle):
        for rank in skippers(edge):
            later = edge.holder.calls[rank]
            words = f"never joins; goes on to {describe(later, values=False)}"
            gone = Absentee(Standing.ENDED, RankAction(rank, words, later))
            if graph.from_logs:
                inferred = "that the rank in the barrier left the step early"
                gone = gone._replace(proved="each side waits for the other", inferred=inferred)
            missed.setdefault(edge.call, {})[rank] = gone
    return _absences(missed)


def absent_ranks(graph: WaitGraph, standing: Standing) -> Iterator[Fault]:
    """Calls lack ranks that nothing holds up."""
    ranks = {rank: each for rank, each in graph.absentees.items() if each.standing is standing}
    missed = {}
    for call in graph.calls:
        free = (rank for rank, holders in call.lacks.items() if not holders and rank in ranks)
        missed[call] = {rank: ranks[rank] for rank in free}
    return _absences(missed)


def _absences(missed: dict[OpenCall, dict[int, Absentee]]) -> Iterator[Fault]:
    """An absent rank is missed by all its groups in turn. It is named once, at the call that it
    most likely was to make next: one that lacks nobody else, in the innermost group.
    """
    named: set[int] = set()
    for call in sorted(missed, key=lambda call: (len(missed[call]) < len(call.lacks), call.reach)):
        if absent := {rank: each for rank, each in missed[call].items() if rank not in named}:
            named.update(absent)
            yield _absence(call, absent)


def _absence(open_call: OpenCall, absent: dict[int, Absentee]) -> Fault:
    call, first = open_call.call, next(iter(absent.values()))
    error = next((each.error for each in absent.values() if each.error), "")
    went_on = first.standing is Standing.ENDED and not error
    kind: Kind = "missing-rank"
    summary, remedy = f"not every member joins {call.op}", _SKIP_REMEDY
    if call.op == NEW_GROUP:
        kind, summary, remedy = "group-creation", "not every member creates it", CREATION_REMEDY
    elif call.is_transfer and went_on:
        kind, summary = "p2p-mismatch", f"nothing answers a {call.op}"
        remedy = "Pair each send with one recv on the same group; `src` and `dst` are global ranks."
    elif first.standing is not Standing.ENDED:
        remedy = _ABSENT_REMEDY
    groups: tuple[Group, ...] = (call.group,)
    if not open_call.members:
        groups, summary = (), "some ranks wait, and others do not"

    where = f"{call.op} on {label(call.group)}"
    suspects, reason = list(absent), first.reason or f"it never joins {where}"
    if len({each.reason for each in absent.values()}) > 1:
        reason = "it is in no call, while its peers wait"
    if error:
        reason = f"it raises {error}, and never joins {where}"
    elif went_on and len(open_call.calls) == 1 < len(absent):
        suspects, reason = list(open_call.calls), f"it alone enters {where}"
    actions = [each.action for each in absent.values()]
    actions += [*map(open_call.action, open_call.calls), *open_call.clues]
    return Fault(
        kind,
        groups,
        summary,
        tuple(actions),
        known_remedy([call]) or remedy,
        suspects=() if first.standing is Standing.UNKNOWN else suspects,
        reason=reason,
        proved=first.proved,
        inferred=first.inferred,
    )


def deadlock(graph: WaitGraph, cycle: list[Edge], *, hazard: str = "") -> Fault:
    """Each side waits in a call that the other has not reached. `hazard` says why it may pass."""
    actions = tuple(_out_of_turn(rank, edge) for edge in cycle for rank in edge.ranks)
    calls = [edge.holder.call for edge in cycle]
    kind: Kind = "order-cycle"
    summary = "each side waits in a call that the other has not reached: a deadlock"
    remedy = P2P_ORDER_REMEDY if all(call.is_transfer for call in calls) else _ORDER_REMEDY
    if any(call.op == NEW_GROUP for call in calls):
        kind, remedy = "group-creation", CREATION_REMEDY
        summary = "the ranks create groups in different orders"
    elif hazard:
        summary = (
            f"the ranks issue these calls in different orders. {hazard}, so this is a hazard, "
            "not a proven deadlock"
        )
    suspects = odd_ones_out(edge.ranks for edge in cycle)
    remedy = known_remedy(calls) or remedy
    groups = _groups(edge.holder for edge in cycle)
    fault = Fault(kind, groups, summary, actions, remedy, bool(hazard), suspects)
    proved = "each of these calls lacks a rank that waits in another of them"
    inferred = "that they were issued in different orders, or after a call that did not match"
    return replace(fault, proved=proved, inferred=inferred) if graph.from_logs else fault


def _out_of_turn(rank: int, edge: Edge) -> RankAction:
    """The call that a rank is in, and the one in which its peers wait for it."""
    call, wanted = edge.holder.calls[rank], edge.call.call
    due = {"send": "recv", "recv": "send"}.get(wanted.op, wanted.op)
    if wanted.tag != call.tag:
        due += f" with tag {wanted.tag}"
    return RankAction(rank, f"enters {describe(call, values=False)} before its {due}", call)


def odd_stack(graph: WaitGraph) -> Iterator[Fault]:
    """Every rank waits, and all but a few at one place. A stack does not say for whom."""
    calls = sorted(graph.calls, key=lambda call: len(call.calls))
    if graph.absentees or [call.verb for call in calls] != [Symptom.STACK.value] * 2:
        return
    odd, rest = calls
    # The stages of a pipeline stand at different places whatever has stopped them.
    if are_few(odd.calls, rest.calls) and not odd.call.is_transfer and not rest.call.is_transfer:
        yield Fault(
            "odd-stack",
            (),
            "every rank waits, but not at one place",
            tuple(call.action(rank) for call in calls for rank in call.calls),
            known_remedy([odd.call]) or _SKIP_REMEDY,
            suspects=list(odd.calls),
            reason=f"it waits in {odd.call.op} while {len(rest.calls):,} ranks wait elsewhere, so "
            "it or a peer is out of step",
            proved="these ranks' stacks differ from all the others'",
            inferred="that they took another path. They may instead be waiting for a peer that "
            "passed their call by",
        )


def unexplained_waits(graph: WaitGraph) -> Iterator[Fault]:
    if graph.calls and graph.gap:
        actions = tuple(graph.behind(()))
        yield Fault(
            "timeout",
            _groups(graph.calls),
            "ranks wait in vain, and the evidence does not show for whom",
            actions,
            "Pass the output or the stacks of every node. If all members are in a call and agree "
            "on it, look at the network and the GPUs, with NCCL_DEBUG=INFO.",
            reason=graph.gap,
            proved="these ranks wait in these calls",
        )


def _groups(calls: Iterable[OpenCall]) -> tuple[Group, ...]:
    groups = dict.fromkeys(call.call.group for call in calls)
    return tuple(group for group in groups if group is not NO_GROUP)

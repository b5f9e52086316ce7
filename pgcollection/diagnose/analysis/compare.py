"""Do the calls that meet agree?"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod

from pgcollection.diagnose.analysis.faults import (
    CREATION_REMEDY,
    P2P_ORDER_REMEDY,
    Fault,
    Kind,
    RankAction,
    describe,
    known_remedy,
    odd_ones_out,
)
from pgcollection.diagnose.model import NEW_GROUP, Call, Channel, Group, Trace, is_nccl
from pgcollection.grid.ranges import format_ranks

# In the order of blame: calls of different kinds will have different sizes too.
_ASPECTS: tuple[tuple[Kind, Callable[[Call], object], str, str], ...] = (
    (
        "op-mismatch",
        lambda call: call.op,
        "the ranks are in different collectives",
        "Make every member issue the same collectives on this group, in the same order.",
    ),
    (
        "dtype-mismatch",
        lambda call: call.dtype,
        "the ranks pass different dtypes to {op}",
        "Cast the tensor to one dtype on every rank, placeholders and empty tensors included.",
    ),
    (
        "size-mismatch",
        lambda call: call.sizes if call.judged and call.shapes and not call.sends else None,
        "the ranks pass different sizes to {op}",
        "Size the tensor from something that all members share, or agree on its length first.",
    ),
    (
        "op-mismatch",
        lambda call: call.reduction if call.judged else None,
        "the ranks pass different reductions to {op}",
        "Pass the same ReduceOp on every rank.",
    ),
    (
        "root-mismatch",
        lambda call: call.root if call.judged else None,
        "the ranks pass different roots to {op}",
        "Pass the same root on every rank. `src` and `dst` are global ranks, not ranks in the "
        "group: torch.distributed.get_global_rank(group, i) converts.",
    ),
)
_COUNTED_NAME = re.compile(r"(\d{1,19})(?:@(\d{1,19}))?")
"""Torch's counter, and which of the process's worlds it counted in."""
_SPLIT_REMEDY = (
    "Rank i's input split j must equal rank j's output split i. Exchange the input splits with an "
    "all_to_all of their own, and use the result as the output splits."
)


def disagreement(calls: Mapping[int, Call]) -> Fault | None:
    """The first way in which these ranks' calls differ. What a trace lacks differs from nothing."""
    any_call = next(iter(calls.values()))
    for kind, aspect, summary, remedy in _ASPECTS:
        if any_call.is_transfer and kind == "op-mismatch":
            continue
        if len({aspect(call) for call in calls.values()} - {None}) < 2:
            continue
        if any_call.is_transfer:
            kind, summary = "p2p-mismatch", "a receive does not fit the send that it meets"
            remedy = "Give the receive buffer the size and dtype of the tensor sent."
        elif all(known_remedy([call]) for call in calls.values()):
            remedy = known_remedy([any_call])
        elif len({call.site[:1] for call in calls.values()}) > 1:
            remedy += " The call sites differ: check first whether one side skipped a call."
        actions = tuple(RankAction(rank, describe(call), call) for rank, call in calls.items())
        suspects = odd_ones_out(_ranks_by_value(calls, aspect))
        summary = summary.format(op=any_call.op)
        return Fault(kind, (any_call.group,), summary, actions, remedy, suspects=suspects)
    if any(call.sends for call in calls.values()):
        return _split_disagreement(any_call.group, calls)
    return _total_disagreement(any_call.group, calls) if any_call.totals else None


def _ranks_by_value(calls: Mapping[int, Call], aspect: Callable[[Call], object]) -> list[list[int]]:
    ranks: defaultdict[object, list[int]] = defaultdict(list)
    for rank, call in calls.items():
        ranks[aspect(call)].append(rank)
    return [alike for value, alike in ranks.items() if value is not None]


def _total_disagreement(group: Group, calls: Mapping[int, Call]) -> Fault | None:
    totals = {rank: call.totals for rank, call in calls.items() if call.totals}
    if len(totals) < len(group.ranks) or not sum(sent - due for sent, due in totals.values()):
        return None
    actions = tuple(
        RankAction(rank, f"sends {sent} elements in all and expects {due}", calls[rank])
        for rank, (sent, due) in totals.items()
    )
    summary = "an all_to_all's members send more or less than they expect"
    return Fault("split-mismatch", (group,), summary, actions, _SPLIT_REMEDY)


def _split_disagreement(group: Group, calls: Mapping[int, Call]) -> Fault | None:
    """What each rank sends to another must be what that one expects."""
    count = len(group.ranks)
    known = [
        (index, rank, call.sends or even, call.receives or even)
        for index, rank in enumerate(group.ranks)
        if (call := calls.get(rank)) is not None and call.judged and call.sizes
        for even in [() if call.sends else (call.sizes[0] // count,) * count]
    ]
    if len(known) == count:  # The usual case, compared at the speed of C.
        _, _, all_sends, all_receives = zip(*known, strict=True)
        if tuple(zip(*all_sends, strict=True)) == all_receives:
            return None
    actions: list[RankAction] = []
    for i, sender, sends, _ in known:
        for j, receiver, _, receives in known:
            if sends[j] != receives[i]:
                sent = _amount(sends[j], calls[sender])
                expected = _amount(receives[i], calls[receiver])
                actions += [
                    RankAction(sender, f"sends {sent} to rank {receiver}", calls[sender]),
                    RankAction(receiver, f"expects {expected} from rank {sender}", calls[receiver]),
                ]
                break  # One pair for each sender is evidence enough.
    if not actions:
        return None
    return Fault(
        "split-mismatch",
        (group,),
        "an all_to_all's sender and receiver disagree on how much passes between them",
        tuple(actions),
        _SPLIT_REMEDY,
        suspects=_common_to_all_pairs([action.rank for action in actions]),
    )


def _common_to_all_pairs(ranks: list[int]) -> list[int]:
    """`ranks` holds each pair's sender and receiver. All of them, unless one is in every pair."""
    counts = Counter(
        rank for pair in zip(ranks[::2], ranks[1::2], strict=True) for rank in set(pair)
    )
    return sorted(rank for rank in counts if counts[rank] == len(ranks) // 2) or sorted(counts)


def _amount(elements: int, call: Call) -> str:
    width = prod(call.shapes[0][1:])
    if width > 1 and elements % width == 0:
        return f"{elements // width} rows of {width} ({elements} elements)"
    return f"{elements} element{'' if elements == 1 else 's'}"


def creation_disputes(traces: Sequence[Trace]) -> dict[Group, Fault]:
    """Torch names a group by a counter, so all ranks' n-th groups must be the same. Oldest first.

    A rank with no claim to a name disputes nothing: it may have stepped its counter past a group
    that it is not in, as pgcollection's builder does.
    """
    claims: defaultdict[tuple[int, int], dict[int, Call]] = defaultdict(dict)
    for trace in traces:
        for call in trace.calls():
            if call.op == NEW_GROUP and (name := _COUNTED_NAME.fullmatch(call.group.name)):
                claims[int(name[2] or 0), int(name[1])][trace.rank] = call
    disputes: dict[Group, Fault] = {}
    for (_, number), calls in sorted(claims.items()):
        groups = tuple(dict.fromkeys(call.group for call in calls.values()))
        if len(groups) == 1:
            continue
        asked = {group: f"asks for ranks [{format_ranks(group.ranks)}]" for group in groups}
        fault = Fault(
            "group-creation",
            groups[:1],
            f"the ranks disagree on new_group call number {number}, so they give one name to "
            "different groups",
            tuple(RankAction(rank, asked[call.group], call) for rank, call in calls.items()),
            CREATION_REMEDY,
            suspects=odd_ones_out(_ranks_by_value(calls, lambda call: call.group)),
        )
        disputes |= dict.fromkeys(groups, fault)
    return disputes


def crossed_sends(traces: Sequence[Trace]) -> Iterator[Fault]:
    """NCCL runs a pair's unbatched isend and irecv in turn, so each must meet its opposite."""
    lines: dict[tuple[Group, int, int], dict[int, Call]] = {}
    for trace in traces:
        transfers: defaultdict[tuple[Group, int], list[Call]] = defaultdict(list)
        for call in trace.calls():
            if call.peer is not None and is_nccl(call.group.backend):
                transfers[call.group, call.peer].append(call)
        for (group, peer), calls in transfers.items():
            ways = ((trace.rank, peer), (peer, trace.rank))
            start = sum(trace.dropped.get(Channel(group, False, *way), 0) for way in ways)
            if not any(call.batched for call in calls):
                lines[group, trace.rank, peer] = dict(enumerate(calls, start))
    for (group, rank, peer), ours in lines.items():
        theirs = lines.get((group, peer, rank), {}) if rank < peer else {}
        clashes = (n for n, call in ours.items() if n in theirs and theirs[n].op == call.op)
        if (turn := next(clashes, None)) is not None:
            yield _crossing({rank: ours[turn], peer: theirs[turn]})


def _crossing(calls: dict[int, Call]) -> Fault:
    call = next(iter(calls.values()))
    outcome = "a hazard, not a proven deadlock" if call.is_one_way else "a deadlock"
    summary = f"both sides {call.op} first, and NCCL runs them in order: {outcome}"
    actions = tuple(
        RankAction(rank, f"enters {describe(own, values=False)} first", own)
        for rank, own in calls.items()
    )
    groups, ranks = (call.group,), sorted(calls)
    return Fault("order-cycle", groups, summary, actions, P2P_ORDER_REMEDY, call.is_one_way, ranks)

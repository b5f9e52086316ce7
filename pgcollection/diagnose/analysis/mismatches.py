"""Do the calls that meet agree?"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from pgcollection.diagnose.model import NEW_GROUP, Call, Channel, Group, Process, Trace, is_nccl
from pgcollection.diagnose.report import Finding, Side, describe, plural
from pgcollection.grid.ranges import format_ranks

# In the order of blame: different collectives will have different sizes too.
_KINDS = {"collective": "op", "dtype": "dtype", "size": "size", "reduction": "op", "root": "root"}
_COUNTED_NAME = re.compile(r"(\d{1,19})(?:@(\d{1,19}))?")  # Torch's counter, and of which world.


def odd_ones_out(values: Mapping[int, object]) -> list[int]:
    """Of ranks that disagree, those outside the majority. All of them if there is no majority."""
    known = {rank: value for rank, value in values.items() if value is not None}
    ((usual, count),) = Counter(known.values()).most_common(1)
    if 2 * count <= len(known):
        return sorted(known)
    return sorted(rank for rank in known if known[rank] != usual)


def _aspects(call: Call) -> tuple[object, ...]:
    op, dtype, sizes, reduction, root = call.terms
    if not call.judged:
        return op, dtype, None, None, None
    return op, dtype, sizes if sizes and not call.sends else None, reduction, root


def disagreement(calls: Mapping[int, Call]) -> Finding | None:
    """The first way in which these ranks' calls differ."""
    first = next(iter(calls.values()))
    columns = zip(*map(_aspects, calls.values()), strict=True)
    for aspect, values in zip(_KINDS, columns, strict=True):
        if len({*values} - {None}) > 1:
            kind = "p2p" if first.is_transfer else _KINDS[aspect]
            summary = f"the ranks' {aspect}s differ"
            callers = {call.site[0] for call in calls.values() if call.site}
            if kind != "p2p" and len(callers) > 1:
                summary += ", and so do their call sites: one side may have skipped a call"
            sides = [Side.at(calls[rank], rank, describe(calls[rank])) for rank in sorted(calls)]
            suspects = odd_ones_out(dict(zip(calls, values, strict=True)))
            return Finding(f"{kind}-mismatch", summary, sides, [first.group], suspects)
    if any(call.sends for call in calls.values()):
        return _unequal_splits(first.group, calls)
    # A dump has only the totals of an all-to-all.
    totals = {rank: call.totals for rank, call in calls.items() if call.totals}
    if len(totals) < len(first.group.ranks) or not sum(sent - due for sent, due in totals.values()):
        return None
    words = "sends {} elements in all and expects {}"
    sides = [Side.at(calls[rank], rank, words.format(*totals[rank])) for rank in totals]
    summary = "the members send more or less than expected"
    return Finding("split-mismatch", summary, sides, [first.group])


def _unequal_splits(group: Group, calls: Mapping[int, Call]) -> Finding | None:
    """What each rank sends to another must be what that one expects."""
    count, sends, receives = len(group.ranks), {}, {}
    for position, rank in enumerate(group.ranks):
        if (call := calls.get(rank)) and call.judged and call.sizes:
            sends[position] = call.sends or (call.sizes[0] // count,) * count
            receives[position] = call.receives or sends[position]
    if list(zip(*sends.values(), strict=True)) == list(receives.values()):
        return None  # The usual case, compared at the speed of C.
    sides, pairs = [], []
    for i, sent in sends.items():
        for j, expected in receives.items():
            if sent[j] == expected[i]:
                continue
            sender, receiver = group.ranks[i], group.ranks[j]
            ours, theirs = plural(sent[j], "element"), plural(expected[i], "element")
            sides.append(Side.at(calls[sender], sender, f"sends {ours} to rank {receiver}"))
            sides.append(Side.at(calls[receiver], receiver, f"expects {theirs} from rank {sender}"))
            pairs.append({sender, receiver})
            break  # One pair for each sender is evidence enough.
    if not pairs:
        return None
    suspects = set.intersection(*pairs) or set.union(*pairs)
    return Finding("split-mismatch", "a sender and its receiver disagree", sides, [group], suspects)


def creation_disputes(traces: Sequence[Trace]) -> dict[Group, Finding]:
    """Torch names a group by a counter, so all ranks' n-th groups must be the same. Oldest first.

    A rank with no claim to a name disputes nothing: it may have stepped its counter past a group
    that it is not in, as pgcollection's builder does.
    """
    claims: defaultdict[tuple[int, int], dict[int, Call]] = defaultdict(dict)
    for trace in traces:
        for call in trace.calls():
            if call.op == NEW_GROUP and (name := _COUNTED_NAME.fullmatch(call.group.name)):
                claims[int(name[2] or 0), int(name[1])][trace.rank] = call
    disputes: dict[Group, Finding] = {}
    for (_, number), calls in sorted(claims.items()):
        groups = {rank: call.group for rank, call in calls.items()}
        if len(set(groups.values())) > 1:
            asks = {g: f"asks for ranks [{format_ranks(g.ranks)}]" for g in set(groups.values())}
            sides = [Side.at(call, rank, asks[call.group]) for rank, call in calls.items()]
            summary = f"the ranks ask for different groups in new_group call number {number}"
            finding = Finding("group-creation", summary, sides, asks, odd_ones_out(groups))
            disputes |= dict.fromkeys(asks, finding)
    return disputes


def crossed_sends(traces: Sequence[Trace]) -> list[Finding]:
    """NCCL runs a pair's unbatched isend and irecv in turn, so each must meet its opposite."""
    findings = []
    turns: dict[tuple[Group, int, int], dict[int, Call]] = {}
    for trace in traces:
        rank, transfers = trace.rank, defaultdict(list)
        for call in trace.calls():
            if call.peer is not None and is_nccl(call.group.backend):
                transfers[call.group, call.peer].append(call)
        for (group, peer), calls in transfers.items():
            if any(call.batched for call in calls):
                continue
            channels = (Channel(group, pair=pair) for pair in ((rank, peer), (peer, rank)))
            ours = dict(enumerate(calls, sum(trace.dropped.get(each, 0) for each in channels)))
            theirs = turns.pop((group, peer, rank), {})
            turns[group, rank, peer] = ours
            for turn, call in ours.items():
                if turn in theirs and theirs[turn].op == call.op:
                    both = {peer: theirs[turn], rank: call}
                    sides = [Side.at(both[r], r, f"enters {describe(both[r])}") for r in both]
                    summary = f"both sides {call.op} first, and NCCL runs them in order"
                    findings.append(Finding("order-cycle", summary, sides, [group], both))
                    findings[-1].hazard = call.is_one_way
                    break
    return findings


def furthest_behind(processes: Iterable[Process]) -> list[Process]:
    """One that waits for another lags on some communicators. That other lags on one more."""
    lags = {}
    for process in processes:
        is_behind = [count < tally.most for tally, count in process.launched.items()]
        if any(is_behind) and (process.works_at or all(is_behind)):  # Else it waits where it leads.
            lags[process] = sum(is_behind)
    most = max(lags.values(), default=0)
    return [process for process in lags if lags[process] == most]

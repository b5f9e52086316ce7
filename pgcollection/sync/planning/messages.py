"""Point-to-point traffic: cut routes into messages, pick each one's senders, order them in rounds.

Every rank derives the same rounds and goes through its share of them in order, so they cannot
deadlock, and no barrier is needed between them.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, cycle, product, zip_longest
from typing import NamedTuple

from pgcollection.sync.layout.boxes import Box, Shape, cut, overlap, volume
from pgcollection.sync.layout.inventory import DType, Ranks
from pgcollection.sync.layout.pieces import tensor_of
from pgcollection.sync.layout.regions import Slice
from pgcollection.sync.planning.routes import Route, Shard, narrower

# From this size, a tensor's slices travel alone, so that they can be sent from where they lie.
# Packing costs a GPU little, while NCCL takes a peer's messages one by one.
_ALONE_BYTES, _ALONE_BYTES_ON_GPUS = 256 * 1024, 16 * 2**20
# A round has room for this many of the largest messages, so that a rank serves several peers at
# once, and for this many sends and receives on a rank: NCCL cuts a huge batch at points that
# differ from rank to rank, and can then deadlock.
_FEWEST_MESSAGES, _MOST_OPERATIONS = 8, 128
_ALIGNMENT = 16
# Every layer and every expert asks the same few questions, so their answers are kept.
_REMEMBERED = 2**14


class SliceMessage(NamedTuple):
    """Slices that travel in one buffer."""

    slices: tuple[Slice, ...]
    dtype: DType
    nbytes: int
    hops: tuple[tuple[int, int], ...]  # (sender, receiver)


class LocalSlices(NamedTuple):
    """Slices that some ranks both have and need, and so copy for themselves."""

    slices: Sequence[Slice]
    dtype: DType
    ranks: Ranks


class Traffic(NamedTuple):
    local: Sequence[LocalSlices] = ()
    rounds: Sequence[Sequence[SliceMessage]] = ()

    @property
    def messages(self) -> Iterator[SliceMessage]:
        return (message for messages in self.rounds for message in messages)

    def for_ranks(self, ranks: Iterable[int]) -> "Traffic":
        """Without the copies, messages and hops of other ranks."""
        is_foreign = frozenset(ranks).isdisjoint
        rounds = []
        for messages in self.rounds:
            own = []
            for message in messages:
                if hops := [hop for hop in message.hops if not is_foreign(hop)]:
                    own.append(message._replace(hops=tuple(hops)))
            if own:
                rounds.append(own)
        return Traffic([local for local in self.local if not is_foreign(local.ranks)], rounds)


class _Flow(NamedTuple):
    holders: Ranks
    receivers: Ranks
    at_hand: Ranks  # those that need what they hold
    dtype: DType


class _Batch(NamedTuple):
    """The hops of one message."""

    hops: tuple[tuple[int, int], ...]
    counts: tuple[tuple[int, int], ...]  # each sender, with the number of its receivers
    ranks: frozenset[int]
    fan_out: int  # the largest of those numbers


_Part = tuple[Shape, Slice, int]  # its origin in the source's tensor, and its elements
_Contents = tuple[tuple[Slice, ...], int]  # of one message, with their elements


def aligned(nbytes: int) -> int:
    """Room for so many bytes in a buffer that holds several dtypes."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def sent_by(rank: int, messages: Sequence[SliceMessage]) -> list[SliceMessage]:
    """Of one rank's messages, those that it sends. It never both sends and receives one."""
    return [message for message in messages if message.hops[0][0] == rank]


def schedule(routes: Iterable[Route], budget: int, sent: Counter[int], on_gpus: bool) -> Traffic:
    """What fills every target shard, in rounds in which no rank handles over ``budget`` bytes.

    ``sent`` counts the bytes that each rank has been given to send so far, and is updated.
    """
    local, queues = [], []
    alone_bytes = _ALONE_BYTES_ON_GPUS if on_gpus else _ALONE_BYTES
    for flow, tensors in _flows(routes).items():
        if flow.at_hand:
            own = [item for parts in tensors.values() for _, item, _ in parts]
            local.append(LocalSlices(own, flow.dtype, flow.at_hand))
        if flow.receivers:
            most = budget // _FEWEST_MESSAGES // flow.dtype.itemsize
            contents = _contents(tensors.values(), most, alone_bytes // flow.dtype.itemsize)
            queues.append([(flow, *message) for message in contents])
    messages = []
    for turn in zip_longest(*queues):  # one from each flow, so that all ranks are kept busy
        for flow, slices, elements in filter(None, turn):
            nbytes = elements * flow.dtype.itemsize
            for batch in _deal(tuple(sorted(flow.holders, key=sent.__getitem__)), flow.receivers):
                for sender, count in batch.counts:
                    sent[sender] += count * nbytes
                messages.append((SliceMessage(slices, flow.dtype, nbytes, batch.hops), batch))
    return Traffic(local, _rounds(messages, budget))


def _flows(routes: Iterable[Route]) -> dict[_Flow, dict[str, list[_Part]]]:
    """For each set of holders and of receivers, each source tensor's slices in memory order."""
    found: dict[_Flow, dict[str, list[_Part]]] = defaultdict(dict)
    for weight, _, dtype, sources, targets in routes:
        tensor = tensor_of(weight)
        for flow, origin, box, elements in _overlaps(tuple(sources), tuple(targets), dtype):
            parts = found[flow].setdefault(tensor, [])
            parts.append((origin, Slice(weight, box), elements))
    for tensors in found.values():
        for parts in tensors.values():
            parts.sort()
    return found


@lru_cache(maxsize=_REMEMBERED)
def _overlaps(
    sources: tuple[Shard, ...], targets: tuple[Shard, ...], dtype: DType
) -> list[tuple[_Flow, Shape, Box, int]]:
    found = []
    for source, target in product(sources, targets):
        if box := overlap(source.box, target.box):
            at_hand = set(source.ranks).intersection(target.ranks)
            receivers = tuple(rank for rank in target.ranks if rank not in at_hand)
            wire_dtype = narrower(dtype, target.dtype)
            flow = _Flow(source.ranks, receivers, tuple(sorted(at_hand)), wire_dtype)
            found.append((flow, source.origin, box, volume(box)))
    return found


def _contents(tensors: Iterable[list[_Part]], most: int, alone: int) -> Iterator[_Contents]:
    """The slices of each message. Tensors of fewer than ``alone`` elements share one."""
    small: list[Slice] = []
    for parts in tensors:
        _, slices, sizes = zip(*parts, strict=True)
        size = sum(sizes)
        if size < alone:
            small += slices
        elif size <= most:
            yield slices, size
        else:
            yield from fill(slices, most)
    yield from fill(small, most)


def fill(slices: Iterable[Slice], most: int) -> Iterator[_Contents]:
    """The slices in order, cut between rows into lots of nearly ``most`` elements."""
    waiting = deque(slices)
    contents: list[Slice] = []
    room = most
    while waiting:
        weight, box = item = waiting.popleft()
        (start, stop), row = box[0], volume(box[1:])
        rows = room // row
        if rows >= stop - start:
            contents.append(item)
            room -= (stop - start) * row
        elif row > most:
            waiting.extendleft(reversed([Slice(weight, part) for part in cut(box, most)]))
        else:
            if rows:
                contents.append(Slice(weight, ((start, start + rows), *box[1:])))
            waiting.appendleft(Slice(weight, ((start + rows, stop), *box[1:])))
            yield tuple(contents), most - room + rows * row
            contents, room = [], most
    if contents:
        yield tuple(contents), most - room


@lru_cache(maxsize=_REMEMBERED)
def _deal(senders: Ranks, receivers: Ranks) -> list[_Batch]:
    """Deal the receivers out to the senders in turn, a few to each in a message."""
    hops = list(zip(cycle(senders), receivers))
    most = len(senders) * _MOST_OPERATIONS // _FEWEST_MESSAGES
    batches = []
    for start in range(0, len(hops), most):
        own = tuple(hops[start : start + most])
        counts = Counter(sender for sender, _ in own)
        ranks = frozenset(chain.from_iterable(own))
        batches.append(_Batch(own, tuple(counts.items()), ranks, max(counts.values())))
    return batches


def _rounds(
    messages: Sequence[tuple[SliceMessage, _Batch]], budget: int
) -> list[list[SliceMessage]]:
    """Put each message in the first round in which all of its ranks have room."""
    sizes = [
        max(aligned(message.nbytes), batch.fan_out * -(-budget // _MOST_OPERATIONS))
        for message, batch in messages
    ]
    if sum(sizes) <= budget:
        return [[message for message, _ in messages]] if messages else []
    stand_ins = _stand_ins({batch.ranks for _, batch in messages})
    rounds: list[list[SliceMessage]] = []
    loads: list[dict[int, int]] = []
    first_open: dict[int, int] = defaultdict(int)
    nearly_full = budget - budget // _FEWEST_MESSAGES
    for (message, batch), size in zip(messages, sizes, strict=True):
        ranks = stand_ins[batch.ranks]
        n = max(map(first_open.__getitem__, ranks))
        while n < len(rounds) and max(map(loads[n].__getitem__, ranks)) + size > budget:
            n += 1
        if n == len(rounds):
            rounds.append([])
            loads.append(defaultdict(int))
        rounds[n].append(message)
        load = loads[n]
        for rank in ranks:
            load[rank] += size
            if load[rank] > nearly_full and first_open[rank] == n:
                first_open[rank] += 1
    return rounds


def _stand_ins(sets: Collection[frozenset[int]]) -> dict[frozenset[int], set[int]]:
    """Ranks that are in the very same messages have equal loads, so one can stand for them all."""
    memberships = defaultdict(list)
    for number, ranks in enumerate(sets):
        for rank in ranks:
            memberships[rank].append(number)
    chosen = set({tuple(numbers): rank for rank, numbers in memberships.items()}.values())
    return {ranks: chosen & ranks for ranks in sets}

"""Point-to-point traffic: cut routes into messages, pick each one's senders, order them in rounds.

Every rank derives the same rounds and goes through its share of them in order, so they cannot
deadlock, and no barrier is needed between them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from pgcollection.sync.layout.boxes import Box, Shape, cut, overlap, volume
from pgcollection.sync.layout.inventory import DType, Ranks
from pgcollection.sync.layout.pieces import tensor_of
from pgcollection.sync.layout.regions import Slice
from pgcollection.sync.planning.routes import Route

# From this size, a tensor's slices travel alone, so that they can be sent from where they lie.
# Packing costs a GPU little, while NCCL takes a peer's messages one by one.
_ALONE_BYTES, _ALONE_BYTES_ON_GPUS = 256 * 1024, 16 * 2**20
# A round has room for this many of the largest messages, so that a rank serves several peers at
# once, and for this many sends and receives on a rank: NCCL cuts a huge batch at points that
# differ from rank to rank, and can then deadlock.
_FEWEST_MESSAGES, _MOST_OPERATIONS = 8, 128
_ALIGNMENT = 16


class SliceMessage(NamedTuple):
    """Slices that travel in one buffer."""

    slices: tuple[Slice, ...]
    dtype: DType
    nbytes: int
    hops: tuple[tuple[int, int], ...]  # (sender, receiver)


class LocalSlices(NamedTuple):
    """Slices that some ranks both have and need, and so copy for themselves."""

    slices: Sequence[Slice]
    ranks: Ranks


class Traffic(NamedTuple):
    local: Sequence[LocalSlices] = ()
    rounds: Sequence[Sequence[SliceMessage]] = ()

    @property
    def messages(self) -> Iterator[SliceMessage]:
        return (message for messages in self.rounds for message in messages)

    def for_rank(self, rank: int) -> "Traffic":
        """Without the copies, messages and hops of other ranks."""
        rounds = []
        for messages in self.rounds:
            own = []
            for message in messages:
                if hops := tuple(hop for hop in message.hops if rank in hop):
                    own.append(message._replace(hops=hops))
            if own:
                rounds.append(own)
        return Traffic([local for local in self.local if rank in local.ranks], rounds)


class _Flow(NamedTuple):
    holders: Ranks
    receivers: Ranks
    dtype: DType


def aligned(nbytes: int) -> int:
    """Room for so many bytes in a buffer that holds several dtypes."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def schedule(routes: Iterable[Route], budget: int, sent: Counter[int], on_gpus: bool) -> Traffic:
    """What fills every target shard, in rounds in which no rank handles over ``budget`` bytes.

    ``sent`` counts the bytes that each rank has been given to send so far, and is updated.
    """
    local, queues = [], []
    alone_bytes = _ALONE_BYTES_ON_GPUS if on_gpus else _ALONE_BYTES
    for flow, tensors in _flows(routes).items():
        holders = set(flow.holders)
        if at_hand := tuple(rank for rank in flow.receivers if rank in holders):
            local.append(LocalSlices([item for slices in tensors for item in slices], at_hand))
        if remote := tuple(rank for rank in flow.receivers if rank not in holders):
            most = budget // _FEWEST_MESSAGES // flow.dtype.itemsize
            contents = _contents(tensors, most, alone_bytes // flow.dtype.itemsize)
            queues.append([(flow._replace(receivers=remote), slices) for slices in contents])
    messages: list[SliceMessage] = []
    for turn in zip_longest(*queues):  # one from each flow, so that all ranks are kept busy
        for flow, slices in filter(None, turn):
            messages += _address(flow, slices, sent)
    return Traffic(local, _rounds(messages, budget))


def _flows(routes: Iterable[Route]) -> dict[_Flow, list[list[Slice]]]:
    """For each set of holders and of receivers, each source tensor's slices in memory order."""
    found: dict[_Flow, dict[str, list[tuple[Shape, Slice]]]] = defaultdict(dict)
    for route in routes:
        tensor = tensor_of(route.weight)
        have = tuple(shard.box for shard in route.sources)
        need = tuple(shard.box for shard in route.targets)
        for i, j, box in _overlaps(have, need):
            source, target = route.sources[i], route.targets[j]
            flow = _Flow(source.ranks, target.ranks, route.wire_dtype([target]))
            found[flow].setdefault(tensor, []).append((source.origin, Slice(route.weight, box)))
    return {
        flow: [[item for _, item in sorted(slices)] for slices in tensors.values()]
        for flow, tensors in found.items()
    }


@lru_cache(maxsize=256)  # every layer and every expert asks the same few questions
def _overlaps(have: tuple[Box, ...], need: tuple[Box, ...]) -> list[tuple[int, int, Box]]:
    pairs = ((i, j, overlap(a, b)) for i, a in enumerate(have) for j, b in enumerate(need))
    return [(i, j, box) for i, j, box in pairs if box]


def _contents(tensors: list[list[Slice]], most: int, alone: int) -> Iterator[list[Slice]]:
    """The slices of each message. Tensors of fewer than ``alone`` elements share one."""
    small: list[Slice] = []
    for slices in tensors:
        if sum(volume(box) for _, box in slices) >= alone:
            yield from _fill(slices, most)
        else:
            small += slices
    yield from _fill(small, most)


def _fill(slices: Sequence[Slice], most: int) -> Iterator[list[Slice]]:
    """The slices in order, in lists of at most ``most`` elements."""
    contents: list[Slice] = []
    size = 0
    for weight, box in slices:
        for part in cut(box, most):
            elements = volume(part)
            if size + elements > most:
                yield contents
                contents, size = [], 0
            contents.append(Slice(weight, part))
            size += elements
    if contents:
        yield contents


def _address(flow: _Flow, slices: list[Slice], sent: Counter[int]) -> Iterator[SliceMessage]:
    """Deal the receivers out to the replicas that have sent least, a few to each in a message."""
    nbytes = sum(volume(box) for _, box in slices) * flow.dtype.itemsize
    senders = sorted(flow.holders, key=sent.__getitem__)
    hops = []
    for n, receiver in enumerate(flow.receivers):
        sender = senders[n % len(senders)]
        sent[sender] += nbytes
        hops.append((sender, receiver))
    most = len(senders) * _MOST_OPERATIONS // _FEWEST_MESSAGES
    for start in range(0, len(hops), most):
        yield SliceMessage(tuple(slices), flow.dtype, nbytes, tuple(hops[start : start + most]))


def _rounds(messages: Iterable[SliceMessage], budget: int) -> list[list[SliceMessage]]:
    """Put each message in the first round in which all of its ranks have room."""
    rounds: list[list[SliceMessage]] = []
    loads: list[Counter[int]] = []
    first_open: Counter[int] = Counter()
    for message in messages:
        ranks = {rank for hop in message.hops for rank in hop}
        fan_out = max(Counter(sender for sender, _ in message.hops).values())
        size = max(aligned(message.nbytes), fan_out * -(-budget // _MOST_OPERATIONS))
        n = max(first_open[rank] for rank in ranks)
        while n < len(rounds) and any(loads[n][rank] + size > budget for rank in ranks):
            n += 1
        if n == len(rounds):
            rounds.append([])
            loads.append(Counter())
        rounds[n].append(message)
        for rank in ranks:
            loads[n][rank] += size
            if loads[n][rank] > budget - budget // _FEWEST_MESSAGES and first_open[rank] == n:
                first_open[rank] += 1
    return rounds

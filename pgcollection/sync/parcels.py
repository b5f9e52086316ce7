"""Point-to-point traffic: cut routes into messages, pick each one's senders, order them in rounds.

Every rank derives the same rounds and goes through its share of them in order, so they cannot
deadlock, and no barrier is needed between them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from pgcollection.sync.boxes import Box, Shape, cut, overlap, volume
from pgcollection.sync.holding import DType, Ranks
from pgcollection.sync.layout import tensor_of
from pgcollection.sync.routes import Route

# From this size, a tensor's slices travel alone, so that they can be sent from where they lie.
_ALONE_BYTES = 256 * 1024
# A round has room for this many of the largest parcels, so that a rank serves several peers at
# once, and for this many sends and receives on a rank: NCCL cuts a huge batch at points that
# differ from rank to rank, and can then deadlock.
_FEWEST_PARCELS, _MOST_MESSAGES = 8, 128
_ALIGNMENT = 16


class Slice(NamedTuple):
    weight: str
    box: Box


class Parcel(NamedTuple):
    """Slices that travel as one message. A hop from a rank to itself is a local copy."""

    slices: tuple[Slice, ...]
    dtype: DType
    nbytes: int
    hops: tuple[tuple[int, int], ...]  # (sender, receiver)

    @property
    def bytes_moved(self) -> int:
        return self.nbytes * sum(sender != receiver for sender, receiver in self.hops)


Round = list[Parcel]


class _Channel(NamedTuple):
    holders: Ranks
    receivers: Ranks
    dtype: DType


def aligned(nbytes: int) -> int:
    """Room for so many bytes in a buffer that holds several dtypes."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def schedule(routes: Iterable[Route], budget: int, sent: Counter[int]) -> list[Round]:
    """Rounds that fill every target shard, in which no rank handles more than ``budget`` bytes.

    ``sent`` counts the bytes that each rank has been given to send so far, and is updated.
    """
    most = budget // _FEWEST_PARCELS
    queues = [
        [
            (channel, slices)
            for slices in _messages(tensors, most // channel.dtype.itemsize, channel)
        ]
        for channel, tensors in _channels(routes).items()
    ]
    in_turns = (message for turn in zip_longest(*queues) for message in turn if message)
    parcels = (p for channel, slices in in_turns for p in _address(channel, slices, sent))
    return _rounds(parcels, budget)


def _channels(routes: Iterable[Route]) -> dict[_Channel, list[list[Slice]]]:
    """For each set of holders and of receivers, each source tensor's slices in memory order."""
    found: dict[_Channel, dict[str, list[tuple[Shape, Slice]]]] = defaultdict(dict)
    for route in routes:
        tensor = tensor_of(route.weight)
        have, need = (tuple(s.box for s in side) for side in (route.sources, route.targets))
        for i, j, box in _overlaps(have, need):
            source, target = route.sources[i], route.targets[j]
            channel = _Channel(source.ranks, target.ranks, route.wire_dtype([target]))
            found[channel].setdefault(tensor, []).append((source.origin, Slice(route.weight, box)))
    return {
        channel: [[item for _, item in sorted(slices)] for slices in tensors.values()]
        for channel, tensors in found.items()
    }


@lru_cache(maxsize=256)  # every layer and every expert asks the same few questions
def _overlaps(have: tuple[Box, ...], need: tuple[Box, ...]) -> list[tuple[int, int, Box]]:
    pairs = ((i, j, overlap(a, b)) for i, a in enumerate(have) for j, b in enumerate(need))
    return [(i, j, box) for i, j, box in pairs if box]


def _messages(tensors: list[list[Slice]], most: int, channel: _Channel) -> Iterator[list[Slice]]:
    small: list[Slice] = []
    for slices in tensors:
        if sum(volume(box) for _, box in slices) * channel.dtype.itemsize >= _ALONE_BYTES:
            yield from _fill(slices, most)
        else:
            small += slices
    yield from _fill(small, most)


def _fill(slices: Sequence[Slice], most: int) -> Iterator[list[Slice]]:
    """The slices in order, in messages of at most ``most`` elements."""
    message: list[Slice] = []
    size = 0
    for weight, box in slices:
        for part in cut(box, most):
            elements = volume(part)
            if size + elements > most:
                yield message
                message, size = [], 0
            message.append(Slice(weight, part))
            size += elements
    if message:
        yield message


def _address(channel: _Channel, slices: list[Slice], sent: Counter[int]) -> Iterator[Parcel]:
    """Deal the receivers out to the replicas that have sent least, a few to each in a parcel."""
    nbytes = sum(volume(box) for _, box in slices) * channel.dtype.itemsize
    holders = set(channel.holders)
    hops = [(rank, rank) for rank in channel.receivers if rank in holders]
    senders = sorted(channel.holders, key=sent.__getitem__)
    for n, receiver in enumerate(rank for rank in channel.receivers if rank not in holders):
        sender = senders[n % len(senders)]
        sent[sender] += nbytes
        hops.append((sender, receiver))
    most = len(senders) * _MOST_MESSAGES // _FEWEST_PARCELS
    for start in range(0, len(hops), most):
        yield Parcel(tuple(slices), channel.dtype, nbytes, tuple(hops[start : start + most]))


def _rounds(parcels: Iterable[Parcel], budget: int) -> list[Round]:
    """Put each parcel in the first round in which all of its ranks have room."""
    rounds: list[Round] = []
    loads: list[Counter[int]] = []
    first_open: Counter[int] = Counter()
    for parcel in parcels:
        ranks = {rank for hop in parcel.hops for rank in hop}
        fan_out = max(Counter(sender for sender, _ in parcel.hops).values())
        size = max(aligned(parcel.nbytes), fan_out * -(-budget // _MOST_MESSAGES))
        n = max(first_open[rank] for rank in ranks)
        while n < len(rounds) and any(loads[n][rank] + size > budget for rank in ranks):
            n += 1
        if n == len(rounds):
            rounds.append([])
            loads.append(Counter())
        rounds[n].append(parcel)
        for rank in ranks:
            loads[n][rank] += size
            if loads[n][rank] > budget - budget // _FEWEST_PARCELS and first_open[rank] == n:
                first_open[rank] += 1
    return rounds

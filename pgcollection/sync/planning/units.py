"""Which weights must move in the same stage, and how such units fill a bucket."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from pgcollection.sync.layout.pieces import tensor_of
from pgcollection.sync.planning.routes import Routing

_T = TypeVar("_T")
Unit = Sequence[str]


def units_of(routing: Routing) -> list[Unit]:
    """Keep together the parts of a tensor, and what engines fuse when they load a checkpoint."""
    together: dict[object, list[str]] = defaultdict(list)
    for name in routing.routes:
        together[tensor_of(name)].append(name)
        if routing.checkpoint:
            layer, attention, _ = name.partition(".self_attention.")
            together["module", layer if attention else name.rpartition(".")[0]].append(name)
    buffered = {id(layout): layout for layout in routing.targets.values() if layout.buffered}
    if not (buffered or routing.checkpoint):
        return list(together.values())
    for layout in buffered.values():
        for name in layout.pieces:
            for index in layout.bucket([name]):
                together[id(layout), index].append(name)
    return _joined(list(routing.routes), together.values())


def batches(items: Iterable[_T], size: Callable[[_T], int], most: int) -> Iterator[list[_T]]:
    """The items in order, in batches of at most ``most`` bytes; a larger item goes alone."""
    batch: list[_T] = []
    total = 0
    for item in items:
        nbytes = size(item)
        if batch and total + nbytes > most:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += nbytes
    if batch:
        yield batch


def _joined(names: Sequence[str], groups: Iterable[Sequence[str]]) -> list[Unit]:
    """Groups that share a name become one, by union-find."""
    leader = {name: name for name in names}

    def leader_of(name: str) -> str:
        while leader[name] != name:
            name = leader[name]
        return name

    for first, *others in groups:
        for name in others:
            leader[leader_of(name)] = leader_of(first)
    units = defaultdict(list)
    for name in names:
        units[leader_of(name)].append(name)
    return list(units.values())

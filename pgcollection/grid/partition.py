"""Families of disjoint rank groups, held as sizes and strides.

On 8 ranks with TP2 DP2 PP2 the axes have strides 1, 2 and 4. A model-parallel group varies along
``tp`` and ``pp``, so its *modes* are ``((2, 1), (2, 4))``: members lie at offsets 0, 1, 4 and 5
from its first rank. The remaining mode, ``(2, 2)``, numbers the groups, which start at 0 and 2.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping

#: (size, stride) pairs, the fastest first.
Modes = tuple[tuple[int, int], ...]


def coalesce(modes: Iterable[tuple[int, int]]) -> Modes:
    """The fewest modes that reach the same offsets, so that equal layouts compare equal."""
    merged: list[tuple[int, int]] = []
    for size, stride in sorted(modes, key=lambda mode: mode[1]):
        if size == 1:
            continue
        if merged and math.prod(merged[-1]) == stride:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, stride))
    return tuple(merged)


def _volume(modes: Modes) -> int:
    return math.prod(size for size, _ in modes)


def _offset(modes: Modes, index: int) -> int:
    offset = 0
    for size, stride in modes:
        index, digit = divmod(index, size)
        offset += digit * stride
    return offset


def _index(modes: Modes, offset: int) -> int:
    index = 0
    for size, stride in reversed(modes):
        index = index * size + offset // stride % size
    return index


def _expand(modes: Modes, starts: list[int]) -> list[int]:
    for size, stride in reversed(modes):
        ranks: list[int] = []
        for start in starts:
            ranks.extend(range(start, start + size * stride, stride))
        starts = ranks
    return starts


def _take(modes: Modes, count: int) -> tuple[Modes, Modes] | None:
    """Factor ``modes`` into those of the first ``count`` indices and the rest, if they factor."""
    if count == 1:
        return (), modes
    (size, stride), rest = modes[0], modes[1:]
    if size % count == 0:
        return ((count, stride),), coalesce([(size // count, stride * count), *rest])
    factors = None if count % size else _take(rest, count // size)
    return factors and (((size, stride), *factors[0]), factors[1])


class Groups(abc.ABC):
    """Disjoint groups of global ranks, numbered in stock Megatron's order. Each is ascending."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def members(self, index: int) -> list[int]:
        """The ranks of one group, at a cost of that group's size."""

    @abc.abstractmethod
    def index_of(self, rank: int) -> int | None:
        """The number of the group that holds ``rank``."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The size of the largest group."""

    @property
    def per_parent(self) -> int:
        """How many consecutive groups were cut from one parent group."""
        return 1

    def canonical(self) -> Groups:
        """The same groups in a form that compares equal however they were described."""
        return self

    def __iter__(self) -> Iterator[list[int]]:
        return filter(None, map(self.members, range(len(self))))

    def ranks(self, rank: int) -> list[int] | None:
        index = self.index_of(rank)
        return None if index is None else self.members(index)


@dataclasses.dataclass(frozen=True)
class Partition(Groups):
    """Equal groups that cover consecutive ranks from ``first``.

    A group spans all of ``within``, and of the positions along ``cut`` it takes ``piece``, each
    ``step`` from the last. ``across`` numbers the parent groups that are so cut. A cut need not
    fall on the boundary of a mode, which is why it is not expressed in modes itself.
    """

    first: int
    within: Modes
    across: Modes
    cut: Modes = ()
    piece: int = 1
    step: int = 1

    def __len__(self) -> int:
        return _volume(self.across) * self.per_parent

    @property
    def size(self) -> int:
        return _volume(self.within) * self.piece

    @property
    def per_parent(self) -> int:
        return _volume(self.cut) // self.piece

    def members(self, index: int) -> list[int]:
        parent, part = divmod(index, self.per_parent)
        base = self.first + _offset(self.across, parent)
        if not self.cut:
            return _expand(self.within, [base])
        block, lane = divmod(part, self.step)
        start = block * self.piece * self.step + lane
        positions = range(start, start + self.piece * self.step, self.step)
        return sorted(_expand(self.within, [base + _offset(self.cut, at) for at in positions]))

    def index_of(self, rank: int) -> int | None:
        offset = rank - self.first
        if not 0 <= offset < len(self) * self.size:
            return None
        position = _index(self.cut, offset)
        part = position // (self.piece * self.step) * self.step + position % self.step
        return _index(self.across, offset) * self.per_parent + part

    def canonical(self) -> Partition:
        lanes = _take(self.cut, self.step if self.piece > 1 else 1)
        pieces = lanes and _take(lanes[1], self.piece)
        if lanes is None or pieces is None:
            return self
        across = coalesce(self.across + lanes[0] + pieces[1])
        return Partition(self.first, coalesce(self.within + pieces[0]), across)

    def singletons(self) -> Partition:
        """A one-rank group for each of the same ranks."""
        return Partition(self.first, (), coalesce([(len(self) * self.size, 1)]))


@dataclasses.dataclass(frozen=True)
class Stages(Groups):
    """Chosen stages of each pipeline: one choice for all pipelines, or one for each."""

    pipelines: Partition
    chosen: tuple[tuple[int, ...], ...]

    def __len__(self) -> int:
        return len(self.pipelines)

    @property
    def size(self) -> int:
        return max(map(len, self.chosen))

    def members(self, index: int) -> list[int]:
        base = self.pipelines.first + _offset(self.pipelines.across, index)
        stages = self.chosen[index % len(self.chosen)]
        return [base + _offset(self.pipelines.within, stage) for stage in stages]

    def index_of(self, rank: int) -> int | None:
        index = self.pipelines.index_of(rank)
        return index if index is not None and rank in self.members(index) else None

    def canonical(self) -> Groups:
        return self.pipelines if self.chosen == (tuple(range(self.pipelines.size)),) else self


@dataclasses.dataclass(frozen=True)
class Listed(Groups):
    """Groups that follow no stride, each numbered by its lowest rank; other numbers stay empty.

    A rank can number its own group so without knowing the others.
    """

    world_size: int
    by_lowest: Mapping[int, list[int]]

    def __len__(self) -> int:
        return self.world_size

    @property
    def size(self) -> int:
        return max(map(len, self.by_lowest.values()), default=0)

    def members(self, index: int) -> list[int]:
        return self.by_lowest.get(index, [])

    def index_of(self, rank: int) -> int | None:
        return next((index for index, ranks in self.by_lowest.items() if rank in ranks), None)


@dataclasses.dataclass(frozen=True)
class AxisLayout:
    """Named axes over consecutive ranks from ``first``, the fastest first. None has size 1."""

    first: int
    axes: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return " × ".join(f"{axis} {size}" for axis, size in self.axes) or "one rank"

    def size(self, axes: str) -> int:
        return _volume(self._modes(axes.split()))

    def over(self, axes: str) -> Partition:
        """The groups that vary along ``axes`` (space-separated) and along nothing else."""
        return self.cut("", 1, keep=axes)

    def cut(self, axes: str, piece: int, *, step: int = 1, keep: str = "") -> Partition:
        """The groups over ``axes``, cut in pieces; each piece also spans all of ``keep``."""
        cut, kept = axes.split(), keep.split()
        if piece == self.size(axes):
            cut, kept, piece, step = [], cut + kept, 1, 1
        rest = [axis for axis, _ in self.axes if axis not in cut + kept]
        return Partition(
            self.first, self._modes(kept), self._modes(rest), self._modes(cut), piece, step
        )

    def _modes(self, names: list[str]) -> Modes:
        modes, stride = [], 1
        for axis, size in self.axes:
            if axis in names:
                modes.append((size, stride))
            stride *= size
        return coalesce(modes)

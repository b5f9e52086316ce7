"""Turn boxes of weights into offsets and strides, so that a run only has to make views and copy."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from math import prod
from typing import NamedTuple

from pgcollection.sync.layout.boxes import Box, Shape, overlap, shape_of, volume
from pgcollection.sync.layout.pieces import Piece


class Geometry(NamedTuple):
    """How a local tensor lies in memory, apart from its address."""

    shape: Shape
    strides: Shape
    kind: Hashable  # its dtype and its device


class Region(NamedTuple):
    """The arguments of ``as_strided``, with the offset counted from the tensor's own."""

    tensor: int
    offset: int
    shape: Shape
    strides: Shape

    @property
    def is_contiguous(self) -> bool:
        expected = contiguous_strides(self.shape)
        dims = zip(self.shape, self.strides, expected, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in dims)

    def reshaped(self, shape: Shape) -> "Region":
        """The contiguous region of this shape that starts at the same element."""
        return Region(self.tensor, self.offset, shape, contiguous_strides(shape))

    def part(self, box: Box, within: Box) -> "Region":
        """Where ``box`` lies, if this region holds the box ``within``."""
        dims = zip(box, within, self.strides, strict=True)
        skipped = sum((start - corner) * stride for (start, _), (corner, _), stride in dims)
        return Region(self.tensor, self.offset + skipped, shape_of(box), self.strides)


class Slice(NamedTuple):
    weight: str
    box: Box


class RegionCopy(NamedTuple):
    to: Region
    of: Region


class Memory:
    """Which boxes of which weights some numbered tensors hold, and where."""

    def __init__(self) -> None:
        self.geometry: dict[int, Geometry] = {}
        self.regions: dict[str, list[tuple[Box, Region]]] = {}

    @classmethod
    def packed(cls, slices: Iterable[Slice], kind: Hashable) -> "Memory":
        """One flat tensor, numbered 0, in which the slices lie end to end."""
        memory, offset = cls(), 0
        for weight, box in slices:
            region = Region(0, offset, shape_of(box), contiguous_strides(shape_of(box)))
            memory.regions.setdefault(weight, []).append((box, region))
            offset += volume(box)
        memory.geometry[0] = Geometry((offset,), (1,), kind)
        return memory

    def add(self, pieces: Mapping[str, Iterable[Piece]], geometry: Mapping[int, Geometry]) -> None:
        self.geometry.update(geometry)
        for weight, own in pieces.items():
            for piece in own:
                region = region_of(piece, geometry[piece.view.tensor])
                self.regions.setdefault(weight, []).append((piece.box, region))

    def drop_duplicates(self) -> None:
        """A source needs each box once, while a target must write every place that holds it."""
        for weight, regions in self.regions.items():
            self.regions[weight] = list(dict(reversed(regions)).items())

    def find(self, weight: str, box: Box) -> Iterator[tuple[Box, Region]]:
        """Each part of a box that is held here, with its region."""
        for held, region in self.regions.get(weight, ()):
            if shared := overlap(held, box):
                yield shared, region.part(shared, held)


def region_of(piece: Piece, geometry: Geometry) -> Region:
    view, offset = piece.view, 0
    strides = contiguous_strides(view.reshape) if view.reshape else geometry.strides
    if view.expert is not None:
        offset, strides = view.expert * strides[0], strides[1:]
    if view.transposed:
        strides = strides[::-1]
    offset += view.first_row * strides[0]
    strides = (strides[0] * view.row_step, *strides[1:])
    offset += sum(start * stride for start, stride in zip(piece.origin, strides, strict=True))
    return Region(view.tensor, offset, shape_of(piece.box), strides)


def copies_between(to: Memory, of: Memory, slices: Iterable[Slice]) -> list[RegionCopy]:
    """The fewest copies that bring the slices from one memory to the other."""
    strided: list[RegionCopy] = []
    flat: list[RegionCopy] = []
    for weight, box in slices:
        for wanted, destination in to.find(weight, box):
            for shared, origin in of.find(weight, wanted):
                copy = RegionCopy(destination.part(shared, wanted), origin)
                is_flat = copy.to.is_contiguous and copy.of.is_contiguous
                (flat if is_flat else strided).append(copy)
    merged = _merge_neighbours(flat)
    for position, (destination, origin) in enumerate(merged):
        for shape in (of.geometry[origin.tensor].shape, to.geometry[destination.tensor].shape):
            if prod(shape) == origin.shape[0]:  # in its own shape, a whole tensor needs no view
                merged[position] = RegionCopy(destination.reshaped(shape), origin.reshaped(shape))
                break
    return merged + strided


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _merge_neighbours(copies: list[RegionCopy]) -> list[RegionCopy]:
    """Contiguous copies as one-dimensional ones, joined where both of their ends touch."""
    merged: list[RegionCopy] = []
    for to, of in sorted(copies):
        size = prod(to.shape)
        if merged and _follows(to, merged[-1].to) and _follows(of, merged[-1].of):
            to, of = merged.pop()
            size += to.shape[0]
        merged.append(RegionCopy(to.reshaped((size,)), of.reshaped((size,))))
    return merged


def _follows(region: Region, flat: Region) -> bool:
    return region.tensor == flat.tensor and region.offset == flat.offset + flat.shape[0]

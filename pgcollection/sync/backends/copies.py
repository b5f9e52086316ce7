"""Copies on one rank, worked out once: between tensors, into messages and into buckets."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from math import prod
from operator import methodcaller

import torch

from pgcollection.sync.backends.tensor_memory import copy_all, copy_one
from pgcollection.sync.layout.boxes import Shape
from pgcollection.sync.layout.inventory import DType, TensorInfo
from pgcollection.sync.layout.regions import (
    Geometry,
    Memory,
    Region,
    RegionCopy,
    Slice,
    contiguous_strides,
    copies_between,
)
from pgcollection.sync.layout.values import is_plain
from pgcollection.sync.planning.messages import aligned

#: The tensors of one run, by their numbers in a `Memory`. Nothing here keeps them.
Tensors = Mapping[int, torch.Tensor]

# From this size, a copy of its own is faster than one among many in a batched kernel.
_ALONE_BYTES = 32 * 2**20
# A batch is small enough that the GPU runs it while the host prepares the next.
_BATCH = 256


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


class RegionViews:
    """Regions as views of the tensors of a run."""

    def __init__(self, regions: Iterable[Region], memory: Memory) -> None:
        # Equal regions end to end, as in a stack of experts, are cut from one view in one call.
        runs: list[tuple[Region, int]] = []
        for region in regions:
            if runs and region == _nth(*runs[-1]):
                runs[-1] = runs[-1][0], runs[-1][1] + 1
            else:
                runs.append((region, 1))
        self._cuts = [(first.tensor, _cutter(first, count, memory)) for first, count in runs]
        self._fixed: list[torch.Tensor] = []

    def fix(self, tensors: Tensors) -> None:
        """Make the views once, of tensors that are the same in every run."""
        self._fixed = self.of(tensors)

    def of(self, tensors: Tensors) -> list[torch.Tensor]:
        if self._fixed:
            return self._fixed
        views: list[torch.Tensor] = []
        for number, cut in self._cuts:
            if cut:
                views += cut(tensors[number])
            else:
                views.append(tensors[number])
        return views

    def one_by_one(self, tensors: Tensors) -> Iterator[torch.Tensor]:
        """For tensors that are made when they are asked for, and should not all exist at once."""
        yield from self._fixed
        for number, cut in () if self._fixed else self._cuts:
            yield from cut(tensors[number]) if cut else [tensors[number]]


class Copies:
    def __init__(self, to: Memory, of: Memory, copies: Iterable[RegionCopy]) -> None:
        by_kind: dict[Hashable, list[RegionCopy]] = defaultdict(list)
        for copy in copies:
            by_kind[_batch_kind(copy, to, of)].append(copy)
        self._batches: list[tuple[bool, RegionViews, RegionViews]] = []
        # The large ones go first, to keep the GPU busy from the start.
        for kind in sorted(by_kind, key=lambda kind: kind is not None):
            for start in range(0, len(by_kind[kind]), _BATCH):
                destinations, values = zip(*by_kind[kind][start : start + _BATCH], strict=True)
                self._batches.append(
                    (kind is not None, RegionViews(destinations, to), RegionViews(values, of))
                )

    @classmethod
    def between(cls, to: Memory, of: Memory, slices: Iterable[Slice]) -> "Copies":
        return cls(to, of, copies_between(to, of, slices))

    def fix(self, *, to: Tensors | None = None, of: Tensors | None = None) -> "Copies":
        """One side's tensors are these in every run, and need not be given again."""
        for _, destinations, values in self._batches:
            if to:
                destinations.fix(to)
            if of:
                values.fix(of)
        return self

    def run(self, to: Tensors, of: Tensors) -> None:
        for at_once, destinations, values in self._batches:
            if at_once:
                copy_all(destinations.of(to), values.of(of))
                continue
            for destination, value in zip(destinations.of(to), values.one_by_one(of), strict=True):
                copy_one(destination, value)


class FlatBuffer:
    """Slices laid end to end for the network. Where they already lie so, nothing is copied."""

    def __init__(
        self,
        slices: Sequence[Slice],
        dtype: DType,
        device: torch.device,
        memory: Memory,
        *,
        outgoing: bool,
    ) -> None:
        self._dtype, self._device = torch_dtype(dtype), device
        flat = Memory.packed(slices, kind=(self._dtype, device))
        self._size = flat.geometry[0].shape[0]
        to, of = (flat, memory) if outgoing else (memory, flat)
        copies = copies_between(to, of, slices)
        self._in_place: RegionViews | None = None
        if len(copies) == 1:
            region = copies[0].of if outgoing else copies[0].to
            if (
                region.is_contiguous
                and memory.geometry[region.tensor].kind == flat.geometry[0].kind
            ):
                self._in_place, copies = RegionViews([region.reshaped((self._size,))], memory), []
        self._copies = Copies(to, of, copies)

    def tensor(self, tensors: Tensors) -> torch.Tensor:
        if self._in_place:
            return self._in_place.of(tensors)[0].detach()
        return torch.empty(self._size, dtype=self._dtype, device=self._device)

    def pack(self, tensors: Tensors) -> torch.Tensor:
        buffer = self.tensor(tensors)
        self._copies.run({0: buffer}, tensors)
        return buffer

    def unpack(self, buffer: torch.Tensor, tensors: Tensors) -> None:
        self._copies.run(tensors, {0: buffer})


class Bucket:
    """Some whole tensors in one buffer."""

    def __init__(self, tensors: Mapping[int, TensorInfo], device: torch.device) -> None:
        self._device, self.numbers = device, list(tensors)
        # Tensors of one dtype and shape lie in a stack, so that one call makes all their views.
        alike: dict[tuple[DType, Shape], list[int]] = defaultdict(list)
        for number, info in tensors.items():
            alike[info.dtype, info.shape].append(number)
        self._stacks = []
        self.nbytes = 0
        for (dtype, shape), numbers in alike.items():
            step = aligned(prod(shape) * dtype.itemsize)
            strides = step // dtype.itemsize, *contiguous_strides(shape)
            stack = (len(numbers), *shape), strides, self.nbytes // dtype.itemsize
            self._stacks.append((numbers, torch_dtype(dtype), stack))
            self.nbytes += len(numbers) * step

    def allocate(self) -> dict[int, torch.Tensor]:
        return self.tensors_in(torch.empty(self.nbytes, dtype=torch.uint8, device=self._device))

    def tensors_in(self, buffer: torch.Tensor) -> dict[int, torch.Tensor]:
        """In the order given. The buffer must start its storage."""
        views = dict.fromkeys(self.numbers, buffer)
        for numbers, dtype, stack in self._stacks:
            views.update(zip(numbers, buffer.view(dtype).as_strided(*stack).unbind(), strict=True))
        return views


def bucket_geometry(tensors: Mapping[int, TensorInfo], device: torch.device) -> dict[int, Geometry]:
    return {
        number: Geometry(
            info.shape, contiguous_strides(info.shape), (torch_dtype(info.dtype), device)
        )
        for number, info in tensors.items()
    }


def geometry_of(tensor: torch.Tensor) -> Geometry:
    """One that is no plain memory is on no device, so it is neither sent nor mapped as it lies."""
    kind = tensor.dtype, tensor.device if is_plain(tensor) else None
    return Geometry(tuple(tensor.shape), tensor.stride() or (1,), kind)


def _nth(region: Region, n: int) -> Region:
    return region._replace(offset=region.offset + n * prod(region.shape))


def _cutter(
    first: Region, count: int, memory: Memory
) -> Callable[[torch.Tensor], Sequence[torch.Tensor]] | None:
    """The cheapest call that makes these views of a tensor, or None if it serves as it is."""
    _, offset, shape, strides = first
    whole = memory.geometry[first.tensor]
    starts_alike = (offset, strides) == (0, whole.strides)
    if count == 1:
        if starts_alike and shape == whole.shape:
            return None
        return lambda tensor: [tensor.as_strided(shape, strides, tensor.storage_offset() + offset)]
    if starts_alike and first.is_contiguous and whole.shape == (count * shape[0], *shape[1:]):
        return methodcaller("chunk", count)  # such as the gate and up halves of an expert
    stack = (count, *shape), (prod(shape), *strides)
    return lambda tensor: tensor.as_strided(*stack, tensor.storage_offset() + offset).unbind()


def _batch_kind(copy: RegionCopy, to: Memory, of: Memory) -> Hashable:
    """The dtype and device that it shares with the rest of a batch, or None if it goes alone."""
    kind = to.geometry[copy.to.tensor].kind
    if kind != of.geometry[copy.of.tensor].kind or copy.to.strides != copy.of.strides:
        return None
    assert isinstance(kind, tuple)
    itemsize = kind[0].itemsize
    # torch has no batched kernel for fp8 in every release.
    is_batched = copy.to.is_contiguous and itemsize > 1
    return kind if is_batched and prod(copy.to.shape) * itemsize < _ALONE_BYTES else None

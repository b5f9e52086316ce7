"""Where a model's tensors lie in memory, and whether that has changed.

Reading a model with thousands of tensors takes longer than copying it, so a run only compares this.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from pgcollection.sync.layout.modules import registries
from pgcollection.sync.layout.values import is_plain, stored_parts
from pgcollection.sync.models import chunks_of, local_part


class Snapshot:
    """Changes if a module is replaced, or a tensor added, renamed, moved, cast or reshaped."""

    def __init__(
        self, given: object, modules: Sequence[nn.Module], tensors: Sequence[torch.Tensor]
    ) -> None:
        self._given = given
        of_tensors, of_modules = registries(modules)
        self._empty = [registry for registry in of_tensors + of_modules if not registry]
        self._of_tensors = [given] if isinstance(given, Mapping) else list(filter(None, of_tensors))
        self._of_modules = list(filter(None, of_modules))
        entries = _values(self._of_tensors)
        position_of = {id(entry): position for position, entry in enumerate(entries)}
        self._positions = [position_of.get(id(tensor), -1) for tensor in tensors]
        self._has_dtensors = any(isinstance(tensor, DTensor) for tensor in tensors)
        # A mapping that makes its tensors anew on each access has to be read in every run.
        self._structure = None if -1 in self._positions else self._structure_of(entries)
        self._memory = _memory_of(list(map(local_part, tensors)))

    def tensors_if_unchanged(self) -> list[torch.Tensor] | None:
        entries = _values(self._of_tensors)
        if any(self._empty) or self._structure != self._structure_of(entries):
            return None
        tensors = [entries[position] for position in self._positions]
        if self._has_dtensors:
            tensors = list(map(local_part, tensors))
        return tensors if self._memory == _memory_of(tensors) else None

    def _structure_of(self, entries: Sequence[object]) -> object:
        names = list(chain.from_iterable(self._of_tensors))
        # The modules themselves, because a new one can get the id of one that is gone.
        modules = chunks_of(self._given) + _values(self._of_modules)
        return names, list(map(type, entries)), modules


def first_shared(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> int | None:
    """The position of one of our tensors whose memory overlaps one of theirs, if any does."""
    extents = []
    for position, tensor in enumerate([*ours, *theirs]):
        if is_plain(tensor) and tensor.numel():
            dims = zip(tensor.shape, tensor.stride(), strict=True)
            nbytes = (sum((size - 1) * stride for size, stride in dims) + 1) * tensor.itemsize
            extents.append((str(tensor.device), tensor.data_ptr(), nbytes, position))
    furthest: dict[tuple[str, bool], tuple[int, int]] = {}  # each side's end so far, and whose
    for device, start, nbytes, position in sorted(extents):
        is_ours = position < len(ours)
        end, other = furthest.get((device, not is_ours), (0, 0))
        if start < end:
            return min(position, other)
        own = furthest.get((device, is_ours), (0, 0))
        furthest[device, is_ours] = max(own, (start + nbytes, position))
    return None


def lacks_memory(tensor: torch.Tensor) -> bool:
    if not is_plain(tensor):
        return any(map(lacks_memory, stored_parts(tensor)))
    return tensor.numel() > 0 and (tensor.is_meta or not tensor.untyped_storage().nbytes())


def _values(registries: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [value for registry in registries for value in registry.values()]


def _memory_of(tensors: Sequence[torch.Tensor]) -> object:
    # Flat lists, because a tuple for each tensor would keep the garbage collector busy.
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    sizes = list(chain.from_iterable(map(attrgetter("shape"), tensors)))
    strides = list(chain.from_iterable(map(torch.Tensor.stride, tensors)))
    return addresses, sizes, strides, list(map(attrgetter("dtype"), tensors))

"""A small GPU buffer through which processes on one GPU hand over slices, one load at a time.

The reader owns it, and each of its lenders maps it once. It has two slots, so that one is filled
while the other is read. Counters in the host's shared memory say how far each process has got.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch

from pgcollection.sync.backends.copies import torch_dtype
from pgcollection.sync.layout.boxes import Box, cut, volume
from pgcollection.sync.layout.inventory import DType
from pgcollection.sync.layout.regions import Memory, Slice
from pgcollection.sync.planning.messages import aligned

SLOTS = 2


class Parcel(NamedTuple):
    """Slices that lie end to end in a slot."""

    slices: Sequence[Slice]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return sum(volume(box) for _, box in self.slices) * self.dtype.itemsize

    def memory(self, device: torch.device) -> Memory:
        return Memory.packed(self.slices, kind=(torch_dtype(self.dtype), device))


class Load(NamedTuple):
    """One filling of a slot."""

    stage: int
    parcels: Sequence[Parcel]
    is_own: bool = False  # for the reader to keep, rather than to send on

    @property
    def nbytes(self) -> int:
        return sum(aligned(parcel.nbytes) for parcel in self.parcels)

    def views(self, buffer: torch.Tensor, number: int) -> list[torch.Tensor]:
        """Where its parcels lie, if it is the load of that number in a run."""
        views, start = [], number % SLOTS * (len(buffer) // SLOTS)
        for parcel in self.parcels:
            views.append(buffer[start : start + parcel.nbytes].view(torch_dtype(parcel.dtype)))
            start += aligned(parcel.nbytes)
        return views


class Progress:
    """Counts the loads whose copies a process has queued, and tells others those that are done."""

    def __init__(self, device: torch.device, tell: Callable[[int], None]) -> None:
        self.queued = self.done = 0
        self._tell, self._events = tell, deque[torch.cuda.Event]()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def add(self) -> None:
        """The copies of one more load are on the stream."""
        self.queued += 1
        if self._stream:
            self._events.append(self._stream.record_event())

    def update(self) -> bool:
        """Returns whether more loads are done than before."""
        while self._events and self._events[0].query():
            self._events.popleft()
        before, self.done = self.done, self.queued - len(self._events)
        self._tell(self.done)
        return self.done > before


def fill_parcels(slices: Iterable[Slice], dtype: DType, most_bytes: int) -> Iterator[Parcel]:
    """The slices in order, cut between rows so that each parcel but the last is nearly full."""
    most = most_bytes // dtype.itemsize
    contents: list[Slice] = []
    room = most
    for weight, box in slices:
        parts = deque([box] if _row_size(box) <= most else cut(box, most))
        while parts:
            (start, stop), *rest = part = parts.popleft()
            end = min(stop, start + room // _row_size(part))
            if end > start:
                contents.append(Slice(weight, ((start, end), *rest)))
                room -= (end - start) * _row_size(part)
            if end < stop:
                parts.appendleft(((end, stop), *rest))
                yield Parcel(contents, dtype)
                contents, room = [], most
    if contents:
        yield Parcel(contents, dtype)


def _row_size(box: Box) -> int:
    return prod(stop - start for start, stop in box[1:])

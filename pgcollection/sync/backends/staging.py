"""A small GPU buffer through which processes on one GPU hand over slices, one load at a time.

The reader owns it, and each of its lenders maps it once. It has two slots, so that one is filled
while the other is read.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from pgcollection.sync.backends.copies import Copies, torch_dtype
from pgcollection.sync.layout.boxes import shape_of
from pgcollection.sync.layout.regions import Memory
from pgcollection.sync.planning.messages import SliceMessage, aligned, fill, sent_by
from pgcollection.sync.planning.plan import Stage

SLOTS = 2


class Load(NamedTuple):
    """One filling of a slot. The reader keeps its parcels, unless a round sends them on."""

    stage: int
    parcels: Sequence[SliceMessage] = ()
    round: Sequence[SliceMessage] = ()

    @property
    def nbytes(self) -> int:
        return sum(aligned(parcel.nbytes) for parcel in self.parcels)


def plan_loads(stages: Sequence[Stage], reader: int, slot_bytes: int) -> list[Load]:
    """The reader and its lenders each work out the same."""
    loads = []
    for number, stage in enumerate(stages):
        traffic = stage.traffic.for_ranks([reader])
        for slices, dtype, _ in traffic.local:
            # Slices of one width go together, so that a stack of experts is read in one copy.
            by_width = sorted(slices, key=lambda item: shape_of(item.box)[1:])
            for contents, elements in fill(by_width, slot_bytes // dtype.itemsize):
                parcel = SliceMessage(contents, dtype, elements * dtype.itemsize, hops=())
                loads.append(Load(number, [parcel]))
        for messages in traffic.rounds:
            loads.append(Load(number, sent_by(reader, messages), messages))
    return loads


def without_kept(loads: Sequence[Load]) -> list[Load]:
    """The loads of a run in which lenders write in place. An empty one stands for that."""
    return [Load(stage=0), *(load for load in loads if load.round)]


class Progress:
    """Counts the loads whose copies a process has queued, and tells the others of those done.

    To wait for each load instead would make the GPU switch processes twice as often.
    """

    def __init__(self, device: torch.device, tell: Callable[[int], None]) -> None:
        self.queued = self.done = 0
        self._tell, self._events = tell, deque[torch.cuda.Event]()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def add(self) -> None:
        self.queued += 1
        if self._stream:
            self._events.append(self._stream.record_event())

    def update(self) -> bool:
        """Returns whether all that is queued is done."""
        while self._events and self._events[0].query():
            self._events.popleft()
        self.done = self.queued - len(self._events)
        self._tell(self.done)
        return not self._events


class Slot:
    """Where a load's parcels lie, if it is the load of that number in a run."""

    def __init__(self, buffer: torch.Tensor, load: Load, number: int) -> None:
        self.views: list[torch.Tensor] = []
        self._parcels = []
        start = number % SLOTS * (len(buffer) // SLOTS)
        for slices, dtype, nbytes, _ in load.parcels:
            view = buffer[start : start + nbytes].view(torch_dtype(dtype))
            self.views.append(view)
            self._parcels.append((slices, Memory.packed(slices, (view.dtype, view.device)), view))
            start += aligned(nbytes)

    def filling(self, source: Memory) -> list[Copies]:
        """With those of the slices that this source has."""
        return [
            Copies.between(memory, source, slices).fix(to={0: view})
            for slices, memory, view in self._parcels
        ]

    def emptying(self, target: Memory) -> list[Copies]:
        return [
            Copies.between(target, memory, slices).fix(of={0: view})
            for slices, memory, view in self._parcels
        ]

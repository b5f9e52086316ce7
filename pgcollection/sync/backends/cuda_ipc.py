"""`cuda-ipc`: a source process hands its slices to the target processes on the same GPU.

NCCL refuses two ranks on one GPU. So such a source, the *lender*, stays off the network. Its
*readers* keep the slices that they need, and send the rest to other GPUs for it, as `direct` does.

The slices pass through a reader's staging buffer, so a lender's own memory is never mapped and can
go back to the GPU at any time. Each load makes the GPU switch between the two processes, which
takes as long as the copy. So when a reader's target has stayed where it is since the last run,
lenders that are on the GPU map it, and write the reader's own slices in place.
"""

import json
import tempfile
import zlib
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import ExitStack
from functools import partial
from operator import setitem
from typing import Any

import torch

from pgcollection.sync.backends import tensor_memory
from pgcollection.sync.backends.communicator import Communicator
from pgcollection.sync.backends.copies import Copies, Tensors, geometry_of
from pgcollection.sync.backends.direct import DirectBackend, Round
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.backends.staging import SLOTS, Load, Progress, Slot, plan_loads, without_kept
from pgcollection.sync.layout.regions import Memory
from pgcollection.sync.planning.plan import CUDA_IPC, Stage

# What a reader and one lender share in the host's memory, since the store would be too slow. The
# reader writes the run that it has opened, the mapping of its target to write through (or 0), and
# the loads that it has read. The lender writes the loads that it has filled, and where it lies.
_RUN, _MAPPING, _READ, _FILLED, _IS_ON_THE_GPU = _COUNTERS = range(5)
_Counters = MutableSequence[int]


class CudaIpcBackend:
    """A rank that is neither a lender nor a reader takes part as in `direct`."""

    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        self._context, self._direct = context, DirectBackend(stages, context)
        self._lender = self._reader = None
        if context.rank in context.placement.readers:
            self._lender = _Lender(stages, context)
        elif context.placement.lenders_of(context.rank):
            self._reader = _Reader(stages, context, self._direct.communicator)

    def connect(self) -> None:
        with ExitStack() as files:  # once they are mapped they need no name, and cannot be left
            self._context.connect_all_or_none(
                CUDA_IPC,
                lambda: self._reader.share_buffer(files) if self._reader else None,
                lambda: self._lender.map_buffers() if self._lender else None,
            )
        self._direct.connect()

    def bind(self, source: Memory, target: Memory) -> None:
        (self._lender or self._reader or self._direct).bind(source, target)

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        return (self._lender or self._reader or self._direct).run(source, target)

    def close(self, *, abort: bool) -> None:
        self._direct.close(abort=abort)
        self._lender = self._reader = None


class _Lender:
    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        self._stages, self._context = stages, context

    def map_buffers(self) -> None:
        readers = self._context.placement.readers[self._context.rank]
        self._feeds = [_Feed(self._stages, self._context, reader) for reader in readers]

    def bind(self, source: Memory, target: Memory) -> None:
        for feed in self._feeds:
            feed.bind(source)

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        _synchronize(self._context.device)
        for feed in self._feeds:
            feed.join_run()
        for stage in range(len(self._stages)):
            # Whichever reader has room is served, for readers may be waiting for each other.
            while not all(feed.has_finished(stage) for feed in self._feeds):
                self._context.watchdog.poll(lambda: sum(f.advance(source) for f in self._feeds))
            yield {}


class _Feed:
    """A lender's end of one reader's staging buffer."""

    def __init__(self, stages: Sequence[Stage], context: RankContext, reader: int) -> None:
        self._context, self._reader = context, reader
        self._all_loads = plan_loads(stages, reader, context.placement.slot_bytes)
        buffer, path = _take(context, reader)
        (self._buffer,) = tensor_memory.open_tensors(buffer, context.device)
        self._counters = _counters(path)
        self._runs = self._mapping = 0
        self._target: dict[int, torch.Tensor] = {}  # the reader's, while it is mapped

    def bind(self, source: Memory) -> None:
        self._source = source
        self._fillings: list[list[Copies]] = []
        self._counters[_IS_ON_THE_GPU] = _lies_on(self._context.device, source)

    def join_run(self) -> None:
        self._runs += 1
        self._context.watchdog.poll(lambda: self._counters[_RUN] == self._runs)
        if self._mapping != self._counters[_MAPPING]:
            self._mapping, self._target, self._fillings = self._counters[_MAPPING], {}, []
            if self._mapping:
                shared = _take(self._context, self._reader)
                tensors = tensor_memory.open_tensors(shared, self._context.device)
                self._target = dict(enumerate(tensors))
        if not self._fillings:
            self._loads = without_kept(self._all_loads) if self._mapping else self._all_loads
            self._fillings = [self._filling(*numbered) for numbered in enumerate(self._loads)]
        self._progress = Progress(self._context.device, partial(setitem, self._counters, _FILLED))

    def advance(self, source: Tensors) -> bool:
        """Fill the next slot if it is free. Returns whether anything has happened."""
        progress, before = self._progress, self._progress.done
        progress.update()
        if progress.queued == min(len(self._loads), self._counters[_READ] + SLOTS):
            return progress.done > before
        for copies in self._fillings[progress.queued]:
            copies.run({}, source)
        progress.add()
        return True

    def has_finished(self, stage: int) -> bool:
        done = self._progress.done
        return done == len(self._loads) or self._loads[done].stage > stage

    def _filling(self, number: int, load: Load) -> list[Copies]:
        if load.parcels or load.round:
            return Slot(self._buffer, load, number).filling(self._source)
        target = Memory()
        geometry = {index: geometry_of(tensor) for index, tensor in self._target.items()}
        target.add(self._context.targets[self._reader].pieces, geometry)
        kept = [load.parcels[0] for load in self._all_loads if not load.round]
        slices = [item for parcel in kept for item in parcel.slices]
        return [Copies.between(target, self._source, slices).fix(to=self._target)]


class _Reader:
    def __init__(
        self, stages: Sequence[Stage], context: RankContext, communicator: Communicator
    ) -> None:
        self._context, self._communicator = context, communicator
        self._buckets = [context.bucket(stage) for stage in stages]
        self._loads = plan_loads(stages, context.rank, context.placement.slot_bytes)
        self._counters: dict[int, _Counters] = {}  # by lender
        self._runs = self._mapping = 0
        self._shared: list[torch.Tensor] = []  # a handle lasts as long as its tensor

    def share_buffer(self, files: ExitStack) -> None:
        nbytes = SLOTS * max((load.nbytes for load in self._loads), default=0)
        self._buffer = torch.empty(nbytes or SLOTS, dtype=torch.uint8, device=self._context.device)
        for lender in self._context.placement.lenders_of(self._context.rank):
            file = files.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm"))  # noqa: SIM115
            self._counters[lender] = _counters(file.name)
            _post(self._context, lender, [tensor_memory.share_tensors([self._buffer]), file.name])

    def bind(self, source: Memory, target: Memory) -> None:
        self._source, self._target = source, target
        self._last_place: object = None
        is_plain = not source.regions and not any(bucket.nbytes for bucket in self._buckets)
        self._can_share = is_plain and _lies_on(self._context.device, target)
        self._readings: dict[bool, list[list[_Reading]]] = {}

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        def next_is_filled() -> bool:
            progress.update()
            return all(own[_FILLED] > progress.queued for own in self._counters.values())

        self._open_run(target)
        in_place, poll = bool(self._mapping), self._context.watchdog.poll
        if in_place not in self._readings:
            self._readings[in_place] = self._readings_by_stage(in_place)
        progress = Progress(self._context.device, self._tell_lenders)
        for bucket, readings in zip(self._buckets, self._readings[in_place], strict=True):
            received = bucket.allocate()
            writable = {**target, **received}
            for reading in readings:
                poll(next_is_filled)
                reading.run(source, writable)
                progress.add()
            poll(progress.update)
            yield received

    def _tell_lenders(self, read: int) -> None:
        for counters in self._counters.values():
            counters[_READ] = read

    def _open_run(self, target: Tensors) -> None:
        self._runs += 1
        lenders_are_on_the_gpu = all(own[_IS_ON_THE_GPU] for own in self._counters.values())
        if not (self._can_share and self._has_stayed(target) and lenders_are_on_the_gpu):
            self._mapping, self._shared = 0, []
        elif not self._mapping:
            self._share(target)
        for counters in self._counters.values():
            counters[_FILLED] = counters[_READ] = 0
            counters[_MAPPING] = self._mapping
            counters[_RUN] = self._runs

    def _has_stayed(self, target: Tensors) -> bool:
        """Memory that was freed and allocated again can have its old address, so frees count."""
        _synchronize(self._context.device)
        addresses = list(map(torch.Tensor.data_ptr, target.values()))
        before = self._last_place
        self._last_place = tensor_memory.frees_so_far(self._context.device), addresses
        return self._last_place == before

    def _share(self, target: Tensors) -> None:
        # The tensors themselves would stay allocated for ever if a lender died.
        self._shared = [tensor_memory.alias(own, own.device) for own in target.values()]
        try:
            for lender in self._counters:
                _post(self._context, lender, tensor_memory.share_tensors(self._shared))
        except RuntimeError:  # as for memory that another allocator manages
            self._can_share = False
        else:
            self._mapping = self._runs

    def _readings_by_stage(self, in_place: bool) -> "list[list[_Reading]]":
        readings: list[list[_Reading]] = [[] for _ in self._buckets]
        for number, load in enumerate(without_kept(self._loads) if in_place else self._loads):
            slot = Slot(self._buffer, load, number)
            reading = _Reading(load, slot, self._source, self._target, self._communicator)
            readings[load.stage].append(reading)
        return readings


class _Reading:
    """What a reader does once its lenders have filled a load."""

    def __init__(
        self, load: Load, slot: Slot, source: Memory, target: Memory, communicator: Communicator
    ) -> None:
        self._views, self._device = slot.views, communicator.device
        self._own_part = slot.filling(source) if source.regions else []
        self._kept = [] if load.round else slot.emptying(target)
        self._round = Round(load.round, target, communicator) if load.round else None

    def run(self, source: Tensors, target: Tensors) -> None:
        for copies in self._own_part:
            copies.run({}, source)
        for copies in self._kept:
            copies.run(target, {})
        if self._round:
            self._round.run([view.to(self._device) for view in self._views], target)


def _lies_on(device: torch.device, memory: Memory) -> bool:
    kinds: list[Any] = [geometry.kind for geometry in memory.geometry.values()]
    return all(own == device for _, own in kinds)


def _synchronize(device: torch.device) -> None:
    """The other process cannot see this one's streams."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _counters(path: str) -> _Counters:
    shared: Any = torch.from_file(path, True, len(_COUNTERS), dtype=torch.int64, device="cpu")
    counters: _Counters = shared.numpy().data
    return counters


def _post(context: RankContext, receiver: int, value: object) -> None:
    store: Any = context.watchdog.store  # torch's stubs do not know that values may be bytes
    key = f"{context.prefix}/{context.rank} to {receiver}"
    store.set(key, zlib.compress(json.dumps(value).encode(), 1))


def _take(context: RankContext, sender: int) -> Any:
    key = f"{context.prefix}/{sender} to {context.rank}"
    return json.loads(zlib.decompress(context.watchdog.store.get(key)))

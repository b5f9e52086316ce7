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
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from pgcollection.sync.backends import tensor_memory
from pgcollection.sync.backends.communicator import Communicator
from pgcollection.sync.backends.copies import Copies, Tensors, geometry_of
from pgcollection.sync.backends.direct import DirectBackend, Round, sent_by
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.backends.staging import SLOTS, Load, Parcel, Progress, fill_parcels
from pgcollection.sync.layout.boxes import shape_of
from pgcollection.sync.layout.inventory import DType
from pgcollection.sync.layout.regions import Memory, Slice
from pgcollection.sync.planning.messages import SliceMessage
from pgcollection.sync.planning.plan import Stage

# The counters that a reader shares with each of its lenders. A run opens with the lender's offer
# and the reader's choice: each is the run's number, positive to write in place, negative to stage.
_OFFER, _CHOICE, _FILLED, _READ = _COUNTERS = range(4)

_Reading = Callable[[Tensors, Tensors], None]  # given a reader's own source and its target


class CudaIpcBackend:
    """A rank that is neither a lender nor a reader takes part as in `direct`."""

    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        self._context, self._direct = context, DirectBackend(stages, context)
        self._lender = self._reader = None
        if context.rank in context.placement.readers:
            self._lender = _Lender(len(stages), context)
        elif context.placement.lenders_of(context.rank):
            self._reader = _Reader(stages, context, self._direct.communicator)

    def connect(self) -> None:
        with ExitStack() as files:  # once they are mapped they need no name, and cannot be left
            self._context.connect_all_or_none(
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


class _Feed:
    """A lender's end of one reader's staging buffer."""

    def __init__(self, context: RankContext, reader: int) -> None:
        self._context, self._reader = context, reader
        handle, path, loads = _take(context, reader)
        storage = tensor_memory.open_shared(handle, context.device)
        self._buffer = tensor_memory.view_of(storage, torch.uint8)
        self._all_loads = [_load_from_json(*fields) for fields in loads]
        self.counters = _counters(path)
        self._in_place: bool | None = None  # what its copies have been worked out for

    def bind(self, source: Memory) -> None:
        self._source, self._in_place = source, None

    def start(self) -> None:
        """Once the reader has chosen. Copies in place hold the mapping, and end it with them."""
        in_place = self.counters[_CHOICE] > 0
        if in_place != self._in_place:
            self._loads = _without_own(self._all_loads) if in_place else self._all_loads
            self._copies = []
            for number, load in enumerate(self._loads):
                parcels = zip(load.parcels, load.views(self._buffer, number), strict=True)
                self._copies.append([_packing(*parcel, self._source) for parcel in parcels])
            if in_place:
                self._copies[0] = [self._copies_into_target()]
            self._in_place = in_place
        self._progress = Progress(self._buffer.device, partial(self.counters.__setitem__, _FILLED))

    def advance(self, source: Tensors) -> bool:
        """Fill the next slot if it is free. Returns whether anything has happened."""
        progress = self._progress
        happened = progress.update()
        if progress.queued == min(len(self._loads), self.counters[_READ] + SLOTS):
            return happened
        for copies in self._copies[progress.queued]:
            copies.run({}, source)
        progress.add()
        return True

    def has_finished(self, stage: int) -> bool:
        done = self._progress.done
        return done == len(self._loads) or self._loads[done].stage > stage

    def _copies_into_target(self) -> Copies:
        handles, views = _take(self._context, self._reader)
        device, tensors = self._context.device, {}
        storages = {key: tensor_memory.open_shared(h, device) for key, h in handles.items()}
        for number, (key, dtype, *geometry) in enumerate(views):
            tensors[number] = tensor_memory.view_of(storages[key], getattr(torch, dtype), *geometry)
        target = Memory()
        geometry = {number: geometry_of(tensor) for number, tensor in tensors.items()}
        target.add(self._context.targets[self._reader].pieces, geometry)
        own = [load.parcels[0] for load in self._all_loads if load.is_own]
        slices = [item for parcel in own for item in parcel.slices]
        return Copies.between(target, self._source, slices).fix(to=tensors)


class _Lender:
    def __init__(self, stages: int, context: RankContext) -> None:
        self._stages, self._context = stages, context
        self._runs = 0

    def map_buffers(self) -> None:
        readers = self._context.placement.readers[self._context.rank]
        self._feeds = [_Feed(self._context, reader) for reader in readers]

    def bind(self, source: Memory, target: Memory) -> None:
        self._is_on_the_gpu = _lies_on(self._context.device, source)
        self._is_new = True  # its first run is staged, so that the reader then shares anew
        for feed in self._feeds:
            feed.bind(source)

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        poll, feeds = self._context.watchdog.poll, self._feeds
        self._runs += 1
        in_place, self._is_new = self._is_on_the_gpu and not self._is_new, False
        _synchronize(self._context.device)
        for feed in feeds:
            feed.counters[_OFFER] = self._runs if in_place else -self._runs
        poll(lambda: all(abs(feed.counters[_CHOICE]) == self._runs for feed in feeds))
        for feed in feeds:
            feed.start()
        for stage in range(self._stages):
            # Whichever reader has room is served, for readers may be waiting for each other.
            while not all(feed.has_finished(stage) for feed in feeds):
                poll(lambda: sum(feed.advance(source) for feed in feeds))
            yield {}


class _Reader:
    def __init__(
        self, stages: Sequence[Stage], context: RankContext, communicator: Communicator
    ) -> None:
        self._context, self._communicator = context, communicator
        self._buckets = [context.bucket(stage) for stage in stages]
        self._lenders = context.placement.lenders_of(context.rank)
        self._runs = 0
        self._last_place: object = None
        self._shared: list[torch.UntypedStorage] = []
        self._loads: list[Load] = []
        self._rounds = []  # the messages of each load that is not for this rank itself
        for number, stage in enumerate(stages):
            self._loads += [Load(number, [parcel], True) for parcel in self._own_parcels(stage)]
            for messages in stage.traffic.rounds:
                sent = [Parcel(m.slices, m.dtype) for m in sent_by(context.rank, messages)]
                self._loads.append(Load(number, sent))
                self._rounds.append(messages)

    def share_buffer(self, files: ExitStack) -> None:
        nbytes = SLOTS * max((load.nbytes for load in self._loads), default=0)
        self._buffer = torch.empty(nbytes or SLOTS, dtype=torch.uint8, device=self._context.device)
        self._counters = []
        for lender in self._lenders:
            handle = tensor_memory.share(self._buffer.untyped_storage())
            file = files.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm"))  # noqa: SIM115
            self._counters.append(_counters(file.name))
            _post(self._context, lender, [handle, file.name, self._loads])

    def bind(self, source: Memory, target: Memory) -> None:
        self._source, self._target, self._last_place = source, target, None
        has_buckets = any(bucket.nbytes for bucket in self._buckets)
        is_plain = not (has_buckets or source.regions)
        self._can_share = is_plain and _lies_on(self._context.device, target)
        self._readings: dict[bool, list[list[_Reading]]] = {}

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        def next_is_filled() -> bool:
            progress.update()
            return all(counters[_FILLED] > progress.queued for counters in self._counters)

        def all_are_read() -> bool:
            progress.update()
            return progress.done == progress.queued

        in_place = self._choose(target)
        if in_place not in self._readings:
            self._readings[in_place] = self._readings_by_stage(in_place)
        progress, poll = Progress(self._buffer.device, self._tell), self._context.watchdog.poll
        for bucket, readings in zip(self._buckets, self._readings[in_place], strict=True):
            received = bucket.allocate()
            writable = {**target, **received}
            for read in readings:
                poll(next_is_filled)
                read(source, writable)
                progress.add()
            poll(all_are_read)
            yield received

    def _tell(self, done: int) -> None:
        for counters in self._counters:
            counters[_READ] = done

    def _choose(self, target: Tensors) -> bool:
        """Open the run. Returns whether the lenders write in place."""
        self._runs += 1
        in_place = self._has_stayed(target)
        self._context.watchdog.poll(
            lambda: all(abs(counters[_OFFER]) == self._runs for counters in self._counters)
        )
        in_place = in_place and all(counters[_OFFER] > 0 for counters in self._counters)
        if in_place and not self._shared:
            try:
                for lender in self._lenders:
                    self._share(target, lender)
            except RuntimeError:  # as for memory that another allocator manages
                in_place = self._can_share = False
        if not in_place:
            self._shared.clear()
        for counters in self._counters:
            counters[_FILLED] = counters[_READ] = 0
            counters[_CHOICE] = self._runs if in_place else -self._runs
        return in_place

    def _has_stayed(self, target: Tensors) -> bool:
        """Memory that was freed and allocated again can have its old address, so frees count."""
        if not self._can_share:
            return False
        _synchronize(self._context.device)
        addresses = list(map(torch.Tensor.data_ptr, target.values()))
        before = self._last_place
        self._last_place = tensor_memory.frees_so_far(self._context.device), addresses
        return self._last_place == before

    def _share(self, target: Tensors, lender: int) -> None:
        handles, views = {}, []
        for tensor in target.values():
            storage = tensor.untyped_storage()
            if (address := str(storage.data_ptr())) not in handles:
                # The storage itself would stay allocated for ever if the lender died.
                self._shared.append(tensor_memory.alias(storage, storage.device))
                handles[address] = tensor_memory.share(self._shared[-1])
            dtype = str(tensor.dtype).removeprefix("torch.")
            views.append((address, dtype, tensor.storage_offset(), tensor.shape, tensor.stride()))
        _post(self._context, lender, [handles, views])

    def _own_parcels(self, stage: Stage) -> Iterator[Parcel]:
        """Slices of one width go together, so that a stack of experts is read in one copy."""
        sources = self._context.sources
        layouts = [
            sources[rank] for rank in (self._context.rank, *self._lenders) if rank in sources
        ]
        weights = ChainMap(*(layout.weights for layout in layouts))
        by_dtype = defaultdict(list)
        for local in stage.traffic.local:
            for item in local.slices:
                by_dtype[weights[item.weight].dtype].append(item)
        for dtype, slices in by_dtype.items():
            slices.sort(key=lambda item: shape_of(item.box)[1:])
            yield from fill_parcels(slices, dtype, self._context.placement.slot_bytes)

    def _readings_by_stage(self, in_place: bool) -> list[list[_Reading]]:
        readings: list[list[_Reading]] = [[] for _ in self._buckets]
        rounds = iter(self._rounds)
        for number, load in enumerate(_without_own(self._loads) if in_place else self._loads):
            messages = () if load.is_own else next(rounds)
            readings[load.stage].append(self._reading(number, load, messages))
        return readings

    def _reading(self, number: int, load: Load, messages: Sequence[SliceMessage]) -> _Reading:
        """What to do once the lenders have filled a load. This rank may have some of it too."""
        views = load.views(self._buffer, number)
        parcels = list(zip(load.parcels, views, strict=True))
        packings = [_packing(*parcel, self._source) for parcel in parcels if self._source.regions]
        unpackings = [_unpacking(*parcel, self._target) for parcel in parcels if load.is_own]
        exchange = Round(messages, self._target, self._communicator)

        def read(source: Tensors, target: Tensors) -> None:
            for copies in packings:
                copies.run({}, source)
            for copies in unpackings:
                copies.run(target, {})
            if messages:
                exchange.run([view.to(self._communicator.device) for view in views], target)

        return read


def _without_own(loads: Sequence[Load]) -> list[Load]:
    """The loads of a run in place. An empty one stands for all that are the reader's own."""
    return [Load(0, [], True), *(load for load in loads if not load.is_own)]


def _packing(parcel: Parcel, view: torch.Tensor, source: Memory) -> Copies:
    """Those of a parcel's slices that this source has."""
    return Copies.between(parcel.memory(view.device), source, parcel.slices).fix(to={0: view})


def _unpacking(parcel: Parcel, view: torch.Tensor, target: Memory) -> Copies:
    return Copies.between(target, parcel.memory(view.device), parcel.slices).fix(of={0: view})


def _lies_on(device: torch.device, memory: Memory) -> bool:
    kinds: list[Any] = [geometry.kind for geometry in memory.geometry.values()]
    return all(own == device for _, own in kinds)


def _synchronize(device: torch.device) -> None:
    """The other process cannot see this one's streams."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _counters(path: str) -> Any:
    shared = torch.from_file(path, True, len(_COUNTERS), dtype=torch.int64, device="cpu")
    return shared.numpy().data


def _post(context: RankContext, receiver: int, value: object) -> None:
    store: Any = context.watchdog.store  # torch's stubs do not know that values may be bytes
    key = f"{context.prefix}/{context.rank} to {receiver}"
    store.set(key, zlib.compress(json.dumps(value).encode(), 1))


def _take(context: RankContext, sender: int) -> Any:
    key = f"{context.prefix}/{sender} to {context.rank}"
    return json.loads(zlib.decompress(context.watchdog.store.get(key)))


def _load_from_json(stage: int, parcels: list[Any], is_own: bool) -> Load:
    def slices_from(fields: list[Any]) -> list[Slice]:
        return [Slice(weight, tuple(map(tuple, box))) for weight, box in fields]

    own = [Parcel(slices_from(slices), DType(*dtype)) for slices, dtype in parcels]
    return Load(stage, own, is_own)

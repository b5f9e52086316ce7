"""`cuda-ipc`: a source process hands its slices to the target processes on the same GPU.

NCCL refuses two ranks on one GPU. So such a source, the *lender*, stays off the network. Its
*readers* keep the slices that they need, and send the rest to other GPUs for it, as `direct` does.

The slices pass through a reader's staging buffer. Only when a lender's tensors have stayed where
they are on the GPU since the last run do its readers map them instead, which spares one copy.
Mapping is slow, and mapped memory cannot go back to the GPU.
"""

import json
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from pgcollection.sync.backends import tensor_memory
from pgcollection.sync.backends.copies import Bucket, Copies, Tensors, geometry_of
from pgcollection.sync.backends.direct import DirectBackend, Round, sent_by
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.backends.staging import SLOTS, Load, Parcel, Progress, fill_parcels
from pgcollection.sync.layout.boxes import shape_of
from pgcollection.sync.layout.inventory import DType
from pgcollection.sync.layout.regions import Memory, Slice
from pgcollection.sync.planning.messages import SliceMessage
from pgcollection.sync.planning.plan import Stage

# The counters that a reader shares with each of its lenders. A run opens with the lender's offer
# and the reader's choice: each is the run's number, negative for staging and positive for mapping.
_OFFER, _CHOICE, _FILLED, _READ = _COUNTERS = range(4)


class CudaIpcBackend:
    """A rank that is neither a lender nor a reader takes part as in `direct`."""

    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        self._context, self._direct = context, DirectBackend(stages, context)
        self._lender = self._reader = None
        if context.rank in context.placement.readers:
            self._lender = _Lender(len(stages), context)
        elif context.placement.lenders_of(context.rank):
            self._reader = _Reader(stages, context, self._direct)

    def connect(self) -> None:
        with ExitStack() as files:  # once they are mapped they need no name, and cannot be left
            self._context.connect_all_or_none(
                lambda: self._reader and self._reader.share_buffer(files),
                lambda: self._lender and self._lender.map_buffers(),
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
        handle, path, loads = _take(context, reader)
        storage = tensor_memory.open_shared(handle, context.device)
        self._buffer = tensor_memory.view_of(storage, torch.uint8)
        self._loads = [_load_from_json(*fields) for fields in loads]
        self.reader, self.counters = reader, _counters(path)

    def bind(self, source: Memory) -> None:
        self._copies = []
        for number, load in enumerate(self._loads):
            parcels = zip(load.parcels, load.views(self._buffer, number), strict=True)
            self._copies.append([_packing(parcel, view, source) for parcel, view in parcels])

    def start(self) -> None:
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


class _Lender:
    def __init__(self, stages: int, context: RankContext) -> None:
        self._stages, self._context = stages, context
        self._runs = 0
        self._last_place: object = None
        self._shared: list[object] = []
        self._can_share = True

    def map_buffers(self) -> None:
        readers = self._context.placement.readers[self._context.rank]
        self._feeds = [_Feed(self._context, reader) for reader in readers]

    def bind(self, source: Memory, target: Memory) -> None:
        devices = {kind[1] for *_, kind in source.geometry.values() if isinstance(kind, tuple)}
        self._is_on_the_gpu, self._last_place = devices == {self._context.device}, None
        for feed in self._feeds:
            feed.bind(source)

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        poll = self._context.watchdog.poll
        self._runs += 1
        offer = self._runs if self._offers_its_tensors(source) else -self._runs
        for feed in self._feeds:
            feed.counters[_OFFER] = offer
        poll(lambda: all(abs(feed.counters[_CHOICE]) == self._runs for feed in self._feeds))
        if offer < 0:
            self._shared.clear()
        feeds = [feed for feed in self._feeds if feed.counters[_CHOICE] < 0]
        for feed in feeds:
            feed.start()
        for stage in range(self._stages):
            # Whichever reader has room is served, for readers may be waiting for each other.
            while not all(feed.has_finished(stage) for feed in feeds):
                poll(lambda: sum(feed.advance(source) for feed in feeds))
            yield {}

    def _offers_its_tensors(self, source: Tensors) -> bool:
        """Memory that was freed and allocated again can have its old address, so frees count."""
        device = self._context.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        if not (self._is_on_the_gpu and self._can_share):
            return False
        place = (
            tensor_memory.frees_so_far(device),
            list(map(torch.Tensor.data_ptr, source.values())),
        )
        stays, self._last_place = place == self._last_place, place
        if stays and not self._shared:
            try:
                for feed in self._feeds:
                    self._share(source, feed.reader)
            except RuntimeError:  # as for memory that another allocator manages
                self._can_share = False
        return stays and self._can_share

    def _share(self, source: Tensors, reader: int) -> None:
        handles, views = {}, []
        for tensor in source.values():
            storage = tensor.untyped_storage()
            if (address := str(storage.data_ptr())) not in handles:
                # The storage itself would stay allocated for ever if the reader died.
                alias = tensor_memory.alias(storage, storage.device)
                handles[address] = tensor_memory.share(alias)
                self._shared.append(alias)
            dtype = str(tensor.dtype).removeprefix("torch.")
            views.append((address, dtype, tensor.storage_offset(), tensor.shape, tensor.stride()))
        _post(self._context, reader, [handles, views])


class _Reader:
    def __init__(
        self, stages: Sequence[Stage], context: RankContext, direct: DirectBackend
    ) -> None:
        self._stages, self._context, self._direct = stages, context, direct
        self._lenders = context.placement.lenders_of(context.rank)
        self._runs = 0
        self._borrowed: dict[int, list[torch.Tensor]] = {}  # by lender
        self._can_map = True
        #: Each load, with the round of messages that it is for. One that has none is for this rank.
        self._steps: list[tuple[Load, Sequence[SliceMessage]]] = []
        for number, stage in enumerate(stages):
            self._steps += [(Load(number, [parcel]), ()) for parcel in self._own_parcels(stage)]
            for messages in stage.traffic.rounds:
                sent = [Parcel(m.slices, m.dtype) for m in sent_by(context.rank, messages)]
                self._steps.append((Load(number, sent), messages))

    def share_buffer(self, files: ExitStack) -> None:
        loads = [load for load, _ in self._steps]
        nbytes = SLOTS * max((load.nbytes for load in loads), default=0)
        self._buffer = torch.empty(nbytes or SLOTS, dtype=torch.uint8, device=self._context.device)
        self._counters = []
        for lender in self._lenders:
            handle = tensor_memory.share(self._buffer.untyped_storage())
            file = files.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm"))  # noqa: SIM115
            self._counters.append(_counters(file.name))
            _post(self._context, lender, [handle, file.name, loads])

    def bind(self, source: Memory, target: Memory) -> None:
        self._source, self._target = source, target
        self._bound: list[tuple[Bucket, list[Callable[[Tensors, Tensors], None]]]] = []
        self._bound += [(self._context.bucket(stage), []) for stage in self._stages]
        for number, (load, messages) in enumerate(self._steps):
            self._bound[load.stage][1].append(self._reading(number, load, messages))
        if self._borrowed:
            self._bind_borrowed()

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        self._runs += 1
        self._context.watchdog.poll(
            lambda: all(abs(counters[_OFFER]) == self._runs for counters in self._counters)
        )
        if not (self._can_map and all(counters[_OFFER] > 0 for counters in self._counters)):
            self._borrowed.clear()
        elif not self._borrowed:
            self._borrow()
        for counters in self._counters:
            counters[_FILLED] = counters[_READ] = 0
            counters[_CHOICE] = self._runs if self._borrowed else -self._runs
        if not self._borrowed:
            return self._run_staged(source, target)
        readable = [*source.values(), *(t for tensors in self._borrowed.values() for t in tensors)]
        return self._direct.run(dict(enumerate(readable)), target)

    def _own_parcels(self, stage: Stage) -> Iterator[Parcel]:
        """Slices of one width go together, so that a stack of experts is read in one copy."""
        weights = {}
        for rank in (self._context.rank, *self._lenders):
            if rank in self._context.sources:
                weights.update(self._context.sources[rank].weights)
        by_dtype = defaultdict(list)
        for local in stage.traffic.local:
            for item in local.slices:
                by_dtype[weights[item.weight].dtype].append(item)
        for dtype, slices in by_dtype.items():
            slices.sort(key=lambda item: shape_of(item.box)[1:])
            yield from fill_parcels(slices, dtype, self._context.placement.slot_bytes)

    def _reading(
        self, number: int, load: Load, messages: Sequence[SliceMessage]
    ) -> Callable[[Tensors, Tensors], None]:
        """What to do with the source and the target, once the lenders have filled this load."""
        views = load.views(self._buffer, number)
        parcels = list(zip(load.parcels, views, strict=True))
        own = [_packing(*parcel, self._source) for parcel in parcels if self._source.regions]
        if messages:
            exchange = Round(messages, self._target, self._direct.communicator)
        else:
            ((parcel, view),) = parcels
            unpack = Copies.between(self._target, parcel.memory(view.device), parcel.slices)
            unpack.fix(of={0: view})
        device = self._context.message_device

        def read(source: Tensors, target: Tensors) -> None:
            for copies in own:
                copies.run({}, source)
            if messages:
                exchange.run([view.to(device) for view in views], target)
            else:
                unpack.run(target, {})

        return read

    def _run_staged(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        def tell(done: int) -> None:
            for counters in self._counters:
                counters[_READ] = done

        def next_is_filled() -> bool:
            progress.update()
            return all(counters[_FILLED] > progress.queued for counters in self._counters)

        def all_are_read() -> bool:
            progress.update()
            return progress.done == progress.queued

        progress, poll = Progress(self._buffer.device, tell), self._context.watchdog.poll
        for bucket, readings in self._bound:
            received = bucket.allocate()
            writable = {**target, **received}
            for read in readings:
                poll(next_is_filled)
                read(source, writable)
                progress.add()
            poll(all_are_read)
            yield received

    def _borrow(self) -> None:
        device = self._context.device
        try:
            for lender in self._lenders:
                handles, views = _take(self._context, lender)
                storages = {key: tensor_memory.open_shared(h, device) for key, h in handles.items()}
                self._borrowed[lender] = [
                    tensor_memory.view_of(storages[key], getattr(torch, dtype), *geometry)
                    for key, dtype, *geometry in views
                ]
        except RuntimeError:
            self._borrowed.clear()
            self._can_map = False
        else:
            self._bind_borrowed()

    def _bind_borrowed(self) -> None:
        readable = Memory()
        readable.geometry |= self._source.geometry
        readable.regions |= {weight: list(held) for weight, held in self._source.regions.items()}
        for lender, tensors in self._borrowed.items():
            geometry = dict(enumerate(map(geometry_of, tensors)))
            readable.add(self._context.sources[lender].pieces, geometry, len(readable.geometry))
        readable.drop_duplicates()
        self._direct.bind(readable, self._target)


def _packing(parcel: Parcel, view: torch.Tensor, source: Memory) -> Copies:
    """Those of a parcel's slices that this source has."""
    return Copies.between(parcel.memory(view.device), source, parcel.slices).fix(to={0: view})


def _counters(path: str) -> Any:
    shared = torch.from_file(path, True, len(_COUNTERS), dtype=torch.int64, device="cpu")
    return memoryview(shared.numpy())


def _post(context: RankContext, receiver: int, value: object) -> None:
    store: Any = context.watchdog.store  # torch's stubs do not know that values may be bytes
    key = f"{context.prefix}/{context.rank} to {receiver}"
    store.set(key, zlib.compress(json.dumps(value).encode(), 1))


def _take(context: RankContext, sender: int) -> Any:
    key = f"{context.prefix}/{sender} to {context.rank}"
    return json.loads(zlib.decompress(context.watchdog.store.get(key)))


def _load_from_json(stage: int, parcels: list[Any]) -> Load:
    def slices_from(fields: list[Any]) -> list[Slice]:
        return [Slice(weight, tuple(map(tuple, box))) for weight, box in fields]

    return Load(stage, [Parcel(slices_from(slices), DType(*dtype)) for slices, dtype in parcels])

"""Carry out this rank's share of a plan."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from pgcollection.compat.m2n import Binding, Operand
from pgcollection.sync.boxes import shape_of, volume, whole
from pgcollection.sync.link import Link, Message
from pgcollection.sync.memory import (
    Bucket,
    Memory,
    ModelMemory,
    as_message,
    index,
    torch_dtype,
)
from pgcollection.sync.meshes import Mesh, Reshard
from pgcollection.sync.parcels import Parcel, Round
from pgcollection.sync.plan import Plan, Stage, broadcast_share
from pgcollection.sync.sides import Loader

_Copies = list[tuple[torch.Tensor, torch.Tensor]]  # (to, from)


class Transport:
    """One run on one rank."""

    def __init__(
        self,
        plan: Plan,
        link: Link,
        binding: Binding | None,
        source: ModelMemory | None,
        target: ModelMemory | None,
        loader: Loader | None,
    ) -> None:
        self._plan = plan
        self._link = link
        self._binding = binding
        self._source = source
        self._target = target
        self._loader = loader
        self._in_flight: tuple[Bucket, list[dist.Work]] | None = None
        self._spare: list[torch.Tensor] = []
        self._share = broadcast_share(plan.bucket_bytes)
        sizes = (stage.bucket_bytes for stage in plan.stages)
        self._usual_bytes = max((size for size in sizes if size <= self._share), default=0)
        self.loader_error: Exception | None = None

    def run(self) -> None:
        for stage in self._plan.stages:
            if stage.root is None:
                self._write_in_place(stage)
            else:
                self._gather_and_broadcast(stage, stage.root)
        self._finish_broadcast()
        if self._target:
            self._target.zero_padding()
        self._link.wait_for_stream()

    def _write_in_place(self, stage: Stage) -> None:
        bucket = Bucket(stage, self._link.empty(stage.bucket_bytes)) if self._loader else None
        for parcels in stage.rounds:
            self._exchange(parcels, bucket or self._target)
        for calls in stage.reshards:
            self._reshard(calls, bucket or self._target)
        if bucket:
            self._load(bucket)

    def _gather_and_broadcast(self, stage: Stage, root: int) -> None:
        """Gather this stage while the last one is broadcast."""
        serves = self._target or self._loader
        bucket = Bucket(stage, self._bucket_buffer(stage.bucket_bytes)) if serves else None
        for parcels in stage.rounds:
            self._exchange(parcels, bucket)
        if bucket:
            works = self._link.broadcast(bucket.buffer[: stage.bucket_bytes], root)
            self._finish_broadcast()
            self._in_flight = bucket, works

    def _bucket_buffer(self, nbytes: int) -> torch.Tensor:
        """There is room for two buckets, of which one may be a single, larger tensor."""
        if nbytes > self._share:
            if self._in_flight and len(self._in_flight[0].buffer) > self._share:
                self._finish_broadcast()
            self._spare.clear()
        elif self._target:
            return self._spare.pop() if self._spare else self._link.empty(self._usual_bytes)
        return self._link.empty(nbytes)

    def _finish_broadcast(self) -> None:
        if self._in_flight is None:
            return
        (bucket, works), self._in_flight = self._in_flight, None
        self._link.wait(works)
        if self._target is None:
            self._load(bucket)  # the callable may keep the tensors, so their buffer is not reused
            return
        for weight, slot in bucket.stage.slots.items():
            tensor = bucket.tensor([weight])
            for box, view in self._target.parts(weight, whole(slot.shape)):
                view.copy_(tensor[index(box)])
        if len(bucket.buffer) <= self._share:
            self._spare.append(bucket.buffer)

    def _load(self, bucket: Bucket) -> None:
        """If the callable fails, go on receiving, so that the other ranks are not left waiting."""
        if self._loader and bucket.stage.bundles and self.loader_error is None:
            try:
                self._loader(bucket.named_tensors(bucket.stage.bundles))
            except Exception as error:
                self.loader_error = error

    def _exchange(self, parcels: Round, target: Memory | None) -> None:
        rank = self._link.rank
        sends: list[Message] = []
        receives: list[Message] = []
        local: _Copies = []
        unpack: _Copies = []
        for parcel in parcels:
            if peers := [receiver for sender, receiver in parcel.hops if receiver != rank]:
                message = self._pack(parcel)
                sends += [(message, peer) for peer in peers]
            for sender in [sender for sender, receiver in parcel.hops if receiver == rank]:
                places = _views(target, parcel)
                if sender == rank:
                    local += _pairs(places, [found[0] for found in _views(self._source, parcel)])
                else:
                    receives.append((self._landing(parcel, places, unpack), sender))
        works = self._link.exchange(sends, receives)
        _copy(local)
        self._link.wait(works)
        _copy(unpack)

    def _pack(self, parcel: Parcel) -> torch.Tensor:
        views = [found[0] for found in _views(self._source, parcel)]
        message = as_message(views, torch_dtype(parcel.dtype), self._link.device)
        if message is None:
            message, slices = self._stage(parcel)
            _copy(list(zip(slices, views, strict=True)))
        return message

    def _landing(
        self, parcel: Parcel, places: list[list[torch.Tensor]], unpack: _Copies
    ) -> torch.Tensor:
        """Where to receive a parcel. Adds to ``unpack`` what must be copied from there."""
        if all(len(found) == 1 for found in places):
            views = [found[0] for found in places]
            message = as_message(views, torch_dtype(parcel.dtype), self._link.device)
            if message is not None:
                return message
        message, slices = self._stage(parcel)
        unpack += _pairs(places, slices)
        return message

    def _stage(self, parcel: Parcel) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """A buffer for a parcel, and a view of each of its slices there."""
        boxes = [box for _, box in parcel.slices]
        message = self._link.empty(parcel.nbytes).view(torch_dtype(parcel.dtype))
        flat = message.split([volume(box) for box in boxes])
        return message, [part.view(shape_of(box)) for part, box in zip(flat, boxes, strict=True)]

    def _reshard(self, calls: Sequence[Reshard], target: Memory | None) -> None:
        assert self._binding is not None
        unpack: _Copies = []
        operands = []  # alive until the stream has run the calls
        with self._binding.group():
            for call in calls:
                source, staged = self._operand(call, call.source, self._source)
                _copy([(tile, view) for view, tile in staged])
                destination, staged = self._operand(call, call.target, target)
                unpack += staged
                operands += [source, destination]
                self._binding.reshard(source, destination, torch_dtype(call.dtype))
        self._link.wait_for_stream()
        _copy(unpack)

    def _operand(self, call: Reshard, mesh: Mesh, memory: Memory | None) -> tuple[Operand, _Copies]:
        """M2N wants a contiguous tile. If it is staged, also pair each view with its part of it."""
        operand = Operand(None, mesh.start, mesh.dims, mesh.placements, mesh.local_shape)
        box, dtype = mesh.tile(self._link.rank), torch_dtype(call.dtype)
        if box is None or memory is None:
            return operand, []
        parts = list(memory.parts(call.weight, box))
        if len(parts) == 1 and as_message([parts[0][1]], dtype, self._link.device) is not None:
            return operand._replace(tensor=parts[0][1]), []
        tile = torch.empty(mesh.local_shape, dtype=dtype, device=self._link.device)
        return operand._replace(tensor=tile), [(v, tile[index(part, box)]) for part, v in parts]


def _views(memory: Memory | None, parcel: Parcel) -> list[list[torch.Tensor]]:
    """For each slice, its views: two where a rank's chunks both hold the embedding."""
    assert memory is not None
    return [[view for _, view in memory.parts(weight, box)] for weight, box in parcel.slices]


def _pairs(places: list[list[torch.Tensor]], values: list[torch.Tensor]) -> _Copies:
    return [(view, value) for found, value in zip(places, values, strict=True) for view in found]


def _copy(copies: _Copies) -> None:
    for destination, value in copies:
        destination.copy_(value)

"""`broadcast`: one target rank gathers a bucket of whole tensors and sends it to all the others."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from pgcollection.sync.backends.communicator import Communicator
from pgcollection.sync.backends.copies import Bucket, Copies, Tensors, bucket_geometry
from pgcollection.sync.backends.direct import PointToPoint
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.layout.regions import Memory, Slice
from pgcollection.sync.planning.plan import Stage


class _BroadcastStage(NamedTuple):
    root: int
    whole: Bucket
    gather: PointToPoint
    own: Bucket  # of a quantised target
    unpack: Copies
    handed_over: Sequence[int]  # the tensors of ``whole`` that a callable gets


class _InFlight(NamedTuple):
    stage: _BroadcastStage
    buffer: torch.Tensor
    tensors: Tensors
    works: list[dist.Work]


class BroadcastBackend:
    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        self._planned, self._context = stages, context
        self._gatherers = Communicator(context, "gather", context.plan.network_ranks)
        self._targets = Communicator(context, "broadcast", context.plan.broadcast_ranks)
        layout = context.target
        self._receives = layout is not None
        self._is_callable = layout is not None and layout.inventory.kind == "callable"
        bucket_layout, self._whole = context.plan.bucket_layout, Memory()
        geometry = bucket_geometry(bucket_layout.buffered, context.message_device)
        self._whole.add(bucket_layout.pieces, geometry)

    def connect(self) -> None:
        self._gatherers.connect()
        self._targets.connect()

    def bind(self, source: Memory, target: Memory) -> None:
        self._stages = [self._prepare(stage, source, target) for stage in self._planned]
        sizes = (stage.whole.nbytes for stage in self._stages)
        self._usual_bytes = max((n for n in sizes if n <= self._context.plan.share), default=0)

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        if not self._receives:
            for stage in self._stages:
                stage.gather.run(source, {})
            return
        spare: list[torch.Tensor] = []
        in_flight: list[_InFlight] = []  # one stage is broadcast while the next is gathered
        try:
            for stage in self._stages:
                if stage.whole.nbytes > self._usual_bytes:  # there is room for only one such
                    if in_flight and len(in_flight[0].buffer) > self._usual_bytes:
                        yield self._finish(in_flight.pop(), target, spare)
                    spare.clear()
                in_flight.append(self._start(stage, source, spare))
                if len(in_flight) == 2:
                    yield self._finish(in_flight.pop(0), target, spare)
            while in_flight:
                yield self._finish(in_flight.pop(), target, spare)
        except GeneratorExit:  # the buffer must outlive its broadcast
            self._targets.wait(work for started in in_flight for work in started.works)
            raise

    def close(self, *, abort: bool) -> None:
        self._gatherers.close(abort=abort)
        self._targets.close(abort=abort)

    def _prepare(self, stage: Stage, source: Memory, target: Memory) -> _BroadcastStage:
        context, device = self._context, self._context.message_device
        handed_over, slices = [], []
        if self._is_callable and context.target:
            handed_over = list(context.target.bucket(stage.weights))
        elif self._receives:
            regions = self._whole.regions
            slices = [Slice(weight, box) for weight in stage.weights for box, _ in regions[weight]]
        return _BroadcastStage(
            stage.root,
            Bucket(context.plan.bucket_layout.bucket(stage.weights), device),
            PointToPoint(stage.traffic, source, self._whole, self._gatherers),
            context.bucket(stage),
            Copies.between(target, self._whole, slices),
            handed_over,
        )

    def _start(
        self, stage: _BroadcastStage, source: Tensors, spare: list[torch.Tensor]
    ) -> _InFlight:
        nbytes = stage.whole.nbytes
        size = nbytes if self._is_callable else max(nbytes, self._usual_bytes)
        buffer = spare.pop() if spare else self._targets.empty(size)
        tensors = stage.whole.tensors_in(buffer)
        stage.gather.run(source, tensors)
        works = self._targets.broadcast(buffer[:nbytes], stage.root)
        return _InFlight(stage, buffer, tensors, works)

    def _finish(self, started: _InFlight, target: Tensors, spare: list[torch.Tensor]) -> Tensors:
        stage, buffer, tensors, works = started
        self._targets.wait(works)
        if self._is_callable:  # it may keep the tensors, so their buffer is not used again
            return {number: tensors[number] for number in stage.handed_over}
        received = stage.own.allocate()
        stage.unpack.run({**target, **received}, tensors)
        if len(buffer) == self._usual_bytes:
            spare.append(buffer)
        return received

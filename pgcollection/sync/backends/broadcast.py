"""`broadcast`: one target rank gathers a bucket of whole tensors and sends it to all the others."""

from collections.abc import Iterator, Sequence

import torch

from pgcollection.sync.backends.communicator import Communicator
from pgcollection.sync.backends.copies import Bucket, Copies, Tensors, bucket_geometry
from pgcollection.sync.backends.direct import PointToPoint
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.layout.regions import Memory, Slice
from pgcollection.sync.planning.plan import Stage


class BroadcastBackend:
    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        self.context, self._stages = context, stages
        self.gatherers = Communicator(context, "gather", context.plan.network_ranks)
        self.targets = Communicator(context, "broadcast", context.plan.broadcast_ranks)
        layout, self.whole = context.plan.bucket_layout, Memory()
        self.whole.add(layout.pieces, bucket_geometry(layout.buffered, context.message_device))

    def connect(self) -> None:
        self.gatherers.connect()
        self.targets.connect()

    def bind(self, source: Memory, target: Memory) -> None:
        self._bound = [_Broadcast(stage, source, target, self) for stage in self._stages]

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        if self.context.target is None:
            for stage in self._bound:
                stage.gather.run(source, {})
            return
        in_flight: list[_Broadcast] = []  # one stage is broadcast while the next is gathered
        try:
            for stage in self._bound:
                if stage.is_oversized and in_flight and in_flight[0].is_oversized:
                    yield in_flight.pop().finish(target)  # there is room for only one such
                stage.start(source)
                in_flight.append(stage)
                if len(in_flight) == 2:
                    yield in_flight.pop(0).finish(target)
            while in_flight:
                yield in_flight.pop().finish(target)
        except GeneratorExit:  # a buffer must outlive its broadcast
            for stage in in_flight:
                stage.wait()
            raise

    def close(self, *, abort: bool) -> None:
        self._bound = []
        self.gatherers.close(abort=abort)
        self.targets.close(abort=abort)


class _Broadcast:
    """One stage."""

    def __init__(
        self, stage: Stage, source: Memory, target: Memory, backend: BroadcastBackend
    ) -> None:
        context, whole = backend.context, backend.whole
        self._root, self._targets = stage.root, backend.targets
        self._whole = Bucket(context.plan.bucket_layout.bucket(stage.weights), self._targets.device)
        self._own = context.bucket(stage)
        self.is_oversized = self._whole.nbytes > context.plan.share
        self.gather = PointToPoint(stage.traffic, source, whole, backend.gatherers)
        self._unpack = None  # a callable is given the whole tensors as they lie
        if context.target and context.target.inventory.kind != "callable":
            slices = [Slice(name, box) for name in stage.weights for box, _ in whole.regions[name]]
            self._unpack = Copies.between(target, whole, slices)

    def start(self, source: Tensors) -> None:
        buffer = self._targets.empty(self._whole.nbytes)
        self._tensors = self._whole.tensors_in(buffer)
        self.gather.run(source, self._tensors)
        self._works = self._targets.broadcast(buffer, self._root)

    def wait(self) -> dict[int, torch.Tensor]:
        self._targets.wait(self._works)
        tensors, self._tensors, self._works = self._tensors, {}, []
        return tensors

    def finish(self, target: Tensors) -> Tensors:
        tensors = self.wait()
        if self._unpack is None:
            return {number: tensors[number] for number in self._own.numbers}
        received = self._own.allocate()
        self._unpack.run({**target, **received}, tensors)
        return received

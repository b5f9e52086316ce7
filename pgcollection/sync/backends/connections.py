"""A plan's backends on one rank, with their copies worked out for the tensors as they last lay."""

from collections.abc import Iterator
from itertools import groupby

from pgcollection.sync.backends.broadcast import BroadcastBackend
from pgcollection.sync.backends.copies import RegionViews, Tensors, bucket_geometry
from pgcollection.sync.backends.cuda_ipc import CudaIpcBackend
from pgcollection.sync.backends.direct import DirectBackend
from pgcollection.sync.backends.m2n import M2NBackend
from pgcollection.sync.backends.protocol import Backend, RankContext
from pgcollection.sync.layout.regions import Geometry, Memory, region_of

BACKENDS: dict[str, type[Backend]] = {
    "broadcast": BroadcastBackend,
    "direct": DirectBackend,
    "nccl-m2n": M2NBackend,
    "cuda-ipc": CudaIpcBackend,
}


class Connections:
    def __init__(self) -> None:
        self._backends: list[Backend] = []
        self._geometry: object = None

    def connect(self, context: RankContext) -> None:
        """Collective, unless it is connected already. May raise Unavailable."""
        if self._backends:
            return
        self._context = context
        for name, stages in groupby(context.plan.stages, lambda stage: stage.backend):
            self._backends.append(BACKENDS[name](list(stages), context))
            self._backends[-1].connect()

    def bind(self, source: list[Geometry], target: list[Geometry]) -> None:
        if self._geometry == (source, target):
            return
        readable, writable, padding = Memory(), Memory(), []
        if layout := self._context.source:
            readable.add(layout.pieces, dict(enumerate(source)))
            readable.drop_duplicates()
        if layout := self._context.target:
            buffered = bucket_geometry(layout.buffered, self._context.message_device)
            writable.add(layout.pieces, dict(enumerate(target)) | buffered)
            padding = [region_of(own, writable.geometry[own.view.tensor]) for own in layout.padding]
        for backend in self._backends:
            backend.bind(readable, writable)
        self._padding = RegionViews(padding, writable)
        self._geometry = source, target

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        for backend in self._backends:
            yield from backend.run(source, target)
        for padding in self._padding.of(target):
            padding.zero_()

    def close(self, *, abort: bool = False) -> None:
        self._geometry = None
        while self._backends:
            self._backends.pop().close(abort=abort)

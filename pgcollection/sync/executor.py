"""Carry out one rank's share of a plan, on whichever tensors a run finds."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import torch

from pgcollection.sync.backends.broadcast import BroadcastBackend
from pgcollection.sync.backends.communicator import Communicator
from pgcollection.sync.backends.copies import Tensors, bucket_geometry, padding_views
from pgcollection.sync.backends.direct import DirectBackend
from pgcollection.sync.backends.m2n import M2NBackend
from pgcollection.sync.backends.m2n_binding import M2NBinding
from pgcollection.sync.backends.protocol import Backend, RankContext
from pgcollection.sync.layout.pieces import Layout
from pgcollection.sync.layout.regions import Geometry, Memory
from pgcollection.sync.planning.plan import TransferPlan

_BACKENDS: dict[str, type[Backend]] = {
    "broadcast": BroadcastBackend,
    "direct": DirectBackend,
    "nccl-m2n": M2NBackend,
}


class PlanExecutor:
    """It has every copy and message worked out, and serves as long as the geometry stays.

    ``sources`` has this rank's own source and those that it reads through CUDA IPC, by rank.
    """

    def __init__(
        self,
        plan: TransferPlan,
        sources: Mapping[int, tuple[Layout, Sequence[Geometry]]],
        target_layout: Layout | None,
        target_geometry: Sequence[Geometry],
        communicator: Communicator,
        m2n: M2NBinding | None,
    ) -> None:
        self._source_ranks = list(sources)
        source, target = Memory(), Memory()
        for layout, geometry in sources.values():
            source.add(layout.pieces, dict(enumerate(geometry)), first_number=len(source.geometry))
        source.drop_duplicates()
        if target_layout:
            buffered = bucket_geometry(target_layout.buffered, communicator.device)
            target.add(target_layout.pieces, dict(enumerate(target_geometry)) | buffered)
        self._padding = padding_views(target_layout, target)
        context = RankContext(plan, source, target, target_layout, communicator, m2n)
        by_backend = groupby(plan.stages, key=lambda stage: stage.backend)
        self._backends = [_BACKENDS[name](list(stages), context) for name, stages in by_backend]

    def run(
        self, sources: Mapping[int, Sequence[torch.Tensor]], target: Sequence[torch.Tensor]
    ) -> Iterator[Tensors]:
        """Collective: write the target, and after each stage yield the tensors of its bucket."""
        readable = [tensor for rank in self._source_ranks for tensor in sources[rank]]
        numbered_source, numbered_target = dict(enumerate(readable)), dict(enumerate(target))
        for backend in self._backends:
            yield from backend.run(numbered_source, numbered_target)
        for padding in self._padding.of(numbered_target):
            padding.zero_()

"""What a backend is given, and what it must do."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from pgcollection.sync.backends.communicator import Communicator
from pgcollection.sync.backends.copies import Bucket, Tensors
from pgcollection.sync.backends.m2n_binding import M2NBinding
from pgcollection.sync.layout.pieces import Layout
from pgcollection.sync.layout.regions import Memory
from pgcollection.sync.planning.plan import Stage, TransferPlan


class RankContext(NamedTuple):
    """This rank's share of a plan, and where its weights lie."""

    plan: TransferPlan
    source: Memory
    target: Memory
    target_layout: Layout | None
    communicator: Communicator
    m2n: M2NBinding | None

    def bucket(self, stage: Stage) -> Bucket:
        """For the target's tensors that this stage fills and that are not written in place."""
        tensors = self.target_layout.bucket(stage.weights) if self.target_layout else {}
        return Bucket(tensors, self.communicator.device)


class Backend(Protocol):
    """Carries some stages of a plan on one rank."""

    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        """Work out all that does not depend on the tensors' addresses. Not collective."""

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        """Collective: write the target, and after each stage yield the tensors of its bucket."""

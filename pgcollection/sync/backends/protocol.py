"""What a backend is given, and what it must do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from pgcollection.ranks.agreement import Peers
from pgcollection.sync.agreement import collect, describe
from pgcollection.sync.backends.copies import Bucket, Tensors
from pgcollection.sync.layout.pieces import Layout
from pgcollection.sync.layout.regions import Memory
from pgcollection.sync.planning.placement import Placement
from pgcollection.sync.planning.plan import Stage, TransferPlan
from pgcollection.sync.watchdog import Watchdog


class Unavailable(Exception):
    """A backend, and why it cannot connect. Every rank raises it, and plans again without."""


class RankContext(NamedTuple):
    """This rank's share of a plan, and its means to reach the other ranks."""

    plan: TransferPlan
    placement: Placement
    source: Layout | None
    targets: Mapping[int, Layout]  # by rank
    device: torch.device  # this rank's GPU, if it has one
    message_device: torch.device  # where messages and buckets lie: a GPU for NCCL, the CPU for Gloo
    prefix: str  # of this plan's keys in the watchdog's store
    watchdog: Watchdog
    peers: Peers

    @property
    def rank(self) -> int:
        return self.peers.rank

    @property
    def target(self) -> Layout | None:
        return self.targets.get(self.rank)

    def bucket(self, stage: Stage) -> Bucket:
        """For the target's tensors that this stage fills and that are not written in place."""
        tensors = self.target.bucket(stage.weights) if self.target else {}
        return Bucket(tensors, self.message_device)

    def connect_all_or_none(self, backend: str, *steps: Callable[[], object]) -> None:
        """Collective: take the steps in turn, or raise Unavailable if one fails on any rank."""
        for step in steps:
            obstacle = None
            try:
                step()
            except Exception as error:
                obstacle = describe(error)
            if obstacles := collect(self.peers, obstacle):
                raise Unavailable(backend, "; ".join(obstacles))


class Backend(Protocol):
    """Carries some stages of a plan on one rank, over connections of its own."""

    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        """Not collective."""

    def connect(self) -> None:
        """Collective. May raise Unavailable."""

    def bind(self, source: Memory, target: Memory) -> None:
        """Work out every copy for tensors that lie so, whatever their addresses. Not collective."""

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        """Collective: write the target, and after each stage yield the tensors of its bucket."""

    def close(self, *, abort: bool) -> None:
        """Free whatever has been connected. With ``abort``, wait for no other rank."""

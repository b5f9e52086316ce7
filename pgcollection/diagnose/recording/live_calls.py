"""What an observer of `torch.distributed` is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pgcollection.compat.patches import Feature

for _name in ("pg_names", "pg_group_ranks", "pg_map"):  # Used directly: each call needs the first.
    Feature("record").needs(f"torch.distributed.distributed_c10d:_world.{_name}")

REDUCTIONS = {
    int(code): name for name, code in vars(dist.ReduceOp.RedOpType).items() if name.isupper()
}


@dataclass(slots=True)
class LiveCall:
    """A call about to be made. `root` and `peer` are ranks within the group."""

    op: str
    group: dist.ProcessGroup
    inputs: Sequence[torch.Tensor] = ()
    outputs: Sequence[torch.Tensor] = ()
    blocking: bool = True
    reduction: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    input_splits: Sequence[int] = ()
    output_splits: Sequence[int] = ()
    batched: bool = False
    judged: bool = True


class GroupFacts(NamedTuple):
    name: str
    ranks: Sequence[int]
    description: str
    backend: str
    split: bool = False
    """Split from a parent. Its members then need not know it by one name."""


class Observer(Protocol):
    def joining(self, rank: int, world_size: int, backend: str, store: dist.Store) -> None: ...
    def creating(self, group: GroupFacts) -> None: ...
    def destroying(self, *, whole_job: bool) -> None: ...
    def calling(self, call: LiveCall) -> object: ...
    def refused(self, call: object, error: Exception) -> None:
        """The backend raised before it began the call, which is a result of `calling`."""

    def started(self, work: dist.Work, calls: list[object]) -> None:
        """`work` stands for these results of `calling`."""

    def waiting(self, work: dist.Work) -> None: ...


class StandIn(Protocol):
    """Takes the backend's place."""

    def inspect(self, call: LiveCall) -> None: ...
    def perform(self, call: LiveCall) -> None: ...


def existing_groups() -> list[GroupFacts]:
    """This rank's live groups, oldest first."""
    world = c10d._world
    return [
        GroupFacts(
            name,
            sorted(ranks := world.pg_group_ranks[group], key=ranks.__getitem__),
            group.group_desc,
            str(world.pg_map[group][0]),
            split=not name.isdigit() or len(name) >= 20,  # A digest, and not torch's counter.
        )
        for group, name in world.pg_names.items()
    ]


def name_of(group: dist.ProcessGroup) -> str | None:
    """None for a group made without `torch.distributed`, whose ranks we cannot know."""
    return c10d._world.pg_names.get(group)

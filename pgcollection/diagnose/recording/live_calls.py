"""What an observer of `torch.distributed` is told."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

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
    def calling(self, call: LiveCall, signature: Hashable = None) -> object: ...
    def calling_again(self, group_name: str | None, signature: Hashable) -> object:
        """In place of `calling`, for a call like an earlier one. False asks for `calling`."""

    def refused(self, call: object, error: Exception) -> None:
        """The backend raised before it began the call, which is a result of `calling`."""

    def started(self, work: dist.Work, calls: list[object]) -> None:
        """`work` stands for these results of `calling`."""

    def waiting(self, work: dist.Work) -> None: ...


class StandIn(Protocol):
    """Takes the backend's place."""

    def inspect(self, call: LiveCall) -> None: ...
    def perform(self, call: LiveCall) -> None: ...

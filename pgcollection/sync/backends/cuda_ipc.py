"""CUDA IPC: a target process maps the tensors of a source process on the same GPU.

NCCL refuses two ranks on one GPU. So such a source, the *lender*, stays off the network. Its
*readers* copy what they need straight from its memory, and send the rest to other GPUs for it.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from pgcollection.sync.backends import tensor_memory
from pgcollection.sync.layout.inventory import Ranks
from pgcollection.sync.layout.regions import Geometry
from pgcollection.sync.watch import geometry_of


class Location(NamedTuple):
    """Where a process runs."""

    gpu: str | None = None
    uses_nccl: bool = False
    can_lend: bool = False  # it is a source and no target, with all of its tensors on that GPU


def find_readers(locations: Mapping[int, Location], targets: Collection[int]) -> dict[int, Ranks]:
    """Each lender, with the target ranks on its GPU."""
    on_gpu = defaultdict(list)
    for rank in sorted(targets):
        on_gpu[locations[rank].gpu].append(rank)
    lenders = (rank for rank, location in locations.items() if location.can_lend)
    return {rank: tuple(on_gpu[gpu]) for rank in lenders if (gpu := locations[rank].gpu) in on_gpu}


class CudaIpc:
    """This rank's part, as a lender or as a reader. The caller keeps the ranks in step."""

    def __init__(
        self, store: dist.Store, rank: int, device: torch.device, readers: Mapping[int, Ranks]
    ) -> None:
        self._store, self._rank, self._device = store, rank, device
        self._own_readers = readers.get(rank, ())
        self._lenders = [lender for lender, ranks in readers.items() if rank in ranks]
        self._lent: list[object] = []
        self._state: tuple[int, int] | None = None
        self.is_open = False
        self.borrowed: dict[int, list[torch.Tensor]] = {}  # by lender
        self.geometry: dict[int, list[Geometry]] = {}

    def prepare_lender(self, reads: int) -> bool:
        """Finish writing the tensors. Returns whether their memory may have moved since last time.

        ``reads`` counts the changes of the model. Memory that was freed and allocated again can
        have the same address, so any memory that went back to the driver counts too.
        """
        if not self._own_readers:
            return False
        torch.cuda.synchronize(self._device)
        before, self._state = self._state, (reads, tensor_memory.frees_so_far(self._device))
        return before != self._state

    def publish(self, tensors: Sequence[torch.Tensor]) -> None:
        """Every reader must have closed what was published before."""
        self._lent.clear()
        for reader in self._own_readers:
            handles, views = {}, []
            for tensor in tensors:
                storage = tensor.untyped_storage()
                if (address := str(storage.data_ptr())) not in handles:
                    handles[address], alias = tensor_memory.share(storage)
                    self._lent.append(alias)
                dtype = str(tensor.dtype).removeprefix("torch.")
                views.append(
                    (address, dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
                )
            self._store.set(f"{self._rank} to {reader}", json.dumps([handles, views]))

    def open(self) -> None:
        for lender in self._lenders:
            handles, views = json.loads(self._store.get(f"{lender} to {self._rank}"))
            storages = {
                key: tensor_memory.open_shared(h, self._device) for key, h in handles.items()
            }
            self.borrowed[lender] = [
                torch.empty(0, dtype=getattr(torch, dtype), device=self._device).set_(
                    storages[key], *view
                )
                for key, dtype, *view in views
            ]
            self.geometry[lender] = list(map(geometry_of, self.borrowed[lender]))
        self.is_open = True

    def close(self) -> None:
        """A lender's memory cannot go back to the GPU for as long as a reader has it mapped."""
        self.borrowed.clear()
        self.is_open = False

"""A process group that belongs to no job, and whose failures reach the caller as exceptions.

torch's own bookkeeping does not know it, so it needs no default group and does not disturb one.
"""

import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from pgcollection.compat.patches import Feature
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.layout.inventory import Ranks

_FEATURE = Feature("A weight sync over NCCL")
_START_BATCH = _FEATURE.needs("torch.distributed:ProcessGroup._start_coalescing")
_END_BATCH = _FEATURE.needs("torch.distributed:ProcessGroup._end_coalescing")
_TIMEOUT = _FEATURE.needs("torch._C._distributed_c10d:Backend.Options._timeout")
_SHUTDOWN = _FEATURE.needs(
    "torch.distributed:ProcessGroup.shutdown", "torch.distributed:ProcessGroupNCCL._shutdown"
)
# By default NCCL's watchdog ends the process when a peer is lost. With this variable, which torch
# reads when it makes a group and has no option for, there is no such watchdog.
_NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"

#: A tensor, and the rank that it goes to or comes from.
Transmission = tuple[torch.Tensor, int]


class Communicator:
    """NCCL where the context's messages lie on a GPU, otherwise Gloo."""

    def __init__(self, context: RankContext, name: str, ranks: Ranks) -> None:
        self.rank, self.device = context.rank, context.message_device
        self._watchdog, self._prefix = context.watchdog, f"{context.prefix}/{name}"
        self._positions = {rank: position for position, rank in enumerate(ranks)}
        self._nccl = self.device.type == "cuda"
        self._group: Any = None

    def connect(self) -> None:
        """Collective among its ranks."""
        if self.rank not in self._positions:
            return
        store = dist.PrefixStore(self._prefix, self._watchdog.store)
        place = store, self._positions[self.rank], len(self._positions)
        self._group = self._nccl_group(*place) if self._nccl else self._gloo_group(*place)
        # NCCL connects on first use, which must involve every member.
        self.wait(self.broadcast(self.empty(1), next(iter(self._positions))))

    def empty(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def exchange(
        self, sends: Iterable[Transmission], receives: Iterable[Transmission]
    ) -> list[dist.Work]:
        group, works = self._group, []
        if self._nccl:
            _START_BATCH.of(group)()
        for post, transmissions in ((group.recv, receives), (group.send, sends)):
            for tensor, peer in transmissions:
                # Bytes, because Gloo and older NCCLs know no fp8.
                works.append(post([tensor.view(torch.uint8)], self._positions[peer], 0))
        return [_END_BATCH.of(group)()] if self._nccl else works

    def broadcast(self, buffer: torch.Tensor, root: int) -> list[dist.Work]:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = self._positions[root], self._watchdog.remaining()
        return [self._group.broadcast([buffer], options)]

    def wait(self, works: Iterable[dist.Work]) -> None:
        for work in works:
            if self._nccl:
                self._watchdog.poll(work.is_completed)
                work.wait()
            else:  # Gloo cannot be polled, but sees for itself that a peer has gone
                work.wait(self._watchdog.remaining())

    def close(self, *, abort: bool) -> None:
        """``abort`` stops NCCL's kernels, which would otherwise wait for a lost peer for ever."""
        group, self._group = self._group, None  # Gloo's sockets go with the last reference
        if group is not None and self._nccl:
            (group.abort if abort else _SHUTDOWN.of(group))()

    def _gloo_group(self, store: dist.Store, rank: int, size: int) -> object:
        return dist.ProcessGroupGloo(store, rank, size, self._watchdog.timeout)

    def _nccl_group(self, store: dist.Store, rank: int, size: int) -> object:
        options = dist.ProcessGroupNCCL.Options()
        setattr(options, _TIMEOUT.locate()[1], self._watchdog.timeout)
        before = os.environ.get(_NO_WATCHDOG)
        os.environ[_NO_WATCHDOG] = "1"
        try:
            return dist.ProcessGroupNCCL(store, rank, size, options)
        finally:
            if before is None:
                del os.environ[_NO_WATCHDOG]
            else:
                os.environ[_NO_WATCHDOG] = before

"""Process groups that belong to no job, and whose failures reach the caller as exceptions.

torch's own bookkeeping does not know them, so they need no default group and do not disturb one.
"""

import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

#: A tensor, and the group rank that it goes to or comes from.
Transmission = tuple[torch.Tensor, int]


class RaisingGroup:
    """NCCL on a GPU, otherwise Gloo. Making one is collective."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta
    ) -> None:
        self._nccl = device.type == "cuda"
        self._backend: Any
        if not self._nccl:
            self._backend = dist.ProcessGroupGloo(store, rank, size, timeout)
            return
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        # By default NCCL's watchdog ends the process when a peer is lost. With this variable,
        # which torch reads here and has no option for, there is no watchdog.
        with patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="1"):
            self._backend = dist.ProcessGroupNCCL(store, rank, size, options)

    def exchange(
        self, sends: Iterable[Transmission], receives: Iterable[Transmission]
    ) -> list[dist.Work]:
        if self._nccl:
            self._backend._start_coalescing()
        works = [self._backend.recv([tensor], peer, 0) for tensor, peer in receives]
        works += [self._backend.send([tensor], peer, 0) for tensor, peer in sends]
        return [self._backend._end_coalescing()] if self._nccl else works

    def broadcast(self, tensor: torch.Tensor, root: int, timeout: timedelta) -> dist.Work:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, timeout
        work: dist.Work = self._backend.broadcast([tensor], options)
        return work

    def close(self, *, abort: bool) -> None:
        """``abort`` stops NCCL's kernels, which would otherwise wait for a lost peer for ever."""
        backend, self._backend = self._backend, None  # Gloo's sockets go with the last reference
        if self._nccl and abort:
            backend.abort()
        elif self._nccl:
            (backend.shutdown if hasattr(backend, "shutdown") else backend._shutdown)()

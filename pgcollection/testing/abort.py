"""End every group of this process, also while another thread waits in one of their collectives."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from pgcollection.compat.patches import Feature

_FEATURE = Feature("Ending the collectives of a failed test")
_LIVE_GROUPS = _FEATURE.needs("torch.distributed.distributed_c10d:_world.pg_map")
_ABORT = _FEATURE.needs("torch.distributed.distributed_c10d:_abort_process_group")
_UNUSED_TAG = 2**31 - 7


def abort_all_groups() -> None:
    """Afterwards ``torch.distributed`` is not initialised. Collectives that waited raise or end."""
    if not dist.is_initialized():
        return
    groups = list(_LIVE_GROUPS.get())
    for group in groups:
        if "gloo" in dist.get_backend_config(group) and group.size() > 1:
            _close_gloo_connections(group)
    if "nccl" in dist.get_backend_config():
        with ThreadPoolExecutor(len(groups)) as pool:  # Each communicator takes about a second.
            pool.map(lambda group: group.abort(), groups)
        _ABORT.get()()
    else:
        dist.destroy_process_group()


def _close_gloo_connections(group: dist.ProcessGroup) -> None:
    """Gloo has no abort, but it closes all of a group's connections when a receive times out."""
    for peer in range(group.size()):
        if peer != group.rank():  # A receive from a peer that has already closed does nothing.
            with contextlib.suppress(RuntimeError):
                work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))

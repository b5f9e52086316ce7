"""torch's fake backend: one process plays any rank of any world, and nothing is sent."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator

import torch.distributed as dist


@contextlib.contextmanager
def fake_world(rank: int, world_size: int) -> Iterator[None]:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # Registers it.
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()

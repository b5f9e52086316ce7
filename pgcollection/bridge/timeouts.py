"""Megatron's ``update_pg_timeout``, for a job with several grids."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from pgcollection.bridge import blocks, partial_grid
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.torch import c10d
from pgcollection.groups.extras import each_group
from pgcollection.groups.state import jobs_with_partial_grids, made_groups


def update_timeouts(
    proceed: Callable[..., None], timeout: timedelta, pg: dist.ProcessGroup | None = None
) -> None:
    if pg is not None:
        return proceed(timeout, pg)
    _wait_for_peers()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    groups = [dist.group.WORLD, *made_groups, *megatron_globals.created_groups()]
    for fields in blocks.all_fields():
        groups += [group for _, group in each_group(fields)]
    for group in dict.fromkeys(filter(None, map(c10d.registered, groups))):
        c10d.set_timeout(group, timeout)


def _wait_for_peers() -> None:
    """A rank that went ahead with a shorter timeout would give up on one that is still starting.

    Once a grid covers only a part of the job, no rank can tell whether the others will come too.
    """
    fields = megatron_globals.known_fields()
    block = blocks.newest()
    if partial_grid.is_partial(block.fields if block else fields):
        for name in ("mp", "dp_cp"):
            if fields.get(name):
                dist.barrier(fields[name])
    elif dist.group.WORLD not in jobs_with_partial_grids:
        dist.barrier()

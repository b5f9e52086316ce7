"""Megatron's ``HyperCommGrid``, which can only make groups of its own, given existing ones."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch.distributed as dist

from pgcollection.compat.patches import Feature

_FEATURE = Feature("to_hyper_comm_grid")
_GROUPS = _FEATURE.needs("megatron.core.hyper_comm_grid:HyperCommGrid._pgs")
_VIEWS = _FEATURE.needs("megatron.core.hyper_comm_grid:HyperCommGrid._views", releases=">=0.19")


def set_group(
    grid: Any, dims: Collection[str], group: dist.ProcessGroup | None, view: str | None = None
) -> None:
    """Leave ``grid`` as its ``create_pg(dims)`` would, had that made ``group``."""
    names = grid.dim_names if view is None else _VIEWS.of(grid)[view].dim_names
    slowest_first = tuple(name for name in reversed(names) if name in dims)
    _GROUPS.of(grid)["-".join(slowest_first) if view is None else (view, slowest_first)] = group

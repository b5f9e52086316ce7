"""From a built grid to Megatron's ``HyperCommGrid``, which its multimodal code takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pgcollection.compat.megatron import release
from pgcollection.compat.patches import Feature
from pgcollection.grid.partition import AxisLayout
from pgcollection.grid.plan import shape_in
from pgcollection.grid.table import ROWS, Span
from pgcollection.groups.extras import StandardGridExtras, all_fields

if TYPE_CHECKING:
    from megatron.core.hyper_comm_grid import HyperCommGrid
    from megatron.core.process_groups_config import ProcessGroupCollection

# The class can only make groups of its own. It keeps them here, by their dims, the slowest first.
_GROUPS = Feature("to_hyper_comm_grid").needs("megatron.core.hyper_comm_grid:HyperCommGrid._pgs")

_DEFAULT_ORDER = ("tp", "seq", "gtp_remat", "cp", "ep", "dp", "pp")
# What Megatron's multimodal code calls an axis, where that is not our name for it.
_DENSE_DIMS = {"seq": "gtp_remat_sequence_shards"}
_EXPERT_DIMS = {"tp": "expt_tp", "gtp_remat": "expt_gtp_remat", "dp": "expt_dp"}


def to_hyper_comm_grid(
    pg_collection: ProcessGroupCollection, extras: StandardGridExtras
) -> HyperCommGrid:
    """Make Megatron's ``HyperCommGrid`` over the groups that the builder made.

    It makes no group and does not communicate. It also works on a rank outside the grid, as
    Megatron's multi-module pipeline needs; ``get_pg`` gives None there.

    Args:
        pg_collection: The first result of `build_process_group_collection`.
        extras: Its second result, which tells where the grid's other ranks are.

    Returns:
        A grid with the dims "tp", "cp", "dp" and "pp", whose ``get_pg`` gives the collection's
        own groups. Where Megatron has views, the expert groups are in the view "expert".

    Raises:
        GridError: ``extras`` belongs to another grid.
        TypeError: An argument is not what the builder returns.

    Example:
        ```python
        from pgcollection import build_process_group_collection, to_hyper_comm_grid

        groups, extras = build_process_group_collection(tensor_model_parallel_size=2)
        grid = to_hyper_comm_grid(groups, extras)
        assert grid.get_pg("tp") is groups.tp
        assert grid.get_rank_enum("dp") == [[0, 2], [1, 3]]
        ```
    """
    if not isinstance(extras, StandardGridExtras):
        raise TypeError(
            f"to_hyper_comm_grid needs a StandardGridExtras, but got {type(extras).__name__}. "
            "Pass both values that build_process_group_collection returns."
        )
    fields, shape = all_fields(pg_collection, extras, "to_hyper_comm_grid"), shape_in(extras.plan)

    sizes = _sizes(shape.dense, always=("tp", "cp", "dp", "pp"))
    names = {axis: _DENSE_DIMS.get(axis, axis) for axis in sizes}
    grid_class = release.module("hyper_comm_grid").HyperCommGrid
    grid = grid_class(list(sizes.values()), list(names.values()), rank_offset=shape.dense.first)
    for dims, field in _fields_by_dims("dense", names).items():
        _GROUPS.of(grid)["-".join(dims)] = fields[field]
    if shape.expert_optimizer_instances == 1:  # Otherwise this group is only a part of the grid.
        _GROUPS.of(grid)["-".join(reversed(names.values()))] = fields["intra_dist_opt"]

    if hasattr(grid, "register_view"):
        sizes = _sizes(shape.expert, always=("tp", "ep", "dp", "pp"))
        names = {axis: _EXPERT_DIMS.get(axis, axis) for axis in sizes}
        grid.register_view("expert", list(sizes.values()), list(names.values()), shared_dims=["pp"])
        for dims, field in _fields_by_dims("expert", names).items():
            _GROUPS.of(grid)["expert", dims] = fields[field]
    return grid


def _sizes(layout: AxisLayout, always: tuple[str, ...]) -> dict[str, int]:
    """The fastest axis first. A layout leaves out those of size 1, which Megatron looks for."""
    axes = [axis for axis, _ in layout.axes]
    for axis in always:
        if axis not in axes:
            faster = _DEFAULT_ORDER[: _DEFAULT_ORDER.index(axis)]
            places = [axes.index(other) + 1 for other in faster if other in axes]
            axes.insert(max(places, default=0), axis)
    return {axis: layout.size(axis) for axis in axes}


def _fields_by_dims(layout: str, names: Mapping[str, str]) -> dict[tuple[str, ...], str]:
    """Each run of dims that a field of the layout spans, the slowest first, with that field."""
    found: dict[tuple[str, ...], str] = {}
    for row in ROWS:
        if isinstance(row.rule, Span) and row.rule.layout == layout:
            spanned = row.rule.axes.split()
            if dims := tuple(names[axis] for axis in reversed(list(names)) if axis in spanned):
                found.setdefault(dims, row.field)
    return found

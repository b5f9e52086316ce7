"""Between a collection and torch's ``DeviceMesh``. Neither way makes a group or communicates."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from pgcollection.compat.megatron import release
from pgcollection.compat.torch import c10d
from pgcollection.grid.consistency import RankGroups
from pgcollection.grid.errors import GridError, suggest
from pgcollection.grid.ranges import name_ranks
from pgcollection.groups.require import check_is_collection, require_process_groups
from pgcollection.groups.validate import group_faults, view_of

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_DENSE_AXES = ("pp", "dp", "gtp_remat", "cp", "tp")


def to_device_mesh(
    pg_collection: ProcessGroupCollection,
    axes: Sequence[str] | None = None,
    *,
    device_type: str | None = None,
) -> DeviceMesh:
    """Make a ``DeviceMesh`` over the collection's own groups. It does not communicate.

    Args:
        pg_collection: The grid's groups.
        axes: The fields that become the mesh's dims, outermost first. The default is those of
            ``pp``, ``dp``, ``cp`` and ``tp`` that are set, with ``gtp_remat`` if it is on.
        device_type: The default is "cuda" for NCCL groups, and otherwise "cpu".

    Returns:
        A mesh whose dims are named for the fields.

    Raises:
        GridError: The groups do not form a mesh. ``DeviceMesh.from_group`` does not check that.
        TypeError: ``pg_collection`` is not one grid's collection, or ``axes`` has no order.

    Example:
        ```python
        from pgcollection import build_process_group_collection, to_device_mesh

        groups, _ = build_process_group_collection(tensor_model_parallel_size=2)
        assert to_device_mesh(groups, ("dp", "tp")).mesh.tolist() == [[0, 1], [2, 3]]
        ```
    """
    check_is_collection(pg_collection, "to_device_mesh")
    if isinstance(axes, Set):
        raise TypeError("axes must be a tuple or list: the order of a set differs between ranks.")
    view, faults = view_of(pg_collection)
    if axes is None:
        axes = [axis for axis in _DENSE_AXES if view.groups.get(axis)]
        axes = [axis for axis in axes if axis != "gtp_remat" or view.size(axis) > 1]
    groups = require_process_groups(pg_collection, axes, owner="to_device_mesh")
    faults += [f"{axis} is not a group" for axis in axes if not view.groups.get(axis)]
    unused = [name for name, ranks in view.groups.items() if not ranks]
    if "expt_dp" not in axes:  # A dense model's may be the one rank of ensure_expt_dp.
        unused.append("expt_dp")
    faults += group_faults(pg_collection, view.without(unused))
    if faults or not axes:
        raise GridError(f"The groups do not form a mesh: {'; '.join(faults) or 'there are none'}.")
    return DeviceMesh.from_group(
        list(groups) if len(groups) > 1 else groups[0],
        device_type or ("cuda" if c10d.is_nccl(groups[0]) else "cpu"),
        mesh=_ranks_of_mesh(view, axes),
        mesh_dim_names=tuple(axes),
    )


def _ranks_of_mesh(view: RankGroups, axes: Sequence[str]) -> torch.Tensor:
    """In a strided grid, steps along different axes add up; so one rank's groups give them all."""
    ranks = torch.tensor(view.rank, dtype=torch.int, device="cpu")
    for axis in axes:
        members = torch.tensor(view.groups[axis], dtype=torch.int, device="cpu")
        ranks = ranks[..., None] + (members - view.rank)
    in_the_job = {rank for rank in ranks.flatten().tolist() if 0 <= rank < dist.get_world_size()}
    if len(in_the_job) < ranks.numel() or len(set(axes)) < len(axes):
        raise GridError(
            f"The groups do not form a mesh: {', '.join(map(view.show, axes))} do not span "
            f"{ranks.numel()} distinct ranks at regular strides. Choose independent axes, such as "
            "('dp', 'tp') or ('expt_dp', 'ep')."
        )
    return ranks


def from_device_mesh(mesh: DeviceMesh) -> ProcessGroupCollection:
    """Make a collection of a mesh's own groups. It does not communicate.

    Args:
        mesh: A mesh whose dims are named for fields, such as "dp" and "tp".

    Returns:
        A collection with those fields. It also has ``dp_cp`` if the mesh has ``dp`` and rules out
        context parallelism. The other fields stay unset.

    Raises:
        GridError: A dim is not named for a field, or its group is not this rank's row of the mesh.

    Example:
        ```python
        from pgcollection import from_device_mesh
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        assert from_device_mesh(mesh).tp.size() == 2
        ```
    """
    known = set(release.collection_fields()) - {"hcp", "dynamic_cp", "dynamic_tp_cp"}
    if not mesh.mesh_dim_names:
        raise GridError("The mesh has no mesh_dim_names. Name its dims for fields, such as 'tp'.")
    place = mesh.get_coordinate()
    if place is None:
        raise GridError(f"Rank {dist.get_rank()} is not in the mesh, so it has none of its groups.")
    fields = {}
    for dim, name in enumerate(mesh.mesh_dim_names):
        if name not in known:
            raise GridError(f"The mesh dim {name!r} is not a field. {suggest(name, known)}")
        fields[name] = mesh.get_group(dim)
        row = mesh.mesh.movedim(dim, -1)[(*place[:dim], *place[dim + 1 :])].tolist()
        if (ranks := dist.get_process_group_ranks(fields[name])) != row:
            raise GridError(
                f"The groups do not form the mesh: its {name} group has {name_ranks(ranks)}, but "
                f"this rank's row along {name} is {row}. Are two groups swapped?"
            )
    # A mesh with no cp dim may be a slice of one that has it, unless it fills the job.
    dense_ranks = math.prod(fields[axis].size() for axis in _DENSE_AXES if axis in fields)
    has_no_cp = fields["cp"].size() == 1 if "cp" in fields else dense_ranks == dist.get_world_size()
    if "dp" in fields and has_no_cp:
        fields.setdefault("dp_cp", fields["dp"])
    return release.collection_class()(**fields)

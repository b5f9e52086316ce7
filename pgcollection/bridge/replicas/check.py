"""`check_replicas`: compare digests by collectives, and explain a fault through the store.

Each rank fills one short row: which sets of replicas it is in, and a digest of its tensors for
each. All ranks gather the rows of the whole grid, so all see the same faults.
"""

from __future__ import annotations

import collections
import hashlib
import marshal
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from pgcollection.bridge.replicas import report
from pgcollection.bridge.replicas.checksum import checksums
from pgcollection.bridge.replicas.report import Checksums
from pgcollection.compat.megatron.parameters import LocalTensor, local_tensors
from pgcollection.compat.torch import c10d
from pgcollection.grid.consistency import RankGroups
from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import name_ranks
from pgcollection.groups.extras import each_group
from pgcollection.groups.require import check_is_collection, require_process_groups
from pgcollection.groups.validate import is_outside_the_grid, view_of

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

#: The groups across which tensors are compared.
_FIELDS = ("dp_cp", "gtp_remat", "tp", "expt_dp", "expt_tp", "embd")


def check_replicas(
    model: torch.nn.Module | Sequence[torch.nn.Module], pg_collection: ProcessGroupCollection
) -> None:
    """Check that each parameter and persistent buffer is the same wherever it should be.

    Every rank of the grid must call it, between two steps. It compares checksums across ``dp_cp``,
    across ``expt_dp`` for experts, across ``tp`` for what is not sharded, and across ``embd`` for
    tied weights. It also refuses tensor-parallel shards that are equal though not constant, which
    comes of seeding from the wrong grid.

    Args:
        model: A Megatron model, wrapped or not, or the list of its chunks. A rank outside the
            grid may pass None.
        pg_collection: The model's groups, with at least ``tp``, ``pp`` and ``dp_cp``.

    Raises:
        GridError: On every rank of the grid, with the tensors, the group and the ranks in the
            minority. Also if a rank cannot read its tensors.
        ValueError: The collection lacks one of the three fields.
        TypeError: ``pg_collection`` is not one grid's collection.

    Example:
        ```python
        from pgcollection import check_replicas, initialize_model_parallel
        from tiny_gpt import Trainer

        groups = initialize_model_parallel(tensor_model_parallel_size=2)
        trainer = Trainer()
        trainer.step()
        check_replicas(trainer.model, groups)
        ```
    """
    check_is_collection(pg_collection, "check_replicas")
    if is_outside_the_grid(pg_collection) or c10d.is_fake():
        return
    view = _checked_view(pg_collection)
    fields = {name: c10d.registered(group) for name, group in each_group(vars(pg_collection))}
    try:
        tensors, error = list(local_tensors(model)), ""
        if not view.knows("ep", "expt_tp") and any(each.is_expert for each in tensors):
            raise ValueError("the model has experts, so the collection needs ep and expt_tp")
        sums = _checksums(tensors)
    except Exception as own:  # The other ranks are on their way to the collectives below.
        tensors, sums, error = [], {}, str(own) or repr(own)

    compared = _compared(tensors, sums)
    twins: list[str] = []
    for field in ("tp", "expt_tp"):
        if view.size(field) > 1:
            twins += _equal_shards(field, fields[field], tensors, sums)
    row = [view.rank, bool(error or twins)]
    for field in _FIELDS:
        row += [_replica_set(field, view, compared[field]), _digest(compared[field])]
    rows = _gather(row, [fields[axis] for axis in _spanning_axes(view)])

    ranks, has_found, *columns = rows.T.tolist()
    found: list[report.Mismatch] = []
    for field, replica_sets, digests in zip(_FIELDS, columns[::2], columns[1::2], strict=True):
        found += report.mismatches(field, ranks, replica_sets, digests)
    if found or any(has_found):
        report.raise_together(sorted(set(ranks)), found, compared, error, twins)


def _checked_view(pg_collection: ProcessGroupCollection) -> RankGroups:
    *_, dp_cp = require_process_groups(pg_collection, ("tp", "pp", "dp_cp"), owner="check_replicas")
    view, faults = view_of(pg_collection)
    if dp_cp is None and dist.get_world_size() > 1:
        faults.append("dp_cp is None")
    if faults:
        raise GridError(f"check_replicas cannot use this collection: {'; '.join(faults)}.")
    return view


def _checksums(tensors: list[LocalTensor]) -> Checksums:
    plain = {each.name: each.tensor for each in tensors if not each.is_quantized}
    sums = dict(zip(plain, checksums(list(plain.values())), strict=True))
    for each in tensors:
        if each.is_quantized:  # One at a time, since each takes up memory once it is expanded.
            (sums[each.name],) = checksums([each.tensor.dequantize()])
    return sums


def _compared(tensors: list[LocalTensor], sums: Checksums) -> dict[str, Checksums]:
    """For each field, the checksums that must be the same across it."""
    compared: dict[str, Checksums] = {field: {} for field in _FIELDS}
    for each in tensors:
        checksum = sums[each.name]
        compared["expt_dp" if each.is_expert else "dp_cp"][each.name] = checksum
        if not each.is_tp_shard:
            compared["expt_tp" if each.is_expert else "tp"][each.name] = checksum
        if not each.is_gtp_shard and not each.is_expert:
            compared["gtp_remat"][each.name] = checksum
        if each.tied_as is not None:
            # Two chunks of one rank can each hold a copy. If those differ, so will this value.
            earlier = compared["embd"].get(each.tied_as, checksum)
            same = earlier == checksum
            compared["embd"][each.tied_as] = checksum if same else _digest([earlier, checksum])
    return compared


def _replica_set(field: str, view: RankGroups, compared: Checksums) -> int:
    """A number that is the same on just those ranks which should hold the same, or else 0.

    It comes from this rank's place in the grid, and not from ``expt_dp`` or ``embd`` themselves,
    since a wrong group there is the very reason why copies drift apart.
    """
    if field == "embd":
        return 1 + min(view.members("pp")) if compared else 0
    if field == "dp_cp":
        return _digest([view.position(axis) for axis in ("pp", "tp", "gtp_remat")])
    if field == "expt_dp":
        return _digest([view.position(axis) for axis in ("pp", "ep", "expt_tp", "expt_gtp_remat")])
    return 1 + min(view.members(field))


def _digest(value: list[int] | Checksums) -> int:
    data = marshal.dumps(value, 2)  # Later formats depend on which objects are shared.
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def _equal_shards(
    field: str, group: Any, tensors: list[LocalTensor], sums: Checksums
) -> Iterator[str]:
    """Vectors are left out, for they often start from a formula and not from the seed."""
    matrices = {}
    for each in tensors:
        if each.is_tp_shard and each.is_expert == (field == "expt_tp") and each.tensor.ndim > 1:
            matrices[each.name] = each.tensor
    everyones = [{name: sums[name] for name in matrices}] * group.size()
    dist.all_gather_object(everyones, everyones[0], group=group)
    held = dict(zip(dist.get_process_group_ranks(group), everyones, strict=True))
    by_ranks = collections.defaultdict(list)
    for name, tensor in matrices.items():
        twins = [rank for rank in held if held[rank].get(name) == sums[name]]
        # Zeros have the checksum 0, which spares them a wait for the GPU.
        if len(twins) > 1 and sums[name] and (tensor != tensor[(0,) * tensor.ndim]).any():
            by_ranks[name_ranks(twins)].append(name)
    for twin_ranks, names in by_ranks.items():
        yield (
            f"across {field}, {twin_ranks} hold equal shards of {report.list_names(names)}, as "
            "when a model is seeded from another grid's ranks. Call "
            "model_parallel_cuda_manual_seed inside use_process_groups, or pass it the ranks"
        )


def _spanning_axes(view: RankGroups) -> list[str]:
    """Groups that together reach every rank of the grid, also if ``dp_cp`` is too small."""
    beyond_dp_cp = view.members("dp_cp") | view.members("gtp_remat")
    left_out = [axis for axis in ("cp", "dp") if not view.members(axis) <= beyond_dp_cp]
    return [axis for axis in ("tp", "gtp_remat", "dp_cp", *left_out, "pp") if view.size(axis) > 1]


def _gather(row: list[int], groups: list[Any]) -> torch.Tensor:
    rows = torch.tensor([row], dtype=torch.int64, device="cpu")
    for group in groups:
        own = rows.cuda() if c10d.is_nccl(group) else rows.cpu()
        rows = own.new_empty(group.size() * len(own), len(row))
        dist.all_gather(list(rows.chunk(group.size())), own, group=group)
    return rows

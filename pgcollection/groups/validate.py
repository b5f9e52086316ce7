"""Find, with no communication, the collections that give wrong numbers in silence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch.distributed as dist

from pgcollection.accessors import FIELDS
from pgcollection.compat.megatron import known_faults, release
from pgcollection.compat.torch import c10d
from pgcollection.grid import consistency
from pgcollection.grid.consistency import RankGroups
from pgcollection.grid.errors import GridError
from pgcollection.grid.table import field_of_description
from pgcollection.groups.create import require_distributed
from pgcollection.groups.extras import each_group
from pgcollection.groups.model_faults import check_model
from pgcollection.groups.require import check_is_collection
from pgcollection.groups.state import models_are_watched

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.transformer_config import TransformerConfig

_CONFIG_SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "expt_tp": "expert_tensor_parallel_size",
    "gtp_remat": "gtp_weight_remat_size",
    "expt_gtp_remat": "expert_gtp_weight_remat_size",
}
# Megatron hands these to torch as they are, and torch reads None as the whole job.
_NEVER_NONE = ("mp", "dp", "dp_cp")
# Megatron invites a model without experts to set these to None.
_EXPERT_FIELDS = tuple(name for name in FIELDS if "expt" in name or name.startswith("tp_ep"))


def validate_process_groups(
    pg_collection: ProcessGroupCollection, config: TransformerConfig | None = None
) -> None:
    """Check this rank's groups against each other, and against the model's config.

    The call does not communicate, so a rank may make it alone.

    Args:
        pg_collection: The groups to check, such as those of a hand-made collection.
        config: The model's ``TransformerConfig``. Its sizes must be the groups'. It also
            gets the checks that `patch_megatron` makes when a model is built. Outside the patch and
            any block, what those would correct is refused, and so is FP8 on another grid than
            the global one.

    Raises:
        GridError: One error that lists every fault.
        TypeError: ``pg_collection`` is not one grid's collection, or ``config`` holds no size.

    Example:
        ```python
        from megatron.core.transformer import TransformerConfig
        from pgcollection import build_process_group_collection, validate_process_groups

        groups, _ = build_process_group_collection(tensor_model_parallel_size=2)
        config = TransformerConfig(
            num_layers=2, hidden_size=8, num_attention_heads=2, tensor_model_parallel_size=2
        )
        validate_process_groups(groups, config)
        ```
    """
    check_is_collection(pg_collection, "validate_process_groups")
    if config is not None and not any(hasattr(config, name) for name in _CONFIG_SIZES.values()):
        raise TypeError(
            f"validate_process_groups takes a TransformerConfig or None as its config, but got "
            f"{type(config).__name__}, which has no attribute such as {_CONFIG_SIZES['tp']}."
        )
    require_distributed()
    fields = vars(pg_collection)
    if is_outside_the_grid(pg_collection):
        return
    view, faults = view_of(pg_collection)
    has_experts = view.size("ep") > 1 or bool(getattr(config, "num_moe_experts", None))
    if not has_experts:
        view = _without_placeholders(view, config)
    faults += swaps(fields, view)
    faults += consistency.faults(view)
    faults += _missing(fields, view, has_experts)
    faults += _config_faults(view, config)
    if faults:
        raise GridError(
            f"The process groups of rank {view.rank} would give wrong results:{_listed(faults)}\n"
            "Correct these fields, or get the collection from build_process_group_collection."
        )
    if not models_are_watched() and (faults := list(known_faults.faults_of(config))):
        raise GridError(f"This config would give wrong results:{_listed(faults)}")
    check_model(fields, config)


def _listed(faults: list[str]) -> str:
    return "".join(f"\n  - {fault}" for fault in faults)


def is_outside_the_grid(pg_collection: ProcessGroupCollection) -> bool:
    """Whether this is what the builder gives a rank that is not in the grid: all set, no group."""
    fields = getattr(pg_collection, "__dict__", {})
    return fields.keys() >= {*release.collection_fields()} and not any(each_group(fields))


def view_of(pg_collection: ProcessGroupCollection) -> tuple[RankGroups, list[str]]:
    """The ranks of every sound field, and what is wrong with the others."""
    fields = {name: value for name, value in vars(pg_collection).items() if name in FIELDS}
    groups: dict[str, list[int] | None] = {n: None for n, value in fields.items() if value is None}
    rank, faults = dist.get_rank(), []
    for name, group in each_group(fields):
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            faults.append(f"{name} lacks this rank: it is torch's non-member sentinel")
        elif not isinstance(group, dist.ProcessGroup):
            faults.append(f"{name} is not a process group but {type(group).__name__}")
        elif not c10d.is_alive(group):
            faults.append(f"{name} has been destroyed")
        elif rank not in (ranks := c10d.ranks_of(group)):
            faults.append(f"{name} lacks this rank")
        else:
            groups[name] = ranks
    return RankGroups(rank, groups), faults


def swaps(fields: Mapping[str, object], view: RankGroups) -> Iterator[str]:
    """Pairs of fields that each hold the group made for the other, by its description."""
    made_for = {
        name: field_of_description((c10d.registered(group) or group).group_desc)
        for name, group in each_group(fields)
        if view.groups.get(name)
    }
    for name, other in made_for.items():
        if other and name < other and made_for.get(other) == name:  # noqa: SIM102
            if view.members(name) != view.members(other):
                yield f"{view.show(name)} and {view.show(other)} are swapped"


def _without_placeholders(view: RankGroups, config: object) -> RankGroups:
    """A model without experts may have None in their fields, and `ensure_expt_dp`'s one rank."""
    needed = {n: g for n, g in view.groups.items() if g or n not in _EXPERT_FIELDS}
    is_dense = hasattr(config, "num_moe_experts") or not has_expert_groups(view)
    if is_dense and view.size("expt_dp") == 1:
        needed.pop("expt_dp", None)
    return RankGroups(view.rank, needed)


def has_expert_groups(view: RankGroups) -> bool:
    return any(view.groups.get(name) for name in ("ep", "tp_ep"))


def _missing(fields: Mapping[str, object], view: RankGroups, has_experts: bool) -> Iterator[str]:
    if dist.get_world_size() == 1:
        return
    for name in (*_NEVER_NONE, *(["tp_ep_pp"] if has_experts else [])):
        if name in fields and fields[name] is None:
            yield f"{name} is None, which torch reads as the whole job"
    if view.groups.get("dp") and "dp_cp" not in fields:
        yield "dp is set but dp_cp is not, so token counts would be summed over the whole job"
    replicated = has_experts and consistency.expert_replication(view)
    if replicated and "expt_dp" not in fields:
        yield f"expt_dp is not set, but {replicated}"


def _config_faults(view: RankGroups, config: object) -> Iterator[str]:
    for field, attribute in _CONFIG_SIZES.items():
        size = getattr(config, attribute, None)
        if size is not None and field in view.groups and size != view.size(field):
            yield f"the config has {attribute}={size}, but the collection has {view.show(field)}"
    wanted = list(getattr(config, "hierarchical_context_parallel_sizes", None) or ())
    levels = [view.size(name) for name in view.groups if name.startswith("hcp[")]
    if wanted and wanted != levels and (levels or "hcp" in view.groups):
        yield f"the config has hierarchical_context_parallel_sizes={wanted}, but hcp has {levels}"

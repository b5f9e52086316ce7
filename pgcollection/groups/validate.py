"""Find, with no communication, the collections that give wrong numbers in silence."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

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
# The groups over which a plain optimizer sums the gradient norm, each with the axes that it spans.
_NORM_AXES = {"mp": ("tp", "gtp_remat", "pp"), "tp_ep_pp": ("expt_tp", "ep", "pp")}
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
    if is_outside_the_grid(pg_collection):
        return
    view, faults = view_of(pg_collection)
    has_experts = view.size("ep") > 1 or bool(getattr(config, "num_moe_experts", None))
    if not has_experts:  # Their fields may then hold None, and `ensure_expt_dp`'s one rank.
        view = view.without(name for name in _EXPERT_FIELDS if not view.groups.get(name))
        is_dense = hasattr(config, "num_moe_experts") or not has_expert_groups(view)
        if is_dense and view.size("expt_dp") == 1:
            view = view.without(["expt_dp"])
    faults += group_faults(pg_collection, view)
    faults += _missing(view, has_experts)
    _refuse([*faults, *_config_faults(view, config)])
    known = [] if models_are_watched() else known_faults.faults_of(config)
    check_model(vars(pg_collection), config, known)


def validate_for_training(
    fields: Mapping[str, Any], model_chunks: Sequence[Any], optimizer_config: object
) -> None:
    """What is checked unasked: only the faults that are sure to spoil the gradients or their norm.

    It passes over the fields that this optimizer does not use, and over those that are not set,
    which Megatron refuses or takes from elsewhere.
    """
    pg_collection: Any = types.SimpleNamespace(**fields)
    if is_outside_the_grid(pg_collection):
        return
    view, _ = view_of(pg_collection)
    configs = [getattr(chunk, "config", None) for chunk in model_chunks]
    parameters = (parameter for chunk in model_chunks for parameter in chunk.parameters())
    if not any(getattr(config, "num_moe_experts", None) for config in configs):
        view = view.without([*_EXPERT_FIELDS, "ep"])
    elif all(getattr(parameter, "allreduce", True) for parameter in parameters):
        # These experts are reduced with the dense layers, so None does no harm.
        view = view.without(name for name in _EXPERT_FIELDS if not view.groups.get(name))
    is_sharded = getattr(optimizer_config, "use_distributed_optimizer", False)
    view = view.without(_NORM_AXES if is_sharded else ["intra_dist_opt"])
    empty = [name for name, ranks in view.groups.items() if not ranks and name != "expt_dp"]
    faults = list(consistency.faults(view.without(empty)))
    for name, axes in _NORM_AXES.items():
        if name in empty and view.size(*axes) < dist.get_world_size():
            faults.append(f"{name} is None, which torch reads as the whole job")
    if any(getattr(config, "calculate_per_token_loss", False) for config in configs):
        faults += _missing(view.without(empty), has_experts=False)
    _refuse(faults)


def _refuse(faults: list[str]) -> None:
    if faults:
        headline = f"The process groups of rank {dist.get_rank()} would give wrong results:"
        remedy = "Correct these fields, or get the collection from build_process_group_collection."
        raise GridError("\n  - ".join([headline, *faults]) + f"\n{remedy}")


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


def group_faults(pg_collection: ProcessGroupCollection, view: RankGroups) -> Iterator[str]:
    """Pairs of fields that each hold the group made for the other, and then the broken rules."""
    made_for = {}
    for name, group in each_group(vars(pg_collection)):
        if view.groups.get(name):
            made_for[name] = field_of_description((c10d.registered(group) or group).group_desc)
    for name, other in made_for.items():
        is_pair = other and name < other and made_for.get(other) == name
        if other and is_pair and view.members(name) != view.members(other):
            yield f"{view.show(name)} and {view.show(other)} are swapped"
    yield from consistency.faults(view)


def has_expert_groups(view: RankGroups) -> bool:
    return any(view.groups.get(name) for name in ("ep", "tp_ep"))


def _missing(view: RankGroups, has_experts: bool) -> Iterator[str]:
    if dist.get_world_size() == 1:
        return
    for name in (*_NEVER_NONE, *(["tp_ep_pp"] if has_experts else [])):
        if name in view.groups and view.groups[name] is None:
            yield f"{name} is None, which torch reads as the whole job"
    if view.groups.get("dp") and "dp_cp" not in view.groups:
        yield "dp is set but dp_cp is not, so token counts would be summed over the whole job"
    replicated = has_experts and consistency.expert_replication(view)
    if replicated and "expt_dp" not in view.groups:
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

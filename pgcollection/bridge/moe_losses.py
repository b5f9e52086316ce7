"""Reduce the MoE auxiliary losses after the pipeline stages have agreed on what there is.

Megatron's tracker holds a dict for each loss before 0.18, and a dataclass with the like since.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from pgcollection.compat.patches import Feature

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_MOE = "megatron.core.transformer.moe"
_FEATURE = Feature("reduce_moe_losses")
_TRACKER = _FEATURE.needs(f"{_MOE}.moe_logging:get_moe_metrics_tracker", releases=">=0.18")
_SYNC = _FEATURE.needs(f"{_MOE}.moe_logging:MoEMetricsTracker._sync_metrics", releases=">=0.18")
_OLD_TRACKER = _FEATURE.needs(f"{_MOE}.moe_utils:_MOE_LAYER_WISE_LOGGING_TRACKER", releases="<0.18")
OLD_REDUCTION = f"{_MOE}.moe_utils:reduce_aux_losses_tracker_across_ranks"
_OLD_SYNC = _FEATURE.needs(OLD_REDUCTION, releases="<0.18")


class _Offer(NamedTuple):
    """A tracked loss as another stage can make it."""

    length: int
    #: For each of its groups, the collection's field that holds it.
    fields: dict[str, str]
    kind: type
    dtype: torch.dtype
    device: str
    flags: dict[str, bool]


def reduce_moe_losses(
    pg_collection: ProcessGroupCollection, names: Iterable[str] | None = None
) -> dict[str, torch.Tensor]:
    """Reduce Megatron's MoE loss tracker in place. Every rank of the grid must call it.

    The stages first agree on the names and the lengths, so a stage with no MoE layer, or with no
    room for the MTP layers, joins in with zeros. Where Megatron's own reduction works, the values
    equal its.

    Args:
        pg_collection: The model's groups, with ``pp`` and ``dp`` set.
        names: The losses to reduce. The default is all that any stage tracks.

    Returns:
        Each loss by name, with one value for each layer of the whole model.

    Raises:
        ValueError: The collection lacks ``pp`` or ``dp``.
        TypeError: ``names`` is a bare string.

    Example:
        ```python
        from pgcollection import initialize_model_parallel, reduce_moe_losses
        from tiny_gpt import Trainer

        groups = initialize_model_parallel(pipeline_model_parallel_size=2)
        Trainer(num_moe_experts=2).step()
        assert len(reduce_moe_losses(groups)["load_balancing_loss"]) == 2
        ```
    """
    fields = vars(pg_collection) if hasattr(pg_collection, "__dict__") else {}
    # Torch would take a missing group for the whole job.
    if missing := [name for name in ("pp", "dp") if fields.get(name) is None]:
        raise ValueError(
            f"reduce_moe_losses needs a ProcessGroupCollection with {' and '.join(missing)} set"
        )
    if isinstance(names, str):
        raise TypeError(f"names must be a list of names: pass [{names!r}]")
    agreed = agree_on_losses(fields, names)
    if has_old_tracker():
        _OLD_SYNC.get()(agreed, pg_collection)
    else:
        # Without this field Megatron would take the replicas from the global grid.
        replicas = fields.get("dp_cp_gtp_remat") or fields["dp"]
        groups = SimpleNamespace(pp=fields["pp"], dp=fields["dp"], dp_cp_gtp_remat=replicas)
        _SYNC.get()(_TRACKER.get()(), agreed, groups)
    return {name: _contents(_tracked()[name])["values"] for name in agreed}


def has_old_tracker() -> bool:
    return not _TRACKER.exists()


def agree_on_losses(fields: Mapping[str, Any], names: Iterable[str] | None) -> list[str]:
    """Give each stage every wanted loss at its full length. Returns their names, in one order."""
    tracked = _tracked()
    offers = {name: _offer(loss, fields) for name, loss in tracked.items()}
    stages = [(list(tracked if names is None else names), offers)] * fields["pp"].size()
    if len(stages) > 1:
        dist.all_gather_object(stages, stages[0], group=fields["pp"])
    agreed = []
    for name in sorted({name for wanted, _ in stages for name in wanted}):
        if offered := [its_offers[name] for _, its_offers in stages if name in its_offers]:
            fullest = max(offered, key=lambda offer: (offer.length, len(offer.fields)))
            if name not in offers or offers[name].length < fullest.length:
                tracked[name] = _grown(_contents(tracked.get(name, {})), fullest, fields)
            agreed.append(name)
    return agreed


def _tracked() -> dict[str, Any]:
    losses: dict[str, Any] = _OLD_TRACKER.get() if has_old_tracker() else _TRACKER.get()().metrics
    return losses


def _contents(loss: Any) -> dict[str, Any]:
    return loss if isinstance(loss, dict) else vars(loss)


def _offer(loss: object, fields: Mapping[str, Any]) -> _Offer:
    contents = _contents(loss)
    field_of = {
        id(group): name for name, group in fields.items() if isinstance(group, dist.ProcessGroup)
    }
    groups = {key: field_of[id(value)] for key, value in contents.items() if id(value) in field_of}
    flags = {key: value for key, value in contents.items() if isinstance(value, bool)}
    values = contents["values"]
    return _Offer(len(values), groups, type(loss), values.dtype, values.device.type, flags)


def _grown(own: dict[str, Any], offer: _Offer, fields: Mapping[str, Any]) -> object:
    values = torch.zeros(offer.length, dtype=offer.dtype, device=offer.device)
    if own:
        values[: len(own["values"])] = own["values"]
    if not own.get("reduce_group") and not own.get("avg_group"):
        # Reduce as the stages with MoE layers do, so that this one ends with their values.
        own = offer.flags | {key: fields.get(field) for key, field in offer.fields.items()}
    return offer.kind(**own | {"values": values})

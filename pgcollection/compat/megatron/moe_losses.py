"""Megatron's tracker of MoE losses: a dict of dicts before 0.18, an object since."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron import release
from pgcollection.compat.patches import Feature

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_MOE = "megatron.core.transformer.moe"
_FEATURE = Feature("reduce_moe_losses")
_TRACKER = _FEATURE.needs(f"{_MOE}.moe_logging:get_moe_metrics_tracker", releases=">=0.18")
_ENTRY = _FEATURE.needs(f"{_MOE}.moe_logging:MetricEntry", releases=">=0.18")
_OLD_TRACKER = _FEATURE.needs(
    f"{_MOE}.moe_utils:get_moe_layer_wise_logging_tracker", releases="<0.18"
)
_OLD_REDUCTION = _FEATURE.needs(
    f"{_MOE}.moe_utils:reduce_aux_losses_tracker_across_ranks", releases="<0.18"
)


@dataclass
class TrackedLoss:
    values: torch.Tensor
    reduce_group: dist.ProcessGroup | None = None
    avg_group: dist.ProcessGroup | None = None
    dp_average: bool = False


def tracked_losses() -> dict[str, TrackedLoss]:
    if _TRACKER.exists():
        return {
            name: TrackedLoss(e.values, e.reduce_group, e.avg_group, e.needs_dp_avg)
            for name, e in _TRACKER.get()().metrics.items()
        }
    return {
        name: TrackedLoss(
            e["values"],
            e.get("reduce_group"),
            e.get("avg_group"),
            e.get("reduce_group") is not None and not e.get("reduce_group_has_dp", False),
        )
        for name, e in _OLD_TRACKER.get()().items()
    }


def track(name: str, loss: TrackedLoss) -> None:
    groups = {"reduce_group": loss.reduce_group, "avg_group": loss.avg_group}
    if _TRACKER.exists():
        entry = _ENTRY.get()(loss.values, **groups, needs_dp_avg=loss.dp_average)
        _TRACKER.get()().metrics[name] = entry
    else:
        has_dp = loss.reduce_group is not None and not loss.dp_average
        _OLD_TRACKER.get()()[name] = {
            "values": loss.values,
            **groups,
            "reduce_group_has_dp": has_dp,
        }


def averaging_steps(
    loss: TrackedLoss, pg_collection: ProcessGroupCollection
) -> list[dist.ProcessGroup]:
    """The groups that this release averages over, in its order: the last bits depend on it."""
    fields = vars(pg_collection)
    replicas = [fields.get("dp_cp_gtp_remat") or fields["dp"]] if loss.dp_average else []
    own = [] if loss.avg_group is None else [loss.avg_group]
    return own + replicas if _TRACKER.exists() else replicas + own


def safe_loss_reduction(
    reduce: Callable[[ProcessGroupCollection, Sequence[str] | None], object],
) -> AbstractContextManager[None]:
    """Have `reduce(pg_collection, names)` serve the old tracker, whose stages may disagree."""

    def handler(
        _: object,
        track_names: Sequence[str] | None = None,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        reduce(_global_groups() if pg_collection is None else pg_collection, track_names)

    return nullcontext() if _TRACKER.exists() else _OLD_REDUCTION.intercept(handler)


def _global_groups() -> SimpleNamespace:
    """Through the accessors that stock calls, which raise if there is no grid."""
    state = release.module("parallel_state")
    pp, dp = state.get_pipeline_model_parallel_group(), state.get_data_parallel_group()
    fields = megatron_globals.known_fields()
    return SimpleNamespace(pp=pp, dp=dp, tp_cp=fields["tp_cp"], tp_dp_cp=fields["tp_dp_cp"])

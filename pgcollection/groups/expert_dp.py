"""Give a collection the ``expt_dp`` that Megatron's DDP insists on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from pgcollection.grid.consistency import expert_replication
from pgcollection.grid.errors import GridError
from pgcollection.grid.partition import AxisLayout
from pgcollection.grid.schedule import Step
from pgcollection.groups.create import create, require_distributed
from pgcollection.groups.require import check_is_collection
from pgcollection.groups.validate import has_expert_groups, is_outside_the_grid, view_of
from pgcollection.ranks.agreement import Peers

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection


def ensure_expt_dp(pg_collection: ProcessGroupCollection) -> dist.ProcessGroup:
    """Give a collection the ``expt_dp`` that Megatron's DDP insists on, if it has none.

    Every rank of the job calls this, so that the ranks go on naming their groups alike.

    Args:
        pg_collection: The collection. A new group is stored in it.

    Returns:
        Its ``expt_dp``. Where that was unset or None, it is a new one-rank group. A rank outside a
        built grid gets None.

    Raises:
        GridError: On every rank, if the other fields show that several ranks hold the same
            experts. Their copies would drift apart.

    Example:
        ```python
        import torch.distributed as dist
        from megatron.core.process_groups_config import ProcessGroupCollection
        from pgcollection import ensure_expt_dp

        pg_collection = ProcessGroupCollection(dp_cp=dist.group.WORLD)
        assert ensure_expt_dp(pg_collection).size() == 1
        ```
    """
    return ensure(pg_collection, has_experts=None)


def ensure(pg_collection: ProcessGroupCollection, has_experts: bool | None) -> dist.ProcessGroup:
    """`ensure_expt_dp`, for a caller that may know whether the model has experts."""
    fields: Any = getattr(pg_collection, "__dict__", {})
    group: dist.ProcessGroup = fields.get("expt_dp")
    # The members of a built grid have the group and return here, so its outsiders must too.
    if isinstance(group, dist.ProcessGroup) or is_outside_the_grid(pg_collection):
        return group
    require_distributed()
    peers = Peers.of_job()
    try:
        check_is_collection(pg_collection, "ensure_expt_dp")
        view, _ = view_of(pg_collection)
        if has_experts is None:
            has_experts = has_expert_groups(view)
        if has_experts and (replicated := expert_replication(view)):
            raise GridError(
                "expt_dp is missing, and one-rank groups would let experts drift apart: "
                f"{replicated}. Set expt_dp to the ranks that hold the same experts (dp_cp, with "
                "no expert parallelism), or get the collection from build_process_group_collection."
            )
    except (GridError, TypeError) as error:
        raise peers.refuse(error)  # noqa: B904 (it sets the cause)
    singletons = AxisLayout(0, (("job", dist.get_world_size()),)).over("")
    step = Step("expt_dp", singletons, "EXPERT_DATA_PARALLEL_GROUP")
    group = create(peers, [step], {"call": "ensure_expt_dp"}, None)[step.name]
    pg_collection.expt_dp = group
    return group

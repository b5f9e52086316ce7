"""Megatron process groups as values.

Names load on first use, so importing this package imports neither torch nor Megatron.
"""

from typing import TYPE_CHECKING

from pgcollection.lazy import on_first_use

__version__ = "0.2.0"

__all__ = [
    "GridError",
    "GridPlan",
    "ProcessGroupFallbackWarning",
    "StandardGridExtras",
    "build_process_group_collection",
    "check_replicas",
    "connect_process_groups",
    "destroy_global_memory_buffer",
    "destroy_process_group_collection",
    "ensure_expt_dp",
    "from_device_mesh",
    "get_global_memory_buffer",
    "initialize_model_parallel",
    "patch_megatron",
    "plan_grid",
    "reduce_moe_losses",
    "require_process_groups",
    "resolve_process_groups",
    "to_device_mesh",
    "to_hyper_comm_grid",
    "use_process_groups",
    "validate_process_groups",
]

if TYPE_CHECKING:
    from pgcollection.bridge.initialize import initialize_model_parallel
    from pgcollection.bridge.moe_losses import reduce_moe_losses
    from pgcollection.bridge.patch import patch_megatron
    from pgcollection.bridge.replicas.check import check_replicas
    from pgcollection.bridge.use import use_process_groups
    from pgcollection.grid.errors import GridError
    from pgcollection.grid.plan import GridPlan, plan_grid
    from pgcollection.groups.buffer import destroy_global_memory_buffer, get_global_memory_buffer
    from pgcollection.groups.build import (
        build_process_group_collection,
        destroy_process_group_collection,
    )
    from pgcollection.groups.connect import connect_process_groups
    from pgcollection.groups.expert_dp import ensure_expt_dp
    from pgcollection.groups.extras import StandardGridExtras
    from pgcollection.groups.hyper_comm_grid import to_hyper_comm_grid
    from pgcollection.groups.mesh import from_device_mesh, to_device_mesh
    from pgcollection.groups.require import require_process_groups, resolve_process_groups
    from pgcollection.groups.validate import validate_process_groups
    from pgcollection.groups.warning import ProcessGroupFallbackWarning
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "initialize_model_parallel": "bridge.initialize",
            "reduce_moe_losses": "bridge.moe_losses",
            "patch_megatron": "bridge.patch",
            "check_replicas": "bridge.replicas.check",
            "use_process_groups": "bridge.use",
            "GridError": "grid.errors",
            "GridPlan": "grid.plan",
            "plan_grid": "grid.plan",
            "destroy_global_memory_buffer": "groups.buffer",
            "get_global_memory_buffer": "groups.buffer",
            "build_process_group_collection": "groups.build",
            "destroy_process_group_collection": "groups.build",
            "connect_process_groups": "groups.connect",
            "ensure_expt_dp": "groups.expert_dp",
            "StandardGridExtras": "groups.extras",
            "to_hyper_comm_grid": "groups.hyper_comm_grid",
            "from_device_mesh": "groups.mesh",
            "to_device_mesh": "groups.mesh",
            "require_process_groups": "groups.require",
            "resolve_process_groups": "groups.require",
            "validate_process_groups": "groups.validate",
            "ProcessGroupFallbackWarning": "groups.warning",
        },
    )

"""Megatron process groups as values.

Names load on first use, so importing this package imports neither torch nor Megatron.
"""

from typing import TYPE_CHECKING

from pgcollection.lazy import on_first_use

__version__ = "0.3.0"

if TYPE_CHECKING:
    from pgcollection.bridge.initialize import (
        initialize_model_parallel as initialize_model_parallel,
    )
    from pgcollection.bridge.moe_losses import reduce_moe_losses as reduce_moe_losses
    from pgcollection.bridge.patch import patch_megatron as patch_megatron
    from pgcollection.bridge.replicas.check import check_replicas as check_replicas
    from pgcollection.bridge.use import use_process_groups as use_process_groups
    from pgcollection.grid.errors import GridError as GridError
    from pgcollection.grid.plan import GridPlan as GridPlan
    from pgcollection.grid.plan import plan_grid as plan_grid
    from pgcollection.groups.buffer import (
        destroy_global_memory_buffer as destroy_global_memory_buffer,
    )
    from pgcollection.groups.buffer import get_global_memory_buffer as get_global_memory_buffer
    from pgcollection.groups.build import (
        build_process_group_collection as build_process_group_collection,
    )
    from pgcollection.groups.build import (
        destroy_process_group_collection as destroy_process_group_collection,
    )
    from pgcollection.groups.connect import connect_process_groups as connect_process_groups
    from pgcollection.groups.expert_dp import ensure_expt_dp as ensure_expt_dp
    from pgcollection.groups.extras import StandardGridExtras as StandardGridExtras
    from pgcollection.groups.fallback import (
        ProcessGroupFallbackWarning as ProcessGroupFallbackWarning,
    )
    from pgcollection.groups.hyper_comm_grid import to_hyper_comm_grid as to_hyper_comm_grid
    from pgcollection.groups.mesh import from_device_mesh as from_device_mesh
    from pgcollection.groups.mesh import to_device_mesh as to_device_mesh
    from pgcollection.groups.require import require_process_groups as require_process_groups
    from pgcollection.groups.require import resolve_process_groups as resolve_process_groups
    from pgcollection.groups.validate import validate_process_groups as validate_process_groups
else:
    __getattr__, __dir__, __all__ = on_first_use(__name__)

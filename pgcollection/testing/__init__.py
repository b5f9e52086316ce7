"""Test support: real ranks, real Megatron on a CPU, and a guard against global reads.

Names load on first use, because pytest imports this package in every run to find the plugin.
"""

from typing import TYPE_CHECKING

from pgcollection.lazy import on_first_use

if TYPE_CHECKING:
    from pgcollection.groups.mirror import new_group_with_same_ranks as new_group_with_same_ranks
    from pgcollection.testing.cpu import megatron_on_cpu as megatron_on_cpu
    from pgcollection.testing.grids import build_test_pg_collection as build_test_pg_collection
    from pgcollection.testing.guard import (
        forbid_global_process_groups as forbid_global_process_groups,
    )
    from pgcollection.testing.launcher import run_on_ranks as run_on_ranks
    from pgcollection.testing.plugin import grid_pg_collection as grid_pg_collection
else:
    __getattr__, __dir__, __all__ = on_first_use(__name__)

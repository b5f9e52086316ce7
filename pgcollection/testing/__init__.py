"""Test support: real ranks, real Megatron on a CPU, and a guard against global reads.

Names load on first use, because pytest imports this package in every run to find the plugin.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pgcollection.groups.mirror import new_group_with_same_ranks
    from pgcollection.testing.cpu import megatron_on_cpu
    from pgcollection.testing.grids import build_test_pg_collection
    from pgcollection.testing.guard import forbid_global_process_groups
    from pgcollection.testing.launcher import run_on_ranks
    from pgcollection.testing.plugin import grid_pg_collection

__all__ = [
    "build_test_pg_collection",
    "forbid_global_process_groups",
    "grid_pg_collection",
    "megatron_on_cpu",
    "new_group_with_same_ranks",
    "run_on_ranks",
]

_HOMES = {
    "build_test_pg_collection": "pgcollection.testing.grids",
    "forbid_global_process_groups": "pgcollection.testing.guard",
    "grid_pg_collection": "pgcollection.testing.plugin",
    "megatron_on_cpu": "pgcollection.testing.cpu",
    "new_group_with_same_ranks": "pgcollection.groups.mirror",
    "run_on_ranks": "pgcollection.testing.launcher",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

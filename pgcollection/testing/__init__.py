"""Test support: real ranks, real Megatron on a CPU, and a guard against global reads.

Names load on first use, because pytest imports this package in every run to find the plugin.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pgcollection.testing.cpu import megatron_on_cpu
    from pgcollection.testing.launcher import run_on_ranks

__all__ = [
    "megatron_on_cpu",
    "run_on_ranks",
]

_HOMES = {
    "megatron_on_cpu": "pgcollection.testing.cpu",
    "run_on_ranks": "pgcollection.testing.launcher",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

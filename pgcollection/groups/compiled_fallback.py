"""The fallback of `resolve_process_groups`, in a form that ``torch.compile`` can trace."""

import torch
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection.compat.megatron.globals import global_of
from pgcollection.groups.fallback import fall_back


def trace_fallback(
    owner: str, names: tuple[str, ...], deprecated_in: str | None, removed_in: str | None
) -> ProcessGroupCollection:
    sources = _warn_and_locate(owner, names, deprecated_in, removed_in)
    if len(sources) < len(names):  # A graph break, for the few fields that are in no one global.
        return fall_back(owner, names, deprecated_in, removed_in)
    collection = ProcessGroupCollection()
    for index, name in enumerate(names):
        setattr(collection, name, getattr(parallel_state, sources[index]))
    return collection


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_and_locate(
    owner: str, names: tuple[str, ...], deprecated_in: str | None, removed_in: str | None
) -> tuple[str, ...]:
    """The globals that hold these fields. This runs as plain Python, each time torch compiles."""
    fall_back(owner, names, deprecated_in, removed_in)
    return tuple(filter(None, map(global_of, names)))

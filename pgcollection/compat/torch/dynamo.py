"""Keep ``torch.compile`` from serving one group with the code that it compiled for another."""

import importlib

import torch.distributed as dist

from pgcollection.compat.patches import Feature

_FEATURE = Feature("Compiled code on several grids")
_OPAQUE_TYPE = _FEATURE.needs("torch._library.opaque_object:get_opaque_obj_info", releases=">=2.13")
_RESET = _FEATURE.needs("torch._dynamo:reset_code_caches")


def guard_on_groups() -> None:
    """Have compiled code check which group it is given. Only the first call does anything.

    Recent torch folds ``group.size()`` and ``group.rank()`` into the graph, yet checks only the
    group's type before it runs that graph again. Earlier releases check its identity.
    """
    if not _OPAQUE_TYPE.exists():
        return
    importlib.import_module("torch.distributed.tensor")  # It registers ProcessGroup as such a type.
    registered = _OPAQUE_TYPE.get()(dist.ProcessGroup)
    if getattr(registered, "guard_fn", True) is not None:
        return
    registered.guard_fn = _guarded_values
    if _RESET.is_imported():
        _RESET.get()()  # What is compiled already has no such check.


def _guarded_values(group: dist.ProcessGroup) -> list[object]:
    # The name alone would not do: a job that initialises torch.distributed again reuses names.
    return [group.group_name, group.size(), group.rank()]

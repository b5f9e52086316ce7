"""Serve a job that asks for NCCL with Gloo."""

from typing import Any

import torch
import torch.distributed as dist

from pgcollection.compat.patches import Feature, Handler
from pgcollection.compat.torch import c10d

FEATURE = Feature("megatron_on_cpu")


@FEATURE.intercepts("torch.distributed:init_process_group")
def _init_process_group(
    proceed: Handler, backend: str | None = None, *args: Any, **kwargs: Any
) -> None:
    if backend is None or "nccl" in backend:
        backend, kwargs = "gloo", kwargs | {"device_id": None, "pg_options": None}
    proceed(backend, *args, **kwargs)


@FEATURE.intercepts("torch.distributed:new_group")
def _new_group(proceed: Handler, *args: Any, **kwargs: Any) -> Any:
    if "nccl" in (kwargs.get("backend") or "") and not c10d.is_fake():  # A preflight notes it.
        kwargs |= {"backend": "gloo", "pg_options": None}
    return proceed(*args, **kwargs)


@FEATURE.intercepts("torch.distributed:barrier")
def _barrier(proceed: Handler, *args: Any, **kwargs: Any) -> object:
    return proceed(*args, **kwargs | {"device_ids": None})


@FEATURE.intercepts("torch.distributed:all_gather")
def _all_gather(
    proceed: Handler, tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False
) -> Any:
    """Expert tensor parallelism gathers parts of unequal sizes. NCCL can; Gloo needs padding."""
    if len(tensor_list) != dist.get_world_size(group):
        return proceed(tensor_list, tensor, group, async_op)
    sizes = [part.numel() for part in tensor_list]
    _check_sizes(proceed, tensor.numel(), sizes, group)
    if len(set(sizes)) == 1 or c10d.is_fake():
        return proceed(tensor_list, tensor, group, async_op)
    own = torch.nn.functional.pad(tensor.detach().flatten(), (0, max(sizes) - tensor.numel()))
    padded = [torch.empty_like(own) for _ in sizes]
    work = proceed(padded, own, group, async_op)
    if work is not None:
        work.wait()
    for part, received in zip(tensor_list, padded, strict=True):
        part.detach().copy_(received[: part.numel()].view_as(part))
    return work


def _check_sizes(all_gather: Handler, sent: int, expected: list[int], group: Any) -> None:
    """Padding would pass for data. Even parts are checked too: a peer's list may be uneven."""
    own = torch.tensor([sent, *expected], device="cpu")
    rows = [torch.empty_like(own) for _ in expected]
    all_gather(rows, own, group)
    if c10d.is_fake():  # Nothing arrived. A preflight compares the sizes itself.
        return
    table = [row.tolist() for row in rows]
    all_sent = [row[0] for row in table]
    for member, row in enumerate(table):
        if row[1:] != all_sent:
            raise RuntimeError(
                f"all_gather: the group's members send {all_sent} elements, but its member "
                f"{member} expects {row[1:]}. On NCCL this hangs or gives wrong data."
            )

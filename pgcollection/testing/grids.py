"""Collections, and the job around them, for tests."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection.compat.torch.c10d import tell_world_its_ranks
from pgcollection.grid.arguments import integer
from pgcollection.grid.errors import GridError, suggest
from pgcollection.grid.plan import plan_grid
from pgcollection.groups.build import build_process_group_collection
from pgcollection.groups.create import destroy
from pgcollection.groups.extras import created_in, each_group

_ARGUMENTS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "expt_tp": "expert_tensor_parallel_size",
    "order": "order",
}


def build_test_pg_collection(
    *,
    tp: int = 1,
    pp: int = 1,
    cp: int = 1,
    ep: int = 1,
    expt_tp: int | None = None,
    order: str = "tp-cp-ep-dp-pp",
) -> ProcessGroupCollection:
    """Build a complete collection over the whole job, which shares no group with the globals.

    Every rank of the job must call it.

    Args:
        tp: The tensor-parallel size.
        pp: The pipeline-parallel size.
        cp: The context-parallel size.
        ep: The expert-parallel size.
        expt_tp: The experts' tensor-parallel size. The default is ``tp``.
        order: The order of the axes, as for ``initialize_model_parallel``.

    Returns:
        The collection. ``destroy_process_group_collection(pg_collection, None)`` frees it.

    Raises:
        GridError: On every rank, if the sizes do not fit the job or the ranks disagree.

    Example:
        ```python
        from pgcollection import destroy_process_group_collection
        from pgcollection.testing import build_test_pg_collection

        groups = build_test_pg_collection(tp=2, pp=2)
        assert groups.mp.size() == 4
        destroy_process_group_collection(groups, None)
        ```
    """
    arguments = _arguments(tp=tp, pp=pp, cp=cp, ep=ep, expt_tp=expt_tp, order=order)
    pg_collection, extras = build_process_group_collection(**arguments)
    # The caller never sees the extras, and so could not free their groups.
    kept = {group for _, group in each_group(vars(pg_collection))}
    destroy(group for group in created_in(extras) if group not in kept)
    return pg_collection


def _arguments(**sizes: Any) -> dict[str, Any]:
    return {_ARGUMENTS[name]: value for name, value in sizes.items()}


def misfit(given: Any) -> str | None:
    """Why this job's ranks cannot hold the grid, if so. A grid that no job could hold raises."""
    if not isinstance(given, Mapping):
        raise TypeError(f"grid_pg_collection takes a dict such as {{'tp': 2}}, not {given!r}.")
    for name in given.keys() - _ARGUMENTS.keys():
        raise TypeError(f"grid_pg_collection takes no {name!r}. {suggest(name, _ARGUMENTS)}")
    tp, pp, cp, ep = (integer(name, given.get(name, 1)) for name in ("tp", "pp", "cp", "ep"))
    least = pp * math.lcm(tp * cp, ep * integer("expt_tp", given.get("expt_tp") or tp))
    plan_grid(least, **_arguments(**given))
    ranks = int(os.environ["WORLD_SIZE"]) if is_launched() else 1
    if dist.is_initialized():
        ranks = dist.get_world_size()
    try:
        plan_grid(ranks, **_arguments(**given))
    except GridError:
        return (
            f"the grid {dict(given)} does not fit a world size of {ranks}: "
            f"run it with torchrun --nproc-per-node {least} -m pytest"
        )
    return None


def is_launched() -> bool:
    """Whether this process is one rank of a job, as under torchrun."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def end_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def init_world(store: dist.Store | None, backend: str | None = None) -> None:
    """The default is NCCL where there is a GPU, and otherwise Gloo."""
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    if not is_launched():
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    device = None
    if "nccl" in backend:
        # With a device bound, a group's communicator starts when the group is made. One that
        # started in a test, and waited for a failed rank, could not be aborted.
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
        # On an error, abort the communicator but let the process live, unlike torchrun's default.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, device_id=device
    )
    if device is not None:
        tell_world_its_ranks()

"""Megatron's checkpoints and optimizers, on a grid that covers a part of the job.

Megatron plans a save or a load over torch's default group, and has rank 0 write the metadata. It
also builds an optimizer together with every other rank. In a block with ``as_whole_job``, the grid
takes the place of the job for the length of such a call. That has to be asked for, because no rank
can tell whether the rest of the job is on its way to the same call.
"""

import contextlib
import functools
import inspect
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from pgcollection.bridge import blocks
from pgcollection.compat.patches import Feature, Handler, Target
from pgcollection.compat.torch import c10d
from pgcollection.compat.torch.default_group import as_default_group
from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import name_ranks
from pgcollection.groups.extras import each_group
from pgcollection.groups.model_faults import grid_size

_FEATURE = Feature("as_whole_job")
_CHECKPOINTS = "megatron.core.dist_checkpointing.serialization"
_TRAINING = "megatron.training.checkpointing"
_PARTIAL = "on a grid that covers a part of the job"
_JOINTLY = "To involve the whole job, make the call on every rank, without as_whole_job."
_ALONE = "To involve only the grid's ranks, pass as_whole_job=True to use_process_groups."
_SECONDS_TO_WARNING = 30.0


def watch(block: blocks.Block) -> None:
    """Nothing is intercepted unless the block's groups cover a part of the job."""
    if is_partial(block.fields):
        if block.as_whole_job:
            _FEATURE.check()
        block.hooks.enter_context(_FEATURE.applied())


def _is_outside(fields: Mapping[str, object]) -> bool:
    return "tp" in fields and not any(each_group(fields))


def is_partial(fields: Mapping[str, Any]) -> bool:
    size = grid_size(fields)
    return _is_outside(fields) if size is None else size < dist.get_world_size()


@_FEATURE.patches(f"{_CHECKPOINTS}:save")
@_FEATURE.patches(f"{_CHECKPOINTS}:load")
@_FEATURE.patches("megatron.core.optimizer:_get_param_groups")
@_FEATURE.patches(f"{_TRAINING}:save_checkpoint", releases=">=0.21")
@_FEATURE.patches(f"{_TRAINING}:load_checkpoint", releases=">=0.21")
def _watch_calls(target: Target) -> contextlib.AbstractContextManager[None]:
    """These communicate with the whole job, whatever groups they were given."""
    return target.intercept(functools.partial(_on_job_wide_call, target))


def _on_job_wide_call(target: Target, proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    block = blocks.newest()
    name = target.locate()[1].replace("_get_param_groups", "get_megatron_optimizer")
    arguments = inspect.signature(target.get()).bind(*args, **kwargs).arguments
    # A caller that gives a group has said who takes part. Inside such a call, no grid is partial.
    has_group = name == "get_megatron_optimizer" and arguments.get("process_group") is not None
    if block is None or not is_partial(block.fields) or has_group:
        return proceed(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        if block.as_whole_job:
            group = _group_of_all_ranks(name, block.fields)
            _check_alone(name, arguments, dist.get_process_group_ranks(group))
            stack.enter_context(as_default_group(group))
        else:
            stack.callback(_warn_if_slow(name).cancel)
            if name == "save":
                stack.enter_context(_one_directory_at_a_time(arguments["checkpoint_dir"]))
        return proceed(*args, **kwargs)


def _warn_if_slow(name: str) -> threading.Timer:
    message = (
        f"Megatron's {name} has run for {_SECONDS_TO_WARNING:g} s {_PARTIAL}. It waits until "
        f"every rank of the job has called it. {_ALONE}"
    )
    timer = threading.Timer(_SECONDS_TO_WARNING, warnings.warn, (message, RuntimeWarning))
    timer.start()
    return timer


@contextlib.contextmanager
def _one_directory_at_a_time(directory: str) -> Iterator[None]:
    """Megatron would take two grids' saves for one, and leave neither directory whole."""
    store, ours = c10d.default_store(), os.path.abspath(directory)
    # An attempt that died in a save has left its key behind.
    key = f"pgcollection/saving/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    theirs = store.compare_set(key, "", ours).decode()
    if theirs != ours:
        raise GridError(
            f"Rank {dist.get_rank()} cannot save to {ours} while other ranks save to {theirs}, "
            f"because Megatron's save writes one checkpoint for the whole job. {_ALONE}"
        )
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # The store's host may have ended by now.
            store.compare_set(key, ours, "")


def _group_of_all_ranks(name: str, fields: Mapping[str, Any]) -> dist.ProcessGroup:
    if _is_outside(fields):
        raise GridError(
            f"{name} was called in the block of a grid that rank {dist.get_rank()} is not in. "
            f"Only the grid's own ranks take part in it. {_JOINTLY}"
        )
    for field in ("intra_dist_opt", "tp_dp_cp", "mp", "dp_cp"):
        group = c10d.registered(fields.get(field))
        if group is not None and group.size() == grid_size(fields):
            return group
    raise GridError(
        f"{name} {_PARTIAL} needs a group of all the grid's ranks, and the collection has none. "
        "Enter the block with a copy of the collection whose intra_dist_opt is such a group. "
        f"{_JOINTLY}"
    )


def _check_alone(name: str, arguments: Mapping[str, Any], ranks: list[int]) -> None:
    if name in ("save_checkpoint", "load_checkpoint"):
        raise GridError(
            f"megatron.training's {name} waits for every rank, so it would hang {_PARTIAL}. Use "
            f"megatron.core.dist_checkpointing's save and load. {_JOINTLY}"
        )
    if arguments.get("async_sharded_save"):
        raise GridError(
            f"An asynchronous save ends with collectives of the whole job, so it would hang "
            f"{_PARTIAL}. Pass async_sharded_save=False. {_JOINTLY}"
        )
    group = getattr(arguments.get("sharded_strategy"), "parallelization_group", None)
    if group and not set(c10d.ranks_of(group)) <= set(ranks):
        raise GridError(
            f"{name} was given a parallelization_group that reaches beyond the grid's "
            f"{name_ranks(ranks)}. Pass one of the grid's own groups, such as "
            f"pg_collection.dp_cp. {_JOINTLY}"
        )
    if name == "save":  # Two grids that saved to one directory would overwrite each other's files.
        directory, ours = os.path.abspath(arguments["checkpoint_dir"]), name_ranks(ranks)
        key = f"pgcollection/checkpoints/{directory}"
        if (owner := c10d.default_store().compare_set(key, "", ours).decode()) != ours:
            raise GridError(
                f"The grid of {ours} cannot save to {directory}, where the grid of {owner} saves. "
                f"Give each grid a directory of its own. {_JOINTLY}"
            )

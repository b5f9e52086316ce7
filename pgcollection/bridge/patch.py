"""Give the installed Megatron this package's behaviour, for code that cannot be edited."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pgcollection.bridge import blocks, moe_losses, own_grid, partial_grid
from pgcollection.bridge.initialize import initialize_model_parallel
from pgcollection.bridge.models import watch_models
from pgcollection.compat import stack
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron import release
from pgcollection.compat.patches import (
    Feature,
    Handler,
    MissingName,
    Target,
    intercept_function,
    replace_attribute,
)
from pgcollection.compat.torch import c10d
from pgcollection.grid.arguments import switch
from pgcollection.groups import buffer, expert_dp, fallback
from pgcollection.groups.extras import each_group
from pgcollection.groups.state import jobs_with_partial_grids, made_groups, watchers

_FEATURE = Feature("patch_megatron")
_STATE = "megatron.core.parallel_state"
_COLLECTION = "megatron.core.process_groups_config:ProcessGroupCollection"
#: The open handles, each with whether it asked for sharing. A dropped one must not be collected.
_handles: dict[ExitStack, bool] = {}


def patch_megatron(*, share_communicators: bool = False) -> ExitStack:
    """Make Megatron build its groups with pgcollection, for code that cannot be edited.

    Under the patch, a model that was given a ``pg_collection`` needs no global grid, a config that
    the installed Megatron gets wrong is corrected or refused, and ``update_pg_timeout`` reaches
    every grid. The patches also reach names that were imported earlier. One whose target the
    installed Megatron lacks is left out, with a warning. Call this in every process of the job,
    before it initialises Megatron. The call itself is not collective.

    Args:
        share_communicators: Build with sharing on, as `build_process_group_collection` describes.

    Returns:
        A handle that undoes this call when it is closed or, as a context manager, left. The patches
        stay until every call is undone, and sharing until every call that asked for it is.

    Raises:
        GridError: ``share_communicators`` is neither True nor False.

    Example:
        ```python
        from megatron.core import parallel_state
        from pgcollection import patch_megatron

        patch_megatron(share_communicators=True)
        groups = parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
        assert groups.tp is groups.mp
        ```
    """
    share = switch("share_communicators", share_communicators)
    release.module("parallel_state")  # So that what is missing shows now.
    handle = ExitStack()
    handle.enter_context(_FEATURE.applied())
    _handles[handle] = share
    handle.callback(_handles.pop, handle)
    return handle


@_FEATURE.patches(f"{_STATE}:initialize_model_parallel")
def _build_with_our_builder(target: Target) -> AbstractContextManager[object]:
    """Under a framework's wrapper, so that the wrapper still does its own work."""
    return intercept_function(release.stock_function(*target.locate()), _initialize)


def _initialize(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    share = kwargs.pop("share_communicators", any(_handles.values()))
    try:
        return initialize_model_parallel(*args, share_communicators=share, **kwargs)
    except MissingName as error:
        message = f"{error} Stock Megatron builds this grid, and shares no communicator."
        warnings.warn(message, stacklevel=stack.caller_of_intercepted()[1])
    return proceed(*args, **kwargs)


@_FEATURE.patches(_COLLECTION)
@contextmanager
def _watch_models(target: Target) -> Iterator[None]:
    megatron_globals.GLOBAL_GRID.check()
    watch_models()
    watchers.add(_FEATURE)
    try:
        yield
    finally:
        watchers.discard(_FEATURE)
        own_grid.stop_redirecting()


@_FEATURE.patches("megatron.core.utils:GlobalMemoryBuffer")
def _make_buffer_on_first_use(target: Target) -> AbstractContextManager[object]:
    return buffer.made_on_first_use()


@_FEATURE.patches(_COLLECTION)
def _share_with_copies(target: Target) -> AbstractContextManager[object]:
    """A group is a handle, which cannot be copied; a copied config keeps the same collection."""
    if "__deepcopy__" in vars(target.get()):
        return nullcontext()
    return replace_attribute(target.get(), "__deepcopy__", lambda self, memo: self)


@_FEATURE.intercepts(f"{_COLLECTION}.setup_process_groups_for_ddp")
def _make_expt_dp(proceed: Handler, pg_collection: Any, config: Any, ddp_config: Any) -> object:
    if pg_collection is not None:
        expert_dp.ensure(pg_collection, has_experts=bool(getattr(config, "num_moe_experts", None)))
    return proceed(pg_collection, config, ddp_config)


@_FEATURE.patches(f"{_COLLECTION}.use_mpu_process_groups")
def _warn_of_fallbacks(target: Target) -> AbstractContextManager[object]:
    """Unless the installed Megatron does so itself."""
    # A copy, since the guard may be on, and Megatron may warn only once.
    copy = release.private_copy("process_groups_config")
    with warnings.catch_warnings(record=True, action="always") as caught, suppress(AssertionError):
        copy["ProcessGroupCollection"].use_mpu_process_groups([])
    return nullcontext() if caught else target.intercept(_fall_back)


def _fall_back(proceed: Handler, cls: type, required_pgs: list[str] | None = None) -> object:
    collection = proceed(cls, required_pgs)
    frame, level = stack.caller_of_intercepted()
    level += fallback.frames_that_only_forward(frame, "megatron.core", "pgcollection")
    fields = ", ".join(required_pgs) if required_pgs is not None else "every group"
    message = fallback.message(frame.f_code.co_qualname, fields, None, None)
    warnings.warn(message, fallback.warning_class(), level)
    return collection


@_FEATURE.patches(moe_losses.OLD_REDUCTION, releases="<0.18")
def _agree_on_moe_losses(target: Target) -> AbstractContextManager[object]:
    return target.intercept(_reduce_losses) if moe_losses.has_old_tracker() else nullcontext()


def _reduce_losses(
    proceed: Handler, track_names: Iterable[str] | None = None, pg_collection: Any = None
) -> None:
    if pg_collection is None:  # Through the accessor that stock calls, which raises with no grid.
        pp = release.module("parallel_state").get_pipeline_model_parallel_group()
        fields = megatron_globals.known_fields() | {"pp": pp}
    else:
        fields = vars(pg_collection)
    proceed(moe_losses.agree_on_losses(fields, track_names), pg_collection)


@_FEATURE.intercepts(f"{_STATE}:update_pg_timeout")
def _update_timeouts(proceed: Handler, timeout: timedelta, pg: object = None) -> None:
    if pg is not None:
        proceed(timeout, pg)
        return
    _wait_for_peers()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    groups = [dist.group.WORLD, *made_groups, *megatron_globals.created_groups()]
    for fields in (blocks.global_fields(), *(block.fields for block in blocks.all_open())):
        groups += [group for _, group in each_group(fields)]
    for group in dict.fromkeys(filter(None, map(c10d.registered, groups))):
        c10d.set_timeout(group, timeout)


def _wait_for_peers() -> None:
    """A rank that went ahead with a shorter timeout would give up on one that is still starting.

    Once a grid covers only a part of the job, no rank can tell whether the others will come too.
    """
    fields = megatron_globals.known_fields()
    block = blocks.newest()
    if partial_grid.is_partial(block.fields if block else fields):
        for name in ("mp", "dp_cp"):
            if fields.get(name):
                dist.barrier(fields[name])
    elif dist.group.WORLD not in jobs_with_partial_grids:
        dist.barrier()

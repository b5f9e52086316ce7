"""Give the installed Megatron this package's behaviour, for code that cannot be edited."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from pgcollection.bridge import own_grid
from pgcollection.bridge.initialize import initialize_model_parallel
from pgcollection.bridge.models import watch_models
from pgcollection.bridge.moe_losses import reduce_moe_losses
from pgcollection.bridge.timeouts import update_timeouts
from pgcollection.compat import stack
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron import release
from pgcollection.compat.megatron.moe_losses import safe_loss_reduction
from pgcollection.compat.patches import Feature, MissingName, intercept_function, replace_attribute
from pgcollection.grid.arguments import switch
from pgcollection.groups import buffer, expert_dp, warning
from pgcollection.groups.state import watchers

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_Proceed = Callable[..., object]

_STATE = "megatron.core.parallel_state"
_COLLECTION = "megatron.core.process_groups_config:ProcessGroupCollection"
_INITIALIZE = Feature("Building Megatron's groups").needs(f"{_STATE}:initialize_model_parallel")
_UPDATE_TIMEOUT = Feature("Updating every grid's timeout").needs(f"{_STATE}:update_pg_timeout")
_DDP_GROUPS = Feature("A collective expt_dp").needs(f"{_COLLECTION}.setup_process_groups_for_ddp")
_FROM_GLOBALS = Feature("Warning of fallbacks").needs(f"{_COLLECTION}.use_mpu_process_groups")

_applied = ExitStack()
#: The calls of `patch_megatron` that are not undone yet, each with whether it asked for sharing.
_holders: dict[ExitStack, bool] = {}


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
    if not _holders:
        _apply()
    handle = ExitStack()
    _holders[handle] = share
    handle.callback(_release, handle)
    return handle


def _release(handle: ExitStack) -> None:
    del _holders[handle]
    if not _holders:
        _applied.close()


def _apply() -> None:
    parts: list[Callable[[], AbstractContextManager[object]]] = [
        # Under a framework's wrapper, so that the wrapper still does its own work.
        lambda: intercept_function(release.stock_function(*_INITIALIZE.locate()), _initialize),
        lambda: _UPDATE_TIMEOUT.intercept(update_timeouts),
        lambda: _DDP_GROUPS.intercept(_collective_expt_dp),
        lambda: safe_loss_reduction(reduce_moe_losses),
        buffer.made_on_first_use,
        _fallback_warnings,
        _shared_by_copies,
        _watching_models,
    ]
    with ExitStack() as applied:
        for part in parts:
            try:
                applied.enter_context(part())
            except MissingName as error:
                warnings.warn(f"{error} That part of Megatron is not patched.", stacklevel=3)
        _applied.push(applied.pop_all())


def _watching_models() -> ExitStack:
    megatron_globals.GLOBAL_GRID.check()
    watch_models()
    watching = ExitStack()
    watchers.add(watching)
    watching.callback(watchers.discard, watching)
    watching.callback(own_grid.stop_redirecting)
    return watching


def _initialize(proceed: _Proceed, /, *args: Any, **kwargs: Any) -> object:
    share = kwargs.pop("share_communicators", any(_holders.values()))
    try:
        return initialize_model_parallel(*args, share_communicators=share, **kwargs)
    except MissingName as error:
        message = f"{error} Stock Megatron builds this grid, and shares no communicator."
        warnings.warn(message, stacklevel=stack.caller_of_intercepted()[1])
    return proceed(*args, **kwargs)


def _collective_expt_dp(
    proceed: _Proceed,
    pg_collection: ProcessGroupCollection | None,
    config: object,
    ddp_config: object,
) -> object:
    if pg_collection is not None:
        expert_dp.ensure(pg_collection, has_experts=bool(getattr(config, "num_moe_experts", None)))
    return proceed(pg_collection, config, ddp_config)


def _fallback_warnings() -> AbstractContextManager[object]:
    """Unless the installed Megatron gives one itself."""
    _FROM_GLOBALS.locate()
    # A copy, since the guard may be on, and Megatron may warn only once.
    copy = release.private_copy("process_groups_config")
    with warnings.catch_warnings(record=True, action="always") as caught, suppress(AssertionError):
        copy["ProcessGroupCollection"].use_mpu_process_groups([])
    if caught:
        return nullcontext()
    return _FROM_GLOBALS.intercept(_warn_of_fallback)


def _warn_of_fallback(
    proceed: _Proceed, cls: type, required_pgs: list[str] | None = None
) -> object:
    collection = proceed(cls, required_pgs)
    frame, level = stack.caller_of_intercepted()
    level += warning.frames_that_only_forward(frame, "megatron.core", "pgcollection")
    fields = ", ".join(required_pgs) if required_pgs is not None else "every group"
    message = warning.message(frame.f_code.co_qualname, fields, None, None)
    warnings.warn(message, warning.warning_class(), level)
    return collection


def _shared_by_copies() -> AbstractContextManager[object]:
    """A group is a handle, which cannot be copied; a copied config keeps the same collection."""
    collection = release.collection_class()
    if "__deepcopy__" in vars(collection):
        return nullcontext()
    return replace_attribute(collection, "__deepcopy__", lambda self, memo: self)

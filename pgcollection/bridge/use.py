"""Run stock Megatron on a collection for the length of a block."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch

from pgcollection.accessors import ACCESSORS, ANSWER_BEFORE_GRID, FIELDS
from pgcollection.bridge import blocks, partial_grid, pauses, variables
from pgcollection.bridge.blocks import Block
from pgcollection.bridge.call_site import CallSite
from pgcollection.bridge.models import watch_models
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.patches import intercept_function
from pgcollection.compat.torch import c10d, dynamo
from pgcollection.grid.errors import GridError
from pgcollection.groups.buffer import make_buffer_if_needed
from pgcollection.groups.extras import (
    StandardGridExtras,
    check_same_grid,
    created_in,
    each_group,
    fields_in,
)
from pgcollection.groups.require import check_is_collection
from pgcollection.groups.state import watchers

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def use_process_groups(
    pg_collection: ProcessGroupCollection,
    extras: StandardGridExtras | None = None,
    *,
    as_whole_job: bool = False,
) -> GridScope:
    """Run stock Megatron on this grid, on every thread, until the block ends.

    Each grid keeps its own RNG tracker, default random state, loss trackers, FP8 state and CUDA
    graphs from one block to the next, so seed inside the block. A model that is built in a block
    is checked, and one that runs in the block of another grid raises. Blocks nest, and any number
    of threads may share one grid. The call does not communicate, so a rank may make it alone.

    Args:
        pg_collection: The grid's groups.
        extras: The builder's second result. Without it only the collection's own groups are
            bound, and an accessor for another raises.
        as_whole_job: Whether Megatron's checkpoints and ``get_megatron_optimizer`` involve only
            this grid's ranks. Otherwise every rank of the job must make those calls. Inner blocks
            on the same grid inherit it.

    Returns:
        A context manager that gives ``pg_collection``. It also decorates a plain function.

    Raises:
        GridError: On entry, if the groups are destroyed, or another thread is in a block of
            another grid. On exit, if blocks end out of order.
        TypeError: ``pg_collection`` is not one grid's collection, or the decorated function is a
            generator or a coroutine.

    Example:
        ```python
        from megatron.core import parallel_state
        from pgcollection import build_process_group_collection, use_process_groups

        grid = build_process_group_collection(tensor_model_parallel_size=2)
        with use_process_groups(*grid):
            assert parallel_state.get_tensor_model_parallel_world_size() == 2
        ```
    """
    return GridScope(pg_collection, extras, as_whole_job)


class GridScope:
    """What `use_process_groups` returns: a reusable context manager and decorator."""

    def __init__(
        self,
        pg_collection: ProcessGroupCollection,
        extras: StandardGridExtras | None,
        as_whole_job: bool,
    ) -> None:
        self._pg_collection, self._extras, self._as_whole_job = pg_collection, extras, as_whole_job
        self._open: list[Block] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> ProcessGroupCollection:
        _check(self._pg_collection, self._extras)
        fields = blocks.without_unknown_groups(
            {**fields_in(self._extras), **vars(self._pg_collection)}
        )
        values = megatron_globals.group_values(fields)
        if self._extras is not None:
            values |= megatron_globals.plan_values(self._extras.plan, created_in(self._extras))
        site = CallSite.here()
        with blocks.lock:
            _prepare_process()
            block = blocks.enter(fields, values, site, self._as_whole_job)
            self._open.append(block)
            try:
                _install_hooks(block)
            except BaseException:
                self.__exit__()
                raise
        return self._pg_collection

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *error: object) -> None:
        with blocks.lock:
            thread = threading.current_thread()
            own = [block for block in self._open if block.site.thread is thread]
            block = (own or self._open)[-1]
            self._open.remove(block)
            with block.hooks:
                blocks.leave(block)

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        if _runs_after_the_call(function) or _runs_after_the_call(inspect.unwrap(function)):
            raise TypeError(
                f"use_process_groups cannot decorate {getattr(function, '__name__', function)}, "
                "whose body runs after the call returns. Use a `with` block inside it, between "
                "one yield or await and the next."
            )

        @functools.wraps(function)
        def on_grid(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            with self:
                return function(*args, **kwargs)

        return on_grid


def _runs_after_the_call(function: object) -> bool:
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(is_kind(function) for is_kind in kinds)


def _check(pg_collection: ProcessGroupCollection, extras: StandardGridExtras | None) -> None:
    check_is_collection(pg_collection, "use_process_groups")
    check_same_grid(vars(pg_collection), extras, "use_process_groups")
    fields = {name: value for name, value in vars(pg_collection).items() if name in FIELDS}
    non_member = torch.distributed.GroupMember.NON_GROUP_MEMBER
    groups = [(name, group) for name, group in each_group(fields) if group != non_member]
    dead = [name for name, group in groups if not c10d.is_alive(group)]
    if dead:
        raise GridError(
            f"use_process_groups got a collection with no live group in {', '.join(dead)}. "
            "If the grid was destroyed, build it again."
        )


def _prepare_process() -> None:
    variables.TRACKERS.check()
    dynamo.guard_on_groups()
    make_buffer_if_needed()
    watch_models()


def _install_hooks(block: Block) -> None:
    """Each hook asks for the newest block when it runs, since an inner one may cover this one."""
    watchers.add(block)
    block.hooks.callback(watchers.discard, block)
    block.hooks.enter_context(variables.trackers.of(block.state))
    block.hooks.enter_context(variables.graphs.of(block.state))
    if variables.is_quantizing():
        variables.check_outside_delayed_autocast(block.state)
    else:
        block.hooks.enter_context(variables.fp8.of(block.state))
    # Stock's other accessors raise when their group is missing. These would answer None or False.
    for name, accessor in megatron_globals.functions(ANSWER_BEFORE_GRID).items():
        if _lacks_group_for(name, block):
            refuse = functools.partial(_refuse_if_unset, name)
            block.hooks.enter_context(intercept_function(accessor, refuse))
    block.hooks.enter_context(partial_grid.watch_job_wide_calls(block.fields, block.as_whole_job))
    pauses.watch_pauses(block)


def _lacks_group_for(accessor: str, block: Block) -> bool:
    field = ACCESSORS[accessor].field
    if field not in block.fields:
        return True
    # A rank of the grid may be outside an embedding group, but is always in an expt_tp.
    return field == "expt_tp" and block.fields[field] is None and any(block.fields.values())


def _refuse_if_unset(
    name: str, proceed: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    block, field = blocks.newest(), ACCESSORS[name].field
    if block is not None and _lacks_group_for(name, block):
        raise GridError(
            f"{name}() needs {field}, which the collection given to use_process_groups "
            f"lacks. Set pg_collection.{field}, if this rank is in the grid."
        )
    return proceed(*args, **kwargs)

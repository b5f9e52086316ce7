"""Run stock Megatron on a collection for the length of a block."""

from __future__ import annotations

import dataclasses
import inspect
import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from pgcollection.accessors import ACCESSORS, ANSWER_BEFORE_GRID, FIELDS
from pgcollection.bridge import blocks, partial_grid, pauses, variables
from pgcollection.bridge.blocks import Block
from pgcollection.bridge.models import watch_models
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.patches import Handler
from pgcollection.compat.torch import c10d, dynamo
from pgcollection.grid.errors import GridError
from pgcollection.groups.buffer import make_buffer_if_needed
from pgcollection.groups.extras import StandardGridExtras, all_fields, created_in, each_group
from pgcollection.groups.state import watchers

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_Function = TypeVar("_Function", bound=Callable[..., Any])
_RUN_LATER = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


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


@dataclasses.dataclass(eq=False, repr=False)  # torch 2.6 prints one that it has half made.
class GridScope(ContextDecorator):
    """What `use_process_groups` returns: a reusable context manager and decorator."""

    _pg_collection: ProcessGroupCollection
    _extras: StandardGridExtras | None
    _as_whole_job: bool
    _open: list[Block] = dataclasses.field(default_factory=list)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> ProcessGroupCollection:
        pg_collection, extras = self._pg_collection, self._extras
        fields = all_fields(pg_collection, extras, "use_process_groups")
        fields = blocks.without_unknown_groups(fields)
        _check_alive(pg_collection)
        values = megatron_globals.group_values(fields)
        if extras is not None:
            values |= megatron_globals.plan_values(extras.plan, created_in(extras))
        block = Block(fields, values, self._as_whole_job, *pauses.call_site())
        with blocks.lock:
            variables.trackers.feature.check()
            dynamo.guard_on_groups()
            make_buffer_if_needed()
            watch_models()
            blocks.enter(block)
            self._open.append(block)
            try:
                _install_hooks(block)
                megatron_globals.default_settings(values)
            except BaseException:
                self.__exit__()
                raise
        return pg_collection

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *error: object) -> None:
        with blocks.lock:
            own = [block for block in self._open if block.thread is threading.current_thread()]
            block = (own or self._open)[-1]
            self._open.remove(block)
            blocks.leave(block)

    def __call__(self, function: _Function) -> _Function:
        if any(test(function) or test(inspect.unwrap(function)) for test in _RUN_LATER):
            raise TypeError(
                f"use_process_groups cannot decorate {getattr(function, '__name__', function)}, "
                "whose body runs after the call returns. Use a `with` block inside it, between "
                "one yield or await and the next."
            )
        return super().__call__(function)


def _check_alive(pg_collection: ProcessGroupCollection) -> None:
    fields = {name: value for name, value in vars(pg_collection).items() if name in FIELDS}
    non_member = torch.distributed.GroupMember.NON_GROUP_MEMBER
    groups = [(name, group) for name, group in each_group(fields) if group != non_member]
    dead = [name for name, group in groups if not c10d.is_alive(group)]
    if dead:
        raise GridError(
            f"use_process_groups got a collection with no live group in {', '.join(dead)}. "
            "If the grid was destroyed, build it again."
        )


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
    unanswerable = [name for name in ANSWER_BEFORE_GRID if _lacks_group_for(name, block)]
    block.hooks.push(megatron_globals.intercept(unanswerable, _refuse_if_unset))
    partial_grid.watch(block)
    pauses.watch(block)


def _lacks_group_for(accessor: str, block: Block) -> bool:
    field = ACCESSORS[accessor].field
    if field not in block.fields:
        return True
    # A rank of the grid may be outside an embedding group, but is always in an expt_tp.
    return field == "expt_tp" and block.fields[field] is None and any(block.fields.values())


def _refuse_if_unset(name: str, proceed: Handler, /, *args: object, **kwargs: object) -> object:
    block, field = blocks.newest(), ACCESSORS[name].field
    if block is not None and _lacks_group_for(name, block):
        raise GridError(
            f"{name}() needs {field}, which the collection given to use_process_groups "
            f"lacks. Set pg_collection.{field}, if this rank is in the grid."
        )
    return proceed(*args, **kwargs)

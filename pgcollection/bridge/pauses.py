"""The rule for generators and tasks: only code inside the newest block may use its grid.

Python does not tell when a frame pauses or resumes. So while a generator or a task holds a block,
and a block of another grid is open, each use of the grid first looks at who is running.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable

from pgcollection.accessors import ACCESSORS
from pgcollection.bridge import blocks
from pgcollection.bridge.blocks import Block
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.patches import Feature, intercept_function
from pgcollection.grid.errors import GridError

_RNG_TRACKER = Feature("use_process_groups in a generator or a task").needs(
    "megatron.core.tensor_parallel.random:get_cuda_rng_tracker"
)
#: The id of the innermost watched block that the running task, or one that started it, has entered.
_entered = contextvars.ContextVar("entered", default=0)


def watch_pauses(block: Block) -> None:
    """Until ``block``, which is the newest, ends, refuse uses of its grid from outside it."""
    others = [other for other in blocks.covered() if not other.is_on_grid_of(block)]
    paused = [other for other in others if other.site.is_paused()]
    # Blocks of one frame pause together.
    around = [other for other in others if other.site.frame is not block.site.frame]
    if not paused and not (block.site.frame and around):
        return
    check = functools.partial(_check_use, block, paused, around[-1] if around else None)
    for function in (*megatron_globals.functions(ACCESSORS).values(), _RNG_TRACKER.get()):
        block.hooks.enter_context(intercept_function(function, check))
    block.hooks.callback(_entered.set, _entered.get())
    _entered.set(id(block))


def _check_use(
    block: Block,
    paused: list[Block],
    outer: Block | None,
    proceed: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    newest = blocks.newest()
    for other in paused:
        if newest is block and other in blocks.covered() and other.site.is_running():
            raise GridError(
                f"The generator or task with the use_process_groups block at {other.site.place} "
                f"was resumed inside the block at {block.site.place}, which is on another grid. "
                f"{blocks.ONE_GRID} Resume it after that block has ended."
            )
    is_bound = newest and newest.site.frame is block.site.frame and newest.is_on_grid_of(block)
    if outer in blocks.covered() and outer and is_bound and _is_left(block):
        raise GridError(
            f"Code in the use_process_groups block at {outer.site.place} would run on the grid of "
            f"the block at {block.site.place}, whose generator or task is paused. "
            f"{blocks.ONE_GRID} End that block before its yield or await, and enter it again "
            "afterwards."
        )
    return proceed(*args, **kwargs)


def _is_left(block: Block) -> bool:
    """Threads, and the tasks that a coroutine starts, may do the block's work while it waits."""
    site = block.site
    is_its_task = site.is_coroutine() and _entered.get() == id(block)
    return site.is_paused() and threading.current_thread() is site.thread and not is_its_task

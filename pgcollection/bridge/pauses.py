"""The rule for generators and tasks: code may use the bound grid only if its own block is on it.

Python does not tell when a frame pauses or resumes. So while a generator or a task holds a block,
and a block of another grid is open, each use of the grid first looks at who is running.
"""

import contextvars
import dis
import functools
import inspect
import threading
from types import FrameType
from typing import Any

from pgcollection.accessors import ACCESSORS
from pgcollection.bridge import blocks
from pgcollection.bridge.blocks import Block
from pgcollection.compat import stack
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.patches import Feature, Handler
from pgcollection.grid.errors import GridError

_RNG_TRACKER = Feature("use_process_groups in a generator or a task").needs(
    "megatron.core.tensor_parallel.random:get_cuda_rng_tracker"
)
_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
# Their fixtures and hook wrappers are generators that serve as context managers.
_PYTEST = ("_pytest", "pluggy", "pytest_asyncio", "anyio.pytest_plugin")
#: The id of the innermost watched block that the running task, or one that started it, has entered.
_entered = contextvars.ContextVar("entered", default=0)


def call_site() -> tuple[str, FrameType | None]:
    """The line that is entering a block, and its frame if that can pause with the block open."""
    frame, _ = stack.first_caller(_enters_for_its_caller)
    can_pause = bool(frame.f_code.co_flags & inspect.CO_COROUTINE)
    if frame.f_code.co_flags & _GENERATORS:
        can_pause = not stack.is_in(frame.f_back or frame, *_PYTEST)
    return stack.place_of(frame), frame if can_pause else None


def _enters_for_its_caller(frame: FrameType) -> bool:
    """Whether this frame is part of a context manager, such as a ``@contextmanager`` function."""
    if stack.is_in(frame, "contextlib", "torch._dynamo", "pgcollection.bridge"):
        return True
    if frame.f_code.co_flags & _GENERATORS and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name in ("__enter__", "__aenter__")


def watch(block: Block) -> None:
    """Until ``block``, which is the newest, ends, refuse uses of its grid from other blocks."""
    others = [other for other in blocks.all_open() if not other.is_on_grid_of(block)]
    paused = [other for other in others if _is_paused(other)]
    if paused or (others and block.frame):
        check = functools.partial(_check_use, block, paused)
        block.hooks.push(megatron_globals.intercept(ACCESSORS, check))
        block.hooks.enter_context(_RNG_TRACKER.intercept(functools.partial(check, "RNG tracker")))
        block.hooks.callback(_entered.set, _entered.get())
        _entered.set(id(block))


def _check_use(
    block: Block, paused: list[Block], name: str, proceed: Handler, /, *args: Any, **kwargs: Any
) -> object:
    bound, running = blocks.newest(), _running_block()
    if running is block:  # It may have resumed a generator, whose block is then the inner one.
        callers = set(stack.frames())
        resumed = [each for each in paused if each.frame in callers and each in blocks.all_open()]
        running = resumed[-1] if resumed else block
    if bound and running and not running.is_on_grid_of(bound):
        raise GridError(
            f"Code in the use_process_groups block at {running.place} would use the grid of the "
            f"block at {bound.place} ({name}), because a generator or a task paused in one of "
            f"them. {blocks.ONE_GRID} End that block before its yield or await, and enter it "
            "again afterwards."
        )
    return proceed(*args, **kwargs)


def _running_block() -> Block | None:
    """Threads, and the tasks that a coroutine starts, may do a block's work while it is paused."""
    for block in reversed(blocks.all_open()):
        if not _is_paused(block) or block.thread is not threading.current_thread():
            return block
        is_coroutine = block.frame and block.frame.f_code.co_flags & inspect.CO_COROUTINE
        if is_coroutine and _entered.get() == id(block):
            return block
    return None


def _is_paused(block: Block) -> bool:
    frame = block.frame
    if frame is None or frame.f_back is not None:
        return False
    # It may instead have returned, and left the block on an ExitStack.
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("YIELD_VALUE", "RESUME")

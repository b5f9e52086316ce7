"""Who entered a ``with`` block: the line, the thread, and the generator or coroutine, if any."""

from __future__ import annotations

import dataclasses
import dis
import inspect
import threading
from types import FrameType

from pgcollection.compat import stack

_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTER_METHODS = ("__enter__", "__aenter__")


@dataclasses.dataclass(frozen=True)
class CallSite:
    place: str
    thread: threading.Thread
    #: The frame of the generator or coroutine that holds the block open.
    frame: FrameType | None

    @staticmethod
    def here() -> CallSite:
        frame, _ = stack.first_caller(_enters_for_its_caller)
        can_pause = frame.f_code.co_flags & (_GENERATORS | inspect.CO_COROUTINE)
        holder = frame if can_pause and not _is_fixture(frame) else None
        return CallSite(stack.place_of(frame), threading.current_thread(), holder)

    def is_paused(self) -> bool:
        """Whether the block's generator or coroutine waits to be resumed."""
        if self.frame is None or self.frame.f_back is not None:
            return False
        # It may instead have returned, and left the block on an ExitStack.
        return dis.opname[self.frame.f_code.co_code[self.frame.f_lasti]] in (
            "YIELD_VALUE",
            "RESUME",
        )

    def is_running(self) -> bool:
        """Whether the block's generator or coroutine is among the callers of this method."""
        return any(frame is self.frame for frame in stack.frames(inspect.currentframe()))

    def is_coroutine(self) -> bool:
        return self.frame is not None and bool(self.frame.f_code.co_flags & inspect.CO_COROUTINE)


def _enters_for_its_caller(frame: FrameType) -> bool:
    """Whether this frame is part of a context manager, such as a ``@contextmanager`` function."""
    if stack.is_in(frame, "contextlib", "torch._dynamo", "pgcollection.bridge"):
        return True
    if frame.f_code.co_flags & _GENERATORS and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name in _ENTER_METHODS


def _is_fixture(frame: FrameType) -> bool:
    """pytest's fixtures and hook wrappers are generators that serve as context managers."""
    if frame.f_code.co_flags & inspect.CO_COROUTINE or frame.f_back is None:
        return False
    return stack.is_in(frame.f_back, "_pytest", "pluggy", "pytest_asyncio", "anyio.pytest_plugin")

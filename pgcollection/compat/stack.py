"""The one walker of the call stack, and the questions that we ask of a frame."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType

_PASSES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """``start``, or else the frame that iterates, and then its callers."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def first_caller(
    skip: Callable[[FrameType], bool], start: FrameType | None = None
) -> tuple[FrameType, int]:
    """The first frame that is not skipped, or else the outermost, and how many were skipped.

    The walk begins at ``start``, or else at the frame that calls this.
    """
    frame, skipped = start or sys._getframe(1), 0
    while frame.f_back is not None and skip(frame):
        frame, skipped = frame.f_back, skipped + 1
    return frame, skipped


def caller_of_intercepted() -> tuple[FrameType, int]:
    """From a handler: the frame that called the function, and its ``stacklevel``."""
    # The trampoline runs among the function's own globals, so its file is what shows it.
    engine = sys.modules["pgcollection.compat.intercept"]
    trampoline, skipped = first_caller(
        lambda frame: frame.f_code.co_filename != engine.__file__ or is_in(frame, engine.__name__),
        sys._getframe(1),
    )
    return trampoline.f_back or trampoline, skipped + 2


def top_of(thread: int | None) -> FrameType | None:
    """The frame in which the thread of this ident stands."""
    return sys._current_frames().get(thread or 0)


def is_in(frame: FrameType, *packages: str) -> bool:
    """Whether the frame's code is in one of these modules, or below it."""
    module = f"{frame.f_globals.get('__name__')}."
    return any(module.startswith(f"{package}.") for package in packages)


def only_forwards(frame: FrameType) -> bool:
    """Whether the function takes ``*args, **kwargs``, as a decorator's wrapper does."""
    return frame.f_code.co_flags & _PASSES_ANYTHING == _PASSES_ANYTHING


def arguments_of(frame: FrameType) -> dict[str, object]:
    code, values = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {name: values[name] for name in names if name in values}


def place_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"

"""See every read of Megatron's global grid, under whatever name the reader imported it."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType
from typing import Any

from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection import accessors
from pgcollection.compat.globals import read_fields
from pgcollection.compat.intercept import Handler, intercept

SHIM = "use_mpu_process_groups"
FALLBACK = "resolve_process_groups"

#: The private globals that tell of the grid, each with its field if it has one.
PRIVATE_GLOBALS: Mapping[str, str | None] = {
    name: field
    for table in (accessors.GROUP_GLOBALS, accessors.RANKS_GLOBALS, accessors.STATE_GLOBALS)
    for name, field in table.items()
    if name.isupper()
}

#: Told what is read, its arguments by name, and the reader's frame. It may raise to stop the read.
Observer = Callable[[str, Mapping[str, Any], FrameType], None]


class _Thread(threading.local):
    #: One read is told once, however many accessors it goes through.
    is_reading = False


_thread = _Thread()


@contextmanager
def observe_reads(observer: Observer) -> Iterator[None]:
    """Call ``observer`` before each read, in any thread, until the block ends."""
    functions = {
        SHIM: ProcessGroupCollection.use_mpu_process_groups.__func__,
        FALLBACK: read_fields,
        **{name: f for name, f in vars(parallel_state).items() if name in accessors.ACCESSORS},
    }
    with ExitStack() as stack:
        for name, function in functions.items():
            stack.enter_context(intercept(function, _handler(name, function, observer)))
        stack.enter_context(_observe_private_globals(observer))
        yield


def _handler(name: str, function: Any, observer: Observer) -> Handler:
    parameters = inspect.signature(function).parameters

    def observe(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _thread.is_reading:
            return proceed(*args, **kwargs)
        if reader := _reader(name, _caller(function)):
            observer(name, dict(zip(parameters, args, strict=False)) | kwargs, reader)
        _thread.is_reading = True
        try:
            return proceed(*args, **kwargs)
        finally:
            _thread.is_reading = False

    return observe


def _caller(function: Any) -> FrameType:
    """The frame that called ``function``, past whatever other handlers it has."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame.f_back or frame


@contextmanager
def _observe_private_globals(observer: Observer) -> Iterator[None]:
    """See ``parallel_state._X``. The module's own functions use its dict, and are not slowed."""

    class Observed(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            __tracebackhide__ = True
            value = super().__getattribute__(name)
            is_read = name in PRIVATE_GLOBALS and not _thread.is_reading
            if is_read and (reader := _reader(name, sys._getframe(1))):
                observer(name, {}, reader)
            return value

    previous, parallel_state.__class__ = parallel_state.__class__, Observed
    try:
        yield
    finally:
        parallel_state.__class__ = previous


def _reader(name: str, caller: FrameType) -> FrameType | None:
    """The frame to blame, or None where the grid's own keepers read it to set it up or swap it."""
    if name == FALLBACK and not _is_in(caller, "pgcollection.bridge"):
        while _is_in(caller, "pgcollection") and caller.f_back:
            caller = caller.f_back
        return caller
    if caller.f_code.co_name == "get_tensor_model_parallel_group_if_none":
        return caller.f_back  # It reads for whoever passed it None.
    is_keeper = _is_in(caller, "pgcollection") or _is_in(caller, parallel_state.__name__)
    return None if is_keeper else caller


def _is_in(frame: FrameType, package: str) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.")

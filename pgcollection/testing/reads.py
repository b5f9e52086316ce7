"""See every read of Megatron's global grid, under whatever name the reader imported it."""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType, FunctionType, ModuleType
from typing import Any

from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection import accessors
from pgcollection.compat import stack
from pgcollection.compat.megatron.globals import read_fields
from pgcollection.compat.patches import Feature, Handler, intercept_function

_TP_IF_NONE = Feature("The guard's advice").needs(
    "megatron.core.utils:get_tensor_model_parallel_group_if_none"
)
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
Observer = Callable[[str, Mapping[str, object], FrameType], None]


class _Thread(threading.local):
    #: One read is told once, however many accessors it goes through.
    is_reading = False


_thread = _Thread()
_OUR_FILES = os.path.dirname(accessors.__file__) + os.sep


def _megatrons_readers() -> dict[str, FunctionType]:
    """Those of Megatron's functions that are in their places, where a test may have put a mock."""
    found = {name: f for name, f in vars(parallel_state).items() if name in accessors.ACCESSORS}
    found[SHIM] = getattr(ProcessGroupCollection.use_mpu_process_groups, "__func__", None)
    functions = {name: inspect.unwrap(f) for name, f in found.items()}
    return {
        name: f
        for name, f in functions.items()
        if isinstance(f, FunctionType) and f.__globals__.get("__package__") == "megatron.core"
    }


# Remembered, because a name that was imported before a mock still leads to the real function.
_readers: dict[str, Any] = {FALLBACK: read_fields, **_megatrons_readers()}


@contextmanager
def observe_reads(observer: Observer) -> Iterator[None]:
    """Call ``observer`` before each read, in any thread, until the block ends."""
    _readers.update(_megatrons_readers())
    with ExitStack() as hooks:
        for name, function in _readers.items():
            hooks.enter_context(intercept_function(function, _handler(name, function, observer)))
        hooks.enter_context(_observe_private_globals(observer))
        yield


def _handler(name: str, function: Any, observer: Observer) -> Handler:
    parameters = inspect.signature(function).parameters

    def observe(proceed: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if _thread.is_reading:
            return proceed(*args, **kwargs)
        if reader := _reader(stack.caller_of_intercepted()[0]):
            observer(name, dict(zip(parameters, args, strict=False)) | kwargs, reader)
        _thread.is_reading = True
        try:
            return proceed(*args, **kwargs)
        finally:
            _thread.is_reading = False

    return observe


@contextmanager
def _observe_private_globals(observer: Observer) -> Iterator[None]:
    """See ``parallel_state._X``. The module's own functions use its dict, and are not slowed."""

    class Observed(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            __tracebackhide__ = True
            value = super().__getattribute__(name)
            is_read = name in PRIVATE_GLOBALS and not _thread.is_reading
            if is_read and (reader := _reader(sys._getframe(1))):
                observer(name, {}, reader)
            return value

    previous, parallel_state.__class__ = parallel_state.__class__, Observed
    try:
        yield
    finally:
        parallel_state.__class__ = previous


def _reader(frame: FrameType) -> FrameType | None:
    """The frame to blame, or None where ``parallel_state`` reads its own grid to set it up."""
    if stack.is_in(frame, parallel_state.__name__):
        return None
    if _TP_IF_NONE.runs_in(frame):
        return frame.f_back  # It reads for whoever passed it None.
    # Our own code, such as a fallback or a patch, reads for its caller.
    return stack.first_caller(_is_ours, frame)[0]


def _is_ours(frame: FrameType) -> bool:
    """By its file, since a patched function's entry runs among Megatron's globals."""
    return frame.f_code.co_filename.startswith(_OUR_FILES) or stack.is_in(frame, "torch._dynamo")

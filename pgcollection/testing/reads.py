"""See every read of Megatron's global grid, under whatever name the reader imported it."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType
from typing import Any

from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection import accessors
from pgcollection.compat import stack
from pgcollection.compat.megatron.globals import read_fields
from pgcollection.compat.patches import Feature, Handler, intercept_function
from pgcollection.testing.remedies import PRIVATE_GLOBALS

_TP_IF_NONE = Feature("The guard's advice").needs(
    "megatron.core.utils:get_tensor_model_parallel_group_if_none"
)
_OUR_FILES = os.path.dirname(accessors.__file__) + os.sep
SHIM, FALLBACK = "use_mpu_process_groups", "resolve_process_groups"
_thread = threading.local()


def _megatrons_readers() -> dict[str, Any]:
    """Those of Megatron's functions that are in their places, where a test may have put a mock."""
    found = {name: vars(parallel_state).get(name) for name in accessors.ACCESSORS}
    found[SHIM] = getattr(ProcessGroupCollection.use_mpu_process_groups, "__func__", None)
    readers = {}
    for name, function in found.items():
        namespace = getattr(function and inspect.unwrap(function), "__globals__", {})
        if namespace.get("__package__") == "megatron.core":
            readers[name] = function
    return readers


# Remembered, because a name that was imported before a mock still leads to the real function.
_readers = {FALLBACK: read_fields, **_megatrons_readers()}


@contextmanager
def observed(observer: Callable[[str, Mapping[str, Any], FrameType], None]) -> Iterator[None]:
    """Tell ``observer`` of each read in any thread: its name, its arguments and the reader."""

    def on_call(name: str, proceed: Handler, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if getattr(_thread, "is_reading", False):  # One read may go through several accessors.
            return proceed(*args, **kwargs)
        if reader := _reader(stack.caller_of_intercepted()[0]):
            parameters = inspect.signature(_readers[name]).parameters
            observer(name, dict(zip(parameters, args, strict=False)) | kwargs, reader)
        _thread.is_reading = True
        try:
            return proceed(*args, **kwargs)
        finally:
            _thread.is_reading = False

    class Observed(ModuleType):
        """Sees ``parallel_state._X``. The module's own functions use its dict instead."""

        def __getattribute__(self, name: str) -> Any:
            __tracebackhide__ = True
            value = super().__getattribute__(name)
            is_read = name in PRIVATE_GLOBALS and not getattr(_thread, "is_reading", False)
            if is_read and (reader := _reader(sys._getframe(1))):
                observer(name, {}, reader)
            return value

    _readers.update(_megatrons_readers())
    with ExitStack() as hooks:
        for name, function in _readers.items():
            hooks.enter_context(intercept_function(function, functools.partial(on_call, name)))
        hooks.callback(setattr, parallel_state, "__class__", type(parallel_state))
        parallel_state.__class__ = Observed
        yield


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

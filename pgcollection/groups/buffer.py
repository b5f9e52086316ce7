"""Megatron's scratch buffer, with no initialisation needed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from pgcollection.compat.megatron import release
from pgcollection.compat.patches import Feature, intercept_function

if TYPE_CHECKING:
    from megatron.core.utils import GlobalMemoryBuffer

# Megatron is moving the buffer to ``utils``, where it is made on first use.
_HOMES = ("megatron.core.utils", "megatron.core.parallel_state")
_FEATURE = Feature("The memory buffer")
_CLASS = _FEATURE.needs("megatron.core.utils:GlobalMemoryBuffer")
_BUFFER = _FEATURE.needs(*(f"{home}:_GLOBAL_MEMORY_BUFFER" for home in _HOMES), releases="<0.22")
_SET = _FEATURE.needs(*(f"{home}:_set_global_memory_buffer" for home in _HOMES), releases="<0.22")
_GET = _FEATURE.needs(*(f"{home}:get_global_memory_buffer" for home in _HOMES))
_DESTROY = _FEATURE.needs(*(f"{home}:destroy_global_memory_buffer" for home in _HOMES))


def get_global_memory_buffer() -> GlobalMemoryBuffer:
    """Get Megatron's scratch buffer, and make it if there is none. It does not communicate.

    Returns:
        The process's one buffer. ``parallel_state``'s accessor then gives the same.

    Example:
        ```python
        import torch
        from pgcollection import get_global_memory_buffer

        scratch = get_global_memory_buffer().get_tensor((2, 3), torch.float32, "example")
        ```
    """
    if not _BUFFER.exists():
        return _GET.get()()
    if _BUFFER.get() is None:
        _BUFFER.set(_CLASS.get()())
    return _BUFFER.get()


def destroy_global_memory_buffer() -> None:
    """Let the scratch buffer's memory go, if there is one. It does not communicate.

    Example:
        ```python
        from megatron.core import parallel_state
        from pgcollection import destroy_global_memory_buffer, get_global_memory_buffer

        get_global_memory_buffer()
        destroy_global_memory_buffer()
        parallel_state.initialize_model_parallel()  # It insists on making the buffer itself.
        ```
    """
    _DESTROY.get()()


def make_buffer_if_needed() -> None:
    """What initialisation does for the releases in which the buffer is not made on first use."""
    if _BUFFER.exists() and _CLASS.exists():
        get_global_memory_buffer()


def made_on_first_use() -> contextlib.ExitStack:
    """Give such a release that behaviour, until the result is closed."""
    with contextlib.ExitStack() as stack:
        for function, handler in ((_GET, _get_or_make), (_SET, _make_unless_there)):
            if _BUFFER.exists() and function.exists():
                stock = release.stock_function(*function.locate())
                stack.enter_context(intercept_function(stock, handler))
        return stack.pop_all()


def _get_or_make(proceed: Callable[[], GlobalMemoryBuffer]) -> GlobalMemoryBuffer:
    try:  # Each layer asks, so the usual case looks nothing up.
        return proceed() or get_global_memory_buffer()
    except AssertionError:
        return get_global_memory_buffer()


def _make_unless_there(proceed: object) -> None:
    get_global_memory_buffer()

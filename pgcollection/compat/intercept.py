"""Reroute calls of a Python function, whatever name they reach it by.

Patching a module's attribute misses every ``from module import name`` that ran earlier. Swapping
the function's code object reaches them all, on every thread.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

#: Called as ``handler(proceed, *args, **kwargs)``; ``proceed`` is the function as it was.
Handler = Callable[..., Any]


def _trampoline(*args: Any, **kwargs: Any) -> Any:
    route: Any = "the route"  # This constant is replaced: the code runs among foreign globals.
    return route(*args, **kwargs)


class _Route:
    """The handlers on one function, the newest outermost. They may leave in any order."""

    def __init__(self, function: types.FunctionType) -> None:
        self.handlers: list[Handler] = []
        self.original = types.FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        self.original.__kwdefaults__ = function.__kwdefaults__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = self.original
        for handler in tuple(self.handlers):
            call = functools.partial(handler, call)
        return call(*args, **kwargs)

    def code(self) -> types.CodeType:
        template, original = _trampoline.__code__, self.original.__code__
        return template.replace(
            co_consts=tuple(
                self if value == "the route" else value for value in template.co_consts
            ),
            co_name=original.co_name,
            co_freevars=original.co_freevars,
        )


_routes: dict[types.FunctionType, _Route] = {}


def caller() -> tuple[types.FrameType, int]:
    """From a handler: the frame that called the function, and its ``stacklevel``."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and not (
        frame.f_code.co_filename == __file__ and frame.f_code.co_varnames[0] == "args"
    ):
        frame, level = frame.f_back, level + 1
    return frame.f_back or frame, level + 1


@contextlib.contextmanager
def intercept(function: Any, handler: Handler) -> Iterator[None]:
    """Send calls of ``function`` through ``handler``. The frames between lie in this file."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if function not in _routes:
        _routes[function] = _Route(function)
        function.__signature__ = inspect.signature(function)
        function.__code__ = _routes[function].code()
    route = _routes[function]
    route.handlers.append(handler)
    try:
        yield
    finally:
        route.handlers.remove(handler)
        if not route.handlers:
            function.__code__ = _routes.pop(function).original.__code__
            del function.__signature__

"""Reroute calls of a Python function, whatever name they reach it by.

Patching a module's attribute misses every ``from module import name`` that ran earlier. Swapping
the function's code object reaches them all, on every thread. Only `patches` uses this.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

#: Called as ``handler(proceed, *args, **kwargs)``; ``proceed`` is the function as it was.
Handler = Callable[..., object]


def _trampoline(*args: Any, **kwargs: Any) -> Any:
    # This code runs among foreign globals, and torch.compile crashes on a constant that is not
    # a literal. So it holds a key, put in place of the string, and imports the rest.
    from pgcollection.compat.intercept import _routes

    key: Any = "the key"
    return _routes[key].call(*args, **kwargs)


class _Interception:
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

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Handlers look at the stack.
    def call(self, /, *args: object, **kwargs: object) -> object:
        call: Callable[..., object] = self.original
        for handler in tuple(self.handlers):
            call = functools.partial(handler, call)
        return call(*args, **kwargs)

    def code(self, key: int) -> types.CodeType:
        template, original = _trampoline.__code__, self.original.__code__
        return template.replace(
            co_consts=tuple(key if value == "the key" else value for value in template.co_consts),
            co_name=original.co_name,
            co_freevars=original.co_freevars,
        )


#: By the function's id. A route outlasts its handlers, for a thread that is just entering it.
_routes: dict[int, _Interception] = {}


@contextlib.contextmanager
def intercept(function: Any, handler: Handler, innermost: bool = False) -> Iterator[None]:
    """Send calls of ``function`` through ``handler``. Each is a graph break to torch.compile."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    key = id(function)
    if key not in _routes or not _routes[key].handlers:
        _routes[key] = _Interception(function)
        function.__signature__ = inspect.signature(function)
        # Once inlined, torch.compile would keep the trampoline's parameters for it.
        function._torchdynamo_disable = True
        function.__code__ = _routes[key].code(key)
    route = _routes[key]
    route.handlers.insert(0 if innermost else len(route.handlers), handler)
    try:
        yield
    finally:
        route.handlers.remove(handler)
        if not route.handlers:
            function.__code__ = route.original.__code__
            del function.__signature__, function._torchdynamo_disable

"""Reroute calls of a Python function, whatever name they reach it by.

Patching a module's attribute misses every ``from module import name`` that ran earlier. Swapping
the function's code object reaches them all, on every thread. Only `patches` uses this.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

#: Called as ``handler(proceed, *args, **kwargs)``, where ``proceed`` is the function as it was.
Handler = Callable[..., Any]


def _trampoline(*args: Any, **kwargs: Any) -> Any:
    # This code runs among foreign globals, and torch.compile crashes on a constant that is not
    # a literal. So it holds a key, put in place of the string, and imports the rest.
    from pgcollection.compat.intercept import _routes

    key: Any = "the key"
    return _routes[key].call(*args, **kwargs)


class _Route:
    """The handlers on one function, the outermost last."""

    def __init__(self, function: FunctionType) -> None:
        import torch  # Only now: declaring a patch imports nothing.

        self.handlers: list[Handler] = []
        self.original = copy_function(function, function.__globals__)
        self.call = torch.compiler.disable(self._call)  # Handlers look at the stack.

    def _call(self, /, *args: object, **kwargs: object) -> object:
        call: Handler = self.original
        for handler in tuple(self.handlers):
            call = functools.partial(handler, call)
        return call(*args, **kwargs)


#: By the function's id. A route outlasts its handlers, for a thread that is just entering it.
_routes: dict[int, _Route] = {}


@contextlib.contextmanager
def intercept_function(function: Any, handler: Handler, innermost: bool = False) -> Iterator[None]:
    """`Target.intercept`, for a function that was reached from a declared name.

    The newest handler runs first, but an ``innermost`` one runs after those that are there.
    """
    function = inspect.unwrap(getattr(function, "__func__", function))
    key = id(function)
    if key not in _routes or not _routes[key].handlers:
        _routes[key] = _Route(function)
        function.__signature__ = inspect.signature(function)
        # Once inlined, torch.compile would keep the trampoline's parameters for it.
        function._torchdynamo_disable = True
        template, original = _trampoline.__code__, function.__code__
        function.__code__ = template.replace(
            co_consts=tuple(key if value == "the key" else value for value in template.co_consts),
            co_name=original.co_name,
            co_freevars=original.co_freevars,
        )
    route = _routes[key]
    route.handlers.insert(0 if innermost else len(route.handlers), handler)
    try:
        yield
    finally:
        route.handlers.remove(handler)
        if not route.handlers:
            function.__code__ = route.original.__code__
            del function.__signature__, function._torchdynamo_disable


def copy_function(function: Any, namespace: dict[str, Any]) -> FunctionType:
    """The function as it is now, with these globals."""
    copy = FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

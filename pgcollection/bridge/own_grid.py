"""While the code of a model on its own collection runs, Megatron's accessors answer from that.

Unlike a block, this leaves the globals and the random state alone, and concerns one thread. The
answers come from a private copy of ``parallel_state`` that holds the model's groups.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pgcollection.accessors import ACCESSORS, SPANS_GTP
from pgcollection.bridge import blocks, variables
from pgcollection.bridge.blocks import Block
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron import release
from pgcollection.compat.patches import intercept_function
from pgcollection.compat.torch import autograd
from pgcollection.groups.state import GridState, is_on

_VIRTUAL_SIZE = "get_virtual_pipeline_model_parallel_world_size"
# Megatron asks this before it takes the group for FP8's amax.
_HAS_GRID = "model_parallel_is_initialized"


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    fields: Mapping[str, Any]
    state: GridState
    #: The copy of ``parallel_state``, or None where the real one holds this grid.
    copy: dict[str, Any] | None
    virtual_size: int | None
    #: A block that is entered later takes precedence.
    block: Block | None
    #: Whether the program holds a context of Transformer Engine open around the model.
    keeps_fp8: bool


#: The open scopes, each with its thread. The newest is last.
_open: list[tuple[Scope, int]] = []
_redirections = contextlib.ExitStack()
#: Until a model on another grid than the bound one appears, no accessor is touched.
is_redirecting = False


def scope_for(fields: Mapping[str, Any], config: object) -> Scope | None:
    """None if this thread is on that grid already."""
    current, is_bound = _current(), is_on(fields, megatron_globals.axes())
    if current is not None and is_on(fields, current.fields):
        return None
    state = blocks.state_for(fields)
    if is_bound:
        fields, copy = megatron_globals.axes(), None
    else:
        fields = blocks.without_unknown_groups(fields)
        copy = _copy_for(fields, state)
        _redirect_accessors()
    virtual_size = getattr(config, "virtual_pipeline_model_parallel_size", None)
    return Scope(fields, state, copy, virtual_size, blocks.newest(), variables.is_quantizing())


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    entry = scope, threading.get_ident()
    with contextlib.ExitStack() as stack:
        if not scope.keeps_fp8:
            stack.enter_context(variables.fp8.of(scope.state))
        if _current() is None:  # A schedule captures the graphs of all the models that it runs.
            stack.enter_context(variables.graphs.of(scope.state))
        _open.append(entry)
        stack.callback(_open.remove, entry)
        yield


def follow_into_backward(scope: Scope, output: object) -> None:
    """Enter the scope again when a backward pass reaches the model, until that pass ends."""

    def enter(gradient: torch.Tensor) -> None:
        stack = contextlib.ExitStack()
        stack.enter_context(entered(dataclasses.replace(scope, block=blocks.newest())))
        autograd.after_this_backward(stack.close)

    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, list | tuple):
        for part in output:
            follow_into_backward(scope, part)
    elif isinstance(output, torch.Tensor) and output.grad_fn is not None:
        output.register_hook(enter)


def stop_redirecting() -> None:
    global is_redirecting
    _redirections.close()
    is_redirecting = False


def _current() -> Scope | None:
    for scope, thread in reversed(_open):
        # On a GPU, autograd has threads of its own.
        if thread == threading.get_ident() or autograd.is_in_backward():
            return scope if scope.block is blocks.newest() else None
    return None


def _copy_for(fields: Mapping[str, Any], state: GridState) -> dict[str, Any]:
    copy: dict[str, Any]
    made_for, copy = state.saved.get(__name__, (None, {}))
    if made_for != fields:
        copy = release.private_copy("parallel_state")
        copy.update(megatron_globals.group_values(fields))
        state.saved[__name__] = fields, copy
    return copy


def _redirect_accessors() -> None:
    global is_redirecting
    with blocks.lock:
        if is_redirecting:
            return
        names = [name for name, accessor in ACCESSORS.items() if accessor.field]
        for name, stock in megatron_globals.functions([*names, _VIRTUAL_SIZE, _HAS_GRID]).items():
            handler = functools.partial(_answer, name, list(inspect.signature(stock).parameters))
            # Innermost, so that the guard against reads of the globals still sees the call.
            _redirections.enter_context(intercept_function(stock, handler, innermost=True))
        is_redirecting = True


def _answer(
    name: str, parameters: list[str], proceed: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    scope = _current()
    if scope is None or scope.copy is None:
        return proceed(*args, **kwargs)
    if name == _VIRTUAL_SIZE:
        return scope.virtual_size
    if name == _HAS_GRID:
        return bool(scope.fields.get("tp_dp_cp")) or proceed()
    field = ACCESSORS[name].field_for(dict(zip(parameters, args, strict=False)) | kwargs) or ""
    if field in SPANS_GTP:
        field, _ = SPANS_GTP[field]
    if field not in scope.fields:  # A hand-made collection may leave some to the global grid.
        return proceed(*args, **kwargs)
    scope.copy[megatron_globals.VIRTUAL_SIZE] = scope.virtual_size
    return scope.copy[name](*args, **kwargs)

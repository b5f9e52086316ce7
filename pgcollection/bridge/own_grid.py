"""While the code of a model on its own collection runs, Megatron's accessors answer from that.

Unlike a block, this leaves the globals and the random state alone, and concerns one thread. The
answers come from a private copy of ``parallel_state`` that holds the model's groups.
"""

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch

from pgcollection.accessors import ACCESSORS, AXES, SPANS_GTP
from pgcollection.bridge import blocks, variables
from pgcollection.bridge.blocks import Block
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron import release
from pgcollection.compat.patches import Feature, Handler
from pgcollection.compat.torch import autograd, c10d
from pgcollection.grid.errors import GridError
from pgcollection.groups.state import GridState, is_on

_VIRTUAL_SIZE = "get_virtual_pipeline_model_parallel_world_size"
# Megatron asks the first before it takes the group for FP8's amax, and the second before it finds
# the group of a layer that was given none.
_HAS_GRID = "model_parallel_is_initialized"
_IS_INITIALIZED = Feature("A model on its own collection").needs(
    "megatron.core.parallel_state:is_initialized"
)


class Model(NamedTuple):
    """What we need to know of a model. It does not hold the config, which holds the optimizer."""

    name: str
    fields: Mapping[str, Any]
    virtual_size: int | None = None
    #: Whether it keeps FP8 state or CUDA graphs.
    is_stateful: bool = False
    #: Whether it is in training mode, with dropout.
    drops_out: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    model: Model
    #: The model's groups, or the axes of the bound grid if it is on that.
    fields: Mapping[str, Any]
    state: GridState
    #: The copy of ``parallel_state``, or None where the real one holds this grid.
    copy: dict[str, Any] | None
    #: A block that is entered later takes precedence.
    block: Block | None
    #: Whether the program holds a context of Transformer Engine open around the model.
    keeps_fp8: bool


#: The open scopes, each with its thread. The newest is last.
_open: list[tuple[Scope, threading.Thread]] = []
_redirections = contextlib.ExitStack()
#: Until a model on another grid than the bound one appears, no accessor is touched.
is_redirecting = False


def scope_for(model: Model) -> Scope | None:
    """None if this thread is on that grid already, or the grid has been destroyed."""
    current, bound = _current(), megatron_globals.axes()
    if current is not None and is_on(model.fields, current.fields):
        return None
    fields, copy = bound, None
    if not is_on(model.fields, bound):
        if not all(c10d.is_alive(model.fields[axis]) for axis in AXES if model.fields.get(axis)):
            return None
        fields = blocks.without_unknown_groups(model.fields)
        copy = _copy_for(fields)
        _redirect_accessors()
    state = blocks.state_for(model.fields)
    return Scope(model, fields, state, copy, blocks.newest(), variables.is_quantizing())


def run(model: Model, function: Handler, /, *args: Any, **kwargs: Any) -> Any:
    """Call the function on the model's grid."""
    scope = scope_for(model)
    with entered(scope) if scope else contextlib.nullcontext():
        return function(*args, **kwargs)


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    entry = scope, threading.current_thread()
    with contextlib.ExitStack() as stack:
        if scope.model.is_stateful:
            _check_no_other_thread(scope)
            if not scope.keeps_fp8:
                stack.enter_context(variables.fp8.of(scope.state))
            if _current() is None:  # A schedule captures the graphs of all the models that it runs.
                stack.enter_context(variables.graphs.of(scope.state))
        _open.append(entry)
        stack.callback(_open.remove, entry)
        yield


def _check_no_other_thread(scope: Scope) -> None:
    for other, thread in list(_open):
        if other.model.is_stateful and other.state is not scope.state and not _works_for(thread):
            raise GridError(
                f"This {scope.model.name} cannot run while the thread {thread.name} runs a model "
                "of another grid: both use FP8 or CUDA graphs, whose state a process has once. Let "
                "the threads take turns under a lock."
            )


def _works_for(thread: threading.Thread) -> bool:
    if thread is threading.current_thread():
        return True
    return autograd.is_autograds_thread() and autograd.waits_for_this_backward(thread)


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
        if _works_for(thread):
            return scope if scope.block is blocks.newest() else None
    return None


def _copy_for(fields: Mapping[str, Any]) -> dict[str, Any]:
    saved = blocks.state_for(fields).saved
    if __name__ not in saved or saved[__name__][0] != fields:
        copy = release.private_copy("parallel_state")
        copy.update(megatron_globals.group_values(fields))
        saved[__name__] = fields, copy
    return cast(dict[str, Any], saved[__name__][1])


def _redirect_accessors() -> None:
    global is_redirecting
    with blocks.lock:
        if is_redirecting:
            return
        names = [name for name, accessor in ACCESSORS.items() if accessor.field]
        names += [_VIRTUAL_SIZE, _HAS_GRID]
        # Innermost, so that the guard against reads of the globals still sees the call.
        _redirections.push(megatron_globals.intercept(names, _answer, innermost=True))
        stock = _IS_INITIALIZED.get()  # Every layer asks, too often for an interception.
        _redirections.enter_context(_IS_INITIALIZED.replace(lambda: stock() or _has_own_grid()))
        is_redirecting = True


def _has_own_grid() -> bool:
    scope = _current()
    return bool(scope and scope.copy and scope.fields.get("tp_dp_cp"))


def _answer(name: str, proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    scope = _current()
    if scope is None or scope.copy is None:
        return proceed(*args, **kwargs)
    if name == _VIRTUAL_SIZE:
        return scope.model.virtual_size
    if name == _HAS_GRID:
        return _has_own_grid() or proceed()
    flags = kwargs
    if args:
        flags = inspect.signature(scope.copy[name]).bind(*args, **kwargs).arguments
    field = ACCESSORS[name].field_for(flags) or ""
    if field in SPANS_GTP:
        field, _ = SPANS_GTP[field]
    if field not in scope.fields:  # A hand-made collection may leave some to the global grid.
        return proceed(*args, **kwargs)
    scope.copy[megatron_globals.VIRTUAL_SIZE] = scope.model.virtual_size
    return scope.copy[name](*args, **kwargs)


def on_stage(pp_rank: int, config: Any) -> contextlib.ExitStack:
    """Have this thread's accessors tell of that stage of the config's pipeline, with no grid."""
    owner = threading.current_thread()
    answers = {
        "get_pipeline_model_parallel_rank": pp_rank,
        "get_pipeline_model_parallel_world_size": config.pipeline_model_parallel_size,
        _VIRTUAL_SIZE: config.virtual_pipeline_model_parallel_size,
    }

    def answer(name: str, proceed: Handler, /, *args: object) -> object:
        return answers[name] if threading.current_thread() is owner else proceed(*args)

    return megatron_globals.intercept(answers, answer, innermost=True)

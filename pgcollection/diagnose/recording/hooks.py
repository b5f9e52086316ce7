"""Tell a `Recorder` of every call that reaches a process group.

Each collective, send and receive is an operator of torch's dispatcher, whether Python made it, by
whatever name, or C++ did (DDP's reducer, functional collectives). A kernel under the
`BackendSelect` key runs just before the backend's, on every thread, and costs other operators
nothing. Waits, and the creation and end of groups, are no operators, so they are wrapped.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pgcollection.compat.patches import Feature, Target, replace_attribute
from pgcollection.diagnose.recording.operators import LiveCall, Operator, operators
from pgcollection.diagnose.recording.recorder import Recorder
from pgcollection.diagnose.recording.trace_writer import DEFAULT_MAX_BYTES, MIN_MAX_BYTES

_Function = Callable[..., Any]

_FEATURE = Feature("record")
_KEYS_AFTER = _FEATURE.needs("torch._C:_dispatch_keyset_full_after")
_REDISPATCH = _FEATURE.needs("torch._C:_DispatchOperatorHandle.redispatch_boxed")
_CLOSE_LIBRARY = _FEATURE.needs("torch.library:Library._destroy")
_SKIP_COMPILING = _FEATURE.needs(
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy", releases=">=2.9"
)
CREATE_GROUP = _FEATURE.needs("torch.distributed.distributed_c10d:_new_process_group_helper")
_DESTROY_GROUP = _FEATURE.needs("torch.distributed:destroy_process_group")
_GROUP = "torch.distributed:ProcessGroup"
_HANDLERS: dict[Target, _Function] = {
    CREATE_GROUP: Recorder.create_group,
    _FEATURE.needs(f"{_GROUP}.split_group", releases=">=2.9"): Recorder.split_group,
    _FEATURE.needs(f"{_GROUP}._start_coalescing"): Recorder.start_batch,
    _FEATURE.needs(f"{_GROUP}._end_coalescing"): Recorder.end_batch,
}
_recording = threading.Lock()


@contextmanager
def record(
    directory: str | os.PathLike[str], *, max_bytes: int = DEFAULT_MAX_BYTES
) -> Iterator[None]:
    """Record this rank's collectives, sends, receives and new groups for `pgcollection diagnose`.

    It sees all threads, and writes shapes and call sites, never values. Each call is in the file
    before it begins. If the disk fails later, it says so and the job goes on.

    Every rank must enter it at the same point, before or after `init_process_group`.

    Args:
        directory: Gets the file `rank-N.jsonl`. An earlier trace there moves to a subfolder.
        max_bytes: How much of its newest calls the rank keeps.

    Returns:
        A context manager that records until it is left.

    Raises:
        ValueError: `max_bytes` is not an integer of at least 4,096.
        OSError: The directory cannot be made.

    Example:
        ```python
        import torch
        import torch.distributed as dist
        from pgcollection.diagnose import record

        with record("traces"):
            dist.all_reduce(torch.ones(15))
        ```
    """
    if type(max_bytes) is not int or max_bytes < MIN_MAX_BYTES:
        raise ValueError(f"max_bytes must be an integer, {MIN_MAX_BYTES} or more: {max_bytes!r}")
    if _recording.locked():
        warnings.warn(f"already recording: nothing is written to {directory}", stacklevel=3)
        yield
        return
    with recording(Path(directory).absolute(), max_bytes):
        yield


@contextmanager
def recording(directory: Path, max_bytes: int, stand_in: _Function | None = None) -> Iterator[None]:
    """A `stand_in` takes the backend's place: it gets a `LiveCall`, and returns a boxed `Work`."""
    _FEATURE.check()
    directory.mkdir(parents=True, exist_ok=True)
    recorder = Recorder(directory, max_bytes, is_real=stand_in is None)
    with _recording, recorder, ExitStack() as hooks:
        library = torch.library.Library("c10d", "IMPL")
        hooks.callback(_CLOSE_LIBRARY.of(library))
        for operator in operators():
            kernel = _kernel(operator, recorder, stand_in)
            library.impl(operator.name, kernel, "BackendSelect", with_keyset=True)
        works: list[Any] = [dist.Work, *dist.Work.__subclasses__()]
        for kind in works:
            if "wait" in vars(kind) and kind.__module__.startswith("torch."):
                hooks.enter_context(replace_attribute(kind, "wait", _wait(kind.wait, recorder)))
        for target, handler in _HANDLERS.items():
            if target.exists():
                hooks.enter_context(target.replace(_method(target.get(), handler, recorder)))
        hooks.enter_context(_DESTROY_GROUP.intercept(recorder.destroy_process_group))
        yield


def _kernel(operator: Operator, recorder: Recorder, stand_in: _Function | None) -> _Function:
    redispatch = _REDISPATCH.of(operator.overload._handle)
    below = _KEYS_AFTER.get()(torch._C.DispatchKey.BackendSelect)
    meta = torch._C.DispatchKey.Meta
    returns = len(operator.overload._schema.returns)  # Nothing, the work, or outputs and the work.

    def kernel(keys: torch._C.DispatchKeySet, *args: object) -> object:
        if keys.has(meta):  # torch.compile is tracing: nothing is sent.
            return redispatch(keys & below, *args)
        made = recorder.calling(operator, args)
        if stand_in:
            work = stand_in(LiveCall(operator, args))
            result: Any = (None, work, (args[0], work))[returns]
        else:
            try:
                result = redispatch(keys & below, *args)
            except Exception as error:
                recorder.refused(made, error)
                raise
        if made and made[1].has_work:
            recorder.started(dist.Work.unbox(result[1] if returns == 2 else result), [made])
        return result

    return _uncompiled(kernel)


def _wait(original: _Function, recorder: Recorder) -> _Function:
    @_uncompiled
    def wait(work: dist.Work, *args: object, **kwargs: object) -> object:
        if id(work) in recorder.works:
            recorder.waiting(work)
        return original(work, *args, **kwargs)

    return wait


def _method(original: _Function, handler: _Function, recorder: Recorder) -> _Function:
    return _uncompiled(lambda *args, **kwargs: handler(recorder, original, *args, **kwargs))


def _uncompiled(function: _Function) -> _Function:
    """Keep torch.compile out of it. `torch.compiler.disable` would add a frame to every call."""
    if _SKIP_COMPILING.exists():  # Older torch tries to compile it, and gives up.
        frames, _ = _SKIP_COMPILING.locate()
        skip = frames._FrameAction.SKIP
        _SKIP_COMPILING.get()(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function

"""Kernels in torch's dispatcher, which see every collective, send and receive.

Each is an operator, whether Python made it, by whatever name, or C++ did (DDP's reducer, functional
collectives). A kernel under the `BackendSelect` key runs just before the backend's, on every
thread, and costs other operators nothing.
"""

import inspect
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKeySet
from torch._ops import OpOverload

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature
from pgcollection.diagnose.recording.live_calls import REDUCTIONS, LiveCall, Observer, StandIn

_FEATURE = Feature("record")
_KEYS_AFTER = _FEATURE.needs("torch._C:_dispatch_keyset_full_after")
_CLOSE_LIBRARY = _FEATURE.needs("torch.library:Library._destroy")
_SKIP_COMPILING = _FEATURE.needs(
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy", releases=">=2.9"
)
# These are used directly, since each call of a job needs them.
_FEATURE.needs("torch._C:_distributed_c10d._create_work_from_future")
_FEATURE.needs("torch._C:_DispatchOperatorHandle.redispatch_boxed")
_FEATURE.needs("torch._C:ScriptObject._has_method")
_FEATURE.needs("torch._C:ScriptObject._get_method")

# operator: (our name, the argument that is read, the argument that is written)
OPERATORS = {
    "allreduce_": ("all_reduce", "tensors", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors", "tensors"),
    "reduce_": ("reduce", "tensors", "tensors"),
    "broadcast_": ("broadcast", "tensors", "tensors"),
    "allgather_": ("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": ("all_gather", "input_tensor", "output_tensor"),
    "allgather_coalesced_": ("all_gather", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs", "outputs"),
    "gather_": ("gather", "input_tensors", "output_tensors"),
    "gather_into_tensor_": ("gather", "input_tensor", "output_tensor"),
    "scatter_": ("scatter", "input_tensors", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": ("all_to_all", "input", "output"),
    "barrier": ("barrier", "", ""),
    "monitored_barrier_": ("monitored_barrier", "", ""),
    "send": ("send", "tensors", ""),
    "recv_": ("recv", "", "tensors"),
    "recv_any_source_": ("recv", "", "tensors"),
}
_FRAMES_SEARCHED = 16  # From a kernel up to the function of torch.distributed that was called.
_KEY = "BackendSelect"
_BATCH_CODE = inspect.unwrap(dist.batch_isend_irecv).__code__


Batches = dict[dist.ProcessGroup, list[object]]
"""For each group that is coalescing its calls, those made so far."""
newest = threading.local()
"""Holds a thread's last `work`. Its caller gets that very object only if it is still alive."""


@contextmanager
def kernels(observer: Observer, stand_in: StandIn | None, batches: Batches) -> Iterator[None]:
    library = torch.library.Library("c10d", "IMPL")
    try:
        for name in OPERATORS:
            if hasattr(torch.ops.c10d, name):
                kernel = _kernel(name, observer, stand_in, batches)
                library.impl(name, uncompiled(kernel), _KEY, with_keyset=True)
        yield
    finally:
        _CLOSE_LIBRARY.of(library)()
        vars(newest).clear()


def _kernel(
    name: str, observer: Observer, stand_in: StandIn | None, batches: Batches
) -> Callable[..., Any]:
    overload = getattr(torch.ops.c10d, name).default
    redispatch = overload._handle.redispatch_boxed
    below = _KEYS_AFTER.get()(getattr(torch._C.DispatchKey, _KEY))
    meta = torch._C.DispatchKey.Meta
    parse = _parser(name, overload)
    returns = len(overload._schema.returns)

    def kernel(keys: DispatchKeySet, *args: object) -> object:
        if keys.has(meta):  # torch.compile is tracing: nothing is sent.
            return redispatch(keys & below, *args)
        call = parse(args)
        batch = batches.get(call.group) if batches else None
        call.batched = batch is not None or (call.peer is not None and _in_batch_isend_irecv())
        if stand_in is None:
            token = observer.calling(call)
            try:
                result = redispatch(keys & below, *args)
            except Exception as error:
                observer.refused(token, error)
                raise
        else:
            stand_in.inspect(call)
            token = observer.calling(call)
            stand_in.perform(call)
            work = _finished_work(call.outputs)
            result = (None, work, (args[0], work))[returns]
        if batch is not None:
            batch.append(token)
        elif not call.blocking:
            newest.work = dist.Work.unbox(result[1] if returns == 2 else result)
            observer.started(newest.work, [token])
        return result

    return kernel


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of it. `torch.compiler.disable` would add a frame to every call."""
    if _SKIP_COMPILING.exists():  # Older torch tries to compile it, and gives up.
        frames, _ = _SKIP_COMPILING.locate()
        skip = frames._FrameAction.SKIP
        _SKIP_COMPILING.get()(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _parser(name: str, overload: OpOverload) -> Callable[[tuple[Any, ...]], LiveCall]:
    """This runs for every call of a job, so it finds all arguments with one C-level look-up."""
    op, read, written = OPERATORS[name]
    wanted = {  # With what stands in where the operator has no such argument, or it is left out.
        "process_group": None,
        read or "no input": (),
        "output" if read == written else written or "no output": (),
        "async_op": op != "monitored_barrier",
        "reduce_op": None,
        "root_rank": None,
        "dst" if op == "send" else "src": None,
        "tag": 0,
        "input_split_sizes": (),
        "output_split_sizes": (),
    }
    names = [argument.name for argument in overload._schema.arguments]
    names += [argument for argument in wanted if argument not in names]
    defaults = tuple(map(wanted.get, names))
    pick = operator.itemgetter(*map(names.index, wanted))
    unbox = dist.ProcessGroup.unbox

    def parse(args: tuple[Any, ...]) -> LiveCall:
        group, inputs, outputs, is_async, reduce_op, *rest = pick(args + defaults[len(args) :])
        inputs = _tensors(inputs)
        outputs = inputs if read == written else _tensors(outputs)
        reduction = None if reduce_op is None else _reduction(reduce_op)
        return LiveCall(op, unbox(group), inputs, outputs, not is_async, reduction, *rest)

    return parse


def _reduction(boxed: Any) -> str | None:
    """The name of a reduction, which the dispatcher passes as a script object."""
    if boxed._has_method("op"):
        return REDUCTIONS.get(boxed._get_method("op")())
    # Old torch hides it there, but the function that was called has it among its arguments.
    for frame in _callers():
        if stack.is_in(frame, "torch.distributed.distributed_c10d"):
            for value in stack.arguments_of(frame).values():
                if isinstance(value, dist.ReduceOp):
                    kind: Any = getattr(value, "op", value)
                    return REDUCTIONS.get(int(kind))
    return None


def _callers() -> Iterator[FrameType]:
    return itertools.islice(stack.frames(), _FRAMES_SEARCHED)


def _tensors(argument: Any) -> Sequence[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        return (argument,)
    if argument and isinstance(argument[0], list):
        return [tensor for tensors in argument for tensor in tensors]
    return argument or ()


def _in_batch_isend_irecv() -> bool:
    """Backends that cannot coalesce get a batch as single calls, so only the stack tells."""
    return any(frame.f_code is _BATCH_CODE for frame in _callers())


def _finished_work(outputs: Sequence[torch.Tensor]) -> Any:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(list(outputs))
    bindings: Any = torch._C._distributed_c10d
    return bindings._create_work_from_future(future).boxed()

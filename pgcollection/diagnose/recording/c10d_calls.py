"""See every call that reaches a process group.

Each collective, send and receive is an operator of torch's dispatcher, whether Python made it, by
whatever name, or C++ did (DDP's reducer, functional collectives). A kernel under the
`BackendSelect` key runs just before the backend's, on every thread, and costs other operators
nothing. Waits and the creation of groups are no operators, so those are wrapped, and
`c10d_methods` spares the commonest calls the kernel.
"""

import inspect
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKeySet
from torch._ops import OpOverload
from torch.distributed import distributed_c10d as c10d

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature, replace_attribute
from pgcollection.diagnose.recording import c10d_methods
from pgcollection.diagnose.recording.live_calls import (
    REDUCTIONS,
    GroupFacts,
    LiveCall,
    Observer,
    StandIn,
)

_FEATURE = Feature("record")
_CREATE_GROUP = _FEATURE.needs("torch.distributed.distributed_c10d:_new_process_group_helper")
_DESTROY_GROUP = _FEATURE.needs("torch.distributed:destroy_process_group")
_START_BATCH = _FEATURE.needs("torch.distributed:ProcessGroup._start_coalescing")
_END_BATCH = _FEATURE.needs("torch.distributed:ProcessGroup._end_coalescing")
_SPLIT = _FEATURE.needs("torch.distributed:ProcessGroup.split_group", releases=">=2.9")
_KEYS_AFTER = _FEATURE.needs("torch._C:_dispatch_keyset_full_after")
_CLOSE_LIBRARY = _FEATURE.needs("torch.library:Library._destroy")
_SKIP_COMPILING = _FEATURE.needs(
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy", releases=">=2.9"
)
# These are read directly, since each call of a job needs them.
for _path in (
    "torch.distributed.distributed_c10d:_world.pg_names",
    "torch.distributed.distributed_c10d:_world.pg_group_ranks",
    "torch.distributed.distributed_c10d:_world.pg_map",
    "torch._C:_distributed_c10d._create_work_from_future",
    "torch._C:_DispatchOperatorHandle.redispatch_boxed",
    "torch._C:ScriptObject._has_method",
    "torch._C:ScriptObject._get_method",
):
    _FEATURE.needs(_path)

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
_newest = threading.local()

_Batches = dict[dist.ProcessGroup, list[object]]
"""For each group that is coalescing its calls, those made so far."""
_Wrappers = Iterator[tuple[object, str, Callable[..., object]]]


def existing_groups() -> list[GroupFacts]:
    """This rank's live groups, oldest first."""
    world = c10d._world
    return [
        GroupFacts(
            name,
            sorted(ranks := world.pg_group_ranks[group], key=ranks.__getitem__),
            group.group_desc,
            str(world.pg_map[group][0]),
            split=not is_counted(name),
        )
        for group, name in world.pg_names.items()
    ]


def is_counted(name: str) -> bool:
    """Whether the name comes from torch's counter. The others are SHA-1 digests."""
    return name.isdigit() and len(name) < 20


def name_of(group: dist.ProcessGroup) -> str | None:
    """None for a group made without `torch.distributed`, whose ranks we cannot know."""
    return c10d._world.pg_names.get(group)


@contextmanager
def observe(observer: Observer, stand_in: StandIn | None = None) -> Iterator[None]:
    _FEATURE.check()
    with ExitStack() as undo:
        undo.callback(vars(_newest).clear)
        batches: _Batches = {}
        kernels = _Kernels(undo, observer, stand_in, batches)
        wrappers = [*_waits(observer), *_batches(observer, batches), *_creations(observer)]
        if stand_in is None and c10d_methods.wrappers_are_enough():
            kernels.add(OPERATORS.keys() - {method.operator for method in c10d_methods.METHODS})
            kernels.complete_on_functional_collectives()
            wrappers += _methods(observer, kernels, batches)
        else:
            kernels.complete()
        for owner, name, wrapper in wrappers:
            undo.enter_context(replace_attribute(owner, name, _uncompiled(wrapper)))
        undo.enter_context(_DESTROY_GROUP.intercept(partial(_destroy_process_group, observer)))
        yield


class _Kernels:
    def __init__(
        self, undo: ExitStack, observer: Observer, stand_in: StandIn | None, batches: _Batches
    ) -> None:
        self.is_complete = False
        self._arguments = observer, stand_in, batches
        self._missing = {name for name in OPERATORS if hasattr(torch.ops.c10d, name)}
        self._undo = undo
        self._lock = threading.Lock()
        self._library = torch.library.Library("c10d", "IMPL")
        undo.callback(_CLOSE_LIBRARY.of(self._library))
        undo.callback(self._missing.clear)

    def add(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in self._missing.intersection(names):
                kernel = _uncompiled(_kernel(name, *self._arguments))
                self._library.impl(name, kernel, _KEY, with_keyset=True)
                self._missing.remove(name)

    def complete(self) -> None:
        if not self.is_complete:
            self.is_complete = True
            self.add(OPERATORS)

    def complete_on_functional_collectives(self) -> None:
        below = _keys_below_ours()

        def kernel_of(overload: OpOverload) -> Callable[..., Any]:
            def kernel(keys: DispatchKeySet, *args: object, **kwargs: object) -> object:
                self.complete()
                return overload.redispatch(keys & below, *args, **kwargs)

            return kernel

        library = torch.library.Library("_c10d_functional", "IMPL")
        self._undo.callback(_CLOSE_LIBRARY.of(library))
        for overload in c10d_methods.functional_operators():
            library.impl(overload, _uncompiled(kernel_of(overload)), _KEY, with_keyset=True)


def _keys_below_ours() -> DispatchKeySet:
    keys: DispatchKeySet = _KEYS_AFTER.get()(getattr(torch._C.DispatchKey, _KEY))
    return keys


def _methods(observer: Observer, kernels: _Kernels, batches: _Batches) -> _Wrappers:
    def wrap(method: c10d_methods.Method, original: Callable[..., Any]) -> Callable[..., Any]:
        signature_of, describe, operator_name = method.signature, method.describe, method.operator

        def wrapper(group: dist.ProcessGroup, *args: object, **kwargs: object) -> object:
            if kernels.is_complete:
                return original(group, *args, **kwargs)
            try:
                signature = signature_of(*args, **kwargs)
            except (TypeError, ValueError, AttributeError):
                signature = ()
            if not signature or signature[0] not in c10d_methods.PLAIN_TENSORS:
                return completing(original)(group, *args, **kwargs)
            batch = batches.get(group) if batches else None
            key = operator_name, signature, batch is None
            if (token := observer.calling_again(name_of(group), key)) is False:
                call = describe(group, *args)
                if call.inputs[0].is_meta:
                    return completing(original)(group, *args)
                call.batched = batch is not None
                token = observer.calling(call, key)
            try:
                work = original(group, *args)
            except Exception as error:
                observer.refused(token, error)
                raise
            if batch is not None:
                batch.append(token)
            elif not signature[-1]:
                observer.started(work, [token])
            return work

        return wrapper

    def completing(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: object, **kwargs: object) -> object:
            kernels.complete()
            return original(*args, **kwargs)

        return wrapper

    for method in c10d_methods.METHODS:
        for name in filter(vars(dist.ProcessGroup).__contains__, method.names):
            yield dist.ProcessGroup, name, wrap(method, getattr(dist.ProcessGroup, name))
    for entry in c10d_methods.DDP_ENTRIES:
        yield *entry.locate(), completing(entry.get())


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of it. `torch.compiler.disable` would add a frame to every call."""
    if _SKIP_COMPILING.exists():  # Older torch tries to compile it, and gives up.
        frames, _ = _SKIP_COMPILING.locate()
        skip = frames._FrameAction.SKIP
        _SKIP_COMPILING.get()(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _kernel(
    name: str,
    observer: Observer,
    stand_in: StandIn | None,
    batches: _Batches,
) -> Callable[..., Any]:
    overload = getattr(torch.ops.c10d, name).default
    redispatch = overload._handle.redispatch_boxed
    below = _keys_below_ours()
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
            # The caller is handed this same Python object only if it is still alive then.
            _newest.work = dist.Work.unbox(result[1] if returns == 2 else result)
            observer.started(_newest.work, [token])
        return result

    return kernel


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
        if stack.is_in(frame, c10d.__name__):
            for value in stack.arguments_of(frame).values():
                if isinstance(value, dist.ReduceOp):
                    return REDUCTIONS.get(int(getattr(value, "op", value)))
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


def _waits(observer: Observer) -> _Wrappers:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(work: dist.Work, *args: object, **kwargs: object) -> object:
            if getattr(_newest, "work", None) is work:
                _newest.work = None
            observer.waiting(work)
            return original(work, *args, **kwargs)

        return wait

    kinds: list[Any] = [dist.Work, *dist.Work.__subclasses__()]
    for kind in kinds:
        if "wait" in vars(kind) and kind.__module__.startswith("torch."):
            yield kind, "wait", wrap(kind.wait)


def _batches(observer: Observer, batches: _Batches) -> _Wrappers:
    """Calls that NCCL coalesces have no work of their own: one at the end stands for them all."""
    start, end = _START_BATCH.get(), _END_BATCH.get()

    def start_coalescing(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        start(group, *args, **kwargs)
        batches[group] = []

    def end_coalescing(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        tokens = batches.pop(group, [])
        work = end(group, *args, **kwargs)
        if work is not None:
            observer.started(work, tokens)
        return work

    yield *_START_BATCH.locate(), start_coalescing
    yield *_END_BATCH.locate(), end_coalescing


def _creations(observer: Observer) -> _Wrappers:
    create = _CREATE_GROUP.get()
    split: Any = _SPLIT.get() if _SPLIT.exists() else None

    def new_process_group_helper(
        size: int, rank: int, ranks: list[int], backend: str, store: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if ranks:
            name = args[0] if args else kwargs["group_name"]
            description = kwargs.get("group_desc") or "undefined"
            observer.creating(GroupFacts(name, ranks, description, str(backend)))
        else:
            # Under the prefix that the job's own store will have once it is initialised.
            observer.joining(rank, size, str(backend), dist.PrefixStore("0/", store))
        return create(size, rank, ranks, backend, store, *args, **kwargs)

    def split_group(parent: dist.ProcessGroup, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        observer.calling(LiveCall("split_group", parent))
        if parent.rank() in ranks and "group_name" in kwargs:
            members = [dist.get_global_rank(parent, rank) for rank in ranks]
            description = kwargs.get("group_desc") or "undefined"
            backend = str(dist.get_backend(parent))
            observer.creating(GroupFacts(kwargs["group_name"], members, description, backend, True))
        return split(parent, ranks, *args, **kwargs)

    yield *_CREATE_GROUP.locate(), new_process_group_helper
    if split is not None:
        yield *_SPLIT.locate(), split_group


def _destroy_process_group(
    observer: Observer, proceed: Callable[..., None], group: dist.ProcessGroup | None = None
) -> None:
    observer.destroying(whole_job=group is None or group is dist.group.WORLD)
    proceed(group)

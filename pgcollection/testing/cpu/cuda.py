"""CPU stand-ins for the parts of CUDA that Megatron's training path uses."""

import functools
import inspect
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._dynamo.trace_rules import clear_lru_cache
from torch.utils._device import _device_constructors

from pgcollection.compat.intercept import intercept
from pgcollection.compat.overlay import Overlay
from pgcollection.compat.torch import c10d

_CPU = torch.device("cpu")
_FACTORIES = (
    *("arange", "as_tensor", "empty", "eye", "full", "linspace", "ones", "tensor", "zeros"),
    *("rand", "randint", "randn", "randperm"),
    *("empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"),
)
# Loaded ahead, where the release has them, so that forked ranks do not each pay for it.
_IMPORTED_WHILE_TRAINING = (
    "extensions.transformer_engine_spec_provider",
    "inference.contexts.attention_context.triton.tensor_ops",
    "models.gpt.experimental_attention_variant_module_specs",
    "models.hybrid.hybrid_block",
    "models.mimo",
)

_Replacement = tuple[object, str, object]


@contextmanager
def cuda_stand_ins() -> Iterator[None]:
    """Serve CUDA's devices, streams and random state from the CPU until the block ends."""
    # Whatever captures torch's functions must do so first, or it would keep ours for ever: the
    # modules that _megatron imports, and the cached table behind `with torch.device(...)`.
    replacements = [*_megatron(), *_devices(), *_hardware(), *_streams(), *_random_state()]
    _device_constructors()
    with ExitStack() as stack:
        # Megatron's fused functions would each take seconds to compile, and need a C++ compiler.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(clear_lru_cache)  # Dynamo's table of torch's functions may list ours.
        for owner, name, stand_in in replacements:
            stack.enter_context(patch.object(owner, name, _distinct(stand_in)))
        stack.enter_context(intercept(dist.init_process_group, _gloo_for_nccl))
        stack.enter_context(intercept(dist.new_group, _gloo_group_for_nccl))
        stack.enter_context(intercept(dist.barrier, _barrier_without_devices))
        stack.enter_context(intercept(dist.all_gather, _uneven_all_gather))
        yield


def _gloo_for_nccl(
    proceed: Callable[..., None], backend: str | None = None, *args: object, **kwargs: object
) -> None:
    if backend is None or "nccl" in backend:
        backend, kwargs = "gloo", kwargs | {"device_id": None, "pg_options": None}
    proceed(backend, *args, **kwargs)


def _gloo_group_for_nccl(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "nccl" in (kwargs.get("backend") or "") and not c10d.is_fake():  # A preflight notes it.
        kwargs |= {"backend": "gloo", "pg_options": None}
    return proceed(*args, **kwargs)


def _barrier_without_devices(
    proceed: Callable[..., object], *args: object, **kwargs: object
) -> object:
    return proceed(*args, **kwargs | {"device_ids": None})


def _uneven_all_gather(
    proceed: Callable[..., Any],
    tensor_list: list[torch.Tensor],
    tensor: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Expert tensor parallelism gathers parts of unequal sizes. NCCL can; Gloo needs padding."""
    sizes = [part.numel() for part in tensor_list]
    if len(set(sizes)) < 2 or c10d.is_fake() or tensor.numel() != sizes[dist.get_rank(group)]:
        return proceed(tensor_list, tensor, group, async_op)
    own = torch.nn.functional.pad(tensor.detach().flatten(), (0, max(sizes) - tensor.numel()))
    padded = [torch.empty_like(own) for _ in sizes]
    work = proceed(padded, own, group, async_op)
    if work is not None:
        work.wait()
    for part, received in zip(tensor_list, padded, strict=True):
        part.detach().copy_(received[: part.numel()].view_as(part))
    return work


def _distinct(stand_in: Any) -> object:
    """Dynamo refuses to find one function under two of torch's names."""
    if stand_in is _nothing or inspect.isbuiltin(stand_in):
        return lambda *args, **kwargs: stand_in(*args, **kwargs)
    return stand_in


def _devices() -> Iterator[_Replacement]:
    for name in _FACTORIES:
        yield torch, name, _with_cpu_device(getattr(torch, name))
    for name in ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"):
        yield torch.Tensor, name, _with_cpu_device(getattr(torch.Tensor, name))
    move, type_of = torch.Tensor.to, torch.Tensor.type

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args:
            args = (_cpu_for_cuda(args[0]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = _cpu_for_cuda(kwargs["device"])
        return move(tensor, *args, **kwargs)

    def cuda_type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The optimizers recognise parameters by names such as ``torch.cuda.FloatTensor``."""
        if dtype is None:
            return type_of(tensor).replace("torch.cuda.", "torch.").replace("torch.", "torch.cuda.")
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.cuda.", "torch.")
        return type_of(tensor, dtype, *args, **kwargs)

    yield torch.Tensor, "to", to
    yield torch.Tensor, "type", cuda_type
    yield torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor
    yield torch.Tensor, "pin_memory", lambda tensor, *args, **kwargs: tensor
    yield torch.cuda, "current_device", lambda: _CPU
    yield torch.cuda, "set_device", _nothing


def _hardware() -> Iterator[_Replacement]:
    """No GPU is there, even where this fork's parent saw one. Code that does not ask gets these."""
    properties = SimpleNamespace(name="cpu", major=9, minor=0, total_memory=1 << 36)
    yield torch.cuda, "is_available", lambda: False
    yield torch.cuda, "device_count", lambda: 0
    yield torch.accelerator, "is_available", lambda: False
    yield torch.cuda, "get_device_properties", lambda device=None: properties
    yield torch.cuda, "memory_stats", lambda device=None: defaultdict(int)
    yield torch.cuda, "device_memory_used", lambda device=None: 0
    yield torch.cuda, "reset_peak_memory_stats", _nothing
    yield torch.cuda.nvtx, "range_push", _nothing
    yield torch.cuda.nvtx, "range_pop", _nothing


def _cpu_for_cuda(device: object) -> object:
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return _CPU if named or type(device) is int else device


def _with_cpu_device(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def on_cpu(*args: object, **kwargs: object) -> torch.Tensor:
        if "device" in kwargs:
            kwargs["device"] = _cpu_for_cuda(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return on_cpu


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class _Event:
    """CPU work is done when its call returns, so there is never anything to wait for."""

    __init__ = wait = synchronize = _nothing

    def record(self, stream: object = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end._recorded - self._recorded)

    def query(self) -> bool:
        return True


class _Stream(_Event):
    wait_stream = wait_event = _nothing

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


def _streams() -> Iterator[_Replacement]:
    only_stream = _Stream()
    yield torch.cuda, "Event", _Event
    yield torch.cuda, "Stream", _Stream
    yield torch.cuda, "current_stream", lambda device=None: only_stream
    yield torch.cuda, "default_stream", lambda device=None: only_stream
    yield torch.cuda, "stream", nullcontext
    yield torch.cuda, "synchronize", _nothing
    yield torch.cuda, "is_current_stream_capturing", lambda: False
    yield torch.Tensor, "record_stream", _nothing


def _random_state() -> Iterator[_Replacement]:
    """CUDA's generator becomes the default CPU one, which initialisation and dropout draw from."""
    generator = torch.default_generator
    for module in (torch.cuda, torch.cuda.random):
        yield module, "manual_seed", generator.manual_seed
        yield module, "manual_seed_all", generator.manual_seed
        yield module, "initial_seed", generator.initial_seed
        yield module, "get_rng_state", lambda device=None: generator.get_state()
        yield module, "set_rng_state", lambda new_state, device=None: generator.set_state(new_state)
    yield torch.cuda, "default_generators", defaultdict(lambda: generator)


def _megatron() -> Iterator[_Replacement]:
    def to_host(tensor: object, as_numpy: bool = False, record_stream: bool = False) -> object:
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    for name in _IMPORTED_WHILE_TRAINING:
        with suppress(ImportError):
            import_module(f"megatron.core.{name}")
    random = import_module("megatron.core.tensor_parallel.random")
    dispatcher = import_module("megatron.core.transformer.moe.token_dispatcher")
    rope = import_module("megatron.core.models.common.embeddings.rotary_pos_embedding")
    # _set_cuda_rng_state, which other modules import by name, queues its work through this.
    yield random, "_lazy_call", lambda work: work()
    # One generator serves as both here, which the RNG tracker would remark on at every use.
    log = logging.getLogger(random.__name__)
    yield log, "filters", [*log.filters, lambda record: "CPU RNG state" not in record.getMessage()]
    yield dispatcher, "maybe_move_tensor_to_cpu", to_host
    # It calls torch.device("cuda", current_device()).
    yield rope, "torch", Overlay(torch, device=lambda *args: _CPU)

"""CPU stand-ins for the parts of CUDA that Megatron's training path uses."""

import functools
import inspect
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from pgcollection.compat.overlay import Overlay
from pgcollection.compat.patches import Feature, Handler, Target

FEATURE = Feature("megatron_on_cpu")
_CPU = torch.device("cpu")
_FACTORIES = (
    *("arange", "as_tensor", "empty", "eye", "full", "linspace", "ones", "tensor", "zeros"),
    *("rand", "randint", "randn", "randperm"),
    *("empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"),
    *(f"Tensor.new_{kind}" for kind in ("empty", "full", "ones", "tensor", "zeros")),
)
# Loaded ahead, where the release has them, so that forked ranks do not each pay for it.
_IMPORTED_WHILE_TRAINING = (
    "extensions.transformer_engine_spec_provider",
    "inference.contexts.attention_context.triton.tensor_ops",
    "models.gpt.experimental_attention_variant_module_specs",
    "models.hybrid.hybrid_block",
    "models.mimo",
    "transformer.multi_latent_attention",
)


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


def _cpu_for_cuda(device: object) -> object:
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return _CPU if named or type(device) is int else device


def _create(proceed: Handler, *args: object, **kwargs: object) -> object:
    if "device" in kwargs:
        kwargs["device"] = _cpu_for_cuda(kwargs["device"])
    kwargs.pop("pin_memory", None)
    return proceed(*args, **kwargs)


def _to(proceed: Handler, tensor: torch.Tensor, *args: object, **kwargs: object) -> Any:
    if args:
        args = (_cpu_for_cuda(args[0]), *args[1:])
    return _create(proceed, tensor, *args, **kwargs)


def _type(proceed: Handler, tensor: object, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The optimizers recognise parameters by names such as ``torch.cuda.FloatTensor``."""
    if dtype is None:
        return proceed(tensor).replace("torch.cuda.", "torch.").replace("torch.", "torch.cuda.")
    if isinstance(dtype, str):
        dtype = dtype.replace("torch.cuda.", "torch.")
    return proceed(tensor, dtype, *args, **kwargs)


def _to_host(tensor: object, as_numpy: bool = False, record_stream: bool = False) -> object:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


_ONLY_STREAM = _Stream()
_PROPERTIES = SimpleNamespace(name="cpu", major=9, minor=0, total_memory=1 << 36)
# CUDA's generator becomes the default CPU one, which initialisation and dropout draw from.
_GENERATOR = torch.default_generator
_RANDOM_STATE = {
    "manual_seed": _GENERATOR.manual_seed,
    "manual_seed_all": _GENERATOR.manual_seed,
    "initial_seed": _GENERATOR.initial_seed,
    "get_rng_state": lambda device=None: _GENERATOR.get_state(),
    "set_rng_state": lambda new_state, device=None: _GENERATOR.set_state(new_state),
}
_CUDA = {
    "current_device": lambda: _CPU,
    "set_device": _nothing,
    # No GPU is there, even where this fork's parent saw one. Code that does not ask gets the rest.
    "is_available": lambda: False,
    "device_count": lambda: 0,
    "get_device_properties": lambda device=None: _PROPERTIES,
    "get_device_capability": lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
    "memory_stats": lambda device=None: defaultdict(int),
    "device_memory_used": lambda device=None: 0,
    "reset_peak_memory_stats": _nothing,
    "nvtx.range_push": _nothing,
    "nvtx.range_pop": _nothing,
    "Event": _Event,
    "Stream": _Stream,
    "current_stream": lambda device=None: _ONLY_STREAM,
    "default_stream": lambda device=None: _ONLY_STREAM,
    "stream": nullcontext,
    "synchronize": _nothing,
    "is_current_stream_capturing": lambda: False,
    "default_generators": defaultdict(lambda: _GENERATOR),
    **_RANDOM_STATE,
    **{f"random.{name}": stand_in for name, stand_in in _RANDOM_STATE.items()},
}
_WRAPPED: dict[str, Any] = dict.fromkeys(_FACTORIES, _create)
_WRAPPED |= {"Tensor.to": _to, "Tensor.type": _type}
_ELSEWHERE = {
    "torch:accelerator.is_available": lambda: False,
    "torch:Tensor.cuda": lambda tensor, *args, **kwargs: tensor,
    "torch:Tensor.pin_memory": lambda tensor, *args, **kwargs: tensor,
    "torch:Tensor.record_stream": _nothing,
    # `_set_cuda_rng_state`, which other modules import by name, queues its work through this.
    "megatron.core.tensor_parallel.random:_lazy_call": lambda work: work(),
    "megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu": _to_host,
    "megatron.core.fusions.fused_softmax:FusedScaleMaskSoftmax.is_kernel_available": _nothing,
    # It calls torch.device("cuda", current_device()).
    "megatron.core.models.common.embeddings.rotary_pos_embedding:torch": Overlay(
        torch, device=lambda *args: _CPU
    ),
}
_FACTORY_TABLE = FEATURE.needs("torch.utils._device:_device_constructors")
_CLEAR_DYNAMO_TABLE = FEATURE.needs("torch._dynamo.trace_rules:clear_lru_cache")
_START_LOADER = FEATURE.needs("torch.utils.data:DataLoader.__iter__")


def _distinct(stand_in: Any) -> object:
    """Dynamo refuses to find one function under two of torch's names."""
    if stand_in is _nothing or inspect.isbuiltin(stand_in):
        return lambda *args, **kwargs: stand_in(*args, **kwargs)
    return stand_in


def _wrap(handler: Handler, target: Target) -> AbstractContextManager[object]:
    """`Target.intercept` for a builtin."""
    builtin = target.get()
    return target.replace(functools.wraps(builtin)(lambda *a, **kw: handler(builtin, *a, **kw)))


for _name, _stand_in in _CUDA.items():
    FEATURE.replaces(f"torch.cuda:{_name}", _distinct(_stand_in))
for _path, _stand_in in _ELSEWHERE.items():
    FEATURE.replaces(_path, _distinct(_stand_in))
for _name, _handler in _WRAPPED.items():
    FEATURE.patches(f"torch:{_name}")(functools.partial(_wrap, _handler))


@FEATURE.patches("megatron.training.initialize:torch", releases=">=0.21")
@contextmanager
def _let_training_start(target: Target) -> Iterator[None]:
    """It builds no grid unless it sees a GPU. torch itself must go on seeing none."""
    cuda = Overlay(torch.cuda, is_available=lambda: True, device_count=lambda: 1)
    with target.replace(Overlay(torch, cuda=cuda)), _START_LOADER.intercept(_keep_random_state):
        yield


def _keep_random_state(proceed: Handler, loader: object) -> object:
    """A loader draws a seed when it starts, as after resuming. Here that would shift dropout."""
    with torch.random.fork_rng(devices=[]):
        return proceed(loader)


@contextmanager
def stand_ins() -> Iterator[None]:
    """Serve CUDA's devices, streams and random state from the CPU until the block ends."""
    # Whatever captures torch's functions must do so first, or it would keep ours for ever:
    # Megatron's modules, and the cached table behind `with torch.device(...)`.
    for name in _IMPORTED_WHILE_TRAINING:
        with suppress(ImportError):
            import_module(f"megatron.core.{name}")
    _FACTORY_TABLE.get()()
    with ExitStack() as stack:
        # Megatron's fused functions would each take seconds to compile, and need a C++ compiler.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(_CLEAR_DYNAMO_TABLE.get())  # Its table of torch's functions may list ours.
        stack.enter_context(FEATURE.applied())
        # One generator serves as both here, which the RNG tracker would remark on at every use.
        log = logging.getLogger("megatron.core.tensor_parallel.random")
        log.addFilter(quiet := lambda record: "CPU RNG state" not in record.getMessage())
        stack.callback(log.removeFilter, quiet)
        yield

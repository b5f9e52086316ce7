"""Process-wide variables of Megatron and Transformer Engine, of which each grid has its own."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pgcollection.compat.patches import Feature, Target
from pgcollection.grid.errors import GridError
from pgcollection.groups.state import GridState

#: The state of the global grid, and of code that is on no grid.
PROCESS = GridState()

#: Each variable, with what makes its value in a new process.
_Table = Mapping[Target, Callable[[], object]]
_CORE = "megatron.core"


def _none() -> None:
    return None


TRACKERS = Feature("use_process_groups")
_RANDOM = f"{_CORE}.tensor_parallel.random"
_MOE = f"{_CORE}.transformer.moe"
_MTP = f"{_CORE}.transformer.multi_token_prediction"
_DSA = f"{_CORE}.transformer.experimental_attention_variant.dsa"
_TRACKERS: _Table = {
    TRACKERS.needs(f"{_RANDOM}:_CUDA_RNG_STATE_TRACKER"): _none,
    TRACKERS.needs(f"{_RANDOM}:_CUDA_RNG_STATE_TRACKER_INITIALIZED"): bool,
    TRACKERS.needs(
        "transformer_engine.pytorch.distributed:_ALL_ACTIVE_RNG_STATES", releases=">=1.5"
    ): dict,
    TRACKERS.needs(f"{_MOE}.moe_utils:_MOE_LAYER_WISE_LOGGING_TRACKER", releases="<0.18"): dict,
    TRACKERS.needs(f"{_MOE}.moe_logging:_MOE_METRICS_TRACKER", releases=">=0.18"): _none,
    TRACKERS.needs(f"{_MTP}:MTPLossLoggingHelper.tracker", releases=">=0.16"): dict,
    TRACKERS.needs(f"{_DSA}:DSAIndexerLossLoggingHelper.tracker", releases=">=0.16"): dict,
    # Kept by name, such as "tp", whichever group made them.
    TRACKERS.needs(
        f"{_CORE}.inference.symmetric_memory:SymmetricMemoryManager._buffers", releases=">=0.17"
    ): dict,
    # One DDP with reduce_scatter_with_fp32_accumulation replaces this function for all.
    TRACKERS.needs(
        f"{_CORE}.distributed.param_and_grad_buffer:dist_reduce_scatter_func", releases=">=0.16"
    ): lambda: torch.distributed.reduce_scatter_tensor,
}

GRAPHS = Feature("CUDA graphs on several grids")
_LOCAL = f"{_CORE}.transformer.cuda_graphs"
_RECORD = f"{_LOCAL}:_CudagraphGlobalRecord"
_WHOLE_STEP = f"{_CORE}.full_cuda_graph:FullCudaGraphWrapper"
_OPTIMIZER = f"{_CORE}.optimizer.optimizer_cuda_graph:OptimizerCudaGraphWrapper"
_PHASES = ("training", "validation")
_DELETE_GRAPHS = GRAPHS.needs(f"{_LOCAL}:delete_cuda_graphs")
_GRAPH_POOL = GRAPHS.needs(f"{_LOCAL}:CudaGraphManager.global_mempool")
_STREAM = GRAPHS.needs(f"{_LOCAL}:CudaGraphManager.global_capture_stream", releases=">=0.21")
_IS_CAPTURED = GRAPHS.needs(f"{_RECORD}.cudagraph_created")
_GRAPHS: _Table = {
    _GRAPH_POOL: _none,
    _STREAM: _none,
    _IS_CAPTURED: bool,
    GRAPHS.needs(f"{_LOCAL}:_GTP_RUNNER_STREAMS", releases=">=0.19"): list,
    GRAPHS.needs(f"{_RECORD}.cudagraph_record"): list,
    GRAPHS.needs(f"{_RECORD}.cudagraph_inference_record"): list,
    GRAPHS.needs(f"{_RECORD}.captured_runners", releases=">=0.21"): weakref.WeakSet,
    GRAPHS.needs(f"{_WHOLE_STEP}.curr_iteration"): lambda: dict.fromkeys(_PHASES, 0),
    GRAPHS.needs(f"{_WHOLE_STEP}.cuda_graph"): lambda: dict.fromkeys(_PHASES),
    GRAPHS.needs(f"{_WHOLE_STEP}.result"): lambda: dict.fromkeys(_PHASES),
    GRAPHS.needs(f"{_CORE}.full_cuda_graph:StaticBufferLoader.static_buffers"): lambda: {
        phase: [] for phase in _PHASES
    },
    GRAPHS.needs(f"{_OPTIMIZER}.curr_iteration", releases=">=0.17"): int,
    GRAPHS.needs(f"{_OPTIMIZER}.cuda_graph", releases=">=0.17"): _none,
    GRAPHS.needs(f"{_OPTIMIZER}.result", releases=">=0.17"): _none,
}

_FP8 = Feature("FP8 on several grids")
_FP8_MANAGER = _FP8.needs(
    "transformer_engine.pytorch.quantization:FP8GlobalStateManager",
    "transformer_engine.pytorch.fp8:FP8GlobalStateManager",
)


@dataclasses.dataclass(eq=False)
class _Holder:
    state: GridState


class Variables:
    """Variables that hold the values of the grid that asked last and still wants them."""

    def __init__(self, table: _Table) -> None:
        self._table = table
        self._holders: list[_Holder] = []
        self._installed = PROCESS
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def of(self, state: GridState) -> Iterator[None]:
        """Give the variables this grid's values. Such blocks may end in any order."""
        holder = _Holder(state)
        try:
            self._holders.append(holder)
            self._follow_holders()
            yield
        finally:
            self._holders = [other for other in self._holders if other is not holder]
            self._follow_holders()

    def reset(self) -> None:
        self._install({})

    def is_installed(self, state: GridState) -> bool:
        return state is self._installed

    def _follow_holders(self) -> None:
        with self._lock:
            wanted = self._holders[-1].state if self._holders else PROCESS
            # Within one grid the values stay in place, for another thread may be using them.
            if wanted is not self._installed:
                self._installed.saved[self] = self._capture()
                self._install(wanted.saved.pop(self, {}))
                self._installed = wanted

    def _capture(self) -> dict[Any, Any]:
        return {target: target.get() for target in self._table if target.is_imported()}

    def _install(self, values: Mapping[Any, Any]) -> None:
        """A variable with no value gets that of a new process."""
        for target, make_initial in self._table.items():
            if target.is_imported():
                target.set(values[target] if target in values else make_initial())


class _Trackers(Variables):
    """With torch's default random state, of which a new grid starts with a copy."""

    def _capture(self) -> dict[Any, Any]:
        values = super()._capture() | {"cpu": torch.get_rng_state()}
        if torch.cuda.is_available():
            values["cuda"] = torch.cuda.get_rng_state()
        return values

    def _install(self, values: Mapping[Any, Any]) -> None:
        super()._install(values)
        if "cpu" in values:
            torch.set_rng_state(values["cpu"])
        if "cuda" in values:
            torch.cuda.set_rng_state(values["cuda"])


class _Graphs(Variables):
    """Megatron runs a model on a side stream until it is captured, and then leaves that stream."""

    def _install(self, values: Mapping[Any, Any]) -> None:
        super()._install(values)
        stream = values.get(_STREAM)
        if stream is None or values[_IS_CAPTURED] or stream == torch.cuda.current_stream():
            return
        if not torch.cuda.is_current_stream_capturing():  # Another grid's capture has left it.
            stream.wait_stream(torch.cuda.current_stream())
            torch.cuda.set_stream(stream)


class _Fp8(Variables):
    """Whatever data Transformer Engine's manager holds, which differs between its releases."""

    def _capture(self) -> dict[Any, Any]:
        if not _FP8_MANAGER.is_imported():
            return {}
        values = {}
        for name, value in vars(_FP8_MANAGER.get()).items():
            if not name.startswith("__") and not inspect.isroutine(value):
                values[name] = value
        return values

    def _install(self, values: Mapping[Any, Any]) -> None:
        if _FP8_MANAGER.is_imported() and not values:
            _FP8_MANAGER.get().reset()
        for name, value in values.items():
            setattr(_FP8_MANAGER.get(), name, value)


#: The RNG tracker, the default random state, the loss trackers and DDP's reduce-scatter.
trackers = _Trackers(_TRACKERS)
#: Megatron's record of CUDA graphs.
graphs = _Graphs(_GRAPHS)
#: The amax histories and scales of delayed scaling, all of which each autocast reduces at its end.
fp8 = _Fp8({})


def is_quantizing() -> bool:
    """Whether the program has opened a context of Transformer Engine, which a switch would lose."""
    if not _FP8_MANAGER.is_imported():
        return False
    manager = _FP8_MANAGER.get()
    return bool(manager.is_fp8_enabled() or manager.with_fp8_parameters())


def check_outside_delayed_autocast(state: GridState) -> None:
    """Its end would update the scales of the grid around the block, and never the block's."""
    manager = _FP8_MANAGER.get()
    if manager.is_fp8_enabled() and not fp8.is_installed(state):
        recipe = manager.get_fp8_recipe()
        if recipe.delayed() or getattr(recipe, "custom", bool)():
            raise GridError(
                "use_process_groups cannot enter another grid inside Transformer Engine's autocast "
                "with delayed scaling. Enter the block first, and the autocast inside it."
            )


def is_stateful(config: object) -> bool:
    """Whether such a model keeps FP8 state or CUDA graphs in the process's variables."""
    return _uses_graphs(config) or _is_quantized(config)


def _uses_graphs(config: object) -> bool:
    return getattr(config, "cuda_graph_impl", "none") != "none"


def _is_quantized(config: object) -> bool:
    return any(getattr(config, name, None) for name in ("fp8", "fp4", "quant_recipe"))


def check_can_separate(config: object) -> None:
    """Refuse a model whose state we could not keep apart from that of other grids."""
    if _uses_graphs(config):
        GRAPHS.check()
    if _is_quantized(config) and "transformer_engine.pytorch" in sys.modules:
        _FP8.check()


def release(state: GridState) -> None:
    """Drop what a grid holds, while its groups still live."""
    with graphs.of(state), fp8.of(state):
        if _GRAPH_POOL.is_imported() and _GRAPH_POOL.get() is not None:
            _DELETE_GRAPHS.get()()
        graphs.reset()
        fp8.reset()

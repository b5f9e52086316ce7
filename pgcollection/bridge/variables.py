"""Process-wide variables of Megatron and Transformer Engine, of which each grid has its own."""

import contextlib
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pgcollection.compat.megatron.globals import SETTINGS
from pgcollection.compat.patches import Feature, Target
from pgcollection.grid.errors import GridError
from pgcollection.groups.state import GridState, state_of

#: The state of the global grid, and of code that is on no grid.
PROCESS = GridState()


class Variables:
    """Variables that hold the values of the grid that asked last and still wants them."""

    def __init__(self, feature: str) -> None:
        self.feature = Feature(feature)
        self.installed = PROCESS
        self._table: dict[Target, Callable[[], object]] = {}
        self._holders: dict[object, GridState] = {}
        self._lock = threading.RLock()

    def add(
        self, path: str, new: Callable[[], object] = lambda: None, releases: str = ""
    ) -> Target:
        """Declare a variable, with what makes its value in a new process."""
        target = self.feature.needs(path, releases=releases)
        self._table[target] = new
        return target

    @contextlib.contextmanager
    def of(self, state: GridState) -> Iterator[None]:
        """Give the variables this grid's values. Such blocks may end in any order."""
        holder = object()
        try:
            self._holders[holder] = state
            self._follow_holders()
            yield
        finally:
            self._holders.pop(holder, None)
            self._follow_holders()

    def _follow_holders(self) -> None:
        with self._lock:
            wanted = [PROCESS, *self._holders.values()][-1]
            # Within one grid the values stay in place, for another thread may be using them.
            if wanted is not self.installed:
                self.installed.saved[self] = self.capture()
                self.install(wanted.saved.pop(self, {}))
                self.installed = wanted

    def capture(self) -> dict[Any, Any]:
        return {target: target.get() for target in self._table if target.is_imported()}

    def install(self, values: Mapping[Any, Any]) -> None:
        """A variable with no value gets that of a new process."""
        for target, new in self._table.items():
            if target.is_imported():
                target.set(values[target] if target in values else new())


class _Trackers(Variables):
    """With torch's default random state, of which a new grid starts with a copy."""

    def capture(self) -> dict[Any, Any]:
        values = super().capture() | {"cpu": torch.get_rng_state()}
        if torch.cuda.is_available():
            values["cuda"] = torch.cuda.get_rng_state()
        return values

    def install(self, values: Mapping[Any, Any]) -> None:
        super().install(values)
        if "cpu" in values:
            torch.set_rng_state(values["cpu"])
        if "cuda" in values:
            torch.cuda.set_rng_state(values["cuda"])


class _Graphs(Variables):
    """Megatron runs a model on a side stream until it is captured, and then leaves that stream."""

    def install(self, values: Mapping[Any, Any]) -> None:
        super().install(values)
        stream = values.get(_STREAM)
        if stream is None or values[_IS_CAPTURED] or stream == torch.cuda.current_stream():
            return
        if not torch.cuda.is_current_stream_capturing():  # Another grid's capture has left it.
            stream.wait_stream(torch.cuda.current_stream())
            torch.cuda.set_stream(stream)


class _Fp8(Variables):
    """Whatever data Transformer Engine's manager holds, which differs between its releases."""

    def capture(self) -> dict[Any, Any]:
        if not _FP8_MANAGER.is_imported():
            return {}
        values = {}
        for name, value in vars(_FP8_MANAGER.get()).items():
            if not name.startswith("__") and not inspect.isroutine(value):
                values[name] = value
        return values

    def install(self, values: Mapping[Any, Any]) -> None:
        if _FP8_MANAGER.is_imported() and not values:
            _FP8_MANAGER.get().reset()
        for name, value in values.items():
            setattr(_FP8_MANAGER.get(), name, value)


_CORE = "megatron.core"
_LAYERS = f"{_CORE}.transformer"

#: The random state, the loss trackers, the overrides of the accessors, and DDP's reduce-scatter.
trackers = _Trackers("use_process_groups")
trackers.add(f"{_CORE}.tensor_parallel.random:_CUDA_RNG_STATE_TRACKER")
trackers.add(f"{_CORE}.tensor_parallel.random:_CUDA_RNG_STATE_TRACKER_INITIALIZED", bool)
trackers.add("transformer_engine.pytorch.distributed:_ALL_ACTIVE_RNG_STATES", dict, ">=1.5")
trackers.add(f"{_LAYERS}.moe.moe_utils:_MOE_LAYER_WISE_LOGGING_TRACKER", dict, "<0.18")
trackers.add(f"{_LAYERS}.moe.moe_logging:_MOE_METRICS_TRACKER", releases=">=0.18")
trackers.add(f"{_LAYERS}.multi_token_prediction:MTPLossLoggingHelper.tracker", dict, ">=0.16")
_DSA = f"{_LAYERS}.experimental_attention_variant.dsa"
trackers.add(f"{_DSA}:DSAIndexerLossLoggingHelper.tracker", dict, ">=0.16")
# Kept by name, such as "tp", whichever group made them.
trackers.add(f"{_CORE}.inference.symmetric_memory:SymmetricMemoryManager._buffers", dict, ">=0.17")
# One DDP with reduce_scatter_with_fp32_accumulation replaces this function for all.
_REDUCE_SCATTER = f"{_CORE}.distributed.param_and_grad_buffer:dist_reduce_scatter_func"
trackers.add(_REDUCE_SCATTER, lambda: torch.distributed.reduce_scatter_tensor, ">=0.16")
for _name, _releases in SETTINGS.items():
    trackers.add(f"{_CORE}.parallel_state:{_name}", releases=_releases)

#: Megatron's record of CUDA graphs.
graphs = _Graphs("CUDA graphs on several grids")
_LOCAL, _WHOLE_STEP = f"{_LAYERS}.cuda_graphs", f"{_CORE}.full_cuda_graph"
_OPTIMIZER = f"{_CORE}.optimizer.optimizer_cuda_graph:OptimizerCudaGraphWrapper"
_DELETE_GRAPHS = graphs.feature.needs(f"{_LOCAL}:delete_cuda_graphs")
_GRAPH_POOL = graphs.add(f"{_LOCAL}:CudaGraphManager.global_mempool")
_STREAM = graphs.add(f"{_LOCAL}:CudaGraphManager.global_capture_stream", releases=">=0.21")
_IS_CAPTURED = graphs.add(f"{_LOCAL}:_CudagraphGlobalRecord.cudagraph_created", bool)
graphs.add(f"{_LOCAL}:_GTP_RUNNER_STREAMS", list, ">=0.19")
graphs.add(f"{_LOCAL}:_CudagraphGlobalRecord.cudagraph_record", list)
graphs.add(f"{_LOCAL}:_CudagraphGlobalRecord.cudagraph_inference_record", list)
graphs.add(f"{_LOCAL}:_CudagraphGlobalRecord.captured_runners", weakref.WeakSet, ">=0.21")
graphs.add(f"{_WHOLE_STEP}:FullCudaGraphWrapper.curr_iteration", lambda: _by_phase(int))
graphs.add(f"{_WHOLE_STEP}:FullCudaGraphWrapper.cuda_graph", lambda: _by_phase())
graphs.add(f"{_WHOLE_STEP}:FullCudaGraphWrapper.result", lambda: _by_phase())
graphs.add(f"{_WHOLE_STEP}:StaticBufferLoader.static_buffers", lambda: _by_phase(list))
graphs.add(f"{_OPTIMIZER}.curr_iteration", int, ">=0.17")
graphs.add(f"{_OPTIMIZER}.cuda_graph", releases=">=0.17")
graphs.add(f"{_OPTIMIZER}.result", releases=">=0.17")

#: The amax histories and scales of delayed scaling, all of which each autocast reduces at its end.
fp8 = _Fp8("FP8 on several grids")
_FP8_MANAGER = fp8.feature.needs(
    "transformer_engine.pytorch.quantization:FP8GlobalStateManager",
    "transformer_engine.pytorch.fp8:FP8GlobalStateManager",
)


def _by_phase(new: Callable[[], object] = lambda: None) -> dict[str, object]:
    return {"training": new(), "validation": new()}


def is_quantizing() -> bool:
    """Whether the program has opened a context of Transformer Engine, which a switch would lose."""
    if not _FP8_MANAGER.is_imported():
        return False
    manager = _FP8_MANAGER.get()
    return bool(manager.is_fp8_enabled() or manager.with_fp8_parameters())


def check_outside_delayed_autocast(state: GridState) -> None:
    """Its end would update the scales of the grid around the block, and never the block's."""
    manager = _FP8_MANAGER.get()
    if manager.is_fp8_enabled() and fp8.installed is not state:
        recipe = manager.get_fp8_recipe()
        if recipe.delayed() or getattr(recipe, "custom", bool)():
            raise GridError(
                "use_process_groups cannot enter another grid inside Transformer Engine's autocast "
                "with delayed scaling. Enter the block first, and the autocast inside it."
            )


def used_by(config: object) -> list[Variables]:
    """Which of `graphs` and `fp8` such a model keeps state in."""
    used: list[Variables] = []
    if getattr(config, "cuda_graph_impl", "none") != "none":
        used.append(graphs)
    is_quantized = any(getattr(config, name, None) for name in ("fp8", "fp4", "quant_recipe"))
    if is_quantized and "transformer_engine.pytorch" in sys.modules:
        used.append(fp8)
    return used


def own_state(fields: Mapping[str, object]) -> GridState:
    """The state of a grid that is not the global one. It is released with the grid."""
    state = state_of(fields)
    state.releases.setdefault(__name__, release)
    return state


def release(state: GridState) -> None:
    """Drop what a grid holds, while its groups still live."""
    with graphs.of(state), fp8.of(state):
        if _GRAPH_POOL.is_imported() and _GRAPH_POOL.get() is not None:
            _DELETE_GRAPHS.get()()
        graphs.install({})
        fp8.install({})

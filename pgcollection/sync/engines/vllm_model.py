"""The model of a vLLM worker: what it needs of a checkpoint, and how an update reaches it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import restore_layer_on_meta

from pgcollection.sync.config import BlockScaling, HuggingFaceConfig, read_config
from pgcollection.sync.engines.tracing import Trace, trace_loader
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.fp8 import FP8
from pgcollection.sync.layout.boxes import whole
from pgcollection.sync.layout.inventory import TensorInfo
from pgcollection.sync.models import NamedTensors
from pgcollection.sync.planning.narrowing import Need

# How vLLM's loaders refuse a name or a shape. Other errors come from running on meta tensors.
_REFUSALS = (KeyError, ValueError, AssertionError)


class ServedModel(torch.nn.Module):
    """Its `load` is the target of a sync, which sees by its parameters whether it is asleep."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._model, self._device = engine.model, engine.device
        self._model_config, self._parallel = engine.model_config, engine.parallel_config
        self.config = _config_to_send_for(engine.model_config.hf_config)
        self._is_whole_update = False
        self._finish: Callable[[], None] | None = None

    def find_needs(
        self, tensors: Mapping[int, TensorInfo], config: HuggingFaceConfig
    ) -> list[Need]:
        """Raises LayoutError if loading these tensors would fail, or give a wrong model."""
        names = {name for name, _ in self._model.named_parameters(remove_duplicate=False)}
        tied = names - dict(self._model.named_parameters()).keys()
        with _as_before_loading(self._model):
            served = {name for name, _ in _loadable(self._model, recurse=True)} - tied
            _refuse_plain_casts(self._model, config.fp8)
            trace, obstacle = self._trace(tensors, config.fp8)
            if trace:
                _refuse_parts_of_layers(self._model, trace)
        self._is_whole_update = trace is not None and served <= trace.writes.keys()
        needs = []
        for index, info in tensors.items():
            if trace is None or info.name in trace.kept:
                reason = obstacle or "the engine's loader keeps it for later"
                needs.append(Need(index, (whole(info.shape),), info.scale_shape, reason))
            elif info.name in trace.reads:
                needs.append(_need(index, info, trace, config.fp8))
        return needs

    def load(self, tensors: NamedTensors) -> None:
        """The model is taken apart only now, so an update that is called off leaves it whole."""
        self._finish = self._finish or self._start()
        self._model.load_weights(tensors)

    def finish(self) -> None:
        """Let vLLM redo its own processing of what has been loaded."""
        finish, self._finish = self._finish, None
        if finish:
            finish()
            if self._device.type == "cpu":
                _repack_tied_layers(self._model)

    def _start(self) -> Callable[[], None]:
        """Begin a reload, and return its end.

        vLLM's default from 0.35, the direct reload, refuses a partial update at its end, and some
        models at its start, before it has touched them. The layerwise reload takes both.
        """
        if self._device.type == "cpu":
            _forget_expert_kernels(self._model)
        if self._is_whole_update and hasattr(reload, "start_reload"):
            with suppress(RuntimeError):
                reload.start_reload(self._model)
                return partial(reload.finish_reload, self._model, self._model_config, self._device)
        reload.initialize_layerwise_reload(self._model)
        return partial(reload.finalize_layerwise_reload, self._model, self._model_config)

    def _trace(
        self, tensors: Mapping[int, TensorInfo], fp8: BlockScaling | None
    ) -> tuple[Trace | None, str | None]:
        """The loader's trace, or else why it cannot be relied on."""
        model = self._model
        if self._model_config.quantization and not fp8:
            return None, "the engine quantises it by itself"
        if self._parallel.enable_eplb:
            return None, "the engine moves experts between its workers (EPLB)"
        own = [*model.named_parameters(), *model.named_buffers()]
        for _, tensor in own:
            if hasattr(tensor, "weight_loader"):
                tensor.weight_loader = inspect.unwrap(tensor.weight_loader, stop=_is_original)
        try:
            trace = trace_loader(model.load_weights, own, list(tensors.values()))
        except _REFUSALS as error:
            raise LayoutError(f"the engine's loader refuses the tensors: {error!r}") from error
        except Exception as error:
            return None, f"the engine's loader cannot be traced ({error!r})"
        names = {name for name, tensor in own if tensor.numel()}
        if unseen := trace.reported & names - trace.writes.keys():
            return None, f"the engine loads {min(unseen)} in a way that cannot be traced"
        return trace, None


def _is_original(loader: object) -> bool:
    """A layerwise reload leaves its wrappers on, and between updates they drop what they get."""
    return getattr(loader, "__name__", "") != "online_process_loader"


def _config_to_send_for(hf_config: Any) -> object:
    """An engine whose quantisation cannot be produced gets plain weights, to quantise by itself."""
    try:
        read_config(hf_config)
    except LayoutError:
        plain = hf_config.to_dict()
        for part in (plain, plain.get("text_config") or {}):
            part.pop("quantization_config", None)
        return plain
    return hf_config


def _need(index: int, info: TensorInfo, trace: Trace, fp8: BlockScaling | None) -> Need:
    """The engine's own parameters say what it quantises, whatever its ignore list is made of."""
    boxes, stored_as = trace.reads[info.name], trace.stored_as.get(info.name)
    is_quantised = stored_as == FP8 if stored_as else info.scale_shape is not None
    if fp8 is None or not is_quantised:
        return Need(index, tuple(boxes), None)
    blocks = []
    for box in boxes:  # a scale depends on every element of its block
        spans = list(box)
        for dim, step in ((-2, fp8.rows), (-1, fp8.columns)):
            start, stop = box[dim]
            spans[dim] = start - start % step, min(stop + -stop % step, info.shape[dim])
        blocks.append(tuple(spans))
    return Need(index, tuple(dict.fromkeys(blocks)), fp8.scale_shape(info.shape))


def _refuse_plain_casts(model: torch.nn.Module, fp8: BlockScaling | None) -> None:
    """vLLM would cast our floats into such a parameter, and keep its old scales."""
    for path, module in model.named_modules():
        if getattr(module, "quantizes_on_load", False):
            continue
        for name, tensor in _loadable(module):
            is_plain = tensor.is_floating_point() and tensor.itemsize > 1
            can_be_sent = is_plain or (fp8 and tensor.dtype == FP8)
            if "weight" in name and tensor.ndim > 1 and not can_be_sent:
                raise LayoutError(
                    f"the engine takes {path}.{name} already quantised, as {tensor.dtype}, and "
                    "only block-scaled fp8 can be produced. Start it on an unquantised checkpoint "
                    "with --quantization, so that it quantises by itself"
                )


def _refuse_parts_of_layers(model: torch.nn.Module, trace: Trace) -> None:
    """vLLM keeps a layer that gets nothing, but of one that gets something it loses the rest."""
    for path, module in model.named_modules():
        own = {f"{path}.{name}".lstrip("."): tensor for name, tensor in _loadable(module)}
        if own.keys().isdisjoint(trace.writes):
            continue
        for name, tensor in own.items():
            boxes = trace.writes.get(name, [])
            is_whole = bool(boxes) or not tensor.is_meta  # vLLM leaves a bias where it is
            if tensor.ndim == 3:  # a stack of experts
                is_whole = len({n for box in boxes for n in range(*box[0])}) == len(tensor)
            if not is_whole:
                raise LayoutError(
                    f"the update has a part of the engine's {path}, but not all of {name}. vLLM "
                    "reloads a layer as a whole: leave out all of it with skip=, or none"
                )


def _loadable(module: torch.nn.Module, recurse: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """Its parameters, but for scales, which come with their weights or not at all."""
    for name, tensor in module.named_parameters(recurse=recurse):
        if tensor.numel() and "scale" not in name:
            yield name, tensor


@contextmanager
def _as_before_loading(model: torch.nn.Module) -> Iterator[None]:
    """Meta tensors in the checkpoint's layout stand in for those that vLLM has processed."""
    saved: list[tuple[Any, Any]] = []
    for module in model.modules():
        registries = (module._parameters, module._buffers, module._non_persistent_buffers_set)
        saved += [(registry, registry.copy()) for registry in (*registries, vars(module))]
    try:
        for module in model.modules():
            restore_layer_on_meta(module, get_layerwise_info(module))
        yield
    finally:
        for registry, contents in saved:
            registry.clear()
            registry.update(contents)


def _forget_expert_kernels(model: torch.nn.Module) -> None:
    """On a CPU, vLLM packs the experts only when it makes their kernel, and not after an update."""
    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if getattr(method, "unquantized_backend", None) is not None:
            method.moe_kernel = None


def _repack_tied_layers(model: torch.nn.Module) -> None:
    """On a CPU, a tied output layer has a packed copy of the embedding, which vLLM leaves stale."""
    seen = set()
    for module in model.modules():
        weight, method = getattr(module, "weight", None), getattr(module, "quant_method", None)
        if weight is not None and method is not None and id(weight) in seen:
            method.process_weights_after_loading(module)
        seen.add(id(weight))

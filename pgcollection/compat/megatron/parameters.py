"""How the parameters and persistent buffers of a Megatron model are spread over its grid.

Megatron's marks on a tensor are not enough. ``allreduce`` is wrong in the very cases in which
experts drift apart, and ``tensor_model_parallel`` is missing from layers that were not initialised,
and is set on Transformer Engine's duplicated ones. So the layer that owns a tensor decides.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pgcollection.compat.patches import Feature

_FEATURE = Feature("Reading a model's weights")
_TRANSIENT_BUFFERS = _FEATURE.needs("torch.nn:Module._non_persistent_buffers_set")
_HOOKS = _FEATURE.needs("torch.nn:Module._forward_pre_hooks")
_MAKE_GATHER_HOOK = _FEATURE.needs(
    "megatron.core.distributed:DistributedDataParallel._make_forward_pre_hook"
)

# For a word in the name of a layer's class, how the names of its sharded tensors begin.
_SHARDED_IN = {
    "ColumnParallel": ("weight", "bias"),
    "RowParallel": ("weight",),
    "VocabParallel": ("weight",),
    "GroupedMLP": ("weight",),
    "DotProductAttention": ("softmax_offset",),
}
# A tensor with no memory has its mere offset for an address, which is quicker to ask for.
_LARGEST_OFFSET = 1 << 40


@dataclasses.dataclass(slots=True)
class LocalTensor:
    name: str
    tensor: torch.Tensor
    is_expert: bool
    is_tp_shard: bool
    is_gtp_shard: bool
    is_quantized: bool
    #: If other pipeline stages hold a copy, a name that is the same on all of them.
    tied_as: str | None


def local_tensors(model: nn.Module | Sequence[nn.Module]) -> Iterator[LocalTensor]:
    """This rank's tensors, once any gather of parameters that a step left pending has ended.

    Raises:
        TypeError, ValueError: The message says why the tensors cannot be read.
    """
    chunks: list[Any] = list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise TypeError(
            f"the model must be a module or a list of modules, not {type(model).__name__}"
        )
    for chunk in chunks:  # First, so that a rank which fails below has joined every gather.
        _finish_gathers(chunk)  # What cannot be gathered is as stale on one replica as on another.
    for number, chunk in enumerate(chunks):
        *_, core = wrappers(chunk)
        if hides_parameter_gather(chunk, core):
            raise ValueError(
                "with overlap_param_gather the parameters are stale after a step. Pass the "
                "DistributedDataParallel that wraps the model"
            )
        yield from _walk(core, f"model[{number}]." if len(chunks) > 1 else "")


def wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """The model, then what it wraps (DDP, Float16Module, torch.compile), down to the core."""
    inner: nn.Module | None = model
    while inner is not None:
        yield inner
        inner = inner._modules.get("module", inner._modules.get("_orig_mod"))


def hides_parameter_gather(model: nn.Module, inner: nn.Module) -> bool:
    """Whether a DDP that overlaps the all-gather wraps ``inner``, and is not among the wrappers."""
    if any(hasattr(wrapper, "bucket_groups") for wrapper in wrappers(model)):
        return False
    made_by_ddp = f"{_MAKE_GATHER_HOOK.get().__qualname__}."
    names = [getattr(hook, "__qualname__", "") for hook in _HOOKS.of(inner).values()]
    return any(name.startswith(made_by_ddp) for name in names)


def finish_parameter_gather(model: nn.Module) -> None:
    """With ``overlap_param_gather``, a step leaves parameters stale until the next forward."""
    if not _finish_gathers(model):
        raise ValueError(
            "with reuse_grad_buf_for_mxfp8_param_ag and overlap_param_gather, only the optimizer "
            "holds the last step's weights. Call optimizer.prepare_model_params_for_param_sync() "
            "and then start_param_sync(force_sync=True) of each chunk"
        )


def _finish_gathers(model: nn.Module) -> bool:
    """Whether the parameters are now those of the last step."""
    ddp: Any = next((w for w in wrappers(model) if hasattr(w, "bucket_groups")), None)
    if ddp is None or not ddp.ddp_config.overlap_param_gather:
        return True
    # That buffer holds gradients until the optimizer refills it. A gather would make them weights.
    holds_gradients = getattr(ddp.ddp_config, "reuse_grad_buf_for_mxfp8_param_ag", False)
    is_current = True
    for group in ddp.bucket_groups + ddp.expert_parallel_bucket_groups:
        dispatched = group.param_gather_dispatched
        if holds_gradients and not dispatched:
            is_current = False
        elif getattr(group, "param_sync_via_bucket_group", True):
            group.finish_param_sync(skip_next_bucket_dispatch=True)
            # Left set, it would make the next forward skip the gather of a step yet to be taken.
            group.param_gather_dispatched = dispatched
    return is_current


def _walk(core: nn.Module, chunk_name: str) -> Iterator[LocalTensor]:
    """A large MoE has thousands of layers, so this does as little as it can for each."""
    seen: set[int] = set()
    tied: dict[int, str] = {}
    has_one_rank = functools.cache(_has_one_rank)
    unvisited = [(core, chunk_name, False)]
    while unvisited:
        layer, path, is_expert = unvisited.pop()
        attributes = layer.__dict__
        is_expert = is_expert or attributes.get("is_expert", False)
        if "share_embeddings_and_output_weights" in attributes:
            owner = path.removeprefix(chunk_name).rstrip(".") or "the model"
            tied |= {
                id(weight): f"the tied embedding of {owner}" for weight in _tied_weights(layer)
            }
        if children := attributes["_modules"]:
            for name, child in reversed(children.items()):
                if child is not None:
                    unvisited.append((child, f"{path}{name}.", is_expert or name == "experts"))
        tensors = attributes["_parameters"]
        if attributes["_buffers"]:
            tensors = tensors | _persistent_buffers(layer)
        for name, tensor in tensors.items():
            if tensor is None or (key := id(tensor)) in seen:
                continue
            seen.add(key)
            # A layer on a one-rank group is whole on each rank, even in a tensor-parallel model.
            is_whole = has_one_rank(attributes.get("tp_group"))
            is_tp_shard = not is_whole and _is_tp_shard(layer, name, tensor)
            is_gtp_shard = tensor.__dict__.get("is_gtp_weight_remat", False)
            name = path + name
            is_quantized = _is_quantized(name, tensor)
            yield LocalTensor(
                name, tensor, is_expert, is_tp_shard, is_gtp_shard, is_quantized, tied.get(key)
            )


def _persistent_buffers(layer: nn.Module) -> dict[str, torch.Tensor | None]:
    # Each replica of a batch norm keeps the statistics of its own data.
    if hasattr(layer, "track_running_stats") and not isinstance(layer, nn.SyncBatchNorm):
        return {}
    transient = _TRANSIENT_BUFFERS.of(layer)
    return {name: buffer for name, buffer in layer._buffers.items() if name not in transient}


def _has_one_rank(group: object) -> bool:
    return isinstance(group, dist.ProcessGroup) and group.size() == 1


def _tied_weights(model: nn.Module) -> Iterator[torch.Tensor]:
    """MTP keeps a copy of the embedding also where the output layer is not tied to it."""
    getter = getattr(model, "shared_embedding_or_output_weight", None)
    weight = getter() if getter else None
    if weight is None:
        return
    if model.share_embeddings_and_output_weights or getattr(weight, "shared_embedding", False):
        yield weight


def _is_quantized(name: str, tensor: torch.Tensor) -> bool:
    """Whether its values come from ``dequantize``. Raises if they are not in its memory either."""
    kind = type(tensor)
    if kind is nn.Parameter or kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        # A kernel that read freed memory would take the whole process down.
        if tensor.data_ptr() < _LARGEST_OFFSET and not _has_memory(tensor):
            raise ValueError(f"{name} has no memory, as when it is offloaded or sharded by FSDP")
        return False
    if kind.dequantize is torch.Tensor.dequantize:
        raise ValueError(f"{name} is a {kind.__name__}. Models under FSDP are not supported")
    return True


def _has_memory(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)


def _is_tp_shard(layer: nn.Module, name: str, tensor: torch.Tensor) -> bool:
    attributes = vars(layer)
    layer_class: type = type(layer)
    if name.startswith(_sharded_names(layer_class)):
        return True
    if "parallel_mode" in attributes and attributes["parallel_mode"] in (None, "duplicated"):
        return False
    return bool(vars(tensor).get("tensor_model_parallel"))


@functools.cache
def _sharded_names(layer_class: type) -> tuple[str, ...]:
    for base in layer_class.__mro__:
        for word, names in _SHARDED_IN.items():
            if word in base.__name__:
                return names
    return ()

"""Read what the user gave as a source or a target into an inventory and its live tensors."""

import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import translate
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from pgcollection.compat.megatron.parameters import hides_parameter_gather, wrappers
from pgcollection.compat.patches import Feature
from pgcollection.sync.comparison.megatron import read_settings
from pgcollection.sync.config import SCALE_SUFFIX, stated_settings
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.family import plain_name
from pgcollection.sync.layout import modules, sharding
from pgcollection.sync.layout.inventory import Architecture, GroupRank, Inventory, TensorInfo
from pgcollection.sync.layout.values import dtype_of, is_opaque, is_plain

NamedTensors = list[tuple[str, torch.Tensor]]
Loader = Callable[[NamedTensors], object]
Model = nn.Module | Sequence[nn.Module]

_WIDEN_BIAS = Feature("Syncing a router's expert bias").needs(
    "megatron.core.transformer.moe.router:TopKRouter._maintain_float32_expert_bias"
)
_LAZY = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
# Each mixer but Mamba, followed by an MLP or experts, in a HybridModel's pattern.
_ALTERNATING = re.compile(r"([^ME-][E-])+")
# Trainers that offload are read again in every run, and asking Megatron takes longer than a copy.
_described: weakref.WeakKeyDictionary[nn.Module, tuple[object, list[TensorInfo]]]
_described = weakref.WeakKeyDictionary()


class LocalModel(NamedTuple):
    """This rank's part of the source or the target."""

    inventory: Inventory
    #: In the inventory's order; then the scales of the quantised ones, in the same order.
    tensors: Sequence[torch.Tensor] = ()
    loader: Loader | None = None
    config: object = None  # the target's own Hugging Face config


def read_model(role: str, model: object, groups: object, skip: Sequence[str]) -> LocalModel | None:
    """None if this rank has no part of it. Raises LayoutError for this rank alone."""
    groups = collection(f"{role}_groups", groups)
    if model is None:
        if groups is not None:
            raise LayoutError(f"{role} is None although this rank is in {role}_groups")
        return None
    chunks = chunks_of(model)
    if chunks and all(modules.language_model(core(chunk)) for chunk in chunks):
        return _megatron(role, chunks, groups, skip)
    if role == "source":
        raise LayoutError(
            f"source must be a Megatron model or a list of its chunks, not {type(model).__name__}"
        )
    if isinstance(model, nn.Module):
        named = list(modules.saved_tensors(core(model)))
        return _hugging_face(named, groups, skip, getattr(core(model), "config", None))
    if isinstance(model, Mapping):
        for name, tensor in model.items():
            if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
                raise LayoutError(f"target[{name!r}] must be a tensor under a name")
        return _hugging_face(list(model.items()), groups, skip, config=None)
    if any(is_lazy(model) for is_lazy in _LAZY):
        raise LayoutError(
            "target must load the weights when it is called, which a coroutine or generator "
            "function does not. Wrap it in a function that runs it to its end"
        )
    if callable(model):
        config = getattr(getattr(model, "__self__", None), "config", None)
        inventory = Inventory("callable", settings=stated_settings(config))
        return LocalModel(inventory, loader=model, config=config)
    raise LayoutError(
        "target must be a Megatron or transformers model, a mapping of names to tensors, or a "
        f"callable, not {type(model).__name__}"
    )


def chunks_of(model: object) -> list[nn.Module]:
    """The module, or the modules of a list; nothing for any other kind of model."""
    chunks = list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]
    found = [chunk for chunk in chunks if isinstance(chunk, nn.Module)]
    return found if len(found) == len(chunks) else []


def core(model: nn.Module) -> nn.Module:
    return list(wrappers(model))[-1]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def collection(argument: str, groups: object) -> object:
    """The collection, or None for one that was built for a rank outside its grid."""
    if groups is None:
        return None
    if isinstance(groups, dist.ProcessGroup) or not hasattr(groups, "__dict__"):
        raise LayoutError(
            f"{argument} must be a ProcessGroupCollection, not {type(groups).__name__}"
        )
    is_member = any(isinstance(group, dist.ProcessGroup) for group in vars(groups).values())
    return groups if is_member else None


def without_skipped(
    named: Iterable[tuple[str, Any]], skip: Sequence[str], prefix: str = ""
) -> list[tuple[str, Any]]:
    """The others under their plain names. A pattern may spell a name in full, or plainly."""
    skipped = re.compile("|".join(map(translate, skip)) or "(?!)")
    kept = []
    for name, value in named:
        plain = plain_name(name, prefix)
        if not (skipped.match(name) or skipped.match(plain)):
            kept.append((plain, value))
    return kept


def _place(groups: object, field: str) -> GroupRank | None:
    group = getattr(groups, field, None)
    return GroupRank(group.rank(), group.size()) if isinstance(group, dist.ProcessGroup) else None


def _megatron(
    role: str, chunks: list[nn.Module], groups: object, skip: Sequence[str]
) -> LocalModel:
    if groups is None:
        raise LayoutError(f"{role} is a Megatron model, so {role}_groups must be its collection")
    found = [model for chunk in chunks if (model := modules.language_model(core(chunk)))]
    prefix, first = found[0]
    config = first.config
    if not hasattr(config, "num_attention_heads"):
        raise LayoutError(f"{role} has no TransformerConfig")
    if len(chunks) != (count := config.virtual_pipeline_model_parallel_size or 1):
        raise LayoutError(
            f"{role} has {len(chunks)} of the model's {count} virtual-pipeline chunks. Pass the "
            "list of all of one model's chunks"
        )
    tp, pp, ep, expt_tp = _megatron_places(role, first, groups)
    infos, tensors = [], []
    for chunk, (own_prefix, model) in zip(chunks, found, strict=True):
        if hides_parameter_gather(chunk, model):
            raise LayoutError(
                f"{role} is inside a DistributedDataParallel with overlap_param_gather, so its "
                "parameters may be stale. Pass the wrapper, so that the all-gather can be finished"
            )
        if config.moe_router_enable_expert_bias:
            # Float16Module narrows it, and a router widens it only in its first forward pass.
            for module in model.modules():
                if modules.is_a(module, "TopKRouter"):
                    _WIDEN_BIAS.of(module)()
        named = modules.megatron_tensors(core(chunk), pipelined=pp.size > 1)
        kept = without_skipped(named, skip, own_prefix)
        infos += _megatron_infos(core(chunk), kept, config, groups)
        tensors += [tensor for _, tensor in kept]
    settings = read_settings([model for _, model in found])
    inventory = Inventory(
        "megatron", tuple(infos), tp, pp, ep, expt_tp, _architecture(first), prefix, settings
    )
    return LocalModel(inventory, tensors)


def _megatron_infos(
    chunk: nn.Module, named: NamedTensors, config: object, groups: object
) -> list[TensorInfo]:
    signature = [(name, type(tensor), tensor.shape, tensor.dtype) for name, tensor in named]
    if chunk in _described and _described[chunk][0] == signature:
        return _described[chunk][1]
    found = sharding.describe(chunk, {id(t) for _, t in named}, getattr(groups, "tp", None))
    sharding.add_marks(chunk, found)
    infos, seen = [], set()
    for name, tensor in named:
        shape, dtype = tuple(tensor.shape) or (1,), dtype_of(tensor.dtype)
        info = TensorInfo(name, shape, dtype, opaque=is_opaque(tensor), **found.get(id(tensor), {}))
        obstacle, kind = info.obstacle, "shared_expert" if ".shared_experts." in name else "mlp"
        option = f"moe_{kind}_glu_interleave_size"
        if name in seen:
            obstacle = "two tensors have this name, once their wrappers' names are left out"
        elif ".unnumbered_" in name:
            obstacle = "its layer has no layer_number, so its place in the pipeline is not known"
        elif "experts." in name and ".linear_fc1." in name and getattr(config, option, None):
            obstacle = f"{option} interleaves its gate and up rows, which is not supported"
        seen.add(name)
        infos.append(info._replace(obstacle=obstacle))
    if not any(info.obstacle for info in infos):
        _described[chunk] = signature, infos
    return infos


def _megatron_places(role: str, model: Any, groups: object) -> list[GroupRank]:
    """Another grid's groups would put every shard in the wrong place, so check them."""

    def checked(field: str, option: str) -> GroupRank:
        given = _place(groups, field) or GroupRank()
        own = _place(getattr(model, "pg_collection", None), field)
        if own is None:
            own = GroupRank(given.rank, getattr(model.config, f"{option}_parallel_size"))
        if given != own:
            raise LayoutError(
                f"{role}_groups.{field} has this rank as {given.rank} of {given.size}, but the "
                f"model has it as {own.rank} of {own.size}. Pass the model's own collection"
            )
        return given

    dense = [checked("tp", "tensor_model"), checked("pp", "pipeline_model")]
    if not model.config.num_moe_experts:
        return [*dense, GroupRank(), GroupRank()]
    return [*dense, checked("ep", "expert_model"), checked("expt_tp", "expert_tensor")]


def _architecture(model: Any) -> Architecture:
    config, own = model.config, vars(model)
    hybrid: Literal["paired", "unpaired"] | None = None
    if modules.is_a(model, "HybridModel", "MambaModel"):
        pattern = own.get("hybrid_layer_pattern") or own.get("hybrid_override_pattern") or ""
        decoder = pattern.partition("/")[0].replace("|", "")
        hybrid = "paired" if _ALTERNATING.fullmatch(decoder) else "unpaired"
    return Architecture(
        heads=config.num_attention_heads,
        kv_heads=config.num_query_groups,
        head_dim=config.kv_channels,
        hidden=config.hidden_size,
        layers=config.num_layers // 2 if hybrid == "paired" else config.num_layers,
        linear_heads=getattr(config, "linear_num_key_heads", None) or 0,
        vocabulary=getattr(model, "vocab_size", None),
        tied=getattr(model, "share_embeddings_and_output_weights", False),
        output_gate=config.attention_output_gate,
        zero_centered_norms=config.layernorm_zero_centered_gamma,
        hybrid=hybrid,
    )


def _hugging_face(
    named: NamedTensors, groups: object, skip: Sequence[str], config: object
) -> LocalModel:
    # Scales go with their tensor whatever is skipped: fp8 without its scales would be garbage.
    everything = dict(without_skipped(named, ()))
    infos, tensors, scales = [], [], []
    owners: dict[tuple[torch.device, int], str] = {}
    for name, tensor in without_skipped(named, skip):
        if name.endswith(SCALE_SUFFIX) and name.removesuffix(SCALE_SUFFIX) in everything:
            continue
        info, local = _hugging_face_info(name, tensor), local_part(tensor)
        if not info.obstacle and local.numel() and (address := local.data_ptr()):
            owner = owners.setdefault((local.device, address), name)
            info = info if owner == name else info._replace(same_as=owner)
        if (scale := everything.get(name + SCALE_SUFFIX)) is not None:
            scales.append(scale)
            info = info._replace(scale_shape=tuple(local_part(scale).shape) or (1,))
            if scale.dtype != torch.float32:
                info = info._replace(obstacle=f"its scales are {scale.dtype}, not float32")
        elif "float8" in info.dtype.name and f"{name}_scale" in everything:
            info = info._replace(obstacle="it has scales, but not block scales (weight_scale_inv)")
        infos.append(info)
        tensors.append(tensor)
    tp, pp, ep = (_place(groups, field) or GroupRank() for field in ("tp", "pp", "ep"))
    expt_tp = _place(groups, "expt_tp") or tp
    settings = stated_settings(config)
    inventory = Inventory("hugging_face", tuple(infos), tp, pp, ep, expt_tp, settings=settings)
    return LocalModel(inventory, tensors + scales, config=config)


def _hugging_face_info(name: str, tensor: torch.Tensor) -> TensorInfo:
    local = local_part(tensor)
    obstacle = None if is_plain(local) else f"it is a {type(local).__name__}, not plain memory"
    info = TensorInfo(name, tuple(local.shape) or (1,), dtype_of(local.dtype), obstacle=obstacle)
    if not isinstance(tensor, DTensor):
        return info
    if tensor.device_mesh.get_coordinate() is None:
        return info._replace(obstacle="this rank is outside its mesh. Pass target=None here")
    held = modules.dtensor_part(tensor)
    if held is None:
        return info._replace(obstacle=f"its placements {tensor.placements} are not supported")
    return info._replace(global_shape=tuple(tensor.shape) or (1,), held=held)

"""Bring every copy that a trainer keeps of its weights up to date, once they have been written.

An optimizer steps a main copy and overwrites the parameter with it. Transformer Engine computes
with an FP8 copy until the next step. Either would quietly bring the old weights back.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from pgcollection.compat.patches import Feature

_FP8_COPIES = Feature("Writing into a model that computes in FP8").needs(
    "transformer_engine.pytorch.module.base:TransformerEngineBaseModule._fp8_workspaces"
)


def refreshers_of(modules: Sequence[Any]) -> list[Callable[[], object]]:
    """What redoes the state that these modules derive from their weights."""
    in_fp8 = [module for module in modules if hasattr(type(module), "init_fp8_metadata")]
    # Megatron's own hook, for its inference layers.
    hooks = [module.refresh_cache for module in modules if hasattr(type(module), "refresh_cache")]
    return [partial(_requantise, module) for module in in_fp8] + hooks


@torch.no_grad()
def make_stay(refreshers: Sequence[Callable[[], object]], tensors: Sequence[torch.Tensor]) -> None:
    """``tensors`` are those of a Megatron model that were written."""
    for refresh in refreshers:
        refresh()
    trained = [t for t in tensors if "main_grad" in t.__dict__ or "main_param" in t.__dict__]
    if trained:
        _update_optimizers(set(trained))


def _requantise(module: nn.Module) -> None:
    """In place, as the layer itself does.

    ``set_is_first_microbatch`` would make the next backward pass overwrite the gradients so far,
    and dropping the copies would leave CUDA graphs with freed memory.
    """
    for name, copy in _FP8_COPIES.of(module).items():
        copy.quantize_(getattr(module, name))


def _update_optimizers(written: set[torch.Tensor]) -> None:
    """Unlike ``reload_model_params``, this reaches the copies of a precision-aware optimizer, and
    does not round the main parameters of tensors that were skipped.
    """
    for optimizer in _live_optimizers():
        for parameter, stepped, span in _stepped_tensors(optimizer):
            if parameter not in written:
                continue
            if stepped.dtype != parameter.dtype:  # otherwise it is the parameter, or a view of it
                stepped.copy_(parameter.float().reshape(-1)[span].view_as(stepped))
            _update_inner_copies(optimizer.optimizer, stepped)


def _stepped_tensors(optimizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor, slice]]:
    """Each parameter, the tensor that is stepped in its place, and which elements that holds."""
    if not hasattr(optimizer, "gbuf_ranges"):
        models = chain(*getattr(optimizer, "float16_groups", ()))
        mains = chain(*getattr(optimizer, "fp32_from_float16_groups", ()))
        model_of = dict(zip(mains, models, strict=True))
        for stepped in optimizer.get_parameters():
            yield model_of.get(stepped, stepped), stepped, slice(None)
        return
    spans: dict[torch.Tensor, Any] = {}
    for buffer in optimizer.gbuf_ranges:
        for bucket in chain(*buffer.values()):
            spans |= {parameter: own["param"] for parameter, own in bucket["param_map"].items()}
    models = chain(*optimizer.model_float16_groups, *optimizer.model_fp32_groups)
    mains = chain(*optimizer.shard_fp32_from_float16_groups, *optimizer.shard_fp32_groups)
    views = chain(*optimizer.shard_float16_groups, *optimizer.shard_fp32_groups)
    for parameter, main, view in zip(models, mains, views, strict=True):
        span = slice(spans[parameter].start, spans[parameter].end)
        yield parameter, view if main is None else main, span


def _update_inner_copies(optimizer: Any, stepped: torch.Tensor) -> None:
    if (inner := getattr(optimizer, "param_to_inner_param", {}).get(stepped)) is not None:
        inner.copy_(stepped)  # the optimizer is offloaded, in part or whole
    elif (master := optimizer.state.get(stepped, {}).get("master_param")) is not None:
        if master.dtype == torch.int16:  # only the bits that bf16 lacks
            master.zero_()
        else:
            optimizer.set_scaled_state(stepped, "master_param", stepped.float())


def _live_optimizers() -> list[Any]:
    """A model has no reference to its optimizer, but the garbage collector knows every object."""
    from megatron.core.optimizer import ChainedOptimizer, MegatronOptimizer

    classes = [MegatronOptimizer]
    for known in classes:
        classes += known.__subclasses__()
    # gc.freeze hides objects from the search. Python 3.12 freezes a few hundred by itself.
    if is_frozen := gc.get_freeze_count() > 10_000:
        gc.unfreeze()
    found = [instance for instance in gc.get_referrers(*classes) if type(instance) in classes]
    if is_frozen:
        gc.freeze()
    leaves = [optimizer for optimizer in found if not isinstance(optimizer, ChainedOptimizer)]
    return [optimizer for optimizer in leaves if vars(optimizer).get("optimizer") is not None]

"""Find the language model, the layers and the tensors in a live torch module."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from pgcollection.sync.layout.boxes import Held, all_of, length, share

_IN_LAYER = re.compile(r"(.+?\.layers)\.(\d+)\.(.*)")
_Registry = Mapping[str, torch.Tensor | nn.Module | None]


def is_a(model: nn.Module, *classes: str) -> bool:
    # By name, so that a rank that only serves need not spend seconds importing Megatron.
    return any(base.__name__ in classes for base in type(model).__mro__)


def language_model(model: nn.Module) -> tuple[str, Any] | None:
    """The Megatron model in a module, with the prefix of its tensors; None if there is none."""
    for path, module in model.named_modules():
        if is_a(module, "LanguageModule"):
            return (f"{path}." if path else ""), module
    return ("", model) if is_a(model, "MegatronModule") else None


def saved_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and persistent buffers. Unlike ``state_dict``, this runs no hooks."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".removeprefix("."), tensor


def megatron_tensors(model: nn.Module, pipelined: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """As `saved_tensors`, with layers under their global numbers and out of their wrappers."""
    for name, tensor in saved_tensors(model):
        if match := _IN_LAYER.fullmatch(name):
            stack, position, rest = match.groups()
            if found := numbered_layer(model.get_submodule(f"{stack}.{position}")):
                name = f"{stack}.{found[1] - 1}.{rest.removeprefix(f'{found[0]}.')}"
            elif pipelined and f".{stack}".endswith((".decoder.layers", ".mtp.layers")):
                # On a later stage its position is not its number, so this name is refused.
                name = f"{stack}.unnumbered_{position}.{rest}"
        yield name, tensor


def numbered_layer(entry: nn.Module) -> tuple[str, int] | None:
    """The path of the layer inside its wrappers, and its number, which counts from one."""
    for path, module in entry.named_modules():
        if isinstance(number := vars(module).get("layer_number"), int):
            return path, number
    return None


def registries(modules: Sequence[nn.Module]) -> tuple[list[_Registry], list[_Registry]]:
    """The dicts that hold the modules' own tensors, and those that hold their children."""
    of_tensors: list[_Registry] = [module._parameters for module in modules]
    of_tensors += [module._buffers for module in modules]
    return of_tensors, [module._modules for module in modules]


def dtensor_part(tensor: Any) -> Held | None:
    """What this rank holds of a DTensor; None if its placements do not come to that."""
    mesh, held = tensor.device_mesh, list(all_of(tuple(tensor.shape) or (1,)))
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            dim, stride = placement.dim, int(getattr(placement, "split_factor", 1))
            if length(held[dim]) % stride:
                return None
            held[dim] = share(held[dim], mesh.get_local_rank(axis), mesh.size(axis), stride)
        elif not placement.is_replicate():
            return None
    return tuple(held)

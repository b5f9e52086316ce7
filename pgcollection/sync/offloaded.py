"""``run(weights=...)``: find the tensors that stand in for an offloaded model's own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from pgcollection.compat.megatron.parameters import wrappers
from pgcollection.sync.backends.tensor_memory import is_unmapped
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.layout.inventory import TensorInfo
from pgcollection.sync.snapshot import lacks_memory

#: Tensors to read in place of a model's, by name: one mapping, or one for each chunk.
Weights = Mapping[str, torch.Tensor] | Sequence[Mapping[str, torch.Tensor]]


class Origin(NamedTuple):
    """Where one of a source's tensors is, in the terms of ``named_parameters()``."""

    chunk: int
    names: list[str]  # with the prefix of each wrapper in turn, and under each name if it is tied
    is_buffer: bool


def origins_of(chunks: Sequence[nn.Module], tensors: Sequence[torch.Tensor]) -> list[Origin]:
    origins: dict[int, Origin] = {}
    for number, chunk in enumerate(chunks):
        depth = len(list(wrappers(chunk)))
        for is_buffer, named in ((False, chunk.named_parameters), (True, chunk.named_buffers)):
            for name, tensor in named(remove_duplicate=False):
                origin = origins.setdefault(id(tensor), Origin(number, [], is_buffer))
                origin.names.extend(name.split(".", level)[-1] for level in range(depth))
    return [origins[id(tensor)] for tensor in tensors]


def stand_ins(
    weights: Any, chunks: Sequence[nn.Module], origins: list[Origin], infos: Sequence[TensorInfo]
) -> list[torch.Tensor]:
    mappings = weights if isinstance(weights, list | tuple) else [weights]
    if len(mappings) != len(chunks) or not all(isinstance(each, Mapping) for each in mappings):
        raise LayoutError(
            "weights must be a mapping of names to tensors, or a list with one for each of the "
            f"source's chunks, of which this rank has {len(chunks)}"
        )
    tensors = []
    for (chunk, names, is_buffer), info in zip(origins, infos, strict=True):
        mapping = mappings[chunk]
        tensor = next((mapping[name] for name in names if name in mapping), None)
        if tensor is None and is_buffer:
            own = chunks[chunk].get_buffer(names[0])
            tensor = None if is_unmapped(own) else own
        if not isinstance(tensor, torch.Tensor) or lacks_memory(tensor):
            raise LayoutError(
                f"weights= has no tensor with memory for {names[0]}. Give it this rank's "
                "parameters and freed buffers, under their names in named_parameters()"
            )
        if (tuple(tensor.shape) or (1,)) != info.shape:
            raise LayoutError(
                f"weights= has {names[0]} with the shape {list(tensor.shape)}, but this rank's "
                f"part of it is {list(info.shape)}"
            )
        tensors.append(tensor)
    return tensors

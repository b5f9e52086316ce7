"""Read and write Transformer Engine's parameters that are no plain memory: FP8, FP4 or grouped."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pgcollection.compat.patches import Feature
from pgcollection.sync.layout.inventory import DType
from pgcollection.sync.layout.pieces import Piece
from pgcollection.sync.layout.regions import Geometry, region_of

_COPY_TO_PARAMETER = Feature("writing quantised parameters").needs(
    "megatron.core.fp8_utils:copy_tensor_to_quantized_param", releases=">=0.21"
)


def dtype_of(dtype: torch.dtype) -> DType:
    return DType(str(dtype).removeprefix("torch."), dtype.itemsize)


def view_of(piece: Piece, tensor: torch.Tensor) -> torch.Tensor:
    region = region_of(piece, Geometry(tensor.shape, tensor.stride() or (1,), None))
    return tensor.as_strided(region.shape, region.strides, tensor.storage_offset() + region.offset)


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_opaque(tensor: torch.Tensor) -> bool:
    """Whether `read` and `write` are needed for it, and work on it."""
    kind = type(tensor)
    has_values = kind.dequantize is not torch.Tensor.dequantize
    return not is_plain(tensor) and (has_values or hasattr(kind, "split_into_quantized_tensors"))


def stored_parts(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors in which an opaque one keeps its values, as far as it tells."""
    parts: Any = getattr(tensor, "get_data_tensors", tuple)()
    return [part for part in (parts if isinstance(parts, tuple) else [parts]) if part is not None]


class PlainValues(Mapping[int, torch.Tensor]):
    """Numbered tensors, each read when it is asked for, so that no copy of the model exists."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._last: dict[int, torch.Tensor] = {}  # a tensor's slices are asked for in a row

    def __getitem__(self, number: int) -> torch.Tensor:
        if number not in self._last:
            self._last.clear()
            self._last[number] = read(self._tensors[number])
        return self._last[number]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self._tensors)


@torch.no_grad()
def read(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is plain, or else a contiguous copy of its dequantised values."""
    if is_plain(tensor):
        return tensor
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    values.copy_(tensor)
    return values


@torch.no_grad()
def write(tensor: Any, values: torch.Tensor) -> None:
    """A parameter that is quantised takes them as it does when Megatron loads a checkpoint."""
    if is_plain(tensor):
        tensor.copy_(values)
        return
    values = values.to(tensor.device)
    if _COPY_TO_PARAMETER.exists():
        _COPY_TO_PARAMETER.get()(tensor, values)
    else:
        tensor.copy_(values)
    # An optimizer that is made later takes its main parameter from this copy, where there is one.
    initial = getattr(tensor, "get_high_precision_init_val", lambda: None)()
    if initial is not None:
        initial.copy_(values)

"""Block-scaled fp8, as DeepSeek-V3's checkpoint has it: a weight is its fp8 value times a scale."""

from collections.abc import Callable

import torch
from torch.nn.functional import pad

from pgcollection.sync.config import BlockScaling

FP8 = torch.float8_e4m3fn
_LARGEST, _SMALLEST_SCALE = torch.finfo(FP8).max, torch.finfo(torch.float32).tiny


def quantise(weight: torch.Tensor, scaling: BlockScaling) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp8 values and the float32 scales of a matrix, or of a stack of matrices."""
    rows, columns = weight.shape[-2:]
    padded = pad(weight, (0, -columns % scaling.columns, 0, -rows % scaling.rows)).float()
    blocks = padded.unflatten(-1, (-1, scaling.columns)).unflatten(-3, (-1, scaling.rows))
    largest = torch.linalg.vector_norm(blocks, torch.inf, dim=(-3, -1), keepdim=True)
    scales = torch.where(largest == 0, 1.0, largest / _LARGEST).clamp_(min=_SMALLEST_SCALE)
    if scaling.power_of_two:
        scales = scales.log2().ceil().exp2()
    blocks.div_(scales).clamp_(-_LARGEST, _LARGEST)
    return padded[..., :rows, :columns].to(FP8).contiguous(), scales.squeeze((-3, -1))


def dequantise(
    values: torch.Tensor,
    scales: torch.Tensor,
    scaling: BlockScaling,
    part_of: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach,
) -> torch.Tensor:
    """``part_of`` cuts what is wanted from any tensor with the shape of ``values``."""
    *stack, rows, columns = (torch.arange(size, device="cpu") for size in values.shape)
    blocks = torch.meshgrid(*stack, rows // scaling.rows, columns // scaling.columns, indexing="ij")
    return part_of(values).float() * scales.float()[tuple(map(part_of, blocks))]

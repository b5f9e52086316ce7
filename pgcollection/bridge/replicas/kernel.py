"""The checksums of any number of GPU tensors, in one pass over their memory."""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

_WORD_TYPES = {1: tl.int8, 2: tl.int16, 4: tl.int32}
_BLOCK = 4096
#: The words that one program sums. A tensor is cut into as many chunks as it needs.
_CHUNK = 16 * _BLOCK


def sum_with_triton(
    tensors: Sequence[torch.Tensor], word_size: int, multiplier: int
) -> torch.Tensor:
    device = tensors[0].device
    tensors = [tensor.contiguous() for tensor in tensors]
    addresses = [tensor.data_ptr() for tensor in tensors]
    lengths = np.array([tensor.nbytes for tensor in tensors]) // word_size
    chunks = (lengths + _CHUNK - 1) // _CHUNK
    columns = np.array([addresses, lengths, chunks.cumsum() - chunks, chunks], dtype=np.int64)
    *table, counts = torch.from_numpy(columns).to(device)
    owners = torch.repeat_interleave(counts, output_size=int(chunks.sum()))
    sums = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    if len(owners):
        constants = (_WORD_TYPES[word_size], multiplier, _CHUNK, _BLOCK)
        _sum_chunk[(len(owners),)](*table, owners, sums, *constants)
    return sums


@triton.jit
def _sum_chunk(
    addresses,
    lengths,
    first_chunks,
    owners,
    sums,
    word_type: tl.constexpr,
    multiplier: tl.constexpr,
    chunk_size: tl.constexpr,
    block_size: tl.constexpr,
):
    chunk = tl.program_id(0)
    tensor = tl.load(owners + chunk)
    start = (chunk - tl.load(first_chunks + tensor)) * chunk_size
    words = tl.load(addresses + tensor).to(tl.pointer_type(word_type)) + start
    length = tl.minimum(tl.load(lengths + tensor) - start, chunk_size).to(tl.int32)
    total = tl.zeros([block_size], dtype=tl.int64)
    for block in range(0, chunk_size, block_size):
        offsets = block + tl.arange(0, block_size)
        values = tl.load(words + offsets, mask=offsets < length, other=0)
        keys = (start.to(tl.uint32) + offsets.to(tl.uint32) + 1) * multiplier
        keys = keys ^ (keys >> 16)
        total += values.to(tl.int64) * keys.to(tl.int64)
    tl.atomic_add(sums + tensor, tl.sum(total, axis=0))

"""A 64-bit checksum of a tensor's bits, the same on a CPU and on a GPU.

The tensor is read as signed integers of at most 32 bits, called words. Its checksum is the sum of
each word times a key, which is a 32-bit number that differs for each of the first 2**32 - 1
positions and is not 0. Changing one word adds ``change * key``, and swapping two adds
``difference * (key - other key)``. Neither product can reach 2**64, so neither is 0 modulo 2**64.
"""

import collections
import importlib.util
from collections.abc import Sequence

import torch

#: Odd, so that multiplying by it modulo 2**32 keeps positions distinct.
KEY_MULTIPLIER = 0x2C1B3C6D

WORD_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_WORDS_AT_ONCE = 1 << 20
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """One checksum for each tensor. A GPU sums all those with one size of element at once."""
    batches = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        batches[tensor.get_device(), tensor.itemsize].append(index)
    sums: dict[int, int] = {}
    for (_, item_size), indices in batches.items():
        batch = _sum_batch([tensors[index] for index in indices], min(item_size, 4))
        sums.update(zip(indices, batch.tolist(), strict=True))
    return [sums[index] for index in range(len(tensors))]


def _sum_batch(tensors: list[torch.Tensor], word_size: int) -> torch.Tensor:
    if not (tensors[0].is_cuda and _HAS_TRITON):
        return torch.stack([sum_with_torch(tensor, word_size) for tensor in tensors])
    from pgcollection.bridge.replicas.kernel import sum_with_triton

    with torch.cuda.device(tensors[0].device):
        return sum_with_triton(tensors, word_size, KEY_MULTIPLIER)


def sum_with_torch(tensor: torch.Tensor, word_size: int) -> torch.Tensor:
    words = tensor.detach().contiguous().view(-1).view(WORD_TYPES[word_size])
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, len(words), _WORDS_AT_ONCE):
        chunk = words[start : start + _WORDS_AT_ONCE]
        keys = torch.arange(start + 1, start + 1 + len(chunk), device=tensor.device)
        keys.mul_(KEY_MULTIPLIER).bitwise_and_(0xFFFFFFFF)
        # Without this step the keys would be linear, and changes of +1, -2, +1 would cancel.
        keys.bitwise_xor_(keys >> 16)
        total += keys.mul_(chunk).sum()
    return total

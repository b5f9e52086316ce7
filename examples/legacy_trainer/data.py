"""Rows that count upwards from a random token, different on each data-parallel rank."""

import torch
from megatron.core import mpu

VOCABULARY = 64
SEQUENCE_LENGTH = 16


def batches(global_batch_size, seed=0):
    """Yield this rank's tokens and labels, for ever.

    Args:
        global_batch_size: Rows in one step, over all data-parallel ranks.
        seed: Seeds the rows.
    """
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(VOCABULARY, (global_batch_size, 1), generator=generator)
        rows = (starts + torch.arange(SEQUENCE_LENGTH + 1)) % VOCABULARY
        rows = rows.chunk(mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()].cuda()
        # Only the first rank of a tensor-parallel group would read a real data set.
        torch.distributed.broadcast(
            rows,
            src=mpu.get_tensor_model_parallel_src_rank(),
            group=mpu.get_tensor_model_parallel_group(),
        )
        yield rows[:, :-1], rows[:, 1:]

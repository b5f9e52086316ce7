"""A step of a GPT with Transformer Engine on 4 NCCL ranks, and then a hang.

Arguments: the hang's name, and a folder in which each rank leaves its process id.
"""

import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

import tiny_gpt


class Trainer(tiny_gpt.Trainer):
    transformer_engine = True


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield threading.Event().wait()


def reduce(group):
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total, group=group)
    return total.item()


def loads_data():
    if dist.get_rank() == 2:
        next(iter(torch.utils.data.DataLoader(Endless())))
    trainer.step()


def skips_a_call():
    if dist.get_rank() != 2:
        reduce(first)
    reduce(second)


def deadlocks():
    for group in (first, second) if dist.get_rank() < 2 else (second, first):
        reduce(group)


torch.cuda.set_device(0)
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
trainer = Trainer(bf16=True, hidden_size=256)
trainer.step()
first, second = dist.new_group(), dist.new_group()
assert reduce(first) == reduce(second) == 4
Path(sys.argv[2], f"{os.getpid()}.pid").touch()
globals()[sys.argv[1]]()
reduce(None)

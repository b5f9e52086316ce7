"""Megatron jobs that train one healthy step and then go wrong in one known way.

    torchrun --nproc-per-node N tests/diagnose/hang_megatron.py CASE   # Gloo; examples/ on the path
    benchmarks/one_gpu.sh N tests/diagnose/hang_megatron.py CASE       # NCCL

The logs under tests/diagnose/data/logs come from these, with paths and host names replaced.
"""

import argparse
import faulthandler
import os
import signal
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

import tiny_gpt
from pgcollection.testing import megatron_on_cpu

CASES = {}


def case(grid, **model):
    def register(function):
        CASES[function.__name__] = function, grid, model
        return function

    return register


def before_tp_all_reduce(trainer, rank, action):
    if dist.get_rank() == rank:
        layer = trainer.model[0].module.decoder.layers[0]
        layer.self_attention.linear_proj.register_forward_pre_hook(lambda *_: action())


def read_slow_disk():
    time.sleep(3600)


def allocate_too_much():
    torch.empty(1 << 50, dtype=torch.uint8, device="cuda")


TP2 = {"tensor_model_parallel_size": 2}
TP2_PP2 = {**TP2, "pipeline_model_parallel_size": 2}
INTERLEAVED_EXPERTS = {
    "pipeline_model_parallel_size": 2,
    "virtual_pipeline_model_parallel_size": 2,
    "expert_model_parallel_size": 2,
}


@case(TP2_PP2)
def healthy(trainer):
    trainer.step()


@case(TP2_PP2)
def sleeps(trainer):
    before_tp_all_reduce(trainer, dist.get_world_size() - 3, read_slow_disk)
    trainer.step()


@case(INTERLEAVED_EXPERTS, num_moe_experts=4, distributed_optimizer=True, overlap=True)
def sleeps_among_experts(trainer):
    before_tp_all_reduce(trainer, 2, read_slow_disk)
    trainer.step()


@case(TP2)
def is_killed(trainer):
    before_tp_all_reduce(trainer, 2, lambda: os.kill(os.getpid(), signal.SIGKILL))
    trainer.step()


@case(TP2)
def runs_out_of_memory(trainer):
    before_tp_all_reduce(trainer, 3, allocate_too_much)
    try:
        trainer.step()
    except Exception:
        if dist.get_backend() == "nccl":  # The watchdog aborts the rank before Python can print it.
            traceback.print_exc()
        raise
    finally:
        dist.barrier()


def reduce_over_pipeline(trainer, sizes):
    pp = trainer.groups.pp
    dist.all_reduce(total := torch.ones(sizes[pp.rank()], device="cuda"), group=pp)
    total.sum().item()
    trainer.step()


@case(TP2_PP2)
def sizes_differ(trainer):
    reduce_over_pipeline(trainer, [1024, 1 << 22])


@case(TP2_PP2)
def smaller_size_gets_through(trainer):
    reduce_over_pipeline(trainer, [1 << 22, 1 << 23])


@case(TP2)
def freezes(trainer):
    before_tp_all_reduce(trainer, 3, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    trainer.step()


@case({})
def one_rank_logs(trainer):
    if dist.get_rank() == 1:
        dist.broadcast(torch.ones(1 << 20, device="cuda"), 0, trainer.groups.dp)
    dist.all_reduce(torch.ones(1 << 20, device="cuda"), group=trainer.groups.dp)
    trainer.step()


@case(TP2)
def opposite_order(trainer):
    groups = [trainer.groups.tp, trainer.groups.dp]
    for group in groups if dist.get_rank() in (0, 3) else groups[::-1]:
        dist.all_reduce(total := torch.ones(8, device="cuda"), group=group)
        total.sum().item()


@case(TP2)
def frees_memory_while_stuck(trainer):
    if dist.get_rank() == 1:
        read_slow_disk()
    dist.all_reduce(torch.ones(1 << 24, device="cuda"), group=trainer.groups.tp)
    torch.cuda.empty_cache()


class SlowDisk(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield read_slow_disk()


@case(TP2_PP2)
def loads_data(trainer):
    if dist.get_rank() == dist.get_world_size() - 3:
        next(iter(torch.utils.data.DataLoader(SlowDisk(), num_workers=1)))
    trainer.step()


@case(TP2)
def skips_a_call(trainer):
    loss = torch.ones(1, device="cuda")
    if dist.get_rank() != 1:
        dist.all_reduce(loss, group=trainer.groups.dp)
    loss.item()
    dist.barrier()


def use_transformer_engine():
    local = tiny_gpt.get_gpt_decoder_block_spec
    tiny_gpt.get_gpt_decoder_block_spec = lambda config, **place: local(
        config, **place | {"use_transformer_engine": True}
    )


def wait_for(path):
    """Jobs that share a GPU must all be healthy first: a stuck kernel slows the others down."""
    path.with_name(f"{path.name}.{os.getpid()}").touch()
    while not path.exists():
        time.sleep(0.1)


def set_timeout(seconds):
    for group in dist.distributed_c10d._world.pg_map:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def run(name, timeout, start_file=None, stacks_after=None):
    fault, grid, model = CASES[name]
    tiny_gpt.MICRO_BATCHES = 2
    parallel_state.initialize_model_parallel(**grid, create_gloo_process_groups=False)
    trainer = tiny_gpt.Trainer(**model)
    trainer.step()
    dist.all_reduce(torch.ones(1, device="cuda"), group=trainer.groups.dp)
    dist.barrier()
    if start_file:
        wait_for(start_file)
    set_timeout(timeout)
    if stacks_after:
        faulthandler.dump_traceback_later(stacks_after + dist.get_rank() / 10)
    fault(trainer)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=CASES)
    parser.add_argument("--timeout", type=float, default=5, help="of the faulty step, in seconds")
    parser.add_argument("--start-file", type=Path, help="the faulty step waits until it exists")
    parser.add_argument("--stacks-after", type=float, help="seconds until faulthandler prints")
    parser.add_argument("--transformer-engine", action="store_true")
    options = vars(parser.parse_known_args()[0])  # Grid flags are there for `stacks` to see.
    if options.pop("transformer_engine"):
        use_transformer_engine()
    dist.init_process_group("nccl" if torch.cuda.device_count() else "gloo")
    with megatron_on_cpu():
        run(**options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Small jobs of four ranks with one known fault each, for the preflight and for real ranks.

    python hang_cases.py CASE                   # a torchrun script
    python hang_cases.py CASE --dump-to DIR     # on GPUs: hang, write Flight Recorder dumps, exit
    python hang_cases.py CASE --nccl            # on GPUs: time out, as in two logs of data/logs

The dumps under tests/diagnose/data/nccl come from the second form, on torch 2.11 and NCCL 2.28.
"""

import argparse
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import all_reduce as sum_over

DESCRIPTIONS = {
    "dp": "DATA_PARALLEL_GROUP",
    "pp": "PIPELINE_MODEL_PARALLEL_GROUP",
    "ep": "EXPERT_MODEL_PARALLEL_GROUP",
}
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda" if dist.get_backend() == "nccl" else "cpu", **options)


def group(field, partition=((0, 1, 2, 3),)):
    """This rank's part of the partition, described as Megatron would and used once."""
    groups = [dist.new_group(list(ranks), group_desc=DESCRIPTIONS[field]) for ranks in partition]
    own = next(g for g, ranks in zip(groups, partition, strict=True) if dist.get_rank() in ranks)
    dist.all_reduce(ones(1), group=own)
    return own


@case
def healthy(rank):
    pp, ep = group("pp"), group("ep", [(0, 1), (2, 3)])
    for _ in range(3):
        sum_over(ones(3), group=pp)
        dist.all_reduce(ones(2), group=ep, async_op=True).wait()
        dist.broadcast(ones(2), src=2, group=pp)
        dist.reduce(ones(2), dst=1)
        dist.all_gather([ones(2) for _ in range(4)], ones(2))
        dist.all_gather_into_tensor(ones(8), ones(2))
        dist.reduce_scatter_tensor(ones(2), ones(8))
        dist.gather(ones(2), [ones(2) for _ in range(4)] if rank == 0 else None)
        dist.scatter(ones(2), [ones(2) for _ in range(4)] if rank == 0 else None)
        dist.all_to_all_single(ones(4), ones(4))
        dist.all_to_all_single(ones(4 * (rank + 1), 2), ones(10, 2), [rank + 1] * 4, [1, 2, 3, 4])
        with dist._coalescing_manager(pp):
            dist.all_gather_into_tensor(ones(8), ones(2), pp)
            dist.all_gather_into_tensor(ones(12), ones(3), pp)
        ring = [
            dist.P2POp(dist.irecv, ones(5), (rank - 1) % 4, pp),
            dist.P2POp(dist.isend, ones(5), (rank + 1) % 4, pp),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        (dist.recv if rank % 2 else dist.send)(ones(6), rank ^ 1, group=ep)
        dist.barrier()


@case
def loss_vector(rank):
    pp = group("pp")
    sum_over(ones(14 if rank == 0 else 15), group=pp)
    dist.barrier()


@case
def empty_tracker(rank):
    pp = group("pp", [(0, 2), (1, 3)])
    dist.barrier()
    for values in [ones(15)] if rank >= 2 else []:
        dist.all_reduce(values, group=pp)
    dist.barrier()


def _dispatch_and_reduce(rank, async_op):
    dp, ep = group("dp"), group("ep", [(0, 1), (2, 3)])

    def dispatch():
        return dist.all_to_all_single(tokens[0], tokens[1], group=ep, async_op=async_op)

    def reduce_gradients():
        return dist.reduce_scatter_tensor(*gradients, group=dp, async_op=async_op)

    tokens, gradients = (ones(4), ones(4)), (ones(2), ones(8))
    dispatch(), reduce_gradients()  # NCCL connects on first use, and that would block the host.
    steps = (reduce_gradients, dispatch) if rank == 1 else (dispatch, reduce_gradients)
    for work in filter(None, [step() for step in steps]):
        work.wait()


@case
def opposite_order(rank):
    _dispatch_and_reduce(rank, async_op=False)


@case
def opposite_order_async(rank):
    _dispatch_and_reduce(rank, async_op=True)


@case
def crossed_splits(rank):
    ep = group("ep", [(0, 1), (2, 3)])
    sends, receives = {0: ([1, 3], [1, 3]), 1: ([2, 2], [2, 2])}.get(rank, ([2, 2], [2, 2]))
    dist.all_to_all_single(ones(4), ones(4), receives, sends, group=ep)


@case
def both_receive(rank):
    pp = group("pp", [(0, 1), (2, 3)])
    buffer = ones(4)
    (dist.recv if rank % 2 else dist.send)(buffer, rank ^ 1, group=pp)
    (dist.send if rank % 2 else dist.recv)(buffer, rank ^ 1, group=pp)
    dist.recv(buffer, rank ^ 1, group=pp)
    dist.send(buffer, rank ^ 1, group=pp)


@case
def own_group(rank):
    dist.new_group([rank])


@case
def dtypes(rank):
    dist.all_reduce(ones(4, dtype=torch.int32 if rank == 3 else torch.float32), group=group("dp"))


@case
def reductions(rank):
    dist.all_reduce(ones(4), dist.ReduceOp.MAX if rank == 3 else dist.ReduceOp.SUM, group("dp"))


@case
def roots(rank):
    dist.broadcast(ones(4), src=rank // 2, group=group("dp"))


@case
def short_receive(rank):
    pp = group("pp", [(0, 1), (2, 3)])
    dist.recv(ones(6), rank - 1, group=pp) if rank % 2 else dist.send(ones(8), rank + 1, group=pp)


def time_out_soon():
    dist.barrier()
    for each in dist.distributed_c10d._world.pg_map:
        if dist.get_backend(each) == "nccl":
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4), each)


@case
def one_sleeps(rank):
    ep = group("ep", [(0, 1), (2, 3)])
    time_out_soon()
    time.sleep(3600 * (rank == 3))
    sum_over(total := ones(8), group=ep)
    sum_over(total)
    total.sum().item()


@case
def two_wait_in_gloo(rank):
    on_gloo = dist.new_group(backend="gloo")
    time_out_soon()
    if rank >= 2:
        dist.barrier(on_gloo)
    sum_over(total := ones(8))
    total.sum().item()


def dump_nccl(directory, rank):
    directory.mkdir(parents=True, exist_ok=True)
    dump = torch._C._distributed_c10d._dump_nccl_trace()
    (directory / f"nccl_trace_rank_{rank}").write_bytes(dump)
    while len(list(directory.iterdir())) < 4:  # The first rank to leave brings down the rest.
        time.sleep(0.1)
    time.sleep(0.5)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--dump-to", type=Path)
    parser.add_argument("--nccl", action="store_true")
    options = parser.parse_args()
    backend = "nccl" if options.dump_to or options.nccl else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    if options.dump_to:
        dist.barrier()
        threading.Timer(10, dump_nccl, (options.dump_to, dist.get_rank())).start()
    CASES[options.case](dist.get_rank())


if __name__ == "__main__":
    main()

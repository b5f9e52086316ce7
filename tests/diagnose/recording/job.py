"""Run by test_backends.py on 2 real ranks. Arguments: the folder for traces, and how to start."""

import sys

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from pgcollection.diagnose import record

FOLDER, START = sys.argv[1:]
DEVICE = torch.device("cpu" if START == "gloo" else "cuda:0")


def work(group):
    me, results = dist.get_rank(), []

    def ones(count):
        results.append(torch.full((count,), me + 1.0, device=DEVICE))
        return results[-1]

    for reduction in (dist.ReduceOp.SUM, dist.ReduceOp.MAX):
        dist.all_reduce(ones(1), reduction, group)
    dist.all_reduce(ones(2), group=group, async_op=True).wait()
    dist.broadcast(ones(3), 1, group)
    dist.all_gather_into_tensor(ones(8), ones(4), group)
    dist.reduce_scatter_tensor(ones(5), ones(10), group=group)
    dist.all_to_all_single(ones(2 + 2 * me), ones(3), [1 + me] * 2, [1, 2], group)
    batch = [dist.P2POp(call, ones(6), 1 - me, group) for call in (dist.isend, dist.irecv)]
    for request in dist.batch_isend_irecv(batch):
        request.wait()
    (dist.send, dist.recv)[me](ones(7), 1 - me, group)
    results.append(functional.all_reduce(ones(8), "sum", group) + 0)
    dist.barrier(group)
    return [tensor.tolist() for tensor in results]


with record(FOLDER):
    backend = "gloo" if START == "gloo" else "nccl"
    dist.init_process_group(backend, device_id=DEVICE if START == "eager" else None)
    pair = dist.split_group(split_ranks=[[0, 1]]) if START == "eager" else dist.new_group([0, 1])
    recorded = work(pair)
assert work(pair) == recorded
dist.destroy_process_group()

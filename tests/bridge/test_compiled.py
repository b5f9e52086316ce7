"""Compiled code in blocks.

Each test compiles in a fork: on a CUDA build of torch, compiling here would make autograd start
threads, after which no later test could train in a fork of a fork.
"""

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from pgcollection import build_process_group_collection, use_process_groups
from pgcollection.testing import run_on_ranks

tp_size = parallel_state.get_tensor_model_parallel_world_size

READS = {
    "accessor": lambda x, groups: x * tp_size(),
    "torch": lambda x, groups: (
        x * dist.get_world_size(parallel_state.get_tensor_model_parallel_group())
    ),
    "argument": lambda x, groups: x * groups.tp.size(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_compiled_code_follows_the_grid_and_compiles_once_for_each(read):
    def rank():
        one, two = build_process_group_collection(1), build_process_group_collection(2)
        graphs, sizes = [], []
        compiled = torch.compile(
            read, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
        )
        for grid in (one, two, one, two):
            with use_process_groups(*grid) as groups:
                sizes.append(compiled(torch.ones(()), groups).item())
        return sizes, len(graphs)

    assert run_on_ranks(rank, 2) == [([1, 2, 1, 2], 2)] * 2


def test_a_block_inside_compiled_code():
    def scale(x, grid):
        with use_process_groups(*grid):
            return x * tp_size()

    def rank():
        compiled = torch.compile(scale, backend="eager")
        grids = [build_process_group_collection(size) for size in (1, 2)]
        sizes = [compiled(torch.ones(()), grid).item() for grid in grids]
        return sizes, parallel_state.is_initialized()

    assert run_on_ranks(rank, 2) == [([1, 2], False)] * 2


def test_a_compiled_module_inside_another_stays_one_graph():
    def rank():
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph

        inner = torch.compile(torch.nn.Sequential(torch.nn.Linear(2, 2)), backend=backend)
        outer = torch.nn.Sequential(inner, torch.nn.ReLU())
        with use_process_groups(*build_process_group_collection()):
            torch.compile(outer, backend=backend, fullgraph=True)(torch.ones(2))
            inner(torch.ones(2))
        return len(graphs)

    assert run_on_ranks(rank, 1) == [2]

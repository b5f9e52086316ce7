"""Distributed checkpoints from grids that cover a part of the job."""

import contextlib
import copy
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies import fully_parallel
from megatron.core.dist_checkpointing.strategies.torch import (
    TorchDistLoadShardedStrategy,
    TorchDistSaveShardedStrategy,
)

import checkpoints
from pgcollection import GridError, build_process_group_collection, use_process_groups
from pgcollection.bridge import partial_grid
from pgcollection.compat.torch.c10d import default_store
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.fake_backend import fake_world
from tests.groups.oracle import reset_globals
from tiny_gpt import Trainer


@pytest.fixture(autouse=True)
def _on_cpu():
    with megatron_on_cpu():
        yield


def test_two_models_on_disjoint_grids_resume_to_the_same_losses(tmp_path):
    results = run_on_ranks(checkpoints.save_and_resume, 4, args=(tmp_path,), timeout=240)
    assert all(resumed == uninterrupted for uninterrupted, resumed in results)
    assert results[0] != results[2]


def saving(group):
    strategy = TorchDistSaveShardedStrategy("torch_dist", 1)
    return fully_parallel.FullyParallelSaveStrategyWrapper(strategy, group)


def test_fully_parallel_strategies_work_and_a_whole_job_opens_the_result(tmp_path):
    def state(fill, replica):
        tensors = {name: torch.full((4,), fill * n) for n, name in enumerate("abc", 1)}
        return {
            name: ShardedTensor.from_rank_offsets(name, tensor, replica_id=replica)
            for name, tensor in tensors.items()
        }

    def rank():
        groups, extras = build_process_group_collection(rank_offset=1, local_world_size=2)
        loaded = []
        if dist.get_rank() > 0:
            with use_process_groups(groups, extras, as_whole_job=True), use_process_groups(groups):
                replica = groups.dp.rank()
                dist_checkpointing.save(state(1.0, replica), str(tmp_path), saving(groups.dp_cp))
                strategy = fully_parallel.FullyParallelLoadStrategyWrapper(
                    TorchDistLoadShardedStrategy(), groups.dp_cp
                )
                loaded.append(dist_checkpointing.load(state(0.0, replica), str(tmp_path), strategy))
            assert dist.get_process_group_ranks(groups.dp) == [1, 2]
        dist.barrier()
        loaded.append(dist_checkpointing.load(state(0.0, dist.get_rank()), str(tmp_path)))
        return [[each[name].tolist() for name in "abc"] for each in loaded]

    expected = [[1] * 4, [2] * 4, [3] * 4]
    assert run_on_ranks(rank, 3, timeout=240) == [[expected], [expected] * 2, [expected] * 2]


def test_what_would_hang_or_overwrite_is_refused(tmp_path):
    def refused(reason, **arguments):
        with pytest.raises(GridError, match=reason):
            dist_checkpointing.save({}, str(tmp_path), **arguments)

    def rank():
        grids = [build_process_group_collection(rank_offset=n, local_world_size=1) for n in (0, 1)]
        own, other = grids[dist.get_rank()], grids[1 - dist.get_rank()]
        with use_process_groups(*other, as_whole_job=True):
            refused("is not in")
        with use_process_groups(*own, as_whole_job=True):
            refused("async_sharded_save=False", async_sharded_save=True)
            refused("parallelization_group that reaches beyond", sharded_strategy=saving(None))
            if dist.get_rank() == 0:
                weight = ShardedTensor.from_rank_offsets("weight", torch.ones(1))
                dist_checkpointing.save({"weight": weight}, str(tmp_path))
            dist.barrier()
            if dist.get_rank() == 1:
                refused("where the grid of rank 0 saves")

    run_on_ranks(rank, 2, timeout=240)


def one_weight(fill):
    name = f"weight{dist.get_rank()}"
    return {"weight": ShardedTensor.from_rank_offsets(name, torch.full((2,), fill))}


def own_grid():
    grids = [build_process_group_collection(rank_offset=n, local_world_size=1) for n in (0, 1)]
    return grids[dist.get_rank()]


@pytest.mark.parametrize("ranks_in_blocks", [{0, 1}, {1}])
def test_by_default_the_calls_involve_the_whole_job_in_a_block_or_not(tmp_path, ranks_in_blocks):
    def rank():
        grid, is_in_block = own_grid(), dist.get_rank() in ranks_in_blocks
        with use_process_groups(*grid):
            trainer = Trainer(grid[0])
        with use_process_groups(*grid) if is_in_block else contextlib.nullcontext():
            trainer._optimizer(trainer.model[0].ddp_config)
            for step in (1.0, 2.0):
                folder = tmp_path / str(step)
                folder.mkdir(exist_ok=True)
                dist_checkpointing.save(one_weight(step + dist.get_rank()), str(folder))
            return dist_checkpointing.load(one_weight(0.0), str(folder))["weight"].tolist()

    assert run_on_ranks(rank, 2, timeout=240) == [[2, 2], [3, 3]]


def test_a_grid_that_saves_alone_by_default_is_told_what_to_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(partial_grid, "_SECONDS_TO_WARNING", 0.0)

    def rank():
        said, warned = [], threading.Event()

        def show(message, *_):
            if "Megatron's save" in str(message):
                said.append(str(message))
                warned.set()

        warnings.simplefilter("always")
        warnings.showwarning = show
        with use_process_groups(*own_grid()):
            (folder := tmp_path / "first").mkdir(exist_ok=True)
            if dist.get_rank() == 1:
                while not default_store().check(["pgcollection/saving/None"]):
                    time.sleep(0.01)
                with pytest.raises(GridError, match=r"while other ranks save to .*as_whole_job"):
                    dist_checkpointing.save(one_weight(1.0), str(tmp_path / "second"))
            dist_checkpointing.save(one_weight(1.0), str(folder))
        assert warned.wait(60)
        return said[0]

    assert "as_whole_job=True" in run_on_ranks(rank, 2, timeout=240)[0]


def test_a_grid_with_no_group_of_all_its_ranks_is_told_what_to_pass():
    with fake_world(0, 8):
        groups, _ = build_process_group_collection(
            1, 2, local_world_size=4, create_gloo_process_groups=False
        )
        groups = copy.copy(groups)
        groups.intra_dist_opt = None
        block = use_process_groups(groups, as_whole_job=True)
        with block, pytest.raises(GridError, match="whose intra_dist_opt"):
            dist_checkpointing.load({}, "unused")
    reset_globals()

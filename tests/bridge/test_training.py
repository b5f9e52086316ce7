"""Real Megatron models on our grids, against the same models on stock Megatron."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

import two_grids
from pgcollection import (
    build_process_group_collection,
    initialize_model_parallel,
    use_process_groups,
)
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tiny_gpt import Trainer


@pytest.fixture(autouse=True)
def _on_cpu():
    with megatron_on_cpu():
        yield


def solo(initialize, grid, settings, steps):
    initialize(**grid)
    trainer = Trainer(**settings)
    return [trainer.step() for _ in range(steps)]


def stock_run(grid, settings, steps):
    arguments = (parallel_state.initialize_model_parallel, grid, settings, steps)
    return run_on_ranks(solo, 4, args=arguments, timeout=180)


def test_two_models_in_one_job_equal_their_solo_runs_bit_for_bit():
    def together():
        parallel_state.initialize_model_parallel = None
        return two_grids.train_both()

    histories = run_on_ranks(together, 4, timeout=180)
    for name, (grid, settings) in two_grids.MODELS.items():
        assert [history[name] for history in histories] == stock_run(
            grid, settings, two_grids.STEPS
        )
        (first, _), *_, (last, _) = histories[0][name]
        assert last < first - 0.5


def test_shared_communicators_change_no_number_with_overlap_on():
    grid = {
        "pipeline_model_parallel_size": 2,
        "virtual_pipeline_model_parallel_size": 2,
        "expert_model_parallel_size": 2,
    }
    settings = {"num_moe_experts": 4, "distributed_optimizer": True, "overlap": True}
    arguments = (initialize_model_parallel, grid | {"share_communicators": True}, settings, 2)
    assert run_on_ranks(solo, 4, args=arguments, timeout=180) == stock_run(grid, settings, 2)


def test_the_gradient_norm_with_expert_tp_1_is_that_of_the_unsharded_model():
    def rank():
        grid = build_process_group_collection(
            2, expert_model_parallel_size=2, expert_tensor_parallel_size=1
        )
        with use_process_groups(*grid):
            trainer = Trainer(num_moe_experts=4, distributed_optimizer=True)
            (model,) = trainer.model
            elements = {}
            for name, parameter in model.named_parameters():
                parameter.main_grad.fill_(1)
                if ".experts." in name:
                    elements[name] = parameter.numel() * 2
                else:
                    sharded = getattr(parameter, "tensor_model_parallel", False)
                    elements[name] = parameter.numel() * (2 if sharded else 1)
            trainer.optimizer.prepare_grads()
            norm = float(trainer.optimizer.get_grad_norm())
        dist.barrier()
        return norm, torch.tensor(sum(elements.values())).sqrt().item()

    for norm, unsharded in run_on_ranks(rank, 4, timeout=180):
        assert norm == pytest.approx(unsharded, rel=1e-6)

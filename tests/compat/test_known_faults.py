"""Each known fault is refused on just those releases where stock Megatron shows it."""

import itertools

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

import tiny_gpt
from pgcollection import (
    GridError,
    check_replicas,
    validate_process_groups,
)
from pgcollection.testing import forbid_global_process_groups, megatron_on_cpu, run_on_ranks
from tiny_gpt import Trainer


def refusal(check, *args):
    try:
        check(*args)
    except GridError as error:
        return str(error)
    return None


def stock_grid(*args, **kwargs):
    parallel_state.initialize_model_parallel(*args, **kwargs)
    return ProcessGroupCollection.use_mpu_process_groups()


def test_experts_with_a_tensor_parallelism_of_their_own():
    def rank():
        groups = stock_grid(2, expert_tensor_parallel_size=1)
        trainer = Trainer(num_moe_experts=4)
        check_replicas(trainer.model, groups)
        trainer.step()
        expert = trainer.model[0].module.decoder.layers[0].mlp.experts.local_experts[0]
        with forbid_global_process_groups():
            refused = refusal(validate_process_groups, groups, trainer.config)
        found = refusal(check_replicas, trainer.model, groups)
        return expert.linear_fc1.weight.tolist(), refused, found

    with megatron_on_cpu():
        (weight, refused, found), (copy, *_), *_ = run_on_ranks(rank, 4, timeout=240)
    if weight == copy:
        assert (refused, found) == (None, None)
    else:
        assert "on the dense data-parallel group" in refused and "0.19.2 or later" in refused
        assert "across expt_dp (ranks 0-3)" in found and ".experts." in found


def test_batched_sends_between_two_interleaved_stages():
    def rank():
        groups = stock_grid(1, 2, 2)
        steps, refusals = [], []
        for batched in (False, True):
            trainer = Trainer(batch_p2p_comm=batched, overlap_p2p_comm=False)
            steps.append(trainer.step())
            refusals.append(refusal(validate_process_groups, groups, trainer.config))
        return steps, refusals

    with megatron_on_cpu():
        (right, batched), (remedy, refused) = run_on_ranks(rank, 2, timeout=240)[0]
    assert remedy is None
    assert refused is None if batched == right else "Set batch_p2p_comm=False" in refused


class VariableLengths(Trainer):
    """Its micro-batches differ in shape but not in volume, so that no send fails."""

    shapes = itertools.cycle([(2, 12), (3, 8), (4, 6), (6, 4)])

    def _micro_batch(self):
        rows, length = next(self.shapes)
        return torch.randint(tiny_gpt.VOCABULARY, (rows, length + 1), generator=self.data)


def test_shapes_between_two_interleaved_stages():
    def rank(overlap, trains):
        groups = stock_grid(1, 2, 2)
        tiny_gpt.MICRO_BATCHES = 8
        settings = {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}
        trainer = VariableLengths(**settings, overlap_p2p_comm=overlap)
        return refusal(validate_process_groups, groups, trainer.config), trains and trainer.step()

    def run(overlap, trains=True):
        return run_on_ranks(rank, 2, args=(overlap, trains), timeout=240)[0]

    with megatron_on_cpu():
        remedy, right = run(overlap=True)
        refused, _ = run(overlap=False, trains=False)
        assert remedy is None
        if refused is None:
            assert run(overlap=False) == (None, right)
        else:
            assert "Set overlap_p2p_comm=True" in refused
            # This model happens to trip over the swapped shapes.
            with pytest.raises(RuntimeError, match=r"size|shape"):
                run(overlap=False)

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from pgcollection import (
    GridError,
    build_process_group_collection,
    ensure_expt_dp,
    patch_megatron,
    use_process_groups,
    validate_process_groups,
)
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.fake_backend import fake_world
from tests.grid.strategies import grids
from tests.groups.oracle import STOCK_ARGUMENTS, recorded_calls, reset_globals
from tiny_gpt import Trainer


@contextlib.contextmanager
def built(world_size, tp=1, pp=1, cp=1, ep=1):
    with fake_world(0, world_size), recorded_calls():
        yield build_process_group_collection(
            tp, pp, context_parallel_size=cp, expert_model_parallel_size=ep
        )[0]


def config(**sizes):
    return TransformerConfig(
        num_layers=4, hidden_size=8, num_attention_heads=4, pipeline_dtype=torch.float32, **sizes
    )


def faults(groups, *args):
    with pytest.raises(GridError) as caught:
        validate_process_groups(groups, *args)
    return str(caught.value)


@settings(max_examples=60)
@given(grid=grids(STOCK_ARGUMENTS), data=st.data())
def test_stock_collections_pass(grid, data):
    world_size, arguments = grid
    arguments.pop("order", None)
    rank = arguments.get("rank_offset", 0) + data.draw(
        st.integers(0, arguments.get("local_world_size", world_size) - 1)
    )
    arguments.pop("create_separate_param_all_gather_groups", None)
    try:
        with fake_world(rank, world_size), recorded_calls():
            parallel_state.initialize_model_parallel(**arguments)
            assert validate_process_groups(ProcessGroupCollection.use_mpu_process_groups()) is None
    finally:
        reset_globals()


def test_a_tp2_model_on_a_tp1_grid():
    with built(2) as groups:
        validate_process_groups(groups, config())
        message = faults(groups, config(tensor_model_parallel_size=2))
    assert "tensor_model_parallel_size=2, but the collection has tp (rank 0)" in message


@pytest.mark.parametrize("tp", [1, 2])
def test_mp_none(tp):
    with built(4, tp) as groups:
        groups.mp = None
        assert "mp is None, which torch reads as the whole job" in faults(groups)


def test_no_expt_dp_with_replicated_experts():
    with built(4, ep=2) as groups:
        groups.expt_dp = None
        assert "must tile a pipeline stage" in faults(groups)
        del groups.expt_dp
        assert "expt_dp is not set, but" in faults(groups)


def test_a_dense_model_may_leave_the_expert_groups_out():
    with built(4, tp=2) as groups:
        for name in list(vars(groups)):
            if "ep" in name or "expt" in name:
                setattr(groups, name, None)
        validate_process_groups(groups, config(tensor_model_parallel_size=2))
        moe = config(tensor_model_parallel_size=2, num_moe_experts=2, add_bias_linear=False)
        assert "expt_dp (None)" in faults(groups, moe)


def test_a_one_rank_expt_dp_passes_only_for_a_dense_model():
    with built(2) as grid:
        groups = ProcessGroupCollection(tp=grid.tp, dp=grid.dp, dp_cp=grid.dp_cp, ep=None)
        ensure_expt_dp(groups)
        validate_process_groups(groups)
        assert "must tile" in faults(groups, config(num_moe_experts=2))
        groups.ep = grid.ep
        validate_process_groups(groups, config())
        assert "must tile" in faults(groups)


def test_a_config_that_holds_no_size_is_refused():
    with built(2) as groups, pytest.raises(TypeError, match="but got dict"):
        validate_process_groups(groups, {"tensor_model_parallel_size": 2})


def test_dp_cp_unset_with_one_replica():
    with built(4, tp=2, pp=2) as groups:
        del groups.dp_cp
        assert "dp_cp is not" in faults(groups)


def test_every_swap_of_unequal_groups_is_caught():
    with built(32, tp=2, pp=2, cp=2, ep=2) as groups:
        held = {n: g for n, g in vars(groups).items() if isinstance(g, dist.ProcessGroup)}
        ranks = {name: dist.get_process_group_ranks(group) for name, group in held.items()}
        swaps = [(a, b) for a in held for b in held if a < b and ranks[a] != ranks[b]]
        assert len(swaps) > 100
        for one, other in swaps:
            swapped = copy.copy(groups)
            vars(swapped).update({one: held[other], other: held[one]})
            faults(swapped)
        assert "are swapped" in faults(ProcessGroupCollection(tp=groups.pp, pp=groups.tp))


def test_one_error_lists_every_fault():
    with built(16, tp=2, pp=2, cp=2) as groups:
        groups.mp, groups.dp_cp = groups.tp, groups.dp
        groups.embd = dist.GroupMember.NON_GROUP_MEMBER
        dist.destroy_process_group(groups.tp_cp)
        message = faults(groups)
    assert "mp (ranks 0-1) must have as many ranks as tp 2 × pp 2 = 4" in message
    assert "dp_cp (ranks 0, 4) must have as many ranks as dp 2 × cp 2 = 4" in message
    assert "embd lacks this rank" in message
    assert "tp_cp has been destroyed" in message


def test_an_irregular_hand_made_grid_passes():
    with fake_world(0, 4):
        tp, pp, one = dist.new_group([0, 3]), dist.new_group([0, 1]), dist.new_group([0])
        groups = ProcessGroupCollection(tp=tp, pp=pp, mp=dist.group.WORLD, dp=one, dp_cp=one)
        assert validate_process_groups(groups) is None


def test_levels_of_context_parallelism_and_a_size_in_place_of_a_group():
    with built(4, cp=4) as groups:
        groups.tp_cp = 4
        levels = config(context_parallel_size=4, hierarchical_context_parallel_sizes=[2, 2])
        message = faults(groups, levels)
    assert "tp_cp is not a process group but int" in message
    assert "hierarchical_context_parallel_sizes=[2, 2], but hcp has []" in message


def test_groups_that_would_spoil_training_are_refused_unasked():
    def trainer(grid, in_block, changes, **settings):
        groups = copy.copy(grid)
        vars(groups).update(changes)
        with use_process_groups(groups) if in_block else patch_megatron():
            Trainer(None if in_block else groups, **settings).step()

    def rank():
        grid, _ = build_process_group_collection(share_communicators=True)
        for in_block in (False, True):
            with pytest.raises(GridError, match=r"mp \(ranks 0-1\) must have as many ranks"):
                trainer(grid, in_block, {"mp": grid.dp})
            with pytest.raises(GridError, match="must tile a pipeline stage"):
                trainer(grid, in_block, {"expt_dp": grid.tp}, num_moe_experts=2)
            # A dense model's expert groups do not matter, nor does one that nothing reads.
            trainer(grid, in_block, {"expt_dp": grid.tp, "pos_embd": None})
        with pytest.raises(GridError, match="mp is None"):
            trainer(grid, False, {"mp": None})
        trainer(grid, False, {"mp": None}, distributed_optimizer=True)

    with megatron_on_cpu():
        run_on_ranks(rank, 2, timeout=240)


@pytest.mark.parametrize("faulty", [0, 1])
def test_an_optimizer_that_one_rank_refuses_is_refused_on_all(faulty):
    def rank():
        grid, _ = build_process_group_collection()
        groups = copy.copy(grid)
        if dist.get_rank() == faulty:
            groups.mp = None
        with patch_megatron():
            with pytest.raises(GridError, match=rf"rank {faulty} would give(.|\n)*mp is None"):
                Trainer(groups)
            return Trainer(grid).step()[1]  # The job's own group is still in step.

    with megatron_on_cpu():
        first, second = run_on_ranks(rank, 2, timeout=240)
    assert first == second

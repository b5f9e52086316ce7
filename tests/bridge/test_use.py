import copy
import gc
import sys
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.moe import moe_utils

from pgcollection import (
    GridError,
    build_process_group_collection,
    destroy_process_group_collection,
    initialize_model_parallel,
    use_process_groups,
)
from pgcollection.compat.megatron.globals import snapshot
from tests.fake_backend import fake_world
from tests.groups.oracle import recorded_calls, reset_globals

tp_size = parallel_state.get_tensor_model_parallel_world_size


@pytest.fixture(autouse=True)
def world():
    with fake_world(0, 4), recorded_calls():
        yield
    reset_globals()


def loss_tracker():
    if hasattr(moe_utils, "_MOE_LAYER_WISE_LOGGING_TRACKER"):
        return moe_utils.get_moe_layer_wise_logging_tracker()
    from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

    return get_moe_metrics_tracker()


def test_blocks_nest_reach_other_threads_and_restore_after_an_error():
    parallel_state.initialize_model_parallel()
    parallel_state.set_tensor_model_parallel_world_size(7)
    before = snapshot()
    two, four = build_process_group_collection(2, 2, 3), build_process_group_collection(4)
    with use_process_groups(*two):
        with pytest.raises(KeyError), use_process_groups(*four):
            seen = []
            thread = threading.Thread(target=lambda: seen.append(tp_size()))
            thread.start()
            thread.join()
            assert seen == [4]
            assert parallel_state.get_virtual_pipeline_model_parallel_world_size() is None
            raise KeyError
        assert tp_size() == 2
        assert parallel_state.get_virtual_pipeline_model_parallel_world_size() == 3
    assert snapshot() == before


def test_each_grid_keeps_its_own_random_state_and_trackers():
    def solo(seed):
        torch.manual_seed(seed)
        return torch.rand(1), torch.rand(1), torch.rand(1)

    expected = {seed: solo(seed) for seed in (1, 2, 3)}
    one, two = build_process_group_collection(2), build_process_group_collection(4)
    torch.manual_seed(3)
    trackers = {3: (get_cuda_rng_tracker(), loss_tracker())}
    for seed, grid in ((1, one), (2, two)):
        with use_process_groups(*grid):
            torch.manual_seed(seed)
            trackers[seed] = get_cuda_rng_tracker(), loss_tracker()
    assert len({id(tracker) for pair in trackers.values() for tracker in pair}) == 6

    def check(seed, draw):
        assert torch.rand(1) == expected[seed][draw]
        assert get_cuda_rng_tracker() is trackers[seed][0] and loss_tracker() is trackers[seed][1]

    with use_process_groups(*one):
        check(1, 0)
        with use_process_groups(*two):
            check(2, 0)
            with use_process_groups(*one):
                check(1, 1)
            check(2, 1)
        check(1, 2)
    check(3, 0)


def test_the_registered_grid_keeps_the_state_that_it_has():
    registered, other = initialize_model_parallel(2), build_process_group_collection(4)
    tracker, gloo = get_cuda_rng_tracker(), parallel_state.get_data_parallel_group_gloo()
    with use_process_groups(*other), use_process_groups(registered):
        assert get_cuda_rng_tracker() is tracker
        assert parallel_state.get_data_parallel_group_gloo() is gloo


def test_the_memory_buffer_outlives_the_block():
    with use_process_groups(*build_process_group_collection()):
        buffer = parallel_state.get_global_memory_buffer()
    assert parallel_state.get_global_memory_buffer() is buffer
    assert not parallel_state.is_initialized()
    initialize_model_parallel()


def test_what_is_not_bound_raises_and_never_shows_the_outer_grid():
    initialize_model_parallel()
    groups, extras = build_process_group_collection(2)
    with use_process_groups(groups), pytest.raises(AssertionError):
        parallel_state.get_tensor_and_data_parallel_group()
    with use_process_groups(ProcessGroupCollection(tp=groups.tp, dp=groups.dp)):
        assert (tp_size(), parallel_state.get_data_parallel_world_size()) == (2, 2)
        assert parallel_state.get_tensor_model_parallel_src_rank() == 0
        with pytest.raises(AssertionError):
            parallel_state.get_pipeline_model_parallel_rank()
        with pytest.raises(GridError, match="needs expt_tp"):
            parallel_state.get_expert_tensor_parallel_world_size()
        with pytest.raises(GridError, match="needs embd"):
            parallel_state.is_rank_in_embedding_group()
        with use_process_groups(groups, extras):
            assert parallel_state.get_expert_tensor_parallel_world_size() == 2


def test_mixed_up_and_destroyed_grids_are_refused():
    one, two = build_process_group_collection(2), build_process_group_collection(4)
    with (
        pytest.raises(GridError, match="extras of another grid"),
        use_process_groups(one[0], two[1]),
    ):
        pass
    with pytest.raises(TypeError, match="but got tuple"), use_process_groups(one):
        pass
    with pytest.raises(GridError, match="extras of another grid"):
        destroy_process_group_collection(one[0], two[1])
    destroy_process_group_collection(*one)
    with pytest.raises(GridError, match="no live group"), use_process_groups(*one):
        pass


def test_fresh_collections_of_the_same_groups_go_on_with_one_random_stream():
    groups = vars(build_process_group_collection(2)[0])
    draws = []
    for _ in range(2):
        with use_process_groups(ProcessGroupCollection(tp=groups["tp"], dp=groups["dp"])):
            draws.append(torch.rand(4))
        gc.collect()
    assert torch.cat(draws).equal(torch.rand(8))


def test_destroying_a_grid_frees_its_state_though_the_collection_is_held():
    grid = build_process_group_collection()
    with use_process_groups(*grid):
        tracker = weakref.ref(get_cuda_rng_tracker())
    destroy_process_group_collection(*grid)
    assert tracker() is None


def test_the_state_goes_with_groups_that_torch_alone_destroyed():
    group = dist.distributed_c10d.new_group([0, 1])
    with use_process_groups(ProcessGroupCollection(tp=group)):
        tracker = weakref.ref(get_cuda_rng_tracker())
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert tracker() is None


def test_a_part_of_the_registered_grid_draws_from_the_state_of_the_process():
    groups = vars(initialize_model_parallel(2))
    axes = ProcessGroupCollection(**{name: groups[name] for name in ("tp", "pp", "dp", "cp", "ep")})
    with use_process_groups(axes):
        inside = torch.rand(4)
    assert not inside.equal(torch.rand(4))


@pytest.mark.parametrize(
    "missing", ["inference.symmetric_memory", "transformer.experimental_attention_variant.dsa"]
)
def test_a_checkout_that_lacks_a_module_of_its_release(missing, monkeypatch):
    grid = build_process_group_collection(2)
    monkeypatch.setitem(sys.modules, f"megatron.core.{missing}", None)
    with use_process_groups(*grid):
        assert tp_size() == 2


def test_a_failed_initialisation_registers_nothing():
    before = dict(vars(parallel_state))
    with pytest.raises(GridError):
        initialize_model_parallel(1, 2, 2, num_distributed_optimizer_instances=3)
    assert vars(parallel_state) == before
    groups = initialize_model_parallel(2)
    count = dist.get_pg_count()
    with pytest.raises(GridError, match="already initialised"):
        initialize_model_parallel(4)
    assert parallel_state.get_tensor_model_parallel_group() is groups.tp
    assert dist.get_pg_count() == count


def test_an_inner_block_on_the_same_groups_shares_the_state_and_restores_the_extras():
    groups, extras = build_process_group_collection(2)
    with use_process_groups(groups, extras):
        tracker = get_cuda_rng_tracker()
        for same in (groups, copy.copy(groups), ProcessGroupCollection.use_mpu_process_groups()):
            with use_process_groups(same):
                assert get_cuda_rng_tracker() is tracker
            assert parallel_state.get_data_parallel_group_gloo() is extras.dp_gloo


def test_one_models_choice_of_reduce_scatter_stays_on_its_grid():
    one, two = build_process_group_collection(2), build_process_group_collection(4)
    with use_process_groups(*one):
        param_and_grad_buffer.dist_reduce_scatter_func = chosen = object()  # As DDP does.
        with use_process_groups(*two):
            assert param_and_grad_buffer.dist_reduce_scatter_func is dist.reduce_scatter_tensor
        assert param_and_grad_buffer.dist_reduce_scatter_func is chosen
    assert param_and_grad_buffer.dist_reduce_scatter_func is not chosen

"""Each part shows its fault on stock Megatron first. Names are imported before the patch."""

import contextlib
import copy
import gc
import inspect
import pickle
import warnings

import pytest
import torch
from hypothesis import example, given, settings
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.parallel_state import (
    _set_global_memory_buffer,
    get_global_memory_buffer,
    initialize_model_parallel,
)
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock

from pgcollection import (
    GridError,
    ProcessGroupFallbackWarning,
    build_process_group_collection,
    patch_megatron,
)
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.fake_backend import fake_world
from tests.grid.strategies import any_grids
from tests.groups.oracle import MINOR, STOCK_ARGUMENTS, recorded_calls, reset_globals
from tests.groups.wiring import assert_plain_new_group_works

use_mpu_process_groups = ProcessGroupCollection.use_mpu_process_groups


def on_ranks(world_size):
    return lambda test: lambda: run_on_ranks(test, world_size, timeout=120) and None


def config(**settings):
    return TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2, **settings)


@on_ranks(2)
def test_the_buffer_is_lazy():
    with pytest.raises(AssertionError):
        get_global_memory_buffer()
    with patch_megatron():
        buffer = get_global_memory_buffer()
        _set_global_memory_buffer()
        assert get_global_memory_buffer() is buffer
    with pytest.raises(AssertionError):
        _set_global_memory_buffer()


@on_ranks(1)
def test_compiled_code_may_call_what_is_patched():
    @torch.compile(backend="eager")
    def forward(x):
        return x + len(get_global_memory_buffer().buffer) + use_mpu_process_groups(["tp"]).tp.size()

    with patch_megatron():
        initialize_model_parallel()
        with pytest.warns(ProcessGroupFallbackWarning) as caught:
            assert forward(torch.ones(1)) == 2
    assert caught.pop(ProcessGroupFallbackWarning).filename == __file__


def expert_group_of_ddp(groups, **settings):
    groups.expt_dp = None
    with megatron_on_cpu():
        ddp = DistributedDataParallel(
            config(**settings),
            DistributedDataParallelConfig(),
            torch.nn.Linear(2, 2),
            pg_collection=groups,
        )
    return ddp.expt_dp_group


def test_ddps_fallback_is_collective():
    def rank():
        groups, _ = build_process_group_collection(share_communicators=True)
        with patch_megatron():
            patched = expert_group_of_ddp(groups).group_name
            with pytest.raises(GridError, match="experts are replicated"):
                expert_group_of_ddp(groups, num_moe_experts=2)
        assert_plain_new_group_works()
        return expert_group_of_ddp(groups).group_name, patched

    stock, patched = zip(*run_on_ranks(rank, 2, timeout=120), strict=True)
    assert len(set(stock)) == 1  # Two groups under one name, so under the same store keys.
    assert len(set(patched)) == 2


@on_ranks(2)
def test_initialisation_returns_the_collection_or_registers_nothing():
    bad = {"context_parallel_size": 2, "hierarchical_context_parallel_sizes": [3]}
    with patch_megatron():
        with pytest.raises(GridError):
            initialize_model_parallel(**bad)
        assert not parallel_state.is_initialized()
        assert initialize_model_parallel(2).tp is parallel_state.get_tensor_model_parallel_group()
        assert tuple(inspect.signature(initialize_model_parallel).parameters) == STOCK_ARGUMENTS
    reset_globals()
    assert (initialize_model_parallel(2) is None) == (MINOR < 21)
    reset_globals()


@on_ranks(1)
def test_stock_initialisation_leaves_half_a_grid_behind():
    with pytest.raises(AssertionError):
        initialize_model_parallel(hierarchical_context_parallel_sizes=[3])
    assert parallel_state.is_initialized()


@on_ranks(2)
def test_fallbacks_warn_at_the_users_line():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    def fallbacks():
        with warnings.catch_warnings(record=True, action="always") as caught:
            use_mpu_process_groups(required_pgs=["tp"])
            TransformerBlock(config(perform_initialization=False), get_gpt_layer_local_spec())
        return [w for w in caught if w.category is ProcessGroupFallbackWarning]

    initialize_model_parallel()
    with megatron_on_cpu():
        assert not fallbacks()
        with patch_megatron():
            direct, block, *_ = fallbacks()
    assert "reads tp from" in str(direct.message)
    assert str(block.message).startswith("TransformerBlock.__init__ got no pg_collection")
    assert direct.filename == block.filename == __file__
    assert block.lineno == direct.lineno + 1


@on_ranks(2)
def test_a_config_that_holds_a_collection_can_be_copied():
    holder = config()
    holder.pg_collection, _ = build_process_group_collection(share_communicators=True)
    with patch_megatron():
        assert copy.deepcopy(holder).pg_collection.tp is holder.pg_collection.tp
    if MINOR < 20:
        with pytest.raises(TypeError, match="pickle"):
            copy.deepcopy(holder)
    else:
        assert "__deepcopy__" in vars(ProcessGroupCollection)


def test_patching_is_idempotent_and_reversible_in_any_order():
    original = initialize_model_parallel.__code__
    first, patched = patch_megatron(), initialize_model_parallel.__code__
    second = patch_megatron()
    first.close()
    first.close()
    assert initialize_model_parallel.__code__ is patched is not original
    second.close()
    assert initialize_model_parallel.__code__ is original


@on_ranks(1)
def test_the_patches_stay_when_their_handle_is_dropped():
    original = initialize_model_parallel.__code__
    patch_megatron()
    gc.collect()
    assert initialize_model_parallel.__code__ is not original


@settings(max_examples=80)
@given(any_grids(STOCK_ARGUMENTS))
@example((4, {"tensor_model_parallel_size": 0}))
@example((4, {"nccl_communicator_config_path": "absent.yaml"}))
@example((4, {"tensor_size": 2}))
def test_what_caught_stocks_error_catches_ours(grid):
    def error_of(patches):
        with fake_world(0, world_size), recorded_calls(), patches:
            try:
                parallel_state.initialize_model_parallel(**arguments)
            except Exception as error:
                return error
            finally:
                reset_globals()

    world_size, arguments = grid
    stock, ours = error_of(contextlib.nullcontext()), error_of(patch_megatron())
    if stock and ours:
        assert isinstance(ours, type(stock)) and isinstance(ours, GridError)
        assert str(ours) == str(pickle.loads(pickle.dumps(ours))) == ours.args[0]

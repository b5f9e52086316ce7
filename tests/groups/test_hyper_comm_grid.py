import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.hyper_comm_grid import HyperCommGrid

import multimodal
from pgcollection import GridError, build_process_group_collection, to_hyper_comm_grid
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.fake_backend import fake_world
from tests.grid.strategies import grids
from tests.groups.oracle import STOCK_ARGUMENTS, recorded_calls

DENSE = ["tp", "dp", "pp", ["dp", "cp"], ["tp", "cp"]]
EXPERT = ["expt_tp", "ep", "expt_dp", "pp", ["ep", "expt_tp"], ["expt_tp", "ep", "pp"]]


@settings(max_examples=60)
@given(grid=grids(STOCK_ARGUMENTS), data=st.data())
def test_each_group_is_the_one_that_megatron_would_make_for_its_dims(grid, data):
    world_size, arguments = grid
    rank = data.draw(st.integers(0, world_size - 1))
    with fake_world(rank, world_size), recorded_calls():
        built = build_process_group_collection(**arguments)
        count = dist.get_pg_count()
        grid = to_hyper_comm_grid(*built)
        assert type(grid) is HyperCommGrid and dist.get_pg_count() == count
        assert grid.get_pg("tp") is built[0].tp and grid.get_pg("pp") is built[0].pp

        asked = [(key.split("-"), {}) for key in grid._pgs if isinstance(key, str)]
        if "gtp_remat_sequence_shards" not in grid.dim_names:
            asked += [(dims, {}) for dims in DENSE]
        if hasattr(grid, "register_view"):
            asked += [(dims, {"view": "expert"}) for dims in EXPERT]
        for dims, view in asked:
            own = [ranks for ranks in grid.get_rank_enum(dims, **view) if rank in ranks]
            group = grid.get_pg(dims, **view)
            assert own == ([dist.get_process_group_ranks(group)] if group else [])


def test_it_needs_the_grids_own_extras():
    with fake_world(0, 4), recorded_calls():
        one, two = build_process_group_collection(2), build_process_group_collection(4)
        assert to_hyper_comm_grid(*one).dim_names == ["tp", "cp", "dp", "pp"]
        with pytest.raises(TypeError, match="Pass both values"):
            to_hyper_comm_grid(one[0], None)
        with pytest.raises(GridError, match="extras of another grid"):
            to_hyper_comm_grid(one[0], two[1])


def test_an_encoder_and_an_llm_on_disjoint_grids_reach_the_losses_of_one_grid():
    with megatron_on_cpu():
        apart, together = run_on_ranks(multimodal.compare, 4, timeout=240)[0]
    assert apart == pytest.approx(together, rel=1e-5)
    assert apart[-1] < apart[0] - 0.3

import ast
import dataclasses
import itertools
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pgcollection import GridError, plan_grid
from pgcollection.grid.partition import AxisLayout
from pgcollection.grid.ranges import format_ranks
from pgcollection.grid.table import field_of_description
from tests.grid.strategies import any_grids, grids

pytestmark = pytest.mark.any_release

TP, PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
CP, EP = "context_parallel_size", "expert_model_parallel_size"
INSTANCES = "num_distributed_optimizer_instances"


def test_rank_5_of_tp2_pp2():
    plan = plan_grid(8, **{TP: 2, PP: 2})
    assert [plan.ranks(field, 5) for field in ("tp", "pp", "dp")] == [[4, 5], [1, 5], [5, 7]]
    assert plan.ranks("pos_embd", 5) is None
    assert plan.groups("dp_gloo") == plan.groups("dp")


def test_expert_groups_follow_expert_tensor_parallelism():
    plan = plan_grid(4, **{TP: 2, EP: 2}, expert_tensor_parallel_size=1)
    assert plan.groups("ep") == [[0, 1], [2, 3]]
    assert plan.groups("expt_tp") == [[0], [1], [2], [3]]
    assert plan.groups("expt_dp") == [[0, 2], [1, 3]]


def test_a_plan_is_a_value_even_with_callbacks():
    plan = plan_grid(8, **{PP: 4}, get_embedding_ranks=lambda ranks: [ranks[-1], ranks[1]])
    assert plan.groups("embd") == [[2, 6], [3, 7]]
    assert {plan: "found"}[pickle.loads(pickle.dumps(plan))] == "found"
    assert plan != plan_grid(8, **{PP: 4})
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.world_size = 4


def test_spelling_does_not_matter():
    assert plan_grid(8, **{TP: 2}) == plan_grid(
        np.int64(8),
        **{TP: np.int32(2)},
        order="TP-dp",
        expert_tensor_parallel_size=2,
        distributed_timeout_minutes=1,
    )


def test_one_group_costs_its_own_size_in_any_world():
    tracemalloc.start()
    plan = plan_grid(2**40, **{TP: 8, PP: 8, EP: 4, INSTANCES: 2})
    last = 2**40 - 1
    assert plan.ranks("tp", last) == list(range(last - 7, last + 1))
    assert plan.ranks("embd", last) == [2**37 - 1, last]
    assert plan.ranks("inter_dist_opt", 0) == [0, 2**36]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20
    assert len(pickle.dumps(plan)) < 1000


@given(grids())
def test_ranks_and_groups_agree_and_groups_are_disjoint(grid):
    world_size, arguments = grid
    plan = plan_grid(world_size, **arguments)
    for field in plan.fields:
        groups = plan.groups(field)
        holder = {rank: group for group in groups for rank in group}
        assert len(holder) == sum(map(len, groups))
        assert "embd" in field or len(holder) == plan.local_world_size
        assert all(plan.ranks(field, rank) == holder.get(rank) for rank in range(world_size))


@given(st.lists(st.integers(2, 4), min_size=4, max_size=4), st.data())
def test_the_canonical_form_of_a_cut_has_the_same_groups(sizes, data):
    layout = AxisLayout(3, tuple(zip("abcd", sizes, strict=True)))
    total = layout.size("a c")
    piece = data.draw(st.sampled_from([n for n in range(1, total + 1) if total % n == 0]))
    step = data.draw(st.sampled_from([n for n in range(1, total + 1) if total // piece % n == 0]))
    cut = layout.cut("a c", piece, step=step, keep="d")
    assert sorted(cut.canonical()) == sorted(cut)


def test_gtp_sequence_shards_keep_runtime_cp_groups_at_their_size():
    plan = plan_grid(
        4,
        **{CP: 2},
        gtp_remat_size=2,
        gtp_remat_num_sequence_shards=2,
        dynamic_context_parallel=True,
    )
    assert plan.groups("dp_cp") == [[0, 2], [1, 3]]
    assert plan.groups("dynamic_cp[4]") == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("world_size", "arguments", "message"),
    [
        (4, {EP: 3}, rf"4 % 3 = 1. Nearest values that fit: {EP} 2 or 4; world_size 3 or 6"),
        (12, {TP: 4, PP: 2}, rf"{TP} 4 × {PP} 2 = 8 and 12 % 8 = 4.*{TP} 3 or 6; {PP} 1 or 3"),
        (0, {}, "world_size must be an integer of at least 1, but is 0"),
        (4, {TP: 0}, f"{TP} must be an integer"),
        (4, {PP: -2}, "but is -2"),
        (4, {CP: 2.0}, r"is 2.0 \(float\). The nearest that is: 2"),
        (4, {CP: float("nan")}, "is nan"),
        (4, {EP: True}, r"is True \(bool\)"),
        (4, {TP: None}, "is None"),
        (4, {TP: "2"}, r"'2' \(str\)"),
        (4, {"hybrid_context_parallel": "false"}, "must be True or False"),
        (4, {TP: 2, "order": "dp-pp"}, "lacks the axis 'tp', whose size is 2"),
        (4, {EP: 2, "order": "tp-dp-pp"}, "lacks the axis 'ep'"),
        (4, {"order": "tp-dp-TP"}, "repeats the axis 'tp'"),
        (4, {"order": "tp-dpp"}, "unknown axis 'dpp'. Did you mean"),
        (4, {"order": ["tp"]}, "order must be text"),
        (8, {PP: 2, EP: 2, "order": "tp-ep-pp-dp"}, "stages lie 1 ranks apart .* and 2 apart"),
        (4, {"virtual_pipeline_model_parallel_size": 2}, f"{PP} is 1"),
        (4, {CP: 4, "hierarchical_context_parallel_sizes": [2, 3]}, "2 × 3 = 6"),
        (4, {"hierarchical_context_parallel_sizes": 1}, "must be a list"),
        (3, {"hybrid_context_parallel": True}, "3 % 2 = 1"),
        (6, {"dynamic_context_parallel": True, "min_dynamic_context_parallel_size": 4}, "2 or 6"),
        (2, {"dynamic_context_parallel": True, "hybrid_context_parallel": True}, "only one"),
        (8, {INSTANCES: 3}, f"8 % 3 = 2. Nearest values that fit: {INSTANCES} 2 or 4"),
        (8, {INSTANCES: 4, EP: 4}, "the experts' dp, but 2 % 4"),
        (8, {INSTANCES: 2, "gtp_remat_size": 2}, "GTP with one optimizer instance"),
        (8, {"gtp_remat_num_sequence_shards": 2}, f"must divide {CP}"),
        (8, {"rank_offset": 4}, "rank_offset 0; local_world_size 4"),
        (8, {"rank_offset": -1}, "at least 0"),
        (4, {PP: 2, "get_embedding_ranks": lambda _: [0, 1]}, r"for \[0, 2\] it returned \[0, 1\]"),
        (4, {PP: 2, "get_embedding_ranks": lambda ranks: ranks * 2}, "each once"),
        (4, {"get_position_embedding_ranks": lambda _: None}, "returned None"),
        (4, {"get_position_embedding_ranks": lambda ranks: ranks[3]}, "raised IndexError"),
        (4, {"tensor_parallel_size": 2}, f"Did you mean '{TP}'"),
    ],
)
def test_impossible_grids_are_refused(world_size, arguments, message):
    with pytest.raises(GridError, match=message):
        plan_grid(world_size, **arguments)


def test_asking_for_fields():
    plan = plan_grid(4, **{CP: 4}, hierarchical_context_parallel_sizes=[2, 2])
    assert plan.groups("hcp[1]") == [[0, 2], [1, 3]]
    assert (plan.groups("inter_dist_opt"), plan.ranks("inter_dist_opt", 0)) == ([], None)
    with pytest.raises(GridError, match=r"hcp\[0\], hcp\[1\]"):
        plan.groups("hcp")
    with pytest.raises(GridError, match="Did you mean 'expt_dp'"):
        plan.ranks("exp_dp", 0)


def test_descriptions_lead_back_to_fields():
    assert field_of_description("HIERARCHICAL_CONTEXT_PARALLEL_GROUP_L1") == "hcp[1]"
    assert field_of_description("HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_GLOO_L0") == (
        "intra_expt_dp_gloo"
    )
    assert field_of_description("default_pg") is None


def test_ranks_are_shown_as_ranges():
    assert format_ranks([8, 0, 1, 2, 3]) == "0-3, 8"
    assert format_ranks(range(0, 10, 2), limit=2) == "0, 2 and 3 more"


def test_planning_and_importing_the_helpers_import_no_torch():
    code = (
        "import sys; from pgcollection import plan_grid, resolve_process_groups; plan_grid(8);"
        "sys.exit(bool({'torch', 'megatron'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def offered(message):
    """Each remedy of an error, as the arguments to change."""
    for offer in message.partition("Nearest values that fit: ")[2].removesuffix(".").split("; "):
        changes = [change.split(" ", 1) for change in offer.split(" with ")]
        choices = [map(ast.literal_eval, values.split(" or ")) for _, values in changes]
        for values in itertools.product(*choices):
            yield {name: value for (name, _), value in zip(changes, values, strict=True)}


@settings(max_examples=400)
@given(any_grids())
@example((6, {TP: 3, CP: 2, INSTANCES: 2, "order": "cp-tp-ep-dp-pp"}))
def test_every_remedy_works(grid):
    world_size, arguments = grid
    try:
        plan_grid(world_size, **arguments)
    except GridError as error:
        remedies = list(offered(str(error)))
        assert remedies
        for remedy in remedies:
            plan_grid(**{"world_size": world_size, **arguments, **remedy})

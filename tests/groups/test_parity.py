"""Stock Megatron is the oracle. Each difference let through here is in docs/compatibility.md."""

import datetime
import os
from unittest import mock

import pytest
import torch.distributed as dist
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from megatron.core import parallel_state

import pgcollection
from pgcollection.grid.table import ROWS
from pgcollection.testing import run_on_ranks
from tests.fake_backend import fake_world
from tests.grid.strategies import grids
from tests.groups.oracle import (
    MINOR,
    STOCK_ARGUMENTS,
    described,
    observe,
    recorded_calls,
    reset_globals,
)

EXAMPLES = int(os.environ.get("PARITY_EXAMPLES", "150"))
CONFIG_NAMES = sorted({row.config for row in ROWS})


@pytest.fixture(scope="module")
def nccl_file(tmp_path_factory):
    """Different settings for every group, so that taking another's would show."""
    path = tmp_path_factory.mktemp("nccl") / "nccl.yaml"
    config = {name: {"max_ctas": 2 + n} for n, name in enumerate(CONFIG_NAMES) if name != "mp"}
    config["tp"] |= {"min_ctas": 1, "cga_cluster_size": 2, "is_high_priority_stream": True}
    config["dp_cp"]["net_name"] = "IB"
    path.write_text(yaml.safe_dump(config))
    return str(path)


def options(nccl_file):
    return st.fixed_dictionaries(
        {"distributed_timeout_minutes": st.just(7)},
        optional={
            "create_gloo_process_groups": st.booleans(),
            "nccl_communicator_config_path": st.just(nccl_file),
            "high_priority_stream_groups": st.lists(st.sampled_from(CONFIG_NAMES), max_size=3),
            "pipeline_model_parallel_comm_backend": st.sampled_from(["nccl", "ucc"]),
        },
    )


def both(rank, world_size, arguments):
    with fake_world(rank, world_size):
        try:
            stock = observe(parallel_state.initialize_model_parallel, arguments)
        except AssertionError as error:
            # Stock refuses some sound orders that do not end in pp, and fails outside its grid.
            assume(not any(text in str(error) for text in ("pp-last", "not initialized")))
            raise
    with fake_world(rank, world_size):
        return stock, observe(pgcollection.initialize_model_parallel, arguments)


def assert_same(stock, ours, arguments):
    timeout = datetime.timedelta(minutes=arguments.get("distributed_timeout_minutes", 30))
    for call in stock["calls"]:
        call["timeout"] = call["timeout"] or timeout  # Before 0.21 some groups miss it.
    if arguments.get("create_all_gather_group"):  # Made last, as 0.21 makes its successor.
        stock["calls"].sort(key=lambda call: call["description"].endswith("_AG"))
        for call in stock["calls"] + ours["calls"]:
            del call["name"]
        stock["left"], ours["left"] = sorted(stock["left"]), sorted(ours["left"])
    if stock["fields"] is None:
        assert not any(ours["fields"].values())
        stock["fields"] = ours["fields"]
    if MINOR == 19:
        ours["fields"].pop("dp_gtp_remat", None)
    for aspect in stock:
        assert ours[aspect] == stock[aspect], aspect


def stock_is_wrong(world_size, arguments):
    plan = pgcollection.plan_grid(world_size, **arguments)
    if arguments.get("hybrid_context_parallel") and MINOR < 20:
        total = len(plan.groups("dp_cp")[0])
        return total % (1 << max(0, total.bit_length() - 2)) != 0
    return arguments.get("create_separate_param_all_gather_groups") and (
        "order" in arguments or "rank_offset" in arguments or "expert_gtp_remat_size" in arguments
    )


@settings(max_examples=EXAMPLES)
@given(grid=grids(STOCK_ARGUMENTS), data=st.data())
def test_random_grids_equal_stock(nccl_file, grid, data):
    world_size, arguments = grid
    assume(not stock_is_wrong(world_size, arguments))
    arguments |= data.draw(options(nccl_file))
    rank = data.draw(st.integers(0, world_size - 1))
    with mock.patch.dict(os.environ):
        if data.draw(st.booleans()):  # The public path, with no barrier to wait in.
            os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
        with mock.patch.object(dist.distributed_c10d, "_store_based_barrier"):
            assert_same(*both(rank, world_size, arguments), arguments)


@settings(max_examples=EXAMPLES // 5)
@given(grid=grids(STOCK_ARGUMENTS), data=st.data())
def test_the_builder_touches_no_global_and_the_bridge_answers_as_stock(grid, data):
    from tests.groups.oracle import answers

    world_size, arguments = grid
    assume(not stock_is_wrong(world_size, arguments))
    rank = data.draw(st.integers(0, world_size - 1))
    stock, _ = both(rank, world_size, arguments)
    before = dict(vars(parallel_state))
    with fake_world(rank, world_size), recorded_calls() as made:
        collection, extras = pgcollection.build_process_group_collection(**arguments)
        assert vars(parallel_state) == before
        pgcollection.validate_process_groups(collection)
        with pgcollection.use_process_groups(collection, extras):
            assert answers(made) == stock["answers"]
        for extra, (accessor, call) in {
            "tp_dp": ("get_tensor_and_data_parallel_group", (False, False)),
            "amax": ("get_amax_reduction_group", (False, False)),
        }.items():
            expected = stock["answers"][accessor, call]
            assert (described(getattr(extras, extra), made) or AssertionError) == (
                expected or AssertionError
            )
    reset_globals()


def test_the_bridge_gives_a_rank_outside_the_grid_stocks_none():
    with fake_world(0, 2), recorded_calls():
        grid = pgcollection.build_process_group_collection(rank_offset=1, local_world_size=1)
        outside = parallel_state.get_expert_tensor_parallel_rank()
        with pgcollection.use_process_groups(*grid):
            assert parallel_state.get_expert_tensor_parallel_rank() is outside is None
    reset_globals()


@pytest.mark.parametrize(
    ("group", "description"),
    [("dp", "DATA_PARALLEL_GROUP_WITH_CP"), ("dp_replica", "EXPERT_DATA_PARALLEL_GROUP_L1")],
)
def test_sharp_goes_to_the_group_that_stock_starts_under_it(group, description):
    if (MINOR, group) == (19, "dp"):
        pytest.skip("stock 0.19 fails an assertion of its own")
    arguments = {
        "num_distributed_optimizer_instances": 2,
        "use_sharp": True,
        "sharp_enabled_group": group,
    }
    stock, ours = both(1, 4, arguments)
    (chosen,) = (call for call in ours["calls"] if call["sharp"])
    assert chosen["description"].endswith(description)
    assert chosen in stock["calls"]
    assert "NCCL_COLLNET_ENABLE" not in ours["environment"]


def test_positional_arguments_follow_the_release():
    with fake_world(5, 8), recorded_calls():
        named = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 4}
        defaults = pgcollection.compat.megatron.release.stock_signature().parameters
        args = [named.get(name, parameter.default) for name, parameter in defaults.items()]
        _, extras = pgcollection.build_process_group_collection(*args)
    assert extras.plan == pgcollection.plan_grid(8, **named)


@pytest.mark.skipif(MINOR < 21, reason="the argument came in 0.21")
def test_expert_all_gather_groups_follow_the_order_where_stock_does_not():
    arguments = {
        "expert_model_parallel_size": 2,
        "order": "tp-cp-dp-ep-pp",
        "create_separate_param_all_gather_groups": True,
    }
    stock, ours = both(0, 4, arguments)
    assert stock["fields"]["expt_dp"][1] == [0, 1]
    assert stock["fields"]["expt_dp_ag"][1] == [0, 2]
    assert ours["fields"]["expt_dp_ag"][1] == [0, 1]


@pytest.mark.skipif(MINOR >= 20, reason="0.20 mended it")
def test_no_hybrid_group_is_smaller_than_its_size_says():
    stock, ours = both(9, 10, {"hybrid_context_parallel": True})
    call = ("get_hybrid_data_context_parallel_groups", (True, 4))
    assert stock["answers"][call][1] == [8, 9]
    assert ours["answers"][call] is KeyError


def test_stock_pairs_unrelated_shards_in_the_grid_that_we_refuse():
    arguments = {
        "expert_model_parallel_size": 2,
        "num_distributed_optimizer_instances": 2,
        "order": "tp-cp-dp-ep-pp",
    }
    with fake_world(0, 8):
        stock = observe(parallel_state.initialize_model_parallel, arguments)["fields"]
    # Rank 2 is in rank 0's own instance, so it holds another shard of each dense gradient.
    assert (stock["intra_dp_cp"][1], stock["inter_dist_opt"][1]) == ([0, 1, 2, 3], [0, 2])
    with pytest.raises(pgcollection.GridError, match=r"\[0, 4\] for dense .* \[0, 2\] for experts"):
        pgcollection.plan_grid(8, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2},
        {"expert_model_parallel_size": 2, "num_distributed_optimizer_instances": 2},
        {"context_parallel_size": 4, "hierarchical_context_parallel_sizes": [2, 2]},
    ],
)
def test_real_gloo_ranks_equal_stock(arguments):
    stock, ours = (
        run_on_ranks(observe, 4, args=(module.initialize_model_parallel, arguments), timeout=120)
        for module in (parallel_state, pgcollection)
    )
    for theirs, mine in zip(stock, ours, strict=True):
        assert_same(theirs, mine, arguments)

import contextlib
import dataclasses
import datetime
import inspect
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from pgcollection import (
    GridError,
    build_process_group_collection,
    destroy_process_group_collection,
    validate_process_groups,
)
from pgcollection.compat.torch import c10d
from pgcollection.grid.schedule import communicator_count
from pgcollection.groups.extras import created_in, each_group, fields_in
from pgcollection.testing import new_group_with_same_ranks, run_on_ranks
from tests.fake_backend import fake_world
from tests.grid.strategies import grids
from tests.groups.oracle import MINOR, STOCK_ARGUMENTS, recorded_calls
from tests.groups.wiring import assert_grid_wired, assert_plain_new_group_works, assert_wired

build = build_process_group_collection
LARGE = {
    "tensor_model_parallel_size": 8,
    "context_parallel_size": 2,
    "pipeline_model_parallel_size": 8,
    "expert_model_parallel_size": 8,
    "create_gloo_process_groups": False,
}


def live_groups():
    return len(dist.distributed_c10d._world.pg_map)


def refusal(function, *args, **kwargs):
    """The message of the GridError, once it is seen that no group is left behind."""
    before = live_groups()
    with pytest.raises(GridError) as caught:
        function(*args, **kwargs)
    assert live_groups() == before
    return str(caught.value)


def test_embedding_sums_stay_within_each_pipeline():
    def rank():
        groups, _ = build(pipeline_model_parallel_size=2)
        value = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(value, group=groups.embd)
        return value.item()

    assert run_on_ranks(rank, 4, timeout=60) == [4, 6, 4, 6]


PATHS = {
    "own groups": contextlib.nullcontext,
    "barrier": lambda: mock.patch.dict(os.environ, TORCH_DIST_INIT_BARRIER="1"),
    "unknown torch": lambda: mock.patch.object(c10d, "names_follow_counter", return_value=False),
}


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_ranks_that_hold_different_numbers_of_groups_are_wired_right(path, share):
    def rank():
        with PATHS[path]():
            assert c10d.can_skip_calls() == (path == "own groups")
            assert_plain_new_group_works()
            held = []
            for arguments in (
                {"pipeline_model_parallel_size": 4, "create_gloo_process_groups": False},
                {"tensor_model_parallel_size": 2, "rank_offset": 1, "local_world_size": 2},
            ):
                groups, extras = build(**arguments, share_communicators=share)
                held.append(len(assert_grid_wired(extras)))
                assert_plain_new_group_works()
                copy = new_group_with_same_ranks(groups.embd)
                assert (copy is None) == (groups.embd is None)
                if copy is not None:
                    assert_wired(copy, dist.get_process_group_ranks(groups.embd))
            return held

    first, second = zip(*run_on_ranks(rank, 4, timeout=120), strict=True)
    assert first[0] > first[3] > first[1]
    assert second[0] == second[3] == 0 < second[1]


def test_a_rank_makes_only_its_own_calls_at_scale():
    with (
        fake_world(70_000, 131_072),
        mock.patch.object(dist, "new_group", wraps=dist.new_group) as spy,
        mock.patch.object(c10d, "new_group_is_wrapped", return_value=False),
    ):
        _, extras = build(**LARGE)
        assert spy.call_count == len(created_in(extras)) <= 20
        assert MINOR < 19 or dist.get_pg_count() == 1 + 439_513


def test_a_torch_that_names_groups_otherwise_fails_the_check():
    with fake_world(0, 2):
        assert c10d.can_skip_calls()
        with mock.patch.object(dist.distributed_c10d, "_process_group_name", return_value="a"):
            assert not c10d.can_skip_calls()
        with mock.patch.object(dist.distributed_c10d, "_use_torchcomms_enabled", create=True):
            assert not c10d.can_skip_calls()
        assert dist.get_pg_count() == 1


@pytest.mark.parametrize("skipping", [True, False])
def test_with_a_device_bound_the_splits_do_not_grow_with_the_world(skipping):
    """The real split is in test_nccl.py; here a stand-in counts the calls."""

    def splits(world_size):
        partitions = []

        def split_group(split_ranks, pg_options, **options):
            partitions.append(split_ranks)
            own = next((ranks for ranks in split_ranks if 20 in ranks), None)
            return own and dist.new_group(own, **options)

        with (
            fake_world(20, world_size),
            recorded_calls() as made,
            mock.patch.object(c10d, "can_split", lambda backend: backend is None),
            mock.patch.object(c10d, "can_skip_calls", return_value=skipping),
            mock.patch.object(dist, "split_group", split_group),
        ):
            _, extras = build(2, 4)
        for name, group in each_group(fields_in(extras)):
            assert made[group]["ranks"] == extras.plan.ranks(name, 20)
        assert extras.plan.groups("embd") in partitions
        return len(partitions)

    assert splits(32) == splits(128) <= 20


def test_an_extra_new_group_call_is_named_on_every_rank():
    def rank():
        if dist.get_rank() < 2:
            dist.new_group([0, 1])
        return refusal(build, 2)

    (message,) = set(run_on_ranks(rank, 4, timeout=60))
    assert "every new_group call): 2 on ranks 0-1; 1 on ranks 2-3" in message


def test_disagreement_and_invalid_arguments_reach_every_rank_and_a_retry_works():
    def rank():
        odd = dist.get_rank() == 3
        messages = [
            refusal(build, 4 if odd else 2),
            refusal(build, 3 if odd else 2),
            refusal(build, **{"tensor_size" if odd else "tensor_model_parallel_size": 2}),
            refusal(build, create_gloo_process_groups=odd),
            refusal(build, 1, 2, get_embedding_ranks=(lambda ranks: ranks[:1]) if odd else None),
            refusal(build, expert_model_parallel_size=3),
        ]
        assert dist.get_pg_count() == 1
        assert_grid_wired(build(2, order="TP-DP" if odd else "tp-cp-ep-dp-pp")[1])
        return tuple(messages)

    ((sizes, impossible, unknown, gloo, callback, everyone),) = set(
        run_on_ranks(rank, 4, timeout=90)
    )
    assert "tensor_model_parallel_size: 2 on ranks 0-2; 4 on rank 3" in sizes
    assert "rank 3: world_size must be a multiple" in impossible
    assert "rank 3: There is no argument 'tensor_size'" in unknown
    assert "create_gloo_process_groups: False on ranks 0-2; True on rank 3" in gloo
    assert "embedding_stages" in callback
    assert "4 % 3 = 1" in everyone and "disagree" not in everyone


def test_a_rank_that_does_not_arrive_is_named_and_a_retry_includes_it():
    def rank():
        message = dist.get_rank() < 2 and refusal(build, distributed_timeout_minutes=0.05)
        dist.barrier()
        assert_grid_wired(build(share_communicators=True)[1])
        return message

    first, second, _ = run_on_ranks(rank, 3, timeout=90)
    assert first == second and "After 3 s, rank 2 had not arrived" in first


def test_a_failure_midway_destroys_what_was_made_on_every_rank():
    def rank():
        real = dist.new_group

        def new_group(*args, group_desc, **kwargs):
            if dist.get_rank() == 1 and group_desc == "EXPERT_MODEL_PARALLEL_GROUP":
                raise MemoryError("no room")
            return real(*args, group_desc=group_desc, **kwargs)

        with mock.patch.object(dist, "new_group", new_group), pytest.raises(Exception) as caught:
            build(distributed_timeout_minutes=0.05)
        assert live_groups() == 1
        assert_grid_wired(build(share_communicators=True)[1])
        return caught.value

    peer, failed = run_on_ranks(rank, 2, timeout=120)
    assert isinstance(failed, MemoryError)
    assert isinstance(peer, GridError)
    assert "failed on rank 1: MemoryError: no room" in str(peer)


def test_options_are_in_force_again_after_a_rebuild(tmp_path):
    (tmp_path / "nccl.yaml").write_text("tp: {max_ctas: 4}")

    def rank():
        for _ in range(2):
            with recorded_calls() as made:
                groups, extras = build(
                    2,
                    distributed_timeout_minutes=0.5,
                    nccl_communicator_config_path=str(tmp_path / "nccl.yaml"),
                    high_priority_stream_groups=["tp"],
                )
            assert made[groups.tp]["options"][::2][:2] == (True, 4)
            timeouts = {g._get_backend(torch.device("cpu")).options._timeout for g in made}
            assert timeouts == {datetime.timedelta(seconds=30)}
            assert_grid_wired(extras)
            groups.intra_dist_opt = dist.group.WORLD
            for _ in range(2):
                destroy_process_group_collection(groups, extras)
            assert live_groups() == 1
        dist.barrier()

    run_on_ranks(rank, 2, timeout=90)


def test_gloo_sockets_close_once_the_grid_is_dropped():
    def rank():
        before = len(os.listdir("/proc/self/fd"))
        grid = build()
        assert len(os.listdir("/proc/self/fd")) > before
        destroy_process_group_collection(*grid)
        del grid
        deadline = time.monotonic() + 10
        while len(os.listdir("/proc/self/fd")) > before and time.monotonic() < deadline:
            time.sleep(0.05)
        return len(os.listdir("/proc/self/fd")) - before

    assert run_on_ranks(rank, 2, timeout=60) == [0, 0]


OVERLAPPED = ["pp", "dp_cp", "expt_dp", "dp_cp_ag", "expt_dp_ag", "ep", "cp", "gtp_remat", "tp"]


@settings(max_examples=60)
@given(grid=grids((*STOCK_ARGUMENTS, "rank_offset")), data=st.data())
def test_sharing_keeps_ranks_and_keeps_overlapped_traffic_apart(grid, data):
    world_size, arguments = grid
    rank = data.draw(st.integers(0, world_size - 1))
    with fake_world(rank, world_size), recorded_calls() as made:
        apart = dict(each_group(fields_in(build(**arguments)[1])))
        groups, extras = build(**arguments, share_communicators=True)
        validate_process_groups(groups)
    shared = dict(each_group(fields_in(extras)))
    assert shared.keys() == apart.keys()
    for name, group in shared.items():
        for aspect in ("ranks", "backend"):
            assert made[group][aspect] == made[apart[name]][aspect]
    busy = [shared[name] for name in OVERLAPPED if name in shared and shared[name].size() > 1]
    assert len(set(busy)) == len(busy)
    if MINOR == 21:
        # A group of one rank starts at once if its field has larger groups on other pipelines.
        lazy = {g for g in shared.values() if (made[g]["options"] or ())[1:3] == (1, 1)}
        for share, held in ((False, apart), (True, shared)):
            nccl = {g for g in held.values() if not made[g]["backend"]} - lazy
            assert communicator_count(extras.plan, rank, share=share) == len(nccl)


def test_sharing_joins_only_fields_with_equal_options():
    with fake_world(0, 4), recorded_calls() as made:
        groups, _ = build(2, share_communicators=True, high_priority_stream_groups=["tp_cp"])
    assert groups.tp is groups.mp is groups.expt_tp is not groups.tp_cp
    assert groups.mp is not groups.tp_ep_pp
    assert groups.cp is groups.pp is groups.embd is groups.pos_embd is groups.ep
    assert made[groups.cp]["options"][1:3] == (1, 1)


def test_extras_are_frozen_and_the_signature_is_stocks():
    with fake_world(0, 4), recorded_calls():
        _, extras = build(1, 2, 3)
    assert extras.virtual_pipeline_model_parallel_size == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        extras.tp_dp = None
    assert tuple(inspect.signature(build).parameters)[:-2] == STOCK_ARGUMENTS


def test_what_the_installation_cannot_do_is_refused():
    with pytest.raises(GridError, match="init_process_group"):
        build()
    with fake_world(0, 4):
        foreign = "hybrid_context_parallel" if MINOR == 21 else "gtp_remat_num_sequence_shards"
        if foreign not in STOCK_ARGUMENTS:
            value = True if MINOR == 21 else 2
            assert f"Megatron cannot use {foreign}" in refusal(build, **{foreign: value})
        assert "both by position" in refusal(build, 2, tensor_model_parallel_size=2)
        with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"):
            assert "above 1" in refusal(build, pipeline_model_parallel_comm_backend="ucc")

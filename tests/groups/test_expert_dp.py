from unittest import mock

import pytest
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection import GridError, build_process_group_collection, ensure_expt_dp
from pgcollection.compat.torch import c10d
from pgcollection.testing import new_group_with_same_ranks, run_on_ranks
from tests.fake_backend import fake_world
from tests.groups.wiring import assert_plain_new_group_works, assert_wired


def grid(ep):
    return build_process_group_collection(expert_model_parallel_size=ep, share_communicators=True)[
        0
    ]


def test_one_rank_groups_are_made_together_and_once():
    def rank():
        unreplicated = grid(ep=4)
        del unreplicated.expt_dp
        for groups in (unreplicated, ProcessGroupCollection(dp=unreplicated.dp, expt_dp=None)):
            before = dist.get_pg_count()
            group = ensure_expt_dp(groups)
            assert ensure_expt_dp(groups) is groups.expt_dp is group
            assert dist.get_pg_count() == before + 4
            assert group.group_name == str(before + dist.get_rank())
            assert_wired(group, [dist.get_rank()])
        assert_plain_new_group_works()

    run_on_ranks(rank, 4, timeout=90)


def test_replicated_experts_raise_on_every_rank_even_if_one_alone_can_tell():
    def rank():
        groups = grid(ep=2)
        groups.expt_dp = None
        before, messages = dist.get_pg_count(), []
        for given in (groups, groups if dist.get_rank() == 1 else ProcessGroupCollection()):
            with pytest.raises(GridError, match="experts are replicated") as caught:
                ensure_expt_dp(given)
            messages.append(str(caught.value))
        assert dist.get_pg_count() == before
        return tuple(messages)

    ((everyone, one),) = set(run_on_ranks(rank, 4, timeout=90))
    assert "tp_dp_cp 4 = 4 ranks and one copy of its experts takes expt_tp 1 × ep 2 = 2" in everyone
    assert "rank 1: expt_dp is missing" in one


def test_copies_of_unlike_groups_are_refused_on_every_rank():
    def rank():
        groups = grid(ep=2)
        for odd in (groups.expt_dp, "tp"):
            with pytest.raises(GridError, match="made no group"):
                new_group_with_same_ranks(odd if dist.get_rank() == 0 else groups.ep)
        assert_wired(new_group_with_same_ranks(dist.group.WORLD), range(4))

    run_on_ranks(rank, 4, timeout=90)


def test_each_takes_one_call_at_any_scale():
    with (
        fake_world(99_999, 2**20),
        mock.patch.object(dist, "new_group", wraps=dist.new_group) as spy,
        mock.patch.object(c10d, "new_group_is_wrapped", return_value=False),
    ):
        copy = new_group_with_same_ranks(ensure_expt_dp(ProcessGroupCollection()))
        assert dist.get_process_group_ranks(copy) == [99_999]
        assert spy.call_count == 2


def test_ranks_outside_a_grid_do_not_wait_for_its_members():
    def rank():
        groups, _ = build_process_group_collection(local_world_size=1, share_communicators=True)
        return ensure_expt_dp(groups) is None

    assert run_on_ranks(rank, 2, timeout=60) == [False, True]

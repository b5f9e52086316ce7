"""Run by tests/groups/test_nccl.py on 4 real NCCL ranks. Argument: lazy, eager or mixed."""

import datetime
import faulthandler
import os
import sys
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection import (
    build_process_group_collection,
    connect_process_groups,
    destroy_process_group_collection,
    ensure_expt_dp,
    validate_process_groups,
)
from pgcollection.testing import new_group_with_same_ranks
from tests.groups.wiring import assert_grid_wired, assert_plain_new_group_works, assert_wired

MODE = sys.argv[1]
CUDA = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
GRID = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}


def nccl(group):
    return group._get_backend(CUDA)


def options_are_kept_through_a_rebuild():
    with tempfile.NamedTemporaryFile("w") as file:
        print("tp: {max_ctas: 4, min_ctas: 2}", file=file, flush=True)
        for _ in range(2):
            splits = nccl(dist.group.WORLD).comm_split_count()
            groups, extras = build_process_group_collection(
                **GRID,
                distributed_timeout_minutes=1.5,
                nccl_communicator_config_path=file.name,
                high_priority_stream_groups=["pp"],
            )
            splits = nccl(dist.group.WORLD).comm_split_count() - splits
            assert splits == 0 if MODE == "lazy" else 0 < splits <= 20, splits
            tp, pp = nccl(groups.tp).options, nccl(groups.pp).options
            assert (tp.config.min_ctas, tp.config.max_ctas) == (2, 4)
            assert (tp.is_high_priority_stream, pp.is_high_priority_stream) == (False, True)
            assert tp._timeout == pp._timeout == datetime.timedelta(seconds=90)
            assert groups.pp.group_desc == "PIPELINE_MODEL_PARALLEL_GROUP"
            assert groups.intra_dist_opt.group_name == str(dist.get_pg_count() - 1)
            validate_process_groups(groups)
            assert_grid_wired(extras, CUDA)
            if MODE == "mixed":
                assert_grid_wired(extras, "cpu")
                gloo = groups.tp._get_backend(torch.device("cpu")).options
                assert gloo._timeout == datetime.timedelta(seconds=90), gloo._timeout
            destroy_process_group_collection(groups, extras)


def a_grid_at_an_offset_has_working_gloo_mirrors():
    groups, extras = build_process_group_collection(rank_offset=1, local_world_size=2)
    assert ("dp_gloo" in assert_grid_wired(extras, CUDA)) == (dist.get_rank() in (1, 2))
    assert_plain_new_group_works(CUDA)
    destroy_process_group_collection(groups, extras)


def shared_one_rank_groups_start_on_first_use():
    groups, extras = build_process_group_collection(**GRID, share_communicators=True)
    assert groups.cp is groups.expt_dp
    assert not nccl(groups.cp)._is_initialized()
    connect_process_groups(groups, extras)
    assert all(nccl(group)._is_initialized() for group in (groups.cp, groups.pp, groups.tp))
    assert_grid_wired(extras, CUDA)
    for group in (groups.tp, groups.pos_embd):
        copy = new_group_with_same_ranks(group)
        if group is not None:
            assert_wired(copy, dist.get_process_group_ranks(group), CUDA)
    assert_wired(ensure_expt_dp(ProcessGroupCollection(tp=groups.tp)), [dist.get_rank()], CUDA)
    destroy_process_group_collection(groups, extras)


def sharp_and_dynamic_groups_start_at_once():
    groups, extras = build_process_group_collection(
        use_sharp=True, dynamic_context_parallel=True, share_communicators=True
    )
    assert nccl(groups.dp_cp)._is_initialized()
    assert nccl(extras.hybrid_cp[2])._is_initialized()
    assert_grid_wired(extras, CUDA)


def a_wrapper_of_new_group_gets_every_call():
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as wrapper:
        groups, extras = build_process_group_collection(**GRID)
    assert wrapper.call_count > 40
    assert_grid_wired(extras, CUDA)
    destroy_process_group_collection(groups, extras)


faulthandler.dump_traceback_later(100, exit=True)
torch.cuda.set_device(CUDA)
dist.init_process_group(
    "cpu:gloo,cuda:nccl" if MODE == "mixed" else "nccl", device_id=None if MODE == "lazy" else CUDA
)
for check in (
    a_grid_at_an_offset_has_working_gloo_mirrors,
    shared_one_rank_groups_start_on_first_use,
    options_are_kept_through_a_rebuild,
    a_wrapper_of_new_group_gets_every_call,
    sharp_and_dynamic_groups_start_at_once,
):
    check()
    assert_plain_new_group_works(CUDA)
    if dist.get_rank() == 0:
        print(MODE, "passed", check.__name__, flush=True)
dist.destroy_process_group()

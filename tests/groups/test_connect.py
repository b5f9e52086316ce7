import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from pgcollection import GridError, build_process_group_collection, connect_process_groups
from pgcollection.compat.torch import c10d
from pgcollection.groups.extras import created_in
from pgcollection.testing import run_on_ranks


def test_every_group_of_every_grid_gets_a_collective():
    def rank():
        for arguments in (
            {"pipeline_model_parallel_size": 4, "share_communicators": True},
            {"tensor_model_parallel_size": 2, "rank_offset": 1, "local_world_size": 2},
        ):
            groups, extras = build_process_group_collection(**arguments)
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
                connect_process_groups(groups, extras)
            assert {call.kwargs["group"] for call in spy.call_args_list} == set(created_in(extras))

    run_on_ranks(rank, 4, timeout=120)


def out_of_memory():
    raise MemoryError("no room for buffers")


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        (out_of_memory, "pp [1, 3], rank 3: MemoryError: no room for buffers"),
        (lambda: threading.Event().wait(), "pp [1, 3], ranks 1, 3: hung for 4 s"),
    ],
    ids=["error", "hang"],
)
def test_a_bad_group_is_named_on_every_rank_and_no_later_one_is_blamed(fault, line):
    def rank():
        groups, _ = build_process_group_collection(2, 2)
        real = dist.all_reduce

        def all_reduce(tensor, group):
            if dist.get_rank() == 3 and group is groups.pp:
                fault()
            real(tensor, group=group)

        dist.all_reduce, c10d.job_timeout = all_reduce, lambda: timedelta(seconds=8)
        with pytest.raises(GridError) as caught:
            connect_process_groups(groups)
        return str(caught.value)

    (message,) = set(run_on_ranks(rank, 4, timeout=120))
    assert message.splitlines()[:2] == ["The pp group could not be connected:", f"  {line}"]


def test_a_wrong_sum_and_a_dead_group_are_named():
    def rank():
        groups, _ = build_process_group_collection(2, share_communicators=True)
        with mock.patch.object(dist, "all_reduce"), pytest.raises(GridError) as caught:
            connect_process_groups(groups)
        assert "tp [0-1], rank 1: wrong sums [1, 2, 4], expected [2, 3, 5]" in str(caught.value)
        dist.destroy_process_group(groups.dp)
        with pytest.raises(GridError, match="ranks 0-1: is not a live process group"):
            connect_process_groups(groups)

    run_on_ranks(rank, 2, timeout=60)

"""Checks that run on a live rank, on any backend."""

import torch
import torch.distributed as dist

from pgcollection.groups.extras import each_group, fields_in


def assert_wired(group, ranks, device="cpu"):
    """Each rank adds a bit of its own, so only the right members give the right sum."""
    value = torch.tensor([2 ** dist.get_rank()], device=device)
    dist.all_reduce(value, group=group)
    assert value.item() == sum(2**rank for rank in ranks)
    assert dist.get_process_group_ranks(group) == list(ranks)


def assert_grid_wired(extras, device="cpu"):
    groups = dict(each_group(fields_in(extras)))
    for name, group in groups.items():
        ranks = extras.plan.ranks(name, dist.get_rank())
        assert_wired(group, ranks, "cpu" if name.endswith("_gloo") else device)
    return groups


def assert_plain_new_group_works(device="cpu"):
    ends = [0, dist.get_world_size() - 1]
    group = dist.new_group(ends)
    if dist.get_rank() in ends:
        assert_wired(group, ends, device)

"""A suite for two ranks under torchrun, on Gloo or NCCL, in which one rank keeps dropping out."""

import os
import re
import time

import pytest
import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", "0"))


def total(group):
    value = torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu")
    dist.all_reduce(value, group=group)
    return value.item()


@pytest.mark.skipif(RANK == 1, reason="first of all")
def test_skips_before_there_is_a_job(grid_pg_collection):
    pass


def test_fails_before_a_collective(grid_pg_collection):
    assert RANK != 1, "the reason"
    total(grid_pg_collection.dp)


@pytest.mark.parametrize("grid_pg_collection", [{"pp": 2}], indirect=True)
def test_skips_before_a_send(grid_pg_collection):
    if RANK == 0:
        pytest.skip("not today")
    value = torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu")
    dist.recv(value, 0, group=grid_pg_collection.pp)


@pytest.mark.skipif(RANK == 1, reason="by a marker")
def test_skips_before_the_grid_is_built(grid_pg_collection):
    pass


def test_fails_before_a_collective_of_the_whole_job():
    assert RANK != 0, "the reason"
    total(None)


def test_fails_after_the_last_collective(grid_pg_collection):
    assert total(grid_pg_collection.dp) == 2 + RANK


@pytest.mark.skipif(RANK == 1, reason="needs one rank")
def test_runs_on_for_longer_than_a_stall_while_the_other_skips():
    for _ in range(6):
        time.sleep(0.25)
        time.sleep(0.25)


def test_all_is_well_again(grid_pg_collection):
    assert total(grid_pg_collection.dp) == total(None) == 2


def check_report(text, rank):
    """Check what ``pytest -rA`` printed on this rank."""
    for name, report in {
        "skips_before_there_is_a_job": "Skipped on rank 1 only: first of all",
        "fails_before_a_collective": "Failed on rank 1: AssertionError: the reason",
        "skips_before_a_send": "Skipped on rank 0 only: not today",
        "skips_before_the_grid_is_built": "Skipped on rank 1 only: by a marker",
        "fails_before_a_collective_of_the_whole_job": "Failed on rank 0: AssertionError",
        "fails_after_the_last_collective": "Failed on rank 1: assert 2.0 == (2 + 1)",
    }.items():
        assert re.search(rf"_ .*test_{name}\b.* _+\n{re.escape(report)}", text), (name, text)
    assert re.search(r"^PASSED .*test_all_is_well_again", text, re.M)
    assert bool(re.search(r"^PASSED .*test_runs_on", text, re.M)) == (rank == 0)
    assert " 2 errors" in text and "4 failed" in text

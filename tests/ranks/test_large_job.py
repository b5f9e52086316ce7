"""A large job saves the store most of its work, and keeps every guarantee."""

import collections
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from pgcollection import GridError, build_process_group_collection
from pgcollection.ranks import agreement
from pgcollection.ranks.agreement import Peers
from pgcollection.testing import run_on_ranks
from tests.groups.wiring import assert_grid_wired

pytestmark = pytest.mark.any_release
SIZE = 4


class Counting:
    def __init__(self, store):
        self.store, self.calls = store, collections.Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.store, name)


class Job:
    def __init__(self, is_new=True):
        self.server = dist.TCPStore("127.0.0.1", 0, is_master=True)
        self.stores = [Counting(dist.TCPStore("127.0.0.1", self.server.port)) for _ in range(SIZE)]
        self.meetings = [{"all": 0} if is_new else {} for _ in range(SIZE)]

    def build(self, settings=lambda rank: "1", work=int, after=int, ranks=range(SIZE), wait=60):
        def play(rank):
            timeout = timedelta(seconds=wait)
            peers = Peers(self.stores[rank], rank, SIZE, timeout, next_meetings=self.meetings[rank])
            try:
                if isinstance(own := settings(rank), Exception):
                    raise peers.refuse(own)
                peers.agree({"tp": own})
                with peers.all_or_none("Creating"):
                    work(rank)
            except GridError as error:
                after(rank)
                return str(error)

        with ThreadPoolExecutor(SIZE) as pool:
            (outcome,) = set(pool.map(play, ranks, timeout=100))
        return outcome


@pytest.fixture(autouse=True)
def every_job_is_large(monkeypatch):
    monkeypatch.setattr(agreement, "_MANY_RANKS", 2)


@pytest.fixture(params=[True, False], ids=["new store", "old store"])
def job(monkeypatch, request):
    monkeypatch.setattr(agreement, "_LEAST_SLICE_SECONDS", 0.5)
    return Job(is_new=request.param)


@pytest.mark.parametrize("before", ["nothing", "a build", "a fault"])
def test_ranks_that_agree_wait_for_the_store_twice(before):
    job = Job(is_new=before == "nothing")
    if before != "nothing":
        job.build(lambda rank: str(before == "a fault" and rank), wait=4)
    for store in job.stores:
        store.calls.clear()
    assert job.build() is job.build() is None
    assert [store.calls for store in job.stores[1:]] == [{"set": 4, "wait": 4}] * 3


def test_a_slow_rank_is_waited_for(job):
    assert job.build(work=lambda rank: time.sleep(1.3 * (rank == 2))) is None


def test_a_failure_reaches_the_judge_while_another_rank_is_stuck(job):
    released = threading.Event()

    def work(rank):
        if rank == 1:
            raise OSError("no sockets")
        if rank == 2:
            assert released.wait(30)

    assert job.build(work=work, after=lambda rank: rank == 0 and released.set()).endswith("sockets")


@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize("fault", ["settings", "arguments", "creation", "absence"])
def test_a_fault_is_explained_on_every_rank_and_the_next_build_works(job, odd, fault):
    def fail(rank):
        if rank == odd:
            raise OSError("no sockets")

    if fault == "settings":
        assert f"True on rank {odd}" in job.build(lambda rank: str(rank == odd))
    elif fault == "arguments":
        refusal = job.build(lambda rank: GridError("tp is 0") if rank == odd else "1")
        assert f"rank {odd}: tp is 0" in refusal
    elif fault == "creation":
        assert job.build(work=fail) == f"Creating failed on rank {odd}: OSError: no sockets"
    else:
        present = [rank for rank in range(SIZE) if rank != odd]
        assert f"rank {odd} had not arrived" in job.build(ranks=present, wait=1)
    assert job.build() is None


@pytest.mark.parametrize(("restarts", "meetings"), [("0", 2), ("3", 3)])
def test_only_a_store_that_cannot_outlive_its_ranks_is_trusted(monkeypatch, restarts, meetings):
    def rank():
        """The launcher's barrier, the build, and the repeat where one is needed."""
        assert_grid_wired(build_process_group_collection(2)[1])
        return dist.distributed_c10d._get_default_store().add("pgcollection/job/all/open", 0)

    monkeypatch.setattr(agreement, "_job_numbers", itertools.count())
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", restarts)
    assert run_on_ranks(rank, 2, timeout=200) == [meetings] * 2

"""A large job's agreement keeps every guarantee, in two quick rounds."""

import collections
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from pgcollection import GridError, build_process_group_collection
from pgcollection.ranks import agreement, quick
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
    def __init__(self):
        self.server = dist.TCPStore("127.0.0.1", 0, is_master=True)
        self.stores = [Counting(dist.TCPStore("127.0.0.1", self.server.port)) for _ in range(SIZE)]
        self.rounds = [quick.QuickRounds(self.stores[r], r, SIZE) for r in range(SIZE)]

    def build(self, settings=lambda rank: "1", work=lambda rank: None, ranks=range(SIZE), wait=60):
        def play(rank):
            timeout = timedelta(seconds=wait)
            peers = Peers(self.stores[rank], rank, SIZE, timeout, quick_rounds=self.rounds[rank])
            try:
                if isinstance(own := settings(rank), Exception):
                    raise peers.refuse(own)
                peers.agree({"tp": own})
                with peers.all_or_none("Creating"):
                    work(rank)
            except GridError as error:
                return str(error)

        with ThreadPoolExecutor(SIZE) as pool:
            (outcome,) = set(pool.map(play, ranks, timeout=100))
        return outcome


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(agreement, "_LEAST_SLICE", timedelta(seconds=1))
    return Job()


def test_ranks_that_agree_wait_for_the_store_twice():
    job = Job()
    assert job.build() is job.build() is None
    assert [store.calls for store in job.stores[1:]] == [{"append": 4, "wait": 4}] * 3


def test_a_slow_rank_is_waited_for(job):
    assert job.build(work=lambda rank: time.sleep(2.5 * (rank == 2))) is None
    assert all(rounds.is_on for rounds in job.rounds)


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


@pytest.mark.parametrize(("restarts", "is_quick"), [("0", True), ("3", False)])
def test_only_a_store_that_cannot_outlive_its_ranks_serves(monkeypatch, restarts, is_quick):
    def rank():
        assert_grid_wired(build_process_group_collection(2)[1])
        return dist.distributed_c10d._get_default_store().check(["pgcollection/quick/0/1/yes"])

    monkeypatch.setattr(quick, "LEAST_RANKS", 2)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", restarts)
    assert run_on_ranks(rank, 2, timeout=200) == [is_quick] * 2

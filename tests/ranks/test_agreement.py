import collections
import contextlib
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from pgcollection import GridError
from pgcollection.ranks import agreement
from pgcollection.ranks.agreement import Peers

pytestmark = pytest.mark.any_release

PATIENT = timedelta(seconds=60)


class PythonStore(dist.Store):
    """Has only what torch demands of a store, as its EtcdStore does."""

    def __init__(self):
        super().__init__()
        self.inner, self.calls = dist.HashStore(), collections.Counter()


def forward(name):
    def call(self, *args):
        self.calls[threading.get_ident()] += 1
        return getattr(self.inner, name)(*args)

    return call


for name in ("set", "get", "add", "wait", "check"):
    setattr(PythonStore, name, forward(name))


@pytest.fixture(params=["libuv", "no libuv", "file", "hash", "python"])
def connect(request, tmp_path):
    """Gives each rank its own connection to one store."""
    if request.param == "file":
        return lambda: dist.FileStore(str(tmp_path / "store"), -1)
    if request.param in ("hash", "python"):
        store = dist.HashStore() if request.param == "hash" else PythonStore()
        return lambda: store
    libuv = request.param == "libuv"
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=libuv)
    return lambda: dist.TCPStore("127.0.0.1", server.port)


def on_threads(function, stores, timeout=PATIENT, ranks=None):
    def play(rank):
        try:
            return function(Peers(stores[rank], rank, len(stores), timeout))
        except GridError as error:
            return str(error)

    with ThreadPoolExecutor(len(stores)) as pool:
        return list(pool.map(play, ranks or range(len(stores)), timeout=50))


def test_every_store_serves(connect):
    def play(peers):
        peers.agree({"a": "1"})
        gathered = peers.gather(peers.rank % 2)
        with pytest.raises(GridError) as failed, peers.all_or_none("Saving"):
            if peers.rank == 2:
                raise OSError("disk full")
        with pytest.raises(GridError) as differ:
            peers.agree({"a": str(peers.rank == 1)})
        return gathered, str(failed.value), str(differ.value)

    expected = (
        [0, 1, 0],
        "Saving failed on rank 2: OSError: disk full",
        "The ranks disagree:\n  a: False on ranks 0, 2; True on rank 1",
    )
    assert on_threads(play, [connect() for _ in range(3)]) == [expected] * 3


def test_an_absent_rank_is_named_and_joins_the_next_call(connect):
    stores = [connect() for _ in range(3)]
    (message,) = set(on_threads(Peers.barrier, stores, timedelta(seconds=1), ranks=[0, 2]))
    assert message.startswith("After 1 s, rank 1 had not arrived.")
    assert on_threads(lambda peers: peers.gather(peers.rank), stores) == [[0, 1, 2]] * 3


class Killed(BaseException):
    pass


class Mortal:
    """A connection whose process is killed at its n-th call, or when the job is."""

    def __init__(self, store, calls, job_killed):
        self.store, self.calls, self.job_killed = store, calls, job_killed

    def wait(self, keys, timeout):
        while not self.store.check(keys):
            if self.job_killed.wait(0.001):
                raise Killed

    def __getattr__(self, name):
        self.calls -= 1
        if self.calls < 0:
            self.job_killed.set()
        if self.job_killed.is_set():
            raise Killed
        return getattr(self.store, name)


@pytest.mark.parametrize("first_to_return", [0, 2])
def test_the_votes_of_a_killed_job_never_count(first_to_return):
    def doomed(peers):
        with contextlib.suppress(Killed):
            while True:
                Peers(peers._store, peers.rank, 3, PATIENT).gather("old")

    def restarted(peers):
        time.sleep(0 if peers.rank == first_to_return else 0.01)
        return peers.gather("new")

    for victim, calls in itertools.product((0, 2), range(25)):
        store, killed = dist.HashStore(), threading.Event()
        on_threads(doomed, [Mortal(store, calls if r == victim else 1e9, killed) for r in range(3)])
        assert on_threads(restarted, [store] * 3) == [["new"] * 3] * 3


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_large_job_that_agreed_does_not_hide_a_disagreement(monkeypatch, victim):
    def doomed(peers):
        known = {"all": 0}
        with contextlib.suppress(Killed):
            while True:
                Peers(peers._store, peers.rank, 3, PATIENT, next_meetings=known).agree({"a": "1"})

    def restarted(peers):
        time.sleep(0.02 * (peers.rank == 1))  # Its predecessor's vote would do.
        own = {"a": "2" if peers.rank == 1 else "1"}
        Peers(peers._store, peers.rank, 3, PATIENT, next_meetings={}).agree(own)

    monkeypatch.setattr(agreement, "_MANY_RANKS", 2)
    monkeypatch.setattr(agreement, "_LEAST_SLICE_SECONDS", 0.05)
    for calls in range(20):
        store, killed = dist.HashStore(), threading.Event()
        on_threads(doomed, [Mortal(store, calls if r == victim else 1e9, killed) for r in range(3)])
        (message,) = set(on_threads(restarted, [store] * 3))
        assert message.endswith("2 on rank 1")


def test_only_the_judge_does_more_work_in_a_larger_job():
    for world_size in (6, 24):
        store = PythonStore()
        on_threads(Peers.barrier, [store] * world_size)
        assert sorted(store.calls.values())[-3] <= 14


def test_a_result_may_exceed_what_a_store_takes_in_one_value():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    values = [os.urandom(3 << 20).hex() for _ in range(3)]
    stores = [dist.TCPStore("127.0.0.1", server.port) for _ in values]
    assert all(on_threads(lambda peers: peers.gather(values[peers.rank]) == values, stores))


def test_a_long_job_does_not_fill_the_store():
    def play(peers):
        for _ in range(100):
            peers.gather(1)

    store = dist.HashStore()
    on_threads(play, [store] * 3)
    # Two rounds stay: the last, and the opening one, whose keys depend on who arrives first.
    assert store.num_keys() <= 12

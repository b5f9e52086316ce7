"""A trainer's job and engines that are processes of their own, with no process group."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from pgcollection.sync import SyncError, WeightSync
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.sync.ranks import (
    Grid,
    assert_same_bits,
    checkpoint_of,
    make_sync,
)

pytestmark = pytest.mark.any_release
LLAMA = {"model_type": "llama"}
ENGINE = """
import sys, torch, torch.distributed as dist
from pgcollection.sync import WeightSync

weights = {}
store = dist.FileStore(sys.argv[1] + "/store")
config = {"model_type": "llama"}
sync = WeightSync(target=weights.update, config=config, store=store, rank=2, world_size=3)
sync.run()
sync.close()
assert not dist.is_initialized() and "megatron" not in sys.modules
torch.save(weights, sys.argv[1] + "/weights.pt")
"""


def join(folder, source=None, **options):
    """The trainer's two ranks, and the engine as rank 2."""
    store = dist.FileStore(str(folder / "store"))
    if source is None:
        return WeightSync(store=store, rank=2, world_size=3, **options)
    return make_sync(source, None, store=store, rank=dist.get_rank(), world_size=3, **options)


def test_an_engine_needs_no_process_group_and_no_megatron(tmp_path):
    def train():
        source = Grid(range(2), tp=2).with_gpt()
        sync = join(tmp_path, source)
        assert sync.run().bytes_moved > 0
        sync.close()
        return checkpoint_of(source)

    with subprocess.Popen([sys.executable, "-c", ENGINE, tmp_path]) as engine, megatron_on_cpu():
        try:
            expected = run_on_ranks(train, 2, timeout=240)[0]
            assert engine.wait(120) == 0
        finally:
            engine.kill()
    assert_same_bits(torch.load(tmp_path / "weights.pt"), expected)


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline, path
        time.sleep(0.02)


@pytest.mark.parametrize("when", ["between runs", "in a run"])
def test_an_engine_dies_and_a_new_sync_reaches_its_replacement(when, tmp_path):
    def first_engine():
        runs = []

        def load(pairs):
            if runs:
                os.kill(os.getpid(), signal.SIGKILL)

        sync = join(tmp_path, target=load, config=LLAMA, bucket_bytes=8192)
        runs.append(sync.run())
        (tmp_path / "synced").touch()
        if when == "in a run":
            sync.run()

    def second_engine():  # it starts while the trainer still runs the old sync
        wait_for(tmp_path / "synced")
        weights = {}
        join(tmp_path, target=weights.update, config=LLAMA).run()
        torch.save(weights, tmp_path / "weights.pt")

    def train():
        source = Grid(range(2), tp=2).with_gpt()
        sync = join(tmp_path, source, bucket_bytes=8192)
        sync.run()
        sync._transfer.watchdog.timeout = timedelta(seconds=2)  # setting up may need longer
        dist.barrier()
        started = time.monotonic()
        with pytest.raises(SyncError, match=r"ranks? (\d[-,] ?)?2 had not arrived|within 2 s"):
            sync.run()
        assert time.monotonic() - started < 30
        sync.close()
        source.with_gpt(seed=1).logits()  # on the trainer's own groups
        join(tmp_path, source).run()
        return checkpoint_of(source)

    context = multiprocessing.get_context("fork")
    engines = [context.Process(target=engine) for engine in (first_engine, second_engine)]
    for engine in engines:
        engine.start()
    try:
        with megatron_on_cpu():
            expected = run_on_ranks(train, 2, timeout=240)[0]
        engines[1].join(120)
    finally:
        for engine in engines:
            engine.kill()
            engine.join()
    assert_same_bits(torch.load(tmp_path / "weights.pt"), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 0, "world_size": 2}, "together"),
        ({"store": dist.HashStore(), "rank": 0}, "together"),
        ({"store": dist.HashStore(), "rank": 2, "world_size": 2}, "rank must be from 0 to"),
    ],
)
def test_store_rank_and_world_size_go_together(arguments, message):
    with pytest.raises(ValueError, match=message):
        WeightSync(target=print, **arguments)


def test_a_process_that_never_arrives_is_named():
    options = {"store": dist.HashStore(), "rank": 1, "world_size": 2}
    with pytest.raises(SyncError, match="rank 0 had not arrived"):
        WeightSync(target=print, timeout=timedelta(seconds=0.2), **options)


def test_a_receiver_that_dies_in_its_last_bucket_is_named_long_before_the_timeout(tmp_path):
    def engine():
        def load(pairs):
            if "lm_head.weight" in dict(pairs):
                os.kill(os.getpid(), signal.SIGKILL)

        join(tmp_path, target=load, config=LLAMA).run()

    def train():
        sync = join(tmp_path, Grid(range(2), tp=2).with_gpt())
        # Only the rank that listens for the engine is impatient, so that no slow rank is blamed.
        quick = patch("pgcollection.sync.watchdog._BEAT_SECONDS", (0.5, 0.1)[dist.get_rank()])
        with quick, pytest.raises(SyncError, match="rank 2 is lost"):
            sync.run()

    process = multiprocessing.get_context("fork").Process(target=engine)
    process.start()
    try:
        with megatron_on_cpu():
            run_on_ranks(train, 2, timeout=120)  # a fifth of the sync's
    finally:
        process.kill()
        process.join()

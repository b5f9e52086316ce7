"""A trainer's job and engines that are processes of their own, with no process group."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from pgcollection.sync import Family, SyncError, WeightSync
from pgcollection.sync.backends import tensor_memory
from pgcollection.sync.backends.cuda_ipc import Location
from pgcollection.sync.transfer import Transfer
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.sync.ranks import (
    Grid,
    assert_same_bits,
    checkpoint_of,
    make_sync,
    on_ranks,
    shared_folder,
    sync_once,
)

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

        sync = join(tmp_path, target=load, config={"model_type": "llama"}, bucket_bytes=8192)
        runs.append(sync.run())
        (tmp_path / "synced").touch()
        if when == "in a run":
            sync.run()

    def second_engine():  # it starts while the trainer still runs the old sync
        wait_for(tmp_path / "synced")
        weights = {}
        join(tmp_path, target=weights.update, config={"model_type": "llama"}).run()
        torch.save(weights, tmp_path / "weights.pt")

    def train():
        source = Grid(range(2), tp=2).with_gpt()
        sync = join(tmp_path, source, bucket_bytes=8192)
        sync.run()
        sync._transfer.deadline.timeout = timedelta(seconds=2)  # setting up may need longer
        started = time.monotonic()
        with pytest.raises(SyncError, match="within 2 s"):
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


@contextmanager
def as_if_on_gpus(gpus, broken_rank=None):
    """Files play the GPUs' memory. tests/sync_cuda_ipc.py runs the real thing."""
    opened = []

    def location(transfer):
        return Location(gpus[dist.get_rank()], False, transfer._target.model is None)

    def open_shared(handle, device):
        if dist.get_rank() == broken_rank:
            raise RuntimeError("invalid device context")
        opened.append(handle)
        return torch.UntypedStorage.from_file(handle[0], True, handle[1])

    stand_ins = {
        "share": lambda storage: ([storage.filename, storage.nbytes()], None),
        "open_shared": open_shared,
        "frees_so_far": lambda device: 0,
    }
    with patch.object(Transfer, "_location", location), patch.multiple(tensor_memory, **stand_ins):
        yield opened


def move_to_files(grid, folder):
    for parameter in grid.model[0].parameters() if grid.here else ():
        mapped = torch.from_file(str(folder / uuid.uuid4().hex), True, parameter.numel() + 3)
        parameter.data = mapped[3:].view_as(parameter).copy_(parameter.data)


@pytest.mark.parametrize(("gpus", "carrier"), [("AAAA", "cuda-ipc"), ("ABAB", "cuda-ipc+direct")])
@on_ranks
def test_targets_read_the_sources_on_their_gpu_and_keep_only_memory_that_stays(gpus, carrier):
    source, got = Grid(range(2), tp=2).with_gpt(), {}
    with shared_folder() as folder, as_if_on_gpus(gpus) as opened:
        move_to_files(source, folder)
        sync = make_sync(
            source, None if source.here else got.update, family=Family(), bucket_bytes=30_000
        )
        mapped, kept = [], []
        for step in range(5):
            if step == 3 and dist.get_rank() == 1:  # as when it is offloaded and loaded again
                move_to_files(source, folder)
            for parameter in source.model[0].parameters() if source.here else ():
                parameter.data += 1
            opened.clear()
            assert sync.run().backends["output_layer.weight"] == carrier
            mapped.append(bool(opened))
            kept.append(bool(sync._transfer._ipc.borrowed))
    expected = checkpoint_of(source)
    if not source.here:
        assert_same_bits(got, expected)
        assert mapped == [True, True, False, True, True]
        assert kept == [False, True, True, False, True]


@on_ranks
def test_all_ranks_do_without_ipc_if_one_cannot_map():
    source, target = Grid(range(2), tp=2).with_gpt(), Grid(range(2, 4), pp=2).with_gpt(1)
    with shared_folder() as folder, as_if_on_gpus("ABAB", broken_rank=3):
        move_to_files(source, folder)
        with pytest.warns(RuntimeWarning, match=r"(?s)CUDA IPC failed.*device context.*rank 3"):
            report = sync_once(source, target, backend="direct")
    assert set(report.backends.values()) == {"direct"}
    assert_same_bits(checkpoint_of(target), checkpoint_of(source))

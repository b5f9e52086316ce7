"""The cuda-ipc backend, with shared memory for the GPUs'. cuda_ipc_on_gpu.py has the real thing."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from pgcollection.sync.backends import tensor_memory
from tests.sync.ranks import (
    EXPERTS,
    Grid,
    PeakMemory,
    assert_same_bits,
    checkpoint_of,
    make_sync,
    on_ranks,
    sync_once,
)

pytestmark = pytest.mark.any_release
LLAMA = {"model_type": "llama"}


@contextmanager
def as_if_on_gpus(gpus, broken_rank=None):
    """``gpus`` has a letter for each rank. Yields the handles that this rank opens."""
    opened = []

    def share(storage):
        descriptor, nbytes = storage._share_fd_cpu_()
        return [f"/proc/{os.getpid()}/fd/{descriptor}", nbytes]

    def open_shared(handle, device):
        if dist.get_rank() == broken_rank:
            raise RuntimeError("invalid device context")
        opened.append(handle)
        return torch.UntypedStorage.from_file(handle[0], True, handle[1])

    stand_ins = {"_share": share, "_open": open_shared, "frees_so_far": lambda device: 0}
    with (
        patch("pgcollection.sync.transfer.gpu_identity", lambda device: gpus[dist.get_rank()]),
        patch.multiple(tensor_memory, alias=lambda tensor, device: tensor, **stand_ins),
    ):
        yield opened


def move(grid):
    for parameter in grid.model[0].parameters() if grid.here else ():
        parameter.data = parameter.data.clone().share_memory_()


@pytest.mark.filterwarnings("ignore:Gloo carries")
@on_ranks
def test_only_a_target_that_stays_is_mapped_and_the_rest_is_staged():
    source, target = Grid(range(2), tp=2).with_gpt(), Grid(range(2, 4), pp=2).with_gpt(1)
    for gpus, carrier in (("AAAA", "cuda-ipc"), ("ABAB", "cuda-ipc+direct")):
        with as_if_on_gpus(gpus) as opened:
            sync, maps = make_sync(source, target, bucket_bytes=30_000), []
            for step in range(5):
                move(source)  # as when it is offloaded and loaded again
                if step in (0, 3):
                    move(target)
                if source.here:
                    source.randomise(step, tied=False)
                opened.clear()
                assert sync.run().backends["output_layer.weight"] == carrier
                maps.append(bool(opened))
                torch.testing.assert_close(target.logits(), source.logits(), atol=1e-4, rtol=1e-4)
        assert maps == [False, source.here, False, False, source.here]


@pytest.mark.filterwarnings("ignore:Gloo carries")
@on_ranks
def test_a_callable_gets_its_buckets_through_the_staging_buffer():
    source, got = Grid(range(2), tp=2).with_gpt(), {}
    with as_if_on_gpus("ABAB"):
        sync_once(source, None if source.here else got.update, bucket_bytes=30_000, config=LLAMA)
    expected = checkpoint_of(source, config=LLAMA)
    assert_same_bits(got, {} if source.here else expected)


@pytest.mark.filterwarnings("ignore:Gloo carries")
@pytest.mark.skipif(torch.__version__ < "2.9", reason="Gloo cannot run expert tensor parallelism")
@on_ranks
def test_an_offloaded_trainer_is_staged_within_the_bucket():
    source = Grid(range(2), tp=2, ep=2).with_gpt(**EXPERTS, vocabulary=512)
    target = Grid(range(2, 4), tp=2, expt_tp=2).with_gpt(1, **EXPERTS, vocabulary=512)
    expected, bucket, weights = source.logits(), 12_000, None
    if source.here:
        weights = {name: p.detach().clone() for name, p in source.model[0].named_parameters()}
        for parameter in source.model[0].parameters():
            parameter.untyped_storage().resize_(0)
    for gpus in ("ABAB", "ABBA", "ABAC", "AAAB"):
        for parameter in target.model[0].parameters() if target.here else ():
            parameter.data.zero_()
        with as_if_on_gpus(gpus), PeakMemory() as memory:
            sync = make_sync(source, target, bucket_bytes=bucket)
            report = sync.run(weights)
        sync.close()
        assert memory.peak <= bucket < report.model_bytes / 10
        torch.testing.assert_close(target.logits(), expected, atol=1e-4, rtol=1e-4)


@on_ranks
def test_no_slow_path_is_taken_without_a_word():
    source, target = Grid(range(2), tp=2).with_gpt(), Grid(range(2, 4), pp=2).with_gpt(1)
    failed = r"(?s)CUDA IPC failed.*device context.*rank 1"
    with as_if_on_gpus("ABAB", broken_rank=1), pytest.warns(RuntimeWarning, match=failed):
        report = sync_once(source, target, backend="direct")
    assert set(report.backends.values()) == {"direct"}
    assert_same_bits(checkpoint_of(target, config=LLAMA), checkpoint_of(source, config=LLAMA))
    slow = "many times slower than NCCL, because there is no GPU in use on rank 3"
    with as_if_on_gpus(["A", "B", "C", None]), pytest.warns(RuntimeWarning, match=slow):
        sync_once(source, target)

"""The three backends on real ranks: the same bits, the bytes moved, the memory used."""

import sys
import warnings
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from pgcollection.sync import Family, LayoutError
from pgcollection.sync.backends.communicator import Communicator
from tests.sync.backends.m2n import real_binding, stand_in
from tests.sync.ranks import (
    ALL_BACKENDS,
    EXPERTS,
    VOCABULARY,
    Grid,
    PeakMemory,
    assert_same_bits,
    checkpoint_of,
    make_sync,
    on_ranks,
    sync_once,
    tensors,
)

pytestmark = pytest.mark.any_release
FP32, BF16, FP8 = torch.float32, torch.bfloat16, torch.float8_e4m3fn


def two_grids(**options):
    source = Grid(range(2), tp=2, ep=2).with_gpt(**EXPERTS, **options)
    return source, Grid(range(2, 4), tp=2, expt_tp=2).with_gpt(1, **EXPERTS, **options)


def held(grid):
    return tensors(grid.model[0]) if grid.here else {}


def replace(grid, make):
    for tensor in held(grid).values():
        tensor.requires_grad_(False)
        tensor.data = make(tensor.data)


def snapshot(grid):
    return {name: tensor.detach().clone() for name, tensor in held(grid).items()}


@on_ranks
def test_every_backend_gives_the_same_bits_and_casts_once():
    source, target = two_grids()
    with stand_in() as library:
        syncs = [make_sync(source, target, backend=b, bucket_bytes=2**14) for b in ALL_BACKENDS]
        syncs[0].run()
        ours, theirs = snapshot(source), snapshot(target)
        pairs = [(FP32, FP32), (BF16, BF16), (FP8, FP8), (FP32, BF16), (FP8, FP32)]
        for first, second in pairs:
            for name, tensor in held(source).items():
                tensor.data = ours[name].to(first)
            expected = {name: tensor.to(first).to(second) for name, tensor in theirs.items()}
            for backend, sync in zip(ALL_BACKENDS, syncs, strict=True):
                replace(target, lambda old, dtype=second: torch.ones_like(old, dtype=dtype))
                assert set(sync.run().backends.values()) == {backend}
                assert_same_bits(held(target), expected)
    assert library.calls


@on_ranks
def test_large_tensors_travel_from_where_they_lie():
    sizes = {"hidden_size": 256, "ffn_hidden_size": 1024, "num_layers": 1}
    source = Grid(range(2), tp=2).with_gpt(**sizes)
    target = Grid(range(2, 4), tp=2).with_gpt(1, **sizes)
    sync = make_sync(source, target, backend="direct")
    with PeakMemory() as memory:
        report = sync.run()
    assert memory.peak < report.bytes_moved / 8
    assert_same_bits(checkpoint_of(target), checkpoint_of(source))


@on_ranks
def test_the_report_counts_what_really_travels():
    source, target = two_grids()
    sync = make_sync(source, target, backend="direct", bucket_bytes=4096)
    with patch.object(
        Communicator, "exchange", autospec=True, side_effect=Communicator.exchange
    ) as spy:
        report = sync.run()
    received = sum(tensor.nbytes for call in spy.call_args_list for tensor, _ in call.args[2])
    assert received == sum(tensor.nbytes for tensor in held(target).values())
    total = torch.tensor(received, device="cuda")
    dist.all_reduce(total)
    assert report.bytes_moved == total.item() < sync_once(source, target).bytes_moved
    assert report.backends["decoder.layers.1.mlp.experts.3.linear_fc1.weight"] == "direct"
    assert report.seconds > 0
    assert str(report).startswith(f"{len(report.backends)} tensors by direct; ")


@on_ranks
def test_extra_memory_stays_within_the_bucket():
    source, target = two_grids(num_layers=4, vocabulary=512)
    replace(target, lambda old: old.to(torch.float64))  # so that all of it is staged
    bucket, largest = 24_000, 512 * 32 * 4
    discard = (lambda pairs: None) if target.here else None
    for backend, sink, limit in (
        ("direct", target, bucket),
        ("broadcast", target, bucket + largest),
        ("direct", discard, bucket + largest),
        ("broadcast", discard, bucket + largest),
    ):
        sync = make_sync(source, sink, backend=backend, family=Family(), bucket_bytes=bucket)
        with PeakMemory() as memory:
            assert sync.run().bytes_moved > 2 * limit
        assert memory.peak <= limit, (backend, sink)
        assert source.here or memory.peak > bucket / 4


@on_ranks
def test_m2n_and_broadcast_share_a_model_with_one_warning():
    source, target = two_grids()
    expected, got = checkpoint_of(source, vocab_size=VOCABULARY), {}
    options = {"backend": "nccl-m2n", "vocab_size": VOCABULARY}
    with stand_in(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sync = make_sync(source, target, **options)
        report = sync.run()
        sync.run()
        assert [w.category for w in caught if "m2n" in str(w.message)] == [RuntimeWarning]
        sync_once(source, got.update if target.here else None, family=Family(), **options)
        with pytest.raises(LayoutError, match=r"equal shards.*word_embeddings"):
            make_sync(source, target, fallback=False, **options)
    padded = {"embedding.word_embeddings.weight", "output_layer.weight"}
    assert set(report.fallback_reasons) == padded
    assert {name for name, backend in report.backends.items() if backend != "nccl-m2n"} == padded
    assert_same_bits(checkpoint_of(target, vocab_size=VOCABULARY), expected)
    assert_same_bits(got, expected if target.here else {})
    if dist.get_rank() == 3:
        assert not held(target)["output_layer.weight"][VOCABULARY - 48 :].any()


@on_ranks
def test_one_rank_without_m2n_makes_all_fall_back():
    source, target = two_grids()
    odd = dist.get_rank() == 1

    def check(reason):
        replace(target, torch.zeros_like)
        with pytest.warns(RuntimeWarning, match=reason + r".*\(ranks? (1|0-3)\)"):
            report = sync_once(source, target, backend="nccl-m2n")
        assert set(report.backends.values()) == {"broadcast"}
        assert report.fallback_reasons.keys() == report.backends.keys()
        assert all(tensor.any() for tensor in held(target).values())

    with stand_in(), patch.dict(sys.modules, {"nccl.m2n": None} if odd else {}):
        check(r"pgcollection\[m2n\]")
    with stand_in(nccl="2.28.9" if odd else "2.30.7"):
        check(r"needs NCCL 2\.30\.5")
    with stand_in(built_for="2.32.7" if odd else "2.30.7"):
        check(r"built for NCCL 2\.32\.7, but torch has loaded 2\.30\.7")
    with stand_in(gin_type=0 if odd else 3):
        check("GPU-initiated networking")
    check("cannot be imported|needs GPUs|needs NCCL")  # as this machine really is


def test_the_calls_fit_nvidias_binding():
    pytest.importorskip("nccl.m2n")

    @on_ranks
    def check():
        source, target = two_grids()
        with real_binding() as library:
            for dtype in (FP32, BF16, FP8):
                replace(source, lambda old, dtype=dtype: old.to(dtype))
                replace(target, lambda old, dtype=dtype: torch.ones_like(old, dtype=dtype))
                sync_once(source, target, backend="nccl-m2n", fallback=False)
                assert_same_bits(checkpoint_of(target), checkpoint_of(source))
            assert import_module("nccl.core").Communicator.init.call_count == 3
        assert library.calls > 100

    check()

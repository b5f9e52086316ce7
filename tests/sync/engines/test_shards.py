"""Shards that are learnt by tracing a loader. vllm_servers.py does it with vLLM's own loaders."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from pgcollection.ranks.agreement import Peers
from pgcollection.sync import LayoutError
from pgcollection.sync.engines.tracing import box_of, trace_loader
from pgcollection.sync.layout.inventory import DType, TensorInfo
from pgcollection.sync.planning.narrowing import Need
from pgcollection.sync.settings import SyncSettings
from pgcollection.sync.transfer import Transfer
from pgcollection.sync.watch import WatchedModel
from pgcollection.sync.watchdog import Watchdog
from tests.sync.backends.m2n import stand_in
from tests.sync.ranks import EXPERTS, Grid, checkpoint_of, on_ranks

pytestmark = pytest.mark.any_release


def traced(load, mode=torch.no_grad):
    parameter = torch.ones(4, 6)
    info = TensorInfo("w", (8, 6), DType("float32", 4))

    def load_all(pairs):
        for _, tensor in pairs:
            load(parameter, tensor)

    with mode():
        trace = trace_loader(load_all, [("p", parameter)], [info])
    assert parameter.eq(1).all()
    return trace


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("load", "boxes"),
    [
        (lambda p, w: p.copy_(w.narrow(0, 4, 4)), [((4, 8), (0, 6))]),
        (lambda p, w: p[:3].copy_(w.t()[3:, :6]), [((0, 6), (3, 6))]),
        (lambda p, w: p.copy_(w[:, :3].reshape(4, 6)), [((0, 8), (0, 3))]),
        (lambda p, w: p.copy_(w[2:6].to("cpu", torch.half) * 2), [((2, 6), (0, 6))]),
        (lambda p, w: p.copy_(torch.cat([w[:2], w[6:]])), [((0, 2), (0, 6)), ((6, 8), (0, 6))]),
        (lambda p, w: p.copy_(w[:4] + w[2:6]), [((0, 6), (0, 6))]),
        (lambda p, w: p.view(-1).copy_(w.view(-1)[9:33]), [((1, 6), (0, 6))]),
        (lambda p, w: p.copy_(w[:4] / w.abs().max()), [((0, 8), (0, 6))]),
        (lambda p, w: p.fill_(w[1, 2].item()), [((1, 2), (2, 3))]),
        (lambda p, w: p.zero_(), None),
    ],
)
def test_the_trace_has_what_a_loader_reads(load, boxes, mode):
    trace = traced(load, mode)
    assert trace.reads.get("w") == boxes
    assert "p" in trace.writes and not trace.kept


def test_a_loader_that_keeps_a_tensor_or_needs_its_values_is_noticed():
    held = []
    assert traced(lambda p, w: held.append(w[:2])).kept == {"w"}
    with pytest.raises((NotImplementedError, RuntimeError, TypeError)):
        traced(lambda p, w: w.numpy())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([2, 4, 6]), min_size=1, max_size=3), st.data())
def test_the_box_of_a_view_holds_all_of_it(shape, data):
    numbers = torch.arange(torch.Size(shape).numel()).view(shape)
    view = numbers.view(data.draw(st.sampled_from([shape, [-1], [2, -1], [-1, 2]])))
    for dim, size in enumerate(view.shape):
        start, step = data.draw(st.integers(0, size - 1)), data.draw(st.integers(1, 3))
        view = view[
            (slice(None),) * dim + (slice(start, data.draw(st.integers(start + 1, size)), step),)
        ]
    box = numbers[tuple(slice(*span) for span in box_of(view.transpose(0, -1), tuple(shape)))]
    assert torch.isin(view, box).all()


def shard(name, tensor, rank):
    """Of an engine with two workers, which keep every other expert."""
    if ".experts." in name:
        return tensor if int(name.split(".")[-3]) % 2 == rank else None
    if "norm" in name or "gate.weight" in name:
        return tensor
    return tensor.chunk(2, dim=1 if "o_proj" in name else 0)[rank]


@on_ranks
def test_each_backend_brings_a_worker_what_it_reads():
    source, config = Grid(range(2), tp=2, ep=2).with_gpt(**EXPERTS), {"model_type": "mixtral"}
    rank, got, ignored = dist.get_rank() - 2, {}, {"model.norm.weight"}
    expected = {
        name: shard(name, t, rank % 2) for name, t in checkpoint_of(source, config=config).items()
    }

    def load(pairs):
        for name, tensor in pairs:
            if name not in ignored and (own := shard(name, tensor, rank)) is not None:
                got[name] = own.clone()

    def find_needs(tensors, config):
        reads = trace_loader(load, [], list(tensors.values())).reads
        return [Need(n, tuple(reads[t.name]), None) for n, t in tensors.items() if t.name in reads]

    def connect(backend):
        store = dist.distributed_c10d._get_default_store()
        return Transfer(
            Watchdog.among(Peers.of_job(timedelta(seconds=120)), store),
            WatchedModel("source", source.model, source.groups),
            WatchedModel("target", None if source.here else load),
            SyncSettings(backend, fallback=False),
            config,
            False,
            None if source.here else find_needs,
        )

    with pytest.raises(LayoutError, match=r"(?s)No worker's loader reads.*model\.norm\.weight"):
        connect("direct")
    ignored.clear()
    for backend, most in (("direct", 0.52), ("nccl-m2n", 0.52), ("broadcast", 1)):
        with stand_in():
            transfer = connect(backend)
            got.clear()
            transfer.move(*transfer.begin())
        report = transfer.report
        assert set(report.backends.values()) == {backend}
        assert report.bytes_moved <= (2 * most + 0.01) * report.model_bytes
        assert all(0.5 <= n / report.model_bytes <= most for n in report.bytes_received.values())
        if not source.here:
            torch.testing.assert_close(got, {n: t for n, t in expected.items() if t is not None})

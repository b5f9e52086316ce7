"""The transfer plan, carried out on numpy arrays."""

import subprocess
import sys
from collections import Counter
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgcollection.sync import Family
from pgcollection.sync.layout.boxes import cut, volume, whole
from pgcollection.sync.layout.inventory import DType, Inventory
from pgcollection.sync.layout.regions import Slice, copies_between
from pgcollection.sync.planning.messages import aligned, fill
from pgcollection.sync.planning.plan import BACKENDS, plan_transfer
from pgcollection.sync.planning.routes import route_weights
from tests.sync.planning.arrays import (
    DENSE,
    MOE,
    Simulation,
    checkpoint,
    hugging_face,
    inventories,
    match,
    megatron,
)

pytestmark = pytest.mark.any_release


@st.composite
def grids(draw):
    tp, dp = draw(st.sampled_from([(1, 1), (1, 2), (2, 1), (2, 2), (4, 1), (2, 3), (8, 1)]))
    ep = draw(st.sampled_from([n for n in (1, 2, 4) if tp * dp % n == 0]))
    expt_tp = draw(st.sampled_from([n for n in (1, 2, 4) if tp * dp % (ep * n) == 0]))
    return {"tp": tp, "dp": dp, "ep": ep, "expt_tp": expt_tp}


MEGATRON = st.fixed_dictionaries(
    {"pp": st.integers(1, 3), "style": st.sampled_from(["local", "te", "stacked", "legacy"])}
)
ENGINE = st.fixed_dictionaries({"fused": st.booleans()})


@settings(max_examples=40)
@given(
    model=st.sampled_from([DENSE, MOE]),
    kv_heads=st.sampled_from([2, 4, 8]),
    tied=st.booleans(),
    sides=st.tuples(grids(), MEGATRON, grids(), MEGATRON | ENGINE),
    backend=st.sampled_from(BACKENDS),
    first=st.sampled_from([None, None, 0, 1]),
    bucket_bytes=st.sampled_from([1024, 5000, 2**20]),
)
def test_each_target_element_is_written_once_with_its_value(
    model, kv_heads, tied, sides, backend, first, bucket_bytes
):
    model = model._replace(kv_heads=kv_heads, tied=tied)
    full = checkpoint(model, layers=3, vocabulary=2101)
    source = megatron(full, model, **sides[0], **sides[1], pad=-7)
    target = (hugging_face if "fused" in sides[3] else megatron)(
        full, model, **sides[2], **sides[3]
    )
    run = Simulation(source, target, backend, first, bucket_bytes, vocab_size=2101)
    run.check()
    for messages in (messages for stage in run.plan.stages for messages in stage.traffic.rounds):
        load = Counter()
        for message in messages:
            for rank in {rank for hop in message.hops for rank in hop}:
                load[rank] += aligned(message.nbytes)
        assert max(load.values()) <= bucket_bytes


@pytest.mark.parametrize("first", [0, 2, 4])
def test_direct_moves_exactly_what_the_targets_lack(first):
    full = checkpoint(MOE)
    source = megatron(full, MOE, tp=2, dp=2, ep=2)
    target = megatron(full, MOE, tp=4, ep=4)
    run = Simulation(source, target, first=first, vocab_size=21)

    def values(side, rank):
        arrays = side[rank][1].values() if rank < len(side) else ()
        return {value for array in arrays for value in array.flat} - {0}

    lacking = {n + first: len(values(target, n) - values(source, n + first)) for n in range(4)}
    assert run.received == Counter(lacking)
    assert run.plan.bytes_moved == 4 * sum(lacking.values())


def test_the_same_grid_on_the_same_ranks_moves_nothing():
    grid = megatron(checkpoint(MOE), MOE, tp=2, pp=2, dp=2, ep=2)
    assert Simulation(grid, grid, first=0).plan.bytes_moved == 0


@pytest.mark.parametrize("backend", ["direct", "broadcast"])
def test_replicas_share_the_sending(backend):
    full = checkpoint(DENSE, layers=12)
    source, target = megatron(full, DENSE, tp=2, dp=4), hugging_face(full, DENSE)
    sent = Simulation(source, target, backend).sent
    assert len(sent) == 8
    assert max(sent.values()) < 1.25 * min(sent.values())


def test_a_batch_stays_small_however_many_ranks_one_sender_serves():
    """NCCL cuts a huge batch at points that differ from rank to rank, and can then deadlock."""
    full = checkpoint(DENSE, layers=1)
    run = Simulation(megatron(full, DENSE), hugging_face(full, DENSE, dp=300), bucket_bytes=2**20)
    run.check()
    for messages in run.plan.for_ranks([0]).stages[0].traffic.rounds:
        assert sum(len(message.hops) for message in messages) <= 128


def test_on_gpus_tensors_of_a_middling_size_share_a_message():
    model = DENSE._replace(hidden=2**14)
    grid = megatron(checkpoint(model), model)

    def messages(on_gpus):
        plan = plan_transfer(match(grid, grid), "direct", 2**28, on_gpus=on_gpus)
        return [message.slices for message in plan.stages[0].traffic.messages]

    (packed,), apart = messages(on_gpus=True), messages(on_gpus=False)
    assert len(apart) > 10 and sorted(packed) == sorted(item for each in apart for item in each)


@pytest.mark.parametrize("backend", BACKENDS)
def test_planning_for_one_rank_gives_its_share_of_the_whole_plan(backend):
    full = checkpoint(MOE)
    routing = match(megatron(full, MOE, tp=2, pp=2, dp=2, ep=2), hugging_face(full, MOE, dp=3))
    whole = plan_transfer(routing, backend, 1024)
    for rank in range(11):
        own = plan_transfer(routing, backend, 1024, rank=rank)
        assert own.for_ranks([rank]).stages == whole.for_ranks([rank]).stages
        assert (own.network_ranks, own.bytes_moved) == (whole.network_ranks, whole.bytes_moved)


def test_a_ranks_own_plan_has_its_hops_in_the_jobs_order():
    full = checkpoint(MOE)
    source, target = megatron(full, MOE, tp=2, dp=2, ep=4), hugging_face(full, MOE, dp=3)
    plan = plan_transfer(match(source, target, first=2), "direct", 1024)

    def messages(plan, pair):
        return [
            p.slices
            for messages in plan.stages[0].traffic.rounds
            for p in messages
            if pair in p.hops
        ]

    for pair in ((0, 2), (3, 2), (1, 4)):
        assert messages(plan, pair)
        assert all(messages(plan.for_ranks([rank]), pair) == messages(plan, pair) for rank in pair)


@pytest.mark.parametrize(("dtype", "ratio"), [(DType("bfloat16", 2), 2), (DType("float64", 8), 1)])
def test_the_narrower_dtype_travels(dtype, ratio):
    grid = megatron(checkpoint(DENSE), DENSE, tp=2)
    cast = route_weights(inventories(grid), inventories(grid, 2, dtype))
    plain = plan_transfer(match(grid, grid), "direct", 2048).bytes_moved
    assert plan_transfer(cast, "direct", 2048).bytes_moved * ratio == plain


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_callable_is_given_each_checkpoint_tensor_once(backend):
    full = checkpoint(model := MOE._replace(tied=True))
    source = inventories(megatron(full, model, tp=2, pp=2, ep=2))
    routing = route_weights(source, dict.fromkeys((4, 5), Inventory("callable")), family=Family())
    plan = plan_transfer(routing, backend, 1024)
    buckets = [routing.checkpoint.bucket(stage.weights).values() for stage in plan.stages]
    assert sorted(info.name for bucket in buckets for info in bucket) == sorted(full)
    for bucket in buckets:
        is_attention = all(".self_attn." in info.name for info in bucket)
        modules = {info.name.rsplit(".", 2)[0] for info in bucket}
        nbytes = sum(prod(info.shape) * info.dtype.itemsize for info in bucket)
        assert nbytes <= 1024 // 3 or len(modules) == 1
        assert not is_attention or len(bucket) == 7  # it is too large, but is not split


def test_m2n_takes_what_it_can_and_says_why_not_the_rest():
    full = checkpoint(MOE)
    source, target = megatron(full, MOE, tp=2, ep=2), hugging_face(full, MOE, tp=4, dp=1, ep=4)
    run = Simulation(source, target, "nccl-m2n", vocab_size=21, bucket_bytes=2**20)
    run.check()
    assert set(run.plan.fallback_reasons) == {
        "embedding.word_embeddings.weight",
        "output_layer.weight",
    }
    assert "equal shards" in run.plan.fallback_reasons["output_layer.weight"]
    assert run.plan.backends["decoder.layers.1.self_attention.linear_qkv.weight"] == "nccl-m2n"
    assert run.plan.backends["output_layer.weight"] == "broadcast"


@pytest.mark.parametrize(
    ("first", "dtype", "reason"),
    [
        (0, DType("float32", 4), "on different ranks"),
        (1, DType("float8_e4m3fnuz", 1), "does not carry float8_e4m3fnuz"),
        (1, DType("float32", 4), "do not fit bucket_bytes"),
    ],
)
def test_what_rules_m2n_out(first, dtype, reason):
    grid = megatron(checkpoint(DENSE, vocabulary=200), DENSE)
    matched = route_weights(inventories(grid, 0, dtype), inventories(grid, first, dtype))
    assert (
        reason in plan_transfer(matched, "nccl-m2n", 1024).fallback_reasons["output_layer.weight"]
    )


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 40))
def test_a_box_is_cut_into_small_parts_that_tile_it(shape, most):
    box = tuple((2, 2 + size) for size in shape)
    sizes = [volume(part) for part in set(cut(box, most))]
    assert sum(sizes) == volume(box)
    assert max(sizes) <= most


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), max_size=4), st.integers(1, 60)
)
def test_slices_fill_lots_that_hold_every_element_once(shapes, most):
    slices = [Slice(str(number), whole(shape)) for number, shape in enumerate(shapes)]
    counts = [np.zeros(shape) for shape in shapes]
    lots = list(fill(slices, most))
    for contents, elements in lots:
        assert 0 < elements == sum(volume(box) for _, box in contents) <= most
        for name, box in contents:
            counts[int(name)][tuple(slice(*span) for span in box)] += 1
    assert all((count == 1).all() for count in counts)
    assert len(lots) <= 2 * sum(count.size for count in counts) / most + 1


def test_planning_imports_no_torch():
    code = "import sys, pgcollection.sync.planning.plan; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize(
    ("sources", "targets", "falls_back"), [(16, 64, False), (32, 1, True), (1, 65, True)]
)
def test_m2n_falls_back_beyond_its_limits_on_ranks(sources, targets, falls_back):
    full = checkpoint(DENSE, layers=1, vocabulary=32)
    routing = match(megatron(full, DENSE, dp=sources), hugging_face(full, DENSE, dp=targets))
    reasons = set(plan_transfer(routing, "nccl-m2n", 2**20).fallback_reasons.values())
    limit = "M2N takes at most 16 source and 64 target ranks in a call"
    assert reasons == ({f"{limit}, not {sources} and {targets}"} if falls_back else set())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("target_grid", "readers", "carriers"),
    [
        ({}, {0: (2,), 1: (2,)}, {"cuda-ipc"}),
        ({"tp": 2}, {0: (2, 3), 1: (2, 3)}, {"cuda-ipc"}),
        ({"dp": 2}, {0: (2,), 1: (3,)}, {"cuda-ipc", "cuda-ipc+direct"}),
        ({"tp": 4}, {1: (5,)}, {"cuda-ipc+direct"}),
    ],
)
def test_a_target_acts_for_the_sources_on_its_gpu(backend, target_grid, readers, carriers):
    full = checkpoint(DENSE, vocabulary=32)
    source, target = megatron(full, DENSE, tp=2), megatron(full, DENSE, **target_grid)
    run = Simulation(source, target, backend, readers=readers)
    run.check()
    assert set(run.plan.backends.values()) == carriers
    assert readers.keys().isdisjoint(run.plan.network_ranks)
    assert bool(run.plan.fallback_reasons) == (backend == "nccl-m2n")


def test_neighbouring_slices_become_one_copy():
    grid = megatron(checkpoint(MOE, vocabulary=32), MOE)
    run = Simulation(grid, grid, first=0)
    (local,) = run.plan.stages[0].traffic.local
    copies = copies_between(run.need[0], run.have[0], local.slices)
    assert len(local.slices) > len(copies) == len(grid[0][1])
    assert [copy.of.shape for copy in copies] == [array.shape for array in grid[0][1].values()]

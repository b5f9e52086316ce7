"""Layout analysis: cases modelled on public bug reports, and what is refused."""

import numpy as np
import pytest

from pgcollection.sync import Family, LayoutError
from pgcollection.sync.layout.inventory import DType, Inventory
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
LAYER = "decoder.layers.0."


def written(run, rank, name):
    return run.target[rank][list(run.expected[rank]).index(name)]


def with_info(side, name, **changes):
    return {
        rank: inventory._replace(
            tensors=tuple(s._replace(**changes) if s.name == name else s for s in inventory.tensors)
        )
        for rank, inventory in side.items()
    }


def test_64_query_heads_and_2_kv_heads_at_tp8():
    model = DENSE._replace(heads=64, kv_heads=2)
    full = checkpoint(model, layers=1, vocabulary=32)
    run = Simulation(megatron(full, model, tp=8), hugging_face(full, model, tp=8))
    run.check()
    name = "model.layers.0.self_attn.k_proj.weight"
    for rank in range(8):
        assert (written(run, 8 + rank, name) == np.split(full[name], 2)[rank // 4]).all()


def test_gate_and_up_from_tp2_to_tp4():
    full = checkpoint(DENSE, layers=1)
    run = Simulation(megatron(full, DENSE, tp=2), megatron(full, DENSE, tp=4))
    gate, up = (full[f"model.layers.0.mlp.{part}_proj.weight"] for part in ("gate", "up"))
    for rank in range(4):
        rows = slice(2 * rank, 2 * rank + 2)
        shard = written(run, 2 + rank, LAYER + "mlp.linear_fc1.weight")
        assert (shard == np.concatenate([gate[rows], up[rows]])).all()


def test_two_stacks_of_experts_are_joined_along_dim_2():
    model = MOE._replace(hidden=4, experts=2, expert_ffn=6)
    full = checkpoint(model, layers=1)
    source = megatron(full, model, tp=2, expt_tp=2, style="stacked")
    shards = [tensors[LAYER + "mlp.experts.linear_fc2.weight"] for _, tensors in source]
    run = Simulation(source, hugging_face(full, model, fused=True))
    joined = written(run, 2, "model.layers.0.mlp.experts.down_proj")
    assert (shards[0].shape, joined.shape) == ((2, 4, 3), (2, 4, 6))
    assert (joined == np.concatenate(shards, axis=2)).all()


@pytest.mark.parametrize(("tp", "rows"), [(1, 151_936), (2, 152_064), (4, 152_064), (8, 152_576)])
def test_vocabulary_padding(tp, rows):
    model = DENSE._replace(hidden=1)
    full = checkpoint(model, layers=1, vocabulary=151_936)
    source = megatron(full, model, tp=tp, multiple=128, pad=-7)
    assert tp * len(source[0][1]["output_layer.weight"]) == rows
    for target in (hugging_face(full, model), hugging_face(full, model, tp=4, multiple=32)):
        Simulation(source, target, bucket_bytes=2**24).check()
    padded = megatron(full, model, tp=8, multiple=128)
    Simulation(source, padded, bucket_bytes=2**24, vocab_size=151_936).check()
    Simulation(megatron(full, model, tp=tp, multiple=128), padded, bucket_bytes=2**24).check()


@pytest.mark.parametrize(("ours", "theirs"), [(4000, 2000), (2000, 2004)])
def test_another_vocabulary_is_not_taken_for_padding(ours, theirs):
    source = megatron(checkpoint(DENSE, vocabulary=ours), DENSE)
    target = hugging_face(checkpoint(DENSE, vocabulary=theirs), DENSE)
    with pytest.raises(LayoutError, match=f"{ours} rows in the source and {theirs} in the target"):
        match(source, target)


def test_an_engine_may_keep_its_embedding_whole_but_we_do_not_guess():
    full = checkpoint(DENSE, vocabulary=2000)
    target = hugging_face(full, DENSE, tp=2)
    for _, tensors in target:
        tensors["model.embed_tokens.weight"] = full["model.embed_tokens.weight"]
    Simulation(megatron(full, DENSE, tp=4, multiple=128), target).check()
    small = checkpoint(DENSE, vocabulary=20)
    with pytest.raises(LayoutError, match="may be a whole vocabulary"):
        match(megatron(small, DENSE), hugging_face(small, DENSE, tp=2, multiple=32))


def test_an_unknown_tensor_is_refused_by_name_on_either_side():
    full = checkpoint(DENSE)
    source, target = megatron(full, DENSE, tp=2), hugging_face(full, DENSE)
    target[0][1]["model.layers.1.extra.weight"] = np.zeros((4, 3))
    with pytest.raises(LayoutError, match=r"model\.layers\.1\.extra\.weight: no known.*rank 2"):
        match(source, target)
    for _, tensors in source:
        tensors[LAYER + "adapter.weight"] = np.zeros((2, 3))
    with pytest.raises(
        LayoutError, match=r"layers\.0\.adapter\.weight: .*leaves it out.*ranks 0-1"
    ):
        match(source, source)


def test_attributes_that_contradict_the_description_are_refused():
    grid = inventories(megatron(checkpoint(DENSE), DENSE, tp=2))
    marked = with_info(grid, LAYER + "input_layernorm.weight", marked_dim=0)
    with pytest.raises(LayoutError, match=r"input_layernorm\.weight: its attributes say"):
        route_weights(marked, grid)


def test_a_tensor_that_only_one_side_has():
    short, long = checkpoint(DENSE, layers=1), checkpoint(DENSE, layers=2)
    for build in (megatron, hugging_face):
        with pytest.raises(LayoutError, match=r"layers\.1\..*only the source has it"):
            match(megatron(long, DENSE), build(short, DENSE))
        with pytest.raises(LayoutError, match=r"layers\.1\..*only the target has it"):
            match(megatron(short, DENSE), build(long, DENSE))


@pytest.mark.parametrize(
    "name", ["model.norm.weight", "model.layers.0.mlp.experts.3.up_proj.weight"]
)
def test_a_complete_replica_does_not_hide_an_incomplete_one(name):
    full = checkpoint(MOE)
    target = hugging_face(full, MOE, dp=2)
    del target[1][1][name]
    with pytest.raises(LayoutError, match="the target lacks it on rank 2"):
        match(megatron(full, MOE), target)


def test_experts_under_local_numbers_are_refused():
    full = checkpoint(MOE)
    first, second = hugging_face(full, MOE, dp=2, ep=2)
    with pytest.raises(LayoutError, match=r"experts\.2\.linear_fc1\.weight: only the source"):
        match(megatron(full, MOE), [first, (second[0], first[1])])


def test_missing_or_mixed_ranks_are_refused():
    full = checkpoint(DENSE, vocabulary=32)
    one, two = megatron(full, DENSE), megatron(full, DENSE, tp=2)
    with pytest.raises(LayoutError, match="the source's ranks hold 24 of its 48 elements"):
        match(two[:1], one)
    with pytest.raises(LayoutError, match="the target's ranks hold 24 of its 48 elements"):
        match(one, two[:1])
    with pytest.raises(LayoutError, match="shard it in different ways"):
        match(one + two, one)
    with pytest.raises(LayoutError, match="No rank has a target"):
        match(one, [])


@pytest.mark.parametrize(
    ("grid", "message"),
    [({"pp": 2}, "pipeline stage 1 of 2"), ({"dp": 2, "ep": 2}, "expert-parallel rank 1 of 2")],
)
def test_a_callable_is_not_given_half_a_model(grid, message):
    """It has no tensors of its own to show what is missing."""
    source = inventories(megatron(checkpoint(MOE), MOE, **grid)[:1])
    with pytest.raises(LayoutError, match=message):
        route_weights(source, {2: Inventory("callable")}, family=Family())


def test_weights_of_two_dtypes_are_not_stacked_for_a_callable():
    source = inventories(megatron(checkpoint(DENSE), DENSE))
    source = with_info(source, LAYER + "input_layernorm.weight", dtype=DType("bfloat16", 2))
    norms = [f"decoder.layers.*.{name}_layernorm.weight" for name in ("input", "pre_mlp")]
    with pytest.raises(LayoutError, match=r"blocks\.0\.norms: it stacks weights that differ"):
        route_weights(
            source, {1: Inventory("callable")}, family=Family(names={"blocks.*.norms": norms})
        )


def test_shapes_that_differ():
    wide = DENSE._replace(ffn=16)
    source = megatron(checkpoint(DENSE), DENSE)
    with pytest.raises(LayoutError, match=r"\[8, 3\] in the source but \[16, 3\] in the target"):
        match(source, megatron(checkpoint(wide), wide, tp=2))
    with pytest.raises(LayoutError, match=r"up_proj\.weight: its shape is \[16, 3\]"):
        match(source, hugging_face(checkpoint(wide), wide))


def test_a_tied_source_fills_an_untied_target_but_not_the_reverse():
    tied = DENSE._replace(tied=True)
    full = checkpoint(tied)
    both = full | {"lm_head.weight": full["model.embed_tokens.weight"]}
    Simulation(megatron(full, tied, tp=2), hugging_face(both, DENSE)).check()
    untied = megatron(checkpoint(DENSE), DENSE)
    with pytest.raises(LayoutError, match="the target ties it"):
        match(untied, megatron(full, tied, pp=2))
    aliased = with_info(
        inventories(hugging_face(both, DENSE), 1),
        "lm_head.weight",
        same_as="model.embed_tokens.weight",
    )
    with pytest.raises(LayoutError, match="the target ties it"):
        route_weights(inventories(untied), aliased)


def test_norms_that_store_their_scale_minus_one_match_no_others():
    full, other = checkpoint(DENSE), DENSE._replace(zero_centered_norms=True)
    Simulation(megatron(full, other, tp=2), megatron(full, other, tp=4)).check()
    for target in (megatron(full, DENSE), hugging_face(full, DENSE)):
        with pytest.raises(LayoutError, match="only the target has it"):
            match(megatron(full, other), target)
    with pytest.raises(LayoutError, match="no Hugging Face name"):
        route_weights(
            inventories(megatron(full, other)), {1: Inventory("callable")}, family=Family()
        )


def test_a_dtensor_of_another_shape_is_refused():
    full = checkpoint(DENSE)
    split = {"global_shape": (9, 3), "held": (((0, 8),), ((0, 3),))}
    target = with_info(
        inventories(hugging_face(full, DENSE), 1), "model.layers.0.mlp.up_proj.weight", **split
    )
    with pytest.raises(LayoutError, match=r"its shape is \[9, 3\], the source's \[8, 3\]"):
        route_weights(inventories(megatron(full, DENSE)), target)


def test_a_family_adds_names_and_layouts():
    full = checkpoint(DENSE, layers=1)
    adapter = np.arange(9000, 9012).reshape(3, 4)
    source, target = megatron(full, DENSE, tp=2), hugging_face(full, DENSE)
    for rank, (_, tensors) in enumerate(source):
        tensors[LAYER + "adapter.weight"] = np.split(adapter, 2, axis=1)[rank]
    tensors = target[0][1]
    tensors["blocks.0.adapter"] = adapter
    tensors["blocks.0.w3"] = tensors.pop("model.layers.0.mlp.up_proj.weight")
    family = Family(
        names={
            "blocks.*.adapter": "decoder.layers.*.adapter.weight",
            "blocks.*.w3": "decoder.layers.*.mlp.linear_fc1.weight:up",
        },
        layouts={"decoder.layers.*.adapter.weight": "row"},
    )
    Simulation(source, target, family=family).check()
    given = route_weights(inventories(source), {2: Inventory("callable")}, family=family)
    assert {info.name for info in given.checkpoint.inventory.tensors} == set(tensors)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"layouts": {"a.weight": "diagonal"}}, "none of column, row, replicated"),
        ({"names": {"layers.0.a": "decoder.layers.*.a"}}, r"write \* for each number"),
        ({"names": {"layers.*.a": "a"}}, r"as many \* as it has"),
        ({"names": {"a": []}}, "one or more weights"),
    ],
)
def test_a_bad_family(rows, message):
    with pytest.raises(ValueError, match=message):
        Family(**rows)

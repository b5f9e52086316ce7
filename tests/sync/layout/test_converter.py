"""`Family(convert=...)`. The oracle is the function itself, applied to an unsharded model."""

import pytest
import torch
import torch.distributed as dist

from pgcollection import destroy_process_group_collection
from pgcollection.sync import Family, LayoutError, export_weights, import_weights
from pgcollection.sync.layout.boxes import all_of
from pgcollection.sync.layout.converter import Converter
from pgcollection.sync.layout.inventory import Architecture, DType, Inventory, TensorInfo
from pgcollection.sync.models import LocalModel
from tests.sync.families import assert_close, logits_of, tiny_config, transformers_model
from tests.sync.ranks import (
    EXPERTS,
    Grid,
    assert_same_bits,
    checkpoint_of,
    make_sync,
    on_ranks,
    on_two_ranks,
    shared_folder,
    sync_once,
    tensors,
)

pytestmark = pytest.mark.any_release
UNKNOWN = {"model_type": "unknown", "vocab_size": 96}
RENAMED = {
    "embedding.word_embeddings": "model.embed_tokens",
    "output_layer": "lm_head",
    "decoder.final_layernorm": "model.norm",
    "decoder.": "model.",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "linear_fc2": "down_proj",
    "local_experts.": "",
    "router": "gate",
}


def to_llama(name, tensor):
    for ours, theirs in RENAMED.items():
        name = name.replace(ours, theirs)
    if "linear_qkv" in name:
        parts = zip("qkv", tensor.view(2, -1, 4, 32).split([4, 1, 1], 1), strict=True)
        name = name.replace("self_attention.linear_qkv", "self_attn.{}_proj")
        return [(name.format(letter), part.reshape(-1, 32)) for letter, part in parts]
    if "linear_fc1" in name:
        parts = zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True)
        return [(name.replace("linear_fc1", own), part) for own, part in parts]
    return [(name, tensor)]


def rearranged(name, tensor):
    """Each way to move elements. The two layers differ where their shapes do not show it."""
    if "0.self_attention.linear_proj" in name:
        return [(name, tensor.T.contiguous())]
    if "1.self_attention.linear_proj" in name:
        return [(name, torch.cat(tensor.chunk(2, 1)[::-1], 1).to(tensor.dtype).cpu())]
    if "linear_qkv" in name:
        order = torch.arange(48).roll(4 if ".0." in name else 8)
        return [(name, tensor.view(-1, 2, 2, 32).transpose(1, 2).reshape(-1, 32)[order])]
    if "linear_fc2" in name:
        return [(f"{name}.left", tensor[:, :5]), (f"{name}.right", tensor[:, 5:].flip(0))]
    return [(name, tensor[None] if "norm" in name else tensor)]


def with_arithmetic(name, tensor):
    if "linear_fc1" in name:
        return [(name, tensor / tensor.abs().max().item()), (f"{name}.sums", tensor.sum(0))]
    if "linear_proj" in name:
        return [(name, tensor.bfloat16().float())]
    if "linear_fc2" in name:
        return [(name, tensor.view(4, 8, -1))]
    return [(name, tensor.clamp(max=1e4) if "norm" in name else tensor * 2)]


def only_the_gate(name, tensor):
    if "linear_fc1" in name:  # as many elements as the whole has
        return [(f"{name}.a", tensor[:48]), (f"{name}.b", tensor[1:49])]
    return [(name, tensor)]


def applied(convert, source, **options):
    whole = Grid().with_gpt(1, **options)
    sync_once(source, whole)
    named = tensors(whole.model[0]).items()
    return {key: value for name, tensor in named for key, value in convert(name, tensor.detach())}


@on_two_ranks
def test_a_converter_that_rearranges_moves_only_slices_in_both_directions():
    source, other = Grid(tp=2, ep=2).with_gpt(**EXPERTS), Grid(pp=2).with_gpt(2, **EXPERTS)
    expected, calls = applied(rearranged, source, **EXPERTS), []
    family = Family(convert=lambda name, tensor: calls.append(name) or rearranged(name, tensor))
    weights = export_weights(source.model, source.groups, config=UNKNOWN, family=family)
    calls.clear()
    assert_same_bits(dict(weights), expected)
    assert not calls
    with shared_folder() as folder:
        weights.save(folder)
        import_weights(other.model, other.groups, folder, family=family)
    assert_same_bits(checkpoint_of(other), checkpoint_of(source))


@on_two_ranks
def test_a_converter_that_agrees_with_the_table_fills_stacked_experts():
    source = Grid(ep=2).with_gpt(**EXPERTS)
    config = tiny_config("mixtral", num_local_experts=4, intermediate_size=16)
    model, family = transformers_model(config), Family(convert=to_llama)
    sync_once(source, model, family=family)
    assert_close(logits_of(model), source.logits())

    def swapped(name, tensor):
        return to_llama(name, tensor.roll(16, 0) if "linear_fc1" in name else tensor)

    with pytest.raises(LayoutError, match=r"gate_up_proj: the converter gives .* another"):
        make_sync(source, model, family=Family(convert=swapped))


@on_two_ranks
def test_a_converter_that_does_arithmetic_gets_whole_tensors():
    source = Grid(tp=2, expt_tp=2).with_gpt(**EXPERTS)
    family = Family(convert=with_arithmetic)
    weights = export_weights(source.model, source.groups, config=UNKNOWN, family=family)
    before = dict(weights)
    source.randomise(3, tied=False)
    expected = applied(with_arithmetic, source, **EXPERTS)
    assert_same_bits(dict(weights), expected)
    assert not torch.equal(before["output_layer.weight"], expected["output_layer.weight"])
    target = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    sync_once(source, target, family=family)
    assert_same_bits(target, expected)
    trimmed = checkpoint_of(source, family=family, vocab_size=90)
    assert torch.equal(trimmed["output_layer.weight"], target["output_layer.weight"][:90])
    with shared_folder() as folder:
        weights.save(folder)
        with pytest.raises(LayoutError, match=r"linear_proj\.weight: .* import cannot undo"):
            import_weights(source.model, source.groups, folder, family=family)
    sync = make_sync(source, target, family=family)
    destroy_process_group_collection(source.groups, source.extras)
    with pytest.raises(LayoutError, match=r"has been destroyed, but .* converter computes"):
        sync.run()


@on_ranks
def test_only_the_sources_ranks_need_the_function():
    source, model = Grid(range(2), tp=2).with_gpt(), transformers_model(tiny_config("llama"))
    family = Family(convert=to_llama if source.here else None)
    sync_once(source, None if source.here else model, family=family)
    expected = source.logits()
    if not source.here:
        assert_close(logits_of(model), expected)


@on_two_ranks
def test_a_converter_that_cannot_be_right_is_refused():
    source = Grid(tp=2).with_gpt()
    for convert, message in (
        (lambda name, tensor: {}[name], r"output_layer\.weight: convert raised KeyError"),
        (lambda name, tensor: [], "convert gave nothing"),
        (lambda name, tensor: [(tensor, name)], r"a list of \(name, tensor\)"),
        (lambda name, tensor: [(name[-6:], tensor)], "weight: convert makes two"),
        (lambda name, tensor: [(name, tensor[..., 1:])], "leaves out some of its elements"),
        (only_the_gate, r"linear_fc1\.weight: convert leaves out"),
        (to_llama if dist.get_rank() else None, "only some of the source's ranks"),
        (to_llama if dist.get_rank() else lambda n, t: to_llama(n, t.flip(0)), "convert makes two"),
    ):
        with pytest.raises(LayoutError, match=message):
            checkpoint_of(source, family=Family(convert=convert))
    with pytest.raises(LayoutError, match="it is a tied embedding"):
        checkpoint_of(source.with_gpt(tied=True), family=Family(convert=with_arithmetic))
    with pytest.raises(ValueError, match="convert must be a function"):
        Family(convert="slime")


@pytest.mark.parametrize("dtype", [DType("bfloat16", 2), DType("float64", 8)])
def test_the_trace_is_exact_for_more_rows_than_the_dtype_can_count(dtype):
    def convert(name, tensor):
        assert str(tensor.dtype) == f"torch.{dtype.name}"
        return [(name, tensor.view(-1).view(70_000, 3).roll(5, 0).T)]

    shape, model = (70_000, 3), Architecture(1, 1, 1)
    tensor = TensorInfo("table", shape, dtype, shape, all_of(shape))
    source = LocalModel(Inventory("megatron", (tensor,), architecture=model))
    (traced,) = Converter(source, Family(convert=convert)).model.inventory.converted
    assert (traced.rows, traced.transposed) == (((69_995, 70_000), (0, 69_995)), True)

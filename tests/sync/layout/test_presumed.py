"""Tensors that nobody has marked: copies need no option, and shards are refused by name."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from pgcollection import use_process_groups
from pgcollection.sync import Family, LayoutError, export_weights, import_weights
from tests.sync.cases import CASES
from tests.sync.ranks import (
    EXPERTS,
    Grid,
    checkpoint_of,
    make_sync,
    on_ranks,
    on_two_ranks,
    shared_folder,
    sync_once,
)
from tiny_gpt import Trainer

pytestmark = pytest.mark.any_release
LLAMA = {"model_type": "llama"}
NAMES = {"extra.weight": "extra.weight", "extra.bias": "extra.bias"}
NAMED = Family(names=NAMES)
COLUMNS = Family(names=NAMES, layouts=dict.fromkeys(NAMES, "column"))
AS_THEY_ARE = Family(convert=lambda name, tensor: [(name, tensor)])
DIFFERS = r"(?s)extra\.weight: its values differ.*Family\(layouts="
UNMARKED = r"extra\.weight: .*Nothing marks it as sharded.*Family\(layouts="


def add_linear(grid, rows, seed):
    linear = grid.model[0].extra = torch.nn.Linear(32, rows).cuda()
    values = torch.randn(rows, 32, generator=torch.Generator().manual_seed(seed), device="cpu")
    linear.weight.data.copy_(values)
    linear.bias.data.zero_()
    return linear


@on_two_ranks
def test_copies_need_no_option():
    source, target = Grid(tp=2, ep=2).with_gpt(**EXPERTS), Grid(tp=2).with_gpt(1, **EXPERTS)
    ours, theirs = add_linear(source, 300, seed=0), add_linear(target, 300, dist.get_rank())
    sync_once(source, target)
    assert torch.equal(theirs.weight, ours.weight)
    theirs.weight.data.fill_(dist.get_rank())
    with shared_folder() as folder:
        config = {"model_type": "mixtral"}
        export_weights(source.model, source.groups, config=config, family=NAMED).save(folder)
        import_weights(target.model, target.groups, folder, family=NAMED)
    assert torch.equal(theirs.weight, ours.weight)


@on_two_ranks
def test_a_sources_shards_are_refused_as_soon_as_they_differ():
    for grid, options in ((Grid(tp=2), {}), (Grid(ep=2), EXPERTS)):
        target = Grid(tp=2).with_gpt(1, **options)
        ours, theirs = add_linear(grid.with_gpt(**options), 300, 0), add_linear(target, 300, 1)
        sync = make_sync(grid, target)
        sync.run()
        before = theirs.weight.clone()
        ours.weight.data += dist.get_rank()
        with pytest.raises(LayoutError, match=DIFFERS):
            sync.run()
        assert torch.equal(theirs.weight, before)
        with pytest.raises(LayoutError, match=DIFFERS):
            checkpoint_of(grid, family=NAMED)
        sync.run(weights=dict(grid.model[0].named_parameters()) | {"extra.weight": before})


@on_two_ranks
def test_shards_are_not_filled_from_a_whole_tensor_until_a_family_says_how():
    whole, cut = Grid().with_gpt(), Grid(tp=2).with_gpt(1)
    ours, theirs = add_linear(whole, 8, seed=0), add_linear(cut, 4, seed=1)
    for source, target in ((whole, cut), (cut, whole), (cut, checkpoint_of(whole, family=NAMED))):
        with pytest.raises(LayoutError, match=UNMARKED):
            make_sync(source, target, family=NAMED)
    with shared_folder() as folder:
        export_weights(whole.model, whole.groups, config=LLAMA, family=NAMED).save(folder)
        with pytest.raises(LayoutError, match=UNMARKED):
            import_weights(cut.model, cut.groups, folder, family=NAMED)
        import_weights(cut.model, cut.groups, folder, family=COLUMNS)
    assert torch.equal(theirs.weight, ours.weight.chunk(2)[dist.get_rank()])
    assert torch.equal(checkpoint_of(cut, family=COLUMNS)["extra.weight"], ours.weight)


@on_two_ranks
def test_a_constant_needs_a_shape_to_go_by():
    source, target = Grid(tp=2).with_gpt(), Grid().with_gpt(1)
    add_linear(source, 4, seed=0).weight.data.zero_()
    theirs = add_linear(target, 4, seed=1)
    sync_once(source, target)
    assert not theirs.weight.any()
    weights = export_weights(source.model, source.groups, config=LLAMA, family=NAMED)
    with shared_folder() as folder:
        with pytest.raises(LayoutError, match=r"extra\.weight: all its values are alike"):
            weights.save(folder)
        assert not list(folder.glob("*.safetensors"))
    assert checkpoint_of(source, family=COLUMNS)["extra.weight"].shape == (8, 32)
    add_linear(source, 1, seed=0).weight.data.zero_()  # a value head
    assert checkpoint_of(source, family=NAMED)["extra.weight"].shape == (1, 32)


@on_ranks
def test_norms_over_all_heads_and_tensors_of_experts_are_compared_too():
    source = Grid(tp=2, ep=2, expt_tp=2).with_gpt(**EXPERTS, qk_layernorm=True, num_layers=1)
    (layer,) = source.model[0].decoder.layers
    for name, size in (("q_layernorm", 16), ("k_layernorm", 4)):  # one KV head on each rank
        norm = torch.nn.RMSNorm(size).cuda()
        norm.weight.data += source.groups.tp.rank()
        setattr(layer.self_attention, name, norm)
    layer.mlp.experts.local_experts[0].inner = norm = torch.nn.RMSNorm(4).cuda()
    norm.weight.data += source.groups.expt_tp.rank()
    layer.mlp.register_buffer("statistics", torch.arange(4.0, device="cuda"))
    with pytest.raises(LayoutError) as caught:
        checkpoint_of(source, family=AS_THEY_ARE)
    refused = [line.split(":")[0] for line in str(caught.value).splitlines() if "differ" in line]
    assert [name.removeprefix("  decoder.layers.0.") for name in refused] == [
        "mlp.experts.local_experts.0.inner.weight",
        "self_attention.k_layernorm.weight",
        "self_attention.q_layernorm.weight",
    ]


@on_two_ranks
def test_copies_are_compared_after_a_pending_parameter_gather():
    grid = Grid(ep=2)
    with use_process_groups(grid.groups, grid.extras):
        trainer = Trainer(grid.groups, overlap=True, distributed_optimizer=True, num_moe_experts=4)
        trainer.step()
    grid.model = trainer.model
    norm = trainer.model[0].module.decoder.layers[0].input_layernorm
    norm.alias = norm._parameters.pop("weight")  # under a name that is not Megatron's
    group = trainer.model[0].bucket_groups[0]
    with patch.object(group, "start_param_sync", wraps=group.start_param_sync) as gather:
        sync_once(grid, {}.update, family=AS_THEY_ARE)
    assert gather.call_count == 1


@on_two_ranks
def test_copies_of_any_dtype_and_size_need_no_option():
    source = Grid(tp=2).with_gpt()
    buffers = {
        "rotations": torch.arange(4.0) * 1j,
        "mask": torch.ones(99, 99).tril().bool().T,
        "counts": torch.arange(5) + 2**60,
        "narrow": torch.tensor([1, torch.nan]).bfloat16(),
        "gate": torch.tensor([0.75, 0])[::2],
        "steps": torch.tensor(0),
    }
    for name, tensor in buffers.items():
        source.model[0].register_buffer(name, tensor.cuda())
    family = Family(names={name: name for name in buffers})
    assert checkpoint_of(source, family=family).keys() > buffers.keys()
    source.model[0].gate.zero_()  # as one head's share of a new tensor could be
    with pytest.raises(LayoutError, match="gate: all its values are alike"):
        checkpoint_of(source, family=family)


@on_two_ranks
def test_expert_parallelism_leaves_a_new_adapter_of_a_dense_layer_whole():
    source = Grid(ep=2).with_gpt(**EXPERTS)
    linear = source.model[0].decoder.layers[0].self_attention.linear_proj
    linear.lora_b = torch.nn.Parameter(torch.zeros(32, 4, device="cuda"))
    whole = checkpoint_of(source, family=AS_THEY_ARE)
    assert "decoder.layers.0.self_attention.linear_proj.lora_b" in whole


@on_two_ranks
def test_the_tensors_of_the_built_in_families_need_no_proof():
    """A new model's norms and biases are constant."""
    for name in ("deepseek_v3", "gemma3_text", "glm4", "gpt_oss", "olmoe", "qwen3_next"):
        options = CASES[name][2]
        for source in (Grid(tp=2), Grid(ep=2)) if "num_moe_experts" in options else [Grid(tp=2)]:
            for tensor in source.with_gpt(**options).model[0].parameters():
                tensor.data.zero_()
            checkpoint_of(source, config={"model_type": name})


@on_two_ranks
def test_half_a_small_vocabulary_is_not_taken_for_one_with_less_padding():
    source, target = Grid().with_gpt(vocabulary=128), Grid(tp=2).with_gpt(1, vocabulary=128)
    target.model[0].output_layer = torch.nn.Linear(32, 64, bias=False).cuda()
    with pytest.raises(LayoutError, match=r"output_layer\.weight has .* Nothing marks it"):
        make_sync(source, target)

"""Layouts from Megatron's own description: layers that no table of ours lists, between grids."""

from importlib.util import find_spec
from unittest.mock import Mock, patch

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe import experts

from pgcollection import use_process_groups
from pgcollection.sync import Family, LayoutError
from tests.sync.families import assert_close
from tests.sync.layers import DELTA_NET
from tests.sync.ranks import (
    EXPERTS,
    Grid,
    assert_same_bits,
    checkpoint_of,
    make_sync,
    on_ranks,
    on_two_ranks,
    sync_once,
)


@on_two_ranks
def test_gated_delta_net_between_grids():
    source, target = Grid(tp=2).with_gpt(**DELTA_NET), Grid()
    layer = "decoder.layers.*.self_attention"
    # These say too little, and would scramble the sections that Megatron names.
    columns = {f"{layer}.in_proj.weight": "column", f"{layer}.conv1d.weight": "column"}
    for family in (None, Family(layouts=columns)):
        sync_once(source, target.with_gpt(1, **DELTA_NET), family=family)
        assert_close(target.logits(), source.logits())


@pytest.mark.skipif(not find_spec("megatron.core.models.hybrid"), reason="no HybridModel")
@on_ranks
def test_mamba_between_grids():
    options = {"mamba_num_heads": 8, "mamba_head_dim": 4, "mamba_num_groups": 4, "num_layers": 2}
    source = Grid(tp=4).with_gpt(hybrid="M-", **options)
    target = Grid(tp=2, pp=2).with_gpt(1, hybrid="M|-", **options)
    sync_once(source, target)
    assert_close(target.logits(), source.logits())


@pytest.mark.skipif(not hasattr(experts, "GroupedMLP"), reason="this Megatron has no GroupedMLP")
@on_ranks
def test_grouped_mlp_holds_the_same_experts():
    def grouped_product(inputs, weights, counts, trans_b):
        parts = inputs.split(counts.tolist())
        return torch.cat([part @ weight for part, weight in zip(parts, weights, strict=True)])

    source, options = Grid(ep=2).with_gpt(**EXPERTS), EXPERTS | {"moe_grouped_gemm": True}
    with patch.object(experts, "gg", Mock(unsafe=True)) as kernels:
        kernels.ops.gmm = grouped_product
        cut = Grid(tp=2, ep=2, expt_tp=2).with_gpt(1, **options)
        whole = Grid(ep=2).with_gpt(2, **options)
        sync_once(source, cut)
        sync_once(cut, whole)
        whole.config.bf16 = True  # it insists, for the sake of the real kernel
        assert_close(whole.logits(), source.logits())
    assert_same_bits(checkpoint_of(cut), checkpoint_of(source))


@on_two_ranks
def test_the_description_needs_no_memory_and_no_global_grid():
    options = DELTA_NET | EXPERTS
    source, other = Grid(tp=2, ep=2).with_gpt(**options), Grid().with_gpt(1, **options)
    expected = source.logits()
    kept = {parameter: parameter.clone() for parameter in source.model[0].parameters()}
    for parameter in kept:
        parameter.untyped_storage().resize_(0)
    assert not parallel_state.is_initialized()
    with use_process_groups(other.groups, other.extras):  # another grid's would mislead
        sync = make_sync(source, other)
    for parameter, values in kept.items():
        parameter.untyped_storage().resize_(values.nbytes)
        parameter.data.copy_(values)
    sync.run()
    assert_close(other.logits(), expected)


@on_two_ranks
def test_what_megatron_describes_wrongly_or_not_at_all_is_refused():
    def add_shard(model):
        layer = model.decoder.layers[0]
        layer.adapter = torch.nn.Linear(4, 2, bias=False).cuda()
        vars(layer.adapter.weight).update(tensor_model_parallel=True, partition_dim=0)

    source, target = Grid(tp=2).with_gpt(adapt=add_shard), Grid(tp=2).with_gpt(1, adapt=add_shard)
    with pytest.raises(LayoutError, match=r"adapter\.weight: its attributes say .* dim 0"):
        make_sync(source, target)
    sync_once(source, target, family=Family(layouts={"decoder.layers.*.adapter.weight": "column"}))
    ours, theirs = (grid.model[0].decoder.layers[0].adapter.weight for grid in (source, target))
    assert torch.equal(ours, theirs)

    mlp = source.with_gpt().model[0].decoder.layers[1].mlp
    mlp.sharded_state_dict = lambda *_, **__: {}
    with pytest.raises(LayoutError, match=r"layers\.1\.mlp\.linear_fc1\.weight: .* leaves it out"):
        checkpoint_of(source)
    mlp = source.with_gpt().model[0].decoder.layers[1].mlp
    mlp.sharded_state_dict = lambda *_, **__: parallel_state.get_tensor_model_parallel_group()
    with pytest.raises(LayoutError, match=r"raised AssertionError.*use_process_groups"):
        checkpoint_of(source)


@on_two_ranks
def test_what_cannot_be_asked_or_put_in_order_is_refused():
    source = Grid(tp=2).with_gpt(**EXPERTS)
    source.config.moe_mlp_glu_interleave_size = 4
    with pytest.raises(LayoutError, match=r"linear_fc1\.weight: moe_mlp_glu_interleave_size"):
        checkpoint_of(source)
    layer = source.with_gpt().model[0].decoder.layers[1]
    layer.mlp.linear_fc2.weight.is_gtp_weight_remat = True
    with pytest.raises(LayoutError, match=r"layers\.1\.input_layernorm\.weight: .* by GTP"):
        checkpoint_of(source)
    norm = source.with_gpt().model[0].decoder.final_layernorm
    norm.to_wrap = torch.nn.RMSNorm(32).cuda()
    with pytest.raises(LayoutError, match=r"final_layernorm\.weight: two tensors have this name"):
        checkpoint_of(source)

"""Transformer Engine's layers, and each form in which they store weights. It needs a GPU:

NVIDIA_TF32_OVERRIDE=0 NVTE_ALLOW_NONDETERMINISTIC_ALGO=0 TORCHDYNAMO_DISABLE=1 \\
    benchmarks/one_gpu.sh 4 -m pytest tests/sync/layout/test_transformer_engine.py
"""

import os
from importlib.util import find_spec

import pytest
import torch

from pgcollection import destroy_process_group_collection
from pgcollection.sync import LayoutError, export_weights, import_weights
from tests.sync.cases import CASES, DEEPSEEK, MEGATRON_DEEPSEEK
from tests.sync.families import check_family, tiny_config
from tests.sync.ranks import (
    EXPERTS,
    Grid,
    assert_same_bits,
    checkpoint_of,
    on_ranks,
    shared_folder,
    sync_once,
)

pytestmark = pytest.mark.skipif(
    "TORCHELASTIC_RUN_ID" not in os.environ or not find_spec("transformer_engine"),
    reason="needs Transformer Engine, under benchmarks/one_gpu.sh",
)

BF16 = {"te": True, "bf16": True, "params_dtype": torch.bfloat16, "vocabulary": 128}
WIDE = {"hidden_size": 256, "ffn_hidden_size": 256, "num_query_groups": 4, "kv_channels": 64}
WIDE_EXPERTS = WIDE | EXPERTS | {"moe_ffn_hidden_size": 256, "moe_layer_freq": [0, 1]}
GROUPED = {"moe_grouped_gemm": True}
FAMILIES = ("qwen3", "qwen3_moe", "deepseek_v3", "qwen3_5_text", "qwen3_next", "gemma", "ernie4_5")


@pytest.mark.parametrize("name", [*FAMILIES, "mixtral, HybridModel", "nemotron_h"])
def test_a_family(name):
    theirs, grid, ours = CASES[name]
    grouped = GROUPED if "num_moe_experts" in ours else {}
    check_family(tiny_config(name.partition(",")[0], **theirs), grid, te=True, **ours, **grouped)


def through_a_checkpoint(source, target):
    weights = export_weights(source.model, source.groups, config={"model_type": "qwen3_moe"})
    with shared_folder() as folder:
        weights.save(folder)
        import_weights(target.model, target.groups, folder)
    weights.close()


@pytest.mark.parametrize("stacked", [False, True])
@on_ranks
def test_grouped_experts(stacked):
    options = BF16 | WIDE_EXPERTS | {"qk_layernorm": True}
    form = GROUPED | dict.fromkeys(("moe_single_grouped_weight", "moe_use_grouped_tensor"), stacked)
    source = Grid(ep=4).with_gpt(**options)
    expected = checkpoint_of(source)
    cut = Grid(tp=2, ep=2, expt_tp=2).with_gpt(1, **options, **form)
    whole = Grid(pp=2, ep=2).with_gpt(2, **options, **form)
    assert hasattr(cut.model[0].decoder.layers[1].mlp.experts.linear_fc1, "weight") == stacked
    sync_once(source, cut)
    assert_same_bits(checkpoint_of(cut), expected)
    through_a_checkpoint(cut, whole)
    assert_same_bits(checkpoint_of(whole), expected)


@pytest.mark.parametrize(("recipe", "tp"), [("tensorwise", 2), ("blockwise", 1), ("delayed", 2)])
@on_ranks
def test_fp8_parameters(recipe, tp):
    options = BF16 | WIDE_EXPERTS | GROUPED | {"qk_layernorm": True}
    fp8 = options | {"fp8": "e4m3", "fp8_recipe": recipe, "fp8_param": True}
    exact, grid = Grid(pp=2, ep=2).with_gpt(**options), Grid(tp=tp, ep=4)
    expected, name = checkpoint_of(exact), "model.layers.0.mlp.down_proj.weight"
    for write, backend in ((sync_once, "broadcast"), (through_a_checkpoint, "direct")):
        write(exact, grid.with_gpt(1, **fp8))
        got = checkpoint_of(grid, backend=backend)
        torch.testing.assert_close(got, expected, rtol=0.07, atol=2e-3)
        assert not torch.equal(got[name], expected[name])
        weight, rank = grid.model[0].decoder.layers[0].mlp.linear_fc2.weight, grid.groups.tp.rank()
        assert torch.equal(weight.dequantize(), got[name].chunk(tp, 1)[rank])
        # An optimizer that is made now takes its main parameters from these.
        initial = weight.get_high_precision_init_val().cuda()
        assert torch.equal(initial, expected[name].chunk(tp, 1)[rank])
    sync_once(grid, exact)
    assert_same_bits(checkpoint_of(exact), got)
    destroy_process_group_collection(grid.groups, grid.extras)  # delayed FP8 must be alone


def without_query_norm(model):
    from megatron.core.extensions.transformer_engine import TEColumnParallelLinear

    for layer in model.decoder.layers:
        layer.self_attention.linear_q_proj = TEColumnParallelLinear(
            32,
            80,
            config=model.config,
            init_method=model.config.init_method,
            gather_output=False,
            bias=False,
            skip_bias_add=False,
            is_expert=False,
            tp_group=model.pg_collection.tp,
        )


UNCOMPRESSED = MEGATRON_DEEPSEEK | {"q_lora_rank": None, "te": True}


def test_latent_attention_without_a_compressed_query():
    config = tiny_config("deepseek_v3", **DEEPSEEK | {"q_lora_rank": None})
    check_family(config, {"tp": 2}, **UNCOMPRESSED, adapt=without_query_norm)


@on_ranks
def test_megatrons_further_norm_before_such_a_query_has_no_place_in_a_checkpoint():
    source, target = Grid(tp=2).with_gpt(**UNCOMPRESSED), Grid(pp=2).with_gpt(1, **UNCOMPRESSED)
    sync_once(source, target)
    torch.testing.assert_close(target.logits(), source.logits(), atol=2e-4, rtol=1e-4)
    with pytest.raises(LayoutError, match="a norm that Hugging Face's models lack"):
        checkpoint_of(source, family="deepseek_v3")

"""Block-scaled fp8, with transformers' own quantiser as the oracle."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from pgcollection.sync import LayoutError, export_weights, import_weights
from pgcollection.sync.config import BlockScaling, read_config
from pgcollection.sync.fp8 import FP8, quantise
from tests.sync.families import QWEN_EXPERTS, tiny_config
from tests.sync.ranks import EXPERTS, Grid, checkpoint_of, on_ranks, shared_folder, sync_once

BLOCKS = {"quant_method": "fp8", "weight_block_size": [8, 16], "activation_scheme": "dynamic"}
QWEN3_MOE = EXPERTS | {"qk_layernorm": True}


def config_with(**quantization):
    config = tiny_config("qwen3_moe", **QWEN_EXPERTS).to_dict()
    return config | {"quantization_config": quantization}


def restored(tensors, name):
    values, scales = tensors[name], tensors[f"{name}_scale_inv"]
    scales = scales.repeat_interleave(8, -2).repeat_interleave(16, -1)
    return values.float() * scales[..., : values.shape[-2], : values.shape[-1]]


def assert_within_rounding(values, exact):
    torch.testing.assert_close(values, exact, rtol=2**-4, atol=1e-5)


def test_values_and_scales_are_those_of_transformers():
    weight = torch.randn(24, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[:8, :16] = 0
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(8, 16)))
    theirs = Fp8Quantize(quantizer).convert({"w.weight": [weight]})
    values, scales = quantise(weight, BlockScaling(8, 16))
    torch.testing.assert_close(scales, theirs["w.weight_scale_inv"])
    assert (values.float() == theirs["w.weight"].float()).float().mean() > 0.99  # ties may differ


@pytest.mark.parametrize("power_of_two", [False, True])
def test_ragged_blocks_and_stacks(power_of_two):
    weight = torch.randn(3, 20, 40, generator=torch.Generator().manual_seed(0))
    before = weight.clone()
    values, scales = quantise(weight, BlockScaling(8, 16, power_of_two))
    assert scales.shape == (3, 3, 3)
    assert torch.equal(scales.log2(), scales.log2().round()) == power_of_two
    assert_within_rounding(restored({"w": values, "w_scale_inv": scales}, "w"), before)
    aligned = before[0, :8, :16].contiguous()
    quantise(aligned, BlockScaling(8, 16))
    assert torch.equal(aligned, before[0, :8, :16])


@on_ranks
def test_an_export_is_quantised_as_its_config_says_and_can_be_imported():
    source = Grid(tp=2, ep=2).with_gpt(**QWEN3_MOE)
    exact = checkpoint_of(source, config=config_with())
    attention = [f"model.layers.1.self_attn.{name}_proj" for name in ("qkv", "o")]
    config = config_with(**BLOCKS, modules_to_not_convert=[*attention, "model.layers.0", "o_proj"])
    weights = export_weights(source.model, source.groups, config=config, bucket_bytes=20_000)
    got = dict(weights)
    assert {name: (t.shape, t.dtype) for name, t in got.items()} == weights.metadata
    quantised = {name for name in exact if got[name].dtype == FP8}
    assert quantised == {n for n in exact if "_proj." in n and "layers.1.self_attn" not in n}
    assert got.keys() - exact.keys() == {f"{name}_scale_inv" for name in quantised}
    for name in quantised:
        assert_within_rounding(restored(got, name), exact[name])

    other = Grid(tp=4, ep=2, expt_tp=2).with_gpt(1, **QWEN3_MOE)
    with shared_folder() as folder:
        weights.save(folder)
        import_weights(other.model, other.groups, folder)
    for name, tensor in checkpoint_of(other, config=config_with()).items():
        assert torch.equal(tensor, restored(got, name) if name in quantised else exact[name])


def fp8_engine(exact, tp_rank):
    """One of two shards, with fused QKV and stacked experts in fp8; and what it should hold."""
    shard = {name: t for name, t in exact.items() if "_proj." not in name}
    for layer in ("model.layers.0.", "model.layers.1."):
        parts = [exact[f"{layer}self_attn.{part}_proj.weight"].chunk(2)[tp_rank] for part in "qkv"]
        shard[f"{layer}self_attn.qkv_proj.weight"] = torch.cat(parts)
        name = f"{layer}self_attn.o_proj.weight"
        shard[name] = exact[name].chunk(2, 1)[tp_rank]
        gate, up, down = (
            torch.stack([exact[f"{layer}mlp.experts.{n}.{part}_proj.weight"] for n in range(4)])
            for part in ("gate", "up", "down")
        )
        halves = [part.chunk(2, 1)[tp_rank] for part in (gate, up)]
        shard[f"{layer}mlp.experts.gate_up_proj"] = torch.cat(halves, 1)
        shard[f"{layer}mlp.experts.down_proj"] = down.chunk(2, 2)[tp_rank]
    engine = {n: torch.zeros_like(t, dtype=FP8 if "_proj" in n else None) for n, t in shard.items()}
    for name in [name for name in shard if "_proj" in name]:
        shape = BlockScaling(8, 16).scale_shape(shard[name].shape)
        engine[f"{name}_scale_inv"] = torch.zeros(shape, device="cuda")
    return engine, shard


@on_ranks
def test_a_sharded_fp8_target_gets_values_and_scales():
    source = Grid(tp=2, ep=4).with_gpt(**QWEN3_MOE)
    exact, groups = (
        checkpoint_of(source, config=config_with()),
        SimpleNamespace(tp=source.groups.tp),
    )
    for backend, skip in (("broadcast", ()), ("direct", "*_scale_inv")):
        engine, shard = fp8_engine(exact, groups.tp.rank())
        options = {"backend": backend, "skip": skip, "bucket_bytes": 8192}
        sync_once(source, engine, groups, config=config_with(**BLOCKS), **options)
        for name, tensor in shard.items():
            assert_within_rounding(
                restored(engine, name) if "_proj" in name else engine[name], tensor
            )


@on_ranks
def test_what_would_be_unscaled_or_quantised_otherwise_is_refused():
    source = Grid(tp=2, ep=4).with_gpt(**QWEN3_MOE)
    exact, groups = (
        checkpoint_of(source, config=config_with()),
        SimpleNamespace(tp=source.groups.tp),
    )
    engine, _ = fp8_engine(exact, groups.tp.rank())
    with pytest.raises(LayoutError, match="no config gives their size") as caught:
        sync_once(source, engine, groups, vocab_size=90, skip="*_scale_inv")
    assert "skip=" not in str(caught.value)
    with pytest.raises(LayoutError, match=r"its scales are \[3, 2\], but .* has \[1, 1\] blocks"):
        sync_once(
            source, engine, groups, config=config_with(**BLOCKS | {"weight_block_size": [128] * 2})
        )
    if dist.get_rank() == 1:
        del engine["model.layers.1.mlp.experts.down_proj_scale_inv"]
    with pytest.raises(LayoutError, match=r"down_proj: the config asks for block scales.*rank 1"):
        sync_once(source, engine, groups, config=config_with(**BLOCKS))
    for other in (
        {"quant_method": "mxfp4"},
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "fp8"},
        BLOCKS | {"activation_scheme": "static"},
    ):
        with pytest.raises(LayoutError, match=rf"\({other['quant_method']}\) is not supported"):
            checkpoint_of(source, config=config_with(**other))


LAYER = "model.layers.0."
# Each ignore list, with the modules of layer 0 that vLLM 0.36 then leaves in full precision.
IGNORE_LISTS = [
    (["o_proj", "model.layers.0", "model.layers.*.mlp.down_proj", r".*\.o_proj"], []),
    ([f"{LAYER}self_attn.o_proj"], ["self_attn.o_proj"]),
    ([f"{LAYER}self_attn.qkv_proj"], ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ([f"{LAYER}mlp.gate_proj", f"{LAYER}mlp.up_proj"], ["mlp.gate_proj", "mlp.up_proj"]),
    ([f"{LAYER}mlp.gate", "model.layers.10.mlp.experts"], []),
    ([f"{LAYER}mlp.experts.3.up_proj"], ["mlp.experts.0.down_proj"]),
]
# Each module of a checkpoint, with the one of vLLM that holds it.
IN_VLLM = {
    **{f"self_attn.{part}_proj": "self_attn.qkv_proj" for part in "qkv"},
    **{f"mlp.{part}_proj": "mlp.gate_up_proj" for part in ("gate", "up")},
    **{name: name for name in ("self_attn.o_proj", "mlp.down_proj", "adapter")},
    "mlp.experts.0.down_proj": "mlp.experts",
}


@pytest.mark.any_release
@pytest.mark.parametrize(("ignored", "plain"), IGNORE_LISTS)
def test_what_vllm_would_quantise_is_quantised(ignored, plain):
    lists = {"ignored_layers": ignored, "modules_to_not_convert": [f"{LAYER}adapter"]}
    fp8 = read_config(config_with(**BLOCKS, **lists)).fp8
    assert [name for name in IN_VLLM if not fp8.quantises(f"{LAYER}{name}.weight", (8, 8))] == plain
    for name in ("lm_head", "model.embed_tokens", f"{LAYER}mlp.gate", f"{LAYER}eh_proj"):
        assert not fp8.quantises(f"{name}.weight", (8, 8))


@pytest.mark.parametrize(("ignored", "plain"), IGNORE_LISTS)
def test_vllm_itself_reads_the_ignore_lists_so(ignored, plain):
    rules = pytest.importorskip("vllm.model_executor.layers.quantization.utils.quant_utils")
    fused = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    skipped = [n for n in IN_VLLM if rules.is_layer_skipped(LAYER + IN_VLLM[n], ignored, fused)]
    assert skipped == plain


@pytest.mark.any_release
def test_half_a_fused_matrix_and_fp4_experts_are_refused():
    fp8 = read_config(config_with(**BLOCKS, ignored_layers=[f"{LAYER}self_attn.q_proj"])).fp8
    with pytest.raises(LayoutError, match="but not all of q_proj, k_proj, v_proj"):
        fp8.quantises(f"{LAYER}self_attn.k_proj.weight", (8, 8))
    fp4 = {"expert_dtype": "fp4"}
    nested = {"model_type": "llava", "text_config": config_with(**BLOCKS, **fp4)}
    for config in (config_with(**BLOCKS, **fp4), config_with(**BLOCKS) | fp4, nested):
        with pytest.raises(LayoutError, match="its expert_dtype is 'fp4'"):
            read_config(config)

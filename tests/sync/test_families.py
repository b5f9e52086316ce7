"""Every built-in family gives Megatron's logits in transformers, and what has none is refused."""

from fnmatch import fnmatch
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from pgcollection.sync import Family, LayoutError, export_weights, import_weights
from tests.sync.cases import (
    CASES,
    DEEPSEEK,
    GATED,
    GEMMA,
    GEMMA3,
    MEGATRON_DEEPSEEK,
    MEGATRON_GATED,
    MEGATRON_GEMMA,
    ROPE,
    SHARED,
)
from tests.sync.families import (
    EAGER,
    QWEN_EXPERTS,
    assert_close,
    check_family,
    logits_of,
    tiny_config,
    transformers_model,
)
from tests.sync.ranks import (
    EXPERTS,
    Grid,
    assert_same_bits,
    checkpoint_of,
    on_ranks,
    on_two_ranks,
    shared_folder,
    sync_once,
    tensors,
)

needs_hybrid = pytest.mark.skipif(
    not find_spec("megatron.core.models.hybrid"), reason="this Megatron has no HybridModel"
)


@pytest.mark.parametrize("name", CASES)
def test_a_family(name):
    theirs, grid, ours = CASES[name]
    if "hybrid" in ours and not find_spec("megatron.core.models.hybrid"):
        pytest.skip("this Megatron has no HybridModel")
    check_family(tiny_config(name.partition(",")[0], **theirs), grid, **ours)


VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "depth": 1}
VISION |= {"num_attention_heads": 1, "num_heads": 1, "image_size": 8, "patch_size": 4}
MROPE = {"rope_parameters": ROPE | {"mrope_section": [1, 1, 0]}, "head_dim": 4}
GLM4V = {"rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
NARROW_EXPERTS = QWEN_EXPERTS | {"moe_intermediate_size": 8}
MULTIMODAL = [
    ("gemma3", "gemma3_text", GEMMA3, MEGATRON_GEMMA | {"qk_layernorm": True}),
    ("glm4v", "glm4v_text", GLM4V, CASES["glm4"][2]),
    ("llava", "llama", {}, {}),
    ("qwen2_5_vl", "qwen2_5_vl_text", MROPE, {"add_qkv_bias": True}),
    ("qwen3_vl", "qwen3_vl_text", MROPE, {"qk_layernorm": True}),
    ("qwen3_5", "qwen3_5_text", GATED, MEGATRON_GATED),
    (
        "qwen3_vl_moe",
        "qwen3_vl_moe_text",
        MROPE | NARROW_EXPERTS,
        EXPERTS | {"qk_layernorm": True, "moe_ffn_hidden_size": 8},
    ),
]


def multimodal_model(model_type, text_model_type, options):
    text = tiny_config(text_model_type, **options)
    config = AutoConfig.for_model(
        model_type,
        text_config=text.to_dict(),
        vision_config=VISION | {"out_hidden_size": 32, "deepstack_visual_indexes": []},
        mm_tokens_per_image=4,
        tie_word_embeddings=text.tie_word_embeddings,
    )
    return AutoModelForImageTextToText.from_config(config, **EAGER).eval()


@pytest.mark.any_release
def test_the_language_model_of_a_multimodal_one():
    cases = [(multimodal_model(*theirs), ours) for *theirs, ours in MULTIMODAL]
    _check_language_models(cases=cases)


@on_two_ranks
def _check_language_models(cases):
    source, skip = Grid(tp=2), ["*vision_tower.*", "*multi_modal_projector.*", "*visual.*"]
    for model, options in cases:
        expected = source.with_gpt(**options).logits()
        sync_once(source, model.cuda(), skip=skip)
        assert_close(logits_of(model), expected)
        exported = checkpoint_of(source, config=model.config)
        with shared_folder() as folder:
            model.save_pretrained(folder)  # only rank 0 writes
            dist.barrier()
            saved = load_file(folder / "model.safetensors")
            if model.config.model_type == "qwen3_vl_moe":  # published, its experts are transposed
                stack = "model.language_model.layers.0.mlp.experts.gate_up_proj"
                assert torch.equal(exported[stack], model.get_parameter(stack).mT)
                dist.barrier()
                if dist.get_rank() == 0:
                    save_file(
                        {k: v.clone() for k, v in exported.items()}, folder / "model.safetensors"
                    )
                dist.barrier()
            else:
                text = {k: v for k, v in saved.items() if not any(fnmatch(k, s) for s in skip)}
                assert_same_bits(exported, text)
            import_weights(source.with_gpt(1, **options).model, source.groups, folder, skip=skip)
        assert_close(source.logits(), expected)


@pytest.mark.any_release
@on_two_ranks
def test_ernies_experts_and_their_bias():
    """Megatron adds a bias only to sigmoid scores, so with one it is a different router."""
    sizes = {"moe_num_experts": 4, "moe_intermediate_size": 16, "moe_num_shared_experts": 1}
    config = tiny_config("ernie4_5_moe", **sizes, moe_k=2, moe_layer_end_index=1)
    options = EXPERTS | SHARED | {"rotary_interleaved": True, "moe_layer_freq": [0, 1]}
    source, model = Grid(tp=2, ep=2).with_gpt(**options), transformers_model(config)
    sync_once(source, model, skip="*.e_score_correction_bias")
    assert_close(logits_of(model), source.logits())

    options |= {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    allowed = {"allow_different": ["scoring_func", "e_score_correction_bias"]}
    sync_once(source.with_gpt(**options), model, **allowed)
    bias = source.model[0].decoder.layers[1].mlp.router.expert_bias
    assert torch.equal(model.model.layers[1].mlp.gate.moe_statics.e_score_correction_bias[0], bias)
    with shared_folder() as folder:
        model.save_pretrained(folder)
        dist.barrier()
        saved = load_file(folder / "model.safetensors")
        import_weights(source.with_gpt(1, **options).model, source.groups, folder, **allowed)
    assert_same_bits(checkpoint_of(source, config=config, **allowed), saved)


def round_trip(source, other, config):
    weights = export_weights(source.model, source.groups, config=config)
    exported = dict(weights)
    with shared_folder() as folder:
        weights.save(folder)
        import_weights(other.model, other.groups, folder)
    weights.close()
    assert_same_bits(checkpoint_of(other, config=config), exported)
    return exported


@on_two_ranks
def test_the_multi_token_prediction_of_mimo_and_qwen3_5():
    """transformers has neither. The names are those that Megatron-Bridge and slime use."""
    grids, mtp = (Grid(), Grid(tp=2)), {"mtp_num_layers": 1}
    for seed, grid in enumerate(grids):
        grid.with_gpt(seed, add_qkv_bias=True, **mtp)
    exported = round_trip(*grids, {"model_type": "mimo"})
    embedding, hidden = grids[0].model[0].mtp.layers[0].eh_proj.weight.chunk(2, 1)
    joined = torch.cat([hidden, embedding], 1)
    assert torch.equal(exported["model.mtp_layers.0.input_proj.weight"], joined)
    assert "model.mtp_layers.0.self_attn.q_proj.bias" in exported

    for seed, grid in enumerate(grids):
        grid.with_gpt(seed, **MEGATRON_GATED, **mtp)
    exported = dict(checkpoint_of(grids[1], config={"model_type": "qwen3_5_text"}))
    own = {"fc", "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"}
    layer = {name.replace("model.layers.1", "mtp.layers.0") for name in exported if "s.1." in name}
    assert {n for n in exported if "mtp" in n} == layer | {f"mtp.{name}.weight" for name in own}


@on_ranks
def test_every_expert_of_an_mtp_layer_is_exported_and_imported():
    """transformers has no MTP layers, so the names are those of DeepSeek-V3's published index."""
    options = MEGATRON_DEEPSEEK | {"mtp_num_layers": 1}
    source, other = (Grid(pp=2, ep=2).with_gpt(seed, **options) for seed in (0, 1))
    config = tiny_config("deepseek_v3", **DEEPSEEK).to_dict() | {"model_type": "kimi_k2"}
    exported = round_trip(source, other, config)

    def in_layer(number):
        return {name.split(".", 3)[3] for name in exported if f".layers.{number}." in name}

    own = {"enorm.weight", "hnorm.weight", "eh_proj.weight", "shared_head.norm.weight"}
    assert in_layer(2) == in_layer(1) | own
    if source.model[0].post_process:
        (down,) = (
            t
            for n, t in tensors(source.model[0]).items()
            if "mtp" in n and "experts.1.linear_fc2" in n
        )
        expert = 2 * source.groups.ep.rank() + 1
        assert torch.equal(exported[f"model.layers.2.mlp.experts.{expert}.down_proj.weight"], down)


@needs_hybrid
@on_two_ranks
def test_a_hybrid_models_layers_pair_up_under_every_family():
    source, gpt = Grid(tp=2).with_gpt(hybrid="*-*-", num_layers=4), Grid(pp=2).with_gpt(1)
    expected = checkpoint_of(source, config=tiny_config("llama"))
    for family in (Family(), "mistral"):
        assert_same_bits(checkpoint_of(source, family=family, vocab_size=90), expected)
    sync_once(source, gpt)
    assert_close(gpt.logits(), source.logits())
    with pytest.raises(LayoutError, match="do not alternate"):
        checkpoint_of(source.with_gpt(hybrid="*--*", num_layers=4))


@pytest.mark.any_release
@on_two_ranks
def test_an_unknown_model_type_is_refused_unless_a_family_describes_it():
    source = Grid(tp=2).with_gpt()
    model = transformers_model(tiny_config("smollm3", no_rope_layers=[1, 1]))
    with pytest.raises(LayoutError, match=r"'smollm3' is none of .*mixtral.*family=Family"):
        sync_once(source, model)
    with pytest.raises(LayoutError, match=r"family='lama' is none of .*llama"):
        sync_once(source, model, family="lama")
    for seed, family in enumerate((Family(), "llama")):
        sync_once(source.with_gpt(seed), model, family=family)
        assert_close(logits_of(model), source.logits())


@pytest.mark.any_release
@on_two_ranks
def test_a_config_of_another_model_is_refused():
    source = Grid(tp=2).with_gpt(qk_layernorm=True)
    for config, message in (
        (tiny_config("llama"), r"q_layernorm\.weight: it has no Hugging Face name"),
        (tiny_config("qwen3", num_attention_heads=4), "num_attention_heads: the config says 4"),
        (tiny_config("qwen3", num_hidden_layers=3), "num_hidden_layers: the config says 3"),
        (tiny_config("qwen3", head_dim=4, tie_word_embeddings=True), "the target ties it"),
        (tiny_config("qwen3", head_dim=4, vocab_size=97), "vocabulary of 97"),
        ("Qwen/Qwen3-8B", "config must be a transformers config.*this str"),
        ({"model_type": "qwen3" if dist.get_rank() else "qwen2"}, "(?s)differ.*'qwen2' on rank 0"),
    ):
        with pytest.raises(LayoutError, match=message):
            checkpoint_of(source, config=config)


@pytest.mark.any_release
@on_two_ranks
def test_norms_that_store_their_scale_are_not_copied_into_a_gemma():
    source = Grid(tp=2).with_gpt(tied=True)
    config = tiny_config("gemma", **GEMMA)
    for family in (None, Family()):
        with pytest.raises(LayoutError, match="stores its scale minus one"):
            sync_once(source, transformers_model(config), family=family)
    with pytest.raises(LayoutError, match="stores its scale minus one"):
        checkpoint_of(source, config=config)


@pytest.mark.any_release
@on_ranks
def test_a_familys_own_row_puts_each_heads_gate_after_its_query():
    source = Grid(tp=4).with_gpt(**MEGATRON_GATED)
    expected = checkpoint_of(source, config=tiny_config("qwen3_5_text", **GATED))
    qkv = "decoder.layers.*.self_attention.linear_qkv.weight"
    family = Family(
        names={"model.layers.*.self_attn.q_proj.weight": [f"{qkv}:q", f"{qkv}:output_gate"]}
    )
    name = "model.layers.1.self_attn.q_proj.weight"
    got = checkpoint_of(source, family=family, skip="*norm.weight")
    assert torch.equal(got[name], expected[name])

"""Every built-in family gives Megatron's logits in transformers, and what has none is refused."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from transformers import AutoConfig, AutoModelForImageTextToText

from pgcollection.sync import Family, LayoutError, export_weights, import_weights
from tests.sync.families import (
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
    shared_folder,
    sync_once,
    tensors,
)

needs_hybrid = pytest.mark.skipif(
    not find_spec("megatron.core.models.hybrid"), reason="this Megatron has no HybridModel"
)


class ZeroCenteredNorm(torch.nn.Module):
    """Transformer Engine's, for which Megatron has no local counterpart."""

    def __init__(self, size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size, device="cuda"))

    def forward(self, hidden):
        return F.rms_norm(hidden, self.weight.shape, 1 + self.weight, eps=1e-6)


def center_norms(model):
    model.config.layernorm_zero_centered_gamma = True
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.RMSNorm):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, ZeroCenteredNorm(len(module.weight)))


def as_gemma(model, closing_norms=True):
    """What Megatron-Bridge's Gemma adds to a GPTModel."""
    center_norms(model)
    if model.pre_process:
        model.embedding.register_forward_hook(lambda _, __, hidden: hidden * 32**0.5)
    for layer in model.decoder.layers if closing_norms else ():
        for linear in (layer.self_attention.linear_proj, layer.mlp.linear_fc2):
            linear.post_layernorm = ZeroCenteredNorm(32)
            linear.register_forward_hook(lambda m, _, out: (m.post_layernorm(out[0]), out[1]))


def add_kv_norms(model):
    """The local spec has both the Q and the KV norm, or neither."""
    for layer in model.decoder.layers:
        layer.self_attention.kv_layernorm = torch.nn.RMSNorm(8, eps=1e-6).cuda()


ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
FULL_ATTENTION = {"layer_types": ["full_attention"] * 2, "head_dim": 4}
SHARED = {"moe_shared_expert_intermediate_size": 16}
DEEPSEEK_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}
SIGMOID_EXPERTS = {
    **EXPERTS,
    **SHARED,
    "moe_layer_freq": [0, 1],
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_topk_scaling_factor": 2.5,
}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "v_head_dim": 6}
DEEPSEEK = {
    **DEEPSEEK_EXPERTS,
    **LATENT,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "num_key_value_heads": 8,
}
MEGATRON_DEEPSEEK = {
    **SIGMOID_EXPERTS,
    **LATENT,
    "qk_head_dim": 6,
    "qk_pos_emb_head_dim": 4,
    "num_query_groups": 8,
    "qk_layernorm": True,
    "rope_type": "rope",
    "rotary_scaling_factor": 1,
}
GEMMA = {**FULL_ATTENTION, "tie_word_embeddings": True, "query_pre_attn_scalar": 4}
GEMMA3 = GEMMA | {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}}
MEGATRON_GEMMA = {
    "tied": True,
    "activation_func": partial(F.gelu, approximate="tanh"),
    "adapt": as_gemma,
}
GATED = {**FULL_ATTENTION, "rope_parameters": ROPE | {"partial_rotary_factor": 1.0}}
MEGATRON_GATED = {"attention_output_gate": True, "qk_layernorm": True, "adapt": center_norms}

# Each model type with its config's options, a grid, and the options of the same model in Megatron.
CASES = [
    ("llama", {}, {"tp": 4}, {}),
    ("mistral", {"sliding_window": None}, {"pp": 2}, {}),
    (
        "qwen2",
        {"tie_word_embeddings": True},
        {"tp": 2, "pp": 2},
        {"add_qkv_bias": True, "tied": True},
    ),
    (
        "qwen3",
        {"head_dim": 8, "num_hidden_layers": 4},
        {"pp": 2, "vp": 2},
        {"qk_layernorm": True, "kv_channels": 8, "num_layers": 4},
    ),
    (
        "qwen2_moe",
        QWEN_EXPERTS | {"shared_expert_intermediate_size": 16},
        {"tp": 2, "ep": 4},
        EXPERTS | SHARED | {"add_qkv_bias": True, "moe_shared_expert_gate": True},
    ),
    (
        "qwen3_moe",
        QWEN_EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [0]},
        {"pp": 2, "ep": 2},
        EXPERTS
        | {"qk_layernorm": True, "num_layers": 3, "moe_layer_freq": [0, 1, 1]}
        | {"num_layers_in_first_pipeline_stage": 2},
    ),
    ("mixtral", {"num_local_experts": 4, "intermediate_size": 16}, {"pp": 2, "ep": 2}, EXPERTS),
    ("deepseek_v3", DEEPSEEK, {"tp": 2, "ep": 2}, MEGATRON_DEEPSEEK),
    (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None},
        {"pp": 2},
        MEGATRON_DEEPSEEK | {"q_lora_rank": None, "qk_layernorm": False, "adapt": add_kv_norms},
    ),
    (
        "glm4_moe",
        {
            **DEEPSEEK_EXPERTS,
            "use_qk_norm": True,
            "attention_bias": True,
            "partial_rotary_factor": 1,
        },
        {"pp": 2, "ep": 2},
        SIGMOID_EXPERTS | {"qk_layernorm": True, "add_qkv_bias": True},
    ),
    (
        "gpt_oss",  # with square experts, whose shapes do not show a missing transposition
        {
            **FULL_ATTENTION,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 32,
        },
        {"tp": 2, "ep": 2},
        EXPERTS
        | {"moe_ffn_hidden_size": 32, "add_bias_linear": True, "softmax_type": "learnable"}
        | {"activation_func": quick_gelu, "glu_linear_offset": 1, "activation_func_clamp_value": 7},
    ),
    ("gemma", GEMMA, {"tp": 2}, MEGATRON_GEMMA | {"adapt": partial(as_gemma, closing_norms=False)}),
    (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        {"pp": 2},
        MEGATRON_GEMMA,
    ),
    ("gemma3_text", GEMMA3, {"tp": 2, "pp": 2}, MEGATRON_GEMMA | {"qk_layernorm": True}),
    ("qwen3_5_text", GATED, {"tp": 2}, MEGATRON_GATED),
    (
        "qwen3_next",
        GATED | QWEN_EXPERTS | {"shared_expert_intermediate_size": 16},
        {"ep": 2},
        MEGATRON_GATED | EXPERTS | SHARED | {"moe_shared_expert_gate": True},
    ),
    pytest.param(
        "mixtral",
        {"num_local_experts": 4, "intermediate_size": 16},
        {"pp": 2, "ep": 2},
        EXPERTS | {"hybrid": "*E|*E", "num_layers": 4},
        marks=needs_hybrid,
        id="HybridModel",
    ),
]


@pytest.mark.parametrize(
    ("model_type", "theirs", "grid", "ours"), CASES, ids=lambda v: v if isinstance(v, str) else ""
)
def test_a_family(model_type, theirs, grid, ours):
    check_family(tiny_config(model_type, **theirs), grid, **ours)


@on_ranks
def test_gemma3_beside_its_vision_tower():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_config("gemma3_text", **GEMMA3).to_dict(),
        vision_config=vision | {"num_attention_heads": 1, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = AutoModelForImageTextToText.from_config(config).cuda().eval()
    source = Grid(tp=2).with_gpt(**MEGATRON_GEMMA, qk_layernorm=True)
    expected, skip = source.logits(), ["*vision_tower.*", "*multi_modal_projector.*"]
    sync_once(source, model, skip=skip)
    assert_close(logits_of(model), expected)
    with shared_folder() as folder:
        model.save_pretrained(folder)  # only rank 0 writes
        dist.barrier()
        source.with_gpt(1, **MEGATRON_GEMMA, qk_layernorm=True)
        import_weights(source.model, source.groups, folder, skip=skip)
    assert_close(source.logits(), expected)
    assert "language_model.model.norm.weight" in checkpoint_of(source, config=config)


@on_ranks
def test_every_expert_of_an_mtp_layer_is_exported_and_imported():
    """transformers has no MTP layers, so the names are those of DeepSeek-V3's published index."""
    options = MEGATRON_DEEPSEEK | {"mtp_num_layers": 1}
    source, other = (Grid(pp=2, ep=2).with_gpt(seed, **options) for seed in (0, 1))
    weights = export_weights(
        source.model, source.groups, config=tiny_config("deepseek_v3", **DEEPSEEK)
    )
    exported = dict(weights)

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
    with shared_folder() as folder:
        weights.save(folder)
        import_weights(other.model, other.groups, folder)
    assert_same_bits(checkpoint_of(other, config=tiny_config("deepseek_v3", **DEEPSEEK)), exported)


@needs_hybrid
@on_ranks
def test_a_hybrid_model_needs_a_config_and_layers_that_pair_up():
    source = Grid(tp=2).with_gpt(hybrid="*-*-", num_layers=4)
    assert "model.layers.1.mlp.up_proj.weight" in checkpoint_of(source, config=tiny_config("llama"))
    with pytest.raises(LayoutError, match=r"layers\.2\.mlp.*no Hugging Face name"):
        checkpoint_of(source.with_gpt(hybrid="*--*", num_layers=4), config=tiny_config("llama"))


@on_ranks
def test_an_unknown_model_type_is_refused_unless_a_family_describes_it():
    source = Grid(tp=2).with_gpt()
    model = transformers_model(tiny_config("smollm3", no_rope_layers=[1, 1]))
    with pytest.raises(LayoutError, match=r"'smollm3' is none of .*mixtral.*family=Family"):
        sync_once(source, model)
    sync_once(source, model, family=Family())
    assert_close(logits_of(model), source.logits())


@on_ranks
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


@on_ranks
def test_norms_that_store_their_scale_are_not_copied_into_a_gemma():
    source = Grid(tp=2).with_gpt(tied=True)
    config = tiny_config("gemma", **GEMMA)
    for family in (None, Family()):
        with pytest.raises(LayoutError, match="stores its scale minus one"):
            sync_once(source, transformers_model(config), family=family)
    with pytest.raises(LayoutError, match="stores its scale minus one"):
        checkpoint_of(source, config=config)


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

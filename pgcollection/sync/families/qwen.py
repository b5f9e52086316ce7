"""Qwen2 and Qwen3, with their mixtures of experts and their vision models, and OLMoE."""

from pgcollection.sync.families.llama import DENSE, MLP
from pgcollection.sync.model_type import always, layer, names, reads

QK_NORMS = layer(
    {
        "self_attn.q_norm.weight": "self_attention.q_layernorm.weight",
        "self_attn.k_norm.weight": "self_attention.k_layernorm.weight",
    }
)
_FC1 = "mlp.experts.*.linear_fc1.weight"
STACKED_EXPERTS = layer(
    {
        "mlp.experts.gate_up_proj": [f"{_FC1}:gate", f"{_FC1}:up"],
        "mlp.experts.down_proj": "mlp.experts.*.linear_fc2.weight",
    }
)
EXPERTS = (
    MLP.under("mlp.experts.*.", "mlp.experts.*.").in_layers()
    | STACKED_EXPERTS
    | layer({"mlp.gate.weight": "mlp.router.weight"})
)
SHARED_EXPERT = (
    MLP.under("mlp.shared_expert.", "mlp.shared_experts.").in_layers()
    | layer({"mlp.shared_expert_gate.weight": "mlp.shared_experts.gate_weight"})
    | reads("shared_expert_intermediate_size")
    | always(shared_expert_gate=True)
)
MIXTURE = EXPERTS | reads("num_experts num_experts_per_tok moe_intermediate_size")

_WINDOW = reads("sliding_window", use_sliding_window=False)
_WINDOW_BY_LAYER = _WINDOW | reads("layer_types", sliding_window=4096, max_window_layers=28)
_MOE = MIXTURE | _WINDOW | reads("mlp_only_layers", norm_topk_prob=False)
QWEN2 = DENSE | _WINDOW_BY_LAYER | always(qkv_bias=True, o_proj_bias=False)
QWEN3 = DENSE | QK_NORMS | reads("attention_bias") | always(use_qk_norm=True)
_QWEN2_VL = QWEN2 | reads(rope_theta=1e6, rms_norm_eps=1e-5, max_window_layers=80)
_OLMOE = reads("num_experts num_experts_per_tok clip_qkv", norm_topk_prob=False, rms_norm_eps=1e-5)

FAMILIES = {
    "qwen2": QWEN2,
    "qwen2_moe": DENSE | _MOE | SHARED_EXPERT | reads("layer_types", qkv_bias=True),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": QWEN3 | _WINDOW_BY_LAYER | reads(head_dim=128),
    "qwen3_moe": QWEN3 | _MOE,
    "qwen3_vl_text": QWEN3 | reads(head_dim=128, rope_theta=5e5),
    "qwen3_vl_moe_text": QWEN3 | MIXTURE | reads("mlp_only_layers", rope_theta=5e5),
    "olmoe": QWEN3 | EXPERTS | _OLMOE,
}

_BIASES = names({"model.norm.bias": "decoder.final_layernorm.bias"}) | layer(
    {
        "input_layernorm.bias": "input_layernorm.bias",
        "post_attention_layernorm.bias": "pre_mlp_layernorm.bias",
        "self_attn.q_norm.bias": "self_attention.q_layernorm.bias",
        "self_attn.k_norm.bias": "self_attention.k_layernorm.bias",
        "mlp.gate.bias": "mlp.router.bias",
        "mlp.gate.e_score_correction_bias": "mlp.router.expert_bias",
    }
)
#: The names that a `Family` adds to when no config names a built-in one.
DEFAULT = QWEN3 | EXPERTS | SHARED_EXPERT | _BIASES

"""Qwen2 and Qwen3, with their mixtures of experts. OLMoE has the names of Qwen3's."""

from pgcollection.sync.families.llama import LLAMA
from pgcollection.sync.family import gated_mlp, in_layers, table

QK_NORMS = in_layers(
    {
        "self_attn.q_norm.weight": "self_attention.q_layernorm.weight",
        "self_attn.k_norm.weight": "self_attention.k_layernorm.weight",
    }
)
_FC1 = "mlp.experts.*.linear_fc1.weight"
STACKED_EXPERTS = in_layers(
    {
        "mlp.experts.gate_up_proj": [f"{_FC1}:gate", f"{_FC1}:up"],
        "mlp.experts.down_proj": "mlp.experts.*.linear_fc2.weight",
    }
)
EXPERTS = STACKED_EXPERTS | in_layers(
    {"mlp.gate.weight": "mlp.router.weight", **gated_mlp("mlp.experts.*", "mlp.experts.*")}
)
SHARED_EXPERT = in_layers(
    {
        **gated_mlp("mlp.shared_expert", "mlp.shared_experts"),
        "mlp.shared_expert_gate.weight": "mlp.shared_experts.gate_weight",
    }
)
QWEN2 = LLAMA
QWEN3 = LLAMA | QK_NORMS
QWEN3_MOE = QWEN3 | EXPERTS

FAMILIES = {
    "qwen2": QWEN2,
    "qwen2_moe": QWEN2 | EXPERTS | SHARED_EXPERT,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "olmoe": QWEN3_MOE,
}

_BIASES = table({"model.norm.bias": "decoder.final_layernorm.bias"}) | in_layers(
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
DEFAULT = QWEN3_MOE | SHARED_EXPERT | _BIASES

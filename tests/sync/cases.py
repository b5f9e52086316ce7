"""A tiny model of each family, in the terms of transformers and in those of Megatron."""

from functools import partial

import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu

from tests.sync.families import (
    QWEN_EXPERTS,
)
from tests.sync.layers import (
    DELTA_NET,
    DELTA_NET_SIZES,
    add_kv_norms,
    as_gemma,
    as_glm4,
    norm_over_heads,
)
from tests.sync.ranks import (
    EXPERTS,
)

ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
UNSCALED_QUERIES = {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": 64}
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
    "layernorm_zero_centered_gamma": True,
    "adapt": as_gemma,
}
GATED = {**FULL_ATTENTION, "rope_parameters": ROPE | {"partial_rotary_factor": 1.0}}
MEGATRON_GATED = dict.fromkeys(
    ("attention_output_gate", "qk_layernorm", "layernorm_zero_centered_gamma"), True
)
LINEAR = GATED | DELTA_NET_SIZES | {"layer_types": ["linear_attention", "full_attention"]}
LINEAR_WITH_EXPERTS = LINEAR | QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}
MEGATRON_LINEAR = MEGATRON_GATED | DELTA_NET
MEGATRON_LINEAR_WITH_EXPERTS = MEGATRON_LINEAR | EXPERTS | SHARED | {"moe_shared_expert_gate": True}
WIDE_NORMS = EXPERTS | {"qk_layernorm": True, "adapt": norm_over_heads}
SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 4}
NEMOTRON_H = MAMBA | {
    "layers_block_type": ["mamba", "attention", "mlp", "moe"],
    "num_hidden_layers": 4,
    "head_dim": 4,
    "ssm_state_size": 6,
    "n_groups": 2,
    "n_routed_experts": 4,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "use_mamba_kernels": False,
    "time_step_min": 1e-9,
}
MEGATRON_NEMOTRON_H = {
    **MAMBA,
    **EXPERTS,
    **SHARED,
    **SIGMOID,
    "hybrid": "M*-E",
    "num_layers": 4,
    "mamba_state_dim": 6,
    "mamba_num_groups": 2,
    "gated_linear_unit": False,
    "activation_func": squared_relu,
    "layernorm_epsilon": 1e-5,
}

MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16}

#: Each model type with its config's options, a grid, and the options of the same model in Megatron.
CASES = {
    "llama": ({}, {"tp": 4}, {}),
    "mistral": ({"sliding_window": None}, {"pp": 2}, {}),
    "ministral3": ({"head_dim": 4, "rope_parameters": ROPE | UNSCALED_QUERIES}, {"tp": 2}, {}),
    "qwen2": (
        {"tie_word_embeddings": True},
        {"tp": 2, "pp": 2},
        {"add_qkv_bias": True, "tied": True},
    ),
    "qwen3": (
        {"head_dim": 8, "num_hidden_layers": 4},
        {"pp": 2, "vp": 2},
        {"qk_layernorm": True, "kv_channels": 8, "num_layers": 4},
    ),
    "qwen2_moe": (
        QWEN_EXPERTS | {"shared_expert_intermediate_size": 16},
        {"tp": 2, "ep": 2},
        EXPERTS | SHARED | {"add_qkv_bias": True, "moe_shared_expert_gate": True},
    ),
    "qwen3_moe": (
        QWEN_EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [0]},
        {"pp": 2, "ep": 2},
        EXPERTS
        | {"qk_layernorm": True, "num_layers": 3, "moe_layer_freq": [0, 1, 1]}
        | {"num_layers_in_first_pipeline_stage": 2},
    ),
    "mixtral": (MIXTRAL, {"ep": 2}, EXPERTS),
    "mixtral, HybridModel": (MIXTRAL, {"pp": 2}, EXPERTS | {"hybrid": "*E|*E", "num_layers": 4}),
    "deepseek_v3": (DEEPSEEK, {"tp": 2, "ep": 2}, MEGATRON_DEEPSEEK),
    "deepseek_v3, whole query": (
        DEEPSEEK | {"q_lora_rank": None},
        {"pp": 2},
        MEGATRON_DEEPSEEK | {"q_lora_rank": None, "qk_layernorm": False, "adapt": add_kv_norms},
    ),
    "deepseek_v2": (
        DEEPSEEK | {"n_shared_experts": 1, "topk_method": "greedy"},
        {"ep": 2},
        MEGATRON_DEEPSEEK
        | {"moe_router_score_function": "softmax", "moe_router_enable_expert_bias": False}
        | {"moe_router_pre_softmax": True},
    ),
    "glm4": (
        {"head_dim": 4, "rope_parameters": GATED["rope_parameters"]},
        {"tp": 2},
        {"add_qkv_bias": True, "rotary_interleaved": True, "adapt": as_glm4},
    ),
    "glm4_moe": (
        DEEPSEEK_EXPERTS
        | {"use_qk_norm": True, "attention_bias": True, "partial_rotary_factor": 1},
        {"ep": 2},
        SIGMOID_EXPERTS | {"qk_layernorm": True, "add_qkv_bias": True},
    ),
    "glm4_moe_lite": (DEEPSEEK, {"ep": 2}, MEGATRON_DEEPSEEK),
    # With square experts, whose shapes do not show a missing transposition.
    "gpt_oss": (
        FULL_ATTENTION | MIXTRAL | {"intermediate_size": 32},
        {"tp": 2, "ep": 2},
        EXPERTS
        | {"moe_ffn_hidden_size": 32, "add_bias_linear": True, "softmax_type": "learnable"}
        | {"activation_func": quick_gelu, "glu_linear_offset": 1, "activation_func_clamp_value": 7},
    ),
    "gemma": (GEMMA, {"tp": 2}, MEGATRON_GEMMA | {"adapt": partial(as_gemma, closing_norms=False)}),
    "gemma2": (
        GEMMA | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        {"pp": 2},
        MEGATRON_GEMMA,
    ),
    "gemma3_text": (GEMMA3, {"tp": 2}, MEGATRON_GEMMA | {"qk_layernorm": True}),
    "qwen3_5_text": (LINEAR, {"tp": 2}, MEGATRON_LINEAR),
    "qwen3_5_moe_text": (LINEAR_WITH_EXPERTS, {"ep": 2}, MEGATRON_LINEAR_WITH_EXPERTS),
    "qwen3_next": (LINEAR_WITH_EXPERTS, {"tp": 2, "ep": 2}, MEGATRON_LINEAR_WITH_EXPERTS),
    "minimax_m2": (MIXTRAL | {"head_dim": 4}, {"tp": 2, "ep": 2}, WIDE_NORMS | SIGMOID),
    "olmoe": (
        {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16},
        {"ep": 2},
        WIDE_NORMS | {"moe_router_pre_softmax": True},
    ),
    "ernie4_5": ({"head_dim": 4}, {"tp": 2}, {"rotary_interleaved": True}),
    "nemotron_h": (NEMOTRON_H, {"tp": 2, "ep": 2}, MEGATRON_NEMOTRON_H),
}

"""DeepSeek: latent attention, shared experts and multi-token prediction (MTP).

Kimi-K2 and GLM-4.7-Flash have the same tensors.
"""

from pgcollection.sync.families.llama import MLP, NORMS, OUTSIDE_LAYERS
from pgcollection.sync.families.qwen import EXPERTS
from pgcollection.sync.model_type import always, layer, names, reads

_LATENT_ATTENTION = names(
    {
        "q_proj.weight": "linear_q_proj.weight",
        "q_a_proj.weight": "linear_q_down_proj.weight",
        "q_a_layernorm.weight": "q_layernorm.weight",
        "q_b_proj.weight": "linear_q_up_proj.weight",
        "kv_a_proj_with_mqa.weight": "linear_kv_down_proj.weight",
        "kv_a_layernorm.weight": "kv_layernorm.weight",
        "kv_b_proj.weight": "linear_kv_up_proj.weight",
        "o_proj.weight": "linear_proj.weight",
    }
).under("self_attn.", "self_attention.")
# Checkpoints number the MTP layers on from the last decoder layer, so the rows do too.
MTP = layer(
    {
        "enorm.weight": "enorm.weight",
        "hnorm.weight": "hnorm.weight",
        "eh_proj.weight": "eh_proj.weight",
        "shared_head.norm.weight": "final_layernorm.weight",
    }
)
SIGMOID = always(scoring_func="sigmoid", e_score_correction_bias=True)
ROUTER = reads(
    "n_routed_experts num_experts_per_tok moe_intermediate_size norm_topk_prob "
    "routed_scaling_factor n_group topk_group"
)
SHARED_EXPERTS = MLP.under("mlp.shared_experts.", "mlp.shared_experts.").in_layers()
_ROUTER_BIAS = layer({"mlp.gate.e_score_correction_bias": "mlp.router.expert_bias"})
MIXTURE = EXPERTS | SHARED_EXPERTS | ROUTER | _ROUTER_BIAS | reads(n_shared_experts=1)

_LAYERS = (NORMS | _LATENT_ATTENTION | MLP.under("mlp.", "mlp.")).in_layers() | MIXTURE | MTP
_LATENT = (
    OUTSIDE_LAYERS
    | _LAYERS
    | reads("q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim")
    | reads("first_k_dense_replace", rope_interleave=True)
    | always(kv_a_layernorm=True)
)
_V2 = reads(norm_topk_prob=False, n_shared_experts=2) | always(rope_interleave=True)
_V3 = reads("num_nextn_predict_layers", first_k_dense_replace=3, routed_scaling_factor=2.5)
_V3 |= _LATENT | SIGMOID | reads(n_group=8, topk_group=4)
_GLM = reads("mlp_layer_types", first_k_dense_replace=1, routed_scaling_factor=1.8)

FAMILIES = {
    "deepseek_v2": _LATENT | _V2,
    "deepseek_v3": _V3,
    "kimi_k2": _V3,
    "glm4_moe_lite": _LATENT | SIGMOID | _GLM | reads(rms_norm_eps=1e-5),
}

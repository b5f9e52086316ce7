"""DeepSeek-V3: latent attention, shared experts and multi-token prediction (MTP).

DeepSeek-V2, Kimi-K2 and GLM-4.7-Flash have the same tensors.
"""

from pgcollection.sync.families.llama import NORMS, OUTSIDE_LAYERS
from pgcollection.sync.families.qwen import EXPERTS
from pgcollection.sync.family import gated_mlp, in_layers

_LATENT_ATTENTION = {
    "self_attn.q_proj.weight": "self_attention.linear_q_proj.weight",
    "self_attn.q_a_proj.weight": "self_attention.linear_q_down_proj.weight",
    "self_attn.q_a_layernorm.weight": "self_attention.q_layernorm.weight",
    "self_attn.q_b_proj.weight": "self_attention.linear_q_up_proj.weight",
    "self_attn.kv_a_proj_with_mqa.weight": "self_attention.linear_kv_down_proj.weight",
    "self_attn.kv_a_layernorm.weight": "self_attention.kv_layernorm.weight",
    "self_attn.kv_b_proj.weight": "self_attention.linear_kv_up_proj.weight",
    "self_attn.o_proj.weight": "self_attention.linear_proj.weight",
}
MIXTURE = EXPERTS | in_layers(
    {
        "mlp.gate.e_score_correction_bias": "mlp.router.expert_bias",
        **gated_mlp("mlp.shared_experts", "mlp.shared_experts"),
    }
)
# Checkpoints number the MTP layers on from the last decoder layer, so the tables do too.
MTP = in_layers(
    {
        "enorm.weight": "enorm.weight",
        "hnorm.weight": "hnorm.weight",
        "eh_proj.weight": "eh_proj.weight",
        "shared_head.norm.weight": "final_layernorm.weight",
    }
)
_DENSE = OUTSIDE_LAYERS | in_layers({**NORMS, **_LATENT_ATTENTION, **gated_mlp("mlp", "mlp")})

FAMILIES = dict.fromkeys(
    ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"), _DENSE | MIXTURE | MTP
)

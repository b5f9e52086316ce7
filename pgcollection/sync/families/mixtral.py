"""Mixtral and MiniMax-M2. Their checkpoints have names of their own, their live modules Qwen's."""

from pgcollection.sync.families.deepseek_v3 import SIGMOID
from pgcollection.sync.families.llama import WITHOUT_MLP
from pgcollection.sync.families.qwen import EXPERTS, QK_NORMS
from pgcollection.sync.model_type import always, layer, reads

_EXPERTS = {
    "block_sparse_moe.gate.weight": "mlp.router.weight",
    "block_sparse_moe.experts.*.w1.weight": "mlp.experts.*.linear_fc1.weight:gate",
    "block_sparse_moe.experts.*.w3.weight": "mlp.experts.*.linear_fc1.weight:up",
    "block_sparse_moe.experts.*.w2.weight": "mlp.experts.*.linear_fc2.weight",
}
_ROUTER_BIAS = {
    "block_sparse_moe.e_score_correction_bias": "mlp.router.expert_bias",
    "mlp.e_score_correction_bias": "mlp.router.expert_bias",
}
_MIXTRAL = WITHOUT_MLP | layer(_EXPERTS) | EXPERTS | reads("num_local_experts num_experts_per_tok")
_MINIMAX = _MIXTRAL | layer(_ROUTER_BIAS) | SIGMOID | QK_NORMS | always(use_qk_norm=True)

FAMILIES = {
    "mixtral": _MIXTRAL | reads("sliding_window", rope_theta=1e6, rms_norm_eps=1e-5),
    "minimax_m2": _MINIMAX | reads("partial_rotary_factor", head_dim=128, rope_theta=5e6),
}

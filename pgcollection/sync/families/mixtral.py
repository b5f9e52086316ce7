"""Mixtral and MiniMax-M2. Their checkpoints have names of their own, their live modules Qwen's."""

from pgcollection.sync.families.llama import ATTENTION, NORMS, OUTSIDE_LAYERS
from pgcollection.sync.families.qwen import EXPERTS, QK_NORMS
from pgcollection.sync.family import in_layers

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
_MIXTRAL = OUTSIDE_LAYERS | in_layers({**NORMS, **ATTENTION, **_EXPERTS}) | EXPERTS

FAMILIES = {"mixtral": _MIXTRAL, "minimax_m2": _MIXTRAL | QK_NORMS | in_layers(_ROUTER_BIAS)}

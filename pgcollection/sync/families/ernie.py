"""ERNIE-4.5, dense and with experts. Its router's bias is a matrix of one row."""

from pgcollection.sync.families.llama import LLAMA
from pgcollection.sync.families.qwen import EXPERTS
from pgcollection.sync.family import Form, gated_mlp, in_layers, stored

_BIAS = stored(Form.UNSQUEEZED, "mlp.router.expert_bias")
_MIXTURE = {
    "mlp.moe_statics.e_score_correction_bias": _BIAS,
    "mlp.gate.moe_statics.e_score_correction_bias": _BIAS,
    **gated_mlp("mlp.shared_experts", "mlp.shared_experts"),
}

FAMILIES = {"ernie4_5": LLAMA, "ernie4_5_moe": LLAMA | EXPERTS | in_layers(_MIXTURE)}

"""ERNIE-4.5, dense and with experts. Its router's bias is a matrix of one row."""

from pgcollection.sync.families.deepseek_v3 import SHARED_EXPERTS
from pgcollection.sync.families.llama import DENSE
from pgcollection.sync.families.qwen import EXPERTS
from pgcollection.sync.model_type import Row, always, layer, reads

_ERNIE = DENSE | reads("use_bias", rope_theta=5e5, rms_norm_eps=1e-5, tie_word_embeddings=True)
_ERNIE |= always(rope_interleave=True)
_BIAS = Row(["mlp.router.expert_bias"], unsqueezed=True)
_ROUTER = (
    layer(
        {f"{module}.moe_statics.e_score_correction_bias": _BIAS for module in ("mlp", "mlp.gate")}
    )
    | reads("moe_num_experts moe_k moe_intermediate_size")
    | reads(moe_layer_start_index=1, moe_num_shared_experts=2)
)

FAMILIES = {
    "ernie4_5": _ERNIE | reads(head_dim=128),
    "ernie4_5_moe": _ERNIE | EXPERTS | SHARED_EXPERTS | _ROUTER,
}

"""Qwen3-Next and Qwen3.5: gated attention, GatedDeltaNet, and zero-centred norms.

The norm inside GatedDeltaNet is zero-centred in Megatron alone.
"""

from pgcollection.sync.families.qwen import MIXTURE, QWEN3, SHARED_EXPERT
from pgcollection.sync.model_type import ModelType, Names, Row, always, linears, names, reads

_Q, _GATE, _K, _V = (f"self_attention.linear_qkv:{part}" for part in ("q", "output_gate", "k", "v"))
_GATED = linears({"self_attn.q_proj": [_Q, _GATE], "self_attn.qkv_proj": [_Q, _GATE, _K, _V]})
_DELTA_NET = names(
    {name: name for name in ("conv1d.weight", "dt_bias", "A_log", "out_proj.weight")}
)
_DELTA_NET |= names({"norm.weight": Row(["out_norm.weight"], plus_one=True)})
_MTP = {
    "mtp.fc.weight": "mtp.layers.0.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "mtp.layers.0.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "mtp.layers.0.hnorm.weight",
    "mtp.norm.weight": "mtp.layers.0.final_layernorm.weight",
}
_SETTINGS = (
    reads("layer_types", head_dim=256, partial_rotary_factor=0.25, full_attention_interval=4)
    | reads("linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim")
    | reads("linear_num_key_heads linear_num_value_heads")
    | always(attn_output_gate=True)
)

_QKV = ["in_proj.weight:query", "in_proj.weight:key", "in_proj.weight:value"]
_Z, _BETA, _ALPHA = "in_proj.weight:z", "in_proj.weight:beta", "in_proj.weight:alpha"
_GROUPED_BY_KEY_HEAD = {
    "in_proj_qkvz.weight": Row([*_QKV, _Z], by_head=True),
    "in_proj_ba.weight": Row([_BETA, _ALPHA], by_head=True),
}
_APART: Names = {
    "in_proj_qkv.weight": _QKV,
    "in_proj_z.weight": _Z,
    "in_proj_b.weight": _BETA,
    "in_proj_a.weight": _ALPHA,
}


def _family(base: ModelType, projections: Names) -> ModelType:
    delta_net = (_DELTA_NET | names(projections)).under("linear_attn.", "self_attention.")
    decoder = base | (_GATED | delta_net).in_layers()
    mtp_layers = {}
    for name, row in decoder.rows.items():
        if name.startswith("model.layers."):
            weights = [weight.replace("decoder.", "mtp.", 1) for weight in row.weights]
            mtp_layers[name.replace("model.", "mtp.", 1)] = row._replace(weights=weights)
    return (decoder | names(mtp_layers) | names(_MTP) | _SETTINGS).zero_centered()


_MOE = QWEN3 | MIXTURE | SHARED_EXPERT
FAMILIES = {
    "qwen3_next": _family(_MOE | reads("norm_topk_prob mlp_only_layers"), _GROUPED_BY_KEY_HEAD),
    "qwen3_5_text": _family(QWEN3, _APART),
    "qwen3_5_moe_text": _family(_MOE, _APART),
}

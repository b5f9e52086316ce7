"""Qwen3-Next and Qwen3.5: gated attention, GatedDeltaNet, and zero-centred norms.

The norm inside GatedDeltaNet is zero-centred in Megatron alone.
"""

from pgcollection.sync.families.llama import LLAMA
from pgcollection.sync.families.qwen import EXPERTS, QK_NORMS, SHARED_EXPERT
from pgcollection.sync.family import (
    Form,
    Names,
    Row,
    Table,
    in_layers,
    linears,
    stored,
    table,
    zero_centered,
)

_Q, _GATE, _K, _V = (f"self_attention.linear_qkv:{part}" for part in ("q", "output_gate", "k", "v"))
_GATED = linears({"self_attn.q_proj": [_Q, _GATE], "self_attn.qkv_proj": [_Q, _GATE, _K, _V]})
_DELTA_NET: Names = {
    "conv1d.weight": "conv1d.weight",
    "dt_bias": "dt_bias",
    "A_log": "A_log",
    "norm.weight": stored(Form.PLUS_ONE, "out_norm.weight"),
    "out_proj.weight": "out_proj.weight",
}
_MTP = {
    "mtp.fc.weight": "mtp.layers.0.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "mtp.layers.0.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "mtp.layers.0.hnorm.weight",
    "mtp.norm.weight": "mtp.layers.0.final_layernorm.weight",
}


def _in_proj(*sections: str) -> list[str]:
    return [f"in_proj.weight:{section}" for section in sections]


_GROUPED_BY_KEY_HEAD: Names = {
    "in_proj_qkvz.weight": stored(Form.BY_HEAD, *_in_proj("query", "key", "value", "z")),
    "in_proj_ba.weight": stored(Form.BY_HEAD, *_in_proj("beta", "alpha")),
}
_APART: Names = {
    "in_proj_qkv.weight": _in_proj("query", "key", "value"),
    "in_proj_z.weight": _in_proj("z"),
    "in_proj_b.weight": _in_proj("beta"),
    "in_proj_a.weight": _in_proj("alpha"),
}


def _family(projections: Names, mlp: Table) -> Table:
    delta_net = table({**_DELTA_NET, **projections}, "linear_attn.", "self_attention.")
    rows = LLAMA | QK_NORMS | in_layers(_GATED | delta_net) | mlp
    for name, row in list(rows.items()):
        if name.startswith("model.layers."):
            weights = tuple(weight.replace("decoder.", "mtp.", 1) for weight in row.weights)
            rows[name.replace("model.", "mtp.", 1)] = Row(weights, row.forms)
    return zero_centered(rows | table(_MTP))


FAMILIES = {
    "qwen3_next": _family(_GROUPED_BY_KEY_HEAD, EXPERTS | SHARED_EXPERT),
    "qwen3_5_text": _family(_APART, {}),
    "qwen3_5_moe_text": _family(_APART, EXPERTS | SHARED_EXPERT),
}

"""MiMo: Qwen2 with multi-token prediction, whose projection takes the hidden state first."""

from pgcollection.sync.families.llama import LAYER, LLAMA
from pgcollection.sync.family import Form, Names, stored, table

_MTP: Names = {
    "token_layernorm.weight": "enorm.weight",
    "hidden_layernorm.weight": "hnorm.weight",
    "input_proj.weight": stored(Form.SWAPPED_HALVES, "eh_proj.weight"),
    "final_layernorm.weight": "final_layernorm.weight",
}

FAMILIES = {"mimo": LLAMA | table({**LAYER, **_MTP}, "model.mtp_layers.*.", "mtp.layers.*.")}

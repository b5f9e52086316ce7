"""MiMo: Qwen2 with multi-token prediction, whose projection takes the hidden state first."""

from pgcollection.sync.families.llama import LAYER
from pgcollection.sync.families.qwen import QWEN2
from pgcollection.sync.model_type import Row, names, reads

_MTP = names(
    {
        "token_layernorm.weight": "enorm.weight",
        "hidden_layernorm.weight": "hnorm.weight",
        "input_proj.weight": Row(["eh_proj.weight"], swapped_halves=True),
        "final_layernorm.weight": "final_layernorm.weight",
    }
) | reads("num_nextn_predict_layers")

FAMILIES = {"mimo": QWEN2 | (LAYER | _MTP).under("model.mtp_layers.*.", "mtp.layers.*.")}

"""GLM-4, whose blocks each end in a norm, and GLM-4.5 with DeepSeek-V3's experts and MTP layers.

Stock Megatron has no place for the closing norms. They are where slime's Megatron keeps them.
"""

from pgcollection.sync.families.deepseek_v3 import MIXTURE, MTP
from pgcollection.sync.families.llama import LLAMA
from pgcollection.sync.families.qwen import QK_NORMS
from pgcollection.sync.family import in_layers

_CLOSING_NORMS = in_layers(
    {
        "post_self_attn_layernorm.weight": "post_self_attn_layernorm.weight",
        "post_mlp_layernorm.weight": "post_mlp_layernorm.weight",
    }
)
_FUSED_MLP = {name: row for name, row in LLAMA.items() if ".gate_up_proj." in name}
_DENSE = _FUSED_MLP | LLAMA | _CLOSING_NORMS  # its checkpoints have the fused name
_MOE = LLAMA | QK_NORMS | MIXTURE | MTP

FAMILIES = {"glm4": _DENSE, "glm4v_text": _DENSE, "glm4_moe": _MOE, "glm4v_moe_text": _MOE}

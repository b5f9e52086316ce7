"""Gemma. Its norms store their scale minus one, and from Gemma 2 on each block ends in a norm.

Megatron has no place for the closing norms. Megatron-Bridge keeps them in the blocks' last linears,
and so does this table.
"""

from pgcollection.sync.families.llama import LLAMA
from pgcollection.sync.families.qwen import QK_NORMS
from pgcollection.sync.family import in_layers, zero_centered

_FOUR_NORMS = in_layers(
    {
        "post_attention_layernorm.weight": "self_attention.linear_proj.post_layernorm.weight",
        "pre_feedforward_layernorm.weight": "pre_mlp_layernorm.weight",
        "post_feedforward_layernorm.weight": "mlp.linear_fc2.post_layernorm.weight",
    }
)

FAMILIES = {
    "gemma": zero_centered(LLAMA),
    "gemma2": zero_centered(LLAMA | _FOUR_NORMS),
    "gemma3_text": zero_centered(LLAMA | QK_NORMS | _FOUR_NORMS),
}

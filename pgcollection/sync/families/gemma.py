"""Gemma. Its norms store their scale minus one, and from Gemma 2 on each block ends in a norm.

Megatron has no place for the closing norms. They are where Megatron-Bridge keeps them.
"""

from pgcollection.sync.families.llama import DENSE
from pgcollection.sync.families.qwen import QK_NORMS
from pgcollection.sync.model_type import always, layer, reads

_FOUR_NORMS = always(closing_norms=True) | layer(
    {
        "post_attention_layernorm.weight": "self_attention.linear_proj.post_layernorm.weight",
        "pre_feedforward_layernorm.weight": "pre_mlp_layernorm.weight",
        "post_feedforward_layernorm.weight": "mlp.linear_fc2.post_layernorm.weight",
    }
)
_GEMMA = (
    DENSE.zero_centered()
    | reads("attention_bias", head_dim=256, tie_word_embeddings=True)
    | always(embedding_multiplier="sqrt(hidden_size)")
)
_LATER = (
    _GEMMA
    | _FOUR_NORMS.zero_centered()
    | reads("layer_types attn_logit_softcapping final_logit_softcapping", sliding_window=4096)
    | reads(query_pre_attn_scalar=256, num_attention_heads=8, num_key_value_heads=4)
    | reads(hidden_activation="gelu_pytorch_tanh")
)
_GEMMA2 = reads(sliding_window_pattern=2, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
_GEMMA3 = reads(sliding_window_pattern=6, rope_theta=1e6, rope_local_base_freq=1e4)

FAMILIES = {
    "gemma": _GEMMA | reads(hidden_act="gelu_pytorch_tanh"),
    "gemma2": _LATER | _GEMMA2,
    "gemma3_text": _LATER | _GEMMA3 | QK_NORMS.zero_centered() | always(use_qk_norm=True),
}

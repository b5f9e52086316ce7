"""GLM-4, whose blocks each end in a norm, and GLM-4.5 with DeepSeek-V3's experts and MTP layers.

Stock Megatron has no place for the closing norms. They are where slime's Megatron keeps them.
"""

from pgcollection.sync.families.deepseek_v3 import MIXTURE, MTP, SIGMOID
from pgcollection.sync.families.llama import DENSE, FUSED_MLP
from pgcollection.sync.families.qwen import QK_NORMS
from pgcollection.sync.model_type import always, layer, reads

_CLOSING_NORMS = ("post_self_attn_layernorm.weight", "post_mlp_layernorm.weight")
_GLM4 = FUSED_MLP.under("mlp.", "mlp.").in_layers() | DENSE  # its checkpoints have the fused name
_GLM4 |= layer({name: name for name in _CLOSING_NORMS})
_GLM4 |= always(closing_norms=True, rope_interleave=True)
_ATTENTION = reads("attention_bias", partial_rotary_factor=0.5) | always(o_proj_bias=False)
_MOE = DENSE | _ATTENTION | QK_NORMS | MIXTURE | SIGMOID | MTP
_MOE |= reads(first_k_dense_replace=1, rms_norm_eps=1e-5)

FAMILIES = {
    "glm4": _GLM4 | _ATTENTION | reads(head_dim=128, attention_bias=True, rms_norm_eps=1.5625e-7),
    "glm4v_text": _GLM4 | reads("partial_rotary_factor", rms_norm_eps=1e-5) | always(qkv_bias=True),
    "glm4_moe": _MOE | reads("use_qk_norm num_nextn_predict_layers"),
    "glm4v_moe_text": _MOE | reads(attention_bias=True),
}

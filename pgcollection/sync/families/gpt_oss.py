"""gpt-oss. One tensor holds all experts, as [input, output], with gate and up alternating."""

from pgcollection.sync.families.llama import WITHOUT_MLP
from pgcollection.sync.model_type import Row, always, layer, linears, reads

_FC1, _FC2 = "mlp.experts.*.linear_fc1", "mlp.experts.*.linear_fc2"
_NAMES = linears({"mlp.router": "mlp.router"}).in_layers() | layer(
    {
        "self_attn.sinks": "self_attention.core_attention.softmax_offset",
        "mlp.experts.gate_up_proj": Row([f"{_FC1}.weight"], transposed=True, interleaved=True),
        "mlp.experts.gate_up_proj_bias": Row([f"{_FC1}.bias"], interleaved=True),
        "mlp.experts.down_proj": Row([f"{_FC2}.weight"], transposed=True),
        "mlp.experts.down_proj_bias": f"{_FC2}.bias",
    }
)
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_SETTINGS = (
    reads("num_local_experts num_experts_per_tok layer_types", swiglu_limit=7.0, rms_norm_eps=1e-5)
    | reads(head_dim=64, attention_bias=True, sliding_window=128, sliding_window_pattern=2)
    | reads(rope_theta=150_000.0, rope_scaling=_YARN | {"truncate": False})
    | always(hidden_act="quick_gelu", glu_linear_offset=1, softmax_type="learnable", mlp_bias=True)
)

FAMILIES = {"gpt_oss": WITHOUT_MLP | _NAMES | _SETTINGS}

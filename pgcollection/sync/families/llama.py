"""Llama and Mistral, whose parts most other families build on."""

from pgcollection.sync.model_type import linears, names, reads

#: The keys that nearly every model type has.
COMMON = reads(
    "hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
    "intermediate_size hidden_act rms_norm_eps rope_theta rope_scaling"
)
OUTSIDE_LAYERS = COMMON | names(
    {
        "model.embed_tokens.weight": "embedding.word_embeddings.weight",
        "model.norm.weight": "decoder.final_layernorm.weight",
        "lm_head.weight": "output_layer.weight",
    }
)
NORMS = names(
    {
        "input_layernorm.weight": "input_layernorm.weight",
        "post_attention_layernorm.weight": "pre_mlp_layernorm.weight",
    }
)
_Q, _K, _V = "linear_qkv:q", "linear_qkv:k", "linear_qkv:v"
ATTENTION = linears(
    {"q_proj": _Q, "k_proj": _K, "v_proj": _V, "qkv_proj": [_Q, _K, _V], "o_proj": "linear_proj"}
)
_GATE, _UP = "linear_fc1:gate", "linear_fc1:up"
FUSED_MLP = linears({"gate_up_proj": [_GATE, _UP]})
MLP = linears({"gate_proj": _GATE, "up_proj": _UP, "down_proj": "linear_fc2"}) | FUSED_MLP

_BEFORE_MLP = NORMS | ATTENTION.under("self_attn.", "self_attention.")
LAYER = _BEFORE_MLP | MLP.under("mlp.", "mlp.")
WITHOUT_MLP = OUTSIDE_LAYERS | _BEFORE_MLP.in_layers()
DENSE = OUTSIDE_LAYERS | LAYER.in_layers()

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
FAMILIES = {
    "llama": DENSE | reads("attention_bias mlp_bias"),
    "mistral": DENSE | reads(sliding_window=4096, num_key_value_heads=8),
    "ministral3": DENSE
    | reads("sliding_window", head_dim=128, rms_norm_eps=1e-5, llama_4_scaling_beta=0.1)
    | reads(rope_theta=1e6, rope_scaling=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}),
}

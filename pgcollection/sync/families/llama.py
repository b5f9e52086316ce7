"""Llama and Mistral, whose rows most other families build on."""

from pgcollection.sync.family import gated_mlp, in_layers, linears, table

OUTSIDE_LAYERS = table(
    {
        "model.embed_tokens.weight": "embedding.word_embeddings.weight",
        "model.norm.weight": "decoder.final_layernorm.weight",
        "lm_head.weight": "output_layer.weight",
    }
)
NORMS = table(
    {
        "input_layernorm.weight": "input_layernorm.weight",
        "post_attention_layernorm.weight": "pre_mlp_layernorm.weight",
    }
)
ATTENTION = linears(
    {
        "self_attn.q_proj": "self_attention.linear_qkv:q",
        "self_attn.k_proj": "self_attention.linear_qkv:k",
        "self_attn.v_proj": "self_attention.linear_qkv:v",
        "self_attn.qkv_proj": [f"self_attention.linear_qkv:{part}" for part in "qkv"],
        "self_attn.o_proj": "self_attention.linear_proj",
    }
)
LAYER = NORMS | ATTENTION | gated_mlp("mlp", "mlp")
LLAMA = OUTSIDE_LAYERS | in_layers(LAYER)

FAMILIES = dict.fromkeys(("llama", "mistral", "ministral3"), LLAMA)

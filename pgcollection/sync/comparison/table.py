"""The settings that are compared, under their usual config keys, and Megatron's option for each."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

Settings = dict[str, Any]


class Setting(NamedTuple):
    option: str | None  # None if Megatron has none
    spellings: tuple[str, ...] = ()  # other config keys with the same value
    related: tuple[str, ...] = ()  # config keys from which the value follows


#: These show in the tensors, so they are compared only where the target's tensors are unknown.
SHAPES = {
    "hidden_size": Setting("hidden_size"),
    "num_hidden_layers": Setting("num_layers"),
    "head_dim": Setting("kv_channels"),
    "intermediate_size": Setting("ffn_hidden_size"),
    "q_lora_rank": Setting("q_lora_rank"),
    "kv_lora_rank": Setting("kv_lora_rank"),
    "num_experts": Setting(
        "num_moe_experts", ("num_local_experts", "n_routed_experts", "moe_num_experts")
    ),
    "moe_intermediate_size": Setting("moe_ffn_hidden_size"),
    "moe_latent_size": Setting("moe_latent_size"),
    "shared_expert_intermediate_size": Setting(
        "moe_shared_expert_intermediate_size",
        ("moe_shared_expert_intermediate_size",),
        ("n_shared_experts", "moe_num_shared_experts"),
    ),
    "mlp_layer_types": Setting(
        "moe_layer_freq",
        related=(
            "first_k_dense_replace",
            "mlp_only_layers",
            "decoder_sparse_step",
            "moe_layer_start_index",
            "moe_layer_end_index",
            "moe_layer_interval",
        ),
    ),
    "hybrid_override_pattern": Setting("hybrid_layer_pattern", related=("layers_block_type",)),
    "linear_conv_kernel_dim": Setting("linear_conv_kernel_dim"),
    "conv_kernel": Setting("MambaMixer's d_conv"),
    "qkv_bias": Setting("add_qkv_bias", ("attention_bias", "use_bias")),
    "o_proj_bias": Setting("add_bias_linear", ("attention_bias", "use_bias")),
    "mlp_bias": Setting("add_bias_linear", ("use_bias",)),
    "use_qk_norm": Setting("qk_layernorm"),
    "kv_a_layernorm": Setting("qk_layernorm"),
    "closing_norms": Setting("a layer spec with a norm after attention and after the MLP"),
    "attn_output_gate": Setting("attention_output_gate"),
    "shared_expert_gate": Setting("moe_shared_expert_gate"),
    "e_score_correction_bias": Setting("moe_router_enable_expert_bias"),
}

#: The tensors that a model may or may not have, each with a pattern for its names.
OPTIONAL_TENSORS = {
    "qkv_bias": r"\.linear_qkv\.bias",
    "o_proj_bias": r"\.linear_proj\.bias",
    "mlp_bias": r"\.linear_fc1\.bias",
    "use_qk_norm": r"\.q_(layer)?norm\.|\.linear_q_up_proj\.layer_norm_",
    "kv_a_layernorm": r"\.kv_layernorm\.|\.linear_kv_up_proj\.layer_norm_",
    "closing_norms": r"\.post_\w*norm\.",
    "shared_expert_gate": r"\.shared_experts\.gate_weight",
    "e_score_correction_bias": r"\.router\.expert_bias",
}

#: A model that lacks one of these has the plain value. One whose own code adds it can say so by
#: an attribute of that name on its TransformerConfig, as Megatron-Bridge's models do.
EXTRAS: Settings = {
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "use_bidirectional_attention": False,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "logit_scale": 1,
    "swiglu_alpha": 1.702,
    "llama_4_scaling_beta": 0,
}

SETTINGS = {
    **SHAPES,
    # Other heads may well give tensors of the same shapes.
    "num_attention_heads": Setting("num_attention_heads"),
    "num_key_value_heads": Setting("num_query_groups"),
    "qk_nope_head_dim": Setting("qk_head_dim"),
    "qk_rope_head_dim": Setting("qk_pos_emb_head_dim"),
    "v_head_dim": Setting("v_head_dim"),
    "linear_key_head_dim": Setting("linear_key_head_dim"),
    "linear_value_head_dim": Setting("linear_value_head_dim"),
    "linear_num_key_heads": Setting("linear_num_key_heads"),
    "linear_num_value_heads": Setting("linear_num_value_heads"),
    "mamba_num_heads": Setting("mamba_num_heads"),
    "mamba_head_dim": Setting("mamba_head_dim"),
    "ssm_state_size": Setting("mamba_state_dim"),
    "n_groups": Setting("mamba_num_groups"),
    # Positions
    "position_embedding_type": Setting("the model's position_embedding_type"),
    "rope_theta": Setting("rotary_base"),
    "rope_local_base_freq": Setting(None),
    "partial_rotary_factor": Setting("rotary_percent", related=("rotary_dim",)),
    "rope_scaling": Setting(
        "rope_scaling and rope_scaling_factor for llama3; seq_len_interpolation_factor for linear; "
        "position_embedding_type='yarn' and the yarn_* attributes for yarn, or with latent "
        "attention rotary_scaling_factor, beta_fast, beta_slow, mscale and mscale_all_dim"
    ),
    "rope_interleave": Setting("rotary_interleaved, which latent attention implies"),
    "mrope_section": Setting("mrope_section"),
    "mrope_interleaved": Setting(None),
    "no_rope_layers": Setting("no_rope_freq, in which 1 marks a layer without"),
    # Activation and norms
    "hidden_act": Setting("activation_func", ("hidden_activation", "mlp_hidden_act")),
    "gated_linear_unit": Setting("gated_linear_unit"),
    "swiglu_limit": Setting("activation_func_clamp_value"),
    "glu_linear_offset": Setting("glu_linear_offset"),
    "activation_func_tanh_clamp_scale": Setting("activation_func_tanh_clamp_scale"),
    "normalization": Setting("normalization"),
    "rms_norm_eps": Setting(
        "layernorm_epsilon", ("layer_norm_epsilon", "layer_norm_eps", "norm_epsilon", "norm_eps")
    ),
    "attention_latent_norm_epsilon": Setting("attention_latent_norm_epsilon"),
    "apply_residual_connection_post_layernorm": Setting("apply_residual_connection_post_layernorm"),
    "embedding_multiplier": Setting("mup_embedding_mult, or an embedding class that scales"),
    "mup_output_mult": Setting("mup_output_mult"),
    # Attention
    "softmax_scale": Setting(
        "softmax_scale, or with latent attention mscale_all_dim",
        ("attention_multiplier",),
        ("query_pre_attn_scalar",),
    ),
    "softmax_type": Setting("softmax_type"),
    "attn_logit_softcapping": Setting("attn_logit_softcapping"),
    "qk_l2_norm": Setting("qk_l2_norm"),
    "index_topk": Setting("dsa_indexer_topk"),
    "sliding_window": Setting(
        "window_size=(sliding_window - 1, 0)", related=("use_sliding_window",)
    ),
    "layer_types": Setting(
        "window_attn_skip_freq, or linear_attention_freq",
        related=("max_window_layers", "sliding_window_pattern", "full_attention_interval"),
    ),
    # Routing
    "num_experts_per_tok": Setting("moe_router_topk", ("moe_k",)),
    "scoring_func": Setting("moe_router_score_function"),
    "norm_topk_prob": Setting("moe_router_pre_softmax, which is its opposite under softmax"),
    "routed_scaling_factor": Setting("moe_router_topk_scaling_factor"),
    "n_group": Setting("moe_router_num_groups", related=("topk_method",)),
    "topk_group": Setting("moe_router_group_topk"),
    "experts_that_score_a_group": Setting("moe_router_topk // moe_router_group_topk"),
    "moe_apply_probs_on_input": Setting("moe_apply_probs_on_input"),
    **dict.fromkeys(EXTRAS, Setting(None)),
}

#: What a Llama computes. A model type lists only where it departs from this.
PLAIN: Settings = {
    **EXTRAS,
    "qkv_bias": False,
    "o_proj_bias": False,
    "mlp_bias": False,
    "use_qk_norm": False,
    "attn_output_gate": False,
    "position_embedding_type": "rope",
    "rope_theta": 10_000.0,
    "partial_rotary_factor": 1.0,
    "rope_scaling": None,
    "rope_interleave": False,
    "mrope_interleaved": False,
    "no_rope_layers": None,
    "hidden_act": "silu",
    "gated_linear_unit": True,
    "swiglu_limit": None,
    "glu_linear_offset": 0.0,
    "activation_func_tanh_clamp_scale": None,
    "normalization": "RMSNorm",
    "rms_norm_eps": 1e-6,
    "apply_residual_connection_post_layernorm": False,
    "embedding_multiplier": 1.0,
    "mup_output_mult": 1.0,
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "qk_l2_norm": False,
    "sliding_window": None,
    "scoring_func": "softmax",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "moe_apply_probs_on_input": False,
}


def keys_of(name: str) -> tuple[str, ...]:
    """Every config key that bears on a setting."""
    return name, *SETTINGS[name].spellings, *SETTINGS[name].related


#: All that is read of a config.
CONFIG_KEYS = {"max_position_embeddings", *(key for name in SETTINGS for key in keys_of(name))}


def problems_of(allow_different: object) -> Iterator[str]:
    keys = [allow_different] if isinstance(allow_different, str) else allow_different
    if not isinstance(keys, list | tuple | set | frozenset):
        yield f"allow_different must be a list of config keys, not {allow_different!r}"
        return
    for key in keys:
        if not (isinstance(key, str) and named_by(key)):
            close = get_close_matches(str(key), CONFIG_KEYS, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            yield f"allow_different has {key!r}, which is no setting that is compared{hint}"


def named_by(keys: str | Iterable[str]) -> set[str]:
    """The settings that ``allow_different`` means."""
    given = {keys} if isinstance(keys, str) else set(keys)
    if "rope_parameters" in given:
        given |= {"rope_theta", "rope_local_base_freq", "partial_rotary_factor", "rope_scaling"}
    return {name for name in SETTINGS if given.intersection(keys_of(name))}

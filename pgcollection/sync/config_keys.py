"""The settings that change a model's output, under their usual config keys."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

from pgcollection.sync.family import as_tuple

Settings = dict[str, Any]
_POST_NORM_RESIDUAL = "apply_residual_connection_post_layernorm"


class Setting(NamedTuple):
    option: str | None  # what sets it in Megatron, if anything does
    plain: object = ...  # its value in a Llama, and in each model type that names no other
    spellings: str = ""  # other config keys with the same value
    related: str = ""  # config keys from which the value follows
    tensors: str = ""  # if it says whether some tensors exist, a pattern for their names


#: These show in the tensors, so they are compared only where the target's tensors are unknown.
SHAPES = {
    "hidden_size": Setting("hidden_size"),
    "num_hidden_layers": Setting("num_layers"),
    "head_dim": Setting("kv_channels"),
    "intermediate_size": Setting("ffn_hidden_size"),
    "q_lora_rank": Setting("q_lora_rank"),
    "kv_lora_rank": Setting("kv_lora_rank"),
    "num_experts": Setting(
        "num_moe_experts", spellings="num_local_experts n_routed_experts moe_num_experts"
    ),
    "moe_intermediate_size": Setting("moe_ffn_hidden_size"),
    "moe_latent_size": Setting("moe_latent_size"),
    "shared_expert_intermediate_size": Setting(
        "moe_shared_expert_intermediate_size",
        spellings="moe_shared_expert_intermediate_size",
        related="n_shared_experts moe_num_shared_experts",
    ),
    "mlp_layer_types": Setting(
        "moe_layer_freq",
        related="first_k_dense_replace mlp_only_layers decoder_sparse_step moe_layer_start_index "
        "moe_layer_end_index moe_layer_interval",
    ),
    "hybrid_override_pattern": Setting("hybrid_layer_pattern", related="layers_block_type"),
    "linear_conv_kernel_dim": Setting("linear_conv_kernel_dim"),
    "conv_kernel": Setting("MambaMixer's d_conv"),
    "qkv_bias": Setting("add_qkv_bias", False, "attention_bias use_bias", tensors=r"_qkv\.bias"),
    "o_proj_bias": Setting(
        "add_bias_linear", False, "attention_bias use_bias", tensors=r"\.linear_proj\.bias"
    ),
    "mlp_bias": Setting("add_bias_linear", False, "use_bias", tensors=r"\.linear_fc1\.bias"),
    "use_qk_norm": Setting("qk_layernorm", False, tensors=r"\.q_(layer)?norm\.|q_up_proj\.layer_"),
    "kv_a_layernorm": Setting("qk_layernorm", tensors=r"\.kv_layernorm\.|kv_up_proj\.layer_norm"),
    "closing_norms": Setting("a spec with a norm after each block", tensors=r"\.post_\w*norm"),
    "attn_output_gate": Setting("attention_output_gate", False),
    "shared_expert_gate": Setting("moe_shared_expert_gate", tensors=r"shared_experts\.gate_weight"),
    "e_score_correction_bias": Setting("moe_router_enable_expert_bias", tensors=r"\.expert_bias"),
}

#: A model whose own code adds one of these can say so by an attribute of that name on its
#: TransformerConfig, as Megatron-Bridge's models do.
EXTRAS = {
    "final_logit_softcapping": Setting(None, None),
    "clip_qkv": Setting(None, None),
    "use_bidirectional_attention": Setting(None, False),
    "residual_multiplier": Setting(None, 1),
    "logits_scaling": Setting(None, 1),
    "logit_scale": Setting(None, 1),
    "swiglu_alpha": Setting(None, 1.702),
    "llama_4_scaling_beta": Setting(None, 0),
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
    "position_embedding_type": Setting("the model's position_embedding_type", "rope"),
    "rope_theta": Setting("rotary_base", 10_000.0),
    "rope_local_base_freq": Setting(None),
    "partial_rotary_factor": Setting("rotary_percent", 1.0, related="rotary_dim"),
    "rope_scaling": Setting(
        "rope_scaling and rope_scaling_factor for llama3; seq_len_interpolation_factor for linear; "
        "position_embedding_type='yarn' and the yarn_* attributes for yarn, or with latent "
        "attention rotary_scaling_factor, beta_fast, beta_slow, mscale and mscale_all_dim",
        None,
    ),
    "rope_interleave": Setting("rotary_interleaved, which latent attention implies", False),
    "mrope_section": Setting("mrope_section"),
    "mrope_interleaved": Setting(None, False),
    "no_rope_layers": Setting("no_rope_freq, in which 1 marks a layer without", None),
    # Activation and norms
    "hidden_act": Setting("activation_func", "silu", "hidden_activation mlp_hidden_act"),
    "gated_linear_unit": Setting("gated_linear_unit", True),
    "swiglu_limit": Setting("activation_func_clamp_value", None),
    "glu_linear_offset": Setting("glu_linear_offset", 0.0),
    "activation_func_tanh_clamp_scale": Setting("activation_func_tanh_clamp_scale", None),
    "normalization": Setting("normalization", "RMSNorm"),
    "rms_norm_eps": Setting(
        "layernorm_epsilon", 1e-6, "layer_norm_epsilon layer_norm_eps norm_epsilon norm_eps"
    ),
    "attention_latent_norm_epsilon": Setting("attention_latent_norm_epsilon"),
    _POST_NORM_RESIDUAL: Setting(_POST_NORM_RESIDUAL, False),
    "embedding_multiplier": Setting("mup_embedding_mult, or an embedding class that scales", 1.0),
    "mup_output_mult": Setting("mup_output_mult", 1.0),
    # Attention
    "softmax_scale": Setting(
        "softmax_scale, or with latent attention mscale_all_dim",
        spellings="attention_multiplier",
        related="query_pre_attn_scalar",
    ),
    "softmax_type": Setting("softmax_type", "vanilla"),
    "attn_logit_softcapping": Setting("attn_logit_softcapping", None),
    "qk_l2_norm": Setting("qk_l2_norm", False),
    "index_topk": Setting("dsa_indexer_topk"),
    "sliding_window": Setting(
        "window_size=(sliding_window - 1, 0)", None, related="use_sliding_window"
    ),
    "layer_types": Setting(
        "window_attn_skip_freq, or linear_attention_freq",
        related="max_window_layers sliding_window_pattern full_attention_interval",
    ),
    # Routing
    "num_experts_per_tok": Setting("moe_router_topk", spellings="moe_k"),
    "scoring_func": Setting("moe_router_score_function", "softmax"),
    "norm_topk_prob": Setting("moe_router_pre_softmax, which is its opposite under softmax", True),
    "routed_scaling_factor": Setting("moe_router_topk_scaling_factor", 1.0),
    "n_group": Setting("moe_router_num_groups", 1, related="topk_method"),
    "topk_group": Setting("moe_router_group_topk", 1),
    "experts_that_score_a_group": Setting("moe_router_topk // moe_router_group_topk"),
    "moe_apply_probs_on_input": Setting("moe_apply_probs_on_input", False),
    **EXTRAS,
}
PLAIN: Settings = {name: row.plain for name, row in SETTINGS.items() if row.plain is not ...}
#: Every config key that bears on each setting.
KEYS = {name: f"{name} {row.spellings} {row.related}".split() for name, row in SETTINGS.items()}
#: All that is read of a config.
CONFIG_KEYS = {"max_position_embeddings"}.union(*KEYS.values())


def problems_of(allow_different: object) -> Iterator[str]:
    if not isinstance(allow_different, str | list | tuple | set | frozenset):
        yield f"allow_different must be a list of config keys, not {allow_different!r}"
        return
    for key in as_tuple(allow_different):
        if not named_by(str(key)):
            close = get_close_matches(str(key), CONFIG_KEYS, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            yield f"allow_different has {key!r}, which is no setting that is compared{hint}"


def named_by(keys: str | Iterable[str]) -> set[str]:
    """The settings that ``allow_different`` means."""
    given = set(as_tuple(keys))
    if "rope_parameters" in given:
        given |= {"rope_theta", "rope_local_base_freq", "partial_rotary_factor", "rope_scaling"}
    return {name for name in SETTINGS if given.intersection(KEYS[name])}

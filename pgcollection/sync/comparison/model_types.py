"""What a config does not say: which keys its model's code reads, and what it does without them."""

from dataclasses import dataclass, field

from pgcollection.sync.comparison.table import Settings


@dataclass(frozen=True)
class ModelType:
    keys: str = ""  # those that its code reads, separated by spaces
    defaults: Settings = field(default_factory=dict)  # where they are not `table.PLAIN`
    fixed: Settings = field(default_factory=dict)  # whatever the config says

    def reads(self, key: str) -> bool:
        return key in self.keys.split()

    def but(self, keys: str = "", fixed: Settings | None = None, **defaults: object) -> "ModelType":
        return ModelType(
            f"{self.keys} {keys}", self.defaults | defaults, self.fixed | (fixed or {})
        )


_SIZES = ModelType(
    "hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
    "intermediate_size"
)
_ROTARY = _SIZES.but("rms_norm_eps rope_theta rope_scaling")
#: The keys that nearly every model type has.
COMMON = _ROTARY.but("hidden_act")

_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096}
_WINDOW = "sliding_window use_sliding_window"
_QWEN_EXPERTS = "num_experts num_experts_per_tok moe_intermediate_size"
_QWEN_ROUTER = f"{_QWEN_EXPERTS} norm_topk_prob mlp_only_layers"
_QWEN_SHARED = {"shared_expert_gate": True}
_QWEN2 = COMMON.but(
    f"{_WINDOW} layer_types max_window_layers",
    {"qkv_bias": True, "o_proj_bias": False},
    use_sliding_window=False,
    sliding_window=4096,
    max_window_layers=28,
)
_QWEN2_VL = _QWEN2.but(rope_theta=1e6, rms_norm_eps=1e-5, max_window_layers=80)
_QWEN3 = COMMON.but("attention_bias", {"use_qk_norm": True})
_QWEN3_NEXT = _QWEN3.but(
    "partial_rotary_factor layer_types linear_conv_kernel_dim linear_key_head_dim "
    "linear_value_head_dim linear_num_key_heads linear_num_value_heads",
    {"attn_output_gate": True},
    head_dim=256,
    partial_rotary_factor=0.25,
    full_attention_interval=4,
)

_SIGMOID = {"scoring_func": "sigmoid", "e_score_correction_bias": True}
_GROUPS = (
    "n_routed_experts num_experts_per_tok moe_intermediate_size norm_topk_prob "
    "routed_scaling_factor n_group topk_group"
)
_LATENT = COMMON.but(
    f"{_GROUPS} n_shared_experts q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim "
    "v_head_dim rope_interleave",
    {"kv_a_layernorm": True},
    rope_interleave=True,
    n_shared_experts=1,
)
_DEEPSEEK_V3 = _LATENT.but(
    "first_k_dense_replace num_nextn_predict_layers",
    _SIGMOID,
    first_k_dense_replace=3,
    routed_scaling_factor=2.5,
    n_group=8,
    topk_group=4,
)
_GLM = COMMON.but(
    "attention_bias partial_rotary_factor", {"o_proj_bias": False}, partial_rotary_factor=0.5
)
_GLM4 = {"rope_interleave": True, "closing_norms": True}
_GLM4_MOE = _GLM.but(
    f"{_GROUPS} n_shared_experts first_k_dense_replace",
    _SIGMOID,
    first_k_dense_replace=1,
    n_shared_experts=1,
    rms_norm_eps=1e-5,
)
_MIXTRAL = COMMON.but("num_local_experts num_experts_per_tok")
_ERNIE = COMMON.but(
    "use_bias",
    {"rope_interleave": True},
    rope_theta=5e5,
    rms_norm_eps=1e-5,
    tie_word_embeddings=True,
)

_GEMMA = _ROTARY.but(
    "attention_bias",
    {"embedding_multiplier": "sqrt(hidden_size)"},
    hidden_act="gelu_pytorch_tanh",
    head_dim=256,
    tie_word_embeddings=True,
)
_GEMMA2 = _GEMMA.but(
    "hidden_activation query_pre_attn_scalar sliding_window layer_types attn_logit_softcapping "
    "final_logit_softcapping",
    {"closing_norms": True},
    query_pre_attn_scalar=256,
    sliding_window=4096,
    num_attention_heads=8,
    num_key_value_heads=4,
)

MODEL_TYPES = {
    "llama": COMMON.but("attention_bias mlp_bias"),
    "mistral": COMMON.but("sliding_window", sliding_window=4096, num_key_value_heads=8),
    "ministral3": COMMON.but(
        "sliding_window",
        head_dim=128,
        rms_norm_eps=1e-5,
        llama_4_scaling_beta=0.1,
        rope_theta=1e6,
        rope_scaling={**_YARN, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
        | {"original_max_position_embeddings": 16384},
    ),
    "mixtral": _MIXTRAL.but("sliding_window", rope_theta=1e6, rms_norm_eps=1e-5),
    "qwen2": _QWEN2,
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "mimo": _QWEN2.but("num_nextn_predict_layers"),
    "qwen2_moe": COMMON.but(
        f"{_WINDOW} layer_types qkv_bias {_QWEN_ROUTER} shared_expert_intermediate_size",
        _QWEN_SHARED,
        use_sliding_window=False,
        qkv_bias=True,
        norm_topk_prob=False,
    ),
    "qwen3": _QWEN3.but(_QWEN2.keys, None, head_dim=128, **_QWEN2.defaults),
    "qwen3_moe": _QWEN3.but(
        f"{_WINDOW} {_QWEN_ROUTER}", use_sliding_window=False, norm_topk_prob=False
    ),
    "qwen3_vl_text": _QWEN3.but(head_dim=128, rope_theta=5e5),
    "qwen3_vl_moe_text": _QWEN3.but(f"{_QWEN_EXPERTS} mlp_only_layers", rope_theta=5e5),
    "qwen3_next": _QWEN3_NEXT.but(f"{_QWEN_ROUTER} shared_expert_intermediate_size", _QWEN_SHARED),
    "qwen3_5_text": _QWEN3_NEXT,
    "qwen3_5_moe_text": _QWEN3_NEXT.but(
        f"{_QWEN_EXPERTS} shared_expert_intermediate_size", _QWEN_SHARED
    ),
    "deepseek_v2": _LATENT.but(
        "first_k_dense_replace", {"rope_interleave": True}, norm_topk_prob=False, n_shared_experts=2
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4": _GLM.but(fixed=_GLM4, head_dim=128, qkv_bias=True, rms_norm_eps=1.5625e-7),
    "glm4v_text": COMMON.but(
        "partial_rotary_factor", {**_GLM4, "qkv_bias": True}, rms_norm_eps=1e-5
    ),
    "glm4_moe": _GLM4_MOE.but("use_qk_norm num_nextn_predict_layers"),
    "glm4v_moe_text": _GLM4_MOE.but(qkv_bias=True),
    "glm4_moe_lite": _LATENT.but(
        "mlp_layer_types first_k_dense_replace",
        _SIGMOID,
        first_k_dense_replace=1,
        routed_scaling_factor=1.8,
        rms_norm_eps=1e-5,
    ),
    "minimax_m2": _MIXTRAL.but(
        "partial_rotary_factor", {**_SIGMOID, "use_qk_norm": True}, head_dim=128, rope_theta=5e6
    ),
    "olmoe": _QWEN3.but(
        "num_experts num_experts_per_tok norm_topk_prob clip_qkv",
        norm_topk_prob=False,
        rms_norm_eps=1e-5,
    ),
    "ernie4_5": _ERNIE.but(head_dim=128),
    "ernie4_5_moe": _ERNIE.but(
        "moe_num_experts moe_k moe_intermediate_size moe_num_shared_experts moe_layer_start_index",
        moe_layer_start_index=1,
        moe_num_shared_experts=2,
    ),
    "nemotron_h": _SIZES.but(
        f"{_GROUPS} moe_shared_expert_intermediate_size moe_latent_size hybrid_override_pattern "
        "mlp_hidden_act mlp_bias layer_norm_epsilon mamba_num_heads mamba_head_dim ssm_state_size "
        "n_groups conv_kernel",
        {**_SIGMOID, "position_embedding_type": "none", "gated_linear_unit": False},
        hidden_act="relu2",
        head_dim=128,
        rms_norm_eps=1e-5,
    ),
    "gpt_oss": _ROTARY.but(
        "num_local_experts num_experts_per_tok sliding_window layer_types attention_bias "
        "swiglu_limit",
        {
            "hidden_act": "quick_gelu",
            "glu_linear_offset": 1.0,
            "softmax_type": "learnable",
            "mlp_bias": True,
        },
        head_dim=64,
        qkv_bias=True,
        o_proj_bias=True,
        swiglu_limit=7.0,
        sliding_window=128,
        sliding_window_pattern=2,
        rope_theta=150_000.0,
        rope_scaling={**_YARN, "factor": 32.0, "truncate": False},
        rms_norm_eps=1e-5,
    ),
    "gemma": _GEMMA.but("hidden_act"),
    "gemma2": _GEMMA2.but(
        sliding_window_pattern=2, attn_logit_softcapping=50.0, final_logit_softcapping=30.0
    ),
    "gemma3_text": _GEMMA2.but(
        "rope_local_base_freq",
        {"use_qk_norm": True},
        sliding_window_pattern=6,
        rope_theta=1e6,
        rope_local_base_freq=1e4,
    ),
}


def model_type_of(fields: Settings, family: object) -> ModelType | None:
    """None for an unknown one, unless a family that is given by its name says which it is like."""
    own = fields.get("model_type")
    names = (own, f"{own}_text", family, f"{family}_text")
    return next((kind for name in names if (kind := MODEL_TYPES.get(str(name)))), None)

"""Read the settings of a language model's config, and write a Megatron model's into one."""

from collections.abc import Collection

from pgcollection.sync.comparison import rope
from pgcollection.sync.comparison.model_types import COMMON, ModelType
from pgcollection.sync.comparison.table import PLAIN, SETTINGS, Settings, keys_of

#: The letter of each kind of block in a hybrid model's pattern.
LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
LETTERS |= {"sliding_attention": "*", "mlp": "-", "dense": "-", "moe": "E", "sparse": "E"}

_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}
# For these, null switches a feature off. For any other key it stands for the default.
_NULLABLE = ("sliding_window", "q_lora_rank", "attn_logit_softcapping", "final_logit_softcapping")
# transformers refuses an integer for these.
_FLOATS = ("swiglu_limit", "routed_scaling_factor", "attn_logit_softcapping")


def settings_of(fields: Settings, kind: ModelType | None) -> Settings:
    """What a model with these flattened fields computes. Of an unknown kind, what they state."""
    stated = {key: value for key, value in fields.items() if value is not None or key in _NULLABLE}
    for name, setting in SETTINGS.items():
        spellings = [key for key in (name, *setting.spellings) if key in stated]
        preferred = [key for key in spellings if kind and kind.reads(key)]
        if spellings:
            stated[name] = stated[(preferred or spellings)[0]]
    values = PLAIN | kind.defaults | stated | kind.fixed if kind else stated
    _resolve_activation(values)
    _resolve_attention(values, kind)
    _resolve_rope(values)
    _resolve_window(values)
    _resolve_experts(values, kind)
    if kind:
        _resolve_layers(values, kind)
    return {name: values[name] for name in SETTINGS if name in values}


def completed(fields: Settings, kind: ModelType | None, model: Settings) -> Settings:
    """The fields, with the model's value of each setting that they leave open."""
    open_settings = [name for name in SETTINGS if fields.keys().isdisjoint(keys_of(name))]
    return described(fields, kind, model, open_settings)


def described(
    fields: Settings, kind: ModelType | None, model: Settings, names: Collection[str]
) -> Settings:
    """The fields with the model's value of these settings, as far as the kind has keys for them."""
    spelled = _spelled(model, kind or COMMON, fields)
    keys = [key for name in names for key in keys_of(name)]
    writable = [
        key for key in keys if key in spelled and (key in fields or (kind or COMMON).reads(key))
    ]
    return fields | {key: spelled[key] for key in writable}


def _resolve_activation(values: Settings) -> None:
    if activation := values.get("hidden_act"):
        if (values.get("model_type"), activation) == ("gemma", "gelu"):
            activation = "gelu_pytorch_tanh"  # a slip in the published configs
        values["hidden_act"] = _ACTIVATIONS.get(activation, activation)


def _resolve_attention(values: Settings, kind: ModelType | None) -> None:
    heads, hidden = values.get("num_attention_heads"), values.get("hidden_size")
    if not (kind and heads and hidden):
        return
    if values["embedding_multiplier"] == "sqrt(hidden_size)":
        values["embedding_multiplier"] = hidden**0.5
    values.setdefault("num_key_value_heads", heads)
    values.setdefault("head_dim", hidden // heads)
    values.setdefault("query_pre_attn_scalar", values["head_dim"])
    scale = values["query_pre_attn_scalar"] ** -0.5
    if values.get("kv_lora_rank"):
        values["use_qk_norm"] = bool(values.get("q_lora_rank"))  # that of the compressed query
        scale = (values["qk_nope_head_dim"] + values["qk_rope_head_dim"]) ** -0.5
        scaling = values["rope_scaling"] or {}
        scale *= rope.yarn_mscale(scaling.get("factor") or 1, scaling.get("mscale_all_dim")) ** 2
    values.setdefault("softmax_scale", scale)


def _resolve_rope(values: Settings) -> None:
    if values.get("rotary_dim") and values.get("head_dim"):
        values["partial_rotary_factor"] = values["rotary_dim"] / values["head_dim"]
    if "rope_theta" in values or "rope_scaling" in values:
        values.setdefault("position_embedding_type", "rope")
        longest = values.get("max_position_embeddings")
        values["rope_scaling"] = rope.plain_scaling(values.get("rope_scaling"), longest)
    if values.get("no_rope_layers") and all(values["no_rope_layers"]):
        values["no_rope_layers"] = None


def _resolve_window(values: Settings) -> None:
    window = values.get("sliding_window")
    if "sliding_window" in values and (
        not window
        or not values.get("use_sliding_window", True)
        or window >= values.get("max_position_embeddings", window + 1)
        or "sliding_attention" not in values.get("layer_types", ["sliding_attention"])
    ):
        values["sliding_window"] = None


def _resolve_experts(values: Settings, kind: ModelType | None) -> None:
    keeps_every_group = values.get("topk_group", 1) >= values.get("n_group", 1)
    if "n_group" in values and (keeps_every_group or values.get("topk_method") == "greedy"):
        values |= {"n_group": 1, "topk_group": 1}
    elif kind:
        values["experts_that_score_a_group"] = 2 if values["scoring_func"] == "sigmoid" else 1
    if kind is None or not values.get("num_experts"):
        values.pop("e_score_correction_bias", None)
        values.pop("shared_expert_gate", None)
        return
    if not kind.reads("moe_intermediate_size") and "intermediate_size" in values:
        values["moe_intermediate_size"] = values["intermediate_size"]
    shared = values.get("n_shared_experts", values.get("moe_num_shared_experts", 0))
    size = shared * values.get("moe_intermediate_size", 0)
    values.setdefault("shared_expert_intermediate_size", size)


def _resolve_layers(values: Settings, kind: ModelType) -> None:
    if kind.reads("hybrid_override_pattern"):  # which counts attention and MLP as a layer each
        values.pop("num_hidden_layers", None)
        if blocks := values.pop("layers_block_type", None) or values.pop("layer_types", None):
            values["hybrid_override_pattern"] = "".join(LETTERS[block] for block in blocks)
        return
    layers = range(values.get("num_hidden_layers", 0))
    values.setdefault("mlp_layer_types", [_mlp_type(values, layer) for layer in layers])
    types = values.get("layer_types") or [_layer_type(values, kind, layer) for layer in layers]
    if values["sliding_window"] is None:
        types = [name.replace("sliding", "full") for name in types]
    elif types and "sliding_attention" not in types:
        values["sliding_window"] = None
    values["layer_types"] = types


def _layer_type(values: Settings, kind: ModelType, layer: int) -> str:
    if (layer + 1) % values.get("full_attention_interval", 1):
        return "linear_attention"
    if period := values.get("sliding_window_pattern"):
        slides = (layer + 1) % period != 0
    else:
        slides = not kind.reads("max_window_layers") or layer >= values["max_window_layers"]
    return "sliding_attention" if slides else "full_attention"


def _mlp_type(values: Settings, layer: int) -> str:
    first = values.get("first_k_dense_replace") or values.get("moe_layer_start_index", 0)
    step = values.get("decoder_sparse_step") or values.get("moe_layer_interval", 1)
    last = values.get("moe_layer_end_index", -1) % values["num_hidden_layers"]
    in_turn = first <= layer <= last and (layer + 1) % step == 0
    is_sparse = values.get("num_experts") and layer not in values.get("mlp_only_layers", ())
    return "sparse" if in_turn and is_sparse else "dense"


def _spelled(model: Settings, kind: ModelType, fields: Settings) -> Settings:
    """The model's settings under every key that some config has for them."""
    spelled = dict(model)
    for name in SETTINGS:
        for key in SETTINGS[name].spellings if name in model else ():
            spelled.setdefault(key, model[name])
    if "softmax_scale" in model:
        spelled["query_pre_attn_scalar"] = round(model["softmax_scale"] ** -2)
    if "rope_theta" in model:
        spelled["rope_local_base_freq"] = model["rope_theta"]
    if "rope_scaling" in model:
        scaling = model["rope_scaling"] if rope.plain_scaling(model["rope_scaling"]) else {}
        others = {key: fields[key] for key in rope.WITH_SCALING if key in fields}
        others |= {key: model[key] for key in rope.WITH_SCALING if model.get(key)}
        spelled["rope_scaling"] = {"rope_type": "default", **scaling, **others}
    spelled["use_sliding_window"] = model.get("sliding_window") is not None
    spelled["max_window_layers"] = 0
    if kind.reads("layer_types") and not model.get("sliding_window"):
        spelled.pop("sliding_window", None)  # Gemma needs one even if no layer uses it
    spelled |= {key: float(spelled[key]) for key in _FLOATS if spelled.get(key)}
    if "partial_rotary_factor" in model and "head_dim" in model:
        spelled["rotary_dim"] = int(model["partial_rotary_factor"] * model["head_dim"])
    if "kv_lora_rank" in model:
        spelled["num_key_value_heads"] = model["num_attention_heads"]
    if kind.reads("hybrid_override_pattern") and "hybrid_override_pattern" in model:
        spelled["num_hidden_layers"] = len(model["hybrid_override_pattern"])
    dense = [n for n, name in enumerate(model.get("mlp_layer_types", ())) if name == "dense"]
    spelled |= {"first_k_dense_replace": len(dense), "moe_layer_start_index": len(dense)}
    spelled["mlp_only_layers"] = dense
    if size := model.get("moe_intermediate_size"):
        shared = model["shared_expert_intermediate_size"] // size
        spelled |= {"n_shared_experts": shared, "moe_num_shared_experts": shared}
        spelled.setdefault("intermediate_size", size)
    return spelled

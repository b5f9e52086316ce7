"""Read the settings of a language model's config, and write a Megatron model's into one."""

import math
from collections.abc import Iterable

from pgcollection.sync.config import WITH_SCALING
from pgcollection.sync.config_keys import KEYS, PLAIN, SETTINGS, Settings
from pgcollection.sync.families.llama import COMMON
from pgcollection.sync.model_type import ModelType

#: The letter of each kind of block in a hybrid model's pattern.
LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
LETTERS |= {"sliding_attention": "*", "mlp": "-", "dense": "-", "moe": "E", "sparse": "E"}

_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# For these, null switches a feature off. For any other key it stands for the default.
_NULLABLE = ("sliding_window", "q_lora_rank", "attn_logit_softcapping", "final_logit_softcapping")
# transformers refuses an integer for these.
_FLOATS = ("swiglu_limit", "routed_scaling_factor", "attn_logit_softcapping")


def settings_of(fields: Settings, kind: ModelType | None) -> Settings:
    """What a model with these flattened fields computes. Of an unknown kind, what they state."""
    known = kind or ModelType()
    stated = {key: value for key, value in fields.items() if value is not None or key in _NULLABLE}
    values = known.defaults | stated
    for name, setting in SETTINGS.items():
        spellings = [key for key in (name, *setting.spellings.split()) if key in values]
        read = [key for key in spellings if key in known.keys]
        if spellings:  # a type that has a spelling of its own ignores the usual one
            values[name] = values[read[-1] if read else spellings[0]]
    if kind:
        values = PLAIN | values | kind.fixed
        _derive_attention(values)
        _derive_experts(values, kind)
        _derive_layers(values, kind)
    _normalise(values)
    return {name: values[name] for name in SETTINGS if name in values}


def _derive_attention(values: Settings) -> None:
    heads, hidden = values.get("num_attention_heads"), values.get("hidden_size")
    if not (heads and hidden):
        return
    if values["embedding_multiplier"] == "sqrt(hidden_size)":
        values["embedding_multiplier"] = hidden**0.5
    values.setdefault("num_key_value_heads", heads)
    values.setdefault("head_dim", hidden // heads)
    scale = (values.get("query_pre_attn_scalar") or values["head_dim"]) ** -0.5
    if values.get("kv_lora_rank"):
        values["use_qk_norm"] = bool(values.get("q_lora_rank"))  # that of the compressed query
        scale = (values["qk_nope_head_dim"] + values["qk_rope_head_dim"]) ** -0.5
        scaling = values["rope_scaling"] or {}
        scale *= yarn_mscale(scaling.get("factor") or 1, scaling.get("mscale_all_dim")) ** 2
    values.setdefault("softmax_scale", scale)


def _derive_experts(values: Settings, kind: ModelType) -> None:
    if not values.get("num_experts"):
        values.pop("e_score_correction_bias", None)
        values.pop("shared_expert_gate", None)
        return
    values["experts_that_score_a_group"] = 2 if values["scoring_func"] == "sigmoid" else 1
    if "moe_intermediate_size" not in kind.keys and "intermediate_size" in values:
        values["moe_intermediate_size"] = values["intermediate_size"]
    shared = values.get("n_shared_experts", values.get("moe_num_shared_experts", 0))
    size = shared * values.get("moe_intermediate_size", 0)
    values.setdefault("shared_expert_intermediate_size", size)


def _derive_layers(values: Settings, kind: ModelType) -> None:
    if "hybrid_override_pattern" in kind.keys:  # which counts attention and MLP as a layer each
        values.pop("num_hidden_layers", None)
        if blocks := values.pop("layers_block_type", None) or values.pop("layer_types", None):
            values["hybrid_override_pattern"] = "".join(LETTERS[block] for block in blocks)
    elif layers := range(values.get("num_hidden_layers", 0)):
        values.setdefault("mlp_layer_types", [_mlp_type(values, layer) for layer in layers])
        values.setdefault("layer_types", [_layer_type(values, kind, layer) for layer in layers])


def _layer_type(values: Settings, kind: ModelType, layer: int) -> str:
    if (layer + 1) % values.get("full_attention_interval", 1):
        return "linear_attention"
    if period := values.get("sliding_window_pattern"):
        slides = (layer + 1) % period != 0
    else:
        slides = "max_window_layers" not in kind.keys or layer >= values["max_window_layers"]
    return "sliding_attention" if slides else "full_attention"


def _mlp_type(values: Settings, layer: int) -> str:
    first = values.get("first_k_dense_replace") or values.get("moe_layer_start_index", 0)
    step = values.get("decoder_sparse_step") or values.get("moe_layer_interval", 1)
    last = values.get("moe_layer_end_index", -1) % values["num_hidden_layers"]
    in_turn = first <= layer <= last and (layer + 1) % step == 0
    is_sparse = values.get("num_experts") and layer not in values.get("mlp_only_layers", ())
    return "sparse" if in_turn and is_sparse else "dense"


def _normalise(values: Settings) -> None:
    """One form for values that compute the same."""
    if activation := values.get("hidden_act"):
        if (values["model_type"], activation) == ("gemma", "gelu"):
            activation = "gelu_pytorch_tanh"  # a slip in the published configs
        values["hidden_act"] = _ACTIVATIONS.get(activation, activation)

    longest = values.get("max_position_embeddings")
    if values.get("rotary_dim") and values.get("head_dim"):
        values["partial_rotary_factor"] = values["rotary_dim"] / values["head_dim"]
    if "rope_theta" in values or "rope_scaling" in values:
        values.setdefault("position_embedding_type", "rope")
        values["rope_scaling"] = plain_scaling(values.get("rope_scaling"), longest)
    if all(values.get("no_rope_layers") or [False]):
        values["no_rope_layers"] = None

    if "sliding_window" in values and not _has_window(values):
        values["sliding_window"] = None
        if types := values.get("layer_types"):
            values["layer_types"] = [name.replace("sliding", "full") for name in types]

    keeps_every_group = values.get("topk_group", 1) >= values.get("n_group", 1)
    if "n_group" in values and (keeps_every_group or values.get("topk_method") == "greedy"):
        values |= {"n_group": 1, "topk_group": 1}
        values.pop("experts_that_score_a_group", None)


def _has_window(values: Settings) -> bool:
    window = values["sliding_window"]
    if not (window and values.get("use_sliding_window", True)):
        return False
    is_used = "sliding_attention" in values.get("layer_types", ["sliding_attention"])
    return is_used and window < values.get("max_position_embeddings", math.inf)


def plain_scaling(scaling: Settings | None, longest: int | None = None) -> Settings | None:
    """Two rotary scalings that compute the same are equal in this form. None is no scaling."""
    scaling = scaling or {}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind in ("default", "mrope") or (kind != "dynamic" and scaling.get("factor") == 1):
        return None
    plain: Settings = {"rope_type": kind, "factor": scaling.get("factor")}
    if kind in ("llama3", "yarn"):
        plain[_ORIGINAL_LENGTH] = scaling.get(_ORIGINAL_LENGTH, longest)
    if kind == "llama3":
        plain |= {key: scaling.get(key) for key in ("low_freq_factor", "high_freq_factor")}
    if kind == "yarn":
        factor = plain["factor"] = plain["factor"] or longest / plain[_ORIGINAL_LENGTH]
        mscales = scaling.get("mscale"), scaling.get("mscale_all_dim")
        numerator, denominator = mscales if all(mscales) else (1, 0)
        ratio = yarn_mscale(factor, numerator) / yarn_mscale(factor, denominator)
        plain["attention_factor"] = scaling.get("attention_factor") or ratio
        plain["beta_fast"] = scaling.get("beta_fast") or 32
        plain["beta_slow"] = scaling.get("beta_slow") or 1
        plain["truncate"] = scaling.get("truncate", True)
    return plain


def yarn_mscale(factor: float, mscale: float | None) -> float:
    return 1 + 0.1 * (mscale or 0) * math.log(max(factor, 1))


def described(
    fields: Settings, kind: ModelType | None, model: Settings, different: Iterable[str] = ()
) -> Settings:
    """The fields with the model's value of each setting that is different or that they leave open.

    A setting for which the kind has no key stays as it is.
    """
    names = set(different)
    if not fields["is_whole"]:
        names |= {name for name in SETTINGS if fields.keys().isdisjoint(KEYS[name])}
    kind = kind or COMMON
    keys = {key for name in names for key in KEYS[name]} & {*fields, *kind.keys}
    spelled = _spelled(model, kind, fields)
    return fields | {key: value for key, value in spelled.items() if key in keys}


def _spelled(model: Settings, kind: ModelType, fields: Settings) -> Settings:
    """The model's settings under every key that some config has for them."""
    spelled = dict(model)
    for name in filter(model.__contains__, SETTINGS):
        for key in SETTINGS[name].spellings.split():
            spelled.setdefault(key, model[name])
    spelled |= {key: float(spelled[key]) for key in _FLOATS if spelled.get(key)}
    if "rope_theta" in model:
        spelled["rope_local_base_freq"] = model["rope_theta"]
    if "rope_scaling" in model:
        scaling: Settings = {"rope_type": "default"}
        if "llama_4_scaling_beta" in kind.keys:  # its code needs these under any scaling
            length = (fields.get("rope_scaling") or {}).get(_ORIGINAL_LENGTH)
            scaling[_ORIGINAL_LENGTH] = length or model["max_position_embeddings"]
            scaling["llama_4_scaling_beta"] = 0.0
        if plain_scaling(model["rope_scaling"]):
            scaling |= model["rope_scaling"]
        scaling |= {key: fields[key] for key in WITH_SCALING if key in fields}
        scaling |= {key: model[key] for key in WITH_SCALING if model.get(key)}
        spelled["rope_scaling"] = scaling
    if "softmax_scale" in model:
        spelled["query_pre_attn_scalar"] = round(model["softmax_scale"] ** -2)
    spelled |= {"use_sliding_window": bool(model.get("sliding_window")), "max_window_layers": 0}
    if "layer_types" in kind.keys and not model.get("sliding_window"):
        spelled.pop("sliding_window", None)  # Gemma needs one even if no layer uses it
    if "kv_lora_rank" in model:
        spelled["num_key_value_heads"] = model["num_attention_heads"]
    elif "partial_rotary_factor" in model:
        spelled["rotary_dim"] = int(model["partial_rotary_factor"] * model["head_dim"])
    if "hybrid_override_pattern" in kind.keys & model.keys():
        spelled["num_hidden_layers"] = len(model["hybrid_override_pattern"])
    dense = [n for n, name in enumerate(model.get("mlp_layer_types", ())) if name == "dense"]
    spelled |= {"first_k_dense_replace": len(dense), "moe_layer_start_index": len(dense)}
    spelled["mlp_only_layers"] = dense
    if size := model.get("moe_intermediate_size"):
        shared = model["shared_expert_intermediate_size"] // size
        spelled |= {"n_shared_experts": shared, "moe_num_shared_experts": shared}
        spelled.setdefault("intermediate_size", size)
    return spelled

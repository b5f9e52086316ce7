"""Read a Megatron model's settings. Where its modules know better than its config, they count."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from pgcollection.compat.patches import Feature
from pgcollection.sync.comparison.hugging_face import yarn_mscale
from pgcollection.sync.config_keys import EXTRAS, PLAIN, SETTINGS, Settings
from pgcollection.sync.layout.modules import numbered_layer, saved_tensors

_HOOKS = Feature("The comparison of settings").needs("torch.nn:Module._forward_hooks")
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
}
_OF_EVERY_MODEL = (
    "hidden_size num_attention_heads attn_output_gate gated_linear_unit swiglu_limit "
    "glu_linear_offset activation_func_tanh_clamp_scale normalization rms_norm_eps softmax_type "
    "apply_residual_connection_post_layernorm attn_logit_softcapping qk_l2_norm"
)
# Megatron has no option for these.
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# Each is read once: a trainer that offloads may later unmap the memory of any tensor.
_frequencies = WeakIdKeyDictionary()


def read_settings(chunks: Sequence[Any]) -> str:
    """What this rank's chunks tell, as JSON. `differences.models_of` joins the ranks'."""
    model, config = chunks[0], chunks[0].config
    settings = _fields(config, *_OF_EVERY_MODEL.split(), *EXTRAS)
    settings |= _attention(config) | _experts(config) | _multipliers(model)
    settings |= _positions(model, getattr(model, "rotary_pos_emb", None))
    settings["hidden_act"] = _name_of(config.activation_func)
    is_fused = config.bias_activation_fusion or config.use_te_activation_func
    if is_fused and settings["hidden_act"] == "gelu":
        settings["hidden_act"] = "gelu_pytorch_tanh"  # what those kernels compute
    # This one is not compared. It completes a saved config.
    settings["max_position_embeddings"] = getattr(model, "max_sequence_length", None)
    blocks, names = {}, set()
    for chunk in chunks:
        for layer in getattr(getattr(chunk, "decoder", None), "layers", ()):
            if found := numbered_layer(layer):
                blocks[found[1]] = list(_blocks(model, found[1], layer, settings))
                names |= {f".{name}" for name, _ in saved_tensors(layer)}
    text = "\n".join(names)
    tensors = {n: bool(re.search(row.tensors, text)) for n, row in SETTINGS.items() if row.tensors}
    local = {"layers": config.num_layers, "blocks": blocks, "tensors": tensors}
    return json.dumps({"settings": settings, **local}, default=repr)


def _fields(config: Any, *names: str) -> Settings:
    """Settings that are one field of the config. One that this Megatron lacks is plain."""
    return {name: getattr(config, SETTINGS[name].option or name, PLAIN.get(name)) for name in names}


@lru_cache(maxsize=8)
def _name_of(activation: Callable[[torch.Tensor], torch.Tensor]) -> str:
    """Known by its values, since one function goes by many names and wrappers."""
    inputs = torch.linspace(-4, 4, 32, dtype=torch.float64, device="cpu")
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        outputs = activation(inputs.clone())
    for name, function in _ACTIVATIONS.items():
        if outputs.shape == inputs.shape and torch.allclose(outputs, function(inputs), atol=1e-5):
            return name
    return getattr(activation, "__name__", type(activation).__name__)


def _attention(config: Any) -> Settings:
    if config.multi_latent_attention:
        settings = _fields(config, "q_lora_rank", "kv_lora_rank")
        settings |= _fields(config, "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        if epsilon := getattr(config, "attention_latent_norm_epsilon", None):
            settings["attention_latent_norm_epsilon"] = epsilon
    else:
        settings = _fields(config, "num_key_value_heads", "head_dim")
        settings["softmax_scale"] = config.softmax_scale or config.kv_channels**-0.5
    if config.experimental_attention_variant == "dsa":
        settings |= _fields(config, "index_topk")
    return settings


def _experts(config: Any) -> Settings:
    if not config.num_moe_experts:
        return {}
    settings = _fields(config, "num_experts", "moe_intermediate_size", "moe_latent_size")
    settings |= _fields(config, "num_experts_per_tok", "scoring_func", "moe_apply_probs_on_input")
    settings["shared_expert_intermediate_size"] = config.moe_shared_expert_intermediate_size or 0
    settings["routed_scaling_factor"] = config.moe_router_topk_scaling_factor or 1.0
    top_k, is_softmax = config.moe_router_topk, settings["scoring_func"] == "softmax"
    settings["norm_topk_prob"] = not config.moe_router_pre_softmax if is_softmax else top_k > 1
    if config.moe_router_load_balancing_type == "sinkhorn":
        settings |= {"scoring_func": "softmax" if top_k > 1 else "sigmoid", "norm_topk_prob": False}
    groups, kept = config.moe_router_num_groups, config.moe_router_group_topk
    if not kept or kept >= groups:
        return settings | {"n_group": 1, "topk_group": 1}
    settings["experts_that_score_a_group"] = top_k // kept
    return settings | {"n_group": groups, "topk_group": kept}


def _multipliers(model: Any) -> Settings:
    config, uses_mup = model.config, getattr(model.config, "use_mup", False)
    settings = {"mup_output_mult": config.mup_output_mult if uses_mup else 1.0}
    # Gemma's embedding is scaled by a subclass or a hook, and then the factor cannot be read.
    embedding = getattr(model, "embedding", None)
    has_hooks = embedding and any(map(_HOOKS.of, (model, *embedding.modules())))
    if embedding and not has_hooks and _is_stock(model) and _is_stock(embedding):
        settings["embedding_multiplier"] = config.mup_embedding_mult if uses_mup else 1.0
    return settings


def _is_stock(module: nn.Module) -> bool:
    return getattr(module.forward, "__module__", "").startswith("megatron.core.")


def _blocks(model: Any, number: int, layer: nn.Module, settings: Settings) -> Iterator[str]:
    """The kind of the layer's attention, then of its MLP. Adds what they tell to ``settings``."""
    from megatron.core.transformer.utils import is_layer_window_attention

    for path, module in layer.named_modules():
        name = path.rpartition(".")[2]
        if name not in ("self_attention", "mixer", "mlp") or not list(module.parameters()):
            continue
        if name == "mlp" and hasattr(module, "router"):
            yield "sparse"
        elif name == "mlp":
            settings["intermediate_size"] = model.config.ffn_hidden_size
            yield "dense"
        elif hasattr(module, "core_attention"):
            if model.config.multi_latent_attention and hasattr(module, "rotary_pos_emb"):
                settings |= _positions(model, module.rotary_pos_emb)
                settings["softmax_scale"] = module.softmax_scale
            config = getattr(module.core_attention, "config", model.config)
            if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, number):
                settings["sliding_window"] = config.window_size[0] + 1  # the token itself counts
                yield "sliding_attention"
            else:
                yield "full_attention"
        else:
            if hasattr(module, "d_state"):
                settings |= {"mamba_num_heads": module.nheads, "mamba_head_dim": module.headdim}
                settings |= {"ssm_state_size": module.d_state, "n_groups": module.ngroups}
                settings["conv_kernel"] = module.d_conv
            elif _is_stock(module):
                settings |= _fields(model.config, *(n for n in SETTINGS if n.startswith("linear_")))
            yield "linear_attention"


def _positions(model: Any, rotary: Any) -> Settings:
    """Latent attention has rotary embeddings of its own, whatever the model's option says."""
    config, kind = model.config, getattr(model, "position_embedding_type", None)
    is_latent = config.multi_latent_attention
    if rotary is None:
        is_known = kind in ("none", "learned_absolute") and not is_latent
        return {"position_embedding_type": kind} if is_known else {}
    without = config.no_rope_freq or ()
    settings = {
        "position_embedding_type": "rope",
        "rope_interleave": config.rotary_interleaved or is_latent,
        "no_rope_layers": [1 - flag for flag in without] if any(without) else None,
    }
    if kind == "mrope":
        settings["mrope_section"] = config.mrope_section
        if _is_stock(rotary):
            settings["mrope_interleaved"] = False
    if hasattr(rotary, "inv_freq_inter"):
        return settings | _yarn(rotary)
    if frequencies := _read_frequencies(rotary):
        size = config.qk_pos_emb_head_dim if is_latent else config.kv_channels
        settings["partial_rotary_factor"] = 2 * len(frequencies) / size
        declared = getattr(model, "rotary_base", None)
        declared = float(declared) if isinstance(declared, int | float) else 1.0
        settings |= _llama3(frequencies, declared) or _linear(frequencies, declared)
        if "rope_theta" in settings and type(rotary).__module__.startswith("megatron.core."):
            settings["only_rope_theta"] = settings["rope_theta"]  # a subclass may have a second
    return settings


def _read_frequencies(rotary: Any) -> list[float]:
    tensor = getattr(rotary, "inv_freq", None)
    if tensor is None:
        return []
    if tensor not in _frequencies and not tensor.is_meta and tensor.untyped_storage().nbytes():
        _frequencies[tensor] = tensor.tolist()
    stretch = getattr(rotary, "seq_len_interpolation_factor", None) or 1
    return [frequency / stretch for frequency in _frequencies.get(tensor, ())]


def _linear(frequencies: list[float], declared: float) -> Settings:
    """The base and the scaling, which Megatron's module does not keep, from its frequencies."""
    first, count = frequencies[0], len(frequencies)
    settings: Settings = {"rope_scaling": {"rope_type": "linear", "factor": _rounded(1 / first)}}
    if count > 1:
        base = (first / frequencies[-1]) ** (count / (count - 1))
        if not _close(frequencies, [first * base ** (-n / count) for n in range(count)]):
            return {"rope_scaling": {"rope_type": "custom"}}
        settings["rope_theta"] = declared if _close([base], [declared]) else _rounded(base)
    return settings


def _llama3(frequencies: list[float], base: float) -> Settings | None:
    """Each frequency is a blend of the plain one and the scaled one. The lowest tells most."""
    low, high, original = _LLAMA3.values()
    plain = [base ** (-n / len(frequencies)) for n in range(len(frequencies))]
    blends = [min(max((original * f / math.tau - low) / (high - low), 0), 1) for f in plain]
    if blends[-1] == 1 or _close(frequencies, plain):
        return None
    factor = (1 - blends[-1]) / (frequencies[-1] / plain[-1] - blends[-1])
    scaled = [f * (blend + (1 - blend) / factor) for f, blend in zip(plain, blends, strict=True)]
    scaling = {"rope_type": "llama3", "factor": _rounded(factor), **_LLAMA3}
    return {"rope_theta": base, "rope_scaling": scaling} if _close(frequencies, scaled) else None


def _yarn(rotary: Any) -> Settings:
    factor, mscales = rotary.scaling_factor, (rotary.mscale, rotary.mscale_all_dim)
    above, below = (1, 0) if None in mscales else mscales
    scaling = {
        "rope_type": "yarn",
        "factor": float(factor),
        "original_max_position_embeddings": rotary.original_max_position_embeddings,
        "beta_fast": float(rotary.beta_fast),
        "beta_slow": float(rotary.beta_slow),
        "truncate": rotary.correction_range_round_to_int,
    }
    if above and below:
        scaling |= {"mscale": float(above), "mscale_all_dim": float(below)}
    elif (above, below) != (1, 0):
        scaling["attention_factor"] = yarn_mscale(factor, above) / yarn_mscale(factor, below)
    return {"rope_theta": rotary.rotary_base, "rope_scaling": scaling, "partial_rotary_factor": 1.0}


def _close(ours: list[float], theirs: list[float]) -> bool:
    """Megatron computes the frequencies in float32, as powers."""
    return all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(ours, theirs, strict=True))


def _rounded(value: float) -> float:
    """The number with the fewest digits that float32 arithmetic could have turned into this."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 9))
    return next(number for number in candidates if math.isclose(number, value, rel_tol=4e-6))

"""What a sync needs to know of a Hugging Face config, which is an object or its JSON as a dict."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pgcollection.sync.config_keys import CONFIG_KEYS, Settings
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.families import model_type_of

#: Settings of their own that a config keeps among those of the rotary scaling.
WITH_SCALING = ("mrope_section", "mrope_interleaved", "llama_4_scaling_beta")
#: Appended to the name of an fp8 tensor, it names the tensor of its scales.
SCALE_SUFFIX = "_scale_inv"

# The modules with a matrix that engines keep in full precision, whatever the config lists.
_NEVER_QUANTISED = re.compile(
    r"embed|(^|\.)(lm_head|head|score|wte|wpe|gate|router|shared_expert_gate|moe_statics"
    r"|eh_proj|input_proj)$"
)
# Engines compute these as one matrix, which is quantised whole or not at all.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "expert_dtype": "fp8", "store_dtype": "fp8"}


class BlockScaling(NamedTuple):
    """fp8 with one scale for each block of a matrix."""

    rows: int
    columns: int
    power_of_two: bool = False
    left_out: tuple[str, ...] = ()  # modules that are not quantised

    def quantises(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether vLLM expects this tensor in fp8. Its ignore list holds whole names only."""
        module = module_of(name, shape)
        if module is None or _NEVER_QUANTISED.search(module):
            return False
        if module.endswith(".experts"):  # naming any part of any expert leaves out all of them
            return not any(module in entry for entry in self.left_out)
        parent, _, own = module.rpartition(".")
        fused = next((name for name, parts in _FUSED.items() if own in (name, *parts)), own)
        if f"{parent}.{fused}" in self.left_out:
            return False
        parts = [f"{parent}.{part}" for part in _FUSED.get(fused, ())]
        listed = [part for part in parts if part in self.left_out]
        # Latent attention may have no q_a_proj, and then nothing is fused.
        if listed and listed != parts and listed != [f"{parent}.kv_a_proj_with_mqa"]:
            raise LayoutError(
                f"the config's quantization_config leaves out {listed[0]}, but not all of "
                f"{', '.join(_FUSED[fused])}, which engines fuse. List all of them or none"
            )
        return module not in self.left_out and not (own == fused and listed)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *stack, rows, columns = shape
        return *stack, -(-rows // self.rows), -(-columns // self.columns)


def module_of(name: str, shape: tuple[int, ...]) -> str | None:
    """The engine's module that holds a matrix, or else None. A layer's experts are one."""
    layer, experts, _ = name.partition(".experts.")
    if experts and len(shape) > 1 and not name.endswith("bias"):
        return f"{layer}.experts"
    return name.removesuffix(".weight") if len(shape) == 2 and name.endswith(".weight") else None


class HuggingFaceConfig(NamedTuple):
    """A field is None where the config does not say."""

    model_type: str | None = None
    text_model_type: str | None = None  # that of a multimodal model's language model
    vocab_size: int | None = None
    tie_word_embeddings: bool | None = None
    fp8: BlockScaling | None = None
    stated: str = ""  # see `stated_settings`

    @classmethod
    def from_json(cls, fields: list[Any]) -> "HuggingFaceConfig":
        config = cls(*fields)
        if config.fp8:
            rows, columns, power_of_two, left_out = config.fp8
            return config._replace(fp8=BlockScaling(rows, columns, power_of_two, tuple(left_out)))
        return config


def read_config(config: object) -> HuggingFaceConfig:
    """Raises LayoutError for a quantisation that cannot be produced."""
    fields = fields_of(config)
    own = fields_of(fields.get("text_config"))
    text = own or fields
    quantization = fields.get("quantization_config") or text.get("quantization_config")
    return HuggingFaceConfig(
        _typed(fields, "model_type", str) or None,
        _typed(own, "model_type", str) or None,
        _typed(text, "vocab_size", int),
        _is_tied(fields, text),
        _block_scaling(fields_of(quantization), text),
        stated_settings(fields),
    )


def read_given_config(config: object) -> HuggingFaceConfig:
    """The ``config=`` argument, whose purpose is to name the model type."""
    found = read_config(config)
    if found.model_type is None:
        raise LayoutError(
            "config must be a transformers config, or its config.json as a dict, with a "
            f"model_type; this {type(config).__name__} has none"
        )
    return found


def stated_settings(config: object) -> str:
    """The language model's keys that bear on its output, as JSON. Empty without a model type."""
    fields = fields_of(config)
    if not _typed(fields, "model_type", str):
        return ""
    text = flattened(fields_of(fields.get("text_config")) or fields)
    stated = {key: value for key, value in text.items() if key in CONFIG_KEYS}
    stated["model_type"] = text.get("model_type") or fields["model_type"]
    return json.dumps(stated | {"is_whole": is_whole(fields)}, sort_keys=True, default=repr)


def is_whole(fields: Settings) -> bool:
    """A key that transformers did not write has its default. One that a user left out is open."""
    return "transformers_version" in fields or "architectures" in fields


def fields_of(config: object) -> Settings:
    if hasattr(config, "to_dict"):
        return dict(config.to_dict())
    return dict(config if isinstance(config, Mapping) else getattr(config, "__dict__", {}))


def flattened(fields: Settings) -> Settings:
    """transformers 5's ``rope_parameters`` as the separate keys of 4, which both releases read."""
    flat = dict(fields)
    parameters = flat.pop("rope_parameters", None) or {}
    if "full_attention" in parameters:
        if local_base := (parameters.get("sliding_attention") or {}).get("rope_theta"):
            flat["rope_local_base_freq"] = local_base
        parameters = parameters["full_attention"] or {}
    if scaling := {**parameters, **(flat.get("rope_scaling") or {})}:
        flat |= {key: scaling[key] for key in WITH_SCALING if key in scaling}
        flat |= {k: scaling.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in scaling}
        flat["rope_scaling"] = scaling
    return flat


def _is_tied(fields: Settings, text: Settings) -> bool | None:
    for own in (fields, text):
        if isinstance(tied := own.get("tie_word_embeddings"), bool):
            return tied
    if is_whole(fields) and (kind := model_type_of(text.get("model_type"))):
        return bool(kind.defaults.get("tie_word_embeddings"))
    return None


def _block_scaling(quantization: Settings, text: Settings) -> BlockScaling | None:
    if not quantization:
        return None
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
    options = {"expert_dtype": text.get("expert_dtype")} | quantization
    others = [key for key, value in _FP8.items() if options.get(key) not in (None, value)]
    if method != "fp8" or not block or others:
        because = "".join(f", as its {key} is {options[key]!r}" for key in others)
        raise LayoutError(
            f"the config's quantization_config ({getattr(method, 'value', method)}) is not "
            f"supported{because}. Only fp8 (e4m3) with a weight_block_size and dynamic activations "
            "is. For a target that takes plain weights, pass a config without quantization_config"
        )
    left_out = options.get("ignored_layers") or options.get("modules_to_not_convert") or ()
    rows, columns = block
    return BlockScaling(rows, columns, options.get("scale_fmt") == "ue8m0", tuple(left_out))


def _typed(fields: Settings, key: str, kind: type) -> Any:
    return fields[key] if type(fields.get(key)) is kind else None

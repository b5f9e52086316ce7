"""The table of Hugging Face names, and the rows that a user adds to it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pgcollection.sync.layout import EMBEDDING, OUTPUT

LAYOUT_DIMS = {"column": 0, "row": 1, "replicated": None}

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")

# Within one layer; each stands for its weight and its bias. A callable gets the first name that
# fits, so checkpoint names come before the fused ones of inference engines.
_MODULES = {
    "input_layernorm": ["input_layernorm"],
    "post_attention_layernorm": ["pre_mlp_layernorm"],
    "self_attn.q_proj": ["self_attention.linear_qkv:q"],
    "self_attn.k_proj": ["self_attention.linear_qkv:k"],
    "self_attn.v_proj": ["self_attention.linear_qkv:v"],
    "self_attn.qkv_proj": [f"self_attention.linear_qkv:{part}" for part in "qkv"],
    "self_attn.o_proj": ["self_attention.linear_proj"],
    "self_attn.q_norm": ["self_attention.q_layernorm"],
    "self_attn.k_norm": ["self_attention.k_layernorm"],
    "mlp.gate": ["mlp.router"],
}
_MLPS = {"mlp": "mlp", "mlp.shared_expert": "mlp.shared_experts", "mlp.experts.*": "mlp.experts.*"}
_PROJECTIONS = {
    "gate_proj": ["linear_fc1:gate"],
    "up_proj": ["linear_fc1:up"],
    "gate_up_proj": ["linear_fc1:gate", "linear_fc1:up"],
    "down_proj": ["linear_fc2"],
}
_LAYER_TENSORS = {
    "mlp.shared_expert_gate.weight": ["mlp.shared_experts.gate_weight"],
    "mlp.gate.e_score_correction_bias": ["mlp.router.expert_bias"],
    "mlp.experts.gate_up_proj": [f"mlp.experts.*.linear_fc1.weight:{p}" for p in ("gate", "up")],
    "mlp.experts.down_proj": ["mlp.experts.*.linear_fc2.weight"],
}
_MODEL_TENSORS = {
    "model.embed_tokens.weight": (EMBEDDING,),
    "model.norm.weight": ("decoder.final_layernorm.weight",),
    "model.norm.bias": ("decoder.final_layernorm.bias",),
    "lm_head.weight": (OUTPUT,),
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """Rows for a model family beyond Llama and Qwen. A ``*`` stands for a number in a name.

    Attributes:
        names: Each Hugging Face name with the Megatron weight that it holds, or the several that
            it stacks along its rows. A name with one ``*`` fewer than its weights holds every
            expert, along a first dim. These rows take precedence over the built-in ones.
        layouts: Each further Megatron tensor with how it is sharded: ``"column"``, ``"row"`` or
            ``"replicated"``.
    """

    names: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    layouts: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Copies: the ranks exchange them, and later edits must not reach a plan half-way.
        object.__setattr__(self, "names", dict(self.names))
        object.__setattr__(self, "layouts", dict(self.layouts))
        for name, layout in self.layouts.items():
            _check_pattern(name)
            if layout not in LAYOUT_DIMS:
                raise ValueError(f"{name}: layout {layout!r} is none of {', '.join(LAYOUT_DIMS)}")
        for name, weights in _rows(self).items():
            for pattern in (name, *weights):
                _check_pattern(pattern)
            if {weight.count("*") - name.count("*") for weight in weights} not in ({0}, {1}):
                raise ValueError(
                    f"{name}: it needs one or more weights, all with as many * as it has, or all "
                    f"with one more for stacked experts; got {list(weights)}"
                )


def name_table(family: Family) -> dict[str, tuple[str, ...]]:
    """Each Hugging Face pattern with its weights' patterns, the family's rows first."""
    own = _rows(family)
    return own | {name: weights for name, weights in _built_in().items() if name not in own}


def split_numbers(name: str) -> tuple[str, list[str]]:
    """``"layers.3.mlp"`` gives ``("layers.*.mlp", ["3"])``."""
    return _NUMBER.sub("*", name), _NUMBER.findall(name)


def with_numbers(pattern: str, numbers: Sequence[object]) -> str:
    for number in numbers:
        pattern = pattern.replace("*", str(number), 1)
    return pattern


def _rows(family: Family) -> dict[str, tuple[str, ...]]:
    return {
        name: (weights,) if isinstance(weights, str) else tuple(weights)
        for name, weights in family.names.items()
    }


def _check_pattern(pattern: str) -> None:
    if _NUMBER.search(pattern):
        raise ValueError(f"{pattern}: write * for each number, as in {split_numbers(pattern)[0]}")


def _built_in() -> dict[str, tuple[str, ...]]:
    modules = _MODULES | {
        f"{theirs}.{projection}": [f"{ours}.{part}" for part in parts]
        for theirs, ours in _MLPS.items()
        for projection, parts in _PROJECTIONS.items()
    }
    layer = _LAYER_TENSORS | {
        f"{module}.{leaf}": [re.sub(r"(:\w+)?$", rf".{leaf}\1", part, count=1) for part in parts]
        for module, parts in modules.items()
        for leaf in ("weight", "bias")
    }
    return _MODEL_TENSORS | {
        f"model.layers.*.{name}": tuple(f"decoder.layers.*.{weight}" for weight in weights)
        for name, weights in layer.items()
    }

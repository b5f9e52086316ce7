"""Where the weights lie in a Megatron model's tensors.

The name says how a tensor is sharded, and the config what shape it must then have. Megatron's
attributes can only veto: they are unset on many sharded tensors, so their absence proves nothing.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pgcollection.sync.boxes import Shape, share
from pgcollection.sync.family import LAYOUT_DIMS, Family, split_numbers
from pgcollection.sync.holding import Architecture, Axis, Holding, Stored
from pgcollection.sync.layout import EMBEDDING, OUTPUT, Band, Layout, Unplaced, View, Weight


class _Rule(NamedTuple):
    """The unsharded shape, in the words of `_sizes` ("any" is unchecked), and the sharded dim."""

    shape: str
    dim: int | None = None


def _column(module: str, rows: str, columns: str = "hidden") -> dict[str, _Rule]:
    return {f"{module}.weight": _Rule(f"{rows} {columns}", 0), f"{module}.bias": _Rule(rows, 0)}


def _row(module: str, columns: str) -> dict[str, _Rule]:
    return {f"{module}.weight": _Rule(f"hidden {columns}", 1), f"{module}.bias": _Rule("hidden")}


def _norms(size: str, *modules: str) -> dict[str, _Rule]:
    return {f"{module}.{leaf}": _Rule(size) for module in modules for leaf in ("weight", "bias")}


def _mlp(module: str, ffn: str) -> dict[str, _Rule]:
    return _column(f"{module}.linear_fc1", f"fused_{ffn}") | _row(f"{module}.linear_fc2", ffn)


# A layer's tensors are listed without the layer's prefix.
_RULES = {
    EMBEDDING: _Rule("any hidden", 0),
    OUTPUT: _Rule("vocabulary hidden", 0),  # a critic's value head has the same name
    "embedding.position_embeddings.weight": _Rule("any hidden"),
    **_norms("hidden", "decoder.final_layernorm", "input_layernorm", "pre_mlp_layernorm"),
    **_norms("head_dim", "self_attention.q_layernorm", "self_attention.k_layernorm"),
    **_column("self_attention.linear_qkv", "qkv"),
    **_row("self_attention.linear_proj", "queries"),
    "self_attention.core_attention.softmax_offset": _Rule("heads", 0),
    **_mlp("mlp", "ffn"),
    **_mlp("mlp.experts.*", "expert_ffn"),
    **_mlp("mlp.shared_experts", "shared_ffn"),
    "mlp.shared_experts.gate_weight": _Rule("one hidden"),
    "mlp.router.weight": _Rule("experts hidden"),
    "mlp.router.bias": _Rule("experts"),
    "mlp.router.expert_bias": _Rule("experts"),
    # Multi-token prediction.
    **_norms("hidden", "enorm", "hnorm", "final_layernorm"),
    **_column("eh_proj", "hidden", "any"),
}
_LAYER_PREFIX = re.compile(r"^decoder\.layers\.\*\.|^mtp\.layers\.\*\.(\w+_layer\.)?")

# Transformer Engine keeps a norm inside the linear that follows it.
_FUSED_NORMS = {
    ".self_attention.linear_qkv.layer_norm_": ".input_layernorm.",
    ".mlp.linear_fc1.layer_norm_": ".pre_mlp_layernorm.",
}
_SEQUENTIAL_EXPERT = re.compile(r"(.*\.experts)\.local_experts\.(\d+)\.(.*)")
_GROUPED_EXPERTS = re.compile(r"(.*\.experts)\.(linear_fc[12]\.(?:weight|bias))(\d*)")
_LEGACY_GROUPED_EXPERTS = re.compile(r"(.*\.experts)\.weight([12])")


def megatron_layout(holding: Holding, family: Family) -> Layout:
    """Place every tensor of one rank's Megatron model, or say why not."""
    assert holding.architecture is not None
    reader = _Reader(Layout(holding, holding.architecture.tied), holding.architecture, family)
    reader.layout.add_each(reader.add_tensor)
    return reader.layout


class _Reader:
    def __init__(self, layout: Layout, architecture: Architecture, family: Family) -> None:
        self.layout = layout
        self.holding = layout.holding
        self.architecture = architecture
        self.family = family
        self.sizes = _sizes(architecture)

    def add_tensor(self, index: int, stored: Stored) -> None:
        for name, view, shape in self._matrices(index, stored):
            pattern = split_numbers(name)[0]
            is_expert = ".experts.*." in pattern
            axis = self.holding.expt_tp if is_expert else self.holding.tp
            rule, stride = self._rule(pattern, stored)
            # Transformer Engine marks every grouped expert as cut along dim 0, in some releases.
            if not is_expert:
                _check_attributes(stored, rule, axis)
            full = self._unsharded(shape, rule, axis)
            held = [
                share([(0, size)], *axis, stride) if dim == rule.dim else [(0, size)]
                for dim, size in enumerate(full)
            ]
            bands = self._bands(name, rule, full[0])
            for weight, _, rows in bands:  # the last band of a weight ends at its last row
                is_kv = weight.partition(":")[2] in ("k", "v", "k_interleaved")
                kv_heads = self.architecture.kv_heads if is_kv else None
                self.layout.weights[weight] = Weight(
                    (rows, *full[1:]), stored.dtype, rule.dim, kv_heads
                )
            self.layout.add(view, bands, held)

    def _matrices(self, index: int, stored: Stored) -> Iterator[tuple[str, View, Shape]]:
        """The tensor under its usual name, or each expert in it under its global number."""
        name, shape = stored.name, stored.shape
        count = self.architecture.experts // self.holding.ep.size
        first = count * self.holding.ep.rank
        if match := _SEQUENTIAL_EXPERT.fullmatch(name):
            yield f"{match[1]}.{first + int(match[2])}.{match[3]}", View(index), shape
        elif (match := _GROUPED_EXPERTS.fullmatch(name)) and match[3]:
            yield f"{match[1]}.{first + int(match[3])}.{match[2]}", View(index), shape
        elif match:
            if shape[0] != count:
                raise Unplaced(f"its shape {list(shape)} does not stack {count} local experts")
            for n in range(count):
                yield f"{match[1]}.{first + n}.{match[2]}", View(index, n), shape[1:]
        elif match := _LEGACY_GROUPED_EXPERTS.fullmatch(name):
            # Whatever its shape suggests, GroupedMLP reads this memory as [expert, input, output].
            rows, columns = shape
            matrix = (rows, columns // count) if match[2] == "1" else (rows // count, columns)
            for n in range(count):
                view = View(index, n, (count, *matrix), transposed=True)
                yield f"{match[1]}.{first + n}.linear_fc{match[2]}.weight", view, matrix[::-1]
        else:
            for fused, apart in _FUSED_NORMS.items():
                name = name.replace(fused, apart)
            yield name, View(index), shape

    def _rule(self, pattern: str, stored: Stored) -> tuple[_Rule, int]:
        """The rule for a name, and in how many blocks its sharded dim is cut."""
        if pattern in self.family.layouts:
            dim = LAYOUT_DIMS[self.family.layouts[pattern]]
            if dim is not None and dim >= len(stored.shape):
                raise Unplaced(f"its shape {list(stored.shape)} has no dim {dim} to shard")
            return _Rule("any " * len(stored.shape), dim), stored.partition_stride
        rule = _RULES.get(_LAYER_PREFIX.sub("", pattern))
        if rule is None:
            raise Unplaced(
                "no known Megatron tensor has this name. Say how it is sharded, in "
                f"Family(layouts={{{pattern!r}: ...}}), or leave it out with skip="
            )
        return rule, 2 if self._is_gate_and_up(rule) else 1

    def _is_gate_and_up(self, rule: _Rule) -> bool:
        return self.architecture.gated and rule.shape.startswith("fused_")

    def _unsharded(self, shape: Shape, rule: _Rule, axis: Axis) -> Shape:
        full = tuple(n * axis.size if dim == rule.dim else n for dim, n in enumerate(shape))
        expected = [self.sizes.get(word, word) for word in rule.shape.split()]
        if len(full) != len(expected) or any(
            wanted not in ("any", n) for n, wanted in zip(full, expected, strict=True)
        ):
            how = (
                "whole" if rule.dim is None else f"cut along dim {rule.dim} over {axis.size} ranks"
            )
            raise Unplaced(
                f"its shape {list(shape)} is not the config's {expected}, {how}. If it is laid "
                "out otherwise, say how in Family(layouts=...)"
            )
        return full

    def _bands(self, name: str, rule: _Rule, rows: int) -> list[Band]:
        if rule.shape.startswith("qkv"):
            return _qkv_bands(name, self.architecture)
        if self._is_gate_and_up(rule):
            return [Band(f"{name}:gate", 0, rows // 2), Band(f"{name}:up", 0, rows // 2)]
        if self.architecture.zero_centered_norms and name.endswith("norm.weight"):
            # It holds the scale less one, so it must not match a norm that holds the scale.
            return [Band(f"{name}:zero_centered", 0, rows)]
        return [Band(name, 0, rows)]


def _sizes(model: Architecture) -> dict[str, int | str]:
    ffns = {"ffn": model.ffn, "expert_ffn": model.expert_ffn, "shared_ffn": model.shared_ffn}
    return {
        "one": 1,
        "vocabulary": model.vocabulary or "any",
        "hidden": model.hidden,
        "heads": model.heads,
        "head_dim": model.head_dim,
        "experts": model.experts,
        "queries": model.heads * model.head_dim,
        "qkv": sum(stop - start for _, start, stop in _qkv_bands("", model)),
        **ffns,
        **{f"fused_{word}": size * (2 if model.gated else 1) for word, size in ffns.items()},
    }


def _qkv_bands(name: str, model: Architecture) -> list[Band]:
    """Each KV head follows the query heads that use it: ``q0 q1 k0 v0 q2 q3 k1 v1``."""
    queries = model.heads // model.kv_heads * model.head_dim
    # Interleaved rotary embeddings pair other rows of Q and K than Hugging Face's models do.
    order = "_interleaved" if model.interleaved_rotary else ""
    parts = {
        f"q{order}": queries,
        **({"output_gate": queries} if model.output_gate else {}),
        f"k{order}": model.head_dim,
        "v": model.head_dim,
    }
    return [
        Band(f"{name}:{part}", group * rows, (group + 1) * rows)
        for group in range(model.kv_heads)
        for part, rows in parts.items()
    ]


def _check_attributes(stored: Stored, rule: _Rule, axis: Axis) -> None:
    if axis.size > 1 and stored.partition_dim not in (None, rule.dim):
        expected = "replicated" if rule.dim is None else f"cut along dim {rule.dim}"
        raise Unplaced(
            f"its attributes say that it is cut along dim {stored.partition_dim}, "
            f"but a tensor of this name is {expected}"
        )

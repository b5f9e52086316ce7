"""Where the weights lie in a Megatron model's tensors.

Each tensor comes with Megatron's own account of its whole shape, its part and its sections. This
adds what that cannot say: the order of heads in fused QKV, and one name for each weight however
the layers store it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from pgcollection.sync.family import LAYOUT_DIMS, plain_name, split_numbers
from pgcollection.sync.layout.boxes import Box, Held, Shape, all_of, length, share
from pgcollection.sync.layout.inventory import (
    Architecture,
    Converted,
    GroupRank,
    Inventory,
    Sections,
    TensorInfo,
)
from pgcollection.sync.layout.pieces import (
    EMBEDDING,
    OUTPUT,
    Contents,
    Layout,
    Piece,
    PlacementError,
    RowRange,
    TensorView,
    Weight,
    held_boxes,
    rows_in,
)

_USUAL_NAMES = {
    # Transformer Engine keeps a norm inside the linear that follows it.
    ".self_attention.linear_qkv.layer_norm_": ".input_layernorm.",
    ".self_attention.in_proj.layer_norm_": ".input_layernorm.",
    ".mixer.in_proj.layer_norm_": ".input_layernorm.",
    ".linear_q_up_proj.layer_norm_": ".q_layernorm.",
    ".linear_kv_up_proj.layer_norm_": ".kv_layernorm.",
    ".mlp.linear_fc1.layer_norm_": ".pre_mlp_layernorm.",
    # Mamba's convolution is a module in some releases.
    ".mixer.conv1d_": ".mixer.conv1d.",
}
_DECODER_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")
_SEQUENTIAL_EXPERT = re.compile(r"(.*\.experts)\.local_experts\.\d+\.(.*)")
_GROUPED_EXPERTS = re.compile(r"(.*\.experts)\.(?:weight([12])|(.*?)\d*)")


class Cut(NamedTuple):
    """How a tensor is sharded and what parts it has. Those of like layers and experts share one."""

    shape: Shape  # unsharded
    held: Held
    #: These three call each weight by its suffix alone.
    weights: Mapping[str, Weight]
    stack: Sequence[RowRange]
    boxes: Sequence[tuple[str, Box, Shape]]  # each that is held, with its origin

    @property
    def padded(self) -> bool:
        return any(weight.padded for weight in self.weights.values())


class Matrix(NamedTuple):
    """A local tensor, or one expert in it."""

    name: str  # the same for every way to store it
    stored_name: str  # the parameter's, with global numbers
    view: TensorView
    cut: Cut


class _Sharding(NamedTuple):
    shape: Shape
    held: Held
    sections: Sections = ()


def megatron_layout(
    inventory: Inventory, layouts: Mapping[str, str], *, converted: bool = False
) -> Layout:
    """Place every tensor of one rank's Megatron model, or say why not.

    With ``converted``, the tensors that a converter computes take the place of their inputs.
    """
    reader = MegatronReader(inventory, layouts)
    layout = Layout(inventory, reader.model.tied)
    outputs: dict[str, list[tuple[int, Converted]]] = defaultdict(list)
    number = len(inventory.tensors)  # computed tensors follow the model's own
    for output in inventory.converted or () if converted else ():
        outputs[output.tensor].append((number, output))
        number += output.computed

    def add_tensor(index: int, info: TensorInfo) -> None:
        for matrix in reader.matrices(index, info):
            own = outputs.get(matrix.name, ())
            if own and own[0][1].computed:
                _add_computed(layout, matrix, own)
            else:
                _add_stored(layout, matrix, own)
        if info.opaque:
            layout.buffered[index] = info

    layout.add_each(add_tensor)
    return layout


class MegatronReader:
    def __init__(self, inventory: Inventory, layouts: Mapping[str, str]) -> None:
        assert inventory.architecture is not None
        self.inventory, self.model = inventory, inventory.architecture
        self._layouts = {plain_name(name, inventory.prefix): how for name, how in layouts.items()}
        self._cuts: dict[object, Cut] = {}
        self._stored_names = {info.name for info in inventory.tensors}

    def matrices(self, index: int, info: TensorInfo) -> list[Matrix]:
        """Raises PlacementError if it is not known how the tensor is sharded."""
        stored = _paired(info.name) if self.model.hybrid == "paired" else info.name
        if not info.experts:
            is_taken = _usual_name(info.name) in self._stored_names  # a norm before a fused one
            name = stored if is_taken else _usual_name(stored)
            return [Matrix(name, stored, TensorView(index), self._cut(_pattern(name), info))]
        owner, rest, is_sequential = _expert_parts(stored)
        cut, matrices = self._cut(_pattern(f"{owner}.0.{rest}"), info), []
        for position, expert in enumerate(info.experts):
            stored = f"local_experts.{expert}.{rest}" if is_sequential else f"{rest}{expert}"
            view = _view(index, info, position)
            matrices.append(Matrix(f"{owner}.{expert}.{rest}", f"{owner}.{stored}", view, cut))
        return matrices

    def _cut(self, pattern: str, info: TensorInfo) -> Cut:
        key = pattern, info[1:-1]  # all but its name and its experts
        if key in self._cuts:
            return self._cuts[key]
        declared = self._layouts.get(pattern)
        shape, held, sections = self._sharding(info, declared)
        padded = pattern in (EMBEDDING, OUTPUT) and self._is_vocabulary(pattern, shape, declared)
        if padded and info.opaque:
            raise PlacementError("a quantised embedding or output layer is not supported")
        weights, stack = {}, []
        for part, start, stop, heads in self._parts(pattern, shape[0], sections):
            weights[part] = Weight((stop, *shape[1:]), info.dtype, heads, padded)  # the last counts
            stack.append(RowRange(part, start, stop))
        boxes = held_boxes(tuple(rows[1:] for rows in stack), held)
        named = [(stack[position].weight, box, origin) for position, box, origin in boxes]
        return self._cuts.setdefault(key, Cut(shape, held, weights, stack, named))

    def _sharding(self, info: TensorInfo, declared: str | None) -> _Sharding:
        """Megatron's account, unless the family has one and Megatron's names no sections."""
        if info.global_shape and info.sections:
            return _Sharding(info.global_shape, info.held, info.sections)
        place = self.inventory.expt_tp if info.experts else self.inventory.tp
        if declared:
            return _declared_sharding(info, LAYOUT_DIMS[declared], place)
        if info.global_shape is None:
            raise PlacementError(
                "its module's sharded_state_dict() leaves it out, so it is not known how it is "
                "sharded. Leave it out with skip=, or say how in Family(layouts=...)"
            )
        cut = _cut_dim(info.global_shape, info.held)
        if cut is None and info.marked_dim is not None and place.size > 1:
            raise PlacementError(
                f"its attributes say that it is cut along dim {info.marked_dim}, but its module's "
                "sharded_state_dict() that it is whole. Say which in Family(layouts=...)"
            )
        has_host_rows = info.global_shape[0] == _rows(info.host_sections)
        if has_host_rows and (cut == 0 or place.size == 1):
            return _declared_sharding(info, 0, place)
        if cut is not None and info.marked_stride > 1:
            return _declared_sharding(info, cut, place)
        return _Sharding(info.global_shape, info.held)

    def _is_vocabulary(self, name: str, shape: Shape, declared: str | None) -> bool:
        if declared:
            return declared == "column"
        return name == EMBEDDING or self.model.vocabulary in (None, shape[0])

    def _parts(
        self, name: str, rows: int, sections: Sections
    ) -> Sequence[tuple[str, int, int, int | None]]:
        """From the top, each range of rows: its weight's suffix, its rows there, and the heads."""
        model = self.model
        if sections:
            heads = model.linear_heads if ".self_attention." in name else None
            return [(f":{part}", 0, size, heads) for part, size in sections]
        if ".linear_qkv." in name and rows == _qkv_rows(model):
            return _qkv_parts(model)
        if name.endswith(".linear_qkv.weight") and name.startswith(("decoder.", "mtp.")):
            raise PlacementError(
                f"it has {rows} rows, but the config's attention heads make {_qkv_rows(model)}"
            )
        if model.zero_centered_norms and name.endswith("norm.weight") and ".mixer." not in name:
            # It holds the scale minus one, so it must not match a norm that holds the scale.
            return [(":zero_centered", 0, rows, None)]
        return [("", 0, rows, None)]


@lru_cache(maxsize=4096)
def _pattern(name: str) -> str:
    return split_numbers(name)[0]


def _paired(name: str) -> str:
    match = _DECODER_LAYER.match(name)
    return f"decoder.layers.{int(match[1]) // 2}.{name[match.end() :]}" if match else name


@lru_cache(maxsize=4096)
def _usual_name(name: str) -> str:
    for stored, usual in _USUAL_NAMES.items():
        name = name.replace(stored, usual)
    return name


@lru_cache(maxsize=4096)
def _expert_parts(name: str) -> tuple[str, str, bool]:
    """The experts' module, the name within one expert, and whether each is a module of its own."""
    if match := _SEQUENTIAL_EXPERT.fullmatch(name):
        return match[1], match[2], True
    if match := _GROUPED_EXPERTS.fullmatch(name):
        return match[1], match[3] or f"linear_fc{match[2]}.weight", False
    raise PlacementError("it holds experts, but lies in no module that is named experts")


def _view(index: int, info: TensorInfo, position: int) -> TensorView:
    if info.transposed:
        rows, columns = map(length, info.held)
        return TensorView(index, position, (len(info.experts), columns, rows), transposed=True)
    return TensorView(index, position if len(info.shape) > len(info.held) else None)


def _cut_dim(shape: Shape, held: Held) -> int | None:
    return next((dim for dim, spans in enumerate(held) if length(spans) != shape[dim]), None)


def _rows(sections: Sections) -> int:
    return sum(rows for _, rows in sections)


def _declared_sharding(info: TensorInfo, dim: int | None, place: GroupRank) -> _Sharding:
    """A tensor with the rows of the fused linear that it is in, as LoRA's B, has its sections."""
    shape = list(map(length, info.held) if info.held else info.shape)
    if dim is None:
        return _Sharding(tuple(shape), all_of(tuple(shape)))
    if dim >= len(shape):
        raise PlacementError(f"its shape {shape} has no dim {dim} to shard")
    shape[dim] *= place.size
    held = list(all_of(tuple(shape)))
    if dim != 0 or shape[0] != _rows(info.host_sections):
        held[dim] = share(held[dim], *place, info.marked_stride)
        if dim and shape[dim] == _rows(info.host_sections):
            raise PlacementError(
                f"its shape {list(info.shape)} spans the outputs of a fused linear, which can be "
                'put in order only where they are its rows, with the layout "column"'
            )
        return _Sharding(tuple(shape), tuple(held))
    held[0], top = (), 0
    for _, rows in info.host_sections:
        held[0] += share([(top, top + rows)], *place)
        top += rows
    is_fused = len(info.host_sections) > 1
    return _Sharding(tuple(shape), tuple(held), info.host_sections if is_fused else ())


def _qkv_rows(model: Architecture) -> int:
    return (model.heads * (1 + model.output_gate) + 2 * model.kv_heads) * model.head_dim


@lru_cache(maxsize=8)
def _qkv_parts(model: Architecture) -> list[tuple[str, int, int, int | None]]:
    """Each KV head follows the query heads that use it: ``q0 q1 k0 v0 q2 q3 k1 v1``."""
    heads = {":q": model.heads, ":output_gate": model.heads, ":k": model.kv_heads}
    heads[":v"] = model.kv_heads
    if not model.output_gate:
        del heads[":output_gate"]
    parts: list[tuple[str, int, int, int | None]] = []
    for group in range(model.kv_heads):
        for part, count in heads.items():
            rows = count // model.kv_heads * model.head_dim
            parts.append((part, group * rows, (group + 1) * rows, count))
    return parts


def _add_stored(layout: Layout, matrix: Matrix, outputs: Sequence[tuple[int, Converted]]) -> None:
    name, _, view, cut = matrix
    for part, weight in cut.weights.items():
        layout.weights[name + part] = weight
    for part, box, origin in cut.boxes:
        layout.pieces.setdefault(name + part, []).append(Piece(name + part, box, view, origin))
    for _, output in outputs:
        stack = [
            rows._replace(weight=name + rows.weight) for rows in rows_in(cut.stack, output.rows)
        ]
        contents = Contents([stack], output.unsqueezed, output.transposed, columns=output.columns)
        layout.converted.append((output.name, contents))


def _add_computed(layout: Layout, matrix: Matrix, outputs: Sequence[tuple[int, Converted]]) -> None:
    """Each is a weight of its own. An embedding stays one, so that its padding is left out."""
    padded = matrix.cut.padded and len(outputs) == 1
    for number, output in outputs:
        name = matrix.name if padded else f"{matrix.name}:{output.name}"
        stack = [RowRange(name, 0, output.shape[0])]
        layout.weights[name] = Weight(output.shape, output.dtype, padded=padded)
        layout.add(TensorView(number), stack, (output.rows, *all_of(output.shape[1:])))
        layout.converted.append((output.name, Contents([stack])))

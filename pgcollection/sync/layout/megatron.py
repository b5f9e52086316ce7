"""Where the weights lie in a Megatron model's tensors.

Each tensor comes with Megatron's own account of its whole shape, its part and its sections. This
adds what that cannot say: the order of heads in fused QKV, and one name for each weight however
the layers store it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from pgcollection.sync.family import LAYOUT_DIMS, plain_name, split_numbers
from pgcollection.sync.layout.boxes import Held, Shape, all_of, length, runs, share
from pgcollection.sync.layout.inventory import Converted, GroupRank, Inventory, Sections, TensorInfo
from pgcollection.sync.layout.pieces import (
    EMBEDDING,
    OUTPUT,
    Contents,
    Layout,
    PlacementError,
    RowRange,
    TensorView,
    Weight,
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
_LAYER_NUMBER = re.compile(r"(?<=^decoder\.layers\.)\d+")
# The forms are local_experts.0.linear_fc1.weight, weight1, and linear_fc1.weight with or without 0.
_EXPERTS = re.compile(r"(.*\.experts)\.(?:local_experts\.\d+\.(.*)|weight([12])|(.*?)\d*)")
# Megatron does not tell what is replicated by design from what nobody has marked. These are its own
# tensors that tensor parallelism leaves whole, and what expert parallelism does, adapters too.
_NEVER_CUT = re.compile(
    r"\.((input|pre_mlp|final|kv|post|post_self_attn|post_mlp)_layernorm|position_embeddings"
    r"|(out_|e|h|layers\.\*\.)norm|router|linear_(q|kv)_down_proj|fc[12]_latent_proj)"
    r"\.(weight|bias)$|\.(linear_proj|linear_fc2|out_proj)\.bias$|\.layer_norm_(weight|bias)$"
    r"|\.(router\.expert_bias|shared_experts\.gate_weight)$"
)
_DENSE = re.compile(
    r"\b(linear_(qkv|proj|fc[12]|q_proj|(q|kv)_up_proj)|(in|out|eh)_proj|conv1d|mixer\.norm"
    r"|[qk]_layernorm|word_embeddings|output_layer)\.|\.(A_log|D|dt_bias|softmax_offset)$"
)


class Cut(NamedTuple):
    """How a tensor is sharded and what parts it has. Those of like layers and experts share one."""

    shape: Shape  # unsharded
    held: Held
    group: str  # the field of the collection that may shard it
    padded: bool  # its rows are a vocabulary
    presumed: bool  # it may be sharded further than Megatron knows
    #: These two call each weight by its suffix alone.
    weights: Mapping[str, Weight]
    stack: Sequence[RowRange]


class Matrix(NamedTuple):
    """A local tensor, or one expert in it."""

    name: str  # the same for every way to store it
    stored_name: str  # the parameter's, with global numbers
    view: TensorView
    cut: Cut


def megatron_layout(
    inventory: Inventory, layouts: Mapping[str, str], *, converted: bool = False
) -> Layout:
    """Place every tensor of one rank's Megatron model, or say why not.

    With ``converted``, the tensors that a converter computes take the place of their inputs.
    """
    reader = MegatronReader(inventory, layouts)
    layout = Layout(inventory, reader.model.tied)
    outputs_of: dict[str, list[tuple[int, Converted]]] = defaultdict(list)
    number = len(inventory.tensors)  # computed tensors follow the model's own
    for output in (converted and inventory.converted) or ():
        outputs_of[output.tensor].append((number, output))
        number += output.computed

    def add_tensor(index: int, info: TensorInfo) -> None:
        matrices = reader.matrices(index, info)
        if matrices[0].cut.presumed:
            layout.presumed.append(index)
        for matrix in matrices:
            outputs = outputs_of.get(matrix.name, ())
            if outputs and outputs[0][1].computed:
                _add_computed(layout, matrix, outputs)
            else:
                _add_stored(layout, matrix, outputs)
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
        # Some models norm queries and keys over all heads at once, and then shard those norms.
        shapes = {info.shape for info in inventory.tensors if ".q_layernorm." in info.name}
        is_latent = any(".linear_q_up_proj." in name for name in self._stored_names)
        self._norms_each_head = is_latent or shapes <= {(self.model.head_dim,)}

    def matrices(self, index: int, info: TensorInfo) -> list[Matrix]:
        """Raises PlacementError if it is not known how the tensor is sharded."""
        stored = info.name
        if self.model.hybrid == "paired":
            stored = _LAYER_NUMBER.sub(lambda number: str(int(number[0]) // 2), stored)
        if not info.experts:
            is_taken = _usual_name(info.name) in self._stored_names  # a norm before a fused one
            name = stored if is_taken else _usual_name(stored)
            return [Matrix(name, stored, TensorView(index), self._cut(name, info))]
        match = _EXPERTS.fullmatch(stored)
        if match is None:
            raise PlacementError("it holds experts, but lies in no module that is named experts")
        owner, sequential, fc, grouped = match.groups()
        rest = sequential or grouped or f"linear_fc{fc}.weight"
        cut, matrices = self._cut(f"{owner}.0.{rest}", info), []
        for position, expert in enumerate(info.experts):
            stored = f"local_experts.{expert}.{rest}" if sequential else f"{rest}{expert}"
            view = TensorView(index, position if len(info.shape) > len(info.held) else None)
            if info.transposed:
                rows, columns = map(length, info.held)
                view = TensorView(index, position, (len(info.experts), columns, rows), True)
            matrices.append(Matrix(f"{owner}.{expert}.{rest}", f"{owner}.{stored}", view, cut))
        return matrices

    def _cut(self, name: str, info: TensorInfo) -> Cut:
        pattern, _ = split_numbers(name)
        key = pattern, info[1:-1]  # all but its name and its experts
        if key in self._cuts:
            return self._cuts[key]
        declared, group = self._layouts.get(pattern), "expt_tp" if info.experts else "tp"
        shape, held, sections = _sharding(info, declared, getattr(self.inventory, group))
        padded = pattern == EMBEDDING or self.model.vocabulary in (None, shape[0])
        padded = pattern in (EMBEDDING, OUTPUT) and (declared == "column" if declared else padded)
        if padded and info.opaque:
            raise PlacementError("a quantised embedding or output layer is not supported")
        presumed = not declared and self._is_presumed(pattern, info, held == all_of(shape))
        weights, stack = {}, []
        for part, start, stop, heads in self._parts(pattern, shape[0], sections):
            weights[part] = Weight((stop, *shape[1:]), info.dtype, heads, padded, presumed)
            stack.append(RowRange(part, start, stop))
        self._cuts[key] = Cut(shape, held, group, padded, presumed, weights, stack)
        return self._cuts[key]

    def _is_presumed(self, pattern: str, info: TensorInfo, is_whole: bool) -> bool:
        """Whether other ranks count as holding copies only because nothing says otherwise."""
        own = self.inventory
        is_head_norm = ".q_layernorm." in pattern or ".k_layernorm." in pattern
        if _NEVER_CUT.search(pattern) or (is_head_norm and self._norms_each_head):
            return False
        if info.experts:
            return is_whole and own.expt_tp.size > 1
        if is_whole and own.tp.size > 1:
            return True
        may_be_of_experts = ".experts." in pattern or not _DENSE.search(pattern)
        return may_be_of_experts and own.ep.size * own.expt_tp.size > 1

    def _parts(self, name: str, rows: int, sections: Sections) -> list[tuple[str, int, int, int]]:
        """From the top, each range of rows: its weight's suffix, its rows there, and the heads."""
        model = self.model
        if sections:
            key_heads = model.linear_heads if ".self_attention." in name else 0
            return [(f":{part}", 0, size, key_heads) for part, size in sections]
        heads = {":q": model.heads, ":output_gate": model.heads * model.output_gate}
        heads |= {":k": model.kv_heads, ":v": model.kv_heads}
        qkv_rows = sum(heads.values()) * model.head_dim
        if ".linear_qkv." in name and rows == qkv_rows:
            parts = []  # Each KV head follows the query heads that use it: q0 q1 k0 v0 q2 q3 k1 v1.
            for group, part in product(range(model.kv_heads), filter(heads.get, heads)):
                size = heads[part] // model.kv_heads * model.head_dim
                parts.append((part, group * size, (group + 1) * size, heads[part]))
            return parts
        if name.endswith(".linear_qkv.weight") and name.startswith(("decoder.", "mtp.")):
            raise PlacementError(f"it has {rows} rows, but the config's heads make {qkv_rows}")
        if model.zero_centered_norms and name.endswith("norm.weight") and ".mixer." not in name:
            # It holds the scale minus one, so it must not match a norm that holds the scale.
            return [(":zero_centered", 0, rows, 0)]
        return [("", 0, rows, 0)]


def _usual_name(name: str) -> str:
    for stored, usual in _USUAL_NAMES.items():
        name = name.replace(stored, usual)
    return name


def _sharding(
    info: TensorInfo, declared: str | None, place: GroupRank
) -> tuple[Shape, Held, Sections]:
    """Megatron's account, unless the family has one and Megatron's names no sections."""
    shape, held = info.global_shape, info.held
    if shape and info.sections:
        return shape, held, info.sections
    if declared:
        return _cut_along(LAYOUT_DIMS[declared], info, place)
    if shape is None:
        raise PlacementError(
            "its module's sharded_state_dict() leaves it out, so it is not known how it is "
            "sharded. Leave it out with skip=, or say how in Family(layouts=...)"
        )
    dim = next((dim for dim, spans in enumerate(held) if length(spans) != shape[dim]), None)
    if dim is None and info.marked_dim is not None and place.size > 1:
        raise PlacementError(
            f"its attributes say that it is cut along dim {info.marked_dim}, but its module's "
            "sharded_state_dict() that it is whole. Say which in Family(layouts=...)"
        )
    if shape[0] == sum(rows for _, rows in info.host_sections) and (dim == 0 or place.size == 1):
        return _cut_along(0, info, place)
    if dim is not None and info.marked_stride > 1:
        return _cut_along(dim, info, place)
    return shape, held, ()


def _cut_along(dim: int | None, info: TensorInfo, place: GroupRank) -> tuple[Shape, Held, Sections]:
    """A tensor with the rows of the fused linear that it is in, as LoRA's B, has its sections."""
    local = tuple(map(length, info.held)) or info.shape
    if dim is None:
        return local, all_of(local), ()
    if dim >= len(local):
        raise PlacementError(f"its shape {list(local)} has no dim {dim} to shard")
    shape = (*local[:dim], local[dim] * place.size, *local[dim + 1 :])
    held, tops = list(all_of(shape)), [0, *accumulate(rows for _, rows in info.host_sections)]
    if shape[dim] != tops[-1]:
        held[dim] = share(held[dim], *place, info.marked_stride)
        return shape, tuple(held), ()
    if dim != 0:
        raise PlacementError(
            f"its shape {list(info.shape)} spans the outputs of a fused linear, which can be "
            'put in order only where they are its rows, with the layout "column"'
        )
    held[0] = tuple(span for section in pairwise(tops) for span in share([section], *place))
    return shape, tuple(held), info.host_sections if len(info.host_sections) > 1 else ()


def _add_stored(layout: Layout, matrix: Matrix, outputs: Sequence[tuple[int, Converted]]) -> None:
    name, _, view, cut = matrix
    for part, weight in cut.weights.items():
        layout.weights[name + part] = weight
    layout.add(view, cut.stack, cut.held, prefix=name)
    for _, output in outputs:
        stack: list[RowRange] = []  # in as few ranges as can be
        for position, (start, stop), _ in runs([rows[1:] for rows in cut.stack], output.rows):
            weight_name = name + cut.stack[position].weight
            if stack and (stack[-1].weight, stack[-1].stop) == (weight_name, start):
                start = stack.pop().start
            stack.append(RowRange(weight_name, start, stop))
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

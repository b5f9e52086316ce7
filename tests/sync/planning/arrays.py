"""A model as numpy arrays, cut by reshaping and splitting: the oracle for the pure plan.

Every element has a value of its own, so a misplaced one shows.
"""

import re
from collections import Counter
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pgcollection.sync.layout.boxes import all_of, share, whole
from pgcollection.sync.layout.inventory import Architecture, DType, GroupRank, Inventory, TensorInfo
from pgcollection.sync.layout.regions import Geometry, Memory, contiguous_strides, region_of
from pgcollection.sync.planning.plan import plan_transfer
from pgcollection.sync.planning.routes import route_weights

FLOAT32 = DType("float32", 4)


class Sizes(NamedTuple):
    hidden: int = 3
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 2
    ffn: int = 8
    experts: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    tied: bool = False
    zero_centered_norms: bool = False


DENSE = Sizes()
MOE = DENSE._replace(experts=4, expert_ffn=8, shared_ffn=16)


def checkpoint(model, layers=2, vocabulary=21):
    """Whole tensors under Hugging Face's checkpoint names."""
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    shapes = {"model.embed_tokens.weight": (vocabulary, model.hidden)}
    mlps = {"mlp": model.ffn}
    if model.experts:
        mlps = {f"mlp.experts.{n}": model.expert_ffn for n in range(model.experts)}
        mlps["mlp.shared_expert"] = model.shared_ffn
    for n in range(layers):
        layer = {"self_attn.o_proj.weight": (model.hidden, queries)}
        for part, rows in (("q", queries), ("k", keys), ("v", keys)):
            layer[f"self_attn.{part}_proj.weight"] = (rows, model.hidden)
            layer[f"self_attn.{part}_proj.bias"] = (rows,)
        layer["input_layernorm.weight"] = layer["post_attention_layernorm.weight"] = (model.hidden,)
        for mlp, ffn in mlps.items():
            layer[f"{mlp}.gate_proj.weight"] = layer[f"{mlp}.up_proj.weight"] = (ffn, model.hidden)
            layer[f"{mlp}.down_proj.weight"] = (model.hidden, ffn)
        if model.experts:
            layer["mlp.gate.weight"] = (model.experts, model.hidden)
            layer["mlp.gate.e_score_correction_bias"] = (model.experts,)
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (model.hidden,)
    if not model.tied:
        shapes["lm_head.weight"] = (vocabulary, model.hidden)
    tensors, count = {}, 1
    for name, shape in shapes.items():
        tensors[name] = np.arange(count, count + np.prod(shape)).reshape(shape)
        count += np.prod(shape)
    return tensors


def _cut(array, axis, dim=0):
    return np.split(array, axis.size, dim)[axis.rank]


def _padded(array, multiple, value):
    return np.pad(array, ((0, -len(array) % multiple), (0, 0)), constant_values=value)


def _places(tp, pp, dp, ep, expt_tp):
    for stage, rank in product(range(pp), range(tp * dp)):
        yield (
            GroupRank(rank % tp, tp),
            GroupRank(stage, pp),
            GroupRank(rank // expt_tp % ep, ep),
            GroupRank(rank % expt_tp, expt_tp),
        )


def megatron(full, model, tp=1, pp=1, dp=1, ep=1, expt_tp=1, style="local", pad=0, multiple=4):
    """Each rank's inventory and tensors. ``style`` is "local", "te", "stacked" or "legacy"."""
    layers = sum(name.endswith("input_layernorm.weight") for name in full)
    ranks = []
    for axes in _places(tp, pp, dp, ep, expt_tp):
        tensors, stage = {}, axes[1].rank
        embedding = full["model.embed_tokens.weight"]
        if stage == 0:
            padded = _padded(embedding, multiple * tp, pad)
            tensors["embedding.word_embeddings.weight"] = _cut(padded, axes[0])
        for n in np.array_split(range(layers), pp)[stage]:
            layer = _megatron_layer(_under(full, f"model.layers.{n}."), model, axes, style)
            tensors |= {f"decoder.layers.{n}.{name}": array for name, array in layer.items()}
        if stage == pp - 1:
            tensors["decoder.final_layernorm.weight"] = full["model.norm.weight"]
            if pp > 1 or not model.tied:
                padded = _padded(full.get("lm_head.weight", embedding), multiple * tp, pad)
                tensors["output_layer.weight"] = _cut(padded, axes[0])
        infos = tuple(_described(name, a.shape, model, axes) for name, a in tensors.items())
        known = {k: v for k, v in model._asdict().items() if k in Architecture._fields}
        ranks.append((Inventory("megatron", infos, *axes, Architecture(**known)), tensors))
    return ranks


def _described(name, shape, model, axes):
    """What `sharded_state_dict` says of such a tensor; test_sharding.py asks the real one."""
    info, (place, _, ep, expt_tp) = TensorInfo(name, shape, FLOAT32), axes
    if ".experts." in name:
        place, experts = expt_tp, _cut(np.arange(model.experts), ep).tolist()
        if re.search(r"experts\.weight", name):
            rows, columns = shape
            shape = (
                (columns // len(experts), rows)
                if name[-1] == "1"
                else (columns, rows // len(experts))
            )
            info, name = info._replace(transposed=True), f"linear_fc{name[-1]}.weight"
        elif len(shape) == 2:
            experts = [experts[int(re.search(r"(?:_experts\.|weight)(\d+)", name)[1])]]
        info, shape = info._replace(experts=tuple(experts)), shape[-2:]
    full, held = list(shape), list(all_of(shape))
    if "norm" not in name and "router" not in name:
        dim = int("linear_proj" in name or "linear_fc2" in name)
        full[dim] *= place.size
        held[dim] = share([(0, full[dim])], *place, stride=2 if "linear_fc1" in name else 1)
        if "linear_fc1" in name:
            info = info._replace(sections=(("gate", full[0] // 2), ("up", full[0] // 2)))
    return info._replace(global_shape=tuple(full), held=tuple(held))


def _under(tensors, prefix):
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _megatron_mlp(mlp, axis):
    fc1 = np.concatenate([_cut(mlp[f"{part}_proj.weight"], axis) for part in ("gate", "up")])
    return {"linear_fc1.weight": fc1, "linear_fc2.weight": _cut(mlp["down_proj.weight"], axis, 1)}


def _megatron_layer(layer, model, axes, style):
    tp, _, ep, expt_tp = axes
    tensors = {"self_attention.linear_proj.weight": _cut(layer["self_attn.o_proj.weight"], tp, 1)}
    for leaf in ("weight", "bias"):
        parts = [np.split(layer[f"self_attn.{p}_proj.{leaf}"], model.kv_heads) for p in "qkv"]
        fused = np.concatenate([rows for group in zip(*parts, strict=True) for rows in group])
        tensors[f"self_attention.linear_qkv.{leaf}"] = _cut(fused, tp)
    first, second = "input_layernorm.weight", "pre_mlp_layernorm.weight"
    if style == "te":
        first = "self_attention.linear_qkv.layer_norm_weight"
        second = second if model.experts else "mlp.linear_fc1.layer_norm_weight"
    tensors[first] = layer["input_layernorm.weight"]
    tensors[second] = layer["post_attention_layernorm.weight"]
    if not model.experts:
        return tensors | {
            f"mlp.{k}": v for k, v in _megatron_mlp(_under(layer, "mlp."), tp).items()
        }
    shared = _megatron_mlp(_under(layer, "mlp.shared_expert."), tp)
    tensors |= {f"mlp.shared_experts.{name}": array for name, array in shared.items()}
    tensors["mlp.router.weight"] = layer["mlp.gate.weight"]
    tensors["mlp.router.expert_bias"] = layer["mlp.gate.e_score_correction_bias"]
    own = _cut(np.arange(model.experts), ep)
    experts = [_megatron_mlp(_under(layer, f"mlp.experts.{n}."), expt_tp) for n in own]
    for fc in "12":
        name = f"linear_fc{fc}.weight"
        stack = np.stack([expert[name] for expert in experts])
        if style == "stacked":
            tensors[f"mlp.experts.{name}"] = stack
        elif style == "legacy":
            shape = (model.hidden, -1) if fc == "1" else (-1, model.hidden)
            tensors[f"mlp.experts.weight{fc}"] = stack.transpose(0, 2, 1).reshape(shape)
        else:
            for n, array in enumerate(stack):
                key = f"{name}{n}" if style == "te" else f"local_experts.{n}.{name}"
                tensors[f"mlp.experts.{key}"] = array
    return tensors


def hugging_face(full, model, tp=1, dp=1, ep=1, expt_tp=1, fused=False, multiple=1):
    """As an inference engine shards it. ``fused`` packs QKV, gate with up, and all experts."""
    ranks = []
    for axes in _places(tp, 1, dp, ep, expt_tp):
        own = _cut(np.arange(model.experts), axes[2])
        tensors = {
            name: _engine_share(name, array, model, axes, multiple)
            for name, array in full.items()
            if ".experts." not in name or int(name.split(".")[5]) in own
        }
        if fused:
            _fuse(tensors, own)
        ranks.append((Inventory("hugging_face", (), *axes), tensors))
    return ranks


def _engine_share(name, array, model, axes, multiple):
    axis = axes[3] if ".experts." in name else axes[0]
    module = name.split(".")[-2]
    if module in ("k_proj", "v_proj") and axis.size > model.kv_heads:
        first_query_head = axis.rank * model.heads // axis.size
        return np.split(array, model.kv_heads)[first_query_head // (model.heads // model.kv_heads)]
    if module in ("embed_tokens", "lm_head"):
        return _cut(_padded(array, multiple * axis.size, 0), axis)
    if module in ("o_proj", "down_proj"):
        return _cut(array, axis, 1)
    return _cut(array, axis) if module.endswith("_proj") else array


def _fuse(tensors, experts):
    for fused, parts in (("qkv", ("q", "k", "v")), ("gate_up", ("gate", "up"))):
        first = f".{parts[0]}_proj."
        for name in [name for name in tensors if first in name]:
            arrays = [tensors.pop(name.replace(first, f".{part}_proj.")) for part in parts]
            tensors[name.replace(first, f".{fused}_proj.")] = np.concatenate(arrays)
    for name in [name for name in tensors if len(experts) and f"experts.{experts[0]}." in name]:
        head, _, tail = name.partition(f"experts.{experts[0]}.")
        stack = np.stack([tensors.pop(f"{head}experts.{n}.{tail}") for n in experts])
        tensors[f"{head}experts.{tail.removesuffix('.weight')}"] = stack


def inventories(ranks, first=0, dtype=FLOAT32):
    found = {}
    for rank, (inventory, arrays) in enumerate(ranks, first):
        described = {info.name: info for info in inventory.tensors}
        infos = [described.get(k, TensorInfo(k, v.shape, dtype)) for k, v in arrays.items()]
        found[rank] = inventory._replace(tensors=tuple(i._replace(dtype=dtype) for i in infos))
    return found


def match(source, target, first=None, **options):
    """Source ranks start at 0, and target ranks at ``first``: by default, after them."""
    targets = inventories(target, len(source) if first is None else first)
    return route_weights(inventories(source), targets, **options)


class Simulation:
    """Carries out a whole job's plan in one process, and counts what happens to each element."""

    def __init__(
        self,
        source,
        target,
        backend="direct",
        first=None,
        bucket_bytes=2048,
        readers=None,
        **options,
    ):
        first = len(source) if first is None else first
        self.routing, self.readers = match(source, target, first, **options), readers or {}
        self.plan = plan_transfer(self.routing, backend, bucket_bytes, ipc_readers=readers)
        self.source = {
            rank: [np.ascontiguousarray(array) for array in arrays.values()]
            for rank, (_, arrays) in enumerate(source)
        }
        self.expected = dict(enumerate((arrays for _, arrays in target), first))
        self.target, self.writes = (
            {r: [np.full(a.shape, fill) for a in t.values()] for r, t in self.expected.items()}
            for fill in (-1, 0)
        )
        self.have = {r: _memory(self.routing.sources[r], t) for r, t in self.source.items()}
        self.need = {r: _memory(self.routing.targets[r], t) for r, t in self.target.items()}
        self.sent, self.received = Counter(), Counter()
        for stage in self.plan.stages:
            self._run(stage)
        for rank, layout in self.routing.targets.items():
            for piece in layout.padding:
                self._put(rank, region_of(piece, self.need[rank].geometry[piece.view.tensor]), 0)

    def check(self):
        for rank, expected in self.expected.items():
            for n, (name, array) in enumerate(expected.items()):
                assert (self.writes[rank][n] == 1).all(), (rank, name)
                assert (self.target[rank][n] == array).all(), (rank, name)

    def _run(self, stage):
        broadcasts = stage.backend == "broadcast"
        shapes = {name: self.routing.routes[name].shape for name in stage.weights}
        bucket = {name: np.full(shape, -1) for name, shape in shapes.items() if broadcasts}
        moves = [(m.slices, m.hops) for m in stage.traffic.messages]
        moves += [(slices, [(r, r) for r in ranks]) for slices, _, ranks in stage.traffic.local]
        for slices, hops in moves:
            for (sender, receiver), (weight, box) in product(hops, slices):
                values = self._read(sender, weight, box)
                if sender != receiver:
                    self.sent[sender] += values.size
                    self.received[receiver] += values.size
                if broadcasts:
                    assert receiver == stage.root
                    bucket[weight][_slices(box)] = values
                else:
                    self._write(receiver, weight, box, values)
        for (weight, values), rank in product(bucket.items(), self.target):
            self._write(rank, weight, whole(values.shape), values)
        for call in (call for calls in stage.reshards for call in calls):
            values = np.full(shapes[call.weight], -1)
            for rank, box in _mesh_boxes(call.source, values.shape):
                values[_slices(box)] = self._read(rank, call.weight, box)
            for rank, box in _mesh_boxes(call.target, values.shape):
                self._write(rank, call.weight, box, values[_slices(box)])

    def _read(self, rank, weight, box):
        """From the rank's own tensors, and from those that are lent to it."""
        assert rank not in self.readers
        values = np.full([stop - start for start, stop in box], -1)
        for holder in self.source:
            if rank in self.readers.get(holder, [holder]):
                for shared, region in self.have[holder].find(weight, box):
                    values[_slices(shared, box)] = view(self.source[holder], region)
        return values

    def _write(self, rank, weight, box, values):
        for shared, region in self.need[rank].find(weight, box):
            self._put(rank, region, values[_slices(shared, box)])

    def _put(self, rank, region, values):
        view(self.target[rank], region)[...] = values
        view(self.writes[rank], region)[...] += 1


def _memory(layout, arrays):
    memory = Memory()
    geometry = [Geometry(a.shape, contiguous_strides(a.shape), None) for a in arrays]
    memory.add(layout.pieces, dict(enumerate(geometry)))
    return memory


def _mesh_boxes(mesh, shape):
    """What M2N takes each rank to hold, from the mesh and placements alone."""
    for rank, coordinates in enumerate(np.ndindex(*mesh.dims), mesh.start):
        box = list(whole(shape))
        for n, count, dim in zip(coordinates, mesh.dims, mesh.placements, strict=True):
            if dim is not None:
                box[dim] = (n * shape[dim] // count, (n + 1) * shape[dim] // count)
        yield rank, tuple(box)


def _slices(box, within=None):
    corner = [start for start, _ in within or whole([0] * len(box))]
    return tuple(slice(a - at, b - at) for (a, b), at in zip(box, corner, strict=True))


def view(arrays, region):
    flat = arrays[region.tensor].reshape(-1)[region.offset :]
    return as_strided(flat, region.shape, [stride * flat.itemsize for stride in region.strides])

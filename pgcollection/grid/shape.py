"""From arguments to a validated shape: every rule that makes a grid possible is here."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from pgcollection.grid.arguments import SUCCESSORS, integer, items, require_divisor
from pgcollection.grid.errors import GridError, suggest
from pgcollection.grid.partition import AxisLayout, Partition
from pgcollection.grid.remedies import remedies

_AXES = ("tp", "cp", "ep", "dp", "pp", "gtp_remat")
_CALLBACKS = {
    "get_embedding_ranks": "embedding_stages",
    "get_position_embedding_ranks": "position_embedding_stages",
}

# With GTP sequence shards Megatron ignores `order` for the dense layers. The axis `seq` is the
# part of GTP that also counts as context parallelism; `gtp_remat` and `cp` are what remains.
_SEQUENCE_SHARDED_ORDER = ["tp", "seq", "gtp_remat", "cp", "dp", "pp"]


@dataclasses.dataclass(frozen=True)
class Shape:
    """All that decides who is in which group. The same ranks are laid out twice."""

    world_size: int
    dense: AxisLayout
    expert: AxisLayout
    virtual_pipeline_size: int | None
    hierarchical_cp_sizes: tuple[int, ...]
    hybrid_cp_sizes: tuple[int, ...]
    dynamic_cp_sizes: tuple[int, ...]
    optimizer_instances: int
    expert_optimizer_instances: int
    embedding_stages: tuple[tuple[int, ...], ...]
    position_embedding_stages: tuple[tuple[int, ...], ...]
    all_gather_group: bool
    param_all_gather_groups: bool

    @property
    def shards(self) -> int:
        """Ranks over which one optimizer instance spreads a dense weight."""
        return self.dense.size("cp dp") // self.optimizer_instances

    @property
    def expert_shards(self) -> int:
        return self.expert.size("dp") // self.expert_optimizer_instances

    def dense_peers(self) -> Partition:
        """The ranks that hold the same dense shard in different optimizer instances."""
        return self.dense.cut("cp dp", self.optimizer_instances, step=self.shards)

    def expert_peers(self) -> Partition:
        return self.expert.cut("dp", self.expert_optimizer_instances, step=self.expert_shards)


def shape_of(world_size: object, values: Mapping[str, Any], gtp_follows: str = "cp") -> Shape:
    """Validate completed arguments. ``gtp_follows`` is the dense axis that GTP comes after."""

    def fits(tried: Mapping[str, Any]) -> bool:
        try:
            _shape(tried, gtp_follows)
        except GridError:
            return False
        return True

    # The callbacks are the user's code: they run once, on the grid that was asked for.
    plain = {**values, **dict.fromkeys(_CALLBACKS), "world_size": integer("world_size", world_size)}
    try:
        shape = _shape(plain, gtp_follows)
    except GridError as error:
        raise GridError(f"{error} {remedies(plain, fits)}") from None
    changes: dict[str, Any] = {}
    for name, field in _CALLBACKS.items():
        if values[name] is not None:
            chosen = tuple(_ask(name, values[name], ranks) for ranks in shape.dense.over("pp"))
            changes[field] = chosen[:1] if len(set(chosen)) == 1 else chosen
    return dataclasses.replace(shape, **changes)


def _shape(values: Mapping[str, Any], gtp_follows: str) -> Shape:
    """Each error states a rule and the values that break it. `shape_of` adds the way out."""
    dense, expert = _layouts(values, gtp_follows)
    if values["virtual_pipeline_model_parallel_size"] is not None and dense.size("pp") == 1:
        raise GridError(
            "virtual_pipeline_model_parallel_size interleaves the stages of a pipeline, but "
            "pipeline_model_parallel_size is 1."
        )
    for old, new in SUCCESSORS.items():
        if values[old] and values[new]:
            raise GridError(f"{new} replaces {old} in later releases. Set only one of them.")
    levels, cp = values["hierarchical_context_parallel_sizes"], values["context_parallel_size"]
    if levels and math.prod(levels) != cp:
        raise GridError(
            f"hierarchical_context_parallel_sizes must multiply to context_parallel_size {cp}, but "
            f"{' × '.join(map(str, levels))} = {math.prod(levels)}."
        )
    runtime_sizes = _runtime_cp_sizes(values, dense.size("seq cp dp"))
    instances = values["num_distributed_optimizer_instances"]
    expert_instances = values["expert_num_distributed_optimizer_instances"] or instances
    shape = Shape(
        world_size=values["world_size"],
        dense=dense,
        expert=expert,
        virtual_pipeline_size=values["virtual_pipeline_model_parallel_size"],
        hierarchical_cp_sizes=tuple(levels or ()),
        hybrid_cp_sizes=runtime_sizes if values["hybrid_context_parallel"] else (),
        dynamic_cp_sizes=runtime_sizes if values["dynamic_context_parallel"] else (),
        optimizer_instances=instances,
        expert_optimizer_instances=expert_instances,
        embedding_stages=(tuple(sorted({0, dense.size("pp") - 1})),),
        position_embedding_stages=((0,),),
        all_gather_group=values["create_all_gather_group"],
        param_all_gather_groups=values["create_separate_param_all_gather_groups"],
    )
    if max(instances, expert_instances) > 1:
        _check_instances(shape, values)
    return shape


def _layouts(values: Mapping[str, Any], gtp_follows: str) -> tuple[AxisLayout, AxisLayout]:
    tp, pp = values["tensor_model_parallel_size"], values["pipeline_model_parallel_size"]
    cp, ep = values["context_parallel_size"], values["expert_model_parallel_size"]
    gtp, expert_gtp = values["gtp_remat_size"], values["expert_gtp_remat_size"]
    seq, etp = values["gtp_remat_num_sequence_shards"], values["expert_tensor_parallel_size"] or tp
    require_divisor("gtp_remat_num_sequence_shards", seq, "context_parallel_size", cp)
    require_divisor("gtp_remat_num_sequence_shards", seq, "gtp_remat_size", gtp)

    cp_name = "context_parallel_size" + (" / gtp_remat_num_sequence_shards" if seq > 1 else "")
    factors = {"tensor_model_parallel_size": tp, cp_name: cp // seq, "gtp_remat_size": gtp}
    dp = _replicas("dense", factors, values)
    factors = {"expert_tensor_parallel_size": etp, "expert_model_parallel_size": ep}
    expert_dp = _replicas("expert", factors | {"expert_gtp_remat_size": expert_gtp}, values)

    order = _SEQUENCE_SHARDED_ORDER if seq > 1 else _axes(values["order"], gtp_follows)
    sizes = {"tp": tp, "seq": seq, "gtp_remat": gtp // seq, "cp": cp // seq, "dp": dp, "pp": pp}
    dense = _layout(values, order, sizes)
    sizes = {"tp": etp, "ep": ep, "gtp_remat": expert_gtp, "dp": expert_dp, "pp": pp}
    expert = _layout(values, _axes(values["order"], "ep"), sizes)

    ours, theirs = dense.over("pp"), expert.over("pp")
    if ours != theirs:
        raise GridError(
            f"Dense and expert layers must share their pipelines, but under order "
            f"{values['order']!r} the stages lie {ours.within[0][1]} ranks apart for dense layers "
            f"({dense}) and {theirs.within[0][1]} apart for experts ({expert})."
        )
    return dense, expert


def _replicas(kind: str, stage: Mapping[str, int], values: Mapping[str, Any]) -> int:
    """How many copies the grid holds of a model whose pipeline stages have these factors."""
    extent = "local_world_size" if values["local_world_size"] else "world_size"
    ranks, offset = values[extent], values["rank_offset"]
    if offset + ranks > values["world_size"]:
        raise GridError(
            f"The grid must lie within the job, but rank_offset {offset} + {ranks} ranks = "
            f"{offset + ranks} exceeds world_size {values['world_size']}."
        )
    factors = {**stage, "pipeline_model_parallel_size": values["pipeline_model_parallel_size"]}
    product = math.prod(factors.values())
    if ranks % product:
        terms = " × ".join(f"{name} {size}" for name, size in factors.items() if size > 1)
        raise GridError(
            f"{extent} must be a multiple of the ranks that one copy of the {kind} layers "
            f"takes, but {terms} = {product} and {ranks} % {product} = {ranks % product}."
        )
    return int(ranks // product)


def _axes(order: str, gtp_follows: str) -> list[str]:
    """The axes that ``order`` names, with GTP's put in if it is not among them."""
    axes = order.lower().split("-")
    for axis in axes:
        if axis not in _AXES:
            hint = suggest(axis, _AXES)
            raise GridError(f"order {order!r} has the unknown axis {axis!r}. {hint}")
        if axes.count(axis) > 1:
            raise GridError(f"order {order!r} repeats the axis {axis!r}.")
    if "gtp_remat" not in axes:
        place = next((axes.index(axis) + 1 for axis in (gtp_follows, "tp") if axis in axes), 0)
        axes.insert(place, "gtp_remat")
    return axes


def _layout(values: Mapping[str, Any], order: list[str], sizes: Mapping[str, int]) -> AxisLayout:
    for axis, size in sizes.items():
        if size > 1 and axis not in order:
            raise GridError(
                f"order {values['order']!r} lacks the axis {axis!r}, whose size is {size}."
            )
    axes = tuple((axis, sizes[axis]) for axis in order if sizes.get(axis, 1) > 1)
    return AxisLayout(values["rank_offset"], axes)


def _runtime_cp_sizes(values: Mapping[str, Any], total: int) -> tuple[int, ...]:
    """The sizes of the groups into which hybrid or dynamic context parallelism cuts dp × cp."""
    sizes = {total, *(1 << i for i in range(total.bit_length()) if total % (1 << i) == 0)}
    least = values["min_dynamic_context_parallel_size"] if values["dynamic_context_parallel"] else 2
    if values["hybrid_context_parallel"] and total % 2:
        raise GridError(f"hybrid_context_parallel needs an even dp × cp, but {total} % 2 = 1.")
    if values["dynamic_context_parallel"] and least not in sizes:
        raise GridError(
            f"min_dynamic_context_parallel_size must be dp × cp = {total} or a power of two that "
            f"divides it, but is {least}."
        )
    return tuple(size for size in sorted(sizes) if size >= least)


def _check_instances(shape: Shape, values: Mapping[str, Any]) -> None:
    name = "num_distributed_optimizer_instances"
    dense, expert = shape.optimizer_instances, shape.expert_optimizer_instances
    if max(values["gtp_remat_size"], values["expert_gtp_remat_size"]) > 1:
        most = max(dense, expert)
        raise GridError(f"Megatron supports GTP with one optimizer instance, not with {most}.")
    require_divisor(name, dense, "dp × cp", shape.dense.size("cp dp"))
    expert_name = f"expert_{name}" if values[f"expert_{name}"] else name
    require_divisor(expert_name, expert, "the experts' dp", shape.expert.size("dp"))
    # Stock takes the experts' peers for the dense ones too, and adds up unrelated shards.
    ours, theirs = shape.dense_peers(), shape.expert_peers()
    if dense == expert and ours.canonical() != theirs.canonical():
        raise GridError(
            "Dense and expert layers must share their optimizer instances, but under order "
            f"{values['order']!r} the same shard lies on ranks {ours.members(0)} for dense layers "
            f"and on {theirs.members(0)} for experts."
        )


def _ask(name: str, callback: Any, pipeline: list[int]) -> tuple[int, ...]:
    """What an embedding callback chooses, as stage numbers: the plan keeps no callable."""
    try:
        answer = callback(list(pipeline))
    except Exception as error:
        raise GridError(f"{name}({pipeline}) raised {error!r}.") from error
    if answer is None:
        raise GridError(f"{name}({pipeline}) returned None. Return a list of those ranks.")
    answer = items(f"The result of {name}", answer, "ranks")
    ranks = [integer(f"A rank from {name}", rank, least=0) for rank in answer]
    if not set(ranks) <= set(pipeline) or len(set(ranks)) < len(ranks):
        raise GridError(
            f"{name} must return distinct ranks of the pipeline that it is given, but for "
            f"{pipeline} it returned {ranks}. Return global ranks, not stage numbers, each once."
        )
    return tuple(sorted(map(pipeline.index, ranks)))

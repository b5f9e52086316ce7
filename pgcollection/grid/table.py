"""The groups of a standard Megatron grid: one row each, in megatron-core 0.21's order."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

from pgcollection.grid.partition import AxisLayout, Groups, Stages
from pgcollection.grid.shape import Shape

#: A row's groups; or the name of an earlier field, whose very objects it shares; or None, where
#: the grid has no such group. A list or dict field gives one of these for each level or size.
Rule = Callable[[Shape], Groups | str | Mapping[int, Groups | str] | None]

#: The lane of groups whose collectives Megatron awaits before it issues another.
IN_TURN = "in turn"
# The other lanes: "gradients" joins dp to dp_cp, as Megatron's DDP does when it has no dp_cp;
# "dispatch" holds the groups on which tokens travel to their experts; and "norms" is apart from mp
# because the optimizer sums the gradient norm in another order when the two are one object.


@dataclasses.dataclass(frozen=True)
class Row:
    field: str
    description: str  #: torch's ``group_desc``; ``{}`` takes the level or size
    config: str  #: its name in the NCCL YAML file
    rule: Rule
    lane: str | None = None  #: only rows of one lane may share a communicator; None shares none
    gloo: bool = False  #: it has a Gloo mirror
    loop: str | None = None  #: made in turns with this field's groups, parent by parent
    optional: bool = False  #: made only for a Megatron whose collection has the field


@dataclasses.dataclass(frozen=True)
class Span:
    """The commonest rule: the groups that vary along some axes of one layout."""

    layout: str
    axes: str
    without_gtp: str | None = None  #: the field that it is where the layout has no GTP axis

    def __call__(self, shape: Shape) -> Groups | str:
        layout: AxisLayout = getattr(shape, self.layout)
        if self.without_gtp and layout.size("seq gtp_remat") == 1:
            return self.without_gtp
        return layout.over(self.axes)


_dense, _expert = functools.partial(Span, "dense"), functools.partial(Span, "expert")


def _intra_dp_cp(s: Shape) -> Groups | str:
    return s.dense.cut("cp dp", s.shards) if s.optimizer_instances > 1 else "dp_cp"


def _runtime_cp(s: Shape, sizes: tuple[int, ...]) -> Mapping[int, Groups | str]:
    cuts = {size: s.dense.cut("seq cp dp", size) for size in sizes}
    return {size: "dp_cp" if cut == s.dense.over("cp dp") else cut for size, cut in cuts.items()}


def _dynamic_tp_cp(s: Shape) -> Mapping[int, Groups | str]:
    if s.dense.size("tp") == 1:
        return {size: f"dynamic_cp[{size}]" for size in s.dynamic_cp_sizes}
    return {size: s.dense.cut("seq cp dp", size, keep="tp") for size in s.dynamic_cp_sizes}


def _hcp(s: Shape) -> Mapping[int, Groups]:
    sizes = s.hierarchical_cp_sizes
    return {
        level: s.dense.cut("seq cp", size, step=math.prod(sizes[:level]))
        for level, size in enumerate(sizes)
    }


def _intra_expt_dp(s: Shape) -> Groups | str:
    return s.expert.cut("dp", s.expert_shards) if s.expert_optimizer_instances > 1 else "expt_dp"


def _inter_expt_dist_opt(s: Shape) -> Groups | None:
    return s.expert_peers() if s.expert_optimizer_instances > 1 else None


def _inter_dist_opt(s: Shape) -> Groups | str | None:
    if s.optimizer_instances == 1:
        return None
    same = s.optimizer_instances == s.expert_optimizer_instances
    return "inter_expt_dist_opt" if same else s.dense_peers()


def _dp_cp_ag(s: Shape) -> Groups | None:
    if s.param_all_gather_groups:
        return s.dense.cut("cp dp", s.shards)
    return s.dense.over("cp dp") if s.all_gather_group else None


def _expt_dp_ag(s: Shape) -> Groups | None:
    wanted = s.param_all_gather_groups and s.expert.size("ep") > 1
    return s.expert.cut("dp", s.expert_shards) if wanted else None


# fmt: off
ROWS = (
    Row("gtp_remat", "GTP_WEIGHT_REMAT_GROUP", "gtp_remat",
        _dense("seq gtp_remat"), optional=True),
    Row("dp_cp", "DATA_PARALLEL_GROUP_WITH_CP", "dp_cp", _dense("cp dp"), "gradients", gloo=True),
    Row("intra_dp_cp", "INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP", "intra_dp_cp",
        _intra_dp_cp, gloo=True, loop="dp_cp"),
    Row("dynamic_cp", "HYBRID_DP_CP_GROUP_{}", "dp_cp",
        lambda s: _runtime_cp(s, s.hybrid_cp_sizes)),
    Row("dynamic_cp", "DYNAMIC_DP_CP_GROUP_{}", "dp_cp",
        lambda s: _runtime_cp(s, s.dynamic_cp_sizes)),
    Row("dynamic_tp_cp", "DYNAMIC_TENSOR_DATA_CONTEXT_GROUP_{}", "tp_cp",
        _dynamic_tp_cp, optional=True),
    Row("dp", "DATA_PARALLEL_GROUP", "dp", _dense("dp"), "gradients", gloo=True),
    Row("dp_gtp_remat", "DATA_PARALLEL_GROUP_WITH_GTP_REMAT", "gtp_remat_dp",
        _dense("gtp_remat dp", without_gtp="dp"), IN_TURN),
    Row("dp_cp_gtp_remat", "DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT", "gtp_remat_dp_cp",
        _dense("seq gtp_remat cp dp", without_gtp="dp_cp")),
    Row("cp", "CONTEXT_PARALLEL_GROUP", "cp", _dense("seq cp")),
    Row("hcp", "HIERARCHICAL_CONTEXT_PARALLEL_GROUP_L{}", "hcp", _hcp, loop="cp"),
    Row("mp", "MODEL_PARALLEL_GROUP", "mp", _dense("tp seq gtp_remat pp"), IN_TURN),
    Row("tp", "TENSOR_MODEL_PARALLEL_GROUP", "tp", _dense("tp"), IN_TURN),
    Row("pp", "PIPELINE_MODEL_PARALLEL_GROUP", "pp", _dense("pp")),
    Row("embd", "EMBEDDING_GROUP", "embd",
        lambda s: Stages(s.dense.over("pp"), s.embedding_stages), IN_TURN, loop="pp"),
    Row("pos_embd", "POSITION_EMBEDDING_GROUP", "pos_embd",
        lambda s: Stages(s.dense.over("pp"), s.position_embedding_stages), IN_TURN, loop="pp"),
    Row("tp_dp_cp", "TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP", "tp_dp_cp",
        _dense("tp seq gtp_remat cp dp"), IN_TURN),
    Row("tp_dp", "TENSOR_AND_DATA_PARALLEL_GROUP", "tp_dp", _dense("tp gtp_remat dp"), IN_TURN),
    Row("tp_cp", "TENSOR_AND_CONTEXT_PARALLEL_GROUP", "tp_cp", _dense("tp seq cp"), IN_TURN),
    Row("expt_gtp_remat", "EXPERT_GTP_WEIGHT_REMAT_GROUP", "expt_gtp_remat",
        _expert("gtp_remat"), optional=True),
    Row("ep", "EXPERT_MODEL_PARALLEL_GROUP", "ep", _expert("ep"), "dispatch"),
    Row("expt_tp", "EXPERT_TENSOR_PARALLEL_GROUP", "ep_tp", _expert("tp"), IN_TURN),
    Row("tp_ep", "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP", "tp_ep_mp",
        _expert("tp ep"), "dispatch"),
    Row("tp_ep_pp", "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP", "tp_ep_pp",
        _expert("tp ep pp"), "norms"),
    Row("tp_ep_pp_with_egtp_remat", "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP_WITH_EGTP",
        "tp_ep_gtp_remat_pp", _expert("tp ep gtp_remat pp"), "norms", optional=True),
    Row("expt_dp", "EXPERT_DATA_PARALLEL_GROUP", "ep_dp", _expert("dp"), gloo=True),
    Row("intra_expt_dp", "HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_L0", "intra_ep_dp",
        _intra_expt_dp, gloo=True, loop="expt_dp"),
    Row("inter_expt_dist_opt", "HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_L1", "inter_ep_dp",
        _inter_expt_dist_opt, gloo=True, loop="expt_dp"),
    Row("expt_dp_gtp_remat", "EXPERT_DATA_PARALLEL_GROUP_WITH_GTP_REMAT", "ep_gtp_remat_dp",
        _expert("gtp_remat dp", without_gtp="expt_dp")),
    Row("inter_dist_opt", "INTER_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP", "inter_ep_dp",
        _inter_dist_opt),
    Row("intra_dist_opt", "INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP", "intra_dist_opt_instance",
        lambda s: s.expert.cut("dp", s.expert_shards, keep="tp ep gtp_remat pp"), "norms"),
    Row("dp_cp_ag", "DATA_PARALLEL_GROUP_WITH_CP_AG", "dp_cp", _dp_cp_ag),
    Row("expt_dp_ag", "EXPERT_DATA_PARALLEL_GROUP_AG", "ep_dp", _expt_dp_ag),
)
# fmt: on

#: Every field that we know, Gloo mirrors included.
FIELDS = (*dict.fromkeys(row.field for row in ROWS), *(f"{r.field}_gloo" for r in ROWS if r.gloo))
#: The groups along one axis, which are what people look for first.
BASIC_FIELDS = ("tp", "gtp_remat", "cp", "dp", "pp", "expt_tp", "ep", "expt_gtp_remat", "expt_dp")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row applied to a shape. ``name`` is the field, with ``[level]`` or ``[size]`` if any."""

    name: str
    row: Row
    description: str
    groups: Groups
    same_as: str | None


def entries(shape: Shape) -> dict[str, Entry]:
    """The groups that a grid of this shape has, by name, in order of creation."""
    found: dict[str, Entry] = {}
    for row in ROWS:
        result = row.rule(shape)
        for key, groups in result.items() if isinstance(result, Mapping) else [(None, result)]:
            name = row.field if key is None else f"{row.field}[{key}]"
            if isinstance(groups, str):
                found[name] = dataclasses.replace(found[groups], name=name, row=row, same_as=groups)
            elif groups is not None:
                found[name] = Entry(name, row, row.description.format(key), groups, None)
    return found


def gloo_description(description: str) -> str:
    stem, level = description[:-3], description[-3:]
    return f"{stem}_GLOO{level}" if level in ("_L0", "_L1") else f"{description}_GLOO"


def field_of_description(description: str) -> str | None:
    """The field that a group of stock Megatron's, or of ours, was made for."""
    for row in ROWS:
        stem, numbered, _ = row.description.partition("{}")
        key = description.removeprefix(stem)
        if numbered and key != description and key.isdecimal():
            return f"{row.field}[{key}]"
        if description == row.description:
            return row.field
        if row.gloo and description == gloo_description(row.description):
            return f"{row.field}_gloo"
    return None

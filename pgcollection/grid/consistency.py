"""What one rank's groups must satisfy to be part of one grid.

The rules ask for sizes, containment and overlap only, never for strides, so a grid that was laid
out by hand over some topology passes as a standard one does.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

from pgcollection.grid.ranges import name_ranks

# A group that is not set has one rank, if it is one of these; any other is simply unknown.
_GTP_AXES = ("gtp_remat", "expt_gtp_remat")

_PRODUCTS = (
    ("mp", ("tp", "gtp_remat", "pp")),
    ("dp_cp", ("dp", "cp")),
    ("tp_cp", ("tp", "cp")),
    ("tp_dp_cp", ("tp", "gtp_remat", "dp_cp")),
    ("dp_cp_gtp_remat", ("dp_cp", "gtp_remat")),
    ("dp_cp", ("intra_dp_cp", "inter_dist_opt")),
    ("tp_ep", ("expt_tp", "ep")),
    ("tp_ep_pp", ("expt_tp", "ep", "pp")),
    ("tp_ep_pp_with_egtp_remat", ("tp_ep_pp", "expt_gtp_remat")),
    ("expt_dp_gtp_remat", ("expt_dp", "expt_gtp_remat")),
    ("expt_dp", ("intra_expt_dp", "inter_expt_dist_opt")),
    ("intra_dist_opt", ("tp_ep_pp", "expt_gtp_remat", "intra_expt_dp")),
)
_INDEPENDENT = (
    ("tp", "cp", "dp", "pp"),
    ("tp", "gtp_remat", "dp_cp", "pp"),
    ("expt_tp", "ep", "expt_gtp_remat", "expt_dp", "pp"),
)
_WITHIN = (
    ("pp", ("embd", "pos_embd")),
    ("tp_dp_cp", ("cp", "dp", "expt_tp", "ep", "expt_dp", "expt_gtp_remat")),
    ("dp_cp_gtp_remat", ("dp_gtp_remat",)),
    ("dp_gtp_remat", ("dp",)),
    ("dp_cp", ("dp_cp_ag",)),
    ("expt_dp", ("expt_dp_ag",)),
)
_MIRRORED = ("intra_dp_cp", "intra_expt_dp")


@dataclasses.dataclass(frozen=True)
class RankGroups:
    """The global ranks of one rank's groups. None stands for itself: one rank, to Megatron."""

    rank: int
    groups: Mapping[str, Sequence[int] | None]

    def without(self, names: Iterable[str]) -> Self:
        unknown = set(names)
        return type(self)(self.rank, {n: g for n, g in self.groups.items() if n not in unknown})

    def knows(self, *names: str) -> bool:
        return all(name in self.groups or name in _GTP_AXES for name in names)

    def members(self, name: str) -> set[int]:
        return set(self.groups.get(name) or [self.rank])

    def position(self, name: str) -> int:
        """This rank's place in the group."""
        return (self.groups.get(name) or [self.rank]).index(self.rank)

    def size(self, *names: str) -> int:
        return math.prod(len(self.groups.get(name) or [self.rank]) for name in names)

    def show(self, name: str) -> str:
        ranks = self.groups.get(name)
        return f"{name} ({'None' if ranks is None else name_ranks(ranks)})"

    def product(self, names: Sequence[str]) -> str:
        shown = [name for name in names if name not in _GTP_AXES or self.size(name) > 1]
        return f"{' × '.join(f'{name} {self.size(name)}' for name in shown)} = {self.size(*names)}"


def faults(view: RankGroups) -> Iterator[str]:
    """Every rule that the groups break. A rule is passed over if one of its groups is unknown."""
    levels = tuple(name for name in view.groups if name.startswith("hcp["))
    for whole, parts in (*_PRODUCTS, *([("cp", levels)] if levels else [])):
        yield from _product_faults(view, whole, parts)
    pairs = dict.fromkeys(p for axes in _INDEPENDENT for p in itertools.combinations(axes, 2))
    for one, other in pairs:
        if len(common := view.members(one) & view.members(other)) > 1:
            yield f"{one} and {other} may share only this rank, but share {name_ranks(common)}"
    for whole, parts in _WITHIN:
        if view.knows(whole):
            yield from _outside(view, whole, parts)
    for name in _MIRRORED:
        mirror = view.groups.get(f"{name}_gloo")
        if mirror and view.knows(name) and mirror != view.groups[name]:
            yield f"{view.show(f'{name}_gloo')} must have the ranks of {view.show(name)}"
    stage, experts = _stage(view), (*_one_copy_of_the_experts(view), "expt_dp")
    if view.knows(*stage, *experts) and view.size(*stage) != view.size(*experts):
        yield (
            f"the expert groups must tile a pipeline stage, {view.product(stage)}, but "
            f"{view.product(experts)}, with {view.show('expt_dp')}"
        )


def _product_faults(view: RankGroups, whole: str, parts: Sequence[str]) -> Iterator[str]:
    if not view.knows(whole):
        return
    # GTP's sequence shards belong to cp and to gtp_remat, and hold no copies of a weight.
    overlap = len(view.members("cp") & view.members("gtp_remat")) if parts == ("dp", "cp") else 1
    if view.knows(*parts) and view.size(whole) * overlap != view.size(*parts):
        yield f"{view.show(whole)} must have as many ranks as {view.product(parts)}"
    else:
        yield from _outside(view, whole, parts if overlap == 1 else ["dp"])


def _outside(view: RankGroups, whole: str, parts: Sequence[str]) -> Iterator[str]:
    members = view.members(whole)
    for part in parts:
        if not view.members(part) <= members:
            yield f"{view.show(whole)} must contain {view.show(part)}"


def _stage(view: RankGroups) -> tuple[str, ...]:
    """Groups that multiply to a pipeline stage, or to as much of one as is known."""
    ways = (("tp_dp_cp",), ("tp", "gtp_remat", "dp_cp"), ("tp", "dp", "cp"))
    return max(ways, key=lambda names: view.size(*names))


def _one_copy_of_the_experts(view: RankGroups) -> tuple[str, ...]:
    if view.knows("expt_tp"):
        return ("expt_tp", "ep", "expt_gtp_remat")
    # Megatron's default for the experts' tensor parallelism is that of the dense layers.
    return ("tp_ep", "expt_gtp_remat") if view.knows("tp_ep") else ("tp", "ep", "expt_gtp_remat")


def expert_replication(view: RankGroups) -> str | None:
    """The arithmetic that shows several ranks to hold the same experts, if it does."""
    stage, experts = _stage(view), _one_copy_of_the_experts(view)
    if view.size(*stage) <= view.size(*experts):
        return None
    return (
        f"a pipeline stage has {view.product(stage)} ranks and one copy of its experts takes "
        f"{view.product(experts)}, so the experts are replicated"
    )

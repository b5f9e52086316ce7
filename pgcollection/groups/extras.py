"""What a standard grid has beyond the fields of ``ProcessGroupCollection``."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from pgcollection.compat.megatron.layout import UnknownGroup
from pgcollection.grid.errors import GridError
from pgcollection.grid.plan import GridPlan
from pgcollection.groups.require import check_is_collection

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclasses.dataclass(frozen=True, eq=False)
class StandardGridExtras:
    """The plan, and the groups for which some release's collection has no field.

    A group is None where it was not made, or this rank is not in it. The builder returns this.

    Attributes:
        plan: Who is in which group.
        virtual_pipeline_model_parallel_size: The value that the builder was given.
        dp_gloo: The Gloo mirror of ``dp``. The other ``*_gloo`` attributes are named likewise.
        tp_dp: Tensor and data parallel, without context parallel.
        amax: What ``get_amax_reduction_group()`` gives.
        hybrid_cp: The groups of hybrid or dynamic context parallelism, by size.
        dp_cp_ag: The group that gathers parameters, if one was asked for.

    Example:
        ```python
        from pgcollection import build_process_group_collection

        _, extras = build_process_group_collection(tensor_model_parallel_size=2)
        assert extras.plan.ranks("tp", 3) == [2, 3]
        ```
    """

    __module__ = "pgcollection"

    plan: GridPlan
    virtual_pipeline_model_parallel_size: int | None
    dp_gloo: ProcessGroup | None
    dp_cp_gloo: ProcessGroup | None
    intra_dp_cp_gloo: ProcessGroup | None
    expt_dp_gloo: ProcessGroup | None
    intra_expt_dp_gloo: ProcessGroup | None
    inter_expt_dist_opt_gloo: ProcessGroup | None
    tp_dp: ProcessGroup | None
    amax: ProcessGroup | None
    hybrid_cp: Mapping[int, ProcessGroup]
    dp_cp_ag: ProcessGroup | None
    _fields: Mapping[str, Any] = dataclasses.field(repr=False)
    _created: tuple[ProcessGroup, ...] = dataclasses.field(repr=False)

    def __deepcopy__(self, memo: object) -> Self:
        """Groups are handles, which a copy of whatever holds them should share."""
        return self


def fields_in(extras: StandardGridExtras | None) -> Mapping[str, Any]:
    """Every group of the grid by field, the collection's too, for the rest of this package."""
    return extras._fields if extras else {}


def created_in(extras: StandardGridExtras | None) -> tuple[ProcessGroup, ...]:
    return extras._created if extras else ()


def all_fields(
    pg_collection: object, extras: StandardGridExtras | None, owner: str
) -> dict[str, Any]:
    """The fields of both of a public function's arguments, once they are seen to be one grid's."""
    check_is_collection(pg_collection, owner)
    groups = {group for _, group in each_group(vars(pg_collection))}
    if extras is not None and groups and groups.isdisjoint(extras._created):
        raise GridError(
            f"{owner} got the extras of another grid, {extras.plan}. Pass the two values that one "
            "call of build_process_group_collection returned."
        )
    return {**fields_in(extras), **vars(pg_collection)}


def each_group(fields: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """The values that were made, with those of list and dict fields named as in a plan."""
    for name, value in fields.items():
        if isinstance(value, list | tuple | Mapping):
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}[{key}]", group) for key, group in parts if group is not None)
        elif value is not None and not isinstance(value, UnknownGroup):
            yield name, value

"""A grid as a value."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Unpack

from pgcollection.grid.arguments import Arguments, complete, integer
from pgcollection.grid.errors import GridError, suggest
from pgcollection.grid.partition import Groups, Listed
from pgcollection.grid.shape import Shape, shape_of
from pgcollection.grid.table import FIELDS, Entry, entries


@dataclasses.dataclass(frozen=True, repr=False)
class GridPlan:
    """Who is in which group. Get one from `plan_grid`.

    Plans that describe the same groups are equal, however their arguments were spelled.

    Example:
        ```python
        from pgcollection import plan_grid

        plan = plan_grid(8, tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
        assert plan.groups("mp") == [[0, 1, 4, 5], [2, 3, 6, 7]]
        assert plan.ranks("pos_embd", 5) is None
        ```
    """

    __module__ = "pgcollection"

    _shape: Shape

    def __repr__(self) -> str:
        last = self.rank_offset + self.local_world_size - 1
        return (
            f"GridPlan(ranks {self.rank_offset}-{last} of {self.world_size}; "
            f"dense: {self._shape.dense}; expert: {self._shape.expert})"
        )

    @property
    def world_size(self) -> int:
        """The ranks of the whole job."""
        return self._shape.world_size

    @property
    def rank_offset(self) -> int:
        """The grid's first global rank."""
        return self._shape.dense.first

    @property
    def local_world_size(self) -> int:
        """The ranks of this grid."""
        return self._shape.dense.size("tp seq gtp_remat cp dp pp")

    @property
    def fields(self) -> tuple[str, ...]:
        """The groups that this grid has, in order of creation, Gloo mirrors apart.

        A list or dict field has one name for each item: ``hcp[0]``, ``dynamic_cp[4]``.
        """
        return tuple(table_of(self))

    def groups(self, field: str) -> list[list[int]]:
        """List the groups of one field.

        Args:
            field: A name from `fields`, such as ``"tp"``.

        Returns:
            The global ranks of each group. The list is empty if this grid lacks the field.

        Raises:
            GridError: No grid has such a field.
        """
        return list(self._find(field))

    def ranks(self, field: str, rank: int) -> list[int] | None:
        """Find one rank's group, without listing the others.

        Args:
            field: A name from `fields`, such as ``"tp"``.
            rank: A global rank.

        Returns:
            The global ranks of its group, ascending, or None if it is in no group of that field.

        Raises:
            GridError: No grid has such a field, or ``rank`` is negative or no integer.
        """
        return self._find(field).ranks(integer("rank", rank, least=0))

    def _find(self, field: str) -> Groups:
        table = table_of(self)
        name = field.removesuffix("_gloo") if field in FIELDS else field
        if name in table:
            return table[name].groups
        if parts := [part for part in table if part.startswith(f"{name}[")]:
            raise GridError(f"{field!r} holds several groups. Ask for one of {', '.join(parts)}.")
        if name not in FIELDS:
            raise GridError(f"There is no group {field!r}. {suggest(field, [*FIELDS, *table])}")
        return Listed(0, {})


def plan_grid(world_size: int, **arguments: Unpack[Arguments]) -> GridPlan:
    """Lay ``world_size`` ranks out as ``initialize_model_parallel`` would with these arguments.

    Arguments that say how groups are made (timeouts, backends) are passed over, so one dict can
    serve this function and the builder. The call needs no job, and is not collective.

    Args:
        world_size: The number of ranks in the job.
        **arguments: Those of ``initialize_model_parallel``, in any release from 0.16 to 0.21.

    Returns:
        The plan, which says who is in which group.

    Raises:
        GridError: The grid is impossible. The message has the arithmetic and the values that fit.

    Example:
        ```python
        from pgcollection import plan_grid

        plan = plan_grid(8, tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
        assert plan.ranks("pp", 5) == [1, 5]
        ```
    """
    return GridPlan(shape_of(world_size, complete(arguments)))


def shape_in(plan: GridPlan) -> Shape:
    """The plan's sizes and layouts, for the rest of this package."""
    return plan._shape


@functools.lru_cache(maxsize=32)
def table_of(plan: GridPlan) -> Mapping[str, Entry]:
    """The plan's groups by name, for the rest of this package."""
    return entries(plan._shape)

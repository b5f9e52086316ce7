"""Work out the grid from what is known of it, so as to tell whom a group holds."""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pgcollection.diagnose.model import Group, JobLog, compact
from pgcollection.grid.arguments import Arguments
from pgcollection.grid.errors import GridError
from pgcollection.grid.partition import Groups
from pgcollection.grid.plan import plan_grid, table_of
from pgcollection.grid.table import Entry, field_of_description

AXES = ("tp", "cp", "ep", "dp", "pp")
_ORDERS = ("tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp")
_PIPELINE_FIELDS = ("pp", "mp", "embd", "pos_embd")
_DENSE_FIELDS = ("tp", "cp", "dp", "dp_cp", "tp_cp", "tp_dp", "tp_dp_cp", *_PIPELINE_FIELDS)
_EXPERT_FIELDS = ("ep", "expt_tp", "tp_ep", "tp_ep_pp", "expt_dp")
_MAX_TP, _MAX_PP, _MAX_CP_OR_EP = 16, 128, 512
"""The sizes that are searched. Larger ones need the grid's flags."""
_MAX_SIGHTINGS = 64
"""For each field. Every candidate grid is held against each, and a few already rule it out."""
_MAX_GROUP = 1 << 15
"""The members of a larger group are not listed, and count as unknown."""

Table = Mapping[str, Entry]


@functools.cache
def field_of(description: str) -> str | None:
    return "world" if description == "default_pg" else field_of_description(description)


def label(group: Group) -> str:
    """The group's field if it has one; else whatever its maker called it."""
    if field := field_of(group.description):
        return field
    if group.description not in ("", "undefined"):
        return group.description
    return "an unnamed group" if group.name in ("", "?") else f"group {group.name}"


class _Sighting(NamedTuple):
    """A rank's position in one of its groups, as a log gives it."""

    field: str
    rank: int
    group_rank: int


class KnownGrid:
    """Every standard grid that fits the evidence. What they all agree on is taken as known."""

    def __init__(self, world_size: int, dense: list[Table], expert: list[Table]) -> None:
        self.world_size = world_size
        self._dense, self._expert = dense, expert
        self._layouts_of: dict[str, dict[Groups, dict[int, Sequence[int]]]] = {}

    def members(self, field: str | None, rank: int) -> Sequence[int]:
        """Of the rank's group, or none if the grids that fit differ on them."""
        options = set(self._options(field, rank))
        return options.pop() if len(options) == 1 else ()

    def sure_members(self, field: str | None, rank: int) -> Collection[int]:
        options = sorted(self._options(field, rank), key=len) or [()]
        return {each for each in options[0] if all(each in option for option in options)}

    def field_with(self, ranks: Sequence[int]) -> str:
        """The first field that has a group of just these ranks, or ""."""
        fields = ("world", *AXES, *_DENSE_FIELDS, *_EXPERT_FIELDS)
        return next((f for f in fields if self.members(f, ranks[0]) == compact(ranks)), "")

    def coordinates(self, rank: int) -> dict[str, int]:
        """The rank's position on each axis that is known, and longer than one."""
        coordinates = {}
        for axis in AXES:
            options = self._options(axis, rank)
            if options and all(len(option) > 1 for option in options):
                positions = {option.index(rank) for option in options}
                if len(positions) == 1:
                    coordinates[axis] = positions.pop()
        return coordinates

    def _options(self, field: str | None, rank: int) -> list[Sequence[int]]:
        """The members of the rank's group, in each way that it may lie."""
        if field == "world":
            return [range(self.world_size)]
        options = []
        for groups, members_of in self._layouts(field or "").items():
            if rank not in members_of:
                members = compact(groups.ranks(rank) or ()) if groups.size <= _MAX_GROUP else ()
                also = members if self.world_size <= _MAX_GROUP else ()
                members_of |= dict.fromkeys((rank, *also), members)
            options.append(members_of[rank])
        return options

    def _layouts(self, field: str) -> dict[Groups, dict[int, Sequence[int]]]:
        """Each way in which the groups of this field may lie, with those looked up so far."""
        if field not in self._layouts_of:
            tables = self._dense if field in _DENSE_FIELDS else self._expert
            is_given = self._dense is self._expert  # A search varies only the common sizes.
            is_known = is_given or field in _DENSE_FIELDS + _EXPERT_FIELDS
            self._layouts_of[field] = {
                table[field].groups.canonical(): {}
                for table in tables
                if is_known and field in table
            }
        return self._layouts_of[field]


def learn_grid(log: JobLog, world_size: int, given: Arguments, notes: list[str]) -> KnownGrid:
    """From the arguments that the user gave, or else those in the log, or else its groups.

    Raises:
        GridError: The arguments that the user gave fit no job of this size, or not this log.
    """
    sightings = _sightings(log)
    if arguments := given or log.grid:
        try:
            tables = [_checked_table(world_size, arguments, sightings)]
            return KnownGrid(world_size, tables, tables)
        except GridError:
            if given:
                raise
            notes.append("The arguments in the log do not fit its groups, and were passed over.")
    return _search(world_size, sightings)


def ranks_in_a_replica(arguments: Arguments) -> int:
    """The number that the size of any job on this grid is a multiple of."""
    tp = arguments.get("tensor_model_parallel_size", 1)
    dense = tp * arguments.get("context_parallel_size", 1)
    expert = (arguments.get("expert_tensor_parallel_size") or tp) * arguments.get(
        "expert_model_parallel_size", 1
    )
    return max(math.lcm(dense, expert) * arguments.get("pipeline_model_parallel_size", 1), 1)


def _checked_table(world_size: int, arguments: Arguments, sightings: list[_Sighting]) -> Table:
    table = table_of(plan_grid(world_size, **arguments))
    for sighting in sightings:
        if not _fits(table, [sighting]):
            raise GridError(
                f"The log has rank {sighting.rank} at position {sighting.group_rank} of its "
                f"{sighting.field} group, which that grid on {world_size} ranks does not. Correct "
                "the grid flags or --world-size, or leave them out."
            )
    return table


def _sightings(log: JobLog) -> list[_Sighting]:
    """For each field, the first and last rank at each position, or an even sample of those."""
    ranks_at: dict[tuple[str, int], list[int]] = {}
    for rank, process in sorted(log.ranks.items()):
        for group in (wait.group for wait in process.waits if wait.group):
            if (field := field_of(group.description)) in _DENSE_FIELDS + _EXPERT_FIELDS:
                ranks_at.setdefault((field or "", group.group_rank), []).append(rank)
    sightings: list[_Sighting] = []
    for field, keys in itertools.groupby(sorted(ranks_at), key=lambda key: key[0]):
        seen = [_Sighting(field, ranks_at[key][end], key[1]) for key in keys for end in (0, -1)]
        sightings += seen[:: -(1 + len(seen) // _MAX_SIGHTINGS)]
    return sightings


def _search(world_size: int, sightings: list[_Sighting]) -> KnownGrid:
    """The dense and the expert layouts share only their pipeline, so they are matched apart."""
    dense_sightings = [each for each in sightings if each.field in _DENSE_FIELDS]
    expert_sightings = [each for each in sightings if each.field in _EXPERT_FIELDS]
    dense: list[Table] = []
    expert: list[Table] = []
    for pp, order in itertools.product(
        _divisors(world_size, _MAX_PP), _ORDERS if sightings else ()
    ):
        tables = list(_tables(world_size, pp, order))
        dense_fits = [table for table in tables if _fits(table, dense_sightings)]
        expert_fits = [table for table in tables if _fits(table, expert_sightings)]
        if dense_fits and expert_fits:
            dense += dense_fits
            expert += expert_fits if expert_sightings else []
    return KnownGrid(world_size, dense, expert)


def _tables(world_size: int, pp: int, order: str) -> Iterator[Table]:
    """Each stands for one dense layout, and for the expert layout of the same sizes."""
    for tp in _divisors(world_size // pp, _MAX_TP):
        for size in _divisors(world_size // pp // tp, _MAX_CP_OR_EP):
            arguments = Arguments(
                tensor_model_parallel_size=tp,
                context_parallel_size=size,
                expert_model_parallel_size=size,
                pipeline_model_parallel_size=pp,
                order=order,
            )
            yield table_of(plan_grid(world_size, **arguments))


def _fits(table: Table, sightings: Iterable[_Sighting]) -> bool:
    for field, rank, group_rank in sightings:
        if field not in table:
            return False
        groups = table[field].groups
        if groups.size <= _MAX_GROUP and rank not in (groups.ranks(rank) or [])[group_rank:][:1]:
            return False
    return True


def _divisors(number: int, limit: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, limit) + 1) if number % divisor == 0]

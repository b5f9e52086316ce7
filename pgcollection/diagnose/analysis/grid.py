"""Work out the grid from what is known of it: whom a group holds, and where a rank lies."""

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized

from pgcollection.diagnose.model import Evidence, Group, compact
from pgcollection.diagnose.report import Side, field_of
from pgcollection.grid.arguments import Arguments
from pgcollection.grid.errors import GridError
from pgcollection.grid.partition import Groups
from pgcollection.grid.plan import plan_grid, table_of
from pgcollection.grid.remedies import divisors
from pgcollection.grid.table import Entry

_AXES = ("tp", "cp", "ep", "dp", "pp")
_ORDERS = ("tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp")
_DENSE = ("tp", "cp", "dp", "dp_cp", "tp_cp", "tp_dp", "tp_dp_cp", "pp", "mp", "embd", "pos_embd")
_EXPERT = ("ep", "expt_tp", "tp_ep", "tp_ep_pp", "expt_dp")
_MAX_TP, _MAX_PP, _MAX_CP = 16, 128, 512  # Also of ETP and EP. Larger grids need their flags.
_MAX_SIGHTINGS = 64  # For each field. A few already rule a grid out, and hundreds are tried.
_MAX_GROUP = 1 << 15  # The members of a larger group are not listed, and count as unknown.

Layout = Mapping[str, Entry]
Sighting = tuple[str, int, int]
"""A field, a rank, and its position in its group of that field, as a log gives them."""


class KnownGrid:
    """Every standard grid that fits the evidence. What they all agree on is taken as known."""

    def __init__(self, evidence: Evidence, world_size: int, layouts: Iterable[Layout]) -> None:
        self.world_size, self._processes = world_size, evidence.processes
        self._traced = {trace.rank: trace.groups for trace in evidence.traces}
        self._all_traced = dict.fromkeys(itertools.chain.from_iterable(self._traced.values()))
        self._ways: defaultdict[str, set[Groups]] = defaultdict(set)
        for layout in layouts:
            for field, entry in layout.items():
                self._ways[field].add(entry.groups.canonical())

    def _options(self, field: str, rank: int) -> Iterator[Sequence[int]]:
        """The members of the rank's group, in each way that it may lie."""
        if field == "world":
            yield range(self.world_size)
        for groups in self._ways[field]:
            yield _members(groups, groups.index_of(rank))

    def members(self, field: str, rank: int) -> Sequence[int]:
        """Of the rank's group, or none if the grids that fit differ on them."""
        options = self._options(field, rank)
        first = next(options, ())
        return first if all(option == first for option in options) else ()

    def sure_members(self, field: str, rank: int) -> Collection[int]:
        smallest, *others = sorted(self._options(field, rank), key=len) or [()]
        return [member for member in smallest if all(member in other for other in others)]

    def field_with(self, ranks: Sequence[int], size: int) -> str:
        """The first field that has a group of this size, and of just these ranks; or ""."""
        if size == self.world_size:
            return "world"
        fields = (*_AXES, *_DENSE, *_EXPERT) if len(ranks) == size else ()
        return next((field for field in fields if self.members(field, ranks[0]) == ranks), "")

    def locate(self, side: Side, groups: Collection[Group]) -> Side:
        """Fill in its hosts and coordinates. Of several grids, `groups` belong to the one meant."""
        side.ranks, positions, hosts = sorted(set(side.ranks)), defaultdict(set), set(side.hosts)
        for rank in side.ranks:
            for axis, at in (self._traced_place(rank, groups) or self._place(rank)).items():
                positions[axis].add(at)
            if rank in self._processes and self._processes[rank].host:
                hosts.add(self._processes[rank].host)
        side.coordinates = {axis: sorted(positions[axis]) for axis in _AXES if axis in positions}
        side.hosts = sorted(hosts)
        return side

    def _place(self, rank: int) -> dict[str, int]:
        """The rank's position on each axis that is known, and longer than one."""
        place = {}
        for axis in _AXES:
            options = self._options(axis, rank)
            first = next(options, ())
            if len(first) > 1:
                at = first.index(rank)
                if all(len(other) > 1 and other.index(rank) == at for other in options):
                    place[axis] = at
        return place

    def _traced_place(self, rank: int, meant: Collection[Group]) -> dict[str, int]:
        """By default on its newest grid. A new one begins where a field comes a second time."""
        grid: dict[str, Group] = {}
        # A rank that left no trace is still listed by its peers.
        listed = (group for group in self._all_traced if rank in group.ranks)
        for group in self._traced.get(rank) or listed:
            if (field := field_of(group.description)) in grid:
                if any(each in meant for each in grid.values()):
                    break
                grid = {}
            if field not in ("", "world"):
                grid[field] = group
        axes = [axis for axis in grid.keys() & _AXES if len(grid[axis].ranks) > 1]
        return {axis: grid[axis].ranks.index(rank) for axis in axes}


def are_few(ranks: Sized, others: Sized) -> bool:
    """One in four at most. A larger share is as likely a stage or a replica with other work."""
    return 3 * len(ranks) <= len(others)


@functools.lru_cache(maxsize=1 << 14)
def _members(groups: Groups, index: int | None) -> Sequence[int]:
    return () if index is None or groups.size > _MAX_GROUP else compact(groups.members(index))


def learn_grid(evidence: Evidence, given: Arguments | None) -> KnownGrid:
    """From the arguments that the user gave, or else those in the log, or else its groups."""
    seen, sightings = defaultdict(list), []
    for rank, process in sorted(evidence.processes.items()):
        for wait in process.waits:
            if wait.group and (field := field_of(wait.group.description)) in _DENSE + _EXPERT:
                seen[field].append((field, rank, wait.position))
    for of_field in seen.values():  # At random, since a stride would keep to one position.
        sightings += random.Random(0).sample(of_field, min(len(of_field), _MAX_SIGHTINGS))

    arguments = given or evidence.grid
    world_size = _world_size(evidence, arguments)
    try:
        if arguments:
            layout = table_of(plan_grid(world_size, **arguments))
            if misfit := _misfit(layout, sightings):
                raise GridError(
                    f"Unlike that grid on {world_size} ranks, the log has {misfit}. Correct the "
                    "grid flags or --world-size, or leave them out."
                )
            return KnownGrid(evidence, world_size, [layout])
    except GridError:
        if given:
            raise
        evidence.notes.append("The job's own arguments do not fit it, and were passed over.")
    return KnownGrid(evidence, world_size, _search(world_size, sightings) if sightings else ())


def _world_size(evidence: Evidence, arguments: Arguments) -> int:
    """If nothing states it, the least that holds every rank seen and a whole grid."""
    least = max(evidence.least_world_size, len(evidence.traces), 1)
    if evidence.world_size >= least:
        return evidence.world_size
    tp = arguments.get("tensor_model_parallel_size", 1)
    etp = arguments.get("expert_tensor_parallel_size") or tp
    dense = tp * arguments.get("context_parallel_size", 1)
    expert = etp * arguments.get("expert_model_parallel_size", 1)
    replica = max(math.lcm(dense, expert) * arguments.get("pipeline_model_parallel_size", 1), 1)
    return math.ceil(least / replica) * replica


def _search(world_size: int, sightings: list[Sighting]) -> Iterator[Layout]:
    """The dense and the expert layouts share only their pipeline, so they are matched apart."""
    for pp, order in itertools.product(divisors(world_size), _ORDERS):
        dense, expert = [], []
        for tp, size in itertools.product(divisors(world_size // pp), repeat=2):
            if pp > _MAX_PP or tp > _MAX_TP or size > _MAX_CP or world_size // pp % (tp * size):
                continue
            arguments = Arguments(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp)
            arguments |= {"context_parallel_size": size, "expert_model_parallel_size": size}
            layout = table_of(plan_grid(world_size, **(arguments | {"order": order})))
            dense.append({field: layout[field] for field in _DENSE})
            expert.append({field: layout[field] for field in _EXPERT})
        dense = [layout for layout in dense if not _misfit(layout, sightings)]
        expert = [layout for layout in expert if not _misfit(layout, sightings)]
        if dense and expert:
            yield from dense + expert


def _misfit(layout: Layout, sightings: Iterable[Sighting]) -> str:
    for field, rank, position in sightings:
        if field in layout and (groups := layout[field].groups).size <= _MAX_GROUP:
            members = _members(groups, groups.index_of(rank))
            if rank not in members[position : position + 1]:
                return f"rank {rank} at position {position} of its {field} group"
    return ""

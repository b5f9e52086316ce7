"""Faults in the grid's terms: fields, coordinates, and ranks that did the same shown once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pgcollection.diagnose.analysis.faults import Fault, RankAction
from pgcollection.diagnose.analysis.grid import AXES, KnownGrid, field_of, label
from pgcollection.diagnose.model import NO_GROUP, Evidence, Group, Site

_ORDERED_SIDES = ("split-mismatch", "missing-rank", "odd-stack", "timeout")
"""The sides of these come in a telling order."""
_SideKey = tuple[str | None, str, Site]
"""The group, the action and the site, which the ranks of one side have in common."""


@dataclass(frozen=True)
class FindingSide:
    ranks: list[int]
    coordinates: dict[str, list[int]]
    """The positions that these ranks take on each axis longer than one."""
    hosts: list[str]
    group: str | None
    action: str
    site: Site


@dataclass(frozen=True)
class HangFinding(Fault):
    """All instances of one fault."""

    sides: Sequence[FindingSide] = ()

    @property
    def labels(self) -> list[str]:
        return sorted(set(map(label, self.groups)))

    @property
    def title(self) -> str:
        return f"{self.kind} on {' and '.join(self.labels)}" if self.groups else self.kind

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for side in self.sides for rank in side.ranks})


class RankLocator:
    """Where ranks lie: on the axes of the grid, and on which hosts."""

    def __init__(self, evidence: Evidence, grid: KnownGrid) -> None:
        self._grid = grid
        self._groups_of = {trace.rank: trace.groups for trace in evidence.traces}
        self._all_groups = dict.fromkeys(g for trace in evidence.traces for g in trace.groups)
        self._processes = evidence.log.ranks if evidence.log else {}

    def hosts(self, ranks: Iterable[int]) -> list[str]:
        processes = filter(None, map(self._processes.get, ranks))
        return sorted({process.host for process in processes if process.host})

    def coordinates(self, ranks: Mapping[int, Group | None]) -> dict[str, list[int]]:
        """Each rank comes with a group of the grid that is meant, since a job may hold several."""
        positions: dict[str, set[int]] = {axis: set() for axis in AXES}
        for rank, group in ranks.items():
            for axis, position in self._position(rank, group).items():
                positions[axis].add(position)
        return {axis: sorted(values) for axis, values in positions.items() if values}

    def _position(self, rank: int, group: Group | None) -> dict[str, int]:
        # A rank that left no trace is still listed by its peers.
        own_groups = self._groups_of.get(rank) or [g for g in self._all_groups if rank in g.ranks]
        found = {
            field: axis.ranks.index(rank)
            for axis in _grid_of(group, own_groups)
            if len(axis.ranks) > 1 and (field := field_of(axis.description)) in AXES
        }
        return found or self._grid.coordinates(rank)


def gather_findings(
    faults: Iterable[Fault], locator: RankLocator, world_size: int
) -> list[HangFinding]:
    """One finding for each fault in the code, however many parallel groups ran into it."""
    alike: defaultdict[object, list[Fault]] = defaultdict(list)
    for fault in faults:
        sites = frozenset(_side_key(action)[2] for action in fault.actions) - {()}
        alike[fault.kind, frozenset(map(label, fault.groups)), fault.summary, sites].append(fault)
    return [_finding(faults, locator, world_size) for faults in alike.values()]


def _finding(faults: list[Fault], locator: RankLocator, world_size: int) -> HangFinding:
    by_side: defaultdict[_SideKey, dict[int, Group | None]] = defaultdict(dict)
    for fault in faults:
        for action in fault.actions:
            group = action.call.group if action.call else next(iter(fault.groups), None)
            by_side[_side_key(action)][action.rank] = group
    sides = [
        FindingSide(sorted(ranks), locator.coordinates(ranks), locator.hosts(ranks), *key)
        for key, ranks in by_side.items()
    ]
    first = faults[0]
    if first.kind not in _ORDERED_SIDES:
        sides.sort(key=lambda side: side.ranks[0])
    hosts = [host for fault in faults for host in fault.hosts]
    merged = replace(first, suspects=_suspects(faults, world_size), hosts=hosts)
    return HangFinding(**vars(merged), sides=sides)


def _suspects(faults: list[Fault], world_size: int) -> list[int]:
    """Where all ranks of the job are involved alike, look at one instance of the fault."""
    suspects = {rank for fault in faults for rank in fault.suspects}
    if len(suspects) >= world_size and faults[0].kind != "rank-failure":
        suspects = set(
            min((fault.suspects for fault in faults if fault.suspects), key=min, default=())
        )
        if len(suspects) >= world_size > 2:
            return []
    return sorted(suspects)


def _side_key(action: RankAction) -> _SideKey:
    if action.call is None:
        return None, action.action, action.site
    group = action.call.group
    return None if group is NO_GROUP else label(group), action.action, action.call.site


def _grid_of(group: Group | None, own_groups: Iterable[Group]) -> list[Group]:
    """The groups that were built together with `group`, or else the newest grid.

    A job may hold several grids. A new one begins where a description comes a second time.
    """
    grid: dict[str, Group] = {}
    for own in own_groups:
        if field_of(own.description) in (None, "world"):
            continue
        if own.description in grid:
            if group and grid.get(group.description) is group:
                break
            grid = {}
        grid[own.description] = own
    return list(grid.values())

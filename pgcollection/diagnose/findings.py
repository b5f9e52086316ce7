"""Faults in the grid's terms: fields, coordinates, and ranks that did the same shown once."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pgcollection.diagnose.faults import Fault, Kind, Part
from pgcollection.diagnose.model import Group, Site, Trace
from pgcollection.grid.table import field_of_description

_AXES = ("tp", "cp", "ep", "dp", "pp")


@dataclass(frozen=True)
class Side:
    ranks: list[int]
    coordinates: dict[str, list[int]]
    """The positions that these ranks take on each axis longer than one."""
    group: str | None
    action: str
    site: Site


@dataclass(frozen=True)
class Finding:
    kind: Kind
    groups: tuple[str, ...]
    summary: str
    sides: list[Side]
    remedy: str
    hazard: bool

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for side in self.sides for rank in side.ranks})


@functools.cache
def _field(description: str) -> str | None:
    return "world" if description == "default_pg" else field_of_description(description)


def label(group: Group) -> str:
    """The group's field if it has one; else whatever its maker called it."""
    if field := _field(group.description):
        return field
    return f"group {group.name}" if group.description in ("", "undefined") else group.description


def gather_findings(faults: Iterable[Fault], traces: Sequence[Trace]) -> list[Finding]:
    """One finding for each fault in the code, however many parallel groups ran into it."""
    alike: defaultdict[object, list[Fault]] = defaultdict(list)
    for fault in faults:
        sites = frozenset(part.call.site for part in fault.parts if part.call)
        alike[fault.kind, frozenset(map(label, fault.groups)), fault.summary, sites].append(fault)
    groups_of = {trace.rank: trace.groups for trace in traces}
    return [_finding(faults, groups_of) for faults in alike.values()]


def _finding(faults: list[Fault], groups_of: Mapping[int, list[Group]]) -> Finding:
    by_deed: defaultdict[tuple[str | None, str, Site], dict[int, Group]] = defaultdict(dict)
    for fault in faults:
        for part in fault.parts:
            by_deed[_deed(part)][part.rank] = part.call.group if part.call else fault.groups[0]
    sides = [
        Side(sorted(ranks), _coordinates(ranks, groups_of), *deed)
        for deed, ranks in by_deed.items()
    ]
    first = faults[0]
    if first.kind not in ("split-mismatch", "missing-rank"):  # Theirs come in a telling order.
        sides.sort(key=lambda side: side.ranks[0])
    groups = tuple(sorted(set(map(label, first.groups))))
    return Finding(first.kind, groups, first.summary, sides, first.remedy, first.hazard)


def _deed(part: Part) -> tuple[str | None, str, Site]:
    if part.call is None:
        return None, part.action, ()
    return label(part.call.group), part.action, part.call.site


def _coordinates(
    ranks: Mapping[int, Group], groups_of: Mapping[int, list[Group]]
) -> dict[str, list[int]]:
    positions: dict[str, set[int]] = {axis: set() for axis in _AXES}
    for rank, group in ranks.items():
        for axis in _grid_of(group, groups_of.get(rank, ())):
            if len(axis.ranks) > 1 and (field := _field(axis.description)) in _AXES:
                positions[field].add(axis.ranks.index(rank))
    return {axis: sorted(values) for axis, values in positions.items() if values}


def _grid_of(group: Group, own_groups: Iterable[Group]) -> list[Group]:
    """The groups that were built together with `group`, or else the newest grid.

    A job may hold several grids. A new one begins where a description comes a second time.
    """
    grid: dict[str, Group] = {}
    for own in own_groups:
        if _field(own.description) in (None, "world"):
            continue
        if own.description in grid:
            if grid.get(group.description) is group:
                break
            grid = {}
        grid[own.description] = own
    return list(grid.values())

"""What a grid keeps for as long as its groups live, whichever collection objects hold them."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch.distributed as dist

from pgcollection.accessors import AXES
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.torch import c10d
from pgcollection.groups.extras import each_group


@dataclasses.dataclass(eq=False)
class GridState:
    identity: tuple[int, ...] = ()
    #: The grid's values of process-wide variables, by who swaps them in.
    saved: dict[object, Any] = dataclasses.field(default_factory=dict)
    #: Frees what must go before the groups do, such as CUDA graphs, which hold communicators.
    releases: dict[object, Callable[["GridState"], None]] = dataclasses.field(default_factory=dict)
    #: Known of a grid that we built, also on the ranks that ``embd`` leaves out.
    embedding_stages: frozenset[int] | None = None
    #: Those of its defining groups that end for good. A framework's wrappers may be filled again.
    mortal: tuple[weakref.ref[dist.ProcessGroup], ...] = ()


#: Every group that we have made, while it lasts.
made_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
#: The ``dp`` groups of the grids that our ``initialize_model_parallel`` made global.
registered_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
#: The jobs, by their own groups, in which some grid has covered only a part. All ranks know.
jobs_with_partial_grids: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
#: The patches and the blocks that are open.
watchers: set[object] = set()

# By the ids of the groups, so that the table keeps none of them alive.
_states: dict[tuple[int, ...], GridState] = {}


def models_are_watched() -> bool:
    """Whether our code is in the loop, so that models are corrected and get their own groups."""
    if watchers:
        return True
    return bool(registered_groups) and megatron_globals.axes()["dp"] in registered_groups


def _defining_groups(fields: Mapping[str, object]) -> list[object]:
    axes = [fields.get(name) for name in AXES]
    if any(axes):
        return axes
    return [group for _, group in sorted(each_group(fields), key=lambda item: item[0])]


def identity(fields: Mapping[str, object]) -> tuple[int, ...]:
    """Equal for two collections of one grid: those with the very same groups on the five axes."""
    return tuple(map(id, _defining_groups(fields)))


def is_on(fields: Mapping[str, object], grid: Mapping[str, object]) -> bool:
    """Whether each axis that ``fields`` has a group for holds that very group in ``grid``."""
    for axis in AXES:
        group = fields.get(axis)
        if isinstance(group, dist.ProcessGroup) and group is not grid.get(axis):
            return False
    return True


def differing_axes(fields: Mapping[str, Any], grid: Mapping[str, Any]) -> list[str]:
    """The axes that both have, and on which their ranks differ."""
    common = [axis for axis in AXES if c10d.is_alive(fields.get(axis)) and axis in grid]
    return [axis for axis in common if ranks_in(fields, axis) != ranks_in(grid, axis)]


def ranks_in(fields: Mapping[str, Any], name: str) -> list[int]:
    """To Megatron, a field with no group is this rank alone."""
    group = fields.get(name)
    return c10d.ranks_of(group) if group and c10d.is_alive(group) else [dist.get_rank()]


def state_of(fields: Mapping[str, object]) -> GridState:
    key = identity(fields)
    if key not in _states:
        for state in list(_states.values()):  # A restart may have ended one, which holds groups.
            if state.mortal and not any(c10d.is_alive(group()) for group in state.mortal):
                _forget(state)
        groups = [group for group in _defining_groups(fields) if type(group) is dist.ProcessGroup]
        _states[key] = GridState(key, mortal=tuple(map(weakref.ref, groups)))
        for group in _defining_groups(fields):
            if group is not None and not isinstance(group, int):
                weakref.finalize(group, _states.pop, key, None)
    return _states[key]


def forget_grids_of(groups: Iterable[object]) -> None:
    """Free the state of each grid that has one of these groups, though a collection holds it."""
    ids = set(map(id, groups))
    for state in list(_states.values()):
        if not ids.isdisjoint(state.identity):
            _forget(state)


def _forget(state: GridState) -> None:
    if _states.pop(state.identity, None):  # Or freeing another has let this one's groups go.
        for release in list(state.releases.values()):
            release(state)
        state.saved.clear()

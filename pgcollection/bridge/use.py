"""Bind Megatron's globals to a collection for the length of a block.

The binding is process-wide on purpose: autograd runs backward on threads of its own, which a
context variable would not reach.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pgcollection.accessors import ACCESSORS
from pgcollection.compat import c10d, release
from pgcollection.compat import globals as megatron_globals
from pgcollection.compat.ambient import Ambient
from pgcollection.compat.intercept import intercept
from pgcollection.grid.errors import GridError
from pgcollection.groups.extras import StandardGridExtras, created_in, each_group, fields_in
from pgcollection.groups.require import check_is_collection

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

# Stock's other accessors raise when their group is missing. These would answer None or False.
_SILENT_ACCESSORS = (
    "get_expert_tensor_parallel_world_size",
    "get_expert_tensor_parallel_rank",
    "is_rank_in_embedding_group",
    "is_rank_in_position_embedding_group",
)


@dataclasses.dataclass
class _Grid:
    """What a grid keeps while another is bound."""

    globals: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ambient: Ambient | None = None
    unset: frozenset[str] = frozenset()

    def leave(self) -> Ambient:
        self.globals, self.ambient = megatron_globals.snapshot(), Ambient.capture()
        return self.ambient

    def resume(self, inherited: Ambient) -> None:
        megatron_globals.assign(self.globals)
        (self.ambient or inherited.with_new_trackers()).install()


_grids: dict[int, _Grid] = {}  # By the collection's id: it is not hashable.
_bound: list[_Grid] = [_Grid()]  # The first is whatever the process has outside any block.


@contextlib.contextmanager
def use_process_groups(
    pg_collection: ProcessGroupCollection, extras: StandardGridExtras | None = None
) -> Iterator[ProcessGroupCollection]:
    """Run stock Megatron on this grid, on every thread, until the block ends. Blocks nest.

    Each collection keeps its own RNG tracker, default random state and loss trackers from one
    block to the next, so seed inside the block. Without ``extras`` only the collection's own
    groups are bound, and an accessor for another raises.
    """
    fields = _fields(pg_collection, extras)
    values = megatron_globals.group_values(fields)
    inherited = _bound[-1].leave()
    grid = _grid_of(pg_collection)
    if grid is not _bound[0]:
        # The setters' overrides and the virtual stage carry over from the grid's last block.
        if extras is not None and megatron_globals.blank(grid.globals):
            values |= megatron_globals.plan_values(extras.plan, created_in(extras))
        grid.globals = {**grid.globals, **values}
        grid.unset = frozenset({"expt_tp", "embd", "pos_embd"} - fields.keys())
    megatron_globals.memory_buffer()
    _bound.append(grid)
    try:
        grid.resume(inherited)
        with _unset_fields_raise(grid):
            yield pg_collection
    finally:
        left = _bound.pop().leave()
        _bound[-1].resume(left)
        if len(_bound) == 1:
            _bound[0] = _Grid()  # Hold no group that the program may go on to destroy.


def _fields(pg_collection: Any, extras: StandardGridExtras | None) -> dict[str, Any]:
    check_is_collection(pg_collection, "use_process_groups")
    own = {name: group for name, group in each_group(vars(pg_collection)) if type(group) is not int}
    if dead := [name for name, group in own.items() if not c10d.is_alive(group)]:
        raise GridError(
            f"use_process_groups got a collection with no live group in {', '.join(dead)}. "
            "If the grid was destroyed, build it again."
        )
    if extras is not None and own and set(own.values()).isdisjoint(created_in(extras)):
        raise GridError(
            f"use_process_groups got the extras of another grid, {extras.plan}. Pass the two "
            "values that one call of build_process_group_collection returned."
        )
    return {**fields_in(extras), **vars(pg_collection)}


def _grid_of(pg_collection: Any) -> _Grid:
    key = id(pg_collection)
    if key not in _grids:
        if megatron_globals.holds(_bound[0].globals, vars(pg_collection)):
            return _bound[0]  # The registered grid, whose random state is the process's own.
        _grids[key] = _Grid(dict.fromkeys(_bound[0].globals))
        weakref.finalize(pg_collection, _grids.pop, key)
    return _grids[key]


@contextlib.contextmanager
def _unset_fields_raise(grid: _Grid) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _SILENT_ACCESSORS:
            if (field := ACCESSORS[name].field) in grid.unset:
                accessor = getattr(release.module("parallel_state"), name)
                stack.enter_context(intercept(accessor, _refusal(name, field)))
        yield


def _refusal(name: str, field: str | None) -> Callable[..., Any]:
    def refuse_if_unset(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if field in _bound[-1].unset:
            raise GridError(
                f"{name}() needs {field}, which is not set in the collection given to "
                f"use_process_groups. Set pg_collection.{field}."
            )
        return proceed(*args, **kwargs)

    return refuse_if_unset

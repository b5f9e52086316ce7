"""The open blocks of `use_process_groups`, of which the newest is bound to Megatron's globals.

The binding is process-wide on purpose: autograd runs backward on threads of its own, which a
context variable would not reach. So a block is refused if it would take the globals from under
another thread.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping
from contextlib import ExitStack

import torch.distributed as dist

from pgcollection.accessors import AXES, GROUP_GLOBALS
from pgcollection.bridge import variables
from pgcollection.bridge.call_site import CallSite
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron.globals import SETTINGS
from pgcollection.compat.megatron.layout import UnknownGroup
from pgcollection.compat.torch import c10d
from pgcollection.compat.torch.autograd import waits_for_this_backward
from pgcollection.grid.errors import GridError
from pgcollection.groups.state import GridState, identity, is_on, state_of

ONE_GRID = "Megatron's globals hold one grid at a time for the whole process."


@dataclasses.dataclass(eq=False)
class Block:
    #: The groups by field, those of the extras included.
    fields: Mapping[str, object]
    #: The values of ``parallel_state``'s globals while this block is the newest.
    globals: Mapping[str, object]
    state: GridState
    site: CallSite
    as_whole_job: bool = False
    #: What is undone when the block ends.
    hooks: ExitStack = dataclasses.field(default_factory=ExitStack)
    job: dist.ProcessGroup | None = dataclasses.field(default_factory=lambda: dist.group.WORLD)

    def is_on_grid_of(self, other: Block) -> bool:
        """Whether each could run on the other's groups, as far as the other has them."""
        if self.state is not other.state:
            return False
        common = self.fields.keys() & other.fields.keys()
        # No group is None in one collection, and an empty list or dict in another.
        return all((self.fields[name] or None) == (other.fields[name] or None) for name in common)


#: Reentrant, because the garbage collector can end the block of a generator that was dropped.
lock = threading.RLock()
# While any block is open, the first item stands for what the process has outside all of them.
_blocks: list[Block] = []


def newest() -> Block | None:
    return next(reversed(_blocks), None)


def covered() -> list[Block]:
    """The open blocks but for the newest, the oldest first."""
    return _blocks[1:-1]


def all_fields() -> list[Mapping[str, object]]:
    """The groups of each open block, and of the global grid that they cover."""
    return [block.fields for block in _blocks]


def global_fields() -> Mapping[str, object]:
    """The grid that the process has outside all blocks."""
    return _blocks[0].fields if _blocks else megatron_globals.axes()


def state_for(fields: Mapping[str, object]) -> GridState:
    """The state of the grid that a model with these groups is on."""
    for block in reversed(_blocks):
        if is_on(fields, block.fields):
            return block.state
    return variables.PROCESS if is_on(fields, global_fields()) else _own_state(fields)


def _own_state(fields: Mapping[str, object]) -> GridState:
    state = state_of(fields)
    state.releases.setdefault(variables, variables.release)
    return state


def enter(
    fields: Mapping[str, object], values: Mapping[str, object], site: CallSite, as_whole_job: bool
) -> Block:
    """Bind the globals to ``values``, which hold the groups of ``fields``. Hold `lock`."""
    forget_ended_job()
    blocks = _blocks or [_outside(site)]
    outside, previous = blocks[0], blocks[-1]
    # The random state of the registered global grid is the process's own.
    is_registered = any(outside.fields.values()) and identity(fields) == identity(outside.fields)
    state = outside.state if is_registered else _own_state(fields)
    block = Block(fields, values, state, site, as_whole_job)
    if _blocks and not block.is_on_grid_of(previous):
        _check_no_other_thread(block)

    previous.globals = megatron_globals.snapshot()
    block.globals = dict.fromkeys(previous.globals) | dict(values)
    if same_grid := [other for other in blocks if block.is_on_grid_of(other)]:
        _inherit(block, same_grid[-1])
    _switch(previous, block)
    _blocks[:] = [*blocks, block]
    _apply_default_settings(values)
    return block


def leave(block: Block) -> None:
    """End the block, and bind the newest that is still open. Hold `lock`.

    Raises:
        GridError: A block on another grid began later and is still open.
    """
    if block not in _blocks:  # Its job has ended, and another has begun.
        return
    later = _blocks[_blocks.index(block) + 1 :]
    _blocks.remove(block)
    if not later:
        _switch(block, _blocks[-1])
    in_the_way = [other for other in later if not other.is_on_grid_of(block)]
    if later and _returns_to_another_grid(block):
        in_the_way.append(later[-1])
    if len(_blocks) == 1:
        _blocks.clear()  # Hold no group that the program may go on to destroy.
    if in_the_way:
        raise GridError(
            f"The use_process_groups block at {block.site.place} ended before the one at "
            f"{in_the_way[0].site.place}, which began after it. {ONE_GRID} They now belong to "
            "the newest open block, so code may have run on the wrong grid. End blocks in the "
            "reverse of the order in which they began."
        )


def forget_ended_job() -> None:
    """An in-process restart can interrupt any line, and so leave a block of its old job open."""
    if not _blocks or _blocks[-1].job is None or c10d.is_alive(_blocks[-1].job):
        return
    if any(c10d.is_alive(_blocks[-1].fields.get(axis)) for axis in AXES):
        return  # A framework has made the job again, and filled its wrappers of the groups anew.
    outside, *ended = _blocks
    _blocks.clear()
    for block in reversed(ended):
        block.hooks.close()
    if not c10d.is_alive(megatron_globals.axes()["dp"]):
        megatron_globals.assign(dict.fromkeys(outside.globals))


def without_unknown_groups(values: Mapping[str, object]) -> dict[str, object]:
    """A fork's fields that we cannot fill raise when they are so much as tested for truth."""
    return {name: value for name, value in values.items() if not isinstance(value, UnknownGroup)}


def _outside(site: CallSite) -> Block:
    values = megatron_globals.snapshot()
    fields = {field: values[name] for name, field in GROUP_GLOBALS.items() if name in values}
    return Block(fields, values, variables.PROCESS, site)


def _inherit(block: Block, outer: Block) -> None:
    """Keep bound what an open block of the grid has and this one lacks: its thread may need it."""
    known = without_unknown_groups(block.globals)
    own = {name: value for name, value in known.items() if value}
    block.globals = {**outer.globals, **own}
    block.fields = {**outer.fields, **block.fields}
    block.as_whole_job |= outer.as_whole_job


def _switch(old: Block, new: Block) -> None:
    current = megatron_globals.snapshot()
    settings = {name: current[name] for name in SETTINGS if name in current}
    if old.state is not new.state:
        old.state.saved[SETTINGS] = settings
        settings = new.state.saved.get(SETTINGS) or dict.fromkeys(settings)
    megatron_globals.assign({**new.globals, **settings})


def _apply_default_settings(values: Mapping[str, object]) -> None:
    """The plan's virtual-pipeline size and rank hold until the program sets others."""
    current = megatron_globals.snapshot()
    defaults = values.keys() & SETTINGS
    megatron_globals.assign({name: values[name] for name in defaults if current[name] is None})


def _check_no_other_thread(block: Block) -> None:
    for other in reversed(_blocks[1:]):
        thread = other.site.thread
        if thread is not block.site.thread and not waits_for_this_backward(thread):
            raise GridError(
                f"use_process_groups at {block.site.place} cannot enter another grid: the block at "
                f"{other.site.place} is open in the thread {thread.name}. {ONE_GRID} Let the "
                "threads take turns under a lock, or keep them on one grid."
            )


def _returns_to_another_grid(ended: Block) -> bool:
    """Whether the ended block's thread is now back in a block whose grid is not the bound one."""
    own = [block for block in _blocks[1:] if block.site.thread is ended.site.thread]
    return bool(own) and not own[-1].is_on_grid_of(_blocks[-1])

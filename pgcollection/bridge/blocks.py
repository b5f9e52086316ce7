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
from types import FrameType
from typing import Any

import torch.distributed as dist

from pgcollection.accessors import AXES, GROUP_GLOBALS
from pgcollection.bridge import variables
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron.globals import SETTINGS
from pgcollection.compat.megatron.layout import UnknownGroup
from pgcollection.compat.torch import c10d
from pgcollection.compat.torch.autograd import waits_for_this_backward
from pgcollection.grid.errors import GridError
from pgcollection.groups.state import GridState, identity, is_on

ONE_GRID = "Megatron's globals hold one grid at a time for the whole process."


@dataclasses.dataclass(eq=False)
class Block:
    #: The groups by field, those of the extras included.
    fields: Mapping[str, Any]
    #: The values of ``parallel_state``'s globals while this block is the newest.
    globals: Mapping[str, object]
    as_whole_job: bool = False
    #: The line that entered it, and the frame of the generator or coroutine that did, if any.
    place: str = ""
    frame: FrameType | None = None
    thread: threading.Thread = dataclasses.field(default_factory=threading.current_thread)
    job: dist.ProcessGroup | None = dataclasses.field(default_factory=lambda: dist.group.WORLD)
    state: GridState = dataclasses.field(default_factory=lambda: variables.PROCESS)
    #: What is undone when the block ends.
    hooks: ExitStack = dataclasses.field(default_factory=ExitStack)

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


def all_open() -> list[Block]:
    """The oldest first."""
    return _blocks[1:]


def global_fields() -> Mapping[str, object]:
    """The grid that the process has outside all blocks."""
    return _blocks[0].fields if _blocks else megatron_globals.axes()


def state_for(fields: Mapping[str, object]) -> GridState:
    """The state of the grid that a model with these groups is on."""
    for block in reversed(_blocks):
        if is_on(fields, block.fields):
            return block.state
    return variables.PROCESS if is_on(fields, global_fields()) else variables.own_state(fields)


def enter(block: Block) -> None:
    """Make the block the newest, and bind its globals. Hold `lock`."""
    forget_ended_job()
    blocks = _blocks or [_outside()]
    outside, previous = blocks[0], blocks[-1]
    # The state of the global grid is the process's own.
    if not any(outside.fields.values()) or identity(block.fields) != identity(outside.fields):
        block.state = variables.own_state(block.fields)
    if not block.is_on_grid_of(previous):
        _check_no_other_thread(block)

    previous.globals = megatron_globals.snapshot()
    block.globals = {**dict.fromkeys(previous.globals), **block.globals}
    if same_grid := [other for other in blocks if block.is_on_grid_of(other)]:
        _inherit(block, same_grid[-1])
    _blocks[:] = [*blocks, block]
    _bind(block)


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
        _bind(_blocks[-1])
    if len(_blocks) == 1:
        _blocks.clear()  # Hold no group that the program may go on to destroy.
    block.hooks.close()

    in_the_way = [other for other in later if not other.is_on_grid_of(block)]
    returned_to = [other for other in all_open() if other.thread is block.thread]
    if later and returned_to and not returned_to[-1].is_on_grid_of(later[-1]):
        in_the_way.append(later[-1])
    if in_the_way:
        raise GridError(
            f"The use_process_groups block at {block.place} ended before the one at "
            f"{in_the_way[0].place}, which began after it. {ONE_GRID} They now belong to "
            "the newest open block, so code may have run on the wrong grid. End blocks in the "
            "reverse of the order in which they began."
        )


def forget_ended_job() -> None:
    """An in-process restart can interrupt any line, and so leave a block of its old job open."""
    if not _blocks or _blocks[-1].job is None or c10d.is_alive(_blocks[-1].job):
        return
    if any(c10d.is_alive(_blocks[-1].fields.get(axis)) for axis in AXES):
        return  # A framework has made the job again, and filled its wrappers of the groups anew.
    while _blocks:
        _blocks.pop().hooks.close()
    if not c10d.is_alive(megatron_globals.axes()["dp"]):
        megatron_globals.clear()


def without_unknown_groups(values: Mapping[str, object]) -> dict[str, object]:
    """A fork's fields that we cannot fill raise when they are so much as tested for truth."""
    return {name: value for name, value in values.items() if not isinstance(value, UnknownGroup)}


def _outside() -> Block:
    values = megatron_globals.snapshot()
    fields = {field: values[name] for name, field in GROUP_GLOBALS.items() if name in values}
    return Block(fields, values)


def _inherit(block: Block, outer: Block) -> None:
    """Keep bound what an open block of the grid has and this one lacks: its thread may need it."""
    known = without_unknown_groups(block.globals)
    block.globals = {**outer.globals, **{name: value for name, value in known.items() if value}}
    block.fields = {**outer.fields, **block.fields}
    block.as_whole_job |= outer.as_whole_job


def _bind(block: Block) -> None:
    """The settings outlast a block, so `variables` keeps them."""
    megatron_globals.assign({name: v for name, v in block.globals.items() if name not in SETTINGS})


def _check_no_other_thread(block: Block) -> None:
    for other in reversed(all_open()):
        if other.thread is not block.thread and not waits_for_this_backward(other.thread):
            raise GridError(
                f"use_process_groups at {block.place} cannot enter another grid: the block at "
                f"{other.place} is open in the thread {other.thread.name}. {ONE_GRID} Let the "
                "threads take turns under a lock, or keep them on one grid."
            )

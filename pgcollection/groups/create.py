"""Make the groups of a schedule. Every group that pgcollection makes is made here."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pgcollection.compat.torch import c10d
from pgcollection.grid.errors import GridError
from pgcollection.grid.schedule import Step, count_calls
from pgcollection.groups.state import made_groups
from pgcollection.ranks.agreement import Peers


def require_distributed() -> None:
    if not dist.is_initialized():
        raise GridError(
            "torch.distributed is not initialised. Call torch.distributed.init_process_group "
            "first, or use plan_grid to look at a grid without a job."
        )


def create(
    peers: Peers, steps: list[Step], settings: Mapping[str, str], timeout: timedelta | None
) -> dict[str, dist.ProcessGroup]:
    """This rank's groups by step name, in order of creation; on every rank of the job or on none.

    The ranks must agree on ``settings``. A ``timeout`` of None leaves the groups torch's default.
    """
    situation = {
        "groups made so far (all ranks must make every new_group call)": str(dist.get_pg_count()),
        "TORCH_DIST_INIT_BARRIER": str(int(c10d.barrier_after_each_group())),
        "NCCL device bound": str(c10d.can_split(None)),
    }
    peers.agree({**settings, **situation})
    made: dict[str, dist.ProcessGroup] = {}
    try:
        with peers.all_or_none("Creating the groups", keep_own_error=True):
            _make_all([step for step in steps if not step.same_as], timeout, made)
    except BaseException:
        destroy(made.values())
        raise
    made_groups.update(made.values())
    return made


def destroy(groups: Iterable[object]) -> None:
    """Free each live group once, the newest first. To torch, None would mean the whole job."""
    for group in reversed(list(groups)):
        real = c10d.registered(group)
        if real is not None and real is not dist.group.WORLD:
            dist.destroy_process_group(real)


def _make_all(
    steps: list[Step], timeout: timedelta | None, made: dict[str, dist.ProcessGroup]
) -> None:
    rank, first = dist.get_rank(), dist.get_pg_count()
    skipping, counts = c10d.can_skip_calls(), c10d.names_follow_counter()
    try:
        for step, index in _calls(steps, rank, skipping):
            if skipping:
                c10d.set_group_count(first + step.call_number(index))
            with _collnet(step.sharp):
                group = _split(step, timeout) if _splits(step) else _new(step, index, timeout)
                if step.groups.index_of(rank) == index:
                    made[step.name] = group
                    _ready(step, group)
    finally:
        # After a failure too, so that the ranks name their next group alike.
        if counts:  # A wrapper of new_group may have made more calls.
            c10d.set_group_count(max(first + count_calls(steps), dist.get_pg_count()))


def _calls(steps: list[Step], rank: int, skipping: bool) -> list[tuple[Step, int]]:
    """The groups to make: this rank's, or all in stock's order. Every rank joins in a split."""
    calls = []
    for step in steps:
        own = step.groups.index_of(rank)
        if _splits(step) or (skipping and own is not None):
            calls.append((step.first_call, step, own or 0))
        elif not skipping:
            indices = filter(step.groups.members, range(len(step.groups)))
            calls += [(step.call_number(index), step, index) for index in indices]
    return [(step, index) for _, step, index in sorted(calls, key=lambda call: call[0])]


def _splits(step: Step) -> bool:
    return _starts_at_once(step) and not c10d.new_group_is_wrapped()


def _starts_at_once(step: Step) -> bool:
    return not step.lazy and step.groups.size > 0 and c10d.can_split(step.backend)


def _split(step: Step, timeout: timedelta | None) -> Any:
    c10d.tell_world_its_ranks()
    with c10d.counted_split_name() if c10d.names_follow_counter() else contextlib.nullcontext():
        group = dist.split_group(
            split_ranks=list(step.groups),
            timeout=timeout,
            # Given none, a split would inherit the options of the job's own group.
            pg_options=c10d.nccl_options(step.settings or ()),
            group_desc=step.description,
        )
    # Split off a job on "cpu:gloo,cuda:nccl", a group's Gloo half gets torch's default timeout.
    if timeout and c10d.is_alive(group) and "cpu:gloo" in dist.get_backend_config(group):
        c10d.set_timeout(group, timeout)
    return group


def _new(step: Step, index: int, timeout: timedelta | None) -> Any:
    ranks = step.groups.members(index)
    # Only a torch that has this argument can have made the unsorted group that we are copying.
    order: Any = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    with contextlib.nullcontext() if _starts_at_once(step) else c10d.device_unbound():
        return dist.new_group(
            ranks=ranks,
            timeout=timeout,
            backend=step.backend,
            pg_options=None if step.settings is None else c10d.nccl_options(step.settings),
            group_desc=step.description,
            **order,
        )


def _ready(step: Step, group: dist.ProcessGroup) -> None:
    c10d.bind_like_world(group)
    if step.connect and c10d.is_nccl(group):
        dist.barrier(group=group, device_ids=[torch.cuda.current_device()])
        torch.cuda.synchronize()


@contextlib.contextmanager
def _collnet(enabled: bool) -> Iterator[None]:
    """NCCL gives SHARP to the first communicator that starts while this variable is set."""
    if enabled:
        os.environ["NCCL_COLLNET_ENABLE"] = "1"
    try:
        yield
    finally:
        if enabled:
            del os.environ["NCCL_COLLNET_ENABLE"]

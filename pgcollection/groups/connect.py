"""Start a grid's communicators now, so that a fault shows under its group's name."""

from __future__ import annotations

import collections
import statistics
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

from pgcollection.compat.torch import c10d
from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import format_ranks, name_ranks
from pgcollection.grid.table import BASIC_FIELDS
from pgcollection.groups.create import require_distributed
from pgcollection.groups.extras import StandardGridExtras, all_fields, each_group
from pgcollection.ranks.agreement import Peers, Votes

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_MOST_FAULTS_SHOWN = 8


class Visit(NamedTuple):
    """What one member saw of one group."""

    members: str
    backend: str | None = None
    seconds: float | None = None
    fault: str | None = None
    stuck: bool = False


def connect_process_groups(
    pg_collection: ProcessGroupCollection, extras: StandardGridExtras | None = None
) -> None:
    """Start every communicator of a grid now, instead of at its first collective.

    A bad link or a lack of memory then shows at start-up, under the group's name. Every rank of the
    job calls this, also one outside the grid. All ranks go through the fields in one order, so
    they cannot deadlock.

    Args:
        pg_collection: The grid's groups.
        extras: The builder's second result, whose groups are then started too.

    Raises:
        GridError: On every rank, if a group fails on any, gives a wrong sum, or does not answer
            within half of the job's timeout. The job cannot go on after that.

    Example:
        ```python
        from pgcollection import build_process_group_collection, connect_process_groups

        pg_collection, extras = build_process_group_collection(tensor_model_parallel_size=2)
        connect_process_groups(pg_collection, extras)
        ```
    """
    require_distributed()
    peers = Peers.of_job(own_connection=True)
    with peers.all_or_none("connect_process_groups", keep_own_error=True):
        fields = all_fields(pg_collection, extras, "connect_process_groups")
    # Half, so that we report before NCCL's watchdog ends the process without the group's name.
    visits = visit_groups(dict(each_group(fields)), peers.timeout.total_seconds() / 2, rounds=1)
    peers.decide({field: seen for field, seen in visits.items() if seen.fault}, _blame_first)


def _blame_first(votes: Votes) -> None:
    """The earliest field that failed is the cause: later ones wait for its members."""
    if failed := visits_by_field(votes):
        field = min(failed, key=connection_order)
        faults = describe_faults(field, failed[field])[:_MOST_FAULTS_SHOWN]
        raise GridError("\n  ".join([f"The {field} group could not be connected:", *faults]))


def connection_order(field: str) -> tuple[int, str]:
    """The basic groups go first, so that a bad link shows in the simplest group that uses it."""
    return BASIC_FIELDS.index(field) if field in BASIC_FIELDS else len(BASIC_FIELDS), field


def visit_groups(
    groups: Mapping[str, dist.ProcessGroup], timeout: float, rounds: int
) -> dict[str, Visit]:
    """Check a known sum over each of this rank's groups. A group that hangs is the last."""
    visits = {}
    for field in sorted(groups, key=connection_order):
        visits[field] = _visit(groups[field], timeout, rounds)
        if visits[field].stuck:
            break
    return visits


def visits_by_field(votes: Votes) -> dict[str, dict[int, Visit]]:
    """The ranks' results of `visit_groups`, by field and then by rank."""
    by_field: dict[str, dict[int, Visit]] = collections.defaultdict(dict)
    for visits, ranks in votes:
        for field, seen in visits.items():
            by_field[field] |= dict.fromkeys(ranks, Visit(*seen))
    return by_field


def describe_faults(field: str, visits: Mapping[int, Visit]) -> list[str]:
    """A line for each group and fault. Errors come first, since they cause the others' hangs."""
    witnesses = collections.defaultdict(list)
    for rank in sorted(visits, key=lambda rank: (visits[rank].stuck, rank)):
        if visits[rank].fault:
            witnesses[visits[rank].members, visits[rank].fault].append(rank)
    return [
        f"{field} [{members}], {name_ranks(ranks)}: {fault}"
        for (members, fault), ranks in witnesses.items()
    ]


def _visit(group: dist.ProcessGroup, timeout: float, rounds: int) -> Visit:
    if not c10d.is_alive(group):
        return Visit("", fault="is not a live process group")
    blank = Visit(format_ranks(c10d.ranks_of(group)), dist.get_backend(c10d.registered(group)))
    outcomes = [blank._replace(fault=f"hung for {timeout:g} s", stuck=True)]
    device = torch.device("cpu")
    if c10d.is_nccl(group):
        device = torch.device("cuda", torch.cuda.current_device())

    def run() -> None:
        try:
            seconds, fault = _check_sums(group, device, rounds)
            outcomes.append(blank._replace(seconds=seconds, fault=fault))
        except Exception as error:
            reason = " ".join(str(error).split())[:500]
            outcomes.append(blank._replace(fault=f"{type(error).__name__}: {reason}"))

    if c10d.is_fake():  # Its sums are made up, nothing hangs, and a preflight follows one thread.
        _check_sums(group, device, rounds)
        return blank
    # In a thread, because a communicator that is starting obeys no timeout of torch's.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout)
    return outcomes[-1]


def _check_sums(
    group: dist.ProcessGroup, device: torch.device, rounds: int
) -> tuple[float, str | None]:
    """The median time of an all-reduce, and what was wrong with any."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Each thread has its own.
    # Three powers tell apart groups that one sum would not, such as [0, 3] and [1, 2].
    terms = [(dist.get_rank() + 1) ** power for power in range(3)]
    expected = [sum((rank + 1) ** power for rank in c10d.ranks_of(group)) for power in range(3)]
    seconds, fault = [], None
    for _ in range(rounds):
        tensor = torch.tensor(terms, device=device)
        start = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        sums = tensor.tolist()  # This also waits for the GPU.
        seconds.append(time.perf_counter() - start)
        if sums != expected:  # Go on, or the other members would hang.
            fault = f"wrong sums {sums}, expected {expected}"
    return statistics.median(seconds), fault

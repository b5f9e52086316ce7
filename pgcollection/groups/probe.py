"""Check a known sum over every group of a built grid, and time it.

Outcomes travel through the store, never through a group, since any group may be the broken one.
"""

import functools
from datetime import timedelta
from typing import Any

from pgcollection.compat.megatron import release
from pgcollection.grid.options import Options
from pgcollection.grid.schedule import Step, schedule
from pgcollection.groups import connect
from pgcollection.groups.extras import StandardGridExtras, each_group, fields_in
from pgcollection.ranks.agreement import Peers, Votes

# The first starts the communicator, and the median passes over that one.
_ROUNDS = 9


def probe(extras: StandardGridExtras, gloo: bool, timeout: float) -> list[dict[str, Any]]:
    """Try every field, on all ranks together. Every rank gets the rows of the command's JSON."""
    # A rank may be a whole timeout late in meeting a hung group, and then waits for another.
    peers = Peers.of_job(timedelta(seconds=3 * timeout), own_connection=True)
    steps = schedule(extras.plan, Options(gloo=gloo), release.collection_fields())
    steps = [step for step in steps if not step.same_as]
    held = dict(each_group(fields_in(extras)))
    groups = {step.name: held[step.name] for step in steps if step.name in held}
    visits = connect.visit_groups(groups, timeout, _ROUNDS)
    return peers.decide(visits, functools.partial(_rows, steps))


def _rows(steps: list[Step], votes: Votes) -> list[dict[str, Any]]:
    by_field, rows, is_stuck = connect.visits_by_field(votes), [], False
    for step in sorted(steps, key=lambda step: connect.connection_order(step.name)):
        # A hang ends the probe: the stuck ranks would make each later group look broken too.
        visits = {} if is_stuck else by_field[step.name]
        is_stuck |= any(seen.stuck for seen in visits.values())
        row = {"field": step.name, "size": step.groups.size, "count": len(step.groups)}
        row |= {"tried": False, "backend": None, "latency_seconds": None, "slowest_group": None}
        if visits:
            rank, slowest = max(visits.items(), key=lambda item: item[1].seconds or 0)
            row |= {"tried": True, "backend": slowest.backend, "latency_seconds": slowest.seconds}
            row["slowest_group"] = step.groups.ranks(rank)
        rows.append(row | {"faults": connect.describe_faults(step.name, visits)})
    return rows

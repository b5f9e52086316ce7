"""Which fields can use one communicator without waiting for each other."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from pgcollection.grid.options import Options, Settings
from pgcollection.grid.partition import Groups, Stages
from pgcollection.grid.plan import GridPlan
from pgcollection.grid.schedule import Schedule, Step, schedule

# NCCL gives a one-rank communicator buffers for every channel that it can have, hundreds of MiB,
# and then serves its collectives with a plain copy that uses none.
_ONE_CHANNEL: Settings = (("max_ctas", 1), ("min_ctas", 1))


def shared(unshared: Schedule) -> Schedule:
    """The schedule in which steps with the same ranks, options and lane make one group."""
    steps: list[Step] = []
    reused = dict(unshared.reused)
    providers: dict[Hashable, str] = {}
    calls = 0
    for step in unshared.steps:
        provider = providers.get(_key(step, _as_consumer(step.groups)))
        if provider is not None:
            reused[step.name] = (provider, step.groups)
            continue
        providers[_key(step, step.groups.canonical())] = step.name
        steps.append(
            dataclasses.replace(
                _slim(step), first_call=calls, parent_stride=step.groups.per_parent, piece_stride=1
            )
        )
        calls += len(step.groups)
    origins = {name: reused.get(of, (of,))[0] for name, (of, _) in reused.items()}
    return Schedule(tuple(steps), {name: (origins[name], reused[name][1]) for name in reused})


def _key(step: Step, groups: Groups) -> Hashable:
    # Nothing travels in a one-rank group, so there is no traffic to keep apart.
    lane = "one rank" if groups.size == 1 else step.lane or step.name
    return lane, groups, step.backend, step.settings, step.sharp


def _as_consumer(groups: Groups) -> Groups:
    if isinstance(groups, Stages) and groups.size == 1:
        return groups.pipelines.singletons()
    return groups.canonical()


def _slim(step: Step) -> Step:
    if step.groups.size > 1 or step.backend not in (None, "nccl"):
        return step
    given = dict(step.settings or ())
    settings = given if given.keys() & dict(_ONE_CHANNEL) else given | dict(_ONE_CHANNEL)
    return dataclasses.replace(
        step, settings=tuple(sorted(settings.items())), lazy=True, connect=False
    )


def communicator_count(plan: GridPlan, rank: int, *, share: bool) -> int:
    """The NCCL communicators that building gives ``rank`` on 0.21, with a device bound."""
    steps = schedule(plan, Options(gloo=False))
    return sum(
        not step.lazy and step.groups.index_of(rank) is not None
        for step in (shared(steps) if share else steps).steps
    )

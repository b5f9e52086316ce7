"""What the ranks of a transfer tell each other. Every public function here is collective."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from pgcollection import __version__
from pgcollection.compat.torch import c10d
from pgcollection.grid.ranges import name_ranks
from pgcollection.ranks.agreement import Peers, Votes
from pgcollection.sync.config import HuggingFaceConfig, read_config, read_given_config
from pgcollection.sync.errors import LayoutError, SyncError, listing
from pgcollection.sync.layout.inventory import Inventory
from pgcollection.sync.models import LocalModel, collection
from pgcollection.sync.settings import SyncSettings, usable_timeout

# Each group's members learn what the others know, so one pass over these spans a grid.
_GRID_GROUPS = ("tp", "cp", "dp", "dp_cp", "ep", "expt_tp", "expt_dp", "pp")


class JobModels(NamedTuple):
    """What every rank has said of its models."""

    sources: dict[int, Inventory]
    targets: dict[int, Inventory]
    config: HuggingFaceConfig


def peers_of_grid(argument: str, groups: object, timeout: timedelta) -> Peers:
    """The ranks of a collection's grid, of which each rank knows only its own groups."""
    if collection(argument, groups) is None:
        raise LayoutError(
            f"{argument} has no group on this rank. Only the ranks that hold the model make this "
            "call, each with its own ProcessGroupCollection."
        )
    timeout, known = usable_timeout(timeout), {dist.get_rank()}
    for field in _GRID_GROUPS:
        group = getattr(groups, field, None)
        members = c10d.ranks_of(group) if isinstance(group, dist.ProcessGroup) else []
        if not known.issuperset(members):
            known = known.union(*Peers.of_ranks(members, timeout, SyncError).gather(sorted(known)))
    return Peers.of_ranks(sorted(known), timeout, SyncError)


def collect(peers: Peers, text: str | None) -> list[str]:
    """Each distinct text that a rank gives, followed by those ranks."""
    return [f"{own} ({name_ranks(ranks)})" for own, ranks in votes_for(peers, text or None)]


def refuse_together(peers: Peers, problem: str | None) -> None:
    if lines := collect(peers, problem):
        raise LayoutError(listing("The weights cannot be moved; nothing was written:", lines))


@contextmanager
def refusing_together(peers: Peers) -> Iterator[None]:
    """Raise LayoutError on every rank if the block, which is not collective, raises on any."""
    problem = None
    try:
        yield
    except Exception as error:
        problem = describe(error)
    refuse_together(peers, problem)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, LayoutError) and str(error) else repr(error)


def votes_for(peers: Peers, value: object) -> Votes:
    """Each distinct value but None, with the ranks that gave it."""
    return peers.decide(value, lambda votes: [vote for vote in votes if vote[0] is not None])


def agree_on_settings(peers: Peers, settings: SyncSettings) -> None:
    refuse_together(peers, "; ".join(settings.problems()))
    # Separate jobs may even have different releases installed.
    votes = votes_for(peers, settings.as_json() | {"pgcollection's version": __version__})
    _refuse_differences("arguments", votes)


def exchange_models(
    peers: Peers, source: LocalModel | None, target: LocalModel | None, config: object
) -> JobModels:
    """``config`` is the argument. If no rank passes one, the target's own counts."""
    with refusing_together(peers):
        given = None if config is None else read_given_config(config)
    if not (votes := votes_for(peers, given)):
        with refusing_together(peers):
            own = read_config(target and target.config)
        votes = votes_for(peers, None if own == HuggingFaceConfig() else own)
    agreed, stated = HuggingFaceConfig(), []
    for fields, ranks in votes:
        agreed = HuggingFaceConfig.from_json(fields)
        stated.append((agreed._asdict(), ranks))
    _refuse_differences("configs", stated)

    job = JobModels({}, {}, agreed)
    for model, inventories in ((source, job.sources), (target, job.targets)):
        for fields, ranks in votes_for(peers, model and model.inventory.to_json()):
            inventories |= dict.fromkeys(ranks, Inventory.from_json(fields))
    return job


def _refuse_differences(what: str, votes: Votes) -> None:
    """Each vote is a dict."""
    if len(votes) < 2:
        return
    lines = []
    for name in votes[0][0]:
        ranks: dict[str, list[int]] = defaultdict(list)
        for fields, where in votes:
            ranks[repr(fields.get(name))] += where
        if len(ranks) > 1:
            seen = "; ".join(f"{value} on {name_ranks(where)}" for value, where in ranks.items())
            lines.append(f"{name} must be the same on every rank, but is {seen}")
    raise LayoutError(listing(f"The ranks' {what} differ:", lines))

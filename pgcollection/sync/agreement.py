"""What the ranks of a transfer tell each other. Every function here is collective."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from pgcollection.compat.torch import c10d
from pgcollection.ranks.agreement import Peers, Votes
from pgcollection.sync.config import HuggingFaceConfig, read_config, read_given_config
from pgcollection.sync.errors import LayoutError, SyncError, listing, with_ranks
from pgcollection.sync.layout.inventory import Inventory
from pgcollection.sync.models import LocalModel, collection
from pgcollection.sync.settings import SyncSettings, differences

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
    known = {dist.get_rank()}
    for field in _GRID_GROUPS:
        group = getattr(groups, field, None)
        members = c10d.ranks_of(group) if isinstance(group, dist.ProcessGroup) else []
        if not known.issuperset(members):
            known = known.union(*Peers.of_ranks(members, timeout, SyncError).gather(sorted(known)))
    return Peers.of_ranks(sorted(known), timeout, SyncError)


def collect(peers: Peers, text: str | None) -> list[str]:
    """Each distinct text that a rank gives, followed by those ranks."""

    def judge(votes: Votes) -> list[str]:
        return with_ranks((rank, text) for text, ranks in votes for rank in ranks)

    return peers.decide(text, judge)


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
    if lines := peers.decide(settings.shared(), differences):
        raise LayoutError(listing("The ranks' arguments differ:", lines))


def exchange_models(
    peers: Peers, source: LocalModel | None, target: LocalModel | None, config: object
) -> JobModels:
    """``config`` is the argument. If no rank passes one, the target's own counts."""
    with refusing_together(peers):
        given = None if config is None else read_given_config(config)
    agreed = _one_config(peers, given)
    if agreed is None:
        with refusing_together(peers):
            own = read_config(target and target.config)
        agreed = _one_config(peers, None if own == HuggingFaceConfig() else own)
    sources, targets = (_inventories(peers, model) for model in (source, target))
    return JobModels(sources, targets, agreed or HuggingFaceConfig())


def _one_config(peers: Peers, config: HuggingFaceConfig | None) -> HuggingFaceConfig | None:
    votes = votes_for(peers, config)
    configs = [(HuggingFaceConfig.from_json(fields), ranks) for fields, ranks in votes]
    if len(configs) > 1:
        texts = [({k: repr(v) for k, v in c._asdict().items()}, ranks) for c, ranks in configs]
        raise LayoutError(listing("The ranks' configs differ:", differences(texts)))
    return configs[0][0] if configs else None


def _inventories(peers: Peers, model: LocalModel | None) -> dict[int, Inventory]:
    inventories: dict[int, Inventory] = {}
    for fields, ranks in votes_for(peers, model and model.inventory.to_json()):
        inventories |= dict.fromkeys(ranks, Inventory.from_json(fields))
    return inventories

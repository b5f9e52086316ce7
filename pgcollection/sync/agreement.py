"""What the ranks of a transfer tell each other. Every function here is collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from pgcollection.compat.torch import c10d
from pgcollection.ranks.agreement import Peers, Votes
from pgcollection.sync.config import HuggingFaceConfig, read_config, read_given_config
from pgcollection.sync.errors import LayoutError, SyncError, listing, with_ranks
from pgcollection.sync.layout.inventory import Inventory
from pgcollection.sync.models import LocalModel, collection
from pgcollection.sync.settings import SyncSettings, differences

_T = TypeVar("_T")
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
        problem = str(error) if isinstance(error, LayoutError) and str(error) else repr(error)
    refuse_together(peers, problem)


def attempt(step: Callable[[], _T]) -> tuple[_T | None, str | None]:
    """A local step's result, or else what went wrong, for this rank to tell the others."""
    try:
        return step(), None
    except Exception as error:
        return None, str(error) if isinstance(error, LayoutError) else repr(error)


def agree_on_settings(peers: Peers, settings: SyncSettings) -> None:
    refuse_together(peers, "; ".join(settings.problems()))
    if lines := peers.decide(settings.shared(), differences):
        raise LayoutError(listing("The ranks' arguments differ:", lines))


def exchange_models(
    peers: Peers, source: LocalModel | None, target: LocalModel | None, config: object
) -> JobModels:
    """``config`` is the argument. If no rank passes one, the target's own counts."""
    given, problem = attempt(lambda: None if config is None else read_given_config(config))
    refuse_together(peers, problem)
    agreed = _one_config(peers, given)
    if agreed is None:
        own, problem = attempt(lambda: read_config(target and target.config))
        refuse_together(peers, problem)
        agreed = _one_config(peers, None if own == HuggingFaceConfig() else own)
    sources, targets = (_inventories(peers, model) for model in (source, target))
    return JobModels(sources, targets, agreed or HuggingFaceConfig())


def _one_config(peers: Peers, config: HuggingFaceConfig | None) -> HuggingFaceConfig | None:
    stated = [(fields, ranks) for fields, ranks in _votes(peers, config) if fields]
    configs = [(HuggingFaceConfig.from_json(fields), ranks) for fields, ranks in stated]
    if len(configs) > 1:
        texts = [({k: repr(v) for k, v in c._asdict().items()}, ranks) for c, ranks in configs]
        raise LayoutError(listing("The ranks' configs differ:", differences(texts)))
    return configs[0][0] if configs else None


def _inventories(peers: Peers, model: LocalModel | None) -> dict[int, Inventory]:
    inventories: dict[int, Inventory] = {}
    for fields, ranks in _votes(peers, model and model.inventory.to_json()):
        if fields:
            inventories |= dict.fromkeys(ranks, Inventory.from_json(fields))
    return inventories


def _votes(peers: Peers, value: object) -> list[tuple[Any, list[int]]]:
    return peers.decide(value, lambda votes: votes)

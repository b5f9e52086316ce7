"""A second group over the same ranks."""

import torch.distributed as dist

from pgcollection.compat.torch import c10d
from pgcollection.grid.errors import GridError
from pgcollection.grid.partition import Listed
from pgcollection.grid.ranges import name_ranks
from pgcollection.grid.schedule import Step
from pgcollection.groups.create import create, require_distributed
from pgcollection.ranks.agreement import Peers, Votes


def new_group_with_same_ranks(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Make a second group over the same ranks, so that a test can tell which of the two is used.

    Every rank of the job calls this, each with its own group of one kind, such as ``tp``.

    Args:
        group: This rank's group, or None if it is in no group of that kind.

    Returns:
        A distinct group with the same ranks and backend, or None for None.

    Raises:
        GridError: On every rank, if some members of a group pass another.

    Example:
        ```python
        import torch.distributed as dist
        from pgcollection.testing import new_group_with_same_ranks

        copy = new_group_with_same_ranks(dist.group.WORLD)
        assert copy is not dist.group.WORLD and copy.size() == dist.get_world_size()
        ```
    """
    require_distributed()
    peers = Peers.of_job()
    groups, backend = peers.decide(_describe(group), _groups_and_backend)
    listed = Listed(dist.get_world_size(), {min(ranks): ranks for ranks in groups})
    step = Step("copy", listed, "SAME_RANKS_GROUP", backend)
    return create(peers, [step], {"call": "new_group_with_same_ranks"}, None).get(step.name)


def _describe(group: object) -> object:
    if isinstance(group, dist.ProcessGroup) and c10d.is_alive(group):
        return c10d.ranks_of(group), dist.get_backend(group)
    is_absent = group in (None, dist.GroupMember.NON_GROUP_MEMBER)
    return None if is_absent else "neither a live group nor None"


def _groups_and_backend(votes: Votes) -> tuple[list[list[int]], str | None]:
    """The backend is None where it is the job's own."""
    failed = "new_group_with_same_ranks made no group."
    groups, backends = [], set()
    for vote, voters in votes:
        if isinstance(vote, str):
            raise GridError(f"{failed} {name_ranks(voters)} passed {vote}.")
        if vote is None:
            continue
        ranks, backend = vote
        if sorted(ranks) != voters and not c10d.is_fake():
            raise GridError(
                f"{failed} The group that {name_ranks(voters)} passed has other members, which "
                "passed another. Every member of a group must pass that group."
            )
        groups.append(ranks)
        backends.add(backend)
    if len(backends) > 1:
        raise GridError(f"{failed} The groups have different backends: {sorted(backends)}.")
    return groups, min(backends - {dist.get_backend()}, default=None)

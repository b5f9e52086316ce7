"""How far a rank has come, in terms that other ranks can compare with their own."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from pgcollection.diagnose.model import POINT_TO_POINT, compact
from pgcollection.diagnose.recording.operators import LiveCall


class Channel(NamedTuple):
    """Calls of which the n-th on one member meets the n-th on the others."""

    world: int
    """Torch starts its names afresh with each `init_process_group`."""
    group: str | None
    members: Sequence[int | None]
    """Global ranks: the group's, or a sender and a receiver."""
    tag: int | None = None


class Progress:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.counts: Counter[Channel] = Counter()
        self._worlds: dict[object, int] = {}
        self._members: dict[dist.ProcessGroup, Sequence[int]] = {}

    def advance(self, call: LiveCall) -> tuple[Channel, int]:
        """Count the call, and give the key by which all its members know it."""
        world = self._worlds.setdefault(dist.group.WORLD, len(self._worlds))
        if call.group not in self._members:
            self._members[call.group] = compact(dist.get_process_group_ranks(call.group))
        members = self._members[call.group]
        channel = Channel(world, call.group.group_name, members)
        if call.op in POINT_TO_POINT:
            peer = None if call.peer is None else members[call.peer]
            ends = (self.rank, peer) if call.op == "send" else (peer, self.rank)
            channel = channel._replace(members=ends, tag=call.tag)
        self.counts[channel] += 1
        return channel, self.counts[channel]

    def has_reached(self, counts: Counter[Channel]) -> bool:
        """Whether this rank has made all those of another's calls that it takes part in."""
        return all(self.counts[c] >= n for c, n in counts.items() if self.rank in c.members)

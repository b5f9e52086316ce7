"""A transfer's own process groups, and waiting on them up to a deadline."""

import time
from collections.abc import Callable, Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from pgcollection.sync.backends.raising_groups import RaisingGroup, Transmission
from pgcollection.sync.layout.inventory import Ranks

_POLL_SECONDS = 20e-6
_SHORTEST_WAIT = 0.1


class Deadline:
    """All waits of a run share one timeout, so that failures cannot add up rank by rank."""

    def __init__(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.restart()

    def restart(self) -> None:
        self._end = time.monotonic() + self.timeout.total_seconds()

    def remaining(self) -> timedelta:
        return timedelta(seconds=max(self._end - time.monotonic(), _SHORTEST_WAIT))

    def poll(self, done: Callable[[], bool]) -> None:
        while not done():
            if time.monotonic() > self._end:
                raise TimeoutError(f"no answer within {self.timeout.total_seconds():g} s")
            time.sleep(_POLL_SECONDS)

    def wait_for_stream(self, device: torch.device) -> None:
        if device.type == "cuda":
            self.poll(torch.cuda.current_stream(device).record_event().query)


class Communicator:
    """Groups apart from the user's, so that their timeout is ours and no message is mixed up.

    ``device`` is where messages and buckets lie: a GPU for NCCL, the CPU for Gloo.
    """

    def __init__(
        self, store: dist.Store, rank: int, device: torch.device, deadline: Deadline
    ) -> None:
        self.rank, self.device, self.deadline = rank, device, deadline
        self._store = store
        self._groups: dict[Ranks, RaisingGroup] = {}
        self._network_ranks: Ranks = ()
        self._broadcast_ranks: Ranks = ()

    def connect(self, network_ranks: Ranks, broadcast_ranks: Ranks) -> None:
        """Collective. A group that already exists is kept."""
        self._network_ranks, self._broadcast_ranks = network_ranks, broadcast_ranks
        for number, ranks in enumerate((network_ranks, broadcast_ranks)):
            if self.rank in ranks and ranks not in self._groups:
                store = dist.PrefixStore(str(number), self._store)
                timeout = self.deadline.timeout
                group = RaisingGroup(
                    store, ranks.index(self.rank), len(ranks), self.device, timeout
                )
                self._groups[ranks] = group
                # NCCL connects on first use, which must involve every member.
                self.wait([group.broadcast(self.empty(1, torch.uint8), 0, timeout)])

    def empty(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def exchange(
        self, sends: Iterable[Transmission], receives: Iterable[Transmission]
    ) -> list[dist.Work]:
        ranks = self._network_ranks

        def in_group(transmissions: Iterable[Transmission]) -> list[Transmission]:
            # Bytes, because Gloo and older NCCLs know no fp8.
            return [(tensor.view(torch.uint8), ranks.index(peer)) for tensor, peer in transmissions]

        return self._groups[ranks].exchange(in_group(sends), in_group(receives))

    def broadcast(self, buffer: torch.Tensor, root: int) -> list[dist.Work]:
        ranks = self._broadcast_ranks
        return [self._groups[ranks].broadcast(buffer, ranks.index(root), self.deadline.remaining())]

    def wait(self, works: Iterable[dist.Work]) -> None:
        for work in works:
            if self.device.type == "cuda":  # NCCL's own wait would sleep a millisecond at a time
                self.deadline.poll(work.is_completed)
                work.wait()
            else:
                work.wait(self.deadline.remaining())

    def close(self, *, abort: bool = False) -> None:
        """With ``abort``, give up without waiting for any peer."""
        while self._groups:
            self._groups.popitem()[1].close(abort=abort)

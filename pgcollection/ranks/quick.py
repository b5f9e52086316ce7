"""One round through a ``TCPStore`` that only asks whether all ranks say the same.

A rank sends its digest, which needs no answer, and waits for one key. Rank 0 counts. So a round
costs the store about half of torch's own barrier. The price is that a "no" has no details, and
reaches a rank only when one slice of its wait has run out.
"""

from __future__ import annotations

import itertools
import os
import time
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

#: A smaller job pays the store under 0.1 s for the rounds that explain a fault at once.
LEAST_RANKS = 128
#: Set by a rank that will come to no quick round, so that none waits for it there.
_OFF = "pgcollection/quick/off"
_YES, _NO = b"yes", b"no"


class QuickRounds:
    """The quick rounds of one job. After the first "no" there are none, on any rank."""

    def __init__(self, store: dist.Store, rank: int, size: int, *, is_on: bool = True) -> None:
        self._store: Any = store
        self._rank, self._size, self.is_on = rank, size, is_on
        self._numbers = itertools.count()

    def next_key(self) -> str:
        return f"pgcollection/quick/{next(self._numbers)}"

    def ask(self, key: str, digest: str, timeout: timedelta, wait_slice: timedelta) -> bool:
        """Whether all ranks gave this digest in time. All get the same answer."""
        deadline = time.monotonic() + timeout.total_seconds()
        self._store.append(f"{key}/votes", digest)
        if self._rank == 0:
            return self._settle(key, self._count(key, digest.encode(), deadline))
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._store.wait([f"{key}/yes"], min(wait_slice, timedelta(seconds=left + 0.01)))
                return True
            except RuntimeError:  # If the store is gone, the next call says so.
                if self._store.check([_OFF]):
                    break
        return self._settle(key, agreed=False)

    def turn_off(self) -> None:
        self.is_on = False
        self._store.set(_OFF, "")

    def _count(self, key: str, digest: bytes, deadline: float) -> bool:
        began = time.monotonic()
        while time.monotonic() < deadline and not self._store.check([_OFF]):
            votes = self._store.get(f"{key}/votes")
            arrived = len(votes) // len(digest)
            if votes != digest * arrived:
                return False
            if arrived >= self._size:
                return arrived == self._size
            # Each look costs the store all the votes so far, so a long wait has few.
            time.sleep(min(0.01 + (time.monotonic() - began) / 4, 1))
        return False

    def _settle(self, key: str, agreed: bool) -> bool:
        """Rank 0 and a rank whose time is up may get here at once. The first decides."""
        if self._store.compare_set(f"{key}/outcome", "", _YES if agreed else _NO) == _YES:
            self._store.set(f"{key}/yes", "")
            return True
        self.turn_off()
        return False


_of_job: weakref.WeakKeyDictionary[dist.ProcessGroup, QuickRounds] = weakref.WeakKeyDictionary()
_jobs = itertools.count()


def of_job(store: Any) -> QuickRounds | None:
    """Those of this process's job, if it is large."""
    job, size = dist.group.WORLD, dist.get_world_size()
    bare = store
    while isinstance(bare, dist.PrefixStore):
        bare = bare.underlying_store
    if job is None or size < LEAST_RANKS or not isinstance(bare, dist.TCPStore):
        return None
    if job not in _of_job:
        # The rounds are numbered from 0, so the store must not have seen an earlier attempt.
        is_new = next(_jobs) == 0 and not _launcher_may_restart()
        _of_job[job] = QuickRounds(store, dist.get_rank(), size, is_on=is_new)
    return _of_job[job]


def _launcher_may_restart() -> bool:
    """torchrun's agent keeps its store when it restarts the ranks."""
    keeps_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return keeps_store and os.environ.get("TORCHELASTIC_MAX_RESTARTS") != "0"

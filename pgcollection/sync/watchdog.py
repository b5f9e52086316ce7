"""How a rank waits for the others: until a deadline, and no longer than they are all well.

A rank that fails sounds an alarm in the store, which every wait looks at. A rank that is killed
cannot, so during a run, each rank also listens for the heartbeat of the next.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist

from pgcollection.ranks.agreement import Peers
from pgcollection.sync.errors import SyncError

_ALARM, _LEFT = "alarm", "ranks that have left a run"
_BEAT_SECONDS = 0.5
# A healthy process can be silent for a while, as in a long garbage collection.
_MISSED_BEATS = 20
# A sleep takes longer than a GPU needs for a small copy, so a wait begins without one.
_SPIN_SECONDS, _LONGEST_SLEEP = 0.002, 0.05
# However many ranks poll the store, it gets about 20,000 requests a second.
_STORE_SECONDS_PER_RANK = 50e-6
_SHORTEST_WAIT, _GRACE_SECONDS = 0.1, 5


class Alarm(Exception):
    """Another rank has failed, or is lost."""


def sound_alarm(store: dist.Store, cause: str) -> str:
    """End every rank's wait. Returns the first cause that any rank gave."""
    with suppress(RuntimeError):  # the store's host may be the one that is lost
        return store.compare_set(_ALARM, "", cause).decode()
    return cause


class Watchdog:
    """``store`` serves one transfer alone. All waits of a run share one timeout."""

    def __init__(
        self, store: dist.Store, rank: int, ranks: Sequence[int], timeout: timedelta
    ) -> None:
        self.store, self.rank, self.ranks, self.timeout = store, rank, ranks, timeout
        self._runs, self._stop = 0, threading.Event()
        self.restart()

    @classmethod
    def among(cls, peers: Peers, store: dist.Store) -> "Watchdog":
        """Collective: for a new transfer in a store that others may use too."""
        prefix = peers.decide(None, lambda _: f"pgcollection/sync/{uuid4().hex}")
        return cls(dist.PrefixStore(prefix, store), peers.rank, peers.ranks, peers.timeout)

    def peers(self, ranks: Sequence[int]) -> Peers:
        """Some of the ranks, whose agreements the alarm interrupts."""
        store: Any = _PolledStore(self)
        return Peers(store, self.rank, max(self.ranks) + 1, self.timeout, SyncError, ranks=ranks)

    def restart(self) -> None:
        self._looked = time.monotonic()
        self._end = self._looked + self.timeout.total_seconds()

    def remaining(self) -> timedelta:
        return timedelta(seconds=max(self._end - time.monotonic(), _SHORTEST_WAIT))

    def poll(self, done: Callable[[], object], pause: float = 0, most: float = math.inf) -> None:
        """Wait until ``done`` is true, for at most so many seconds, with a pause between looks."""
        started = time.monotonic()
        # Past the deadline, ranks still have time to tell each other who is late.
        end = min(self._end if self._end > started else started + _GRACE_SECONDS, started + most)
        while not done():
            now = time.monotonic()
            if now > end:
                raise TimeoutError(f"no answer within {self.timeout.total_seconds():g} s")
            if now > self._looked + _BEAT_SECONDS:
                self._looked = now
                if self.store.check([_ALARM]):
                    raise Alarm(self.store.get(_ALARM).decode())
            if pause or now > started + _SPIN_SECONDS:
                time.sleep(max(pause, min((now - started) / 200, _LONGEST_SLEEP)))
            else:
                os.sched_yield()

    def report(self, error: BaseException) -> str:
        """Sound the alarm for this rank's error. Returns the first cause that any rank gave."""
        cause = f"rank {self.rank} raised {type(error).__name__}: {error}"
        if isinstance(error, Alarm):
            cause = str(error)
        elif isinstance(error, TimeoutError) or "gloo" in str(error):
            seconds = self.timeout.total_seconds()
            cause = f"a rank has died, or not arrived within {seconds:g} s; {cause}"
        return sound_alarm(self.store, cause)

    def wait_for_stream(self, device: torch.device) -> None:
        if device.type == "cuda":
            self.poll(torch.cuda.current_stream(device).record_event().query)

    def start_heartbeat(self) -> None:
        """Every rank starts just after one agreement, and stops after another."""
        self._stop = threading.Event()
        if len(self.ranks) > 1:
            threading.Thread(target=self._beat, args=(self._stop,), daemon=True).start()

    def stop_heartbeat(self) -> None:
        self._stop.set()

    def leave(self) -> None:
        """This rank has read the last agreement of a run."""
        self.stop_heartbeat()
        self._runs += 1
        with suppress(RuntimeError):
            self.store.add(_LEFT, 1)

    def linger(self) -> None:
        """This process may host the store, and end: let the others read the last agreement."""
        everyone = self._runs * len(self.ranks)
        with suppress(Alarm, TimeoutError, RuntimeError):
            self.poll(lambda: self.store.add(_LEFT, 0) >= everyone, _LONGEST_SLEEP / 10, most=1)

    def _beat(self, stop: threading.Event) -> None:
        watched = self.ranks[(self.ranks.index(self.rank) + 1) % len(self.ranks)]
        last, missed = None, 0
        with suppress(RuntimeError):  # the store is gone, which the waits find out for themselves
            while not stop.wait(_BEAT_SECONDS):
                self.store.add(f"beats/{self.rank}", 1)
                beats = self.store.add(f"beats/{watched}", 0)
                last, missed = beats, (missed + 1 if beats == last else 0)
                if missed == _MISSED_BEATS:
                    silence = f"no sign of life for {missed * _BEAT_SECONDS:g} s"
                    sound_alarm(self.store, f"rank {watched} is lost: it has given {silence}")


class _PolledStore:
    """The watchdog's store. Its own ``wait`` could not be interrupted, and would block others."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog

    def __getattr__(self, name: str) -> Any:
        return getattr(self._watchdog.store, name)

    def wait(self, keys: list[str], timeout: timedelta) -> None:
        watchdog = self._watchdog
        pause = len(watchdog.ranks) * _STORE_SECONDS_PER_RANK
        try:
            watchdog.poll(lambda: watchdog.store.check(keys), pause, timeout.total_seconds())
        except TimeoutError as error:
            raise RuntimeError(error) from error  # as torch's stores time out

"""Keep the ranks of a pytest run under torchrun in step, whatever befalls one of them.

After each phase of a test (set-up, call, teardown) the ranks exchange outcomes through torchrun's
store. Meanwhile a thread on each rank watches for the case in which one rank has failed or skipped
and the others stand still, as they do in a collective that it will never join. That thread then
aborts every group, so that the waiting ranks raise, and the ranks form a new world.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from pgcollection.compat import stack
from pgcollection.ranks.agreement import Peers
from pgcollection.testing import grids
from pgcollection.testing.abort import abort_all_groups

_POLL_SECONDS = 0.1
# A test may take any time. torchrun ends the job if a rank dies.
_PATIENCE = timedelta(days=7)
_TROUBLE, _FAILURE = "a rank failed or skipped", "a rank failed"
_MOVES, _ABORTED = "moves", "aborted"
# After a failure the test is lost anyway. After a skip, a rank that stands still may only be in a
# slow call of a test that is meant for it alone.
_STALL_AFTER_FAILURE, _STALL_AFTER_SKIP = 5.0, 120.0


class PhaseOutcome(NamedTuple):
    #: "passed", "failed" or "skipped".
    outcome: str
    #: The traceback, or the reason for the skip.
    text: str = ""
    #: Whether the groups were aborted before this rank reached the end of the phase.
    was_released: bool = False


class Lockstep:
    def __init__(self, stall_seconds: float | None) -> None:
        store, self.rank, world_size = next(dist.rendezvous("env://"))
        self.peers = Peers(store, self.rank, world_size, _PATIENCE)
        self._stall_seconds = stall_seconds
        # A client serves one call at a time, and the first spends its time waiting for peers.
        self._signals = _connect(int(os.environ["MASTER_PORT"]))
        self._run = self.peers.gather(uuid.uuid4().hex)[0]
        self._phases = 0
        self._ranks_differed = False
        self._world_server: dist.TCPStore | None = None
        self._backend: str | None = None
        self._start_world_store()

    def world_store(self) -> dist.Store:
        """The store for a new world, once every rank has asked for it.

        A rank that waits on this store raises when the groups are aborted. One that waited for
        NCCL to start could not be released, which is why the ranks meet here first.
        """
        store = dist.PrefixStore(str(self._phases), self._world_client)
        Peers(store, self.rank, len(self.peers.ranks), dist.default_pg_timeout).barrier()
        return store

    def begin_test(self) -> None:
        self._ranks_differed = False

    def begin_phase(self) -> None:
        self._backend = str(dist.get_backend()) if dist.is_initialized() else None
        self._phases += 1
        signals = dist.PrefixStore(f"{self._run}/{self._phases}", self._signals)
        if self._ranks_differed:  # A rank that left early may keep a teardown waiting.
            signals.set(_TROUBLE, "yes")
        self._watcher = _StallWatcher(signals, self._stall_seconds, self)
        self._watcher.start()

    def end_phase(self, outcome: str, text: str) -> list[PhaseOutcome]:
        """Wait for the other ranks to end this phase, and give every rank's outcome."""
        watcher = self._watcher
        with watcher.until_the_end():
            if outcome != "passed":
                watcher.signals.set(_TROUBLE, "yes")
            if outcome == "failed":
                watcher.signals.set(_FAILURE, "yes")
            _wait_for_gpu()
            own = PhaseOutcome(outcome, text, was_released=watcher.finish())
            outcomes = [PhaseOutcome(*each) for each in self.peers.gather(own)]
        self._ranks_differed |= len({each.outcome for each in outcomes}) > 1
        if any(each.was_released for each in outcomes):
            self._recover()
        return outcomes

    def abort(self) -> None:
        self._world_server = None  # Its last reference: the server stops.
        if dist.is_initialized():
            self._backend = str(dist.get_backend())
        abort_all_groups()

    def _recover(self) -> None:
        self.abort()
        self._start_world_store()
        if any(self.peers.gather(self._backend)):
            grids.init_world(self.world_store(), self._backend)

    def _start_world_store(self) -> None:
        port = None
        if self.rank == 0:
            self._world_server = dist.TCPStore(
                os.environ["MASTER_ADDR"], 0, is_master=True, wait_for_workers=False
            )
            port = self._world_server.port
        # Now, for a client that found the server gone would try again until its timeout.
        self._world_client = _connect(self.peers.gather(port)[0])


class _StallWatcher(threading.Thread):
    """Watches over one phase on one rank."""

    def __init__(
        self, signals: dist.Store, stall_seconds: float | None, lockstep: Lockstep
    ) -> None:
        super().__init__(name="pgcollection-lockstep", daemon=True)
        self.signals, self._stall_seconds, self._lockstep = signals, stall_seconds, lockstep
        self._test_thread = threading.get_ident()
        self._lock, self._is_finished, self._ended = threading.Lock(), False, threading.Event()

    def finish(self) -> bool:
        """This rank no longer waits in the test. Returns whether an abort came first."""
        with self._lock:
            self._is_finished = True
            return bool(self.signals.check([_ABORTED]))

    @contextlib.contextmanager
    def until_the_end(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._ended.set()
            self.join()

    def run(self) -> None:
        position, moves, last_move = None, 0, time.monotonic()
        while not self._ended.wait(_POLL_SECONDS):
            if not self.signals.check([_TROUBLE]):
                continue
            if self.signals.check([_ABORTED]):
                return self._lockstep.abort()
            # While any rank runs on, those that stand still may be waiting for that one.
            previous, position = position, self._position()
            has_moved = position != previous and not self._is_finished
            if (count := self.signals.add(_MOVES, int(has_moved))) != moves:
                moves, last_move = count, time.monotonic()
            usual = _STALL_AFTER_FAILURE if self.signals.check([_FAILURE]) else _STALL_AFTER_SKIP
            patience = self._stall_seconds or usual
            with self._lock:
                if time.monotonic() - last_move > patience and not self._is_finished:
                    self.signals.set(_ABORTED, "yes")

    def _position(self) -> list[tuple[FrameType, int]]:
        """Where the test stands. Two calls from one line differ in their frames."""
        top = stack.top_of(self._test_thread)
        return [(frame, frame.f_lineno) for frame in stack.frames(top)] if top else []


def _connect(port: int) -> dist.Store:
    address, timeout = os.environ["MASTER_ADDR"], dist.default_pg_timeout
    return dist.TCPStore(address, port, timeout=timeout, wait_for_workers=False)


def _wait_for_gpu() -> None:
    """An NCCL call returns at once, so a rank can pass a test whose collective never ends."""
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()

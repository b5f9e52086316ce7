"""Release the ranks of a test that wait for one which has failed or skipped.

A thread on each rank watches for the case in which all the others stand still, as they do in a
collective that the missing rank will never join. It then aborts every group, so that they raise.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature

_FEATURE = Feature("Ending the collectives of a failed test")
_LIVE_GROUPS = _FEATURE.needs("torch.distributed.distributed_c10d:_world.pg_map")
_ABORT = _FEATURE.needs("torch.distributed.distributed_c10d:_abort_process_group")
_UNUSED_TAG = 2**31 - 7
_POLL_SECONDS = 0.1
# After a failure the test is lost anyway. After a skip, a rank that stands still may only be in a
# slow call of a test that is meant for it alone.
_STALL_SECONDS = {"failed": 5.0, "skipped": 120.0}


class StallWatcher(threading.Thread):
    """Watches over one phase of a test on one rank. All ranks' watchers share ``signals``."""

    def __init__(self, signals: dist.Store, seconds: float, abort: Callable[[], None]) -> None:
        super().__init__(name="pgcollection-lockstep", daemon=True)
        self.signals, self._seconds, self._abort = signals, seconds, abort
        self._test_thread = threading.get_ident()
        self._lock, self._is_finished, self._ended = threading.Lock(), False, threading.Event()

    def finish(self, outcome: str) -> bool:
        """This rank no longer waits in the test. Returns whether an abort came first."""
        self.signals.set(outcome, "yes")
        # An NCCL call returns at once, so a rank can pass a test whose collective never ends.
        # Without a job there is none, and starting CUDA could take long enough to pass for a stall.
        if dist.is_initialized() and torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError):
                torch.cuda.synchronize()
        with self._lock:
            self._is_finished = True
            return bool(self.signals.check(["aborted"]))

    def stop(self) -> None:
        self._ended.set()
        self.join()

    def run(self) -> None:
        position, moves, last_move = None, 0, time.monotonic()
        while not self._ended.wait(_POLL_SECONDS):
            limits = [limit for key, limit in _STALL_SECONDS.items() if self.signals.check([key])]
            if not limits:
                continue
            if self.signals.check(["aborted"]):
                return self._abort()
            # Two calls from one line differ in their frames.
            frames = stack.frames(stack.top_of(self._test_thread))
            previous, position = position, [(frame, frame.f_lineno) for frame in frames]
            # While any rank runs on, those that stand still may be waiting for that one.
            has_moved = position != previous and not self._is_finished
            if (count := self.signals.add("moves", int(has_moved))) != moves:
                moves, last_move = count, time.monotonic()
            with self._lock:
                is_stalled = time.monotonic() - last_move > (self._seconds or min(limits))
                if is_stalled and not self._is_finished:
                    self.signals.set("aborted", "yes")


def abort_all_groups() -> None:
    """Afterwards ``torch.distributed`` is not initialised. Collectives that waited raise or end."""
    if not dist.is_initialized():
        return
    groups = list(_LIVE_GROUPS.get())
    for group in groups:
        if "gloo" in dist.get_backend_config(group) and group.size() > 1:
            _close_gloo_connections(group)
    if "nccl" in dist.get_backend_config():
        with ThreadPoolExecutor(len(groups)) as pool:  # Each communicator takes about a second.
            pool.map(lambda group: group.abort(), groups)
        _ABORT.get()()
    else:
        dist.destroy_process_group()


def _close_gloo_connections(group: dist.ProcessGroup) -> None:
    """Gloo has no abort, but it closes all of a group's connections when a receive times out."""
    for peer in range(group.size()):
        if peer != group.rank():  # A receive from a peer that has already closed does nothing.
            with contextlib.suppress(RuntimeError):
                work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))

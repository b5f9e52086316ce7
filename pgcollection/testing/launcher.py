"""Run a function on forked Gloo ranks and bring back what happened."""

import math
import multiprocessing
import os
import pickle
import re
import signal
import socket
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import IO, Any, TypeVar

import torch.distributed as dist

from pgcollection.testing import rank_process
from pgcollection.testing.rank_process import Failure

T = TypeVar("T")

# What a rank says when the fault is its peer's, and how long we then wait to hear from that peer.
_LOST_PEER = re.compile(r"Connection (closed|reset|was likely closed)|Broken pipe", re.IGNORECASE)
_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.05


def run_on_ranks(
    function: Callable[..., T],
    world_size: int,
    *,
    args: Sequence[Any] = (),
    timeout: float = 120.0,
) -> list[T]:
    """Call ``function(*args)`` on ``world_size`` Gloo ranks and return the results by rank.

    The ranks are forks of this process with ``torch.distributed`` initialised, so closures work and
    nothing is imported twice. Results must be picklable. No rank outlives the call.

    Raises:
        Exception: the first one that a rank raised, with its rank and traceback as a note.
        RuntimeError: a rank died, or raised something that cannot cross to this process.
        TimeoutError: ``timeout`` seconds passed. It shows where each unfinished rank stands.
    """
    __tracebackhide__ = True
    _check(world_size, timeout)
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        # Bound before the fork, so that no other process can take the port.
        with socket.create_server(("127.0.0.1", 0), backlog=world_size) as listener:
            job = rank_process.Job(partial(function, *args), world_size, listener, timeout)
            ranks = [_start(job, index, stack) for index in range(world_size)]
        failure = _await_outcome(ranks, deadline)
        if failure is not None:
            raise failure.exception()
        if not all(rank.finished for rank in ranks):
            raise TimeoutError(_describe_stuck(ranks, timeout))
        return [rank.result for rank in ranks]


def _check(world_size: int, timeout: float) -> None:
    if type(world_size) is not int or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, got {world_size!r}")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive, finite number of seconds, got {timeout!r}")
    if dist.is_initialized():
        raise RuntimeError(
            "run_on_ranks cannot fork a process in which torch.distributed is initialised: the "
            "ranks would inherit its groups without their threads. Call "
            "torch.distributed.destroy_process_group() first, or run this test without torchrun."
        )


@dataclass
class _Rank:
    index: int
    process: BaseProcess
    reports: Connection
    stack_file: IO[bytes]
    finished: bool = False
    result: Any = None

    def poll(self) -> Failure | None:
        """Take this rank's report, or notice its death."""
        if self.reports.poll():
            try:
                report = pickle.loads(self.reports.recv_bytes())
            except (EOFError, OSError):
                self.process.join(_GRACE_SECONDS)
                return self._death()
            self.finished = True
            if isinstance(report, Failure):
                return report
            self.result = report
        elif not self.process.is_alive():
            return self._death()
        return None

    def _death(self) -> Failure:
        self.finished = True
        code = self.process.exitcode or 0
        how = f"exited with status {code} before it returned"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return Failure(self.index, how, self.stack())

    def stack(self) -> str:
        """The frames of the user's code from the last dump, outermost first."""
        dump = os.pread(self.stack_file.fileno(), 1 << 20, 0).decode(errors="replace")
        frames = [line for line in dump.splitlines() if line.startswith("  File ")]
        ours = (i for i, frame in enumerate(frames) if rank_process.__file__ in frame)
        return "\n".join(reversed(frames[: next(ours, None) or None]))

    def send(self, signum: int, *, to_children: bool = False) -> None:
        if (pid := self.process.pid) is not None:
            with suppress(ProcessLookupError, PermissionError):
                (os.killpg if to_children else os.kill)(pid, signum)

    def stop(self) -> None:
        if self.process.pid is not None:
            self.send(signal.SIGKILL, to_children=True)
            self.process.kill()  # It may not lead its own process group yet.
            self.process.join()
        self.process.close()


def _start(job: rank_process.Job, index: int, stack: ExitStack) -> _Rank:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    stack.enter_context(reader)
    stack_file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    process = context.Process(target=rank_process.main, args=(job, index, writer, stack_file))
    rank = _Rank(index, process, reader, stack_file)
    stack.callback(rank.stop)
    with writer, warnings.catch_warnings():
        # Python warns of forking beside torch's idle thread pools, which the ranks do not use.
        warnings.filterwarnings("ignore", r".*use of fork\(\) may lead", DeprecationWarning)
        process.start()
    return rank


def _await_outcome(ranks: list[_Rank], deadline: float) -> Failure | None:
    """Wait for every result, the deadline or a failure. Return the failure that is the cause."""
    symptom = None
    while (
        running := [rank for rank in ranks if not rank.finished]
    ) and time.monotonic() < deadline:
        wait([rank.reports for rank in running], _POLL_SECONDS)
        failures = [failure for rank in running if (failure := rank.poll())]
        for failure in sorted(failures, key=lambda failure: failure.time):
            if not _LOST_PEER.search(failure.summary):
                return failure
            symptom = symptom or failure
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return symptom


def _describe_stuck(ranks: list[_Rank], timeout: float) -> str:
    stuck = [rank for rank in ranks if not rank.finished]
    for rank in stuck:
        rank.send(rank_process.DUMP_SIGNAL)
    patience = time.monotonic() + _GRACE_SECONDS
    while not all(rank.stack() for rank in stuck) and time.monotonic() < patience:
        time.sleep(_POLL_SECONDS)
    time.sleep(_POLL_SECONDS)  # A dump is written a few bytes at a time.

    by_place: dict[str, list[int]] = {}
    for rank in stuck:
        by_place.setdefault(rank.stack() or "  (no stack: it does not answer)", []).append(
            rank.index
        )
    returned = [rank.index for rank in ranks if rank.finished]
    headline = f"ranks {[rank.index for rank in stuck]} did not finish in {timeout:g} s"
    if returned:
        headline += f"; ranks {returned} returned"
    places = (f"Ranks {indices} are at:\n{place}" for place, indices in by_place.items())
    return "\n\n".join([headline, *places])

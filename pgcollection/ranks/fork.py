"""Fork one process for each rank, and bring back how each ended."""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import gc
import math
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from traceback import FrameSummary, format_exception
from typing import Any, Self

import torch

_DUMP_SIGNAL = signal.SIGUSR2
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3.0
_ORPHAN_SECONDS = 60


@dataclass(frozen=True)
class RankExit:
    """How one rank ended. With no ``failure``, it returned ``value``."""

    rank: int
    value: Any = None
    failure: str = ""  #: as in "was killed by signal 9 (Killed)"
    traceback: str = ""  #: of the exception that it raised
    pickled_error: bytes = b""
    stack: tuple[FrameSummary, ...] = ()  #: where it crashed or was stuck
    exit_code: int | None = None  #: if the process ended before it returned
    timed_out: bool = False
    time: float = field(default_factory=time.monotonic)


class Supervisor:
    """Runs ``function(rank)`` in forks of this process. None outlives the ``with`` block.

    By default all ranks run at once, and a rank that has ended keeps its sockets open, so that its
    peers raise no errors that hide its own. With ``at_once``, a rank makes way for the next.
    Each fork calls ``first`` while it still has one thread.
    """

    def __init__(
        self,
        function: Callable[[int], object],
        ranks: Iterable[int],
        timeout: float,
        at_once: int | None = None,
        first: Callable[[], None] = lambda: None,
    ) -> None:
        self._function, self._timeout, self._at_once = function, timeout, at_once
        self._first = first
        self._waiting = collections.deque(ranks)
        self._running: list[_Fork] = []
        self._ended: list[_Fork] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for fork in (*self._running, *self._ended):
            fork.stop()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def poll(self) -> list[RankExit]:
        """Start what there is room for, wait a moment, and give the new exits, earliest first."""
        deadline = time.monotonic() + self._timeout
        while self._waiting and len(self._running) < (self._at_once or math.inf):
            self._running.append(
                _Fork(self._function, self._waiting.popleft(), deadline, self._first)
            )
        wait([fork.reports for fork in self._running], _POLL_SECONDS)
        exits, now = [], time.monotonic()
        for fork in list(self._running):
            if rank_exit := fork.poll(now):
                exits.append(rank_exit)
                self._running.remove(fork)
                if self._at_once:
                    fork.stop()
                else:
                    self._ended.append(fork)
        return sorted(exits, key=lambda rank_exit: rank_exit.time)


class _Fork:
    def __init__(
        self,
        function: Callable[[int], object],
        rank: int,
        deadline: float,
        first: Callable[[], None],
    ) -> None:
        self._rank, self._deadline, self._first = rank, deadline, first
        context = multiprocessing.get_context("fork")
        self.reports, writer = context.Pipe(duplex=False)
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        self._process = context.Process(target=self._main, args=(function, writer))
        with writer, warnings.catch_warnings():
            # Python warns of forking beside torch's idle thread pools, which the ranks do not use.
            warnings.filterwarnings("ignore", r".*use of fork\(\) may lead", DeprecationWarning)
            self._process.start()
        self._pid = self._process.pid or 0

    def poll(self, now: float) -> RankExit | None:
        if self.reports.poll():
            try:
                report: RankExit = pickle.loads(self.reports.recv_bytes())
                return report
            except (EOFError, OSError):
                self._process.join(_GRACE_SECONDS)
                return self._death()
        if not self._process.is_alive():
            return self._death()
        if now > self._deadline:
            return RankExit(self._rank, failure="timed out", stack=self._ask(), timed_out=True)
        return None

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)  # Also what it started, such as data loaders.
        self._process.kill()  # It may not lead its own process group yet.
        self._process.join()
        for resource in (self._process, self.reports, self._stack_file):
            resource.close()

    def _death(self) -> RankExit:
        code = self._process.exitcode or 0
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return RankExit(self._rank, failure=how, stack=self._stack(), exit_code=code)

    def _ask(self) -> tuple[FrameSummary, ...]:
        """Have the rank dump its stack, which it writes a few bytes at a time."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, _DUMP_SIGNAL)
        patience = time.monotonic() + _GRACE_SECONDS
        while __file__ not in self._dump() and time.monotonic() < patience:
            time.sleep(_POLL_SECONDS / 10)
        return self._stack()

    def _dump(self) -> str:
        return os.pread(self._stack_file.fileno(), 1 << 20, 0).decode(errors="replace")

    def _stack(self) -> tuple[FrameSummary, ...]:
        """The dumped frames from the rank's function inwards."""
        frames = []
        for file, line, function in _DUMPED_FRAME.findall(self._dump()):
            if file == __file__:
                break
            frames.append(FrameSummary(file, int(line), function))
        return tuple(reversed(frames))

    def _main(self, function: Callable[[int], object], reports: Connection) -> None:
        """The life of the forked process."""
        pid = os.getpid()
        try:
            self._detach()
            report = _pickled(RankExit(self._rank, function(self._rank)))
        except BaseException as error:
            report = _pickled(_raised(self._rank, error))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        if os.getpid() != pid:  # The function forked, and this is its child.
            os._exit(0)
        with contextlib.suppress(BrokenPipeError):
            reports.send_bytes(report)
        _die_with_parent()

    def _detach(self) -> None:
        """Make the fork safe to compute in, able to say where it is, and unable to linger."""
        os.setpgid(0, 0)
        self._first()
        gc.freeze()  # Inherited garbage may join, as it is freed, threads that were not copied.
        torch.set_num_threads(1)  # OpenMP would wait for such threads as well.
        faulthandler.enable(self._stack_file, all_threads=False)
        faulthandler.register(_DUMP_SIGNAL, self._stack_file, all_threads=False)
        threading.Thread(target=_die_with_parent, daemon=True).start()
        # That thread needs the GIL, which a stuck rank may hold.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(max(math.ceil(self._deadline - time.monotonic()), 0) + _ORPHAN_SECONDS)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _pickled(rank_exit: RankExit) -> bytes:
    try:
        return pickle.dumps(rank_exit)
    except Exception as error:
        raise TypeError(
            f"the function's result cannot be pickled ({error}). Return plain values or tensors: "
            "for a process group, its ranks."
        ) from error


def _raised(rank: int, error: BaseException) -> RankExit:
    pickled = b""
    if isinstance(error, Exception):  # A rank's SystemExit must not end the parent.
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(format_exception(type(error), error, frames)).rstrip()
    failure = f"raised {type(error).__name__}: {error}"
    return RankExit(rank, failure=failure, traceback=text, pickled_error=pickled)

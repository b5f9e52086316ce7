"""Fork one process for each rank, and bring back how each ended."""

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
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from traceback import FrameSummary, format_exception
from typing import Any, Self

import torch

_DUMP_SIGNAL = signal.SIGUSR2
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3.0  # For a rank to die, or to dump its stack.
_ORPHAN_SECONDS = 60  # After its deadline, by when a living parent has long since stopped it.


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


@dataclass
class Supervisor:
    """Runs ``function(rank)`` in forks of this process. None outlives the ``with`` block.

    By default all ranks run at once, and a rank that has ended keeps its sockets open, so that its
    peers raise no errors that hide its own. With ``at_once``, a rank makes way for the next.
    Each fork calls ``first`` while it still has one thread.
    """

    function: Callable[[int], object]
    ranks: Iterable[int]
    timeout: float
    at_once: int | None = None
    first: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        self._waiting = deque(self.ranks)
        self._running: list[_Fork] = []
        self._ended: list[_Fork] = []
        return self

    def __exit__(self, *exception: object) -> None:
        for fork in (*self._running, *self._ended):
            fork.stop()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def poll(self) -> list[RankExit]:
        """Start what there is room for, wait a moment, and give the new exits, earliest first."""
        deadline = time.monotonic() + self.timeout
        while self._waiting and len(self._running) < (self.at_once or math.inf):
            self._running.append(_Fork(self, self._waiting.popleft(), deadline))
        wait([fork.reports for fork in self._running], _POLL_SECONDS)
        exits, now = [], time.monotonic()
        for fork in list(self._running):
            if rank_exit := fork.poll(now):
                exits.append(rank_exit)
                self._running.remove(fork)
                self._ended.append(fork)
        while self.at_once and self._ended:
            self._ended.pop().stop()
        return sorted(exits, key=lambda rank_exit: rank_exit.time)


class _Fork:
    def __init__(self, supervisor: Supervisor, rank: int, deadline: float) -> None:
        self._rank, self._deadline = rank, deadline
        context = multiprocessing.get_context("fork")
        self.reports, writer = context.Pipe(duplex=False)
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        self._process = context.Process(target=self._main, args=(supervisor, writer))
        with writer, warnings.catch_warnings():
            # Python warns of forking beside torch's idle thread pools, which the ranks do not use.
            warnings.filterwarnings("ignore", r".*use of fork\(\) may lead", DeprecationWarning)
            self._process.start()
        self._pid = self._process.pid or 0

    def poll(self, now: float) -> RankExit | None:
        if self.reports.poll():
            with suppress(EOFError, OSError):
                report: RankExit = pickle.loads(self.reports.recv_bytes())
                return report
            self._process.join(_GRACE_SECONDS)
        elif self._process.is_alive():
            return self._time_out() if now > self._deadline else None
        code = self._process.exitcode or 0
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return RankExit(self._rank, failure=how, stack=self._stack(), exit_code=code)

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)  # Also what it started, such as data loaders.
        self._process.kill()  # It may not lead its own process group yet.
        self._process.join()
        for resource in (self._process, self.reports, self._stack_file):
            resource.close()

    def _time_out(self) -> RankExit:
        with suppress(ProcessLookupError):
            os.kill(self._pid, _DUMP_SIGNAL)
        patience = time.monotonic() + _GRACE_SECONDS
        while __file__ not in self._dump() and time.monotonic() < patience:
            time.sleep(_POLL_SECONDS / 10)  # It writes a few bytes at a time.
        return RankExit(self._rank, failure="timed out", stack=self._stack(), timed_out=True)

    def _dump(self) -> str:
        return os.pread(self._stack_file.fileno(), 1 << 20, 0).decode(errors="replace")

    def _stack(self) -> tuple[FrameSummary, ...]:
        """The dumped frames from the rank's function inwards."""
        frames = reversed(_DUMPED_FRAME.findall(self._dump().partition(__file__)[0]))
        return tuple(FrameSummary(file, int(line), name) for file, line, name in frames)

    def _main(self, supervisor: Supervisor, reports: Connection) -> None:
        """The life of the forked process."""
        pid = os.getpid()
        try:
            os.setpgid(0, 0)
            supervisor.first()
            gc.freeze()  # Inherited garbage may join, as it is freed, threads that were not copied.
            torch.set_num_threads(1)  # OpenMP would wait for such threads as well.
            faulthandler.enable(self._stack_file, all_threads=False)
            faulthandler.register(_DUMP_SIGNAL, self._stack_file, all_threads=False)
            threading.Thread(target=_die_with_parent, daemon=True).start()
            # That thread needs the GIL, which a stuck rank may hold.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(math.ceil(supervisor.timeout) + _ORPHAN_SECONDS)
            report = _pickled(RankExit(self._rank, supervisor.function(self._rank)))
        except BaseException as error:
            report = _pickled(_raised(self._rank, error))
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        if os.getpid() != pid:  # The function forked, and this is its child.
            os._exit(0)
        with suppress(BrokenPipeError):
            reports.send_bytes(report)
        _die_with_parent()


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
        with suppress(Exception):
            pickled = pickle.dumps(error)
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(format_exception(type(error), error, frames)).rstrip()
    failure = f"raised {type(error).__name__}: {error}"
    return RankExit(rank, failure=failure, traceback=text, pickled_error=pickled)

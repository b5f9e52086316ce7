"""The life of one forked rank of ``run_on_ranks``."""

import faulthandler
import gc
import math
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import IO

import torch
import torch.distributed as dist

DUMP_SIGNAL = signal.SIGUSR2
_ORPHAN_SECONDS = 60


@dataclass(frozen=True)
class Job:
    """What every rank of one launch is given."""

    call: Callable[[], object]
    world_size: int
    listener: socket.socket
    timeout: float


@dataclass(frozen=True)
class Failure:
    """How a rank failed, in a form that always crosses to the parent."""

    rank: int
    summary: str
    traceback: str
    pickled_error: bytes = b""
    time: float = field(default_factory=time.monotonic)

    def exception(self) -> Exception:
        """The rank's own exception where it can be rebuilt, so that ``pytest.raises`` works."""
        try:
            error: Exception = pickle.loads(self.pickled_error)
        except Exception:
            return RuntimeError(f"rank {self.rank} {self.summary}\n{self.traceback}".rstrip())
        error.add_note(f"\nRaised on rank {self.rank}:\n{self.traceback}")
        return error


def main(job: Job, rank: int, reports: Connection, stack_file: IO[bytes]) -> None:
    """Run the job, report, and stay until the parent ends every rank together.

    Staying keeps this rank's sockets open, so its peers raise no errors that hide the first one.
    """
    try:
        _detach(job.timeout, stack_file)
        _join_world(job, rank)
        report = _pickle_result(job.call())
    except BaseException as error:
        report = pickle.dumps(_failure(rank, error))
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    with suppress(BrokenPipeError):
        reports.send_bytes(report)
    _die_with_parent()


def _detach(timeout: float, stack_file: IO[bytes]) -> None:
    """Make the fork safe to compute in, able to say where it is, and unable to linger."""
    os.setpgid(0, 0)  # One signal then ends whatever this rank starts, too.
    gc.freeze()  # Inherited garbage may join, as it is freed, threads that the fork did not copy.
    torch.set_num_threads(1)  # OpenMP would wait for such threads as well.
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(DUMP_SIGNAL, stack_file, all_threads=False)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    # That thread needs the GIL, which a stuck rank may hold.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(math.ceil(timeout) + _ORPHAN_SECONDS)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _join_world(job: Job, rank: int) -> None:
    host, port = job.listener.getsockname()
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(job.world_size),
        LOCAL_WORLD_SIZE=str(job.world_size),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    listen_fd = job.listener.detach() if rank == 0 else None
    job.listener.close()
    store = dist.TCPStore(
        host, port, is_master=rank == 0, wait_for_workers=False, master_listen_fd=listen_fd
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=job.world_size)
    # A rank that went ahead and closed its sockets would fail those that are still connecting.
    if store.add("run_on_ranks/joined", 1) == job.world_size:
        store.set("run_on_ranks/start", "")
    store.wait(["run_on_ranks/start"])


def _pickle_result(result: object) -> bytes:
    try:
        return pickle.dumps(result)
    except Exception as error:
        raise TypeError(
            f"the function's result cannot be pickled ({error}). Return plain values or tensors: "
            "for a process group, its ranks."
        ) from error


def _failure(rank: int, error: BaseException) -> Failure:
    pickled = b""
    if isinstance(error, Exception):  # A rank's SystemExit must not end the parent.
        with suppress(Exception):
            pickled = pickle.dumps(error)
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return Failure(rank, f"raised {type(error).__name__}: {error}", text.rstrip(), pickled)

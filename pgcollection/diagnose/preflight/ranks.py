"""Fork the ranks, a few at a time, each on a private disk, and bring back what each did."""

import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pgcollection.compat.patches import Feature
from pgcollection.diagnose.preflight import sandbox, taint
from pgcollection.diagnose.preflight.fake_backend import megatron_on_path, on_fake_backend
from pgcollection.diagnose.preflight.files import SharedFiles
from pgcollection.diagnose.preflight.progress import Progress
from pgcollection.diagnose.preflight.store import ReplayedStore
from pgcollection.diagnose.preflight.values import Exchange, MadeUpValues
from pgcollection.diagnose.recording.hooks import recording
from pgcollection.diagnose.recording.operators import LiveCall
from pgcollection.diagnose.sites import is_plumbing
from pgcollection.ranks.fork import RankExit, Supervisor
from pgcollection.ranks.script import Script, script_traceback

_FEATURE = Feature("preflight")
_SLEEP, _THREAD_FAILED = _FEATURE.needs("time:sleep"), _FEATURE.needs("threading:excepthook")
_WORK_FROM_FUTURE = _FEATURE.needs("torch._C:_distributed_c10d._create_work_from_future")
_TRACE_BYTES = 1 << 30  # So that no call is dropped.
_FILE_BYTES = 4 << 30  # Of all ranks together, which the parent holds in memory.
_LAST_LINES = 20


class Stop(BaseException):
    """Ends a rank's run early. Its one argument is the rank's result."""


@dataclass(frozen=True)
class PreflightJob:
    script: Script
    world_size: int
    gpus_per_node: int
    timeout: float
    processes: int
    around: Callable[[], AbstractContextManager[object]] = nullcontext
    """Each rank runs the script inside this."""


@dataclass
class RankOutcome:
    failure: str = ""
    """The traceback, if the rank did not finish."""
    timed_out: bool = False
    exchange: Exchange = field(default_factory=Exchange)
    doubt: str = ""
    """Why this run may not be the one that the rank would have in a real job."""
    result: Any = None


@dataclass(frozen=True)
class Round:
    """One run of every rank."""

    job: PreflightJob
    directory: Path
    exchanges: Mapping[int, Exchange] = field(default_factory=dict)
    """What each rank sent when it last ran."""
    varied: bool = False

    def log(self, rank: int) -> Path:
        return self.directory / f"{rank}.log"


def run_ranks(round_: Round, ranks: Sequence[int]) -> Iterator[dict[int, RankOutcome]]:
    """Yields, many times a second, the ranks that have just ended. None outlives the generator."""
    job = round_.job
    play = partial(_play, round_, likely_outputs(job.script))
    with Supervisor(play, ranks, job.timeout, job.processes, sandbox.enter_namespaces) as forks:
        while forks.busy:
            yield {ended.rank: _outcome(round_, ended) for ended in forks.poll()}


def likely_outputs(script: Script) -> list[Path]:
    """The folders that the command names. Looking also makes an automounter mount them."""
    words = [word.rpartition("=")[2] for word in script.arguments]
    folders = set()
    for word in (
        ".",
        os.path.expanduser("~"),
        os.environ.get("TMPDIR", "/tmp"),
        script.target,
        *words,
    ):
        path = Path(os.path.realpath(word))
        folders.add(next(filter(os.path.isdir, (path, *path.parents))))
    return list(folders)


def _outcome(round_: Round, rank_exit: RankExit) -> RankOutcome:
    if not rank_exit.failure:
        outcome: RankOutcome = rank_exit.value
        return outcome
    if rank_exit.exit_code == 0:  # The script left through os._exit(0).
        return RankOutcome()
    frames = [frame for frame in rank_exit.stack if not is_plumbing(frame.filename)]
    place = rank_exit.traceback or "".join(traceback.format_list(frames))
    if rank_exit.timed_out:
        failure = f"Still running after {round_.job.timeout:g} s, at:\n{place}"
        return RankOutcome(failure.rstrip(), timed_out=True)
    how = rank_exit.failure.removeprefix("was ")
    return RankOutcome(_after_last_output(round_, rank_exit.rank, place + how[0].upper() + how[1:]))


def _after_last_output(round_: Round, rank: int, ending: str) -> str:
    log = round_.log(rank)
    output = log.read_text(errors="replace").splitlines() if log.exists() else []
    return "\n".join([*output[-_LAST_LINES:], ending])


class _OtherRanks:
    """Stands in for the rest of the job, from what each rank did when it last ran."""

    def __init__(self, round_: Round, rank: int, disk: sandbox.PrivateDisk) -> None:
        last = round_.exchanges.items()
        self._progress = Progress(rank)
        self.values = MadeUpValues({r: sent.messages for r, sent in last}, varied=round_.varied)
        room = _FILE_BYTES // round_.job.world_size
        self.files = SharedFiles(disk, self._progress, {r: sent.files for r, sent in last}, room)
        stores = {r: sent.store for r, sent in last}
        self.store = ReplayedStore(rank, stores, self._progress.counts.total, self._wait)
        self.exchange = self.values.exchange
        self.exchange.store, self.exchange.files = self.store.own, self.files.changes
        self._sleep = _SLEEP.get()

    def perform(self, call: LiveCall) -> object:
        self.values.inspect(call)
        self.files.note_changes()
        key = self._progress.advance(call)
        self.values.perform(call, key)
        if call.op != "send":
            self.files.meet(*key)
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(list(call.outputs))
        return _WORK_FROM_FUTURE.get()(future).boxed()

    def sleep(self, seconds: float) -> None:
        self._sleep(seconds)
        self._wait()

    def _wait(self) -> None:
        # A watchdog's thread sleeps all the time, which says nothing of where the rank is.
        if threading.current_thread() is threading.main_thread():
            self.files.catch_up()


def _play(round_: Round, outputs: list[Path], rank: int) -> RankOutcome:
    job = round_.job
    disk = sandbox.PrivateDisk(round_.directory, outputs)
    tempfile.tempdir = None  # The coordinator has its own.
    _redirect_streams(round_.log(rank))
    os.environ.update(_torchrun_environment(job, rank))
    others = _OtherRanks(round_, rank, disk)
    outcome = RankOutcome(exchange=others.exchange)
    megatron_before = megatron_on_path()

    def thread_failed(raised: threading.ExceptHookArgs) -> None:
        if raised.exc_value is not None and raised.exc_type is not SystemExit:
            outcome.failure = outcome.failure or script_traceback(raised.exc_value)

    try:
        with (
            on_fake_backend(rank, job.world_size, others.store),
            recording(round_.directory, _TRACE_BYTES, others.perform),
            sandbox.renaming_by_copy(),
            _SLEEP.replace(others.sleep),
            _THREAD_FAILED.replace(thread_failed),
            job.around(),
            taint.tracking(others.values.on_read),
        ):
            job.script.run()
    except Stop as stop:
        (outcome.result,) = stop.args
    except SystemExit as error:  # The reason may have been printed, as argparse does.
        error.__suppress_context__ = True
        outcome.failure = _after_last_output(round_, rank, script_traceback(error))
    except BaseException as error:
        outcome.failure = script_traceback(error)
    others.files.note_changes()
    if (megatron := megatron_on_path()) and not megatron_before:
        outcome.doubt = (
            f"put {megatron[1]} on sys.path, but ran on {megatron[0]}, which the preflight imports "
            "ahead. Put that checkout on PYTHONPATH"
        )
    return outcome


def _redirect_streams(log: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(output, "w", buffering=1, errors="replace")  # noqa: SIM115


def _torchrun_environment(job: PreflightJob, rank: int) -> dict[str, str]:
    node, local_rank = divmod(rank, job.gpus_per_node)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": job.world_size,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": job.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": min(job.gpus_per_node, job.world_size),
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": -(-job.world_size // job.gpus_per_node),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": "preflight",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCH_DIST_INIT_BARRIER": 0,  # It would wait in the store for ranks that are not running.
    }
    return {name: str(value) for name, value in variables.items()}

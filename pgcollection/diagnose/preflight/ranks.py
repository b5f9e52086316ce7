"""Fork the ranks, a few at a time, each on a private disk, and bring back what each did."""

import os
import pickle
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pgcollection.compat.patches import Feature
from pgcollection.diagnose.model import Ending, Trace
from pgcollection.diagnose.preflight import sandbox
from pgcollection.diagnose.preflight.fake_backend import playing_alone
from pgcollection.diagnose.preflight.runs import RankRun, Runs
from pgcollection.diagnose.recording.trace_writer import trace_path
from pgcollection.diagnose.sites import is_plumbing
from pgcollection.diagnose.sources.traces import read_trace
from pgcollection.grid.errors import GridError
from pgcollection.ranks.fork import RankExit, Supervisor
from pgcollection.ranks.script import Script, script_traceback

_THREAD_FAILED = Feature("preflight").needs("threading:excepthook")
_LAST_LINES = 20  # Of a rank's output, which may hold the reason for its exit.
_Work = Callable[[int], object]


class Stop(BaseException):
    """Ends a rank's run early. Its one argument is the rank's result."""


@dataclass(frozen=True)
class PreflightJob:
    script: Script
    world_size: int
    gpus_per_node: int
    timeout: float
    processes: int
    shrink: bool
    megatron_on_cpu: bool

    def likely_outputs(self) -> set[Path]:
        """The folders that the command names. Looking also makes an automounter mount them."""
        words = [".", os.path.expanduser("~"), os.environ.get("TMPDIR", "/tmp"), self.script.target]
        words += [word.rpartition("=")[2] for word in self.script.arguments]
        paths = [Path(os.path.realpath(word)) for word in words]
        return {next(filter(os.path.isdir, (path, *path.parents))) for path in paths}


def run_ranks(job: PreflightJob, ranks: range, others: Runs, varied: bool) -> Iterator[RankRun]:
    """Yields each rank as it ends. None outlives the generator."""
    with tempfile.TemporaryDirectory(prefix="pgcollection-") as name:
        folder = Path(name).resolve()
        play = partial(_play, job, folder, others, varied)
        for ended in fork_apart(play, ranks, job.timeout, job.processes):
            run = ended.value or _lost_run(ended, job, folder)
            run.trace = _trace_of(run, job, folder)
            yield run


def fork_apart(function: _Work, ranks: range, timeout: float, at_once: int) -> Iterator[RankExit]:
    """Each fork has namespaces of its own. If one refuses the job, that is raised here."""
    with Supervisor(function, ranks, timeout, at_once, sandbox.enter_namespaces) as forks:
        while forks.busy:
            for ended in forks.poll():
                error = ended.pickled_error and pickle.loads(ended.pickled_error)
                if isinstance(error, GridError):
                    raise error
                yield ended


def _lost_run(ended: RankExit, job: PreflightJob, folder: Path) -> RankRun:
    if ended.exit_code == 0:  # The script left through os._exit(0).
        return RankRun(ended.rank)
    frames = [frame for frame in ended.stack if not is_plumbing(frame.filename)]
    place = ended.traceback or "".join(traceback.format_list(frames))
    if ended.timed_out:
        failure = f"Still running after {job.timeout:g} s, at:\n{place}"
        return RankRun(ended.rank, failure.rstrip(), timed_out=True)
    how = ended.failure.removeprefix("was ")
    return RankRun(ended.rank, _last_output(folder, ended.rank) + place + how[0].upper() + how[1:])


def _last_output(folder: Path, rank: int) -> str:
    log = folder / f"{rank}.log"
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return "".join(f"{line}\n" for line in lines[-_LAST_LINES:])


def _trace_of(run: RankRun, job: PreflightJob, folder: Path) -> Trace:
    trace = Trace(run.rank, job.world_size)
    if (path := trace_path(folder, run.rank)).exists():
        with path.open("rb") as lines:
            trace, _ = read_trace(lines)
    for call in trace.calls():
        call.judged &= (call.op, call.site) not in run.unjudged
    trace.error = ""  # A crash is reported as such: in a preflight it may be our own doing.
    is_cut = run.failure or trace.dropped or trace.ending is Ending.CUT
    trace.ending = Ending.CUT if is_cut else Ending.FINISHED
    return trace


def _play(job: PreflightJob, folder: Path, others: Runs, varied: bool, rank: int) -> RankRun:
    disk = sandbox.PrivateDisk(folder, job.likely_outputs())
    tempfile.tempdir = None  # The coordinator has its own.
    sys.stdout = sys.stderr = (folder / f"{rank}.log").open("a", buffering=1, errors="replace")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stdout.fileno(), 1)
    os.dup2(sys.stdout.fileno(), 2)
    os.environ.update(_torchrun_environment(job, rank))
    run, megatron = RankRun(rank), _megatron_on_path()

    def thread_failed(raised: threading.ExceptHookArgs) -> None:
        if raised.exc_value is not None and raised.exc_type is not SystemExit:
            run.failure = run.failure or script_traceback(raised.exc_value)

    alone = playing_alone(run, job.world_size, others, disk, varied)
    try:
        with alone, _THREAD_FAILED.replace(thread_failed):
            job.script.run()
    except Stop as stop:
        (run.result,) = stop.args
    except SystemExit as error:  # The reason may have been printed, as argparse does.
        error.__suppress_context__ = True
        run.failure = _last_output(folder, rank) + script_traceback(error)
    except BaseException as error:
        run.failure = script_traceback(error)
    found, imported = _megatron_on_path(), getattr(sys.modules.get("megatron.core"), "__file__", "")
    if imported and found not in (megatron, os.path.realpath(imported), ""):
        raise GridError(
            f"the script put {found} on sys.path, but ran on {imported}, which the preflight "
            "imports ahead. Put that checkout on PYTHONPATH."
        )
    return run


def _megatron_on_path() -> str:
    files = [os.path.realpath(f"{folder or '.'}/megatron/core/__init__.py") for folder in sys.path]
    return next(filter(os.path.isfile, files), "")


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

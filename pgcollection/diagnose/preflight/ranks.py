"""Fork the ranks, a few at a time, and bring back what each did."""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pgcollection.diagnose.preflight import taint
from pgcollection.diagnose.preflight.fake_backend import megatron_on_path, on_fake_backend
from pgcollection.diagnose.preflight.files import FileView, Journal
from pgcollection.diagnose.preflight.store import ReplayedStore
from pgcollection.diagnose.preflight.values import Exchange, MadeUpValues
from pgcollection.diagnose.recording.recorder import recording
from pgcollection.diagnose.sites import is_plumbing
from pgcollection.ranks.fork import RankExit, Supervisor
from pgcollection.ranks.script import Script, script_traceback

_TRACE_BYTES = 1 << 30


@dataclass(frozen=True)
class PreflightJob:
    script: Script
    world_size: int
    gpus_per_node: int
    timeout: float
    processes: int


@dataclass
class RankOutcome:
    failure: str = ""
    """The traceback, if the rank did not finish."""
    timed_out: bool = False
    exchange: Exchange = field(default_factory=Exchange)
    doubts: list[str] = field(default_factory=list)
    """Why this run may not be the one that the rank would have in a real job."""


@dataclass(frozen=True)
class Round:
    """One run of every rank."""

    job: PreflightJob
    directory: Path
    number: int
    journal: Journal
    exchanges: Mapping[int, Exchange]
    """What each rank sent when it last ran."""
    varied: bool = False

    def file(self, rank: int, suffix: str) -> Path:
        return self.directory / f"{rank}.{suffix}"


def run_ranks(round_: Round, ranks: Sequence[int]) -> Iterator[dict[int, RankOutcome]]:
    """Yields, many times a second, the ranks that have just ended. None outlives the generator."""
    job = round_.job
    with Supervisor(partial(_play, round_), ranks, job.timeout, job.processes) as supervisor:
        while supervisor.busy:
            yield {ended.rank: _outcome(round_, ended) for ended in supervisor.poll()}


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
    output = round_.file(rank, "log").read_text(errors="replace").splitlines()[-20:]
    return "\n".join([*output, ending])


def _play(round_: Round, rank: int) -> RankOutcome:
    job = round_.job
    _isolate(round_.file(rank, "log"))
    os.environ.update(_torchrun_environment(job, rank))
    others = round_.exchanges.items()
    values = MadeUpValues(rank, {r: sent.messages for r, sent in others}, varied=round_.varied)
    store = ReplayedStore(rank, {r: sent.store for r, sent in others}, values.progress)
    values.exchange.store = store.own
    files = FileView(round_.journal, rank, round_.number, values.progress, values.takes_part)
    megatron_before = megatron_on_path()
    failure = ""
    try:
        with (
            on_fake_backend(rank, job.world_size, store),
            recording(round_.directory, _TRACE_BYTES, values),
            taint.tracking(values.on_read),
            files.installed(),
        ):
            job.script.run()
    except SystemExit as error:
        if error.code:  # The reason was printed, as argparse does.
            failure = _after_last_output(round_, rank, script_traceback(error))
    except BaseException as error:
        failure = script_traceback(error)
    doubts = [
        f"read {path}, which another run in this preflight had written. In a real job it might not "
        "be there yet, or be older, so the rank may have resumed where the job would not. Give the "
        "script an empty folder for its output, or turn off its saving"
        for path in sorted(files.read_too_early)[:1]
    ]
    if (megatron := megatron_on_path()) and not megatron_before:
        doubts.append(
            f"put {megatron[1]} on sys.path, but ran on {megatron[0]}, which the preflight imports "
            "ahead. Put that checkout on PYTHONPATH"
        )
    return RankOutcome(failure, exchange=values.exchange, doubts=doubts)


def _isolate(log: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(output, "w", buffering=1, errors="replace")  # noqa: SIM115


def _torchrun_environment(job: PreflightJob, rank: int) -> dict[str, str]:
    node, local_rank = divmod(rank, job.gpus_per_node)
    numbers = {
        "RANK": rank,
        "WORLD_SIZE": job.world_size,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": job.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": min(job.gpus_per_node, job.world_size),
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": -(-job.world_size // job.gpus_per_node),
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCH_DIST_INIT_BARRIER": 0,  # It would wait in the store for ranks that are not running.
    }
    names = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "preflight"}
    return {name: str(number) for name, number in numbers.items()} | names

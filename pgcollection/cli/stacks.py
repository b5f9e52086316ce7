"""``pgcollection stacks --to DIR [PID...]``"""

import argparse
import os
import shutil
import socket
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pgcollection.diagnose import live
from pgcollection.diagnose.live import Process, save_nccl_status, save_stacks
from pgcollection.diagnose.report import printable
from pgcollection.grid.ranges import name_ranks

_MAX_INTERVAL_SECONDS = 3600


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if not 0 <= options.interval <= _MAX_INTERVAL_SECONDS:
        parser.error(f"--interval must be from 0 to {_MAX_INTERVAL_SECONDS} seconds")
    beside_us = sysconfig.get_path("scripts")  # pdsh and sudo do not activate an environment.
    if not (py_spy := shutil.which("py-spy", path=beside_us) or shutil.which("py-spy")):
        parser.exit(2, f"{parser.prog}: needs py-spy: pip install 'pgcollection[stacks]'\n")
    ranks, problems = _find_ranks(options.pids)
    try:
        options.to.mkdir(parents=True, exist_ok=True)
        for name in sorted({process.job for process in ranks}):
            job = [process for process in ranks if process.job == name]
            problems += _save(job, options.to, py_spy, options.interval)
    except OSError as error:
        problems.append(f"cannot write to {options.to}: {error.strerror}")
    for problem in problems:
        print(printable(f"{parser.prog}: {socket.gethostname()}: {problem}"), file=sys.stderr)
    return 2 if problems else 0


def _find_ranks(pids: list[int]) -> tuple[list[Process], list[str]]:
    found, problems = [], []
    for pid in dict.fromkeys(pids or live.torch_processes()):
        try:
            found.append(live.read_process(pid))
        except PermissionError:
            problems.append(f"may not read process {pid}: {live.missing_permission(pid)}")
        except OSError as error:
            if os.path.exists(f"/proc/{pid}/exe"):
                problems.append(f"cannot read process {pid}: {error}")
            elif pids:  # One that we found by ourselves may well have ended since.
                problems.append(f"cannot read process {pid}: it does not exist")
    if not pids:
        found = live.ranks_among(found)
    if not found and not problems:
        problems.append(
            "found no process with torch and a RANK. Run this as the job's user and in its "
            "container, or with CAP_SYS_PTRACE; or give the ranks' process ids"
        )
    return found, problems


def _save(job: list[Process], directory: Path, py_spy: str, interval: float) -> list[str]:
    answered = save_nccl_status(job, directory)  # First: it would miss a rank that py-spy pauses.
    with ThreadPoolExecutor(len(job)) as pool:
        failures = list(pool.map(lambda each: save_stacks(each, directory, py_spy, interval), job))
    saved = [process.place[0] for process, failed in zip(job, failures, strict=True) if not failed]
    ranks = [rank for rank in saved if rank is not None]
    parts = [f"the stacks of {name_ranks(ranks)}"] if ranks else []
    if None in saved:
        parts.append(f"{saved.count(None)} with no RANK in the environment")
    if answered:
        parts.append("NCCL's status")
    if parts:
        print(f"{socket.gethostname()}: {directory / job[0].job} has {' and '.join(parts)}")
    return [
        f"cannot read process {process.pid}: {failure}"
        for process, failure in zip(job, failures, strict=True)
        if failure
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pgcollection stacks",
        description="Save where this host's ranks stand, for `pgcollection diagnose DIR`. The job "
        "needs no preparation, and goes on. Run this on every host, as with srun or pdsh.",
        epilog="Exit status: 0 all were saved, 2 not all.",
        allow_abbrev=False,
    )
    parser.add_argument("--to", required=True, type=Path, metavar="DIR", help="where to save")
    parser.add_argument(
        "--interval",
        type=float,
        default=5,
        metavar="SECONDS",
        help="between the two samples that tell slow from stuck (default: 5)",
    )
    parser.add_argument(
        "pids", nargs="*", type=int, metavar="PID", help="default: every rank on this host"
    )
    return parser

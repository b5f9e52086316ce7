"""``pgcollection stacks --to DIR [PID...]``"""

import argparse
import os
import shutil
import socket
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pgcollection.diagnose import live
from pgcollection.diagnose.report import printable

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
    save = partial(live.save_stacks, directory=options.to, py_spy=py_spy, interval=options.interval)
    try:
        options.to.mkdir(parents=True, exist_ok=True)
        for name in sorted({process.job for process in ranks}):
            job = [process for process in ranks if process.job == name]
            answered = live.save_nccl_status(job, options.to)  # First: py-spy pauses the ranks.
            with ThreadPoolExecutor(len(job)) as pool:
                failures = list(filter(None, pool.map(save, job)))
            problems += failures
            saved = f"the stacks of {len(job) - len(failures)} of {len(job)} processes"
            status = ", and NCCL's status" if answered else ""
            print(f"{socket.gethostname()}: {options.to / name} has {saved}{status}")
    except OSError as error:
        problems.append(f"cannot write to {options.to}: {error.strerror}")
    for problem in problems:
        print(printable(f"{parser.prog}: {socket.gethostname()}: {problem}"), file=sys.stderr)
    return 2 if problems else 0


def _find_ranks(pids: list[int]) -> tuple[list[live.Process], list[str]]:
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pgcollection stacks",
        description="Save where this host's ranks stand, for `pgcollection diagnose DIR`. The job "
        "needs no preparation, and goes on. Run this on every host, as with srun or pdsh.",
        epilog="Exit status: 0 all were saved, 2 not all.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--to", required=True, type=Path, metavar="DIR", help="where to save")
    about = "between the two samples that tell slow from stuck (default: 5)"
    add("--interval", type=float, default=5, metavar="SECONDS", help=about)
    add("pids", nargs="*", type=int, metavar="PID", help="default: every rank on this host")
    return parser

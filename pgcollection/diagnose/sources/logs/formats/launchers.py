"""torchrun's account of how its workers ended, which gives their hosts; and Slurm's notice."""

import re
import signal

from pgcollection.diagnose.sources.logs.builder import (
    Block,
    LaterLaunchError,
    Launcher,
    LogBuilder,
    LogFormat,
    clock,
)
from pgcollection.diagnose.sources.logs.lines import LogLine

_LAUNCHER_PID = re.compile(r"[IWE]\d{4} [\d:.]+ (\d{1,20}) ")
_SIGNALLED = re.compile(r"Received (\S{1,20}) death signal")
_CANCELLED = re.compile(r"\*\*\* (?:JOB|STEP) .* CANCELLED AT \S+( DUE TO [A-Z ]*[A-Z])?")
_STOPPING = re.compile(r"Sending process (\d{1,9}) closing signal")
_FAILED = re.compile(r"exitcode: (-?\d{1,9})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})\)")
_HOST = re.compile(r"host      : (\S+)")
_RANK = re.compile(r"rank      : (\d{1,6}) \(local_rank: (\d{1,4})\)")
_EXIT = re.compile(r"exitcode  : (-?\d{1,9}) \(pid: (\d{1,9})\)")


def read(line: LogLine, log: LogBuilder) -> Block | None:
    if "  time      : " in line.text:
        return _read_summary_entry(line, log)
    if cancelled := _CANCELLED.search(line.text):
        log.job.stopped_by = f"Slurm cancelled it{(cancelled[1] or '').lower()}"
    elif signalled := _SIGNALLED.search(line.text):
        _launcher(line, log).was_signalled = True
        log.job.stopped_by = log.job.stopped_by or f"torchrun got signal {signalled[1]}"
    elif stopping := _STOPPING.search(line.text):
        launcher = _launcher(line, log)
        launcher.workers.add(int(stopping[1]))
        log.stopped_pids.add((log.file, line.origin.label, int(stopping[1])))
        log.job.ended |= not launcher.was_signalled
    elif failed := _FAILED.search(line.text):
        exit_code, local_rank, pid = map(int, failed.groups())
        launcher = _launcher(line, log)
        launcher.workers.add(pid)
        launcher.failure = local_rank, exit_code
        log.failed_at = log.failed_at or clock(line)
        log.job.ended = True
    return None


def _launcher(line: LogLine, log: LogBuilder) -> Launcher:
    pid = _LAUNCHER_PID.search(line.text)
    launcher = log.launchers[log.file, line.origin.label, int(pid[1]) if pid else 0]
    # In containers the launchers of all nodes may have one pid, so only one node's log can tell.
    if launcher.failure and max(log.job.ranks, default=0) < len(launcher.workers):
        raise LaterLaunchError
    return launcher


def _read_summary_entry(first: LogLine, log: LogBuilder) -> Block:
    host = _HOST.search((yield first.writer).text)
    place = _RANK.search((yield first.writer).text)
    ending = _EXIT.search((yield first.writer).text)
    if not (host and place and ending):
        return
    rank, local_rank = map(int, place.groups())
    exit_code, pid = map(int, ending.groups())
    process = log.rank(rank)
    log.job.has_several_jobs |= process.pid not in (None, pid)
    process.host, process.pid = host[1], pid
    log.first_ranks[host[1]] = max(rank - local_rank, 0)
    log.job.ended = True
    stopped = (log.file, first.origin.label, pid) in log.stopped_pids
    if exit_code == -signal.SIGTERM or (stopped and exit_code != -signal.SIGABRT):
        process.stopped_by_launcher = True
    else:
        process.exit_code = exit_code


FORMAT = LogFormat(
    markers=(
        "death signal, shutting",
        "closing signal SIG",
        "failed (exitcode: ",
        "  time      : 20",
        " CANCELLED AT 20",
    ),
    read=read,
)

"""How the job began and ended: Megatron's arguments, torchrun's account, and Slurm's notice."""

import re
import signal

from pgcollection.diagnose.sources.logs.builder import Block, LaterLaunchError, Log, reads
from pgcollection.diagnose.sources.logs.lines import Line

_BANNER_SIZE = re.compile(r"(world|[a-z-]+-parallel) size: (\d{1,7})")
_ARGUMENT = re.compile(r"(?<!\S)(\w+_parallel_size|\w+_instances|world_size) \.{3,} (\d{1,7})\s*$")
_CANCELLED = re.compile(r"\*\*\* (?:JOB|STEP) .* CANCELLED AT \S+( DUE TO [A-Z ]*[A-Z])?")
_FAILED = re.compile(r"exitcode: (-?\d{1,9})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})\)")


@reads("using world size: ")
def _read_banner(line: Line, log: Log) -> None:
    evidence = log.evidence
    has_failed = evidence.ended or evidence.symptoms
    if has_failed and evidence.world_size:
        raise LaterLaunchError
    if evidence.stopped_by and not has_failed:  # The job was requeued, and starts afresh.
        evidence.stopped_by = ""
        log.workers.clear()
        log.stopped.clear()
    for name, size in _BANNER_SIZE.findall(line.text):
        log.add_arguments({f"{name.replace('-', '_')}_size": int(size)})


@reads("_parallel_size ..", " world_size ......", "optimizer_instances ..", "use_tp_pp_dp_mapping")
def _read_argument(line: Line, log: Log) -> None:
    if argument := _ARGUMENT.search(line.text):
        log.add_arguments({argument[1]: int(argument[2])})
    elif re.search(r"mapping \.{3,} True", line.text):
        log.add_arguments({"order": "tp-cp-ep-pp-dp"})


@reads(" CANCELLED AT 20", "death signal, shutting")
def _read_outside_stop(line: Line, log: Log) -> None:
    if cancelled := _CANCELLED.search(line.text):
        log.evidence.stopped_by = f"Slurm cancelled it{(cancelled[1] or '').lower()}"
    elif signalled := re.search(r"Received (\S{1,20}) death signal", line.text):
        log.evidence.stopped_by = log.evidence.stopped_by or f"torchrun got signal {signalled[1]}"


@reads("closing signal SIG", "failed (exitcode: ")
def _read_worker_end(line: Line, log: Log) -> None:
    evidence, pid = log.evidence, re.search(r"[IWE]\d{4} [\d:.]+ (\d{1,20}) ", line.text)
    launcher = log.file, line.origin.label, int(pid[1]) if pid else 0
    # In containers the launchers of all nodes may have one pid, so only one node's log can tell.
    if launcher in log.failures and max(evidence.processes, default=0) < len(log.workers[launcher]):
        raise LaterLaunchError
    if stopping := re.search(r"Sending process (\d{1,9}) closing signal", line.text):
        log.workers[launcher].add(int(stopping[1]))
        log.stopped.add((log.file, line.origin.label, int(stopping[1])))
        evidence.ended |= not evidence.stopped_by
    elif failed := _FAILED.search(line.text):
        log.workers[launcher].add(int(failed[3]))
        log.failures[launcher] = int(failed[2]), int(failed[1])
        log.failed_at, evidence.ended = log.failed_at or line.time, True


@reads("(first observed failure)")
def _read_root_cause(line: Line, log: Log) -> None:
    log.at_root_cause.add(line.writer)


@reads("  time      : 20")
def _read_summary_entry(first: Line, log: Log) -> Block:
    host = re.search(r"host +: (\S+)", (yield first.writer).text)
    place = re.search(r"rank +: (\d{1,6}) \(local_rank: (\d{1,4})\)", (yield first.writer).text)
    ending = re.search(r"exitcode +: (-?\d{1,9}) \(pid: (\d{1,9})\)", (yield first.writer).text)
    if not (host and place and ending):
        return
    rank, local_rank, exit_code, pid = map(int, place.groups() + ending.groups())
    process = log.rank(rank)
    log.evidence.has_several_jobs |= process.pid not in (None, pid)
    process.host, process.pid, log.evidence.ended = host[1], pid, True
    log.first_ranks[host[1]] = max(rank - local_rank, 0)
    was_stopped = (log.file, first.origin.label, pid) in log.stopped
    if exit_code == -signal.SIGKILL and not log.workers:
        # torchrun kills those that outlast its SIGTERM, and this excerpt does not say whom.
        was_stopped = first.writer not in log.at_root_cause
    log.at_root_cause.discard(first.writer)
    if exit_code == -signal.SIGABRT or not (was_stopped or exit_code == -signal.SIGTERM):
        process.exit_code = exit_code

"""From files of any kind to the evidence of one launch of one job."""

import io
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from pgcollection.diagnose.model import Ending, Evidence, Trace, UnreadableError, unseen
from pgcollection.diagnose.recording.trace_writer import MAGIC, trace_path
from pgcollection.diagnose.sources import flight, stacks
from pgcollection.diagnose.sources.files import LOG_NAME, Walk
from pgcollection.diagnose.sources.logs import read_log
from pgcollection.diagnose.sources.logs.builder import Log
from pgcollection.diagnose.sources.traces import read_trace
from pgcollection.grid.ranges import name_ranks

T = TypeVar("T", bound=Trace)

_NOTES_SHOWN, _NAMES_SHOWN = 20, 5
_MAX_LOADED_BYTES = 256 << 20  # Fifty times a dump of the usual 2,000 calls.
_RECENT_SECONDS = 60  # A trace that is older is not watched: its rank has long stopped.
_WATCH_SECONDS = 0.5  # A rank that trains makes many calls in that time.
_STALE_SECONDS = 600  # Longer than srun or pdsh takes to cover a cluster, and than clocks differ.
_DUMP = re.compile(rb'(\x80|\s*\{).*?(pg_config|comm_lib_version|"collective_seq_id")', re.DOTALL)


def read_evidence(paths: Sequence[Path], world_size: int | None = None) -> Evidence:
    """Read logs, stacks, traces and dumps, from files, folders, archives and standard input.

    Raises:
        UnreadableError: A path does not exist, or none of them holds anything to analyse.
    """
    evidence, started = Evidence(), time.time()
    found = _Found(Log(evidence))
    walk = Walk(found.read, evidence.notes)
    for path in paths:
        walk.add(path)
    if found.traces:
        kept = _one_launch(found.traces, evidence, world_size)
        _cut_running_traces(kept, evidence, started)
        evidence.traces = list(kept.values())
        evidence.notes += ["The dumps were passed over: traces tell more."] * bool(found.dumps)
    elif found.dumps:
        flight.add_dumps(
            list(_one_launch(found.dumps, evidence, None).values()), evidence, world_size
        )
    size = evidence.traces[0].world_size or 0 if evidence.traces else 0
    if missing := unseen(range(size), {trace.rank for trace in evidence.traces}):
        evidence.notes.append(f"No usable file for {name_ranks(missing)} of {size}.")
        evidence.complete = False
    unread = walk.unread + _add_snapshots(found.snapshots, found.log)
    found.log.finish()
    evidence.world_size = world_size or size or evidence.world_size

    evidence.notes[:0] = [f"Not read: {problem}." for problem in unread]
    if unread:
        evidence.complete, evidence.damage = False, "a file was not read"
    if (hidden := len(evidence.notes) - _NOTES_SHOWN) > 0:
        evidence.notes[_NOTES_SHOWN:] = [f"{hidden:,} more notes on files are left out."]
    if walk.foreign:
        names = [*map(str, walk.foreign[:_NAMES_SHOWN]), "others"][: len(walk.foreign)]
        evidence.notes.append(f"Nothing is recognised in {', '.join(names)}.")
    if not (evidence.traces or found.snapshots or found.log.is_recognised):
        problem = (
            f"recognised no failure, stack, trace or dump in {', '.join(map(str, paths))}. If the "
            "job hangs and prints nothing, run `pgcollection stacks --to DIR` on its hosts."
        )
        raise UnreadableError("\n".join([problem, *evidence.notes]))
    return evidence


class _Found:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.traces: dict[Path, Trace] = {}
        self.dumps: dict[Path, flight.Dump] = {}
        self.snapshots: dict[Path, stacks.Snapshot] = {}

    def read(self, path: Path, file: io.BufferedReader) -> bool:
        """Give the file to the reader of what it holds. False if it is no evidence of any kind."""
        head, is_named_log = file.peek(), bool(LOG_NAME.search(path.name))
        if not head and re.search(r"\D\d+(\.jsonl?)?$", path.name):
            raise UnreadableError("is empty, and may be a rank's that could not be written")
        if head.startswith(f'["{MAGIC}"'.encode()):
            lines = iter(partial(file.readline, _MAX_LOADED_BYTES), b"")
            self.traces[path], problem = read_trace(lines)
            if problem:
                raise UnreadableError(problem)
        elif re.match(rb'\[\s*"' + stacks.MAGIC.encode(), head):
            self.snapshots[path] = stacks.read_snapshot(_whole(file))
        elif _DUMP.match(head) and (b"version" in head or b"entries" in head):
            self.dumps[path] = flight.read_dump(_whole(file), path.name)
        elif b"\0" in head.strip(b"\0") and not is_named_log:
            return False
        elif not read_log(path, file, self.log):
            self.log.has_empty_file |= is_named_log and not head
            if b"\0" in head:
                raise UnreadableError("is not text")
            return False
        return True


def _whole(file: io.BufferedReader) -> bytes:
    content = bytearray()
    while chunk := file.read(1 << 20):
        content += chunk
        if len(content) > _MAX_LOADED_BYTES:
            raise UnreadableError(f"is larger than {_MAX_LOADED_BYTES >> 20} MiB")
    return bytes(content)


def _one_launch(found: Mapping[Path, T], evidence: Evidence, size: int | None) -> dict[Path, T]:
    """One file for each rank. Those of another job would give faults that never happened."""
    # A later job replaces the files of its own ranks, and every job has the lowest.
    paths = sorted(found, key=lambda p: (p != trace_path(p.parent, found[p].rank), found[p].rank))
    size = size or found[paths[0]].world_size
    jobs = Counter(trace.job for trace in found.values() if trace.job and trace.world_size == size)
    own_jobs = ("", *(job for job, _ in jobs.most_common(1)))
    kept: dict[int, Path] = {}
    problems = {}
    for path in paths:
        if found[path].world_size != size:
            problems[path] = f"is from a job of {found[path].world_size} ranks, not {size}"
        elif found[path].job not in own_jobs:
            problems[path] = "is from another launch than the rest"
        elif (first := kept.setdefault(found[path].rank, path)) != path:
            problems[path] = f"repeats {first.name}'s rank"
    evidence.notes += [f"{path} {problems[path]}; it was passed over." for path in problems]
    # Beside the others it is a leftover. A folder of its own may hold the job that hung.
    evidence.complete = {p.parent for p in problems} <= {p.parent for p in kept.values()}
    return {path: found[path] for _, path in sorted(kept.items())}


def _cut_running_traces(traces: Mapping[Path, Trace], evidence: Evidence, started: float) -> None:
    """A rank that has made calls since we began to read is behind the others, not missing."""
    unended = [path for path, t in traces.items() if t.ending is Ending.STOPPED and path.is_file()]
    written = {path: path.stat().st_mtime for path in unended}
    if any(abs(started - then) < _RECENT_SECONDS for then in written.values()):
        time.sleep(_WATCH_SECONDS)
    now = time.time()  # The file system's clock may be ahead of ours.
    running = [p for p in unended if p.stat().st_mtime != written[p] or started < written[p] < now]
    for path in running:
        traces[path].ending = Ending.CUT
    if running:
        evidence.notes.append(f"Still making calls: {name_ranks(traces[p].rank for p in running)}.")


def _add_snapshots(snapshots: Mapping[Path, stacks.Snapshot], log: Log) -> list[str]:
    """Returns those that could not be used, each with its reason."""
    newest = max((fields["time"] for _, fields in snapshots.values()), default=0)
    unused, jobs, ranks = [], {}, []
    for path, (process, fields) in snapshots.items():
        if newest - fields["time"] >= _STALE_SECONDS:
            unused.append(f"{path} is older than the other stacks")
            continue
        if not process.stack:
            unused.append(f"{path} holds no stack ({fields.get('problem', 'it runs no Python')})")
        jobs[fields["job"]] = str(path.parent)
        ranks += [] if fields["rank"] is None else [fields["rank"]]
        log.add_arguments({"world_size": fields["world_size"], **fields["grid"]})
        log.merge(process, fields["rank"])
    if len(jobs) > 1:
        raise UnreadableError(f"these are several jobs. Pass one of {', '.join(jobs.values())}")
    log.evidence.has_several_jobs |= len(set(ranks)) < len(ranks)
    return unused

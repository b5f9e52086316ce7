"""From files of any kind to the evidence of one launch of one job."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pgcollection.diagnose.model import Ending, Evidence, Trace, UnreadableError, unseen
from pgcollection.diagnose.recording.trace_writer import trace_path
from pgcollection.diagnose.sources.files import Files
from pgcollection.diagnose.sources.flight import add_dumps
from pgcollection.grid.ranges import name_ranks

T = TypeVar("T", bound=Trace)

_NOTES_SHOWN, _NAMES_SHOWN = 20, 5
_RECENT_SECONDS = 60  # A trace that is older is not watched: its rank has long stopped.
_WATCH_SECONDS = 0.5  # A rank that trains makes many calls in that time.
_STALE_SECONDS = 600  # Longer than srun or pdsh takes to cover a cluster, and than clocks differ.


def read_evidence(paths: Sequence[Path], world_size: int | None = None) -> Evidence:
    """Read logs, stacks, traces and dumps, from files, folders, archives and standard input.

    Raises:
        UnreadableError: A path does not exist, or none of them holds anything to analyse.
    """
    evidence, started = Evidence(), time.time()
    files = Files(evidence)
    for path in paths:
        files.add(path)
    _add_snapshots(files, evidence)
    files.log.add_arguments({"world_size": world_size})
    files.log.finish()
    if files.traces and files.dumps:
        evidence.notes.append("The Flight Recorder dumps were passed over: traces tell more.")
    if files.traces:
        traces = _one_launch(files.traces, evidence, world_size)
        _cut_running_traces(traces, evidence, started)
        evidence.traces = list(traces.values())
    elif files.dumps:
        add_dumps(list(_one_launch(files.dumps, evidence, None).values()), evidence, world_size)
    size = max((trace.world_size or 0 for trace in evidence.traces), default=0)
    if missing := unseen(range(size), {trace.rank for trace in evidence.traces}):
        evidence.notes.append(f"No usable file for {name_ranks(missing)} of {size}.")
        evidence.complete = False
    evidence.world_size = world_size or size or evidence.world_size

    if (hidden := len(evidence.notes) - _NOTES_SHOWN) > 0:
        evidence.notes[_NOTES_SHOWN:] = [f"{hidden:,} more notes on files are left out."]
    if files.foreign:
        names = [*map(str, files.foreign[:_NAMES_SHOWN]), "others"][: len(files.foreign)]
        evidence.notes.append(f"Nothing is recognised in {', '.join(names)}.")
    if not (evidence.traces or files.snapshots or files.has_log):
        problem = f"recognised no failure, stack, trace or dump in {', '.join(map(str, paths))}."
        remedy = "If the job hangs in silence, run `pgcollection stacks --to DIR` on its hosts."
        raise UnreadableError("\n".join([problem, *evidence.notes, remedy]))
    return evidence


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
    evidence.complete &= {p.parent for p in problems} <= {p.parent for p in kept.values()}
    return {path: found[path] for _, path in sorted(kept.items())}


def _cut_running_traces(traces: Mapping[Path, Trace], evidence: Evidence, started: float) -> None:
    """A rank that has made calls since we began to read is behind the others, not missing."""
    written, running = {}, []
    for path, trace in traces.items():
        if trace.ending is Ending.STOPPED and path.is_file():
            written[path] = path.stat().st_mtime
    if any(abs(started - then) < _RECENT_SECONDS for then in written.values()):
        time.sleep(_WATCH_SECONDS)
    for path, then in written.items():
        # A time that is yet to come shows only that the file system's clock is ahead of ours.
        if path.stat().st_mtime != then or started < then < time.time():
            traces[path].ending = Ending.CUT
            running.append(traces[path].rank)
    if running:
        evidence.notes.append(f"Still making calls: {name_ranks(running)}.")


def _add_snapshots(files: Files, evidence: Evidence) -> None:
    newest = max((fields["time"] for _, fields in files.snapshots.values()), default=0)
    jobs, ranks = {}, set()
    for path, (process, fields) in files.snapshots.items():
        if newest - fields["time"] >= _STALE_SECONDS:
            evidence.add_unread(path, "is older than the other stacks")
            continue
        if not process.stack:
            evidence.add_unread(path, f"holds no stack ({fields.get('problem', 'no Python runs')})")
        evidence.has_several_jobs |= fields["rank"] is not None and fields["rank"] in ranks
        jobs[fields["job"]] = str(path.parent)
        ranks.add(fields["rank"])
        files.log.add_arguments({"world_size": fields["world_size"], **fields["grid"]})
        files.log.merge(process, fields["rank"])
    if len(jobs) > 1:
        raise UnreadableError(f"these are several jobs. Pass one of {', '.join(jobs.values())}")

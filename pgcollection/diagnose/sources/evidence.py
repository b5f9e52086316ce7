"""From files of any kind to the evidence of one launch of one job."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from pgcollection.diagnose.model import Ending, Evidence, Trace, UnreadableError, name_unseen
from pgcollection.diagnose.recording.trace_writer import trace_path
from pgcollection.diagnose.sources import flight, stacks
from pgcollection.diagnose.sources.files import Files
from pgcollection.grid.ranges import name_ranks

_NOTES_SHOWN, _NAMES_SHOWN = 20, 5
_RECENT_SECONDS = 60
"""A trace that is older is not watched: its rank has long stopped."""
_WATCH_SECONDS = 0.5
"""A rank that trains makes many calls in that time."""


def read_evidence(paths: Sequence[Path], world_size: int | None = None) -> Evidence:
    """Read logs, stacks, traces and dumps, from files, folders, archives and standard input.

    Raises:
        UnreadableError: A path does not exist, or none of them holds anything to analyse.
    """
    files, started = Files(), time.time()
    for path in paths:
        files.add(path)
    evidence = Evidence()
    if files.traces:
        _add_traces(evidence, files, world_size, started)
    elif files.dumps:
        _add_dumps(evidence, files, world_size)
    if evidence.traces and len(evidence.traces) < evidence.world_size:
        missing = name_unseen(evidence.world_size, {trace.rank for trace in evidence.traces})
        files.notes.append(f"No usable file for {missing} of {evidence.world_size}.")
        evidence.complete = False
    evidence.world_size = world_size or evidence.world_size
    files.unread += stacks.add_snapshots(files.snapshots, files.logs.builder)
    if files.has_log or files.snapshots:
        evidence.log = files.logs.builder.finish()
        if files.unread:
            evidence.log.damage = "a file was not read"
    evidence.unread, evidence.notes = bool(files.unread), _notes(files)
    if not evidence.traces and not evidence.log:
        problem = (
            f"recognised no failure, stack, trace or dump in {', '.join(map(str, paths))}. If the "
            "job hangs and prints nothing, run `pgcollection stacks --to DIR` on its hosts."
        )
        raise UnreadableError("\n".join([problem, *evidence.notes]))
    return evidence


def _notes(files: Files) -> list[str]:
    notes = [f"Not read: {problem}." for problem in files.unread]
    notes += files.notes + files.logs.builder.notes
    if (hidden := len(notes) - _NOTES_SHOWN) > 0:
        notes[_NOTES_SHOWN:] = [f"{hidden:,} more notes on files are left out."]
    if files.foreign:
        names = ", ".join(map(str, files.foreign[:_NAMES_SHOWN]))
        more = len(files.foreign) - _NAMES_SHOWN
        notes.append(f"Nothing is recognised in {names}{f' and {more:,} more' * (more > 0)}.")
    return notes


def _add_traces(evidence: Evidence, files: Files, world_size: int | None, started: float) -> None:
    """One for each rank. Files of another job would give faults that never happened."""
    if files.dumps:
        files.notes.append("The Flight Recorder dumps were passed over: traces tell more.")
    traces = files.traces
    # A later job replaces the files of its own ranks, and every job has the lowest.
    ordered = sorted(
        traces, key=lambda p: (p != trace_path(p.parent, traces[p].rank), traces[p].rank)
    )
    size = evidence.world_size = world_size or traces[ordered[0]].world_size or 0
    launches = Counter(t.job for t in traces.values() if t.job and t.world_size == size)
    own_launch = ("", *(job for job, _ in launches.most_common(1)))
    ranks, problems = {}, {}
    for path in ordered:
        if (other := traces[path].world_size) != size:
            problems[path] = f"is from a job of {other} ranks, not {size}"
        elif traces[path].job not in own_launch:
            problems[path] = "is from another launch than the rest"
        else:
            ranks[path] = traces[path].rank
    kept = {path: traces[path] for path in _one_a_rank(evidence, files, ranks, problems)}
    evidence.traces = list(kept.values())
    if running := _still_running(kept, started):
        for trace in running:
            trace.ending = Ending.CUT
        files.notes.append(f"Still making calls: {name_ranks(trace.rank for trace in running)}.")


def _still_running(traces: Mapping[Path, Trace], started: float) -> list[Trace]:
    """A rank that has made calls since we began to read is behind the others, not missing."""
    unended = [path for path, t in traces.items() if t.ending is Ending.STOPPED and path.is_file()]
    written = {path: path.stat().st_mtime for path in unended}
    if any(abs(started - then) < _RECENT_SECONDS for then in written.values()):
        time.sleep(_WATCH_SECONDS)
    now = time.time()  # The file system's clock may be ahead of ours.
    running = (p for p in unended if p.stat().st_mtime != written[p] or started < written[p] < now)
    return [traces[path] for path in running]


def _add_dumps(evidence: Evidence, files: Files, world_size: int | None) -> None:
    ranks = {path: dump.rank for path, dump in files.dumps.items()}
    dumps = [files.dumps[path] for path in _one_a_rank(evidence, files, ranks, {})]
    evidence.world_size = max(world_size or 0, flight.world_size_of(dumps))
    evidence.traces = flight.traces_of(dumps, files.table, evidence.world_size)
    if empty := [dump.rank for dump in dumps if not dump.entries]:
        evidence.complete = False
        files.notes.append(
            f"The dumps of {name_ranks(empty)} hold no call: they were taken before the first, or "
            "the Flight Recorder was off."
        )
    files.notes.append(flight.limits(dumps))


def _one_a_rank(
    evidence: Evidence, files: Files, ranks: Mapping[Path, int], problems: dict[Path, str]
) -> list[Path]:
    """The first file of each rank. The others are passed over, as are those with `problems`."""
    paths: dict[int, Path] = {}
    for path, rank in ranks.items():
        if (first := paths.setdefault(rank, path)) != path:
            problems[path] = f"repeats {first.name}'s rank"
    files.notes += [f"{path} {problem}; it was passed over." for path, problem in problems.items()]
    # Beside the others it is a leftover. A folder of its own may hold the job that hung.
    folders = {path.parent for path in paths.values()}
    evidence.complete = all(path.parent in folders for path in problems)
    return [paths[rank] for rank in sorted(paths)]

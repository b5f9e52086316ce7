"""Analyse whatever a job left in a directory."""

import codecs
import gc
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from pgcollection.diagnose import flight
from pgcollection.diagnose.analysis import analyse
from pgcollection.diagnose.faults import describe
from pgcollection.diagnose.findings import gather_findings, label
from pgcollection.diagnose.model import Call, Ending, GroupTable, Trace, UnreadableError
from pgcollection.diagnose.report import Report
from pgcollection.diagnose.trace_reader import read_trace
from pgcollection.diagnose.trace_writer import MAGIC, trace_path
from pgcollection.grid.ranges import name_ranks

_TRACE_START = f'["{MAGIC}"'.encode()
_MAX_DUMP_BYTES = 1 << 30
_WATCH_SECONDS = 0.5


@dataclass
class _Contents:
    table: GroupTable = field(default_factory=GroupTable)
    traces: dict[Path, Trace] = field(default_factory=dict)
    dumps: dict[Path, flight.Dump] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    damaged: bool = False


def diagnose_directory(directory: Path, world_size: int | None = None) -> Report:
    """`world_size` is for Gloo's dumps, which do not hold it."""
    with collector_paused():
        contents = _read_all(directory)
        traces, world_size = _one_job(contents, world_size)
        if not traces:
            raise UnreadableError(
                "\n".join(
                    [f"{directory} holds no trace and no Flight Recorder dump", *contents.notes]
                )
            )
        report = report_on(traces)
    report.notes += contents.notes
    if missing := set(range(world_size)) - {trace.rank for trace in traces}:
        report.notes.append(f"No usable file for {name_ranks(missing)} of {world_size}.")
    report.complete = not missing and not contents.damaged
    if all(finding.hazard for finding in report.findings):
        report.notes += _last_seen(traces)
    return report


def report_on(traces: Sequence[Trace], *, simulated: bool = False) -> Report:
    findings = gather_findings(analyse(traces, simulated=simulated), traces)
    report = Report(findings, len(traces), sum(1 for trace in traces for _ in trace.calls()))
    if blind := [t.rank for t in traces if any(map(_from_anyone, set(t.calls())))]:
        report.notes.append(
            f"Not judged: receives from any source, on {name_ranks(blind)}, and the sends to them."
        )
    return report


def _from_anyone(call: Call) -> bool:
    return call.op == "recv" and call.peer is None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's cycle collector would walk all calls again and again as more are loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_all(directory: Path) -> _Contents:
    try:
        paths = sorted(p for p in directory.iterdir() if not p.is_dir() and p.name[0] != ".")
    except OSError as error:
        raise UnreadableError(f"cannot list {directory}: {error.strerror}") from None
    contents, before = _Contents(), {path: _version(path) for path in paths}
    for path in paths:
        try:
            _read(path, contents)
        except (UnreadableError, OSError) as error:
            problem = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
            contents.notes.append(f"{path.name} {problem}; it was passed over.")
    _spare_the_running(contents, before)
    return contents


def _read(path: Path, contents: _Contents) -> None:
    if not path.is_file():
        raise flight.ForeignError
    with path.open("rb") as file:
        first = file.readline(4096).removeprefix(codecs.BOM_UTF8)
        if not first:
            raise UnreadableError("is empty")
        if first.startswith(_TRACE_START[: len(first)]):
            contents.traces[path], problem = read_trace(chain([first], file), contents.table)
            if problem:
                contents.notes.append(f"{path.name} {problem}.")
                contents.damaged = True
        elif first.lstrip()[:1] in (b"{", b"\x80") and path.stat().st_size <= _MAX_DUMP_BYTES:
            contents.dumps[path] = flight.read_dump(first + file.read(), path.name)
        else:
            raise flight.ForeignError


def _version(path: Path) -> tuple[int, float]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0.0
    return status.st_size, status.st_mtime


def _spare_the_running(contents: _Contents, before: dict[Path, tuple[int, float]]) -> None:
    """A rank that is still making calls is behind the others, not missing."""
    unended = {p: t for p, t in contents.traces.items() if t.ending is Ending.STOPPED}
    if any(abs(time.time() - before[path][1]) < 60 for path in unended):
        time.sleep(_WATCH_SECONDS)
    running = [trace for path, trace in unended.items() if _version(path) != before[path]]
    for trace in running:
        trace.ending = Ending.CUT
    if running:
        contents.notes.append(f"Still making calls: {name_ranks(t.rank for t in running)}.")


def _one_job(contents: _Contents, world_size: int | None) -> tuple[list[Trace], int]:
    """One trace for each rank. Files of another job would give faults that never happened."""
    if contents.traces:
        if contents.dumps:
            contents.notes.append("The Flight Recorder dumps were passed over: traces tell more.")
        # A later job replaces the files of its own ranks, and every job has the lowest.
        _, _, lowest = min(
            (path != trace_path(path.parent, trace.rank), trace.rank, path)
            for path, trace in contents.traces.items()
        )
        world_size = world_size or contents.traces[lowest].world_size or 0
        for path, trace in list(contents.traces.items()):
            if trace.world_size != world_size:
                del contents.traces[path]
                contents.notes.append(
                    f"{path.name} is from a job of {trace.world_size} ranks, not {world_size}; "
                    "it was passed over."
                )
        return _of_one_launch(contents, _one_a_rank(contents)), world_size
    if not contents.dumps:
        return [], 0
    dumps = [contents.dumps[path] for path in _one_a_rank(contents)]
    world_size = max(world_size or 0, flight.world_size_of(dumps))
    contents.notes.append(flight.limits(dumps))
    return flight.traces_of(dumps, contents.table, world_size), world_size


def _of_one_launch(contents: _Contents, paths: list[Path]) -> list[Trace]:
    """Those of the launch that most are from. A trace that names none is taken to belong."""
    launches = Counter(filter(None, (contents.traces[path].job for path in paths)))
    own = ("", *(job for job, _ in launches.most_common(1)))
    contents.notes += [
        f"{path.name} is from another launch than the rest; it was passed over."
        for path in paths
        if contents.traces[path].job not in own
    ]
    return [contents.traces[path] for path in paths if contents.traces[path].job in own]


def _one_a_rank(contents: _Contents) -> list[Path]:
    ranks = {path: item.rank for path, item in (contents.traces or contents.dumps).items()}
    paths: dict[int, Path] = {}
    # The file that the recorder named comes before any copy.
    for path in sorted(ranks, key=lambda path: path != trace_path(path.parent, ranks[path])):
        if (first := paths.setdefault(ranks[path], path)) != path:
            contents.notes.append(f"{path.name} repeats {first.name}'s rank; it was passed over.")
    return [paths[rank] for rank in sorted(paths)]


def _last_seen(traces: Sequence[Trace]) -> list[str]:
    """With no fault among the calls, where the job stands is the best lead left."""
    places: dict[str, list[int]] = {}
    for trace in traces:
        if trace.ending is Ending.RAISED:
            places.setdefault(f"raised {trace.error}", []).append(trace.rank)
        elif trace.ending is Ending.STOPPED and (call := trace.last_call()):
            place = f"last seen in {describe(call, values=False)} on {label(call.group)}"
            place += f" at {call.site[0]}" if call.site else ""
            places.setdefault(place, []).append(trace.rank)
    if not places:
        return []
    lines = [f"  {name_ranks(ranks)}: {place}" for place, ranks in list(places.items())[:8]]
    headline = (
        "No call is proven to cause a hang. If the job is stuck, look also at the ranks' stacks, "
        "the GPUs and the network."
    )
    return ["\n".join([headline, *lines])]

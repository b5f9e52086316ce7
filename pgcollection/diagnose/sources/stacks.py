"""What a process's stacks say of it, and the files of `pgcollection stacks`.

Each holds one process, as JSON. Frames come innermost first, and `problem` replaces `samples` if
the process could not be read:

    ["pgcollection-stacks", {"version": 1, "rank": 5, "world_size": 8, "job": "job-29500",
      "host": "node0", "pid": 4711, "state": "S", "time": 1798570016.9,
      "grid": {"tensor_model_parallel_size": 2},
      "samples": [[{"name": "MainThread", "native": ["libc.so.6 poll"],
                    "frames": [["train.py", 12, "main"]]}], [...]]}]
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pgcollection.diagnose.model import (
    MAX_WORLD_SIZE,
    ProcessLog,
    Site,
    Symptom,
    UnreadableError,
    Wait,
)
from pgcollection.diagnose.sites import entered_call
from pgcollection.diagnose.sources.logs.builder import LogBuilder
from pgcollection.diagnose.sources.traces import MALFORMED, checked, frames_of
from pgcollection.grid.arguments import Arguments

MAGIC = "pgcollection-stacks"
VERSION = 1

_STALE_SECONDS = 600
"""Longer than srun or pdsh takes to cover a cluster, and than clocks differ."""
_WAITS_IN_C = re.compile(r"c10d::|gloo::|libnccl|libcuda|cuda\w*(Synchronize|Memcpy)|libamdhip")
# NCCL does not block the host in the call itself, but wherever it next needs the GPU.
_WAITS_IN_PYTHON = re.compile(
    r"cuda/(__init__|streams)\.py (\w+\.)?synchronize|p2p_communication\.py "
    r"|_functional_collectives\.py "
)
_IN_BACKWARD = re.compile(r"autograd/(graph|__init__)\.py | custom_backward$")
_LOADS_DATA = re.compile(r"dataloader\.py |utils/data/|_utils/fetch\.py | (\w+\.)?__getitem__$")
_IS_IDLE_IN_RAY = re.compile(r"worker\.py (Worker\.)?main_loop$")
_STANDARD_LIBRARY = re.compile(r"/lib/python3\.\d+/(?!site-packages|dist-packages)|^<frozen")
_IS_PARKED = re.compile(r"(^|/)(threading|selectors)\.py |(^|/)thread\.py _worker$")


class Thread(NamedTuple):
    frames: Site
    native: tuple[str, ...] = ()
    """What it runs inside its innermost Python frame, where that is known."""

    def is_at(self, place: re.Pattern[str], depth: int | None = 1) -> bool:
        return any(place.search(f"{f.file} {f.function}") for f in self.frames[:depth])

    @property
    def waits(self) -> bool:
        """For peers, or for a GPU that may be waiting for them."""
        in_python = self.is_at(_WAITS_IN_PYTHON) or self.is_at(_IN_BACKWARD)
        in_c = any(map(_WAITS_IN_C.search, self.native))
        return in_c or in_python or bool(entered_call(self.frames))


def working_thread(threads: Sequence[Thread]) -> Thread:
    """The main thread comes first. It may only be waiting for the one that does the work."""
    main, *others = threads
    if main.is_at(_IN_BACKWARD):  # The autograd engine's threads are started from C++.
        engine = (t for t in others if t.frames[-1].file.endswith("autograd/function.py"))
        return next((t._replace(frames=t.frames + main.frames) for t in engine), main)
    if main.is_at(_IS_IDLE_IN_RAY):  # An async or threaded actor works on a thread of its own.
        busy = [t for t in others if not t.is_at(_IS_PARKED) or t.is_at(_LOADS_DATA, None)]
        return max(busy, key=lambda thread: (thread.waits, len(thread.frames)), default=main)
    if main.is_at(_IS_PARKED) and not main.is_at(_LOADS_DATA, None):
        return next((thread for thread in others if thread.waits), main)
    return main


def record_stack(process: ProcessLog, samples: Sequence[Thread]) -> None:
    """From one sample of the working thread, or from several in their order."""
    last = samples[-1]
    process.stack = last.frames
    process.moved = any(sample.frames != last.frames for sample in samples)
    if not any(sample.waits for sample in samples):
        if last.is_at(_LOADS_DATA, None):
            process.works_at = "loading data"
        elif last.is_at(_IS_IDLE_IN_RAY):
            process.works_at = "Ray's wait for a task"
        elif process.moved or last.native:
            own = (frame for frame in last.frames if not _STANDARD_LIBRARY.search(frame.file))
            process.works_at = next(own, last.frames[0]).function
    elif not process.moved:
        process.add_wait(Wait(Symptom.STACK, stack=last.frames))


@dataclass
class Snapshot:
    job: str
    time: float
    rank: int | None
    world_size: int | None
    grid: dict[str, Any]
    process: ProcessLog
    problem: str


def read_snapshot(content: bytes) -> Snapshot:
    try:
        _, fields = json.loads(content)
        if (version := fields["version"]) == VERSION:
            return _parse(fields)
    except MALFORMED:
        raise UnreadableError("is truncated or damaged") from None
    raise UnreadableError(f"has stack format {version!r:.20} and this release reads 1: upgrade it")


def _parse(fields: Mapping[str, Any]) -> Snapshot:
    rank, world_size = fields["rank"], fields["world_size"]
    if any(
        n is not None and not 0 <= checked(n, int) <= MAX_WORLD_SIZE for n in (rank, world_size)
    ):
        raise ValueError("out of range")
    pid, host = checked(fields.get("pid", 0), int), checked(fields["host"], str)
    process = ProcessLog(f"process {pid} on {host}", pid, host)
    if fields.get("state") == "T":
        process.frozen = "is stopped by a signal"
    samples = [working_thread(t) for t in map(_threads, fields.get("samples", ())) if t]
    if samples:
        record_stack(process, samples)
    grid = {
        name: checked(value, str if name == "order" else int)
        for name, value in fields.get("grid", {}).items()
        if name in Arguments.__annotations__ and name.endswith(("parallel_size", "order"))
    }
    problem = "" if samples else str(fields.get("problem", "it runs no Python code"))
    job, taken = checked(fields["job"], str), float(fields["time"])
    return Snapshot(job, taken, rank, world_size, grid, process, problem)


def _threads(sample: Sequence[Mapping[str, Any]]) -> list[Thread]:
    main_first = sorted(sample, key=lambda thread: thread["name"] != "MainThread")
    threads = (Thread(frames_of(t["frames"]), tuple(map(str, t["native"]))) for t in main_first)
    return [thread for thread in threads if thread.frames]


def add_snapshots(snapshots: Mapping[Path, Snapshot], log: LogBuilder) -> list[str]:
    """Returns those that could not be used, each with its reason.

    Raises:
        UnreadableError: They are of several jobs.
    """
    newest = max((snapshot.time for snapshot in snapshots.values()), default=0)
    fresh = {path: s for path, s in snapshots.items() if newest - s.time < _STALE_SECONDS}
    jobs = {snapshot.job: path.parent for path, snapshot in fresh.items()}
    if len(jobs) > 1:
        folders = ", ".join(map(str, jobs.values()))
        raise UnreadableError(f"these are the stacks of {len(jobs)} jobs. Pass one of {folders}")
    unused = [f"{path} is older than the other stacks" for path in snapshots if path not in fresh]
    ranks: set[int] = set()
    for path, snapshot in fresh.items():
        if snapshot.problem:
            unused.append(f"{path} holds no stack ({snapshot.problem})")
        log.job.world_size = snapshot.world_size or log.job.world_size
        log.job.grid.update(snapshot.grid)  # type: ignore[typeddict-item]
        if snapshot.rank is None:
            log.job.unranked.append(snapshot.process)
        else:
            log.job.has_several_jobs |= snapshot.rank in ranks
            ranks.add(snapshot.rank)
            log.merge(snapshot.process, snapshot.rank)
    return unused

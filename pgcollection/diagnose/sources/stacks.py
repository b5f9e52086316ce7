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
from collections.abc import Sequence
from typing import Any, NamedTuple

from pgcollection.diagnose.model import Process, Site, Symptom, UnreadableError, Wait
from pgcollection.diagnose.sites import entered_call
from pgcollection.diagnose.sources.traces import checked, frames_of, members

MAGIC = "pgcollection-stacks"
VERSION = 1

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
_IS_PARKED = re.compile(r"(^|/)(threading|selectors|subproc_pool)\.py |(^|/)thread\.py _worker$")
_RUNS_RAY_TASK = re.compile(r"ray/.*(function_manager|tracing_helper)\.py ")


class Thread(NamedTuple):
    frames: Site
    native: tuple[str, ...] = ()  # What it runs inside its innermost Python frame, if known.

    def is_at(self, place: re.Pattern[str], depth: int | None = 1) -> bool:
        return any(place.search(f"{f.file} {f.function}") for f in self.frames[:depth])

    @property
    def is_parked(self) -> bool:
        return self.is_at(_IS_PARKED) and not self.is_at(_LOADS_DATA, None)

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
        busy = [t for t in others if not t.is_parked]
        in_tasks = [t for t in others if t.is_at(_RUNS_RAY_TASK, None) or t.waits]
        return max(in_tasks or busy, key=lambda t: (t.waits, len(t.frames)), default=main)
    if main.is_parked:
        return next((thread for thread in others if thread.waits), main)
    return main


def record_stack(process: Process, samples: Sequence[Thread]) -> None:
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


Snapshot = tuple[Process, dict[str, Any]]
"""The process, and the fields of its file, which have been checked."""


def read_snapshot(content: bytes) -> Snapshot:
    _, fields = json.loads(content)
    if fields["version"] != VERSION:
        raise UnreadableError(f"has stack format {fields['version']!r:.20}: upgrade pgcollection")
    members([fields["rank"] or 0, (fields["world_size"] or 1) - 1])
    fields["job"], fields["time"] = checked(fields["job"], str), float(fields["time"])
    for name, value in fields.setdefault("grid", {}).items():
        checked(value, str if name == "order" else int)
    pid, host = checked(fields.get("pid", 0), int), checked(fields["host"], str)
    process, samples = Process(f"process {pid} on {host}", pid, host), []
    if fields.get("state") == "T":
        process.frozen = "is stopped by a signal"
    for sample in fields.pop("samples", ()):
        threads = []
        for thread in sorted(sample, key=lambda thread: thread["name"] != "MainThread"):
            if frames := frames_of(thread["frames"]):
                threads.append(Thread(frames, tuple(map(str, thread["native"]))))
        if threads:
            samples.append(working_thread(threads))
    if samples:
        record_stack(process, samples)
    return process, fields

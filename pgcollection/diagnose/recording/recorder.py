"""Write down this rank's calls as it makes them."""

import functools
import os
import sys
import threading
import traceback
import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch.distributed as dist

from pgcollection.compat.torch import c10d
from pgcollection.diagnose.errors import MAX_MESSAGE_CHARACTERS, is_own_error
from pgcollection.diagnose.model import Site, compact, is_nccl
from pgcollection.diagnose.recording.call_lines import (
    RecordedGroup,
    all_to_all_splits,
    compared_tensors,
    encode_call,
)
from pgcollection.diagnose.recording.live_calls import (
    GroupFacts,
    LiveCall,
    StandIn,
    existing_groups,
    name_of,
)
from pgcollection.diagnose.recording.observe import observe
from pgcollection.diagnose.recording.trace_writer import (
    DEFAULT_MAX_BYTES,
    MIN_MAX_BYTES,
    ChannelFields,
    TraceWriter,
    encode,
    trace_path,
)
from pgcollection.diagnose.sites import SiteCache, current_site

P = ParamSpec("P")
T = TypeVar("T")

_CACHED_LINES = 4096
_recording = threading.Lock()


@contextmanager
def record(
    directory: str | os.PathLike[str], *, max_bytes: int = DEFAULT_MAX_BYTES
) -> Iterator[None]:
    """Record this rank's collectives, sends, receives and new groups for `pgcollection diagnose`.

    It sees all threads, and writes shapes and call sites, never values. Each call is in the file
    before it begins. If the disk fails later, it says so and the job goes on.

    Every rank must enter it at the same point, before or after `init_process_group`.

    Args:
        directory: Gets the file `rank-N.jsonl`. An earlier trace there moves to a subfolder.
        max_bytes: How much of its newest calls the rank keeps.

    Returns:
        A context manager that records until it is left.

    Raises:
        ValueError: `max_bytes` is not an integer of at least 4,096.
        OSError: The directory cannot be made.

    Example:
        ```python
        import torch
        import torch.distributed as dist
        from pgcollection.diagnose import record

        with record("traces"):
            dist.all_reduce(torch.ones(15))
        ```
    """
    if type(max_bytes) is not int or max_bytes < MIN_MAX_BYTES:
        raise ValueError(f"max_bytes must be an integer, {MIN_MAX_BYTES} or more: {max_bytes!r}")
    if _recording.locked():
        warnings.warn(f"already recording: nothing is written to {directory}", stacklevel=3)
        yield
        return
    with recording(Path(directory).absolute(), max_bytes):
        yield


@contextmanager
def recording(directory: Path, max_bytes: int, stand_in: StandIn | None = None) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    recorder = _Recorder(directory, max_bytes, is_real=stand_in is None)
    os.register_at_fork(after_in_child=functools.partial(_after_fork, weakref.ref(recorder)))
    if dist.is_initialized():
        recorder.join_late()
    try:
        with _recording, observe(recorder, stand_in):
            yield
    except BaseException as error:
        recorder.finish(_ending(error))
        raise
    recorder.finish("")


def _after_fork(reference: "weakref.ref[_Recorder]") -> None:
    if recorder := reference():
        recorder.continue_in_child()


def _ending(error: BaseException | None) -> str:
    """The error that ends a rank, or "". For `sys.exit(1)` in an `except` block, the one caught."""
    if isinstance(error, SystemExit):
        error = (error.__context__ or error) if error.code else None
    return _first_line(error) if error is not None else ""


def _first_line(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)  # A SyntaxError begins with its place.
    line = next((line for line in lines if not line.startswith(" ")), lines[0])
    return line.partition("\n")[0][:MAX_MESSAGE_CHARACTERS]


def _harmless(
    method: "Callable[Concatenate[_Recorder, P], T]",
) -> "Callable[Concatenate[_Recorder, P], T | None]":
    """One thread at a time, and a failing disk ends the recording, not the job."""

    @functools.wraps(method)
    def guarded(self: "_Recorder", /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        with self.lock:
            if self.broken:
                return None
            try:
                return method(self, *args, **kwargs)
            except OSError as error:
                self.give_up(error)
                return None

    return guarded


_MadeCall = tuple[int, int, ChannelFields]
"""The call's number, its thread and its channel."""


class _Recorder:
    writer: TraceWriter  # Made once the rank is known.

    def __init__(self, directory: Path, max_bytes: int, *, is_real: bool) -> None:
        self._is_real = is_real
        self.lock = threading.RLock()
        self.broken = False
        self._directory, self._max_bytes = directory, max_bytes
        self._rank: int | None = None
        self._world_size = 0
        self._ignoring = False  # The current world is a helper's, not the job's.
        self._default_backend = ""
        self._epoch = 0  # Torch starts its names afresh with each init_process_group.
        self._groups: dict[str | None, RecordedGroup] = {}
        self._group_count = 0
        self._splits: Counter[Sequence[int]] = Counter()
        self._site_cache = SiteCache()
        self._sites: dict[Site, int] = {}
        self._lines: dict[object, tuple[bytes, ChannelFields]] = {}
        self._threads = {threading.get_ident(): 0}
        self._call_count = 0
        self._handled: object = None
        self._works: dict[int, tuple[weakref.ref[dist.Work], list[Any]]] = {}

    def continue_in_child(self) -> None:
        """A rank's child, such as a data loader, must not write to the rank's trace."""
        self.lock = threading.RLock()
        self.broken |= self._rank is not None

    @_harmless
    def join_late(self) -> None:
        store, backend = c10d.default_store(), str(dist.get_backend())
        if self._enter_world(dist.get_rank(), dist.get_world_size(), backend, store):
            for group in existing_groups():
                self._define_group(group, created=False)

    @_harmless
    def joining(self, rank: int, world_size: int, backend: str, store: dist.Store) -> None:
        if self._enter_world(rank, world_size, backend, store):
            self._default_backend = backend
            world = GroupFacts("0", range(world_size), "default_pg", backend)
            self._define_group(world, created=False)

    @_harmless
    def creating(self, group: GroupFacts) -> None:
        # Stock Megatron has each rank ask for every group of the job: too many to keep at scale.
        if not self._ignoring and (self._rank in group.ranks or self.writer.has_spare_room):
            self._define_group(group, created=True)

    @_harmless
    def destroying(self, *, whole_job: bool) -> None:
        """In a `finally` block, this may never return, or the launcher may end the rank first."""
        if self._rank is None or self._ignoring or (error := sys.exception()) is None:
            return
        self._note_handled(error)
        if whole_job and (ending := _ending(error)):
            self.writer.append(encode("end", {"error": ending}))

    @_harmless
    def calling(self, call: LiveCall) -> _MadeCall | None:
        group = self._groups.get(name_of(call.group))
        if group is None or len(group.ranks) == 1:
            return None
        if (error := sys.exception()) is not None:  # As in a barrier in a `finally` block.
            self._note_handled(error)
        tensors, thread = compared_tensors(call), self._thread()
        shapes = tuple([tensor.shape for tensor in tensors])
        dtype = tensors[0].dtype if tensors else None
        splits = all_to_all_splits(call, len(group.ranks)) if call.op == "all_to_all" else ()
        options = call.blocking, call.reduction, call.root, call.peer, call.tag, call.batched
        site = self._site_cache.current((group.id, call.op))
        key = group.id, call.op, dtype, shapes, splits, options, call.judged, site, thread
        if (known := self._lines.get(key)) is None:
            if len(self._lines) >= _CACHED_LINES:
                self._lines.clear()
            fields: dict[str, object] = {"site": self._site_id(site), "thread": thread or None}
            fields["shapes"] = shapes or None
            fields |= dict(zip(("sends", "receives"), splits, strict=False))
            known = self._lines[key] = encode_call(call, group, dtype, fields)
        self.writer.append(*known)
        self._call_count += 1
        return self._call_count, thread, known[1]

    @_harmless
    def refused(self, call: Any, error: Exception) -> None:
        """A call that the backend found fault with was never made, and the rank may go on."""
        if call is not None and is_own_error(_first_line(error)):
            number, _, channel = call
            if number == self._call_count:
                self.writer.take_back(channel)
                self._call_count -= 1
            self._note_handled(error)

    def started(self, work: dist.Work | None, calls: list[object]) -> None:
        if work is not None:
            key, works = id(work), self._works
            works[key] = weakref.ref(work, lambda _: works.pop(key, None)), calls

    def waiting(self, work: dist.Work) -> None:
        if (entry := self._works.pop(id(work), None)) is not None:
            self._write_waits(entry[1])

    @_harmless
    def _write_waits(self, calls: list[_MadeCall | None]) -> None:
        thread = self._thread()
        for number, caller, _ in filter(None, calls):
            if caller == thread:  # A helper thread that waits does not hold up the caller.
                self.writer.append(b'["wait",{"back":%d}]\n' % (self._call_count - number + 1))

    @_harmless
    def finish(self, error: str) -> None:
        if self._rank is not None:
            self.writer.append(encode("end", {"error": error} if error else {}))
            self.writer.close()
        self.broken = True

    def give_up(self, error: OSError) -> None:
        self.broken = True
        if self._rank is not None:
            self.writer.abandon()
        # Not warnings.warn, which a filter could turn into an error in the middle of a collective.
        print(f"pgcollection: recording to {self._directory} stopped: {error}", file=sys.stderr)

    def _enter_world(self, rank: int, world_size: int, backend: str, store: dist.Store) -> bool:
        """Whether to record it. A helper that starts a world of one calls itself rank 0 too."""
        self._groups.clear()
        self._ignoring = world_size == 1 and (self._world_size > 1 or self._job_is_larger())
        if self._ignoring:
            return False
        if (rank, world_size) == (self._rank, self._world_size):
            self._epoch += 1
            return True
        if self._rank is not None:
            self.writer.append(encode("end", {}))
            self.writer.close()
            self._sites.clear()
            self._lines.clear()
        job = _job_id(store, backend) if self._is_real else ""
        self.writer = TraceWriter(self._directory, rank, world_size, self._max_bytes, job)
        self._rank, self._world_size, self._epoch = rank, world_size, 0
        return True

    def _job_is_larger(self) -> bool:
        others = trace_path(self._directory, 1).exists()
        return others or os.environ.get("WORLD_SIZE", "1") != "1"

    def _note_handled(self, error: BaseException) -> None:
        # Not the exception itself, whose frames would keep the tensors of a failed step alive.
        identity = id(error), type(error), id(error.__traceback__)
        if identity != self._handled:
            self._handled = identity
            if is_own_error(line := _first_line(error)):
                self.writer.append(encode("handled", {"error": line}))

    def _define_group(self, group: GroupFacts, *, created: bool) -> None:
        ranks, name, backend = compact(group.ranks), group.name, group.backend
        if backend == "fake":  # In a preflight, what the script asked for at the start.
            backend = self._default_backend or backend
        if group.split:
            self._splits[ranks] += 1
            name = f"split-{self._splits[ranks]}"
        fields: dict[str, object] = {
            "id": self._group_count,
            "name": f"{name}@{self._epoch}" if self._epoch else name,
            "ranks": {"range": [ranks.start, ranks.stop, ranks.step]}
            if isinstance(ranks, range)
            else ranks,
            "description": group.description,
            "backend": backend,
        }
        if created:
            fields["created_at"] = self._site_id(current_site())
        self.writer.define(encode("group", fields))
        if self._rank in ranks:
            # NCCL ignores the tags of sends and receives.
            tagged = not is_nccl(backend)
            self._groups[group.name] = RecordedGroup(self._group_count, ranks, tagged)
        self._group_count += 1

    def _site_id(self, site: Site) -> int:
        if (number := self._sites.get(site)) is None:
            number = self._sites[site] = len(self._sites)
            self.writer.define(encode("site", {"id": number, "frames": site}))
        return number

    def _thread(self) -> int:
        """Threads that Python started run beside the main one. Autograd's take turns with it."""
        ident = threading.get_ident()
        if ident not in self._threads:
            own = any(
                thread.ident == ident and not thread.name.startswith("Dummy-")
                for thread in threading.enumerate()
            )
            self._threads[ident] = len(self._threads) if own else 0
        return self._threads[ident]


def _job_id(store: dist.Store, backend: str) -> str:
    """What the job's first rank to ask proposed; "" where the ranks share no working store."""
    if backend != "fake":
        with suppress(RuntimeError):
            return store.compare_set("pgcollection/job", "", uuid.uuid4().hex).decode()
    return ""

"""Turn what a rank does into the lines of its trace."""

import inspect
import os
import sys
import threading
import traceback
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature
from pgcollection.compat.torch import c10d
from pgcollection.diagnose.errors import MAX_MESSAGE_CHARACTERS, is_own_error
from pgcollection.diagnose.model import POINT_TO_POINT, Site, compact, is_nccl
from pgcollection.diagnose.recording.operators import LiveCall, Operator, agreed_sizes
from pgcollection.diagnose.recording.trace_writer import TraceWriter, encode, trace_path
from pgcollection.diagnose.sites import Marks, current_site, marked_site, stands_at

Feature("record").needs("torch.distributed.distributed_c10d:_world.pg_names")

_BATCH_CODE = inspect.unwrap(dist.batch_isend_irecv).__code__
_CACHED_SIGNATURES = 4096  # More than a step has, unless its split sizes follow the data.
_CACHED_SITES = 16  # For one signature. Trying more would cost as much as a walk up the stack.
_unbox = dist.ProcessGroup.unbox


@dataclass(slots=True)
class _Group:
    id: int
    ranks: Sequence[int]
    backend: str


@dataclass(slots=True)
class _Line:
    """A call as the trace has it. A training loop repeats few."""

    text: bytes
    thread: int
    has_work: bool
    """The call returns at once, with a `Work` of its own."""


_MadeCall = tuple[int, _Line]
"""With its number among the rank's calls."""


class Recorder:
    """The trace ends with the `with` block. Any thread may call any method."""

    _writer: TraceWriter  # Made once the rank is known.

    def __init__(self, directory: Path, max_bytes: int, *, is_real: bool) -> None:
        self.works: dict[int, tuple[object, list[_MadeCall]]] = {}
        """By their ids, the live ones that nobody has waited for, with the calls of each."""
        self.batches: dict[dist.ProcessGroup, list[_MadeCall]] = {}
        """For each group that is coalescing its calls, those made so far."""
        self._directory, self._max_bytes, self._is_real = directory, max_bytes, is_real
        self._lock = threading.RLock()
        self._newest = threading.local()
        self._names: dict[dist.ProcessGroup, Any] = distributed_c10d._world.pg_names
        self._rank: int | None = None
        self._world_size = 0
        self._is_joined = False  # To the job's world, and not to a helper's.
        self._backend = ""
        self._epoch = 0  # Torch starts its names afresh with each init_process_group.
        self._groups: dict[str | None, _Group] = {}  # Those in which the rank has peers.
        self._group_count = self._call_count = 0
        self._splits: Counter[Sequence[int]] = Counter()
        self._sites: dict[Site, int] = {}
        self._lines: dict[object, list[tuple[Marks, _Line]]] = {}
        self._threads = {threading.get_ident(): 0}
        self._handled: object = None

    def __enter__(self) -> None:
        own = weakref.WeakMethod(self._continue_in_child)
        os.register_at_fork(after_in_child=lambda: (method := own()) and method())
        if not dist.is_initialized():
            return
        self.joining(
            dist.get_rank(), dist.get_world_size(), dist.get_backend(), c10d.default_store()
        )
        for group, name in self._names.items():
            if self._is_joined and group is not dist.group.WORLD:
                is_split = not name.isdigit() or len(name) >= 20  # A digest, not torch's counter.
                ranks, backend = dist.get_process_group_ranks(group), dist.get_backend(group)
                self._define_group(name, ranks, group.group_desc, backend, is_split)

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        with self._lock:
            if self._rank is not None:
                self._writer.end(_ending(error))
                self._writer.close()

    def _continue_in_child(self) -> None:
        """A rank's child, such as a data loader, must not write to the rank's trace."""
        self._lock = threading.RLock()
        if self._rank is not None:
            self._writer.close()

    def joining(self, rank: int, world_size: int, backend: str, store: dist.Store) -> None:
        with self._lock:
            self._groups.clear()
            self._is_joined = world_size > 1 or not self._is_helper()
            if not self._is_joined:
                return
            if (rank, world_size) == (self._rank, self._world_size):
                self._epoch += 1
            elif self._rank is None or self._writer.is_open:
                self.__exit__(None, None, None)
                self._sites.clear()
                job = _job_id(store) if self._is_real and backend != "fake" else ""
                self._writer = TraceWriter(self._directory, rank, world_size, self._max_bytes, job)
                self._rank, self._world_size, self._epoch = rank, world_size, 0
            self._backend = backend
            self._define_group("0", range(world_size), "default_pg", backend)

    def _is_helper(self) -> bool:
        """Whether a world of one is not the job's. It would call itself rank 0 too."""
        has_peers = self._world_size > 1 or trace_path(self._directory, 1).exists()
        return has_peers or os.environ.get("WORLD_SIZE", "1") != "1"

    def creating(
        self, name: str, ranks: list[int], about: str | None, backend: str, is_split: bool = False
    ) -> None:
        with self._lock:
            # Stock Megatron has each rank ask for every group of the job: too many at scale.
            if self._is_joined and (self._rank in ranks or self._writer.has_spare_room):
                site = self._site_id(current_site())
                self._define_group(name, ranks, about, backend, is_split, created_at=site)

    def splitting(self, parent: dist.ProcessGroup) -> None:
        with self._lock:
            if group := self._groups.get(self._names.get(parent)):
                call = LiveCall("split_group", parent, (), (), True, None, None, None, 0, (), ())
                line = self._encode(call, group, current_site())
                self._writer.append(line.text)
                self._call_count += 1

    def destroy_process_group(
        self, proceed: Callable[..., None], group: dist.ProcessGroup | None = None
    ) -> None:
        """In a `finally` block, this may never return, or the launcher may end the rank first."""
        with self._lock:
            if self._is_joined and (error := sys.exception()) is not None:
                self._note_handled(error)
                if group in (None, dist.group.WORLD) and (ending := _ending(error)):
                    self._writer.end(ending)
        proceed(group)

    def calling(self, operator: Operator, args: tuple[Any, ...]) -> _MadeCall | None:
        """This runs for every call of a job, so it only looks up the line of a call that recurs."""
        process_group = _unbox(args[operator.group_index])
        group = self._groups.get(self._names.get(process_group))
        if group is None:
            return None
        batch = self.batches.get(process_group)
        key = operator, group.id, operator.signature(args), batch is None, threading.get_ident()
        with self._lock:
            for marks, line in self._lines.get(key, ()):  # noqa: B007 (it is used below)
                if stands_at(marks):
                    break
            else:
                site, marks = marked_site()
                line = self._encode(operator.read(args), group, site)
                self._remember(key, marks, line)
            if (error := sys.exception()) is not None:  # As in a barrier in a `finally` block.
                self._note_handled(error)
            self._writer.append(line.text)
            self._call_count += 1
            made = self._call_count, line
        if batch is not None:
            batch.append(made)
        return made

    def refused(self, call: _MadeCall | None, error: Exception) -> None:
        """A call that the backend found fault with was never made, and the rank may go on."""
        with self._lock:
            if call is not None and is_own_error(_first_line(error)):
                number, line = call
                if number == self._call_count and self._writer.take_back(line.text):
                    self._call_count -= 1
                self._note_handled(error)

    def started(self, work: dist.Work | None, calls: list[_MadeCall]) -> None:
        if work is not None:
            self._newest.work = work  # The caller gets this very object only if it is still alive.
            key, works = id(work), self.works
            works[key] = weakref.ref(work, lambda _: works.pop(key, None)), calls

    def waiting(self, work: dist.Work) -> None:
        with self._lock:
            if getattr(self._newest, "work", None) is work:
                del self._newest.work
            _, calls = self.works.pop(id(work), (None, []))
            for number, line in calls:
                if line.thread == self._thread():  # Another's wait does not hold up the caller.
                    self._writer.append(b'["wait",{"back":%d}]\n' % (self._call_count - number + 1))

    def _remember(self, key: object, marks: Marks, line: _Line) -> None:
        if len(self._lines) >= _CACHED_SIGNATURES:
            self._lines.clear()
        if marks:
            self._lines[key] = [(marks, line), *self._lines.get(key, ())][:_CACHED_SITES]

    def _encode(self, call: LiveCall, group: _Group, site: Site) -> _Line:
        def global_rank(rank: int | None) -> int | None:
            return group.ranks[rank] if rank is not None and 0 <= rank < len(group.ranks) else None

        fields = {"op": call.op, "group": group.id, "site": self._site_id(site)}
        is_coalesced = is_batched = call.group in self.batches
        if call.op in POINT_TO_POINT:
            tag = 0 if is_nccl(group.backend) else call.tag  # NCCL ignores tags.
            fields |= {"peer": global_rank(call.peer), "tag": tag}
            # Backends that cannot coalesce get a batch as single calls, so only the stack tells.
            is_batched |= any(frame.f_code is _BATCH_CODE for frame in stack.frames())
        thread = self._thread()
        fields |= agreed_sizes(call)
        fields |= {"reduction": call.reduction, "root": global_rank(call.root)}
        fields |= {"thread": thread or None, "batched": is_batched or None}
        if not call.blocking:
            fields["blocking"] = False
        text = encode("call", {name: value for name, value in fields.items() if value is not None})
        return _Line(text, thread, not call.blocking and not is_coalesced)

    def _note_handled(self, error: BaseException) -> None:
        # Not the exception itself, whose frames would keep the tensors of a failed step alive.
        identity = id(error), type(error), id(error.__traceback__)
        if identity != self._handled:
            self._handled = identity
            if is_own_error(line := _first_line(error)):
                self._writer.append(encode("handled", {"error": line}))

    def _define_group(
        self,
        name: str,
        ranks: Sequence[int],
        description: str | None,
        backend: str,
        is_split: bool = False,
        **more: int,
    ) -> None:
        if backend == "fake":  # In a preflight, what the script asked for at the start.
            backend = self._backend
        group = _Group(self._group_count, compact(ranks), backend)
        self._group_count += 1
        if self._rank in group.ranks and len(ranks) > 1:
            self._groups[name] = group
        if is_split:  # Its members need not know it by one name.
            self._splits[group.ranks] += 1
            name = f"split-{self._splits[group.ranks]}"
        if self._epoch:
            name += f"@{self._epoch}"
        fields = {"id": group.id, "name": name, "ranks": group.ranks, "backend": backend, **more}
        if isinstance(group.ranks, range):
            fields["ranks"] = {"range": [group.ranks.start, group.ranks.stop, group.ranks.step]}
        self._writer.define(encode("group", fields | {"description": description or "undefined"}))

    def _site_id(self, site: Site) -> int:
        if site not in self._sites:
            self._sites[site] = len(self._sites)
            self._writer.define(encode("site", {"id": self._sites[site], "frames": site}))
        return self._sites[site]

    def _thread(self) -> int:
        """Threads that Python started run beside the main one. Autograd's take turns with it."""
        ident = threading.get_ident()
        if ident not in self._threads:
            names = {thread.ident: thread.name for thread in threading.enumerate()}
            is_foreign = names.get(ident, "Dummy-").startswith("Dummy-")
            self._threads[ident] = 0 if is_foreign else len(self._threads)
        return self._threads[ident]


def _ending(error: BaseException | None) -> str:
    """The error that ends a rank, or "". For `sys.exit(1)` in an `except` block, the one caught."""
    if isinstance(error, SystemExit):
        error = (error.__context__ or error) if error.code else None
    return _first_line(error) if error is not None else ""


def _first_line(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)  # A SyntaxError begins with its place.
    line = next((line for line in lines if not line.startswith(" ")), lines[0])
    return line.partition("\n")[0][:MAX_MESSAGE_CHARACTERS]


def _job_id(store: dist.Store) -> str:
    """What the job's first rank to ask proposed; "" where the ranks share no working store."""
    with suppress(RuntimeError):
        return store.compare_set("pgcollection/job", "", uuid.uuid4().hex).decode()
    return ""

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
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature
from pgcollection.compat.torch.c10d import default_store
from pgcollection.diagnose.errors import MAX_MESSAGE_CHARACTERS, is_own_error
from pgcollection.diagnose.model import POINT_TO_POINT, Site, compact, is_nccl
from pgcollection.diagnose.recording.operators import LiveCall, Operator
from pgcollection.diagnose.recording.trace_writer import TraceWriter, encode, trace_path
from pgcollection.diagnose.sites import Marks, current_site, marked_site, stands_at

Feature("record").needs("torch.distributed.distributed_c10d:_world.pg_names")

_BATCH_CODE = inspect.unwrap(dist.batch_isend_irecv).__code__
_CACHED_SIGNATURES = 4096  # More than a step has, unless its split sizes follow the data.
_CACHED_SITES = 16  # For one signature. Trying more would cost as much as a walk up the stack.
_unbox = dist.ProcessGroup.unbox


class _Group(NamedTuple):
    name: str
    ranks: Sequence[int]
    backend: str
    description: str | None
    is_split: bool = False  # From a parent. Its members then need not know it by one name.


class _Line(NamedTuple):
    text: bytes
    thread: int
    has_work: bool  # The call returns at once, with a `Work` of its own.


_MadeCall = tuple[int, _Line]  # With its number among the rank's calls.


class Recorder:
    """The trace ends with the `with` block. Any thread may call any method."""

    _writer: TraceWriter  # Made once the rank is known.

    def __init__(self, directory: Path, max_bytes: int, *, is_real: bool) -> None:
        self._directory, self._max_bytes, self._is_real = directory, max_bytes, is_real
        self._lock = threading.RLock()
        self._world: tuple[int, int] | None = None  # The rank, and how many there are.
        self._backend = ""  # Empty while the process is in no world, or in a helper's.
        self._epoch = 0  # Torch starts its names afresh with each init_process_group.
        self._names: dict[dist.ProcessGroup, Any] = distributed_c10d._world.pg_names
        self._groups: dict[str | None, tuple[int, _Group]] = {}  # With ids, where it has peers.
        self._group_count = self._call_count = 0
        self._splits: Counter[Sequence[int]] = Counter()
        self._sites: dict[Site, int] = {}
        self._lines: dict[object, list[tuple[Marks, _Line]]] = {}
        self._threads = {threading.get_ident(): 0}
        self._handled: object = None
        self._batches: dict[dist.ProcessGroup, list[_MadeCall]] = {}  # Those being coalesced.
        self._newest = threading.local()
        self.works: dict[int, tuple[object, list[_MadeCall]]] = {}  # Not yet waited for, by id.

    def __enter__(self) -> None:
        own = weakref.WeakMethod(self._continue_in_child)
        os.register_at_fork(after_in_child=lambda: (method := own()) and method())
        if dist.is_initialized():
            self._join(dist.get_rank(), dist.get_world_size(), dist.get_backend(), default_store())
        for group, name in self._names.items():
            if self._backend and group is not dist.group.WORLD:
                is_split = not name.isdigit() or len(name) >= 20  # A digest, not torch's counter.
                ranks, backend = dist.get_process_group_ranks(group), dist.get_backend(group)
                self._define(_Group(name, ranks, backend, group.group_desc, is_split))

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        with self._lock:
            if self._world:
                self._writer.append(encode("end", {"error": _ending(error) or None}))
                self._writer.close()

    def _continue_in_child(self) -> None:
        """A rank's child, such as a data loader, must not write to the rank's trace."""
        self._lock = threading.RLock()
        if self._world:
            self._writer.close()

    def create_group(self, proceed: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        size, rank, ranks, backend, store, *name = args
        if ranks:
            name = name[0] if name else kwargs["group_name"]
            self._creating(_Group(name, ranks, backend, kwargs.get("group_desc")))
        else:  # Under the prefix that the job's own store will have once it is initialised.
            self._join(rank, size, backend, dist.PrefixStore("0/", store))
        return proceed(*args, **kwargs)

    def split_group(self, proceed: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        parent, ranks, *_ = args
        with self._lock:
            if known := self._groups.get(self._names.get(parent)):
                call = {"op": "split_group", "group": known[0], "thread": self._thread()}
                self._writer.append(encode("call", call | {"site": self._site_id(current_site())}))
                self._call_count += 1
        if parent.rank() in ranks and (name := kwargs.get("group_name")):
            members = [dist.get_global_rank(parent, rank) for rank in ranks]
            backend = dist.get_backend(parent)
            self._creating(_Group(name, members, backend, kwargs.get("group_desc"), is_split=True))
        return proceed(*args, **kwargs)

    def destroy_process_group(self, proceed: Callable[..., None], group: Any = None) -> None:
        """In a `finally` block, this may never return, or the launcher may end the rank first."""
        with self._lock:
            if self._backend and (error := sys.exception()) is not None:
                self._note_handled(error)
                if group in (None, dist.group.WORLD) and (ending := _ending(error)):
                    self._writer.append(encode("end", {"error": ending}))
        proceed(group)

    def calling(self, operator: Operator, args: tuple[Any, ...]) -> _MadeCall | None:
        """This runs for every call of a job, so it only looks up the line of a call that recurs."""
        process_group = _unbox(args[operator.group_index])
        if not (known := self._groups.get(self._names.get(process_group))):
            return None
        batch = self._batches.get(process_group)
        key = operator, known[0], operator.signature(args), batch is None, threading.get_ident()
        with self._lock:
            for marks, line in self._lines.get(key, ()):  # noqa: B007 (it is used below)
                if stands_at(marks):
                    break
            else:
                site, marks = marked_site()
                line = self._encode(LiveCall(operator, args), *known, site)
                if len(self._lines) >= _CACHED_SIGNATURES:
                    self._lines.clear()
                if marks:
                    self._lines[key] = [(marks, line), *self._lines.get(key, ())][:_CACHED_SITES]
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

    def start_batch(self, proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        proceed(*args, **kwargs)
        self._batches[args[0]] = []

    def end_batch(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        """Calls that NCCL coalesces have no work of their own: this one stands for them all."""
        calls = self._batches.pop(args[0], [])
        self.started(work := proceed(*args, **kwargs), calls)
        return work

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

    def _encode(self, call: LiveCall, group_id: int, group: _Group, site: Site) -> _Line:
        def global_rank(rank: int | None) -> int | None:
            return group.ranks[rank] if rank is not None and 0 <= rank < len(group.ranks) else None

        fields = {"op": call.op, "group": group_id, "site": self._site_id(site)}
        is_coalesced = is_batched = call.group in self._batches
        if call.op in POINT_TO_POINT:
            tag = 0 if is_nccl(group.backend) else call.tag  # NCCL ignores tags.
            fields |= {"peer": global_rank(call.peer), "tag": tag}
            # Backends that cannot coalesce get a batch as single calls, so only the stack tells.
            is_batched |= any(frame.f_code is _BATCH_CODE for frame in stack.frames())
        fields |= call.agreed_sizes()
        fields |= {"reduction": call.reduction, "root": global_rank(call.root)}
        fields |= {"thread": self._thread() or None, "batched": is_batched or None}
        if not call.blocking:
            fields["blocking"] = False
        return _Line(encode("call", fields), self._thread(), not (call.blocking or is_coalesced))

    def _note_handled(self, error: BaseException) -> None:
        # Not the exception itself, whose frames would keep the tensors of a failed step alive.
        identity = id(error), type(error), id(error.__traceback__)
        if identity != self._handled:
            self._handled = identity
            if is_own_error(line := _first_line(error)):
                self._writer.append(encode("handled", {"error": line}))

    def _join(self, rank: int, world_size: int, backend: str, store: dist.Store) -> None:
        with self._lock:
            self._groups.clear()
            self._backend = ""
            had_peers = self._world is not None and self._world[1] > 1
            is_in_job = had_peers or os.environ.get("WORLD_SIZE", "1") != "1"
            if world_size == 1 and (is_in_job or trace_path(self._directory, 1).exists()):
                return  # A helper's world, in which it calls itself rank 0 too.
            if self._world == (rank, world_size):
                self._epoch += 1
            elif not self._world or self._writer.file:
                self.__exit__(None, None, None)
                job = ""  # What the first rank to ask proposes, where the ranks share a store.
                if self._is_real and backend != "fake":
                    with suppress(RuntimeError):
                        job = store.compare_set("pgcollection/job", "", uuid.uuid4().hex).decode()
                self._writer = TraceWriter(self._directory, rank, world_size, self._max_bytes, job)
                self._world, self._epoch, self._sites = (rank, world_size), 0, {}
            self._backend = backend
            self._define(_Group("0", range(world_size), backend, "default_pg"))

    def _creating(self, group: _Group) -> None:
        with self._lock:
            # Stock Megatron has each rank ask for every group of the job: too many at scale.
            if self._backend and (self._writer.has_spare_room or self._writer.rank in group.ranks):
                self._define(group, self._site_id(current_site()))

    def _define(self, group: _Group, created_at: int | None = None) -> None:
        name, ranks = group.name, compact(group.ranks)
        # In a preflight, what the script asked for at the start.
        backend = self._backend if group.backend == "fake" else group.backend
        if len(ranks) > 1 and self._writer.rank in ranks:
            self._groups[name] = self._group_count, group._replace(ranks=ranks, backend=backend)
        if group.is_split:
            self._splits[ranks] += 1
            name = f"split-{self._splits[ranks]}"
        if self._epoch:
            name += f"@{self._epoch}"
        fields = {"id": self._group_count, "name": name, "ranks": ranks, "created_at": created_at}
        fields |= {"backend": backend, "description": group.description or "undefined"}
        if isinstance(ranks, range):
            fields["ranks"] = {"range": [ranks.start, ranks.stop, ranks.step]}
        self._writer.define(encode("group", fields))
        self._group_count += 1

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

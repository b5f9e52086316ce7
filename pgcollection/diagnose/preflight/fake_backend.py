"""Let an ordinary torchrun script play one rank alone, on the fake backend."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature
from pgcollection.diagnose.model import POINT_TO_POINT, Channel, Group, compact
from pgcollection.diagnose.preflight import taint
from pgcollection.diagnose.preflight.files import SharedFiles
from pgcollection.diagnose.preflight.runs import RankRun, Runs
from pgcollection.diagnose.preflight.sandbox import PrivateDisk, rename
from pgcollection.diagnose.preflight.store import ReplayedStore
from pgcollection.diagnose.preflight.values import MadeUpValues
from pgcollection.diagnose.recording.hooks import CREATE_GROUP, recording
from pgcollection.diagnose.recording.operators import LiveCall
from pgcollection.diagnose.sites import current_site

_FEATURE = Feature("preflight")
_FAKE_BACKEND = _FEATURE.needs("torch.testing._internal.distributed.fake_pg:FakeStore")
_INIT = _FEATURE.needs("torch.distributed:init_process_group")
_GET_BACKEND = _FEATURE.needs("torch.distributed:get_backend")
_WORK_FROM_FUTURE = _FEATURE.needs("torch._C:_distributed_c10d._create_work_from_future")
_SLEEP = _FEATURE.needs("time:sleep")
_STORES = [
    _FEATURE.needs(f"{module}:{name}")
    for module in ("torch.distributed", "torch.distributed.rendezvous")
    for name in ("TCPStore", "FileStore")
]
_ANY_SOURCE = -1
_TRACE_BYTES = 1 << 30  # So that no call is dropped.
_FILE_BYTES = 4 << 30  # Of all ranks together, which the parent holds in memory.


@contextmanager
def playing_alone(
    run: RankRun, world_size: int, others: Runs, disk: PrivateDisk, varied: bool
) -> Iterator[None]:
    """Stand in for the rest of the job by what `others` did, and record the rank's calls."""
    _FAKE_BACKEND.locate()  # Its module registers it.
    values = MadeUpValues(run, others, varied=varied)
    files = SharedFiles(disk, run, others, _FILE_BYTES // world_size)
    worlds: dict[object, int] = {}
    ranks_of = cache(lambda group: compact(dist.get_process_group_ranks(group)))
    real_sleep = _SLEEP.get()

    def perform(call: LiveCall) -> object:
        files.note_changes()
        # Torch starts its names afresh with each `init_process_group`.
        world, ranks = worlds.setdefault(dist.group.WORLD, len(worlds)), ranks_of(call.group)
        channel = Channel(Group(f"{call.group.group_name}@{world}", ranks))
        if call.op in POINT_TO_POINT:
            peer = _ANY_SOURCE if call.peer is None else ranks[call.peer]
            ends = (run.rank, peer) if call.op == "send" else (peer, run.rank)
            channel = channel._replace(pair=ends, tag=call.tag)
        run.calls[channel] += 1
        values.perform(call, channel)
        if call.op != "send":
            files.meet(channel)
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(list(call.outputs))
        return _WORK_FROM_FUTURE.get()(future).boxed()

    def sleep(seconds: float) -> None:
        real_sleep(seconds)
        files.catch_up()

    def get_backend(proceed: Callable[..., object], group: object = None) -> object:
        caller, _ = stack.caller_of_intercepted()
        if stack.is_in(caller, "torch.distributed.pipelining"):
            return "gloo"  # It would not exchange shapes on the fake backend.
        if not stack.is_in(caller, "torch", "pgcollection"):
            run.reads.add(current_site())  # "fake" is a made-up value too.
        return proceed(group)

    class AnyStore:
        def __new__(cls, *args: object, **kwargs: object) -> Any:
            return store

    def init_process_group(init: Any, backend: str | None = None, *_: Any, **__: Any) -> None:
        """Torch gets the fake backend, and the recorder the one that was asked for."""
        with CREATE_GROUP.replace(partial(_create_on, backend or "undefined", CREATE_GROUP.get())):
            init("fake", store=store, rank=run.rank, world_size=world_size)

    store = ReplayedStore(run, others, files.catch_up)
    with (
        _FEATURE.applied(),
        CREATE_GROUP.replace(partial(_create_on, "fake", CREATE_GROUP.get())),
        _INIT.intercept(init_process_group),  # DeviceMesh imported it by name.
        _GET_BACKEND.intercept(get_backend),
        _SLEEP.replace(sleep),
        recording(disk.scratch, _TRACE_BYTES, perform),
        taint.tracking(values.on_read),
        ExitStack() as entered,
    ):
        entered.callback(files.note_changes)
        for target in _STORES:
            entered.enter_context(target.replace(AnyStore))
        yield


def _create_on(backend: str, create: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    return create(*args[:3], dist.Backend(backend), *args[4:], **kwargs | {"backend_options": None})


@_FEATURE.intercepts("torch.distributed:monitored_barrier")
def _monitored_barrier(proceed: object, group: Any = None, *args: object, **kwargs: object) -> None:
    dist.barrier(group)  # The real one refuses any backend but Gloo.


_FEATURE.replaces("os:rename", rename)
_FEATURE.replaces("os:replace", rename)
# Every call is done when it returns, but torch's finished Work refuses these two.
_FEATURE.replaces("torch.distributed:Work.wait", lambda work, timeout=None: True)
_FEATURE.replaces("torch.distributed:Work.is_completed", lambda work: True)

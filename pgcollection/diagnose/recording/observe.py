"""Tell an observer of every call that reaches a process group.

`kernels` sees the operators. Waits, and the creation and end of groups, are no operators, so they
are wrapped here.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist

from pgcollection.compat.patches import Feature, replace_attribute
from pgcollection.diagnose.recording.kernels import Batches, kernels, newest, uncompiled
from pgcollection.diagnose.recording.live_calls import GroupFacts, LiveCall, Observer, StandIn

_FEATURE = Feature("record")
_CREATE_GROUP = _FEATURE.needs("torch.distributed.distributed_c10d:_new_process_group_helper")
_DESTROY_GROUP = _FEATURE.needs("torch.distributed:destroy_process_group")
_START_BATCH = _FEATURE.needs("torch.distributed:ProcessGroup._start_coalescing")
_END_BATCH = _FEATURE.needs("torch.distributed:ProcessGroup._end_coalescing")
_SPLIT = _FEATURE.needs("torch.distributed:ProcessGroup.split_group", releases=">=2.9")

_Wrappers = Iterator[tuple[object, str, Callable[..., object]]]


@contextmanager
def observe(observer: Observer, stand_in: StandIn | None = None) -> Iterator[None]:
    _FEATURE.check()
    with ExitStack() as undo:
        batches: Batches = {}
        undo.enter_context(kernels(observer, stand_in, batches))
        wrappers = [*_waits(observer), *_batches(observer, batches), *_creations(observer)]
        for owner, name, wrapper in wrappers:
            undo.enter_context(replace_attribute(owner, name, uncompiled(wrapper)))
        undo.enter_context(_DESTROY_GROUP.intercept(partial(_destroy_process_group, observer)))
        yield


def _waits(observer: Observer) -> _Wrappers:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(work: dist.Work, *args: object, **kwargs: object) -> object:
            if getattr(newest, "work", None) is work:
                newest.work = None
            observer.waiting(work)
            return original(work, *args, **kwargs)

        return wait

    kinds: list[Any] = [dist.Work, *dist.Work.__subclasses__()]
    for kind in kinds:
        if "wait" in vars(kind) and kind.__module__.startswith("torch."):
            yield kind, "wait", wrap(kind.wait)


def _batches(observer: Observer, batches: Batches) -> _Wrappers:
    """Calls that NCCL coalesces have no work of their own: one at the end stands for them all."""
    start, end = _START_BATCH.get(), _END_BATCH.get()

    def start_coalescing(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        start(group, *args, **kwargs)
        batches[group] = []

    def end_coalescing(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        tokens = batches.pop(group, [])
        work = end(group, *args, **kwargs)
        if work is not None:
            observer.started(work, tokens)
        return work

    yield *_START_BATCH.locate(), start_coalescing
    yield *_END_BATCH.locate(), end_coalescing


def _creations(observer: Observer) -> _Wrappers:
    create = _CREATE_GROUP.get()
    split: Any = _SPLIT.get() if _SPLIT.exists() else None

    def new_process_group_helper(
        size: int, rank: int, ranks: list[int], backend: str, store: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if ranks:
            name = args[0] if args else kwargs["group_name"]
            description = kwargs.get("group_desc") or "undefined"
            observer.creating(GroupFacts(name, ranks, description, str(backend)))
        else:
            # Under the prefix that the job's own store will have once it is initialised.
            observer.joining(rank, size, str(backend), dist.PrefixStore("0/", store))
        return create(size, rank, ranks, backend, store, *args, **kwargs)

    def split_group(parent: dist.ProcessGroup, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        observer.calling(LiveCall("split_group", parent))
        if parent.rank() in ranks and "group_name" in kwargs:
            members = [dist.get_global_rank(parent, rank) for rank in ranks]
            description = kwargs.get("group_desc") or "undefined"
            backend = str(dist.get_backend(parent))
            observer.creating(GroupFacts(kwargs["group_name"], members, description, backend, True))
        return split(parent, ranks, *args, **kwargs)

    yield *_CREATE_GROUP.locate(), new_process_group_helper
    if split is not None:
        yield *_SPLIT.locate(), split_group


def _destroy_process_group(
    observer: Observer, proceed: Callable[..., None], group: dist.ProcessGroup | None = None
) -> None:
    observer.destroying(whole_job=group is None or group is dist.group.WORLD)
    proceed(group)

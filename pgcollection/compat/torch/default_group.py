"""Let code that knows only the whole job run on a part of it."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch.distributed as dist

from pgcollection.compat.patches import Feature

_C10D = "torch.distributed.distributed_c10d"
_FEATURE = Feature("as_whole_job")
_DEFAULT_GROUP = _FEATURE.needs(f"{_C10D}:_world.default_pg")
_GROUP_RANKS = _FEATURE.needs(f"{_C10D}:_world.pg_group_ranks")
_DESTROY = _FEATURE.needs(f"{_C10D}:destroy_process_group")


@contextlib.contextmanager
def as_default_group(part: dist.ProcessGroup) -> Iterator[None]:
    """Show this process a job that consists of ``part``, whose ranks count from 0.

    The groups that lie within it are renumbered to match, so they go on working.
    """
    whole_job, live_tables = _DEFAULT_GROUP.get(), _GROUP_RANKS.get()
    tables = dict(live_tables)
    new_ranks, renumbered = tables[part], {}
    for group, table in tables.items():
        if table.keys() <= new_ranks.keys():
            renumbered[group] = {new_ranks[rank]: table[rank] for rank in table}
    lock = threading.RLock()

    def restore() -> None:
        with lock:
            if _DEFAULT_GROUP.get() is part:
                live_tables.update({group: tables[group] for group in tables.keys() & live_tables})
                _DEFAULT_GROUP.set(whole_job)

    def destroy(proceed: Callable[..., None], group: dist.ProcessGroup | None = None) -> None:
        """An in-process restart ends the job from another thread, and it must stay ended."""
        with lock:
            if group is None:
                restore()
            proceed(group)

    with _DESTROY.intercept(destroy):
        try:
            with lock:
                if _DEFAULT_GROUP.get() is whole_job:
                    _DEFAULT_GROUP.set(part)
                    live_tables.update(renumbered)
            yield
        finally:
            restore()

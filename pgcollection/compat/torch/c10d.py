"""What creating groups quickly needs to know about ``torch.distributed``."""

from __future__ import annotations

import contextlib
import inspect
import os
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from pgcollection.grid.options import Settings

# A non-member's call takes no part in making a group on these. It does on MPI.
_MEMBERS_ONLY_BACKENDS = {"nccl", "gloo", "ucc", "fake", "undefined"}


def _default_group() -> Any:
    return distributed_c10d._get_default_group()


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def serve_store(listener: socket.socket) -> dist.TCPStore:
    """Host a store on a socket that is bound already, and take that socket over."""
    host, port = listener.getsockname()[:2]  # IPv6 adds two fields
    options: Any = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    try:
        return dist.TCPStore(host, port, is_master=True, **options)
    except NotImplementedError:  # Before torch 2.8, only the older server takes a socket.
        return dist.TCPStore(host, port, is_master=True, use_libuv=False, **options)


def job_timeout() -> timedelta:
    """The ``timeout`` of ``init_process_group``, which a store that was passed in does not have."""
    world = _default_group()
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):  # MPI and fake have none.
        timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
        return timeout
    return dist.default_pg_timeout


def _default_backends() -> set[str]:
    return {part.rpartition(":")[2] for part in str(dist.get_backend()).split(",")}


def is_fake() -> bool:
    return _default_backends() == {"fake"}


def registered(group: object) -> dist.ProcessGroup | None:
    """The live group that torch knows ``group`` by: itself, or the one that it forwards to.

    Frameworks that destroy and remake groups hand out a subclass that holds the real one.
    """
    if not isinstance(group, dist.ProcessGroup):
        return None
    known = distributed_c10d._world.pg_map
    for candidate in (group, *getattr(group, "__dict__", {}).values()):
        if isinstance(candidate, dist.ProcessGroup) and candidate in known:
            return candidate
    return None


def is_alive(group: object) -> bool:
    """Whether ``group`` is a process group that has not been destroyed."""
    return registered(group) is not None


def ranks_of(group: dist.ProcessGroup) -> list[int]:
    """The global ranks of a live group, or of the one that it forwards to."""
    return dist.get_process_group_ranks(registered(group) or group)


def is_nccl(group: dist.ProcessGroup) -> bool:
    return "nccl" in dist.get_backend_config(registered(group)) and torch.cuda.is_available()


def new_group_is_wrapped() -> bool:
    """Whether someone has put a function of their own in place of torch's, to see every call."""
    home = getattr(dist.new_group, "__globals__", {}).get("__name__", "")
    return not home.startswith("torch.")


def uses_torchcomms() -> bool:
    return bool(getattr(distributed_c10d, "_use_torchcomms_enabled", bool)())


def barrier_after_each_group() -> bool:
    return int(os.environ.get("TORCH_DIST_INIT_BARRIER", "0")) == 1


def can_skip_calls() -> bool:
    """Whether a non-member's ``new_group`` call does nothing but advance torch's counter."""
    return (
        not barrier_after_each_group()
        and not new_group_is_wrapped()
        and not uses_torchcomms()
        and _default_backends() <= _MEMBERS_ONLY_BACKENDS
        and not hasattr(_default_group(), "new_group")  # torch would hand it every call.
        and names_follow_counter()
    )


def names_follow_counter() -> bool:
    """Try the assumption: ``new_group`` names a group by a counter that can be set."""
    count = dist.get_pg_count()
    try:
        used = inspect.unwrap(distributed_c10d._new_group_with_tag).__code__.co_names
        set_group_count(count + 7)
        name = distributed_c10d._process_group_name([0], use_hashed_name=False)
        followed = name == str(count + 7) and dist.get_pg_count() == count + 8
    except (AttributeError, TypeError):
        return False
    finally:
        with contextlib.suppress(AttributeError):
            set_group_count(count)
    return followed and "_process_group_name" in used


def set_group_count(count: int) -> None:
    distributed_c10d._world.group_count = count


def can_split(backend: str | None) -> bool:
    """Whether groups of this backend can be split off the job's own NCCL communicator."""
    world = _default_group()
    return (
        world.bound_device_id is not None
        and backend in (None, str(dist.get_backend()))
        and is_nccl(world)
        and not uses_torchcomms()
    )


def tell_world_its_ranks() -> None:
    """torch leaves them out of an NCCL world that is not the process's first. A split crashes."""
    world = _default_group()
    if is_nccl(world):
        options = world._get_backend(torch.device("cuda")).options
        options.global_ranks_in_group = list(range(world.size()))


@contextlib.contextmanager
def counted_split_name() -> Iterator[None]:
    """Have ``split_group`` name its group by the counter, as ``new_group`` does.

    Up to torch 2.13 it hashes the number of groups that the process holds, so members that hold
    different numbers disagree on the name, and a rebuilt grid meets its predecessor's store keys.
    """
    c10d: Any = distributed_c10d
    original = c10d._process_group_name
    c10d._process_group_name = lambda ranks, use_hashed_name: original(ranks, False)
    try:
        yield
    finally:
        c10d._process_group_name = original


@contextlib.contextmanager
def device_unbound() -> Iterator[None]:
    """Make groups as if no device were bound: with no communicator, and no job-wide split.

    With a device bound, non-members enter an NCCL split even for a Gloo group, whose members do
    not. A Gloo group over part of the job would hang.
    """
    world = _default_group()
    device = world.bound_device_id
    if device is None or uses_torchcomms():
        yield
        return
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = device


def bind_like_world(group: dist.ProcessGroup) -> None:
    """Tell a group that was made unbound its device, which ``barrier`` would otherwise guess."""
    if (real := registered(group)) is not None and is_nccl(real):
        real.bound_device_id = _default_group().bound_device_id


def set_gloo_timeout(group: Any, timeout: timedelta) -> None:
    """Split off a job on "cpu:gloo,cuda:nccl", a group's Gloo half gets torch's default timeout."""
    if "cpu:gloo" in dist.get_backend_config(group):
        group._get_backend(torch.device("cpu"))._set_default_timeout(timeout)


def forget_meshes() -> None:
    """DTensor caches by mesh, and would give a rebuilt mesh's tensors the old one's groups."""
    if tensor := sys.modules.get("torch.distributed.tensor"):
        cache = tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding
        (cache if hasattr(cache, "cache_clear") else cache.cache).cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", bool)()  # From torch 2.10.


def nccl_options(settings: Settings) -> Any:
    """A new options object each time, for torch writes into the one that it is given."""
    nccl = getattr(dist, "ProcessGroupNCCL", None)
    if nccl is None:
        return None
    values = dict(settings)
    options = nccl.Options(is_high_priority_stream=values.pop("is_high_priority_stream", False))
    for key, value in values.items():
        setattr(options.config, key, value)
    return options

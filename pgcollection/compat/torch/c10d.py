"""What creating groups quickly needs to know about ``torch.distributed``."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pgcollection.compat.patches import Feature, MissingName
from pgcollection.grid.options import Settings

# A non-member's call takes no part in making a group on these. It does on MPI.
_MEMBERS_ONLY_BACKENDS = {"nccl", "gloo", "ucc", "fake", "undefined"}

_C10D = "torch.distributed.distributed_c10d"
GROUPS = Feature("Building and checking groups")
_DEFAULT_STORE = GROUPS.needs(f"{_C10D}:_get_default_store")
_LIVE_GROUPS = GROUPS.needs(f"{_C10D}:_world.pg_map")
_BACKEND = GROUPS.needs(f"{_C10D}:ProcessGroup._get_backend")
_USES_TORCHCOMMS = GROUPS.needs(f"{_C10D}:_use_torchcomms_enabled", releases=">=2.13")

# Without these, every rank makes every call, as stock Megatron does.
_SKIPPING = Feature("Skipping the new_group calls of other ranks")
_GROUP_COUNT = _SKIPPING.needs(f"{_C10D}:_world.group_count")
_GROUP_NAME = _SKIPPING.needs(f"{_C10D}:_process_group_name")
_NEW_GROUP = _SKIPPING.needs(f"{_C10D}:_new_group_with_tag")
_NEW_BACKENDS = _SKIPPING.needs(f"{_C10D}:_new_process_group_helper")

_TIMEOUTS = Feature("Reading and setting the timeout of a group")
_DEVICE_TYPES = _TIMEOUTS.needs(f"{_C10D}:ProcessGroup._device_types")
_TIMEOUT = _TIMEOUTS.needs(f"{_C10D}:ProcessGroupGloo._Options._timeout")
_SET_TIMEOUT = _TIMEOUTS.needs(f"{_C10D}:set_timeout", f"{_C10D}:_set_pg_timeout")

_MESHES = Feature("DTensors on a grid that is built again")
_SHARDING_CACHE = _MESHES.needs(
    "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding"
)
_CLEAR_NATIVE_CACHE = _MESHES.needs(
    "torch._C:_clear_DTensor_sharding_propagator_cache", releases=">=2.10"
)


def default_store() -> dist.Store:
    store: dist.Store = _DEFAULT_STORE.get()()
    return store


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
    world: Any = dist.group.WORLD
    with contextlib.suppress(MissingName, AttributeError, IndexError, RuntimeError):  # MPI, fake.
        backend = _BACKEND.of(world)(_DEVICE_TYPES.of(world)[0])
        timeout: timedelta = _TIMEOUT.of(backend.options)
        return timeout
    return dist.default_pg_timeout


def set_timeout(group: dist.ProcessGroup | None, timeout: timedelta) -> None:
    _SET_TIMEOUT.get()(timeout, group)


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
    known = _LIVE_GROUPS.get()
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
    return _USES_TORCHCOMMS.exists() and bool(_USES_TORCHCOMMS.get()())


def barrier_after_each_group() -> bool:
    return int(os.environ.get("TORCH_DIST_INIT_BARRIER", "0")) == 1


def can_skip_calls() -> bool:
    """Whether a non-member's ``new_group`` call does nothing but advance torch's counter."""
    return (
        not barrier_after_each_group()
        and not new_group_is_wrapped()
        and not uses_torchcomms()
        and _default_backends() <= _MEMBERS_ONLY_BACKENDS
        and names_follow_counter()
    )


def names_follow_counter() -> bool:
    """Whether ``new_group`` names a group by a counter that can be set."""
    if uses_torchcomms() or hasattr(dist.group.WORLD, "new_group"):  # Those get every call.
        return False
    try:
        return _probe_names(_NEW_GROUP.get(), _GROUP_NAME.get())
    except MissingName:
        return False


class _Named(Exception):
    """Carries the arguments with which torch was about to make a group."""


@functools.cache
def _probe_names(new_group: Callable[..., object], name_group: object) -> bool:
    """Set the counter, and stop ``new_group`` just before it makes anything."""

    def stop(*args: object, **kwargs: object) -> None:
        raise _Named(*args, *kwargs.values())

    count = dist.get_pg_count()
    try:
        set_group_count(count + 7)
        with _NEW_BACKENDS.replace(stop):
            new_group([dist.get_rank()])
    except _Named as named:
        return str(count + 7) in named.args and dist.get_pg_count() == count + 8
    except (AttributeError, TypeError):
        pass
    finally:
        set_group_count(count)
    return False


def set_group_count(count: int) -> None:
    # An in-process restart may have ended the job. The next one must count from 0 on every rank.
    if dist.is_initialized():
        _GROUP_COUNT.set(count)


def can_split(backend: str | None) -> bool:
    """Whether groups of this backend can be split off the job's own NCCL communicator."""
    world: Any = dist.group.WORLD
    # Before groups had a method for it, torch could split only a world that is NCCL alone.
    is_splittable = _default_backends() == {"nccl"} or hasattr(world, "split_group")
    return (
        world.bound_device_id is not None
        and backend in (None, str(dist.get_backend()))
        and is_nccl(world)
        and is_splittable
        and not uses_torchcomms()
    )


def tell_world_its_ranks() -> None:
    """torch leaves them out of an NCCL world that is not the process's first. A split crashes."""
    world: Any = dist.group.WORLD
    if is_nccl(world):
        options = _BACKEND.of(world)(torch.device("cuda")).options
        options.global_ranks_in_group = list(range(world.size()))


def counted_split_name() -> contextlib.AbstractContextManager[object]:
    """Have ``split_group`` name its group by the counter, as ``new_group`` does.

    Up to torch 2.13 it hashes the number of groups that the process holds, so members that hold
    different numbers disagree on the name, and a rebuilt grid meets its predecessor's store keys.
    """
    original = _GROUP_NAME.get()
    return _GROUP_NAME.replace(lambda ranks, use_hashed_name: original(ranks, False))


@contextlib.contextmanager
def device_unbound() -> Iterator[None]:
    """Make groups as if no device were bound: with no communicator, and no job-wide split.

    With a device bound, non-members enter an NCCL split even for a Gloo group, whose members do
    not. A Gloo group over part of the job would hang.
    """
    world: Any = dist.group.WORLD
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
        real.bound_device_id = getattr(dist.group.WORLD, "bound_device_id", None)


def forget_meshes() -> None:
    """DTensor caches by mesh, and would give a rebuilt mesh's tensors the old one's groups."""
    if _SHARDING_CACHE.is_imported():
        cache = _SHARDING_CACHE.get()
        (cache if hasattr(cache, "cache_clear") else cache.cache).cache_clear()
        if _CLEAR_NATIVE_CACHE.exists():
            _CLEAR_NATIVE_CACHE.get()()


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

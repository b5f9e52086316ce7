"""Let an ordinary torchrun script play one rank on the fake backend."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch.distributed as dist

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature

_FEATURE = Feature("preflight")
_FAKE_BACKEND = _FEATURE.needs("torch.testing._internal.distributed.fake_pg:FakeStore")
_CREATE_GROUP = _FEATURE.needs("torch.distributed.distributed_c10d:_new_process_group_helper")
_INIT = _FEATURE.needs("torch.distributed:init_process_group")
_MONITORED_BARRIER = _FEATURE.needs("torch.distributed:monitored_barrier")
_GET_BACKEND = _FEATURE.needs("torch.distributed:get_backend")
_WAIT = _FEATURE.needs("torch.distributed:Work.wait")
_IS_COMPLETED = _FEATURE.needs("torch.distributed:Work.is_completed")
_STORES = [
    _FEATURE.needs(f"{module}:{name}")
    for module in ("torch.distributed", "torch.distributed.rendezvous")
    for name in ("TCPStore", "FileStore")
]
_STORE_METHODS = ("set", "get", "add", "compare_set", "wait", "check", "delete_key", "num_keys")


def import_ahead() -> None:
    """Import what each rank would, so that forks of this process need not."""
    _FAKE_BACKEND.locate()  # Its module registers it.
    importlib.import_module("torch._dynamo")  # Dispatch modes and optimizers load it when used.
    for name in ("core", "core.models.gpt.gpt_layer_specs", "core.optimizer"):
        with suppress(ImportError):  # If the script needs it, the script will say so.
            importlib.import_module(f"megatron.{name}")


def megatron_on_path() -> tuple[str, str] | None:
    """The Megatron that was imported ahead and the one now first on `sys.path`, if they differ."""
    imported = getattr(sys.modules.get("megatron.core"), "__file__", None)
    for folder in sys.path if imported else ():
        if os.path.isfile(found := os.path.join(folder, "megatron", "core", "__init__.py")):
            return None if os.path.samefile(found, imported or "") else (imported or "", found)
    return None


@contextmanager
def on_fake_backend(rank: int, world_size: int, store: object) -> Iterator[None]:
    """Every group is fake, whichever backend, store or device the script asks for.

    `store` has the methods of a `Store`, and serves each one that the script makes or is given.
    A recorder entered later still sees the backend that was asked for.
    """
    create, wait, real_get_backend = _CREATE_GROUP.get(), _WAIT.get(), _GET_BACKEND.get()
    store_class = _store_class(store)

    def init_process_group(
        init: Callable[..., None], backend: str | None = None, *args: object, **kwargs: object
    ) -> None:
        with _CREATE_GROUP.replace(_with_backend(_CREATE_GROUP.get(), backend or "undefined")):
            init("fake", store=store_class(), rank=rank, world_size=world_size)

    def create_group(*args: object, **kwargs: object) -> object:
        return _with_backend(create, "fake")(*args, **kwargs | {"backend_options": None})

    def monitored_barrier(
        _: object, group: dist.ProcessGroup | None = None, *args: object, **kwargs: object
    ) -> None:
        dist.barrier(group)  # The real one refuses any backend but Gloo.

    def get_backend(group: dist.ProcessGroup | None = None) -> object:
        # Pipelining refuses to exchange shapes on the fake backend, but here they do arrive.
        caller, _ = stack.first_caller(lambda frame: stack.is_in(frame, __name__))
        is_pipelining = stack.is_in(caller, "torch.distributed.pipelining")
        return "gloo" if is_pipelining else real_get_backend(group)

    with ExitStack() as patches:
        for patch in (
            _GET_BACKEND.replace(get_backend),
            _CREATE_GROUP.replace(create_group),
            _INIT.intercept(init_process_group),  # DeviceMesh imported it by name.
            _MONITORED_BARRIER.intercept(monitored_barrier),
            *(target.replace(store_class) for target in _STORES),
            # Every call is done when it returns, but torch's finished Work refuses these two.
            _WAIT.replace(lambda work, timeout=None: wait(work)),
            _IS_COMPLETED.replace(lambda work: True),
        ):
            patches.enter_context(patch)
        yield


def _store_class(served_by: object) -> type[dist.Store]:
    """A `Store` that opens no socket, whatever arguments it is made with."""
    instances = []  # Torch's C++ does not keep their Python halves alive.

    class ServedStore(dist.Store):
        host, port = "127.0.0.1", 29500

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__()
            instances.append(self)

        def clone(self) -> "ServedStore":
            return self

    for name in _STORE_METHODS:
        setattr(ServedStore, name, _forwarding(getattr(served_by, name)))
    return ServedStore


def _forwarding(method: Callable[..., object]) -> Callable[..., object]:
    return lambda _, *args, **kwargs: method(*args, **kwargs)


def _with_backend(helper: Callable[..., object], backend: str) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        return helper(*args[:3], dist.Backend(backend), *args[4:], **kwargs)

    return call

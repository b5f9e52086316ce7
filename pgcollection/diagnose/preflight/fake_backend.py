"""Let an ordinary torchrun script play one rank on the fake backend."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from unittest.mock import patch

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pgcollection.compat.intercept import intercept

_STORE_METHODS = ("set", "get", "add", "compare_set", "wait", "check", "delete_key", "num_keys")


def import_ahead() -> None:
    """Import what each rank would, so that forks of this process need not."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # Registers it.
    importlib.import_module("torch._dynamo")  # Dispatch modes and optimizers load it when used.


def import_megatron_ahead() -> None:
    for name in ("", ".models.gpt", ".models.gpt.gpt_layer_specs", ".optimizer"):
        with suppress(ImportError):  # If the script needs it, the script will say so.
            importlib.import_module(f"megatron.core{name}")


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
    create = c10d._new_process_group_helper
    store_class, wait = _store_class(store), dist.Work.wait
    rendezvous = importlib.import_module("torch.distributed.rendezvous")

    def init_process_group(
        init: Callable[..., None], backend: str | None = None, *args: object, **kwargs: object
    ) -> None:
        as_asked = _with_backend(c10d._new_process_group_helper, backend or "undefined")
        with patch.object(c10d, "_new_process_group_helper", as_asked):
            init("fake", store=store_class(), rank=rank, world_size=world_size)

    def new_process_group_helper(*args: object, **kwargs: object) -> object:
        return _with_backend(create, "fake")(*args, **kwargs | {"backend_options": None})

    def monitored_barrier(
        _: object, group: dist.ProcessGroup | None = None, *args: object, **kwargs: object
    ) -> None:
        dist.barrier(group)  # The real one refuses any backend but Gloo.

    def get_backend(group: dist.ProcessGroup | None = None) -> str:
        # Pipelining refuses to exchange shapes on the fake backend, but here they do arrive.
        if (
            sys._getframe(1)
            .f_globals.get("__name__", "")
            .startswith("torch.distributed.pipelining")
        ):
            return "gloo"
        return c10d.get_backend(group)

    with (
        patch.object(dist, "get_backend", get_backend),
        patch.object(c10d, "_new_process_group_helper", new_process_group_helper),
        intercept(c10d.init_process_group, init_process_group),  # DeviceMesh imported it by name.
        intercept(c10d.monitored_barrier, monitored_barrier),
        patch.multiple(dist, TCPStore=store_class, FileStore=store_class),
        patch.multiple(rendezvous, TCPStore=store_class, FileStore=store_class),
        # Every call is done when it returns, but torch's finished Work refuses these two.
        patch.object(dist.Work, "wait", lambda work, timeout=None: wait(work)),
        patch.object(dist.Work, "is_completed", lambda work: True),
    ):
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

"""The one way to replace another project's function, or to use one of its private names.

A feature declares what it needs and what it patches. Declaring imports nothing:

    _FEATURE = Feature("megatron_on_cpu")
    _GROUPS = _FEATURE.needs("torch.distributed.distributed_c10d:_world.pg_map")

    @_FEATURE.intercepts("torch.distributed:barrier")
    def _barrier(proceed, *args, **kwargs): ...

    with _FEATURE.applied():
        ...

A name that is gone raises `MissingName` where it is used, so it costs that feature alone. One test
looks up everything in `DECLARED`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import posixpath
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType, ModuleType
from typing import Any

from pgcollection.compat.imports import when_imported
from pgcollection.compat.intercept import Handler as Handler
from pgcollection.compat.intercept import copy_function as copy_function
from pgcollection.compat.intercept import intercept_function as intercept_function
from pgcollection.grid.errors import GridError

#: The targets of every module that has been imported.
DECLARED: list[Target] = []


class MissingName(GridError):
    """The installed release of another project lacks a name that a feature needs."""


class Feature:
    def __init__(self, name: str) -> None:
        """``name`` is as a user knows it, such as ``"use_process_groups"``."""
        self.name = name
        #: How many blocks of `applied` are open.
        self.users = 0
        self._patches: list[tuple[Target, _Patch]] = []
        self._undo = contextlib.ExitStack()
        self._lock = threading.RLock()

    def needs(self, *paths: str, releases: str = "") -> Target:
        """Declare a name.

        Args:
            *paths: ``"module:name"`` or ``"module:Class.name"``. Give several for a name that has
                moved: the first that exists counts. The name may be an instance's attribute.
            releases: Where only some releases have it, those, such as ``">=0.18"``. This tells the
                test what to expect. The feature itself asks `Target.exists`.
        """
        target = Target(self.name, paths, releases)
        DECLARED.append(target)
        return target

    def patches(self, *paths: str, releases: str = "") -> Callable[[_Patch], _Patch]:
        """Declare a patch: a function of the name's `Target`, whose result undoes it at exit."""

        def declare(patch: _Patch) -> _Patch:
            self._patches.append((self.needs(*paths, releases=releases), patch))
            return patch

        return declare

    def intercepts(self, *paths: str, releases: str = "") -> Callable[[Handler], Handler]:
        """Declare a patch that sends a function's calls through the decorated handler."""

        def declare(handler: Handler) -> Handler:
            self.patches(*paths, releases=releases)(lambda target: target.intercept(handler))
            return handler

        return declare

    def replaces(self, path: str, value: object, releases: str = "") -> None:
        """Declare a patch that binds the name to ``value``."""
        self.patches(path, releases=releases)(lambda target: target.replace(value))

    def check(self) -> None:
        """Raise, before the feature has changed anything, if a name of every release is gone."""
        for target in DECLARED:
            if target.feature == self.name and not target.releases:
                target.locate()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Keep the patches in place until the last such block has ended, in whatever order.

        Each waits for the program to import its module, since frameworks prepare some of those
        imports. One whose name is gone is left out, with a warning.
        """
        try:
            with self._lock:
                self.users += 1
                if self.users == 1:
                    for target, patch in self._patches:
                        start = functools.partial(self._start, target, patch)
                        self._undo.enter_context(when_imported(target.module, start))
            yield
        finally:
            with self._lock:
                self.users -= 1
                if not self.users:
                    self._undo.close()

    def _start(self, target: Target, patch: _Patch) -> None:
        try:
            target.locate()
            self._undo.enter_context(patch(target))
        except MissingName as error:
            if not target.releases:
                warnings.warn(f"{error} That part is not patched.", stacklevel=1)


@dataclasses.dataclass(frozen=True)
class Target:
    feature: str
    paths: tuple[str, ...]
    releases: str

    @property
    def module(self) -> str:
        """Its module, or for a name that has moved, the package that has all of its homes."""
        homes = [_module_of(path).replace(".", "/") for path in self.paths]
        return posixpath.commonpath(homes).replace("/", ".")

    def exists(self) -> bool:
        return any(_find(path) for path in self.paths)

    def is_imported(self) -> bool:
        """Whether it exists in a module that the program has imported already."""
        return any(_module_of(path) in sys.modules and _find(path) for path in self.paths)

    def locate(self) -> tuple[Any, str]:
        """The module or class that has it, and its name there."""
        for path in self.paths:
            if found := _find(path):
                return found
        raise self._missing()

    def get(self) -> Any:
        owner, name = self.locate()
        # Not getattr for a module, which the guard would take for a read of the global grid.
        if isinstance(owner, ModuleType) and name in vars(owner):
            return vars(owner)[name]
        return getattr(owner, name)

    def runs_in(self, frame: FrameType) -> bool:
        """Whether the frame is a call of this function."""
        return self.is_imported() and frame.f_code is inspect.unwrap(self.get()).__code__

    def set(self, value: object) -> None:
        setattr(*self.locate(), value)

    def of(self, instance: object) -> Any:
        """This attribute, or this bound method, of an instance."""
        for path in self.paths:
            with contextlib.suppress(AttributeError):
                return getattr(instance, path.replace(":", ".").rpartition(".")[2])
        raise self._missing()

    def intercept(self, handler: Handler) -> AbstractContextManager[None]:
        """Send a Python function's calls through ``handler``, by whatever name they reach it.

        Interceptions stack, and may end in any order. Each call is a graph break to torch.compile.
        """
        return intercept_function(self.get(), handler)

    def replace(self, value: object) -> AbstractContextManager[object]:
        """Bind the name to ``value``, for what is no Python function. Earlier imports miss it."""
        return replace_attribute(*self.locate(), value)

    def _missing(self) -> MissingName:
        project = _module_of(self.paths[0]).partition(".")[0]
        names = " or ".join(path.replace(":", ".") for path in self.paths)
        return MissingName(
            f"{self.feature} needs {names}, which the installed {project} lacks. Upgrade "
            f"pgcollection, or install a release of {project} that has it."
        )


_Patch = Callable[[Target], AbstractContextManager[object]]


def replace_attribute(owner: object, name: str, value: object) -> AbstractContextManager[object]:
    """`Target.replace`, on an object that was reached from a declared name. It may add a name."""
    from unittest.mock import patch  # Only now, for it imports asyncio.

    return patch.object(owner, name, value, create=True)


def _module_of(path: str) -> str:
    return path.partition(":")[0]


def _find(path: str) -> tuple[Any, str] | None:
    module, _, attributes = path.partition(":")
    *parents, name = attributes.split(".")
    owner: Any = sys.modules.get(module)
    if owner is None and _can_import(module):
        owner = sys.modules.get(module)
    for parent in parents:
        owner = getattr(owner, parent, None)
    if owner is not None and _has(owner, name):
        return owner, name
    return None


@functools.cache
def _can_import(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError:
        return False
    return True


def _has(owner: object, name: str) -> bool:
    if name in getattr(owner, "__dict__", ()) or hasattr(owner, name):
        return True
    # An instance's attribute is a field of its class, or is named by one of its methods.
    for cls in getattr(owner, "__mro__", ()):
        methods = [inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each)]
        named = [method.__code__.co_names for method in methods if inspect.isfunction(method)]
        if any(name in names for names in [inspect.get_annotations(cls), *named]):
            return True
    return False

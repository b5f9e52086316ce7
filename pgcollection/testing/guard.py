"""Prove that code takes its groups from a collection, not from ``parallel_state``."""

import difflib
import functools
import inspect
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar, cast

from pgcollection.accessors import ACCESSORS, STAGE_PREDICATES
from pgcollection.testing import remedies
from pgcollection.testing.omitted import trace_read
from pgcollection.testing.reads import FALLBACK, PRIVATE_GLOBALS, SHIM, observe_reads

F = TypeVar("F", bound=Callable[..., Any])

# In a set of allowed names, it stands for the reads that no argument to Megatron prevents.
_UNAVOIDABLE = "unavoidable"


class GlobalReadError(AssertionError):
    """The global grid was read where that is forbidden."""


class GlobalRead(NamedTuple):
    """One place that reads the global grid."""

    file: str
    line: int
    name: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.name} reads the global grid; {self.remedy}"


class Watch:
    """The reads of one block, but for those allowed.

    They are kept in a file, which forks share, so that the reads of ranks and workers count too.
    """

    def __init__(self, allowed: frozenset[str], *, forbids: bool) -> None:
        self.allowed = allowed
        self.forbids = forbids
        self.log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._logged: set[GlobalRead] = set()

    def add(self, read: GlobalRead) -> None:
        if read not in self._logged:
            self._logged.add(read)
            self.log.write(json.dumps(read).encode() + b"\n")

    def reads(self) -> list[GlobalRead]:
        """Each distinct read so far, in the order of their first occurrence."""
        log = self.log.fileno()
        lines = os.pread(log, os.fstat(log).st_size, 0).splitlines()
        return [GlobalRead(*json.loads(line)) for line in dict.fromkeys(lines)]


_watches: list[Watch] = []
_observation = ExitStack()
_lock = threading.RLock()


@contextmanager
def watching(allowed: frozenset[str] = frozenset(), *, forbids: bool) -> Iterator[Watch]:
    """Collect the reads of the block. Blocks may overlap in any order, as those of threads do."""
    watch = Watch(allowed, forbids=forbids)
    with watch.log:
        with _lock:
            if not _watches:
                _observation.enter_context(observe_reads(_on_read))
            _watches.append(watch)
        try:
            yield watch
        finally:
            with _lock:
                _watches.remove(watch)
                if not _watches:
                    _observation.close()


def _on_read(name: str, arguments: Mapping[str, object], reader: FrameType) -> None:
    __tracebackhide__ = True
    names, remedy = {name}, f"use {_replacement(name, arguments)}"
    if inside_megatron := trace_read(reader):
        remedy = remedies.for_megatrons_read(name, inside_megatron)
        if not inside_megatron.omitted:
            names.add(_UNAVOIDABLE)
    read = GlobalRead(reader.f_code.co_filename, reader.f_lineno, name, remedy)
    with _lock:
        concerned = [watch for watch in _watches if watch.allowed.isdisjoint(names)]
        for watch in concerned:
            watch.add(read)
    if any(watch.forbids for watch in concerned):
        raise GlobalReadError(str(read))


def _replacement(name: str, arguments: Mapping[str, Any]) -> str:
    if name in ACCESSORS:
        return remedies.for_accessor(name, arguments)
    if name in PRIVATE_GLOBALS:
        return remedies.for_field(PRIVATE_GLOBALS[name])
    fields = arguments.get("required_pgs") or arguments.get("names")
    return "a pg_collection from the caller" + (f", with {', '.join(fields)}" if fields else "")


@contextmanager
def _forbidding(allowed: frozenset[str]) -> Iterator[None]:
    __tracebackhide__ = True
    with watching(allowed, forbids=True) as watch:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if unmentioned := [read for read in watch.reads() if str(read) not in str(error)]:
                error.add_note(_swallowed(unmentioned))
            raise
        except BaseException as error:  # pytest.skip and sys.exit(0) would pass for success.
            if reads := watch.reads():
                raise GlobalReadError(_swallowed(reads)) from error
            raise
        if reads := watch.reads():
            raise GlobalReadError(_swallowed(reads))


def _swallowed(reads: list[GlobalRead]) -> str:
    heading = "These reads were refused, but the error was caught or was in another thread or rank:"
    return "\n  ".join([heading, *map(str, reads)])


class Guard:
    """What `forbid_global_process_groups` returns: a reusable context manager and decorator."""

    def __init__(self, allowed: frozenset[str]) -> None:
        self.allowed = allowed
        self._entries: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        entry = _forbidding(self.allowed)
        entry.__enter__()
        self._entries.append(entry)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        __tracebackhide__ = True
        self._entries.pop().__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        runs_later = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if runs_later or inspect.isclass(function):
            raise TypeError(
                f"forbid_global_process_groups cannot decorate {function.__name__}, whose body "
                "runs after the call returns. Use a `with` block inside it or, on a test class, "
                "@pytest.mark.forbid_global_process_groups."
            )

        def guarded(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            with Guard(self.allowed):
                return function(*args, **kwargs)

        async def guarded_async(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            with Guard(self.allowed):
                return await function(*args, **kwargs)

        wrapper = guarded_async if inspect.iscoroutinefunction(function) else guarded
        return cast(F, functools.wraps(function)(wrapper))


def forbid_global_process_groups(
    *,
    allow: Iterable[str] = (),
    forbid_shim: bool = True,
    forbid_stage_predicates: bool = True,
    forbid_unavoidable: bool = True,
) -> Guard:
    """Make it an error to read the global grid. The guard does not communicate.

    If the code swallows that error, or it is raised in another thread or a forked rank, it is
    raised again at exit. Where guards nest, a read must be allowed by all of them.

    Args:
        allow: The names of ``parallel_state`` accessors that may be called.
        forbid_shim: Whether to forbid ``ProcessGroupCollection.use_mpu_process_groups`` and the
            fallback of ``resolve_process_groups``.
        forbid_stage_predicates: Whether to forbid ``is_pipeline_first_stage`` and its like.
        forbid_unavoidable: Whether to forbid the reads that Megatron makes although its caller
            passed every group that it takes.

    Returns:
        A context manager that also decorates a function or a coroutine.

    Raises:
        AssertionError: At a read, with the accessor, the file and line, and the remedy.
        ValueError: ``allow`` has a name that is not a read.

    Example:
        ```python
        from pgcollection.testing import build_test_pg_collection, forbid_global_process_groups
        from pgcollection import use_process_groups
        from tiny_gpt import Trainer

        groups = build_test_pg_collection(tp=2)
        with use_process_groups(groups), forbid_global_process_groups(forbid_unavoidable=False):
            Trainer(groups).step()
        ```
    """
    allowed = _known_names(allow)
    if not forbid_shim:
        allowed |= {SHIM, FALLBACK}
    if not forbid_stage_predicates:
        allowed |= STAGE_PREDICATES
    if not forbid_unavoidable:
        allowed |= {_UNAVOIDABLE}
    return Guard(allowed)


def _known_names(allow: Iterable[str]) -> frozenset[str]:
    if isinstance(allow, str):
        raise TypeError(f"allow takes a list of names: write allow=[{allow!r}]")
    known = [*ACCESSORS, *PRIVATE_GLOBALS, SHIM, FALLBACK]
    names = frozenset(allow)
    for name in names.difference(known):
        nearest = difflib.get_close_matches(str(getattr(name, "__name__", name)), known, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"allow: {name!r} is not the name of a read of the global grid.{hint}")
    return names

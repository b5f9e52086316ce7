"""Prove that code takes its groups from a collection, not from ``parallel_state``."""

import dataclasses
import functools
import inspect
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ContextDecorator, ExitStack
from types import FrameType
from typing import IO, Any, NamedTuple, TypeVar, cast

from pgcollection.accessors import ACCESSORS, STAGE_PREDICATES
from pgcollection.compat import stack
from pgcollection.grid.errors import suggest
from pgcollection.testing import reads, remedies

_Function = TypeVar("_Function", bound=Callable[..., Any])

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


#: The open blocks. Each has its reads in a file, which forks share, so that theirs count too.
_open: list[tuple["Guard", IO[bytes], set[GlobalRead]]] = []
_observation = ExitStack()
_lock = threading.RLock()


@dataclasses.dataclass(eq=False)
class Guard(ContextDecorator):
    """What `forbid_global_process_groups` returns. Its blocks may overlap in any order."""

    allowed: set[str]
    #: If given, the reads are added to it when a block ends, and nothing is raised.
    report: list[GlobalRead] | None = None

    def __enter__(self) -> None:
        with _lock:
            if not _open:
                _observation.enter_context(reads.observed(_on_read))
            _open.append((self, tempfile.TemporaryFile("a+b", buffering=0), set()))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        found = self._end_block()
        if self.report is not None:
            self.report += found
        elif isinstance(error, Exception | KeyboardInterrupt):
            if unmentioned := [read for read in found if str(read) not in str(error)]:
                error.add_note(_swallowed(unmentioned))
        elif found:  # Also for pytest.skip and sys.exit(0), which would pass for success.
            raise GlobalReadError(_swallowed(found)) from error

    def _end_block(self) -> list[GlobalRead]:
        with _lock:
            *_, block = (block for block in _open if block[0] is self)
            _open.remove(block)
            if not _open:
                _observation.close()
        with block[1] as log:
            lines = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).splitlines()
        return [GlobalRead(*json.loads(line)) for line in dict.fromkeys(lines)]

    def __call__(self, function: _Function) -> _Function:
        runs_later = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if runs_later or inspect.isclass(function):
            raise TypeError(
                f"forbid_global_process_groups cannot decorate {function.__name__}, whose body "
                "runs after the call returns. Use a `with` block inside it or, on a test class, "
                "@pytest.mark.forbid_global_process_groups."
            )
        if not inspect.iscoroutinefunction(function):
            return super().__call__(function)

        @functools.wraps(function)
        async def guarded(*args: object, **kwargs: object) -> object:
            with self:
                return await function(*args, **kwargs)

        return cast(_Function, guarded)


def _on_read(name: str, arguments: Mapping[str, Any], reader: FrameType) -> None:
    __tracebackhide__ = True
    remedy, is_avoidable = f"use {remedies.for_users_read(name, arguments)}", True
    if stack.is_in(reader, "megatron"):
        remedy, is_avoidable = remedies.for_megatrons_read(name, reader)
    names = {name} if is_avoidable else {name, _UNAVOIDABLE}
    read = GlobalRead(reader.f_code.co_filename, reader.f_lineno, name, remedy)
    is_forbidden = False
    with _lock:
        for guard, log, logged in _open:
            if guard.allowed.isdisjoint(names):
                is_forbidden |= guard.report is None
                if read not in logged:
                    logged.add(read)
                    log.write(json.dumps(read).encode() + b"\n")
    if is_forbidden:
        raise GlobalReadError(str(read))


def _swallowed(reads: list[GlobalRead]) -> str:
    heading = "These reads were refused, but the error was caught or was in another thread or rank:"
    return "\n  ".join([heading, *map(str, reads)])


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
    if isinstance(allow, str):
        raise TypeError(f"allow takes a list of names: write allow=[{allow!r}]")
    allowed = set(allow)
    known = [*ACCESSORS, *remedies.PRIVATE_GLOBALS, reads.SHIM, reads.FALLBACK]
    for name in allowed.difference(known):
        hint = suggest(getattr(name, "__name__", str(name)), known)
        raise ValueError(f"allow: {name!r} is not the name of a read of the global grid. {hint}")
    if not forbid_shim:
        allowed |= {reads.SHIM, reads.FALLBACK}
    if not forbid_stage_predicates:
        allowed |= STAGE_PREDICATES
    if not forbid_unavoidable:
        allowed.add(_UNAVOIDABLE)
    return Guard(allowed)

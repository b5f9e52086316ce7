"""The pytest plugin: its options, markers and fixtures, and the report of reads.

pytest loads this module in every run of every project. So it imports torch only for a test that
asks, and until then works on pytest 6 and pluggy 1.0.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_FORBID = "forbid_global_process_groups"
_ALLOW = "allow_global_process_groups"
_REPORT = "--report-global-process-groups"
_STALL = "rank_stall_seconds"
_LOCKSTEP, _READS = "pgcollection-lockstep", "reads of the global grid"

#: The guard of each test that has one, until its teardown.
_guards: dict[pytest.Item, ExitStack] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("pgcollection").addoption(
        _REPORT,
        action="store_true",
        help="list the reads of Megatron's global grid by call site, and fail no test for them",
    )
    parser.addini(_FORBID, "fail every test that reads Megatron's global grid", "bool", False)
    parser.addini(
        _STALL,
        "under torchrun, how long ranks may stand still after another has failed or skipped "
        "(default: 5 after a failure, 120 after a skip)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_FORBID}(allow=(), forbid_shim=True, forbid_stage_predicates=True, "
        "forbid_unavoidable=True): fail if the test reads Megatron's global grid",
    )
    config.addinivalue_line("markers", f"{_ALLOW}: let the test read Megatron's global grid")


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    fixtures = {name for item in session.items for name in getattr(item, "fixturenames", ())}
    has_peers = "MASTER_ADDR" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if "grid_pg_collection" in fixtures and has_peers and not config.option.collectonly:
        _require_recent_pytest()
        from pgcollection.testing.lockstep import Lockstep

        try:
            stall_seconds = float(config.getini(_STALL) or 0)
        except ValueError as error:
            raise pytest.UsageError(f"{_STALL} must be a number: {error}") from None
        config.pluginmanager.register(Lockstep(session.items, stall_seconds), _LOCKSTEP)


@pytest.fixture
def grid_pg_collection(request: pytest.FixtureRequest) -> Iterator[ProcessGroupCollection]:
    """A collection for this test, which is skipped if the job's ranks cannot hold the grid.

    Parametrise it indirectly with the arguments of `build_test_pg_collection`. It initialises
    ``torch.distributed`` if nothing has. Under torchrun, every rank must run the test.

    Example:
        ```python
        import pytest


        @pytest.mark.parametrize("grid_pg_collection", [{"tp": 2}], indirect=True)
        def test_layer(grid_pg_collection):
            assert grid_pg_collection.tp.size() == 2
        ```
    """
    import torch.distributed as dist

    from pgcollection.groups.build import destroy_process_group_collection
    from pgcollection.testing import grids

    sizes = getattr(request, "param", {})
    if reason := grids.misfit(sizes):
        pytest.skip(reason)
    lockstep = request.config.pluginmanager.get_plugin(_LOCKSTEP)
    with ExitStack() as stack:
        if not dist.is_initialized():
            grids.init_world(lockstep.world_store() if lockstep else None)
            # A world of several ranks takes long to form, so it lasts for the session.
            at_end = request.config.add_cleanup if grids.is_launched() else stack.callback
            at_end(grids.end_world)
        pg_collection = grids.build_test_pg_collection(**sizes)
        stack.callback(destroy_process_group_collection, pg_collection, None)
        yield pg_collection


@pytest.fixture
def no_global_process_groups(request: pytest.FixtureRequest) -> None:
    """Fail the test if it reads Megatron's global grid."""
    _start_guard(request)


@pytest.fixture(autouse=True)
def _pgcollection_guard(request: pytest.FixtureRequest) -> None:
    """Start ahead of the test's own fixtures, which often build the model."""
    marks = (mark.name for mark in request.node.iter_markers() if mark.name in (_FORBID, _ALLOW))
    closest = next(marks, _FORBID if request.config.getini(_FORBID) else _ALLOW)
    has_fixture = "no_global_process_groups" in request.fixturenames
    if closest == _FORBID or has_fixture or request.config.getoption(_REPORT):
        _start_guard(request)


def _start_guard(request: pytest.FixtureRequest) -> None:
    _require_recent_pytest()
    from pgcollection.testing.guard import GlobalReadError, forbid_global_process_groups

    item = request.node
    if item in _guards:
        return
    mark = item.get_closest_marker(_FORBID, pytest.mark.forbid_global_process_groups.mark)
    guard = forbid_global_process_groups(*mark.args, **mark.kwargs)
    stack = _guards[item] = ExitStack()
    if request.config.getoption(_REPORT):
        found: list[Any] = []
        guard.report = found
        # As plain tuples in the test's reports, they also cross from pytest-xdist's workers.
        stack.callback(lambda: item.user_properties.extend((_READS, read[:]) for read in found))
    stack.enter_context(guard)

    @request.addfinalizer
    def end_after_a_failed_setup() -> None:
        with suppress(GlobalReadError):
            _guards.pop(item).close()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    """End the guard with the test, so that a swallowed read fails it, and not its teardown."""
    __tracebackhide__ = True
    outcome = yield
    if item in _guards:
        try:
            with _guards[item]:
                outcome.get_result()
        except BaseException as error:
            outcome.force_exception(error)


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if not config.getoption(_REPORT):
        return
    tests = collections.defaultdict(set)
    for reports in terminalreporter.stats.values():
        for report in reports:
            for key, read in getattr(report, "user_properties", ()):
                if key == _READS:
                    tests[tuple(read)].add(report.nodeid)
    sites = {(file, line) for file, line, *_ in tests}
    terminalreporter.section(f"call sites that read the global grid: {len(sites)}")
    for (file, line, name, remedy), readers in sorted(tests.items()):
        path = file.removeprefix(f"{config.rootpath}{os.sep}")
        count = f"{len(readers)} test{'s' * (len(readers) > 1)}"
        terminalreporter.line(f"{path}:{line}: {name} in {count}; {remedy}")


def _require_recent_pytest() -> None:
    if int(pytest.__version__.partition(".")[0]) < 8:
        raise pytest.UsageError("This use of pgcollection needs a later pytest: 8 or above.")

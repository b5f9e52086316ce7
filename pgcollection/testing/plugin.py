"""The pytest plugin. It is loaded in every run, so it imports torch only for a test that asks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_FORBID = "forbid_global_process_groups"
_ALLOW = "allow_global_process_groups"
_REPORT = "--report-global-process-groups"

_GUARD = pytest.StashKey[ExitStack]()
_READS = pytest.StashKey[list[tuple[str, int, str, str]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("pgcollection").addoption(
        _REPORT,
        action="store_true",
        help="list the reads of Megatron's global grid by call site, and fail no test for them",
    )
    parser.addini(_FORBID, "fail every test that reads Megatron's global grid", "bool", False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_FORBID}(allow=(), forbid_shim=True, forbid_stage_predicates=True): "
        "fail if the test reads Megatron's global grid",
    )
    config.addinivalue_line("markers", f"{_ALLOW}: let the test read Megatron's global grid")
    if config.getoption(_REPORT):
        config.pluginmanager.register(_Report(config.rootpath))


@pytest.fixture
def grid_pg_collection(request: pytest.FixtureRequest) -> Iterator[ProcessGroupCollection]:
    """A collection for this test. Parametrise it indirectly with sizes, such as ``{"tp": 2}``."""
    from pgcollection.groups.build import destroy_process_group_collection
    from pgcollection.testing import grids

    sizes = getattr(request, "param", {})
    if reason := grids.misfit(sizes):
        pytest.skip(reason)
    with ExitStack() as stack:
        if grids.is_launched():
            # torchrun's store cannot serve a second world, so this one lasts for the session.
            request.config.add_cleanup(grids.join_world().close)
        else:
            stack.enter_context(grids.join_world())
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
    from pgcollection.testing import guard

    item = request.node
    if _GUARD in item.stash:
        return
    mark = item.get_closest_marker(_FORBID, pytest.mark.forbid_global_process_groups.mark)
    forbid = guard.forbid_global_process_groups(*mark.args, **mark.kwargs)
    stack = item.stash[_GUARD] = ExitStack()
    if request.config.getoption(_REPORT):
        watch = stack.enter_context(guard.watching(forbid.allowed, forbids=False))
        reads = item.stash.setdefault(_READS, [])
        stack.callback(lambda: reads.extend(read[:] for read in watch.reads()))
    else:
        stack.enter_context(forbid)

    def end_after_failed_setup() -> None:
        del item.stash[_GUARD]
        with suppress(guard.GlobalReadError):
            stack.close()

    request.addfinalizer(end_after_failed_setup)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """End the guard with the test, so that a swallowed read fails it, and not its teardown."""
    __tracebackhide__ = True
    with ExitStack() as stack:
        try:
            return (yield)
        finally:
            if _GUARD in item.stash:
                stack.push(item.stash[_GUARD].pop_all())


class _Report:
    """Gathers reads through the test reports, which also cross from pytest-xdist's workers."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.tests: dict[tuple[Any, ...], set[str]] = defaultdict(set)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        report.global_grid_reads = list(item.stash.get(_READS, []))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for read in getattr(report, "global_grid_reads", []):
            self.tests[tuple(read)].add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        sites = {(file, line) for file, line, *_ in self.tests}
        terminalreporter.section(f"call sites that read the global grid: {len(sites)}")
        for (file, line, name, remedy), tests in sorted(self.tests.items()):
            path = Path(file)
            shown = path.relative_to(self.root) if path.is_relative_to(self.root) else path
            count = f"{len(tests)} test{'s' * (len(tests) > 1)}"
            terminalreporter.line(f"{shown}:{line}: {name} in {count}; use {remedy}")

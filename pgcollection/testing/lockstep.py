"""The hooks that give every rank of a pytest run under torchrun the same outcome for a test.

After each phase of a test (set-up, call, teardown) the ranks exchange outcomes through torchrun's
store. If some had to be released from a stall, all form a new world.
"""

import os
import uuid
from collections.abc import Generator, Sequence
from datetime import timedelta
from typing import NamedTuple

import pytest
import torch.distributed as dist

from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import name_ranks
from pgcollection.ranks.agreement import Peers, digest
from pgcollection.testing import grids
from pgcollection.testing.stalls import StallWatcher, abort_all_groups

# A test may take any time. torchrun ends the job if a rank dies.
_PATIENCE = timedelta(days=7)


class _Outcome(NamedTuple):
    #: "passed", "failed" or "skipped".
    outcome: str
    #: The traceback, or the reason for the skip.
    text: str
    #: Whether the groups were aborted before this rank reached the end of the phase.
    was_released: bool


class Lockstep:
    def __init__(self, items: Sequence[pytest.Item], stall_seconds: float) -> None:
        store, rank, world_size = next(dist.rendezvous("env://"))
        self._peers = Peers(store, rank, world_size, _PATIENCE)
        # Not the ids, for those of parameters may differ from one process to the next.
        names = [item.nodeid.partition("[")[0] for item in items]
        try:
            self._peers.agree({"tests": f"{len(names)} (digest {digest(str(names))})"})
        except GridError as error:
            message = f"{error}\nEvery rank must collect the same tests, in the same order."
            raise pytest.UsageError(message) from None
        # A client serves one call at a time, and the first spends its time waiting for peers.
        run = self._peers.gather(uuid.uuid4().hex)[0]
        self._signals = dist.PrefixStore(run, _connect(int(os.environ["MASTER_PORT"])))
        self._stall_seconds, self._phases = stall_seconds, 0
        self._is_in_test = self._phase_has_run = self._ranks_differed = False
        self._start_world_store()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._begin_phase()
        try:
            return (yield)
        finally:
            self._phase_has_run = True

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not self._phase_has_run:  # A subtest reports in the middle of its test.
            return report
        self._phase_has_run = False
        outcomes = self._end_phase(report)
        if report.when == "setup" and report.skipped and "passed" in outcomes:
            self._begin_phase()  # This rank has no call phase, but theirs waits for it.
            self._end_phase(report)
        if report.when == "teardown":
            self._is_in_test = self._ranks_differed = False
        return report

    def pytest_unconfigure(self) -> None:
        """torchrun ends the other ranks when one exits with an error, so let all print first."""
        if not self._is_in_test:
            self._peers.leave()

    def world_store(self) -> dist.Store:
        """The store for a new world, once every rank has asked for it.

        A rank that waits on this store raises when the groups are aborted. One that waited for
        NCCL to start could not be released, which is why the ranks meet here first.
        """
        store = dist.PrefixStore(str(self._phases), self._world_client)
        Peers(store, self._peers.rank, len(self._peers.ranks), dist.default_pg_timeout).barrier()
        return store

    def _begin_phase(self) -> None:
        self._backend = str(dist.get_backend()) if dist.is_initialized() else None
        self._phases, self._is_in_test = self._phases + 1, True
        signals = dist.PrefixStore(str(self._phases), self._signals)
        if self._ranks_differed:  # A rank that left early may keep a teardown waiting.
            signals.set("skipped", "yes")
        self._watcher = StallWatcher(signals, self._stall_seconds, self._abort)
        self._watcher.start()

    def _end_phase(self, report: pytest.TestReport) -> set[str]:
        """Wait for the other ranks, and fail the report if any failed. Returns their outcomes."""
        try:
            own = report.outcome, _text_of(report), self._watcher.finish(report.outcome)
            outcomes = [_Outcome(*each) for each in self._peers.gather(own)]
        finally:
            self._watcher.stop()
        if any(each.was_released for each in outcomes):
            self._abort()
            self._start_world_store()
            if any(self._peers.gather(self._backend)):
                grids.init_world(self.world_store(), self._backend)
        if failure := _describe_failure(outcomes, self._peers.rank):
            report.outcome, report.longrepr = "failed", failure
            vars(report).pop("wasxfail", None)
        distinct = {each.outcome for each in outcomes}
        self._ranks_differed |= len(distinct) > 1
        return distinct

    def _abort(self) -> None:
        self._world_server: dist.TCPStore | None = None  # Its last reference: the server stops.
        if dist.is_initialized():
            self._backend = str(dist.get_backend())
        abort_all_groups()

    def _start_world_store(self) -> None:
        port = None
        if self._peers.rank == 0:
            self._world_server = dist.TCPStore(
                os.environ["MASTER_ADDR"], 0, is_master=True, wait_for_workers=False
            )
            port = self._world_server.port
        # Now, for a client that found the server gone would try again until its timeout.
        self._world_client = _connect(self._peers.gather(port)[0])


def _connect(port: int) -> dist.Store:
    address, timeout = os.environ["MASTER_ADDR"], dist.default_pg_timeout
    return dist.TCPStore(address, port, timeout=timeout, wait_for_workers=False)


def _text_of(report: pytest.TestReport) -> str:
    if hasattr(report, "wasxfail"):
        return f"expected failure: {report.wasxfail}"
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    summary = crash.message.partition("\n")[0] if crash else ""
    return f"{summary}\n\n{report.longreprtext}".strip()


def _describe_failure(outcomes: Sequence[_Outcome], rank: int) -> str | None:
    """The report of a phase that failed on any rank, or in which a skip left ranks waiting."""
    kinds = ["released" if each.was_released else each.outcome for each in outcomes]

    def ranks_that(kind: str) -> list[int]:
        return [number for number, its_kind in enumerate(kinds) if its_kind == kind]

    failed, skipped, released = ranks_that("failed"), ranks_that("skipped"), ranks_that("released")
    if failed:
        shown = rank if rank in failed else failed[0]
        text = f"Failed on {name_ranks(failed)}: {outcomes[shown].text}"
    elif released and all(each.outcome == "skipped" for each in outcomes):
        return None  # It was expected to fail.
    elif released and skipped:
        text = f"Skipped on {name_ranks(skipped)} only: {outcomes[skipped[0]].text}"
    elif released:
        text = "A rank failed or skipped in an earlier phase of this test."
    else:
        return None
    if released:
        text += f"\n\nThat left {name_ranks(released)} waiting, so every group was aborted."
        text += " If that was only a slow call, raise rank_stall_seconds in pytest's settings."
    return text

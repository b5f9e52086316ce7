"""Run the job until what it shows can be believed.

One round is enough when no made-up value can have mattered. Otherwise the job runs again, each rank
now receiving what the others sent, until that changes nothing. What is still wrong then must also
survive a round in which the remaining values are made up differently.
"""

import dataclasses
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pgcollection.diagnose.analysis import analyse
from pgcollection.diagnose.model import Ending, Evidence, Trace
from pgcollection.diagnose.preflight.compare_runs import common_part, same_calls
from pgcollection.diagnose.preflight.notes import complete_report
from pgcollection.diagnose.preflight.ranks import PreflightJob, RankOutcome, Round, run_ranks
from pgcollection.diagnose.preflight.values import Exchange
from pgcollection.diagnose.recording.trace_writer import trace_path
from pgcollection.diagnose.report import HangReport
from pgcollection.diagnose.sources.traces import read_trace

# A value crosses one more rank in each round. Few jobs pass one on further, and time runs out.
MAX_ROUNDS = 8
# Real activations creep through a pipeline round after round, and change no call. A job whose
# calls have stayed the same this often is not waited for.
_QUIET_ROUNDS = 2
_NO_FILE = "No such file or directory"


@dataclass
class _Run:
    traces: list[Trace]
    outcomes: dict[int, RankOutcome]
    report: HangReport = dataclasses.field(init=False)
    changed: set[object] = dataclasses.field(default_factory=set)
    """The messages that differ from the last round's, which is what some ranks received."""

    def __post_init__(self) -> None:
        self.report = analyse(Evidence(self.traces, simulated=True))

    @property
    def exchanges(self) -> dict[int, Exchange]:
        return {rank: outcome.exchange for rank, outcome in self.outcomes.items()}

    @property
    def doubtful_findings(self) -> bool:
        # Not only after a read that we saw: torch's C++ and the script's threads read unseen.
        made_up = any(o.exchange.has_guessed for o in self.outcomes.values())
        return made_up and bool(self.report.findings)

    @property
    def doubtful_crashes(self) -> bool:
        # A rank may also miss a file that a later rank writes.
        return any(
            outcome.failure
            and (self.changed or outcome.exchange.has_guessed or _NO_FILE in outcome.failure)
            for outcome in self.outcomes.values()
        )

    def is_worth_repeating(self, *, for_reads: bool) -> bool:
        """With `for_reads`, also where nothing is wrong but a made-up value may have hidden it."""
        if any(outcome.timed_out for outcome in self.outcomes.values()):
            return False
        has_read = any(exchange.reads for exchange in self.exchanges.values())
        return self.doubtful_findings or self.doubtful_crashes or (for_reads and has_read)

    @property
    def knowledge(self) -> dict[int, tuple[int, ...]]:
        """While this grows from round to round, another round can tell more."""
        return {
            rank: (exchange.real_receipts, exchange.store.reads, len(exchange.store.values))
            for rank, exchange in self.exchanges.items()
        }

    def changed_messages(self, other: "_Run") -> set[object]:
        """A pickled object can have the right length long before it has the right content."""
        return {
            (rank, key)
            for rank, outcome in self.outcomes.items()
            for key, message in outcome.exchange.messages.items()
            if message != other.outcomes[rank].exchange.messages.get(key)
        }

    def agreeing_with(self, other: "_Run") -> "_Run":
        return _Run(list(map(common_part, self.traces, other.traces)), self.outcomes)


def preflight(job: PreflightJob, *, follow_reads: bool = True) -> HangReport:
    """Without `follow_reads`, a first round that finds nothing is the last."""
    runner = _Runner(job)
    run = _settle(runner, time.monotonic() + job.timeout, follow_reads)
    suspected = len(run.report.findings)
    if run.doubtful_findings:
        run = run.agreeing_with(runner.run(run.exchanges, "with other values", varied=True))
    withdrawn = len(run.report.findings) < suspected
    return complete_report(run.report, run.traces, run.outcomes, withdrawn=withdrawn)


def _settle(runner: "_Runner", deadline: float, follow_reads: bool) -> _Run:
    run = runner.run({}, "every rank")
    quiet = 0
    while run.is_worth_repeating(for_reads=follow_reads and not quiet):
        earlier, run = run, runner.run(run.exchanges, "again, with the values sent")
        # What holds a time or a random name changes in every round, and so is no progress.
        run.changed = run.changed_messages(earlier)
        quiet = quiet + 1 if all(map(same_calls, run.traces, earlier.traces)) else 0
        learned = run.knowledge != earlier.knowledge
        if run.doubtful_crashes:
            if quiet and not learned and run.changed in (set(), earlier.changed):
                break
        elif quiet >= (_QUIET_ROUNDS if learned else 1):
            break
        # A rank stops at each pickled object that it has not received yet, so those take longer.
        patient = run.doubtful_crashes and time.monotonic() < deadline
        if runner.rounds >= MAX_ROUNDS and not patient:
            return run.agreeing_with(earlier) if run.report.findings else run
    return run


class _Runner:
    def __init__(self, job: PreflightJob) -> None:
        self.rounds = 0
        self._job = job

    def run(self, earlier: Mapping[int, Exchange], title: str, *, varied: bool = False) -> _Run:
        self.rounds += 1
        size, title = self._job.world_size, f"round {self.rounds}, {title}"
        outcomes: dict[int, RankOutcome] = {}
        pace: dict[str, Any] = {
            "mininterval": 1 if sys.stderr.isatty() else 10,
            "miniters": 0,
            "smoothing": 0,
        }
        with (
            tempfile.TemporaryDirectory(prefix="pgcollection-") as name,
            tqdm(total=size, desc=title, unit="rank", leave=False, **pace) as bar,
        ):
            directory = Path(name).resolve()
            # Rank 0 goes first and alone: it is what scripts broadcast from. In the varied round
            # its new messages are held back, since all ranks must draw on the same ones.
            for ranks in (range(1), range(1, size)):
                fresh = {} if varied else {rank: o.exchange for rank, o in outcomes.items()}
                round_ = Round(self._job, directory, {**earlier, **fresh}, varied)
                for ended in run_ranks(round_, ranks):
                    outcomes |= ended
                    bar.update(len(ended))
            return _Run([self._trace(directory, r, outcomes[r]) for r in range(size)], outcomes)

    def _trace(self, directory: Path, rank: int, outcome: RankOutcome) -> Trace:
        trace = Trace(rank, self._job.world_size)
        if (path := trace_path(directory, rank)).exists():
            with path.open("rb") as lines:
                trace, _ = read_trace(lines)
        for call in trace.calls():
            call.judged &= (call.op, call.site) not in outcome.exchange.unjudged
        trace.error = ""  # A crash is reported as such: in a preflight it may be our own doing.
        if outcome.failure or trace.dropped:
            trace.ending = Ending.CUT
        elif trace.ending is not Ending.CUT:
            trace.ending = Ending.FINISHED
        return trace

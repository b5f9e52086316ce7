"""Run the job until what it shows can be believed, and report what cannot.

One round is enough when no made-up value can have mattered. Otherwise the job runs again, each rank
now receiving what the others sent, until that changes nothing. What is still wrong then must also
survive a round in which the remaining values are made up differently.
"""

import re
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import zip_longest

from tqdm import tqdm

from pgcollection.diagnose.analysis import analyse
from pgcollection.diagnose.model import Call, Ending, Event, Evidence, Frame
from pgcollection.diagnose.preflight.ranks import PreflightJob, run_ranks
from pgcollection.diagnose.preflight.runs import RankRun
from pgcollection.diagnose.report import Crash, HangReport
from pgcollection.diagnose.sites import is_library
from pgcollection.grid.ranges import name_ranks

# A value crosses one more rank in each round. Few jobs pass one on further, and time runs out.
_MAX_ROUNDS = 8
# Real activations creep through a pipeline round after round, and change no call. A job whose
# calls have stayed the same this often is not waited for.
_QUIET_ROUNDS = 2
_PLACES_SHOWN = 6
_MADE_UP = (
    "the paths that real values would take, where received ones stayed made up, as large tensors "
    "do. Below are the places that read one, though C++ and other threads can read unseen."
)
_SHARED = "what is read from files that several ranks write, as each sees only one's version"
_REMARKS = {
    "CUDA|NVIDIA|_cuda_": "There is no GPU in a preflight: --megatron-on-cpu stands in for one.",
    "Read-only file system|Value too large for defined|No space left": (
        "The preflight's private copy of the disk could not take this write, and nothing was "
        "changed. Give the script a new folder under /tmp for its output."
    ),
    "Network is unreachable|in name resolution": "There is no network in a preflight.",
}

_Round = list[RankRun]


def preflight(job: PreflightJob) -> HangReport:
    runs = _settle(job)
    report = _analyse(runs)
    if report.findings and any(run.has_guessed for run in runs):
        _keep_common_calls(runs, _run(job, runs, "last round, with other values", varied=True))
        suspected, report = len(report.findings), _analyse(runs)
        if len(report.findings) < suspected:
            report.notes.append("Not judged: a difference that changes with the made-up values.")
    return _complete(report, runs)


def _settle(job: PreflightJob) -> _Round:
    deadline = time.monotonic() + job.timeout
    runs, number, quiet = _run(job, [], "round 1, every rank"), 1, 0
    while not any(run.timed_out for run in runs):
        if not any(run.failure for run in runs):
            if not any(run.has_guessed for run in runs):
                break
            # A guess may hide a fault, even if we saw nothing read it: C++ and threads read unseen.
            # But under --shrink even the real values come from mock data.
            if (quiet or job.shrink) and not _analyse(runs).findings:
                break
        number += 1
        earlier, runs = runs, _run(job, runs, f"round {number}, again with the values sent")
        quiet = quiet + 1 if list(map(_calls, runs)) == list(map(_calls, earlier)) else 0
        learned = list(map(_knowledge, runs)) != list(map(_knowledge, earlier))
        # A rank crashes at each pickled object that it has not received yet, so those take longer.
        crashed = any(run.failure for run in runs)
        if (quiet and not learned) or (quiet >= _QUIET_ROUNDS and not crashed):
            break
        if number >= _MAX_ROUNDS and not (crashed and time.monotonic() < deadline):
            if _analyse(runs).findings:
                _keep_common_calls(runs, earlier)
            break
    return runs


def _run(job: PreflightJob, earlier: _Round, title: str, *, varied: bool = False) -> _Round:
    others, runs = dict(enumerate(earlier)), []
    pace = 1 if sys.stderr.isatty() else 10
    with tqdm(desc=title, total=job.world_size, unit="rank", leave=False, mininterval=pace) as bar:
        # Rank 0 goes first and alone: it is what scripts broadcast from. In the varied round its
        # new messages are held back, since all ranks must draw on the same ones.
        for ranks in (range(1), range(1, job.world_size)):
            for run in run_ranks(job, ranks, others, varied):
                runs.append(run)
                bar.update()
            if not varied:
                others[0] = runs[0]
    return sorted(runs, key=lambda run: run.rank)


def _analyse(runs: _Round) -> HangReport:
    return analyse(Evidence([run.trace for run in runs], simulated=True))


def _knowledge(run: RankRun) -> object:
    """While this changes from round to round, another round can tell more."""
    # A pickled object can have the right length long before it has the right content. What holds
    # a time or a random name is revised in every round, and so is no progress.
    return run.receipts, len(run.keys), run.revised


def _keep_common_calls(runs: _Round, others: _Round) -> None:
    """Cut each trace where a rank's two runs part, and judge no arguments that differ."""
    for run, other in zip(runs, others, strict=True):
        events = run.trace.events
        for index, (ours, theirs) in enumerate(zip_longest(events, other.trace.events)):
            if _course(ours) != _course(theirs):
                run.trace.events, run.trace.ending = events[:index], Ending.CUT
                break
            if isinstance(ours, Call) and _terms(ours) != _terms(theirs):
                events[index] = replace(ours, judged=False)
        if other.trace.ending is Ending.CUT:
            run.trace.ending = Ending.CUT


def _calls(run: RankRun) -> object:
    return [(_course(event), _terms(event)) for event in run.trace.events]


def _course(event: Event | None) -> object:
    if not isinstance(event, Call):
        return event
    return event.op, event.group, event.site, event.peer, event.tag, event.blocking, event.dtype


def _terms(event: Event) -> object:
    if isinstance(event, Call) and event.judged:
        return event.terms, event.sends, event.receives
    return None


def _complete(report: HangReport, runs: _Round) -> HangReport:
    """Add the crashes, the files, and all that could not be judged."""
    cut, sized, reads, writers = [], list[Frame](), list[Frame](), defaultdict(list)
    for run in runs:
        if run.trace.ending is Ending.CUT and not run.failure:
            cut.append(run.rank)
        sized += (call.site[0] for call in run.trace.calls() if call.site and not call.judged)
        reads += (site[0] for site in run.reads if site)
        for path, mode in {change.path: change.mode for change in run.files}.items():
            if stat.S_ISREG(mode) and path.suffix != ".pyc":  # Python's cache, not the script's.
                writers[str(path)].append(run.rank)
    report.crashes, report.files_written = crashes(runs), sorted(writers)
    shared = [path for path in report.files_written if len(writers[path]) > 1]
    if cut:
        report.notes.append(f"Not judged: later calls of {name_ranks(cut)}, after made-up values.")
    report.notes += _listing("sizes and splits that come from made-up values, at", sized)
    reads.sort(key=lambda frame: (is_library(frame.file), frame))  # Only the first are shown.
    if reads or any(run.has_guessed and not run.failure for run in runs):
        report.notes += _listing(_MADE_UP, reads or ["none seen"])
    report.notes += _listing(_SHARED, shared)

    joined = any(run.trace.groups for run in runs)
    talked = joined and (len(runs) == 1 or any(run.trace.events for run in runs))
    if not talked and not report.crashes:
        missing = "any collective, send or receive" if joined else "init_process_group"
        report.notes.append(f"The script never called {missing} of torch.distributed.")
    report.complete = talked and not report.crashes
    return report


def crashes(runs: _Round) -> list[Crash]:
    """Ranks that failed at the same lines are shown once, with the first one's message."""
    alike: dict[object, Crash] = {}
    for run in runs:
        if run.failure:
            places = re.findall(r'^ *File ".*', run.failure, re.MULTILINE)
            key = *places, run.failure.splitlines()[-1].partition(":")[0]
            alike.setdefault(key, Crash([], run.failure, _remark(run))).ranks.append(run.rank)
    return list(alike.values())


def _remark(run: RankRun) -> str:
    if run.timed_out:
        return "Have the script stop after a few steps, or raise --timeout."
    for pattern, remark in _REMARKS.items():
        if re.search(pattern, run.failure.splitlines()[-1]):
            return remark
    if run.has_guessed:
        return "Some received values were made up, so a real job may not fail here."
    return ""


def _listing(what: str, found: Iterable[object]) -> list[str]:
    places = list(dict.fromkeys(map(str, found)))
    if len(places) > _PLACES_SHOWN:
        places[_PLACES_SHOWN:] = [f"and {len(places) - _PLACES_SHOWN} more"]
    return ["\n    ".join([f"Not judged: {what}", *places])] if places else []

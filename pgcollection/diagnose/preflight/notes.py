"""What a preflight's report says beside its findings: who crashed, and what was not judged."""

import re
import stat
from collections.abc import Iterable, Sequence

from pgcollection.diagnose.model import Ending, Site
from pgcollection.diagnose.preflight.runs import RankRun
from pgcollection.diagnose.report import Crash, HangReport
from pgcollection.grid.ranges import name_ranks

_PLACES_SHOWN = 6
_REMARKS = {
    "CUDA|NVIDIA|_cuda_": "There is no GPU in a preflight: --megatron-on-cpu stands in for one.",
    "Read-only file system|Value too large for defined|No space left": (
        "The preflight's private copy of the disk could not take this write, and nothing was "
        "changed. Give the script a new folder under /tmp for its output."
    ),
    "Network is unreachable|in name resolution": "There is no network in a preflight.",
}


def complete_report(report: HangReport, runs: Sequence[RankRun]) -> HangReport:
    report.crashes = crashes(runs)
    if cut := [run.rank for run in runs if run.trace.ending is Ending.CUT and not run.failure]:
        report.notes.append(
            f"Not judged: the later calls of {name_ranks(cut)}, which follow made-up values."
        )
    if calls := [call.site for run in runs for call in run.trace.calls() if not call.judged]:
        report.notes.append(_listing("sizes and splits that come from made-up values, at", calls))
    if reads := [site for run in runs for site in run.reads]:
        what = "the paths that real values would take, where made-up ones are read at"
        report.notes.append(_listing(what, reads))
    joined = any(run.trace.groups for run in runs)
    talked = joined and (len(runs) == 1 or any(run.trace.events for run in runs))
    if not talked and not report.crashes:
        missing = "any collective, send or receive" if joined else "init_process_group"
        report.notes.append(f"The script never called {missing} of torch.distributed.")
    report.complete = talked and not report.crashes
    modes = {(run.rank, change.path): change.mode for run in runs for change in run.files}
    report.files_written = sorted({str(p) for (_, p), mode in modes.items() if stat.S_ISREG(mode)})
    return report


def crashes(runs: Sequence[RankRun]) -> list[Crash]:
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


def _listing(what: str, sites: Iterable[Site]) -> str:
    places = list(dict.fromkeys(str(site[0]) for site in sites if site))
    if len(places) > _PLACES_SHOWN:
        places[_PLACES_SHOWN:] = [f"and {len(places) - _PLACES_SHOWN} more"]
    return "\n    ".join([f"Not judged: {what}", *places])

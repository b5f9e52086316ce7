"""What a preflight's report says beside its findings: who crashed, and what was not judged."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pgcollection.diagnose.model import Ending, Site, Trace
from pgcollection.diagnose.preflight.files import files_written
from pgcollection.diagnose.preflight.ranks import RankOutcome
from pgcollection.diagnose.report import Crash, HangReport
from pgcollection.grid.ranges import name_ranks

_SHOWN = 6
_REMARKS = {
    "CUDA|NVIDIA|_cuda_": "There is no GPU in a preflight: --megatron-on-cpu stands in for one.",
    "Read-only file system|Value too large for defined|No space left": (
        "The preflight's private copy of the disk could not take this write, and nothing was "
        "changed. Give the script a new folder under /tmp for its output."
    ),
    "Network is unreachable|in name resolution": "There is no network in a preflight.",
}


def complete_report(
    report: HangReport,
    traces: Sequence[Trace],
    outcomes: Mapping[int, RankOutcome],
    *,
    withdrawn: bool,
) -> HangReport:
    """`withdrawn` says that some finding went away with other made-up values."""
    report.crashes = list(crashes(outcomes))
    doubtful = sorted(rank for rank, outcome in outcomes.items() if outcome.doubt)
    if doubtful:  # Where these ranks differ says nothing of the real job.
        report.findings = []
        doubt = outcomes[doubtful[0]].doubt
        report.notes.append(f"The job was not really run: {name_ranks(doubtful)} {doubt}.")
    if withdrawn:
        report.notes.append(
            "Not judged: a difference between the ranks that changes with the made-up values."
        )
    report.notes += _unjudged(traces, outcomes)
    written = [files_written(outcome.exchange.files) for outcome in outcomes.values()]
    report.files_written = sorted(set().union(*written))
    joined = any(trace.groups for trace in traces)
    talked = joined and (len(traces) == 1 or any(trace.events for trace in traces))
    if not talked and not report.crashes:
        missing = "any collective, send or receive" if joined else "init_process_group"
        report.notes.append(f"The script never called {missing} of torch.distributed.")
    report.complete = talked and not report.crashes and not doubtful
    return report


def crashes(outcomes: Mapping[int, RankOutcome]) -> Iterator[Crash]:
    """Ranks that failed at the same lines are shown once, with the first one's message."""
    alike: dict[object, list[int]] = {}
    for rank in sorted(rank for rank in outcomes if outcomes[rank].failure):
        failure = outcomes[rank].failure
        places = tuple(re.findall(r'^ *File ".*', failure, re.MULTILINE))
        alike.setdefault((places, failure.splitlines()[-1].partition(":")[0]), []).append(rank)
    for ranks in alike.values():
        yield Crash(ranks, outcomes[ranks[0]].failure, _remark(outcomes[ranks[0]]))


def _remark(outcome: RankOutcome) -> str:
    if outcome.timed_out:
        return "Have the script stop after a few steps, or raise --timeout."
    for pattern, remark in _REMARKS.items():
        if re.search(pattern, outcome.failure.splitlines()[-1]):
            return remark
    if outcome.exchange.made_up_receipts:
        return "Some received values were made up, so a real job may not fail here."
    return ""


def _unjudged(traces: Sequence[Trace], outcomes: Mapping[int, RankOutcome]) -> Iterator[str]:
    if cut := [t.rank for t in traces if t.ending is Ending.CUT and not outcomes[t.rank].failure]:
        yield f"Not judged: the later calls of {name_ranks(cut)}, which follow made-up values."
    if calls := [call.site for trace in traces for call in trace.calls() if not call.judged]:
        yield _listing("Not judged: sizes and splits that come from made-up values, at", calls)
    if reads := [site for outcome in outcomes.values() for site in outcome.exchange.reads]:
        yield _listing(
            "Not judged: the paths that real values would take, where made-up ones are read at",
            reads,
        )


def _listing(headline: str, sites: Iterable[Site]) -> str:
    places = list(dict.fromkeys(str(site[0]) for site in sites if site))
    more = [f"and {len(places) - _SHOWN} more"] if len(places) > _SHOWN else []
    return "\n    ".join([headline, *places[:_SHOWN], *more])

"""What a report says beside its findings: where the job stands, and where more evidence lies."""

from collections.abc import Iterator

from pgcollection.diagnose.analysis.faults import describe, place_of
from pgcollection.diagnose.analysis.grid import label
from pgcollection.diagnose.model import Call, Ending, JobLog, ProcessLog, Symptom, Trace
from pgcollection.grid.ranges import name_ranks

_LINES_IN_A_NOTE = 8
_NEXT_RUN = """\
To settle it, run the job again under `pgcollection record --to DIR`, or with these variables, and \
pass DIR too:
    TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1
    TORCH_NCCL_DEBUG_INFO_TEMP_FILE=DIR/rank_"""


def more_evidence(log: JobLog) -> list[str]:
    """What is there already. Only failing that, what a second hang would give."""
    notes = []
    if log.folded:
        notes.append(
            "Ray keeps each worker's unfolded log in /tmp/ray/session_latest/logs on its node, "
            "until that is restarted. Pass those files in place of this log."
        )
    if log.is_filtered:
        notes.append(
            "Only each host's first rank has written here, as under torchrun's "
            "--local-ranks-filter. With --tee or --redirects, the others' output is in its "
            "--log-dir, by default /tmp/torchelastic_* on each host. Pass those folders."
        )
    if log.dump_path:
        notes.append(
            f"Torch has dumped each rank's last calls on that rank's host, to {log.dump_path}. "
            "Pass those files, from every host, beside the log."
        )
    has_stacks = any(process.stack for process in log.ranks.values())
    if not (log.ended or log.aborted or log.stopped_by or has_stacks):
        notes.append(
            "If the job still hangs, run `pgcollection stacks --to DIR` on every host and pass DIR."
        )
    return notes or [_NEXT_RUN]


def unjudged_receives(traces: list[Trace]) -> Iterator[str]:
    def from_anyone(call: Call) -> bool:
        return call.op == "recv" and call.peer is None

    if ranks := [trace.rank for trace in traces if any(map(from_anyone, set(trace.calls())))]:
        yield f"Not judged: receives from any source on {name_ranks(ranks)}, and the sends to them."


def unranked(log: JobLog) -> Iterator[str]:
    """What the log holds that no finding could use."""
    names: dict[str, list[str]] = {}
    for process in log.unranked:
        if words := _state_of(process):
            names.setdefault(words, []).append(process.name)
    lines = []
    for words, (first, *others) in sorted(names.items(), key=lambda item: len(item[1])):
        lines.append(f"{first} and {len(others)} more: {words}" if others else f"{first}: {words}")
    if lines:
        yield _listing(
            "Nothing gives the ranks of these processes. `pgcollection stacks` would, or a file "
            "that is named for its rank, such as rank-3.txt.",
            lines,
        )


def _state_of(process: ProcessLog) -> str:
    if process.error:
        return f"raises {process.error.message}"
    if process.stack:
        return _where(process)
    if process.launched:
        return "has launched other numbers of calls than its peers"
    if process.stuck_watchdog:
        return "reports that its watchdog is stuck"
    timeouts = [wait for wait in process.waits if wait.symptom is Symptom.TIMEOUT]
    return f"times out in {timeouts[0].op or 'a call'}" if timeouts else ""


def _where(process: ProcessLog) -> str:
    words = f"{'has moved on to' if process.moved else 'stands at'} {place_of(process.stack)[0]}"
    return f"{words}, and waits for peers" if process.waits else words


def open_call(trace: Trace) -> Call | None:
    """The call that a rank may never have left. NCCL's host runs ahead of its GPU."""
    if trace.is_dump:
        return next((call for call in trace.calls() if call.pending), None)
    index = trace.last_call()
    call = None if index is None else trace.events[index]
    return call if isinstance(call, Call) else None


def last_seen(traces: list[Trace], log: JobLog) -> Iterator[str]:
    """With no fault among the calls, where the job stands is the best lead left."""
    places: dict[str, list[int]] = {}
    for trace in traces:
        if trace.ending is Ending.RAISED:
            places.setdefault(f"raised {trace.error}", []).append(trace.rank)
        elif call := open_call(trace):
            place = f"last seen in {describe(call, values=False)} on {label(call.group)}"
            place += f" at {call.site[0]}" if call.site else ""
            places.setdefault(place, []).append(trace.rank)
        elif trace.ending is Ending.STOPPED and not trace.is_dump:
            places.setdefault("has not finished", []).append(trace.rank)
    for rank, process in log.ranks.items():
        if process.stack:
            places.setdefault(_where(process), []).append(rank)
    headline = (
        "No call is proven to cause a hang. If the job is stuck, look also at the ranks' stacks, "
        "the GPUs and the network."
    )
    if log.is_moving:
        headline = "Ranks got out of their waits between the two samples: the job is not stuck."
    if places:
        rarest_first = sorted(places.items(), key=lambda item: len(item[1]))
        yield _listing(headline, [f"{name_ranks(ranks)}: {place}" for place, ranks in rarest_first])


def _listing(headline: str, lines: list[str]) -> str:
    return "\n  ".join([headline, *lines[:_LINES_IN_A_NOTE]])

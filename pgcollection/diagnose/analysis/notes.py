"""Whether a job is cleared; and if not, where it stands and where more evidence lies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pgcollection.diagnose.model import Ending, Evidence, Process, Symptom, Trace
from pgcollection.diagnose.report import Finding, describe, label
from pgcollection.diagnose.sites import site_of
from pgcollection.grid.ranges import name_ranks

_STATES_SHOWN = 8
_UNRANKED = "These have no known rank. `pgcollection stacks` gives it, or a name like rank-3.txt."
_NO_CAUSE = "No call is proven to cause a hang. Look also at the stacks, the GPUs and the network."
_MOVING = "Ranks got out of their waits between the two samples: the job is not stuck."
_ASK_NOW = "If the job still hangs, run `pgcollection stacks --to DIR` on every host and pass DIR."
_NEXT_RUN = """\
To settle it, run the job again under `pgcollection record --to DIR`, or with these variables, and \
pass DIR too:
    TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1
    TORCH_NCCL_DEBUG_INFO_TEMP_FILE=DIR/rank_"""


def has_ended_well(evidence: Evidence) -> bool:
    """A job that hangs with no timeout prints nothing, so only its calls can clear it."""
    if evidence.ended or evidence.aborted or evidence.crashed or evidence.stopped_by:
        return False
    for each in evidence.everyone:
        if each.waits or each.stack or each.launched or each.stuck_watchdog or each.saw_timeout:
            return False
    is_open = any(trace.ending is Ending.CUT or _end_of(trace) for trace in evidence.traces)
    return bool(evidence.traces) and not is_open and not evidence.damage


def leads(evidence: Evidence, findings: list[Finding]) -> Iterator[str]:
    unsettled = [each for each in findings if each.kind != "rank-failure" or not each.suspects]
    is_open = not findings or any(not f.hosts and (f.inferred or not f.suspects) for f in unsettled)
    sampled = {rank: process for rank, process in evidence.processes.items() if process.stack}
    if len(unsettled) == len(findings):
        yield from _listing(_UNRANKED, ((p.name, _state_of(p)) for p in evidence.unranked), _some)
    if is_open and evidence.stopped_by:
        yield f"The job was stopped from outside, perhaps before a timeout: {evidence.stopped_by}."
    if all(finding.hazard for finding in findings):  # Where the job stands is the best lead left.
        states = [(trace.rank, _end_of(trace)) for trace in evidence.traces]
        states += [(rank, _state_of(process)) for rank, process in sampled.items()]
        yield from _listing(_MOVING if evidence.is_moving else _NO_CAUSE, states, name_ranks)
    if is_open and not (evidence.traces or evidence.is_moving or evidence.has_several_jobs):
        # What is there already comes first. Only failing that, what a second hang would give.
        at_hand = list(evidence.elsewhere.values())
        if not (evidence.ended or evidence.aborted or evidence.stopped_by or sampled):
            at_hand.append(_ASK_NOW)
        yield from at_hand or [_NEXT_RUN]


def _listing(
    headline: str, states: Iterable[tuple[Any, str]], name: Callable[..., str]
) -> list[str]:
    """Who is in each state, the rarest first."""
    alike = defaultdict(list)
    for who, state in states:
        alike[state].append(who)
    shown = sorted(filter(None, alike), key=lambda state: len(alike[state]))[:_STATES_SHOWN]
    lines = [f"{name(alike[state])}: {state}" for state in shown]
    return ["\n  ".join([headline, *lines])] if lines else []


def _some(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if names[1:] else names[0]


def _state_of(process: Process) -> str:
    if process.error and not process.stack:
        return f"raises {process.error.message}"
    if process.stack:
        place = f"{'has moved on to' if process.moved else 'stands at'} {site_of(process.stack)[0]}"
        return f"{place}, and waits for peers" if process.waits else place
    if process.stuck_watchdog:
        return "reports a stuck watchdog"
    timeouts = [wait for wait in process.waits if wait.symptom is Symptom.TIMEOUT]
    return f"times out in {timeouts[0].op or 'a call'}" if timeouts else ""


def _end_of(trace: Trace) -> str:
    """Empty for a rank that has ended well. In a dump, the host runs ahead of its GPU."""
    call = None if (index := trace.last_call()) is None else trace.call_at(index)
    if trace.is_dump:
        call = next((call for call in trace.calls() if call.pending), None)
    if trace.ending is Ending.RAISED:
        return f"raised {trace.error}"
    if call is None:
        return "has not finished" if trace.ending is Ending.STOPPED and not trace.is_dump else ""
    place = f" at {call.site[0]}" if call.site else ""
    return f"last seen in {describe(call, values=False)} on {label(call.group)}{place}"

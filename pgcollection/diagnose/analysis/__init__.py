"""The one analysis: evidence of any kind goes in, and a report comes out. It is pure.

    traces, dumps ──replay──┐
                            ├──▶ graph ──rules──▶ findings
    logs, stacks ───waits───┘

`mismatches` compares the calls that meet, and `grid` says whom a group holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pgcollection.diagnose.analysis import rules
from pgcollection.diagnose.analysis.grid import KnownGrid, learn_grid
from pgcollection.diagnose.analysis.mismatches import crossed_sends
from pgcollection.diagnose.analysis.replay import graph_of_traces
from pgcollection.diagnose.analysis.waits import ReportedWaits
from pgcollection.diagnose.model import Ending, Evidence, Process, Symptom, Trace
from pgcollection.diagnose.report import REMEDIES, Finding, HangReport, Side, describe, label
from pgcollection.diagnose.sites import site_of
from pgcollection.grid.arguments import Arguments
from pgcollection.grid.ranges import name_ranks

_LOSS_TRACKER = ("reduce_aux_losses_tracker_across_ranks", "_sync_metrics")
_LOSS_TRACKER_REMEDY = (
    "Megatron hangs here if the stages' MoE loss trackers differ. pgcollection.reduce_moe_losses() "
    "cannot, and pgcollection.patch_megatron() installs it on megatron-core 0.16."
)
_STATES_SHOWN = 8
_UNRANKED = "These have no known rank. `pgcollection stacks` gives it, or a name like rank-3.txt."
_NO_CAUSE = "No rank is proven to cause a hang. Look also at the stacks, the GPUs and the network."
_MOVING = "Ranks got out of their waits between the two samples: the job is not stuck."
_ASK_NOW = "If the job still hangs, run `pgcollection stacks --to DIR` on every host and pass DIR."
_NEXT_RUN = """\
To settle it, run the job again under `pgcollection record --to DIR`, or with these variables, and \
pass DIR too:
    TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1
    TORCH_NCCL_DEBUG_INFO_TEMP_FILE=DIR/rank_"""


def analyse(evidence: Evidence, grid_arguments: Arguments | None = None) -> HangReport:
    """`grid_arguments` are the user's, and take the place of those in the log.

    Raises:
        GridError: They do not fit the evidence.
    """
    evidence = replace(evidence, notes=list(evidence.notes))
    grid = learn_grid(evidence, grid_arguments)
    found = rules.own_failures(evidence) + _in_traces(evidence)
    if evidence.has_several_jobs:
        evidence.notes.append("This is of several jobs. Pass one job's files alone.")
    elif not any(finding.suspects and not finding.hazard for finding in found):
        found += rules.raised_in_traces(evidence) or _in_logs(evidence, grid)

    findings = list(_merged(found, grid))
    is_cleared = not findings and _has_ended_well(evidence)
    if not is_cleared:
        evidence.notes += _leads(evidence, findings)
    return HangReport(
        findings,
        _first_look(findings, grid) if findings else None,
        rank_count=len({trace.rank for trace in evidence.traces} | evidence.processes.keys()),
        call_count=sum(1 for trace in evidence.traces for _ in trace.calls()),
        notes=evidence.notes,
        complete=evidence.complete and (is_cleared or bool(findings)),
    )


def _in_traces(evidence: Evidence) -> list[Finding]:
    graph = graph_of_traces(evidence)
    findings = rules.proven_causes(graph)
    if not findings and not graph.hazards:
        findings = crossed_sends(evidence.traces)
    findings = findings or rules.likely_causes(graph) or rules.unaccounted(graph)
    # An exception that passes through a `finally` looks handled, until it ends the rank.
    handled = {t.rank: t.handled for t in evidence.traces if t.handled not in ("", t.error)}
    for finding in findings:
        _tell_of_handled_errors(finding, handled)
    return findings + rules.hazards(graph, findings)


def _in_logs(evidence: Evidence, grid: KnownGrid) -> list[Finding]:
    """The rules are tried in turn, the surest first, until one finds something."""
    if findings := rules.reported_mismatch(evidence):
        return findings
    graph = ReportedWaits(evidence, grid).graph()
    findings = rules.proven_causes(graph) or rules.likely_causes(graph)
    if not findings:
        findings = rules.broken_links(evidence) + rules.named_processes(evidence)
        findings += rules.stuck_watchdogs(evidence, grid.world_size)
        if findings:
            return findings
        findings = rules.unaccounted(graph)
    if findings and not findings[0].kind.endswith("mismatch"):
        told = [rank for each in findings for side in each.sides for rank in side.ranks]
        findings[0].sides += rules.waiting_behind(graph, told)
    return findings or rules.unexplained_waits(graph)


def _tell_of_handled_errors(finding: Finding, handled: Mapping[int, str]) -> None:
    """An exception that a rank went on from is no fault, but may be why it is out of step."""
    ranks = [rank for rank in finding.ranks if rank in handled]
    if not ranks or ranks == finding.ranks or finding.hazard:
        return
    for side in finding.sides:
        if side.ranks[0] in handled:
            side.action += f", after it handled {handled[side.ranks[0]]}"
    if set(ranks) <= set(finding.suspects):
        finding.suspects = ranks
        finding.reason = f"on its way to the hang it handled {handled[ranks[0]]}"


def _merged(found: list[Finding], grid: KnownGrid) -> Iterator[Finding]:
    """One finding for each fault in the code, however many parallel groups ran into it."""
    instances = defaultdict(list)
    for finding in found:
        sites = frozenset(side.site for side in finding.sides if side.site)
        instances[finding.title, finding.summary, finding.hazard, sites].append(finding)
    for (*_, sites), alike in instances.items():
        sides: dict[object, Side] = {}
        for side in (side for finding in alike for side in finding.sides):
            key = label(side.group), side.action, side.site
            sides.setdefault(key, replace(side, ranks=[])).ranks += side.ranks
        groups = {group for finding in alike for group in finding.groups}
        merged = replace(alike[0], sides=[grid.locate(side, groups) for side in sides.values()])
        merged.suspects = sorted({rank for finding in alike for rank in finding.suspects})
        merged.remedy = merged.remedy or REMEDIES[merged.kind]
        if merged.kind != "rank-failure":
            if len(merged.suspects) >= grid.world_size:
                # All ranks are involved alike. Look at one instance, if that leaves any out.
                fewer = min(sorted(finding.suspects) for finding in alike if finding.suspects)
                merged.suspects = [] if len(fewer) >= grid.world_size > 2 else fewer
            if any(frame.function.endswith(_LOSS_TRACKER) for site in sites for frame in site):
                merged.remedy += f" {_LOSS_TRACKER_REMEDY}"
        yield merged


def _first_look(findings: list[Finding], grid: KnownGrid) -> Side:
    """A rank's own failure comes before all else, and a hazard after all else."""
    named = [finding for finding in findings if finding.suspects]
    failed = [finding for finding in named if finding.kind == "rank-failure"]
    leading = failed or [finding for finding in named if not finding.hazard] or named
    first, ranks = (leading or findings)[0], [rank for each in leading for rank in each.suspects]
    reason = first.reason or f"{first.title}, where {first.summary}"
    return grid.locate(Side(ranks, reason, hosts=list(first.hosts)), ())


def _has_ended_well(evidence: Evidence) -> bool:
    """A job that hangs with no timeout prints nothing, so only its calls can clear it."""
    if evidence.ended or evidence.aborted or evidence.crashed or evidence.stopped_by:
        return False
    for each in evidence.everyone:
        if each.waits or each.stack or each.launched or each.is_alive:
            return False
    is_open = any(trace.ending is Ending.CUT or _end_of(trace) for trace in evidence.traces)
    return bool(evidence.traces) and not is_open and not evidence.damage


def _leads(evidence: Evidence, findings: list[Finding]) -> Iterator[str]:
    """For a job that is not cleared: where it stands, and where more evidence lies."""
    unsettled = [each for each in findings if each.kind != "rank-failure" or not each.suspects]
    is_open = not findings or any(not f.hosts and (f.inferred or not f.suspects) for f in unsettled)
    has_stacks = any(process.stack for process in evidence.processes.values())
    if len(unsettled) == len(findings):
        yield from _listing(_UNRANKED, ((p.name, _state_of(p)) for p in evidence.unranked))
    if is_open and evidence.stopped_by:
        yield f"The job was stopped from outside, perhaps before a timeout: {evidence.stopped_by}."
    if all(each.hazard or not each.sides for each in findings):  # Then this is the best lead left.
        states = [(trace.rank, _end_of(trace)) for trace in evidence.traces]
        states += [(rank, _state_of(process)) for rank, process in evidence.processes.items()]
        yield from _listing(_MOVING if evidence.is_moving else _NO_CAUSE, states)
    if is_open and not (evidence.traces or evidence.is_moving or evidence.has_several_jobs):
        # What is there already comes first. Only failing that, what a second hang would give.
        at_hand = list(evidence.elsewhere.values())
        if not (evidence.ended or evidence.aborted or evidence.stopped_by or has_stacks):
            at_hand.append(_ASK_NOW)
        yield from at_hand or [_NEXT_RUN]


def _listing(headline: str, states: Iterable[tuple[Any, str]]) -> list[str]:
    """The ranks, or the names of the processes, that are in each state. The rarest come first."""
    alike, lines = defaultdict(list), []
    for who, state in states:
        alike[state].append(who)
    for state in sorted(filter(None, alike), key=lambda state: len(alike[state]))[:_STATES_SHOWN]:
        first, *others = alike[state]
        names = f"{first} and {len(others)} more" if others else first
        lines.append(f"{name_ranks(alike[state]) if isinstance(first, int) else names}: {state}")
    return ["\n  ".join([headline, *lines])] if lines else []


def _state_of(process: Process) -> str:
    if process.error:
        return f"raises {process.error.message}"
    if process.stack:
        place = f"{'has moved on to' if process.moved else 'stands at'} {site_of(process.stack)[0]}"
        return f"{place}, and waits for peers" if process.waits else place
    if process.stuck_watchdog:
        return "reports a stuck watchdog"
    if timeouts := [wait for wait in process.waits if wait.symptom is Symptom.TIMEOUT]:
        return f"times out in {timeouts[0].op or 'a call'}"
    return f"ends with exit code {process.exit_code}" if process.exit_code else ""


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

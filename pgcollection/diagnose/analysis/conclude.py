"""The one analysis: evidence of any kind goes in, and a report comes out.

traces, dumps ──replay──▶ from_traces ──┐
                                        ├──▶ graph ──rules──▶ faults ──findings──▶ report
logs, stacks ───────────▶ from_logs ────┘
"""

from collections.abc import Sequence
from dataclasses import replace

from pgcollection.diagnose.analysis import failures, notes, rules
from pgcollection.diagnose.analysis.faults import Fault
from pgcollection.diagnose.analysis.findings import HangFinding, RankLocator, gather_findings
from pgcollection.diagnose.analysis.from_logs import graph_of
from pgcollection.diagnose.analysis.from_traces import faults_in_traces
from pgcollection.diagnose.analysis.grid import KnownGrid, learn_grid, ranks_in_a_replica
from pgcollection.diagnose.errors import is_own_error
from pgcollection.diagnose.model import Ending, Evidence, JobLog, LoggedError, Trace
from pgcollection.diagnose.report import HangReport, Suspects
from pgcollection.grid.arguments import Arguments


def analyse(evidence: Evidence, grid_arguments: Arguments | None = None) -> HangReport:
    """`grid_arguments` are the user's, and take the place of those in the log.

    Raises:
        GridError: They do not fit the evidence.
    """
    traces, log = evidence.traces, evidence.log or JobLog()
    remarks: list[str] = []
    world_size = _world_size(evidence, grid_arguments or log.grid)
    grid = learn_grid(log, world_size, grid_arguments or Arguments(), remarks)

    faults = failures.own_failures(log) + faults_in_traces(evidence)
    faults = [_with_handled_errors(fault, traces) for fault in faults]
    if log.has_several_jobs:
        remarks.append("This is of several jobs. Pass one job's files, to have its ranks compared.")
    elif not any(fault.suspects and not fault.hazard for fault in faults):
        faults += _raised(traces) or _faults_in_log(log, grid)

    locator = RankLocator(evidence, grid)
    findings = gather_findings(faults, locator, world_size)
    is_cleared = not findings and _has_ended_well(evidence)
    remarks += [*notes.unjudged_receives(traces), *evidence.notes]
    if not is_cleared:
        remarks += _leads(evidence, findings)
    return HangReport(
        findings,
        _suspects(findings, locator),
        rank_count=len({trace.rank for trace in traces} | log.ranks.keys()),
        call_count=sum(1 for trace in traces for _ in trace.calls()),
        notes=remarks,
        complete=evidence.complete and not evidence.unread and (bool(findings) or is_cleared),
        from_logs_only=evidence.log is not None and not traces,
    )


def _world_size(evidence: Evidence, grid_arguments: Arguments) -> int:
    """If nothing states it, the least that holds every rank seen and a whole grid."""
    log = evidence.log or JobLog()
    stated = evidence.world_size or log.world_size or 0
    least = max(log.least_world_size, len(evidence.traces), 1)
    if stated >= least:
        return stated
    step = ranks_in_a_replica(grid_arguments)
    return -(-least // step) * step


def _raised(traces: Sequence[Trace]) -> list[Fault]:
    own = (trace for trace in traces if trace.error and is_own_error(trace.error))
    return [failures.exception(trace.rank, LoggedError(trace.error)) for trace in own]


def _faults_in_log(log: JobLog, grid: KnownGrid) -> list[Fault]:
    if reported := list(failures.reported_mismatch(log)):
        return reported
    faults = [] if log.size_error else rules.faults_in(graph_of(log, grid))
    if any(fault.kind != "timeout" for fault in faults):
        return faults
    named = [*failures.named_hosts(log), *failures.stuck_watchdogs(log, grid.world_size)]
    return named or faults or list(failures.unexplained_exits(log))


def _with_handled_errors(fault: Fault, traces: Sequence[Trace]) -> Fault:
    """An exception that a rank went on from is no fault, but may be why it is out of step."""
    involved = {action.rank for action in fault.actions}
    handled = {t.rank: t.handled for t in traces if t.handled and t.rank in involved}
    if not handled or len(handled) == len(involved) or fault.hazard:
        return fault
    actions = []
    for action in fault.actions:
        after = f", after it handled {handled[action.rank]}" if action.rank in handled else ""
        actions.append(action._replace(action=action.action + after))
    if not handled.keys() <= set(fault.suspects):
        return replace(fault, actions=tuple(actions))
    reason = f"on its way to the hang it handled {handled[min(handled)]}"
    return replace(fault, actions=tuple(actions), suspects=list(handled), reason=reason)


def _has_ended_well(evidence: Evidence) -> bool:
    """A job that hangs with no timeout prints nothing, so only its calls can clear it."""
    log = evidence.log or JobLog()
    processes = [*log.ranks.values(), *log.unranked]
    if log.ended or log.aborted or log.crashed or log.stopped_by or log.damage:
        return False
    if log.communicators or log.broken_links:
        return False
    if any(p.waits or p.stack or p.stuck_watchdog or p.saw_timeout for p in processes):
        return False
    return bool(evidence.traces) and all(
        not notes.open_call(trace) if trace.is_dump else trace.ending is Ending.FINISHED
        for trace in evidence.traces
    )


def _leads(evidence: Evidence, findings: list[HangFinding]) -> list[str]:
    """For a job that is not cleared: what is left unexplained, and how to explain it."""
    log = evidence.log or JobLog()
    leads: list[str] = []
    if not any(finding.kind == "rank-failure" and finding.suspects for finding in findings):
        leads += notes.unranked(log)
    is_open = not findings or any(map(_is_open, findings))
    if is_open and log.stopped_by:
        leads.append(
            f"The job was stopped from outside: {log.stopped_by}. If it hung, its timeout may not "
            "have run out by then."
        )
    if all(finding.hazard for finding in findings):
        leads += notes.last_seen(evidence.traces, log)
    if not findings and not leads and not evidence.traces and not log.has_several_jobs:
        leads.append("The log shows no rank in a call, but a job can hang without a word.")
    if is_open and not evidence.traces and not log.is_moving and not log.has_several_jobs:
        leads += notes.more_evidence(log)
    return leads


def _is_open(finding: HangFinding) -> bool:
    if finding.hosts or (finding.kind == "rank-failure" and finding.suspects):
        return False
    return bool(finding.inferred or not finding.suspects)


def _suspects(findings: list[HangFinding], locator: RankLocator) -> Suspects:
    """A rank's own failure comes before all else, and a hazard after all else."""
    failed = [finding for finding in findings if finding.kind == "rank-failure"]
    certain = [finding for finding in findings if not finding.hazard]
    for candidates in (failed, certain, findings):
        if leading := [finding for finding in candidates if finding.suspects]:
            ranks = sorted({rank for finding in leading for rank in finding.suspects})
            coordinates = locator.coordinates(dict.fromkeys(ranks))
            return Suspects(ranks, coordinates, locator.hosts(ranks), _reason(leading[0]))
    if not findings:
        return Suspects()
    return Suspects(hosts=list(findings[0].hosts), reason=_reason(findings[0]))


def _reason(finding: HangFinding) -> str:
    return finding.reason or f"{finding.title}, where {finding.summary}"

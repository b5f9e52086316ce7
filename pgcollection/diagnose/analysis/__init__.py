"""The one analysis: evidence of any kind goes in, and a report comes out. It is pure.

    traces, dumps ──replay──┐
                            ├──▶ graph ──rules──▶ findings
    logs, stacks ───waits───┘

`failures` has the rules that need no graph, and `mismatches` those on calls that meet.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from pgcollection.diagnose.analysis import failures, notes, rules
from pgcollection.diagnose.analysis.grid import KnownGrid, learn_grid
from pgcollection.diagnose.analysis.mismatches import crossed_sends
from pgcollection.diagnose.analysis.replay import graph_of_traces
from pgcollection.diagnose.analysis.waits import graph_of_logs
from pgcollection.diagnose.model import Evidence
from pgcollection.diagnose.report import Finding, HangReport, Side, label
from pgcollection.grid.arguments import Arguments

_LOSS_TRACKER = ("reduce_aux_losses_tracker_across_ranks", "_sync_metrics")
_LOSS_TRACKER_REMEDY = (
    "Megatron hangs here if the stages' MoE loss trackers differ. pgcollection.reduce_moe_losses() "
    "cannot, and pgcollection.patch_megatron() installs it on megatron-core 0.16."
)


def analyse(evidence: Evidence, grid_arguments: Arguments | None = None) -> HangReport:
    """`grid_arguments` are the user's, and take the place of those in the log.

    Raises:
        GridError: They do not fit the evidence.
    """
    evidence = replace(evidence, notes=list(evidence.notes))
    grid = learn_grid(evidence, grid_arguments)
    found = failures.own_failures(evidence) + _in_traces(evidence)
    if evidence.has_several_jobs:
        evidence.notes.append("This is of several jobs. Pass one job's files alone.")
    elif not any(finding.suspects and not finding.hazard for finding in found):
        found += failures.raised_in_traces(evidence) or _in_logs(evidence, grid)

    findings = list(_merged(found, grid))
    is_cleared = not findings and notes.has_ended_well(evidence)
    if not is_cleared:
        evidence.notes += notes.leads(evidence, findings)
    return HangReport(
        findings,
        _lead(findings, grid) if findings else None,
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
    findings = findings or rules.likely_causes(graph)
    handled = {trace.rank: trace.handled for trace in evidence.traces if trace.handled}
    for finding in findings:
        _tell_of_handled_errors(finding, handled)
    return findings + rules.hazards(graph, findings)


def _in_logs(evidence: Evidence, grid: KnownGrid) -> list[Finding]:
    """The surest rule that finds anything is the last one tried."""
    if findings := failures.reported_mismatch(evidence):
        return findings
    graph = graph_of_logs(evidence, grid)
    if findings := rules.proven_causes(graph) or rules.likely_causes(graph):
        if not findings[0].kind.endswith("mismatch"):
            told = [rank for each in findings for side in each.sides for rank in side.ranks]
            findings[0].sides += rules.waiting_behind(graph, told)
        return findings
    findings = failures.broken_links(evidence) + failures.named_processes(evidence)
    findings += failures.stuck_watchdogs(evidence, grid.world_size)
    return findings or rules.unexplained_waits(graph) or failures.unexplained_exits(evidence)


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
        if merged.kind != "rank-failure":
            if len(merged.suspects) >= grid.world_size:
                # All ranks are involved alike. Look at one instance, if that leaves any out.
                fewer = min(sorted(finding.suspects) for finding in alike if finding.suspects)
                merged.suspects = [] if len(fewer) >= grid.world_size > 2 else fewer
            if any(frame.function.endswith(_LOSS_TRACKER) for site in sites for frame in site):
                merged.advice = f"{merged.remedy} {_LOSS_TRACKER_REMEDY}"
        yield merged


def _lead(findings: list[Finding], grid: KnownGrid) -> Side:
    """A rank's own failure comes before all else, and a hazard after all else."""
    named = [finding for finding in findings if finding.suspects]
    failed = [finding for finding in named if finding.kind == "rank-failure"]
    leading = failed or [finding for finding in named if not finding.hazard] or named
    first, ranks = (leading or findings)[0], [rank for each in leading for rank in each.suspects]
    reason = first.reason or f"{first.title}, where {first.summary}"
    return grid.locate(Side(ranks, reason, hosts=list(first.hosts)), ())

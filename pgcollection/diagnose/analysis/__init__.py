"""The one analysis: evidence of any kind goes in, and a report comes out. It is pure.

    traces, dumps ──replay──┐
                            ├──▶ graph ──rules──▶ findings
    logs, stacks ───waits───┘

`mismatches` compares the calls that meet, and `grid` says whom a group holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from pgcollection.diagnose.analysis import rules
from pgcollection.diagnose.analysis.grid import KnownGrid, learn_grid
from pgcollection.diagnose.analysis.mismatches import crossed_sends
from pgcollection.diagnose.analysis.replay import graph_of_traces
from pgcollection.diagnose.analysis.waits import ReportedWaits
from pgcollection.diagnose.model import Ending, Evidence, Group, Process, Symptom, Trace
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

    # One finding for each fault in the code, however many parallel groups ran into it.
    instances = defaultdict(list)
    for finding in found:
        sites = frozenset(side.site for side in finding.sides if side.site)
        instances[finding.title, finding.summary, finding.hazard, sites].append(finding)
    report = HangReport([_merged(alike, grid) for alike in instances.values()], evidence.notes)
    report.rank_count = len({trace.rank for trace in evidence.traces} | evidence.processes.keys())
    report.call_count = sum(len(trace.calls()) for trace in evidence.traces)
    is_cleared = not found and _has_ended_well(evidence)
    report.complete = evidence.complete and (is_cleared or bool(found))
    if not is_cleared:
        report.notes += _leads(evidence, report.findings)
    if found:
        report.lead = grid.locate(_first_look(report.findings), ())
    return report


def _in_traces(evidence: Evidence) -> list[Finding]:
    graph = graph_of_traces(evidence)
    findings = rules.proven_causes(graph)
    if not findings and not graph.hazards:
        findings = crossed_sends(evidence.traces)
    findings = findings or rules.likely_causes(graph) or rules.unaccounted(graph)

    # An exception that a rank went on from is no fault, but may be why it is out of step. One that
    # passes through a `finally` looks handled too, until it ends the rank.
    handled = {t.rank: t.handled for t in evidence.traces if t.handled not in ("", t.error)}
    for finding in findings:
        ranks = [rank for rank in finding.ranks if rank in handled]
        if not ranks or ranks == finding.ranks or finding.hazard:
            continue
        for side in finding.sides:
            if side.ranks[0] in handled:
                side.action += f", after it handled {handled[side.ranks[0]]}"
        if set(ranks) <= set(finding.suspects):
            finding.suspects = ranks
            finding.reason = f"on its way to the hang it handled {handled[ranks[0]]}"
    return findings + rules.hazards(graph, findings)


def _in_logs(evidence: Evidence, grid: KnownGrid) -> list[Finding]:
    """The rules are tried in turn, the surest first, until one finds something."""
    if findings := rules.reported_mismatch(evidence):
        return findings
    graph = ReportedWaits(evidence, grid).graph()
    findings, stated = rules.proven_causes(graph) or rules.likely_causes(graph), []
    if not findings:
        stated = rules.broken_links(evidence) + rules.named_processes(evidence)
        stated += rules.stuck_watchdogs(evidence, grid.world_size)
        findings = rules.unaccounted(graph)
    if findings and not findings[0].kind.endswith("mismatch"):
        findings[0].sides += rules.waiting_behind(graph, findings)
    return (stated + findings) or rules.unexplained_waits(graph)


def _merged(alike: list[Finding], grid: KnownGrid) -> Finding:
    sides: dict[object, Side] = {}
    groups, suspects = set[Group](), set[int]()
    for finding in alike:
        groups.update(finding.groups)
        suspects.update(finding.suspects)
        for side in finding.sides:
            key = label(side.group), side.action, side.site
            sides.setdefault(key, replace(side, ranks=[])).ranks += side.ranks
    merged = replace(alike[0], sides=[grid.locate(side, groups) for side in sides.values()])
    merged.suspects, merged.remedy = sorted(suspects), merged.remedy or REMEDIES[merged.kind]
    if merged.kind == "rank-failure":
        return merged
    if len(suspects) >= grid.world_size:
        # All ranks are involved alike. Look at one instance, if that leaves any out.
        fewer = min(sorted(finding.suspects) for finding in alike if finding.suspects)
        merged.suspects = [] if len(fewer) >= grid.world_size > 2 else fewer
    frames = chain.from_iterable(side.site for side in merged.sides)
    if any(frame.function.endswith(_LOSS_TRACKER) for frame in frames):
        merged.remedy += f" {_LOSS_TRACKER_REMEDY}"
    return merged


def _first_look(findings: list[Finding]) -> Side:
    """A rank's own failure comes before all else, and a hazard after all else."""
    named = [finding for finding in findings if finding.suspects]
    failed = [finding for finding in named if finding.kind == "rank-failure"]
    certain = [finding for finding in named if not finding.hazard]
    leading = failed or certain or named or [each for each in findings if each.hosts] or findings
    first = leading[0]
    reason = first.reason or f"{first.title}, where {first.summary}"
    return Side([r for each in leading for r in each.suspects], reason, hosts=list(first.hosts))


def _has_ended_well(evidence: Evidence) -> bool:
    """A job that hangs with no timeout prints nothing, so only its calls can clear it."""
    for each in evidence.everyone:
        if each.waits or each.stack or each.launched or each.is_alive:
            return False
    is_open = any(trace.ending is Ending.CUT or _end_of(trace) for trace in evidence.traces)
    is_troubled = evidence.is_over or evidence.crashed or evidence.damage
    return bool(evidence.traces) and not is_open and not is_troubled


def _leads(evidence: Evidence, findings: list[Finding]) -> Iterator[str]:
    """For a job that is not cleared: where it stands, and where more evidence lies."""
    is_open, has_failed = not findings, False
    for finding in findings:
        if finding.kind == "rank-failure" and finding.suspects:
            has_failed = True
        elif not finding.hosts and (finding.inferred or not finding.suspects):
            is_open = True
    if not has_failed:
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
        if not evidence.is_over and not any(each.stack for each in evidence.processes.values()):
            at_hand.append(_ASK_NOW)
        yield from at_hand or [_NEXT_RUN]


def _listing(headline: str, states: Iterable[tuple[Any, str]]) -> list[str]:
    """The ranks, or the names of the processes, that are in each state. The rarest come first."""
    alike, lines = defaultdict(list), []
    for who, state in states:
        alike[state].append(who)
    for state in sorted(filter(None, alike), key=lambda state: len(alike[state]))[:_STATES_SHOWN]:
        who, *others = alike[state]
        if isinstance(who, int):
            who = name_ranks(alike[state])
        elif others:
            who += f" and {len(others)} more"
        lines.append(f"{who}: {state}")
    return ["\n  ".join([headline, *lines])] if lines else []


def _state_of(process: Process) -> str:
    if process.error:
        return f"raises {process.error.message}"
    if process.stack:
        place = f"{'has moved on to' if process.moved else 'stands at'} {site_of(process.stack)[0]}"
        return f"{place}, and waits for peers" if process.waits else place
    if process.stuck_watchdog:
        return "reports a stuck watchdog"
    if timeouts := process.waits_with(Symptom.TIMEOUT):
        return f"times out in {timeouts[0].op or 'a call'}"
    return f"ends with exit code {process.exit_code}" if process.exit_code else ""


def _end_of(trace: Trace) -> str:
    """Empty for a rank that has ended well. In a dump, the host runs ahead of its GPU."""
    if trace.ending is Ending.RAISED:
        return f"raised {trace.error}"
    if trace.is_dump:
        call = next((call for call in trace.calls() if call.pending), None)
        if call is None:
            return ""
    elif (index := trace.last_call()) is not None:
        call = trace.call_at(index)
    else:
        return "has not finished" if trace.ending is Ending.STOPPED else ""
    place = f" at {call.site[0]}" if call.site else ""
    return f"last seen in {describe(call, values=False)} on {label(call.group)}{place}"

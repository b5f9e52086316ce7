"""Causes that the evidence states outright. The other ranks' waits follow from these."""

from collections import Counter

from pgcollection.diagnose.analysis.mismatches import disagreement
from pgcollection.diagnose.errors import is_own_error
from pgcollection.diagnose.model import Evidence, Process, Site, Symptom
from pgcollection.diagnose.report import Finding, Side, describe
from pgcollection.diagnose.sites import entered_call, site_of
from pgcollection.grid.ranges import name_ranks

_CRASH = "Set PYTHONFAULTHANDLER=1 to have the rank print where it crashed."
_SIGNALS = {  # Those that no launcher sends first, as Linux numbers them.
    -9: ("SIGKILL", "That is most often the kernel's out-of-memory killer: see that host's dmesg."),
    -7: ("SIGBUS", "That is most often a full /dev/shm, or a mapped file that went away."),
    -4: ("SIGILL", _CRASH),
    -8: ("SIGFPE", _CRASH),
    -11: ("SIGSEGV", _CRASH),
}
_FROZEN = "See that host's dmesg, and whether the process is there, stopped or swapped out."
_NAMES_SHOWN = 4


def own_failures(evidence: Evidence) -> list[Finding]:
    """What ended a rank; failing that, exceptions that a rank printed on its way to the hang."""
    others_wait = bool(evidence.symptoms)
    others_in_step = not all(map(_only_in_barriers, evidence.processes.values()))
    sure, likely = [], []
    for rank, process in sorted(evidence.processes.items()):
        error, code = process.error, 0 if process.waits else process.exit_code or 0
        # It never joined its peers again, or went to a barrier without them, as in a `finally`.
        left_the_step = not process.waits or (others_in_step and _only_in_barriers(process))
        if error and (error.fatal or code > 0):
            sure.append(_failure(rank, f"raises {error.message}", error.stack))
        elif code in _SIGNALS:
            name, advice = _SIGNALS[code]
            sure.append(_failure(rank, f"is killed by {name}", process.stack, advice))
        elif process.frozen:
            sure.append(_failure(rank, process.frozen, process.stack, _FROZEN))
        elif error and others_wait and left_the_step:
            likely.append(_failure(rank, f"raises {error.message}", error.stack))
    return sure or likely


def raised_in_traces(evidence: Evidence) -> list[Finding]:
    own = [trace for trace in evidence.traces if trace.error and is_own_error(trace.error)]
    return [_failure(trace.rank, f"raises {trace.error}") for trace in own]


def _only_in_barriers(process: Process) -> bool:
    return all(entered_call(wait.stack).endswith("barrier") for wait in process.waits)


def _failure(rank: int, action: str, stack: Site = (), advice: str = "") -> Finding:
    summary, sides = f"a rank {action.partition(':')[0]}", [Side([rank], action, site_of(stack))]
    finding = Finding("rank-failure", summary, sides, (), [rank], f"it {action}", advice=advice)
    finding.proved = "this is the rank's own failure, and no timeout or lost connection"
    finding.inferred = "that any timeouts and errors of the other ranks follow from it"
    return finding


def reported_mismatch(evidence: Evidence) -> list[Finding]:
    """Torch or Gloo compared the calls itself, but names neither the group nor the peer's rank."""
    finding = Finding("size-mismatch", "the members of one group are in different calls", [])
    if not (quoted := [call for process in evidence.everyone for call in process.mismatch]):
        finding.sides, finding.proved = _exits(evidence), evidence.size_error
        finding.advice = "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL, which names the call and sizes."
        return [finding] if evidence.size_error else []
    among_all, own = disagreement(dict(enumerate(quoted))), {}
    finding.kind = among_all.kind if among_all else "op-mismatch"
    finding.proved = "torch found " + " against ".join(map(describe, quoted[:2]))
    for rank, process in sorted(evidence.processes.items()):
        if process.mismatch:
            own[rank] = process.mismatch[0]
            stacks = (wait.stack for wait in process.waits if wait.symptom is Symptom.ERROR)
            finding.sides.append(Side([rank], describe(own[rank]), site_of(next(stacks, ()))))
    among_ranks = own and disagreement(own)
    # In a tie, a rank that did not get to print would decide which side is the odd one.
    if among_ranks and not len(among_ranks.suspects) == len(own) < evidence.least_world_size:
        finding.suspects = among_ranks.suspects
    return [finding]


def broken_links(evidence: Evidence) -> list[Finding]:
    """One bad host is at an end of every broken link. Of a single link, either end may be bad."""
    links = sorted(evidence.broken_links)
    ends = Counter(host for link in links for host in reversed(link) if host)
    finding, most = Finding("network", "InfiniBand transfers fail", []), max([0, *ends.values()])
    finding.hosts = [host for host, count in ends.items() if count == most]
    routes = [f"{host or 'a host'} to {peer}" for host, peer in links[:_NAMES_SHOWN]]
    finding.proved = f"NCCL reports failed transfers from {', '.join(routes)}"
    finding.inferred = "that the host or its link failed, and not just a process on it"
    return [finding] if links else []


def named_processes(evidence: Evidence) -> list[Finding]:
    """NCCL names processes whose ranks the evidence may not give: dead ones, and those that lag."""
    # One that is ahead on some communicator waits there.
    behind = [p for p in evidence.unranked if all(n < t.most for t, n in p.launched.items())]
    most = max((len(process.launched) for process in behind), default=0)
    frozen = [process for process in evidence.unranked if process.frozen]
    if not (odd := frozen or [process for process in behind if len(process.launched) == most > 0]):
        return []
    reason = f"{odd[0].name} {odd[0].frozen or 'has launched fewer calls than its peers'}"
    finding = Finding("rank-failure" if frozen else "missing-rank", reason, [], reason=reason)
    finding.hosts = sorted({process.host for process in odd})
    finding.proved = f"that holds for {', '.join(each.name for each in odd[:_NAMES_SHOWN])}"
    finding.inferred = "" if frozen else "that the job is stuck. Counts differ while it runs, too"
    finding.advice = "Pass the folder of `pgcollection stacks` too, which gives its rank and stack."
    return [finding]


def stuck_watchdogs(evidence: Evidence, world_size: int) -> list[Finding]:
    """Where no rank could report a call. A stuck collective can block the watchdog too, so only a
    minority is blamed, in a job that the launcher ended before the rest had complained.
    """
    ranks = sorted(rank for rank, process in evidence.processes.items() if process.stuck_watchdog)
    summary = f"NCCL's watchdog is stuck on {name_ranks(ranks)}, so it could report no call"
    finding = Finding("stuck-watchdog", summary, [Side(ranks, "reports a stuck watchdog")])
    finding.proved = "the heartbeat monitor saw the watchdog stand still"
    finding.inferred = "that the cause is on that rank. A stuck collective can block CUDA calls too"
    if evidence.ended and not evidence.damage and world_size - len(ranks) >= max(len(ranks), 2):
        finding.suspects = ranks
    return [finding] if ranks and evidence.symptoms <= {Symptom.HINT} else []


def unexplained_exits(evidence: Evidence) -> list[Finding]:
    """torchrun lists the rank that it noticed first, which may have failed because of another."""
    finding = Finding("rank-failure", "the log does not say why the job failed", _exits(evidence))
    finding.proved = "these ranks ended so, but any other rank may have failed before them"
    finding.advice = "Pass the output of the ranks too: this is only the launcher's."
    return [finding] if finding.sides and not evidence.symptoms else []


def _exits(evidence: Evidence) -> list[Side]:
    codes = sorted((rank, p.exit_code) for rank, p in evidence.processes.items() if p.exit_code)
    return [Side([rank], f"ends with exit code {code}") for rank, code in codes]

"""Causes that a log states outright. The other ranks' waits follow from these."""

import signal
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from pgcollection.diagnose.analysis.compare import disagreement
from pgcollection.diagnose.analysis.faults import Fault, RankAction, describe
from pgcollection.diagnose.model import JobLog, LoggedError, ProcessLog, Site, Symptom
from pgcollection.diagnose.sites import entered_call, site_of
from pgcollection.grid.ranges import name_ranks

_CRASH_REMEDY = "Set PYTHONFAULTHANDLER=1 to have the rank print where it crashed."
_SIGNALS = {
    9: ("SIGKILL", "That is most often the kernel's out-of-memory killer: see dmesg on that host."),
    11: ("SIGSEGV", _CRASH_REMEDY),
    7: ("SIGBUS", "That is most often a full /dev/shm, or a mapped file that went away."),
    4: ("SIGILL", _CRASH_REMEDY),
    8: ("SIGFPE", _CRASH_REMEDY),
}
_FROZEN_REMEDY = "See that host's dmesg, and whether the process is there, stopped or swapped out."
_LINKS_SHOWN = 4


def own_failures(log: JobLog) -> list[Fault]:
    """Exceptions that ended a rank, and signals that no launcher sent; failing those, exceptions
    that a rank printed on its way to the hang.
    """
    others_wait = any(process.waits for process in log.ranks.values())
    others_in_step = not all(map(_only_in_barriers, log.ranks.values()))
    sure, likely = [], []
    for rank, process in log.ranks.items():
        error = process.error
        if error and (error.fatal or _exited_with_it(process)):
            sure.append(exception(rank, error))
        elif process.exit_code and -process.exit_code in _SIGNALS and not process.waits:
            name, remedy = _SIGNALS[-process.exit_code]
            proved = "torchrun saw the rank die of this signal before it stopped the others"
            sure.append(_failure(rank, f"is killed by {name}", process.stack, remedy, proved))
        elif process.frozen:
            proved = "the process does not run"
            sure.append(_failure(rank, process.frozen, process.stack, _FROZEN_REMEDY, proved))
        elif error and others_wait and _left_the_step(process, others_in_step):
            likely.append(exception(rank, error))
    inferred = "that the other ranks' timeouts and errors follow from it" if others_wait else ""
    return [replace(fault, inferred=inferred) for fault in sure or likely]


def _exited_with_it(process: ProcessLog) -> bool:
    return (process.exit_code or 0) > 0 and not process.waits


def _left_the_step(process: ProcessLog, others_in_step: bool) -> bool:
    """It never joined its peers again, or went to a barrier without them, as in a `finally`."""
    return not process.waits or (others_in_step and _only_in_barriers(process))


def _only_in_barriers(process: ProcessLog) -> bool:
    return all(entered_call(wait.stack).endswith("barrier") for wait in process.waits)


def exception(rank: int, error: LoggedError) -> Fault:
    remedy = (
        "Fix that exception first. If the rank handles it, it must still make every call that its "
        "peers make, or end the whole job."
    )
    proved = "the rank raised this exception, which is no timeout or lost connection"
    return _failure(rank, f"raises {error.message}", error.stack, remedy, proved)


def _failure(rank: int, words: str, stack: Site, remedy: str, proved: str) -> Fault:
    return Fault(
        "rank-failure",
        (),
        f"a rank {words.partition(':')[0]}",
        (RankAction(rank, words, site=site_of(stack)),),
        remedy,
        suspects=[rank],
        reason=f"it {words}",
        proved=proved,
    )


def stuck_watchdogs(log: JobLog, world_size: int) -> Iterator[Fault]:
    """Where no rank could report a call. A stuck collective can block the watchdog too, so only a
    minority is blamed, in a job that the launcher ended before the rest had complained.
    """
    ranks = [rank for rank, process in log.ranks.items() if process.stuck_watchdog]
    symptoms = {wait.symptom for process in log.ranks.values() for wait in process.waits}
    if ranks and symptoms <= {Symptom.HINT}:
        others = world_size - len(ranks)
        stand_out = log.ended and not log.damage and others >= max(len(ranks), 2)
        yield Fault(
            "stuck-watchdog",
            (),
            "NCCL's watchdog thread made no progress, so it could report no call",
            tuple(RankAction(rank, "reports that its watchdog is stuck") for rank in ranks),
            "A CUDA call blocked the watchdog: check that GPU (nvidia-smi, Xid lines in dmesg).",
            suspects=ranks if stand_out else (),
            reason=f"the watchdog is stuck on {name_ranks(ranks)}"
            + (", and on no other" if stand_out else ", and may be on others"),
            proved="the heartbeat monitor saw the watchdog stand still",
            inferred="that the cause is on that rank. A stuck collective can block CUDA calls too",
        )


def named_hosts(log: JobLog) -> Iterator[Fault]:
    """NCCL names hosts and processes, whose ranks the evidence may not give."""
    ends = Counter(host for link in sorted(log.broken_links) for host in link[::-1] if host)
    if ends:
        # One bad host is at an end of every broken link. Of a single link, either end may be bad.
        hosts = [host for host, count in ends.items() if count == max(ends.values())]
        links = [f"{host or 'a host'} to {peer}" for host, peer in sorted(log.broken_links)]
        yield Fault(
            "network",
            (),
            "InfiniBand transfers fail",
            (),
            "Check that host, its adapters and their links (ibstat, dmesg), or leave it out.",
            reason="NCCL's transfers fail there",
            proved=f"NCCL reports failed transfers from {', '.join(links[:_LINKS_SHOWN])}",
            inferred="that the host or its link failed, and not just a process on it",
            hosts=hosts,
        )
    lagging = {process: _lags(process, log) for process in log.unranked}
    most = max(lagging.values(), default=0)
    frozen = [process for process in log.unranked if process.frozen]
    if odd := frozen or [process for process, lags in lagging.items() if lags == most > 0]:
        words = odd[0].frozen or "has launched fewer calls than its peers"
        names = ", ".join(each.name for each in odd[:_LINKS_SHOWN])
        yield Fault(
            "rank-failure" if frozen else "missing-rank",
            (),
            f"a process {words}",
            (),
            "Pass the folder of `pgcollection stacks` too, which gives its rank and its stack.",
            reason=f"{odd[0].name} {words}",
            proved=f"that holds for {names}",
            inferred="" if frozen else "that the job is stuck. Counts differ while it runs, too",
            hosts=sorted({process.host for process in odd}),
        )


def _lags(process: ProcessLog, log: JobLog) -> int:
    """On how many communicators. None for a process that is ahead on one, and so waits there."""
    is_behind = [count < log.communicators[key][1] for key, count in process.launched.items()]
    return len(is_behind) if all(is_behind) else 0


def unexplained_exits(log: JobLog) -> Iterator[Fault]:
    """torchrun lists the rank that it noticed first, which may have failed because of another."""
    actions = tuple(
        RankAction(rank, _exit_words(process.exit_code))
        for rank, process in log.ranks.items()
        if process.exit_code
    )
    if log.size_error:
        yield Fault(
            "size-mismatch",
            (),
            f"the ranks pass different sizes to one call: {log.size_error}",
            actions,
            "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL, which names the call and both sizes.",
            proved="a rank aborted on a message that was too long, but either side may be at fault",
        )
    elif actions and not any(process.waits for process in log.ranks.values()):
        yield Fault(
            "rank-failure",
            (),
            "the job failed, and the log does not say why",
            actions,
            "Pass the output of the ranks too: this is only the launcher's.",
            proved="these ranks ended so, but any other rank may have failed before them",
        )


def _exit_words(exit_code: int) -> str:
    if exit_code > 0:
        return f"exits with status {exit_code}"
    return "aborts" if exit_code == -signal.SIGABRT else f"is killed by signal {-exit_code}"


def reported_mismatch(log: JobLog) -> Iterator[Fault]:
    """Torch compared the calls itself, but names the peer only by its place in an unnamed group."""
    own = {rank: p.mismatch[0] for rank, p in log.ranks.items() if p.mismatch}
    quoted = [call for p in (*log.ranks.values(), *log.unranked) for call in p.mismatch]
    if not quoted:
        return
    fault, among_ranks = disagreement(dict(enumerate(quoted))), own and disagreement(own)
    suspects = among_ranks.suspects if among_ranks else ()
    if len(suspects) == len(own) < log.least_world_size:
        suspects = ()  # A rank that did not get to print would decide which side is the odd one.
    actions = []
    for rank, call in own.items():
        errors = (wait.stack for wait in log.ranks[rank].waits if wait.symptom is Symptom.ERROR)
        actions.append(RankAction(rank, describe(call), site=site_of(next(errors, ()))))
    yield Fault(
        fault.kind if fault else "op-mismatch",
        (),
        "the members of one group are in different calls",
        tuple(actions),
        "Make every member issue the same call with the same sizes and dtypes, in the same order.",
        suspects=suspects,
        proved="torch found " + " against ".join(map(describe, quoted[:2])),
    )

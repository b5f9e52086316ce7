"""What a log format is, and what it writes its findings into."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import PurePath

from pgcollection.diagnose.model import MAX_WORLD_SIZE, JobLog, LoggedGroup, ProcessLog
from pgcollection.diagnose.sources.logs.lines import LineOrigin, LogLine

_MAX_UNRANKED = 1 << 14
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!node.)(?<!local.)rank[-_.]?(\d{1,6})(?!\d)")

TORN = "lines of the log are cut or wrapped"

Block = Generator[int | str, LogLine, None]
"""Reads a message of several lines: `line = yield writer` gives that writer's next line."""


@dataclass(frozen=True, eq=False)
class LogFormat:
    markers: tuple[str, ...]
    """`read` is called for each line that holds one of these texts, of 15 characters or more."""
    read: Callable[[LogLine, "LogBuilder"], Block | None]


class LaterLaunchError(Exception):
    """The line belongs to a restart. Only the first failure is of interest."""


@dataclass
class Launcher:
    """One torchrun, which is one node."""

    workers: set[int] = field(default_factory=set)
    failure: tuple[int, int] | None = None
    """The local rank that failed first, and its exit code."""
    was_signalled: bool = False
    """It stops its workers because it was told to, and not because one of them failed."""


class LogBuilder:
    def __init__(self) -> None:
        self.job = JobLog()
        self.file = ""
        self.launchers: defaultdict[tuple[str, str, int], Launcher] = defaultdict(Launcher)
        self.stopped_pids: set[tuple[str, str, int]] = set()
        """The workers that a launcher told to stop, each with the file and prefix of its line."""
        self.failed_at: float | None = None
        """When a launcher first saw the job fail, on the log's clock."""
        self.first_ranks: dict[str, int] = {}
        """The lowest rank on each host."""
        self.times_seen: Counter[object] = Counter()
        """For a format that reads only the first few of many like messages."""
        self.last_writers: dict[str, int] = {}
        """Behind each prefix, the rank that began torch's last message of several lines."""
        self.notes: list[str] = []
        self.nccl_size = 0
        self.nccl_ranks: dict[tuple[str, int], int] = {}
        """By address and pid, the places in a communicator of all `nccl_size` processes."""
        self._named: dict[tuple[str, int], ProcessLog] = {}
        self._ranks_of: defaultdict[tuple[str, LineOrigin], set[int]] = defaultdict(set)
        self._unranked: list[tuple[str, LineOrigin, ProcessLog]] = []

    def rank(self, rank: int) -> ProcessLog:
        if (process := self.job.ranks.get(rank)) is None:
            process = self.job.ranks[rank] = ProcessLog()
        return process

    def process(self, line: LogLine) -> ProcessLog:
        """The process that wrote the line. One with no rank tag may get its rank in `finish`."""
        if line.rank is None:
            process = ProcessLog(pid=line.origin.pid, host=line.origin.host)
            if len(self._unranked) < _MAX_UNRANKED:
                self._unranked.append((self.file, line.origin, process))
            return process
        self._ranks_of[self.file, line.origin].add(line.rank)
        process = self.rank(line.rank)
        process.host = process.host or line.origin.host
        return process

    def named_process(self, address: str, pid: int) -> ProcessLog:
        """One that another process tells of. It may get its rank in `finish`."""
        process = ProcessLog(f"process {pid} on {address}", pid, address)
        return self._named.setdefault((address, pid), process)

    def merge(self, process: ProcessLog, rank: int | None) -> None:
        if rank is None or not 0 <= rank < MAX_WORLD_SIZE:
            return self.job.unranked.append(process)
        into = self.rank(rank)
        for wait in process.waits:
            into.add_wait(wait)
        into.launched |= process.launched
        if process.stack:
            into.stack, into.works_at, into.moved = process.stack, process.works_at, process.moved
        for name in ("pid", "host", "frozen", "mismatch", "saw_timeout", "stuck_watchdog"):
            setattr(into, name, getattr(into, name) or getattr(process, name))
        if process.error and not (into.error and into.error.fatal):
            into.error = process.error

    def finish(self) -> JobLog:
        job = self.job
        by_pid = self._ranks_by_pid()
        if job.world_size not in (None, self.nccl_size):  # NCCL may span several jobs.
            self.nccl_ranks.clear()
        elif self.nccl_ranks:
            job.world_size = min(self.nccl_size, MAX_WORLD_SIZE)
        for key, process in self._named.items():
            self.merge(process, self.nccl_ranks.get(key, by_pid.get(process.pid)))
        numbers_are_ranks = self._numbers_are_ranks()
        for file, origin, process in self._unranked:
            rank = by_pid.get(process.pid)
            if rank is None:
                rank = self._rank_of(file, origin, numbers_are_ranks)
            process.name = process.name or origin.label.rstrip(":") or PurePath(file).name
            self.merge(process, rank)
        self._apply_launchers()
        self._check_coverage()
        self._place_desync_reports()
        if job.damage == TORN:
            self.notes.append(f"Not all was read: {TORN}. Pass it as the job wrote it.")
        job.least_world_size = max(job.least_world_size, max(job.ranks, default=-1) + 1)
        job.stopped_count = len(self.stopped_pids)
        return job

    def _ranks_by_pid(self) -> dict[int | None, int]:
        """Only pids that no two hosts have in common."""
        ranks: defaultdict[int | None, list[int]] = defaultdict(list)
        for rank, process in self.job.ranks.items():
            if process.pid is not None:
                ranks[process.pid].append(rank)
        return {pid: found[0] for pid, found in ranks.items() if len(found) == 1}

    def _numbers_are_ranks(self) -> bool:
        """Slurm's task numbers and torchrun's local ranks are, if no line shows otherwise."""
        if len(self.launchers) > 1 or any(label for _, label, _ in self.launchers):
            return False
        seen = self._ranks_of.items()
        return all(origin.number is None or ranks == {origin.number} for (_, origin), ranks in seen)

    def _rank_of(self, file: str, origin: LineOrigin, numbers_are_ranks: bool) -> int | None:
        tagged = self._ranks_of.get((file, origin), set())
        path = PurePath(file)
        torchrun_file = path.parent.name.isdecimal() and path.stem in ("stdout", "stderr")
        if len(tagged) == 1 and (origin.pid is not None or torchrun_file):
            return min(tagged)
        if origin.number is not None and numbers_are_ranks:
            return origin.number
        named = _RANK_IN_NAME.search(path.name.lower())
        if named and not origin.label and tagged <= {int(named[1])}:
            return int(named[1])
        return None

    def _apply_launchers(self) -> None:
        job, launchers = self.job, list(self.launchers.values())
        workers = sum(len(launcher.workers) for launcher in launchers)
        has_summary = bool(self.first_ranks)
        one_node = len(launchers) == 1 and 0 <= max(job.ranks, default=-1) < workers
        # torchrun prints no summary before a restart. On one node, local ranks are global.
        if one_node and not has_summary and (failure := launchers[0].failure):
            self.rank(failure[0]).exit_code = failure[1]
        job.least_world_size = max(job.least_world_size, workers)
        per_host = max((len(launcher.workers) for launcher in launchers), default=1)
        for host, first in self.first_ranks.items():
            for rank in range(first, first + per_host):
                process = self.rank(rank)
                process.host = process.host or host

    def _place_desync_reports(self) -> None:
        """In an excerpt that names no group, a place that equals the rank may be the world's."""
        for rank, process in self.job.ranks.items():
            for wait in process.waits:
                if wait.group is None and (rank, wait.sequence) in process.lagging:
                    wait.group = LoggedGroup("0", "default_pg", rank)
                    self.notes.append(
                        f"No line names the group of rank {rank}'s desync report, so it is taken "
                        "to be the whole job. In another group its numbers are not global ranks."
                    )

    def _check_coverage(self) -> None:
        """Whose output the files would hold, if that rank had written any."""
        job = self.job
        by_file: defaultdict[str, set[int]] = defaultdict(set)
        for (file, _), ranks in self._ranks_of.items():
            by_file[file] |= ranks
        job.ranks_share_files = any(len(ranks) > 1 for ranks in by_file.values())
        writers = set().union(*by_file.values())
        has_others = (
            max(job.least_world_size, job.world_size or 0, len(job.ranks)) > len(writers) > 0
        )
        teed = {origin.number for _, origin in self._ranks_of if "[default" in origin.label}
        only_first = has_others and writers <= {0, *self.first_ranks.values()}
        job.is_filtered = only_first or (teed == {0} and not job.ended)


_CLOCK = re.compile(r"\[?[IWEF](\d{1,2})(\d\d) (\d\d):(\d\d):(\d\d)")


def clock(line: LogLine) -> float | None:
    """The time at the start of one of torch's messages, as in `E1226 09:44:49`, in seconds."""
    if not (stamp := _CLOCK.match(line.text)):
        return None
    month, day, hours, minutes, seconds = map(int, stamp.groups())
    return (((month * 31 + day) * 24 + hours) * 60 + minutes) * 60 + seconds

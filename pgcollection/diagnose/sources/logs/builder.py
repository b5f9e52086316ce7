"""Hand each line of the logs to its readers, and work out which rank wrote what."""

import re
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from pgcollection.diagnose.model import MAX_WORLD_SIZE, Evidence, Group, Process, Symptom
from pgcollection.diagnose.sources.logs.lines import GAP, Line, MarkerIndex, Origin, parse_lines
from pgcollection.grid.ranges import name_ranks

WORLD = Group("0", (), "default_pg")
CUT = "lines are missing from the log"
TORN = "lines of the log are cut or wrapped"
_MAX_UNRANKED = 1 << 14  # Messages, which a log may repeat without end.
_PATIENCE_LINES = 1000  # Open blocks are closed once so many lines belong to none of them.
_DECIDES_RANKS = re.compile(
    "((tensor|pipeline|expert)_model|context|expert_tensor)_parallel_size"
    "|num_distributed_optimizer_instances|order"
)
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!node.)(?<!local.)rank[-_.]?(\d{1,6})(?!\d)")
_UNFOLDED = (
    "Ray keeps each worker's unfolded log in /tmp/ray/session_latest/logs on its node, until that "
    "is restarted. Pass those files in place of this log."
)
_UNFILTERED = (
    "Only each host's first rank has written here, as under torchrun's --local-ranks-filter. With "
    "--tee or --redirects, the rest is in its --log-dir, by default /tmp/torchelastic_*. Pass that."
)

Block = Generator[int | str, Line, None]
"""Reads a message of several lines: `line = yield writer` gives that writer's next line."""
Reader = Callable[[Line, "Log"], Block | None]
READERS: dict[str, Reader] = {}


def reads(*markers: str) -> Callable[[Reader], Reader]:
    """Call the function for each line that holds one of these texts, of 15 characters or more.

    Any 8 of the first 15 slow the scan down, so choose text that healthy jobs rarely print even in
    part: "operation" would stop it at every "iteration".
    """

    def register(read: Reader) -> Reader:
        READERS.update(dict.fromkeys(markers, read))
        return read

    return register


class LaterLaunchError(Exception):
    """The line belongs to a restart. Only the first failure is of interest."""


class Log:
    """The evidence so far, and what the readers must remember until all files are read."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.file = evidence, Path()
        # By each torchrun's file, prefix and pid: the pids that it saw fail or told to stop, and
        # the local rank that failed first, with its exit code.
        self.workers: defaultdict[tuple[Path, str, int], set[int]] = defaultdict(set)
        self.failures: dict[tuple[Path, str, int], tuple[int, int]] = {}
        self.stopped: set[tuple[Path, str, int]] = set()  # Each pid, with its launcher's prefix.
        self.failed_at: float | None = None  # When a launcher first saw the job fail.
        self.at_root_cause: set[int | str] = set()  # Launchers whose next entry is of that rank.
        self.first_ranks: dict[str, int] = {}  # The lowest on each host.
        self._timeouts: dict[int, tuple[float, float]] = {}  # Each rank's first, from and until.
        self.uncaught: set[Process] = set()  # Those that printed an exception which ended them.
        self.posthumous: list[Process] = []  # Those whose error comes after torchrun's summary.
        self.timed_out: set[int] = set()  # Ranks that a later message shows to have done so.
        self.last_members: Counter[tuple[Process, int | None]] = Counter()  # Of desync reports.
        self.savers: set[Process] = set()  # Those that raised a CheckpointException.
        self.failed_savers: dict[int, Process] = {}  # Those that it quotes, by their position.
        self.seen: Counter[object] = Counter()  # Of whatever a reader must count.
        self.last_writers: dict[str, int] = {}  # Behind each prefix, the rank that NCCL last was.
        self.nccl_size = 0
        self.nccl_ranks: dict[tuple[str, int], int] = {}  # By address and pid, among `nccl_size`.
        self.named: dict[tuple[str, int], Process] = {}  # Those that NCCL tells of.
        self._tagged: defaultdict[tuple[Path, Origin], set[int]] = defaultdict(set)
        self._untagged: list[tuple[Path, Origin, Process]] = []
        self._index, self._idle_lines = MarkerIndex(READERS), 0
        self._blocks: dict[int | str, tuple[Block, Reader]] = {}  # By the writer that each awaits.

    def read(self, path: Path, file: BinaryIO) -> bool:
        """Whether any reader knew a line of the file."""
        self.file, self.posthumous, is_known = path, [], False
        try:
            for raw, is_marked in self._index.scan(file, self._blocks):
                is_known |= is_marked
                for line in parse_lines(raw):
                    self._read_line(line, is_marked)
        except LaterLaunchError:
            self.evidence.notes.append(f"{path} holds another launch, which was passed over.")
            for process in self.posthumous:
                process.error = None
        finally:
            self._close_blocks()
        return is_known

    def _read_line(self, line: Line, is_marked: bool) -> None:
        taker = None
        if line.writer in self._blocks:
            block, read = self._blocks.pop(line.writer)
            taker = self._advance(block, read, line)
        self._idle_lines += 1
        if self._idle_lines > _PATIENCE_LINES:
            self._close_blocks()
        if not is_marked:
            return
        readers = dict.fromkeys(READERS[marker] for marker in READERS if marker in line.text)
        for read in readers:
            if read is not taker and (opened := read(line, self)):
                self._advance(opened, read, None)
        if not readers and GAP.match(f"\n{line.text}\n".encode()):
            self.evidence.damage = CUT
        if readers and "x across cluster]" in line.text:
            self.evidence.damage = "Ray folded repeated lines"
            self.evidence.elsewhere["unfolded"] = _UNFOLDED

    def _advance(self, block: Block, read: Reader, line: Line | None) -> Reader | None:
        """Returns the reader if its block took the line."""
        try:
            writer = next(block) if line is None else block.send(line)
        except StopIteration:
            return None
        if writer in self._blocks:
            self._blocks.pop(writer)[0].close()
        self._blocks[writer], self._idle_lines = (block, read), 0
        return read

    def _close_blocks(self) -> None:
        for writer in list(self._blocks):
            self._blocks.pop(writer)[0].close()

    def rank(self, rank: int) -> Process:
        if rank not in self.evidence.processes:
            self.evidence.processes[rank] = Process()
        return self.evidence.processes[rank]

    def process(self, line: Line) -> Process:
        """The process that wrote the line. One with no rank tag may get its rank in `finish`."""
        origin = line.origin
        if line.rank is None:
            process = Process(origin.label.rstrip(":") or self.file.name, origin.pid, origin.host)
            if len(self._untagged) < _MAX_UNRANKED:
                self._untagged.append((self.file, origin, process))
            return process
        self._tagged[self.file, origin].add(line.rank)
        process = self.rank(line.rank)
        process.host = process.host or origin.host
        return process

    def add_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Of the job's own, those that decide its grid."""
        for name, value in arguments.items():
            if name == "world_size" and value:
                self.evidence.world_size = min(value, MAX_WORLD_SIZE)
            elif _DECIDES_RANKS.fullmatch(name):
                self.evidence.grid[name] = value  # type: ignore[literal-required]

    def require_same_hang(self, rank: int | None, began: float, ended: float) -> None:
        """Within one hang, all calls have begun by the time that the first of them times out."""
        first = (began, ended) if rank is None else self._timeouts.setdefault(rank, (began, ended))
        if began > min(first[1], self.failed_at or ended) or ended < first[0]:
            raise LaterLaunchError

    def merge(self, process: Process, rank: int | None) -> None:
        if rank is None or not 0 <= rank < MAX_WORLD_SIZE:
            return self.evidence.unranked.append(process)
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

    def finish(self) -> None:
        evidence = self.evidence
        self._find_ranks()
        self._apply_launchers()
        # Timeouts and failures take several messages. If one is gone, others may be too.
        is_cut = bool(self.first_ranks and not self.failures)
        for process in map(self.rank, self.timed_out):
            is_cut |= all(wait.symptom is Symptom.HINT for wait in process.waits)
            is_cut |= process.exit_code == -signal.SIGABRT and not evidence.aborted
        if is_cut and not evidence.damage:
            evidence.damage = CUT
        highest = max([-1, *evidence.processes, *self.failed_savers, *self.last_members.values()])
        evidence.least_world_size = max(evidence.least_world_size, highest + 1)
        self._place_members()

        writers = set[int]().union(*self._tagged.values())
        size = max(evidence.least_world_size, evidence.world_size, len(evidence.processes))
        only_first = size > len(writers) > 0 and writers <= {0, *self.first_ranks.values()}
        teed = {origin.number for _, origin in self._tagged if "[default" in origin.label}
        if only_first or (teed == {0} and not evidence.ended):
            evidence.elsewhere["unfiltered"] = _UNFILTERED
        if evidence.damage == TORN:
            evidence.notes.append(f"Not all was read: {TORN}. Pass it as the job wrote it.")

    def _find_ranks(self) -> None:
        evidence = self.evidence
        pids = Counter(process.pid for process in evidence.processes.values() if process.pid)
        # Two hosts may have a pid in common.
        by_pid = {p.pid: rank for rank, p in evidence.processes.items() if pids[p.pid or 0] == 1}
        if evidence.world_size not in (0, self.nccl_size):  # NCCL may span several jobs.
            self.nccl_ranks.clear()
        elif self.nccl_ranks:
            self.add_arguments({"world_size": self.nccl_size})
        for (address, pid), process in self.named.items():
            self.merge(process, self.nccl_ranks.get((address, pid), by_pid.get(pid)))
        # Slurm's task numbers and torchrun's local ranks are global, if no line shows otherwise.
        is_one_node = len(self.workers) <= 1 and not any(label for _, label, _ in self.workers)
        agree = all(o.number is None or own == {o.number} for (_, o), own in self._tagged.items())
        for file, origin, process in self._untagged:
            tagged = self._tagged.get((file, origin), set())
            is_torchruns = file.parent.name.isdecimal() and file.stem in ("stdout", "stderr")
            named = not origin.label and _RANK_IN_NAME.search(file.name.lower())
            rank = origin.number if is_one_node and agree else None
            if len(tagged) == 1 and (origin.pid is not None or is_torchruns):
                rank = min(tagged)
            elif named and tagged <= {int(named[1])}:
                rank = int(named[1])
            self.merge(process, by_pid.get(process.pid, rank))

    def _apply_launchers(self) -> None:
        evidence, workers = self.evidence, [len(pids) for pids in self.workers.values()]
        evidence.least_world_size = max(evidence.least_world_size, sum(workers))
        # torchrun prints no summary before a restart. On one node, local ranks are global.
        is_one_node = len(workers) == 1 and 0 <= max(evidence.processes, default=-1) < workers[0]
        if is_one_node and not self.first_ranks:
            for rank, code in self.failures.values():
                self.rank(rank).exit_code = code
        for host, first in self.first_ranks.items():
            for process in map(self.rank, range(first, first + max(workers, default=1))):
                process.host = process.host or host

    def _place_members(self) -> None:
        """Some messages number the members of a group that they do not name. Those numbers are
        ranks only if it is the whole job, as any group is that holds more than half of it.
        """
        evidence, unplaced = self.evidence, set[int]()
        for rank, process in evidence.processes.items():
            for wait in (wait for wait in process.waits if wait.group is None):
                late = process.lagging.get((rank, wait.sequence), ())
                size = self.last_members[process, wait.sequence] + 1
                if late and 0 < evidence.world_size < 2 * size:
                    wait.group, wait.position = WORLD, rank
                else:
                    unplaced.update(late)
        if unplaced:
            blame = f"Torch's desync report blames {name_ranks(unplaced)} of a group with no name."
            evidence.notes.append(f"{blame} If that is the whole job, --world-size shows it.")
        is_world = 2 * len(self.savers) > max(evidence.world_size, evidence.least_world_size)
        for position, process in self.failed_savers.items():
            self.merge(process, position if is_world else None)

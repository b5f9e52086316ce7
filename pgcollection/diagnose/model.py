"""What the ranks of a job did, whichever tool wrote it down. Every reader fills in `Evidence`."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from math import prod
from typing import NamedTuple

from pgcollection.grid.arguments import Arguments
from pgcollection.grid.ranges import name_ranks

MAX_WORLD_SIZE = 1 << 21
"""No file may describe a larger job, so that a damaged one cannot exhaust memory."""

MAX_FRAMES = 100
"""Of a stack in a log, innermost first."""

POINT_TO_POINT = frozenset({"send", "recv"})
NEW_GROUP = "new_group"

_TRANSFERS = POINT_TO_POINT | {"isend", "irecv", "batch_isend_irecv"}
_MAX_WAITS = 32
"""More than a rank has groups, so that only a log that repeats itself is cut short."""
_MAX_UNSEEN = 1 << 12
"""Ranks that left nothing are all alike, and so many are never blamed."""

Shape = tuple[int, ...]


class UnreadableError(ValueError):
    """A file or directory from which nothing can be analysed."""


class ForeignError(UnreadableError):
    """A file that is no evidence of any kind."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


Site = tuple[Frame, ...]
"""Where a call was made, innermost frame first."""


@dataclass(frozen=True, eq=False)
class Group:
    """One communicator. Get it from `GroupTable`, so that all its ranks hold the same object."""

    name: str
    ranks: Sequence[int]
    description: str
    backend: str


NO_GROUP = Group("", (), "", "")
"""Of a call that a stack or a Gloo error shows."""


def is_nccl(backend: str) -> bool:
    """False for "cpu:gloo,cuda:nccl", where any one call may be Gloo's."""
    return "nccl" in backend and "gloo" not in backend


class GroupTable:
    """Ranks mean the same group when they agree on both its name and its members."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, Sequence[int]], Group] = {}

    def get(self, name: str, ranks: Sequence[int], description: str, backend: str) -> Group:
        key = name, compact(ranks)
        if key not in self._groups:
            self._groups[key] = Group(*key, description, backend)
        return self._groups[key]


def compact(ranks: Sequence[int]) -> Sequence[int]:
    """Evenly spaced ranks as a `range`, which costs the same at any size; others as a tuple."""
    if isinstance(ranks, range):
        return ranks
    if ranks and (step := ranks[1] - ranks[0] if len(ranks) > 1 else 1) > 0:
        spaced = range(ranks[0], ranks[0] + step * len(ranks), step)
        if list(spaced) == list(ranks):
            return spaced
    return tuple(ranks)


def unseen(ranks: Iterable[int], seen: Container[int]) -> list[int]:
    """Enough of those that are not in `seen`, so that memory does not grow with the job's size."""
    return list(islice((rank for rank in ranks if rank not in seen), _MAX_UNSEEN))


def name_unseen(world_size: int, seen: Container[int]) -> str:
    ranks = unseen(range(world_size), seen)
    return name_ranks(ranks) + (" and more" if len(ranks) == _MAX_UNSEEN else "")


class Channel(NamedTuple):
    """Calls that are matched by their position: the n-th of one rank meets the n-th of another.

    A group has one channel for its creation, one for its collectives, and one for each sender,
    receiver and tag.
    """

    group: Group
    creation: bool = False
    sender: int | None = None
    receiver: int | None = None
    tag: int = 0

    @property
    def members(self) -> Sequence[int]:
        if self.receiver is None:
            return self.group.ranks
        return (self.receiver,) if self.sender is None else (self.sender, self.receiver)


@dataclass(slots=True, eq=False)
class Call:
    """A call on a group. Ranks are global. Repeats of a call share one object."""

    op: str
    group: Group
    site: Site = ()
    blocking: bool = True
    thread: int = 0
    dtype: str | None = None
    shapes: tuple[Shape, ...] = ()
    reduction: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    batched: bool = False
    sends: tuple[int, ...] = ()
    """For an uneven all-to-all, the elements for each member."""
    receives: tuple[int, ...] = ()
    judged: bool = True
    """False if the arguments came from values that the preflight made up."""
    totals: tuple[int, int] | None = None
    """For an all-to-all whose splits were not recorded: the elements sent, and those expected."""
    pending: bool = False
    """The source knows that the call had not completed."""
    sizes: tuple[int, ...] = field(init=False)
    terms: tuple[object, ...] = field(init=False)
    """Calls with equal terms and no splits or totals surely agree."""

    def __post_init__(self) -> None:
        self.sizes = tuple(map(prod, self.shapes))
        op = "p2p" if self.op in POINT_TO_POINT else self.op
        self.terms = (op, self.dtype, self.sizes, self.reduction, self.root)

    @property
    def is_transfer(self) -> bool:
        return self.op in _TRANSFERS

    @property
    def is_barrier(self) -> bool:
        return self.op.endswith("barrier")

    @property
    def is_one_way(self) -> bool:
        """A small message of such a call can complete into a buffer, before its receiver comes."""
        return self.op in ("send", "broadcast", "scatter", "reduce", "gather")

    def channel(self, rank: int) -> Channel:
        if self.op not in POINT_TO_POINT:
            return Channel(self.group, creation=self.op == NEW_GROUP)
        sender, receiver = (rank, self.peer) if self.op == "send" else (self.peer, rank)
        return Channel(self.group, False, sender, receiver, self.tag)


Event = Call | int
"""A call, or a wait for the asynchronous call at that index of the same list."""


class Ending(Enum):
    FINISHED = "finished"
    """The recorded code returned: the rank made every call that it ever will."""
    RAISED = "raised"
    STOPPED = "stopped"
    """Nothing follows the last call: the rank is stuck, or was killed."""
    CUT = "cut"
    """The rank may have gone on, and we do not know how. It is blamed for no absence."""


@dataclass
class Trace:
    rank: int
    world_size: int | None
    events: list[Event] = field(default_factory=list)
    ending: Ending = Ending.STOPPED
    error: str = ""
    groups: list[Group] = field(default_factory=list)
    """The rank's own groups, oldest first."""
    dropped: dict[Channel, int] = field(default_factory=dict)
    """How many calls on each channel came before the first one kept."""
    job: str = ""
    """The same for all ranks of one launch, or empty if it is not known."""
    handled: str = ""
    """The last exception that the rank went on from, if few calls came after it."""
    is_dump: bool = False
    """It is the Flight Recorder's, which marks each call that had not completed as pending."""
    was_at_work: bool = False
    """The dump was taken just after its last call, which the watchdog had yet to see complete."""

    def calls(self) -> Iterable[Call]:
        return (event for event in self.events if isinstance(event, Call))

    def last_call(self) -> int | None:
        """The index of the call in which the trace ends, if the rank may still be inside it."""
        if not self.events or self.ending in (Ending.FINISHED, Ending.CUT):
            return None
        if isinstance(last := self.events[-1], int):
            return last
        return len(self.events) - 1 if last.blocking else None


class Symptom(Enum):
    """How a log shows that a process was waiting. The value is the report's verb."""

    TIMEOUT = "times out in"
    STACK = "stands in"
    ERROR = "loses a peer in"
    HINT = "waits in"


class LoggedGroup(NamedTuple):
    name: str
    """The same on all members, or "" if the log gives only a number local to the rank."""
    description: str
    group_rank: int


@dataclass(slots=True, eq=False)
class Wait:
    """A call that a process did not get out of, as far as its log describes it."""

    symptom: Symptom
    op: str = ""
    elements: int | None = None
    """Only where all members of the collective must pass the same number."""
    group: LoggedGroup | None = None
    sequence: int | None = None
    stack: Site = ()
    period: tuple[float, float] | None = None
    """When the call began and when it timed out, in seconds on the log's clock."""


class LoggedError(NamedTuple):
    message: str
    stack: Site = ()
    fatal: bool = True
    """False if the program may have gone on from it, or a timeout may have caused it."""


@dataclass(slots=True, eq=False)
class ProcessLog:
    """What the logs say of one process."""

    name: str = ""
    """What to call a process whose rank is not known."""
    pid: int | None = None
    host: str = ""
    waits: list[Wait] = field(default_factory=list)
    error: LoggedError | None = None
    """Its own exception, not one that another rank's failure caused."""
    stack: Site = ()
    """Where its working thread was last seen."""
    works_at: str = ""
    """What it does, if that stack shows that it waits neither for peers nor for its GPU."""
    moved: bool = False
    """An earlier sample had it elsewhere."""
    frozen: str = ""
    """What shows that it no longer runs at all."""
    launched: dict[tuple[str, str], int] = field(default_factory=dict)
    """NCCL's count of its calls, by communicator and collective, where the members' differ."""
    mismatch: Sequence[Call] = ()
    """Its own call, and in newer releases a peer's, which torch found to differ."""
    saw_timeout: bool = False
    """It was alive when a peer timed out, and torch then gave it time to report a call too."""
    enqueued: dict[str, int] = field(default_factory=dict)
    """By a group's name, the sequence number of its last collective there."""
    lagging: dict[tuple[int, int], list[int]] = field(default_factory=dict)
    """By its place in a group and a sequence number, the places that its desync report blames."""
    stuck_watchdog: bool = False
    exit_code: int | None = None
    """Negative for a signal. None also if the launcher ended the process."""
    stopped_by_launcher: bool = False
    has_ended: bool = False
    """It printed an exception that nothing caught."""

    def add_wait(self, wait: Wait) -> None:
        if len(self.waits) < _MAX_WAITS:
            self.waits.append(wait)


@dataclass
class JobLog:
    """What the logs say of one launch of a job."""

    ranks: dict[int, ProcessLog] = field(default_factory=dict)
    unranked: list[ProcessLog] = field(default_factory=list)
    least_world_size: int = 0
    world_size: int | None = None
    grid: Arguments = field(default_factory=Arguments)
    """The arguments of the grid, if the job printed them."""
    size_error: str = ""
    """A backend's complaint of a message that did not fit, which names no rank."""
    aborted: bool = False
    """A rank went down after its timeout, so its peers have had the time to report theirs."""
    ended: bool = False
    """The launcher saw the job fail, so the log reaches its end."""
    stopped_by: str = ""
    """What ended the job from outside, as in "torchrun got signal 15"."""
    has_several_jobs: bool = False
    """One rank ended as two different processes, so the ranks' calls cannot be compared."""
    stopped_count: int = 0
    """How many processes the launchers told to stop."""
    crashed: bool = False
    """Some process aborted."""
    damage: str = ""
    """Why lines may have been lost, so that a rank's silence means nothing."""
    folded: bool = False
    """Ray dropped lines as repeats."""
    is_filtered: bool = False
    """Of the ranks that the launchers list, only each host's first has written anything."""
    ranks_share_files: bool = False
    has_empty_file: bool = False
    dump_path: str = ""
    """Where torch says that it has dumped its Flight Recorder."""
    communicators: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)
    """For each key of `ProcessLog.launched`: how many members there are, and the highest count."""
    broken_links: set[tuple[str, str]] = field(default_factory=set)
    """Each host that reports a failed transfer, and the address of its peer."""

    @property
    def is_moving(self) -> bool:
        """A rank got out of a wait between two samples."""
        return any(process.moved and not process.works_at for process in self.ranks.values())


@dataclass
class Evidence:
    traces: list[Trace] = field(default_factory=list)
    """One for each rank that left a trace or a Flight Recorder dump."""
    log: JobLog | None = None
    world_size: int = 0
    notes: list[str] = field(default_factory=list)
    """What could not be read."""
    complete: bool = True
    unread: bool = False
    """A file could not be read, and may hold anything."""
    simulated: bool = False
    """The traces come from a backend that never blocks, so that they finish proves nothing."""

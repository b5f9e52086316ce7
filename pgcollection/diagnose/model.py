"""What the ranks of a job did, whichever tool wrote it down. Every reader fills in `Evidence`."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from math import prod
from typing import NamedTuple

from pgcollection.grid.arguments import Arguments

MAX_WORLD_SIZE = 1 << 21  # So that a damaged file cannot exhaust memory.
POINT_TO_POINT = frozenset({"send", "recv"})
NEW_GROUP = "new_group"
_MAX_WAITS = 32  # More than a rank has groups: only a log that repeats itself is cut short.
_MAX_UNSEEN = 1 << 12  # Ranks that left nothing are all alike, and none is blamed.


class UnreadableError(ValueError):
    """A file or folder from which nothing can be analysed."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


Site = tuple[Frame, ...]
"""A stack, or the part of it that says where a call was made. The innermost frame comes first."""


@dataclass(frozen=True, slots=True)
class Group:
    """One communicator. Ranks mean the same one when they agree on its name and its members."""

    name: str
    ranks: Sequence[int]
    description: str = field(default="", compare=False)
    backend: str = field(default="", compare=False)


NO_GROUP = Group("", ())  # Of a call that a stack or a Gloo error shows.


def is_nccl(backend: str) -> bool:
    """False for "cpu:gloo,cuda:nccl", where any one call may be Gloo's."""
    return "nccl" in backend and "gloo" not in backend


def compact(ranks: Sequence[int]) -> Sequence[int]:
    """Evenly spaced ranks as a `range`, which costs the same at any size; others as a tuple."""
    if isinstance(ranks, range):
        return ranks
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if ranks and step > 0:
        spaced = range(ranks[0], ranks[0] + step * len(ranks), step)
        if list(spaced) == list(ranks):
            return spaced
    return tuple(ranks)


def unseen(ranks: Iterable[int], seen: Container[int]) -> list[int]:
    """Enough of those that are not in `seen`, so that memory does not grow with the job's size."""
    return list(islice((rank for rank in ranks if rank not in seen), _MAX_UNSEEN))


class Channel(NamedTuple):
    """Calls that are matched by their position: the n-th of one rank meets the n-th of another.

    A group has one for its creation, one for its collectives, and one for each pair and tag.
    """

    group: Group
    creation: bool = False
    pair: tuple[int, ...] = ()  # The sender and the receiver.
    tag: int = 0

    @property
    def members(self) -> Sequence[int]:
        return self.pair or self.group.ranks


@dataclass(slots=True, eq=False)
class Call:
    """A call on a group. Ranks are global. Repeats of a call share one object."""

    op: str
    group: Group = NO_GROUP
    site: Site = ()
    blocking: bool = True
    thread: int = 0
    dtype: str | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    reduction: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    batched: bool = False
    sends: tuple[int, ...] = ()  # For an uneven all-to-all, the elements for each member.
    receives: tuple[int, ...] = ()
    totals: tuple[int, int] | None = None  # The sums of those two, where only they are known.
    judged: bool = True  # False if the arguments came from values that the preflight made up.
    pending: bool = False  # The source knows that the call had not completed.
    sizes: tuple[int, ...] = field(init=False)
    terms: tuple[object, ...] = field(init=False)
    """Calls with equal terms and no splits or totals surely agree."""

    def __post_init__(self) -> None:
        self.sizes = tuple(map(prod, self.shapes))
        op = "p2p" if self.op in POINT_TO_POINT else self.op
        self.terms = (op, self.dtype, self.sizes, self.reduction, self.root)

    @property
    def is_transfer(self) -> bool:
        return self.op.endswith(("send", "recv"))

    @property
    def is_one_way(self) -> bool:
        """A small message of such a call can complete into a buffer, before its receiver comes."""
        return self.op in ("send", "broadcast", "scatter", "reduce", "gather")

    def channel(self, rank: int) -> Channel:
        if self.peer is None:
            return Channel(self.group, self.op == NEW_GROUP)
        pair = (rank, self.peer) if self.op == "send" else (self.peer, rank)
        return Channel(self.group, False, pair, self.tag)


Event = Call | int
"""A call, or a wait for the asynchronous call at that index of the same list."""


class Ending(Enum):
    FINISHED = "finished"  # The rank made every call that it ever will.
    RAISED = "raised"
    STOPPED = "stopped"  # Nothing follows the last call: the rank is stuck, or was killed.
    CUT = "cut"  # The rank may have gone on, and we do not know how. It is blamed for no absence.


@dataclass
class Trace:
    """The calls of one rank, from our recorder or from torch's Flight Recorder."""

    rank: int
    world_size: int | None
    events: list[Event] = field(default_factory=list)
    ending: Ending = Ending.STOPPED
    error: str = ""
    groups: list[Group] = field(default_factory=list)  # The rank's own, oldest first.
    dropped: dict[Channel, int] = field(default_factory=dict)  # Calls before the first one kept.
    job: str = ""  # The same for all ranks of one launch, where it is known.
    handled: str = ""  # The last exception that the rank went on from, if few calls came after it.
    is_dump: bool = False  # Then each call that had not completed is marked as pending.
    was_at_work: bool = False  # The watchdog had yet to see the dump's last call complete.

    def calls(self) -> list[Call]:
        return [event for event in self.events if isinstance(event, Call)]

    def call_at(self, index: int) -> Call:
        """The call that this event makes or waits for."""
        event = self.events[index]
        return self.call_at(event) if isinstance(event, int) else event

    def last_call(self) -> int | None:
        """The index of the call in which the trace ends, if the rank may still be inside it."""
        if not self.events or self.ending in (Ending.FINISHED, Ending.CUT):
            return None
        if isinstance(last := self.events[-1], int):
            return last
        return len(self.events) - 1 if last.blocking else None


class Symptom(Enum):
    """How a process shows that it was waiting, the most telling first. The value is a verb."""

    TIMEOUT = "times out in"
    STACK = "stands in"
    ERROR = "loses a peer in"
    HINT = "waits in"


@dataclass(slots=True, eq=False)
class Wait:
    """A call that a process did not get out of, as far as its log or its stack describes it."""

    symptom: Symptom
    op: str = ""
    elements: int | None = None  # Only where all members must pass the same number.
    group: Group | None = None  # With no members, and no name if the log gives only a local number.
    position: int = 0  # In that group.
    sequence: int | None = None
    stack: Site = ()


class LoggedError(NamedTuple):
    message: str
    stack: Site = ()
    fatal: bool = True  # False if the program may have gone on, or a timeout may have caused it.


@dataclass(slots=True, eq=False)
class Process:
    """Where one process ended up, by the logs, its stacks and NCCL's counters."""

    name: str = ""  # For one whose rank is not known.
    pid: int | None = None
    host: str = ""
    waits: list[Wait] = field(default_factory=list)
    error: LoggedError | None = None  # Its own, not one that another rank's failure caused.
    exit_code: int | None = None  # Negative for a signal. None also if the launcher ended it.
    stack: Site = ()  # Where its working thread was last seen.
    works_at: str = ""  # What it does, if that stack waits neither for peers nor for the GPU.
    moved: bool = False  # An earlier sample had it elsewhere.
    frozen: str = ""  # What shows that it no longer runs at all.
    stuck_watchdog: bool = False
    saw_timeout: bool = False  # It was alive at a peer's timeout, and had time to report a call.
    mismatch: Sequence[Call] = ()  # Its call, and perhaps a peer's, which torch found to differ.
    enqueued: dict[str, int] = field(default_factory=dict)
    """By a group's name, the sequence number of its last collective there."""
    lagging: dict[tuple[int, int | None], list[int]] = field(default_factory=dict)
    """By its position in a group and a sequence number, those that its desync report blames."""
    launched: dict["Tally", int] = field(default_factory=dict)

    @property
    def is_alive(self) -> bool:
        """Its own heartbeat monitor wrote during the hang."""
        return self.saw_timeout or self.stuck_watchdog

    def waits_with(self, symptom: Symptom) -> list[Wait]:
        return [wait for wait in self.waits if wait.symptom is symptom]

    def add_wait(self, wait: Wait) -> None:
        if len(self.waits) < _MAX_WAITS:
            self.waits.append(wait)


class Tally(NamedTuple):
    """A collective that NCCL has counted unequally often on the members of one communicator."""

    communicator: str
    op: str
    size: int
    most: int


@dataclass
class Evidence:
    """All that is known of one launch of a job."""

    traces: list[Trace] = field(default_factory=list)
    simulated: bool = False  # Their backend never blocks, so that they finish proves nothing.
    processes: dict[int, Process] = field(default_factory=dict)
    unranked: list[Process] = field(default_factory=list)
    world_size: int = 0  # Where something states it.
    least_world_size: int = 0
    grid: Arguments = field(default_factory=Arguments)

    aborted: bool = False  # A rank went down after its timeout, so its peers had time for theirs.
    crashed: bool = False  # Some process ended in a C++ exception.
    ended: bool = False  # The launcher saw the job fail, so the log reaches its end.
    stopped_by: str = ""  # What ended the job from outside, as in "torchrun got signal 15".
    size_error: str = ""  # A backend's complaint of a message that did not fit. It names no rank.
    broken_links: set[tuple[str, str]] = field(default_factory=set)  # A host and its peer.

    complete: bool = True  # Every rank's trace, and every file, could be used.
    damage: str = ""  # Why something may have been lost, so that a rank's silence means nothing.
    has_several_jobs: bool = False  # One rank is two processes, so calls cannot be compared.
    notes: list[str] = field(default_factory=list)  # What could not be read or judged.
    elsewhere: dict[str, str] = field(default_factory=dict)  # Where more evidence lies, by kind.

    def add_unread(self, path: object, reason: str) -> None:
        """Such a file may hold anything."""
        self.notes.append(f"Not read: {path} {reason}.")
        self.complete, self.damage = False, "a file was not read"

    @property
    def everyone(self) -> list[Process]:
        return [*self.processes.values(), *self.unranked]

    @property
    def symptoms(self) -> set[Symptom]:
        return {wait.symptom for process in self.processes.values() for wait in process.waits}

    @property
    def is_over(self) -> bool:
        return self.ended or self.aborted or bool(self.stopped_by)

    @property
    def is_moving(self) -> bool:
        """A rank got out of a wait between two samples."""
        return any(process.moved and not process.works_at for process in self.processes.values())

"""Take a line apart: who wrote it, and what it says."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

# A log that went through a web page has lost the escape character of its colour codes.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\[\d{1,2}(?:;\d{1,3}){0,4}m(?![a-z\]])|^\ufeff")
_RANK_TAG = re.compile(r"\[rank(\d{1,6})\]:")
_PREFIX = re.compile(
    r"""
      \[? \d{4}-\d\d-\d\d [T ] \d\d:\d\d:\d\d [.,\d]* (?:Z|[+-]\d\d:?\d\d)? \]? :? [ ]  # a time
    | (?P<writer>
        [ ]* (?P<task>\d{1,6}) :(?:[ ]|$)                       # srun --label
      | \[ (?!rank) [a-z_]+ (?P<local>\d{1,3}) \]:              # torchrun --tee
      | \[ \d+ , (?P<mpi>\d{1,6}) \]<std(?:out|err)>:           # mpirun --tag-output
      | \( [^()]{0,100} pid=(?P<pid>\d{1,9}) (?:,[ ]ip=(?P<ip>[^()]{1,50}))? \) [ ]?    # Ray
      | (?P<host> [a-z][\w.-]{0,60}\d[\w.-]{0,60} | \d+\.\d+\.\d+\.\d+ ) :(?:[ ]|$)     # pdsh
    )
    """,
    re.VERBOSE,
)
# Without torch's tag, the position in the default group still gives the rank.
_IN_WORLD = re.compile(r"\[PG (?:ID )?0\b[^]]*Rank (\d{1,6})\]|\[rank=(\d{1,6})\]\[name=0\]")
_CLOCK = re.compile(r"\[?[IWEF](\d{1,2})(\d\d) (\d\d):(\d\d):(\d\d)")


class Origin(NamedTuple):
    """What the launchers and collectors put before a line."""

    label: str = ""
    number: int | None = None  # A task or local rank, which may or may not be the global rank.
    pid: int | None = None
    host: str = ""


class Line(NamedTuple):
    text: str  # The message, without colours and prefixes.
    rank: int | None  # The global rank, as torch gives it.
    origin: Origin

    @property
    def writer(self) -> int | str:
        """The same for the lines of one process, as far as the log tells processes apart."""
        return self.origin.label if self.rank is None else self.rank

    @property
    def time(self) -> int | None:
        """At the start of one of torch's messages, as in `E1226 09:44:49`, in seconds."""
        if not (stamp := _CLOCK.match(self.text)):
            return None
        month, day, hours, minutes, seconds = map(int, stamp.groups())
        return (((month * 31 + day) * 24 + hours) * 60 + minutes) * 60 + seconds


def parse_lines(raw: bytes) -> Iterator[Line]:
    """The messages in one line of a file. There are several where ranks wrote at the same time."""
    text = raw.decode(errors="replace")
    if "\x1b" in text or "[0m" in text or text.startswith("\ufeff"):
        text = _COLOUR.sub("", text)
    before, *tagged = _RANK_TAG.split(text)
    origin, rest = _split_prefix(before)
    if not tagged or rest.strip():
        place = _IN_WORLD.search(rest)
        yield Line(rest, int(place[1] or place[2]) if place else None, origin)
    for index in range(0, len(tagged), 2):
        rank, message = tagged[index : index + 2]
        # `torchrun --role rank --tee 3` puts the local rank first, in the same form.
        if message or index + 2 == len(tagged):
            yield Line(message, int(rank), origin)
            origin = Origin()


@functools.lru_cache(maxsize=1 << 12)
def _split_prefix(text: str) -> tuple[Origin, str]:
    labels, numbers, pid, host = [], list[int](), None, ""
    while prefix := _PREFIX.match(text):
        text = text[prefix.end() :]
        labels.append(prefix["writer"] or "")
        numbers += map(int, filter(None, prefix.group("task", "local", "mpi")))
        pid = int(prefix["pid"]) if prefix["pid"] else pid
        host = prefix["ip"] or prefix["host"] or host
    label = " ".join("".join(labels).split())
    return Origin(label, numbers[0] if len(numbers) == 1 else None, pid, host), text

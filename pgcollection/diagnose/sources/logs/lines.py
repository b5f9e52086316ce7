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


class LineOrigin(NamedTuple):
    """What the launchers and collectors put before a line."""

    label: str = ""
    number: int | None = None
    """A task or local rank, which may or may not be the global rank."""
    pid: int | None = None
    host: str = ""


class LogLine(NamedTuple):
    text: str
    """The message, without colours and prefixes."""
    rank: int | None
    """From torch's own `[rankN]:`, which is the global rank."""
    origin: LineOrigin

    @property
    def writer(self) -> int | str:
        """The same for the lines of one process, as far as the log tells processes apart."""
        return self.origin.label if self.rank is None else self.rank


def parse_lines(raw: bytes) -> Iterator[LogLine]:
    """The messages in one line of a file. There are several where ranks wrote at the same time."""
    text = raw.decode(errors="replace")
    if "\x1b" in text or "[0m" in text or text.startswith("\ufeff"):
        text = _COLOUR.sub("", text)
    before, *tagged = _RANK_TAG.split(text)
    origin, rest = _split_prefix(before)
    if not tagged or rest.strip():
        yield LogLine(rest, None, origin)
    for index in range(0, len(tagged), 2):
        rank, message = tagged[index : index + 2]
        # `torchrun --role rank --tee 3` puts the local rank first, in the same form.
        if message or index + 2 == len(tagged):
            yield LogLine(message, int(rank), origin)
            origin = LineOrigin()


@functools.lru_cache(maxsize=1 << 12)
def _split_prefix(text: str) -> tuple[LineOrigin, str]:
    writers, position = [], 0
    while text and (prefix := _PREFIX.match(text, position)):
        position = prefix.end()
        if prefix["writer"]:
            writers.append(prefix["writer"].strip())
    return _origin(tuple(writers)), text[position:]


@functools.lru_cache(maxsize=1 << 14)
def _origin(writers: tuple[str, ...]) -> LineOrigin:
    found: dict[str, str] = {}
    for prefix in filter(None, map(_PREFIX.match, writers)):
        found |= {name: value for name, value in prefix.groupdict().items() if value}
    numbers = [int(found[name]) for name in ("task", "local", "mpi") if name in found]
    return LineOrigin(
        label=" ".join(writers),
        number=numbers[0] if len(numbers) == 1 else None,
        pid=int(found["pid"]) if "pid" in found else None,
        host=found.get("ip") or found.get("host", ""),
    )

"""Find the few lines of a huge log that matter, and take each apart: who wrote it, and what."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from typing import BinaryIO, NamedTuple

import numpy as np

MAX_FRAMES = 100  # Of one stack.
# A line that someone has put in the place of others.
GAP = re.compile(r"\n[\[<(]?(\.{3,}|…|snip)[\]>)]?( .*(omitted|truncated).*)? *\n".encode())
_WORD = 8
_CHUNK_BYTES = 112 << 10  # It stays in the processor's cache, and malloc reuses its memory.
_MAX_LINE_BYTES = 1 << 13  # Of a longer one, the part around its marker is read.
_HASH_BITS = 18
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


class MarkerIndex:
    """Searches for all markers in one pass, where `bytes.find` would take one pass for each.

    Wherever a marker of 15 bytes lies, it covers a whole aligned 8-byte word of the text. So it is
    enough to look up each aligned word among the eight that each marker can begin with.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers: defaultdict[bytes, list[tuple[int, bytes]]] = defaultdict(list)
        for marker in map(str.encode, markers):
            assert len(marker) >= 2 * _WORD - 1, marker
            for offset in range(_WORD):
                self._markers[marker[offset : offset + _WORD]].append((offset, marker))
        self._table = np.zeros(1 << _HASH_BITS, bool)
        self._table[_hashes(b"".join(self._markers))] = True

    def find(self, text: bytes) -> Iterator[int]:
        """A position inside each occurrence of a marker, in ascending order."""
        for at in (np.flatnonzero(self._table.take(_hashes(text), mode="clip")) * _WORD).tolist():
            for offset, marker in self._markers.get(text[at : at + _WORD], ()):
                if text.startswith(marker, at - offset):
                    yield at

    def scan(self, file: BinaryIO, wanted: Sized) -> Iterator[tuple[bytes, bool]]:
        """Each line with a marker, and the others while `wanted` is not empty; and which it is."""
        while chunk := file.read(_CHUNK_BYTES) + file.readline(_MAX_LINE_BYTES):
            if b"\r" in chunk:  # Windows ends lines so, and so does a progress bar.
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            begin, size, hits = 0, len(chunk), list(self.find(chunk))
            if hits:  # It matters only among the evidence, and a search of all would be slow.
                hits += (found.start() + 1 for found in GAP.finditer(chunk))
            for hit in (*sorted(hits), size):
                while begin <= hit and begin < size and (wanted or hit < size):
                    if not wanted:
                        begin = max(begin, chunk.rfind(b"\n", begin, hit) + 1)
                    end = chunk.find(b"\n", begin) % (size + 1)  # The last line may lack one.
                    if hit < end:
                        begin = max(begin, hit - _MAX_LINE_BYTES // 2)
                    yield chunk[begin : min(end, begin + _MAX_LINE_BYTES)], hit < end
                    begin = end + 1


def _hashes(text: bytes) -> "np.typing.NDArray[np.int64]":
    """Fibonacci hashes of the aligned words."""
    hashes = np.frombuffer(text, "<u8", len(text) // _WORD) * np.uint64(0x9E3779B97F4A7C15)
    hashes >>= np.uint64(64 - _HASH_BITS)
    return hashes.view(np.int64)  # type: ignore[no-any-return]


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

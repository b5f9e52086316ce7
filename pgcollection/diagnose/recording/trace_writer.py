"""Write one rank's trace: JSON lines, each in the file before the call that it tells of begins.

    ["pgcollection-trace", {"version": 2, "rank": 0, "world_size": 4, "job": "9f0c..."}]
    ["site", {"id": 0, "frames": [["train.py", 12, "main"]]}]
    ["group", {"id": 1, "name": "1", "ranks": {"range": [0, 4, 2]}, "created_at": 0, ...}]
    ["dropped", {"group": 1, "count": 5120}]
    ["call", {"op": "send", "group": 1, "site": 0, "peer": 2, "blocking": false, ...}]
    ["wait", {"back": 1}]
    ["refused", {}]
    ["handled", {"error": "torch.OutOfMemoryError: CUDA out of memory."}]
    ["end", {}]

Calls carry no number. A reader counts them, starting from what the "dropped" lines say. "refused"
takes back the call before it. An "end" that a rank outlives is void. Version 1 is the same
without "refused" and "handled".
"""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

MAGIC = "pgcollection-trace"
VERSION = 2
DEFAULT_MAX_BYTES = 4 << 20
MIN_MAX_BYTES = 4 << 10

ChannelFields = str
"""The fields of a call that decide its channel, as JSON: a string remembers its hash."""


def encode(kind: str, fields: Mapping[str, object]) -> bytes:
    return json.dumps([kind, fields], separators=(",", ":")).encode() + b"\n"


def trace_path(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.jsonl"


def set_aside(directory: Path, rank: int) -> None:
    """Keep the rank's earlier trace: a restart must not erase the evidence of why it was needed."""
    if (path := trace_path(directory, rank)).exists():
        folder = next(f for f in _launch_folders(directory) if not trace_path(f, rank).exists())
        folder.mkdir(exist_ok=True)
        path.replace(trace_path(folder, rank))


def _launch_folders(directory: Path) -> Iterator[Path]:
    yield directory / "previous"
    for number in itertools.count(2):
        yield directory / f"previous-{number}"


class TraceWriter:
    """Keeps every definition and the newest calls, within `max_bytes` for each of the two.

    Plain writes, where a memory map would be a little faster: they are as safe from `kill -9`,
    work on network file systems, and a full disk is an `OSError` and not a SIGBUS.
    """

    def __init__(
        self, directory: Path, rank: int, world_size: int, max_bytes: int, job: str = ""
    ) -> None:
        self._path = trace_path(directory, rank)
        self._max_bytes = max_bytes
        self._header = encode(
            MAGIC, {"version": VERSION, "rank": rank, "world_size": world_size, "job": job}
        )
        self._counts: defaultdict[ChannelFields, int] = defaultdict(int)
        self._definition_bytes = 0
        # The file is the older half and the newer half. When the newer fills, the older is dropped.
        self._definitions: list[bytes] = []
        self._newer: list[bytes] = []
        self._newer_definitions: list[bytes] = []
        self._newer_bytes = 0
        self._counts_before_newer: dict[ChannelFields, int] = {}
        set_aside(directory, rank)
        self._file = self._publish(self._header)

    @property
    def has_spare_room(self) -> bool:
        """Whether there is room for definitions that the analysis can do without."""
        return self._definition_bytes < self._max_bytes // 8

    def define(self, line: bytes) -> None:
        self._definition_bytes += len(line)
        if self._definition_bytes > max(self._max_bytes, DEFAULT_MAX_BYTES):
            raise OSError("its groups and call sites alone exceed max_bytes")
        self._write(line)
        self._newer_definitions.append(line)

    def append(self, line: bytes, channel: ChannelFields | None = None) -> None:
        if self._newer_bytes + len(line) > self._max_bytes // 2:
            self._drop_older_half()
        self._write(line)
        self._newer_bytes += len(line)
        if channel is not None:
            self._counts[channel] += 1

    def take_back(self, channel: ChannelFields) -> None:
        """Undo the last line, a call. This never starts a new half, which would part the two."""
        self._write(encode("refused", {}))
        self._counts[channel] -= 1

    def close(self) -> None:
        self._file.close()

    def abandon(self) -> None:
        """Leave the last line unfinished, so that no reader takes the silence for a hang."""
        with suppress(OSError), self._file:
            self._file.truncate(self._file.tell() - 1)

    def _write(self, line: bytes) -> None:
        if self._file.write(line) != len(line):
            raise OSError("the disk is full")
        self._newer.append(line)

    def _drop_older_half(self) -> None:
        if self._counts_before_newer:
            dropped = [
                encode("dropped", {**json.loads(channel), "count": count})
                for channel, count in self._counts_before_newer.items()
            ]
            kept = b"".join([self._header, *self._definitions, *dropped, *self._newer])
            old, self._file = self._file, self._publish(kept)
            old.close()
        self._definitions += self._newer_definitions
        self._newer, self._newer_definitions, self._newer_bytes = [], [], 0
        self._counts_before_newer = dict(self._counts)

    def _publish(self, content: bytes) -> BinaryIO:
        """Replace the file in one step: a reader sees the old one or the new one, whole."""
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        draft.write_bytes(content)
        draft.replace(self._path)
        return self._path.open("ab", buffering=0)

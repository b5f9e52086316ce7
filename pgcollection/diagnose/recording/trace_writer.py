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
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

MAGIC = "pgcollection-trace"
VERSION = 2
DEFAULT_MAX_BYTES = 4 << 20
MIN_MAX_BYTES = 4 << 10

_to_json = json.JSONEncoder(separators=(",", ":")).encode


def encode(kind: str, fields: Mapping[str, object]) -> bytes:
    return _to_json([kind, fields]).encode() + b"\n"


def trace_path(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.jsonl"


def set_aside(directory: Path, rank: int) -> None:
    """Keep the rank's earlier trace: a restart must not erase the evidence of why it was needed."""
    if (path := trace_path(directory, rank)).exists():
        folder, numbers = directory / "previous", itertools.count(2)
        while trace_path(folder, rank).exists():
            folder = directory / f"previous-{next(numbers)}"
        folder.mkdir(exist_ok=True)
        path.replace(trace_path(folder, rank))


class TraceWriter:
    """Keeps every definition and the newest calls, within `max_bytes` for each of the two.

    The file has an older half and a newer half. When the newer fills, the older is dropped. A
    failing disk ends the recording, not the job.

    Plain writes, where a memory map would be a little faster: they are as safe from `kill -9`,
    work on network file systems, and a full disk is an `OSError` and not a SIGBUS.
    """

    def __init__(
        self, directory: Path, rank: int, world_size: int, max_bytes: int, job: str = ""
    ) -> None:
        self._path, self._max_bytes = trace_path(directory, rank), max_bytes
        header = {"version": VERSION, "rank": rank, "world_size": world_size, "job": job}
        self._definitions = [encode(MAGIC, header)]
        self._definition_bytes = 0
        self._older_definitions = 1  # How many came before the newer half.
        self._older_calls: Counter[str] = Counter()  # Likewise, for each channel.
        self._newer: list[bytes] = []
        self._room = max_bytes // 2
        self._file: BinaryIO | None = None
        try:
            set_aside(directory, rank)
            self._publish(self._definitions)
        except OSError as error:
            self._give_up(error)

    @property
    def is_open(self) -> bool:
        return self._file is not None

    @property
    def has_spare_room(self) -> bool:
        """Whether there is room for definitions that the analysis can do without."""
        return self._definition_bytes < self._max_bytes // 8

    def define(self, line: bytes) -> None:
        self._definition_bytes += len(line)
        if self.is_open and self._definition_bytes > max(self._max_bytes, DEFAULT_MAX_BYTES):
            self._give_up("its groups and call sites alone exceed max_bytes")
        self._room += len(line)  # It takes none from the calls.
        self.append(line)
        if self.is_open:
            self._definitions.append(line)

    def append(self, line: bytes) -> None:
        if self._file is None:
            return
        size = len(line)
        try:
            if size > self._room:
                self._drop_older_half()
            if self._file.write(line) != size:
                raise OSError("the disk is full")
        except OSError as error:
            self._give_up(error)
        self._room -= size
        self._newer.append(line)

    def take_back(self, call: bytes) -> bool:
        """Undo a call, unless another line has followed it."""
        if not self.is_open or self._newer[-1:] != [call]:
            return False
        refused = encode("refused", {})
        self._room += len(refused)  # A new half would part the two lines.
        self.append(refused)
        del self._newer[-2:]
        return True

    def end(self, error: str) -> None:
        self.append(encode("end", {"error": error} if error else {}))

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    def _give_up(self, reason: object) -> None:
        """Leave the last line unfinished, so that no reader takes the silence for a hang."""
        if self._file is not None:
            with suppress(OSError):
                self._file.truncate(self._file.tell() - 1)
        self.close()
        # Not warnings.warn, which a filter could turn into an error in the middle of a collective.
        print(f"pgcollection: recording to {self._path.parent} stopped: {reason}", file=sys.stderr)

    def _drop_older_half(self) -> None:
        lines = self._definitions[: self._older_definitions]
        for channel, count in self._older_calls.items():
            lines.append(encode("dropped", {**json.loads(channel), "count": count}))
        if self._older_calls:
            self._publish(lines + self._newer)
        for line, count in Counter(self._newer).items():
            kind, fields = json.loads(line)
            if kind == "call":
                names = ("group", "op", "peer", "tag") if "tag" in fields else ("group",)
                self._older_calls[_to_json({name: fields.get(name) for name in names})] += count
        self._older_definitions = len(self._definitions)
        self._newer, self._room = [], self._max_bytes // 2

    def _publish(self, lines: list[bytes]) -> None:
        """Replace the file in one step: a reader sees the old one or the new one, whole."""
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        draft.write_bytes(b"".join(lines))
        draft.replace(self._path)
        file = self._path.open("ab", buffering=0)
        self.close()
        self._file = file

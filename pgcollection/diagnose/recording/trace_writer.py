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
    present = {name: value for name, value in fields.items() if value is not None}
    return _to_json([kind, present]).encode() + b"\n"


def trace_path(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.jsonl"


def set_aside(directory: Path, rank: int) -> None:
    """Keep the rank's earlier trace: a restart must not erase the evidence of why it was needed."""
    if (path := trace_path(directory, rank)).exists():
        folder, launch = directory / "previous", 2
        while trace_path(folder, rank).exists():
            folder, launch = directory / f"previous-{launch}", launch + 1
        folder.mkdir(exist_ok=True)
        path.replace(trace_path(folder, rank))


class TraceWriter:
    """Keeps every definition and the newest calls, within `max_bytes` for each of the two.

    The file has an older half and a newer half. When the newer fills, the older is dropped. A
    failing disk ends the recording, not the job.

    Plain writes, where a memory map would be a little faster: they are as safe from `kill -9`,
    work on network file systems, and a full disk is an `OSError` and not a SIGBUS.
    """

    def __init__(self, directory: Path, rank: int, size: int, max_bytes: int, job: str) -> None:
        self.rank, self._path, self._max_bytes = rank, trace_path(directory, rank), max_bytes
        header = {"version": VERSION, "rank": rank, "world_size": size, "job": job}
        self._definitions = [encode(MAGIC, header)]  # Those before the newer half.
        self._older_calls: Counter[str] = Counter()  # Likewise, for each channel.
        self._definition_bytes = 0
        self.has_spare_room = True  # For definitions that the analysis can do without.
        self._newer: list[bytes] = []
        self._room = max_bytes // 2
        self.file: BinaryIO | None = None  # None once it is closed.
        try:
            set_aside(directory, rank)
            self._publish(self._definitions)
        except OSError as error:
            self._give_up(error)

    def define(self, line: bytes) -> None:
        self._definition_bytes += len(line)
        self.has_spare_room = self._definition_bytes < self._max_bytes // 8
        if self.file and self._definition_bytes > max(self._max_bytes, DEFAULT_MAX_BYTES):
            self._give_up("its groups and call sites alone exceed max_bytes")
        self._room += len(line)  # It takes none from the calls.
        self.append(line)

    def append(self, line: bytes) -> None:
        if self.file is None:
            return
        try:
            if len(line) > self._room:
                self._drop_older_half()
            if self.file.write(line) != len(line):
                raise OSError("the disk is full")
        except OSError as error:
            self._give_up(error)
        self._room -= len(line)
        self._newer.append(line)

    def take_back(self, call: bytes) -> bool:
        """Undo a call, unless another line has followed it."""
        if not self.file or self._newer[-1:] != [call]:
            return False
        refused = encode("refused", {})
        self._room += len(refused)  # A new half would part the two lines.
        self.append(refused)
        del self._newer[-2:]
        return True

    def close(self) -> None:
        file, self.file = self.file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    def _give_up(self, reason: object) -> None:
        """Leave the last line unfinished, so that no reader takes the silence for a hang."""
        if self.file is not None:
            with suppress(OSError):
                self.file.truncate(self.file.tell() - 1)
        self.close()
        # Not warnings.warn, which a filter could turn into an error in the middle of a collective.
        print(f"pgcollection: recording to {self._path.parent} stopped: {reason}", file=sys.stderr)

    def _drop_older_half(self) -> None:
        lines = list(self._definitions)
        for channel, count in self._older_calls.items():
            lines.append(encode("dropped", {**json.loads(channel), "count": count}))
        if self._older_calls:
            self._publish(lines + self._newer)
        for line, count in Counter(self._newer).items():
            kind, fields = json.loads(line)
            if kind in ("site", "group"):
                self._definitions.append(line)
            elif kind == "call":
                names = ("group", "op", "peer", "tag") if "tag" in fields else ("group",)
                self._older_calls[_to_json({name: fields.get(name) for name in names})] += count
        self._newer, self._room = [], self._max_bytes // 2

    def _publish(self, lines: list[bytes]) -> None:
        """Replace the file in one step: a reader sees the old one or the new one, whole."""
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        draft.write_bytes(b"".join(lines))
        draft.replace(self._path)
        file = self._path.open("ab", buffering=0)
        self.close()
        self.file = file

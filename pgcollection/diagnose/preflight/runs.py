"""What one run of a rank did. The ranks that run later take their messages, keys and files here."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pgcollection.diagnose.model import Channel, Site, Trace


class Message(NamedTuple):
    parts: list[bytes]  # One for each member, or one for all.
    dtype: str
    is_real: bool


class FileChange(NamedTuple):
    path: Path
    mode: int
    content: bytes  # A file's bytes, or a link's target.
    after: Counter[Channel]  # The calls that the writer had made.


@dataclass
class RankRun:
    rank: int
    failure: str = ""  #: The traceback, if the rank did not finish.
    timed_out: bool = False
    result: Any = None  #: What it was stopped with.
    trace: Trace = field(init=False)
    calls: Counter[Channel] = field(default_factory=Counter)
    messages: dict[object, Message] = field(default_factory=dict)
    revised: set[object] = field(default_factory=set)  #: Messages that differ from last time.
    files: list[FileChange] = field(default_factory=list)
    keys: dict[str, bytes] = field(default_factory=dict)
    additions: dict[str, list[int]] = field(default_factory=dict)  #: To the store's counters.
    receipts: int = 0  #: Of real small tensors, and of keys.
    has_guessed: bool = False  #: It went on with a value that another rank could have changed.
    reads: set[Site] = field(default_factory=set)  #: Where made-up values reached Python.
    unjudged: set[tuple[str, Site]] = field(default_factory=set)  #: Calls with made-up splits.


Runs = Mapping[int, RankRun]

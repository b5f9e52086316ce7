"""Read what `trace_writer` wrote, as far as it makes sense."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pgcollection.diagnose.model import (
    MAX_WORLD_SIZE,
    NEW_GROUP,
    Call,
    Ending,
    Frame,
    Group,
    GroupTable,
    Site,
    Trace,
    UnreadableError,
)
from pgcollection.diagnose.recording.trace_writer import MAGIC, VERSION

T = TypeVar("T")

_REFUSED = 0
_VERSIONS = range(1, VERSION + 1)
_RECENT_EVENTS = 4096
"""More than a step's calls: an exception before that many is taken to have done no harm."""

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)
"""What parsing data of the wrong form can raise."""


def checked(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def integers(values: Iterable[Any]) -> tuple[int, ...]:
    result = tuple(values)
    if not {int}.issuperset(map(type, result)):
        raise TypeError("expected integers")
    return result


def frames_of(rows: Iterable[Any]) -> Site:
    return tuple(Frame(checked(f, str), checked(n, int), checked(name, str)) for f, n, name in rows)


def read_trace(lines: Iterable[bytes], table: GroupTable) -> tuple[Trace, str | None]:
    """The trace, and what was wrong with the file if only its start could be used."""
    lines = iter(lines)
    reader = _TraceParser(_read_header(next(lines, b"")), table)
    trace, events = reader.trace, reader.trace.events
    seen: dict[bytes, Call | int | None] = {}  # A training loop repeats few distinct lines.
    calls: list[int] = []
    for number, line in enumerate(lines, start=2):
        if (event := seen.get(line)) is None:
            try:
                event = seen[line] = reader.parse(line)
            except MALFORMED:
                trace.ending = Ending.CUT
                problem = "damaged" if line.endswith(b"\n") else "truncated"
                return trace, f"is {problem} at line {number}; the calls before it were analysed"
        if isinstance(event, Call):
            calls.append(len(events))
            events.append(event)
        elif event == _REFUSED:
            if calls and calls[-1] == len(events) - 1:
                del calls[-1], events[-1]
        elif event is not None and event <= len(calls):  # Else the awaited call has been dropped.
            events.append(calls[-event])
    if len(events) - reader.handled_at > _RECENT_EVENTS:
        trace.handled = ""
    return trace, None


def _read_header(line: bytes) -> Trace:
    try:
        magic, fields = json.loads(line)
        version = fields["version"]
        if version in _VERSIONS:
            rank, world_size = integers([fields["rank"], fields["world_size"]])
            job = checked(fields.get("job", ""), str)
    except MALFORMED:
        raise UnreadableError("is truncated or damaged in its first line") from None
    if magic != MAGIC or version not in _VERSIONS:
        raise UnreadableError(
            f"has trace format {version!r:.20} and this release reads 1-{VERSION}: upgrade it"
        )
    if not 0 <= rank < world_size <= MAX_WORLD_SIZE:
        raise UnreadableError(f"claims to be rank {rank} of {world_size}")
    return Trace(rank, world_size, job=job)


class _TraceParser:
    def __init__(self, trace: Trace, table: GroupTable) -> None:
        self.trace = trace
        self.handled_at = 0
        self._table = table
        self._sites: dict[int | None, Site] = {None: ()}
        self._groups: dict[int, Group] = {}

    def parse(self, line: bytes) -> Call | int | None:
        """A call, how many calls back a wait reaches, `_REFUSED`, or None for any other line."""
        if line.isspace():
            return None
        kind, fields = json.loads(line.decode())
        if kind == "end":
            self.trace.error = checked(fields.get("error", ""), str)
            self.trace.ending = Ending.RAISED if self.trace.error else Ending.FINISHED
        elif not line.endswith(b"\n"):
            raise ValueError("unfinished line")
        elif kind == "call":
            return self._call(fields)
        elif kind == "wait":
            return max(checked(fields["back"], int), 1)
        elif kind == "refused":
            return _REFUSED
        elif kind == "handled":
            self.trace.handled = checked(fields["error"], str)
            self.handled_at = len(self.trace.events)
        elif kind == "site":
            self._sites[fields["id"]] = frames_of(fields["frames"])
        elif kind == "group":
            self._group(fields)
        elif kind == "dropped":
            channel = self._call({"op": "", **fields}).channel(self.trace.rank)
            self.trace.dropped[channel] = checked(fields["count"], int)
        else:
            raise ValueError(f"unknown line {kind}")
        return None

    def _group(self, fields: dict[str, Any]) -> None:
        self.trace.ending, self.trace.error = Ending.STOPPED, ""  # It has outlived any end.
        listed = fields["ranks"]
        ranks: Sequence[int]
        ranks = range(*listed["range"]) if isinstance(listed, dict) else integers(listed)
        ends = (ranks[0], ranks[-1]) if isinstance(ranks, range) else ranks
        if min(ends) < 0 or max(ends) >= MAX_WORLD_SIZE:
            raise ValueError("ranks out of range")
        name, about, backend = (checked(fields[k], str) for k in ("name", "description", "backend"))
        group = self._table.get(name, ranks, about, backend)
        if self.trace.rank in ranks:
            self._groups[fields["id"]] = group
            self.trace.groups.append(group)
        if "created_at" in fields:
            # Gloo connects its members at once; NCCL, with no device bound, at the first use.
            site = self._sites[fields["created_at"]]
            self.trace.events.append(Call(NEW_GROUP, group, site, blocking="gloo" in backend))

    def _call(self, fields: dict[str, Any]) -> Call:
        get = fields.get
        call = Call(
            checked(fields["op"], str),
            self._groups[fields["group"]],
            self._sites[get("site")],
            bool(get("blocking", True)),
            checked(get("thread", 0), int),
            checked(get("dtype", ""), str) or None,
            tuple(map(integers, get("shapes", ()))),
            checked(get("reduction", ""), str) or None,
            checked(fields["root"], int) if "root" in fields else None,
            None if get("peer") is None else checked(fields["peer"], int),
            checked(get("tag", 0), int),
            bool(get("batched")),
            integers(get("sends", ())),
            integers(get("receives", ())),
            bool(get("judged", True)),
        )
        if {len(call.sends), len(call.receives)} not in ({0}, {len(call.group.ranks)}):
            call.sends, call.receives, call.judged = (), (), False  # Torch itself refuses this.
        return call

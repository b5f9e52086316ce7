"""Read what `trace_writer` wrote, as far as it makes sense."""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pgcollection.diagnose import model
from pgcollection.diagnose.model import Call, Ending, Frame, Group, Site, Trace, UnreadableError
from pgcollection.diagnose.recording.trace_writer import MAGIC, VERSION

T = TypeVar("T")

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)
"""What parsing data of the wrong form can raise."""

_REFUSED = 0
_RECENT_EVENTS = 4096  # More than a step's calls. An exception before those has done no harm.
_CALL_FIELDS: dict[str, type] = dict.fromkeys(("op", "dtype", "reduction"), str)
_CALL_FIELDS |= dict.fromkeys(("thread", "root", "peer", "tag"), int)
_CALL_FIELDS |= dict.fromkeys(("blocking", "batched", "judged"), bool)
_shared_group = functools.lru_cache(1 << 16)(Group)  # Every rank may list every group of the job.


def checked(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def integers(values: Iterable[Any]) -> tuple[int, ...]:
    result = tuple(values)
    if not {int}.issuperset(map(type, result)):
        raise TypeError("expected integers")
    return result


def members(ranks: Sequence[int]) -> Sequence[int]:
    ends = (ranks[0], ranks[-1]) if isinstance(ranks, range) else integers(ranks)
    if ends and not 0 <= min(ends) <= max(ends) < model.MAX_WORLD_SIZE:
        raise ValueError("ranks out of range")
    return model.compact(ranks)


def frames_of(rows: Iterable[Any]) -> Site:
    return tuple(Frame(checked(f, str), checked(n, int), checked(name, str)) for f, n, name in rows)


def read_trace(lines: Iterable[bytes]) -> tuple[Trace, str | None]:
    """The trace, and what was wrong with the file if only its start could be used."""
    lines = iter(lines)
    parser = _Parser(_read_header(next(lines, b"")))
    trace, events = parser.trace, parser.trace.events
    seen: dict[bytes, Call | int | None] = {}  # A training loop repeats few distinct lines.
    calls: list[int] = []
    for number, line in enumerate(lines, start=2):
        if (event := seen.get(line)) is None:
            try:
                event = seen[line] = parser.parse(line)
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
    if len(events) - parser.handled_at > _RECENT_EVENTS:
        trace.handled = ""
    return trace, None


def _read_header(line: bytes) -> Trace:
    try:
        magic, fields = json.loads(line)
        if (version := fields["version"]) in range(1, VERSION + 1) and magic == MAGIC:
            rank = members(range(checked(fields["rank"], int), fields["world_size"]))[0]
            return Trace(rank, fields["world_size"], job=checked(fields.get("job", ""), str))
    except MALFORMED:
        raise UnreadableError("is truncated or damaged in its first line") from None
    raise UnreadableError(f"has trace format {version!r:.20}: upgrade pgcollection")


class _Parser:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.handled_at = trace, 0
        self._sites: dict[int | None, Site] = {None: ()}
        self._groups: dict[int, Group] = {}

    def parse(self, line: bytes) -> Call | int | None:
        """A call, how many calls back a wait reaches, `_REFUSED`, or None for any other line."""
        if line.isspace():
            return None
        trace, (kind, fields) = self.trace, json.loads(line.decode())
        if kind == "end":
            trace.error = checked(fields.get("error", ""), str)
            trace.ending = Ending.RAISED if trace.error else Ending.FINISHED
        elif not line.endswith(b"\n"):
            raise ValueError("unfinished line")
        elif kind == "call":
            return self._call(fields)
        elif kind == "wait":
            return max(checked(fields["back"], int), 1)
        elif kind == "refused":
            return _REFUSED
        elif kind == "handled":
            trace.handled, self.handled_at = checked(fields["error"], str), len(trace.events)
        elif kind == "site":
            self._sites[fields["id"]] = frames_of(fields["frames"])
        elif kind == "group":
            self._group(fields)
        elif kind == "dropped":
            channel = self._call({"op": "", **fields}).channel(trace.rank)
            trace.dropped[channel] = checked(fields["count"], int)
        else:
            raise ValueError(f"unknown line {kind}")
        return None

    def _group(self, fields: dict[str, Any]) -> None:
        self.trace.ending, self.trace.error = Ending.STOPPED, ""  # It has outlived any end.
        listed = fields["ranks"]
        ranks = members(range(*listed["range"]) if isinstance(listed, dict) else listed)
        name, about, backend = (checked(fields[k], str) for k in ("name", "description", "backend"))
        group = _shared_group(name, ranks, about, backend)
        if self.trace.rank in ranks:
            self._groups[fields["id"]] = group
            self.trace.groups.append(group)
        if "created_at" in fields:
            # Gloo connects its members at once; NCCL, with no device bound, at the first use.
            site = self._sites[fields["created_at"]]
            self.trace.events.append(Call(model.NEW_GROUP, group, site, "gloo" in backend))

    def _call(self, fields: dict[str, Any]) -> Call:
        given: dict[str, Any] = {"shapes": tuple(map(integers, fields.get("shapes", ())))}
        for name, value in fields.items():
            if name in ("sends", "receives"):
                given[name] = integers(value)
            elif name in _CALL_FIELDS and value is not None:
                given[name] = checked(value, _CALL_FIELDS[name])
        group, site = self._groups[fields["group"]], self._sites[fields.get("site")]
        call = Call(group=group, site=site, **given)
        if {len(call.sends), len(call.receives)} not in ({0}, {len(call.group.ranks)}):
            call.sends, call.receives, call.judged = (), (), False  # Torch itself refuses this.
        return call

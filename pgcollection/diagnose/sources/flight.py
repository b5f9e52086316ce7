"""Torch's Flight Recorder dumps as traces.

A dump has no reduction, root, split or wait, so those go unjudged. It does tell which calls had
completed: only the others are taken to hold their rank.
"""

import io
import json
import pickle
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, NoReturn

from pgcollection.diagnose.model import (
    MAX_WORLD_SIZE,
    NO_GROUP,
    Call,
    Channel,
    ForeignError,
    Group,
    GroupTable,
    Site,
    Trace,
    UnreadableError,
)
from pgcollection.diagnose.sites import site_of
from pgcollection.diagnose.sources.traces import MALFORMED, checked, frames_of, integers
from pgcollection.grid.table import field_of_description

_OPS = (  # The first that an entry's name contains, underscores apart.
    ("barrier", "barrier"),
    ("reducescatter", "reduce_scatter"),
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("alltoall", "all_to_all"),
)
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}
_AXES = ("tp", "cp", "dp", "dp_cp", "pp", "mp")
_P2P = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


class DumpEntry(NamedTuple):
    group: str
    number: int
    call: Call
    """As yet without its group, and with its peer's place in that group."""


@dataclass
class Dump:
    rank: int
    entries: list[DumpEntry]
    wrapped: bool
    descriptions: dict[str, str]
    backends: dict[str, str]
    members: dict[str, tuple[int, ...]]
    """Of NCCL's groups. Gloo lists at most its newest group, under the name ""."""
    was_at_work: bool


def read_dump(content: bytes, file_name: str) -> Dump:
    try:
        is_pickle = content.startswith(pickle.PROTO)
        data = _DataOnly(io.BytesIO(content)).load() if is_pickle else json.loads(content)
    except UnreadableError:
        raise
    except (*MALFORMED, EOFError, MemoryError, pickle.UnpicklingError):
        raise UnreadableError("is truncated or damaged") from None
    if not isinstance(data, dict) or not {"version", "pg_config"} <= data.keys():
        raise ForeignError
    numbers = re.findall(r"\d{1,7}", file_name)
    if not numbers or int(numbers[-1]) >= MAX_WORLD_SIZE:
        raise UnreadableError("is a Flight Recorder dump, but its name does not end in its rank")
    try:
        return _parse(data, int(numbers[-1]))
    except MALFORMED as error:
        raise UnreadableError(
            f"is a Flight Recorder dump of unknown form ({error!r:.80})"
        ) from None


class _DataOnly(pickle.Unpickler):
    """Every way in which a pickle runs code begins with looking up a name."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnreadableError(f"is a pickle that asks for {module}.{name}, which no dump does")


def _parse(data: Mapping[str, Any], rank: int) -> Dump:
    raw = checked(data.get("entries", []), list)
    dump = Dump(
        rank,
        [],
        bool(raw) and raw[0]["record_id"] > 0,
        {},
        {},
        {},
        bool(raw) and not raw[-1]["retired"],
    )
    for name, config in data["pg_config"].items():
        listed = config["ranks"]
        ranks = integers(json.loads(listed) if isinstance(listed, str) else listed)
        if ranks and 0 <= min(ranks) <= max(ranks) < MAX_WORLD_SIZE:
            dump.members[checked(name, str)] = ranks
            dump.descriptions[name] = checked(config["desc"], str)
    batches = {_batch(e): e for e in raw if e["profiling_name"].endswith(":coalesced")}
    sites: dict[Site, Site] = {}
    for fields in raw:
        name, description = (checked(text, str) for text in fields["process_group"])
        backend, _, title = fields["profiling_name"].partition(":")
        dump.descriptions[name], dump.backends[name] = description, backend
        if title != "coalesced":
            site = _site(fields.get("frames") or ())
            batch = batches.get(_batch(fields))
            dump.entries.append(_entry(fields, batch, sites.setdefault(site, site)))
    return dump


def _batch(fields: Mapping[str, Any]) -> object:
    """Coalesced calls share their numbers with one closing entry, which alone gets a state."""
    return fields["process_group"][0], fields["collective_seq_id"], fields["p2p_seq_id"]


def _entry(fields: Mapping[str, Any], batch: Mapping[str, Any] | None, site: Site) -> DumpEntry:
    backend, _, title = fields["profiling_name"].partition(":")
    op, peer = _op_and_peer(title)
    state = batch or fields
    pending = not state["retired"] if backend == "gloo" else state["state"] != "completed"
    # The side of a call that is alike on all members. NCCL lists a scatter's result as its input.
    is_result = op in ("reduce_scatter", "recv") or (op, backend) == ("scatter", "gloo")
    side = "output" if is_result else "input"
    shapes, totals = tuple(map(integers, fields[f"{side}_sizes"])), None
    dtype = next((_DTYPES.get(name, name.lower()) for name in fields[f"{side}_dtypes"]), None)
    if op == "barrier":
        shapes, dtype = (), None
    elif op == "all_to_all":  # Uneven splits are not recorded; only the totals can be compared.
        shapes, totals = (), (_elements(fields["input_sizes"]), _elements(fields["output_sizes"]))
    call = Call(op, NO_GROUP, site, dtype=dtype, shapes=shapes, peer=peer, totals=totals)
    call.batched, call.pending = batch is not None, pending
    return DumpEntry(fields["process_group"][0], checked(fields["collective_seq_id"], int), call)


def _op_and_peer(title: str) -> tuple[str, int | None]:
    if p2p := _P2P.match(title):
        return p2p[1], int(p2p[2])
    for part, op in _OPS:
        if part in title.replace("_", ""):
            return op, None
    return title.strip("_"), None


def _elements(shapes: Sequence[Sequence[int]]) -> int:
    return sum(prod(integers(shape)) for shape in shapes)


def _site(frames: Sequence[Mapping[str, Any]]) -> Site:
    python = (frame for frame in frames if frame["filename"].endswith((".py", ">")))
    return site_of(frames_of((f["filename"], f["line"], f["name"]) for f in python))


def limits(dumps: Sequence[Dump]) -> str:
    text = "Not judged: reductions, roots and all-to-all splits, which the dumps do not hold."
    if any("gloo" in dump.backends.values() for dump in dumps):
        text += " Gloo's also lack sends, receives and the members of groups, which are inferred."
    return text


def traces_of(dumps: Sequence[Dump], table: GroupTable, world_size: int) -> list[Trace]:
    groups = _groups(dumps, table, world_size)
    completed: defaultdict[Group, int] = defaultdict(int)
    for dump in dumps:
        for entry in dump.entries:
            if not entry.call.pending and entry.call.peer is None:
                group = groups[dump.rank][entry.group]
                completed[group] = max(completed[group], entry.number)
    any_wrapped = any(dump.wrapped for dump in dumps)
    return [_trace(dump, groups[dump.rank], completed, any_wrapped) for dump in dumps]


def _groups(
    dumps: Sequence[Dump], table: GroupTable, world_size: int
) -> dict[int, dict[str, Group]]:
    """Each rank's groups by name. The members of Gloo's are the ranks that used them."""
    users: defaultdict[str, list[int]] = defaultdict(list)
    for dump in sorted(dumps, key=lambda dump: dump.rank):
        for name in dump.backends:
            users[name].append(dump.rank)
    _add_absent_members(dumps, users)
    about = {name: text for dump in dumps for name, text in dump.descriptions.items()}
    backends = {name: backend for dump in dumps for name, backend in dump.backends.items()}
    groups: dict[int, dict[str, Group]] = {dump.rank: {} for dump in dumps}
    for dump in dumps:
        for name, ranks in dump.members.items():
            if name and dump.rank in ranks:
                # The name of a group split from another may differ between its members.
                shared = name if name.isdecimal() else about[name]
                groups[dump.rank][name] = table.get(shared, ranks, about[name], "nccl")
    for name, backend in backends.items():
        members = range(world_size) if name == "0" else users[name]
        group = table.get(name, members, about[name], backend)
        for rank in groups if name == "0" else members:
            groups[rank].setdefault(name, group)
    return groups


def world_size_of(dumps: Sequence[Dump]) -> int:
    listed = (max(ranks) for dump in dumps for ranks in dump.members.values())
    return 1 + max(*(dump.rank for dump in dumps), *listed, 0)


def _add_absent_members(dumps: Sequence[Dump], users: dict[str, list[int]]) -> None:
    """A rank that skips the first call on a Gloo group leaves no sign of being in it.

    If all known members end in that first call, the absent ones are those that have used no group
    of that description, provided that it is clear which of them belongs to which group.
    """
    last = {dump.rank: dump.entries[-1] for dump in dumps if dump.entries}
    stuck: defaultdict[str, list[str]] = defaultdict(list)
    for dump in dumps:
        entry = last.get(dump.rank)
        if entry and dump.backends[entry.group] == "gloo" and users[entry.group][0] == dump.rank:
            description = dump.descriptions[entry.group]
            # Without a pending call, only an axis that every rank lies on is evidence enough.
            expected = entry.call.pending or field_of_description(description) in _AXES
            together = all(last[rank].group == entry.group for rank in users[entry.group])
            if entry.number == 1 and expected and together:
                stuck[description].append(entry.group)
    for description, names in stuck.items():
        absent = sorted(d.rank for d in dumps if description not in d.descriptions.values())
        if len(names) in (1, len(absent)):
            for index, name in enumerate(sorted(names, key=users.__getitem__)):
                users[name] = sorted(users[name] + absent[index :: len(names)])


def _trace(
    dump: Dump, groups: Mapping[str, Group], completed: Mapping[Group, int], any_wrapped: bool
) -> Trace:
    order = sorted(groups, key=lambda name: (len(name), name) if name.isdecimal() else (99, ""))
    trace = Trace(dump.rank, None, groups=[groups[name] for name in order], is_dump=True)
    trace.was_at_work = dump.was_at_work
    if dump.wrapped:  # On a group with no entry left, the rank did all that is known to be done.
        trace.dropped = {Channel(group): completed.get(group, 0) for group in groups.values()}
    numbers: dict[Group, int] = {}
    unwaited: list[int] = []
    for name, number, call in dump.entries:
        group = call.group = groups[name]
        if call.peer is not None:
            # Sends are numbered by group, not by pair, so after a wrap only the open ones line up.
            if call.peer < len(group.ranks) and (call.pending or not any_wrapped):
                call.peer, call.blocking = group.ranks[call.peer], False
                unwaited += [len(trace.events)] * call.pending
                trace.events.append(call)
            continue
        if numbers.get(group) == number:  # A further part of one coalesced collective.
            continue
        if group not in numbers and dump.wrapped:
            trace.dropped[Channel(group)] = max(number - 1, 0)
        numbers[group] = number
        if call.pending:
            trace.events += unwaited
            unwaited = []
        # Gloo retires a call that timed out like one that succeeded.
        call.blocking = call.pending or (call is dump.entries[-1].call and group.backend == "gloo")
        trace.events.append(call)
    trace.events += unwaited
    return trace

"""Torch's Flight Recorder dumps as traces.

A dump has no reduction, root, split or wait, so those go unjudged. It does tell which calls had
completed: only the others are taken to hold their rank.
"""

import io
import json
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from operator import itemgetter
from typing import Any, NoReturn

from pgcollection.diagnose.model import Call, Channel, Evidence, Group, Trace, UnreadableError
from pgcollection.diagnose.sites import site_of
from pgcollection.diagnose.sources.traces import checked, frames_of, integers, members
from pgcollection.grid.ranges import name_ranks
from pgcollection.grid.table import field_of_description

# The first that a name contains, its case and underscores apart.
_OPS = ("barrier", "reduce_scatter", "all_reduce", "all_gather", "all_to_all")
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Byte": "uint8"}
_DTYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8"}
_AXES = ("tp", "cp", "dp", "dp_cp", "pp", "mp")  # Every rank has a group of each of these.
_P2P = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


@dataclass
class Dump(Trace):
    """It gets its events once all dumps are read, since Gloo's tell of members only together."""

    entries: list[tuple[str, int, Call]] = field(default_factory=list)
    """A group's name, the sequence number there, and the call, with its peer's position."""
    named: dict[str, Group] = field(default_factory=dict)
    wrapped: bool = False
    highest_rank: int = 0


class _DataOnly(pickle.Unpickler):
    """Every way in which a pickle runs code begins with looking up a name."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnreadableError(f"is a pickle that asks for {module}.{name}, which no dump does")


def op_named(name: str) -> str:
    """Our word for one of c10d's many, such as `_ALLGATHER_BASE`."""
    letters = name.lower().replace("_", "")
    return next((op for op in _OPS if op.replace("_", "") in letters), name.lower().strip("_"))


def read_dump(content: bytes, file_name: str) -> Dump:
    if not (numbers := re.findall(r"\d{1,6}", file_name)):
        raise UnreadableError("is a Flight Recorder dump, but its name does not end in its rank")
    is_pickle, rank = content.startswith(pickle.PROTO), int(numbers[-1])
    data = _DataOnly(io.BytesIO(content)).load() if is_pickle else json.loads(content)
    dump, entries = Dump(rank, None, is_dump=True, highest_rank=rank), data.get("entries", [])
    if checked(entries, list):
        dump.wrapped, dump.was_at_work = entries[0]["record_id"] > 0, not entries[-1]["retired"]
    for name, config in data["pg_config"].items():
        listed, about = config["ranks"], checked(config["desc"], str)
        ranks = members(json.loads(listed) if isinstance(listed, str) else listed)
        dump.highest_rank = max([dump.highest_rank, *ranks])
        if name and rank in ranks:  # Gloo lists at most its newest group, under the name "".
            # The name of a group split from another may differ between its members.
            dump.named[name] = Group(name if name.isdecimal() else about, ranks, about, "nccl")
    batches, calls = {}, []
    for entry in entries:
        name, about = (checked(text, str) for text in entry["process_group"])
        backend, _, title = entry["profiling_name"].partition(":")
        dump.named.setdefault(name, Group(name, (), about, backend))
        # Coalesced calls share their numbers with one closing entry, which alone gets a state.
        key = name, checked(entry["collective_seq_id"], int), entry["p2p_seq_id"]
        if title == "coalesced":
            batches[key] = entry
        else:
            calls.append((key, entry))
    dump.entries = [(key[0], key[1], _call(entry, batches.get(key))) for key, entry in calls]
    return dump


def _call(entry: Mapping[str, Any], batch: Mapping[str, Any] | None) -> Call:
    backend, _, title = entry["profiling_name"].partition(":")
    p2p, state = _P2P.match(title), batch or entry
    op, peer = (p2p[1], int(p2p[2])) if p2p else (op_named(title), None)
    # The side of a call that is alike on all members. NCCL lists a scatter's result as its input.
    is_result = op in ("reduce_scatter", "recv") or (op, backend) == ("scatter", "gloo")
    side = "output" if is_result else "input"
    shapes, totals = tuple(map(integers, entry[f"{side}_sizes"])), None
    dtype = next((_DTYPES.get(name, name.lower()) for name in entry[f"{side}_dtypes"]), None)
    if op == "barrier":
        shapes, dtype = (), None
    elif op == "all_to_all":  # Uneven splits are not recorded; only the totals can be compared.
        expected = sum(prod(integers(shape)) for shape in entry["output_sizes"])
        shapes, totals = (), (sum(map(prod, shapes)), expected)
    frames = map(itemgetter("filename", "line", "name"), entry.get("frames") or ())
    site = site_of(frames_of(frame for frame in frames if frame[0].endswith((".py", ">"))))
    call = Call(op, site=site, dtype=dtype, shapes=shapes, peer=peer, totals=totals)
    call.batched = batch is not None
    call.pending = not state["retired"] if backend == "gloo" else state["state"] != "completed"
    return call


def add_dumps(dumps: Sequence[Dump], evidence: Evidence, world_size: int | None) -> None:
    world_size = max(world_size or 0, *(dump.highest_rank + 1 for dump in dumps))
    _infer_members(dumps, world_size)
    completed: Counter[Group] = Counter()
    for dump in dumps:
        for name, number, call in dump.entries:
            call.group = dump.named[name]
            if not call.pending and call.peer is None:
                completed[call.group] = max(completed[call.group], number)
    any_wrapped = any(dump.wrapped for dump in dumps)
    for dump in dumps:
        dump.world_size = world_size
        _line_up(dump, completed, any_wrapped)
    evidence.traces = list(dumps)
    if empty := [dump.rank for dump in dumps if not dump.entries]:
        evidence.complete = False
        evidence.notes.append(f"The dumps of {name_ranks(empty)} hold no call, and prove nothing.")
    evidence.notes.append(
        "Not judged: reductions, roots and all-to-all splits, which no dump holds. Gloo's also "
        "lack sends, receives and the members of groups, which are inferred."
    )


def _infer_members(dumps: Sequence[Dump], world_size: int) -> None:
    """The members of a group that no dump lists are the ranks that used it."""
    by_rank, users = {dump.rank: dump for dump in dumps}, defaultdict(list)
    for dump in dumps:
        for group in dump.named.values():
            if not group.ranks:
                users[group].append(dump.rank)
    _add_absent_members(by_rank, users)
    for group, ranks in users.items():
        is_world = group.name == "0"
        whole = replace(group, ranks=range(world_size) if is_world else members(sorted(ranks)))
        for rank in by_rank if is_world else ranks:
            by_rank[rank].named[group.name] = whole


def _add_absent_members(dumps: Mapping[int, Dump], users: Mapping[Group, list[int]]) -> None:
    """A rank that skips the first call on a Gloo group leaves no sign of being in it.

    If all known members end in that first call, the absent ones are those that have used no group
    of that description, provided that it is clear which of them belongs to which group.
    """
    stuck, described = defaultdict(list), defaultdict(set)
    for rank, dump in dumps.items():
        for group in dump.named.values():
            described[group.description].add(rank)
    for group, ranks in users.items():
        lasts = [entry for rank in ranks for entry in dumps[rank].entries[-1:]]
        is_first = group.backend == "gloo" and {entry[:2] for entry in lasts} == {(group.name, 1)}
        if is_first and (lasts[0][2].pending or field_of_description(group.description) in _AXES):
            stuck[group.description].append(ranks)
    for about, groups in stuck.items():
        absent = [rank for rank in dumps if rank not in described[about]]
        if len(groups) in (1, len(absent)):
            for index, ranks in enumerate(sorted(groups)):
                ranks += absent[index :: len(groups)]


def _line_up(dump: Dump, completed: Mapping[Group, int], any_wrapped: bool) -> None:
    """Make events of its entries, numbered as on the other ranks."""
    order = sorted(dump.named, key=lambda name: (len(name), name) if name.isdecimal() else (99, ""))
    dump.groups = [dump.named[name] for name in order]
    if dump.wrapped:  # On a group with no entry left, the rank did all that is known to be done.
        dump.dropped = {Channel(group): completed[group] for group in dump.groups}
    numbers: dict[str, int] = {}
    unwaited: list[int] = []
    for name, number, call in dump.entries:
        if call.peer is not None:
            # Sends are numbered by group, not by pair, so after a wrap only the open ones line up.
            if call.peer < len(call.group.ranks) and (call.pending or not any_wrapped):
                call.peer, call.blocking = call.group.ranks[call.peer], False
                unwaited += [len(dump.events)] * call.pending
                dump.events.append(call)
        elif numbers.get(name) != number:  # Else it is a further part of one coalesced call.
            if name not in numbers and dump.wrapped:
                dump.dropped[Channel(call.group)] = max(number - 1, 0)
            numbers[name] = number
            if call.pending:
                dump.events += unwaited
                unwaited = []
            # Gloo retires a call that timed out like one that succeeded.
            is_last_on_gloo = call is dump.entries[-1][2] and call.group.backend == "gloo"
            call.blocking = call.pending or is_last_on_gloo
            dump.events.append(call)
    dump.events += unwaited

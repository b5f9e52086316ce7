"""The outcome of an analysis, as text and as JSON."""

import functools
import json
import re
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from pgcollection.diagnose.model import NO_GROUP, Call, Group, Site
from pgcollection.grid.ranges import format_ranks, name_ranks
from pgcollection.grid.table import field_of_description

_SIDES_SHOWN, _HOSTS_SHOWN, _SHAPES_SHOWN = 12, 2, 8
_SECOND_SENTENCE = re.compile(r"\. [A-Z].*")  # Of an exception's message, which can be long.
REMEDIES = {
    "size-mismatch": "Size the tensor from what all members share, or agree on its length first.",
    "dtype-mismatch": "Use one dtype on every rank, for placeholders and empty tensors too.",
    "op-mismatch": "Make all members issue the same calls, with one ReduceOp, in the same order.",
    "root-mismatch": "Pass one root. `src` and `dst` are global ranks, not positions in the group.",
    "split-mismatch": "Exchange the input splits first, and use the result as the output splits.",
    "p2p-mismatch": "Give each send one recv of its size and dtype. `src` and `dst` are global.",
    "sequence-mismatch": "One side has left out a call on this group. Compare their last calls.",
    "missing-rank": "Every member must make this call. See that rank's stack, last lines and GPU: "
    "it may be stuck elsewhere, or a condition, an empty container or an exception let it pass by.",
    "odd-stack": "Look for a condition or an exception that lets a rank pass a call by.",
    "order-cycle": "Issue these calls in one order on every rank, whatever the data and the timing "
    "of backward hooks; of a pair, let one send first, or use batch_isend_irecv. If one side never "
    "makes the other's call, remove the condition that skips it.",
    "group-creation": "Every rank must make every new_group call, in one order and with the same "
    "ranks, also for groups that it is not in: see new_subgroups_by_enumeration.",
    "rank-failure": "Fix that first. A rank that handles an exception must still make every call "
    "that its peers make, or end the whole job.",
    "stuck-watchdog": "A CUDA call blocked it: check that GPU (nvidia-smi, Xid lines in dmesg).",
    "network": "Check that host, its adapters and their links (ibstat, dmesg), or leave it out.",
    "timeout": "Pass the output or the stacks of every node. If all members are in a call and "
    "agree on it, look at the network and the GPUs, with NCCL_DEBUG=INFO.",
}


@dataclass
class Side:
    """Ranks that did the same. A rule gives each rank its own, and they are merged afterwards."""

    ranks: list[int]
    action: str
    site: Site = ()
    group: Group = NO_GROUP
    coordinates: dict[str, list[int]] = field(default_factory=dict)  # On each axis longer than one.
    hosts: list[str] = field(default_factory=list)

    @classmethod
    def at(cls, call: Call, rank: int, action: str) -> "Side":
        return cls([rank], action, call.site, call.group)

    def who(self) -> str:
        places = [f"{axis} {format_ranks(at, 4)}" for axis, at in self.coordinates.items()]
        if len(self.hosts) > _HOSTS_SHOWN:
            places.append(f"on {len(self.hosts)} hosts")
        elif self.hosts:
            places.append(f"on {', '.join(self.hosts)}")
        return name_ranks(self.ranks) + (f" ({'; '.join(places)})" if places else "")


@dataclass
class Finding:
    kind: str
    summary: str
    sides: list[Side]
    groups: Collection[Group] = ()
    suspects: Collection[int] = ()  # None where the evidence favours no rank.
    reason: str = ""  # Why those, said of one of them: "it never joins".
    proved: str = ""
    inferred: str = ""  # What the evidence suggests but cannot show.
    hazard: bool = False  # The job may get through; nothing guarantees that it will.
    remedy: str = ""  # By default, the one for its kind.
    hosts: Collection[str] = ()  # Where to look, if the evidence names hosts and not ranks.

    @property
    def labels(self) -> list[str]:
        return sorted({label(group) for group in self.groups if group != NO_GROUP})

    @property
    def title(self) -> str:
        return f"{self.kind} on {' and '.join(self.labels)}" if self.labels else self.kind

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for side in self.sides for rank in side.ranks})

    def as_json(self) -> dict[str, object]:
        names = ("kind", "ranks", "suspects", "hazard", "summary", "proved", "inferred", "remedy")
        fields = {name: getattr(self, name) for name in names}
        fields |= {"group": min(self.labels, default=None), "groups": self.labels, "sides": []}
        for side in self.sides:
            texts = {"group": label(side.group) or None, "site": list(map(str, side.site))}
            fields["sides"].append(vars(side) | texts)
        return fields

    def lines(self) -> Iterator[str]:
        doubt = ". This is a hazard: the job may get through, and hang on another day"
        yield _wrap(f"{self.title}: {self.summary}{doubt if self.hazard else ''}")
        for side in self.sides[:_SIDES_SHOWN]:
            is_plain = side.group == NO_GROUP or self.labels == [label(side.group)]
            on_group = "" if is_plain else f"on {label(side.group)}, "
            yield f"  {side.who()}: {on_group}{side.action}"
            for depth, frame in enumerate(side.site):
                yield f"      {'from' if depth else 'at'} {frame}"
        if (hidden := len(self.sides) - _SIDES_SHOWN) > 0:
            yield f"  ... and {hidden} more, which --output-format json lists"
        if self.proved:
            yield _wrap(f"  Proved: {self.proved}.")
        if self.inferred:
            yield _wrap(f"  Inferred: {self.inferred}.")
        yield _wrap(f"  Remedy: {self.remedy}")


@dataclass(frozen=True)
class Crash:
    ranks: list[int]
    traceback: str
    remark: str = ""


@dataclass
class HangReport:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lead: Side = field(default_factory=lambda: Side([], ""))  # Where to look first, and why.
    rank_count: int = 0
    call_count: int = 0
    complete: bool = True  # Every rank could be followed, so that finding nothing means something.
    crashes: list[Crash] = field(default_factory=list)  # Of a preflight's script.
    files_written: list[str] = field(default_factory=list)  # By that script.

    @property
    def exit_status(self) -> int:
        if self.findings:
            return 1
        return 0 if self.complete else 2

    def render(self, output_format: str) -> str:
        if output_format != "json":
            return printable("\n\n".join([self._headline(), *self._paragraphs()]))
        fields = {
            "suspects": self.lead.ranks,
            "hosts": self.lead.hosts,
            "headline": self._headline(),
            "findings": [finding.as_json() for finding in self.findings],
            "crashes": [vars(crash) for crash in self.crashes],
            "notes": self.notes,
            "files_written": self.files_written,
            "complete": self.complete,
            "ranks_analysed": self.rank_count,
            "calls_analysed": self.call_count,
        }
        return json.dumps(fields, indent=2)

    def _headline(self) -> str:
        lead, reason = self.lead, _SECOND_SENTENCE.sub("", self.lead.action).rstrip(". ")
        if len(lead.ranks) > 1:
            reason = re.sub("^it ", "each ", reason)
        if lead.ranks:
            return f"Look first at {lead.who()}: {reason}."
        if lead.hosts:
            return f"Look first at {' and '.join(lead.hosts[:_HOSTS_SHOWN])}: {reason}."
        if self.findings:
            return f"The evidence points to no one rank: {reason}."
        if self.complete and self.notes:
            return "No rank is at fault in what could be judged: see the notes below."
        if self.complete:
            return "No rank is at fault in this evidence."
        return "No rank is named, and none is cleared: see why below."

    def _paragraphs(self) -> Iterator[str]:
        for finding in self.findings:
            yield "\n".join(finding.lines())
        for crash in self.crashes:
            headline = _wrap(f"{name_ranks(crash.ranks)} did not finish. {crash.remark}")
            yield f"{headline}\n{textwrap.indent(crash.traceback, '  ')}"
        for note in self.notes:
            first, newline, rest = note.partition("\n")
            yield _wrap(f"Note: {first}") + newline + rest
        calls = f"{plural(self.call_count, 'call')} on" if self.call_count else "evidence from"
        scope = f"{calls} {plural(self.rank_count, 'rank')}"
        remark = "" if self.complete else "; the analysis is incomplete, and clears no rank"
        yield f"{plural(len(self.findings), 'finding')} in {scope}{remark}."


@functools.cache
def field_of(description: str) -> str:
    """The field of the collection that a group was made for, or ""."""
    return "world" if description == "default_pg" else field_of_description(description) or ""


def label(group: Group) -> str:
    """The group's field if it has one; else whatever its maker called it."""
    if group.description not in ("", "undefined"):
        return field_of(group.description) or group.description
    return group.name and f"group {group.name}"


def describe(call: Call, *, values: bool = True) -> str:
    """``all_reduce (SUM) of 15 float32``, ``send of 2×8 bfloat16 to rank 3``."""
    words = [call.op]
    if call.reduction:
        words.append(f"({call.reduction})")
    if values and call.shapes and call.judged and not call.sends:
        sizes = ["×".join(map(str, shape)) or "1" for shape in call.shapes]
        if len(sizes) > _SHAPES_SHOWN:
            sizes[_SHAPES_SHOWN:] = ["..."]
        words += ["of", ", ".join(sizes), call.dtype or "elements"]
    elif values and call.dtype:
        words += ["of", call.dtype]
    if call.root is not None:
        words.append(f"with root {call.root}")
    if call.peer is not None:
        words.append(f"{'to' if call.op == 'send' else 'from'} rank {call.peer}")
    if call.tag:
        words.append(f"with tag {call.tag}")
    return " ".join(words)


def describe_on_group(call: Call) -> str:
    """For a call that is made in place of the one that a finding is about, perhaps elsewhere."""
    name = label(call.group)
    return describe(call, values=False) + (f" on {name}" if name else "")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Text that came from a file must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _wrap(text: str) -> str:
    return textwrap.fill(
        text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )

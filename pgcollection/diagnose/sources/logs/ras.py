"""NCCL's own words: its warnings of failed transfers, and the answer of its RAS service.

That answer names processes by address and pid, and ranks by their position in a communicator. As
text it names only the members in a minority, so `pgcollection stacks` asks for JSON.
"""

import json
import re
from typing import Any

from pgcollection.diagnose.model import Process, Tally
from pgcollection.diagnose.sources.flight import op_named
from pgcollection.diagnose.sources.logs.builder import Block, Log, reads
from pgcollection.diagnose.sources.logs.lines import Line
from pgcollection.diagnose.sources.traces import MALFORMED, checked

_MAX_LINKS = 1 << 14  # Far more than it takes to find the host that they have in common.
_SILENT = "does not answer NCCL"
_COUNT = re.compile(r"(?:(\d{1,7}) ranks have|has) (?:not )?launched(?:.*ation (\d{1,20}))?")
_PROCESS = re.compile(r"[Pp]rocess (\d{1,9}) on node (\S+)")

Member = tuple[int, str, int]  # Its position in the communicator, its address and its pid.


@reads("Got completion from peer")
def _read_failed_transfer(line: Line, log: Log) -> None:
    peer = re.search(r"NET/IB.{0,8}Got completion from peer ([\w.:%-]{1,80})<", line.text)
    # Once a rank has gone down, transfers to it fail too.
    if peer and not log.evidence.aborted and len(log.evidence.broken_links) < _MAX_LINKS:
        host = re.search(r"([\w.-]+):\d+:\d+ \[\d+\]", line.text[: peer.start()][-200:])
        log.evidence.broken_links.add((host[1] if host else "", peer[1]))


@reads("per process  (total)")
def _read_size(first: Line, log: Log) -> Block:
    if gpus := re.search(r" (\d{1,6})\s*$", (yield first.writer).text):
        log.nccl_size = int(gpus[1])


@reads("Missing communicator data from", "considered dead (unreachable")
def _read_silent(first: Line, log: Log) -> Block:
    while found := _PROCESS.search((yield first.writer).text):
        _process(log, found[2], int(found[1])).frozen = _SILENT


@reads("ranks have different")
def _read_counts(first: Line, log: Log) -> Block:
    if not (collective := re.search(r"different (\w+) operation counts", first.text)):
        return  # Their status differs.
    counts: dict[Member, int] = {}
    size = most = count = 0
    try:
        while text := (yield first.writer).text:
            position, process = re.match(r"\s*Rank (\d{1,7}) ", text), _PROCESS.search(text)
            if launched := _COUNT.search(text):
                count = int(launched[2] or 0)
                size, most = size + int(launched[1] or 1), max(most, count)
            elif not position:
                return
            if position and process:
                counts[int(position[1]), process[2], int(process[1])] = count
    finally:
        log.seen[Tally] += 1  # The line that names the communicator has gone by.
        _record(log, Tally(f"#{log.seen[Tally]}", op_named(collective[1]), size, most), counts)


@reads('"communicators_count"')
def _read_json(first: Line, log: Log) -> Block:
    """One communicator at a time, since a large job's answer has millions of lines."""
    lines: list[str] = []
    yield first.writer  # "communicators": [
    while not (text := (yield first.writer).text)[:4].strip():
        lines.append(text)
        if text.startswith("    }"):
            try:
                _read_communicator(json.loads("".join(lines).rstrip(", ")), log)
            except MALFORMED:
                log.evidence.damage = "NCCL's answer is damaged"
            lines.clear()


def _read_communicator(fields: dict[str, Any], log: Log) -> None:
    name = f"{fields['hash']}/{fields['secondary_hash']}"
    size, launched = checked(fields["size"], int), {}
    log.nccl_size = max(log.nccl_size, size)
    for rank in fields["ranks"] + fields["missing_ranks"]:
        member = checked(rank["rank"], int), checked(rank["host"], str), checked(rank["pid"], int)
        if size == log.nccl_size:
            log.nccl_ranks[member[1:]] = member[0]
        if rank["status"].get("unresponsive") or rank["status"].get("considered_dead"):
            _process(log, *member[1:]).frozen = _SILENT
        elif "collective_counts" in rank:
            launched[member] = rank["collective_counts"]
    for op in fields["ranks"][0]["collective_counts"]:
        counts = {member: checked(by_op[op], int) for member, by_op in launched.items()}
        if len(set(counts.values())) > 1:
            _record(log, Tally(name, op_named(op), size, max(counts.values())), counts)


def _record(log: Log, tally: Tally, counts: dict[Member, int]) -> None:
    for (position, address, pid), count in counts.items():
        _process(log, address, pid).launched[tally] = count
        if tally.size == log.nccl_size:
            log.nccl_ranks[address, pid] = position


def _process(log: Log, address: str, pid: int) -> Process:
    process = Process(f"process {pid} on {address}", pid, address)
    return log.named.setdefault((address, pid), process)

"""The answer of NCCL's RAS service (`ncclras`), as text or as JSON.

It names processes by address and pid, and ranks by their place in a communicator. As text it names
only the members in a minority.
"""

import json
import re
from typing import Any

from pgcollection.diagnose.sources.logs.builder import Block, LogBuilder, LogFormat
from pgcollection.diagnose.sources.logs.lines import LogLine
from pgcollection.diagnose.sources.traces import MALFORMED, checked

_SILENT = "does not answer NCCL"
_COLLECTIVE = re.compile(r"have different (\w+) operation counts")
_COUNT = re.compile(r"(?:(\d{1,7}) ranks have|has) (?:not launched|launched up to operation (\d+))")
_PROCESS = re.compile(r"[Pp]rocess (\d{1,9}) on node (\S+)")
_POSITION = re.compile(r"\s*Rank (\d{1,7}) ")

Member = tuple[int, str, int]
"""Its place in the communicator, its address and its pid."""


def read(line: LogLine, log: LogBuilder) -> Block | None:
    if "ranks have different" in line.text:
        collective = _COLLECTIVE.search(line.text)  # Or else their status differs.
        return collective and _read_counts(line, collective[1], log)
    if "communicators_count" in line.text:
        return _read_json(line, log)
    return _read_size(line, log) if "(total)" in line.text else _read_silent(line, log)


def _read_size(first: LogLine, log: LogBuilder) -> Block:
    if gpus := re.search(r" (\d{1,6})\s*$", (yield first.writer).text):
        log.nccl_size = int(gpus[1])


def _read_silent(first: LogLine, log: LogBuilder) -> Block:
    while found := _PROCESS.search((yield first.writer).text):
        log.named_process(found[2], int(found[1])).frozen = _SILENT


def _read_counts(first: LogLine, collective: str, log: LogBuilder) -> Block:
    counts: dict[Member, int] = {}
    size = most = count = 0
    try:
        while (text := (yield first.writer).text).strip():
            position, process = _POSITION.match(text), _PROCESS.search(text)
            if launched := _COUNT.search(text):
                count = int((launched[2] or "0")[:20])
                size, most = size + int(launched[1] or 1), max(most, count)
            elif not position:
                return
            if position and process:
                counts[int(position[1]), process[2], int(process[1])] = count
    finally:
        _record(log, f"#{len(log.job.communicators)}", collective, size, most, counts)


def _read_json(first: LogLine, log: LogBuilder) -> Block:
    """One communicator at a time, since a large job's answer has millions of lines."""
    lines: list[str] = []
    yield first.writer  # "communicators": [
    while not (text := (yield first.writer).text)[:4].strip():
        lines.append(text)
        if text.startswith("    }"):
            try:
                _read_communicator(json.loads("".join(lines).rstrip(", ")), log)
            except MALFORMED:
                log.job.damage = "NCCL's answer is damaged"
            lines.clear()


def _read_communicator(fields: dict[str, Any], log: LogBuilder) -> None:
    def member(rank: dict[str, Any]) -> Member:
        return checked(rank["rank"], int), checked(rank["host"], str), checked(rank["pid"], int)

    size, present, missing = checked(fields["size"], int), fields["ranks"], fields["missing_ranks"]
    for rank in missing:
        if rank["status"]["unresponsive"] or rank["status"]["considered_dead"]:
            log.named_process(*member(rank)[1:]).frozen = _SILENT
    if size >= log.nccl_size:
        log.nccl_size = size
        log.nccl_ranks |= {each[1:]: each[0] for each in map(member, present + missing)}
    for collective in present[0]["collective_counts"]:
        counts = {member(r): checked(r["collective_counts"][collective], int) for r in present}
        if len(set(counts.values())) > 1:
            name = f"{fields['hash']}/{fields['secondary_hash']}"
            _record(log, name, collective, size, max(counts.values()), counts)


def _record(
    log: LogBuilder, name: str, collective: str, size: int, most: int, counts: dict[Member, int]
) -> None:
    key = name, re.sub("(?<=.)([A-Z])", r"_\1", collective).lower()
    log.job.communicators[key] = size, most
    for (position, address, pid), count in counts.items():
        log.named_process(address, pid).launched[key] = count
        if size == log.nccl_size:
            log.nccl_ranks[address, pid] = position


FORMAT = LogFormat(
    markers=(
        "per process  (total)",
        "Missing communicator data from",
        "considered dead (unreachable",
        "ranks have different",
        '"communicators_count"',
    ),
    read=read,
)

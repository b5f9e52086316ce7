"""What torch's NCCL backends print of a stuck call, and what NCCL itself says.

A stuck call takes three of torch's messages, each from the thread that watches its group:

    [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=17, OpType=ALLREDUCE, ...
    [PG ID 5 PG GUID 21(TENSOR_MODEL_PARALLEL_GROUP) Rank 0] ... at work sequence id: 17 ...
    Stack trace of the failed collective:

The first one's `Rank` is the position in whichever group the process first reported, so only the
second one's is used.

NCCL's RAS service names processes by address and pid. As text it names only those in a minority.
"""

import re
from typing import Any

from pgcollection.diagnose.model import Frame, Group, LoggedError, Process, Symptom, Tally, Wait
from pgcollection.diagnose.sources.flight import op_named
from pgcollection.diagnose.sources.logs.builder import CUT, TORN, WORLD, Block, Log, reads
from pgcollection.diagnose.sources.logs.lines import MAX_FRAMES, Line
from pgcollection.diagnose.sources.traces import checked

_WORK = re.compile(
    r"WorkNCCL\((?:SeqNum=(\d{1,20}), )?OpType=(\w+)(?:, NumelIn=(\d{1,20}))?"
    r".{0,200}?Timeout\(ms\)=\d+\)(?: ran for (\d{1,20}))?"
)
_GROUP = re.compile(r"\[PG (?:ID )?(\d+)(?: PG GUID (\w+))? ?(?:\(([^()]*)\))? Rank (\d{1,7})\]")
_STATUS = re.compile(r"enqueued NCCL work: (-?\d{1,20}), last completed NCCL work: (-?\d{1,20})")
_LAGGING = re.compile(r"\] (?:are the lagging|finished collective #(\d{1,20}), but)")
_FRAME = re.compile(r"#\d+ (\S+) from (.+):(\d{1,9})$")
# All members must pass these the same number of elements.
_SIZED = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "coalesced call")
_NO_SIZE = (0, (1 << 64) - 1)
_STACKS_OF_ONE_CALL = 64  # Thousands of ranks in one call fill most of the log with its stack.
_MEMBERS = re.compile(r"\[(\d{1,6}(?:, \d{1,6})*)\] (finished|started|joined|are the)")
_MAX_REPORT_LINES = 32  # Of a desync report, which takes two for each state that members are in.
_DUMPED = "Torch has dumped each rank's last calls on its host, to {}. Pass those beside the log."
_USUAL_PATH = (
    "~/.cache/torch/comm_lib_trace_rank_* (/tmp/nccl_trace_rank_* in older releases), unless "
    "TORCH_FR_DUMP_TEMP_FILE or TORCH_NCCL_DEBUG_INFO_TEMP_FILE is set"
)
_MAX_LINKS = 1 << 14  # Far more than it takes to find the host that they have in common.
_SILENT = "does not answer NCCL"
_COUNT = re.compile(r"(?:(\d{1,7}) ranks have|has) (?:not )?launched(?:.*ation (\d{1,20}))?")
_PROCESS = re.compile(r"[Pp]rocess (\d{1,9}) on node (\S+)")

Member = tuple[str, int]  # The address and the pid of a process.


@reads("ProcessGroupNCCL.cpp", "milliseconds before timing out")
def _read_any(line: Line, log: Log) -> None:
    """Whatever it says, it shows that this rank's output is here."""
    if line.rank is not None:
        log.process(line)
        log.last_writers[line.origin.label] = line.rank
    is_half = ("caught collective" in line.text) != ("before timing out" in line.text)
    if is_half and not _WORK.search(line.text):
        log.evidence.damage = TORN


@reads("caught collective operation timeout", "raised the following async exception")
def _read_work(line: Line, log: Log) -> None:
    _read_any(line, log)
    if "terminated with exception" in line.text:  # The watchdog repeats its timeout as it aborts.
        if _is_echo(line) or log.process(line).waits_with(Symptom.TIMEOUT):
            return
        log.evidence.damage = CUT
    if not (work := _WORK.search(line.text)):
        return _timed_out(line.rank, log)
    sequence, op_type, elements, duration = work.groups()
    wait = _wait(Symptom.ERROR if "async exception" in line.text else Symptom.TIMEOUT, line)
    op, size = op_named(op_type), int(elements) if elements else None
    if op_type == "COALESCED" and size in _NO_SIZE:
        op = "batch_isend_irecv"
    elif "COALESCED" in op_type:
        op = "coalesced call"
    wait.op, wait.elements = op.replace("barrier", "all_reduce"), size if op in _SIZED else None
    wait.sequence = int(sequence) if sequence else None
    if duration and line.time:
        log.require_same_hang(line.rank, line.time - int(duration) / 1000, line.time)
    log.process(line).add_wait(wait)


@reads("detected by watchdog at work", "Timeout at NCCL work")
def _read_group(line: Line, log: Log) -> None:
    told = _wait(Symptom.HINT, line)
    sequence = re.search(r"(?:at work|NCCL work|sequence id): (\d{1,20})", line.text)
    if not told.group or not sequence or line.rank is None:
        return _timed_out(line.rank, log)
    log.timed_out.add(line.rank)
    process, told.sequence = log.process(line), int(sequence[1])
    waits = [wait for wait in process.waits if wait.sequence == told.sequence]
    if unplaced := [wait for wait in waits if wait.group is None]:
        if len({(wait.op, wait.elements) for wait in unplaced}) > 1:
            for wait in unplaced:  # Two threads wrote at once: which call is on which group?
                wait.op, wait.elements = "", None
        unplaced[0].group, unplaced[0].position = told.group, told.position
    elif not any(wait.group == told.group for wait in waits):  # Older torch says it twice.
        process.add_wait(told)


@reads("of the failed collective:")
def _read_stack(line: Line, log: Log) -> Block:
    _timed_out(line.rank, log)
    *earlier, wait = log.process(line).waits or [Wait(Symptom.HINT)]
    # With several threads reporting at once, it may be another call's.
    is_its_own = all(each.stack for each in earlier if each.symptom is wait.symptom)
    call = wait.group and wait.group.description, wait.sequence, wait.op, wait.elements
    log.seen[call] += 1
    if wait.group and is_its_own and not wait.stack and log.seen[call] <= _STACKS_OF_ONE_CALL:
        for _ in range(MAX_FRAMES):
            # The frames are part of this message, so they carry the launcher's prefix but no tag.
            if not (frame := _FRAME.search((yield line.origin.label).text)):
                return
            wait.stack += (Frame(frame[2], int(frame[3]), frame[1]),)


@reads("] Timeout at collective: ")
def _read_desync_report(line: Line, log: Log) -> Block:
    """Its numbers are positions in an unnamed group, and only the line before it has a tag.

    - [0] Timeout at collective: ALLREDUCE, #17
    - To our best knowledge, the lagging/dead/mismatched ranks that caused the desync are:
        [1] finished collective #16, but didn't join collective #17 (count from 1)
    """
    timeout = re.search(r"\[(\d{1,6})\] Timeout at collective: \w+, #(\d{1,20})", line.text)
    rank = log.last_writers.get(line.origin.label) if line.rank is None else line.rank
    if not timeout or (rank is None and log.evidence.processes):
        return
    position, sequence = map(int, timeout.groups())
    process = log.rank(position if rank is None else rank)
    process.waits = process.waits or [Wait(Symptom.TIMEOUT, sequence=sequence)]
    for _ in range(_MAX_REPORT_LINES):
        if "Timeout at collective" in (text := (yield line.writer).text):
            return
        if listed := _MEMBERS.search(text):
            members, key = list(map(int, listed[1].split(","))), (process, sequence)
            log.last_members[key] = max(log.last_members[key], *members)
            if (lagging := _LAGGING.search(text)) and int(lagging[1] or -1) < sequence:
                process.lagging.setdefault((position, sequence), members)


@reads("flight recorder dump signal", "Received a dump signal")
def _read_dump_signal(line: Line, log: Log) -> None:
    process, status = log.process(line), _STATUS.search(line.text)
    process.saw_timeout = True
    if signaller := re.search(r"timeout from +(?:rank (\d{1,6})\b|this local rank)", line.text):
        _timed_out(int(signaller[1]) if signaller[1] else line.rank, log)
    if status and (group := _wait(Symptom.HINT, line).group) and group.name:
        process.enqueued[group.name] = int(status[1])
    if status and int(status[1]) > int(status[2]):
        process.waits = process.waits or [Wait(Symptom.HINT)]


@reads("dumping nccl trace to", "Recorder debug info to")
@reads("preparing to dump debug", "trace successfully dumped")
def _read_dump_path(line: Line, log: Log) -> None:
    if path := re.search(r"(?:trace|info) to (/\S{1,300})", line.text):
        log.evidence.elsewhere["dumps"] = _DUMPED.format(re.sub(r"\d+$", "*", path[1]))
    log.evidence.elsewhere.setdefault("dumps", _DUMPED.format(_USUAL_PATH))


@reads("watchdog got stuck for", "Heartbeat monitor timed out")
def _read_stuck_watchdog(line: Line, log: Log) -> None:
    log.process(line).stuck_watchdog = True


@reads("thread terminated with exception")
@reads("taking the entire process down", "Terminating the process after")
def _read_last_words(line: Line, log: Log) -> None:
    """If they are no timeout, they tell of the rank's own GPU, or of a peer that has gone."""
    log.evidence.aborted = True
    if "entire process" in line.text:  # The watchdog's. The heartbeat monitor ends any rank.
        return _timed_out(line.rank, log)
    if _is_echo(line) or "WorkNCCL(" in line.text or "thread terminated" not in line.text:
        return
    process, cause = log.process(line), line.text.partition("with exception: ")[2].strip()
    if not cause.startswith(("CUDA error", "HIP error")):
        if not process.waits_with(Symptom.ERROR):
            process.add_wait(_wait(Symptom.ERROR, line))
    elif not process.waits_with(Symptom.TIMEOUT):
        process.error = process.error or LoggedError(cause)


@reads("tion timed out after", "watchdog detected operation")
def _read_nccl2(line: Line, log: Log) -> None:
    """`[TC][rank=1][name=7] Operation timed out after 600012 ms` names the group, not the call."""
    if found := re.search(r"\[TC\]\[rank=(\d{1,7})\]\[name=([^\]]*)\]", line.text):
        group = WORLD if found[2] == WORLD.name else Group(found[2], ())
        symptom = Symptom.ERROR if "operation error" in line.text else Symptom.TIMEOUT
        log.process(line).add_wait(Wait(symptom, group=group, position=int(found[1])))
        log.evidence.aborted |= "Aborting process" in line.text
    elif "watchdog detected" in line.text:
        log.evidence.damage = TORN


def _is_echo(line: Line) -> bool:
    """The C++ runtime repeats the watchdog's last words, with no tag."""
    return line.rank is None and "what():" in line.text


def _wait(symptom: Symptom, line: Line) -> Wait:
    """On the group that the line names, if any."""
    if not (found := _GROUP.search(line.text)):
        return Wait(symptom)
    local_id, name, description, position = found.groups("")
    group = WORLD if local_id == "0" and not description else Group(name, (), description)
    return Wait(symptom, group=group, position=int(position))


def _timed_out(rank: int | None, log: Log) -> None:
    """A line shows that the rank has reported a call, in a message that may have been cut."""
    if rank is not None:
        log.timed_out.add(rank)
        log.rank(rank).waits = log.rank(rank).waits or [Wait(Symptom.HINT)]


@reads("Got completion from peer")
def _read_failed_transfer(line: Line, log: Log) -> None:
    peer = re.search(r"NET/IB.{0,8}Got completion from peer ([\w.:%-]{1,80})<", line.text)
    # Once a rank has gone down, transfers to it fail too.
    if peer and not log.evidence.aborted and len(log.evidence.broken_links) < _MAX_LINKS:
        host = re.search(r"([\w.-]+):\d+:\d+ \[\d+\]", line.text[: peer.start()][-200:])
        log.evidence.broken_links.add((host[1] if host else "", peer[1]))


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
            position, process = re.match(r"\s*Rank \d+ ", text), _PROCESS.search(text)
            if launched := _COUNT.search(text):
                count = int(launched[2] or 0)
                size, most = size + int(launched[1] or 1), max(most, count)
            elif not position:
                return
            if position and process:
                counts[process[2], int(process[1])] = count
    finally:
        log.seen[Tally] += 1  # The line that names the communicator has gone by.
        _record(log, Tally(f"#{log.seen[Tally]}", op_named(collective[1]), size, most), counts)


def read_communicator(fields: dict[str, Any], log: Log) -> None:
    """One of those in the answer as JSON, which names every member."""
    name = f"{fields['hash']}/{fields['secondary_hash']}"
    size, launched = checked(fields["size"], int), {}
    log.nccl_size = max(log.nccl_size, size)
    for rank in fields["ranks"] + fields["missing_ranks"]:
        member = checked(rank["host"], str), checked(rank["pid"], int)
        if size == log.nccl_size:
            log.nccl_ranks[member] = checked(rank["rank"], int)
        if rank["status"].get("unresponsive") or rank["status"].get("considered_dead"):
            _process(log, *member).frozen = _SILENT
        elif "collective_counts" in rank:
            launched[member] = rank["collective_counts"]
    for op in fields["ranks"][0]["collective_counts"]:
        counts = {member: checked(by_op[op], int) for member, by_op in launched.items()}
        if len(set(counts.values())) > 1:
            _record(log, Tally(name, op_named(op), size, max(counts.values())), counts)


def _record(log: Log, tally: Tally, counts: dict[Member, int]) -> None:
    if not counts:  # In a tie the text names nobody, and the job is still not cleared.
        log.merge(Process(launched={tally: tally.most}), None)
    for member, count in counts.items():
        _process(log, *member).launched[tally] = count


def _process(log: Log, host: str, pid: int) -> Process:
    return log.named.setdefault((host, pid), Process(f"process {pid} on {host}", pid, host))

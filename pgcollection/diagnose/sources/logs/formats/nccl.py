"""The watchdog and the heartbeat monitor of torch's NCCL backend.

One stuck call takes three messages, each from the thread that watches its group:

    [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=17, OpType=ALLREDUCE, ...
    [PG ID 5 PG GUID 21(TENSOR_MODEL_PARALLEL_GROUP) Rank 0] ... at work sequence id: 17 ...
    Stack trace of the failed collective:

The first one's `Rank` is the position in whichever group the process first reported, so only the
second one's is used.
"""

import re

from pgcollection.diagnose.model import MAX_FRAMES, Frame, LoggedError, LoggedGroup, Symptom, Wait
from pgcollection.diagnose.sources.logs.builder import (
    TORN,
    Block,
    LaterLaunchError,
    LogBuilder,
    LogFormat,
    clock,
)
from pgcollection.diagnose.sources.logs.lines import LogLine

_WORK = re.compile(
    r"WorkNCCL\((?:SeqNum=(\d{1,20}), )?OpType=(\w+)(?:, NumelIn=(\d{1,20}))?"
    r".{0,200}?Timeout\(ms\)=(\d{1,20})\)(?: ran for (\d{1,20}))?"
)
_GROUP = re.compile(r"\[PG (?:ID )?(\d+)(?: PG GUID (\w+))? ?(?:\(([^()]*)\))? Rank (\d{1,7})\]")
_SEQUENCE = re.compile(r"(?:at work|NCCL work|sequence id): (\d{1,20})")
_STATUS = re.compile(
    r"Last enqueued NCCL work: (-?\d{1,20}), last completed NCCL work: (-?\d{1,20})"
)
_SIGNALLER = re.compile(r"timeout from +rank (\d{1,6})\b")
_FRAME = re.compile(r"#\d+ (\S+) from (.+):(\d{1,9})$")
_DUMPED = re.compile(r"(?:dumping nccl trace|debug info) to (/\S{1,300})")
_USUAL_DUMP_PATH = (
    "~/.cache/torch/comm_lib_trace_rank_* (/tmp/nccl_trace_rank_* in older releases), unless "
    "TORCH_FR_DUMP_TEMP_FILE or TORCH_NCCL_DEBUG_INFO_TEMP_FILE is set"
)
_LACKS_START = "the log lacks the timeout for which a rank went down"
_STACKS_OF_ONE_CALL = 64
_NO_SIZE = (0, (1 << 64) - 1)

# The first that an OpType contains, underscores apart; and whether all members pass equal sizes.
_OPS = (
    ("COALESCED", "coalesced collective", True),
    ("REDUCESCATTER", "reduce_scatter", True),
    ("ALLREDUCE", "all_reduce", True),
    ("BARRIER", "all_reduce", False),
    ("ALLGATHER", "all_gather", True),
    ("ALLTOALL", "all_to_all", False),
    ("BROADCAST", "broadcast", True),
    ("REDUCE", "reduce", True),
)


def read(line: LogLine, log: LogBuilder) -> Block | None:
    line, text = _with_rank(line), line.text
    if line.rank is not None:
        log.process(line)  # Whatever it says, it shows that this rank's output is here.
        log.last_writers[line.origin.label] = line.rank
    if ("caught collective" in text) != ("before timing out" in text) and not _WORK.search(text):
        log.job.damage = TORN
    if "terminated with exception" in text:
        _read_abort(line, log)
    elif "caught collective" in text or "following async exception" in text:
        _read_work(line, log)
    elif "detected by watchdog" in text or "Timeout at NCCL work" in text:
        _read_group(line, log)
    elif "Stack trace of the failed collective:" in text:
        return _read_stack(line, log)
    elif "a dump signal" in text or "recorder dump signal" in text:
        _read_dump_signal(line, log)
    elif "got stuck for" in text or "Heartbeat monitor timed out" in text:
        log.process(line).stuck_watchdog = True
    elif "entire process down" in text:
        log.job.aborted = True
        if line.rank is not None and not log.process(line).waits:
            log.job.damage = _LACKS_START
        _hint(line, log)
    elif "Terminating the process" in text:  # The heartbeat monitor ends every rank, stuck or not.
        log.job.aborted = True
    elif dumped := _DUMPED.search(text):
        log.job.dump_path = re.sub(r"\d+$", "*", dumped[1])
    elif "to dump debug info" in text or "successfully dumped" in text:
        log.job.dump_path = log.job.dump_path or _USUAL_DUMP_PATH
    return None


def _with_rank(line: LogLine) -> LogLine:
    """Without torch's tag, the position in the default group still gives the rank."""
    if line.rank is None and (group := _GROUP.search(line.text)) and group[1] == "0":
        return line._replace(rank=int(group[4]))
    return line


def _read_work(line: LogLine, log: LogBuilder) -> None:
    if not (work := _WORK.search(line.text)):
        return _hint(line, log)
    sequence, op_type, elements, _, duration = work.groups()
    timed_out = "async exception" not in line.text
    wait = Wait(Symptom.TIMEOUT if timed_out else Symptom.ERROR)
    wait.op, wait.elements = _operation(op_type, int(elements) if elements else None)
    wait.sequence = int(sequence) if sequence else None
    wait.group = _logged_group(line)
    if duration and (now := clock(line)):
        wait.period = now - int(duration) / 1000, now
        _require_same_launch(line, wait.period, log)
    log.process(line).add_wait(wait)


def _operation(op_type: str, elements: int | None) -> tuple[str, int | None]:
    if op_type == "COALESCED" and elements in _NO_SIZE:
        return "batch_isend_irecv", None
    for part, op, equal_sizes in _OPS:
        if part in op_type.replace("_", ""):
            return op, elements if equal_sizes else None
    return op_type.lower(), None


def _require_same_launch(line: LogLine, period: tuple[float, float], log: LogBuilder) -> None:
    """Within one hang, all calls have begun by the time that the first of them times out."""
    began, ended = period
    if log.failed_at is not None and began > log.failed_at:
        raise LaterLaunchError
    earlier = log.rank(line.rank).waits if line.rank is not None else []
    if earlier and (first := earlier[0].period) and (began > first[1] or ended < first[0]):
        raise LaterLaunchError


def _read_group(line: LogLine, log: LogBuilder) -> None:
    group, sequence = _logged_group(line), _SEQUENCE.search(line.text)
    if not group or not sequence or line.rank is None:
        return _hint(line, log)
    number = int(sequence[1])
    waits = log.process(line).waits
    open_waits = [wait for wait in waits if wait.sequence == number and wait.group is None]
    if any(wait.sequence == number and wait.group == group for wait in waits) and not open_waits:
        return  # Older torch says it twice.
    if not open_waits:
        return log.process(line).add_wait(Wait(Symptom.HINT, group=group, sequence=number))
    if len({(wait.op, wait.elements) for wait in open_waits}) > 1:
        for wait in open_waits:  # Two threads wrote at once: which call is on which group?
            wait.op, wait.elements = "", None
    open_waits[0].group = group


def _logged_group(line: LogLine) -> LoggedGroup | None:
    if not (found := _GROUP.search(line.text)):
        return None
    local_id, name, description, group_rank = found.groups()
    if local_id == "0" and not description:
        name, description = "0", "default_pg"
    return LoggedGroup(name or "", description or "", int(group_rank))


def _read_stack(line: LogLine, log: LogBuilder) -> Block:
    waits = log.process(line).waits if line.rank is not None else []
    if not waits or not (wait := waits[-1]).group or wait.stack:
        return
    # Thousands of ranks in the same call would fill most of the log with one stack.
    call = wait.group.description, wait.sequence, wait.op, wait.elements
    log.times_seen[call] += 1
    if log.times_seen[call] > _STACKS_OF_ONE_CALL:
        return
    # With several threads reporting at once, it may be another call's.
    is_its_own = all(earlier.stack for earlier in waits[:-1] if earlier.symptom is wait.symptom)
    frames: list[Frame] = []
    try:
        # The frames are part of this message, so they carry the launcher's prefix but no tag.
        while is_its_own and len(frames) < MAX_FRAMES:
            following = yield line.origin.label
            if not (frame := _FRAME.search(following.text)):
                return
            frames.append(Frame(frame[2], int(frame[3]), frame[1]))
    finally:
        wait.stack = tuple(frames)


def _read_dump_signal(line: LogLine, log: LogBuilder) -> None:
    process = log.process(line)
    process.saw_timeout = True
    if "this local rank" in line.text:
        _hint(line, log)
    if (signaller := _SIGNALLER.search(line.text)) and not log.rank(int(signaller[1])).waits:
        log.rank(int(signaller[1])).waits.append(Wait(Symptom.HINT))
    group, status = _logged_group(line), _STATUS.search(line.text)
    if status and group and group.name:
        process.enqueued[group.name] = int(status[1])
        if int(status[1]) > int(status[2]):
            _hint(line, log)


def _read_abort(line: LogLine, log: LogBuilder) -> None:
    """The watchdog's last words repeat its timeout, or pass on an error of the rank's own GPU."""
    log.job.aborted = True
    if line.rank is None and "what():" in line.text:  # The C++ runtime repeats them once more.
        return
    process = log.process(line)
    cause = line.text.partition("terminated with exception: ")[2].strip()
    timed_out = any(wait.symptom is Symptom.TIMEOUT for wait in process.waits)
    if timed_out:
        return
    if cause.startswith(("CUDA error", "HIP error")):
        process.error = process.error or LoggedError(cause)
    elif "WorkNCCL(" in cause:
        log.job.damage = _LACKS_START
        _read_work(line, log)
    elif not any(wait.symptom is Symptom.ERROR for wait in process.waits):
        log.process(line).add_wait(Wait(Symptom.ERROR, group=_logged_group(line)))


def _hint(line: LogLine, log: LogBuilder) -> None:
    """The line shows that the rank was in some call, whose own message may have been cut."""
    if line.rank is not None and not log.process(line).waits:
        log.process(line).add_wait(Wait(Symptom.HINT))


FORMAT = LogFormat(
    markers=(
        "ProcessGroupNCCL.cpp",
        "caught collective operation timeout",
        "raised the following async exception",
        "detected by watchdog at work",
        "Timeout at NCCL work",
        "of the failed collective:",
        "flight recorder dump signal",
        "Received a dump signal",
        "watchdog got stuck for",
        "Heartbeat monitor timed out",
        "Terminating the process after",
        "taking the entire process down",
        "thread terminated with exception",
        "milliseconds before timing out",
        "preparing to dump debug info",
        "trace successfully dumped",
        "dumping nccl trace to",
        "Recorder debug info to",
    ),
    read=read,
)

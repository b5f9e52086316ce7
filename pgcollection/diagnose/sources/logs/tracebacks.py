"""Exceptions, from Python, C++ and Gloo. Of a chain of exceptions, the first one is the cause."""

import re
from collections import deque
from collections.abc import Generator

from pgcollection.diagnose.errors import MAX_MESSAGE_CHARACTERS, is_own_error, symptom_of
from pgcollection.diagnose.model import Call, Frame, LoggedError, Symptom, Wait
from pgcollection.diagnose.sources.logs.builder import (
    MAX_FRAMES,
    TORN,
    Block,
    LaterLaunchError,
    Log,
    reads,
)
from pgcollection.diagnose.sources.logs.lines import Line

_START = "Traceback (most recent call last):"
_QUOTE = re.compile(r"( *)Traceback \(most recent call last\): \(RANK (\d{1,6})\)")
_FRAME = re.compile(r' *File "(.+)", line (\d{1,9}), in (.+)')
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>()]*(:|$)")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_OTHER_MESSAGE = re.compile(r"\[?[IWEF]\d{3,4} \d\d:")
_MAX_MESSAGE_LINES = 40  # Between two frames, or between two exceptions of a chain.
_MAX_CUT_FRAMES = 1  # One may be a SyntaxError's, or another process may have written into it.
_FINGERPRINT = re.compile(
    r"CollectiveFingerPrint\((?:SequenceNumber=\d+,? ?)?OpType=(\w+)"
    r"(?:, TensorShape=\[([\d, ]*)\], TensorDtypes=([\w ]*))?"
)


@reads(_START)
def _read_exception(first: Line, log: Log) -> Block:
    # `torch.distributed.checkpoint` raises on every rank, quoting those that really failed. But a
    # program may log that and go on, as when it falls back to an older checkpoint.
    if (quote := _QUOTE.match(first.text)) and log.process(first) in log.uncaught:
        error = yield from _read_traceback(first, log)
        if error and is_own_error(error.message):
            log.rank(int(quote[2])).error = error
    # Behind a logger's own prefix, or inside another message, it tells of a handled exception.
    if first.text.strip() != _START:
        return
    error = yield from _read_traceback(first, log)
    if not error or not (is_own_error(error.message) or symptom_of(error.message)):
        return
    process = log.process(first)
    # Torch's excepthook writes the tag and a space, so such a traceback ended the process.
    if fatal := first.rank is not None and first.text.startswith(" "):
        if process in log.uncaught and log.evidence.ended:  # A process ends only once.
            raise LaterLaunchError
        log.uncaught.add(process)
    if not symptom_of(error.message) and not (process.error and process.error.fatal):
        # Once NCCL has aborted a call, the rank computes on garbage, and anything may be raised.
        # But an exception that came before the call, as with a `finally`, also shows only now.
        is_own = not process.waits or "out of memory" in error.message.lower()
        process.error = error._replace(fatal=fatal and is_own)
    while error:
        if symptom := symptom_of(error.message):
            process.add_wait(Wait(symptom, stack=error.stack))
        error = yield from _read_chained(first, log)


def _read_traceback(first: Line, log: Log) -> Generator[int | str, Line, LoggedError | None]:
    frames: deque[Frame] = deque(maxlen=MAX_FRAMES)
    indent, strays, cut = first.text.index(_START), 0, 0
    while strays < _MAX_MESSAGE_LINES:
        text, strays = (yield first.writer).text[indent:].rstrip(), strays + 1
        if frame := _FRAME.fullmatch(text):
            frames.appendleft(Frame(frame[1], int(frame[2]), frame[3]))
            strays = 0
        elif text.lstrip().startswith('File "') and (cut := cut + 1) > _MAX_CUT_FRAMES:
            log.evidence.damage = TORN  # The message may be cut too, before it tells of a timeout.
            break
        elif frames and _EXCEPTION.match(text):
            return LoggedError(text[:MAX_MESSAGE_CHARACTERS], tuple(frames))
    return None


def _read_chained(first: Line, log: Log) -> Generator[int | str, Line, LoggedError | None]:
    is_chained = False
    for _ in range(_MAX_MESSAGE_LINES):
        text = (yield first.writer).text.strip()
        if is_chained and text == _START:
            return (yield from _read_traceback(first, log))
        if text.startswith(_START) or _OTHER_MESSAGE.match(text):
            break
        is_chained |= text.startswith(_CHAINED)
    return None


@reads("terminate called after throwing")
def _read_cpp_exception(line: Line, log: Log) -> Block:
    log.evidence.crashed = True
    message = (yield line.writer).text.partition("what():")[2].strip()
    if message and is_own_error(message) and "watchdog thread" not in message:
        log.process(line).error = LoggedError(message[:MAX_MESSAGE_CHARACTERS], fatal=False)


@reads("ms for recv operation", "ms for send operation")
@reads("failed to pass monitoredBarrier", "timed out in monitoredBarrier")
def _read_gloo_timeout(line: Line, log: Log) -> None:
    log.process(line).add_wait(Wait(Symptom.TIMEOUT))


@reads("op.preamble.length")
def _read_gloo_overrun(line: Line, log: Log) -> None:
    if sizes := re.search(r"op\.nbytes\. (\d+) vs (\d+)", line.text):
        log.evidence.size_error = f"Gloo got {sizes[1]} bytes for a buffer of {sizes[2]}"


@reads("mismatch between collectives on ranks")
def _read_fingerprints(line: Line, log: Log) -> None:
    """Of `TORCH_DISTRIBUTED_DEBUG=DETAIL`. A peer's call of another kind comes with no shape."""
    log.process(line).mismatch = calls = []
    for op, shape, dtypes in _FINGERPRINT.findall(line.text):
        shapes = (tuple(map(int, re.findall(r"\d{1,18}", shape))),) if dtypes else ()
        calls.append(Call(op.strip("_").lower(), dtype=dtypes or None, shapes=shapes))

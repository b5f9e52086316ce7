"""Exceptions, from Python and from C++. Of a chain of exceptions, the first one is the cause."""

import re
from collections import deque
from collections.abc import Generator

from pgcollection.diagnose.errors import MAX_MESSAGE_CHARACTERS, is_own_error, symptom_of
from pgcollection.diagnose.model import MAX_FRAMES, Frame, LoggedError, ProcessLog, Site, Wait
from pgcollection.diagnose.sources.logs.builder import (
    TORN,
    Block,
    LaterLaunchError,
    LogBuilder,
    LogFormat,
)
from pgcollection.diagnose.sources.logs.lines import LogLine

_START = "Traceback (most recent call last):"
_QUOTE = re.compile(r"( *)Traceback \(most recent call last\): \(RANK (\d{1,6})\)")
_FRAME = re.compile(r' *File "(.+)", line (\d{1,9}), in (.+)')
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>()]*(:|$)")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_OTHER_MESSAGE = re.compile(r"\[?[IWEF]\d{3,4} \d\d:")
_MAX_MESSAGE_LINES = 40
_MAX_CUT_FRAMES = 1
"""One may be a SyntaxError's, or another process may have written into it."""


def read(line: LogLine, log: LogBuilder) -> Block | None:
    if quote := _QUOTE.match(line.text):
        return _read_quote(line, quote, log)
    if "terminate called" in line.text:
        return _read_cpp_exception(line, log)
    # Behind a logger's own prefix, or inside another message, it tells of a handled exception.
    return _read_chain(line, log) if line.text.strip() == _START else None


def _read_chain(first: LogLine, log: LogBuilder) -> Block:
    # Torch's excepthook writes the tag and a space, so such a traceback ended the process.
    fatal = first.rank is not None and first.text.startswith(" ")
    indent = first.text.index(_START)
    stack, message = yield from _read_traceback(first.writer, indent, log)
    if not message or not (is_own_error(message) or symptom_of(message)):
        return
    process = log.process(first)
    if fatal and process.has_ended and log.job.ended:  # A process ends only once.
        raise LaterLaunchError
    process.has_ended |= fatal
    # Once NCCL has aborted a call, the rank computes on garbage, and anything may be raised. But
    # the traceback of an exception that came before the call, in a `finally`, also shows only now.
    is_own = not process.waits or "out of memory" in message.lower()
    if not _record_wait(process, stack, message) and not (process.error and process.error.fatal):
        process.error = LoggedError(message, stack, fatal and is_own)
    while (yield from _is_chained(first.writer)):
        stack, message = yield from _read_traceback(first.writer, indent, log)
        _record_wait(process, stack, message)


def _read_quote(line: LogLine, quote: re.Match[str], log: LogBuilder) -> Block:
    """`torch.distributed.checkpoint` raises on every rank, quoting those that really failed."""
    # A program may log the exception and go on, as when it falls back to an older checkpoint.
    if line.rank is not None and log.process(line).has_ended:
        stack, message = yield from _read_traceback(line.writer, len(quote[1]), log)
        if message and is_own_error(message):
            log.rank(int(quote[2])).error = LoggedError(message, stack)


def _read_cpp_exception(line: LogLine, log: LogBuilder) -> Block:
    log.job.crashed = True
    message = (yield line.writer).text.partition("what():")[2].strip()
    if message and is_own_error(message) and "watchdog thread" not in message:
        log.process(line).error = LoggedError(message[:MAX_MESSAGE_CHARACTERS], fatal=False)


def _read_traceback(
    writer: int | str, indent: int, log: LogBuilder
) -> Generator[int | str, LogLine, tuple[Site, str]]:
    """The frames, innermost first, and the first line of the exception."""
    frames: deque[Frame] = deque(maxlen=MAX_FRAMES)
    strays = cut = 0
    while strays < _MAX_MESSAGE_LINES:
        text = (yield writer).text[indent:].rstrip()
        if frame := _FRAME.fullmatch(text):
            frames.appendleft(Frame(frame[1], int(frame[2]), frame[3]))
            strays = 0
        elif text.lstrip().startswith('File "') and (cut := cut + 1) > _MAX_CUT_FRAMES:
            log.job.damage = TORN  # The exception may be cut too, before it tells of a timeout.
            break
        elif frames and _EXCEPTION.match(text):
            return tuple(frames), text[:MAX_MESSAGE_CHARACTERS]
        else:
            strays += 1
    return (), ""


def _is_chained(writer: int | str) -> Generator[int | str, LogLine, bool]:
    chained = False
    for _ in range(_MAX_MESSAGE_LINES):
        text = (yield writer).text.strip()
        if text.startswith(_START) or _OTHER_MESSAGE.match(text):
            return chained and text == _START
        chained |= text.startswith(_CHAINED)
    return False


def _record_wait(process: ProcessLog, stack: Site, message: str) -> bool:
    """Whether the exception only tells that the rank waited for another."""
    if symptom := symptom_of(message):
        process.add_wait(Wait(symptom, stack=stack))
    return symptom is not None


FORMAT = LogFormat(markers=(_START, "terminate called after throwing"), read=read)

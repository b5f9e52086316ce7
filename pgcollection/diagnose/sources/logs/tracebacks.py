"""Python's stacks as text: in exceptions, from `py-spy dump` and from `faulthandler`.

Gloo's errors and C++'s are here too, since they come as exceptions.
"""

import re
from collections import deque
from collections.abc import Generator

from pgcollection.diagnose.errors import MAX_MESSAGE_CHARACTERS, is_own_error, symptom_of
from pgcollection.diagnose.model import Call, Frame, LoggedError, Process, Symptom, Wait
from pgcollection.diagnose.sources.logs.builder import TORN, Block, LaterLaunchError, Log, reads
from pgcollection.diagnose.sources.logs.lines import MAX_FRAMES, Line
from pgcollection.diagnose.sources.stacks import Thread, record_stack, working_thread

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
_MAX_THREADS = 256
_PY_SPY = re.compile(r"\s*Thread (\w+) \((?!most recent)")
_PY_SPY_FRAME = re.compile(r"\s+(?P<function>\S+) \((?P<file>[^()]+\.py):(?P<line>\d{1,9})\)$")
_NATIVE_FRAME = re.compile(r"\s+\S.* \(\S+\.so[.\d]*\)$")
_FAULTHANDLER = re.compile(r"\s*((Current thread|Thread) 0x\w+ (\[.*\] )?|Stack )\(most recent")
_LIVE_FRAME = re.compile(r'\s+File "(?P<file>.+)", line (?P<line>\d{1,9}) in (?P<function>.+)')


@reads(_START)
def _read_exception(first: Line, log: Log) -> Block:
    """Of a chain of exceptions, the first one is the cause."""
    # `torch.distributed.checkpoint` raises on every rank, quoting those that really failed. But a
    # program may log that and go on, as when it falls back to an older checkpoint.
    if (quote := _QUOTE.match(first.text)) and log.process(first) in log.uncaught:
        error = yield from _read_traceback(first, log)
        if error and is_own_error(error.message):
            log.savers.add(log.process(first))
            name = f"member {quote[2]} of the checkpoint's group (by default, rank {quote[2]})"
            log.failed_savers[int(quote[2])] = Process(name, error=error)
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
        if process.pid and log.evidence.ended:  # The logs are out of order, or this is a restart.
            log.posthumous.append(process)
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


@reads('): "MainThread"', " (most recent call first):")
def _read_threads(first: Line, log: Log) -> Block:
    """Until the next process's main thread: py-spy begins with that, and faulthandler ends."""
    if not (header := _FAULTHANDLER.match(first.text) or _PY_SPY.match(first.text)):
        return
    process, threads, is_py_spy = log.process(first), [Thread(())], header.re is _PY_SPY
    if is_py_spy and first.rank is None and (pid := header[1][:9]).isdecimal():
        process.pid, process.name = int(pid), f"process {pid}"  # The main thread's id is the pid.
    try:
        while len(threads) < _MAX_THREADS:
            text, (frames, native) = (yield first.writer).text, threads[-1]
            if header.re.match(text):
                is_main = frames and not frames[-1].file.endswith(("threading.py", "function.py"))
                if "MainThread" in text or (is_main and not is_py_spy):
                    return
                threads.append(Thread(()))
            elif found := _PY_SPY_FRAME.match(text) or _LIVE_FRAME.match(text):
                frame = Frame(found["file"], int(found["line"]), found["function"])
                threads[-1] = Thread((*frames, frame)[:MAX_FRAMES], native)
            elif _NATIVE_FRAME.match(text) and not frames:
                threads[-1] = Thread(frames, (*native, text)[:MAX_FRAMES])
            elif text.lstrip().startswith('File "') and "???" not in text:
                log.evidence.damage, threads = TORN, []
                return
            elif text[:1].strip():
                return
    finally:
        threads = [each for each in threads if each.frames]
        if not is_py_spy:
            threads.reverse()
        if threads and not threads[0].frames[-1].file.endswith("threading.py"):
            record_stack(process, [working_thread(threads)])

"""The stacks of live processes as text, from `py-spy dump` and from `faulthandler`."""

import re

from pgcollection.diagnose.model import MAX_FRAMES, Frame, ProcessLog
from pgcollection.diagnose.sources.logs.builder import TORN, Block, LogBuilder, LogFormat
from pgcollection.diagnose.sources.logs.lines import LogLine
from pgcollection.diagnose.sources.stacks import Thread, record_stack, working_thread

_MAX_THREADS = 256
_PY_SPY_THREAD = re.compile(r"\s*Thread (\w+) \((?!most recent)")
_FAULTHANDLER_THREAD = re.compile(
    r"\s*((Current thread|Thread) 0x\w+ (\[.*\] )?|Stack )\(most recent"
)
_FRAMES = (
    re.compile(r"\s+(?P<function>\S+) \((?P<file>[^()]+\.py):(?P<line>\d{1,9})\)$"),
    re.compile(r'\s+File "(?P<file>.+)", line (?P<line>\d{1,9}) in (?P<function>.+)'),
)
_NATIVE_FRAME = re.compile(r"\s+\S.* \(\S+\.so[.\d]*\)$")


def read(line: LogLine, log: LogBuilder) -> Block | None:
    if _FAULTHANDLER_THREAD.match(line.text):
        return _read_threads(line, log.process(line), _FAULTHANDLER_THREAD, log)
    if thread := _PY_SPY_THREAD.match(line.text):
        process = log.process(line)
        if line.rank is None and thread[1].isdecimal():  # The main thread's id is the pid.
            process.pid, process.name = int(thread[1][:9]), f"process {thread[1][:9]}"
        return _read_threads(line, process, _PY_SPY_THREAD, log)
    return None


def _read_threads(
    first: LogLine, process: ProcessLog, header: re.Pattern[str], log: LogBuilder
) -> Block:
    """Until the next process's main thread: py-spy begins with that, and faulthandler ends."""
    threads = [Thread(())]
    try:
        while len(threads) < _MAX_THREADS:
            text, (frames, native) = (yield first.writer).text, threads[-1]
            if header.match(text):
                is_root = frames and not frames[-1].file.endswith(("threading.py", "function.py"))
                if "MainThread" in text or (is_root and header is _FAULTHANDLER_THREAD):
                    return
                threads.append(Thread(()))
            elif found := next(filter(None, (frame.match(text) for frame in _FRAMES)), None):
                frame = Frame(found["file"], int(found["line"]), found["function"])
                threads[-1] = Thread((*frames, frame)[:MAX_FRAMES], native)
            elif _NATIVE_FRAME.match(text) and not frames:
                threads[-1] = Thread(frames, (*native, text)[:MAX_FRAMES])
            elif text.lstrip().startswith('File "') and "???" not in text:
                log.job.damage, threads = TORN, []
                return
            elif text[:1].strip():
                return
    finally:
        threads = [thread for thread in threads if thread.frames]
        if header is _FAULTHANDLER_THREAD:
            threads.reverse()
        if threads and not threads[0].frames[-1].file.endswith("threading.py"):
            record_stack(process, [working_thread(threads)])


FORMAT = LogFormat(markers=('): "MainThread"', " (most recent call first):"), read=read)

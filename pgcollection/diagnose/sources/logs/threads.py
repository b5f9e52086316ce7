"""The stacks of live processes as text, from `py-spy dump` and from `faulthandler`."""

import re

from pgcollection.diagnose.model import Frame
from pgcollection.diagnose.sources.logs.builder import MAX_FRAMES, TORN, Block, Log, reads
from pgcollection.diagnose.sources.logs.lines import Line
from pgcollection.diagnose.sources.stacks import Thread, record_stack, working_thread

_MAX_THREADS = 256
_PY_SPY = re.compile(r"\s*Thread (\w+) \((?!most recent)")
_PY_SPY_FRAME = re.compile(r"\s+(?P<function>\S+) \((?P<file>[^()]+\.py):(?P<line>\d{1,9})\)$")
_NATIVE_FRAME = re.compile(r"\s+\S.* \(\S+\.so[.\d]*\)$")
_FAULTHANDLER = re.compile(r"\s*((Current thread|Thread) 0x\w+ (\[.*\] )?|Stack )\(most recent")
_FRAME = re.compile(r'\s+File "(?P<file>.+)", line (?P<line>\d{1,9}) in (?P<function>.+)')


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
            elif found := _PY_SPY_FRAME.match(text) or _FRAME.match(text):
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
        threads = [each for each in (threads if is_py_spy else threads[::-1]) if each.frames]
        if threads and not threads[0].frames[-1].file.endswith("threading.py"):
            record_stack(process, [working_thread(threads)])

"""`torch.distributed.checkpoint` raises on every rank, quoting the ranks that really failed."""

import re

from pgcollection.diagnose.errors import is_own_error
from pgcollection.diagnose.model import LoggedError
from pgcollection.diagnose.sources.logs.builder import Block, LogBuilder, LogFormat
from pgcollection.diagnose.sources.logs.formats.tracebacks import read_traceback
from pgcollection.diagnose.sources.logs.lines import LogLine

_QUOTE = re.compile(r"( *)Traceback \(most recent call last\): \(RANK (\d{1,6})\)")


def read(line: LogLine, log: LogBuilder) -> Block:
    # A program may log the exception and go on, as when it falls back to an older checkpoint.
    if line.rank is not None and log.process(line).has_ended and (quote := _QUOTE.match(line.text)):
        stack, message = yield from read_traceback(line.writer, len(quote[1]), log)
        if message and is_own_error(message):
            log.rank(int(quote[2])).error = LoggedError(message, stack)


FORMAT = LogFormat(markers=("call last): (RANK ",), read=read)

"""Torch's report under `TORCH_NCCL_DESYNC_DEBUG=1`. Its numbers are places in an unnamed group.

Only its first line, which `nccl.py` meets, has the rank's tag:

    [rank2]:[E1229 18:58:36.892695040 ProcessGroupNCCL.cpp:2495] Rank 0
         - [0] Timeout at collective: ALLREDUCE, #17
         - To our best knowledge, the lagging/dead/mismatched ranks that caused the desync are:
             [1] finished collective #16, but didn't join collective #17 (count from 1)
"""

import re

from pgcollection.diagnose.model import Symptom, Wait
from pgcollection.diagnose.sources.logs.builder import Block, LogBuilder, LogFormat
from pgcollection.diagnose.sources.logs.lines import LogLine

_TIMEOUT = re.compile(r"\[(\d{1,6})\] Timeout at collective: \w+, #(\d{1,20})")
_LAGGING = re.compile(r"\[([\d, ]+)\] (?:are the lagging|finished collective #(\d{1,20}), but)")


def read(line: LogLine, log: LogBuilder) -> Block:
    if not (timeout := _TIMEOUT.search(line.text)):
        return
    position, sequence = map(int, timeout.groups())
    rank = log.last_writers.get(line.origin.label) if line.rank is None else line.rank
    if rank is None and log.job.ranks:
        return
    process = log.rank(position if rank is None else rank)
    if not process.waits:
        process.add_wait(Wait(Symptom.TIMEOUT, sequence=sequence))
    for _ in range(3):
        lagging = _LAGGING.search((yield line.writer).text)
        if lagging and int(lagging[2] or -1) < sequence:
            places = [int(place) for place in re.findall(r"\d{1,6}", lagging[1])]
            process.lagging[position, sequence] = places
            log.job.least_world_size = max(log.job.least_world_size, max(places, default=0) + 1)
            return


FORMAT = LogFormat(markers=("] Timeout at collective: ",), read=read)

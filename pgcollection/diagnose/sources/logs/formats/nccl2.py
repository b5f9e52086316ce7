"""The timeouts of torch 2.14's `nccl2` backend. They name the group, but not the call.

[TC][rank=1][name=7] Operation timed out after 600012 ms
"""

import re

from pgcollection.diagnose.model import LoggedGroup, Symptom, Wait
from pgcollection.diagnose.sources.logs.builder import TORN, LogBuilder, LogFormat
from pgcollection.diagnose.sources.logs.lines import LogLine

_GROUP = re.compile(r"\[TC\]\[rank=(\d{1,7})\]\[name=([^\]]*)\]")


def read(line: LogLine, log: LogBuilder) -> None:
    if not (found := _GROUP.search(line.text)):
        if "watchdog detected" in line.text:
            log.job.damage = TORN
        return
    position, name = int(found[1]), found[2]
    if name == "0" and line.rank is None:
        line = line._replace(rank=position)
    group = LoggedGroup(name, "default_pg" if name == "0" else "", position)
    symptom = Symptom.ERROR if "operation error" in line.text else Symptom.TIMEOUT
    log.process(line).add_wait(Wait(symptom, group=group))
    log.job.aborted |= "Aborting process" in line.text


FORMAT = LogFormat(markers=("tion timed out after", "watchdog detected operation"), read=read)

"""The errors of torch's Gloo backend, and of `TORCH_DISTRIBUTED_DEBUG=DETAIL`, which checks each
call over Gloo. They do not name the group.
"""

import re

from pgcollection.diagnose.model import NO_GROUP, Call, Symptom, Wait
from pgcollection.diagnose.sources.logs.builder import LogBuilder, LogFormat
from pgcollection.diagnose.sources.logs.lines import LogLine

_TOO_LONG = re.compile(r"op\.nbytes\. (\d+) vs (\d+)")
_FINGERPRINT = re.compile(
    r"CollectiveFingerPrint\((?:SequenceNumber=\d+,? ?)?OpType=(\w+)"
    r"(?:, TensorShape=\[([\d, ]*)\], TensorDtypes=([\w ]*))?"
)


def read(line: LogLine, log: LogBuilder) -> None:
    if sizes := _TOO_LONG.search(line.text):
        log.job.size_error = f"Gloo got {sizes[1]} bytes for a buffer of {sizes[2]}"
    elif "mismatch between" in line.text:
        log.process(line).mismatch = [_call(*found) for found in _FINGERPRINT.findall(line.text)]
    elif "op.preamble" not in line.text:
        log.process(line).add_wait(Wait(Symptom.TIMEOUT))


def _call(op: str, shape: str, dtypes: str) -> Call:
    """Torch leaves out the shape of the peer's call where the two are different collectives."""
    shapes = (tuple(map(int, re.findall(r"\d{1,18}", shape))),) if dtypes else ()
    return Call(op.strip("_").lower(), NO_GROUP, dtype=dtypes or None, shapes=shapes)


FORMAT = LogFormat(
    markers=(
        "ms for recv operation",
        "ms for send operation",
        "failed to pass monitoredBarrier",
        "timed out in monitoredBarrier",
        "op.preamble.length",
        "mismatch between collectives on ranks",
    ),
    read=read,
)

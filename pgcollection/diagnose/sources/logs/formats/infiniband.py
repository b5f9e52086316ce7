"""NCCL's warning of a failed InfiniBand or RoCE transfer, which names the peer's address."""

import re

from pgcollection.diagnose.sources.logs.builder import LogBuilder, LogFormat
from pgcollection.diagnose.sources.logs.lines import LogLine

_HOST = re.compile(r"([\w.-]+):\d+:\d+ \[\d+\]")
_PEER = re.compile(r"NET/IB.{0,8}Got completion from peer ([\w.:%-]{1,80})<")
_MAX_LINKS = 1 << 14


def read(line: LogLine, log: LogBuilder) -> None:
    links = log.job.broken_links
    # Once a rank has gone down, transfers to it fail too.
    if (peer := _PEER.search(line.text)) and not log.job.aborted and len(links) < _MAX_LINKS:
        host = _HOST.search(line.text[: peer.start()][-200:])
        links.add((host[1] if host else "", peer[1]))


FORMAT = LogFormat(markers=("Got completion from peer",), read=read)

"""Job logs, in memory that grows only with the number of ranks.

    bytes ──scan──▶ lines with a marker ──lines──▶ Line ──@reads──▶ Log ──finish──▶ Evidence

Each module of `_FORMATS` reads one program's messages. It records facts, and draws no conclusion.
"""

from pathlib import Path
from typing import BinaryIO

from pgcollection.diagnose.sources.logs import launchers, nccl, ras, threads, tracebacks
from pgcollection.diagnose.sources.logs.builder import READERS, Block, LaterLaunchError, Log, Reader
from pgcollection.diagnose.sources.logs.lines import Line, parse_lines
from pgcollection.diagnose.sources.logs.scan import MarkerIndex

_FORMATS = (launchers, nccl, ras, threads, tracebacks)  # Importing one registers its readers.
_INDEX = MarkerIndex(READERS)
_PATIENCE_LINES = 1000  # Open blocks are closed once so many lines belong to none of them.
_UNFOLDED = (
    "Ray keeps each worker's unfolded log in /tmp/ray/session_latest/logs on its node, until that "
    "is restarted. Pass those files in place of this log."
)


def read_log(path: Path, file: BinaryIO, log: Log) -> bool:
    """Whether any reader knew a line of the file."""
    log.file, blocks, is_known = path, _Blocks(), False
    try:
        for raw, is_marked in _INDEX.scan(file, blocks.open):
            is_known |= is_marked
            for line in parse_lines(raw):
                taker = blocks.offer(line)
                readers = [READERS[m] for m in READERS if m in line.text] if is_marked else []
                for read in dict.fromkeys(readers):
                    if read is not taker and (block := read(line, log)):
                        blocks.advance(block, read, None)
                if readers and "x across cluster]" in line.text:
                    log.evidence.damage = "Ray folded repeated lines"
                    log.evidence.elsewhere["unfolded"] = _UNFOLDED
    except LaterLaunchError:
        log.evidence.notes.append(f"{path} holds another launch, which was passed over.")
    finally:
        blocks.close()
        log.is_recognised |= is_known
    return is_known


class _Blocks:
    """The messages of several lines that are being read, by the writer whose line each awaits."""

    def __init__(self) -> None:
        self.open: dict[int | str, tuple[Block, Reader]] = {}
        self._idle_lines = 0

    def offer(self, line: Line) -> Reader | None:
        """The reader whose block took the line, if any."""
        if opened := self.open.pop(line.writer, None):
            return self.advance(*opened, line)
        self._idle_lines += 1
        if self._idle_lines > _PATIENCE_LINES:
            self.close()
        return None

    def advance(self, block: Block, read: Reader, line: Line | None) -> Reader | None:
        try:
            writer = next(block) if line is None else block.send(line)
        except StopIteration:
            return None
        if writer in self.open:
            self.open[writer][0].close()
        self.open[writer], self._idle_lines = (block, read), 0
        return read

    def close(self) -> None:
        for block, _ in self.open.values():
            block.close()
        self.open.clear()

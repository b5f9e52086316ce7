"""Hand each line of the logs to the formats that ask for it."""

import re
from typing import BinaryIO

from pgcollection.diagnose.sources.logs.builder import (
    Block,
    LaterLaunchError,
    LogBuilder,
    LogFormat,
)
from pgcollection.diagnose.sources.logs.formats import FORMATS
from pgcollection.diagnose.sources.logs.lines import LogLine, parse_lines
from pgcollection.diagnose.sources.logs.scan import MarkerIndex, scan

_PATIENCE_LINES = 1000
"""Open blocks are closed once this many lines in a row belong to none of them."""
_FOLDED = re.compile(r"\[repeated \d+x across cluster\]")


class LogReader:
    """Reads any number of files as the log of one job, in memory that grows only with its ranks."""

    def __init__(self) -> None:
        self.builder = LogBuilder()
        self._format_of = {marker: each for each in FORMATS for marker in each.markers}
        self._index = MarkerIndex(self._format_of)
        self._open: dict[int | str, tuple[Block, LogFormat]] = {}
        self._idle_lines = 0

    def read(self, name: str, file: BinaryIO) -> bool:
        """Whether any format knew a line of the file."""
        self.builder.file, known = name, False
        try:
            for raw, markers in scan(file, self._index, lambda: bool(self._open)):
                known |= bool(markers)
                for line in parse_lines(raw):
                    self._read_line(line, markers)
        except LaterLaunchError:
            self.builder.notes.append(f"{name} holds another launch, which was passed over.")
        finally:
            self._close_all()
        return known

    def _read_line(self, line: LogLine, markers: list[str]) -> None:
        taker = self._continue_block(line)
        if not markers:
            return
        text = line.text
        formats = {self._format_of[marker]: None for marker in markers if marker in text}
        for log_format in formats:
            if log_format is not taker and (block := log_format.read(line, self.builder)):
                self._advance(block, log_format, None)
        if formats and "across cluster]" in text and _FOLDED.search(text):
            self.builder.job.folded = True
            self.builder.job.damage = "Ray folded repeated lines"

    def _continue_block(self, line: LogLine) -> LogFormat | None:
        """The format whose open block took the line, if any."""
        if opened := self._open.pop(line.writer, None):
            return opened[1] if self._advance(*opened, line) else None
        self._idle_lines += 1
        if self._idle_lines > _PATIENCE_LINES:
            self._close_all()
        return None

    def _advance(self, block: Block, log_format: LogFormat, line: LogLine | None) -> bool:
        try:
            writer = next(block) if line is None else block.send(line)
        except StopIteration:
            return False
        if displaced := self._open.get(writer):
            displaced[0].close()
        self._open[writer], self._idle_lines = (block, log_format), 0
        return True

    def _close_all(self) -> None:
        for block, _ in self._open.values():
            block.close()
        self._open.clear()

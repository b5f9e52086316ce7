"""The errors that the command reports in one line, with exit status 2."""

from __future__ import annotations

from pathlib import Path


class UsageError(Exception):
    """The arguments, the settings or the allowlist cannot be used."""


class FileError(Exception):
    """One file cannot be read, parsed or written. The others are still done."""

    def __init__(self, path: Path, message: str, line: int = 1, column: int = 1) -> None:
        super().__init__(message)
        self.path = path
        self.line = line
        self.column = column

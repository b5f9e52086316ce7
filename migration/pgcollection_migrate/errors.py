"""What the command reports in one line: errors, with exit status 2, and warnings."""

import os
import sys
from pathlib import Path


class UsageError(Exception):
    """The arguments, the settings or the allowlist cannot be used."""


class FileError(Exception):
    """One file cannot be read, parsed or written."""

    def __init__(self, path: Path, message: str, line: int = 1, column: int = 1) -> None:
        super().__init__(f"{shown(path)}:{line}:{column}: error: {message}")
        self.path = path


def warn(message: str, place: str = "") -> None:
    print(f"{place}warning: {message}", file=sys.stderr)


def relative(path: Path) -> str:
    return str(path).removeprefix(os.path.join(os.getcwd(), ""))


def shown(path: Path) -> str:
    return printable(relative(path))


def printable(text: str) -> str:
    """A file's name stays on its line, and sends the terminal no commands."""
    return text if text.isprintable() else ascii(text)[1:-1]

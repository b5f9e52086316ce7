"""``torchrun ... -m pgcollection record --to DIR script.py``, and the same for ``run --record``."""

import argparse
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from pgcollection.diagnose.recording.trace_writer import DEFAULT_MAX_BYTES, MIN_MAX_BYTES, set_aside
from pgcollection.ranks.script import run_to_exit, script_from, script_parser

_PURPOSE = "record each rank's calls in a file in DIR, for `pgcollection diagnose`"


def main(argv: list[str]) -> int:
    parser = script_parser("record", f"Under torchrun: run a script, unedited, and {_PURPOSE}.")
    add_recording_options(parser, "--to", required=True)
    options = parser.parse_args(argv)
    script = script_from(options, parser)
    script.set_path()
    return run_to_exit(script, recording_from(options, parser))


def add_recording_options(parser: argparse.ArgumentParser, flag: str, *, required: bool) -> None:
    """``flag`` is the command's name for the option that gives the directory."""
    add = parser.add_argument
    add(flag, dest="traces", required=required, type=Path, metavar="DIR", help=_PURPOSE)
    about = f"how much of its newest calls a rank keeps (default: {DEFAULT_MAX_BYTES})"
    add("--max-bytes", type=int, metavar="N", help=about)


def recording_from(
    options: argparse.Namespace, parser: argparse.ArgumentParser
) -> AbstractContextManager[object]:
    """Make the directory ready, and give what records into it."""
    directory, max_bytes = options.traces, options.max_bytes
    if directory is None:
        if max_bytes is not None:
            parser.error("--max-bytes limits a recording: add --record DIR")
        return nullcontext()
    if max_bytes is not None and max_bytes < MIN_MAX_BYTES:
        parser.error(f"--max-bytes must be {MIN_MAX_BYTES} or more, got {max_bytes}")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the directory {directory}: {error.strerror}")
    if not os.access(directory, os.W_OK):
        parser.error(f"cannot write to {directory}")
    # Now, or a rank that fails before it joins would be judged by its trace of an earlier job.
    if (rank := os.environ.get("RANK", "")).isdecimal():
        set_aside(directory, int(rank))

    from pgcollection.diagnose import record  # Torch takes seconds; --help should not.

    return record(directory, max_bytes=max_bytes or DEFAULT_MAX_BYTES)

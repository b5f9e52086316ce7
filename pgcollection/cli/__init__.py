"""The ``pgcollection`` command.

Each subcommand is a module of this package with ``main(argv) -> int``. It is imported only when
chosen, so that the ones that need no torch answer at once.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from pgcollection import __version__

_COMMANDS = {
    "run": "run an unedited Megatron script with pgcollection building its groups",
    "plan": "show the groups of a grid, with no GPU and no torch",
    "probe": "under torchrun: build a grid and check a known sum over every group",
    "preflight": "find mismatched collectives in a script before it runs on a cluster",
    "record": "run a script and record its collective calls",
    "stacks": "save where the ranks of a live job stand, without ending it",
    "diagnose": "explain a hang from its log, stacks, dumps or recorded calls",
}
_RUN_A_SCRIPT = ("run", "record")  # Its output is its own.


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # Only the first word is ours: the rest may be another program's command line.
    command = _parser().parse_args(words[:1]).command
    if command not in _RUN_A_SCRIPT and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII terminal has no multiplication sign.
    try:
        status: int = import_module(f"{__name__}.{command}").main(words[1:])
        if command not in _RUN_A_SCRIPT:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pgcollection",
        description="Plan, build, probe and diagnose Megatron process groups.",
        epilog="`pgcollection COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser

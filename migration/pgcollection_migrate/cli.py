"""The ``pgcollection-migrate`` command. Exit status: 0 clean, 1 findings, 2 error."""

import argparse
import functools
import gc
import inspect
import os
import sys
from collections.abc import Sequence
from os.path import commonpath, realpath
from pathlib import Path

from pgcollection import __version__
from pgcollection.collector import without_collector
from pgcollection_migrate.check import check
from pgcollection_migrate.discovery import Workspace
from pgcollection_migrate.errors import FileError, UsageError
from pgcollection_migrate.fix import fix
from pgcollection_migrate.reasons import ASSUMPTIONS
from pgcollection_migrate.scanner import all_rules, find_rule
from pgcollection_migrate.settings import load


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with without_collector():  # Tracing the syntax trees would double the run time.
            status = _run(arguments)
            if argv is None:
                gc.freeze()  # The process is about to end, and need not free them one by one.
        return status
    except FileError as error:
        print(f"{error}; no file was changed", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except RecursionError:
        print("error: the code is nested too deeply to analyse; exclude it", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "explain":
        rules = [find_rule(arguments.code)] if arguments.code else all_rules()
        print("\n\n".join(f"{rule.code} {rule.name}\n\n{inspect.getdoc(rule)}" for rule in rules))
        return 0
    paths = [Path(path).resolve() for path in arguments.paths]
    common = Path(commonpath(paths))
    settings = load(common if common.is_dir() else common.parent, arguments.config, vars(arguments))
    workspace = Workspace(paths, settings, arguments.force_exclude)
    if arguments.command == "check":
        passed = check(workspace, arguments)
    else:
        passed = fix(workspace, diff=arguments.diff)
    sys.stdout.flush()
    for error in workspace.errors:
        print(error, file=sys.stderr)
    return 2 if workspace.errors else int(not passed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pgcollection-migrate",
        description="Find the reads of Megatron's global grid, and rewrite them to use a "
        "ProcessGroupCollection. Your code is parsed, never imported.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    check = commands.add_parser("check", help="report the reads that are not on the allowlist")
    fix = commands.add_parser("fix", help="rewrite the reads, and thread the argument through")
    explain = commands.add_parser("explain", help="say what a code means and what to write instead")
    explain.add_argument("code", nargs="?", metavar="CODE", help="such as PG001; default: all")

    switch, assumptions = argparse.BooleanOptionalAction, ", ".join(ASSUMPTIONS)
    releases = "the oldest release to write for, or a range; default: as the project declares"
    for command in (check, fix):
        add = command.add_argument
        add("paths", nargs="*", default=["."], metavar="PATH", help="default: .")
        add("--unsafe-fixes", action=switch, help="grant every assumption")
        add("--respect-gitignore", action=switch, help="skip what git ignores (the default)")
        add_list = functools.partial(add, action="extend", type=_split, default=[])
        add_list("--assume", metavar="NAME", help=f"take for true; one of {assumptions}")
        add_list("--exclude", metavar="PATTERNS", help="to skip, as in .gitignore; comma-separated")
        add_list("--ignore", metavar="CODES", help="codes to leave out; comma-separated")
        add("--force-exclude", action="store_true", help="exclude named files too")
        add("--megatron-version", metavar="X.Y", help=releases)
        add("--config", type=Path, metavar="FILE", help="the pyproject.toml to use")

    check.add_argument("--strict", action=switch, help="fail on guarded reads too")
    check.add_argument("--statistics", action="store_true", help="count the reads by accessor")
    check.add_argument("--output-format", choices=("text", "json", "github"), default="text")
    check.add_argument("--allowlist", type=realpath, metavar="FILE", help="not the project's own")
    check.add_argument("--update-allowlist", action="store_true", help="allow just what is found")
    fix.add_argument("--diff", action="store_true", help="print the changes and write nothing")
    return parser


def _split(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]

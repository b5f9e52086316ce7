"""The ``pgcollection-migrate`` command. Exit status: 0 clean, 1 findings, 2 error."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import inspect
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pgcollection import __version__
from pgcollection_migrate import report, settings
from pgcollection_migrate.discovery import open_workspace
from pgcollection_migrate.errors import FileError, UsageError
from pgcollection_migrate.reasons import Assumption
from pgcollection_migrate.rules import all_rules, find_rule


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    collecting = gc.isenabled()
    gc.disable()  # Syntax trees are many small objects, and tracing them doubles the run time.
    try:
        return _explain(arguments.code) if arguments.command == "explain" else _run(arguments)
    except FileError as error:
        print(f"{report.error_line(error)}; no file was changed", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except RecursionError:
        print("error: the code is nested too deeply to analyse; exclude it", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    finally:
        if argv is None:
            gc.freeze()  # The process is about to end, and need not free them one by one.
        elif collecting:
            gc.enable()
    return 2


def _run(arguments: argparse.Namespace) -> int:
    paths = [Path(path).resolve() for path in arguments.paths]
    chosen = _settings(arguments, Path(os.path.commonpath(paths)))
    workspace = open_workspace(paths, chosen, force_exclude=arguments.force_exclude)
    if workspace.paths and not workspace.targets and not workspace.errors:
        print("warning: there is no Python file under these paths", file=sys.stderr)
    for notebook in workspace.notebooks:
        print(
            f"{report.printable(report.shown(notebook))}: warning: a notebook is not checked",
            file=sys.stderr,
        )
    if arguments.command == "check":
        from pgcollection_migrate.check import check

        passed = check(
            workspace,
            chosen,
            output_format=arguments.output_format,
            statistics=arguments.statistics,
            update=arguments.update_allowlist,
        )
    else:
        from pgcollection_migrate.fix import fix  # ``check`` does not pay for importing it.

        passed = fix(workspace, chosen, diff=arguments.diff)
    sys.stdout.flush()
    for error in workspace.errors:
        print(report.error_line(error), file=sys.stderr)
    return 2 if workspace.errors else int(not passed)


def _settings(arguments: argparse.Namespace, common: Path) -> settings.MigrateSettings:
    loaded = settings.load(common if common.is_dir() else common.parent, arguments.config)
    flags = {
        name: value
        for name in ("strict", "unsafe_fixes", "respect_gitignore", "megatron_version")
        if (value := getattr(arguments, name, None)) is not None
    }
    if path := getattr(arguments, "allowlist", None):
        if not path.exists() and not arguments.update_allowlist:
            raise UsageError(f"{path} does not exist; create it with --update-allowlist")
        flags["allowlist"] = str(path.resolve())
    codes = [*loaded.ignore, *arguments.ignore]
    return dataclasses.replace(
        loaded,
        assume=(*loaded.assume, *arguments.assume),
        exclude=(*loaded.exclude, *arguments.exclude),
        ignore=tuple(find_rule(code).code for code in codes),
        **flags,
    )


def _explain(code: str | None) -> int:
    rules = [find_rule(code)] if code else all_rules()
    print("\n\n".join(f"{rule.code} {rule.name}\n\n{inspect.getdoc(rule)}" for rule in rules))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pgcollection-migrate",
        description="Find the reads of Megatron's global grid, and rewrite them to use a "
        "ProcessGroupCollection. Your code is parsed, never imported.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    check = commands.add_parser("check", help="report the reads that are not on the allowlist")
    _add_common(check)
    _add_switch(check, "--strict", "fail on guarded reads too")
    check.add_argument("--statistics", action="store_true", help="count the reads by accessor")
    check.add_argument("--output-format", choices=("text", "json", "github"), default="text")
    check.add_argument(
        "--allowlist", type=Path, metavar="FILE", help=f"default: {settings.DEFAULT_ALLOWLIST}"
    )
    check.add_argument(
        "--update-allowlist", action="store_true", help="allow exactly the reads that are found"
    )

    fix = commands.add_parser("fix", help="rewrite the reads, and thread the argument through")
    _add_common(fix)
    fix.add_argument("--diff", action="store_true", help="print the changes and write nothing")

    explain = commands.add_parser("explain", help="say what a code means and what to write instead")
    explain.add_argument("code", nargs="?", metavar="CODE", help="such as PG001; default: all")
    return parser


def _add_common(command: argparse.ArgumentParser) -> None:
    command.add_argument("paths", nargs="*", default=["."], metavar="PATH", help="default: .")
    _add_switch(command, "--unsafe-fixes", "grant every assumption")
    _add_switch(command, "--respect-gitignore", "skip what git ignores (the default)")
    assumptions = ", ".join(item.value for item in Assumption)
    for flag, metavar, text in (
        ("--assume", "NAME", f"take this for true, and rewrite more; one of {assumptions}"),
        ("--exclude", "PATTERNS", "more files to skip, as in .gitignore; comma-separated"),
        ("--ignore", "CODES", "codes to leave out; comma-separated"),
    ):
        command.add_argument(
            flag, action="extend", type=_split, default=[], metavar=metavar, help=text
        )
    command.add_argument(
        "--force-exclude", action="store_true", help="skip excluded files even when they are named"
    )
    command.add_argument(
        "--megatron-version",
        metavar="X.Y",
        help="the oldest release to write for, or a range; default: as the project declares",
    )
    command.add_argument("--config", type=Path, metavar="FILE", help="the pyproject.toml to use")


def _add_switch(command: argparse.ArgumentParser, flag: str, text: str) -> None:
    command.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)


def _split(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]

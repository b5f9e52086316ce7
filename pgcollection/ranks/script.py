"""Run a script or module as ``python`` would."""

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
import threading
import traceback
import types
from contextlib import AbstractContextManager
from importlib.machinery import SourceFileLoader
from typing import NamedTuple

_RUNNERS = ("pgcollection.", "runpy")


class Script(NamedTuple):
    target: str
    arguments: list[str]
    is_module: bool

    def set_path(self) -> None:
        """Put the script's folder in place of ours on ``sys.path``. It may hold a Megatron."""
        if not sys.flags.safe_path:
            folder = os.path.dirname(os.path.realpath(self.target))
            sys.path[0] = os.getcwd() if self.is_module else folder

    def run(self) -> None:
        """Run it as ``__main__``, which it stays, and wait for its threads."""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        # The public `runpy.run_path` and `run_module` take `__main__` away again, after which a
        # thread or an exit handler could not pickle the script's classes.
        try:
            if self.is_module:
                runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
            elif self.target.endswith(".pyc") or pkgutil.get_importer(self.target):  # An archive.
                runpy.run_path(self.target, run_name="__main__")
            else:
                path = os.path.join(os.getcwd(), self.target)
                loader = SourceFileLoader("__main__", path)
                vars(main).update(__file__=path, __cached__=None, __loader__=loader)
                exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
        except SystemExit as error:
            if error.code not in (None, 0):
                raise
        # The script's threads may still make calls. This is how Python itself waits for them;
        # `join` would wait for ever on an idle ThreadPoolExecutor.
        threading._shutdown()  # type: ignore[attr-defined]


def script_parser(command: str, description: str) -> argparse.ArgumentParser:
    prog = f"pgcollection {command}"
    parser = argparse.ArgumentParser(prog, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    # One argument for both, or argparse would take a `--` that follows the script for itself.
    about = "the script that torchrun would be given, and its own arguments"
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENTS]", help=about)
    return parser


def script_from(options: argparse.Namespace, parser: argparse.ArgumentParser) -> Script:
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not words:
        parser.error("the following arguments are required: SCRIPT")
    if not options.module and not os.path.exists(words[0]):
        parser.error(f"no such script: {words[0]} (for a module, put -m before its name)")
    return Script(words[0], words[1:], options.module)


def script_traceback(error: BaseException) -> str:
    """The traceback as the script would have printed it, without the frames that ran it."""
    return "".join(traceback.format_exception(type(error), error, _own_frames(error))).rstrip()


def run_to_exit(script: Script, around: AbstractContextManager[object]) -> int:
    """Run the script inside ``around``. Print its exception and give its status as Python would."""
    try:
        with around:
            script.run()
    except (Exception, KeyboardInterrupt) as error:
        frames = _own_frames(error)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _own_frames(error: BaseException) -> types.TracebackType | None:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith(_RUNNERS):
        frames = frames.tb_next
    return frames

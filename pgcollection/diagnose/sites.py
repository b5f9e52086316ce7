"""Pick the few frames of a stack that say where a call was made."""

import functools
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType

from pgcollection.compat.stack import frames
from pgcollection.diagnose.model import Frame, Site

_PLUMBING = re.compile(
    r"(^|/)torch/(_|amp/|autograd/|cuda/|distributed/|nn/|optim/|overrides\.py|utils/)"
    r"|/pgcollection/(diagnose/|ranks/|cli/|testing/|compat/|__main__)|/bin/pgcollection$"
    r"|^<frozen |(^|/)(typing_extensions|contextlib|threading)\.py$|/multiprocessing/"
)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/megatron/core/|/lib/python3\.\d+/")
_USER_FRAMES = 2  # The first is often a helper that every call goes through.

Marks = tuple[tuple[int, CodeType, int], ...]
"""For each frame of a site: its depth below whoever asks, its code and its instruction."""


@functools.cache
def is_plumbing(file: str) -> bool:
    return bool(_PLUMBING.search(file))


@functools.cache
def is_library(file: str) -> bool:
    installed = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/")
    return bool(_LIBRARY.search(file)) or file.startswith(installed)


def _telling_depths(files: Iterable[str]) -> list[int]:
    """The caller of torch, and the user's nearest frames.

    Where the user has none, as on a backward thread, library frames take their place.
    """
    library: list[int] = []
    user: list[int] = []
    for depth, file in enumerate(files):
        if is_plumbing(file):
            continue
        if not is_library(file):
            user.append(depth)
        elif not user:
            library.append(depth)
        if len(user) == _USER_FRAMES:
            break
    return library[:1] + user if user else library[: 1 + _USER_FRAMES]


def site_of(stack: Site) -> Site:
    depths = _telling_depths(frame.file for frame in stack)
    return tuple(stack[depth] for depth in depths) or stack[:1]


def entered_call(stack: Site) -> str:
    """The function of `torch.distributed` that the innermost frames are in, or ""."""
    for frame in stack:
        if frame.file.endswith("distributed_c10d.py"):
            return frame.function
        if not is_plumbing(frame.file):
            break
    return ""


def current_site() -> Site:
    return marked_site()[0]


def marked_site() -> tuple[Site, Marks]:
    """The current site, and what lets the same caller recognise it again with `stands_at`."""
    site, marks = [], []
    for depth in _telling_depths(frame.f_code.co_filename for frame in frames(sys._getframe())):
        frame = sys._getframe(depth)
        site.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        marks.append((depth, frame.f_code, frame.f_lasti))
    return tuple(site), tuple(marks)


def stands_at(marks: Marks) -> bool:
    """A loop comes back with the same frames at the same depths, so this needs no walk."""
    try:
        for depth, code, instruction in marks:
            frame = sys._getframe(depth)
            if frame.f_lasti != instruction or frame.f_code is not code:
                return False
    except ValueError:  # The stack is not that deep.
        return False
    return True

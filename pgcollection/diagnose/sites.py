"""Pick the few frames of a stack that say where a call was made."""

import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from types import CodeType, FrameType

from pgcollection.compat.stack import frames as frames_from
from pgcollection.diagnose.model import Frame, Site

_PLUMBING = re.compile(
    r"(^|/)torch/(_|amp/|autograd/|cuda/|distributed/|nn/|optim/|overrides\.py|utils/)"
    r"|/pgcollection/(diagnose/|ranks/|cli/|testing/|compat/|__main__)|/bin/pgcollection$"
    r"|^<frozen |(^|/)(typing_extensions|contextlib|threading)\.py$|/multiprocessing/"
)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/megatron/core/|/lib/python3\.\d+/")
_USER_FRAMES = 2


class _Owner(Enum):
    PLUMBING = 0
    LIBRARY = 1
    USER = 2


class _Owners(dict[str, _Owner]):
    """By file name. A dict, because each collective asks about every frame of its stack."""

    def __missing__(self, file: str) -> _Owner:
        installed = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/")
        if _PLUMBING.search(file):
            self[file] = _Owner.PLUMBING
        elif _LIBRARY.search(file) or file.startswith(installed):
            self[file] = _Owner.LIBRARY
        else:
            self[file] = _Owner.USER
        return self[file]


_owners = _Owners()


def is_plumbing(file: str) -> bool:
    return _owners[file] is _Owner.PLUMBING


def site_of(stack: Iterable[Frame]) -> Site:
    """From frames, innermost first: the caller of torch, and the user's nearest two.

    Where the user has no frame, as on a backward thread, library frames take their place.
    """
    frames = [frame for frame in stack if not is_plumbing(frame.file)]
    users = [frame for frame in frames if _owners[frame.file] is _Owner.USER][:_USER_FRAMES]
    if not users:
        return tuple(frames[: 1 + _USER_FRAMES])
    return tuple(users if frames[0] is users[0] else frames[:1] + users)


def entered_call(stack: Site) -> str:
    """The function of `torch.distributed` that the innermost frames are in, or ""."""
    for frame in stack:
        if frame.file.endswith("distributed_c10d.py"):
            return frame.function
        if not is_plumbing(frame.file):
            break
    return ""


def current_site() -> Site:
    return site_of(frame for _, frame in _site_frames(sys._getframe(1)))


def _site_frames(start: FrameType) -> Iterator[tuple[int, Frame]]:
    """Enough of a stack for `site_of`, each frame with its distance from the first."""
    users = others = 0
    for depth, frame in enumerate(frames_from(start)):
        if users == _USER_FRAMES:
            return
        code = frame.f_code
        owner = _owners[code.co_filename]
        if owner is _Owner.USER or (owner is _Owner.LIBRARY and users + others <= _USER_FRAMES):
            yield depth, Frame(code.co_filename, frame.f_lineno, code.co_name)
            users += owner is _Owner.USER
            others += owner is _Owner.LIBRARY


Marks = tuple[tuple[int, CodeType, int], ...]
"""For each frame of a site: its depth below whoever asks, its code and its instruction."""


def marked_site() -> tuple[Site, Marks]:
    """The current site, and what lets the same caller recognise it again with `stands_at`."""
    found = list(_site_frames(sys._getframe()))
    site = site_of(frame for _, frame in found)
    marks = []
    for depth, frame in found:
        if frame in site:
            live = sys._getframe(depth)
            marks.append((depth, live.f_code, live.f_lasti))
    return site, tuple(marks)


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

"""Pick the few frames of a stack that say where a call was made."""

import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from types import FrameType

from pgcollection.compat.stack import frames as frames_from
from pgcollection.diagnose.model import Frame, Site

_PLUMBING = re.compile(
    r"(^|/)torch/(_|amp/|autograd/|cuda/|distributed/|nn/|optim/|overrides\.py|utils/)"
    r"|/pgcollection/(diagnose/|ranks/|cli/|testing/|compat/|__main__)|/bin/pgcollection$"
    r"|^<frozen |(^|/)(typing_extensions|contextlib|threading)\.py$|/multiprocessing/"
)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/megatron/core/|/lib/python3\.\d+/")
_USER_FRAMES = 2
_CACHED_SITES = 1 << 14
_TRIES = 8  # Beyond this, looking at remembered depths costs as much as a walk.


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


class SiteCache:
    """The current call site, without a walk up the stack, which is most of what a call costs.

    A loop comes back with the same frames at the same depths, and `sys._getframe` jumps to a depth
    at no cost. So it is enough to look at the depths where a site's frames were last time.
    """

    def __init__(self) -> None:
        self._depths: dict[object, list[tuple[int, ...]]] = {}
        self._sites: dict[tuple[object, ...], Site] = {}

    def current(self, hint: object) -> Site:
        """Calls with an equal `hint` come from few places, which are tried in turn."""
        candidates = self._depths.get(hint, ())
        for depths in candidates:
            if (site := self._sites.get(_places(depths))) is not None:
                return site
        found = list(_site_frames(sys._getframe()))
        site = site_of(frame for _, frame in found)
        # `_places` counts from its own frame.
        depths = tuple(depth + 1 for depth, frame in found if frame in site)
        if len(self._sites) + len(self._depths) >= _CACHED_SITES:
            self._sites.clear()
            self._depths.clear()
        if depths:
            self._depths[hint] = [depths, *(each for each in candidates if each != depths)][:_TRIES]
            self._sites[_places(depths)] = site
        return site


def _places(depths: tuple[int, ...]) -> tuple[object, ...]:
    places: tuple[object, ...] = depths
    try:
        for depth in depths:
            frame = sys._getframe(depth)
            places += frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti
    except ValueError:  # The stack is not that deep.
        return (None,)
    return places

"""Pass what a rank changed on its private disk to the others, when a real job would have.

Ranks run one after another, so rank 1 must not find the checkpoint that rank 0 saved at its very
end. It must find the index that rank 0 wrote before a barrier. So a change travels like a message:
with the writer's next call, to the ranks that meet it there.
"""

import os
import shutil
import stat
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pgcollection.diagnose.preflight.progress import Channel, Progress
from pgcollection.diagnose.preflight.sandbox import PrivateDisk

# How an overlay marks a removal, and a folder that hides an older one of its name.
_REMOVED, _OPAQUE = stat.S_IFCHR, "user.overlay.opaque"


class FileChange(NamedTuple):
    path: Path
    mode: int
    content: bytes
    """A file's bytes, or a link's target."""
    after: Counter[Channel]
    """The calls that the writer had made."""


class _Entry(NamedTuple):
    """Something in an overlay's upper folder. Equal entries have not changed."""

    upper: str
    mode: int
    version: tuple[int, ...]


class SharedFiles:
    def __init__(
        self,
        disk: PrivateDisk,
        progress: Progress,
        others: Mapping[int, Sequence[FileChange]],
        room: int,
    ) -> None:
        """`room` is how many bytes this rank may pass on."""
        self.changes: list[FileChange] = []
        self._disk, self._progress, self._room = disk, progress, room
        self._coming = {r: deque(c) for r, c in others.items() if c and r != progress.rank}
        self._look()

    def note_changes(self) -> None:
        """Call this before each call of the rank, and at its end."""
        if self._is_unchanged():
            return
        before = self._entries
        self._look()
        for path in sorted(before.keys() - self._entries.keys()):
            self._note(path, _REMOVED)
        for path, entry in sorted(self._entries.items()):
            if entry != before.get(path):
                with suppress(OSError):  # A thread or a child of the script has removed it.
                    self._note_entry(path, entry)

    def meet(self, channel: Channel, count: int) -> None:
        """Take what the channel's members changed before their call of this number."""
        writers = [writer for writer in self._coming if writer in channel.members]
        self._take(writers, lambda change: change.after[channel] < count)

    def catch_up(self) -> None:
        """For a rank that waits outside any call: take all that need not wait for this rank."""
        self.note_changes()
        self._take(list(self._coming), lambda change: self._progress.has_reached(change.after))

    def _take(self, writers: list[int], is_due: Callable[[FileChange], bool]) -> None:
        due = []
        for changes in map(self._coming.__getitem__, writers):
            while changes and is_due(changes[0]):
                due.append(changes.popleft())
        for change in due:
            _apply(change)
        if due:
            self._look()  # They are not this rank's to pass on.

    def _look(self) -> None:
        self._free_inodes = os.statvfs(self._disk.memory).f_ffree
        self._entries: dict[Path, _Entry] = {}
        for folder, upper in self._disk.layers.items():
            self._entries.update(_walk(folder, upper))
        self._files = [entry for entry in self._entries.values() if stat.S_ISREG(entry.mode)]

    def _is_unchanged(self) -> bool:
        """Much cheaper than `_look`."""
        same_count = os.statvfs(self._disk.memory).f_ffree == self._free_inodes
        return same_count and all(entry == _entry(entry.upper) for entry in self._files)

    def _note_entry(self, path: Path, entry: _Entry) -> None:
        if stat.S_ISREG(entry.mode):
            if (size := os.path.getsize(entry.upper)) <= self._room:
                self._room -= size
                self._note(path, entry.mode, Path(entry.upper).read_bytes())
        elif stat.S_ISLNK(entry.mode):
            self._note(path, entry.mode, os.fsencode(os.readlink(entry.upper)))
        elif stat.S_ISDIR(entry.mode):
            if _OPAQUE in os.listxattr(entry.upper):
                self._note(path, _REMOVED)
            self._note(path, entry.mode)
        elif stat.S_ISCHR(entry.mode):
            self._note(path, _REMOVED)

    def _note(self, path: Path, mode: int, content: bytes = b"") -> None:
        self.changes.append(FileChange(path, mode, content, self._progress.counts.copy()))


def files_written(changes: Sequence[FileChange]) -> set[str]:
    last_modes = {change.path: change.mode for change in changes}
    return {str(path) for path, mode in last_modes.items() if stat.S_ISREG(mode)}


def _walk(folder: Path, upper: Path) -> Iterator[tuple[Path, _Entry]]:
    for parent, folders, files in os.walk(upper):
        for name in (*folders, *files):
            if entry := _entry(os.path.join(parent, name)):
                yield folder / os.path.relpath(entry.upper, upper), entry


def _entry(upper: str) -> _Entry | None:
    try:
        status = os.lstat(upper)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):  # Its times change with its entries, which count themselves.
        return _Entry(upper, status.st_mode, (status.st_ino,))
    return _Entry(upper, status.st_mode, (status.st_ino, status.st_size, status.st_mtime_ns))


def _apply(change: FileChange) -> None:
    path = change.path
    with suppress(OSError):  # This rank has since removed its folder, as it could in a real job.
        if not path.is_dir() or path.is_symlink():
            path.unlink(missing_ok=True)
        elif not stat.S_ISDIR(change.mode):
            shutil.rmtree(path)
        if stat.S_ISDIR(change.mode):
            path.mkdir(exist_ok=True)
        elif stat.S_ISLNK(change.mode):
            path.symlink_to(os.fsdecode(change.content))
        elif stat.S_ISREG(change.mode):
            path.write_bytes(change.content)
            path.chmod(stat.S_IMODE(change.mode))

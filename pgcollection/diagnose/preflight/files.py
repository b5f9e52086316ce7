"""Pass what a rank changed on its private disk to the others, when a real job would have.

Ranks run one after another, so rank 1 must not find the checkpoint that rank 0 saved at its very
end. It must find the index that rank 0 wrote before a barrier. So a change travels like a message:
with the writer's next call, to the ranks that meet it there.
"""

import os
import shutil
import stat
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pgcollection.diagnose.model import Channel
from pgcollection.diagnose.preflight.runs import FileChange, RankRun, Runs
from pgcollection.diagnose.preflight.sandbox import PrivateDisk

# How an overlay marks a removal, and a folder that hides an older one of its name.
_REMOVED, _OPAQUE = stat.S_IFCHR, "user.overlay.opaque"


class SharedFiles:
    def __init__(self, disk: PrivateDisk, run: RankRun, others: Runs, room: int) -> None:
        """`room` is how many bytes this rank may pass on."""
        self._disk, self._run, self._room = disk, run, room
        self._coming = {rank: deque(each.files) for rank, each in others.items() if each.files}
        self._coming.pop(run.rank, None)
        self._look()

    def note_changes(self) -> None:
        """Call this before each call of the rank, and at its end."""
        same_count = os.statvfs(self._disk.memory).f_ffree == self._free_inodes
        if same_count and all(_version(upper) == version for upper, version in self._files):
            return  # Much cheaper than `_look`.
        before = self._entries
        self._look()
        for path in sorted(before.keys() - self._entries.keys()):
            self._note(path, _REMOVED)
        for path, (upper, version) in sorted(self._entries.items()):
            if (upper, version) != before.get(path):
                with suppress(OSError):  # A thread or a child of the script has removed it.
                    self._note_entry(path, upper)

    def meet(self, channel: Channel) -> None:
        """Take what the channel's members changed before they made the call that it just made."""
        for writer, changes in self._coming.items():
            if writer in channel.members:
                self._take(changes, lambda change: change.after[channel] < self._run.calls[channel])

    def catch_up(self) -> None:
        """For a rank that waits outside any call: take all that need not wait for this rank."""

        def is_due(change: FileChange) -> bool:
            return not any(self._run.rank in c.members for c in change.after - self._run.calls)

        # A watchdog's thread sleeps all the time, which says nothing of where the rank is.
        if threading.current_thread() is threading.main_thread():
            self.note_changes()
            for changes in self._coming.values():
                self._take(changes, is_due)

    def _take(self, changes: deque[FileChange], is_due: Callable[[FileChange], bool]) -> None:
        if changes and is_due(changes[0]):
            while changes and is_due(changes[0]):
                with suppress(OSError):  # This rank has removed its folder, as it could in a job.
                    _apply(changes.popleft())
            self._look()  # They are not this rank's to pass on.

    def _look(self) -> None:
        """For each changed path, find its copy in an overlay's upper folder."""
        self._free_inodes = os.statvfs(self._disk.memory).f_ffree
        self._entries: dict[Path, tuple[Path, object]] = {}
        for folder, layer in self._disk.layers.items():
            for parent, folders, files in os.walk(layer):
                for upper in (Path(parent, name) for name in folders + files):
                    self._entries[folder / upper.relative_to(layer)] = upper, _version(upper)
        self._files = [entry for entry in self._entries.values() if os.path.isfile(entry[0])]

    def _note_entry(self, path: Path, upper: Path) -> None:
        status = upper.lstat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= self._room:
            self._room -= status.st_size
            self._note(path, status.st_mode, upper.read_bytes())
        elif stat.S_ISLNK(status.st_mode):
            self._note(path, status.st_mode, bytes(upper.readlink()))
        elif stat.S_ISDIR(status.st_mode):
            if _OPAQUE in os.listxattr(upper):
                self._note(path, _REMOVED)
            self._note(path, status.st_mode)
        elif stat.S_ISCHR(status.st_mode):
            self._note(path, _REMOVED)

    def _note(self, path: Path, mode: int, content: bytes = b"") -> None:
        self._run.files.append(FileChange(path, mode, content, self._run.calls.copy()))


def _version(upper: Path) -> object:
    """Equal as long as the entry has not changed."""
    try:
        status = upper.lstat()
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):  # Its times change with its entries, which count themselves.
        return status.st_mode, status.st_ino
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns


def _apply(change: FileChange) -> None:
    path, mode, content, _ = change
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
    elif not stat.S_ISDIR(mode):
        shutil.rmtree(path)
    if stat.S_ISDIR(mode):
        path.mkdir(exist_ok=True)
    elif stat.S_ISLNK(mode):
        path.symlink_to(os.fsdecode(content))
    elif stat.S_ISREG(mode):
        path.write_bytes(content)
        path.chmod(stat.S_IMODE(mode))

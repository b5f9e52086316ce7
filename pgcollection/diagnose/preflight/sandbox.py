"""Give a process a private copy of the disk, which is gone when the process is.

The guarantee is one system call, which makes every mount of the process's own namespace read-only.
Overlays then take its writes into memory. Where one cannot be mounted, a write fails.
"""

import ctypes
import errno
import fcntl
import os
import posix
import socket
import struct
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pgcollection.grid.errors import GridError

# From <sched.h>, <sys/mount.h>, <fcntl.h> and <net/if.h>.
_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x1000, 0x4000, 0x40000, 2
_SYS_MOUNT_SETATTR, _MOUNT_ATTR_RDONLY, _AT_FDCWD, _AT_RECURSIVE = 442, 1, -100, 0x8000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_KERNELS_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
_OVERLAY = "lowerdir=lower,upperdir=upper,workdir=work,userxattr"


@contextmanager
def _or_refuse() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GridError(
            f"cannot give the script a private copy of the disk ({error}), so it was not run. "
            "That needs Linux 5.12 or later, and user namespaces or CAP_SYS_ADMIN. Give a Docker "
            "container --cap-add SYS_ADMIN --security-opt apparmor=unconfined. On a host, see the "
            "sysctls user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns."
        ) from None


@_or_refuse()
def enter_namespaces() -> None:
    """Take read-only mounts and a network of our own. The process must have one thread.

    A checkpoint may lie in an object store, so the network has only loopback.
    """
    try:
        _call("unshare", _CLONE_NEWNS | _CLONE_NEWNET)
    except PermissionError:  # Anyone may mount in a user namespace of their own.
        user, group = os.geteuid(), os.getegid()
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS | _CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)  # Or our mounts would appear outside too.
    _set_read_only(Path("/"), True)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    # What the shell opened, as with `3>>metrics.txt`, would still lead to the real disk.
    with open(os.devnull, "r+b") as nowhere:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # The listing's own is closed by now.
                if descriptor > 2 and os.get_inheritable(descriptor):
                    os.dup2(nowhere.fileno(), descriptor)


class PrivateDisk:
    """Making one, after `enter_namespaces`, moves this thread and all that it starts onto it.

    Only `scratch` stays shared and writable. An overlay cannot copy a folder of another user, such
    as `/scratch/users`, so the way down to the `places` that may be written is laid out ahead.
    """

    @_or_refuse()
    def __init__(self, scratch: Path, places: Collection[Path]) -> None:
        self.scratch, self.memory = scratch, scratch / "memory"
        self.layers: dict[Path, Path] = {}  # For each overlaid folder, that of its changes.
        self._root, self._places = scratch / "root", places
        self._mounts = set()
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            name = line.split(b" ")[4].decode("unicode_escape")  # A space is \040.
            self._mounts.add(Path(os.fsdecode(name.encode("latin-1"))))
        self._start, self._real_root = os.getcwd(), os.open("/", os.O_PATH)
        _mount(scratch, scratch, flags=_MS_BIND)
        _set_read_only(scratch, False)
        self.memory.mkdir(exist_ok=True)
        self._root.mkdir(exist_ok=True)
        _mount("tmpfs", self.memory, "tmpfs")
        self._mirror(Path("/"))
        self._mirror(Path("/dev/shm").resolve())
        self._bind(scratch, _MS_BIND)
        self._bind(self.memory, _MS_BIND)
        os.chroot(self._root)
        os.chdir(self._start)

    def leave(self) -> None:
        """Go back to the real disk, on which only `scratch` can be written."""
        os.fchdir(self._real_root)
        os.chroot(".")
        os.chdir(self._start)
        for mount in (self._root, self.memory):
            _call("umount2", bytes(mount), _MNT_DETACH)

    def _mirror(self, path: Path) -> None:
        """Mount a copy of the path, and of every mount below it."""
        below = {mount for mount in self._mounts if path in mount.parents}
        if path in _KERNELS_OWN or not os.path.isdir(path):
            self._bind(path)
        elif self._overlay(path, lambda lower: lower.symlink_to(path)):
            for mount in below:
                if below.isdisjoint(mount.parents):
                    self._mirror(mount)
        # Without privileges, a folder with a mount in it is overlaid one entry at a time.
        elif below and self._overlay(path, lambda lower: _outline(path, lower)):
            for entry in path.iterdir():
                if not os.path.islink(entry):
                    self._mirror(entry)
        else:
            self._bind(path)

    def _overlay(self, path: Path, make_lower: Callable[[Path], None]) -> bool:
        layer = Path(tempfile.mkdtemp(dir=self.memory))
        try:
            make_lower(layer / "lower")
            for folder in ("upper", "work"):
                (layer / folder).mkdir()
            for place in self._places:
                if place.is_relative_to(path):
                    (layer / "upper" / place.relative_to(path)).mkdir(parents=True, exist_ok=True)
            os.chdir(layer)  # The options have no way to quote a path.
            _mount("overlay", self._root / path.relative_to("/"), "overlay", options=_OVERLAY)
        except OSError:
            return False
        self.layers[path] = layer / "upper"
        return True

    def _bind(self, path: Path, flags: int = _MS_BIND | _MS_REC) -> None:
        with suppress(OSError):  # We may not look at it, and then neither may the script.
            _mount(path, self._root / path.relative_to("/"), flags=flags)


def rename(src: Any, dst: Any, **descriptors: int | None) -> None:
    """An overlay renames no older folder, and nothing into another overlay. `mv` copies."""
    try:
        posix.rename(src, dst, **descriptors)
    except OSError as error:
        is_ours = error.errno == errno.EXDEV and not any(descriptors.values())
        if not is_ours or subprocess.call(["mv", "-fT", "--", src, dst]) != 0:
            raise


def _outline(folder: Path, copy: Path) -> None:
    """Make the folder's links, and something empty to mount each other entry on."""
    copy.mkdir()
    for entry in folder.iterdir():
        if os.path.islink(entry):
            (copy / entry.name).symlink_to(entry.readlink())
        elif os.path.isdir(entry):
            (copy / entry.name).mkdir()
        else:
            (copy / entry.name).touch()


def _mount(source: Any, target: Any, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _call("mount", *names, ctypes.c_ulong(flags), options.encode())


def _set_read_only(path: Path, read_only: bool) -> None:
    """For the mount at the path, and all below it."""
    set_and_clear = (_MOUNT_ATTR_RDONLY, 0) if read_only else (0, _MOUNT_ATTR_RDONLY)
    change = struct.pack("4Q", *set_and_clear, 0, 0)
    size = ctypes.c_size_t(len(change))
    _call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, bytes(path), _AT_RECURSIVE, change, size)


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")

"""Go through folders and archives, and account for every file in them."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pgcollection.diagnose.model import UnreadableError

LOG_NAME = re.compile(r"\.(log|out|err|txt)\b")
_HEAD_BYTES = 4096  # What `peek` shows of a file.
_MAX_FOLDERS = 64  # Each is a level of recursion.
_MAX_NESTING = 4  # As in a gzipped log in a gzipped tar file, with one to spare.
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"BZh": bz2, b"\xfd7z": lzma}
_ZSTD_LZ4_7Z_RAR = (b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"7z\xbc\xaf", b"Rar!")
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".distcp", ".bin", ".npz")  # They are zip files too.
_RESTART = re.compile(r"attempt_[1-9]\d*")  # torchrun's.
_SET_ASIDE = re.compile(r"previous(-\d+)?")  # Our recorder's.
# An encrypted zip file raises RuntimeError.
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, tarfile.TarError)


class Walk:
    def __init__(self, read: Callable[[Path, io.BufferedReader], bool], notes: list[str]) -> None:
        """`read` gets each file unpacked, and says whether it is evidence."""
        self.unread: list[str] = []  # Each with its reason. They may hold anything.
        self.foreign: list[Path] = []
        self._read, self._notes, self._seen = read, notes, set[Path]()

    def add(self, path: Path) -> None:
        if path == Path("-"):
            return self._try(Path("standard input"), lambda: sys.stdin.buffer)
        if not os.path.exists(path):
            raise UnreadableError(f"{path}: there is no such file or folder that you may see")
        if path.resolve() not in self._seen:
            self._seen.add(path.resolve())
            self._add_folder(path) if path.is_dir() else self._try(path, partial(path.open, "rb"))

    def _add_folder(self, folder: Path) -> None:
        try:
            entries = {path: (path.is_dir(), path.is_file()) for path in sorted(folder.iterdir())}
        except OSError as error:
            return self.unread.append(f"{folder} cannot be listed ({error.strerror})")
        for path, (is_folder, is_file) in entries.items():
            is_restart = _RESTART.fullmatch(path.name) and folder / "attempt_0" in entries
            if not os.path.exists(path) or len(path.parts) > _MAX_FOLDERS:
                self.unread.append(f"{path} is a link to nothing, or lies too deep")
            elif _is_hidden(path) or not (is_folder or is_file):  # A pipe might never end.
                self.foreign.append(path)
            elif is_restart or (_SET_ASIDE.fullmatch(path.name) and any(path.glob("rank-*.jsonl"))):
                launch = "a restart" if is_restart else "an earlier launch"
                self._notes.append(f"{path} holds {launch}, which is read only if you pass it.")
            else:
                self.add(path)

    def _try(self, path: Path, open_: Callable[[], Any], depth: int = 0) -> None:
        try:
            with open_() as file:
                self._unpack(path, io.BufferedReader(file, _HEAD_BYTES), depth)
        except UnreadableError as error:
            self.unread.append(f"{path} {error}")
        except (*_DAMAGE, zipfile.BadZipFile) as error:
            reason = getattr(error, "strerror", None) or error
            self.unread.append(f"{path} cannot be read to its end ({reason})")

    def _unpack(self, path: Path, file: io.BufferedReader, depth: int) -> None:
        if (head := file.peek()).startswith(codecs.BOM_UTF8):
            file.read(len(codecs.BOM_UTF8))
        if depth > _MAX_NESTING or head.startswith(_ZSTD_LZ4_7Z_RAR):
            raise UnreadableError("is packed in a way that is not read here: unpack it first")
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UnreadableError("is not UTF-8: convert it, as with iconv -f UTF-16 -t UTF-8")
        if module := _DECOMPRESSORS.get(head[:3]):
            inner = path.with_suffix("") if path.suffix in (".gz", ".bz2", ".xz") else path
            self._try(inner, partial(module.open, file), depth + 1)
        elif head.startswith(b"PK\x03\x04") and path.suffix not in _CHECKPOINTS:
            with zipfile.ZipFile(file) as zipped:
                for name in sorted(name for name in zipped.namelist() if not name.endswith("/")):
                    self._add_member(path, name, partial(zipped.open, name), depth)
        elif head[257:262] == b"ustar":
            with tarfile.open(fileobj=file, mode="r|") as tar:
                for member in filter(tarfile.TarInfo.isfile, tar):
                    self._add_member(path, member.name, partial(tar.extractfile, member), depth)
        elif not self._read(path, file):
            self.foreign.append(path)

    def _add_member(self, archive: Path, member: str, open_: Callable[[], Any], depth: int) -> None:
        name = Path(member)
        is_earlier = _SET_ASIDE.fullmatch(name.parent.name) and name.suffix == ".jsonl"
        if is_earlier or any(map(_RESTART.fullmatch, name.parent.parts)):
            self._notes.append(f"{archive / name} is of another launch, and was passed over.")
        elif _is_hidden(name):
            self.foreign.append(archive / name)
        else:
            self._try(archive / name, open_, depth + 1)


def _is_hidden(path: Path) -> bool:
    """As a draft is, or git's folder, or an environment."""
    return path.name.startswith(".") and not LOG_NAME.search(path.name)

"""Go through folders and archives, and give each file to the reader of what it holds."""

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
from typing import IO, Any

from pgcollection.diagnose.model import ForeignError, GroupTable, Trace, UnreadableError
from pgcollection.diagnose.recording.trace_writer import MAGIC
from pgcollection.diagnose.sources import flight, stacks
from pgcollection.diagnose.sources.logs.reader import LogReader
from pgcollection.diagnose.sources.traces import read_trace

STANDARD_INPUT = Path("-")
_HEAD_BYTES = 4096
_MAX_DUMP_BYTES = 256 << 20
"""Fifty times a dump of the usual 2,000 calls. It is loaded whole."""
_MAX_FOLDERS = 64
_MAX_NESTING = 4
"""As in a gzipped log in a gzipped tar file, with one to spare."""
_DUMP = re.compile(rb'(\x80|\s*\{).*?(pg_config|comm_lib_version|"collective_seq_id")', re.DOTALL)
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_REFUSED = {
    (b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"7z\xbc\xaf", b"Rar!"): "unpack it first",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "convert it, as with iconv -f UTF-16 -t UTF-8",
}
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".distcp", ".bin", ".npz")  # They are zip files too.
_LOG_NAME = re.compile(r"\.(log|out|err|txt)\b")
_RESTART = re.compile(r"attempt_[1-9]\d*")
_SET_ASIDE = re.compile(r"previous(-\d+)?")
# An encrypted zip file raises RuntimeError.
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError)


class Files:
    def __init__(self) -> None:
        self.table = GroupTable()
        self.traces: dict[Path, Trace] = {}
        self.dumps: dict[Path, flight.Dump] = {}
        self.snapshots: dict[Path, stacks.Snapshot] = {}
        self.logs = LogReader()
        self.has_log = False
        self.notes: list[str] = []
        self.unread: list[str] = []
        """Each with its reason. They may hold anything, unlike the foreign ones."""
        self.foreign: list[Path] = []
        self._seen: set[Path] = set()

    def add(self, path: Path) -> None:
        if path == STANDARD_INPUT:
            self._try(Path("standard input"), lambda: sys.stdin.buffer)
        elif not os.path.exists(path):
            raise UnreadableError(
                f"cannot list or read {path}: there is no such file or folder that you may see"
            )
        elif path.resolve() not in self._seen:
            self._seen.add(path.resolve())
            if path.is_dir():
                self._add_folder(path)
            else:
                self._try(path, lambda: path.open("rb"))

    def _add_folder(self, folder: Path) -> None:
        try:
            entries = {path: (path.is_dir(), path.is_file()) for path in sorted(folder.iterdir())}
        except OSError as error:
            return self.unread.append(f"{folder} cannot be listed ({error.strerror})")
        for path, (is_folder, is_file) in entries.items():
            if path.is_symlink() and not os.path.exists(path):
                self.unread.append(f"{path} is a link to nothing")
            elif not is_folder and not is_file:  # A pipe or a device might never end.
                self.foreign.append(path)
            elif len(path.parts) > _MAX_FOLDERS:
                self.unread.append(f"{path} lies in more than {_MAX_FOLDERS} folders")
            elif not self._is_left_out(path, is_folder):
                self.add(path)

    def _is_left_out(self, path: Path, is_folder: bool) -> bool:
        """What is hidden is a draft, or git's, or an environment."""
        if path.name.startswith(".") and (is_folder or not _LOG_NAME.search(path.name)):
            self.foreign.append(path)
        elif _RESTART.fullmatch(path.name) and path.with_name("attempt_0").is_dir():
            self.notes.append(f"{path} holds a restart of the job, and was passed over.")
        elif is_folder and _SET_ASIDE.fullmatch(path.name) and any(path.glob("rank-*.jsonl")):
            self.notes.append(f"{path} holds an earlier launch: pass it for an earlier failure.")
        else:
            return False
        return True

    def _try(self, path: Path, open_: Callable[[], Any], depth: int = 0) -> None:
        try:
            with open_() as file:
                self._unpack(path, io.BufferedReader(file, _HEAD_BYTES), depth)
        except ForeignError:
            self.foreign.append(path)
        except UnreadableError as error:
            self.unread.append(f"{path} {error}")
        except (*_DAMAGE, tarfile.TarError, zipfile.BadZipFile) as error:
            reason = getattr(error, "strerror", None) or error
            self.unread.append(f"{path} cannot be read to its end ({reason})")

    def _unpack(self, path: Path, file: io.BufferedReader, depth: int) -> None:
        head = file.peek(_HEAD_BYTES)
        decompress = next(
            (f for magic, f in _DECOMPRESSORS.items() if head.startswith(magic)), None
        )
        if depth > _MAX_NESTING:
            raise UnreadableError("lies in too many archives: unpack it first")
        if decompress:
            inner = path.with_suffix("") if path.suffix in (".gz", ".bz2", ".xz") else path
            self._try(inner, lambda: decompress(file), depth + 1)
        elif head.startswith(b"PK\x03\x04") and path.suffix not in _CHECKPOINTS:
            with zipfile.ZipFile(file) as zipped:
                for name in sorted(zipped.namelist()):
                    if not name.endswith("/") and self._is_wanted(path, name):
                        self._try(path / name, partial(zipped.open, name), depth + 1)
        elif head[257:262] == b"ustar":
            with tarfile.open(fileobj=file, mode="r|") as tar:
                for member in tar:
                    if member.isfile() and self._is_wanted(path, member.name):
                        self._try(path / member.name, partial(tar.extractfile, member), depth + 1)
        else:
            self._read(path, file, head)

    def _is_wanted(self, archive: Path, name: str) -> bool:
        member = Path(name)
        is_earlier = _SET_ASIDE.fullmatch(member.parent.name) and member.suffix == ".jsonl"
        if is_earlier or any(map(_RESTART.fullmatch, member.parent.parts)):
            self.notes.append(f"{archive / name} is of another launch, and was passed over.")
            return False
        return not self._is_left_out(archive / name, is_folder=False)

    def _read(self, path: Path, file: io.BufferedReader, head: bytes) -> None:
        if head.startswith(codecs.BOM_UTF8):
            head = head[len(file.read(len(codecs.BOM_UTF8))) :]
        if not head and re.search(r"\D\d+(\.jsonl?)?$", path.name):
            raise UnreadableError("is empty, and may be a rank's that could not be written")
        self.logs.builder.job.has_empty_file |= not head and bool(_LOG_NAME.search(path.name))
        for magics, remedy in _REFUSED.items():
            if head.startswith(magics):
                raise UnreadableError(f"is in a form that is not read here: {remedy}")
        if head.startswith(f'["{MAGIC}"'.encode()):
            lines = iter(partial(file.readline, _MAX_DUMP_BYTES), b"")
            self.traces[path], problem = read_trace(lines, self.table)
            self.unread += [f"{path} {problem}"] if problem else []
        elif re.match(rb'\[\s*"' + stacks.MAGIC.encode(), head):
            self.snapshots[path] = stacks.read_snapshot(_whole(file))
        elif _DUMP.match(head) and (b"version" in head or b"entries" in head):
            self.dumps[path] = flight.read_dump(_whole(file), path.name)
        elif b"\0" in head.strip(b"\0") and not _LOG_NAME.search(path.name):
            raise ForeignError
        elif self.logs.read(str(path), file):
            self.has_log = True
        elif b"\0" in head:
            raise UnreadableError("is not text")
        else:
            raise ForeignError


def _whole(file: IO[bytes]) -> bytes:
    content = io.BytesIO()
    while chunk := file.read(1 << 20):
        content.write(chunk)
        if content.tell() > _MAX_DUMP_BYTES:
            raise UnreadableError(f"is larger than {_MAX_DUMP_BYTES >> 20} MiB")
    return content.getvalue()

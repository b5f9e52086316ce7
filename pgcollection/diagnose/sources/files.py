"""Go through folders and archives, and give each file to the reader of what it holds."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import pickle
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pgcollection.diagnose.model import Evidence, Trace, UnreadableError
from pgcollection.diagnose.recording.trace_writer import MAGIC
from pgcollection.diagnose.sources import flight, stacks
from pgcollection.diagnose.sources.logs import nccl
from pgcollection.diagnose.sources.logs.builder import Log
from pgcollection.diagnose.sources.traces import MALFORMED, read_trace

_LOG_NAME = re.compile(r"\.(log|out|err|txt)\b")
_HIDDEN = re.compile(r"(?!.*\.(log|out|err|txt)\b)\.")  # A draft, git's folder, an environment.
_HEAD_BYTES = 4096  # What `peek` shows of a file.
_MAX_LOADED_MIB = 256  # Fifty times a dump of the usual 2,000 calls.
_DUMP = re.compile(rb'(\x80|\s*\{).*?(pg_config|comm_lib_version|"collective_seq_id")', re.DOTALL)
_MAX_FOLDERS = 64  # Each is a level of recursion.
_MAX_NESTING = 4  # As in a gzipped log in a gzipped tar file, with one to spare.
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"BZh": bz2, b"\xfd7z": lzma}
_ZSTD_LZ4_7Z_RAR = (b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"7z\xbc\xaf", b"Rar!")
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".distcp", ".bin", ".npz")  # They are zip files too.
_RESTART = re.compile(r"attempt_[1-9]\d*")  # torchrun's.
_SET_ASIDE = re.compile(r"previous(-\d+)?")  # Our recorder's.
_BAD_ARCHIVE = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


class Files:
    def __init__(self, evidence: Evidence) -> None:
        self.log, self.has_log = Log(evidence), False
        self.traces: dict[Path, Trace] = {}
        self.dumps: dict[Path, flight.Dump] = {}
        self.snapshots: dict[Path, stacks.Snapshot] = {}
        self.foreign: list[Path] = []  # Those that are no evidence of any kind.
        self._evidence, self._seen = evidence, set[Path]()

    def add(self, path: Path) -> None:
        if path == Path("-"):
            return self._try(Path("standard input"), lambda: sys.stdin.buffer)
        if not os.path.exists(path):
            raise UnreadableError(f"{path}: there is no such file or folder that you may see")
        if path.resolve() not in self._seen:
            self._seen.add(path.resolve())
            if path.is_dir():
                return self._add_folder(path)
            self._try(path, partial(path.open, "rb"))

    def _add_folder(self, folder: Path) -> None:
        try:
            entries = {path: (path.is_dir(), path.is_file()) for path in sorted(folder.iterdir())}
        except OSError as error:
            return self._evidence.add_unread(folder, f"cannot be listed ({error.strerror})")
        for path, (is_folder, is_file) in entries.items():
            is_restart = _RESTART.fullmatch(path.name) and folder / "attempt_0" in entries
            if not os.path.exists(path) or len(path.parts) > _MAX_FOLDERS:
                self._evidence.add_unread(path, "is a link to nothing, or lies too deep")
            elif _HIDDEN.match(path.name) or not (is_folder or is_file):  # A pipe might never end.
                self.foreign.append(path)
            elif is_restart or (_SET_ASIDE.fullmatch(path.name) and any(path.glob("rank-*.jsonl"))):
                launch = "a restart" if is_restart else "an earlier launch"
                self._evidence.notes.append(f"{path} holds {launch}, and was passed over.")
            else:
                self.add(path)

    def _try(self, path: Path, open_: Callable[[], Any], depth: int = 0) -> None:
        try:
            with open_() as file:
                self._unpack(path, io.BufferedReader(file, _HEAD_BYTES), depth)
        except UnreadableError as error:
            self._evidence.add_unread(path, str(error))
        except (*_BAD_ARCHIVE, *MALFORMED, pickle.UnpicklingError, MemoryError) as error:
            self._evidence.add_unread(path, f"is truncated or damaged ({error!r:.80})")
        except (OSError, RuntimeError) as error:  # An encrypted zip file raises the second.
            self._evidence.add_unread(path, f"cannot be read ({error})")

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
        else:
            self._read(path, file)

    def _add_member(self, archive: Path, member: str, open_: Callable[[], Any], depth: int) -> None:
        name = Path(member)
        is_earlier = _SET_ASIDE.fullmatch(name.parent.name) and name.suffix == ".jsonl"
        if is_earlier or any(map(_RESTART.fullmatch, name.parent.parts)):
            self._evidence.notes.append(f"{archive / name}, of another launch, was passed over.")
        elif _HIDDEN.match(name.name):
            self.foreign.append(archive / name)
        else:
            self._try(archive / name, open_, depth + 1)

    def _read(self, path: Path, file: io.BufferedReader) -> None:
        head = file.peek()
        may_be_log = _LOG_NAME.search(path.name) or b"\0" not in head.strip(b"\0")
        if not head and re.search(r"\D\d+(\.jsonl?)?$", path.name):
            raise UnreadableError("is empty, and may be a rank's that could not be written")
        if head.startswith(f'["{MAGIC}"'.encode()):
            lines = iter(partial(file.readline, _MAX_LOADED_MIB << 20), b"")
            self.traces[path], problem = read_trace(lines)
            if problem:
                raise UnreadableError(problem)
        elif re.match(rb'\[\s*"' + stacks.MAGIC.encode(), head):
            self.snapshots[path] = stacks.read_snapshot(_whole(file))
        elif _DUMP.match(head) and (b"version" in head or b"entries" in head):
            self.dumps[path] = flight.read_dump(_whole(file), path.name)
        elif re.match(rb'\s*\{\s*"nccl_version"[^[]*"communicators"', head):
            self.has_log = True
            for communicator in json.loads(_whole(file))["communicators"]:
                nccl.read_communicator(communicator, self.log)
        elif may_be_log and self.log.read(path, file):
            self.has_log = True
        elif b"\0" in head and may_be_log:
            raise UnreadableError("is not text")
        else:
            self.foreign.append(path)


def _whole(file: io.BufferedReader) -> bytes:
    content = bytearray()
    while chunk := file.read(1 << 20):
        content += chunk
        if len(content) > _MAX_LOADED_MIB << 20:
            raise UnreadableError(f"is larger than {_MAX_LOADED_MIB} MiB")
    return bytes(content)

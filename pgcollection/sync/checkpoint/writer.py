"""Write a checkpoint so that the folder holds the earlier one or the new one at every moment.

New files are written to a hidden folder and have names of their own. The config and the index then
become links through one more link, and replacing that one switches both. A file system without
links has them replaced one after the other. Tidying ends whatever a save has left.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from pgcollection.sync.checkpoint.folder import (
    CONFIG,
    INDEX,
    SINGLE_FILE,
    indexed_files,
    weight_files,
)
from pgcollection.sync.models import NamedTensors

_STAGE = ".saving"
_OWN_FILE = re.compile(r"model-[0-9a-f]{8}-\d{5}\.safetensors")


class CheckpointWriter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._stage = folder, folder / _STAGE
        self._tag = uuid.uuid4().hex[:8]
        self._shards: list[str] = []
        self._file_of: dict[str, str] = {}
        self._total_bytes = 0

    def __enter__(self) -> "CheckpointWriter":
        self._tidy()
        for version in ("old", "new"):
            (self._stage / version).mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # the first error is the one to report, and the next save tidies
            self._tidy()

    def add(self, named: NamedTensors) -> None:
        """Write one more file."""
        path = self._stage / self._shard_name(len(self._shards) + 1)
        path.touch()
        mode = path.stat().st_mode
        save_file(dict(named), path, metadata={"format": "pt"})
        path.chmod(mode)  # safetensors ignores the umask, and lets only the owner read
        _flush(path)
        self._shards.append(path.name)
        for name, tensor in named:
            self._file_of[name] = path.name
            self._total_bytes += tensor.nbytes

    def commit(self, config: Mapping[str, Any]) -> None:
        folder, new = self._folder, self._stage / "new"
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._file_of}
        self._write(new / CONFIG, _as_json(config))
        self._write(new / INDEX, _as_json(index))
        has_links = self._has_links()
        if has_links and (folder / SINGLE_FILE).exists():
            self._index_single_file()
        for name in self._shards:
            (self._stage / name).replace(folder / name)
        _flush(folder)
        has_earlier = (folder / INDEX).exists()
        for name in (CONFIG, INDEX) if has_earlier else ():
            self._write(self._stage / "old" / name, (folder / name).read_bytes())
        if has_links and has_earlier:
            self._switch_both()
        else:
            (new / CONFIG).replace(folder / CONFIG)
            (new / INDEX).replace(folder / INDEX)
            (folder / SINGLE_FILE).unlink(missing_ok=True)
        _flush(folder)
        self._tidy()

    def _tidy(self) -> None:
        """Turn the links back into files, and remove the shards that the index does not name."""
        folder, stage = self._folder, self._stage
        for name in (CONFIG, INDEX):
            if (folder / name).is_symlink() and (folder / name).readlink().parts[0] == _STAGE:
                (stage / "current" / name).replace(folder / name)
        live, earlier = indexed_files(folder), indexed_files(stage / "old")
        for path in list(folder.glob("*.safetensors")):
            if path.name not in live and (path.name in earlier or _OWN_FILE.fullmatch(path.name)):
                path.unlink()
        if stage.exists():
            shutil.rmtree(stage)

    def _has_links(self) -> bool:
        try:
            self._link(self._stage / "current", "old")
        except OSError:  # as on some mounts of object stores
            return False
        return True

    def _index_single_file(self) -> None:
        """Make it an indexed shard, for transformers prefers it to any index."""
        single, shard = self._folder / SINGLE_FILE, self._folder / self._shard_name(0)
        file_of: dict[str, str] = {}
        for name in weight_files(self._folder):
            is_single = (self._folder / name).resolve() == single.resolve()
            with safe_open(self._folder / name, framework="pt") as file:
                file_of |= dict.fromkeys(file.keys(), shard.name if is_single else name)
        index = {"metadata": {}, "weight_map": file_of}
        shard.symlink_to(SINGLE_FILE)
        self._write(self._folder / INDEX, _as_json(index))
        single.replace(shard)

    def _switch_both(self) -> None:
        for name in (CONFIG, INDEX):
            self._link(self._folder / name, f"{_STAGE}/current/{name}")
        self._link(self._stage / "current", "new")
        _flush(self._stage)

    def _link(self, path: Path, target: str) -> None:
        (draft := self._stage / "draft").symlink_to(target)
        draft.replace(path)

    def _write(self, path: Path, content: bytes) -> None:
        (draft := self._stage / "draft").write_bytes(content)
        _flush(draft)
        draft.replace(path)

    def _shard_name(self, number: int) -> str:
        return f"model-{self._tag}-{number:05}.safetensors"


def _as_json(fields: Mapping[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # which some network file systems cannot flush
            raise
    finally:
        os.close(descriptor)

"""Write a checkpoint so that the folder holds the earlier one or the new one at every moment.

The new shards get names of their own. The files that a loader opens first then become links through
``.saving/current``, and replacing that one link switches them all. `tidy` turns them back into
files, and so also ends whatever an interrupted save has left.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load_file, save_file

from pgcollection.sync.checkpoint.folder import CONFIG, INDEX, SINGLE_FILE, indexed_files
from pgcollection.sync.models import NamedTensors

_STAGE = ".saving"
_OWN_FILE = re.compile(r"model-[0-9a-f]{8}-\d{5}\.safetensors")


class CheckpointWriter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._stage = folder, folder / _STAGE
        self._tag = uuid.uuid4().hex[:8]
        self._shards: list[Path] = []
        self._file_of: dict[str, str] = {}
        self._total_bytes = 0

    def __enter__(self) -> "CheckpointWriter":
        tidy(self._folder)
        for version in ("old", "new"):
            (self._stage / version).mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # the first error is the one to report, and the next save tidies
            tidy(self._folder)

    def add(self, named: NamedTensors) -> None:
        """Write one more file."""
        if not named:
            return
        path = self._stage / f"model-{self._tag}-{len(self._shards) + 1:05}.safetensors"
        path.touch()
        mode = path.stat().st_mode
        save_file(dict(named), path, metadata={"format": "pt"})
        path.chmod(mode)  # safetensors ignores the umask, and lets only the owner read
        _flush(path)
        self._shards.append(path)
        for name, tensor in named:
            self._file_of[name] = path.name
            self._total_bytes += tensor.nbytes

    def commit(self, config: Mapping[str, object]) -> None:
        folder, stage = self._folder, self._stage
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._file_of}
        self._write(stage / "new" / CONFIG, _as_json(config))
        self._write(stage / "new" / INDEX, _as_json(index))
        if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in indexed_files(folder):
            # vLLM would load the new shards as well, unless an index names the files.
            file_of = dict.fromkeys(load_file(folder / SINGLE_FILE), SINGLE_FILE)
            self._write(folder / INDEX, _as_json({"metadata": {}, "weight_map": file_of}))
        if has_earlier := (folder / INDEX).exists():
            for name in (CONFIG, INDEX):
                self._write(stage / "old" / name, (folder / name).read_bytes())
        for path in self._shards:
            path.replace(folder / path.name)
        _flush(folder)
        if has_earlier and self._link_earlier_files():
            self._link(stage / "current", "new")
        else:
            (stage / "current").mkdir()
            for name in (INDEX, CONFIG):
                (stage / "new" / name).replace(stage / "current" / name)
        _flush(stage)
        tidy(folder)
        _flush(folder)

    def _link_earlier_files(self) -> bool:
        """False if the file system lacks links, as some mounts of object stores do."""
        single, old = self._folder / SINGLE_FILE, self._stage / "old"
        try:
            if single.exists():
                (old / SINGLE_FILE).hardlink_to(single.resolve())
            self._link(self._stage / "current", "old")
        except OSError:
            return False
        for name in os.listdir(old):
            self._link(self._folder / name, f"{_STAGE}/current/{name}")
        return True

    def _link(self, path: Path, target: str) -> None:
        (draft := self._stage / "draft").symlink_to(target)
        draft.replace(path)

    def _write(self, path: Path, content: bytes) -> None:
        (draft := self._stage / "draft").write_bytes(content)
        _flush(draft)
        draft.replace(path)


def tidy(folder: Path) -> None:
    """Put the current files in their places, and remove the shards that the index does not name."""
    stage, current = folder / _STAGE, folder / _STAGE / "current"
    if not stage.exists():
        return
    if (current / CONFIG).exists():
        # Without links they are replaced in turn, and meanwhile a changed config must be absent.
        config = folder / CONFIG
        if config.exists() and config.read_bytes() != (current / CONFIG).read_bytes():
            config.unlink()
        for name in (SINGLE_FILE, INDEX):
            if (current / name).exists():
                (current / name).replace(folder / name)
        if SINGLE_FILE not in indexed_files(folder):
            (folder / SINGLE_FILE).unlink(missing_ok=True)
        (current / CONFIG).replace(config)
    live, earlier = indexed_files(folder), indexed_files(stage / "old")
    for path in list(folder.glob("*.safetensors")):
        if path.name not in live and (path.name in earlier or _OWN_FILE.fullmatch(path.name)):
            path.unlink()
    shutil.rmtree(stage)


def _as_json(fields: Mapping[str, object]) -> bytes:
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

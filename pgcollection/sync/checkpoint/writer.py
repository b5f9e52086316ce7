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
        self._write(stage / "new" / CONFIG, config)
        self._write(stage / "new" / INDEX, index)
        if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in indexed_files(folder):
            # vLLM would load the new shards as well, unless an index names the files.
            file_of = dict.fromkeys(load_file(folder / SINGLE_FILE), SINGLE_FILE)
            self._write(folder / INDEX, {"metadata": {}, "weight_map": file_of})
        self._write(stage / INDEX, {"weight_map": dict(enumerate(indexed_files(folder)))})
        for path in self._shards:
            path.replace(folder / path.name)
        _flush(folder)
        if (folder / INDEX).exists() and self._has_links():
            for name in os.listdir(stage / "old"):
                self._link(folder / name, f"{_STAGE}/current/{name}")
            self._link(stage / "current", "new")
        else:
            (stage / "new").replace(stage / "current")
        _flush(stage)
        tidy(folder)
        _flush(folder)

    def _has_links(self) -> bool:
        """If so, ``current`` now leads to the earlier files. Mounts of object stores lack them."""
        try:
            for name in (CONFIG, INDEX, SINGLE_FILE):
                if (self._folder / name).exists():
                    os.link((self._folder / name).resolve(), self._stage / "old" / name)
            self._link(self._stage / "current", "old")
        except OSError:
            return False
        return True

    def _link(self, path: Path, target: str) -> None:
        (draft := self._stage / "draft").symlink_to(target)
        draft.replace(path)

    def _write(self, path: Path, fields: Mapping[str, object]) -> None:
        (draft := self._stage / "draft").write_text(json.dumps(fields, indent=2) + "\n")
        _flush(draft)
        draft.replace(path)


def tidy(folder: Path) -> None:
    """Put the current files in their places, and remove the shards that the index does not name."""
    stage, current = folder / _STAGE, folder / _STAGE / "current"
    if not stage.exists():
        return
    # Without links they are replaced in turn. Meanwhile no config must go with the wrong tensors.
    config, next_config = folder / CONFIG, current / CONFIG
    if config.exists() and next_config.exists() and config.read_bytes() != next_config.read_bytes():
        config.unlink()
    for name in (SINGLE_FILE, INDEX):
        if (current / name).exists():
            (current / name).replace(folder / name)
    live, earlier = indexed_files(folder), indexed_files(stage)
    for path in list(folder.glob("*.safetensors")):
        if path.name not in live and (path.name in earlier or _OWN_FILE.fullmatch(path.name)):
            path.unlink()
    if next_config.exists():
        next_config.replace(config)
    shutil.rmtree(stage)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # which some network file systems cannot flush
            raise
    finally:
        os.close(descriptor)

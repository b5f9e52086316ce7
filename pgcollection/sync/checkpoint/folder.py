"""Read the folder of a Hugging Face checkpoint, and replace what it holds at once.

A save gives its shards names of their own. The files that a loader opens first then become links
through ``.saving/current``, and replacing that one link switches them all. `tidy` turns them back
into files, and so also ends whatever an interrupted save has left.

Without symbolic links, as on some mounts of object stores, nothing can switch two files at once.
The new ones then wait in ``.saving/current``, where `Checkpoint` finds them, and are moved in turn.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from pgcollection.sync.config import read_given_config
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.models import NamedTensors

CONFIG, INDEX, SINGLE_FILE = "config.json", "model.safetensors.index.json", "model.safetensors"
_STAGE, _CURRENT = ".saving", ".saving/current"
_OWN_FILE = re.compile(r"model-[0-9a-f]{8}-\d{5}\.safetensors")
# It is no JSON, so that no loader takes one checkpoint's config for the other's tensors.
_INTERRUPTED = f"""A save was interrupted. import_weights reads this folder, and a save repairs it.
To repair it yourself, delete any {SINGLE_FILE}, and move the files of {_CURRENT} here.
""".encode()

#: Checkpoints repeat the embedding and the output layer in each multi-token-prediction layer, and
#: old ones hold the rotary frequencies. Megatron stores none of these.
REDUNDANT = re.compile(
    r"(?P<layer>.*\.layers\.\d+\.)(embed_tokens|shared_head\.head)\.weight|.*\.rotary_emb\.inv_freq"
)


class Checkpoint:
    """Its tensors map the files, so that only what is used of them is ever read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, torch.Tensor] = {}
        try:
            config, files = _current_files(folder)
            self.fields = json.loads(config.read_bytes())
            for name in files:
                self.tensors |= load_file(folder / name)
            # from_pretrained gives what such a config leaves out its default, so nothing is open.
            if "hidden_size" in self.fields:
                self.fields.setdefault("transformers_version", None)
            self.config = read_given_config(self.fields)
        except LayoutError as error:
            raise LayoutError(f"{folder / CONFIG}: {error}") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            raise LayoutError(
                f"{folder} must be a folder with {CONFIG}, and {SINGLE_FILE} or the files that "
                f"{INDEX} lists. Reading it gave {type(error).__name__}: {error}"
            ) from error


class CheckpointWriter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._stage = folder, folder / _STAGE
        self._tag = uuid.uuid4().hex[:8]
        self._file_of: dict[str, str] = {}
        self._files = self._total_bytes = 0

    def __enter__(self) -> None:
        tidy(self._folder)
        for version in ("old", "new"):
            (self._stage / version).mkdir(parents=True)

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # the first error is the one to report, and the next save tidies
            tidy(self._folder)

    def add(self, named: NamedTensors) -> None:
        """Write one more file."""
        if not named:
            return
        self._files += 1
        path = self._stage / f"model-{self._tag}-{self._files:05}.safetensors"
        path.touch()
        mode = path.stat().st_mode
        save_file(dict(named), path, metadata={"format": "pt"})
        path.chmod(mode)  # safetensors ignores the umask, and lets only the owner read
        _flush(path)
        for name, tensor in named:
            self._file_of[name] = path.name
            self._total_bytes += tensor.nbytes

    def commit(self, config: Mapping[str, object]) -> None:
        folder, stage = self._folder, self._stage
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._file_of}
        _write(folder, stage / "new" / CONFIG, _as_json(config))
        _write(folder, stage / "new" / INDEX, _as_json(index))
        if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in _indexed_files(folder):
            # vLLM would load the new shards as well, unless an index names the files.
            file_of = dict.fromkeys(load_file(folder / SINGLE_FILE), SINGLE_FILE)
            _write(folder, folder / INDEX, _as_json({"metadata": {}, "weight_map": file_of}))
        for path in list(stage.glob("*.safetensors")):
            path.replace(folder / path.name)
        _flush(folder)
        if (folder / INDEX).exists() and _link_earlier_files(folder):
            _link(folder, _CURRENT, "new")
        else:
            (folder / _CURRENT).mkdir()  # an object store could not rename a folder
            for name in (INDEX, CONFIG):
                (stage / "new" / name).replace(folder / _CURRENT / name)
        _flush(stage)
        tidy(folder)
        _flush(folder)


def has_weights(folder: Path) -> bool:
    return (folder / SINGLE_FILE).exists() or (folder / INDEX).exists()


def tidy(folder: Path) -> None:
    """Put the current files in their places, and remove the shards that the index does not name."""
    stage, current, config = folder / _STAGE, folder / _CURRENT, folder / CONFIG
    if not stage.exists():
        return
    if (current / CONFIG).exists():
        if config.exists() and config.read_bytes() != (current / CONFIG).read_bytes():
            _write(folder, config, _INTERRUPTED)
        for name in (SINGLE_FILE, INDEX):
            if (current / name).exists():
                (current / name).replace(folder / name)
        if SINGLE_FILE not in _indexed_files(folder):
            (folder / SINGLE_FILE).unlink(missing_ok=True)
        (current / CONFIG).replace(config)
    live, earlier = _indexed_files(folder), _indexed_files(stage / "old")
    for path in list(folder.glob("*.safetensors")):
        if path.name not in live and (path.name in earlier or _OWN_FILE.fullmatch(path.name)):
            path.unlink()
    shutil.rmtree(stage)


def _current_files(folder: Path) -> tuple[Path, list[str]]:
    """The config, and the names of the files that have the tensors."""
    current, indexed = folder / _CURRENT, _indexed_files(folder)
    if (current / CONFIG).exists():
        return current / CONFIG, _indexed_files(current) or indexed
    # A single file takes precedence over an index, unless it is one of the index's files.
    if SINGLE_FILE in indexed or (indexed and not (folder / SINGLE_FILE).exists()):
        return folder / CONFIG, indexed
    return folder / CONFIG, [SINGLE_FILE]


def _indexed_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return []
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))


def _link_earlier_files(folder: Path) -> bool:
    """Returns False if the file system has no symbolic links."""
    single, old = folder / SINGLE_FILE, folder / _STAGE / "old"
    for name in (INDEX, CONFIG):
        _write(folder, old / name, (folder / name).read_bytes())
    try:
        _link(folder, _CURRENT, "old")
    except OSError:
        return False
    if single.exists():
        with _replacing(folder, old / SINGLE_FILE) as draft:
            try:
                draft.hardlink_to(single.resolve())
            except OSError:
                shutil.copy(single, draft)
                _flush(draft)
    for name in os.listdir(old):
        _link(folder, name, f"{_CURRENT}/{name}")
    return True


@contextmanager
def _replacing(folder: Path, path: Path) -> Iterator[Path]:
    """What the block makes of a draft takes the place of ``path``."""
    draft = folder / _STAGE / "draft"
    draft.unlink(missing_ok=True)  # a killed save may have left a link there
    yield draft
    draft.replace(path)


def _link(folder: Path, name: str, target: str) -> None:
    with _replacing(folder, folder / name) as draft:
        draft.symlink_to(target)


def _write(folder: Path, path: Path, content: bytes) -> None:
    with _replacing(folder, path) as draft:
        draft.write_bytes(content)
        _flush(draft)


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

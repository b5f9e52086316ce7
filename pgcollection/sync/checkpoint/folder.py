"""Open the folder of a Hugging Face checkpoint."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from pgcollection.sync.errors import LayoutError

CONFIG, INDEX, SINGLE_FILE = "config.json", "model.safetensors.index.json", "model.safetensors"

#: Checkpoints repeat the embedding and the output layer in each multi-token-prediction layer, and
#: old ones hold the rotary frequencies. Megatron stores none of these.
REDUNDANT = re.compile(
    r"(?P<layer>.*\.layers\.\d+\.)(embed_tokens|shared_head\.head)\.weight|.*\.rotary_emb\.inv_freq"
)


class Checkpoint:
    """It reads no tensor until it is asked to. Its files close with ``open_files``."""

    def __init__(self, folder: Path, open_files: ExitStack) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}
        try:
            self.fields = json.loads((folder / CONFIG).read_bytes())
            for name in weight_files(folder):
                file = open_files.enter_context(safe_open(folder / name, framework="pt"))
                self._files |= dict.fromkeys(file.keys(), file)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            raise LayoutError(
                f"{folder} must be a folder with {CONFIG}, and {SINGLE_FILE} or the files that "
                f"{INDEX} lists. Reading it gave {type(error).__name__}: {error}"
            ) from error
        self.slices = {name: file.get_slice(name) for name, file in self._files.items()}
        # from_pretrained gives what such a config leaves out its default, so nothing is open.
        if isinstance(self.fields, dict) and "hidden_size" in self.fields:
            self.fields.setdefault("transformers_version", None)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.slices[name].get_shape())

    def read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor


def has_weights(folder: Path) -> bool:
    return (folder / SINGLE_FILE).exists() or (folder / INDEX).exists()


def weight_files(folder: Path) -> list[str]:
    """A single file takes precedence over an index, unless it is one of the index's files."""
    single, indexed = folder / SINGLE_FILE, indexed_files(folder)
    is_indexed = any((folder / name).resolve() == single.resolve() for name in indexed)
    return indexed if is_indexed or (indexed and not single.exists()) else [SINGLE_FILE]


def indexed_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return []
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))

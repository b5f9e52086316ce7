"""Open the folder of a Hugging Face checkpoint."""

import json
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from pgcollection.sync.config import read_given_config
from pgcollection.sync.errors import LayoutError

CONFIG, INDEX, SINGLE_FILE = "config.json", "model.safetensors.index.json", "model.safetensors"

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
            self.fields = json.loads((folder / CONFIG).read_bytes())
            for name in weight_files(folder):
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


def has_weights(folder: Path) -> bool:
    return (folder / SINGLE_FILE).exists() or (folder / INDEX).exists()


def weight_files(folder: Path) -> list[str]:
    """A single file takes precedence over an index, unless it is one of the index's files."""
    indexed = indexed_files(folder)
    if SINGLE_FILE in indexed or (indexed and not (folder / SINGLE_FILE).exists()):
        return indexed
    return [SINGLE_FILE]


def indexed_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return []
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))

"""Write a Hugging Face checkpoint so that a failure leaves the folder's earlier one whole.

The new files have names of their own. Replacing the index, which is atomic, switches over to them.
"""

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from pgcollection.sync.checkpoint.folder import CONFIG, INDEX, SINGLE_FILE, weight_files
from pgcollection.sync.models import NamedTensors, dtype_of


class CheckpointWriter:
    def __init__(self, folder: Path, config: Any, vocab_size: int | None) -> None:
        self._folder, self._config, self._vocab_size = folder, config, vocab_size
        self._tag = uuid.uuid4().hex[:8]
        self._written: list[Path] = []  # and not yet part of the checkpoint
        self._file_of: dict[str, str] = {}
        self._total_bytes = 0
        self._dtype: str | None = None

    def add(self, named: NamedTensors) -> None:
        """Write one more file."""
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._new_file(f"model-{self._tag}-{len(self._written) + 1:05}.safetensors")
        path.touch()
        mode = path.stat().st_mode
        save_file(dict(named), path, metadata={"format": "pt"})
        path.chmod(mode)  # safetensors ignores the umask, and lets only the owner read
        _flush(path)
        self._dtype = self._dtype or dtype_of(named[0][1].dtype).name  # the embedding's
        for name, tensor in named:
            self._file_of[name] = path.name
            self._total_bytes += tensor.nbytes

    def commit(self, *, tied: bool) -> None:
        """``tied`` goes into a config that does not say, since each model type has its default."""
        earlier = {SINGLE_FILE}
        with suppress(OSError, ValueError, KeyError):  # there is none, or it is of no use
            earlier.update(weight_files(self._folder))
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._file_of}
        new_index, new_config = (
            self._draft(INDEX, index),
            self._draft(CONFIG, {"tie_word_embeddings": tied} | self._config_fields()),
        )
        new_index.replace(self._folder / INDEX)
        self._written = [new_config]
        # A single file takes precedence over an index, so it goes before the config changes.
        (self._folder / SINGLE_FILE).unlink(missing_ok=True)
        new_config.replace(self._folder / CONFIG)
        for path in self._folder.glob("*.safetensors"):
            if path.name in earlier:
                path.unlink()

    def discard(self) -> None:
        """Remove whatever `commit` has not made a part of the checkpoint."""
        for path in self._written:
            with suppress(OSError):
                path.unlink()

    def _config_fields(self) -> dict[str, Any]:
        config = self._config
        fields = (
            dict(config) if isinstance(config, Mapping) else json.loads(config.to_json_string())
        )
        if self._vocab_size and fields.get("text_config"):
            fields["text_config"] = {**fields["text_config"], "vocab_size": self._vocab_size}
        elif self._vocab_size:
            fields["vocab_size"] = self._vocab_size
        # from_pretrained would otherwise cast the weights to the dtype of an earlier checkpoint.
        fields.pop("torch_dtype", None)
        return fields | {"dtype": self._dtype}

    def _draft(self, name: str, fields: Mapping[str, Any]) -> Path:
        path = self._new_file(f".{self._tag}-{name}")
        path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
        _flush(path)
        return path

    def _new_file(self, name: str) -> Path:
        self._written.append(self._folder / name)
        return self._written[-1]


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())

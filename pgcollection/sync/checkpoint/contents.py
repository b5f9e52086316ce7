"""What a save writes besides the export: the tensors that it keeps, and a config for the whole."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any

import torch

from pgcollection.sync.agreement import JobModels
from pgcollection.sync.checkpoint.folder import REDUNDANT, Checkpoint, has_weights
from pgcollection.sync.comparison.differences import (
    against_config,
    describing,
    models_of,
    refusal_of,
)
from pgcollection.sync.config import (
    SCALE_SUFFIX,
    BlockScaling,
    fields_of,
    is_whole,
    module_of,
    read_given_config,
)
from pgcollection.sync.errors import LayoutError, listing
from pgcollection.sync.fp8 import dequantise
from pgcollection.sync.layout.pieces import EMBEDDING, OUTPUT
from pgcollection.sync.models import NamedTensors
from pgcollection.sync.planning.source import Source
from pgcollection.sync.settings import SyncSettings

# The parts of a multimodal model, each with a pattern for the names of its tensors.
_TOWERS = {"vision_config": "vision|visual", "audio_config": "audio"}
_VOCABULARY = {EMBEDDING, OUTPUT}
_MTP_KEYS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
)
_MTP_TENSOR = re.compile(r"mtp|\.eh_proj\.")
_ASIDE = re.compile("|".join([*_TOWERS.values(), "projector", _MTP_TENSOR.pattern]))


class SaveContents:
    """`gather` raises LayoutError if the save would be incomplete, or mix two models."""

    def __init__(
        self,
        exported: Mapping[str, tuple[torch.Size, torch.dtype]],
        job: JobModels,
        config: object,
        settings: SyncSettings,
    ) -> None:
        """``job`` has the model with the tensors that ``skip`` leaves out."""
        self._source = source = Source(job.sources, job.config, settings.family)
        self._model, self._settings = models_of(job.sources.values())[0], settings
        self._given, self._config = fields_of(config), job.config
        self._exported = {name: tuple(shape) for name, (shape, _) in exported.items()}
        self._dtype = next(dtype for _, dtype in exported.values() if dtype.itemsize > 1)
        self._held = self._weights_of(exported)
        if source.tied and EMBEDDING in self._held:
            self._held.add(OUTPUT)
        self._donors: list[Checkpoint] = []
        self._kept: dict[str, tuple[Checkpoint, BlockScaling | None]] = {}

    def gather(self, folder: Path, base: Path | None, open_files: ExitStack) -> None:
        """Take what the export lacks from ``base``, and then from the folder's own checkpoint."""
        _refuse_other_formats(folder)
        for path in filter(None, (base, folder if has_weights(folder) else None)):
            self._donors.append(donor := Checkpoint(path, open_files))
            self._keep_from(donor, self._check_same_model(donor))
        if missing := list(self._missing()):
            remedy = "Pass base=, a checkpoint of this model that has them"
            raise LayoutError(listing(f"the checkpoint would lack these. {remedy}:", missing))

    def batches(self) -> list[list[str]]:
        """The names of the kept tensors, for one file after another."""
        batches: list[list[str]] = []
        room = 0
        for name, (donor, _) in self._kept.items():
            size = prod(donor.shape(name)) * self._dtype.itemsize
            if size > room or not batches:
                batches.append([])
                room = self._settings.bucket_bytes
            batches[-1].append(name)
            room -= size
        return batches

    def read(self, batch: Sequence[str]) -> NamedTensors:
        named = []
        for name in batch:
            donor, scaling = self._kept[name]
            tensor, scale_name = donor.read(name), name + SCALE_SUFFIX
            if self._stays_quantised(name):
                named.append((scale_name, donor.read(scale_name)))
            elif scaling:
                whole = tuple(slice(0, size) for size in tensor.shape)
                tensor = dequantise(tensor, donor.read(scale_name), whole, scaling).to(self._dtype)
            named.append((name, tensor))
        return named

    def config(self) -> dict[str, Any]:
        """The given config, corrected to describe the saved tensors."""
        fields = self._given
        if self._donors and not is_whole(fields):
            fields = _merged(self._donors[0].fields, fields)
        text = describing(fields, self._model, self._settings.family)
        for name, shape in self._shapes().items():
            if self._source.naming.weights_of(name) == [EMBEDDING]:
                text["vocab_size"] = shape[0]
        self._count_mtp_layers(text)
        fields = fields | {"text_config": text} if fields.get("text_config") else text
        is_tied = self._source.tied and OUTPUT not in self._weights_of(self._shapes())
        for own in (fields, text):
            # from_pretrained would otherwise cast the weights to an earlier checkpoint's dtype.
            own.pop("torch_dtype", None)
            own["dtype"] = str(self._dtype).removeprefix("torch.")
            own["tie_word_embeddings"] = is_tied
            if self._config.fp8 and own.get("quantization_config"):
                own["quantization_config"] = self._quantization(own["quantization_config"])
        saved: dict[str, Any] = json.loads(json.dumps(fields))
        return saved

    def _check_same_model(self, donor: Checkpoint) -> BlockScaling | None:
        """Returns how it is quantised."""
        try:
            theirs = read_given_config(donor.fields)
        except LayoutError as error:
            raise LayoutError(f"no tensor can be kept from {donor.folder}: {error}") from error
        headline, settings = f"{donor.folder} holds another model:", self._settings
        if theirs.model_type != self._config.model_type:
            raise LayoutError(f"{headline} a {theirs.model_type}, not a {self._config.model_type}")
        found = against_config(self._model, theirs.stated, settings.family, shapes=True)
        if refusal := refusal_of(found, settings.allow_different, headline):
            raise LayoutError(refusal)
        is_tied = self._source.tied and OUTPUT not in self._weights_of(self._exported)
        if is_tied and theirs.tie_word_embeddings is False:
            raise LayoutError(f"{headline} its output layer is not tied to the embedding")
        for name, shape in self._exported.items():
            if name not in donor.slices or name.endswith(SCALE_SUFFIX):
                continue
            stored = donor.shape(name) or (1,)
            is_resized = settings.vocab_size and self._weights_of([name]) <= _VOCABULARY
            # Stacked experts may be stored transposed.
            if sorted(stored) != sorted(shape) and not is_resized:
                raise LayoutError(
                    f"{headline} its {name} is {list(stored)}, not {list(shape)}. If only the "
                    "vocabulary has changed, or is padded, pass vocab_size="
                )
        return theirs.fp8

    def _keep_from(self, donor: Checkpoint, scaling: BlockScaling | None) -> None:
        """A weight may be stored under another name than the export's, as stacked experts are."""
        written = {name.rpartition(".enorm.")[0] + "." for name in self._exported}
        kept = []
        for name in donor.slices:
            if name in self._exported or name in self._kept or name.endswith(SCALE_SUFFIX):
                continue
            redundant = REDUNDANT.fullmatch(name)
            is_stale_copy = redundant and (redundant["layer"] in written or not redundant["layer"])
            if not is_stale_copy and self._held.isdisjoint(self._weights_of([name])):
                kept.append(name)
                self._kept[name] = donor, scaling if name + SCALE_SUFFIX in donor.slices else None
        self._held |= self._weights_of(kept)
        self._check_names(donor, kept)

    def _check_names(self, donor: Checkpoint, kept: Sequence[str]) -> None:
        """A tensor that the family does not know may be an exported one under another name."""
        unknown = [name for name in kept if not (self._weights_of([name]) or _ASIDE.search(name))]
        unmatched = self._weights_of(self._exported) - self._weights_of(donor.slices) - {OUTPUT}
        if unknown and (absent := [w for w in unmatched if not w.startswith("mtp.")]):
            raise LayoutError(
                f"{donor.folder} names its tensors otherwise: it has {unknown[0]}, and no known "
                f"name for {min(absent)}. Use a folder that has the export's names"
            )

    def _missing(self) -> Iterator[str]:
        wanted = [weight for weight in self._source.weights if weight not in self._held]
        if not self._mtp_layers():  # a checkpoint is whole without them
            wanted = [weight for weight in wanted if not weight.startswith("mtp.")]
        for tensor in self._source.naming.checkpoint(wanted)[0]:
            yield f"{tensor.name}, which skip= leaves out"
        has_head = OUTPUT in self._source.weights or any("lm_head" in name for name in self._kept)
        if not has_head:  # as when a critic's value head is skipped
            yield "lm_head.weight"
        configs = [self._given, *(donor.fields for donor in self._donors)]
        towers = {key: _TOWERS[key] for key in _TOWERS if any(own.get(key) for own in configs)}
        if not towers and self._config.text_model_type not in (None, self._config.model_type):
            towers = {"default tower": "|".join(_TOWERS.values())}
        for key, pattern in towers.items():
            if not any(re.search(pattern, name) for name in self._shapes()):
                yield f"the tensors of the config's {key}"

    def _count_mtp_layers(self, text: dict[str, Any]) -> None:
        count = self._mtp_layers()
        for name, (donor, _) in self._kept.items():
            if not count and _MTP_TENSOR.search(name):
                theirs = donor.fields.get("text_config") or donor.fields
                text |= {key: theirs[key] for key in _MTP_KEYS if key in theirs}
                return
        text |= {key: count for key in _MTP_KEYS if key in text}

    def _quantization(self, given: object) -> dict[str, Any]:
        """Loaders differ in how they read a pattern, and agree on a list of whole names."""
        plain = {"lm_head"}
        for name, shape in self._shapes().items():
            if name + SCALE_SUFFIX not in self._exported and not self._stays_quantised(name):
                plain.add(module_of(name, shape) or "lm_head")
        fields = fields_of(given) | {"modules_to_not_convert": sorted(plain)}
        fields.pop("ignored_layers", None)
        return fields

    def _stays_quantised(self, name: str) -> bool:
        scaling, ours = self._kept.get(name, (None, None))[1], self._config.fp8
        return bool(scaling and ours and scaling[:3] == ours[:3])

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        exported = {n: shape for n, shape in self._exported.items() if not n.endswith(SCALE_SUFFIX)}
        return exported | {name: donor.shape(name) for name, (donor, _) in self._kept.items()}

    def _mtp_layers(self) -> int:
        return len({weight.split(".")[2] for weight in self._held if weight.startswith("mtp.")})

    def _weights_of(self, names: Sequence[str] | Mapping[str, object]) -> set[str]:
        return {weight for name in names for weight in self._source.naming.weights_of(name)}


def _refuse_other_formats(folder: Path) -> None:
    """vLLM prefers Mistral's files to ours, and no tensor could be kept from a pickle."""
    others = list(folder.glob("consolidated*.safetensors"))
    if not has_weights(folder):
        others += folder.glob("pytorch_model*.bin")
    if others:
        raise LayoutError(
            f"{min(others)} holds weights in another format, which a loader could take for the "
            "saved ones. Move it away, or save to another folder"
        )


def _merged(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config knows what no Megatron model does, such as the special tokens."""
    fields = {key: value for key, value in stored.items() if key != "quantization_config"}
    fields |= given
    if stored.get("text_config"):
        fields["text_config"] = _merged(stored["text_config"], fields_of(given.get("text_config")))
    return fields

"""What a save writes besides the export: the tensors that it keeps, and a config for the whole."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from pgcollection.sync.agreement import JobModels
from pgcollection.sync.checkpoint.folder import REDUNDANT, Checkpoint, has_weights, tidy
from pgcollection.sync.comparison import differences
from pgcollection.sync.config import SCALE_SUFFIX, BlockScaling, fields_of, is_whole, module_of
from pgcollection.sync.config_keys import Settings
from pgcollection.sync.errors import LayoutError, listing
from pgcollection.sync.fp8 import dequantise
from pgcollection.sync.layout.pieces import EMBEDDING, OUTPUT
from pgcollection.sync.models import NamedTensors
from pgcollection.sync.planning.source import Source
from pgcollection.sync.settings import SyncSettings

# The parts of a multimodal model, each with a pattern for the names of its tensors.
_TOWERS = {"vision_config": "vision|visual", "audio_config": "audio"}
_MTP_KEYS = "num_nextn_predict_layers num_mtp_layers mtp_num_hidden_layers num_mtp_modules"
_MTP_TENSOR = re.compile(r"mtp|\.eh_proj\.")
_ASIDE = re.compile("|".join([*_TOWERS.values(), "projector", _MTP_TENSOR.pattern]))


class SaveContents:
    """``job`` has the model with the tensors that ``skip`` leaves out."""

    def __init__(
        self,
        exported: Mapping[str, tuple[torch.Size, torch.dtype]],
        job: JobModels,
        config: object,
        settings: SyncSettings,
    ) -> None:
        self._source = Source(job.sources, job.config, settings.family)
        self._model, self._settings = differences.models_of(job.sources.values())[0], settings
        self._given, self._config = fields_of(config), job.config
        self._dtype = next(dtype for _, dtype in exported.values() if dtype.itemsize > 1)
        self._exported = {name: shape for name, (shape, _) in exported.items()}
        self._saved = dict(self._exported)
        self._held = self._weights_of(exported)  # by the tensors that are saved
        self._is_tied = self._source.tied and OUTPUT not in self._held
        if self._source.tied and EMBEDDING in self._held:
            self._held.add(OUTPUT)
        self.kept: dict[str, torch.Tensor] = {}
        self._to_dequantise: dict[str, tuple[torch.Tensor, BlockScaling]] = {}

    def gather(self, folder: Path, base: Path | None) -> Settings:
        """Take what the export lacks from ``base``, then from the folder, and return the config.

        Raises LayoutError if the save would be incomplete, or mix two models.
        """
        tidy(folder)
        # vLLM prefers Mistral's files to ours, and no tensor could be kept from a pickle.
        others = list(folder.glob("consolidated*.safetensors"))
        if not has_weights(folder):
            others += folder.glob("pytorch_model*.bin")
        if others:
            raise LayoutError(
                f"{min(others)} holds weights in another format, which a loader could take for the "
                "saved ones. Move it away, or save to another folder"
            )
        donors = [Checkpoint(base)] if base else []
        if has_weights(folder):
            donors.append(Checkpoint(folder))
        for donor in donors:
            self._check_same_model(donor)
            self._keep_from(donor)
        if missing := list(self._missing(donors)):
            remedy = "Pass base=, a checkpoint of this model that has them"
            raise LayoutError(listing(f"the checkpoint would lack these. {remedy}:", missing))
        return self._saved_config(donors)

    def take_kept(self) -> NamedTensors:
        """Enough of them for one file."""
        named, room = [], self._settings.bucket_bytes
        while self.kept and room > 0:
            name, tensor = self.kept.popitem()
            if name in self._to_dequantise:
                tensor = dequantise(tensor, *self._to_dequantise.pop(name)).to(self._dtype)
            named.append((name, tensor))
            room -= tensor.nbytes
        return named

    def _check_same_model(self, donor: Checkpoint) -> None:
        theirs, settings = donor.config, self._settings
        headline = f"{donor.folder} holds another model:"
        if theirs.model_type != self._config.model_type:
            raise LayoutError(f"{headline} a {theirs.model_type}, not a {self._config.model_type}")
        found = differences.against_config(self._model, theirs.stated, settings.family, shapes=True)
        if refusal := differences.refusal_of(found, settings.allow_different, headline):
            raise LayoutError(refusal)
        if self._is_tied and theirs.tie_word_embeddings is False:
            raise LayoutError(f"{headline} its output layer is not tied to the embedding")
        for name, shape in self._exported.items():
            if name not in donor.tensors or name.endswith(SCALE_SUFFIX):
                continue
            stored = donor.tensors[name].shape or (1,)
            is_resized = settings.vocab_size and self._weights_of([name]) <= {EMBEDDING, OUTPUT}
            if sorted(stored) != sorted(shape) and not is_resized:  # it may be stored transposed
                raise LayoutError(
                    f"{headline} its {name} is {list(stored)}, not {list(shape)}. If only the "
                    "vocabulary has changed, or is padded, pass vocab_size="
                )

    def _keep_from(self, donor: Checkpoint) -> None:
        """A weight may be stored under another name than the export's, as stacked experts are."""
        written = {name.rpartition(".enorm.")[0] + "." for name in self._exported}
        kept = []
        for name in donor.tensors:
            redundant = REDUNDANT.fullmatch(name)
            is_stale_copy = redundant and redundant["layer"] in (None, *written)
            is_held = name in self._saved or self._held & self._weights_of([name])
            if not (is_stale_copy or is_held or name.endswith(SCALE_SUFFIX)):
                kept.append(name)
        # A tensor that the family does not know may be an exported one under another name.
        unknown = [name for name in kept if not (self._weights_of([name]) or _ASIDE.search(name))]
        unmatched = self._weights_of(self._exported) - self._weights_of(donor.tensors) - {OUTPUT}
        if unknown and (absent := [w for w in unmatched if not w.startswith("mtp.")]):
            raise LayoutError(
                f"{donor.folder} names its tensors otherwise: it has {unknown[0]}, and no known "
                f"name for {min(absent)}. Use a folder that has the export's names"
            )
        theirs, ours = donor.config.fp8, self._config.fp8
        for name in kept:
            self.kept[name] = donor.tensors[name]
            scales = donor.tensors.get(name + SCALE_SUFFIX)
            if scales is not None and theirs and (ours is None or ours[:3] != theirs[:3]):
                self._to_dequantise[name] = scales, theirs
            elif scales is not None:
                self.kept[name + SCALE_SUFFIX] = scales
        self._saved |= {name: tensor.shape for name, tensor in self.kept.items()}
        self._held |= self._weights_of(kept)

    def _missing(self, donors: list[Checkpoint]) -> Iterator[str]:
        wanted = [weight for weight in self._source.weights if weight not in self._held]
        if not self._mtp_layers():  # a checkpoint is whole without them
            wanted = [weight for weight in wanted if not weight.startswith("mtp.")]
        for tensor in self._source.naming.checkpoint(wanted)[0]:
            yield f"{tensor.name}, which skip= leaves out"
        if OUTPUT not in self._source.weights and not any("lm_head" in name for name in self.kept):
            yield "lm_head.weight"  # as when a critic's value head is skipped
        configs = [self._given, *(donor.fields for donor in donors)]
        towers = {key: _TOWERS[key] for key in _TOWERS if any(own.get(key) for own in configs)}
        if not towers and self._config.text_model_type not in (None, self._config.model_type):
            towers = {"default tower": "|".join(_TOWERS.values())}
        for key, pattern in towers.items():
            if not any(re.search(pattern, name) for name in self._saved):
                yield f"the tensors of the config's {key}"

    def _saved_config(self, donors: list[Checkpoint]) -> Settings:
        """The given config, corrected to describe the saved tensors."""
        fields = self._given
        if donors and not is_whole(fields):
            fields = _merged(donors[0].fields, fields)
        text = differences.describing(fields, self._model, self._settings.family)
        for name, shape in self._saved.items():
            if self._weights_of([name]) == {EMBEDDING}:
                text["vocab_size"] = shape[0]
        text |= {key: self._mtp_layers() for key in _MTP_KEYS.split() if key in text}
        if not self._mtp_layers() and any(map(_MTP_TENSOR.search, self.kept)):
            for donor in reversed(donors):  # the model lacks them, so only the donor can count them
                theirs = donor.fields.get("text_config") or donor.fields
                text |= {key: theirs[key] for key in _MTP_KEYS.split() if theirs.get(key)}
        fields = fields | {"text_config": text} if fields.get("text_config") else text
        for own in (fields, text):
            # from_pretrained would otherwise cast the weights to an earlier checkpoint's dtype.
            own.pop("torch_dtype", None)
            own["dtype"] = str(self._dtype).removeprefix("torch.")
            own["tie_word_embeddings"] = self._is_tied and OUTPUT not in self._weights_of(self.kept)
            if self._config.fp8 and own.get("quantization_config"):
                own["quantization_config"] = self._quantization(own["quantization_config"])
        return dict(json.loads(json.dumps(fields)))  # so that it fails before anything is written

    def _quantization(self, given: object) -> Settings:
        """Loaders differ in how they read a pattern, and agree on a list of whole names."""
        plain = {"lm_head"}
        for name, shape in self._saved.items():
            if name + SCALE_SUFFIX not in self._saved and not name.endswith(SCALE_SUFFIX):
                plain.add(module_of(name, shape) or "lm_head")
        fields = fields_of(given) | {"modules_to_not_convert": sorted(plain)}
        fields.pop("ignored_layers", None)
        return fields

    def _mtp_layers(self) -> int:
        return len({weight.split(".")[2] for weight in self._held if weight.startswith("mtp.")})

    def _weights_of(self, names: Iterable[str]) -> set[str]:
        return {weight for name in names for weight in self._source.naming.weights_of(name)}


def _merged(stored: Settings, given: Settings) -> Settings:
    """A stored config knows what no Megatron model does, such as the special tokens."""
    fields = {key: value for key, value in stored.items() if key != "quantization_config"} | given
    if stored.get("text_config"):
        fields["text_config"] = _merged(stored["text_config"], fields_of(given.get("text_config")))
    return fields

"""Fill a Megatron model from a Hugging Face checkpoint, each rank reading only its own slices."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open

from pgcollection.sync import agreement
from pgcollection.sync.backends.copies import RegionViews, padding_views
from pgcollection.sync.checkpoint.writer import CONFIG, INDEX, SINGLE_FILE, weight_files
from pgcollection.sync.config import SCALE_SUFFIX, read_given_config
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.family import Family
from pgcollection.sync.fp8 import dequantise
from pgcollection.sync.layout.boxes import Box
from pgcollection.sync.layout.inventory import DType, Inventory, TensorInfo
from pgcollection.sync.layout.pieces import EMBEDDING, OUTPUT, Layout, Piece, Roles
from pgcollection.sync.layout.regions import Memory
from pgcollection.sync.models import Model, without_skipped
from pgcollection.sync.planning.routes import Routing, route_weights
from pgcollection.sync.settings import TIMEOUT, SyncSettings, usable_timeout
from pgcollection.sync.watch import WatchedModel

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

# Checkpoints repeat the embedding and the output layer in each multi-token-prediction layer, and
# old ones hold the rotary frequencies. Megatron stores none of these.
_REDUNDANT = re.compile(
    r".*\.layers\.\d+\.(embed_tokens|shared_head\.head)\.weight|.*\.rotary_emb\.inv_freq"
)
# Training changes every row of an output layer, so a few tell it from the embedding.
_ROWS_TO_COMPARE = 64
_FLOATS = {
    "F64": DType("float64", 8),
    "F32": DType("float32", 4),
    "F16": DType("float16", 2),
    "BF16": DType("bfloat16", 2),
    "F8_E4M3": DType("float8_e4m3fn", 1),
}


def import_weights(
    target: Model,
    target_groups: "ProcessGroupCollection",
    checkpoint: str | os.PathLike[str],
    *,
    family: Family | None = None,
    skip: str | Sequence[str] = (),
    vocab_size: int | None = None,
    timeout: timedelta = TIMEOUT,
) -> None:
    """Load a Hugging Face checkpoint into a Megatron model.

    Collective: every rank of the model's grid calls it, and no other. Each rank reads only its own
    slices. If the model already has an optimizer, call its ``reload_model_params()`` afterwards.

    Args:
        target: A Megatron model, wrapped or not, or the list of its virtual-pipeline chunks.
        target_groups: Its collection.
        checkpoint: A folder that ``save_pretrained`` or `ExportedWeights.save` wrote. Its
            ``config.json`` chooses the family. Block-scaled fp8 is dequantised.
        family: Names and layouts that the built-in tables lack.
        skip: Shell patterns for the names of tensors to leave out, of the model or the checkpoint.
        vocab_size: The vocabulary's size without padding, in place of the config's.
        timeout: The longest that a rank waits for the others at a time.

    Raises:
        LayoutError: On every rank, before anything is written, if the checkpoint cannot be opened
            or does not fit the model.
        SyncError: On every rank, if reading fails or a rank is lost. The model may be partly
            written.

    Example:
        ```python
        from tiny_gpt import Trainer

        from pgcollection import build_process_group_collection, use_process_groups
        from pgcollection.sync import export_weights, import_weights

        groups, extras = build_process_group_collection(tensor_model_parallel_size=2)
        llama = {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False}
        with use_process_groups(groups, extras):
            first, second = (Trainer(groups, seed=seed, **llama) for seed in (1, 2))
        export_weights(first.model, groups, config={"model_type": "llama"}).save("checkpoint")

        import_weights(second.model, groups, "checkpoint")
        second.optimizer.reload_model_params()
        ```
    """
    peers = agreement.peers_of_grid("target_groups", target_groups, usable_timeout(timeout))
    settings = SyncSettings(vocab_size=vocab_size, family=family, timeout=timeout)
    agreement.agree_on_settings(peers, settings)
    model = WatchedModel("target", target, target_groups, skip)
    model.finish_parameter_gather()
    with ExitStack() as open_files:

        def prepare() -> tuple[list[torch.Tensor], _CheckpointReader]:
            tensors = model.tensors()
            if model.model is None or model.model.inventory.kind != "megatron":
                raise LayoutError(f"target must be a Megatron model, not {type(target).__name__}")
            patterns = [skip] if isinstance(skip, str) else skip
            return tensors, _CheckpointReader(Path(checkpoint), patterns, open_files)

        prepared, problem = agreement.attempt(prepare)
        agreement.refuse_together(peers, problem)
        assert prepared is not None
        tensors, reader = prepared
        job = agreement.exchange_models(peers, model.model, None, reader.raw_config)
        routing, problem = agreement.attempt(lambda: reader.match(job.sources, settings))
        agreement.refuse_together(peers, problem)
        assert routing is not None
        with peers.all_or_none("Loading the checkpoint"), torch.no_grad():
            layout, memory = routing.sources[peers.rank], Memory()
            memory.add(layout.pieces, dict(enumerate(model.geometry)))
            reader.fill(memory, dict(enumerate(tensors)), layout, *routing.targets.values())
            model.refresh_caches()


class _CheckpointReader:
    def __init__(self, folder: Path, skip: Sequence[str], open_files: ExitStack) -> None:
        self._slices: dict[str, Any] = {}
        try:
            self.raw_config = json.loads((folder / CONFIG).read_bytes())
            for name in weight_files(folder):
                file = open_files.enter_context(safe_open(folder / name, framework="pt"))
                self._slices |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise LayoutError(
                f"{folder} must be a folder with {CONFIG}, and {SINGLE_FILE} or the files that "
                f"{INDEX} lists. Reading it gave {type(error).__name__}: {error}"
            ) from error
        self._config = read_given_config(self.raw_config)
        kept = without_skipped(((name, name) for name in self._slices), skip)
        self._stored_names = {
            plain: name
            for plain, name in kept
            if not (_REDUNDANT.fullmatch(name) or name.endswith(SCALE_SUFFIX))
        }

    def match(self, models: dict[int, Inventory], settings: SyncSettings) -> Routing:
        """As if the model were exported to the checkpoint. The copies then run the other way."""
        inventory = Inventory("hugging_face", tuple(map(self._describe, self._stored_names)))
        roles = Roles("model", "checkpoint")
        routing = route_weights(
            models, {0: inventory}, self._config, settings.family, settings.vocab_size, roles
        )
        is_tied = all(layout.tied for layout in routing.sources.values())
        if is_tied and OUTPUT in routing.routes and not self._output_is_embedding(routing):
            raise LayoutError(
                "the model ties its output layer to the embedding, but the checkpoint has one of "
                "its own. Build the model with share_embeddings_and_output_weights=False"
            )
        return routing

    def fill(
        self, memory: Memory, tensors: dict[int, torch.Tensor], own: Layout, stored: Layout
    ) -> None:
        for weight in own.weights:
            for piece in stored.pieces.get(weight, ()):
                name = self._stored_names[stored.inventory.tensors[piece.view.tensor].name]
                for box, region in memory.find(weight, piece.box):
                    RegionViews([region], memory).of(tensors)[0].copy_(self._read(name, piece, box))
        for padding in padding_views(own, memory).of(tensors):
            padding.zero_()

    def _output_is_embedding(self, routing: Routing) -> bool:
        """Some tied checkpoints store both, and some untied ones have a config that says tied."""
        if not (self._config.tie_word_embeddings and EMBEDDING in routing.routes):
            return False
        stored = routing.targets[0]
        embedding, output = (
            self._slices[self._stored_names[stored.name_of(name)]] for name in (EMBEDDING, OUTPUT)
        )
        rows = min(_ROWS_TO_COMPARE, routing.routes[OUTPUT].shape[0])
        return torch.equal(embedding[:rows].float(), output[:rows].float())

    def _describe(self, name: str) -> TensorInfo:
        stored = self._slices[self._stored_names[name]]
        dtype, scales = (
            stored.get_dtype(),
            self._slices.get(self._stored_names[name] + SCALE_SUFFIX),
        )
        obstacle = None if dtype in _FLOATS else f"it is stored as {dtype}, which is not supported"
        if dtype == "F8_E4M3" and scales is None:
            obstacle = f"it is fp8 without block scales ({name}{SCALE_SUFFIX})"
        return TensorInfo(
            name,
            tuple(stored.get_shape()) or (1,),
            _FLOATS.get(dtype, DType(dtype, 1)),
            obstacle=obstacle,
            scale_shape=None if scales is None else tuple(scales.get_shape()),
        )

    def _read(self, name: str, piece: Piece, box: Box) -> torch.Tensor:
        stored, view = self._slices[name], piece.view
        if not stored.get_shape():
            return stored[...]  # type: ignore[no-any-return]
        (start, stop), *others = piece.locate(box)
        first, last = (view.first_row + row * view.row_step for row in (start, stop - 1))
        spans = [(first, last + 1), *others]
        if view.transposed:
            spans.reverse()
        if view.expert is not None:
            spans.insert(0, (view.expert, view.expert + 1))
        index = tuple(slice(*span) for span in spans)
        values: torch.Tensor = stored[index]
        if self._config.fp8 and (scales := self._slices.get(name + SCALE_SUFFIX)) is not None:
            values = dequantise(values, scales[:], index, self._config.fp8)
        if view.expert is not None:
            values = values[0]
        return (values.T if view.transposed else values)[:: view.row_step]

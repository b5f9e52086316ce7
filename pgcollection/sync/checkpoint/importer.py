"""Fill a Megatron model from a Hugging Face checkpoint, each rank reading only its own slices."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from pgcollection.sync import agreement
from pgcollection.sync.backends.copies import RegionViews, padding_views
from pgcollection.sync.checkpoint.folder import REDUNDANT, Checkpoint
from pgcollection.sync.comparison.differences import same_model
from pgcollection.sync.config import SCALE_SUFFIX, read_given_config
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.family import Family
from pgcollection.sync.fp8 import dequantise
from pgcollection.sync.layout.boxes import Box
from pgcollection.sync.layout.converter import Converter
from pgcollection.sync.layout.inventory import DType, Inventory, TensorInfo
from pgcollection.sync.layout.pieces import EMBEDDING, OUTPUT, Layout, Piece, Roles
from pgcollection.sync.layout.regions import Memory
from pgcollection.sync.layout.values import write
from pgcollection.sync.models import Model, without_skipped
from pgcollection.sync.planning.routes import Routing, route_weights
from pgcollection.sync.settings import TIMEOUT, SyncSettings, usable_timeout
from pgcollection.sync.watch import WatchedModel

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_ROWS_AT_ONCE = 4096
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
    family: Family | str | None = None,
    skip: str | Sequence[str] = (),
    vocab_size: int | None = None,
    timeout: timedelta = TIMEOUT,
    allow_different: str | Sequence[str] = (),
) -> None:
    """Load a Hugging Face checkpoint into a Megatron model.

    Collective: every rank of the model's grid calls it, and no other. Each rank reads only its own
    slices. An optimizer that the model already has goes on from the new weights.

    Args:
        target: A Megatron model, wrapped or not, or the list of its virtual-pipeline chunks.
        target_groups: Its collection.
        checkpoint: A folder that ``save_pretrained`` or `ExportedWeights.save` wrote. Its
            ``config.json`` chooses the family. Block-scaled fp8 is dequantised.
        family: For a model type that is not built in: a `Family`, or the type that it is like.
        skip: Shell patterns for the names of tensors to leave out, of the model or the checkpoint.
        vocab_size: The vocabulary's size without padding, in place of the config's.
        timeout: The longest that a rank waits for the others at a time.
        allow_different: Config keys, such as ``"rope_theta"``, in which the model may differ from
            the checkpoint.

    Raises:
        LayoutError: On every rank, before anything is written, if the checkpoint cannot be opened,
            or is that of another model.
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
        ```
    """
    peers = agreement.peers_of_grid("target_groups", target_groups, usable_timeout(timeout))
    settings = SyncSettings(
        vocab_size=vocab_size, family=family, timeout=timeout, allow_different=allow_different
    )
    agreement.agree_on_settings(peers, settings)
    model = WatchedModel("target", target, target_groups, skip)
    model.finish_parameter_gather()
    with ExitStack() as open_files:

        def prepare() -> tuple[list[torch.Tensor], Converter, _CheckpointReader]:
            tensors = model.tensors()
            if model.model is None or model.model.inventory.kind != "megatron":
                raise LayoutError(f"target must be a Megatron model, not {type(target).__name__}")
            patterns = [skip] if isinstance(skip, str) else skip
            reader = _CheckpointReader(Checkpoint(Path(checkpoint), open_files), patterns)
            return tensors, Converter(model.model, family, invertible=True), reader

        prepared, problem = agreement.attempt(prepare)
        agreement.refuse_together(peers, problem)
        assert prepared is not None
        tensors, converter, reader = prepared
        job = agreement.exchange_models(peers, converter.model, None, reader.raw_config)
        with same_model(*job, family, allow_different):
            routing, problem = agreement.attempt(lambda: reader.match(job.sources, settings))
            agreement.refuse_together(peers, problem)
        assert routing is not None
        share = peers.ranks.index(peers.rank), len(peers.ranks)
        _, problem = agreement.attempt(lambda: reader.check_tied(routing, *share))
        agreement.refuse_together(peers, problem)
        with peers.all_or_none("Loading the checkpoint"), torch.no_grad():
            layout, memory = routing.sources[peers.rank], Memory()
            memory.add(layout.pieces, dict(enumerate(model.geometry)))
            reader.fill(memory, dict(enumerate(tensors)), layout, *routing.targets.values())
            model.make_stay(tensors)


class _CheckpointReader:
    def __init__(self, checkpoint: Checkpoint, skip: Sequence[str]) -> None:
        self._slices, self.raw_config = checkpoint.slices, checkpoint.fields
        self._config = read_given_config(self.raw_config)
        kept = without_skipped(((name, name) for name in self._slices), skip)
        self._stored_names = {
            plain: name
            for plain, name in kept
            if not (REDUNDANT.fullmatch(name) or name.endswith(SCALE_SUFFIX))
        }

    def match(self, models: dict[int, Inventory], settings: SyncSettings) -> Routing:
        """As if the model were exported to the checkpoint. The copies then run the other way."""
        inventory = Inventory("hugging_face", tuple(map(self._describe, self._stored_names)))
        roles = Roles("model", "checkpoint")
        return route_weights(
            models, {0: inventory}, self._config, settings.family, settings.vocab_size, roles
        )

    def check_tied(self, routing: Routing, rank: int, ranks: int) -> None:
        """Some tied checkpoints store both matrices. Each rank compares its share of the rows."""
        if OUTPUT not in routing.routes or not all(own.tied for own in routing.sources.values()):
            return
        if self._config.tie_word_embeddings and EMBEDDING in routing.routes:
            names = (routing.targets[0].name_of(weight) for weight in (EMBEDDING, OUTPUT))
            embedding, output = (self._slices[self._stored_names[name]] for name in names)
            rows = routing.routes[OUTPUT].shape[0]
            starts = range(rank * _ROWS_AT_ONCE, rows, ranks * _ROWS_AT_ONCE)
            spans = (slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in starts)
            if all(torch.equal(embedding[span].float(), output[span].float()) for span in spans):
                return
        raise LayoutError(
            "the model ties its output layer to the embedding, but the checkpoint has one of "
            "its own. Build the model with share_embeddings_and_output_weights=False"
        )

    def fill(
        self, memory: Memory, tensors: dict[int, torch.Tensor], own: Layout, stored: Layout
    ) -> None:
        def read_into(to: dict[int, torch.Tensor], weights: Iterable[str]) -> None:
            for weight in weights:
                for piece in stored.pieces.get(weight, ()):
                    index = piece.view.tensor
                    name = self._stored_names[stored.inventory.tensors[index].name]
                    plus_one = index in stored.buffered and stored.buffered[index].plus_one
                    for box, region in memory.find(weight, piece.box):
                        values = self._read(name, piece, box)
                        values = values.double() - 1 if plus_one else values
                        RegionViews([region], memory).of(to)[0].copy_(values)

        plain, weights_in = [], defaultdict(list)
        for weight in own.weights:
            if holders := own.bucket([weight]):
                weights_in[next(iter(holders))].append(weight)
            else:
                plain.append(weight)
        read_into(tensors, plain)
        for index, weights in weights_in.items():  # these are quantised as a whole
            tensor = tensors[index]
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            read_into({index: whole}, weights)
            write(tensor, whole)
        for padding in padding_views(own, memory).of(tensors):
            padding.zero_()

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

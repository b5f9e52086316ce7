"""Fill a Megatron model from a Hugging Face checkpoint, each rank reading only its own slices."""

import os
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from pgcollection.sync import agreement
from pgcollection.sync.checkpoint.folder import REDUNDANT, Checkpoint
from pgcollection.sync.comparison.differences import same_model
from pgcollection.sync.config import SCALE_SUFFIX
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.family import Family, as_tuple
from pgcollection.sync.fp8 import FP8, dequantise
from pgcollection.sync.layout.converter import Converter
from pgcollection.sync.layout.inventory import Inventory, TensorInfo
from pgcollection.sync.layout.pieces import EMBEDDING, OUTPUT, Layout, Piece, Roles
from pgcollection.sync.layout.values import dtype_of, read, view_of, write
from pgcollection.sync.models import Model, without_skipped
from pgcollection.sync.planning.routes import Routing, route_weights
from pgcollection.sync.settings import TIMEOUT, SyncSettings
from pgcollection.sync.watch import WatchedModel

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_ROLES = Roles("model", "checkpoint")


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
    peers = agreement.peers_of_grid("target_groups", target_groups, timeout)
    settings = SyncSettings(
        vocab_size=vocab_size, family=family, timeout=timeout, allow_different=allow_different
    )
    agreement.agree_on_settings(peers, settings)
    model = WatchedModel("target", target, target_groups, skip)
    model.finish_parameter_gather()
    with agreement.refusing_together(peers):
        tensors = model.tensors()
        if model.model is None or model.model.inventory.kind != "megatron":
            raise LayoutError(f"target must be a Megatron model, not {type(target).__name__}")
        stored = _StoredWeights(Path(checkpoint), as_tuple(skip))
        traced = Converter(model.model, family, invertible=True).model
    job = agreement.exchange_models(peers, traced, None, stored.fields)
    # They are matched as for an export to the checkpoint, and the copies then run the other way.
    with same_model(*job, family, allow_different), agreement.refusing_together(peers):
        routing = route_weights(
            job.sources, {0: stored.inventory}, job.config, family, vocab_size, _ROLES
        )
        stored.check_tied(routing, peers.ranks.index(peers.rank), len(peers.ranks))
    with peers.all_or_none("Loading the checkpoint"), torch.no_grad():
        stored.fill(tensors, routing.sources[peers.rank], routing.targets[0])
        model.make_stay(tensors)


class _StoredWeights(Checkpoint):
    """The tensors of a checkpoint that an import reads, under their plain names."""

    def __init__(self, folder: Path, skip: Sequence[str]) -> None:
        super().__init__(folder)
        stored, kept = self.tensors.items(), []
        self.tensors = dict(without_skipped(stored, ()))
        for name, tensor in without_skipped(stored, skip):
            if not (REDUNDANT.fullmatch(name) or name.endswith(SCALE_SUFFIX)):
                kept.append(_described(name, tensor, self.tensors.get(name + SCALE_SUFFIX)))
        self.inventory = Inventory("hugging_face", tuple(kept))

    def check_tied(self, routing: Routing, rank: int, ranks: int) -> None:
        """Some tied checkpoints store both matrices. Each rank compares its share of the rows."""
        layout = routing.targets[0]
        if OUTPUT not in layout.weights or not all(own.tied for own in routing.sources.values()):
            return
        if self.config.tie_word_embeddings and EMBEDDING in layout.weights:
            rows = layout.weights[OUTPUT].shape[0]
            own = slice(rows * rank // ranks, rows * (rank + 1) // ranks)
            embedding, output = (self.tensors[layout.name_of(name)] for name in (EMBEDDING, OUTPUT))
            if torch.equal(embedding[own], output[own]):
                return
        raise LayoutError(
            "the model ties its output layer to the embedding, but the checkpoint has one of "
            "its own. Build the model with share_embeddings_and_output_weights=False"
        )

    def fill(self, tensors: Sequence[torch.Tensor], own: Layout, stored: Layout) -> None:
        pieces_in = defaultdict(list)
        for pieces in own.pieces.values():
            for piece in pieces:
                pieces_in[piece.view.tensor].append(piece)
        for number, pieces in pieces_in.items():
            plain = read(tensors[number])  # a copy, if the tensor is quantised as a whole
            for piece in pieces:
                for theirs in stored.pieces.get(piece.weight, ()):
                    if (part := theirs.within(piece.box)) and (place := piece.within(part.box)):
                        view_of(place, plain).copy_(self._read(part, stored))
            if plain is not tensors[number]:
                write(tensors[number], plain)
        for piece in own.padding:
            view_of(piece, tensors[piece.view.tensor]).zero_()

    def _read(self, piece: Piece, stored: Layout) -> torch.Tensor:
        info = stored.buffered.get(piece.view.tensor) or self.inventory.tensors[piece.view.tensor]
        tensor = self.tensors[info.name]
        if info.scale_shape and self.config.fp8:
            scales = self.tensors[info.name + SCALE_SUFFIX]
            return dequantise(tensor, scales, self.config.fp8, partial(view_of, piece))
        return view_of(piece, tensor).double() - 1 if info.plus_one else view_of(piece, tensor)


def _described(name: str, tensor: torch.Tensor, scales: torch.Tensor | None) -> TensorInfo:
    info = TensorInfo(name, tuple(tensor.shape) or (1,), dtype_of(tensor.dtype))
    if scales is not None:
        return info._replace(scale_shape=tuple(scales.shape))
    if tensor.dtype == FP8:
        return info._replace(obstacle=f"it is fp8 without block scales ({name}{SCALE_SUFFIX})")
    if tensor.itemsize == 1 or not tensor.is_floating_point():
        return info._replace(obstacle=f"it is stored as {info.dtype.name}, which is not supported")
    return info

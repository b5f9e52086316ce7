"""A Megatron model's weights as a Hugging Face checkpoint: one tensor after another, or on disk."""

import os
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

import torch

from pgcollection.compat.torch import c10d
from pgcollection.sync.agreement import attempt, peers_of_grid, refuse_together
from pgcollection.sync.checkpoint.writer import CheckpointWriter
from pgcollection.sync.config import read_given_config
from pgcollection.sync.delivery import delivered_as
from pgcollection.sync.family import Family
from pgcollection.sync.models import Loader, Model, NamedTensors
from pgcollection.sync.planning.plan import TransferPlan
from pgcollection.sync.settings import BUCKET_BYTES, TIMEOUT, SyncSettings, usable_timeout
from pgcollection.sync.transfer import Transfer
from pgcollection.sync.watch import WatchedModel
from pgcollection.sync.watchdog import Watchdog
from pgcollection.sync.weight_sync import job_uses_nccl

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

# Up to this many ranks, each sends its slices to every other. Beyond it they would need too many
# connections, and one rank broadcasts each bucket.
_MOST_RANKS_FOR_DIRECT = 16


def export_weights(
    source: Model,
    source_groups: "ProcessGroupCollection",
    *,
    config: object,
    family: Family | str | None = None,
    skip: str | Sequence[str] = (),
    vocab_size: int | None = None,
    bucket_bytes: int = BUCKET_BYTES,
    timeout: timedelta = TIMEOUT,
    allow_different: str | Sequence[str] = (),
) -> "ExportedWeights":
    """Present a Megatron model as the tensors of a Hugging Face checkpoint.

    Collective: every rank of the source's grid calls it, and no other. It moves no tensor. Each
    pass over the result reads the weights as they are then, so one export serves a whole training.

    Args:
        source: A Megatron model, wrapped or not, or the list of its virtual-pipeline chunks.
        source_groups: Its collection.
        config: The checkpoint's transformers config, or its ``config.json`` as a dict. It chooses
            the family, the unpadded vocabulary and the quantisation. What a dict of your own
            leaves out is taken from the model.
        family: For a model type that is not built in: a `Family`, or the type that it is like.
        skip: Shell patterns for the Megatron names of tensors to leave out.
        vocab_size: The vocabulary's size without padding, in place of the config's.
        bucket_bytes: The most extra memory that a rank uses, apart from one layer's tensors.
        timeout: The longest that a rank waits for the others at a time.
        allow_different: Config keys, such as ``"rope_theta"``, in which the model may differ from
            the config. A saved config gets the model's values.

    Returns:
        The weights, to iterate over or to save.

    Raises:
        LayoutError: On every rank, if a tensor has no place in the checkpoint, or the config
            describes another model.
        SyncError: A rank does not arrive.

    Example:
        ```python
        from tiny_gpt import Trainer

        from pgcollection import build_process_group_collection, use_process_groups
        from pgcollection.sync import export_weights

        groups, extras = build_process_group_collection(tensor_model_parallel_size=2)
        llama = {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False}
        with use_process_groups(groups, extras):
            model = Trainer(groups, **llama).model

        weights = export_weights(model, groups, config={"model_type": "llama"})
        for name, tensor in weights:
            assert (tensor.shape, tensor.dtype) == weights.metadata[name]
        weights.save("checkpoint")
        weights.close()
        ```
    """
    settings = SyncSettings(
        "direct", True, bucket_bytes, vocab_size, family, timeout, allow_different
    )
    return ExportedWeights(source, source_groups, config, skip, settings)


class ExportedWeights:
    """What `export_weights` returns. See there for an example."""

    def __init__(
        self,
        source: Model,
        groups: "ProcessGroupCollection",
        config: object,
        skip: str | Sequence[str],
        settings: SyncSettings,
    ) -> None:
        self._peers = peers_of_grid("source_groups", groups, usable_timeout(settings.timeout))
        refuse_together(self._peers, attempt(lambda: read_given_config(config))[1])
        self._source = WatchedModel("source", source, groups, skip)
        if len(self._peers.ranks) > _MOST_RANKS_FOR_DIRECT:
            settings = settings._replace(backend="broadcast")
        self._config, self._settings = config, settings
        self._arrived: deque[tuple[str, torch.Tensor]] = deque()
        self._transfer = self._transfer_to(self._arrived.extend)
        self._described_plan: TransferPlan | None = None
        self._last_pass: weakref.ref[Generator[tuple[str, torch.Tensor]]] | None = None

    @property
    def metadata(self) -> Mapping[str, tuple[torch.Size, torch.dtype]]:
        """Each tensor's shape and dtype, in the order in which they are yielded. Not collective."""
        plan, layout = self._transfer.plan, self._transfer.target_layout
        assert layout is not None
        if plan is not self._described_plan:
            described: dict[str, tuple[torch.Size, torch.dtype]] = {}
            for stage in plan.stages:
                for info in layout.bucket(stage.weights).values():
                    described.update(delivered_as(info))
            self._described_plan, self._metadata = plan, MappingProxyType(described)
        return self._metadata

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each checkpoint name with its whole tensor, layer by layer, on every rank.

        Collective: every rank goes through all of them, or stops at the same one. The tensors are
        copies, on the GPU if the job uses NCCL, and may be kept. Each is ready on the CUDA stream
        on which it was taken.

        Raises:
            LayoutError: On every rank, if the model has changed so that it no longer fits.
            SyncError: A rank is lost.
        """
        if self._last_pass and (unfinished := self._last_pass()):
            unfinished.close()
        tensors = self._tensors()
        self._last_pass = weakref.ref(tensors)
        return tensors

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write safetensors files and ``config.json``, which ``from_pretrained`` opens.

        Collective. The grid's first rank writes. An earlier checkpoint in the folder is replaced
        only once the new one is complete, and other files, such as a tokenizer's, stay.

        Args:
            folder: Where to write. It is made if it does not exist.

        Raises:
            LayoutError: On every rank, if the model has changed so that it no longer fits.
            SyncError: On every rank, if a file cannot be written or a rank is lost.
        """
        writer = CheckpointWriter(Path(folder), self._config, self._settings.vocab_size)
        writes = self._peers.rank == self._peers.ranks[0]
        arrived: NamedTensors = []
        transfer = self._transfer_to(arrived.extend if writes else None)
        try:
            for _ in transfer.steps():
                # Agreeing on each file keeps every wait short, however long the whole save takes.
                self._peers.timeout = transfer.watchdog.timeout
                with self._peers.all_or_none("Saving the checkpoint"):
                    if writes:
                        writer.add(arrived)
                arrived.clear()
                transfer.watchdog.restart()
            with self._peers.all_or_none("Saving the checkpoint"):
                if writes:
                    writer.commit(tied=self._is_tied())
        finally:
            writer.discard()
            transfer.close()

    def close(self) -> None:
        """Free the export's communicator. Every rank calls it; a second call does nothing."""
        self._transfer.close()

    def _is_tied(self) -> bool:
        architecture = self._source.model.inventory.architecture if self._source.model else None
        return architecture is not None and architecture.tied

    def _transfer_to(self, loader: Loader | None) -> Transfer:
        target, store = WatchedModel("target", loader, None, ()), c10d.default_store()
        watchdog = Watchdog.among(self._peers, store, usable_timeout(self._settings.timeout))
        return Transfer(
            watchdog, self._source, target, self._settings, self._config, job_uses_nccl()
        )

    def _tensors(self) -> Generator[tuple[str, torch.Tensor]]:
        stream = _catch_up(None)
        try:
            for _ in self._transfer.steps():
                while self._arrived:
                    yield self._arrived.popleft()
                    stream = _catch_up(stream)
                self._transfer.watchdog.restart()  # the caller may have taken its time
        finally:
            self._arrived.clear()


def _catch_up(previous: torch.Stream | None) -> torch.Stream | None:
    """Make the current CUDA stream wait for the previous one, or at first for the default one.

    vLLM 0.32 takes the tensors on side streams in turn, which wait neither for the optimizer's
    step nor for each other. Returns the current stream.
    """
    if not torch.cuda.is_initialized():
        return None
    current = torch.accelerator.current_stream()
    if previous is None:
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
    elif current != previous:
        current.wait_stream(previous)
    return current

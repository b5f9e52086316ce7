"""A Megatron model's weights as a Hugging Face checkpoint: one tensor after another, or on disk."""

import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from pgcollection.compat.torch import c10d
from pgcollection.sync.agreement import exchange_models, peers_of_grid, refusing_together
from pgcollection.sync.checkpoint.contents import SaveContents
from pgcollection.sync.checkpoint.folder import CheckpointWriter
from pgcollection.sync.config import read_given_config
from pgcollection.sync.delivery import delivered
from pgcollection.sync.family import Family
from pgcollection.sync.layout.converter import Converter
from pgcollection.sync.models import Model, read_model
from pgcollection.sync.planning.plan import TransferPlan
from pgcollection.sync.settings import BUCKET_BYTES, TIMEOUT, SyncSettings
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
        self._peers = peers_of_grid("source_groups", groups, settings.timeout)
        with refusing_together(self._peers):
            read_given_config(config)
        self._source = WatchedModel("source", source, groups, skip)
        self._read_whole = partial(read_model, "source", source, groups, skip=())
        if len(self._peers.ranks) > _MOST_RANKS_FOR_DIRECT:
            settings = settings._replace(backend="broadcast")
        self._config, self._settings = config, settings
        self._transfer = self._make_transfer(receives=True)
        self._described_plan: TransferPlan | None = None
        self._last_pass: weakref.ref[Generator[tuple[str, torch.Tensor]]] | None = None

    @property
    def metadata(self) -> Mapping[str, tuple[torch.Size, torch.dtype]]:
        """Each tensor's shape and dtype, in the order in which they are yielded. Not collective."""
        context = self._transfer.context
        if context.plan is not self._described_plan:
            self._described_plan, self._metadata = context.plan, delivered(context)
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

    def save(
        self, folder: str | os.PathLike[str], base: str | os.PathLike[str] | None = None
    ) -> None:
        """Write safetensors files and ``config.json``, which ``from_pretrained`` opens.

        Collective. The grid's first rank writes, about one file for each third of ``bucket_bytes``.
        An earlier checkpoint in the folder is replaced at once, when the new one is complete. Its
        tensors that the export lacks stay, and so do other files, such as a tokenizer's.

        Args:
            folder: Where to write. It is made if it does not exist.
            base: A checkpoint of the same model that supplies what the export lacks, such as a
                vision tower. It takes precedence over the folder's own.

        Raises:
            LayoutError: On every rank, before anything is written, if the checkpoint would be
                incomplete, a folder holds another model, or the model no longer fits the config.
            SyncError: On every rank, if a file cannot be written or a rank is lost.
        """
        peers, writes = self._peers, self._peers.rank == self._peers.ranks[0]
        transfer = self._make_transfer(receives=writes)

        def on_first_rank(step: Callable[[], object]) -> None:
            """Agreeing on each file keeps every wait short, however long the whole save takes."""
            with peers.all_or_none("Saving the checkpoint"):
                if writes:
                    step()
            transfer.watchdog.restart()

        with closing(transfer), ExitStack() as stack:
            with refusing_together(peers):  # without skip=, it shows what a checkpoint must hold
                whole = Converter(self._read_whole(), self._settings.family).model
            job = exchange_models(peers, whole, None, self._config)
            with refusing_together(peers):
                if writes:
                    exported = delivered(transfer.context)
                    contents = SaveContents(exported, job, self._config, self._settings)
                    config = contents.gather(Path(folder), None if base is None else Path(base))
            writer = CheckpointWriter(Path(folder))
            on_first_rank(lambda: stack.enter_context(writer))
            while any(peers.gather(writes and bool(contents.kept))):
                on_first_rank(lambda: writer.add(contents.take_kept()))
            for named in transfer.buckets():
                on_first_rank(partial(writer.add, named))
                named.clear()
            on_first_rank(lambda: writer.commit(config))

    def close(self) -> None:
        """Free the export's communicator. Every rank calls it; a second call does nothing."""
        self._transfer.close()

    def _make_transfer(self, receives: bool) -> Transfer:
        """It is planned as for a callable, whose buckets are then taken one by one."""
        target = WatchedModel("target", (lambda named: None) if receives else None)
        watchdog, nccl = Watchdog.among(self._peers, c10d.default_store()), job_uses_nccl()
        return Transfer(watchdog, self._source, target, self._settings, self._config, nccl)

    def _tensors(self) -> Generator[tuple[str, torch.Tensor]]:
        stream = _catch_up(None)
        for named in self._transfer.buckets():
            named.reverse()
            while named:  # it must be empty before the next bucket is filled
                yield named.pop()
                stream = _catch_up(stream)
            self._transfer.watchdog.restart()  # the caller may have taken its time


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

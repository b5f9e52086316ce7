"""WeightSync: agree on a plan once, then run it after every step."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from pgcollection.compat.torch import c10d
from pgcollection.ranks.agreement import Peers
from pgcollection.sync.errors import SyncError
from pgcollection.sync.family import Family
from pgcollection.sync.models import Loader, Model
from pgcollection.sync.report import SyncReport
from pgcollection.sync.settings import BUCKET_BYTES, TIMEOUT, SyncSettings, usable_timeout
from pgcollection.sync.transfer import Transfer
from pgcollection.sync.watch import WatchedModel, Weights
from pgcollection.sync.watchdog import Watchdog

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection


class WeightSync:
    """Copies a Megatron model's weights to a target, in the same job or in another.

    Collective: every rank of the job makes and runs one, or with ``store``, each of the
    ``world_size`` processes does.

    Args:
        source: A Megatron model, wrapped or not, or the list of its virtual-pipeline chunks; None
            on ranks that do not train.
        source_groups: The source's collection; None on ranks that do not train.
        target: A Megatron model; a transformers model or a mapping of Hugging Face names to
            tensors; or a callable that takes a list of (name, whole tensor) pairs. None on ranks
            that do not serve.
        target_groups: The target's collection; None if it is not sharded, or not on this rank.
        backend: ``"broadcast"``, ``"direct"`` or ``"nccl-m2n"``. It must be the same on every rank,
            as must ``fallback``, ``bucket_bytes``, ``vocab_size`` and ``family``.
        fallback: Whether what ``nccl-m2n`` cannot carry goes by ``broadcast``, or is refused.
        bucket_bytes: The most extra memory that a rank uses, apart from one module's whole tensors
            for ``broadcast``, a callable or an fp8 target.
        timeout: The longest that a run may take, counted on each rank from its call.
        vocab_size: The vocabulary's size without padding, where no config tells.
        family: For a model type that is not built in: a `Family`, or the type that it is like.
        skip: Shell patterns for the names of tensors to leave out, such as ``"mtp.*"``. The source
            and the target each go by their own names, and a callable by the source's.
        config: The target's transformers config, or its ``config.json`` as a dict. It chooses the
            family and the quantisation. One rank is enough; the default is the target's own.
        allow_different: Config keys, such as ``"rope_theta"``, in which the target may differ.
        store: A store that processes of different jobs share. They need no default process group.
        rank: This process's number among those that share ``store``.
        world_size: The number of those processes.

    Raises:
        LayoutError: On every rank, if any rank's arguments or tensors do not fit the others'.
        SyncError: A rank does not arrive.
        ValueError: On this rank alone, if ``store``, ``rank`` and ``world_size`` do not fit.

    Example:
        ```python
        from tiny_gpt import Trainer

        from pgcollection import build_process_group_collection, use_process_groups
        from pgcollection.sync import WeightSync

        def gpt(**sizes):
            groups, extras = build_process_group_collection(**sizes)
            with use_process_groups(groups, extras):
                return Trainer(groups).model, groups

        source, source_groups = gpt(tensor_model_parallel_size=2)
        target, target_groups = gpt(pipeline_model_parallel_size=2)
        sync = WeightSync(
            source=source, source_groups=source_groups, target=target, target_groups=target_groups
        )
        print(sync.run())
        sync.close()
        ```
    """

    def __init__(
        self,
        *,
        source: Model | None = None,
        source_groups: "ProcessGroupCollection | None" = None,
        target: Model | Mapping[str, torch.Tensor] | Loader | None = None,
        target_groups: "ProcessGroupCollection | None" = None,
        backend: str = "broadcast",
        fallback: bool = True,
        bucket_bytes: int = BUCKET_BYTES,
        timeout: timedelta = TIMEOUT,
        vocab_size: int | None = None,
        family: Family | str | None = None,
        skip: str | Sequence[str] = (),
        config: object = None,
        allow_different: str | Sequence[str] = (),
        store: dist.Store | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        settings = SyncSettings(
            backend, fallback, bucket_bytes, vocab_size, family, timeout, allow_different
        )
        timeout, nccl = usable_timeout(timeout), None
        if (store, rank, world_size) != (None, None, None):
            watchdog = _meet_across_jobs(store, rank, world_size, timeout)
        elif dist.is_initialized():
            watchdog = Watchdog.among(Peers.of_job(timeout, SyncError), c10d.default_store())
            nccl = job_uses_nccl()
        else:
            raise RuntimeError(
                "Call torch.distributed.init_process_group before WeightSync, or pass store, rank "
                "and world_size."
            )
        sending = WatchedModel("source", source, source_groups, skip)
        receiving = WatchedModel("target", target, target_groups, skip)
        self._transfer = Transfer(watchdog, sending, receiving, settings, config, nccl)
        self._transfer.connect()
        self._transfer.warn_of_slow_paths()

    def run(self, weights: Weights | None = None) -> SyncReport:
        """Copy the weights as they are now. Collective: returns once every target holds them.

        Args:
            weights: Tensors to read in place of the source's, under their names in its
                ``named_parameters()``; for virtual-pipeline chunks, a list of such mappings. They
                may be in the host's memory, which should be pinned. The source's own memory and
                groups may then be gone. A buffer that is not among them is read from the source.

        Returns:
            What carried each tensor, the bytes moved and the time taken.

        Raises:
            LayoutError: On every rank, if a model has changed so that the two no longer fit, or
                has no memory. Nothing was written.
            SyncError: A rank is lost or a callable fails. The target may be partly written.
        """
        started = time.perf_counter()
        self._transfer.move(*self._transfer.begin(weights))
        self._transfer.warn_of_slow_paths()
        return replace(self._transfer.report, seconds=time.perf_counter() - started)

    def close(self) -> None:
        """Free the sync's connections. Every rank calls it; a second call does nothing."""
        self._transfer.close()


def _meet_across_jobs(store: object, rank: object, size: object, timeout: timedelta) -> Watchdog:
    if not (isinstance(store, dist.Store) and isinstance(rank, int) and isinstance(size, int)):
        raise ValueError(
            "Pass store, rank and world_size together: a torch.distributed.Store and two integers. "
            f"Got {type(store).__name__}, {rank!r} and {size!r}."
        )
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to world_size - 1 = {size - 1}, not {rank}.")
    # The store may be a job's own, in which that job's ranks agree on other things.
    own = dist.PrefixStore("pgcollection/across jobs", store)
    return Watchdog.among(Peers(own, rank, size, timeout, SyncError), own)


def job_uses_nccl() -> bool:
    return "nccl" in dist.get_backend_config() and torch.cuda.is_available()

"""Weights for vLLM: with its workers as a sync's target, or through its own transfer engines.

Install vLLM with ``pip install 'pgcollection[vllm]'``.
"""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import torch
import torch.distributed as dist

from pgcollection.compat.torch.c10d import serve_store
from pgcollection.sync.agreement import agree_on_settings, peers_of_grid
from pgcollection.sync.checkpoint.export import ExportedWeights
from pgcollection.sync.engines.vllm_control import Engine, faults_after, number_workers
from pgcollection.sync.errors import LayoutError, SyncError, listing
from pgcollection.sync.family import Family
from pgcollection.sync.models import Model
from pgcollection.sync.report import SyncReport
from pgcollection.sync.settings import BUCKET_BYTES, TIMEOUT, SyncSettings
from pgcollection.sync.transfer import Transfer
from pgcollection.sync.watch import WatchedModel, Weights
from pgcollection.sync.watchdog import Watchdog, sound_alarm

try:
    from vllm.distributed.weight_transfer import base
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. This needs vLLM 0.32 or later: pip install 'pgcollection[vllm]'",
        name=error.name,
    ) from error

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

__all__ = ["MegatronWeightSource", "VllmSync"]

# A healthy engine answers between two steps of its generation.
_GRACE_SECONDS = 20


class MegatronWeightSource(base.WeightSource):  # type: ignore[misc]
    """An export as vLLM's ``WeightSource``, for its NCCL, IPC and M2N transfer engines.

    Making one is not collective. Every rank of the source's grid passes it to vLLM's
    ``trainer_init`` and calls ``send_weights``. Each rank then holds every tensor whole.

    Args:
        weights: What `export_weights` returned.

    Example:
        ```py
        source = MegatronWeightSource(export_weights(model, groups, config=hf_config))
        sender = WeightTransferTrainerFactory.trainer_init(init_info, client=engine, source=source)
        sender.send_weights()
        ```
    """

    def __init__(self, weights: ExportedWeights) -> None:
        self._weights = weights

    def _describe(self) -> list[Any]:
        described = self._weights.metadata.items()
        return [base.ParamMeta(name, dtype, tuple(shape)) for name, (shape, dtype) in described]

    # vLLM 0.32 calls it, and later releases read it.
    metadata = cached_property(_describe) if hasattr(base.WeightSource, "iter_full") else _describe

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self._weights)

    # With no placements in the metadata, a rank's local piece is the whole tensor.
    iter_full = iter_local = __iter__


class VllmSync:
    """A sync from a Megatron model to the workers of running vLLM engines, of any sizes.

    Start each engine with ``--weight-transfer-config '{"backend": "pgcollection"}'``. Each worker
    gets the shard that its own loader reads. Collective: every rank of the source's grid makes one.

    Args:
        source: A Megatron model, wrapped or not, or the list of its virtual-pipeline chunks.
        source_groups: Its collection.
        engines: For each engine its URL, or one of vLLM's weight-sync clients (HTTP or Ray). Only
            the grid's first rank uses them.
        host: The address of the grid's first rank, as the workers and the other ranks reach it.
            That rank listens there, on a free port.
        workers: If given, each engine must have this many worker processes.
        backend: As for `WeightSync`. With ``"broadcast"``, each worker gets the whole model.
        bucket_bytes: As for `WeightSync`.
        timeout: As for `WeightSync`.
        family: As for `WeightSync`.
        skip: Shell patterns for the Megatron names of tensors that the engines keep as they are.
        config: A transformers config in place of the engines' own, which otherwise chooses the
            family and the quantisation.
        allow_different: As for `WeightSync`.

    Raises:
        LayoutError: On every rank, if an engine's config or loader does not fit the source.
        SyncError: On every rank, if an engine refuses or does not answer.

    Example:
        ```py
        sync = VllmSync(model, groups, engines=["http://127.0.0.1:8000"], host="127.0.0.1")
        print(sync.run())
        sync.close()
        ```
    """

    def __init__(
        self,
        source: Model,
        source_groups: "ProcessGroupCollection",
        *,
        engines: Sequence[Any],
        host: str,
        workers: int | None = None,
        backend: str = "direct",
        bucket_bytes: int = BUCKET_BYTES,
        timeout: timedelta = TIMEOUT,
        family: Family | str | None = None,
        skip: str | Sequence[str] = (),
        config: object = None,
        allow_different: str | Sequence[str] = (),
    ) -> None:
        self._job = peers_of_grid("source_groups", source_groups, timeout)
        settings = SyncSettings(backend, True, bucket_bytes, None, family, timeout, allow_different)
        agree_on_settings(self._job, settings)
        trainers, rank = len(self._job.ranks), self._job.ranks.index(self._job.rank)
        self._engines: list[Engine] = []  # on the first rank alone
        self._transfer: Transfer | None = None
        try:
            invitation = None
            with self._job.all_or_none("Reaching vLLM"):
                if rank == 0:
                    store = self._greet(engines, host, timeout)
                    ranks = number_workers(store, self._engines, trainers, workers)
                    drafts = [engine.number for engine in self._engines if engine.has_draft]
                    invitation = host, store.port, ranks, drafts
            host, port, ranks, self._drafts = self._job.gather(invitation)[0]
            if rank != 0:
                store = dist.TCPStore(host, port, timeout=timeout)
            self._watchdog = Watchdog(store, rank, range(trainers + len(ranks)), timeout)
            self._trainers = self._watchdog.peers(range(trainers))
            models = WatchedModel("source", source, source_groups, skip), WatchedModel("target")
            join = partial(Engine.join, ranks=ranks, settings=settings.as_json())
            with self._recovering(), self._while_engines(join):
                self._transfer = Transfer(self._watchdog, *models, settings, config, nccl=None)
                self._transfer.connect()
        except BaseException:
            self.close()
            raise
        self._transfer.warn_of_slow_paths()

    def run(self, weights: Weights | None = None) -> SyncReport:
        """Update every engine. Collective.

        It checks the weights, pauses generation, updates, resets the prefix cache and resumes.
        Requests in flight wait, and go on with the new weights. An engine that was paused stays so.

        Args:
            weights: As for `WeightSync.run`.

        Returns:
            What carried each tensor, what each worker got and the time taken.

        Raises:
            LayoutError: On every rank, if the model no longer fits. No engine has been touched.
            SyncError: On every rank, naming any engine that has failed. The sync is closed then. An
                engine that may be partly written stays paused until a new sync has updated it.
        """
        started, transfer = time.perf_counter(), self._transfer
        if transfer is None:
            raise SyncError("This sync is closed; make a new one on every rank.")
        self._watchdog.restart()
        with self._recovering():
            self._trainers.barrier()  # or the engines would stand still for a rank that is late
            if silent := faults_after(self._engines, Engine.probe, _GRACE_SECONDS):
                raise SyncError(silent[0])
            with self._while_engines(Engine.prepare):
                tensors = transfer.begin(weights)
            self._after_engines(Engine.begin)
            with self._while_engines(Engine.update):
                transfer.move(*tensors)
            self._after_engines(Engine.finish)
        transfer.warn_of_slow_paths()
        seconds = time.perf_counter() - started
        return replace(transfer.report, stale_drafts=tuple(self._drafts), seconds=seconds)

    def close(self) -> None:
        """Free both ends of the sync. Every rank calls it; a second call does nothing."""
        transfer, engines, self._transfer, self._engines = self._transfer, self._engines, None, []
        if transfer:
            transfer.close(abort=True)  # nothing is in flight, and an engine may be gone
        faults_after(engines, Engine.close, _GRACE_SECONDS)
        for holder_of_the_store in ("_watchdog", "_trainers"):
            vars(self).pop(holder_of_the_store, None)

    def _greet(self, clients: object, host: str, timeout: timedelta) -> dist.TCPStore:
        """Returns a new store, in which each engine's workers have left their greetings."""
        if isinstance(clients, str) or not (isinstance(clients, Sequence) and clients):
            raise TypeError(f"engines must be a list of URLs or of vLLM's clients, not {clients!r}")
        # It listens on this address alone, whereas torch would listen on every interface.
        family = socket.getaddrinfo(host, 0)[0][0]
        store = serve_store(socket.create_server((host, 0), family=family))
        store.set_timeout(timeout)
        sync, seconds = uuid4().hex, timeout.total_seconds()
        for number, client in enumerate(clients):
            if isinstance(client, str):
                client = HTTPVLLMWeightSyncClient(client, seconds)
            self._engines.append(Engine(client, number, store, sync, timeout))
        greet = partial(Engine.greet, host=host, port=store.port)
        if faults := faults_after(self._engines, greet, seconds):
            option = """--weight-transfer-config '{"backend": "pgcollection"}'"""
            rule = f"Each engine must be running with VLLM_SERVER_DEV_MODE=1 and {option}, but:"
            raise RuntimeError(listing(rule, faults))
        return store

    @contextmanager
    def _while_engines(self, call: Callable[[Engine], None]) -> Iterator[None]:
        """The workers take their part in the block's collective step within this call."""
        for engine in self._engines:
            engine.start(call)
        yield
        self._watchdog.poll(lambda: all(map(Engine.has_answered, self._engines)), pause=0.001)
        if faults := [engine.fault for engine in self._engines if engine.fault]:
            raise SyncError(faults[0])

    def _after_engines(self, call: Callable[[Engine], None]) -> None:
        """Every rank waits until each engine has answered."""
        with self._while_engines(call):
            pass
        self._trainers.barrier()

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """After a failure, end each update that was begun, and tell every rank who failed."""
        try:
            yield
        except LayoutError:
            self._exchange_faults([])
            raise
        except BaseException as error:
            cause = sound_alarm(self._watchdog.store, str(error) or repr(error))
            if self._transfer:
                self._transfer.close(abort=True)
            faults = faults_after(self._engines, Engine.abandon, _GRACE_SECONDS)
            if isinstance(error, Exception):
                faults = self._exchange_faults(faults)
            self.close()
            if not isinstance(error, Exception):
                raise
            headline = (
                "The update of vLLM failed. Make a new sync with the engines that are left; one "
                "that may be partly written stays paused until that has updated it."
            )
            raise SyncError(listing(headline, [*faults, cause])) from error
        self._exchange_faults([])

    def _exchange_faults(self, faults: list[str]) -> list[str]:
        """The first rank's. This uses the job's store, so that after it the sync's own may go."""
        self._job.timeout = timedelta(seconds=3 * _GRACE_SECONDS)
        with suppress(SyncError):  # a rank of the trainer may be what is lost
            faults = self._job.gather(faults)[0]
        return faults


def register() -> None:
    """vLLM calls this in its processes, through the ``vllm.general_plugins`` entry point."""
    worker = "pgcollection.sync.engines.vllm_worker"
    WeightTransferEngineFactory.register_engine("pgcollection", worker, "WorkerEngine")

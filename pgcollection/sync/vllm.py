"""Weights for vLLM: through its own transfer engines, or with its workers as a sync's target.

This is the only module that imports vLLM. Install it with ``pip install 'pgcollection[vllm]'``.
"""

import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from pgcollection.compat.torch.c10d import serve_store
from pgcollection.sync.agreement import agree_on_settings, peers_of_grid
from pgcollection.sync.backends.communicator import Deadline
from pgcollection.sync.checkpoint.export import ExportedWeights
from pgcollection.sync.family import Family
from pgcollection.sync.models import Model
from pgcollection.sync.settings import BUCKET_BYTES, TIMEOUT, SyncSettings, usable_timeout
from pgcollection.sync.weight_sync import SyncReport, WeightSync

try:
    from vllm.distributed.weight_transfer import base
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import reload
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. This needs vLLM 0.32 or later: pip install 'pgcollection[vllm]'",
        name=error.name,
    ) from error

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

__all__ = ["MegatronWeightSource", "VllmSync"]

_ARRIVED = "workers that have arrived"
_POLL_SECONDS = 0.05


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
    """A `WeightSync` from a Megatron model to the workers of running vLLM engines.

    Start each engine with ``--weight-transfer-config '{"backend": "pgcollection"}'``. Its config
    chooses the family and the quantisation. Collective: every rank of the source's grid makes one.

    Args:
        source: A Megatron model, wrapped or not, or the list of its virtual-pipeline chunks.
        source_groups: Its collection.
        engines: One of vLLM's ``VLLMWeightSyncClient`` for each engine, such as its
            ``HTTPVLLMWeightSyncClient``. Only the grid's first rank uses them.
        host: The address of the grid's first rank, as the workers and the other ranks reach it.
            That rank listens there, on a free port.
        workers: The number of worker processes of each engine: its TP × PP × DP.
        backend: As for `WeightSync`.
        bucket_bytes: As for `WeightSync`.
        timeout: As for `WeightSync`.
        family: As for `WeightSync`.
        skip: Shell patterns for the Megatron names of tensors to leave out.

    Raises:
        LayoutError: On every rank, if the engine's config does not fit the source.
        SyncError: On every rank, if an engine refuses or does not answer.

    Example:
        ```py
        engine = HTTPVLLMWeightSyncClient("http://127.0.0.1:8000")
        sync = VllmSync(model, groups, engines=[engine], host="127.0.0.1")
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
        workers: int = 1,
        backend: str = "broadcast",
        bucket_bytes: int = BUCKET_BYTES,
        timeout: timedelta = TIMEOUT,
        family: Family | None = None,
        skip: str | Sequence[str] = (),
    ) -> None:
        self._trainers = peers_of_grid("source_groups", source_groups, usable_timeout(timeout))
        agree_on_settings(
            self._trainers, SyncSettings(backend, True, bucket_bytes, None, family, timeout)
        )
        trainers, rank = len(self._trainers.ranks), self._trainers.ranks.index(self._trainers.rank)
        self._engines, self._timeout = (engines if rank == 0 else []), timeout
        invitation, joined = None, []
        with self._trainers.all_or_none("Reaching vLLM"):
            if rank == 0 and not (isinstance(engines, Sequence) and engines):
                raise TypeError(f"engines must be a list of vLLM's clients, not {engines!r}")
            self._threads = ThreadPoolExecutor(max(len(self._engines), 1))
            if rank == 0:
                store = _serve_store(host, timeout)
                invitation = _Invitation(
                    host=host,
                    port=store.port,
                    first_rank=trainers,
                    workers=workers,
                    world_size=trainers + workers * len(engines),
                    backend=backend,
                    bucket_bytes=bucket_bytes,
                    timeout_seconds=timeout.total_seconds(),
                    family=asdict(family) if family else None,
                )
                joined = self._invite(invitation, store)
        invitation = _Invitation(**self._trainers.gather(invitation and asdict(invitation))[0])
        self._sync = WeightSync(
            source=source,
            source_groups=source_groups,
            skip=skip,
            store=store if rank == 0 else invitation.connect(),
            rank=rank,
            **invitation.options(),
        )
        with self._trainers.all_or_none("Reaching vLLM"):
            self._results(joined)

    def run(self) -> SyncReport:
        """Update every engine, between vLLM's start and finish of a weight update. Collective.

        Pausing generation and resetting the prefix cache are left to the caller.

        Returns:
            What carried each tensor, the bytes moved and the time taken.

        Raises:
            LayoutError: On every rank, if the model has changed so that it no longer fits.
            SyncError: On every rank, if an engine fails or is lost. Make a new sync to go on.
        """
        with self._trainers.all_or_none("Starting vLLM's weight update"):
            self._results([self._threads.submit(e.start_weight_update) for e in self._engines])
        updates = [self._threads.submit(engine.update_weights, {}) for engine in self._engines]
        report = self._sync.run()
        with self._trainers.all_or_none("Finishing vLLM's weight update"):
            self._results(updates)
            self._results([self._threads.submit(e.finish_weight_update) for e in self._engines])
        return report

    def close(self) -> None:
        """Free the trainer's end. Every rank calls it; a second call does nothing."""
        self._sync.close()
        self._threads.shutdown(wait=False)

    def _invite(self, invitation: "_Invitation", store: dist.Store) -> list[Future[None]]:
        """Returns once every worker has arrived, and raises as soon as an engine refuses."""
        calls = []
        for number, engine in enumerate(self._engines):
            own = {"first_rank": invitation.first_rank + number * invitation.workers}
            calls.append(
                self._threads.submit(engine.init_weight_transfer_engine, asdict(invitation) | own)
            )

        def all_arrived() -> bool:
            self._results(wait(calls, _POLL_SECONDS, FIRST_EXCEPTION).done)
            return store.add(_ARRIVED, 0) == invitation.workers * len(calls)

        try:
            Deadline(self._timeout).poll(all_arrived)
        except Exception as error:
            raise RuntimeError(
                f'{error}. Each engine needs --weight-transfer-config \'{{"backend": '
                f'"pgcollection"}}\', pgcollection installed, and {invitation.workers} workers '
                f"that can reach {invitation.host}. Its log may say more."
            ) from error
        return calls

    def _results(self, calls: "Sequence[Future[None]] | set[Future[None]]") -> None:
        for call in calls:
            call.result(self._timeout.total_seconds())


@dataclass
class _Invitation(base.WeightTransferInitInfo):  # type: ignore[misc]
    """What a worker needs to join a sync. It travels as JSON."""

    host: str
    port: int
    first_rank: int  # of the engine's workers
    workers: int
    world_size: int
    backend: str
    bucket_bytes: int
    timeout_seconds: float
    family: dict[str, Any] | None

    def connect(self) -> dist.Store:
        return dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=self.timeout_seconds))

    def options(self) -> dict[str, Any]:
        return {
            "world_size": self.world_size,
            "backend": self.backend,
            "bucket_bytes": self.bucket_bytes,
            "timeout": timedelta(seconds=self.timeout_seconds),
            "family": None if self.family is None else Family(**self.family),
        }


@dataclass
class _NoUpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    """The plan already says all that an update needs."""


class _WorkerEngine(base.WeightTransferEngine):  # type: ignore[misc]
    """The worker's end, which vLLM makes and calls."""

    init_info_cls, update_info_cls = _Invitation, _NoUpdateInfo
    supports_draft_weight_update = False
    _sync: WeightSync | None = None

    def init_transfer_engine(self, init_info: _Invitation) -> None:
        self.shutdown()
        parallel = self.parallel_config
        worker = parallel.data_parallel_index * parallel.world_size + parallel.rank
        if worker >= init_info.workers:
            raise ValueError(
                f"This is worker {worker}, but VllmSync has workers={init_info.workers}."
            )
        store = init_info.connect()
        store.add(_ARRIVED, 1)
        self._sync = WeightSync(
            target=self.model.load_weights,
            config=self.model_config.hf_config,
            store=store,
            rank=init_info.first_rank + worker,
            **init_info.options(),
        )

    def start_weight_update(self) -> None:
        if self._sync is None:  # before the model is taken apart
            raise RuntimeError("This engine has not joined a sync. Make a new VllmSync.")
        if self.device.type == "cpu":
            _forget_expert_kernels(self.model)
        getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # vLLM's own then waits for a GPU, which a run has done already and a CPU engine lacks.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _NoUpdateInfo) -> None:
        assert self._sync is not None
        self._sync.run()

    def finish_weight_update(self) -> None:
        if hasattr(reload, "finish_reload"):
            reload.finish_reload(self.model, self.model_config, self.device)
        else:
            reload.finalize_layerwise_reload(self.model, self.model_config)
        if self.device.type == "cpu":
            _repack_tied_layers(self.model)

    def shutdown(self) -> None:
        if self._sync:
            self._sync.close()
        self._sync = None


def register() -> None:
    """vLLM calls this in its processes, through the ``vllm.general_plugins`` entry point."""
    WeightTransferEngineFactory.register_engine("pgcollection", _WorkerEngine)


def _forget_expert_kernels(model: torch.nn.Module) -> None:
    """On a CPU, vLLM packs the experts only when it makes their kernel, and not after an update."""
    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if getattr(method, "unquantized_backend", None) is not None:
            method.moe_kernel = None


def _repack_tied_layers(model: torch.nn.Module) -> None:
    """On a CPU, a tied output layer has a packed copy of the embedding, which vLLM leaves stale."""
    seen = set()
    for module in model.modules():
        weight, method = getattr(module, "weight", None), getattr(module, "quant_method", None)
        if weight is not None and method is not None and id(weight) in seen:
            method.process_weights_after_loading(module)
        seen.add(id(weight))


def _serve_store(host: str, timeout: timedelta) -> dist.TCPStore:
    """Listens on ``host`` alone, whereas torch would listen on every interface."""
    family = socket.getaddrinfo(host, 0)[0][0]
    store = serve_store(socket.create_server((host, 0), family=family))
    store.set_timeout(timeout)
    return store

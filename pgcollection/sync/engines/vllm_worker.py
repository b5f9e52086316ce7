"""A vLLM worker's end of a `VllmSync`: a transfer engine, which vLLM makes and calls.

No call raises. vLLM would hide the error behind an HTTP 500, and some releases then take one
worker's stale reply for that to the next call. The trainer learns of faults through the store.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from vllm.distributed.weight_transfer import base
from vllm.logger import init_logger

from pgcollection.sync.engines.vllm_control import ANSWERS, FAULT, GREETING, TICKETS, Greeting
from pgcollection.sync.engines.vllm_model import ServedModel
from pgcollection.sync.errors import LayoutError, SyncError
from pgcollection.sync.settings import SyncSettings
from pgcollection.sync.transfer import Transfer
from pgcollection.sync.watch import WatchedModel
from pgcollection.sync.watchdog import Watchdog, sound_alarm

_logger = init_logger("vllm.pgcollection")
# The trainer listens already, and an engine stands still while its workers try a wrong address.
_CONNECT_TIMEOUT = timedelta(seconds=30)


@dataclass
class _Request(base.WeightTransferInitInfo):  # type: ignore[misc]
    """The one call outside an update that takes arguments, and so serves all those steps."""

    step: str  # "greet", "join", "prepare", "remember" or "close"
    sync: str  # which sync asks, for an engine may have joined another since
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Update(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    sync: str


class WorkerEngine(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = _Request, _Update
    supports_draft_weight_update = False

    _sync: str | None = None
    _store: Any = None
    _transfer: Transfer | None = None
    _served: ServedModel | None = None
    # These outlive a sync that fails, and even its trainer, for the next one to put right.
    _is_updating = _resume_is_owed = False
    _is_loaded = False

    def init_transfer_engine(self, init_info: _Request) -> None:
        with self._reporting_faults():
            if init_info.step == "greet":
                self._greet(init_info.sync, **init_info.arguments)
            elif not self._answer(init_info.sync):
                return
            elif init_info.step == "join":
                self._join(**init_info.arguments)
            elif init_info.step == "prepare" and self._transfer:
                self._transfer.begin()
            elif init_info.step == "remember":
                self._resume_is_owed = init_info.arguments["resume_is_owed"]
            elif init_info.step == "close":
                self.shutdown()

    def start_weight_update(self) -> None:
        self._is_updating, self._is_loaded = True, False

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # vLLM's own then waits for a GPU, which a run has done already and a CPU engine lacks.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _Update) -> None:
        with self._reporting_faults():
            if self._answer(update_info.sync) and self._transfer:
                self._transfer.move(source=[], target=[])  # a callable has no tensors
                self._is_loaded = True

    def finish_weight_update(self) -> None:
        self._is_updating = False
        with self._reporting_faults(is_news=self._is_loaded):  # vLLM refuses what was cut short
            if self._served:
                self._served.finish()

    def shutdown(self) -> None:
        transfer, self._transfer = self._transfer, None
        self._sync = self._store = None
        if transfer:
            transfer.close(abort=True)  # its trainer may be gone

    def _greet(self, sync: str, host: str, port: int, engine: int, seconds: float) -> None:
        self._engine, self._timeout = engine, timedelta(seconds=seconds)
        if sync == self._sync:
            raise ValueError("engines= has this engine twice")
        self.shutdown()
        self._store, self._sync = dist.TCPStore(host, port, timeout=_CONNECT_TIMEOUT), sync
        self._store.set_timeout(self._timeout)
        parallel, speculation = self.parallel_config, self.vllm_config.speculative_config
        # A method that has no weights, such as n-grams, names the served model as its draft.
        draft = speculation.draft_model_config if speculation else None
        greeting = Greeting(
            engine,
            place=parallel.data_parallel_index * parallel.world_size + parallel.rank,
            replica_size=parallel.world_size,
            is_partial=parallel.local_engines_only,
            is_updating=self._is_updating,
            resume_is_owed=self._resume_is_owed,
            has_draft=draft is not None and draft is not speculation.target_model_config,
        )
        self._ticket = self._store.add(TICKETS, 1) - 1
        self._store.set(GREETING.format(self._ticket), json.dumps(greeting))

    def _answer(self, sync: str) -> bool:
        """Whether the call is from this worker's sync, which is then told that it has arrived."""
        if sync == self._sync:
            self._store.add(ANSWERS.format(self._engine), 1)
        return sync == self._sync

    def _join(self, ranks: list[int], settings: dict[str, Any]) -> None:
        self._served = served = ServedModel(self)
        self._transfer = Transfer(
            Watchdog(self._store, ranks[self._ticket], range(max(ranks) + 1), self._timeout),
            WatchedModel("source"),
            WatchedModel("target", served.load),
            SyncSettings.from_json(settings, self._timeout),
            config=None,
            nccl=self.device.type == "cuda",
            find_needs=served.find_needs,
        )
        self._transfer.connect()

    @contextmanager
    def _reporting_faults(self, is_news: bool = True) -> Iterator[None]:
        try:
            yield
        except (LayoutError, SyncError) as error:  # the trainer has raised it too
            _logger.error("%s", error)
        except Exception as error:
            _logger.exception("The weight sync failed.")
            if self._sync and is_news:
                with suppress(RuntimeError):
                    self._store.set(FAULT.format(self._engine), repr(error))
                sound_alarm(self._store, f"a worker of engine {self._engine} raised {error!r}")

"""One rank's part in a transfer: agree on a plan, keep it up to date, and carry it out.

Every rank works the plan out from the same facts, so all of them refuse or none does.
"""

import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch

from pgcollection.collector import without_collector
from pgcollection.sync import agreement
from pgcollection.sync.backends.connections import Connections
from pgcollection.sync.backends.copies import geometry_of
from pgcollection.sync.backends.protocol import RankContext, Unavailable
from pgcollection.sync.backends.tensor_memory import gpu_identity
from pgcollection.sync.comparison.differences import same_model
from pgcollection.sync.config import HuggingFaceConfig
from pgcollection.sync.delivery import Delivery, load_all
from pgcollection.sync.errors import LayoutError, SyncError, listing
from pgcollection.sync.layout.converter import Converter
from pgcollection.sync.layout.inventory import TensorInfo
from pgcollection.sync.layout.presumed import check_copies
from pgcollection.sync.models import NamedTensors
from pgcollection.sync.planning.narrowing import Need, narrow, own_layout
from pgcollection.sync.planning.placement import Location, place
from pgcollection.sync.planning.plan import CUDA_IPC, plan_transfer
from pgcollection.sync.planning.routes import Routing, route_weights
from pgcollection.sync.report import by_reason, report_on, slow_paths
from pgcollection.sync.settings import SyncSettings
from pgcollection.sync.watch import WatchedModel, Weights
from pgcollection.sync.watchdog import Watchdog

_CPU = torch.device("cpu")
_UNTOUCHED, _PARTLY_WRITTEN = "Nothing was written.", "The target may be partly written."
_NOT_PINNED = (
    "The source's weights are in host memory that is not pinned, from which a GPU reads several "
    "times slower. Allocate them with pin_memory=True."
)

_LocalTensors = tuple[list[torch.Tensor], list[torch.Tensor]]  # the source's and the target's
#: Says what an engine's worker reads of a checkpoint's tensors. Raises LayoutError on this rank.
_NeedsFinder = Callable[[Mapping[int, TensorInfo], HuggingFaceConfig], list[Need]]


class Transfer:
    """Making one is collective, as are `connect`, `begin`, `move` and `buckets`.

    ``nccl`` says whether this rank may use NCCL; None means if the process uses a GPU.
    """

    def __init__(
        self,
        watchdog: Watchdog,
        source: WatchedModel,
        target: WatchedModel,
        settings: SyncSettings,
        config: object,
        nccl: bool | None,
        find_needs: _NeedsFinder | None = None,
    ) -> None:
        self.watchdog, self._peers = watchdog, watchdog.peers(watchdog.ranks)
        self._source, self._target, self._settings = source, target, settings
        self._given_config, self._nccl, self._find_needs = config, nccl, find_needs
        self._connections = Connections()
        weakref.finalize(self, self._connections.close)
        self._obstacles: dict[str, str] = {}  # why each backend that could not connect did not
        self._warned: set[str] = set()
        self._plans = 0
        self._ended: str | None = None
        watchdog.restart()
        with self._ending_on_failure(_UNTOUCHED):
            agreement.agree_on_settings(self._peers, settings)
            with agreement.refusing_together(self._peers):
                tensors = source.tensors(need_memory=False), target.tensors(need_memory=False)
                source.check_separate(target, *tensors)
            self._make_plan()

    def connect(self) -> None:
        """Connect the backends now, rather than in the first run."""
        with self._ending_on_failure(_UNTOUCHED):
            while True:
                try:
                    return self._connections.connect(self.context)
                except Unavailable as unavailable:
                    backend, self._obstacles[backend] = unavailable.args
                    self._make_plan()

    def begin(self, weights: Weights | None = None) -> _LocalTensors:
        """Refuse, or return what to `move`. Until that ends, a rank that is lost is noticed."""
        tensors = self._prepare(weights)
        self.watchdog.start_heartbeat()
        return tensors

    def move(self, source: list[torch.Tensor], target: list[torch.Tensor]) -> None:
        """Returns once every target holds the weights."""
        with self._ending_on_failure(_PARTLY_WRITTEN), self._target.writing():
            loader = self._target.model.loader if self._target.model else None
            error = load_all(loader, self._stages(source, target))
            failures = agreement.collect(self._peers, repr(error) if error else None)
        self.watchdog.leave()
        if failures:
            headline = f"The target's callable failed. {_PARTLY_WRITTEN}"
            raise SyncError(listing(headline, failures)) from error

    def buckets(self) -> Iterator[NamedTensors]:
        """Yield what a callable would get in each stage. No rank waits for the others' end."""
        stages = self._stages(*self._prepare(None))

        def next_bucket() -> NamedTensors | None:
            with self._ending_on_failure(_PARTLY_WRITTEN), self._target.writing():
                return next(stages, None)

        return iter(next_bucket, None)

    def warn_of_slow_paths(self) -> None:
        """Once for each. The warning points at the line that called this one's caller."""
        texts = list(self._slow_paths)
        is_lender = self._peers.rank in self.context.placement.readers
        if self._source.is_pageable and (is_lender or self.context.message_device != _CPU):
            texts.append(_NOT_PINNED)
        for text in texts:
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(text, RuntimeWarning, stacklevel=3)

    def close(self, *, abort: bool = False) -> None:
        if not (self._ended or abort):
            self.watchdog.linger()
        self._ended = self._ended or "is closed"
        self.watchdog.stop_heartbeat()
        self._connections.close(abort=abort)

    def _prepare(self, weights: Weights | None) -> _LocalTensors:
        """Look the tensors up, and plan anew if those of any rank have changed."""
        if self._ended:
            raise SyncError(f"This transfer {self._ended}; make a new one on every rank.")
        self.watchdog.restart()
        with self._ending_on_failure(_UNTOUCHED):
            problem = None
            try:
                tensors = self._local_tensors(weights)
            except Exception as error:
                problem = agreement.describe(error)
            changed = problem is not None or self._description() != self._planned_for
            if self._peers.decide(changed, lambda votes: any(vote for vote, _ in votes)):
                agreement.refuse_together(self._peers, problem)
                self._make_plan()
                self.connect()
                self._peers.barrier()  # heartbeats are expected from here, and planning takes long
            if self._presuming:
                self._source.finish_parameter_gather()
                check_copies(self._peers, self._presuming, tensors[0], self._has_callables)
        self.connect()
        return tensors

    def _local_tensors(self, weights: Weights | None) -> _LocalTensors:
        source = self._source.tensors() if weights is None else self._source.tensors_from(weights)
        if self._converter.gathers:
            self._source.check_groups("the family's converter computes on whole tensors")
        target = self._target.tensors()
        self._source.check_separate(self._target, source, target)
        return source, target

    def _make_plan(self) -> None:
        self._connections.close()
        self._planned_for: object = None
        self._converter = Converter(self._source.model, self._settings.family)
        models = self._converter.model, self._target.model
        job = agreement.exchange_models(self._peers, *models, self._given_config)
        with without_collector():
            self._plan(*self._route(job))
        self._planned_for = self._description()

    def _route(self, job: agreement.JobModels) -> tuple[Routing, dict[str, str]]:
        """An engine's workers get only what they read. Also returns why some of that is whole."""
        peers, settings = self._peers, self._settings
        with same_model(*job, settings.family, settings.allow_different):
            routing = route_weights(*job, settings.family, settings.vocab_size)
        self._scaling, self._has_callables = job.config.fp8, routing.checkpoint is not None
        self._presuming = {rank: own for rank, own in routing.sources.items() if own.presumed}
        if routing.checkpoint is None:
            return routing, {}
        tensors = routing.checkpoint.buffered
        with agreement.refusing_together(peers):
            own_needs = self._find_needs(tensors, job.config) if self._find_needs else None
        if own_needs is not None:
            routing.targets[peers.rank] = own_layout(routing.checkpoint, own_needs)
        workers = []
        for fields, ranks in agreement.votes_for(peers, own_needs):
            workers.append((list(map(Need.from_json, fields)), tuple(ranks)))
        return narrow(routing, workers) if workers else (routing, {})

    def _plan(self, routing: Routing, whole_reasons: dict[str, str]) -> None:
        """Keep this rank's share of the job's plan."""
        peers, settings, rank = self._peers, self._settings, self._peers.rank
        gathered = zip(peers.ranks, peers.gather(self._location()), strict=True)
        locations = {other: Location(*fields) for other, fields in gathered}
        ipc_obstacle, m2n_obstacle = map(self._obstacles.get, (CUDA_IPC, "nccl-m2n"))
        may_read = () if ipc_obstacle else routing.targets
        placement = place(locations, may_read, routing.has_buckets, settings.bucket_bytes)
        readers, on_gpus = placement.readers, all(own.uses_nccl for own in locations.values())
        plan = plan_transfer(
            routing, settings.backend, placement.plan_bytes, m2n_obstacle, readers, on_gpus, rank
        )
        if plan.fallback_reasons and not settings.fallback:
            verdict = "cannot go by nccl-m2n, and fallback=False"
            raise LayoutError(by_reason(plan.fallback_reasons, verdict))

        network, device = plan.network_ranks, self._device()
        self.report = report_on(routing, plan, whole_reasons)
        self._slow_paths = list(slow_paths(self.report, network, placement, ipc_obstacle))
        by_gloo = placement.nccl_obstacle(network if rank in network else [rank])
        self._plans += 1
        self.context = RankContext(
            plan.for_ranks(readers.get(rank, [rank])),
            placement,
            routing.sources.get(rank),
            routing.targets,
            device,
            _CPU if by_gloo else device,
            f"plan {self._plans}",
            self.watchdog,
            peers,
        )

    def _stages(
        self, source: list[torch.Tensor], target: list[torch.Tensor]
    ) -> Iterator[NamedTensors]:
        if not self._presuming:  # or `_prepare` has done it, and it would gather everything again
            self._source.finish_parameter_gather()
        self._target.finish_parameter_gather()
        computed = self._converter.compute(source, self._source.groups, self.watchdog.poll)
        geometry = [*self._source.geometry, *map(geometry_of, computed)]
        self._connections.bind(geometry, self._target.geometry)
        readable = self._source.readable([*source, *computed])
        delivery = Delivery(self.context.target, target, self._scaling)
        # A loop's variable would hold each bucket while the next is filled.
        yield from map(delivery.deliver, self._connections.run(readable, dict(enumerate(target))))
        self._target.make_stay(target)
        self.watchdog.wait_for_stream(self.context.device)

    def _description(self) -> object:
        """All that this rank has contributed to the plan."""
        models = self._source.model, self._target.model
        return [model and model.inventory for model in models], self._location()

    def _location(self) -> Location:
        device = self._device()
        return Location(gpu_identity(device), device.type == "cuda" and self._nccl is not False)

    def _device(self) -> torch.device:
        """The GPU of this rank's tensors, or else the current one, if the process uses any."""
        gpus = {d for d in self._source.devices | self._target.devices if d.type == "cuda"}
        if len(gpus) == 1:
            return gpus.pop()
        if self._nccl or torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return _CPU

    @contextmanager
    def _ending_on_failure(self, consequence: str) -> Iterator[None]:
        """After anything but a refusal, ranks may be anywhere in the plan and cannot resume it."""
        try:
            yield
        except LayoutError:
            raise
        except BaseException as error:
            if self._ended == "has failed":
                raise
            self._ended = "has failed"
            cause = self.watchdog.report(error)
            with suppress(Exception):  # the first error is the one to report
                self.close(abort=True)
            traceback.clear_frames(error.__traceback__)  # their locals hold buffers and sockets
            if not isinstance(error, Exception):
                raise
            raise SyncError(f"The weight transfer failed. {consequence} Cause: {cause}") from error

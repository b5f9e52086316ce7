"""One rank's part in a transfer: agree on a plan, keep it up to date, and carry it out."""

import traceback
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from types import MappingProxyType

import torch

from pgcollection.collector import without_collector
from pgcollection.sync import agreement, backends
from pgcollection.sync.backends.copies import Tensors, bucket_geometry, geometry_of, padding_views
from pgcollection.sync.backends.protocol import Backend, RankContext, Unavailable
from pgcollection.sync.backends.tensor_memory import gpu_identity
from pgcollection.sync.comparison.differences import same_model
from pgcollection.sync.config import HuggingFaceConfig
from pgcollection.sync.delivery import Delivery
from pgcollection.sync.errors import LayoutError, SyncError, listing
from pgcollection.sync.layout.converter import Converter
from pgcollection.sync.layout.inventory import TensorInfo
from pgcollection.sync.layout.pieces import Layout
from pgcollection.sync.layout.regions import Geometry, Memory
from pgcollection.sync.planning import narrowing
from pgcollection.sync.planning.narrowing import Need
from pgcollection.sync.planning.placement import Location, place
from pgcollection.sync.planning.plan import CUDA_IPC, TransferPlan, plan_transfer
from pgcollection.sync.planning.routes import Routing, route_weights
from pgcollection.sync.report import SyncReport, by_reason
from pgcollection.sync.settings import SyncSettings
from pgcollection.sync.watch import WatchedModel, Weights, check_separate
from pgcollection.sync.watchdog import Alarm, Watchdog, sound_alarm

_CPU = torch.device("cpu")
_UNTOUCHED, _PARTLY_WRITTEN = "Nothing was written.", "The target may be partly written."

_LocalTensors = tuple[list[torch.Tensor], list[torch.Tensor]]  # the source's and the target's
#: Says what an engine's worker reads of a checkpoint's tensors. Raises LayoutError on this rank.
NeedsFinder = Callable[[Mapping[int, TensorInfo], HuggingFaceConfig], list[Need]]


class Transfer:
    """Making one is collective, as are `connect`, `begin`, `move` and `steps`.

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
        find_needs: NeedsFinder | None = None,
    ) -> None:
        self.watchdog, self._peers = watchdog, watchdog.peers(watchdog.ranks)
        self._source, self._target, self._settings = source, target, settings
        self._given_config, self._nccl, self._find_needs = config, nccl, find_needs
        self._connections = _Connections()
        weakref.finalize(self, self._connections.close)
        self._obstacles: dict[str, str] = {}  # why each backend that could not connect did not
        self._warned: set[str] = set()
        self._checked_reads = (0, 0)
        self._plans = 0
        self._ended: str | None = None
        watchdog.restart()
        with self._ending_on_failure(_UNTOUCHED):
            agreement.agree_on_settings(self._peers, settings)
            _, problem = agreement.attempt(lambda: self._local_tensors(None, need_memory=False))
            agreement.refuse_together(self._peers, problem)
            self._make_plan()

    @property
    def plan(self) -> TransferPlan:
        return self._context.plan

    @property
    def target_layout(self) -> Layout | None:
        return self._context.target

    def connect(self) -> None:
        """Connect the backends now, rather than in the first run."""
        with self._ending_on_failure(_UNTOUCHED):
            while not self._connections.backends:
                name = None
                try:
                    for name, stages in groupby(self.plan.stages, lambda stage: stage.backend):
                        name = CUDA_IPC if self._context.placement.readers else name
                        self._connections.add(backends.BY_NAME[name](list(stages), self._context))
                except Unavailable as obstacle:
                    self._obstacles[str(name)] = str(obstacle)
                    self._make_plan()

    def _prepare(self, weights: Weights | None) -> _LocalTensors:
        """Refuse, or be ready to run with the source's and the target's tensors that it returns."""
        if self._ended:
            raise SyncError(f"This transfer {self._ended}; make a new one on every rank.")
        self.watchdog.restart()
        with self._ending_on_failure(_UNTOUCHED):
            tensors, problem = agreement.attempt(lambda: self._local_tensors(weights))
            changed = problem is not None or self._description() != self._planned_for
            if self._peers.decide(changed, lambda votes: any(vote for vote, _ in votes)):
                agreement.refuse_together(self._peers, problem)
                self._make_plan()
                self.connect()
                self._peers.barrier()  # heartbeats are expected from here, and planning takes long
        self.connect()
        assert tensors is not None
        return tensors

    def begin(self, weights: Weights | None = None) -> _LocalTensors:
        """Refuse, or return what to `move`. Until that ends, a rank that is lost is noticed."""
        tensors = self._prepare(weights)
        self.watchdog.start_heartbeat()
        return tensors

    def move(self, source: list[torch.Tensor], target: list[torch.Tensor]) -> None:
        """Returns once every target holds the weights."""
        with self._ending_on_failure(_PARTLY_WRITTEN):
            delivery = self._delivery(target)
            with self._writing():
                for _ in self._stages(source, target, delivery):
                    pass
            error = delivery.final_error() if delivery else None
            failures = agreement.collect(self._peers, repr(error) if error else None)
        self.watchdog.leave()
        if failures:
            headline = f"The target's callable failed. {_PARTLY_WRITTEN}"
            raise SyncError(listing(headline, failures)) from error

    def steps(self) -> Generator[None]:
        """Carry out the plan, and pause after each stage. No rank waits for the others' end."""
        source, target = self._prepare(None)
        delivery = self._delivery(target)
        stages = self._stages(source, target, delivery)
        while True:
            with self._ending_on_failure(_PARTLY_WRITTEN), self._writing():
                if not next(stages, False):
                    return
                if delivery and delivery.error:
                    raise delivery.error
            yield

    def warn_of_slow_paths(self) -> None:
        """Once for each. The warning points at the line that called this one's caller."""
        for text in self._slow_paths():
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(text, RuntimeWarning, stacklevel=3)

    def close(self, *, abort: bool = False) -> None:
        if not (self._ended or abort):
            self.watchdog.linger()
        self._ended = self._ended or "is closed"
        self.watchdog.stop_heartbeat()
        self._connections.close(abort=abort)

    def _local_tensors(self, weights: Weights | None, need_memory: bool = True) -> _LocalTensors:
        if weights is None:
            source = self._source.tensors(need_memory=need_memory)
        else:
            source = self._source.tensors_from(weights)
        if need_memory and self._converter.gathers:
            self._source.check_groups("the family's converter computes on whole tensors")
        target = self._target.tensors(need_memory=need_memory)
        if (reads := (self._source.reads, self._target.reads)) != self._checked_reads:
            check_separate(self._source, source, target)
            self._checked_reads = reads
        return source, target

    @without_collector()
    def _make_plan(self) -> None:
        """Every rank works the plan out from the same facts, so all of them refuse or none does."""
        peers, settings = self._peers, self._settings
        self._connections.close()
        self._planned_for: object = None
        self._converter = Converter(self._source.model, settings.family)
        job = agreement.exchange_models(
            peers, self._converter.model, self._target.model, self._given_config
        )
        self.config = job.config
        with same_model(*job, settings.family, settings.allow_different):
            routing = route_weights(*job, settings.family, settings.vocab_size)
        routing, targets, whole_reasons = self._narrow_to_needs(routing)

        gathered = zip(peers.ranks, peers.gather(self._location()), strict=True)
        locations = {rank: Location(*fields) for rank, fields in gathered}
        readers = () if CUDA_IPC in self._obstacles else routing.targets
        buffered = any(layout.buffered for layout in routing.targets.values())
        placement = place(locations, readers, buffered, settings.bucket_bytes)
        plan = plan_transfer(
            routing,
            settings.backend,
            placement.plan_bytes,
            self._obstacles.get("nccl-m2n"),
            placement.readers,
            on_gpus=all(location.uses_nccl for location in locations.values()),
            rank=peers.rank,
        )
        if plan.fallback_reasons and not settings.fallback:
            verdict = "cannot go by nccl-m2n, and fallback=False"
            raise LayoutError(by_reason(plan.fallback_reasons, verdict))

        self.report = SyncReport(
            backends=MappingProxyType(plan.backends),
            fallback_reasons=MappingProxyType(plan.fallback_reasons),
            whole_reasons=MappingProxyType(whole_reasons),
            bytes_received=MappingProxyType(narrowing.bytes_by_target(routing, plan)),
            model_bytes=narrowing.model_bytes(routing),
            bytes_moved=plan.bytes_moved,
        )
        network = plan.network_ranks if peers.rank in plan.network_ranks else [peers.rank]
        self._plans += 1
        self._context = RankContext(
            plan.for_rank(peers.rank),
            placement,
            routing.sources,
            targets,
            self._device(),
            _CPU if placement.nccl_obstacle(network) else self._device(),
            f"plan {self._plans}",
            self.watchdog,
            peers,
        )
        self._planned_for = self._description()

    def _narrow_to_needs(
        self, routing: Routing
    ) -> tuple[Routing, dict[int, Layout], dict[str, str]]:
        """The routing, the targets as this rank sees them, and why some tensors go whole."""
        checkpoint, targets = routing.checkpoint, dict(routing.targets)
        if checkpoint is None:
            return routing, targets, {}
        own, problem = None, None
        if find := self._find_needs:
            own, problem = agreement.attempt(lambda: find(checkpoint.buffered, self.config))
        agreement.refuse_together(self._peers, problem)
        workers, reasons = [], {}
        for fields, ranks in self._peers.decide(own, lambda votes: votes):
            if fields is not None:
                workers.append((list(map(Need.from_json, fields)), tuple(ranks)))
        for needs, _ in workers:
            for need in needs:
                if need.whole_because:
                    reasons[checkpoint.buffered[need.tensor].name] = need.whole_because
        if own is not None:
            targets[self._peers.rank] = narrowing.own_layout(checkpoint, own)
        return narrowing.narrow(routing, workers) if workers else routing, targets, reasons

    def _slow_paths(self) -> Iterator[str]:
        report, placement, network = self.report, self._context.placement, self.plan.network_ranks
        if report.fallback_reasons:
            yield by_reason(report.fallback_reasons, "fall back from nccl-m2n to another backend")
        if report.whole_reasons:
            yield by_reason(report.whole_reasons, "go whole to every worker of an engine")
        obstacle = placement.nccl_obstacle(network)
        if CUDA_IPC in self._obstacles:
            yield f"CUDA IPC failed, so Gloo carries the weights: {self._obstacles[CUDA_IPC]}"
        elif obstacle and any(placement.locations[rank].gpu for rank in network):
            yield f"Gloo carries the weights, many times slower than NCCL, because {obstacle}."
        uploads = self._context.message_device != _CPU or self._peers.rank in placement.readers
        if uploads and self._source.is_pageable:
            yield (
                "The source's weights are in host memory that is not pinned, from which a GPU "
                "reads several times slower. Allocate them with pin_memory=True."
            )

    def _delivery(self, target: Sequence[torch.Tensor]) -> Delivery | None:
        model, layout = self._target.model, self.target_layout
        if model is None or layout is None:
            return None
        return Delivery(layout, target, model.loader, self.config.fp8)

    def _stages(
        self, source: list[torch.Tensor], target: list[torch.Tensor], delivery: Delivery | None
    ) -> Iterator[bool]:
        self._source.finish_parameter_gather()
        self._target.finish_parameter_gather()
        computed = self._converter.compute(source, self._source.groups, self.watchdog.poll)
        geometry = [*self._source.geometry, *map(geometry_of, computed)]
        self._connections.bind(self._context, geometry, self._target.geometry)
        readable = self._source.readable([*source, *computed])
        for received in self._connections.run(readable, dict(enumerate(target))):
            if delivery:
                delivery.deliver(received)
            del received
            yield True
        self._target.make_stay(target)
        self.watchdog.wait_for_stream(self._context.device)

    def _writing(self) -> torch.inference_mode | torch.no_grad:
        return torch.inference_mode() if self._target.in_inference_mode else torch.no_grad()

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
            cause = str(error) if isinstance(error, Alarm) else _cause(self.watchdog, error)
            cause = sound_alarm(self.watchdog.store, cause)
            with suppress(Exception):  # the first error is the one to report
                self.close(abort=True)
            traceback.clear_frames(error.__traceback__)  # their locals hold buffers and sockets
            if not isinstance(error, Exception):
                raise
            raise SyncError(f"The weight transfer failed. {consequence} Cause: {cause}") from error


class _Connections:
    """A plan's backends, with their copies worked out for the tensors as they last lay."""

    def __init__(self) -> None:
        self.backends: list[Backend] = []
        self._geometry: object = None

    def add(self, backend: Backend) -> None:
        self.backends.append(backend)
        backend.connect()

    def bind(self, context: RankContext, source: list[Geometry], target: list[Geometry]) -> None:
        if self._geometry == (source, target):
            return
        readable, writable = Memory(), Memory()
        if layout := context.sources.get(context.rank):
            readable.add(layout.pieces, dict(enumerate(source)))
            readable.drop_duplicates()
        if layout := context.target:
            buffered = bucket_geometry(layout.buffered, context.message_device)
            writable.add(layout.pieces, dict(enumerate(target)) | buffered)
        for backend in self.backends:
            backend.bind(readable, writable)
        self._padding = padding_views(context.target, writable)
        self._geometry = source, target

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        for backend in self.backends:
            yield from backend.run(source, target)
        for padding in self._padding.of(target):
            padding.zero_()

    def close(self, *, abort: bool = False) -> None:
        self._geometry = None
        while self.backends:
            self.backends.pop().close(abort=abort)


def _cause(watchdog: Watchdog, error: BaseException) -> str:
    cause = f"rank {watchdog.rank} raised {type(error).__name__}: {error}"
    if isinstance(error, TimeoutError) or "gloo" in str(error):
        seconds = watchdog.timeout.total_seconds()
        return f"a rank has died, or not arrived within {seconds:g} s; {cause}"
    return cause

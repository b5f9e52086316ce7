"""One rank's part in a transfer: agree on a plan, keep it up to date, and carry it out."""

import traceback
import uuid
import warnings
import weakref
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from pgcollection.ranks.agreement import Peers, Votes
from pgcollection.sync import agreement
from pgcollection.sync.backends.communicator import Communicator, Deadline
from pgcollection.sync.backends.cuda_ipc import CudaIpc, Location, find_readers
from pgcollection.sync.backends.m2n import connect_m2n
from pgcollection.sync.backends.m2n_binding import M2NBinding
from pgcollection.sync.backends.tensor_memory import gpu_identity
from pgcollection.sync.comparison.differences import same_model
from pgcollection.sync.delivery import Delivery
from pgcollection.sync.errors import LayoutError, SyncError, listing
from pgcollection.sync.executor import PlanExecutor
from pgcollection.sync.planning.plan import TransferPlan, plan_transfer
from pgcollection.sync.planning.routes import route_weights
from pgcollection.sync.settings import SyncSettings, usable_timeout
from pgcollection.sync.watch import WatchedModel, check_separate

_CPU = torch.device("cpu")
_UNTOUCHED, _PARTLY_WRITTEN = "Nothing was written.", "The target may be partly written."

_LocalTensors = tuple[list[torch.Tensor], list[torch.Tensor]]  # the source's and the target's


class Transfer:
    """Making one is collective, as are `connect`, `run` and `steps`.

    ``nccl`` says whether this rank may use NCCL; None means if the process uses a GPU.
    """

    def __init__(
        self,
        peers: Peers,
        store: dist.Store,
        source: WatchedModel,
        target: WatchedModel,
        settings: SyncSettings,
        config: object,
        nccl: bool | None,
    ) -> None:
        self._peers, self._store, self._source, self._target = peers, store, source, target
        self._settings, self._given_config, self._nccl = settings, config, nccl
        self.deadline = Deadline(usable_timeout(settings.timeout))
        self._communicator: Communicator | None = None
        self._m2n: M2NBinding | None = None
        self._m2n_obstacle: str | None = None
        self._ipc: CudaIpc | None = None
        self._ipc_obstacle: str | None = None
        self._checked_reads = (0, 0)
        self._delivery: Delivery | None = None
        self._ended: str | None = None
        self._executor: PlanExecutor | None = None
        # What the plan, the communicator and the executor were made for.
        self._planned_for: object = None
        self._groups: object = None
        self._geometry: object = None
        try:
            with self._ending_on_failure(_UNTOUCHED):
                agreement.agree_on_settings(self._peers_in_time(), settings)
                _, problem = agreement.attempt(lambda: self._local_tensors(need_memory=False))
                agreement.refuse_together(peers, problem)
                if settings.backend == "nccl-m2n":
                    device = self._gpu() if self._location().uses_nccl else None
                    self._m2n, self._m2n_obstacle = connect_m2n(peers, device or _CPU)
                self._make_plan()
        except LayoutError:
            self.close()
            raise

    def connect(self) -> None:
        """Make the process groups now, rather than in the first run."""
        self.deadline.restart()
        with self._ending_on_failure(_UNTOUCHED):
            self._connect()

    def run(self) -> None:
        """Returns once every target holds the weights."""
        for _ in self.steps(keep_errors=True):
            pass
        with self._ending_on_failure(_PARTLY_WRITTEN):
            error = self._delivery.final_error() if self._delivery else None
            self._delivery = None
            failures = agreement.collect(self._peers_in_time(), repr(error) if error else None)
        if failures:
            headline = f"The target's callable failed. {_PARTLY_WRITTEN}"
            raise SyncError(listing(headline, failures)) from error

    def steps(self, keep_errors: bool = False) -> Generator[None]:
        """Carry out the plan, and pause after each stage. No rank waits for the others' end.

        With ``keep_errors``, a rank whose callable fails goes on, so that the others can finish.
        """
        if self._ended:
            raise SyncError(f"This transfer {self._ended}; make a new one on every rank.")
        self.deadline.restart()
        with self._ending_on_failure(_PARTLY_WRITTEN):
            (source, target), keep_mapped = self._start_run()
            stages = self._stages(source, target)
            del source, target
        mode = torch.inference_mode if self._target.in_inference_mode else torch.no_grad
        more = True
        while more:
            with self._ending_on_failure(_PARTLY_WRITTEN), mode():
                more = next(stages, False)
                if self._delivery and self._delivery.error and not keep_errors:
                    raise self._delivery.error
            if more:
                yield
        if self._ipc and not keep_mapped:
            self._ipc.close()

    def close(self, *, abort: bool = False) -> None:
        self._ended = self._ended or "is closed"
        self._executor = self._delivery = None
        if self._ipc:
            self._ipc.close()
        m2n, self._m2n = self._m2n, None
        if m2n:
            (m2n.abort if abort else m2n.close)()
        if self._communicator:
            self._communicator.close(abort=abort)

    def _local_tensors(self, need_memory: bool = True) -> _LocalTensors:
        source = self._source.tensors(need_memory=need_memory)
        target = self._target.tensors(need_memory=need_memory)
        if (reads := (self._source.reads, self._target.reads)) != self._checked_reads:
            check_separate(self._source, source, target)
            self._checked_reads = reads
        return source, target

    def _start_run(self) -> tuple[_LocalTensors, bool]:
        """Bring the plan up to date. Also returns whether to keep IPC mappings after the run."""
        self._source.finish_parameter_gather()
        self._target.finish_parameter_gather()
        tensors, problem = agreement.attempt(self._local_tensors)
        changed = problem is not None or self._description() != self._planned_for
        moved = self._ipc is not None and self._ipc.prepare_lender(self._source.reads)
        changed, moved = self._peers_in_time().decide([changed, moved], _any_of_each)
        if changed:
            agreement.refuse_together(self._peers, problem)
            self._make_plan()
        assert tensors is not None
        if self._ipc and (moved or not self._ipc.is_open):
            self._open_ipc(self._ipc, tensors[0])
        self._connect()
        return tensors, not (moved or changed)

    def _make_plan(self) -> None:
        """Every rank works the plan out from the same facts, so all of them refuse or none does."""
        peers, settings, rank = self._peers, self._settings, self._peers.rank
        self._planned_for = None
        job = agreement.exchange_models(
            peers, self._source.model, self._target.model, self._given_config
        )
        gathered = zip(peers.ranks, peers.gather(self._location()), strict=True)
        locations = {peer: Location(*fields) for peer, fields in gathered}
        key = peers.decide(None, lambda _: f"pgcollection/sync/{uuid.uuid4().hex}")

        with same_model(*job, settings.family, settings.allow_different):
            routing = route_weights(*job, settings.family, settings.vocab_size)
        readers = {} if self._ipc_obstacle else find_readers(locations, job.targets)
        on_gpus = all(location.uses_nccl for location in locations.values())
        plan = plan_transfer(
            routing, settings.backend, settings.bucket_bytes, self._m2n_obstacle, readers, on_gpus
        )
        if plan.fallback_reasons and not settings.fallback:
            raise LayoutError(fallback_text(plan, "cannot go by nccl-m2n, and fallback=False"))

        self.plan, self.config = plan.for_rank(rank), job.config
        self.target_layout = routing.targets.get(rank)
        lenders = [lender for lender, ranks in readers.items() if rank in ranks]
        self._source_layouts = {n: routing.sources[n] for n in (rank, *lenders) if n in job.sources}
        store = dist.PrefixStore(key, self._store)
        if self._ipc:
            self._ipc.close()
        self._ipc = CudaIpc(store, rank, self._gpu() or _CPU, readers) if readers else None
        self._choose_communicator(store, locations)
        self._executor = None
        self._planned_for = self._description()

    def _choose_communicator(self, store: dist.Store, locations: dict[int, Location]) -> None:
        """NCCL needs a GPU of its own for each rank. Otherwise Gloo carries the bytes."""
        plan, rank = self.plan, self._peers.rank
        members = [locations[member] for member in plan.network_ranks]
        distinct_gpus = len({member.gpu for member in members}) == len(members)
        nccl = distinct_gpus and all(member.uses_nccl for member in members)
        on_gpu = nccl if rank in plan.network_ranks else locations[rank].uses_nccl
        device = (self._gpu() if on_gpu else None) or _CPU
        groups = plan.network_ranks, plan.broadcast_ranks, list(locations.values())
        if self._communicator and groups == self._groups:
            return
        if self._communicator:
            self._communicator.close()
        self._groups = groups
        self._communicator = Communicator(store, rank, device, self.deadline)
        weakref.finalize(self, self._communicator.close)

    def _connect(self) -> None:
        assert self._communicator is not None
        self._communicator.connect(self.plan.network_ranks, self.plan.broadcast_ranks)

    def _open_ipc(self, ipc: CudaIpc, source: list[torch.Tensor]) -> None:
        """If any process cannot share or map the memory, all of them go on without CUDA IPC."""
        ipc.close()
        self._peers.barrier()
        for step in (lambda: ipc.publish(source), ipc.open):
            if obstacles := agreement.collect(self._peers, agreement.attempt(step)[1]):
                self._ipc_obstacle = listing(
                    "CUDA IPC failed, so Gloo carries the weights:", obstacles
                )
                self._make_plan()
                warnings.warn(self._ipc_obstacle, RuntimeWarning, stacklevel=6)
                return

    def _stages(self, source: list[torch.Tensor], target: list[torch.Tensor]) -> Iterator[bool]:
        model, layout = self._target.model, self.target_layout
        if model and layout:
            self._delivery = Delivery(layout, target, model.loader, self.config.fp8)
        borrowed = self._ipc.borrowed if self._ipc else {}
        for received in self._current_executor().run(
            {self._peers.rank: source, **borrowed}, target
        ):
            if self._delivery:
                self._delivery.deliver(received)
            del received
            yield True
        self._target.make_stay(target)
        self.deadline.wait_for_stream(self._gpu() or _CPU)

    def _current_executor(self) -> PlanExecutor:
        """The last one, unless the plan has changed or the tensors lie differently."""
        borrowed = self._ipc.geometry if self._ipc else {}
        source, target = (
            {self._peers.rank: self._source.geometry, **borrowed},
            self._target.geometry,
        )
        if self._executor is None or (source, target) != self._geometry:
            assert self._communicator is not None
            sources = {rank: (own, source[rank]) for rank, own in self._source_layouts.items()}
            self._executor = PlanExecutor(
                self.plan, sources, self.target_layout, target, self._communicator, self._m2n
            )
        self._geometry = source, target
        return self._executor

    def _description(self) -> object:
        """All that this rank has contributed to the plan."""
        models = self._source.model, self._target.model
        return [model and model.inventory for model in models], self._location()

    def _location(self) -> Location:
        gpu = self._gpu()
        if gpu is None:
            return Location()
        can_lend = self._target.model is None and self._source.devices == {gpu}
        return Location(gpu_identity(gpu), self._nccl is not False, can_lend)

    def _gpu(self) -> torch.device | None:
        """That of this rank's tensors, or else the current one, if the process uses any."""
        gpus = {d for d in self._source.devices | self._target.devices if d.type == "cuda"}
        if len(gpus) == 1:
            return gpus.pop()
        if self._nccl or torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return None

    def _peers_in_time(self) -> Peers:
        self._peers.timeout = self.deadline.remaining()
        return self._peers

    @contextmanager
    def _ending_on_failure(self, consequence: str) -> Iterator[None]:
        """After anything but a refusal, ranks may be anywhere in the plan and cannot resume it."""
        try:
            yield
        except LayoutError:
            raise
        except BaseException as error:
            self._ended = "has failed"
            with suppress(Exception):  # the first error is the one to report
                self.close(abort=True)
            traceback.clear_frames(error.__traceback__)  # their locals hold buffers and sockets
            if not isinstance(error, Exception):
                raise
            raise SyncError(
                f"The weight transfer failed on rank {self._peers.rank}; another rank may have "
                f"died, or not arrived within {self.deadline.timeout.total_seconds():g} s. "
                f"{consequence} Cause: {type(error).__name__}: {error}"
            ) from error


def fallback_text(plan: TransferPlan, verdict: str) -> str:
    tensors = defaultdict(list)
    for tensor, reason in plan.fallback_reasons.items():
        tensors[reason].append(tensor)
    return listing(
        f"{len(plan.fallback_reasons)} of {len(plan.backends)} tensors {verdict}:",
        (f"{reason}: {len(names)}, such as {names[0]}" for reason, names in tensors.items()),
    )


def _any_of_each(votes: Votes) -> list[bool]:
    return [any(flags) for flags in zip(*(flags for flags, _ in votes), strict=True)]

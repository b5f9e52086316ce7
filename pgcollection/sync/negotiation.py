"""From what each rank has to the one plan of them all.

Every rank works the plan out from the same facts, so all of them refuse or none does.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from pgcollection.collector import without_collector
from pgcollection.ranks.agreement import Peers
from pgcollection.sync.agreement import JobModels, refusing_together, votes_for
from pgcollection.sync.comparison.differences import same_model
from pgcollection.sync.config import HuggingFaceConfig
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.layout.inventory import TensorInfo
from pgcollection.sync.layout.pieces import Layout
from pgcollection.sync.planning.narrowing import Need, narrow, own_layout
from pgcollection.sync.planning.placement import Location, Placement, place
from pgcollection.sync.planning.plan import CUDA_IPC, TransferPlan, plan_transfer
from pgcollection.sync.planning.routes import Routing, route_weights
from pgcollection.sync.report import SyncReport, by_reason, report_on
from pgcollection.sync.settings import SyncSettings

#: Says what an engine's worker reads of a checkpoint's tensors. Raises LayoutError on this rank.
NeedsFinder = Callable[[Mapping[int, TensorInfo], HuggingFaceConfig], list[Need]]


class Agreed(NamedTuple):
    """What one rank keeps of the plan."""

    plan: TransferPlan
    placement: Placement
    source: Layout | None  # its own
    targets: Mapping[int, Layout]  # by rank
    config: HuggingFaceConfig
    report: SyncReport
    slow_paths: list[str]
    presuming: Mapping[int, Layout]  # by rank, the sources that have tensors to `check_copies` of
    has_callables: bool


@without_collector()
def agree_on_plan(
    peers: Peers,
    job: JobModels,
    settings: SyncSettings,
    location: Location,
    obstacles: Mapping[str, str],
    find_needs: NeedsFinder | None,
) -> Agreed:
    """Collective. ``obstacles`` has, for each backend that could not connect, the reason."""
    with same_model(*job, settings.family, settings.allow_different):
        routing = route_weights(*job, settings.family, settings.vocab_size)
    routing, whole_reasons = _narrow_to_needs(peers, routing, job.config, find_needs)

    gathered = zip(peers.ranks, peers.gather(location), strict=True)
    locations = {rank: Location(*fields) for rank, fields in gathered}
    may_read = () if CUDA_IPC in obstacles else routing.targets
    placement = place(locations, may_read, routing.has_buckets, settings.bucket_bytes)
    plan = plan_transfer(
        routing,
        settings.backend,
        placement.plan_bytes,
        obstacles.get("nccl-m2n"),
        placement.readers,
        on_gpus=all(own.uses_nccl for own in locations.values()),
        rank=peers.rank,
    )
    if plan.fallback_reasons and not settings.fallback:
        verdict = "cannot go by nccl-m2n, and fallback=False"
        raise LayoutError(by_reason(plan.fallback_reasons, verdict))

    report = report_on(routing, plan, whole_reasons)
    return Agreed(
        plan.for_ranks(placement.readers.get(peers.rank, [peers.rank])),
        placement,
        routing.sources.get(peers.rank),
        routing.targets,
        job.config,
        report,
        list(_slow_paths(report, plan, placement, obstacles.get(CUDA_IPC))),
        {rank: layout for rank, layout in routing.sources.items() if layout.presumed},
        routing.checkpoint is not None,
    )


def _narrow_to_needs(
    peers: Peers, routing: Routing, config: HuggingFaceConfig, find_needs: NeedsFinder | None
) -> tuple[Routing, dict[str, str]]:
    """The routing in which an engine's workers get what they read, and why some of it is whole."""
    checkpoint = routing.checkpoint
    if checkpoint is None:
        return routing, {}
    with refusing_together(peers):
        own = find_needs(checkpoint.buffered, config) if find_needs else None
    workers, whole_reasons = [], {}
    for fields, ranks in votes_for(peers, own):
        needs = [Need.from_json(need) for need in fields]
        workers.append((needs, tuple(ranks)))
        for need in needs:
            if need.whole_because:
                whole_reasons[checkpoint.buffered[need.tensor].name] = need.whole_because
    if workers:
        routing = narrow(routing, workers)
    if own is not None:
        routing.targets[peers.rank] = own_layout(checkpoint, own)
    return routing, whole_reasons


def _slow_paths(
    report: SyncReport, plan: TransferPlan, placement: Placement, ipc_obstacle: str | None
) -> Iterator[str]:
    if report.fallback_reasons:
        yield by_reason(report.fallback_reasons, "fall back from nccl-m2n to another backend")
    if report.whole_reasons:
        yield by_reason(report.whole_reasons, "go whole to every worker of an engine")
    nccl_obstacle = placement.nccl_obstacle(plan.network_ranks)
    if ipc_obstacle:
        yield f"CUDA IPC failed, so Gloo carries the weights: {ipc_obstacle}"
    elif nccl_obstacle and any(placement.locations[rank].gpu for rank in plan.network_ranks):
        yield f"Gloo carries the weights, many times slower than NCCL, because {nccl_obstacle}."

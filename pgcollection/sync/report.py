"""What a sync tells its user: the report of a run, and a warning for each slow path."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from pgcollection.sync.errors import listing
from pgcollection.sync.layout.boxes import volume
from pgcollection.sync.layout.inventory import Ranks
from pgcollection.sync.planning.placement import Placement
from pgcollection.sync.planning.plan import TransferPlan
from pgcollection.sync.planning.routes import Routing, narrower


@dataclass(frozen=True, kw_only=True)
class SyncReport:
    """What one run of a sync did. Only ``seconds`` differs from rank to rank.

    Attributes:
        backends: What carried each tensor, by its Megatron name with global numbers: a backend,
            ``"cuda-ipc"``, or ``"cuda-ipc+direct"`` if some of its slices also crossed GPUs.
        fallback_reasons: Why, for each tensor that ``nccl-m2n`` could not carry.
        whole_reasons: Why, for each tensor that an engine's workers got whole although they may
            keep only a shard, by its Hugging Face name.
        bytes_received: What each target rank was given, by whatever means. A `VllmSync` numbers
            the trainer's ranks first, and then the workers of each engine in turn.
        model_bytes: The size of the whole model, to compare these with.
        bytes_moved: What all ranks together received over the network.
        stale_drafts: The engines, by their positions in a `VllmSync`, whose draft models for
            speculative decoding have kept their weights. Fewer of their tokens are accepted.
        seconds: How long the run took on this rank.
    """

    backends: Mapping[str, str] = field(repr=False)
    fallback_reasons: Mapping[str, str] = field(repr=False)
    whole_reasons: Mapping[str, str] = field(repr=False)
    bytes_received: Mapping[int, int] = field(repr=False)
    model_bytes: int
    bytes_moved: int
    stale_drafts: tuple[int, ...] = ()
    seconds: float = 0

    def __str__(self) -> str:
        counts = Counter(self.backends.values())
        tensors = ", ".join(f"{count} tensors by {name}" for name, count in counts.items())
        share = max(self.bytes_received.values()) / self.model_bytes
        text = (
            f"{tensors}; {self.bytes_moved:,} bytes moved in {self.seconds:.3f} s; "
            f"at most {share:.0%} of the model to a rank"
        )
        if self.stale_drafts:
            text += f"; the draft models of engines {list(self.stale_drafts)} are not updated"
        return text


def report_on(routing: Routing, plan: TransferPlan, whole_reasons: dict[str, str]) -> SyncReport:
    by_ranks: Counter[Ranks] = Counter()
    for stage in plan.stages:
        for route in map(routing.routes.__getitem__, stage.weights):
            if stage.backend == "broadcast":
                by_ranks[plan.broadcast_ranks] += route.nbytes
                continue
            for box, dtype, ranks, _ in route.targets:
                by_ranks[ranks] += volume(box) * narrower(route.dtype, dtype).itemsize
    received = dict.fromkeys(sorted(routing.targets), 0)
    for ranks, nbytes in by_ranks.items():
        for rank in ranks:
            received[rank] += nbytes
    return SyncReport(
        backends=MappingProxyType(plan.backends),
        fallback_reasons=MappingProxyType(plan.fallback_reasons),
        whole_reasons=MappingProxyType(whole_reasons),
        bytes_received=MappingProxyType(received),
        model_bytes=sum(route.nbytes for route in routing.routes.values()),
        bytes_moved=plan.bytes_moved,
    )


def slow_paths(
    report: SyncReport, network: Ranks, placement: Placement, ipc_obstacle: str | None
) -> Iterator[str]:
    if report.fallback_reasons:
        yield by_reason(report.fallback_reasons, "fall back from nccl-m2n to another backend")
    if report.whole_reasons:
        yield by_reason(report.whole_reasons, "go whole to every worker of an engine")
    nccl_obstacle = placement.nccl_obstacle(network)
    if ipc_obstacle:
        yield f"CUDA IPC failed, so Gloo carries the weights: {ipc_obstacle}"
    elif nccl_obstacle and any(placement.locations[rank].gpu for rank in network):
        yield f"Gloo carries the weights, many times slower than NCCL, because {nccl_obstacle}."


def by_reason(reasons: Mapping[str, str], verdict: str) -> str:
    """``reasons`` has a reason for each of some tensors, and ``verdict`` is what befalls them."""
    tensors = defaultdict(list)
    for tensor, reason in reasons.items():
        tensors[reason].append(tensor)
    lines = (f"{reason}: {len(names)}, such as {names[0]}" for reason, names in tensors.items())
    return listing(f"{len(reasons)} tensors {verdict}:", lines)

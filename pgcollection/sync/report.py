"""What a sync tells its user: the report of a run, and a warning for each slow path."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from pgcollection.sync.errors import listing
from pgcollection.sync.layout.boxes import volume
from pgcollection.sync.layout.inventory import Ranks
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
        seconds: How long the run took on this rank.
    """

    backends: Mapping[str, str] = field(repr=False)
    fallback_reasons: Mapping[str, str] = field(repr=False)
    whole_reasons: Mapping[str, str] = field(repr=False)
    bytes_received: Mapping[int, int] = field(repr=False)
    model_bytes: int
    bytes_moved: int
    seconds: float = 0

    def __str__(self) -> str:
        counts = Counter(self.backends.values())
        tensors = ", ".join(f"{count} tensors by {name}" for name, count in counts.items())
        share = max(self.bytes_received.values()) / self.model_bytes
        return (
            f"{tensors}; {self.bytes_moved:,} bytes moved in {self.seconds:.3f} s; "
            f"at most {share:.0%} of the model to a rank"
        )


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


def by_reason(reasons: Mapping[str, str], verdict: str) -> str:
    """``reasons`` has a reason for each of some tensors, and ``verdict`` is what befalls them."""
    tensors = defaultdict(list)
    for tensor, reason in reasons.items():
        tensors[reason].append(tensor)
    lines = (f"{reason}: {len(names)}, such as {names[0]}" for reason, names in tensors.items())
    return listing(f"{len(reasons)} tensors {verdict}:", lines)

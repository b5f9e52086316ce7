"""What a sync tells its user: the report of a run, and a warning for each slow path."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from pgcollection.sync.errors import listing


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


def by_reason(reasons: Mapping[str, str], verdict: str) -> str:
    """``reasons`` has a reason for each of some tensors, and ``verdict`` is what befalls them."""
    tensors = defaultdict(list)
    for tensor, reason in reasons.items():
        tensors[reason].append(tensor)
    lines = (f"{reason}: {len(names)}, such as {names[0]}" for reason, names in tensors.items())
    return listing(f"{len(reasons)} tensors {verdict}:", lines)

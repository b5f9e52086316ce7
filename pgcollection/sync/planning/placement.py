"""Which processes share a GPU, and what follows from that for the transports."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from pgcollection.grid.ranges import name_ranks
from pgcollection.sync.layout.inventory import Ranks


class Location(NamedTuple):
    """Where a process runs."""

    gpu: str | None = None
    uses_nccl: bool = False


class Placement(NamedTuple):
    locations: Mapping[int, Location]
    #: Each source rank that lends its slices by CUDA IPC, with the target ranks on its GPU.
    readers: Mapping[int, Ranks]
    plan_bytes: int  # what is left of bucket_bytes for the plan's messages and buckets
    slot_bytes: int = 0  # of each of the two slots of a reader's staging buffer

    def lenders_of(self, reader: int) -> list[int]:
        return [lender for lender, ranks in self.readers.items() if reader in ranks]

    def nccl_obstacle(self, ranks: Collection[int]) -> str | None:
        """Why NCCL cannot join these ranks, if so."""
        by_gpu = defaultdict(list)
        for rank in ranks:
            by_gpu[self.locations[rank].gpu].append(rank)
        if None in by_gpu:
            return f"there is no GPU in use on {name_ranks(by_gpu[None])}"
        if not all(self.locations[rank].uses_nccl for rank in ranks):
            return "the job's own process group does not use NCCL"
        if shared := [sharers for sharers in by_gpu.values() if len(sharers) > 1]:
            return f"{name_ranks(shared[0])} share a GPU"
        return None


def place(
    locations: Mapping[int, Location], targets: Collection[int], buffered: bool, bucket_bytes: int
) -> Placement:
    """``targets`` may read by CUDA IPC. ``buffered`` says whether any of them has buckets."""
    targets_on = defaultdict(list)
    for rank in sorted(targets):
        targets_on[locations[rank].gpu].append(rank)
    readers = {}
    for rank, (gpu, _) in locations.items():
        if gpu is not None and gpu in targets_on and rank not in targets:
            readers[rank] = tuple(targets_on[gpu])
    if not readers:
        return Placement(locations, {}, bucket_bytes)
    # A slot must hold what a reader sends in one round. So the two slots, a round's messages and
    # the bucket get equal parts. A plan with buckets gives each a third of what it is allowed.
    part = bucket_bytes // (4 if buffered else 3) // 16 * 16
    return Placement(locations, readers, 3 * part if buffered else part, part)

"""From every rank's digests to the ranks that disagree, and from their checksums to a message."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist

from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import name_ranks
from pgcollection.ranks.agreement import Peers, Votes

# So that, however large the job, only a few ranks send all their checksums through the store.
_MOST_MISMATCHES, _MOST_VARIANTS = 8, 16
# So that the message fits a screen.
_MOST_LINES, _MOST_NAMES = 20, 4

#: The checksums of some of a rank's tensors, by name.
Checksums = dict[str, int]


class Mismatch(NamedTuple):
    """Ranks that should hold the same tensors, and do not."""

    field: str
    #: The ranks, split by what they hold. The largest part comes first.
    variants: list[list[int]]

    def witnesses(self) -> list[int]:
        """One rank for each variant that is looked into."""
        return [ranks[0] for ranks in self.variants[:_MOST_VARIANTS]]


def mismatches(
    field: str, ranks: Sequence[int], replica_sets: Sequence[int], digests: Sequence[int]
) -> Iterator[Mismatch]:
    """Each set of replicas whose digests differ. Ranks with the set 0 have nothing to compare."""
    holders: dict[int, dict[int, set[int]]] = collections.defaultdict(dict)
    for rank, replica_set, digest in zip(ranks, replica_sets, digests, strict=True):
        holders[replica_set].setdefault(digest, set()).add(rank)
    for replica_set, by_digest in holders.items():
        if replica_set and len(by_digest) > 1:
            variants = [sorted(variant) for variant in by_digest.values()]
            yield Mismatch(field, sorted(variants, key=lambda ranks: (-len(ranks), ranks[0])))


def raise_together(
    ranks: list[int],
    found: list[Mismatch],
    compared: Mapping[str, Checksums],
    error: str,
    twins: list[str],
) -> None:
    """``found`` is the same on all these ranks. The other arguments are this rank's own."""
    asked = [each.field for each in found[:_MOST_MISMATCHES] if dist.get_rank() in each.witnesses()]
    evidence = error, twins, {field: compared[field] for field in asked}
    Peers.of_ranks(ranks).decide(evidence, functools.partial(_judge, found))


def _judge(found: list[Mismatch], votes: Votes) -> None:
    failed: dict[str, list[int]] = collections.defaultdict(list)
    held: dict[int, Mapping[str, Checksums]] = {}
    lines: list[str] = []
    for (error, twins, compared), ranks in votes:
        if error:
            failed[error] += ranks
        lines += [line for line in twins if line not in lines]
        held |= dict.fromkeys(ranks, compared)
    if failed:  # Such a rank differs in everything.
        lines, found = [f"on {name_ranks(ranks)}, {error}" for error, ranks in failed.items()], []
    for mismatch in found[:_MOST_MISMATCHES]:
        lines += describe(mismatch, [held[rank][mismatch.field] for rank in mismatch.witnesses()])
    if more := len(found[_MOST_MISMATCHES:]) + len(lines[_MOST_LINES:]):
        lines[_MOST_LINES:] = [f"and {more} more such faults"]
    if lines:
        raise GridError("\n  - ".join(["The model is not the same on its replicas:", *lines]))


def describe(mismatch: Mismatch, held: Sequence[Checksums]) -> Iterator[str]:
    """Name the tensors and the ranks in the minority, from the witnesses' checksums."""
    by_minority: dict[tuple[int, ...], list[str]] = collections.defaultdict(list)
    for name in dict.fromkeys(name for checksums in held for name in checksums):
        if minority := _minority(name, mismatch, held):
            by_minority[minority].append(name)
    everyone = name_ranks(rank for ranks in mismatch.variants for rank in ranks)
    for ranks_at_fault, names in by_minority.items():
        verb = "differs" if len(ranks_at_fault) == 1 else "differ"
        yield (
            f"across {mismatch.field} ({everyone}), {name_ranks(ranks_at_fault)} {verb} in "
            f"{list_names(names)}"
        )


def _minority(name: str, mismatch: Mismatch, held: Sequence[Checksums]) -> tuple[int, ...]:
    """The ranks whose checksum of this tensor is not the commonest."""
    holders: dict[int | None, list[int]] = collections.defaultdict(list)
    for ranks, checksums in zip(mismatch.variants, held, strict=False):
        # A model with several tied weights may keep each on other stages.
        if name in checksums or mismatch.field != "embd":
            holders[checksums.get(name)] += ranks
    majority = max(holders.values(), key=len)
    return tuple(rank for ranks in holders.values() if ranks is not majority for rank in ranks)


def list_names(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")

"""The arguments that every rank must give alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pgcollection.grid.ranges import name_ranks
from pgcollection.sync.family import Family
from pgcollection.sync.plan import BACKENDS, SMALLEST_BUCKET


class Settings(NamedTuple):
    backend: str
    fallback: bool
    bucket_bytes: int
    vocab_size: int | None
    family: Family

    def problems(self) -> Iterator[str]:
        if self.backend not in BACKENDS:
            yield f"backend must be one of {', '.join(BACKENDS)}, not {self.backend!r}"
        if not isinstance(self.fallback, bool):
            yield f"fallback must be True or False, not {self.fallback!r}"
        if type(self.bucket_bytes) is not int or self.bucket_bytes < SMALLEST_BUCKET:
            yield (
                f"bucket_bytes must be an integer of at least {SMALLEST_BUCKET}, "
                f"not {self.bucket_bytes!r}"
            )
        if self.vocab_size is not None and (
            type(self.vocab_size) is not int or self.vocab_size < 1
        ):
            yield f"vocab_size must be a positive integer, not {self.vocab_size!r}"
        if not isinstance(self.family, Family):
            yield f"family must be a Family, not {type(self.family).__name__}"


def differences(by_rank: Sequence[Settings]) -> Iterator[str]:
    for name, values in zip(Settings._fields, zip(*by_rank, strict=True), strict=True):
        ranks = defaultdict(list)
        for rank, value in enumerate(values):
            ranks[repr(value)].append(rank)
        if len(ranks) > 1:
            seen = "; ".join(f"{value} on {name_ranks(where)}" for value, where in ranks.items())
            yield f"{name} must be the same on every rank, but is {seen}"

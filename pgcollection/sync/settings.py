"""The arguments that every rank must give alike, and the agreement that they do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from pgcollection import __version__
from pgcollection.grid.ranges import name_ranks
from pgcollection.sync.config_keys import named_by, problems_of
from pgcollection.sync.families import family_problem
from pgcollection.sync.family import Family, family_from_json, family_to_json
from pgcollection.sync.planning.plan import BACKENDS

BUCKET_BYTES = 256 * 2**20
TIMEOUT = timedelta(minutes=10)
_SMALLEST_BUCKET = 1024


class SyncSettings(NamedTuple):
    backend: str = "direct"
    fallback: bool = True
    bucket_bytes: int = BUCKET_BYTES
    vocab_size: int | None = None
    family: Family | str | None = None
    timeout: timedelta = TIMEOUT  # this one may differ from rank to rank
    allow_different: str | Sequence[str] = ()

    def problems(self) -> Iterator[str]:
        if self.backend not in BACKENDS:
            yield f"backend must be one of {', '.join(BACKENDS)}, not {self.backend!r}"
        if not isinstance(self.fallback, bool):
            yield f"fallback must be True or False, not {self.fallback!r}"
        if type(self.bucket_bytes) is not int or self.bucket_bytes < _SMALLEST_BUCKET:
            yield (
                f"bucket_bytes must be an integer of at least {_SMALLEST_BUCKET}, "
                f"not {self.bucket_bytes!r}"
            )
        if self.vocab_size is not None and (
            type(self.vocab_size) is not int or self.vocab_size < 1
        ):
            yield f"vocab_size must be a positive integer, not {self.vocab_size!r}"
        if problem := family_problem(self.family):
            yield problem
        if usable_timeout(self.timeout) is not self.timeout:
            yield f"timeout must be a positive datetime.timedelta, not {self.timeout!r}"
        yield from problems_of(self.allow_different)

    def as_json(self) -> dict[str, Any]:
        """For an engine's workers, which get their arguments from the trainer."""
        family = family_to_json(self.family)
        allowed = sorted(named_by(self.allow_different))
        return self._asdict() | {"family": family, "timeout": None, "allow_different": allowed}

    @classmethod
    def from_json(cls, fields: dict[str, Any], timeout: timedelta) -> "SyncSettings":
        family = family_from_json(fields["family"])
        return cls(**fields)._replace(family=family, timeout=timeout)

    def shared(self) -> dict[str, str]:
        """What the ranks compare. Separate jobs may even have different releases installed."""
        texts = {name: repr(value) for name, value in self._asdict().items() if name != "timeout"}
        texts["allow_different"] = repr(sorted(named_by(self.allow_different)))
        return texts | {"pgcollection's version": __version__}


def usable_timeout(timeout: object) -> timedelta:
    """A bad timeout is refused on every rank, and until then the default holds."""
    return timeout if isinstance(timeout, timedelta) and timeout > timedelta(0) else TIMEOUT


def differences(votes: Sequence[tuple[dict[str, str], list[int]]]) -> list[str]:
    """``votes`` has each distinct `SyncSettings.shared`, with its ranks."""
    lines = []
    for name in votes[0][0]:
        ranks: dict[str | None, list[int]] = defaultdict(list)
        for settings, where in votes:
            ranks[settings.get(name)] += where
        if len(ranks) > 1:
            seen = "; ".join(f"{value} on {name_ranks(where)}" for value, where in ranks.items())
            lines.append(f"{name} must be the same on every rank, but is {seen}")
    return lines

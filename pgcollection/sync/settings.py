"""The arguments that every rank must give alike."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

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
        is_size = type(self.vocab_size) is int and self.vocab_size > 0
        if not (is_size or self.vocab_size is None):
            yield f"vocab_size must be a positive integer, not {self.vocab_size!r}"
        if problem := family_problem(self.family):
            yield problem
        if usable_timeout(self.timeout) is not self.timeout:
            yield f"timeout must be a positive datetime.timedelta, not {self.timeout!r}"
        yield from problems_of(self.allow_different)

    def as_json(self) -> dict[str, Any]:
        """What the ranks compare, and what an engine's workers get from the trainer."""
        family = family_to_json(self.family)
        allowed = sorted(named_by(self.allow_different))
        return self._asdict() | {"family": family, "timeout": None, "allow_different": allowed}

    @classmethod
    def from_json(cls, fields: dict[str, Any], timeout: timedelta) -> "SyncSettings":
        family = family_from_json(fields["family"])
        return cls(**fields)._replace(family=family, timeout=timeout)


def usable_timeout(timeout: object) -> timedelta:
    """A bad timeout is refused on every rank, and until then the default holds."""
    return timeout if isinstance(timeout, timedelta) and timeout > timedelta(0) else TIMEOUT

"""The store of a rank that runs alone: its own writes, and those of the others' last runs."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

# A rank that gets the same answer this often, for this long, is taken to be polling.
_POLLING_SECONDS = 1.0
_POLLS = 5


@dataclass
class StoreWrites:
    values: dict[str, bytes] = field(default_factory=dict)
    additions: dict[str, list[int]] = field(default_factory=dict)
    reads: int = 0
    """Of what other ranks wrote. While these grow from round to round, another can tell more."""
    guesses: int = 0
    """Reads whose answer a rank that has not run yet could change."""


class NotInStoreYet(BaseException):
    """Ends this run of the rank. Not an Exception, which a script's retry loop would catch."""


class ReplayedStore:
    """Has the methods of a `torch.distributed.Store`, and serves every store of the script."""

    def __init__(
        self,
        rank: int,
        others: Mapping[int, StoreWrites],
        progress: Callable[[], object],
        on_wait: Callable[[], None],
    ) -> None:
        """`progress` changes with each call of the rank. `on_wait` is told when it asks others."""
        self.rank, self.own = rank, StoreWrites()
        self.others = {other: writes for other, writes in others.items() if other != rank}
        self._progress, self._on_wait = progress, on_wait
        self._asked: dict[object, tuple[float, int]] = {}
        self._asked_at: object = None

    def set(self, key: str, value: str | bytes) -> None:
        self.own.values[key] = _as_bytes(value)

    def get(self, key: str) -> bytes:
        value = self._look_up(key)
        if value is None:
            self._give_up(key)
        self._note_poll(key, value)
        return value

    def add(self, key: str, value: int) -> int:
        """The ranks are taken to make their n-th additions in the order of their numbers."""
        if not value:
            total = int(self._look_up(key) or 0)
            self._note_poll(key, total)
            return total
        own = self.own.additions.setdefault(key, [])
        own.append(value)
        self._on_wait()
        self.own.guesses += 1
        return sum(own) + sum(
            sum(writes.additions.get(key, [])[: len(own) - (rank > self.rank)])
            for rank, writes in self.others.items()
        )

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        earlier = {rank: writes for rank, writes in self.others.items() if rank < self.rank}
        current = self.own.values.get(key, _first_value(earlier, key))
        self.own.guesses += 1
        if (current or b"") == _as_bytes(expected):
            self.set(key, desired)
            return _as_bytes(desired)
        return _as_bytes(expected) if current is None else current

    def wait(self, keys: Sequence[str], *timeout: object) -> None:
        for key in keys:
            if self._look_up(key) is None:
                self._give_up(key)

    def check(self, keys: Sequence[str]) -> bool:
        present = all(self._look_up(key) is not None for key in keys)
        if not present:
            self._note_poll(keys[0], None)
        return present

    def delete_key(self, key: str) -> bool:
        """It stays for the ranks that run later, which in a real job would have read it by now."""
        return self._look_up(key) is not None

    def num_keys(self) -> int:
        everyone = (self.own, *self.others.values())
        return len({key for writes in everyone for key in (*writes.values, *writes.additions)})

    def _look_up(self, key: str) -> bytes | None:
        if key in self.own.values:
            return self.own.values[key]
        self._on_wait()
        self.own.guesses += 1
        own = self.own.additions.get(key, [])
        theirs = [
            w.additions[key][: len(own) or None] for w in self.others.values() if key in w.additions
        ]
        if own or theirs:
            self.own.reads += len(theirs)
            return str(sum(own) + sum(map(sum, theirs))).encode()
        value = _first_value(self.others, key)
        self.own.reads += value is not None
        return value

    def _note_poll(self, key: str, answer: object) -> None:
        """Nothing changes while a rank runs, so one that keeps asking would do so for ever."""
        if self._asked_at != (position := (self._progress(), len(self.own.values))):
            self._asked, self._asked_at = {}, position
        now = time.monotonic()
        began, times = self._asked.get((key, answer), (now, 0))
        self._asked[key, answer] = began, times + 1
        if times >= _POLLS and now - began > _POLLING_SECONDS and key not in self.own.values:
            self._give_up(key)

    def _give_up(self, key: str) -> NoReturn:
        self.own.guesses += 1
        raise NotInStoreYet(f"this rank waits for the store key {key!r}, which no rank provides")


def _first_value(writers: Mapping[int, StoreWrites], key: str) -> bytes | None:
    holders = [rank for rank, writes in writers.items() if key in writes.values]
    return writers[min(holders)].values[key] if holders else None


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)

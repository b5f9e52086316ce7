"""The store of a rank that runs alone: its own writes, and those of the others' last runs."""

import time
from collections.abc import Callable, Sequence
from os import fsencode

import torch.distributed as dist

from pgcollection.diagnose.preflight.runs import RankRun, Runs

# A rank that gets the same answer this often, for this long, is taken to be polling.
_POLLS, _POLLING_SECONDS = 5, 1.0


class NotInStoreYet(BaseException):
    """Ends this run of the rank. Not an Exception, which a script's retry loop would catch."""

    def __init__(self, key: str) -> None:
        super().__init__(f"this rank waits for the store key {key!r}, which no rank provides")


class ReplayedStore(dist.Store):
    """Serves every store of the script, and opens no socket."""

    host, port = "127.0.0.1", 29500

    def __init__(self, run: RankRun, others: Runs, on_wait: Callable[[], None]) -> None:
        """`on_wait` is told whenever the answer depends on the other ranks."""
        super().__init__()
        self._run, self._on_wait = run, on_wait
        self._others = [others[rank] for rank in sorted(others) if rank != run.rank]
        self._all = [run, *self._others]
        self._asked: dict[object, list[float]] = {}

    def clone(self) -> "ReplayedStore":
        return self

    def set(self, key: str, value: str | bytes) -> None:
        self._run.keys[key] = fsencode(value)

    def get(self, key: str) -> bytes:
        if (value := self._look_up(key)) is None:
            raise NotInStoreYet(key)
        self._note_poll(key, value)
        return value

    def wait(self, keys: Sequence[str], *timeout: object) -> None:
        for key in keys:
            if self._look_up(key) is None:
                raise NotInStoreYet(key)

    def check(self, keys: Sequence[str]) -> bool:
        absent = [key for key in keys if self._look_up(key) is None]
        if absent:
            self._note_poll(absent[0], None)
        return not absent

    def add(self, key: str, value: int) -> int:
        """The ranks are taken to make their n-th additions in the order of their numbers."""
        if not value:
            total = int(self._look_up(key) or 0)
            self._note_poll(key, total)
            return total
        self._ask_others()
        own = self._run.additions.setdefault(key, [])
        own.append(value)
        total = sum(own)
        for other in self._others:
            turns = len(own) if other.rank < self._run.rank else len(own) - 1
            total += sum(other.additions.get(key, [])[:turns])
        return total

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        self._ask_others()
        current = _first_value([run for run in self._all if run.rank <= self._run.rank], key)
        if (current or b"") == fsencode(expected):
            self.set(key, desired)
            return fsencode(desired)
        return fsencode(expected) if current is None else current

    def delete_key(self, key: str) -> bool:
        """It stays for the ranks that run later, which in a real job would have read it by now."""
        return self._look_up(key) is not None

    def num_keys(self) -> int:
        return len({key for run in self._all for key in (*run.keys, *run.additions)})

    def _ask_others(self) -> None:
        self._run.has_guessed = True
        self._on_wait()

    def _look_up(self, key: str) -> bytes | None:
        if key in self._run.keys:
            return self._run.keys[key]
        self._ask_others()
        turns = len(self._run.additions.get(key, ())) or None
        if adders := [run for run in self._all if key in run.additions]:
            self._run.receipts += len(adders)
            return b"%d" % sum(sum(run.additions[key][:turns]) for run in adders)
        value = _first_value(self._others, key)
        self._run.receipts += value is not None
        return value

    def _note_poll(self, key: str, answer: object) -> None:
        """Nothing changes while a rank runs, so one that only keeps asking would do so for ever."""
        progress = self._run.calls.total(), len(self._run.keys)
        times = self._asked.setdefault((key, answer, progress), [])
        times.append(time.monotonic())
        is_polling = len(times) > _POLLS and times[-1] - times[0] > _POLLING_SECONDS
        if is_polling and key not in self._run.keys:
            raise NotInStoreYet(key)


def _first_value(runs: Sequence[RankRun], key: str) -> bytes | None:
    return next((run.keys[key] for run in runs if key in run.keys), None)

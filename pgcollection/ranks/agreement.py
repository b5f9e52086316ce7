"""Ranks compare notes through a store, so that they all go on or all raise.

In one round, each rank writes its vote and waits. The lowest rank is the judge: it reads the votes
and posts the one verdict that every rank reads. A rank that fails or runs out of time judges in its
place. No communicator is needed, and the other ranks make a constant number of calls. They are
``set``, ``get``, ``add``, ``check`` and ``wait``, which behave alike on every kind of store.

A store can outlive its ranks, as when torchrun restarts a job, and then hold the votes of dead
processes in its open round. So a judge counts only a round that began while it was alive. Any other
it closes with "repeat", and the living vote again.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch.distributed as dist

from pgcollection.compat.torch import c10d
from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import name_ranks

_Result = TypeVar("_Result")

#: Each distinct value, with the ranks that gave it. The most common comes first.
Votes = list[tuple[Any, list[int]]]
_Judge = Callable[[Votes], object]
_Error = Callable[[str], Exception]
#: ``{"result": ...}``, ``{"repeat": True}``, or ``{"fault": text}`` with any ``"absent"`` ranks.
_Verdict = dict[str, Any]

# How torch's stores and etcd's time out or fail.
_STORE_ERRORS = (RuntimeError, LookupError)
_GRACE_SECONDS = 10
# In a smaller job, no round costs the store 0.1 s, so nothing is given up to save it work.
_MANY_RANKS = 128
# How long a rank waits before it looks up. The store needs this long to serve every rank.
_LEAST_SLICE_SECONDS, _SLICE_SECONDS_PER_RANK = 10, 250e-6
_MOST_VARIANTS_SHOWN = 8
# A TCPStore takes at most 131,072 keys in one request, and 8 MiB in one value.
_KEYS_AT_ONCE, _BYTES_AT_ONCE = 4096, 4 << 20


class Peers:
    """Ranks that decide together. All of them make the same calls, in the same order.

    Values and results travel as JSON, so a tuple arrives as a list. Every method raises ``error``
    on all ranks or on none, also when a rank does not arrive within ``timeout``.

    The ranks meet in a sequence of rounds that all `Peers` of those ranks share, and go on in one
    of their own. ``next_meetings`` is what this process knows of the shared ones in this store.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_size: int,
        timeout: timedelta,
        error: _Error = GridError,
        *,
        ranks: Sequence[int] | None = None,
        next_meetings: dict[str, int] | None = None,
    ) -> None:
        self.rank, self.timeout, self._error = rank, timeout, error
        self.ranks = range(world_size) if ranks is None else sorted(ranks)
        self._store: Any = store  # torch's stubs do not know that values may be bytes.
        self._name = "all" if len(self.ranks) == world_size else digest(str(self.ranks))
        self._next_meetings = {} if next_meetings is None else next_meetings
        # Peers that remember must not share their rounds with others, which would not tell them.
        sequence = "pgcollection" if next_meetings is None else "pgcollection/job"
        self._prefix, self._number = f"{sequence}/{self._name}", 0
        self._has_met = False
        #: Whether the round began while this process was alive.
        self._is_fresh = False
        #: The keys of the last round that are this rank's to delete.
        self._litter: list[str] = []

    @classmethod
    def of_job(
        cls,
        timeout: timedelta | None = None,
        error: _Error = GridError,
        *,
        own_connection: bool = False,
    ) -> Self:
        """All ranks of the job. The timeout defaults to the job's own.

        A communicator that is stuck while it starts holds the job's connection to the store. To
        speak of one, ask for an ``own_connection``, which torch can open from 2.8.
        """
        peers = cls.of_ranks(None, timeout, error)
        if own_connection:
            with contextlib.suppress(AttributeError, RuntimeError):
                peers._store = peers._store.clone()
        return peers

    @classmethod
    def of_ranks(
        cls,
        ranks: Sequence[int] | None,
        timeout: timedelta | None = None,
        error: _Error = GridError,
    ) -> Self:
        """These global ranks. On the fake backend, where no other process exists, only this one."""
        store, rank, size = c10d.default_store(), dist.get_rank(), dist.get_world_size()
        if c10d.is_fake():
            store, ranks = dist.HashStore(), [rank]
        timeout, meetings = timeout or c10d.job_timeout(), _next_meetings_of_job(store)
        return cls(store, rank, size, timeout, error, ranks=ranks, next_meetings=meetings)

    def decide(self, value: object, judge: Callable[[Votes], _Result]) -> _Result:
        """What ``judge``, which only one rank runs, makes of every rank's value.

        If it raises, every rank raises ``error`` with its message.
        """
        result: _Result = self._decide(value, judge, expects_none=False)
        return result

    def barrier(self) -> None:
        self.decide(None, _nothing)

    def leave(self) -> None:
        """A last barrier, after which even the rank that hosts the store may end."""
        with contextlib.suppress(Exception):
            self.barrier()
            self._wait_for_readers(self._next_round(), len(self.ranks))

    def gather(self, value: object) -> list[Any]:
        """Every rank's value, in the order of the ranks. Equal values are one object."""
        votes = self.decide(value, lambda votes: votes)
        by_rank = {rank: value for value, ranks in votes for rank in ranks}
        return [by_rank[rank] for rank in self.ranks]

    def agree(self, settings: Mapping[str, str]) -> None:
        """Raise unless all ranks have the same settings, saying which differ and where."""
        self._compare({"settings": settings})

    def refuse(self, error: Exception) -> Exception:
        """Instead of `agree`: tell the others why this rank cannot go on. Returns what to raise."""
        try:
            self._compare({"error": str(error)})
        except Exception as shared:
            if str(error) not in str(shared):
                shared = self._error(f"{shared}\nOn this rank: {error}")
            shared.__cause__ = error
            return shared
        return error  # Every rank has it.

    @contextlib.contextmanager
    def all_or_none(self, what: str, *, keep_own_error: bool = False) -> Iterator[None]:
        """Raise on every rank, naming the first that failed, if the block raises on any.

        A rank that fails waits for no other, since they may be stuck in a call that needs it.
        With ``keep_own_error``, the first to fail raises its own exception instead of ``error``.
        """
        if not self._has_met:
            self.barrier()
        key = self._next_round()
        try:
            yield
        except BaseException as own:
            ours = first = f"{what} failed on rank {self.rank}: {type(own).__name__}: {own}"
            with contextlib.suppress(*_STORE_ERRORS):
                self._judge_once(key, lambda: {"fault": ours})
                self._wait([f"{key}/verdict"], time.monotonic() + _GRACE_SECONDS)
                first = self._read(key).get("fault", ours)
            if not isinstance(own, Exception) or (keep_own_error and first == ours):
                raise
            raise self._error(first) from own
        with self._store_errors():
            verdict = self._vote(key, None, _nothing, expects_none=True)
        if "fault" in verdict:
            raise self._error(verdict["fault"])

    def _compare(self, statement: object) -> None:
        """The statements themselves travel only if their digests differ."""
        own = digest(json.dumps(statement, sort_keys=True))
        if self._decide(own, lambda votes: len(votes) > 1 or None, expects_none=True):
            self.decide(statement, _explain_disagreement)

    def _decide(self, value: object, judge: _Judge, expects_none: bool) -> Any:
        with self._store_errors():
            if self._has_met:
                key = self._next_round()
                verdict = self._vote(key, value, judge, expects_none)
            else:
                key, verdict = self._meet(value, judge, expects_none)
        if "fault" in verdict:
            self._wait_for_readers(key, len(self.ranks) - len(verdict.get("absent", ())))
            raise self._error(verdict["fault"])
        return verdict["result"]

    def _meet(self, value: object, judge: _Judge, expects_none: bool) -> tuple[str, _Verdict]:
        """Vote in the shared rounds until one counts. A rank that missed a call catches up here."""
        self._is_fresh = self._name in self._next_meetings
        if self._is_fresh:
            self._number = self._next_meetings.pop(self._name)
        else:
            self._number = self._store.add(f"{self._prefix}/open", 0)
        while True:
            key = f"{self._prefix}/{self._number}"
            if self.rank == self.ranks[0] and not self._is_fresh:
                verdict: _Verdict = {"repeat": True}
                self._post(key, verdict)  # Without a claim, which a dead process may hold.
            else:
                verdict = self._vote(key, value, judge, expects_none and self._is_fresh)
            self._number, self._is_fresh = self._number + 1, True
            if "repeat" not in verdict and self.rank not in verdict.get("absent", ()):
                break
        self._next_meetings[self._name] = self._number
        if "result" in verdict:
            self._prefix, self._number, self._has_met = f"{key}/then", 0, True
        return key, verdict

    def _next_round(self) -> str:
        self._number += 1
        return f"{self._prefix}/{self._number}"

    def _vote(self, key: str, value: object, judge: _Judge, expects_none: bool) -> _Verdict:
        deadline = time.monotonic() + self.timeout.total_seconds()
        self._store.set(f"{key}/{self.rank}", _pack(value))
        # A key that says it all leaves the store a third of the requests. The price is that any
        # other verdict is seen only after a slice of the wait.
        is_thrifty = expects_none and len(self.ranks) >= _MANY_RANKS
        try:
            if self.rank == self.ranks[0]:
                for keys in _batches(key, self.ranks):
                    self._wait(keys, deadline)
                self._judge_once(key, lambda: self._count(key, judge))
            elif is_thrifty and self._wait([f"{key}/none"], deadline, unless=f"{key}/verdict"):
                return {"result": None}
            self._wait([f"{key}/verdict"], deadline)
        except _STORE_ERRORS:
            self._judge_once(key, lambda: self._name_absent(key) or self._count(key, judge))
            patience = max(self.timeout.total_seconds(), _GRACE_SECONDS)
            self._wait([f"{key}/verdict"], time.monotonic() + patience)
        return self._read(key)

    def _judge_once(self, key: str, reach_verdict: Callable[[], _Verdict]) -> None:
        if self._store.add(f"{key}/claims", 1) > 1:
            return
        verdict = reach_verdict()
        self._post(key, verdict)
        if "fault" in verdict and self.rank != self.ranks[0]:
            for rank in self.ranks:  # The lowest rank waits for the votes, and not for the verdict.
                self._store.set(f"{key}/{rank}", b"-")

    def _name_absent(self, key: str) -> _Verdict | None:
        absent = [rank for rank in self.ranks if not self._store.check([f"{key}/{rank}"])]
        if not absent:
            return None
        fault = (
            f"After {self.timeout.total_seconds():g} s, {name_ranks(absent)} had not arrived. "
            f"Every one of {name_ranks(self.ranks)} must make this call."
        )
        return {"fault": fault, "absent": absent}

    def _count(self, key: str, judge: _Judge) -> _Verdict:
        if not self._is_fresh:
            return {"repeat": True}
        texts = itertools.chain.from_iterable(map(self._store.multi_get, _batches(key, self.ranks)))
        voters: dict[bytes, list[int]] = collections.defaultdict(list)
        for rank, text in zip(self.ranks, texts, strict=True):
            voters[text].append(rank)
        votes = [(_unpack(text), ranks) for text, ranks in voters.items()]
        try:
            return {"result": judge(sorted(votes, key=lambda vote: -len(vote[1])))}
        except Exception as error:
            return {"fault": str(error)}

    def _post(self, key: str, verdict: _Verdict) -> None:
        if not self._has_met:  # First, so that a newcomer never finds a round that has a verdict.
            self._store.set(f"{self._prefix}/open", str(self._number + 1))
        data = _pack(verdict)
        starts = range(0, len(data), _BYTES_AT_ONCE)
        first, *rest = (data[start : start + _BYTES_AT_ONCE] for start in starts)
        for number, piece in enumerate(rest):
            self._store.set(f"{key}/verdict/{number}", piece)
        self._store.set(f"{key}/verdict", b"%d %b" % (len(rest), first))
        if verdict == {"result": None}:
            self._store.set(f"{key}/none", b"-")

    def _read(self, key: str) -> _Verdict:
        count, _, first = self._store.get(f"{key}/verdict").partition(b" ")
        more = [f"{key}/verdict/{number}" for number in range(int(count))]
        verdict: _Verdict = _unpack(b"".join([first, *map(self._store.get, more)]))
        if "result" in verdict:  # Every rank has voted, and so is done with the round before.
            with contextlib.suppress(RuntimeError):  # Not every store can delete.
                for litter in self._litter:
                    self._store.delete_key(litter)
            self._litter = [f"{key}/{self.rank}"]
            if self.rank == self.ranks[0]:
                self._litter += [f"{key}/claims", f"{key}/verdict", f"{key}/none", *more]
        return verdict

    def _wait(self, keys: list[str], deadline: float, unless: str | None = None) -> bool:
        """True once the keys are there, or False once ``unless`` is. Raises at the deadline."""
        # A wait cannot be interrupted, and this restarter kills a rank that is a minute in
        # answering. Other waits are in one piece, because torch logs the end of each.
        in_slices = unless is not None or "nvidia_resiliency_ext.inprocess" in sys.modules
        seconds = self._slice_seconds()
        while in_slices and (began := time.monotonic()) + seconds < deadline:
            try:
                self._store.wait(keys, timedelta(seconds=seconds))
                return True
            except _STORE_ERRORS:
                if time.monotonic() - began < 0.9 * seconds:
                    raise  # That was no timeout.
            if unless is not None and self._store.check([unless]):
                return False
        # To torch, a timeout of 0 means none.
        self._store.wait(keys, timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        return True

    def _slice_seconds(self) -> float:
        """At most half the timeout, so that a rank that learns late is in time afterwards."""
        seconds = max(_LEAST_SLICE_SECONDS, _SLICE_SECONDS_PER_RANK * len(self.ranks))
        return min(seconds, max(self.timeout.total_seconds() / 2, 0.01))

    def _wait_for_readers(self, key: str, readers: int) -> None:
        """Rank 0 may host the store, and is about to end: let the others read the verdict."""
        with contextlib.suppress(*_STORE_ERRORS):
            if self._store.add(f"{key}/read", 1) >= readers:
                self._store.set(f"{key}/all read", b"-")
            if self.rank == 0:
                patience = timedelta(seconds=_GRACE_SECONDS + self._slice_seconds())
                self._store.wait([f"{key}/all read"], patience)

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except _STORE_ERRORS as error:
            raise self._error(
                f"The store stopped answering; see the log of the process that hosts it. {error}"
            ) from error


_jobs: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()
_job_numbers = itertools.count()


def _next_meetings_of_job(store: Any) -> dict[str, int]:
    """A large job whose store can have seen no earlier attempt meets in round 0, without asking."""
    job = dist.group.WORLD
    if job not in _jobs:
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        # torchrun's agent keeps its store when it restarts the ranks.
        is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        may_be_old = is_agents and os.environ.get("TORCHELASTIC_MAX_RESTARTS") != "0"
        is_new = next(_job_numbers) == 0 and isinstance(store, dist.TCPStore) and not may_be_old
        _jobs[job] = {"all": 0} if is_new and dist.get_world_size() >= _MANY_RANKS else {}
    return _jobs[job]


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _pack(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def _unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def _batches(key: str, ranks: Sequence[int]) -> Iterator[list[str]]:
    for start in range(0, len(ranks), _KEYS_AT_ONCE):
        yield [f"{key}/{rank}" for rank in ranks[start : start + _KEYS_AT_ONCE]]


def _nothing(votes: Votes) -> None:
    pass


def _explain_disagreement(votes: Votes) -> None:
    lines = ["The ranks disagree:"]
    stated: list[tuple[dict[str, str], list[int]]] = []
    for vote, ranks in votes[:_MOST_VARIANTS_SHOWN]:
        match vote:
            case {"settings": dict(settings)}:
                stated.append((settings, ranks))
            case {"error": error}:
                lines.append(f"{name_ranks(ranks)}: {error}")
            case _:
                lines.append(f"{name_ranks(ranks)} made another call")
    for name in dict.fromkeys(name for settings, _ in stated for name in settings):
        holders: dict[str, list[int]] = collections.defaultdict(list)
        for settings, ranks in stated:
            holders[settings.get(name, "unset")] += ranks
        if len(holders) > 1:
            variants = (f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            lines.append(f"{name}: {'; '.join(variants)}")
    if len(votes) > _MOST_VARIANTS_SHOWN:
        lines.append(f"and {len(votes) - _MOST_VARIANTS_SHOWN} more variants")
    raise ValueError("\n  ".join(lines))

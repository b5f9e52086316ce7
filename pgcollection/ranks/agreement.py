"""Ranks compare notes through a store, so that they all go on or all raise.

In one round, each rank writes its vote and counts itself in. The last to arrive, or the first to
run out of time, is the judge: it reads the votes and posts the one verdict that every rank reads.
No communicator is needed, and the other ranks make a constant number of calls. They are ``set``,
``get``, ``add``, ``check`` and ``wait``, which behave alike on every kind of store.

A store can outlive its ranks, as when torchrun restarts a job, and then hold the votes of dead
processes in an open round. So the first vote of a `Peers` only closes whatever round it finds, and
is cast again in a round that began while this process was alive.

A large job first tries a `quick` round for `Peers.agree` and for the `Peers.all_or_none` after it.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from pgcollection.compat.torch import c10d
from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import name_ranks
from pgcollection.ranks import quick

_Result = TypeVar("_Result")

#: Each distinct value, with the ranks that gave it. The most common comes first.
Votes = list[tuple[Any, list[int]]]
#: One of ``{"result": ...}``, ``{"fault": text}`` and ``{"repeat": True}``.
_Verdict = dict[str, Any]

_GRACE = timedelta(seconds=10)
# How long a rank waits before it looks up. The store needs this long to serve every rank.
_LEAST_SLICE = timedelta(seconds=10)
_SLICE_PER_RANK = timedelta(microseconds=250)
_MOST_VARIANTS_SHOWN = 8
# A TCPStore takes at most 131,072 keys in one request, and 8 MiB in one value.
_KEYS_AT_ONCE = 4096
_BYTES_AT_ONCE = 4 << 20


class Peers:
    """Ranks that decide together. All of them make the same calls, in the same order.

    Values and results travel as JSON, so a tuple arrives as a list. Every method raises ``error``
    on all ranks or on none, also when a rank does not arrive within ``timeout``.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_size: int,
        timeout: timedelta,
        error: Callable[[str], Exception] = GridError,
        *,
        ranks: Sequence[int] | None = None,
        quick_rounds: quick.QuickRounds | None = None,
    ) -> None:
        self.rank, self.timeout, self._error = rank, timeout, error
        self.ranks = range(world_size) if ranks is None else sorted(ranks)
        self._store: Any = store  # torch's stubs do not know that values may be bytes.
        everyone = len(self.ranks) == world_size
        self._prefix = f"pgcollection/{'all' if everyone else digest(str(self.ranks))}"
        #: None until the ranks have found each other. Then they count their own rounds.
        self._rounds: int | None = None
        self._verdict_keys: list[str] = []  #: Those that this rank has read last.
        self._slice = max(_LEAST_SLICE, _SLICE_PER_RANK * len(self.ranks))
        self._quick, self._agreed_quickly = quick_rounds, False
        #: How much of the timeout a quick round has used up.
        self._waited = timedelta(0)

    @classmethod
    def of_job(
        cls,
        timeout: timedelta | None = None,
        error: Callable[[str], Exception] = GridError,
        *,
        own_connection: bool = False,
    ) -> Peers:
        """All ranks of the job. The timeout defaults to the job's own.

        A communicator that is stuck while it starts holds the job's connection to the store. To
        speak of one, ask for an ``own_connection``, which torch can open from 2.8.
        """
        peers = cls.of_ranks(None, timeout, error)
        if own_connection:
            with contextlib.suppress(AttributeError, RuntimeError):
                peers._store = peers._store.clone()
        else:
            peers._quick = quick.of_job(peers._store)
        return peers

    @classmethod
    def of_ranks(
        cls,
        ranks: Sequence[int] | None,
        timeout: timedelta | None = None,
        error: Callable[[str], Exception] = GridError,
    ) -> Peers:
        """These global ranks. On the fake backend, where no other process exists, only this one."""
        store, rank = c10d.default_store(), dist.get_rank()
        if c10d.is_fake():
            store, ranks = dist.HashStore(), [rank]
        timeout = timeout or c10d.job_timeout()
        return cls(store, rank, dist.get_world_size(), timeout, error, ranks=ranks)

    def decide(self, value: object, judge: Callable[[Votes], _Result]) -> _Result:
        """What ``judge``, which only one rank runs, makes of every rank's value.

        If it raises, every rank raises ``error`` with its message.
        """
        with self._store_errors():
            self._agreed_quickly = False
            if self._rounds is None:
                prefix, verdict = self._first_round(value, judge)
            else:
                prefix = self._next_round()
                verdict = self._vote(prefix, value, judge)
            if "fault" in verdict:
                self._wait_for_readers(prefix)
        if "fault" in verdict:
            raise self._error(verdict["fault"])
        result: _Result = verdict["result"]
        return result

    def barrier(self) -> None:
        self.decide(None, lambda votes: None)

    def leave(self) -> None:
        """A last barrier, after which even the rank that hosts the store may end."""
        with contextlib.suppress(Exception):
            if self._rounds is None:
                self.barrier()
            prefix = self._next_round()
            self._vote(prefix, None, lambda votes: None)
            self._wait_for_readers(prefix)

    def gather(self, value: object) -> list[Any]:
        """Every rank's value, in the order of the ranks. Equal values are one object."""
        votes = self.decide(value, lambda votes: votes)
        by_rank = {rank: value for value, ranks in votes for rank in ranks}
        return [by_rank[rank] for rank in self.ranks]

    def agree(self, settings: Mapping[str, str]) -> None:
        """Raise unless all ranks have the same settings, saying which differ and where."""
        if self._quick and self._quick.is_on and self._rounds is None:
            key = self._quick.next_key()
            if self._is_unanimous(key, sorted(settings.items())):
                self._prefix, self._rounds, self._agreed_quickly = key, 0, True
                return
        self._leave_quick_rounds()
        self.decide({"settings": settings}, _compare)

    def refuse(self, error: Exception) -> Exception:
        """Instead of `agree`: tell the others why this rank cannot go on. Returns what to raise."""
        try:
            self._leave_quick_rounds()
            self.decide({"error": str(error)}, _compare)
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
        if self._rounds is None:
            self.barrier()
        prefix = self._next_round()
        try:
            yield
        except BaseException as own:
            ours = f"{what} failed on rank {self.rank}: {type(own).__name__}: {own}"
            first = ours
            with contextlib.suppress(RuntimeError, LookupError):
                self._judge_once(prefix, lambda: {"fault": ours})
                self._leave_quick_rounds()
                first = self._read(prefix, _GRACE).get("fault", ours)
            if not isinstance(own, Exception) or (keep_own_error and first == ours):
                raise
            raise self._error(first) from own
        if self._agreed_quickly and self._is_unanimous(prefix, "done"):
            return
        with self._store_errors():
            verdict = self._vote(prefix, None, lambda votes: None)
        if "fault" in verdict:
            raise self._error(verdict["fault"])

    def _is_unanimous(self, key: str, value: object) -> bool:
        if self._quick is None or not self._quick.is_on:
            return False
        began = time.monotonic()
        with self._store_errors():
            if self._quick.ask(key, digest(json.dumps(value)), self.timeout, self._slice):
                return True
        self._waited = timedelta(seconds=time.monotonic() - began)
        return False

    def _leave_quick_rounds(self) -> None:
        if self._quick is not None:
            with self._store_errors():
                self._quick.turn_off()

    def _first_round(self, value: object, judge: Callable[[Votes], object]) -> tuple[str, _Verdict]:
        """Vote in the store's open round until one counts. Later rounds get keys of their own."""
        newcomer = True
        while True:
            # The counter may lag behind. A rank that missed a whole call catches up here.
            number = self._store.add(f"{self._prefix}/open", 0)
            while self._store.check([f"{self._prefix}/{number}/verdict"]):
                number += 1
            prefix = f"{self._prefix}/{number}"
            verdict = self._vote(prefix, value, judge, newcomer=newcomer)
            if "repeat" not in verdict:
                break
            newcomer = False
        if "result" in verdict:
            self._prefix, self._rounds = f"{prefix}/then", 0
        return prefix, verdict

    def _next_round(self) -> str:
        self._rounds = (self._rounds or 0) + 1
        return f"{self._prefix}/{self._rounds}"

    def _vote(
        self, prefix: str, value: object, judge: Callable[[Votes], object], newcomer: bool = False
    ) -> _Verdict:
        # A rank has one key for all its votes, so that a long job does not fill the store.
        text = b"" if newcomer else _pack(value)
        self._store.set(f"{self._prefix}/vote/{self.rank}", prefix.encode() + b" " + text)
        arrived = self._store.add(f"{prefix}/arrived", 1)
        if newcomer and arrived > len(self.ranks):  # The dead voted too, and one may be the judge.
            self._post(prefix, {"repeat": True})
        elif arrived == len(self.ranks):
            repeat = {"repeat": True}
            self._judge_once(prefix, lambda: repeat if newcomer else self._count(prefix, judge))
        # After a quick round the others may need two more slices to get here.
        patience = (
            max(self.timeout - self._waited, 2 * self._slice) if self._waited else self.timeout
        )
        self._waited = timedelta(0)
        try:
            return self._read(prefix, patience)
        except (RuntimeError, LookupError):  # How torch's stores and etcd's time out.
            self._judge_once(prefix, lambda: self._count(prefix, judge, timed_out=True))
            return self._read(prefix, max(self.timeout, _GRACE))

    def _judge_once(self, prefix: str, verdict: Callable[[], _Verdict]) -> None:
        if self._store.add(f"{prefix}/judges", 1) == 1:
            reached = verdict()
            if "result" in reached and self._rounds and self._rounds > 1:
                self._delete_round(f"{self._prefix}/{self._rounds - 1}")
            self._post(prefix, reached)
            if self._rounds is None:
                self._store.add(f"{self._prefix}/open", 1)

    def _delete_round(self, prefix: str) -> None:
        """Every rank has voted in the next, and so has read this one's verdict."""
        with contextlib.suppress(RuntimeError):  # Not every store can.
            read = [key for key in self._verdict_keys if key.startswith(f"{prefix}/verdict")]
            for key in (f"{prefix}/arrived", f"{prefix}/judges", *read):
                self._store.delete_key(key)

    def _count(
        self, prefix: str, judge: Callable[[Votes], object], timed_out: bool = False
    ) -> _Verdict:
        keys = {rank: f"{self._prefix}/vote/{rank}" for rank in self.ranks}
        if timed_out:
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        voters: dict[bytes, list[int]] = collections.defaultdict(list)
        for rank, vote in zip(keys, self._get_all(list(keys.values())), strict=True):
            its_round, _, text = vote.partition(b" ")
            if its_round.decode() == prefix:
                voters[text].append(rank)
        if absent := set(self.ranks).difference(*voters.values()):
            return {
                "fault": f"After {self.timeout.total_seconds():g} s, {name_ranks(absent)} had not "
                f"arrived. Every one of {name_ranks(self.ranks)} must make this call."
            }
        if b"" in voters:
            return {"repeat": True}
        votes = [(_unpack(text), ranks) for text, ranks in voters.items()]
        try:
            return {"result": judge(sorted(votes, key=lambda vote: -len(vote[1])))}
        except Exception as error:
            return {"fault": str(error)}

    def _post(self, prefix: str, verdict: _Verdict) -> None:
        data = _pack(verdict)
        starts = range(0, len(data), _BYTES_AT_ONCE)
        first, *rest = (data[start : start + _BYTES_AT_ONCE] for start in starts)
        for number, piece in enumerate(rest):
            self._store.set(f"{prefix}/verdict/{number}", piece)
        self._store.set(f"{prefix}/verdict", b"%d %b" % (len(rest), first))

    def _read(self, prefix: str, timeout: timedelta) -> _Verdict:
        self._wait(f"{prefix}/verdict", timeout)
        count, _, first = self._store.get(f"{prefix}/verdict").partition(b" ")
        more = [f"{prefix}/verdict/{number}" for number in range(int(count))]
        rest = [self._store.get(key) for key in more]
        self._verdict_keys = [f"{prefix}/verdict", *more]
        verdict: _Verdict = _unpack(b"".join([first, *rest]))
        return verdict

    def _wait(self, key: str, timeout: timedelta) -> None:
        # A wait cannot be interrupted, and this restarter kills a rank that is a minute in
        # answering. Other jobs wait in one piece, because torch logs the end of each.
        while timeout > self._slice and "nvidia_resiliency_ext.inprocess" in sys.modules:
            began = time.monotonic()
            try:
                self._store.wait([key], self._slice)
                return
            except (RuntimeError, LookupError):
                if time.monotonic() - began < 0.9 * self._slice.total_seconds():
                    raise  # That was no timeout.
            timeout -= self._slice
        self._store.wait([key], timeout)

    def _get_all(self, keys: list[str]) -> Iterator[bytes]:
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            yield from self._store.multi_get(keys[start : start + _KEYS_AT_ONCE])

    def _wait_for_readers(self, prefix: str) -> None:
        """Rank 0 may host the store, and is about to end: let the others read the verdict."""
        with contextlib.suppress(RuntimeError, LookupError):
            if self._store.add(f"{prefix}/read", 1) >= self._store.add(f"{prefix}/arrived", 0):
                self._store.set(f"{prefix}/all read", "yes")
            if self.rank == 0:
                self._store.wait([f"{prefix}/all read"], _GRACE)

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, LookupError) as error:
            raise self._error(
                f"The store stopped answering; see the log of the process that hosts it. {error}"
            ) from error


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _pack(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def _unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def _compare(votes: Votes) -> None:
    """The judge of `Peers.agree` and `Peers.refuse`."""
    if len(votes) == 1:
        return
    lines: list[str] = []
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
    if lines:  # The same settings in another order are no disagreement.
        raise ValueError("\n  ".join(["The ranks disagree:", *lines]))

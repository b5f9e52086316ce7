"""The calls that a trainer's first rank makes to each vLLM engine, around the transfer itself."""

import json
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib import import_module
from threading import Thread
from typing import Any, NamedTuple

import torch.distributed as dist

from pgcollection import __version__
from pgcollection.sync.watchdog import sound_alarm

# vLLM's clients lack these calls. An engine has them under these names, or as these HTTP routes.
# Requests in flight are kept: they wait, and go on from their prompts with the new weights.
_CALLS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "get_world_size": ("GET", "get_world_size", {}),
    "is_paused": ("GET", "is_paused", {}),
    "pause_generation": ("POST", "pause?mode=keep", {"mode": "keep"}),
    "resume_generation": ("POST", "resume", {}),
    "reset_prefix_cache": (
        "POST",
        "reset_prefix_cache?reset_running_requests=true&reset_external=true",
        {"reset_running_requests": True, "reset_connector": True},
    ),
}
_RESET_SECONDS = 10  # a cache cannot be reset while some of its blocks are being offloaded
# What workers write in the store: a greeting under each ticket, and the rest for each engine.
TICKETS, GREETING, ANSWERS, FAULT = "tickets", "greeting/{}", "answers/{}", "fault/{}"


class Greeting(NamedTuple):
    """What a worker says of itself."""

    engine: int
    place: int  # among that engine's workers
    replica_size: int  # the workers that share one copy of the model
    is_partial: bool  # other servers have the rest of the engine's data-parallel replicas
    is_updating: bool  # an earlier trainer has not ended its update
    resume_is_owed: bool  # an earlier sync paused the engine, and failed
    has_draft: bool = False  # a model of its own for speculative decoding
    version: str = __version__


class Engine:
    """Its calls run in the background, in order. A failed one sounds the transfer's alarm."""

    def __init__(
        self, client: Any, number: int, store: dist.Store, sync: str, timeout: timedelta
    ) -> None:
        self._client, self.number, self._store, self._sync = client, number, store, sync
        self._seconds, self._fault_key = timeout.total_seconds(), FAULT.format(number)
        self.name = f"engine {number} ({getattr(client, 'base_url', type(client).__name__)})"
        self._last_call: Thread | None = None
        self.fault: str | None = None
        self.is_silent = False  # so it is not waited for again
        self.has_draft = False
        self.workers = self.expected_workers = self._answers = 0
        self._is_updating = self._resume_is_owed = self._is_written = False

    def start(self, call: Callable[["Engine"], None]) -> None:
        def after(earlier: Thread | None) -> None:
            if earlier:
                earlier.join()
            try:
                call(self)
                if self._store.check([self._fault_key]):
                    raise RuntimeError(self._store.get(self._fault_key).decode())
            except Exception as error:
                self.fault = self.fault or f"{self.name} failed: {type(error).__name__}: {error}"
                sound_alarm(self._store, self.fault)

        # A daemon, or an engine that never answers would keep the trainer's process from ending.
        self._last_call = Thread(target=after, args=[self._last_call], daemon=True)
        self._last_call.start()

    def has_answered(self, within: float = 0) -> bool:
        assert self._last_call is not None
        self._last_call.join(within)
        return not self._last_call.is_alive()

    def greet(self, host: str, port: int) -> None:
        if not self._receivers("reset_prefix_cache"):
            raise TypeError("it is neither a URL nor a client that has reset_prefix_cache")
        self._request("greet", host=host, port=port, engine=self.number, seconds=self._seconds)
        self.expected_workers = sum(self._ask("get_world_size"))

    def add_worker(self, greeting: Greeting) -> None:
        if greeting.version != __version__:
            raise RuntimeError(
                f"{self.name} has pgcollection {greeting.version}, not {__version__}"
            )
        self.workers += 1
        in_whole_replicas = self.workers + -self.workers % greeting.replica_size
        declared = 0 if greeting.is_partial else self.expected_workers
        self.expected_workers = max(declared, in_whole_replicas)
        self.has_draft |= greeting.has_draft
        self._is_updating |= greeting.is_updating
        self._resume_is_owed |= greeting.resume_is_owed
        self._is_written |= greeting.resume_is_owed

    def join(self, **arguments: object) -> None:
        self._end_update()
        self._request("join", **arguments)

    def probe(self) -> None:
        """A host that is lost closes no connection, and would hold up the other engines."""
        self._ask("is_paused")

    def prepare(self) -> None:
        self._request("prepare")

    def begin(self) -> None:
        if not any(self._ask("is_paused")):
            self._owe_resume(True)
            self._ask("pause_generation")
        self._client.start_weight_update()
        self._is_updating = True

    def update(self) -> None:
        self._is_written = True
        self._client.update_weights({"sync": self._sync})
        self._count_answers()

    def finish(self) -> None:
        self._end_update()
        if self._store.check([self._fault_key]):
            return
        end = time.monotonic() + _RESET_SECONDS
        while not all(self._ask("reset_prefix_cache")):
            if time.monotonic() > end:
                raise RuntimeError("its prefix cache cannot be reset")
            time.sleep(0.1)
        self._is_written = False
        self._resume()

    def abandon(self) -> None:
        """An engine that may have a mixture of old and new weights stays paused."""
        self._end_update()
        if not self._is_written:
            self._resume()

    def close(self) -> None:
        self._request("close")

    def _end_update(self) -> None:
        if self._is_updating:
            self._is_updating = False
            self._client.finish_weight_update()

    def _resume(self) -> None:
        if self._resume_is_owed:
            self._ask("resume_generation")
            self._owe_resume(False)

    def _owe_resume(self, is_owed: bool) -> None:
        """The workers remember it, for this sync and its trainer may not last."""
        self._resume_is_owed = is_owed
        self._request("remember", resume_is_owed=is_owed)

    def _request(self, step: str, **arguments: object) -> None:
        request = {"step": step, "sync": self._sync, "arguments": arguments}
        self._client.init_weight_transfer_engine(request)
        self._count_answers()

    def _count_answers(self) -> None:
        self._answers += self.workers
        if self._store.add(ANSWERS.format(self.number), 0) != self._answers:
            raise RuntimeError("it has been restarted, or has joined another sync")

    def _receivers(self, method: str) -> list[Any]:
        """What has this call: Ray actors, an ``LLM`` (which needs no pause), or the client."""
        client = self._client
        if hasattr(client, "base_url"):
            return [client]
        candidates = getattr(client, "handles", [getattr(client, "llm", client)])
        return [candidate for candidate in candidates if hasattr(candidate, method)]

    def _ask(self, method: str) -> list[Any]:
        verb, route, arguments = _CALLS[method]
        if hasattr(self._client, "base_url"):
            url = f"{self._client.base_url}/{route}"
            response = import_module("requests").request(verb, url, timeout=self._seconds)
            response.raise_for_status()
            return list(response.json().values())
        calls = [getattr(receiver, method) for receiver in self._receivers(method)]
        if hasattr(self._client, "handles"):
            return list(import_module("ray").get([call.remote(**arguments) for call in calls]))
        return [call(**arguments) for call in calls]


def number_workers(
    store: dist.Store, engines: Sequence[Engine], first_rank: int, workers: int | None = None
) -> list[int]:
    """Once every engine has been greeted: each worker's rank, by its ticket."""
    tickets = range(store.add(TICKETS, 0))
    greetings = [Greeting(*json.loads(store.get(GREETING.format(ticket)))) for ticket in tickets]
    for greeting in greetings:
        engines[greeting.engine].add_worker(greeting)
    for engine in engines:
        if engine.workers < max(engine.expected_workers, 1):  # the rest would keep the old weights
            raise RuntimeError(
                f"Only {engine.workers} of the workers of {engine.name} could connect to the "
                "trainer; its log says why. Pass as host= an address that all of them reach."
            )
        if workers not in (None, engine.workers):
            raise ValueError(f"{engine.name} has {engine.workers} workers, not workers={workers}")
    ranks = [0] * len(greetings)
    for rank, ticket in enumerate(sorted(tickets, key=greetings.__getitem__), first_rank):
        ranks[ticket] = rank
    return ranks


def faults_after(
    engines: Sequence[Engine], call: Callable[[Engine], None], seconds: float
) -> list[str]:
    """Make the call on every engine, and say which have failed so far or do not answer in time."""
    end = time.monotonic() + seconds
    for engine in engines:
        engine.start(call)
    for engine in engines:
        if not (engine.is_silent or engine.has_answered(within=end - time.monotonic())):
            engine.is_silent = True
            engine.fault = f"{engine.name} has not answered for {seconds:g} s"
    return [engine.fault for engine in engines if engine.fault]

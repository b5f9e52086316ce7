"""The transfer plan: what each backend does, stage by stage, within the memory that it may use."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple, TypeVar

from pgcollection.sync.boxes import Shape, whole
from pgcollection.sync.holding import DType, Ranks
from pgcollection.sync.hugging_face_layout import Bundle
from pgcollection.sync.layout import tensor_of
from pgcollection.sync.meshes import Reshard, Unsupported, reshards
from pgcollection.sync.parcels import Round, aligned, schedule
from pgcollection.sync.routes import Match, Route, Shard

BACKENDS = ("broadcast", "direct", "nccl-m2n")
SMALLEST_BUCKET = 1024

_T = TypeVar("_T")


class Slot(NamedTuple):
    """Where a whole weight lies in a stage's bucket."""

    offset: int
    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Stage:
    """Weights that move together.

    With a ``root``, the rounds gather them whole into its bucket, which it then broadcasts to the
    other targets. Without one, the rounds or the reshards write into the targets themselves, and
    only a callable, having no tensors of its own, needs a bucket.
    """

    rounds: Sequence[Round] = ()
    reshards: Sequence[Sequence[Reshard]] = ()
    root: int | None = None
    slots: dict[str, Slot] = field(default_factory=dict)
    bucket_bytes: int = 0
    bundles: Sequence[Bundle] = ()


@dataclass(frozen=True)
class Plan:
    stages: Sequence[Stage]
    target_ranks: Ranks
    bucket_bytes: int
    backends: dict[str, str]  # by source tensor
    fallback_reasons: dict[str, str]
    bytes_moved: int

    def for_rank(self, rank: int) -> "Plan":
        """The plan without the parcels and hops of other ranks."""
        return replace(
            self, stages=[replace(s, rounds=_own_rounds(s.rounds, rank)) for s in self.stages]
        )


def plan_transfer(
    match: Match, backend: str, bucket_bytes: int, m2n_obstacle: str | None = None
) -> Plan:
    """Plan a whole job's sync. ``m2n_obstacle`` is why M2N cannot be used at all, if so."""
    planner = _Planner(match, bucket_bytes)
    bundles = planner.bundles()
    reasons: dict[str, str] = {}
    if backend == "direct":
        stages = list(planner.direct(bundles))
    elif backend == "broadcast":
        stages = list(planner.broadcast(bundles))
    else:
        calls, reasons = planner.reshards(bundles, m2n_obstacle)
        stages = [
            *planner.m2n([b for b in bundles if tensor_of(b.weights[0]) not in reasons], calls),
            *planner.broadcast([b for b in bundles if tensor_of(b.weights[0]) in reasons]),
        ]
    backends = {t: "broadcast" if t in reasons else backend for t in map(tensor_of, match.routes)}
    moved = sum(_bytes_moved(stage, len(planner.target_ranks)) for stage in stages)
    return Plan(stages, planner.target_ranks, bucket_bytes, backends, reasons, moved)


def broadcast_share(bucket_bytes: int) -> int:
    """A third each: the bucket being broadcast, the one being gathered, and its parcels."""
    return bucket_bytes // 3


class _Planner:
    def __init__(self, match: Match, bucket_bytes: int) -> None:
        self.match = match
        self.routes = match.routes
        self.bucket_bytes = bucket_bytes
        # Beside a callable's bucket there is half as much room for what is on its way.
        self.budget = bucket_bytes // 2 if match.bundles else bucket_bytes
        self.target_ranks = tuple(sorted(match.targets))
        self.sent: Counter[int] = Counter()

    def bundles(self) -> list[Bundle]:
        """Every weight once: as callables are given it, or else alone and without a name."""
        named = {weight for bundle in self.match.bundles for weight in bundle.weights}
        return self.match.bundles + [Bundle("", (w,)) for w in self.routes if w not in named]

    def direct(self, bundles: Sequence[Bundle]) -> Iterator[Stage]:
        for stage, routes in self._in_place(bundles):
            yield replace(stage, rounds=schedule(routes, self.budget, self.sent))

    def broadcast(self, bundles: Sequence[Bundle]) -> Iterator[Stage]:
        # Gathering onto a target spares one copy of the model and a group for each source rank.
        # Roots take turns, so that one gathers while the last one is still broadcasting.
        most = broadcast_share(self.bucket_bytes)
        for turn, batch in enumerate(_batches(bundles, self._size, most)):
            root = self.target_ranks[turn % len(self.target_ranks)]
            stage = self._bucket(batch)
            routes = [
                self.routes[name]._replace(targets=[Shard(whole(slot.shape), slot.dtype, (root,))])
                for name, slot in stage.slots.items()
            ]
            yield replace(stage, root=root, rounds=schedule(routes, most, self.sent))

    def m2n(self, bundles: Sequence[Bundle], calls: dict[str, list[Reshard]]) -> Iterator[Stage]:
        for stage, routes in self._in_place(bundles):
            todo = [call for route in routes for call in calls[route.weight]]
            groups = _batches(todo, lambda call: aligned(call.tile_bytes), self.budget)
            yield replace(stage, reshards=list(groups))

    def reshards(
        self, bundles: Sequence[Bundle], obstacle: str | None
    ) -> tuple[dict[str, list[Reshard]], dict[str, str]]:
        """The M2N calls for each weight, and the reason for each tensor that must do without."""
        if obstacle:
            return {}, dict.fromkeys(map(tensor_of, self.routes), obstacle)
        calls, reasons = {}, {}
        for turn, route in enumerate(self.routes.values()):
            try:
                calls[route.weight] = reshards(route, turn, self.budget)
            except Unsupported as reason:
                reasons[tensor_of(route.weight)] = str(reason)
        for bundle in bundles:  # a callable's fused tensor cannot arrive by two backends
            tensors = list(map(tensor_of, bundle.weights))
            if refused := [reasons[tensor] for tensor in tensors if tensor in reasons]:
                reasons |= dict.fromkeys(tensors, refused[0])
        return calls, reasons

    def _in_place(self, bundles: Sequence[Bundle]) -> Iterator[tuple[Stage, list[Route]]]:
        """One stage for everything, unless callables must be given a bucket at a time."""
        if self.match.bundles:
            for batch in _batches(bundles, self._size, self.budget):
                stage = self._bucket(batch)
                yield stage, [self.routes[name] for name in stage.slots]
        elif bundles:
            yield Stage(), [self.routes[name] for bundle in bundles for name in bundle.weights]

    def _bucket(self, bundles: Sequence[Bundle]) -> Stage:
        slots, offset = {}, 0
        for bundle in bundles:
            for name in bundle.weights:  # back to back, so that they are one tensor
                route = self.routes[name]
                slots[name] = Slot(offset, route.shape, route.wire_dtype(route.targets))
                offset += _whole_bytes(route)
            offset = aligned(offset)
        return Stage(slots=slots, bucket_bytes=offset, bundles=[b for b in bundles if b.name])

    def _size(self, bundle: Bundle) -> int:
        return aligned(sum(_whole_bytes(self.routes[name]) for name in bundle.weights))


def _whole_bytes(route: Route) -> int:
    return prod(route.shape) * route.wire_dtype(route.targets).itemsize


def _batches(items: Iterable[_T], size: Callable[[_T], int], most: int) -> Iterator[list[_T]]:
    """The items in order, in batches of at most ``most`` bytes; a larger item goes alone."""
    batch: list[_T] = []
    total = 0
    for item in items:
        if batch and total + size(item) > most:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch


def _bytes_moved(stage: Stage, targets: int) -> int:
    moved = sum(parcel.bytes_moved for parcels in stage.rounds for parcel in parcels)
    moved += sum(call.bytes_moved for calls in stage.reshards for call in calls)
    return moved if stage.root is None else moved + stage.bucket_bytes * (targets - 1)


def _own_rounds(rounds: Sequence[Round], rank: int) -> list[Round]:
    own = defaultdict(list)
    for n, parcels in enumerate(rounds):
        for parcel in parcels:
            if hops := tuple(hop for hop in parcel.hops if rank in hop):
                own[n].append(parcel._replace(hops=hops))
    return list(own.values())

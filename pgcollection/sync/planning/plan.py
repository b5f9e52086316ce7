"""The transfer plan: what each backend does, stage by stage, within the memory that it may use."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import prod
from typing import NamedTuple, TypeVar

from pgcollection.sync.layout.boxes import volume, whole
from pgcollection.sync.layout.inventory import Inventory, Ranks, TensorInfo
from pgcollection.sync.layout.pieces import Layout, Piece, TensorView, tensor_of
from pgcollection.sync.planning.meshes import BeyondM2N, Reshard, reshards
from pgcollection.sync.planning.messages import Traffic, aligned, schedule
from pgcollection.sync.planning.routes import Route, Routing, Shard

BACKENDS = ("broadcast", "direct", "nccl-m2n")
CUDA_IPC = "cuda-ipc"

_T = TypeVar("_T")
_Unit = Sequence[str]  # weights that are never split between two stages


class Stage(NamedTuple):
    """Weights that move together, by one backend."""

    backend: str
    weights: Sequence[str]
    traffic: Traffic = Traffic()
    reshards: Sequence[Sequence[Reshard]] = ()
    root: int = -1  # the rank on which `broadcast` gathers the weights


@dataclass(frozen=True)
class TransferPlan:
    stages: Sequence[Stage]
    network_ranks: Ranks  # those that send or receive
    broadcast_ranks: Ranks
    bucket_layout: Layout  # the whole tensors that `broadcast` sends
    share: int  # the bytes of a bucket, unless it holds one larger unit
    backends: dict[str, str]  # by source tensor
    fallback_reasons: dict[str, str]
    bytes_moved: int

    def for_rank(self, rank: int) -> "TransferPlan":
        stages = [stage._replace(traffic=stage.traffic.for_rank(rank)) for stage in self.stages]
        return replace(self, stages=stages)


def plan_transfer(
    routing: Routing,
    backend: str,
    bucket_bytes: int,
    m2n_obstacle: str | None = None,
    ipc_readers: Mapping[int, Ranks] | None = None,
    on_gpus: bool = False,
    rank: int | None = None,
) -> TransferPlan:
    """Plan a whole job's sync. With ``rank``, traffic that is only other ranks' may be left out.

    ``m2n_obstacle`` is why M2N cannot be used at all, if so. ``ipc_readers`` has, for each source
    rank that shares its GPU with target ranks, those ranks. They read its tensors and act for it.
    """
    planner = _TransferPlanner(routing, bucket_bytes, ipc_readers or {}, on_gpus, rank)
    stages, reasons = _stages(planner, routing, backend, m2n_obstacle, by_ipc=bool(ipc_readers))
    if ipc_readers:
        backends = _ipc_backends(routing, stages, ipc_readers)
    else:
        backends = dict.fromkeys(map(tensor_of, routing.routes), backend)
        backends |= dict.fromkeys(reasons, "broadcast")
    broadcasts = any(stage.backend == "broadcast" for stage in stages)
    broadcast_ranks = planner.target_ranks if broadcasts else ()
    is_broadcast_to = broadcasts and (rank is None or rank in broadcast_ranks)
    return TransferPlan(
        stages,
        _network_ranks(stages, (*broadcast_ranks, *planner.gathered)),
        broadcast_ranks,
        _bucket_layout(routing if is_broadcast_to else replace(routing, routes={})),
        planner.share,
        backends,
        reasons,
        sum(map(planner.bytes_moved, stages)) + planner.gathered.total(),
    )


class _TransferPlanner:
    def __init__(
        self,
        routing: Routing,
        bucket_bytes: int,
        ipc_readers: Mapping[int, Ranks],
        on_gpus: bool,
        rank: int | None,
    ) -> None:
        self.routes = _through_readers(routing.routes, ipc_readers)
        # A third each: the bucket that is in use, the one being filled, and its messages.
        self.share = bucket_bytes // 3
        self.has_buckets = any(layout.buffered for layout in routing.targets.values())
        self.budget = self.share if self.has_buckets else bucket_bytes
        self.target_ranks = tuple(sorted(routing.targets))
        self.rank = rank
        self.schedule = partial(schedule, on_gpus=on_gpus)
        self.sent = Counter[int]()  # the bytes that each rank has been given to send
        self.gathered = Counter[int]()  # the same, to the roots of broadcasts

    def direct(self, units: Sequence[_Unit]) -> list[Stage]:
        stages = []
        for weights in self._stage_contents(units, self.has_buckets):
            routes = [self.routes[name] for name in weights]
            stages.append(Stage("direct", weights, self.schedule(routes, self.budget, self.sent)))
        return stages

    def broadcast(self, units: Sequence[_Unit]) -> list[Stage]:
        if len(self.target_ranks) == 1:
            return self.direct(units)  # gathering on the one target is all there is to do
        # Gathering onto a target spares one copy of the model and a group for each source rank.
        # Roots take turns, so that one gathers while the last one is still broadcasting.
        stages = []
        for turn, weights in enumerate(self._stage_contents(units, in_buckets=True)):
            root = self.target_ranks[turn % len(self.target_ranks)]
            senders = [self._choose_senders(self.routes[name], root) for name in weights]
            traffic = Traffic()
            if self.rank in (None, root) or any(self.rank in ranks for ranks in senders):
                routes = map(partial(self._to_root, root), weights, senders)
                traffic = self.schedule(routes, self.share, Counter())
            stages.append(Stage("broadcast", weights, traffic, root=root))
        return stages

    def m2n(self, units: Sequence[_Unit], calls: dict[str, list[Reshard]]) -> list[Stage]:
        stages = []
        for weights in self._stage_contents(units, self.has_buckets):
            todo = [call for name in weights for call in calls[name]]
            groups = _batches(todo, lambda call: aligned(call.tile_bytes), self.budget)
            stages.append(Stage("nccl-m2n", weights, reshards=list(groups)))
        return stages

    def reshards(
        self, units: Sequence[_Unit], obstacle: str | None
    ) -> tuple[dict[str, list[Reshard]], dict[str, str]]:
        """The M2N calls for each weight, and the reason for each tensor that must do without."""
        if obstacle:
            return {}, dict.fromkeys(map(tensor_of, self.routes), obstacle)
        calls, reasons = {}, {}
        for turn, route in enumerate(self.routes.values()):
            try:
                calls[route.weight] = reshards(route, turn, self.budget)
            except BeyondM2N as reason:
                reasons[tensor_of(route.weight)] = str(reason)
        for unit in units:  # a unit cannot arrive by two backends
            tensors = list(map(tensor_of, unit))
            if refused := [reasons[tensor] for tensor in tensors if tensor in reasons]:
                reasons |= dict.fromkeys(tensors, refused[0])
        return calls, reasons

    def bytes_moved(self, stage: Stage) -> int:
        """Apart from those that the root of a broadcast gathers."""
        if stage.backend == "broadcast":
            return self._whole_bytes(stage.weights) * (len(self.target_ranks) - 1)
        moved = sum(message.nbytes * len(message.hops) for message in stage.traffic.messages)
        return moved + sum(call.bytes_moved for calls in stage.reshards for call in calls)

    def _stage_contents(self, units: Sequence[_Unit], in_buckets: bool) -> Iterator[list[str]]:
        """One stage for everything, unless the weights must pass through buckets."""
        for batch in _batches(units, self._whole_bytes, self.share) if in_buckets else [units]:
            if batch:
                yield [name for unit in batch for name in unit]

    def _whole_bytes(self, weights: Iterable[str]) -> int:
        return sum(map(self._sizes.__getitem__, weights))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        routes = self.routes.items()
        return {n: aligned(prod(r.shape) * r.wire_dtype(r.targets).itemsize) for n, r in routes}

    def _choose_senders(self, route: Route, root: int) -> list[int]:
        """For each shard, the root if it has it, or else the replica that has sent least."""
        senders, itemsize = [], route.wire_dtype(route.targets).itemsize
        for box, _, ranks, _ in route.sources:
            sender = root if root in ranks else min(ranks, key=self.gathered.__getitem__)
            if sender != root:
                self.gathered[sender] += volume(box) * itemsize
            senders.append(sender)
        return senders

    def _to_root(self, root: int, weight: str, senders: Sequence[int]) -> Route:
        route = self.routes[weight]
        pairs = zip(route.sources, senders, strict=True)
        sources = [shard._replace(ranks=(sender,)) for shard, sender in pairs]
        everything = Shard(whole(route.shape), route.wire_dtype(route.targets), (root,))
        return route._replace(sources=sources, targets=[everything])


def _units(routing: Routing) -> list[_Unit]:
    """Keep together the parts of a tensor, and what engines fuse when they load a checkpoint."""
    together: dict[object, list[str]] = defaultdict(list)
    for name in routing.routes:
        together[tensor_of(name)].append(name)
        if routing.checkpoint:
            layer, attention, _ = name.partition(".self_attention.")
            together["module", layer if attention else name.rpartition(".")[0]].append(name)
    buffered = {id(layout): layout for layout in routing.targets.values() if layout.buffered}
    if not (buffered or routing.checkpoint):
        return list(together.values())
    for layout in buffered.values():
        for name in layout.pieces:
            for index in layout.bucket([name]):
                together[id(layout), index].append(name)

    leader = {name: name for name in routing.routes}  # a union-find forest

    def leader_of(name: str) -> str:
        while leader[name] != name:
            name = leader[name]
        return name

    for first, *others in together.values():
        for name in others:
            leader[leader_of(name)] = leader_of(first)
    units = defaultdict(list)
    for name in routing.routes:
        units[leader_of(name)].append(name)
    return list(units.values())


def _through_readers(routes: dict[str, Route], readers: Mapping[int, Ranks]) -> dict[str, Route]:
    """The routes, with each source rank that lends its tensors replaced by those that read them."""
    if not readers:
        return routes

    @cache
    def acting(holders: Ranks) -> Ranks:
        return tuple(sorted({rank for holder in holders for rank in readers.get(holder, [holder])}))

    return {
        name: route._replace(sources=[s._replace(ranks=acting(s.ranks)) for s in route.sources])
        for name, route in routes.items()
    }


def _bucket_layout(routing: Routing) -> Layout:
    """The checkpoint's tensors, which callables then use as they are, and each other weight."""
    layout = Layout(Inventory("callable"))
    if routing.checkpoint:
        layout.pieces |= routing.checkpoint.pieces
        layout.buffered |= routing.checkpoint.buffered
    for name, route in routing.routes.items():
        if name not in layout.pieces:
            index, corner = len(layout.buffered), (0,) * len(route.shape)
            layout.buffered[index] = TensorInfo(name, route.shape, route.wire_dtype(route.targets))
            layout.pieces[name] = [Piece(name, whole(route.shape), TensorView(index), corner)]
    return layout


def _stages(
    planner: "_TransferPlanner",
    routing: Routing,
    backend: str,
    m2n_obstacle: str | None,
    *,
    by_ipc: bool,
) -> tuple[list[Stage], dict[str, str]]:
    """The stages, and for each tensor that M2N was asked for and cannot carry, the reason."""
    units = _units(routing)
    if by_ipc and backend == "nccl-m2n":
        obstacle = "M2N needs the source and the target on different GPUs"
        return planner.direct(units), dict.fromkeys(map(tensor_of, routing.routes), obstacle)
    # With IPC, whole tensors in a bucket would be a second copy of what is at hand.
    if by_ipc or backend == "direct":
        return planner.direct(units), {}
    if backend == "broadcast":
        return planner.broadcast(units), {}
    calls, reasons = planner.reshards(units, m2n_obstacle)
    carried = [unit for unit in units if tensor_of(unit[0]) not in reasons]
    refused = [unit for unit in units if tensor_of(unit[0]) in reasons]
    return planner.m2n(carried, calls) + planner.broadcast(refused), reasons


def _ipc_backends(
    routing: Routing, stages: Sequence[Stage], readers: Mapping[int, Ranks]
) -> dict[str, str]:
    """For each tensor: whether it is read through CUDA IPC, sent over the network, or both."""
    messages = (message for stage in stages for message in stage.traffic.messages)
    sent = {tensor_of(weight) for message in messages for weight, _ in message.slices}
    lent = set()
    for name, route in routing.routes.items():
        if any(not readers.keys().isdisjoint(shard.ranks) for shard in route.sources):
            lent.add(tensor_of(name))
    backends = dict.fromkeys(map(tensor_of, routing.routes), "direct")
    backends |= dict.fromkeys(lent, CUDA_IPC)
    return backends | dict.fromkeys(lent & sent, f"{CUDA_IPC}+direct")


def _network_ranks(stages: Sequence[Stage], of_broadcasts: Ranks) -> Ranks:
    ranks = set(of_broadcasts)
    for stage in stages:
        for message in stage.traffic.messages:
            ranks.update(*message.hops)
    return tuple(sorted(ranks))


def _batches(items: Iterable[_T], size: Callable[[_T], int], most: int) -> Iterator[list[_T]]:
    """The items in order, in batches of at most ``most`` bytes; a larger item goes alone."""
    batch: list[_T] = []
    total = 0
    for item in items:
        nbytes = size(item)
        if batch and total + nbytes > most:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += nbytes
    if batch:
        yield batch

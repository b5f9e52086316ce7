"""The transfer plan: what each backend does, stage by stage, within the memory that it may use."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from pgcollection.sync.layout.boxes import volume, whole
from pgcollection.sync.layout.inventory import Inventory, Ranks, TensorInfo
from pgcollection.sync.layout.pieces import Layout, Piece, TensorView, tensor_of
from pgcollection.sync.planning.meshes import BeyondM2N, Reshard, reshards
from pgcollection.sync.planning.messages import Traffic, aligned, schedule
from pgcollection.sync.planning.routes import Route, Routing, Shard
from pgcollection.sync.planning.units import Unit, batches, units_of

BACKENDS = ("broadcast", "direct", "nccl-m2n")
CUDA_IPC = "cuda-ipc"


class Stage(NamedTuple):
    """Weights that move together, by one backend."""

    backend: str
    weights: Sequence[str]
    traffic: Traffic = Traffic()
    reshards: Sequence[Sequence[Reshard]] = ()
    root: int = -1  # the rank on which `broadcast` gathers the weights


class TransferPlan(NamedTuple):
    stages: Sequence[Stage]
    network_ranks: Ranks  # those that send or receive
    broadcast_ranks: Ranks
    bucket_layout: Layout  # the whole tensors that `broadcast` sends
    share: int  # the bytes of a bucket, unless it holds one larger unit
    backends: dict[str, str]  # by source tensor
    fallback_reasons: dict[str, str]
    bytes_moved: int

    def for_ranks(self, ranks: Sequence[int]) -> "TransferPlan":
        stages = [stage._replace(traffic=stage.traffic.for_ranks(ranks)) for stage in self.stages]
        return self._replace(stages=stages)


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
    planner = _Planner(routing, bucket_bytes, ipc_readers or {}, on_gpus, rank)
    units, reasons = units_of(routing), {}
    backends = dict.fromkeys(map(tensor_of, routing.routes), backend)
    if ipc_readers:  # whole tensors in a bucket would be a second copy of what is at hand
        planner.add_direct(units, CUDA_IPC)
        backends = _ipc_backends(routing, planner.stages, ipc_readers)
        if backend == "nccl-m2n":
            reasons = dict.fromkeys(backends, "M2N needs the two models on different GPUs")
    elif backend == "direct":
        planner.add_direct(units)
    elif backend == "broadcast":
        planner.add_broadcasts(units)
    else:
        reasons = planner.add_m2n(units, m2n_obstacle)
        planner.add_broadcasts([unit for unit in units if tensor_of(unit[0]) in reasons])
        backends |= dict.fromkeys(reasons, "broadcast")

    broadcast_ranks = planner.broadcast_ranks
    is_broadcast_to = bool(broadcast_ranks) and (rank is None or rank in broadcast_ranks)
    return TransferPlan(
        planner.stages,
        tuple(sorted(planner.network_ranks)),
        broadcast_ranks,
        _bucket_layout(routing) if is_broadcast_to else Layout(Inventory("callable")),
        planner.share,
        backends,
        reasons,
        planner.bytes_moved,
    )


class _Planner:
    def __init__(
        self,
        routing: Routing,
        bucket_bytes: int,
        ipc_readers: Mapping[int, Ranks],
        on_gpus: bool,
        rank: int | None,
    ) -> None:
        self._routes = _through_readers(routing.routes, ipc_readers)
        self._targets, self._on_gpus, self._rank = tuple(sorted(routing.targets)), on_gpus, rank
        # A third each: the bucket that is in use, the one being filled, and its messages.
        self.share = bucket_bytes // 3
        self._has_buckets = routing.has_buckets
        self._budget = self.share if self._has_buckets else bucket_bytes
        self._sent = Counter[int]()  # the bytes that each rank has been given to send
        self.stages: list[Stage] = []
        self.network_ranks: set[int] = set()
        self.broadcast_ranks: Ranks = ()
        self.bytes_moved = 0

    def add_direct(self, units: Sequence[Unit], backend: str = "direct") -> None:
        for weights in self._stage_contents(units, self._has_buckets):
            routes = [self._routes[name] for name in weights]
            traffic = schedule(routes, self._budget, self._sent, self._on_gpus)
            self.stages.append(Stage(backend, weights, traffic))
            for message in traffic.messages:
                self.network_ranks.update(*message.hops)
                self.bytes_moved += message.nbytes * len(message.hops)

    def add_broadcasts(self, units: Sequence[Unit]) -> None:
        if len(self._targets) == 1:
            return self.add_direct(units)  # gathering on the one target is all there is to do
        # Gathering onto a target spares one copy of the model and a group for each source rank.
        # Roots take turns, so that one gathers while the last one is still broadcasting.
        for turn, weights in enumerate(self._stage_contents(units, in_buckets=True)):
            root = self._targets[turn % len(self._targets)]
            senders = {name: self._choose_senders(self._routes[name], root) for name in weights}
            traffic = Traffic()
            if self._rank in (None, root) or any(self._rank in own for own in senders.values()):
                routes = [_to_root(self._routes[name], senders[name], root) for name in weights]
                traffic = schedule(routes, self.share, Counter(), self._on_gpus)
            self.stages.append(Stage("broadcast", weights, traffic, root=root))
            self.bytes_moved += self._bucket_bytes(weights) * (len(self._targets) - 1)
            self.broadcast_ranks = self._targets
        self.network_ranks.update(self.broadcast_ranks, self._sent)

    def add_m2n(self, units: Sequence[Unit], obstacle: str | None) -> dict[str, str]:
        """Returns the reason for each tensor that must do without."""
        if obstacle:
            return dict.fromkeys(map(tensor_of, self._routes), obstacle)
        calls: dict[str, list[Reshard]] = {}
        reasons: dict[str, str] = {}
        carried = []
        for unit in units:
            try:
                for name in unit:
                    calls[name] = reshards(self._routes[name], len(calls), self._budget)
                carried.append(unit)
            except BeyondM2N as reason:  # a unit cannot arrive by two backends
                reasons |= dict.fromkeys(map(tensor_of, unit), str(reason))
        for weights in self._stage_contents(carried, self._has_buckets):
            own = [call for name in weights for call in calls[name]]
            groups = batches(own, lambda call: aligned(call.tile_bytes), self._budget)
            self.stages.append(Stage("nccl-m2n", weights, reshards=list(groups)))
            self.bytes_moved += sum(call.bytes_moved for call in own)
        return reasons

    def _stage_contents(self, units: Sequence[Unit], in_buckets: bool) -> Iterator[list[str]]:
        """One stage for everything, unless the weights must pass through buckets."""
        for batch in batches(units, self._bucket_bytes, self.share) if in_buckets else [units]:
            if batch:
                yield [name for unit in batch for name in unit]

    def _bucket_bytes(self, weights: Iterable[str]) -> int:
        return sum(map(self._sizes.__getitem__, weights))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {name: aligned(route.nbytes) for name, route in self._routes.items()}

    def _choose_senders(self, route: Route, root: int) -> list[int]:
        """For each shard, the root if it has it, or else the replica that has sent least."""
        senders, itemsize = [], route.wire_dtype.itemsize
        for box, _, ranks, _ in route.sources:
            sender = root if root in ranks else min(ranks, key=self._sent.__getitem__)
            if sender != root:
                nbytes = volume(box) * itemsize
                self._sent[sender] += nbytes
                self.bytes_moved += nbytes
            senders.append(sender)
        return senders


def _to_root(route: Route, senders: Sequence[int], root: int) -> Route:
    pairs = zip(route.sources, senders, strict=True)
    sources = [shard._replace(ranks=(sender,)) for shard, sender in pairs]
    everything = Shard(whole(route.shape), route.wire_dtype, (root,))
    return route._replace(sources=sources, targets=[everything])


def _through_readers(routes: dict[str, Route], readers: Mapping[int, Ranks]) -> dict[str, Route]:
    """The routes, with each source rank that lends its tensors replaced by those that read them."""
    if not readers:
        return routes

    @cache
    def acting(shard: Shard) -> Shard:
        ranks = {rank for holder in shard.ranks for rank in readers.get(holder, [holder])}
        return shard._replace(ranks=tuple(sorted(ranks)))

    return {name: own._replace(sources=[*map(acting, own.sources)]) for name, own in routes.items()}


def _bucket_layout(routing: Routing) -> Layout:
    """The checkpoint's tensors, which callables then use as they are, and each other weight."""
    layout = Layout(Inventory("callable"))
    if routing.checkpoint:
        layout.pieces |= routing.checkpoint.pieces
        layout.buffered |= routing.checkpoint.buffered
    for name, route in routing.routes.items():
        if name not in layout.pieces:
            index, corner = len(layout.buffered), (0,) * len(route.shape)
            layout.buffered[index] = TensorInfo(name, route.shape, route.wire_dtype)
            layout.pieces[name] = [Piece(name, whole(route.shape), TensorView(index), corner)]
    return layout


def _ipc_backends(
    routing: Routing, stages: Sequence[Stage], readers: Mapping[int, Ranks]
) -> dict[str, str]:
    """For each tensor: whether it is read through CUDA IPC, sent over the network, or both."""
    sent: set[str] = set()
    for stage in stages:
        for message in stage.traffic.messages:
            sent.update(tensor_of(weight) for weight, _ in message.slices)
    backends = dict.fromkeys(map(tensor_of, routing.routes), "direct")
    for name, route in routing.routes.items():
        if any(not readers.keys().isdisjoint(shard.ranks) for shard in route.sources):
            tensor = tensor_of(name)
            backends[tensor] = f"{CUDA_IPC}+direct" if tensor in sent else CUDA_IPC
    return backends

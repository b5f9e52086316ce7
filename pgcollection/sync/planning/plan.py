"""The transfer plan: what each backend does, stage by stage, within the memory that it may use."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple, TypeVar

from pgcollection.sync.layout.boxes import volume, whole
from pgcollection.sync.layout.inventory import Inventory, Ranks, TensorInfo
from pgcollection.sync.layout.pieces import Layout, Piece, TensorView, tensor_of
from pgcollection.sync.planning.meshes import BeyondM2N, Reshard, reshards
from pgcollection.sync.planning.messages import Traffic, aligned, schedule
from pgcollection.sync.planning.routes import Route, Routing, Shard

_T = TypeVar("_T")
#: Weights that must move in the same stage.
_Unit = Sequence[str]
BACKENDS = ("broadcast", "direct", "nccl-m2n")
CUDA_IPC = "cuda-ipc"


class Stage(NamedTuple):
    """Weights that move together, by one backend."""

    backend: str
    weights: Sequence[str]
    traffic: Traffic = Traffic()
    reshards: Sequence[Sequence[Reshard]] = ()
    root: int = -1  # the rank on which `broadcast` gathers the weights


@dataclass
class TransferPlan:
    share: int  # the bytes of a bucket, unless it holds one larger unit
    backends: dict[str, str]  # by source tensor
    fallback_reasons: dict[str, str] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)
    network_ranks: Ranks = ()  # those that send or receive
    broadcast_ranks: Ranks = ()
    #: The whole tensors that `broadcast` sends.
    bucket_layout: Layout = field(default_factory=lambda: Layout(Inventory("callable")))
    bytes_moved: int = 0

    def for_ranks(self, ranks: Sequence[int]) -> "TransferPlan":
        stages = [stage._replace(traffic=stage.traffic.for_ranks(ranks)) for stage in self.stages]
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
    # A third each: the bucket that is in use, the one being filled, and its messages.
    plan = TransferPlan(bucket_bytes // 3, dict.fromkeys(map(tensor_of, routing.routes), backend))
    planner, units = _Planner(plan, routing, bucket_bytes, on_gpus), _units(routing)
    if ipc_readers:  # whole tensors in a bucket would be a second copy of what is at hand
        planner.add_cuda_ipc(units, ipc_readers)
        if backend == "nccl-m2n":
            reason = "M2N needs the two models on different GPUs"
            plan.fallback_reasons = dict.fromkeys(plan.backends, reason)
    elif backend == "direct":
        planner.add_direct(units)
    elif backend == "broadcast":
        planner.add_broadcasts(units, rank)
    else:
        planner.add_broadcasts(planner.add_m2n(units, m2n_obstacle), rank)
        plan.backends |= dict.fromkeys(plan.fallback_reasons, "broadcast")
    plan.network_ranks = tuple(sorted(planner.network_ranks))
    if plan.broadcast_ranks and rank in (None, *plan.broadcast_ranks):
        _lay_out_buckets(plan.bucket_layout, routing)
    return plan


class _Planner:
    """Adds stages to a plan."""

    def __init__(self, plan: TransferPlan, routing: Routing, budget: int, on_gpus: bool) -> None:
        self._plan, self._routes, self._on_gpus = plan, dict(routing.routes), on_gpus
        self._targets, self._has_buckets = tuple(sorted(routing.targets)), routing.has_buckets
        self._budget = plan.share if self._has_buckets else budget
        self._sent = Counter[int]()  # the bytes that each rank has been given to send
        self.network_ranks: set[int] = set()

    def add_direct(self, units: Sequence[_Unit], backend: str = "direct") -> None:
        for weights in self._stage_contents(units, self._has_buckets):
            routes = [self._routes[name] for name in weights]
            traffic = schedule(routes, self._budget, self._sent, self._on_gpus)
            self._plan.stages.append(Stage(backend, weights, traffic))
            for message in traffic.messages:
                self.network_ranks.update(*message.hops)
                self._plan.bytes_moved += message.nbytes * len(message.hops)

    def add_cuda_ipc(self, units: Sequence[_Unit], readers: Mapping[int, Ranks]) -> None:
        """As `direct`, with each source rank that lends its tensors replaced by its readers."""

        @cache
        def through_readers(shard: Shard) -> Shard:
            ranks = {rank for holder in shard.ranks for rank in readers.get(holder, [holder])}
            return shard._replace(ranks=tuple(sorted(ranks)))

        lent, backends = set(), self._plan.backends
        for name, route in self._routes.items():
            self._routes[name] = route._replace(sources=list(map(through_readers, route.sources)))
            if any(readers.keys() & shard.ranks for shard in route.sources):
                lent.add(tensor_of(name))
        self.add_direct(units, CUDA_IPC)
        backends |= dict.fromkeys(backends, "direct") | dict.fromkeys(lent, CUDA_IPC)
        for stage in self._plan.stages:
            for message in stage.traffic.messages:
                sent = lent.intersection(tensor_of(weight) for weight, _ in message.slices)
                backends |= dict.fromkeys(sent, f"{CUDA_IPC}+direct")

    def add_broadcasts(self, units: Sequence[_Unit], rank: int | None) -> None:
        if len(self._targets) == 1:
            return self.add_direct(units)  # gathering on the one target is all there is to do
        # Gathering onto a target spares one copy of the model and a group for each source rank.
        # Roots take turns, so that one gathers while the last one is still broadcasting.
        for turn, weights in enumerate(self._stage_contents(units, in_buckets=True)):
            root = self._targets[turn % len(self._targets)]
            senders = {name: self._choose_senders(self._routes[name], root) for name in weights}
            traffic = Traffic()
            if rank in (None, root) or any(rank in own for own in senders.values()):
                routes = [_to_root(self._routes[name], senders[name], root) for name in weights]
                traffic = schedule(routes, self._plan.share, Counter(), self._on_gpus)
            self._plan.stages.append(Stage("broadcast", weights, traffic, root=root))
            self._plan.bytes_moved += self._bucket_bytes(weights) * (len(self._targets) - 1)
            self._plan.broadcast_ranks = self._targets
        self.network_ranks.update(self._plan.broadcast_ranks, self._sent)

    def add_m2n(self, units: Sequence[_Unit], obstacle: str | None) -> list[_Unit]:
        """Returns the units that must do without."""
        calls: dict[str, list[Reshard]] = {}
        carried, left = [], []
        for unit in units:
            try:
                if obstacle:
                    raise BeyondM2N(obstacle)
                for name in unit:
                    calls[name] = reshards(self._routes[name], len(calls), self._budget)
                carried.append(unit)
            except BeyondM2N as reason:  # a unit cannot arrive by two backends
                self._plan.fallback_reasons |= dict.fromkeys(map(tensor_of, unit), str(reason))
                left.append(unit)
        for weights in self._stage_contents(carried, self._has_buckets):
            own = [call for name in weights for call in calls[name]]
            groups = _batches(own, lambda call: aligned(call.tile_bytes), self._budget)
            self._plan.stages.append(Stage("nccl-m2n", weights, reshards=groups))
            self._plan.bytes_moved += sum(call.bytes_moved for call in own)
        return left

    def _stage_contents(self, units: Sequence[_Unit], in_buckets: bool) -> Iterator[list[str]]:
        """One stage for everything, unless the weights must pass through buckets."""
        batches = _batches(units, self._bucket_bytes, self._plan.share) if in_buckets else [units]
        for batch in filter(None, batches):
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
                self._plan.bytes_moved += nbytes
            senders.append(sender)
        return senders


def _units(routing: Routing) -> list[_Unit]:
    """Keep together the parts of a tensor, and what engines fuse when they load a checkpoint."""
    together: dict[object, list[str]] = defaultdict(list)
    for name in routing.routes:
        together[tensor_of(name)].append(name)
        if routing.checkpoint:
            layer, attention, _ = name.partition(".self_attention.")
            together["module", layer if attention else name.rpartition(".")[0]].append(name)
    if not (routing.checkpoint or routing.has_buckets):
        return list(together.values())
    for key, layout in {id(layout): layout for layout in routing.targets.values()}.items():
        for name in layout.pieces:
            for index in layout.bucket([name]):
                together[key, index].append(name)

    # Groups that share a weight become one unit.
    unit_of = {name: [name] for name in routing.routes}
    for first, *others in together.values():
        unit = unit_of[first]
        for name in others:
            if (other := unit_of[name]) is not unit:
                unit += other
                unit_of |= dict.fromkeys(other, unit)
    in_order = defaultdict(list)
    for name, unit in unit_of.items():
        in_order[id(unit)].append(name)
    return list(in_order.values())


def _batches(items: Iterable[_T], size: Callable[[_T], int], most: int) -> list[list[_T]]:
    """The items in order, in batches of at most ``most`` bytes; a larger item goes alone."""
    batches: list[list[_T]] = []
    room = 0
    for item in items:
        nbytes = size(item)
        if nbytes > room or not batches:
            batches.append([])
            room = most
        batches[-1].append(item)
        room -= nbytes
    return batches


def _to_root(route: Route, senders: Sequence[int], root: int) -> Route:
    pairs = zip(route.sources, senders, strict=True)
    sources = [shard._replace(ranks=(sender,)) for shard, sender in pairs]
    everything = Shard(whole(route.shape), route.wire_dtype, (root,))
    return route._replace(sources=sources, targets=[everything])


def _lay_out_buckets(layout: Layout, routing: Routing) -> None:
    """The checkpoint's tensors, which callables then use as they are, and each other weight."""
    if routing.checkpoint:
        layout.pieces |= routing.checkpoint.pieces
        layout.buffered |= routing.checkpoint.buffered
    for name, route in routing.routes.items():
        if name not in layout.pieces:
            index, corner = len(layout.buffered), (0,) * len(route.shape)
            layout.buffered[index] = TensorInfo(name, route.shape, route.wire_dtype)
            layout.pieces[name] = [Piece(name, whole(route.shape), TensorView(index), corner)]

"""Match a source with a target: for each weight, which ranks have which box, and which need it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from pgcollection.grid.ranges import name_ranks
from pgcollection.sync.config import HuggingFaceConfig
from pgcollection.sync.errors import LayoutError, listing
from pgcollection.sync.families import built_in
from pgcollection.sync.families.qwen import DEFAULT
from pgcollection.sync.family import Family, extend, split_numbers, with_plain_names
from pgcollection.sync.layout.boxes import Box, Shape, overlap, volume
from pgcollection.sync.layout.hugging_face import hugging_face_layout
from pgcollection.sync.layout.inventory import DType, GroupRank, Inventory, Ranks, TensorInfo
from pgcollection.sync.layout.megatron import megatron_layout
from pgcollection.sync.layout.naming import Naming
from pgcollection.sync.layout.pieces import OUTPUT, Layout, Roles, is_vocabulary, tensor_of
from pgcollection.sync.layout.vocabulary import real_rows, tie, trim

#: Each distinct layout of a source or a target, with the ranks that have it.
_Layouts = list[tuple[Layout, Ranks]]


class Shard(NamedTuple):
    """A box of a weight, and all the ranks of the source or the target that hold exactly it."""

    box: Box
    dtype: DType
    ranks: Ranks
    origin: Shape = ()  # where it lies in its local tensor


class Route(NamedTuple):
    """One weight. Its source shards tile it."""

    weight: str
    shape: Shape
    dtype: DType
    sources: Sequence[Shard]
    targets: Sequence[Shard]

    def wire_dtype(self, targets: Iterable[Shard]) -> DType:
        """The narrowest dtype in which it can reach these targets and be cast only once."""
        first, *others = {target.dtype for target in targets} or {self.dtype}
        return first if not others and first.itemsize < self.dtype.itemsize else self.dtype


@dataclass(frozen=True)
class Routing:
    routes: dict[str, Route]  # layer by layer
    sources: dict[int, Layout]  # by rank
    targets: dict[int, Layout]
    checkpoint: Layout | None  # the whole tensors that callables are given, if there are any


def route_weights(
    sources: Mapping[int, Inventory],
    targets: Mapping[int, Inventory],
    config: HuggingFaceConfig = HuggingFaceConfig(),  # noqa: B008 (it is immutable)
    family: Family | None = None,
    vocab_size: int | None = None,
    roles: Roles = Roles(),  # noqa: B008
) -> Routing:
    """Place every tensor of every rank, or raise LayoutError naming those that cannot be."""
    for role, inventories in zip(roles, (sources, targets), strict=True):
        if not inventories:
            raise LayoutError(f"No rank has a {role}: pass {role}= on the ranks that hold it.")
    if not any(inventory.tensors for inventory in sources.values()):
        raise LayoutError(f"The {roles.source} has no tensors, or skip= leaves out all of them.")
    if (
        family is None
        and not config.model_type
        and "callable" in {i.kind for i in targets.values()}
    ):
        raise LayoutError(
            "A callable cannot say which names it expects, and an engine ignores those of another "
            "model. Pass the model's config=, or family=."
        )
    needs_names = any(inventory.kind != "megatron" for inventory in targets.values())
    table = _choose_family(config, family) if needs_names else family or Family()
    return _Router(sources, table, config, vocab_size, roles).route_to(targets)


def _choose_family(config: HuggingFaceConfig, own: Family | None) -> Family:
    if config.model_type and config.model_type not in built_in() and own is None:
        raise LayoutError(
            f"The model type {config.model_type!r} is none of {', '.join(sorted(built_in()))}. "
            "Describe it with family=Family(names=...), or pass family=Family() if its tensors "
            "have the names and the meanings of Llama's or Qwen's."
        )
    return extend(built_in().get(config.model_type or "", DEFAULT), own or Family())


class _Router:
    def __init__(
        self,
        sources: Mapping[int, Inventory],
        family: Family,
        config: HuggingFaceConfig,
        vocab_size: int | None,
        roles: Roles,
    ) -> None:
        self.family, self.config, self.vocab_size, self.roles = family, config, vocab_size, roles
        self.source = [(self._megatron(own), ranks) for own, ranks in _distinct(sources)]
        _refuse([*_problems(roles.source, self.source), *self._absent_ranks()])
        self.tied = all(layout.tied for layout, _ in self.source)
        if self.tied:
            for layout, _ in self.source:
                tie(layout)
        found = {name: w for layout, _ in self.source for name, w in layout.weights.items()}
        self.weights = {name: found[name] for name in sorted(found, key=_depth)}
        first = self.source[0][0].inventory
        assert first.architecture is not None
        self.model = first.architecture
        self.naming = Naming(
            with_plain_names(family, first.prefix),
            self.weights,
            self.model,
            roles,
            pair_hybrid_layers=config.model_type in built_in(),
        )

    def route_to(self, targets: Mapping[int, Inventory]) -> Routing:
        models = {rank: own for rank, own in targets.items() if own.kind != "callable"}
        callables = tuple(sorted(targets.keys() - models.keys()))
        target = [(self._target_layout(own), ranks) for own, ranks in _distinct(models)]
        _refuse(_problems(self.roles.target, target))
        self._trim_vocabulary(target)
        # Checkpoints leave a tied output layer out, unless their config says that it is not tied.
        expected = [name for name in self.weights if not (self.tied and name == OUTPUT)]
        checkpoint = None
        if callables:
            untied = self.config.tie_word_embeddings is False
            checkpoint = self._checkpoint_layout(list(self.weights) if untied else expected)
            target.append((checkpoint, callables))
        if self.tied and not any(OUTPUT in layout.weights for layout, _ in target):
            self.weights.pop(OUTPUT, None)
        _refuse([*self._disagreements(target), *self._left_out(target, expected)])

        have, need = _shards(self.source), _shards(target)
        routes, gaps = {}, list[str]()
        for name, weight in self.weights.items():
            routes[name] = Route(name, weight.shape, weight.dtype, have[name], need[name])
            gaps += self._gaps(routes[name])
        _refuse(gaps)
        return Routing(routes, _by_rank(self.source), _by_rank(target), checkpoint)

    def _megatron(self, inventory: Inventory) -> Layout:
        own = Family(layouts=self.family.layouts)
        return megatron_layout(inventory, with_plain_names(own, inventory.prefix))

    def _target_layout(self, inventory: Inventory) -> Layout:
        if inventory.kind == "megatron":
            return self._megatron(inventory)
        vocab_size = self.vocab_size or self.config.vocab_size
        layout = hugging_face_layout(inventory, self.weights, self.naming, vocab_size)
        for info in inventory.tensors:
            layout.problems += self._scale_problems(info)
        return layout

    def _scale_problems(self, info: TensorInfo) -> Iterator[str]:
        fp8 = self.config.fp8
        if info.scale_shape and not fp8:
            yield (
                f"{info.name}: it has block scales, but no config gives their size. Pass config= "
                "with a quantization_config that has a weight_block_size"
            )
        elif info.scale_shape and fp8:
            if info.dtype.name != "float8_e4m3fn" or len(info.shape) < 2:
                yield f"{info.name}: only matrices of float8_e4m3fn can have block scales"
            elif info.scale_shape != fp8.scale_shape(info.shape):
                yield (
                    f"{info.name}: its scales are {list(info.scale_shape)}, but its shape "
                    f"{list(info.shape)} has {list(fp8.scale_shape(info.shape))} blocks"
                )
        elif fp8 and info.dtype.name.startswith("float8"):
            yield f"{info.name}: the config asks for block scales, but this fp8 tensor has none"

    def _checkpoint_layout(self, wanted: Sequence[str]) -> Layout:
        """What callables are given: every weight, whole, under its name in a checkpoint."""
        tensors, problems = self.naming.checkpoint(wanted)
        _refuse(problems)
        inventory = Inventory("callable", tuple(tensors))
        layout = hugging_face_layout(inventory, self.weights, self.naming, None)
        layout.tied = bool(self.config.tie_word_embeddings) and OUTPUT in self.weights
        layout.buffered = dict(enumerate(tensors))
        if fp8 := self.config.fp8:
            for index, info in enumerate(tensors):
                if fp8.quantises(info.name, info.shape):
                    layout.buffered[index] = info._replace(scale_shape=fp8.scale_shape(info.shape))
        _refuse(layout.problems)
        return layout

    def _trim_vocabulary(self, target: _Layouts) -> None:
        for name, weight in self.weights.items():
            if is_vocabulary(name, weight):
                holders = [layout for layout, _ in self.source + target if name in layout.weights]
                rows = real_rows(name, holders, self.vocab_size, self.config.vocab_size, self.roles)
                for layout in holders:
                    trim(layout, name, rows)
                self.weights[name] = weight._replace(shape=(rows, *weight.shape[1:]))

    def _absent_ranks(self) -> Iterator[str]:
        """A callable takes whatever it is given, so the source must show that it is complete."""
        places = {(layout.inventory.pp, layout.inventory.ep) for layout, _ in self.source}
        nobody = f"no rank gives the {self.roles.source}'s"
        for pp, ep in sorted(places):
            next_stage, next_experts = _next_rank(pp), _next_rank(ep)
            if (next_stage, ep) not in places:
                where = f" at expert-parallel rank {ep.rank}" if ep.size > 1 else ""
                yield f"{nobody} pipeline stage {next_stage.rank} of {pp.size}{where}"
            if (pp, next_experts) not in places:
                yield f"{nobody} expert-parallel rank {next_experts.rank} of {ep.size}"

    def _disagreements(self, target: _Layouts) -> Iterator[str]:
        source_role, target_role = self.roles
        for layout, _ in self.source:
            for name, weight in layout.weights.items():
                if weight != self.weights.get(name, weight):
                    yield f"{name}: the {source_role}'s ranks disagree on its shape or dtype"
        for layout, ranks in target:
            for name, weight in layout.weights.items():
                ours = self.weights.get(name)
                if ours is None:
                    yield (
                        f"{layout.name_of(name)}: only the {target_role} has it: "
                        f"the {source_role} has no {name}"
                    )
                elif weight.shape != ours.shape:
                    yield (
                        f"{name}: unsharded, it is {list(ours.shape)} in the {source_role} "
                        f"but {list(weight.shape)} in the {target_role}"
                    )
                elif _needs_quantising(ours.dtype, weight.dtype):
                    yield (
                        f"{layout.name_of(name)}: it is {weight.dtype.name} on "
                        f"{name_ranks(ranks)}, and a cast does not quantise. "
                        "Give an fp8 tensor block scales, or use a callable that quantises"
                    )

    def _left_out(self, target: _Layouts, expected: Sequence[str]) -> Iterator[str]:
        """Weights that a target lacks. One complete replica must not hide another that is not."""
        source_role, target_role = self.roles
        stages: dict[GroupRank, set[str]] = defaultdict(set)
        for layout, _ in target:
            stages[layout.inventory.pp] |= layout.weights.keys()
        anywhere = set().union(*stages.values())
        untied = (
            f"{OUTPUT}: the {target_role} ties it to the embedding, but the {source_role} does "
            "not. Tie both or neither; Megatron's option is share_embeddings_and_output_weights"
        )
        for name in expected:
            if name == OUTPUT and name not in anywhere and self.config.tie_word_embeddings:
                yield untied
            elif name not in anywhere:
                yield f"{tensor_of(name)}: only the {source_role} has it. Leave it out with skip="
        dense = [name for name in expected if name in anywhere and ".experts." not in name]
        for layout, ranks in target:
            inventory = layout.inventory
            if layout.tied and not self.tied:
                yield untied
            some_experts = inventory.ep.size > 1 or any(info.splits for info in inventory.tensors)
            stage = anywhere if inventory.pp.size == 1 else stages[inventory.pp]
            for name in dense if some_experts else expected:
                if name in stage and name not in layout.weights:
                    yield f"{tensor_of(name)}: the {target_role} lacks it on {name_ranks(ranks)}"

    def _gaps(self, route: Route) -> Iterator[str]:
        source_role, target_role = self.roles
        # A Megatron weight is cut along one dim, so only neighbours in this order can overlap.
        boxes = sorted(shard.box for shard in route.sources)
        held, size = sum(map(volume, boxes)), prod(route.shape)
        needed = sum(map(volume, {shard.box for shard in route.targets}))
        if any(overlap(first, second) for first, second in pairwise(boxes)):
            yield f"{route.weight}: the {source_role}'s ranks shard it in different ways"
        elif held != size:
            yield f"{route.weight}: the {source_role}'s ranks hold {held} of its {size} elements"
        elif needed < size:
            yield f"{route.weight}: the {target_role}'s ranks hold {needed} of its {size} elements"


def _needs_quantising(source: DType, target: DType) -> bool:
    is_narrow = "float" not in target.name or target.itemsize == 1
    return "float" in source.name and is_narrow and source != target


def _depth(weight: str) -> tuple[int, list[int]]:
    """Sorts the embedding first, then the layers in order, then whatever follows them."""
    numbers = [int(number) for number in split_numbers(weight)[1]]
    stacks = ("embedding.", "decoder.layers.", "mtp.layers.", "")
    return next(n for n, stack in enumerate(stacks) if weight.startswith(stack)), numbers


def _next_rank(place: GroupRank) -> GroupRank:
    return place._replace(rank=(place.rank + 1) % place.size)


def _distinct(inventories: Mapping[int, Inventory]) -> list[tuple[Inventory, Ranks]]:
    ranks = defaultdict(list)
    for rank in sorted(inventories):
        ranks[inventories[rank]].append(rank)
    return [(inventory, tuple(replicas)) for inventory, replicas in ranks.items()]


def _by_rank(layouts: _Layouts) -> dict[int, Layout]:
    return {rank: layout for layout, ranks in layouts for rank in ranks}


def _shards(layouts: _Layouts) -> dict[str, list[Shard]]:
    holders: dict[tuple[str, Box, DType], list[int]] = defaultdict(list)
    origins: dict[tuple[str, Box, DType], Shape] = {}
    for index, (layout, _) in enumerate(layouts):
        for name, weight in layout.weights.items():
            for piece in layout.pieces.get(name, ()):
                holders[name, piece.box, weight.dtype].append(index)
                origins[name, piece.box, weight.dtype] = piece.origin
    shards = defaultdict(list)
    merged: dict[tuple[int, ...], Ranks] = {}  # few distinct sets, each perhaps of many ranks
    for key, indices in holders.items():
        if tuple(indices) not in merged:
            merged[tuple(indices)] = tuple(sorted({r for n in indices for r in layouts[n][1]}))
        name, box, dtype = key
        shards[name].append(Shard(box, dtype, merged[tuple(indices)], origins[key]))
    return shards


def _refuse(problems: Iterable[str]) -> None:
    if lines := list(problems):
        raise LayoutError(listing("These tensors do not fit; nothing was written:", lines))


def _problems(role: str, layouts: _Layouts) -> Iterator[str]:
    ranks: dict[str, list[int]] = defaultdict(list)
    for layout, replicas in layouts:
        for problem in layout.problems:
            ranks[problem] += replicas
    for problem, where in ranks.items():
        yield f"{problem} ({role}, {name_ranks(where)})"

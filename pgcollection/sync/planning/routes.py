"""Match a source with a target: for each weight, which ranks have which box, and which need it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

from pgcollection.grid.ranges import name_ranks
from pgcollection.sync.config import HuggingFaceConfig
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.family import Family, as_family
from pgcollection.sync.layout.boxes import Box, Shape, overlap, volume
from pgcollection.sync.layout.hugging_face import hugging_face_layout
from pgcollection.sync.layout.inventory import DType, GroupRank, Inventory, Ranks, TensorInfo
from pgcollection.sync.layout.megatron import megatron_layout
from pgcollection.sync.layout.pieces import OUTPUT, Layout, Roles, Weight, tensor_of
from pgcollection.sync.layout.vocabulary import real_rows, trim
from pgcollection.sync.planning.source import Layouts, Source, distinct, problems_of, refuse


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

    @property
    def wire_dtype(self) -> DType:
        """The narrowest dtype in which it can reach all of its targets and be cast only once."""
        dtypes = {target.dtype for target in self.targets}
        return narrower(self.dtype, dtypes.pop()) if len(dtypes) == 1 else self.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.wire_dtype.itemsize


def narrower(source: DType, target: DType) -> DType:
    return target if target.itemsize < source.itemsize else source


@dataclass(frozen=True)
class Routing:
    routes: dict[str, Route]  # layer by layer
    sources: dict[int, Layout]  # by rank
    targets: dict[int, Layout]
    checkpoint: Layout | None  # the whole tensors that callables are given, if there are any

    @property
    def has_buckets(self) -> bool:
        return any(layout.buffered for layout in self.targets.values())


def route_weights(
    sources: Mapping[int, Inventory],
    targets: Mapping[int, Inventory],
    config: HuggingFaceConfig = HuggingFaceConfig(),  # noqa: B008 (it is immutable)
    family: Family | str | None = None,
    vocab_size: int | None = None,
    roles: Roles = Roles(),  # noqa: B008
) -> Routing:
    """Place every tensor of every rank, or raise LayoutError naming those that cannot be."""
    for role, inventories in zip(roles, (sources, targets), strict=True):
        if not inventories:
            raise LayoutError(f"No rank has a {role}: pass {role}= on the ranks that hold it.")
    if not any(inventory.tensors for inventory in sources.values()):
        raise LayoutError(f"The {roles.source} has no tensors, or skip= leaves out all of them.")
    kinds = {inventory.kind for inventory in targets.values()}
    if "callable" in kinds and family is None and not config.model_type:
        raise LayoutError(
            "A callable cannot say which names it expects, and an engine ignores those of another "
            "model. Pass the model's config=, or family=."
        )
    source = Source(sources, config, family, roles, converted=kinds != {"megatron"})
    refuse([*problems_of(roles.source, source.layouts), *source.absent_ranks()])
    return _Router(source, as_family(family), config, vocab_size, roles).route_to(targets)


class _Router:
    def __init__(
        self,
        source: Source,
        family: Family,
        config: HuggingFaceConfig,
        vocab_size: int | None,
        roles: Roles,
    ) -> None:
        self.source, self.weights, self.tied = source, source.weights, source.tied
        self.family, self.config, self.vocab_size, self.roles = family, config, vocab_size, roles

    def route_to(self, targets: Mapping[int, Inventory]) -> Routing:
        models = {rank: own for rank, own in targets.items() if own.kind != "callable"}
        callables = tuple(sorted(targets.keys() - models.keys()))
        target = [(self._target_layout(own), ranks) for own, ranks in distinct(models)]
        refuse(problems_of(self.roles.target, target))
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
        refuse([*self._disagreements(target), *self._left_out(target, expected)])

        have, need = _shards(self.source.layouts), _shards(target)
        routes, gaps = {}, []
        for name, weight in self.weights.items():
            shards = have.get(name, ()), need.get(name, ())
            routes[name] = Route(name, weight.shape, weight.dtype, *shards)
            if gap := _gap(weight.shape, *shards, self.roles):
                gaps.append(f"{name}: {gap}")
        refuse(gaps)
        return Routing(routes, _by_rank(self.source.layouts), _by_rank(target), checkpoint)

    def _target_layout(self, inventory: Inventory) -> Layout:
        if inventory.kind == "megatron":
            return megatron_layout(inventory, self.family.layouts)
        vocab_size = self.vocab_size or self.config.vocab_size
        layout = hugging_face_layout(inventory, self.weights, self.source.naming, vocab_size)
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
        tensors, problems = self.source.naming.checkpoint(wanted)
        refuse(problems)
        inventory = Inventory("callable", tuple(tensors))
        layout = hugging_face_layout(inventory, self.weights, self.source.naming, None)
        layout.tied = bool(self.config.tie_word_embeddings) and OUTPUT in self.weights
        layout.buffered = dict(enumerate(tensors))
        if fp8 := self.config.fp8:
            for index, info in enumerate(tensors):
                if fp8.quantises(info.name, info.shape):
                    layout.buffered[index] = info._replace(scale_shape=fp8.scale_shape(info.shape))
        refuse(layout.problems)
        return layout

    def _trim_vocabulary(self, target: Layouts) -> None:
        for name, weight in self.weights.items():
            if weight.padded:
                holders = [
                    layout for layout, _ in self.source.layouts + target if name in layout.weights
                ]
                rows = real_rows(name, holders, self.vocab_size, self.config.vocab_size, self.roles)
                for layout in holders:
                    trim(layout, name, rows)
                self.weights[name] = weight._replace(shape=(rows, *weight.shape[1:]))

    def _disagreements(self, target: Layouts) -> Iterator[str]:
        source_role, target_role = self.roles
        for layout, _ in self.source.layouts:
            for name, _ in self._unlike_the_source(layout):
                if name in self.weights:
                    yield f"{name}: the {source_role}'s ranks disagree on its shape or dtype"
        for layout, ranks in target:
            for name, weight in self._unlike_the_source(layout):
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
                        f"{ours.advice or weight.advice}"
                    )
                elif _needs_quantising(ours.dtype, weight.dtype):
                    yield (
                        f"{layout.name_of(name)}: it is {weight.dtype.name} on "
                        f"{name_ranks(ranks)}, and a cast does not quantise. "
                        "Give an fp8 tensor block scales, or use a callable that quantises"
                    )

    def _unlike_the_source(self, layout: Layout) -> list[tuple[str, Weight]]:
        return [item for item in layout.weights.items() if item not in self.weights.items()]

    def _left_out(self, target: Layouts, expected: Sequence[str]) -> Iterator[str]:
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
            is_dtensor = inventory.kind != "megatron" and any(i.held for i in inventory.tensors)
            some_experts = inventory.ep.size > 1 or is_dtensor
            stage = anywhere if inventory.pp.size == 1 else stages[inventory.pp]
            for name in dense if some_experts else expected:
                if name in stage and name not in layout.weights:
                    yield f"{tensor_of(name)}: the {target_role} lacks it on {name_ranks(ranks)}"


@lru_cache(maxsize=2**12)  # layers and experts are alike
def _gap(
    shape: Shape, sources: tuple[Shard, ...], targets: tuple[Shard, ...], roles: Roles
) -> str | None:
    # A Megatron weight is cut along one dim, so only neighbours in this order can overlap.
    boxes = sorted(shard.box for shard in sources)
    held, size = sum(map(volume, boxes)), prod(shape)
    needed = sum(map(volume, {shard.box for shard in targets}))
    if any(overlap(first, second) for first, second in pairwise(boxes)):
        return f"the {roles.source}'s ranks shard it in different ways"
    if held != size:
        return f"the {roles.source}'s ranks hold {held} of its {size} elements"
    if needed < size:
        return f"the {roles.target}'s ranks hold {needed} of its {size} elements"
    return None


def _needs_quantising(source: DType, target: DType) -> bool:
    is_narrow = "float" not in target.name or target.itemsize == 1
    return "float" in source.name and is_narrow and source != target


def _by_rank(layouts: Layouts) -> dict[int, Layout]:
    return {rank: layout for layout, ranks in layouts for rank in ranks}


def _shards(layouts: Layouts) -> dict[str, tuple[Shard, ...]]:
    """Weights that lie alike on the same ranks, as those of most layers do, share their shards."""
    places = defaultdict(list)
    for index, (layout, _) in enumerate(layouts):
        for name, weight in layout.weights.items():
            for _, box, _, origin in layout.pieces.get(name, ()):
                places[name].append((index, box, weight.dtype, origin))

    @cache
    def shards(held: tuple[tuple[int, Box, DType, Shape], ...]) -> tuple[Shard, ...]:
        ranks: dict[tuple[Box, DType], set[int]] = defaultdict(set)
        origins = {}
        for index, box, dtype, origin in held:
            ranks[box, dtype].update(layouts[index][1])
            origins[box, dtype] = origin
        return tuple(Shard(*key, tuple(sorted(ranks[key])), origins[key]) for key in ranks)

    return {name: shards(tuple(held)) for name, held in places.items()}

"""Match a source with a target: for each weight, which ranks have which box, and which need it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

from pgcollection.grid.ranges import name_ranks
from pgcollection.sync.config import BlockScaling, HuggingFaceConfig
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.family import Family, as_family
from pgcollection.sync.layout.boxes import Box, Shape, overlap, volume
from pgcollection.sync.layout.hugging_face import hugging_face_layout
from pgcollection.sync.layout.inventory import DType, GroupRank, Inventory, Ranks, TensorInfo
from pgcollection.sync.layout.megatron import megatron_layout
from pgcollection.sync.layout.pieces import OUTPUT, Layout, Roles, tensor_of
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

    models = {rank: own for rank, own in targets.items() if own.kind != "callable"}
    target = [(_target_layout(source, own, vocab_size), ranks) for own, ranks in distinct(models)]
    refuse(problems_of(roles.target, target))
    _trim_vocabulary(source, target, vocab_size)
    checkpoint = None
    if callables := tuple(sorted(targets.keys() - models.keys())):
        checkpoint = _checkpoint_layout(source)
        target.append((checkpoint, callables))
    if source.tied and not any(OUTPUT in layout.weights for layout, _ in target):
        source.weights.pop(OUTPUT, None)
    refuse([*_disagreements(source, target), *_left_out(source, target)])

    have, need = _shards(source.layouts), _shards(target)
    routes, gaps = {}, []
    for name, weight in source.weights.items():
        shards = have.get(name, ()), need.get(name, ())
        routes[name] = Route(name, weight.shape, weight.dtype, *shards)
        if gap := _gap(weight.shape, *shards, roles):
            gaps.append(f"{name}: {gap}")
    refuse(gaps)
    return Routing(routes, _by_rank(source.layouts), _by_rank(target), checkpoint)


def _target_layout(source: Source, inventory: Inventory, vocab_size: int | None) -> Layout:
    if inventory.kind == "megatron":
        return megatron_layout(inventory, as_family(source.family).layouts)
    vocab_size = vocab_size or source.config.vocab_size
    layout = hugging_face_layout(inventory, source.weights, source.naming, vocab_size)
    for info in inventory.tensors:
        if problem := _scale_problem(info, source.config.fp8):
            layout.problems.append(f"{info.name}: {problem}")
    return layout


def _scale_problem(info: TensorInfo, fp8: BlockScaling | None) -> str | None:
    if not info.scale_shape:
        if fp8 and info.dtype.name.startswith("float8"):
            return "the config asks for block scales, but this fp8 tensor has none"
    elif not fp8:
        return (
            "it has block scales, but no config gives their size. Pass config= with a "
            "quantization_config that has a weight_block_size"
        )
    elif info.dtype.name != "float8_e4m3fn" or len(info.shape) < 2:
        return "only matrices of float8_e4m3fn can have block scales"
    elif info.scale_shape != fp8.scale_shape(info.shape):
        return (
            f"its scales are {list(info.scale_shape)}, but its shape {list(info.shape)} has "
            f"{list(fp8.scale_shape(info.shape))} blocks"
        )
    return None


def _checkpoint_layout(source: Source) -> Layout:
    """What callables are given: every weight, whole, under its name in a checkpoint."""
    config, wanted = source.config, dict(source.weights)
    # Checkpoints leave a tied output layer out, unless their config says that it is not tied.
    if source.tied and config.tie_word_embeddings is not False:
        wanted.pop(OUTPUT, None)
    tensors, problems = source.naming.checkpoint(list(wanted))
    refuse(problems)
    inventory = Inventory("callable", tuple(tensors))
    layout = hugging_face_layout(inventory, source.weights, source.naming, None)
    refuse(layout.problems)
    layout.tied = bool(config.tie_word_embeddings) and OUTPUT in source.weights
    layout.buffered = dict(enumerate(tensors))
    for index, info in enumerate(tensors):
        if config.fp8 and config.fp8.quantises(info.name, info.shape):
            layout.buffered[index] = info._replace(scale_shape=config.fp8.scale_shape(info.shape))
    return layout


def _trim_vocabulary(source: Source, target: Layouts, vocab_size: int | None) -> None:
    for name, weight in source.weights.items():
        if weight.padded:
            holders = [layout for layout, _ in source.layouts + target if name in layout.weights]
            rows = real_rows(name, holders, vocab_size, source.config.vocab_size, source.roles)
            for layout in holders:
                trim(layout, name, rows)
            source.weights[name] = weight._replace(shape=(rows, *weight.shape[1:]))


def _disagreements(source: Source, target: Layouts) -> Iterator[str]:
    source_role, target_role = source.roles
    for layout, _ in source.layouts:
        for name, weight in layout.weights.items():
            if weight != source.weights.get(name, weight):
                yield f"{name}: the {source_role}'s ranks disagree on its shape or dtype"
    for layout, ranks in target:
        for name, weight in layout.weights.items():
            ours = source.weights.get(name)
            if ours is None:
                only = f"only the {target_role} has it: the {source_role} has no {name}"
                yield f"{layout.name_of(name)}: {only}"
            elif weight.shape != ours.shape:
                yield (
                    f"{name}: unsharded, it is {list(ours.shape)} in the {source_role} "
                    f"but {list(weight.shape)} in the {target_role}{ours.advice or weight.advice}"
                )
            elif weight.dtype != ours.dtype and _needs_quantising(ours.dtype, weight.dtype):
                yield (
                    f"{layout.name_of(name)}: it is {weight.dtype.name} on "
                    f"{name_ranks(ranks)}, and a cast does not quantise. "
                    "Give an fp8 tensor block scales, or use a callable that quantises"
                )


def _left_out(source: Source, target: Layouts) -> Iterator[str]:
    """Weights that a target lacks. One complete replica must not hide another that is not."""
    source_role, target_role = source.roles
    expected = [name for name in source.weights if not (source.tied and name == OUTPUT)]
    stages: dict[GroupRank, set[str]] = defaultdict(set)
    for layout, _ in target:
        stages[layout.inventory.pp] |= layout.weights.keys()
    anywhere = set().union(*stages.values())
    untied = (
        f"{OUTPUT}: the {target_role} ties it to the embedding, but the {source_role} does "
        "not. Tie both or neither; Megatron's option is share_embeddings_and_output_weights"
    )
    for name in expected:
        if name == OUTPUT and name not in anywhere and source.config.tie_word_embeddings:
            yield untied
        elif name not in anywhere:
            yield f"{tensor_of(name)}: only the {source_role} has it. Leave it out with skip="
    dense = [name for name in expected if ".experts." not in name]
    for layout, ranks in target:
        inventory = layout.inventory
        if layout.tied and not source.tied:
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
    return "float" in source.name and is_narrow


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

"""Match the two sides: for each weight, which ranks have which box, and which ranks need it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from pgcollection.grid.ranges import name_ranks
from pgcollection.sync.boxes import Box, Shape, overlap, volume, whole
from pgcollection.sync.errors import LayoutError, listing
from pgcollection.sync.family import Family
from pgcollection.sync.holding import Axis, DType, Holding, Ranks
from pgcollection.sync.hugging_face_layout import Bundle, bundles, hugging_face_layout
from pgcollection.sync.layout import OUTPUT, Layout, Weight, is_vocabulary, tensor_of
from pgcollection.sync.megatron_layout import megatron_layout
from pgcollection.sync.vocabulary import real_rows, tie, trim

Side = list[tuple[Layout, Ranks]]


class Shard(NamedTuple):
    """A box of a weight, and all the ranks of one side that hold exactly that box."""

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
class Match:
    routes: dict[str, Route]
    sources: dict[int, Layout]  # by rank
    targets: dict[int, Layout]
    bundles: list[Bundle]  # what the callables are given; empty if there are none


def match_sides(
    sources: Mapping[int, Holding],
    targets: Mapping[int, Holding],
    family: Family,
    vocab_size: int | None = None,
) -> Match:
    """Place every tensor of every rank, or raise LayoutError naming those that cannot be."""
    for side, holdings in (("source", sources), ("target", targets)):
        if not holdings:
            raise LayoutError(f"No rank has a {side}: pass {side}= on the ranks that hold it.")
    source = [(megatron_layout(holding, family), ranks) for holding, ranks in _distinct(sources)]
    _refuse([*_problems("source", source), *_absent_ranks(source)])
    if tied := all(layout.tied for layout, _ in source):
        for layout, _ in source:
            tie(layout)
    weights = {name: weight for layout, _ in source for name, weight in layout.weights.items()}
    target = [
        (_target_layout(holding, weights, family, vocab_size), ranks)
        for holding, ranks in _distinct(targets)
    ]
    if tied and not any(OUTPUT in layout.weights for layout, _ in target):
        weights.pop(OUTPUT, None)
    # Checkpoints, which is what callables expect, leave a tied output layer out.
    expected = {name: w for name, w in weights.items() if not (tied and name == OUTPUT)}
    named = _name_for_callables(target, expected, family)
    _refuse(_problems("target", target))

    for name in [name for name, weight in weights.items() if is_vocabulary(name, weight)]:
        holders = [layout for layout, _ in source + target if name in layout.weights]
        rows = real_rows(name, weights[name].shape[0], holders, vocab_size)
        for layout in holders:
            trim(layout, name, rows)
        weights[name] = weights[name]._replace(shape=(rows, *weights[name].shape[1:]))
    _refuse([*_disagreements(source, target, weights), *_left_out(target, expected, tied)])

    have, need = _shards(source), _shards(target)
    routes = {n: Route(n, w.shape, w.dtype, have[n], need[n]) for n, w in weights.items()}
    _refuse(problem for route in routes.values() for problem in _gaps(route))
    return Match(routes, _by_rank(source), _by_rank(target), named)


def _distinct(holdings: Mapping[int, Holding]) -> list[tuple[Holding, Ranks]]:
    ranks = defaultdict(list)
    for rank in sorted(holdings):
        ranks[holdings[rank]].append(rank)
    return [(holding, tuple(replicas)) for holding, replicas in ranks.items()]


def _by_rank(side: Side) -> dict[int, Layout]:
    return {rank: layout for layout, ranks in side for rank in ranks}


def _target_layout(
    holding: Holding, weights: Mapping[str, Weight], family: Family, vocab_size: int | None
) -> Layout:
    if holding.kind == "megatron":
        return megatron_layout(holding, family)
    return hugging_face_layout(holding, weights, family, vocab_size or holding.vocab_size)


def _name_for_callables(target: Side, weights: dict[str, Weight], family: Family) -> list[Bundle]:
    """Have each callable ask for every weight, whole."""
    layouts = [layout for layout, _ in target if layout.holding.kind == "callable"]
    if not layouts:
        return []
    named, nameless = bundles(weights, family)
    for layout in layouts:
        layout.weights.update(weights)
        layout.problems += [
            f"{weight}: it has no Hugging Face name to give the callable. Add one in "
            "Family(names=...), or leave it out with skip="
            for weight in nameless
        ]
        layout.problems += [
            f"{name}: it stacks weights that differ in dtype, or in more than their rows"
            for name, parts in named
            if len({(weights[part].dtype, weights[part].shape[1:]) for part in parts}) > 1
        ]
    return named


def _shards(side: Side) -> dict[str, list[Shard]]:
    holders: dict[tuple[str, Box, DType], list[int]] = defaultdict(list)
    origins: dict[tuple[str, Box, DType], Shape] = {}
    for index, (layout, _) in enumerate(side):
        for name, weight in layout.weights.items():
            if layout.holding.kind == "callable":
                holders[name, whole(weight.shape), weight.dtype].append(index)
            for piece in layout.pieces.get(name, ()):
                holders[name, piece.box, weight.dtype].append(index)
                origins[name, piece.box, weight.dtype] = piece.origin
    shards = defaultdict(list)
    merged: dict[tuple[int, ...], Ranks] = {}  # few distinct sets, each perhaps of many ranks
    for key, indices in holders.items():
        if tuple(indices) not in merged:
            merged[tuple(indices)] = tuple(sorted({r for n in indices for r in side[n][1]}))
        name, box, dtype = key
        shards[name].append(Shard(box, dtype, merged[tuple(indices)], origins.get(key, ())))
    return shards


def _refuse(problems: Iterable[str]) -> None:
    if lines := list(problems):
        raise LayoutError(listing("These tensors cannot be synced; nothing was written:", lines))


def _problems(side_name: str, side: Side) -> Iterator[str]:
    ranks: dict[str, list[int]] = defaultdict(list)
    for layout, replicas in side:
        for problem in layout.problems:
            ranks[problem] += replicas
    for problem, where in ranks.items():
        yield f"{problem} ({side_name}, {name_ranks(where)})"


def _absent_ranks(source: Side) -> Iterator[str]:
    """A callable takes whatever it is given, so the source must show that it is a whole model."""
    places = {(layout.holding.pp, layout.holding.ep) for layout, _ in source}
    for pp, ep in sorted(places):
        if (stage := pp._replace(rank=(pp.rank + 1) % pp.size), ep) not in places:
            yield (
                f"no rank gives the source's pipeline stage {stage.rank} of {pp.size}"
                + (f" at expert-parallel rank {ep.rank}" if ep.size > 1 else "")
            )
        if (pp, other := ep._replace(rank=(ep.rank + 1) % ep.size)) not in places:
            yield f"no rank gives the source's expert-parallel rank {other.rank} of {ep.size}"


def _disagreements(source: Side, target: Side, weights: Mapping[str, Weight]) -> Iterator[str]:
    for layout, _ in source:
        for name, weight in layout.weights.items():
            if name in weights and weight != weights[name]:
                yield f"{name}: the source's ranks disagree on its shape or dtype"
    for layout, ranks in target:
        for name, weight in layout.weights.items():
            if name not in weights:
                yield f"{layout.name_of(name)}: only the target has it: the source has no {name}"
            elif weight.shape != weights[name].shape:
                yield (
                    f"{name}: unsharded, it is {list(weights[name].shape)} in the source "
                    f"but {list(weight.shape)} in the target"
                )
            elif "float" in weights[name].dtype.name and "float" not in weight.dtype.name:
                yield (
                    f"{layout.name_of(name)}: it is {weight.dtype.name} on {name_ranks(ranks)}, "
                    "and a cast does not quantise. Use a callable that does"
                )


def _left_out(target: Side, expected: Mapping[str, Weight], tied: bool) -> Iterator[str]:
    """Weights that a target lacks. One complete replica must not hide another that is not."""
    stages: dict[Axis, set[str]] = defaultdict(set)
    for layout, _ in target:
        stages[layout.holding.pp] |= layout.weights.keys()
    anywhere = set().union(*stages.values())
    for name in expected:
        if name not in anywhere:
            yield f"{tensor_of(name)}: only the source has it. To leave it out, use skip="
    dense = [name for name in expected if name in anywhere and ".experts." not in name]
    for layout, ranks in target:
        holding = layout.holding
        if layout.tied and not tied:
            yield f"{OUTPUT}: the target ties it to the embedding, but the source does not"
        some_experts = holding.ep.size > 1 or any(stored.splits for stored in holding.tensors)
        stage = anywhere if holding.pp.size == 1 else stages[holding.pp]
        for name in dense if some_experts else expected:
            if name in stage and name not in layout.weights:
                yield f"{tensor_of(name)}: the target lacks it on {name_ranks(ranks)}"


def _gaps(route: Route) -> Iterator[str]:
    # A Megatron weight is cut along one dim, so only neighbours in this order can overlap.
    boxes = sorted(shard.box for shard in route.sources)
    held, size = sum(map(volume, boxes)), prod(route.shape)
    if any(overlap(first, second) for first, second in pairwise(boxes)):
        yield f"{route.weight}: the source's ranks shard it in different ways"
    elif held != size:
        yield f"{route.weight}: the source's ranks hold {held} of its {size} elements"
    elif (needed := sum(map(volume, {shard.box for shard in route.targets}))) < size:
        yield f"{route.weight}: the target's ranks hold {needed} of its {size} elements"

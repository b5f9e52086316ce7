"""Where the source's weights lie in tensors that go by Hugging Face names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pgcollection.sync.boxes import Shape, Span, length, share
from pgcollection.sync.family import Family, name_table, split_numbers, with_numbers
from pgcollection.sync.holding import Axis, Holding, Stored
from pgcollection.sync.layout import (
    EMBEDDING,
    OUTPUT,
    Band,
    Layout,
    Unplaced,
    View,
    Weight,
    could_be_padding,
    is_vocabulary,
)

_Held = list[list[Span]]  # for each dim, the spans that a rank holds


class Bundle(NamedTuple):
    """A whole tensor that a callable is given: its name, and the weights that it stacks."""

    name: str
    weights: tuple[str, ...]


def hugging_face_layout(
    holding: Holding, source: Mapping[str, Weight], family: Family, vocab_size: int | None
) -> Layout:
    """Place every tensor of one rank's transformers model or mapping, or say why not."""
    reader = _Reader(Layout(holding), source, family, vocab_size)
    reader.layout.add_each(reader.add_tensor)
    return reader.layout


def bundles(weights: Mapping[str, Weight], family: Family) -> tuple[list[Bundle], list[str]]:
    """The weights under their checkpoint names, and those that have none."""
    rows: dict[str, tuple[str, tuple[str, ...]]] = {}
    for name, parts in name_table(family).items():
        if name.count("*") == parts[0].count("*"):
            for part in parts:
                rows.setdefault(part, (name, parts))
    named, nameless = {}, []
    for weight in weights:
        pattern, numbers = split_numbers(weight)
        name, parts = rows.get(pattern, ("", ()))
        parts = tuple(with_numbers(part, numbers) for part in parts)
        if parts and all(part in weights for part in parts):
            named[with_numbers(name, numbers)] = parts
        else:
            nameless.append(weight)
    return [Bundle(*item) for item in named.items()], nameless


class _Reader:
    def __init__(
        self, layout: Layout, source: Mapping[str, Weight], family: Family, vocab_size: int | None
    ) -> None:
        self.layout = layout
        self.holding = layout.holding
        self.source = source
        self.table = name_table(family)
        self.vocab_size = vocab_size
        twins = {s.name: s.same_as for s in self.holding.tensors if s.same_as}
        self.twins = twins | {second: first for first, second in twins.items()}

    def add_tensor(self, index: int, stored: Stored) -> None:
        pattern, numbers = split_numbers(stored.name)
        if pattern not in self.table:
            raise Unplaced(
                "no known Hugging Face tensor has this name. Say which weight it holds, in "
                f"Family(names={{{pattern!r}: ...}}), or leave it out with skip="
            )
        parts = [with_numbers(part, numbers) for part in self.table[pattern]]
        if twin := self.twins.get(stored.name):
            if {*parts, *self.table.get(twin, ())} != {EMBEDDING, OUTPUT}:
                raise Unplaced(f"it shares its memory with {twin}")
            self.layout.tied = True
            if parts == [OUTPUT]:
                return  # written as the embedding
        if "*" in parts[0]:
            self._add_experts(index, stored, parts)
        else:
            weights = self._weights(parts, stored)
            self._add(View(index), weights, self._held(stored, weights, experts=None))

    def _add_experts(self, index: int, stored: Stored, parts: Sequence[str]) -> None:
        count = 0
        while with_numbers(parts[0], [count]) in self.source:
            count += 1
        first = self._weights([with_numbers(part, [0]) for part in parts], stored)
        experts, *held = self._held(stored, first, experts=count)
        for position, expert in enumerate(n for span in experts for n in range(*span)):
            weights = self._weights([with_numbers(part, [expert]) for part in parts], stored)
            self._add(View(index, position), weights, held)

    def _add(self, view: View, weights: dict[str, Weight], held: _Held) -> None:
        for name in weights:
            if name in self.layout.weights:
                raise Unplaced(f"{self.layout.name_of(name)} holds {name} too")
        self.layout.weights.update(weights)
        self.layout.add(view, [Band(name, 0, w.shape[0]) for name, w in weights.items()], held)

    def _weights(self, names: Sequence[str], stored: Stored) -> dict[str, Weight]:
        """The source's weights, with this tensor's dtype and its padding."""
        weights = {}
        for name in names:
            if name not in self.source:
                raise Unplaced(f"only the target has it: the source has no {name}")
            weight = self.source[name]._replace(dtype=stored.dtype)
            if is_vocabulary(name, weight):
                rows = self._vocabulary_rows(stored, weight.shape[0])
                weight = weight._replace(shape=(rows, *weight.shape[1:]))
            weights[name] = weight
        return weights

    def _vocabulary_rows(self, stored: Stored, source_rows: int) -> int:
        """Engines differ in whether they shard the embedding, and in how they pad it."""
        rows, size = (stored.global_shape or stored.shape)[0], self.holding.tp.size
        if stored.global_shape or size == 1:
            return rows
        real = self.vocab_size or source_rows
        if real in (rows, rows * size):
            return real
        fits = [
            n
            for n in (rows, rows * size)
            if n >= (self.vocab_size or 0) and could_be_padding(n, real, size)
        ]
        if len(fits) == 2:
            raise Unplaced(
                f"its {rows} rows may be a whole vocabulary of about {real}, or one of {size} "
                "padded shards. Pass vocab_size=, and a tensor with that many rows in all"
            )
        return fits[0] if fits else rows * size

    def _held(self, stored: Stored, weights: dict[str, Weight], experts: int | None) -> _Held:
        """The one reading of the tensor that its shape bears out."""
        parts = list(weights.values())
        full = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        full = full if experts is None else (experts, *full)
        if stored.global_shape:
            readings = [_dtensor_share(stored, full)]
        else:
            is_expert = ".experts." in next(iter(weights))
            axis = self.holding.expt_tp if is_expert else self.holding.tp
            readings = list(_matrix_shares(parts, axis))
            if experts is not None:
                stacks = [share([(0, experts)], *self.holding.ep), [(0, experts)]]
                readings = [[stack, *matrix] for stack in stacks for matrix in readings]
        by_shape = {tuple(map(length, held)): held for held in readings}
        if stored.shape not in by_shape:
            raise Unplaced(
                f"its shape is {list(stored.shape)}; of the source's {list(full)}, this rank's "
                f"groups would give it {' or '.join(str(list(shape)) for shape in by_shape)}"
            )
        return by_shape[stored.shape]


def _matrix_shares(parts: Sequence[Weight], axis: Axis) -> Iterator[_Held]:
    """A rank's share of each of the stacked parts, if they divide; then the whole of them."""
    shape, dim = parts[0].shape, parts[0].dim
    everything = [[(0, sum(part.shape[0] for part in parts))], *([(0, n)] for n in shape[1:])]
    if dim == 0 and all(_divides(part, axis) for part in parts):
        rows, top = [], 0
        for part in parts:
            rows += share([(top, top + part.shape[0])], *_row_axis(part, axis))
            top += part.shape[0]
        yield [rows, *everything[1:]]
    elif dim == 1 and shape[1] % axis.size == 0:
        yield [everything[0], share(everything[1], *axis), *everything[2:]]
    yield everything


def _row_axis(part: Weight, axis: Axis) -> Axis:
    """With fewer KV heads than ranks, a rank holds the whole head that its query heads use."""
    if part.kv_heads and axis.size % part.kv_heads == 0:
        return Axis(axis.rank * part.kv_heads // axis.size, part.kv_heads)
    return axis


def _divides(part: Weight, axis: Axis) -> bool:
    return (part.kv_heads or part.shape[0]) % _row_axis(part, axis).size == 0


def _dtensor_share(stored: Stored, full: Shape) -> _Held:
    """A DTensor says itself what it holds."""
    if stored.global_shape != full:
        raise Unplaced(f"its shape is {list(stored.global_shape or ())}, the source's {list(full)}")
    held = [[(0, size)] for size in full]
    for dim, axis, stride in stored.splits:
        if length(held[dim]) % stride:
            raise Unplaced(f"its dim {dim} is not {stride} equal blocks")
        held[dim] = share(held[dim], *axis, stride)
    return held

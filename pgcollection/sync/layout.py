"""The terms in which both sides' tensors are described.

A *weight* is an unsharded, unfused tensor of the model: one layer's K projection, or one expert's
up projection. It goes by its Megatron name, with global numbers and a suffix for a fused part:
``decoder.layers.3.self_attention.linear_qkv.weight:k``. A *piece* is a box of a weight together
with the place in a local tensor where it lies. A rank's *layout* is all of its pieces.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, product
from typing import NamedTuple

from pgcollection.sync.boxes import Box, Shape, Span, overlap
from pgcollection.sync.holding import DType, Holding, Stored

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

# Megatron pads a vocabulary to a multiple of 128 × TP. A wider gap is another vocabulary.
_PADDING_PER_RANK = 128


class Unplaced(Exception):
    """Why one tensor cannot be placed."""


class Weight(NamedTuple):
    shape: Shape
    dtype: DType
    dim: int | None = None  # the dim that tensor parallelism cuts
    kv_heads: int | None = None  # of K and V, whose heads are repeated rather than cut


class View(NamedTuple):
    """A local tensor, or one expert's matrix in it: ``tensor.view(reshape)[expert].T``."""

    tensor: int  # its position in the holding
    expert: int | None = None
    reshape: Shape | None = None
    transposed: bool = False


class Piece(NamedTuple):
    weight: str
    box: Box
    view: View
    origin: Shape  # where the box begins in the view

    def locate(self, box: Box) -> tuple[slice, ...]:
        """Where a box inside this piece lies in the view."""
        return tuple(
            slice(at + start - first, at + stop - first)
            for at, (first, _), (start, stop) in zip(self.origin, self.box, box, strict=True)
        )

    def within(self, box: Box) -> "Piece | None":
        """The part of this piece that lies in a box."""
        shared = overlap(self.box, box)
        if shared is None:
            return None
        return self._replace(box=shared, origin=tuple(s.start for s in self.locate(shared)))


class Band(NamedTuple):
    """Some rows of a weight. A fused tensor is a stack of bands."""

    weight: str
    start: int
    stop: int


@dataclass
class Layout:
    holding: Holding
    tied: bool = False  # the output layer is the embedding
    weights: dict[str, Weight] = field(default_factory=dict)  # as this side sees them
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    padding: list[Piece] = field(default_factory=list)  # rows past the vocabulary
    problems: list[str] = field(default_factory=list)

    def add_each(self, add_tensor: Callable[[int, Stored], None]) -> None:
        """Call ``add_tensor`` on every tensor, and note those that it cannot place."""
        for index, stored in enumerate(self.holding.tensors):
            try:
                if stored.obstacle:
                    raise Unplaced(stored.obstacle)
                add_tensor(index, stored)
            except Unplaced as reason:
                self.problems.append(f"{stored.name}: {reason}")

    def add(self, view: View, bands: Sequence[Band], held: Sequence[Sequence[Span]]) -> None:
        """Add a view that holds, in each dim, the spans ``held`` of the stacked ``bands``."""
        others = [list(_with_positions(spans)) for spans in held[1:]]
        for weight, rows, row in _held_rows(bands, held[0]):
            for rest in product(*others):
                box = (rows, *(span for span, _ in rest))
                origin = (row, *(position for _, position in rest))
                self.pieces.setdefault(weight, []).append(Piece(weight, box, view, origin))

    def name_of(self, weight: str) -> str:
        """The name that the user knows the weight by."""
        pieces = self.pieces.get(weight)
        return self.holding.tensors[pieces[0].view.tensor].name if pieces else weight


def tensor_of(weight: str) -> str:
    """The Megatron tensor that a weight is a part of."""
    return weight.partition(":")[0]


def is_vocabulary(name: str, weight: Weight) -> bool:
    """Whether its rows may be padded. A family can declare the output layer a value head."""
    return name in (EMBEDDING, OUTPUT) and weight.dim == 0


def could_be_padding(rows: int, other_rows: int, tp_size: int) -> bool:
    # A model keeps the padding of the grid that it was first trained on, often TP8.
    return abs(rows - other_rows) < _PADDING_PER_RANK * max(tp_size, 8)


def _with_positions(spans: Sequence[Span]) -> Iterator[tuple[Span, int]]:
    positions = accumulate((stop - start for start, stop in spans), initial=0)
    return zip(spans, positions, strict=False)


def _held_rows(bands: Sequence[Band], held: Sequence[Span]) -> Iterator[tuple[str, Span, int]]:
    """Each run of held rows that lies in one band: its weight, its rows there, its local row."""
    for (start, stop), position in _with_positions(held):
        top = 0
        for weight, first, last in bands:
            low, high = max(start, top), min(stop, top + last - first)
            if low < high:
                yield weight, (first + low - top, first + high - top), position + low - start
            top += last - first

"""The terms in which the tensors of both the source and the target are described.

A *weight* is an unsharded, unfused tensor of the model: one layer's K projection, or one expert's
up projection. It goes by its Megatron name, with global numbers and a suffix for a fused part:
``decoder.layers.3.self_attention.linear_qkv.weight:k``. A *piece* is a box of a weight together
with the place in a local tensor where it lies. A rank's *layout* is all of its pieces.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from pgcollection.sync.layout.boxes import Box, Held, Shape, Span, overlap, runs
from pgcollection.sync.layout.inventory import DType, Inventory, TensorInfo

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
SAY_HOW = (
    'Say how it is sharded in Family(layouts=...), as "column", "row" or "replicated", or over '
    "other groups than tp in its module's sharded_state_dict(). Or leave it out with skip="
)


class PlacementError(Exception):
    """Why one tensor cannot be placed."""


class Roles(NamedTuple):
    """What messages call the Megatron model, and what it is matched with."""

    source: str = "source"
    target: str = "target"


class Weight(NamedTuple):
    shape: Shape
    dtype: DType
    heads: int = 0  # of the parts of attention's fused projections
    padded: bool = False  # its rows are a vocabulary
    presumed: bool = False  # it may be sharded further than Megatron knows

    @property
    def advice(self) -> str:
        """What to add to a message about its shape."""
        return f". Nothing marks it as sharded. {SAY_HOW}" if self.presumed else ""


class TensorView(NamedTuple):
    """A tensor, or a matrix in it: ``tensor.view(reshape)[expert].T[first_row::row_step]``."""

    tensor: int  # its position in the inventory
    expert: int | None = None
    reshape: Shape | None = None
    transposed: bool = False
    first_row: int = 0
    row_step: int = 1


class Piece(NamedTuple):
    weight: str
    box: Box
    view: TensorView
    origin: Shape  # where the box begins in the view

    def within(self, box: Box) -> "Piece | None":
        """The part of this piece that lies in a box."""
        shared = overlap(self.box, box)
        if shared is None:
            return None
        dims = zip(self.origin, self.box, shared, strict=True)
        origin = tuple(at + start - first for at, (first, _), (start, _) in dims)
        return self._replace(box=shared, origin=origin)


class RowRange(NamedTuple):
    """Some rows of a weight. A fused tensor is a stack of these."""

    weight: str
    start: int
    stop: int


class Contents(NamedTuple):
    """What a tensor with a Hugging Face name holds."""

    matrices: Sequence[Sequence[RowRange]]  # its one matrix, or each expert's
    stacked: bool = False  # a first dim counts the matrices
    transposed: bool = False
    interleaved: bool = False  # the weights of a matrix alternate row by row
    columns: tuple[Span, ...] = ()  # the weights' columns, if they are not in their places
    plus_one: bool = False

    @property
    def weights(self) -> list[str]:
        return list(dict.fromkeys(rows.weight for matrix in self.matrices for rows in matrix))


@dataclass
class Layout:
    inventory: Inventory
    tied: bool = False  # the output layer is the embedding
    weights: dict[str, Weight] = field(default_factory=dict)  # as this rank sees them
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    padding: list[Piece] = field(default_factory=list)  # rows past the vocabulary
    #: The tensors that pass through a bucket: they are quantised, or handed to a callable.
    buffered: dict[int, TensorInfo] = field(default_factory=dict)
    converted: list[tuple[str, Contents]] = field(default_factory=list)  # with their names
    presumed: list[int] = field(default_factory=list)  # the tensors with such a weight
    problems: list[str] = field(default_factory=list)

    def add_each(self, add_tensor: Callable[[int, TensorInfo], None]) -> None:
        """Call ``add_tensor`` on every tensor, and note those that it cannot place."""
        for index, info in enumerate(self.inventory.tensors):
            try:
                if info.obstacle:
                    raise PlacementError(info.obstacle)
                add_tensor(index, info)
            except PlacementError as reason:
                self.problems.append(f"{info.name}: {reason}")

    def add(
        self, view: TensorView, stack: Sequence[RowRange], held: Held, prefix: str = ""
    ) -> None:
        """Add a view that holds, in each dim, the spans ``held`` of a stack of rows."""
        for position, box, origin in held_boxes(tuple([rows[1:] for rows in stack]), held):
            weight = prefix + stack[position].weight
            self.pieces.setdefault(weight, []).append(Piece(weight, box, view, origin))

    def name_of(self, weight: str) -> str:
        """The name that the user knows the weight by."""
        pieces = self.pieces.get(weight)
        return self.inventory.tensors[pieces[0].view.tensor].name if pieces else weight

    def bucket(self, weights: Iterable[str]) -> dict[int, TensorInfo]:
        """The buffered tensors that hold these weights, in the order of the inventory."""
        if not self.buffered:
            return {}
        holders = {piece.view.tensor for name in weights for piece in self.pieces.get(name, ())}
        return {index: self.buffered[index] for index in sorted(holders) if index in self.buffered}


def tensor_of(weight: str) -> str:
    """The Megatron tensor that a weight is a part of."""
    return weight.partition(":")[0]


@lru_cache(maxsize=1024)  # every layer and every expert asks the same few questions
def held_boxes(stack: tuple[Span, ...], held: Held) -> list[tuple[int, Box, Shape]]:
    """Each box that is held: the position of its range in the stack, the box, and its origin."""
    dims = [runs(stack, held[0]), *(runs([(0, sys.maxsize)], spans) for spans in held[1:])]
    boxes = []
    for run_in_each_dim in product(*dims):
        positions, box, origin = zip(*run_in_each_dim, strict=True)
        boxes.append((positions[0], box, origin))
    return boxes

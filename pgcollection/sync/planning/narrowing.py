"""Send an engine's worker only those boxes of a checkpoint's tensors that its loader reads.

The loader is still given tensors of the whole shape. What it does not read is left unwritten.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pgcollection.sync.errors import LayoutError, listing
from pgcollection.sync.layout.boxes import Box, Shape, overlap
from pgcollection.sync.layout.inventory import Ranks
from pgcollection.sync.layout.pieces import OUTPUT, Layout, Piece
from pgcollection.sync.planning.routes import Routing, Shard


class Need(NamedTuple):
    """What a worker reads of one of the checkpoint's tensors."""

    tensor: int  # its position in the checkpoint's layout
    boxes: tuple[Box, ...]
    scale_shape: Shape | None  # if the worker takes it quantised
    whole_because: str | None = None  # why its shard is not known

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Need":
        tensor, boxes, scale_shape, reason = fields
        boxes = tuple(tuple(map(tuple, box)) for box in boxes)
        return cls(tensor, boxes, scale_shape and tuple(scale_shape), reason)


def narrow(
    routing: Routing, workers: Sequence[tuple[Sequence[Need], Ranks]]
) -> tuple[Routing, dict[str, str]]:
    """The routing to what the workers need, and why some tensors go whole. All targets are such."""
    checkpoint = routing.checkpoint
    assert checkpoint is not None
    readers: dict[int, dict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
    whole_reasons = {}
    for needs, ranks in workers:
        for need in needs:
            if need.whole_because:
                whole_reasons[checkpoint.buffered[need.tensor].name] = need.whole_because
            for box in need.boxes:
                readers[need.tensor][box] += ranks
    routes = {}
    for name, route in routing.routes.items():
        holders: dict[Box, set[int]] = defaultdict(set)
        for piece in checkpoint.pieces.get(name, ()):
            for box, own in readers[piece.view.tensor].items():
                if part := _part_within(piece, box):
                    holders[part].update(own)
        dtype = checkpoint.weights.get(name, route).dtype
        shards = [Shard(box, dtype, tuple(sorted(own))) for box, own in holders.items()]
        routes[name] = route._replace(targets=shards)
    # An engine may rightly have no use for a tied output layer, or for multi-token prediction.
    wanted = [name for name in routes if name != OUTPUT and "mtp." not in name]
    if unread := [name for name in wanted if not routes[name].targets]:
        headline = "No worker's loader reads these. Check their names, or leave them out by skip=:"
        raise LayoutError(listing(headline, map(checkpoint.name_of, unread)))
    return replace(routing, routes=routes), whole_reasons


def own_layout(checkpoint: Layout, needs: Iterable[Need]) -> Layout:
    """A worker's buckets have only the tensors that it reads."""
    buffered = {}
    for need in needs:
        info = checkpoint.buffered[need.tensor]
        buffered[need.tensor] = info._replace(scale_shape=need.scale_shape)
    pieces = {}
    for name, own in checkpoint.pieces.items():
        pieces[name] = [piece for piece in own if piece.view.tensor in buffered]
    return replace(checkpoint, pieces=pieces, buffered=buffered, padding=[])


def _part_within(piece: Piece, box: Box) -> Box | None:
    """The part of a piece that lies in this box of its tensor, which no checkpoint reshapes."""
    view, spans = piece.view, list(box)
    if view.expert is not None and view.expert not in range(*spans.pop(0)):
        return None
    if view.transposed:
        spans.reverse()
    # Row n of the view is row first_row + n * row_step of the matrix, so these round up.
    first, last = (-((view.first_row - row) // view.row_step) for row in spans[0])
    if first == last:
        return None
    spans[0] = first, last
    for dim, (start, stop) in enumerate(spans):
        shift = piece.box[dim][0] - piece.origin[dim]
        spans[dim] = start + shift, stop + shift
    return overlap(piece.box, tuple(spans))

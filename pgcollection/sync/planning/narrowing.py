"""Send an engine's worker only those boxes of a checkpoint's tensors that its loader reads.

The loader is still given tensors of the whole shape. What it does not read is left unwritten.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pgcollection.sync.errors import LayoutError, listing
from pgcollection.sync.layout.boxes import Box, Shape
from pgcollection.sync.layout.inventory import Ranks
from pgcollection.sync.layout.pieces import OUTPUT, Layout, Piece
from pgcollection.sync.layout.regions import Geometry, contiguous_strides, region_of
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


def narrow(routing: Routing, workers: Sequence[tuple[Sequence[Need], Ranks]]) -> Routing:
    """The routing, in which these ranks' shards are what they need in place of whole weights."""
    checkpoint = routing.checkpoint
    assert checkpoint is not None
    readers: dict[int, dict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
    for needs, ranks in workers:
        for need in needs:
            for box in need.boxes:
                readers[need.tensor][box] += ranks
    narrowed = {rank for _, ranks in workers for rank in ranks}
    others = {}  # for each set of ranks, those that keep what they had
    routes = {}
    for name, route in routing.routes.items():
        shards = []
        for shard in route.targets:
            if shard.ranks not in others:
                others[shard.ranks] = tuple(rank for rank in shard.ranks if rank not in narrowed)
            if others[shard.ranks]:
                shards.append(shard._replace(ranks=others[shard.ranks]))
        routes[name] = route._replace(targets=shards + _shards(checkpoint, name, readers))
    # An engine may rightly have no use for a tied output layer, or for multi-token prediction.
    unread = [name for name in checkpoint.pieces if name in routes and not routes[name].targets]
    if unread := [name for name in unread if name != OUTPUT and "mtp." not in name]:
        headline = (
            "No worker's loader reads these. Check their names, or leave them out with skip=:"
        )
        raise LayoutError(listing(headline, map(checkpoint.name_of, unread)))
    return replace(routing, routes=routes)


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


def unravel(offset: int, shape: Shape) -> list[int]:
    """The index of the element at this offset of a contiguous tensor."""
    index = []
    for stride in contiguous_strides(shape):
        position, offset = divmod(offset, stride)
        index.append(position)
    return index


def _shards(
    checkpoint: Layout, weight: str, readers: Mapping[int, Mapping[Box, list[int]]]
) -> list[Shard]:
    holders: dict[Box, set[int]] = defaultdict(set)
    for piece in checkpoint.pieces.get(weight, ()):
        shape = checkpoint.buffered[piece.view.tensor].shape
        for box, ranks in readers.get(piece.view.tensor, {}).items():
            if part := _part_within(piece, shape, box):
                holders[part].update(ranks)
    return [
        Shard(box, checkpoint.weights[weight].dtype, tuple(sorted(ranks)))
        for box, ranks in holders.items()
    ]


def _part_within(piece: Piece, shape: Shape, box: Box) -> Box | None:
    """The part of a piece that lies in this box of its tensor; all of it, if that is no box."""
    region = region_of(piece, Geometry(shape, contiguous_strides(shape), None))
    corner, part = unravel(region.offset, shape), list(piece.box)
    unmoved = set(range(len(shape)))
    for dim, (size, stride) in enumerate(zip(region.shape, region.strides, strict=True)):
        if size == 1:
            continue
        steps = unravel(stride, shape)
        axis = steps.index(step := max(steps))
        if (
            sum(steps) != step
            or axis not in unmoved
            or corner[axis] + (size - 1) * step >= shape[axis]
        ):
            return piece.box
        unmoved.remove(axis)
        # Element n of this dim lies at corner + n * step along that axis of the tensor.
        first, last = (min(max(-((corner[axis] - end) // step), 0), size) for end in box[axis])
        if first == last:
            return None
        part[dim] = (piece.box[dim][0] + first, piece.box[dim][0] + last)
    if all(box[axis][0] <= corner[axis] < box[axis][1] for axis in unmoved):
        return tuple(part)
    return None

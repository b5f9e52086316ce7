"""Say a route in NCCL M2N's terms: even shards over disjoint meshes of consecutive ranks."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from pgcollection.sync.layout.boxes import Box, Shape, hull, shape_of, volume, whole
from pgcollection.sync.layout.inventory import DType
from pgcollection.sync.planning.routes import Route, Shard

_MOST_DIMS, _MOST_SOURCE_RANKS, _MOST_TARGET_RANKS = 3, 16, 64
_DTYPES = {
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("int64", "int32", "int8", "uint64", "uint32", "uint8"),
}


class BeyondM2N(Exception):
    """Why M2N cannot carry a weight."""


class RankMesh(NamedTuple):
    """Consecutive ranks in row-major order, and for each mesh axis the tensor dim that it cuts."""

    start: int
    dims: tuple[int, ...]
    placements: tuple[int | None, ...]
    tiles: tuple[Box, ...]  # what each of its ranks holds

    @property
    def local_shape(self) -> Shape:
        return shape_of(self.tiles[0])

    def tile(self, rank: int) -> Box | None:
        return self.tiles[rank - self.start] if 0 <= rank - self.start < len(self.tiles) else None


class Reshard(NamedTuple):
    """One call of the binding."""

    weight: str
    dtype: DType
    source: RankMesh
    target: RankMesh

    @property
    def tile_bytes(self) -> int:
        """The most that one rank handles."""
        elements = max(prod(self.source.local_shape), prod(self.target.local_shape))
        return elements * self.dtype.itemsize

    @property
    def bytes_moved(self) -> int:
        return sum(map(volume, self.target.tiles)) * self.dtype.itemsize


def reshards(route: Route, turn: int, budget: int) -> list[Reshard]:
    """The calls that fill a weight's targets; successive turns take different source replicas."""
    dtype = route.wire_dtype
    if dtype.name not in _DTYPES:
        raise BeyondM2N(f"M2N does not carry {dtype.name}")
    if len(route.shape) > _MOST_DIMS:
        raise BeyondM2N(f"M2N carries tensors of at most {_MOST_DIMS} dims")
    have, need = _boxes_by_rank(route.sources), _boxes_by_rank(route.targets)
    if have.keys() & need.keys():
        raise BeyondM2N("M2N needs the source and the target on different ranks")
    sources, targets = list(filter(None, _meshes(have, route.shape))), _meshes(need, route.shape)
    calls = []
    for n, target in enumerate(targets, turn):
        if not sources or not target:
            role = "target" if sources else "source"
            raise BeyondM2N(f"M2N needs equal shards on consecutive ranks, unlike the {role}'s")
        source = sources[n % len(sources)]
        if len(source.tiles) > _MOST_SOURCE_RANKS or len(target.tiles) > _MOST_TARGET_RANKS:
            raise BeyondM2N(
                f"M2N takes at most {_MOST_SOURCE_RANKS} source and {_MOST_TARGET_RANKS} target "
                f"ranks in a call, not {len(source.tiles)} and {len(target.tiles)}"
            )
        calls.append(Reshard(route.weight, dtype, source, target))
    if any(call.tile_bytes > budget for call in calls):
        raise BeyondM2N("M2N moves whole shards, and this tensor's do not fit bucket_bytes")
    return calls


def _boxes_by_rank(shards: Sequence[Shard]) -> dict[int, list[Box]]:
    boxes = defaultdict(list)
    for shard in shards:
        for rank in shard.ranks:
            boxes[rank].append(shard.box)
    return boxes


def _meshes(boxes: dict[int, list[Box]], shape: Shape) -> list[RankMesh | None]:
    """A mesh for each run of consecutive ranks."""
    runs: dict[int, list[Box | None]] = {}  # by their first ranks
    for rank in sorted(boxes):
        if rank - 1 not in boxes:
            tiles = runs[rank] = []
        tile = hull(boxes[rank])
        has_gap = volume(tile) != sum(map(volume, boxes[rank]))
        tiles.append(None if has_gap else tile)
    return [_mesh(start, tiles, shape) for start, tiles in runs.items()]


def _mesh(start: int, tiles: list[Box | None], shape: Shape) -> RankMesh | None:
    full = whole(shape)
    if all(tile == full for tile in tiles):
        return RankMesh(start, (len(tiles),), (None,), (full,) * len(tiles))
    count = len(set(tiles))
    copies = len(tiles) // count
    for dim, size in enumerate(shape):
        if size % count:
            continue
        step = size // count
        even = [(*full[:dim], (n * step, (n + 1) * step), *full[dim + 1 :]) for n in range(count)]
        if tiles == (in_turn := even * copies):
            return RankMesh(start, (copies, count), (None, dim), tuple(in_turn))
        if tiles == (repeated := [box for box in even for _ in range(copies)]):
            return RankMesh(start, (count, copies), (dim, None), tuple(repeated))
    return None

"""Arithmetic on ranges of a tensor. A span is ``(start, stop)``; a box has one span per dim."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

Span = tuple[int, int]
Box = tuple[Span, ...]
Shape = tuple[int, ...]
#: For each dim of a whole tensor, the spans that a rank holds, in the order in which they lie.
Held = tuple[tuple[Span, ...], ...]


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def all_of(shape: Shape) -> Held:
    return tuple(((0, size),) for size in shape)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    elements = 1
    for start, stop in box:
        elements *= stop - start
    return elements


def overlap(first: Box, second: Box) -> Box | None:
    """The elements that both boxes hold, or None if there are none."""
    shared = []
    for (a, b), (c, d) in zip(first, second, strict=True):
        if a >= d or c >= b:
            return None
        shared.append((max(a, c), min(b, d)))
    return tuple(shared)


def hull(boxes: Sequence[Box]) -> Box:
    """The smallest box that holds them all."""
    dims = zip(*boxes, strict=True)
    return tuple((min(spans)[0], max(stop for _, stop in spans)) for spans in dims)


def cut(box: Box, most: int) -> Iterator[Box]:
    """Boxes of at most ``most`` elements that tile ``box``, in whole rows where a row fits."""
    if volume(box) <= most:
        yield box
        return
    (start, stop), rest = box[0], box[1:]
    rows = most // volume(rest)
    for row in range(start, stop, rows or 1):
        if rows:
            yield ((row, min(row + rows, stop)), *rest)
        else:
            yield from (((row, row + 1), *part) for part in cut(rest, most))


def length(spans: Sequence[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def share(spans: Sequence[Span], rank: int, size: int, stride: int = 1) -> tuple[Span, ...]:
    """One rank's share of the indices that ``spans`` list, cut as ``torch.chunk`` cuts.

    With a stride, the indices are that many equal blocks and the rank gets a share of each:

    >>> share([(0, 8)], rank=1, size=2, stride=2)
    ((2, 4), (6, 8))
    """
    block = length(spans) // stride
    step = -(-block // size)
    start, stop = min(rank * step, block), min((rank + 1) * step, block)
    return select(spans, [(n * block + start, n * block + stop) for n in range(stride)])


def select(spans: Sequence[Span], positions: Sequence[Span]) -> tuple[Span, ...]:
    """The indices at these positions of the spans laid end to end."""
    return tuple(span for _, span, _ in runs(spans, positions))


def runs(spans: Sequence[Span], positions: Sequence[Span]) -> Iterator[tuple[int, Span, int]]:
    """Each run that `select` takes from one span: its number, the run, and its place in the result.

    >>> list(runs([(10, 14), (20, 24)], positions=[(3, 6)]))
    [(0, (13, 14), 0), (1, (20, 22), 1)]
    """
    tops, place = list(accumulate((stop - start for start, stop in spans), initial=0)), 0
    for start, stop in positions:
        for number in range(bisect_right(tops, start) - 1, bisect_left(tops, stop)):
            low, high = max(start, tops[number]), min(stop, tops[number + 1])
            if low < high:
                shift = spans[number][0] - tops[number]
                yield number, (low + shift, high + shift), place
                place += high - low

"""The embedding and the output layer: tied or not, and padded differently on each grid."""

from math import gcd, lcm

from pgcollection.sync.errors import LayoutError
from pgcollection.sync.layout.boxes import whole
from pgcollection.sync.layout.pieces import EMBEDDING, OUTPUT, Layout, Roles


def tie(source: Layout) -> None:
    """Let whichever of the two this rank holds stand for both."""
    embedding, output = source.weights.get(EMBEDDING), source.weights.get(OUTPUT)
    if embedding and output and embedding.shape == output.shape:
        # With multi-token prediction the last stage has both, and never reads or trains this one.
        del source.weights[OUTPUT]
    for held, other in ((EMBEDDING, OUTPUT), (OUTPUT, EMBEDDING)):
        if held in source.weights and other not in source.weights:
            source.weights[other] = source.weights[held]
            source.pieces[other] = [piece._replace(weight=other) for piece in source.pieces[held]]


def real_rows(
    name: str, holders: list[Layout], vocab_size: int | None, config_size: int | None, roles: Roles
) -> int:
    """How many rows are copied: as the user or a config says, else as many as all holders have.

    The first holder is one of the source's.
    """
    source_rows = holders[0].weights[name].shape[0]
    rows, unpadded, tp_sizes, advice = set(), [], [], ""
    for layout in holders:
        rows.add(own := layout.weights[name].shape[0])
        advice = advice or layout.weights[name].advice
        tp_sizes.append(layout.inventory.tp.size)
        if layout.inventory.kind == "hugging_face" and layout.inventory.tp.size == 1:
            unpadded.append(own)
    # Where a tensor may be a shard, fewer rows need not mean less padding.
    real = vocab_size or config_size or max(unpadded, default=max(rows) if advice else min(rows))
    # Padding rounds up to a divisor of 128 × TP, and may be that of an earlier grid, often TP8.
    are_padded = all(size - real < gcd(size, 128 * lcm(8, *tp_sizes)) for size in rows)
    if min(rows) < real or not (vocab_size or are_padded):
        target_rows = " or ".join(map(str, sorted(rows - {source_rows}) or [real]))
        raise LayoutError(
            f"{name} has {source_rows} rows in the {roles.source} and {target_rows} in the "
            f"{roles.target}, which are not both paddings of a vocabulary of {real}; nothing was "
            f"written. If both have one vocabulary, pass its unpadded size as vocab_size={advice}."
        )
    return real


def trim(layout: Layout, name: str, rows: int) -> None:
    """Keep the real rows of a weight, and set the others aside as padding."""
    weight = layout.weights[name]
    padded, *rest = weight.shape
    layout.weights[name] = weight._replace(shape=(rows, *rest))
    pieces, columns = layout.pieces.get(name, []), whole(tuple(rest))
    layout.pieces[name] = [kept for p in pieces if (kept := p.within(((0, rows), *columns)))]
    if padded > rows:
        layout.padding += [pad for p in pieces if (pad := p.within(((rows, padded), *columns)))]

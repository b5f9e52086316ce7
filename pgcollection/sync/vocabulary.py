"""The embedding and the output layer: tied or not, and padded differently on each grid."""

from collections.abc import Sequence

from pgcollection.sync.boxes import whole
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.layout import EMBEDDING, OUTPUT, Layout, could_be_padding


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
    name: str, source_rows: int, holders: Sequence[Layout], vocab_size: int | None
) -> int:
    """How many rows are copied: as the user or a config says, else as many as all sides have."""
    rows = {layout.weights[name].shape[0] for layout in holders}
    stated = {_stated_rows(layout, name) for layout in holders} - {0}
    real = vocab_size or max(stated, default=min(rows))
    tp_size = max(layout.holding.tp.size for layout in holders)
    if min(rows) < real or not (vocab_size or could_be_padding(max(rows), real, tp_size)):
        target_rows = " or ".join(map(str, sorted(rows - {source_rows}) or [source_rows]))
        raise LayoutError(
            f"{name} has {source_rows} rows in the source and {target_rows} in the target, which "
            f"are not both paddings of a vocabulary of {real}; nothing was written. If both sides "
            "do have one vocabulary, pass its unpadded size as vocab_size=."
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


def _stated_rows(layout: Layout, name: str) -> int:
    """The unpadded size, where a target gives it away; otherwise 0."""
    holding = layout.holding
    if holding.kind == "hugging_face" and holding.tp.size == 1:
        return holding.vocab_size or layout.weights[name].shape[0]
    return holding.vocab_size or 0

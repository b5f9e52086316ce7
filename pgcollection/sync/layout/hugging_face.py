"""Where the source's weights lie in tensors that go by Hugging Face names."""

from collections.abc import Iterator, Mapping, Sequence

from pgcollection.sync.layout.boxes import Held, Shape, Span, all_of, length, select, share
from pgcollection.sync.layout.inventory import GroupRank, Inventory, TensorInfo
from pgcollection.sync.layout.naming import Naming
from pgcollection.sync.layout.pieces import (
    EMBEDDING,
    OUTPUT,
    Contents,
    Layout,
    PlacementError,
    RowRange,
    TensorView,
    Weight,
)

_Weights = Mapping[str, Weight]


def hugging_face_layout(
    inventory: Inventory, source: _Weights, naming: Naming, vocab_size: int | None
) -> Layout:
    """Place every tensor of one rank's transformers model or mapping, or say why not."""
    layout = Layout(inventory)
    twins = {info.name: info.same_as for info in inventory.tensors if info.same_as}
    twins |= {second: first for first, second in twins.items()}

    def add_tensor(index: int, info: TensorInfo) -> None:
        contents = naming.contents(info.name, info.global_shape or info.shape)
        name = contents.matrices[0][0].weight
        if twin := twins.get(info.name):
            if {*contents.weights, *naming.weights_of(twin)} != {EMBEDDING, OUTPUT}:
                raise PlacementError(f"it shares its memory with {twin}")
            layout.tied = True
            if name == OUTPUT:
                return  # written as the embedding
        if info.scale_shape and name in (EMBEDDING, OUTPUT):
            raise PlacementError("a quantised embedding or output layer is not supported")
        if info.scale_shape or contents.plus_one:
            # Adding one in the source's dtype could round away what the target's would keep.
            dtype = source[name].dtype if info.scale_shape else info.dtype
            info = layout.buffered[index] = info._replace(dtype=dtype, plus_one=contents.plus_one)
        if contents.transposed:
            info = _transposed(info)
        if source[name].padded:
            rows = _vocabulary_rows(info, inventory.tp.size, vocab_size, source[name].shape[0])
            contents = contents._replace(matrices=[[RowRange(name, 0, rows)]])
        shape = naming.whole_shape(contents._replace(transposed=False))
        held = _held(info, shape, contents, inventory, source)
        view, stacks = TensorView(index, transposed=contents.transposed), contents.matrices
        if contents.stacked:
            stacks = [stacks[expert] for span in held[0] for expert in range(*span)]
        for position, stack in enumerate(stacks):
            if contents.stacked:
                view = TensorView(index, position, transposed=contents.transposed)
            # Only a converter can share a weight out among several tensors.
            _add_weights(layout, stack, source, info, may_repeat=info.name in naming.converted)
            _add_pieces(layout, view, stack, held[contents.stacked :], contents)

    layout.add_each(add_tensor)
    return layout


def _add_weights(
    layout: Layout, stack: Sequence[RowRange], source: _Weights, info: TensorInfo, may_repeat: bool
) -> None:
    """The source's weights, with this tensor's dtype and its padding."""
    for name, _, _ in stack:
        if name in layout.weights and not may_repeat:
            raise PlacementError(f"{layout.name_of(name)} holds {name} too")
    for name, _, stop in stack:
        weight = source[name]
        if weight.padded:
            weight = weight._replace(shape=(stop, *weight.shape[1:]))
        if weight.dtype != info.dtype:
            weight = weight._replace(dtype=info.dtype)
        layout.weights[name] = weight


def _add_pieces(
    layout: Layout, view: TensorView, stack: Sequence[RowRange], held: Held, contents: Contents
) -> None:
    if contents.columns:
        held = held[0], select(contents.columns, held[1])
    if not contents.interleaved:
        layout.add(view, stack, held)
        return
    step = len(stack)
    if any(start % step or stop % step for start, stop in held[0]):
        raise PlacementError(f"its shard does not hold whole turns of {step} interleaved rows")
    own = tuple((start // step, stop // step) for start, stop in held[0])
    for position, rows in enumerate(stack):
        layout.add(view._replace(first_row=position, row_step=step), [rows], (own, *held[1:]))


def _vocabulary_rows(info: TensorInfo, size: int, vocab_size: int | None, source_rows: int) -> int:
    """Engines differ in whether they shard the embedding over ``size`` ranks, and how they pad."""
    rows, real = (info.global_shape or info.shape)[0], vocab_size or source_rows
    if info.global_shape or size == 1 or real == rows:
        return rows
    # Megatron pads to a multiple of 128 × TP, and a model keeps the padding of its first grid.
    is_whole, is_shard = (
        total >= (vocab_size or 0) and abs(total - real) < 128 * max(size, 8)
        for total in (rows, rows * size)
    )
    if is_whole and is_shard and real != rows * size:
        raise PlacementError(
            f"its {rows} rows may be a whole vocabulary of about {real}, or one of {size} "
            "padded shards. Pass vocab_size=, and a tensor with that many rows in all"
        )
    return rows if is_whole and not is_shard else rows * size


def _held(
    info: TensorInfo, full: Shape, contents: Contents, inventory: Inventory, source: _Weights
) -> Held:
    """What the tensor says that it holds, or else the one reading that its shape bears out."""
    if (info.global_shape or info.shape) == full:
        return info.held or all_of(full)
    name = contents.matrices[0][0].weight
    if info.global_shape:
        raise PlacementError(
            f"its shape is {list(info.global_shape)}, the source's {list(full)}"
            f"{source[name].advice}"
        )
    is_expert = ".experts." in name
    place = inventory.expt_tp if is_expert else inventory.tp
    readings = list(_shares(contents, full[contents.stacked :], place, source))
    if contents.stacked:
        stacks = share([(0, full[0])], *inventory.ep), ((0, full[0]),)
        readings = [(stack, *matrix) for stack in stacks for matrix in readings]
    by_shape = {tuple(map(length, held)): held for held in readings}
    if info.shape not in by_shape:
        shapes = " or ".join(str(list(shape)) for shape in by_shape)
        turned = ", once transposed," if contents.transposed else ""
        raise PlacementError(
            f"its shape{turned} is {list(info.shape)}; of Megatron's {list(full)}, this rank's "
            f"groups would give it {shapes}{source[name].advice}"
        )
    return by_shape[info.shape]


def _shares(contents: Contents, shape: Shape, place: GroupRank, source: _Weights) -> Iterator[Held]:
    """A rank's share of a matrix's rows, or of its columns, where they divide; then all of them."""
    everything = all_of(shape)
    sections = [("", (0, shape[0]))] if contents.interleaved else _sections(contents.matrices[0])
    rows: tuple[Span, ...] = ()
    for weight, span in sections:
        rank, size = place
        kv_heads = source[weight].heads if weight.endswith((":k", ":v")) else 0
        if kv_heads and size % kv_heads == 0:  # a rank holds the whole head that its queries use
            rank, size = rank * kv_heads // size, kv_heads
        if (kv_heads or length([span])) % size:
            break
        rows += share([span], rank, size)
    else:
        yield rows, *everything[1:]
    if len(shape) == 2 and shape[1] % place.size == 0:
        yield everything[0], share(everything[1], *place)
    yield everything


def _sections(stack: Sequence[RowRange]) -> Iterator[tuple[str, Span]]:
    """The rows that engines shard as one: each weight's, or those of weights that take turns."""
    last_position = {rows.weight: position for position, rows in enumerate(stack)}
    top = bottom = end = 0
    for position, (weight, start, stop) in enumerate(stack):
        bottom += stop - start
        end = max(end, last_position[weight])
        if position == end:
            yield weight, (top, bottom)
            top = bottom


def _transposed(info: TensorInfo) -> TensorInfo:
    """The tensor as it would be with its last two dims swapped."""
    if len(info.shape) < 2:
        raise PlacementError(f"its shape {list(info.shape)} cannot be transposed")
    shape, whole, held = info.shape, info.global_shape, info.held
    return info._replace(
        shape=(*shape[:-2], shape[-1], shape[-2]),
        global_shape=whole and (*whole[:-2], whole[-1], whole[-2]),
        held=held and (*held[:-2], held[-1], held[-2]),
    )

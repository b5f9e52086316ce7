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
    could_be_padding,
    part_of,
)


def hugging_face_layout(
    inventory: Inventory, source: Mapping[str, Weight], naming: Naming, vocab_size: int | None
) -> Layout:
    """Place every tensor of one rank's transformers model or mapping, or say why not."""
    reader = _HuggingFaceReader(Layout(inventory), source, naming, vocab_size)
    reader.layout.add_each(reader.add_tensor)
    return reader.layout


class _HuggingFaceReader:
    def __init__(
        self, layout: Layout, source: Mapping[str, Weight], naming: Naming, vocab_size: int | None
    ) -> None:
        self.layout = layout
        self.inventory = layout.inventory
        self.source = source
        self.naming = naming
        self.vocab_size = vocab_size
        twins = {info.name: info.same_as for info in self.inventory.tensors if info.same_as}
        self.twins = twins | {second: first for first, second in twins.items()}

    def add_tensor(self, index: int, info: TensorInfo) -> None:
        contents = self.naming.contents(info.name, info.global_shape or info.shape)
        name = contents.matrices[0][0].weight
        if twin := self.twins.get(info.name):
            if {*contents.weights, *self.naming.weights_of(twin)} != {EMBEDDING, OUTPUT}:
                raise PlacementError(f"it shares its memory with {twin}")
            self.layout.tied = True
            if name == OUTPUT:
                return  # written as the embedding
        if info.scale_shape and name in (EMBEDDING, OUTPUT):
            raise PlacementError("a quantised embedding or output layer is not supported")
        if info.scale_shape or contents.plus_one:
            # Adding one in the source's dtype could round away what the target's would keep.
            dtype = self.source[name].dtype if info.scale_shape else info.dtype
            info = info._replace(dtype=dtype, plus_one=contents.plus_one)
            self.layout.buffered[index] = info
        if contents.transposed:
            info = _transposed(info)
        if self.source[name].padded:
            rows = self._vocabulary_rows(info, self.source[name].shape[0])
            contents = contents._replace(matrices=[[RowRange(name, 0, rows)]])
        held = self._held(info, contents)
        if not contents.stacked:
            self._add(TensorView(index, None, None, contents.transposed), info, contents, held)
            return
        experts = [expert for span in held[0] for expert in range(*span)]
        for position, expert in enumerate(experts):
            view = TensorView(index, position, None, contents.transposed)
            self._add(view, info, contents, held[1:], expert)

    def _add(
        self, view: TensorView, info: TensorInfo, contents: Contents, held: Held, expert: int = 0
    ) -> None:
        stack = contents.matrices[expert]
        self._add_weights(stack, info)
        if contents.columns:
            held = held[0], select(contents.columns, held[1])
        if not contents.interleaved:
            self.layout.add(view, stack, held)
            return
        step = len(stack)
        if any(start % step or stop % step for start, stop in held[0]):
            raise PlacementError(f"its shard does not hold whole turns of {step} interleaved rows")
        own = tuple((start // step, stop // step) for start, stop in held[0])
        for position, rows in enumerate(stack):
            every_nth = view._replace(first_row=position, row_step=step)
            self.layout.add(every_nth, [rows], (own, *held[1:]))

    def _add_weights(self, stack: Sequence[RowRange], info: TensorInfo) -> None:
        """The source's weights, with this tensor's dtype and its padding."""
        weights = self.layout.weights
        # Only a converter can share a weight out among several tensors.
        for name, _, _ in () if self.naming.is_converted(info.name) else stack:
            if name in weights:
                raise PlacementError(f"{self.layout.name_of(name)} holds {name} too")
        for name, _, stop in stack:
            weight = self.source[name]
            if weight.dtype != info.dtype:
                weight = weight._replace(dtype=info.dtype)
            if weight.padded:
                weight = weight._replace(shape=(stop, *weight.shape[1:]))
            weights[name] = weight

    def _vocabulary_rows(self, info: TensorInfo, source_rows: int) -> int:
        """Engines differ in whether they shard the embedding, and in how they pad it."""
        rows, size = (info.global_shape or info.shape)[0], self.inventory.tp.size
        if info.global_shape or size == 1:
            return rows
        real = self.vocab_size or source_rows
        if real in (rows, rows * size):
            return real
        fits = [
            total
            for total in (rows, rows * size)
            if total >= (self.vocab_size or 0) and could_be_padding(total, real, size)
        ]
        if len(fits) == 2:
            raise PlacementError(
                f"its {rows} rows may be a whole vocabulary of about {real}, or one of {size} "
                "padded shards. Pass vocab_size=, and a tensor with that many rows in all"
            )
        return fits[0] if fits else rows * size

    def _held(self, info: TensorInfo, contents: Contents) -> Held:
        """What the tensor says that it holds, or else the one reading that its shape bears out."""
        full = self.naming.whole_shape(contents._replace(transposed=False))
        if info.global_shape == full:
            return info.held
        if info.global_shape:
            raise PlacementError(
                f"its shape is {list(info.global_shape)}, the source's {list(full)}"
            )
        if info.shape == full:
            return all_of(full)
        readings = list(self._matrix_shares(contents, full[contents.stacked :]))
        if contents.stacked:
            stacks = share([(0, full[0])], *self.inventory.ep), ((0, full[0]),)
            readings = [(stack, *matrix) for stack in stacks for matrix in readings]
        by_shape = {tuple(map(length, held)): held for held in readings}
        if info.shape not in by_shape:
            shapes = " or ".join(str(list(shape)) for shape in by_shape)
            turned = ", once transposed," if contents.transposed else ""
            raise PlacementError(
                f"its shape{turned} is {list(info.shape)}; of Megatron's {list(full)}, this rank's "
                f"groups would give it {shapes}"
            )
        return by_shape[info.shape]

    def _matrix_shares(self, contents: Contents, shape: Shape) -> Iterator[Held]:
        """A rank's share of the rows, or of the columns, where they divide; then all of them."""
        stack, everything = contents.matrices[0], all_of(shape)
        place = self.inventory.expt_tp if ".experts." in stack[0].weight else self.inventory.tp
        sections = [("", (0, shape[0]))] if contents.interleaved else _sections(stack)
        rows: tuple[Span, ...] = ()
        for weight, span in sections:
            kv_heads = self.source[weight].heads if part_of(weight) in ("k", "v") else None
            rank, size = _row_place(kv_heads, place)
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


def _row_place(kv_heads: int | None, place: GroupRank) -> GroupRank:
    """With fewer KV heads than ranks, a rank holds the whole head that its query heads use."""
    if kv_heads and place.size % kv_heads == 0:
        return GroupRank(place.rank * kv_heads // place.size, kv_heads)
    return place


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

"""Learn what a family's converter does to each tensor, so that still only slices need to move.

It first runs on a tensor with no values, which shows the names, the shapes and the operations. If
those only move elements, it runs on row numbers and on column numbers, whose results say from
where. Layers that get the same operations share that trace. Anything else is computed in each run.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from pgcollection.sync.family import Family, as_family
from pgcollection.sync.layout.boxes import Shape, Span, length, share
from pgcollection.sync.layout.inventory import Converted, TensorInfo
from pgcollection.sync.layout.megatron import Matrix, MegatronReader
from pgcollection.sync.layout.pieces import Piece, PlacementError, held_boxes
from pgcollection.sync.layout.values import dtype_of, read, view_of
from pgcollection.sync.models import LocalModel, NamedTensors

_aten = torch.ops.aten
# Besides views, the operations that only move elements. Any other is taken for arithmetic.
_MOVES = {
    *(_aten.cat, _aten.stack, _aten.clone, _aten._to_copy, _aten._unsafe_view, _aten.unsafe_split),
    *(_aten.index, _aten.index_select, _aten.flip, _aten.roll, _aten.repeat),
}


class Converter:
    """One source rank's. Making one is not collective, and does nothing without a function.

    With ``invertible``, a tensor that would have to be computed is refused.
    """

    def __init__(
        self, model: LocalModel | None, family: Family | str | None, *, invertible: bool = False
    ) -> None:
        #: With the traces, and with an obstacle for each tensor that the function fails on.
        self.model = model
        self._computed: list[tuple[Matrix, list[Converted]]] = []
        self._traces: dict[str, list[Converted] | None] = {}
        family = as_family(family)
        if model is None or family.convert is None:
            return
        self._convert, self._invertible = family.convert, invertible
        self._reader = MegatronReader(model.inventory, family.layouts)
        tensors, converted = [], []
        for index, info in enumerate(model.inventory.tensors):
            try:
                for matrix in () if info.obstacle else self._reader.matrices(index, info):
                    converted += self._trace(matrix, info)
            except PlacementError as reason:
                info = info._replace(obstacle=str(reason))
            tensors.append(info)
        inventory = model.inventory._replace(tensors=tuple(tensors), converted=tuple(converted))
        self.model = model._replace(inventory=inventory)

    @property
    def gathers(self) -> bool:
        """Whether `compute` uses the model's tensor-parallel groups."""
        return any(_is_cut(matrix) for matrix, _ in self._computed)

    @torch.no_grad()
    def compute(
        self, tensors: Sequence[torch.Tensor], groups: Any, poll: Callable[[Any], None]
    ) -> list[torch.Tensor]:
        """This rank's rows of each computed tensor. ``poll`` waits until its argument says so."""
        results = []
        for matrix, outputs in self._computed:
            local, cut = read(tensors[matrix.view.tensor]), matrix.cut
            whole = local.new_zeros(cut.shape)
            for _, box, origin in held_boxes(((0, len(whole)),), cut.held):
                part = view_of(Piece("", box, matrix.view, origin), local)
                whole[tuple(slice(*span) for span in box)] = part
            if _is_cut(matrix):
                whole = _gathered(whole, getattr(groups, cut.group), poll)
            made = self._call(matrix, whole)
            if _described(matrix, made) != [own._replace(rows=()) for own in outputs]:
                raise ValueError(f"convert gave other tensors for {matrix.stored_name} than before")
            for (_, tensor), output in zip(made, outputs, strict=True):
                start, stop = output.rows[0] if output.rows else (0, 0)
                rows = tensor.reshape(output.shape)[start:stop]
                results.append(rows.to(whole.device).clone(memory_format=torch.contiguous_format))
        return results

    def _trace(self, matrix: Matrix, info: TensorInfo) -> list[Converted]:
        shape, dtype = matrix.cut.shape, getattr(torch, info.dtype.name)
        probe = torch.empty(shape, dtype=dtype, device="meta")
        try:
            with _Operations() as log:
                outputs = self._call(matrix, probe)
        except PlacementError:  # it may need values, as a quantiser does
            device = "cuda" if torch.cuda.is_initialized() else "cpu"
            outputs = self._call(matrix, torch.ones(shape, dtype=dtype, device=device))
        described = _described(matrix, outputs)
        if log.only_moves and all(tensor.is_meta for _, tensor in outputs):
            results = log.spelled([tensor for _, tensor in outputs])
            key = repr((shape, dtype, matrix.cut.padded, log.calls, results))
            if key not in self._traces:
                self._traces[key] = self._rearranged(matrix, described, dtype)
            if traces := self._traces[key]:
                pairs = zip(traces, described, strict=True)
                return [trace._replace(name=own.name, tensor=own.tensor) for trace, own in pairs]
        if self._invertible:
            raise PlacementError(
                "convert does more than rearrange its rows and columns, which an import cannot undo"
            )
        if self._reader.model.tied and matrix.cut.padded:
            raise PlacementError("convert changes its values, but it is a tied embedding")
        # The ranks that share the input also share the rows of each output.
        place = getattr(self._reader.inventory, matrix.cut.group)
        computed = [own._replace(rows=share([(0, own.shape[0])], *place)) for own in described]
        self._computed.append((matrix, computed))
        return computed

    def _rearranged(
        self, matrix: Matrix, outputs: list[Converted], dtype: torch.dtype
    ) -> list[Converted] | None:
        """None unless each output is some rows and some columns of the input."""
        rows, *rest = shape = matrix.cut.shape
        row_numbers = torch.arange(rows, device="cpu").view(-1, *[1] * len(rest))
        column_numbers = torch.arange(prod(rest), device="cpu").view(rest)
        from_rows = self._call_on_numbers(matrix, row_numbers, dtype)
        from_columns = self._call_on_numbers(matrix, column_numbers, dtype)
        traces = []
        for output, *origins in zip(outputs, from_rows, from_columns, strict=True):
            trace = _traced(output, shape, *origins)
            if trace is None:
                return None
            # Rows of a vocabulary are matched from the top, for each side has its own padding.
            is_from_the_top = len(trace.rows) == 1 and trace.rows[0][0] == 0
            if matrix.cut.padded and (trace.unsqueezed or not is_from_the_top):
                return None
            traces.append(trace)
        if not (matrix.cut.padded or _cover(rows, prod(rest), traces)):
            raise PlacementError("convert leaves out some of its elements")
        return traces

    def _call_on_numbers(
        self, matrix: Matrix, numbers: torch.Tensor, dtype: torch.dtype
    ) -> list[torch.Tensor]:
        """They travel as the bits of the model's own dtype, in as many digits as that takes."""
        integer, bits = getattr(torch, f"int{8 * dtype.itemsize}"), 8 * min(dtype.itemsize, 4) - 2
        results = []
        for shift in range(0, numbers.numel().bit_length(), bits):
            digits = ((numbers >> shift) % 2**bits).to(integer).view(dtype).expand(matrix.cut.shape)
            try:  # They repeat along a dim, and take no memory unless they must.
                outputs = self._call(matrix, digits)
            except PlacementError:
                outputs = self._call(matrix, digits.contiguous())
            results.append([_stored(t).cpu().view(integer).int() << shift for _, t in outputs])
        totals = (reduce(torch.add, parts) for parts in zip(*results, strict=True))
        return [total.expand(t.shape) for total, (_, t) in zip(totals, outputs, strict=True)]

    def _call(self, matrix: Matrix, whole: torch.Tensor) -> NamedTensors:
        try:
            outputs = [(name, tensor) for name, tensor in self._convert(matrix.stored_name, whole)]
        except Exception as error:
            raise PlacementError(f"convert raised {error!r}") from error
        if not outputs:
            raise PlacementError("convert gave nothing for it. Leave it out with skip=")
        if not all(isinstance(n, str) and isinstance(t, torch.Tensor) for n, t in outputs):
            raise PlacementError("convert must give a list of (name, tensor)")
        return outputs


class _Operations(TorchDispatchMode):
    """Notes the operations of a block on a meta tensor, and whether they only move elements."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[object] = []
        self.only_moves = True
        self._seen: dict[int, tuple[int, torch.Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket is _aten._to_copy and args[0].is_meta:
            kwargs = {"dtype": kwargs.get("dtype")}  # it stays on its device
        result = func(*args, **kwargs)
        operands = args, list(kwargs.items()), result
        self.calls.append((str(func), self.spelled(operands)))
        dtypes = {t.dtype for t in tensors_in(operands) if t.is_meta or t.is_floating_point()}
        is_move = func.is_view or func.overloadpacket in _MOVES
        if dtypes and not (is_move and len(dtypes) == 1):
            self.only_moves = False
        return result

    def spelled(self, value: Any) -> object:
        """A tensor of the trace by its number, and any other, such as an index, by its values."""
        if not isinstance(value, torch.Tensor):
            return list(map(self.spelled, value)) if isinstance(value, list | tuple) else value
        if value.is_meta:
            return self._seen.setdefault(id(value), (len(self._seen), value))[0]
        return value.tolist()


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _is_cut(matrix: Matrix) -> bool:
    return tuple(map(length, matrix.cut.held)) != matrix.cut.shape


def _gathered(whole: torch.Tensor, group: Any, poll: Callable[[Any], None]) -> torch.Tensor:
    """Each byte is zero on the ranks that lack it, so their maximum loses no bit."""
    if "nccl" in dist.get_backend(group):
        whole = whole.cuda()
    work = dist.all_reduce(whole.view(torch.uint8), dist.ReduceOp.MAX, group, async_op=True)
    poll(work.is_completed)
    work.wait()
    return whole


def _described(matrix: Matrix, outputs: NamedTensors) -> list[Converted]:
    return [
        Converted(name, matrix.name, tuple(t.shape) or (1,), dtype_of(t.dtype), (), computed=True)
        for name, t in outputs
    ]


def _traced(
    output: Converted, shape: Shape, rows: torch.Tensor, columns: torch.Tensor
) -> Converted | None:
    """From the row and the column of the input that each element of the output came from."""
    if rows.ndim == len(shape) + 1 and len(rows) == 1:
        output, rows, columns = output._replace(unsqueezed=True), rows[0], columns[0]
    if rows.ndim != len(shape) or not rows.numel():
        return None
    for transposed in (False, True) if len(shape) == 2 else (False,):
        if transposed:
            rows, columns = rows.T, columns.T
        row_order, column_order = rows[(slice(None), *[slice(1)] * (rows.ndim - 1))], columns[:1]
        if not ((_stored(rows) == row_order).all() and (_stored(columns) == column_order).all()):
            continue
        output = output._replace(rows=_spans_of(row_order), transposed=transposed, computed=False)
        spans = _spans_of(column_order)
        if rows.shape[1:] == shape[1:] and spans == ((0, column_order.numel()),):
            return output
        if len(shape) == 2:
            return output._replace(columns=spans)
    return None


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    """With size one in the dims along which it only repeats."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def _spans_of(numbers: torch.Tensor) -> tuple[Span, ...]:
    """``[4, 5, 0, 1]`` gives ``((4, 6), (0, 2))``."""
    spans: list[Span] = []
    for number in numbers.flatten().tolist():
        start = spans.pop()[0] if spans and spans[-1][1] == number else number
        spans.append((start, number + 1))
    return tuple(spans)


def _cover(rows: int, columns: int, outputs: Sequence[Converted]) -> bool:
    """Whether each element is in some output."""
    covered = torch.zeros(rows, columns, dtype=torch.bool, device="cpu")
    for output in outputs:
        for down, across in product(output.rows, output.columns or [(0, columns)]):
            covered[slice(*down), slice(*across)] = True
    return bool(covered.all())

"""Learn which parts of a checkpoint an engine's loader reads, by running it on meta tensors.

A view costs nothing and tells nothing. Any other operation reads the view that it is given, and
that view's offset and strides say where it lies in its tensor. No write reaches the model.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pgcollection.sync.backends.copies import torch_dtype
from pgcollection.sync.layout.boxes import Box, Shape, hull, overlap, whole
from pgcollection.sync.layout.converter import tensors_in
from pgcollection.sync.layout.inventory import TensorInfo
from pgcollection.sync.layout.regions import contiguous_strides

_COPY = torch.ops.aten.copy_.default


def trace_loader(
    load: Callable[[Iterable[tuple[str, torch.Tensor]]], Iterable[str] | None],
    model_tensors: Iterable[tuple[str, torch.Tensor]],
    checkpoint: Sequence[TensorInfo],
) -> "Trace":
    """Raises whatever the loader raises, as it does if it needs the tensors' values."""
    trace = Trace(model_tensors)
    with torch.inference_mode(False), torch.no_grad(), trace:
        trace.reported.update(load(trace.stand_ins(checkpoint)) or ())
    trace.kept = {info.name for info in trace.checkpoint.values()}
    for name, boxes in trace.reads.items():
        if any(overlap(*pair) for pair in combinations(boxes, 2)):
            trace.reads[name] = [hull(boxes)]
    return trace


def box_of(view: torch.Tensor, shape: Shape) -> Box:
    """A box around the elements of a view, in the contiguous tensor that it is a view of."""
    offset = int(view.storage_offset())
    first, last = _unravel(offset, shape), _unravel(offset, shape)
    for size, stride in zip(view.shape, view.stride(), strict=True):
        offset += (size - 1) * stride
        for dim, step in enumerate(_unravel(stride, shape)):
            last[dim] += (size - 1) * step
    if all(end < size for end, size in zip(last, shape, strict=True)):
        return tuple((start, end + 1) for start, end in zip(first, last, strict=True))
    # It runs over the ends of rows, as a flattened tensor does.
    return ((first[0], _unravel(offset, shape)[0] + 1), *whole(shape[1:]))


class Trace(TorchDispatchMode):
    def __init__(self, model_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: By the checkpoint's names: the boxes that were read, and the dtype they were copied to.
        self.reads: dict[str, list[Box]] = {}
        self.stored_as: dict[str, torch.dtype] = {}
        #: The checkpoint's tensors that the loader has kept, and so may read later.
        self.kept: set[str] = set()
        #: By the model's names: the boxes that were written, and what the loader says it loaded.
        self.writes: dict[str, list[Box]] = defaultdict(list)
        self.reported: set[str] = set()
        self.checkpoint = weakref.WeakKeyDictionary[torch.UntypedStorage, TensorInfo]()
        self._model = {tensor.untyped_storage(): (name, tensor) for name, tensor in model_tensors}

    def stand_ins(self, infos: Sequence[TensorInfo]) -> Iterator[tuple[str, torch.Tensor]]:
        for info in infos:
            tensor = torch.empty(info.shape, dtype=torch_dtype(info.dtype), device="meta")
            self.checkpoint[tensor.untyped_storage()] = info
            yield info.name, tensor

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = list(tensors_in([*args, *kwargs.values()]))
        if func.is_view or torch.Tag.inplace_view in func.tags:
            result = func(*args, **kwargs)
            storage = operands[0].untyped_storage()
            # Some, such as `contiguous`, are views only where they can be.
            if any(view.untyped_storage() is not storage for view in tensors_in(result)):
                self._note_read(operands[0])
            return result
        for operand in operands:
            self._note_read(operand)
        if func.overloadpacket.__name__.endswith("_") or "out" in kwargs:
            destination = kwargs.get("out", args[0])
            if self._note_write(destination) or (func is _COPY and destination.is_meta):
                if func is _COPY and (info := self.checkpoint.get(args[1].untyped_storage())):
                    self.stored_as[info.name] = destination.dtype
                return destination
        if func.name() in ("aten::item", "aten::_local_scalar_dense") and args[0].is_meta:
            return 0  # a scalar is loaded by its value
        if "device" in kwargs and operands and operands[0].is_meta:
            kwargs["device"] = "meta"
        return func(*args, **kwargs)

    def _note_read(self, view: torch.Tensor) -> None:
        info = self.checkpoint.get(view.untyped_storage())
        if info and view.numel():
            is_reinterpreted = view.itemsize != info.dtype.itemsize
            box = whole(info.shape) if is_reinterpreted else box_of(view, info.shape)
            boxes = self.reads.setdefault(info.name, [])
            if box not in boxes:
                boxes.append(box)

    def _note_write(self, destination: object) -> bool:
        """Returns whether it is, or has, one of the model's tensors."""
        found = False
        for view in tensors_in(destination):
            if owner := self._model.get(view.untyped_storage()):
                name, tensor = owner
                shape, found = tuple(tensor.shape), True
                is_plain = tensor.is_contiguous() and tensor.numel() > 1
                self.writes[name].append(box_of(view, shape) if is_plain else whole(shape))
        return found


def _unravel(offset: int, shape: Shape) -> list[int]:
    """The index of the element at this offset of a contiguous tensor."""
    index = []
    for stride in contiguous_strides(shape):
        position, offset = divmod(offset, stride)
        index.append(position)
    return index

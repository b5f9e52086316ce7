"""Learn which parts of a checkpoint an engine's loader reads, by running it on meta tensors.

A view costs nothing and tells nothing. Any other operation reads the view that it is given, and
that view's offset and strides say where it lies in its tensor. No write reaches the model.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pgcollection.sync.backends.copies import torch_dtype
from pgcollection.sync.layout.boxes import Box, Shape, overlap, whole
from pgcollection.sync.layout.converter import tensors_in
from pgcollection.sync.layout.inventory import TensorInfo
from pgcollection.sync.planning.narrowing import unravel

_COPY = torch.ops.aten.copy_.default


@dataclass
class Trace:
    #: By the checkpoint's names: the boxes that were read, and the dtype that they were copied to.
    reads: dict[str, list[Box]] = field(default_factory=dict)
    stored_as: dict[str, torch.dtype] = field(default_factory=dict)
    #: The checkpoint's tensors that the loader has kept, and so may read later.
    kept: set[str] = field(default_factory=set)
    #: By the model's names: the boxes that were written, and what the loader says it loaded.
    writes: dict[str, list[Box]] = field(default_factory=lambda: defaultdict(list))
    reported: set[str] = field(default_factory=set)


def trace_loader(
    load: Callable[[Iterable[tuple[str, torch.Tensor]]], Iterable[str] | None],
    model_tensors: Iterable[tuple[str, torch.Tensor]],
    checkpoint: Sequence[TensorInfo],
) -> Trace:
    """Raises whatever the loader raises, as it does if it needs the tensors' values."""
    recorder = _Recorder(model_tensors)
    with torch.inference_mode(False), torch.no_grad(), recorder:
        recorder.trace.reported.update(load(recorder.stand_ins(checkpoint)) or ())
    recorder.trace.kept = {info.name for info in recorder.checkpoint.values()}
    for name, boxes in recorder.trace.reads.items():
        if any(overlap(*pair) for pair in combinations(boxes, 2)):
            recorder.trace.reads[name] = [_hull(boxes)]
    return recorder.trace


def box_of(view: torch.Tensor, shape: Shape) -> Box:
    """A box around the elements of a view, in the contiguous tensor that it is a view of."""
    first = unravel(int(view.storage_offset()), shape)
    last, last_offset = list(first), int(view.storage_offset())
    for size, stride in zip(view.shape, view.stride(), strict=True):
        last = [
            end + (size - 1) * step for end, step in zip(last, unravel(stride, shape), strict=True)
        ]
        last_offset += (size - 1) * stride
    if all(end < size for end, size in zip(last, shape, strict=True)):
        return tuple((start, end + 1) for start, end in zip(first, last, strict=True))
    # It runs over the ends of rows, as a flattened tensor does.
    return ((first[0], unravel(last_offset, shape)[0] + 1), *whole(shape[1:]))


class _Recorder(TorchDispatchMode):
    def __init__(self, model_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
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
                    self.trace.stored_as[info.name] = destination.dtype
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
            boxes = self.trace.reads.setdefault(info.name, [])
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
                self.trace.writes[name].append(box_of(view, shape) if is_plain else whole(shape))
        return found


def _hull(boxes: Sequence[Box]) -> Box:
    return tuple(
        (min(start for start, _ in spans), max(stop for _, stop in spans))
        for spans in zip(*boxes, strict=True)
    )

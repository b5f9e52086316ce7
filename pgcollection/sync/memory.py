"""Find a box of a weight in this rank's tensors, and lay boxes out as flat messages."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Protocol

import torch

from pgcollection.sync.boxes import Box, overlap
from pgcollection.sync.holding import DType
from pgcollection.sync.hugging_face_layout import Bundle
from pgcollection.sync.layout import Layout, Piece
from pgcollection.sync.plan import Stage


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def index(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """What selects a box from a whole weight, or from a tensor that holds the box ``within``."""
    corner = [start for start, _ in within] if within else [0] * len(box)
    return tuple(slice(a - at, b - at) for (a, b), at in zip(box, corner, strict=True))


class Memory(Protocol):
    def parts(self, weight: str, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
        """Each part of a box that is held here, with a view of it."""


class ModelMemory:
    """A model's own tensors. It lives for one run, so that it never keeps old storage alive."""

    def __init__(self, layout: Layout, tensors: Sequence[torch.Tensor]) -> None:
        self._layout = layout
        self._tensors = tensors

    def parts(self, weight: str, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
        for piece in self._layout.pieces.get(weight, ()):
            if shared := overlap(piece.box, box):
                yield shared, self._view(piece, shared)

    def zero_padding(self) -> None:
        for piece in self._layout.padding:
            self._view(piece, piece.box).zero_()

    def _view(self, piece: Piece, box: Box) -> torch.Tensor:
        view = piece.view
        tensor = self._tensors[view.tensor].detach()
        if view.reshape or not tensor.ndim:
            tensor = tensor.view(view.reshape or (1,))
        if view.expert is not None:
            tensor = tensor[view.expert]
        return (tensor.T if view.transposed else tensor)[piece.locate(box)]


class Bucket:
    """A stage's weights, whole, in one buffer."""

    def __init__(self, stage: Stage, buffer: torch.Tensor) -> None:
        self.stage = stage
        self.buffer = buffer

    def parts(self, weight: str, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
        yield box, self.tensor([weight])[index(box)]

    def tensor(self, weights: Sequence[str]) -> torch.Tensor:
        """Neighbouring weights as one tensor."""
        slots = [self.stage.slots[weight] for weight in weights]
        offset, (_, *rest), dtype = slots[0]
        shape = (sum(slot.shape[0] for slot in slots), *rest)
        data = self.buffer[offset : offset + prod(shape) * dtype.itemsize]
        return data.view(torch_dtype(dtype)).view(shape)

    def named_tensors(self, bundles: Sequence[Bundle]) -> list[tuple[str, torch.Tensor]]:
        return [(name, self.tensor(weights)) for name, weights in bundles]


def as_message(
    views: Sequence[torch.Tensor], dtype: torch.dtype, device: torch.device
) -> torch.Tensor | None:
    """The views as one flat tensor, if they already lie end to end as a message would."""
    first = views[0]
    storage, end = first.untyped_storage().data_ptr(), first.data_ptr()
    for view in views:
        if not (view.dtype == dtype and view.device == device and view.is_contiguous()):
            return None
        if view.data_ptr() != end or view.untyped_storage().data_ptr() != storage:
            return None
        end += view.nbytes
    return first.as_strided(((end - first.data_ptr()) // dtype.itemsize,), (1,))

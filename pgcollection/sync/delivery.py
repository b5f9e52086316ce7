"""The last step of each stage on a target rank: quantise its bucket, or give it to the callable."""

import inspect
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import torch

from pgcollection.sync.backends.copies import Tensors, torch_dtype
from pgcollection.sync.config import SCALE_SUFFIX, BlockScaling
from pgcollection.sync.fp8 import FP8, quantise
from pgcollection.sync.layout.inventory import TensorInfo
from pgcollection.sync.layout.pieces import Layout
from pgcollection.sync.layout.values import write
from pgcollection.sync.models import Loader, NamedTensors

_MOST_NAMES = 8


class Delivery:
    """One run's. If the callable fails, the error is kept and the rank goes on receiving."""

    def __init__(
        self,
        layout: Layout,
        tensors: Sequence[torch.Tensor],
        loader: Loader | None,
        scaling: BlockScaling | None,
    ) -> None:
        self._layout, self._tensors, self._loader, self._scaling = layout, tensors, loader, scaling
        scales = tensors[len(layout.inventory.tensors) :]
        scaled = [number for number, info in layout.buffered.items() if info.scale_shape]
        self._scales = dict(zip(scaled, scales, strict=False))
        self.error: Exception | None = None
        self._loaded_any = False

    def deliver(self, received: Tensors) -> None:
        for number, tensor in received.items():
            if self._layout.buffered[number].plus_one:
                tensor.add_(1)
        if self._loader is None:
            self._write(received)
        elif received and self.error is None:
            try:
                self._loaded_any |= not _reports_nothing(self._loader(self._named(received)))
            except Exception as error:
                self.error = error

    def final_error(self) -> Exception | None:
        """At the end of the run. One bucket may rightly have nothing for a rank of an engine."""
        if self._loader and self.error is None and not self._loaded_any:
            example = self._layout.inventory.tensors[0].name
            return ValueError(
                f"it reported having loaded none of the tensors, such as {example}. If it expects "
                "other names, pass the model's config="
            )
        return self.error

    def _write(self, received: Tensors) -> None:
        for number, tensor in received.items():
            if self._scaling and number in self._scales:
                tensor, scales = quantise(tensor, self._scaling)
                self._scales[number].copy_(scales)
            write(self._tensors[number], tensor)

    def _named(self, received: Tensors) -> NamedTensors:
        named = []
        for number, tensor in received.items():
            info = self._layout.buffered[number]
            if info.scale_shape and self._scaling:
                values, scales = quantise(tensor, self._scaling)
                named += [(info.name, values), (info.name + SCALE_SUFFIX, scales)]
            else:
                named.append((info.name, tensor))
        return named


def delivered_as(info: TensorInfo) -> Iterator[tuple[str, tuple[torch.Size, torch.dtype]]]:
    """The name, shape and dtype of each tensor that a callable gets for one of a bucket."""
    if info.scale_shape:
        yield info.name, (torch.Size(info.shape), FP8)
        yield info.name + SCALE_SUFFIX, (torch.Size(info.scale_shape), torch.float32)
    else:
        yield info.name, (torch.Size(info.shape), torch_dtype(info.dtype))


def _reports_nothing(result: object) -> bool:
    """Engines return the names that they loaded, and ``load_state_dict`` those that it did not."""
    is_lazy = inspect.isgenerator(result) or inspect.isasyncgen(result)
    if is_lazy or inspect.isawaitable(result) or (isinstance(result, Future) and not result.done()):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(
            f"it returned a {type(result).__name__}, which is awaitable or lazy, so the weights "
            "were not loaded when it returned. Wait for the result inside the callable"
        )
    if isinstance(result, Future):
        return _reports_nothing(result.result())
    if isinstance(result, set | frozenset | list):
        return not result
    if unexpected := list(getattr(result, "unexpected_keys", ())):
        examples = ", ".join(unexpected[:_MOST_NAMES])
        raise ValueError(
            f"it reported {len(unexpected)} unexpected keys, such as {examples}. "
            "Pass the model itself as the target, or leave them out with skip="
        )
    return False

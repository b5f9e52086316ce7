"""The last step of each stage on a target rank: quantise its bucket, or give it to the callable."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from types import MappingProxyType

import torch

from pgcollection.sync.backends.copies import Tensors, torch_dtype
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.config import SCALE_SUFFIX, BlockScaling
from pgcollection.sync.fp8 import FP8, quantise
from pgcollection.sync.layout.pieces import Layout
from pgcollection.sync.layout.values import write
from pgcollection.sync.models import Loader, NamedTensors

_MOST_NAMES = 8


class Delivery:
    """One run's. ``tensors`` are the target's, with their scales last; a callable has none."""

    def __init__(
        self, layout: Layout | None, tensors: Sequence[torch.Tensor], scaling: BlockScaling | None
    ) -> None:
        self._tensors, self._scaling = tensors, scaling
        self._buffered = layout.buffered if layout else {}
        scaled = [number for number, info in self._buffered.items() if info.scale_shape]
        self._scales = dict(zip(reversed(scaled), reversed(tensors), strict=False))

    def deliver(self, received: Tensors) -> NamedTensors:
        """Write a bucket into a model, or return it under the names that a callable gets."""
        named = []
        for number, tensor in received.items():
            info, scales = self._buffered[number], None
            if info.plus_one:
                tensor.add_(1)
            if info.scale_shape and self._scaling:
                tensor, scales = quantise(tensor, self._scaling)
            if self._tensors:
                write(self._tensors[number], tensor)
                if scales is not None:
                    self._scales[number].copy_(scales)
            else:
                named.append((info.name, tensor))
                if scales is not None:
                    named.append((info.name + SCALE_SUFFIX, scales))
        return named


def delivered(context: RankContext) -> Mapping[str, tuple[torch.Size, torch.dtype]]:
    """The name, shape and dtype of each tensor that this rank's callable gets, in that order."""
    assert context.target is not None
    described = {}
    for stage in context.plan.stages:
        for info in context.target.bucket(stage.weights).values():
            dtype = FP8 if info.scale_shape else torch_dtype(info.dtype)
            described[info.name] = torch.Size(info.shape), dtype
            if info.scale_shape:
                described[info.name + SCALE_SUFFIX] = torch.Size(info.scale_shape), torch.float32
    return MappingProxyType(described)


def load_all(loader: Loader | None, buckets: Iterable[NamedTensors]) -> Exception | None:
    """Returns the callable's error, after which this rank goes on receiving."""
    failure, example, loaded_any = None, None, False
    for named in buckets:
        if loader is not None and named and failure is None:
            example = example or named[0][0]
            try:  # one bucket may rightly have nothing for a rank of an engine
                loaded_any |= not _reports_nothing(loader(named))
            except Exception as error:
                failure = error
        del named  # or its bucket would be held while the next is filled
    if loader is not None and failure is None and not loaded_any:
        return ValueError(
            f"it reported having loaded none of the tensors, such as {example}. If it expects "
            "other names, pass the model's config="
        )
    return failure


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

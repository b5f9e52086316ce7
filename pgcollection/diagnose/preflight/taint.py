"""Follow marked values through tensor operations, and notice when Python reads one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

Reader = Callable[[torch.Tensor], None]

_FLAG = "_pgcollection_marked"
_OVERWRITES = ("aten::copy_", "aten::zero_", "aten::fill_")


def is_marked(tensor: torch.Tensor) -> bool:
    return getattr(_storage(tensor), _FLAG, False)


def overwritten(tensor: torch.Tensor, *, marked: bool) -> None:
    """The mark lies on the storage, which views share, so writing a part cannot clear it."""
    storage = _storage(tensor)
    if storage is not None and (marked or storage.nbytes() == tensor.nbytes):
        setattr(storage, _FLAG, marked)


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


@contextmanager
def tracking(on_read: Reader) -> Iterator[None]:
    """`on_read` gets each marked tensor that decides a Python value or the shape of a result."""

    def watched(name: str) -> AbstractContextManager[object]:
        original = getattr(torch.Tensor, name)

        def method(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
            if is_marked(tensor):
                on_read(tensor)
            return original(tensor, *args, **kwargs)

        return patch.object(torch.Tensor, name, method)

    with watched("tolist"), watched("numpy"), _Tracker(on_read):  # Those two are no operators.
        yield


def peek(tensor: torch.Tensor) -> NDArray[np.generic]:
    """A tensor's values as a flat array, without that counting as a read."""
    return torch._C.TensorBase.numpy(tensor.detach().reshape(-1))


class _Tracker(TorchDispatchMode):
    def __init__(self, on_read: Reader) -> None:
        TorchDispatchMode.__init__(self)
        self._on_read = on_read

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func._schema.name
        if func.namespace == "c10d" or func.is_view or _takes_only_the_shape(name):
            return result
        overwrites = name in _OVERWRITES
        sources = [t for t in _tensors((*args[overwrites:], *kwargs.values())) if is_marked(t)]
        for tensor in _deciding(func, args, sources):
            self._on_read(tensor)
        if sources or overwrites:
            for tensor in _tensors((result, *_written(func, args))):
                overwritten(tensor, marked=bool(sources))
        return result


def _takes_only_the_shape(name: str) -> bool:
    return name.endswith("_like") or name.startswith("aten::new_")


def _deciding(
    func: OpOverload, args: Sequence[object], sources: list[torch.Tensor]
) -> Iterable[torch.Tensor]:
    if not sources:
        return ()
    if func._schema.name == "aten::index":  # Only a mask decides the shape of the result.
        return [t for t in _tensors(args[1:2]) if t.dtype == torch.bool and is_marked(t)]
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return sources if any(tag in func.tags for tag in tags) else ()


def _written(func: OpOverload, args: Sequence[object]) -> list[object]:
    return [
        value
        for value, argument in zip(args, func._schema.arguments, strict=False)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)

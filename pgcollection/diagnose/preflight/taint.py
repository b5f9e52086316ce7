"""Follow marked values through tensor operations, and notice when Python reads one."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from pgcollection.compat.patches import Feature, Target

_FEATURE = Feature("preflight")
_HAS_STORAGE = _FEATURE.needs("torch._C:_has_storage").get()
_TO_LIST, _TO_NUMPY = _FEATURE.needs("torch:Tensor.tolist"), _FEATURE.needs("torch:Tensor.numpy")
_UNWATCHED_NUMPY = _FEATURE.needs("torch._C:TensorBase.numpy").get()
_FEATURE.needs(
    "torch.utils._python_dispatch:TorchDispatchMode._should_skip_dynamo", releases=">=2.13"
)
_SCHEMA = _FEATURE.needs("torch._ops:OpOverload._schema")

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
    return tensor.untyped_storage() if _HAS_STORAGE(tensor) else None


@contextmanager
def tracking(on_read: Reader) -> Iterator[None]:
    """`on_read` gets each marked tensor that decides a Python value or the shape of a result."""

    def watched(target: Target) -> AbstractContextManager[object]:
        original = target.get()

        def method(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
            if is_marked(tensor):
                on_read(tensor)
            return original(tensor, *args, **kwargs)

        return target.replace(method)

    with watched(_TO_LIST), watched(_TO_NUMPY), _Tracker(on_read):  # Those two are no operators.
        yield


def peek(tensor: torch.Tensor) -> NDArray[np.generic]:
    """A tensor's values as a flat array, without that counting as a read."""
    # Of a copy: a storage that numpy has seen can no longer be freed by resizing it.
    values: NDArray[np.generic] = _UNWATCHED_NUMPY(tensor.detach().reshape(-1).clone())
    return values


class _Tracker(TorchDispatchMode):
    def __init__(self, on_read: Reader) -> None:
        TorchDispatchMode.__init__(self)
        self._on_read = on_read

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and torch's guard costs every operator time.

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operator = _describe(func)
        if operator is None:
            return result
        read = (*args[operator.overwrites :], *kwargs.values())
        sources = [tensor for tensor in _tensors(read) if is_marked(tensor)]
        if sources and operator.name == "aten::index":  # Only a mask decides the result's shape.
            for tensor in _tensors(args[1:2]):
                if tensor.dtype == torch.bool and is_marked(tensor):
                    self._on_read(tensor)
        elif operator.reveals_values:
            for tensor in sources:
                self._on_read(tensor)
        if sources or operator.overwrites:
            written = [args[index] for index in operator.written if index < len(args)]
            for tensor in _tensors((result, *written)):
                overwritten(tensor, marked=bool(sources))
        return result


class _Operator(NamedTuple):
    name: str
    overwrites: bool
    """Its first argument, whose values then no longer count."""
    reveals_values: bool
    """As a Python value, or in the shape of its result."""
    written: list[int]


@functools.cache
def _describe(func: OpOverload) -> _Operator | None:
    """None for an operator that passes no values on."""
    schema = _SCHEMA.of(func)
    takes_only_the_shape = schema.name.endswith("_like") or schema.name.startswith("aten::new_")
    if func.namespace == "c10d" or func.is_view or takes_only_the_shape:
        return None
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    aliases = [argument.alias_info for argument in schema.arguments]
    written = [index for index, alias in enumerate(aliases) if alias and alias.is_write]
    reveals_values = any(tag in func.tags for tag in tags)
    return _Operator(schema.name, schema.name in _OVERWRITES, reveals_values, written)


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)

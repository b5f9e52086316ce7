"""Follow marked values through tensor operations, and notice when Python reads one."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from pgcollection.compat.patches import Feature

_FEATURE = Feature("preflight")
_HAS_STORAGE = _FEATURE.needs("torch._C:_has_storage").get()
# No operator runs for these; or none that we see, on another thread or inside `torch.tensor([x])`.
_READERS = [
    _FEATURE.needs(f"torch:Tensor.{name}")
    for name in ("tolist", "numpy", "item", "__bool__", "__float__", "__index__", "__int__")
]

_FLAG = "_pgcollection_marked"
_OVERWRITES = ("aten::copy_", "aten::zero_", "aten::fill_")  # Their first argument is not read.
_REVEALING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

peek = torch.Tensor.tolist  #: A tensor's values, without that counting as a read.


def is_marked(tensor: torch.Tensor) -> bool:
    return _HAS_STORAGE(tensor) and hasattr(tensor.untyped_storage(), _FLAG)


def overwritten(tensor: torch.Tensor, *, marked: bool) -> None:
    """The mark lies on the storage, which views share, so writing a part cannot clear it."""
    if marked and _HAS_STORAGE(tensor):
        setattr(tensor.untyped_storage(), _FLAG, True)
    elif is_marked(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes:
        delattr(tensor.untyped_storage(), _FLAG)


@contextmanager
def tracking(on_read: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """`on_read` gets each marked tensor that decides a Python value or the shape of a result."""

    def watched(original: Callable[..., object]) -> Callable[..., object]:
        def method(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
            if is_marked(tensor):
                on_read(tensor)
            return original(tensor, *args, **kwargs)

        return method

    class Tracker(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Nothing is compiled here, and torch's guard costs every operator time.

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            if not (facts := _describe(func)):
                return result
            name, reveals_values, written = facts
            read = args[1:] if name in _OVERWRITES else args
            sources = list(filter(is_marked, _tensors([*read, *(kwargs or {}).values()])))
            for tensor in sources if reveals_values else ():
                # Of what is indexed and its indices, only a mask decides the result's shape.
                if name != "aten::index" or (tensor.dtype == torch.bool and tensor is not args[0]):
                    on_read(tensor)
            if sources or name in _OVERWRITES:
                for tensor in _tensors([result, [args[i] for i in written if i < len(args)]]):
                    overwritten(tensor, marked=bool(sources))
            return result

    with Tracker(), ExitStack() as patches:  # type: ignore[no-untyped-call]
        for reader in _READERS:
            patches.enter_context(reader.replace(watched(reader.get())))
        yield


@functools.cache
def _describe(func: OpOverload) -> tuple[str, bool, list[int]] | None:
    """If it passes values on: its name, whether it reveals them, and the arguments it writes."""
    name, arguments = func._schema.name, func._schema.arguments
    takes_only_the_shape = name.endswith("_like") or name.startswith("aten::new_")
    if func.namespace == "c10d" or func.is_view or takes_only_the_shape:
        return None
    written = [
        i for i, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
    ]
    return name, not _REVEALING.isdisjoint(func.tags), written


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)

"""A short cut for the calls that a training step makes by the hundred.

A Python kernel in the dispatcher sees every call, but turning its arguments into Python objects and
back costs as much as all the rest of recording. So the commonest operators get no kernel at first,
and the `ProcessGroup` methods that reach them are wrapped instead. Anything that the wrappers do
not cover turns the kernels on for good: DDP and functional collectives, which call from C++, a
rare overload, or a tensor subclass.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pgcollection.compat.patches import Feature
from pgcollection.diagnose.recording.live_calls import REDUCTIONS, LiveCall

_FEATURE = Feature("record")
#: What torch's DDP calls before its C++ makes any collective.
DDP_ENTRIES = (
    _FEATURE.needs("torch.distributed:_broadcast_coalesced"),
    _FEATURE.needs("torch.distributed:_verify_params_across_processes"),
    _FEATURE.needs("torch.distributed:Reducer.prepare_for_forward"),
)
_ALL_OPERATORS = _FEATURE.needs("torch._C:_dispatch_get_all_op_names")

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
"""Other classes may never reach a backend, as when compiling."""


class Method(NamedTuple):
    """Both functions take the method's arguments, as `torch.distributed` passes them."""

    operator: str
    names: tuple[str, ...]
    signature: Callable[..., tuple[object, ...]]
    """Equal for calls that differ only in their values: from the tensor's class to `blocking`."""
    describe: Callable[..., LiveCall]


def _blocks(options: Any) -> bool:
    return not getattr(options, "asyncOp", True)  # Old torch always returns a Work, and waits.


def _all_reduce_signature(tensors: Any, options: Any, /) -> tuple[object, ...]:
    (tensor,) = tensors
    return type(tensor), tensor.shape, tensor.dtype, options.reduceOp.op.value, _blocks(options)


def _all_reduce(group: dist.ProcessGroup, tensors: Any, options: Any) -> LiveCall:
    reduction = REDUCTIONS.get(options.reduceOp.op.value)
    return LiveCall("all_reduce", group, tensors, tensors, _blocks(options), reduction)


def _broadcast_signature(tensors: Any, options: Any, /) -> tuple[object, ...]:
    (tensor,) = tensors
    return type(tensor), tensor.shape, tensor.dtype, options.rootRank, _blocks(options)


def _broadcast(group: dist.ProcessGroup, tensors: Any, options: Any) -> LiveCall:
    return LiveCall("broadcast", group, tensors, tensors, _blocks(options), root=options.rootRank)


def _all_gather_signature(_: Any, tensor: Any, options: Any, /) -> tuple[object, ...]:
    return type(tensor), tensor.shape, tensor.dtype, _blocks(options)


def _all_gather(group: dist.ProcessGroup, output: Any, tensor: Any, options: Any) -> LiveCall:
    return LiveCall("all_gather", group, [tensor], [output], _blocks(options))


def _reduce_scatter_signature(output: Any, _: Any, options: Any, /) -> tuple[object, ...]:
    return type(output), output.shape, output.dtype, options.reduceOp.op.value, _blocks(options)


def _reduce_scatter(group: dist.ProcessGroup, output: Any, tensor: Any, options: Any) -> LiveCall:
    reduction = REDUCTIONS.get(options.reduceOp.op.value)
    return LiveCall("reduce_scatter", group, [tensor], [output], _blocks(options), reduction)


METHODS = (
    Method("allreduce_", ("allreduce",), _all_reduce_signature, _all_reduce),
    Method("broadcast_", ("broadcast",), _broadcast_signature, _broadcast),
    Method(
        "_allgather_base_",
        ("_allgather_base", "all_gather_single"),
        _all_gather_signature,
        _all_gather,
    ),
    Method(
        "_reduce_scatter_base_",
        ("_reduce_scatter_base", "reduce_scatter_single"),
        _reduce_scatter_signature,
        _reduce_scatter,
    ),
)
_SIMILAR_NAME = re.compile("all_?gather|reduce_?scatter|all_?reduce|broadcast")
_REACH_OTHER_OPERATORS = re.compile(r"allgather|reduce_scatter|\w+_coalesced")


def wrappers_are_enough() -> bool:
    """False on a torch with a method that we do not know, which might reach the same operators."""
    known = {name for method in METHODS for name in method.names}
    similar = filter(_SIMILAR_NAME.search, vars(dist.ProcessGroup))
    return all(name in known or _REACH_OTHER_OPERATORS.fullmatch(name) for name in similar)


def functional_operators() -> Iterator[Any]:
    """The functional collectives that may call one of the operators of `METHODS` from C++."""
    for name in _ALL_OPERATORS.get()():
        namespace, _, operator = name.partition("::")
        if namespace == "_c10d_functional" and _SIMILAR_NAME.search(operator):
            packet, _, overload = operator.partition(".")
            yield getattr(getattr(torch.ops._c10d_functional, packet), overload or "default")

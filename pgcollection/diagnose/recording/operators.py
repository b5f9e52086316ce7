"""Read the arguments of the operators that stand for collectives, sends and receives."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature

_FEATURE = Feature("record")
_FEATURE.needs("torch._C:ScriptObject._has_method")
_FEATURE.needs("torch._C:ScriptObject._get_method")

# operator: (our name, the argument that is read, the argument that is written)
OPERATORS = {
    "allreduce_": ("all_reduce", "tensors", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors", "tensors"),
    "reduce_": ("reduce", "tensors", "tensors"),
    "broadcast_": ("broadcast", "tensors", "tensors"),
    "allgather_": ("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": ("all_gather", "input_tensor", "output_tensor"),
    "allgather_coalesced_": ("all_gather", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs", "outputs"),
    "gather_": ("gather", "input_tensors", "output_tensors"),
    "gather_into_tensor_": ("gather", "input_tensor", "output_tensor"),
    "scatter_": ("scatter", "input_tensors", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": ("all_to_all", "input", "output"),
    "barrier": ("barrier", "", ""),
    "monitored_barrier_": ("monitored_barrier", "", ""),
    "send": ("send", "tensors", ""),
    "recv_": ("recv", "", "tensors"),
    "recv_any_source_": ("recv", "", "tensors"),
}
_REDUCTIONS = {name: op for name, op in vars(dist.ReduceOp.RedOpType).items() if name.isupper()}
_BY_CODE = {int(op): name for name, op in _REDUCTIONS.items()}
_BY_ID = {id(op): name for name, op in _REDUCTIONS.items()}  # Their own hash is slow.
_C10D = vars(c10d)
_CALLER_DEPTH = 4  # Above `Operator.signature`, `Recorder.calling` and the kernel.


class LiveCall(NamedTuple):
    """A call about to be made. `root` and `peer` are ranks within the group."""

    op: str
    group: dist.ProcessGroup
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    blocking: bool
    reduction: str | None
    root: int | None
    peer: int | None
    tag: int
    input_splits: Sequence[int]
    output_splits: Sequence[int]


class Operator:
    """Its arguments are its tensors, the group, the reduction if it has one, and plain options."""

    def __init__(self, name: str) -> None:
        self.op, self._read, self._written = OPERATORS[name]
        self.overload = getattr(torch.ops.c10d, name).default
        self._names = [argument.name for argument in self.overload._schema.arguments]
        self.group_index = self._names.index("process_group")
        self._reduces = "reduce_op" in self._names
        self._tensors = range(self.group_index)
        self._options = slice(self.group_index + 1 + self._reduces, None)
        self._takes_lists = "int[]" in str(self.overload._schema)

    def signature(self, args: tuple[Any, ...]) -> tuple[object, ...]:
        """Equal for calls on one group that differ only in their values. Cheaper than `read`."""
        signature = args[self._options]
        if self._takes_lists:  # They have no hash.
            signature = (repr(signature),)
        if self._reduces:
            signature += (_reduction(args[self.group_index + 1]),)
        for index in self._tensors:
            for tensor in _tensors(args[index]):
                signature += tensor.shape, tensor.dtype
        return signature

    def read(self, args: tuple[Any, ...]) -> LiveCall:
        given = dict(zip(self._names, args, strict=False))  # Torch leaves out trailing defaults.
        return LiveCall(
            op=self.op,
            group=dist.ProcessGroup.unbox(given["process_group"]),
            inputs=_tensors(given.get(self._read, [])),
            outputs=_tensors(given.get(self._written, [])),
            blocking=not given.get("async_op", self.op != "monitored_barrier"),
            reduction=_reduction(given["reduce_op"]) if self._reduces else None,
            root=given.get("root_rank"),
            peer=given.get("dst", given.get("src")),
            tag=given.get("tag", 0),
            input_splits=given.get("input_split_sizes", ()),
            output_splits=given.get("output_split_sizes", ()),
        )


def _reduction(boxed: Any) -> str | None:
    """The name of a reduction, which the dispatcher passes as a script object."""
    # Asking that object is slow, and `dist.all_reduce` and its kin know too.
    try:
        caller = sys._getframe(_CALLER_DEPTH)
        if caller.f_globals is _C10D:
            return _BY_ID[id(caller.f_locals["op"])]
    except (ValueError, KeyError):  # C++ calls on a thread of its own, or `op` is something else.
        pass
    if boxed._has_method("op"):
        return _BY_CODE.get(boxed._get_method("op")())
    # Old torch cannot be asked, and a dispatch mode may stand between us and such a function.
    caller, _ = stack.first_caller(lambda frame: frame.f_globals is not _C10D)
    return _BY_ID.get(id(caller.f_locals.get("op"))) if caller.f_globals is _C10D else None


def _tensors(argument: Any) -> Sequence[torch.Tensor]:
    if type(argument) is not list:
        return (argument,)
    if argument and type(argument[0]) is list:
        return [tensor for tensors in argument for tensor in tensors]
    return argument


def agreed_sizes(call: LiveCall) -> dict[str, object]:
    """The fields of a trace's line that say which sizes the members must agree on."""
    own, others = call.inputs, call.outputs
    if call.op in ("reduce_scatter", "scatter", "recv"):
        own, others = others, own
    if not own:
        return {}
    fields: dict[str, object] = {"dtype": str(own[0].dtype).removeprefix("torch.")}
    uneven = any(tensor.numel() != own[0].numel() for tensor in others)
    if call.op == "all_to_all":
        if uneven or len(own) > 1 or call.input_splits or call.output_splits:
            fields["sends"] = _elements(own, call.input_splits, call.group.size())
            fields["receives"] = _elements(others, call.output_splits, call.group.size())
        own = own[:1]
    elif uneven and len(others) > 1 == len(own) and call.op in ("all_gather", "reduce_scatter"):
        own = others  # NCCL allows uneven parts, if all members list the same ones.
    return fields | {"shapes": [tensor.shape for tensor in own]}


def _elements(tensors: Sequence[torch.Tensor], rows: Sequence[int], members: int) -> list[int]:
    """What one side of an all-to-all has for each member."""
    if len(tensors) != 1:
        return [tensor.numel() for tensor in tensors]
    if not rows:
        return [tensors[0].numel() // members] * members
    width = tensors[0].shape[1:].numel()
    return [row * width for row in rows]

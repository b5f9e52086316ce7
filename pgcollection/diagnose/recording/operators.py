"""Read the arguments of the operators that stand for collectives, sends and receives."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature

_FEATURE = Feature("record")
_ALL_OPERATORS = _FEATURE.needs("torch._C:_dispatch_get_all_op_names")
_FEATURE.needs("torch._C:ScriptObject._has_method")
_FEATURE.needs("torch._C:ScriptObject._get_method")

_OPERATOR = re.compile(
    r"c10d::_?(all(?:reduce|gather|toall)|reduce(?:_scatter)?|broadcast|gather|scatter|send|recv"
    r"|(?:monitored_)?barrier)\w*"
)
_SPELLINGS = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_REDUCTIONS = {name: op for name, op in vars(dist.ReduceOp.RedOpType).items() if name.isupper()}
_BY_CODE = {int(op): name for name, op in _REDUCTIONS.items()}
_BY_ID = {id(op): name for name, op in _REDUCTIONS.items()}  # Their own hash is slow.
_C10D = vars(c10d)
_CALLER_DEPTH = 4  # Above `Operator.signature`, `Recorder.calling` and the kernel.


class Operator:
    """Its arguments are the outputs, the inputs, the group, any reduction, and plain options."""

    def __init__(self, name: str, op: str) -> None:
        self.name, self.op = name.removeprefix("c10d::"), _SPELLINGS.get(op, op)
        self.overload = getattr(torch.ops.c10d, self.name).default
        self.arguments = [argument.name for argument in self.overload._schema.arguments]
        self.group_index = self.arguments.index("process_group")
        self._reduces = "reduce_op" in self.arguments
        self._options = slice(self.group_index + 1 + self._reduces, None)
        self._takes_lists = "int[]" in str(self.overload._schema)

    def signature(self, args: tuple[Any, ...]) -> tuple[object, ...]:
        """Equal for calls on one group that differ only in values. A `LiveCall` costs more."""
        signature = args[self._options]
        if self._takes_lists:  # They have no hash.
            signature = (repr(signature),)
        if self._reduces:
            signature += (_reduction(args[self.group_index + 1]),)
        for argument in args[: self.group_index]:
            for tensor in _tensors(argument):
                signature += tensor.shape, tensor.dtype
        return signature


def operators() -> list[Operator]:
    matches = map(_OPERATOR.fullmatch, _ALL_OPERATORS.get()())
    return [Operator(match[0], match[1]) for match in matches if match]


class LiveCall:
    """A call about to be made. `root` and `peer` are ranks within the group."""

    def __init__(self, operator: Operator, args: tuple[Any, ...]) -> None:
        given = dict(zip(operator.arguments, args, strict=False))  # Defaults are left out.
        self.op = op = operator.op
        self.group = dist.ProcessGroup.unbox(given["process_group"])
        self.outputs = () if op.endswith(("barrier", "send")) else _tensors(args[0])
        last = args[operator.group_index - 1]
        self.inputs = () if op.endswith(("barrier", "recv")) else _tensors(last)
        self.blocking = not given.get("async_op", op != "monitored_barrier")
        self.reduction = _reduction(given["reduce_op"]) if "reduce_op" in given else None
        self.root: int | None = given.get("root_rank")
        self.peer: int | None = given.get("dst", given.get("src"))
        self.tag: int = given.get("tag", 0)
        self.input_splits: Sequence[int] = given.get("input_split_sizes", ())
        self.output_splits: Sequence[int] = given.get("output_split_sizes", ())

    @property
    def own_tensors(self) -> Sequence[torch.Tensor]:
        """This rank's side of the call: one tensor, or several if calls were coalesced."""
        if self.op in ("reduce_scatter", "scatter", "recv"):
            return self.outputs
        return self.inputs[:1] if self.op == "all_to_all" else self.inputs

    def agreed_sizes(self) -> dict[str, object]:
        """The fields of a trace's line that say which sizes the members must agree on."""
        if not (tensors := self.own_tensors):
            return {}
        fields: dict[str, object] = {"dtype": str(tensors[0].dtype).removeprefix("torch.")}
        parts = max(self.inputs, self.outputs, key=len)
        is_uneven = len({tensor.numel() for tensor in (*self.inputs, *self.outputs)}) > 1
        if self.op == "all_to_all":
            if is_uneven or len(parts) > 1 or self.input_splits or self.output_splits:
                fields["sends"] = _elements(self.inputs, self.input_splits, self.group.size())
                fields["receives"] = _elements(self.outputs, self.output_splits, self.group.size())
        elif is_uneven and len(parts) > 1 == len(tensors) and self.op not in ("gather", "scatter"):
            tensors = parts  # NCCL allows uneven parts, if all members list the same ones.
        return fields | {"shapes": [tensor.shape for tensor in tensors]}


def _elements(tensors: Sequence[torch.Tensor], rows: Sequence[int], members: int) -> list[int]:
    """What one side of an all-to-all has for each member."""
    if len(tensors) != 1:
        return [tensor.numel() for tensor in tensors]
    if not rows:
        return [tensors[0].numel() // members] * members
    return [row * tensors[0].shape[1:].numel() for row in rows]


def _reduction(boxed: Any) -> str | None:
    """The name of a reduction, which the dispatcher passes as a script object."""
    try:  # Asking that object is slow, and `dist.all_reduce` and its kin know too.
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

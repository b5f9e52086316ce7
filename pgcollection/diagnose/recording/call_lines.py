"""What a trace says of one call: the sizes that its members must agree on, and its line."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pgcollection.diagnose.model import POINT_TO_POINT
from pgcollection.diagnose.recording.live_calls import LiveCall
from pgcollection.diagnose.recording.trace_writer import ChannelFields, encode


class RecordedGroup(NamedTuple):
    id: int
    ranks: Sequence[int]
    tagged: bool


def compared_tensors(call: LiveCall) -> Sequence[torch.Tensor]:
    """The tensors whose sizes must be the same on every member."""
    own, others = call.inputs, call.outputs
    if call.op in ("reduce_scatter", "scatter", "recv"):
        own, others = others, own
    if len(others) > 1 == len(own) and call.op in ("all_gather", "reduce_scatter"):
        size = own[0].numel()
        if any(tensor.numel() != size for tensor in others):
            return others  # NCCL allows uneven parts, if all members list the same ones.
    return own[:1] if call.op == "all_to_all" else own


def all_to_all_splits(call: LiveCall, members: int) -> tuple[tuple[int, ...], ...]:
    """The elements that an all-to-all sends to and takes from each member; () if cut evenly."""
    unsplit = len(call.inputs) == 1 and not call.input_splits and not call.output_splits
    if unsplit and call.inputs[0].numel() == call.outputs[0].numel():
        return ()
    return (
        _elements(call.inputs, call.input_splits, members),
        _elements(call.outputs, call.output_splits, members),
    )


def _elements(tensors: Sequence[torch.Tensor], rows: Sequence[int], count: int) -> tuple[int, ...]:
    if len(tensors) != 1:
        return tuple([tensor.numel() for tensor in tensors])
    if not rows:
        return (tensors[0].numel() // count,) * count
    width = tensors[0].shape[1:].numel()
    return tuple([row * width for row in rows])


def encode_call(
    call: LiveCall, group: RecordedGroup, dtype: torch.dtype | None, more: dict[str, object]
) -> tuple[bytes, ChannelFields]:
    def global_rank(rank: int | None) -> int | None:
        return group.ranks[rank] if rank is not None and 0 <= rank < len(group.ranks) else None

    channel: dict[str, object] = {"group": group.id}
    if call.op in POINT_TO_POINT:
        tag = call.tag if group.tagged else 0
        channel |= {"op": call.op, "peer": global_rank(call.peer), "tag": tag}
    fields = {"op": call.op, **channel, **more}
    fields["dtype"] = dtype and str(dtype).removeprefix("torch.")
    fields |= {"reduction": call.reduction, "root": global_rank(call.root)}
    for name, usual in (("blocking", True), ("batched", False), ("judged", True)):
        if getattr(call, name) != usual:
            fields[name] = not usual
    present = {name: value for name, value in fields.items() if value is not None}
    return encode("call", present), json.dumps(channel)

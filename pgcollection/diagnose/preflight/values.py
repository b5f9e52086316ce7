"""What a rank receives when it runs alone.

Each rank keeps the small tensors that it sends. A rank that runs later receives those, so flags,
lengths and pickled objects become real. Anything else is made up, and marked as such.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch

from pgcollection.diagnose.model import Channel
from pgcollection.diagnose.preflight import taint
from pgcollection.diagnose.preflight.runs import Message, RankRun, Runs
from pgcollection.diagnose.recording.operators import LiveCall
from pgcollection.diagnose.sites import current_site

# Scripts decide by integers and a few floats. Activations must not use up the room for those.
_FEW_FLOATS = 256
_MAX_MESSAGE_BYTES = 1 << 20
_ROOM = {"decisions": 8 << 20, "activations": 1 << 20}
_MAX_COUNTS = 1 << 16  # More integers than this are tokens, and not the sizes of splits.

_COMBINE: dict[str | None, Callable[..., torch.Tensor]] = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_Tensors = Sequence[torch.Tensor]


class MadeUpValues:
    def __init__(self, run: RankRun, others: Runs, *, varied: bool) -> None:
        """`varied` makes up other values, to show which calls depend on them."""
        self._run, self._others, self._varied = run, others, varied
        self._room = dict(_ROOM)
        self._last_sent: dict[object, torch.Tensor] = {}
        self._integers_read: set[int] = set()
        self._noise = torch.Generator().manual_seed(0)

    def on_read(self, tensor: torch.Tensor) -> None:
        self._run.reads.add(current_site())
        if tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= _MAX_COUNTS:
            self._integers_read.update(taint.peek(tensor.reshape(-1)))

    def perform(self, call: LiveCall, channel: Channel) -> None:
        """Make the channel's next call."""
        # Spotting the splits of an MoE layer now spares every MoE job a run with other values.
        splits = [call.input_splits, call.output_splits]
        for tensors in (call.inputs, call.outputs):  # A list of tensors is split too.
            if len(tensors) > 1 and call.op in ("all_gather", "reduce_scatter", "all_to_all"):
                splits.append([len(tensor) for tensor in tensors if tensor.dim()])
        if any(rows and self._integers_read.issuperset(rows) for rows in splits):
            self._run.unjudged.add((call.op, current_site()))
        if any(tensor.is_sparse for tensor in call.inputs):  # Not passed on: each keeps its own.
            self._run.has_guessed = True
            return
        # Through `.data`, since backends do not tell autograd that they write.
        call.inputs = [tensor.data for tensor in call.inputs]
        call.outputs = [tensor.data for tensor in call.outputs]
        for index in range(len(call.own_tensors)):  # A coalesced call has several.
            self._exchange(call, index, channel)

    def _exchange(self, call: LiveCall, index: int, channel: Channel) -> None:
        me, key = call.group.rank(), (channel, self._run.calls[channel], index)
        sent, ranks = _sent(call, index), channel.group.ranks
        own_is_real = not any(map(taint.is_marked, sent))
        own = sent[me % len(sent)] if sent else None
        if sent and len(ranks) > 1:
            self._send(key, sent, own_is_real)
        if call.op in ("send", "recv"):
            own = self._likely_shape(call, call.own_tensors[index])
        # Real members get one result from these calls. In the varied round ours do too, so that
        # they take one path: each leaves its own tensor aside and draws the same noise.
        if self._varied and len(ranks) > 1 and call.op in ("all_reduce", "all_gather", "broadcast"):
            own = None
            self._noise.manual_seed(self._run.calls[channel])

        for target, senders in _deliveries(call, index):
            values, is_real = [], True
            for sender in senders:
                if sender == me and own is not None:
                    values.append(own.reshape(-1))
                    is_real &= own_is_real
                elif message := self._message_of(ranks[sender], key):
                    values += _unpack(message, call, target)
                    is_real &= message.is_real
            if missing := len(senders) - len(values):
                summands = 1 if call.reduction in _COMBINE else missing
                values.append(self._guess(target, own, summands))
                is_real = False
            value = functools.reduce(_COMBINE.get(call.reduction, torch.add), values)
            if call.reduction == "AVG":
                value = (value / len(senders)).to(target.dtype)
            if self._varied and not is_real and (own is None or senders != [me]):
                value = _vary(value)
            self._deliver(value, target, is_real)

    def _send(self, key: object, parts: _Tensors, is_real: bool) -> None:
        size = sum(part.nbytes for part in parts)
        is_activation = parts[0].is_floating_point() and parts[0].numel() > _FEW_FLOATS
        purpose = "activations" if is_activation else "decisions"
        if size <= min(_MAX_MESSAGE_BYTES, self._room[purpose]) and (is_real or not is_activation):
            self._room[purpose] -= size
            dense = map(torch.Tensor.contiguous, parts)
            content = [ctypes.string_at(part.data_ptr(), part.nbytes) for part in dense]
            message = self._run.messages[key] = Message(content, str(parts[0].dtype), is_real)
            if self._message_of(self._run.rank, key) not in (None, message):
                self._run.revised.add(key)

    def _message_of(self, rank: int, key: object) -> Message | None:
        return self._others[rank].messages.get(key) if rank in self._others else None

    def _likely_shape(self, call: LiveCall, tensor: torch.Tensor) -> torch.Tensor | None:
        """Stages send shapes ahead of tensors. The last one sent on is a good guess at the next."""
        kind = call.group.group_name, tensor.dtype, tensor.shape
        if call.op == "send" and not tensor.is_floating_point() and tensor.numel() <= _FEW_FLOATS:
            self._last_sent[kind] = tensor.clone()
        return self._last_sent.get(kind)

    def _guess(self, like: torch.Tensor, own: torch.Tensor | None, senders: int) -> torch.Tensor:
        """The sum of what so many members sent. They are taken to have sent what this one did."""
        if own is not None and own.numel() == like.numel():
            guess = own.reshape(-1)
        elif like.is_floating_point():  # Not zeros, which a norm would turn into huge gradients.
            guess = torch.rand(like.numel(), generator=self._noise).to(like.dtype)
        else:
            guess = like.new_zeros(like.numel())
        return guess if senders == 1 else (guess * senders).to(like.dtype)

    def _deliver(self, value: torch.Tensor, target: torch.Tensor, is_real: bool) -> None:
        self._run.receipts += is_real and target.numel() <= _FEW_FLOATS
        self._run.has_guessed |= not is_real
        if fits := value.numel() == target.numel():
            target.copy_(value.reshape(target.shape))
        elif is_real and not self._varied:  # Varied counts need not fit the rank's own tokens.
            raise RuntimeError(
                f"this rank sends itself {value.numel()} elements and expects {target.numel()}"
            )
        taint.overwritten(target, marked=not (is_real and fits))


def _sent(call: LiveCall, index: int) -> _Tensors:
    """What this rank sends: nothing, one tensor for all members, or one for each."""
    if not call.inputs or (call.op == "broadcast" and call.root != call.group.rank()):
        return []
    if call.op in ("reduce_scatter", "scatter", "all_to_all"):
        return _cut(call, call.inputs, call.input_splits, index)
    return [call.inputs[index]]


def _deliveries(call: LiveCall, index: int) -> list[tuple[torch.Tensor, list[int]]]:
    """Each part of the output, with the members that it comes from."""
    me, count = call.group.rank(), call.group.size()
    if not call.outputs or (call.op in ("reduce", "gather") and call.root != me):
        return []
    if call.op in ("all_gather", "gather", "all_to_all"):
        parts = _cut(call, call.outputs, call.output_splits, index)
        return [(part, [member]) for member, part in enumerate(parts)]
    if "reduce" in call.op:  # Old torch may hide which reduction, and then it is taken for a sum.
        return [(call.outputs[index], list(range(count)))]
    source = call.peer if call.op == "recv" else call.root
    return [(call.outputs[index], [(me + 1) % count if source is None else source])]


def _cut(call: LiveCall, whole: _Tensors, splits: Sequence[int], index: int) -> _Tensors:
    """One part for each member, as views."""
    count, coalesced = call.group.size(), len(call.own_tensors)
    if splits:
        if len(splits) != count:
            raise RuntimeError(f"{len(splits)} split sizes were given for a group of {count}")
        return whole[0].split_with_sizes(splits)
    if len(whole) == count * coalesced:
        return whole[index::coalesced]
    total = whole[index].numel()
    size = total // count if call.op == "all_to_all" else call.own_tensors[index].numel()
    if total != count * size:
        raise RuntimeError(f"{call.op}: {total} elements are not {size} for each of {count} ranks")
    return whole[index].view(count, size).unbind()


def _unpack(message: Message, call: LiveCall, like: torch.Tensor) -> _Tensors:
    """This rank's part of the message, or nothing if that does not fit."""
    content = message.parts[call.group.rank() % len(message.parts)]
    if call.op == "all_gather" and like.dtype == torch.uint8:
        # Pickled objects are padded to the longest, which the sender may not have known yet.
        content = content[: like.nbytes].ljust(like.nbytes, b"\0")
    if (message.dtype, len(content)) != (str(like.dtype), like.nbytes):
        return []
    value = like.new_empty(like.numel())
    ctypes.memmove(value.data_ptr(), content, len(content))
    return [value]


def _vary(value: torch.Tensor) -> torch.Tensor:
    """Another value, of a kind that the script can still use: no sign or scale changes."""
    if value.dtype == torch.bool:
        return ~value
    if value.is_floating_point():
        return (value.float() / 3 + 1).to(value.dtype)
    return torch.where(value > 0, value - 1, value + 1)

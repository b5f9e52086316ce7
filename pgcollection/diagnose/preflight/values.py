"""What a rank receives when it runs alone.

Each rank keeps the small tensors that it sends. A rank that runs later receives those, so flags,
lengths and pickled objects become real. Anything else is made up, and marked as such.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from pgcollection.diagnose.model import Site
from pgcollection.diagnose.preflight import taint
from pgcollection.diagnose.preflight.files import FileChange
from pgcollection.diagnose.preflight.progress import Channel
from pgcollection.diagnose.preflight.store import StoreWrites
from pgcollection.diagnose.recording.operators import LiveCall
from pgcollection.diagnose.sites import current_site

# Scripts decide by integers and a few floats. Activations must not use up the room for those.
_FEW_FLOATS = 256
_MAX_MESSAGE_BYTES = 1 << 20
_ROOM = {"decisions": 8 << 20, "activations": 1 << 20}

_COMBINE: dict[str | None, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_TO_EACH_ITS_OWN = ("reduce_scatter", "scatter", "all_to_all")
_FROM_EACH = ("all_gather", "gather", "all_to_all")
_SAME_FOR_ALL = ("all_reduce", "all_gather", "broadcast")

Payload = list[torch.Tensor]
"""What goes from one member to one member: one tensor, or several if the call is coalesced."""


class Message(NamedTuple):
    payloads: list[list[bytes]]
    """One for each member, or one for all."""
    dtype: str
    real: bool


Key = tuple[Channel, int]
Messages = dict[Key, Message]


@dataclass
class Exchange:
    """What one run of a rank sent, and what it could not really know."""

    messages: Messages = field(default_factory=dict)
    real_receipts: int = 0
    """Of small tensors. While these grow from round to round, another round can tell more."""
    made_up_receipts: int = 0
    reads: Counter[Site] = field(default_factory=Counter)
    """Where made-up values reached Python, and so could steer the script."""
    unjudged: set[tuple[str, Site]] = field(default_factory=set)
    store: StoreWrites = field(default_factory=StoreWrites)
    files: list[FileChange] = field(default_factory=list)

    @property
    def has_guessed(self) -> bool:
        return bool(self.made_up_receipts or self.store.guesses)


class MadeUpValues:
    def __init__(self, messages_by_rank: Mapping[int, Messages], *, varied: bool) -> None:
        """`varied` makes up other values, to show which calls depend on them."""
        self.exchange = Exchange()
        self._others, self._varied = messages_by_rank, varied
        self._room = dict(_ROOM)
        self._latest: dict[object, torch.Tensor] = {}
        self._integers_read: set[int] = set()
        self._noise = torch.Generator().manual_seed(0)

    def on_read(self, tensor: torch.Tensor) -> None:
        self.exchange.reads[current_site()] += 1
        if tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= 1 << 16:
            self._integers_read.update(taint.peek(tensor).tolist())

    def inspect(self, call: LiveCall) -> None:
        """Spot the splits of an MoE layer now, which spares every MoE job a second run."""
        lists = [call.input_splits, call.output_splits]
        if call.op in ("all_gather", "reduce_scatter", "all_to_all"):
            for tensors in (call.inputs, call.outputs):
                lists += [[len(t) for t in tensors if t.dim()]] if len(tensors) > 1 else []
        if any(rows and self._integers_read.issuperset(rows) for rows in lists):
            self.exchange.unjudged.add((call.op, current_site()))

    def perform(self, call: LiveCall, key: Key) -> None:
        if not call.inputs and not call.outputs:
            return
        me, count = call.group.rank(), call.group.size()
        # Through `.data`, since backends do not tell autograd that they write.
        inputs = [tensor.data for tensor in call.inputs]
        outputs = [tensor.data for tensor in call.outputs]
        if any(tensor.is_sparse for tensor in inputs):  # Not passed on: each keeps its own.
            self.exchange.made_up_receipts += 1
            return
        real = not any(map(taint.is_marked, inputs))
        sent = _sent(call, inputs, outputs)
        if sent and count > 1:
            self._send(key, sent, real)
        own = _own_part(sent, me)
        if call.op in ("send", "recv"):
            own = self._remember_shapes(call, own or outputs)
        # Real members get one result from these calls. In the varied round ours do too, so that
        # they take one path: each leaves its own tensor aside and draws the same noise.
        alike = self._varied and count > 1 and call.op in _SAME_FOR_ALL
        if alike:
            own = []
            self._noise.manual_seed(key[1])
        for targets, senders in _deliveries(call, inputs, outputs):
            received: list[tuple[Payload | None, bool]] = []
            for sender in senders:
                if sender == me and not alike:
                    received.append((own, real))
                else:
                    received.append(self._fetch(call, key, sender, targets))
            own_only = senders == [me] and not alike
            self._deliver(targets, received, own, call.reduction, own_only=own_only)

    def _remember_shapes(self, call: LiveCall, payload: Payload) -> Payload:
        """Stages send shapes ahead of tensors. The last one sent on is a good guess at the next."""
        tensor = payload[0]
        if tensor.is_floating_point() or tensor.numel() > _FEW_FLOATS:
            return []
        kind = call.group.group_name, tensor.dtype, tensor.shape
        if call.op == "send":
            self._latest[kind] = tensor.clone()
        return [self._latest[kind]] if kind in self._latest else []

    def _send(self, key: Key, payloads: list[Payload], real: bool) -> None:
        tensors = [tensor for payload in payloads for tensor in payload]
        size = sum(tensor.nbytes for tensor in tensors)
        floats = sum(tensor.numel() for tensor in payloads[0] if tensor.is_floating_point())
        is_activation = floats > _FEW_FLOATS
        purpose = "activations" if is_activation else "decisions"
        if size > min(_MAX_MESSAGE_BYTES, self._room[purpose]) or (is_activation and not real):
            return
        self._room[purpose] -= size
        content = [[_to_bytes(tensor) for tensor in payload] for payload in payloads]
        self.exchange.messages[key] = Message(content, str(tensors[0].dtype), real)

    def _fetch(
        self, call: LiveCall, key: Key, sender: int, like: Payload
    ) -> tuple[Payload | None, bool]:
        message = self._others.get(dist.get_global_rank(call.group, sender), {}).get(key)
        if message is None or message.dtype != str(like[0].dtype):
            return None, False
        content = message.payloads[call.group.rank() % len(message.payloads)]
        if call.op == "all_gather" and like[0].dtype == torch.uint8:
            # Pickled objects are padded to the longest, which the sender may not have known yet.
            content = [content[0][: like[0].nbytes].ljust(like[0].nbytes, b"\0"), *content[1:]]
        if [len(item) for item in content] != [tensor.nbytes for tensor in like]:
            return None, False
        return [_from_bytes(item, t) for item, t in zip(content, like, strict=True)], message.real

    def _deliver(
        self,
        targets: Payload,
        received: Sequence[tuple[Payload | None, bool]],
        own: Payload,
        reduction: str | None,
        *,
        own_only: bool,
    ) -> None:
        real = all(is_real for _, is_real in received)
        self.exchange.real_receipts += real and targets[0].numel() <= _FEW_FLOATS
        self.exchange.made_up_receipts += not real
        for index, target in enumerate(targets):
            # A missing member is taken to have sent what this one did.
            guess = self._guess(target, own[index] if index < len(own) else None)
            values = [guess if payload is None else payload[index] for payload, _ in received]
            value = _reduce(values, reduction) if reduction else values[0]
            if self._varied and not real and not own_only:
                value = _vary(value)
            if fits := value.numel() == target.numel():
                target.copy_(value.reshape(target.shape))
            elif real and not self._varied:  # Varied counts need not fit the rank's own tokens.
                raise RuntimeError(
                    f"this rank sends itself {value.numel()} elements and expects {target.numel()}"
                )
            taint.overwritten(target, marked=not (real and fits))

    def _guess(self, target: torch.Tensor, own: torch.Tensor | None) -> torch.Tensor:
        if own is not None and own.numel() == target.numel():
            return own
        if not target.is_floating_point():
            return torch.zeros_like(target)
        # Not zeros, which a normalisation would turn into huge gradients.
        return torch.rand(target.shape, generator=self._noise).to(target.dtype)


def _deliveries(
    call: LiveCall, inputs: Payload, outputs: Payload
) -> Iterator[tuple[Payload, list[int]]]:
    """Each part of the output, with the members that it comes from."""
    me, count = call.group.rank(), call.group.size()
    if not outputs or (call.op in ("reduce", "gather") and call.root != me):
        return
    if call.op in _FROM_EACH:
        for member, payload in enumerate(_payloads(call, outputs, inputs, call.output_splits)):
            yield payload, [member]
    elif call.reduction:
        yield outputs, list(range(count))
    else:
        source = call.peer if call.op == "recv" else call.root
        yield outputs, [(me + 1) % count if source is None else source]


def _sent(call: LiveCall, inputs: Payload, outputs: Payload) -> list[Payload]:
    """What this rank sends: nothing, one payload for all members, or one for each."""
    if not inputs or (call.op == "broadcast" and call.root != call.group.rank()):
        return []
    if call.op in _TO_EACH_ITS_OWN:
        return _payloads(call, inputs, outputs, call.input_splits)
    return [inputs]


def _own_part(sent: list[Payload], member: int) -> Payload:
    if len(sent) > 1:
        return sent[member]
    return sent[0] if sent else []


def _payloads(
    call: LiveCall, whole: Payload, other_side: Payload, splits: Sequence[int]
) -> list[Payload]:
    """`whole` cut into one payload for each member, as views."""
    count = call.group.size()
    if splits:
        if len(splits) != count:
            raise RuntimeError(f"{len(splits)} split sizes were given for a group of {count}")
        return [[part] for part in whole[0].split(list(splits))]
    if call.op == "all_to_all" and len(whole) == count:
        return [[tensor] for tensor in whole]
    if len(whole) == count * len(other_side):
        step = len(other_side)
        return [whole[start : start + step] for start in range(0, len(whole), step)]
    for tensor, part in zip(whole, other_side, strict=True):
        size = tensor.numel() // count if call.op == "all_to_all" else part.numel()
        if tensor.numel() != count * size:
            raise RuntimeError(
                f"{call.op}: {tensor.numel()} elements are not {size} for each of {count} ranks"
            )
    rows = [tensor.view(count, tensor.numel() // count) for tensor in whole]
    return [[tensor[member] for tensor in rows] for member in range(count)]


def _reduce(values: list[torch.Tensor], reduction: str) -> torch.Tensor:
    shaped = [value.reshape(-1) for value in values[:1]]
    if reduction in _COMBINE or values[0].dtype == torch.bool:
        shaped += [value.reshape(-1) for value in values[1:] if value is not values[0]]
        return functools.reduce(_COMBINE.get(reduction, torch.add), shaped)
    # In a large group nearly all are the one guess, which need not be added a thousand times.
    distinct = {id(value): value.reshape(-1) for value in values}
    times = Counter(map(id, values))
    total = functools.reduce(torch.add, (distinct[key] * times[key] for key in distinct))
    return (total / len(values)).to(total.dtype) if reduction == "AVG" else total


def _vary(value: torch.Tensor) -> torch.Tensor:
    """Another value, of a kind that the script can still use: no sign or scale changes."""
    if value.dtype == torch.bool:
        return ~value
    if value.is_floating_point():
        return (value.float() / 3 + 1).to(value.dtype)
    return torch.where(value > 0, value - 1, value + 1)


def _to_bytes(tensor: torch.Tensor) -> bytes:
    content: bytes = taint.peek(tensor.reshape(-1).contiguous().view(torch.uint8)).tobytes()
    return content


def _from_bytes(content: bytes, like: torch.Tensor) -> torch.Tensor:
    if not content:
        return torch.empty(0, dtype=like.dtype)
    return torch.frombuffer(bytearray(content), dtype=like.dtype)

"""`direct`: each slice goes from one rank that has it straight to each rank that needs it."""

from collections.abc import Iterator, Sequence

import torch

from pgcollection.sync.backends.communicator import Communicator
from pgcollection.sync.backends.copies import Copies, FlatBuffer, Tensors
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.layout.regions import Memory
from pgcollection.sync.planning.messages import SliceMessage, Traffic, sent_by
from pgcollection.sync.planning.plan import Stage


class DirectBackend:
    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        self._stages, self._context = stages, context
        self.communicator = Communicator(context, "direct", context.plan.network_ranks)

    def connect(self) -> None:
        self.communicator.connect()

    def bind(self, source: Memory, target: Memory) -> None:
        self._bound = []
        for stage in self._stages:
            exchange = PointToPoint(stage.traffic, source, target, self.communicator)
            self._bound.append((self._context.bucket(stage), exchange))

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        for bucket, exchange in self._bound:
            received = bucket.allocate()
            exchange.run(source, {**target, **received})
            yield received

    def close(self, *, abort: bool) -> None:
        self.communicator.close(abort=abort)


class PointToPoint:
    """This rank's local copies, sends and receives in one stage."""

    def __init__(
        self, traffic: Traffic, source: Memory, target: Memory, communicator: Communicator
    ) -> None:
        own = (item for local in traffic.local for item in local.slices)
        self._local = Copies.between(target, source, own)
        self._rounds = []
        for messages in traffic.rounds:
            buffers = [
                FlatBuffer(sent.slices, sent.dtype, communicator.device, source, outgoing=True)
                for sent in sent_by(communicator.rank, messages)
            ]
            self._rounds.append((Round(messages, target, communicator), buffers))

    def run(self, source: Tensors, target: Tensors) -> None:
        self._local.run(target, source)
        for one_round, buffers in self._rounds:
            one_round.run([buffer.pack(source) for buffer in buffers], target)


class Round:
    """Sends and receives that this rank posts together."""

    def __init__(
        self, messages: Sequence[SliceMessage], target: Memory, communicator: Communicator
    ) -> None:
        self._communicator = communicator
        self._sent = sent_by(communicator.rank, messages)
        self._incoming = []
        for message in messages:
            sender, receiver = message.hops[0]
            if receiver == communicator.rank:
                buffer = FlatBuffer(
                    message.slices, message.dtype, communicator.device, target, outgoing=False
                )
                self._incoming.append((buffer, sender))

    def run(self, packed: Sequence[torch.Tensor], target: Tensors) -> None:
        """``packed`` has the contents of each message that this rank sends."""
        sends = []
        for message, contents in zip(self._sent, packed, strict=True):
            sends += [(contents, receiver) for _, receiver in message.hops]
        receives = [(buffer.tensor(target), sender) for buffer, sender in self._incoming]
        self._communicator.wait(self._communicator.exchange(sends, receives))
        for (buffer, _), (received, _) in zip(self._incoming, receives, strict=True):
            buffer.unpack(received, target)

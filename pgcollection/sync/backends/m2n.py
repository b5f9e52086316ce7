"""`nccl-m2n`: NVIDIA's library reshards each weight from one mesh of ranks to another."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from pgcollection.ranks.agreement import Peers
from pgcollection.sync.agreement import collect
from pgcollection.sync.backends.copies import FlatBuffer, Tensors, torch_dtype
from pgcollection.sync.backends.m2n_binding import M2NBinding, M2NUnavailable, Operand
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.layout.regions import Slice
from pgcollection.sync.planning.meshes import RankMesh, Reshard
from pgcollection.sync.planning.plan import Stage


class _M2NCall(NamedTuple):
    """M2N wants contiguous tiles. A buffer is None on ranks outside its mesh."""

    reshard: Reshard
    outgoing: FlatBuffer | None
    incoming: FlatBuffer | None


class M2NBackend:
    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        assert context.m2n is not None
        self._context, self._binding = context, context.m2n
        self._stages = []
        for stage in stages:
            groups = [list(map(self._prepare, reshards)) for reshards in stage.reshards]
            self._stages.append((context.bucket(stage), groups))

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        for bucket, groups in self._stages:
            received = bucket.allocate()
            for calls in groups:
                self._run_group(calls, source, {**target, **received})
            yield received

    def _prepare(self, reshard: Reshard) -> _M2NCall:
        context, communicator = self._context, self._context.communicator

        def buffer(mesh: RankMesh, outgoing: bool) -> FlatBuffer | None:
            box = mesh.tile(communicator.rank)
            if box is None:
                return None
            memory = context.source if outgoing else context.target
            slices = [Slice(reshard.weight, box)]
            return FlatBuffer(slices, reshard.dtype, communicator.device, memory, outgoing=outgoing)

        return _M2NCall(reshard, buffer(reshard.source, True), buffer(reshard.target, False))

    def _run_group(self, calls: Sequence[_M2NCall], source: Tensors, target: Tensors) -> None:
        tiles = []  # alive until the stream has run the calls
        with self._binding.group():
            for reshard, outgoing, incoming in calls:
                sent = outgoing.pack(source) if outgoing else None
                received = incoming.tensor(target) if incoming else None
                tiles.append((sent, received))
                operands = _operand(sent, reshard.source), _operand(received, reshard.target)
                self._binding.reshard(*operands, torch_dtype(reshard.dtype))
        communicator = self._context.communicator
        communicator.deadline.wait_for_stream(communicator.device)
        for call, (_, received) in zip(calls, tiles, strict=True):
            if call.incoming and received is not None:
                call.incoming.unpack(received, target)


def connect_m2n(peers: Peers, device: torch.device) -> tuple[M2NBinding | None, str | None]:
    """Collective: a connected binding on every rank, or none and the reason on every rank."""
    binding, problem, unique_id = None, None, ""
    try:
        binding = M2NBinding(device)
        unique_id = binding.unique_id().hex() if peers.rank == 0 else ""
    except M2NUnavailable as reason:
        problem = str(reason)
    obstacles = collect(peers, problem)
    if binding and not obstacles:
        try:
            binding.connect(bytes.fromhex(peers.gather(unique_id)[0]), peers.rank, len(peers.ranks))
        except M2NUnavailable as reason:
            problem = str(reason)
        obstacles = collect(peers, problem)
    if not obstacles:
        return binding, None
    if binding:
        binding.close()
    return None, "; ".join(obstacles)


def _operand(flat: torch.Tensor | None, mesh: RankMesh) -> Operand:
    tile = None if flat is None else flat.view(mesh.local_shape)
    return Operand(tile, mesh.start, mesh.dims, mesh.placements, mesh.local_shape)

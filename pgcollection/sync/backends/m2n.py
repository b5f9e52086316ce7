"""`nccl-m2n`: NVIDIA's library reshards each weight from one mesh of ranks to another.

Its binding is ``nccl.m2n`` of nccl-extensions 0.1, over NCCL4Py.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch

from pgcollection.sync.backends.copies import FlatBuffer, Tensors, torch_dtype
from pgcollection.sync.backends.protocol import RankContext
from pgcollection.sync.errors import LayoutError
from pgcollection.sync.layout.regions import Memory, Slice
from pgcollection.sync.planning.meshes import RankMesh, Reshard
from pgcollection.sync.planning.plan import Stage

_OLDEST_NCCL = (2, 30, 5)


class _M2NCall(NamedTuple):
    """M2N wants contiguous tiles. A buffer is None on ranks outside its mesh."""

    reshard: Reshard
    outgoing: FlatBuffer | None
    incoming: FlatBuffer | None


class M2NBackend:
    """It has the library's handle, and one communicator over all ranks."""

    def __init__(self, stages: Sequence[Stage], context: RankContext) -> None:
        self._stages, self._context = stages, context
        self._id_key = f"{context.prefix}/m2n"
        self._handle: Any = None
        self._comm: Any = None
        self._is_busy = False

    def connect(self) -> None:
        self._context.connect_all_or_none("nccl-m2n", self._load_library, self._make_communicator)

    def bind(self, source: Memory, target: Memory) -> None:
        self._bound = []
        for stage in self._stages:
            groups = []
            for reshards in stage.reshards:
                groups.append([self._prepare(reshard, source, target) for reshard in reshards])
            self._bound.append((self._context.bucket(stage), groups))

    def run(self, source: Tensors, target: Tensors) -> Iterator[Tensors]:
        for bucket, groups in self._bound:
            received = bucket.allocate()
            for calls in groups:
                self._run_group(calls, source, {**target, **received})
            yield received

    def close(self, *, abort: bool) -> None:
        handle, comm, self._handle, self._comm = self._handle, self._comm, None, None
        if handle is not None and not self._is_busy:  # or it would wait for a lost peer
            handle.destroy()
        if comm is not None:
            (comm.abort if abort else comm.destroy)()

    def _load_library(self) -> None:
        try:
            self._core, self._m2n = import_module("nccl.core"), import_module("nccl.m2n")
        except ImportError as error:
            raise LayoutError(
                f"the M2N binding cannot be imported ({error}): pip install 'pgcollection[m2n]'"
            ) from error
        _check_device(self._context.message_device)
        versions = self._core.get_version()
        found, built_for = versions.libnccl.version, versions.nccl_bindings
        if tuple(found.release) < _OLDEST_NCCL:
            raise LayoutError(f"M2N needs NCCL {'.'.join(map(str, _OLDEST_NCCL))}, not {found}")
        if tuple(found.release) < tuple(built_for.release):  # NCCL would refuse it later
            raise LayoutError(
                f"nccl4py is built for NCCL {built_for}, but torch has loaded {found}: "
                "pip install 'pgcollection[m2n]' has one that fits"
            )
        self._handle = self._m2n.init()
        if self._context.rank == 0:
            self._context.watchdog.store.set(self._id_key, bytes(self._core.get_unique_id()).hex())

    def _make_communicator(self) -> None:
        context = self._context
        unique_id = bytes.fromhex(context.watchdog.store.get(self._id_key).decode())
        identity, size = self._core.UniqueId.from_bytes(unique_id), len(context.peers.ranks)
        comm = self._comm = self._core.Communicator.init(size, context.rank, identity)
        # Ranks that all share one NVLink domain need no network.
        reachable = comm.n_lsa_teams == 1 or comm.gin_type or comm.railed_gin_type
        if not (comm.device_api_support and reachable):
            raise LayoutError("M2N needs NCCL's device API and GPU-initiated networking")

    def _prepare(self, reshard: Reshard, source: Memory, target: Memory) -> _M2NCall:
        def buffer(mesh: RankMesh, memory: Memory) -> FlatBuffer | None:
            box = mesh.tile(self._context.rank)
            if box is None:
                return None
            slices, device = [Slice(reshard.weight, box)], self._context.message_device
            return FlatBuffer(slices, reshard.dtype, device, memory, outgoing=memory is source)

        return _M2NCall(reshard, buffer(reshard.source, source), buffer(reshard.target, target))

    def _run_group(self, calls: Sequence[_M2NCall], source: Tensors, target: Tensors) -> None:
        tiles = []  # alive until the stream has run the calls
        self._is_busy = True
        with self._m2n.group():
            for reshard, outgoing, incoming in calls:
                sent = outgoing.pack(source) if outgoing else None
                received = incoming.tensor(target) if incoming else None
                tiles.append((sent, received))
                self._enqueue(reshard, sent, received)
        self._context.watchdog.wait_for_stream(self._context.message_device)
        self._is_busy = False
        for call, (_, received) in zip(calls, tiles, strict=True):
            if call.incoming and received is not None:
                call.incoming.unpack(received, target)

    def _enqueue(
        self, reshard: Reshard, sent: torch.Tensor | None, received: torch.Tensor | None
    ) -> None:
        """Every rank gives the geometry of both sides, and only a mesh's own ranks a tensor."""
        m2n, tiles, geometry = self._m2n, [], dict[str, object]()
        for side, mesh, flat in (("src", reshard.source, sent), ("dst", reshard.target, received)):
            tiles.append(None if flat is None else flat.view(mesh.local_shape))
            geometry[f"{side}_mesh"] = m2n.Mesh(mesh.dims, start_rank=mesh.start)
            geometry[f"{side}_placements"] = [
                m2n.Replicate() if dim is None else m2n.Shard(dim) for dim in mesh.placements
            ]
            geometry[f"{side}_local_shape"] = mesh.local_shape
            geometry[f"{side}_dtype"] = torch_dtype(reshard.dtype)
        m2n.reshard(*tiles, self._comm, _current_stream(), **geometry, handle=self._handle)


def _check_device(device: torch.device) -> None:
    if device.type != "cuda":
        raise LayoutError("M2N needs GPUs, and this job does not use NCCL")


def _current_stream() -> torch.cuda.Stream:
    return torch.cuda.current_stream()

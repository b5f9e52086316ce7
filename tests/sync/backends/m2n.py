"""NCCL M2N for ranks with no GPU: its native library is played by collectives on the default group.

`stand_in()` replaces the whole binding. `real_binding()` keeps NVIDIA's Python layer, with its
signatures, its checks and its C structs, and replaces only the calls into the libraries.
"""

import dataclasses
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec, patch

import numpy as np
import torch
import torch.distributed as dist
from packaging.version import Version

_CAPABLE = {"device_api_support": True, "n_lsa_teams": 2, "gin_type": 3, "railed_gin_type": 0}


class Library:
    """Holds calls back until their group ends, then checks the contract in nccl_m2n.h."""

    def __init__(self):
        self.pending, self.calls = [], 0

    def record(self, source, target):
        """Each is (tensor or None, start rank, mesh dims, sharded dim or None per axis, shape)."""
        self.pending.append((source, target))
        self.calls += 1

    def submit(self):
        calls, self.pending = self.pending, []
        geometry = [(source[1:], target[1:]) for source, target in calls]
        data = [None if source[0] is None else _bytes(source[0]).cpu() for source, _ in calls]
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (geometry, data))
        assert all(theirs == geometry for theirs, _ in everyone)
        for n, (source, target) in enumerate(calls):
            (have, shape), (need, target_shape) = _tiles(source), _tiles(target)
            assert shape == target_shape
            assert not have.keys() & need.keys()
            if dist.get_rank() in need:
                tiles = {rank: everyone[rank][1][n] for rank in have}
                whole = torch.empty(*shape, target[0].element_size(), dtype=torch.uint8)
                for rank, index in have.items():
                    whole[index] = tiles[rank]
                _bytes(target[0]).copy_(whole[need[dist.get_rank()]])


def _bytes(tensor):
    return tensor.view(-1).view(torch.uint8).view(*tensor.shape, -1)


def _tiles(operand):
    tensor, start, dims, placements, local = operand
    shape, tiles = list(local), {}
    for count, dim in zip(dims, placements, strict=True):
        if dim is not None:
            shape[dim] *= count
    for rank, coordinates in enumerate(np.ndindex(*dims), start):
        index = [slice(None)] * len(local)
        for n, dim in zip(coordinates, placements, strict=True):
            if dim is not None:
                index[dim] = slice(n * local[dim], (n + 1) * local[dim])
        tiles[rank] = tuple(index)
    assert (tensor is not None) == (dist.get_rank() in tiles)
    assert tensor is None or (tensor.is_contiguous() and tuple(tensor.shape) == tuple(local))
    return tiles, shape


@contextmanager
def _as_if_on_a_gpu():
    with (
        patch("pgcollection.sync.backends.m2n._check_device"),
        patch("pgcollection.sync.backends.m2n._current_stream") as stream,
    ):
        stream.return_value = SimpleNamespace(cuda_stream=0x57)
        yield


@contextmanager
def stand_in(nccl="2.30.7", built_for="2.30.7", **communicator):
    library = Library()

    def reshard(src, dst, comm, stream, *, handle, **arguments):
        def operand(side, tensor):
            geometry = (arguments[f"{side}_placements"], arguments[f"{side}_local_shape"])
            assert tensor is None or tensor.dtype == arguments[f"{side}_dtype"]
            return tensor, *arguments[f"{side}_mesh"], *geometry

        library.record(operand("src", src), operand("dst", dst))

    @contextmanager
    def group():
        yield
        library.submit()

    m2n = SimpleNamespace(
        init=Mock(),
        group=group,
        reshard=reshard,
        Mesh=lambda dims, start_rank: (start_rank, dims),
        Shard=lambda dim: dim,
        Replicate=lambda: None,
    )
    core = Mock(get_unique_id=lambda: b"id")
    core.get_version().libnccl.version = Version(nccl)
    core.get_version().nccl_bindings = Version(built_for)
    core.Communicator.init.return_value = Mock(**_CAPABLE | communicator)
    with _as_if_on_a_gpu(), patch.dict(sys.modules, {"nccl.core": core, "nccl.m2n": m2n}):
        yield library


@contextmanager
def real_binding():
    core, m2n = import_module("nccl.core"), import_module("nccl.m2n")
    native, library = import_module("nccl._extensions.bindings.nccl_m2n"), Library()
    communicator = create_autospec(core.Communicator, instance=True, spec_set=True)
    communicator.configure_mock(ptr=0xC0, **_CAPABLE)
    checked_reshard = m2n.Handle.reshard
    # A CPU build of torch brings no libnccl to report on.
    loaded = core.LibraryInfo(core.get_version().nccl_bindings, None, None)
    versions = dataclasses.replace(core.get_version(), libnccl=loaded)

    def operand(tensor):
        mesh = tensor.mesh
        dims = [None if dim < 0 else dim for dim in tensor.placements]
        return tensor.buffer, mesh.start_rank, mesh.dims, dims, tensor.local_shape

    def reshard(handle, comm, src, dst, *, stream):
        checked_reshard(handle, comm, src, dst, stream=stream)
        handle_pointer, comm_pointer, _, _, stream_pointer = native.reshard.call_args.args
        assert (handle_pointer, comm_pointer, stream_pointer) == (0xA1, 0xC0, 0x57)
        library.record(operand(src), operand(dst))

    stubs = {"init": Mock(return_value=0xA1), "group_end": library.submit}
    stubs |= {name: Mock() for name in ("finalize", "group_start", "group_abort", "reshard")}
    with ExitStack() as stack:
        for context in (
            _as_if_on_a_gpu(),
            patch.multiple(native, **stubs),
            patch.object(m2n.Handle, "reshard", reshard),
            patch.object(core, "get_version", autospec=True, return_value=versions),
            patch.object(core, "get_unique_id", autospec=True, return_value=core.UniqueId()),
            patch.object(core.Communicator, "init", autospec=True, return_value=communicator),
        ):
            stack.enter_context(context)
        yield library

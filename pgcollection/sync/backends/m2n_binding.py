"""NVIDIA's binding of NCCL M2N: ``nccl.m2n`` of nccl-extensions 0.1, over NCCL4Py."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, NamedTuple

import torch

_OLDEST_NCCL = (2, 30, 5)


class M2NUnavailable(Exception):
    """Why this rank cannot use M2N."""


class Operand(NamedTuple):
    """One side of a call. Every rank gives the geometry, and only the mesh's ranks a tensor."""

    tensor: torch.Tensor | None
    start_rank: int
    dims: Sequence[int]
    placements: Sequence[int | None]
    local_shape: Sequence[int]


class M2NBinding:
    """The library's handle and one communicator over the whole job."""

    def __init__(self, device: torch.device) -> None:
        """Load the library on this rank alone, or raise M2NUnavailable."""
        try:
            self._core, self._m2n = import_module("nccl.core"), import_module("nccl.m2n")
        except ImportError as error:
            raise M2NUnavailable(
                f"the M2N binding cannot be imported ({error}): pip install 'pgcollection[m2n]'"
            ) from error
        _check_device(device)
        self._comm: Any = None
        try:
            self._check_version()
            self._handle = self._m2n.init()
        except M2NUnavailable:
            raise
        except Exception as error:  # the binding's errors have no common base
            raise M2NUnavailable(f"the M2N library does not start: {error}") from error

    def unique_id(self) -> bytes:
        return bytes(self._core.get_unique_id())

    def connect(self, unique_id: bytes, rank: int, world_size: int) -> None:
        """Collective. Raises M2NUnavailable if the network is not one that M2N can use."""
        try:
            identity = self._core.UniqueId.from_bytes(unique_id)
            comm = self._comm = self._core.Communicator.init(world_size, rank, identity)
            # Ranks that all share one NVLink domain need no network.
            reachable = comm.n_lsa_teams == 1 or comm.gin_type or comm.railed_gin_type
            usable = comm.device_api_support and reachable
        except Exception as error:
            raise M2NUnavailable(f"M2N's communicator cannot be made: {error}") from error
        if not usable:
            raise M2NUnavailable("M2N needs NCCL's device API and GPU-initiated networking")

    def group(self) -> AbstractContextManager[None]:
        """Calls made inside are submitted together at its end."""
        context: AbstractContextManager[None] = self._m2n.group()
        return context

    def reshard(self, source: Operand, target: Operand, dtype: torch.dtype) -> None:
        """Enqueue one tensor on the current stream."""
        self._m2n.reshard(
            source.tensor,
            target.tensor,
            self._comm,
            torch.cuda.current_stream(),
            **self._geometry("src", source, dtype),
            **self._geometry("dst", target, dtype),
            handle=self._handle,
        )

    def close(self) -> None:
        self._handle.destroy()
        if self._comm is not None:
            self._comm.destroy()

    def abort(self) -> None:
        if self._comm is not None:
            self._comm.abort()

    def _geometry(self, side: str, operand: Operand, dtype: torch.dtype) -> dict[str, object]:
        m2n = self._m2n
        return {
            f"{side}_mesh": m2n.Mesh(operand.dims, start_rank=operand.start_rank),
            f"{side}_placements": [
                m2n.Replicate() if dim is None else m2n.Shard(dim) for dim in operand.placements
            ],
            f"{side}_local_shape": operand.local_shape,
            f"{side}_dtype": dtype,
        }

    def _check_version(self) -> None:
        info = self._core.get_version()
        # NCCL4Py 0.6 renamed the field.
        found = info.libnccl.version if hasattr(info, "libnccl") else info.nccl_version
        if tuple(found.release) < _OLDEST_NCCL:
            raise M2NUnavailable(f"M2N needs NCCL {'.'.join(map(str, _OLDEST_NCCL))}, not {found}")


def _check_device(device: torch.device) -> None:
    if device.type != "cuda":
        raise M2NUnavailable("M2N needs GPUs, and this job does not use NCCL")

"""Copy tensors fast, and reach the memory of the host or of another process from a GPU."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from pgcollection.compat.patches import Feature

_FEATURE = Feature("A weight sync")
_COPY_ALL = _FEATURE.needs("torch:_foreach_copy_")
_STORAGE_AT = _FEATURE.needs("torch._C:_construct_storage_from_data_pointer")
_SHARE = _FEATURE.needs("torch:UntypedStorage._share_cuda_")
_OPEN_SHARED = _FEATURE.needs("torch:UntypedStorage._new_shared_cuda")

#: What another process needs to map one allocation, as JSON.
IpcHandle = list[Any]


def copy_all(destinations: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """A few kernels in all, if every tensor is contiguous and of one dtype on one GPU."""
    _COPY_ALL.get()(destinations, values)


def copy_one(destination: torch.Tensor, value: torch.Tensor) -> None:
    """A copy to a GPU is only queued on its stream."""
    if destination.is_cuda and value.is_cpu:
        is_plain = value.is_contiguous() and destination.is_contiguous()
        if not (is_plain and value.dtype == destination.dtype) and value.is_pinned():
            # torch would gather or cast on the CPU first. A GPU can read pinned memory itself.
            storage = alias(value.untyped_storage(), destination.device)
            value = view_of(
                storage, value.dtype, value.storage_offset(), value.shape, value.stride()
            )
    destination.copy_(value, non_blocking=destination.is_cuda)


def view_of(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    """``geometry`` is an offset, a shape and strides."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def gpu_identity(device: torch.device) -> str | None:
    """Equal in processes that share a GPU, unless they pose to NCCL as different hosts."""
    if device.type != "cuda":
        return None
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def frees_so_far(device: torch.device) -> int:
    """How often this process has given GPU memory back to the driver."""
    count: int = torch.cuda.memory_stats_as_nested_dict(device)["num_device_free"]
    return count


def share(storage: torch.UntypedStorage) -> IpcHandle:
    """A handle for one other process. The memory stays allocated until that has let go of it."""
    _, *fields = _SHARE.of(storage)()
    return [{"hex": f.hex()} if isinstance(f, bytes) else f for f in fields]


def open_shared(handle: IpcHandle, device: torch.device) -> torch.UntypedStorage:
    """The mapping lasts as long as the storage. The GPU's number may differ between processes."""
    fields = [bytes.fromhex(f["hex"]) if isinstance(f, dict) else f for f in handle]
    storage: torch.UntypedStorage = _OPEN_SHARED.get()(device.index, *fields)
    return storage


def alias(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    """The same memory, as that of this device. It owns nothing."""
    same: torch.UntypedStorage = _STORAGE_AT.get()(storage.data_ptr(), device, storage.nbytes())
    return same

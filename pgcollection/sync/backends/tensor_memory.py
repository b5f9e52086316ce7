"""Copy tensors fast, and reach the memory of the host or of another process from a GPU."""

import ctypes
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
_CU_POINTER_ATTRIBUTE_MAPPED, _CUDA_SUCCESS, _CUDA_ERROR_INVALID_VALUE = 13, 0, 1

#: What another process needs to map some tensors, as JSON: the allocations, and the views of them.
Shared = tuple[dict[str, list[Any]], list[Any]]


def copy_all(destinations: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """A few kernels in all, if every tensor is contiguous and of one dtype on one GPU."""
    _COPY_ALL.get()(destinations, values)


def copy_one(destination: torch.Tensor, value: torch.Tensor) -> None:
    """A copy to a GPU is only queued on its stream."""
    if destination.is_cuda and value.is_cpu:
        is_plain = value.is_contiguous() and destination.is_contiguous()
        if not (is_plain and value.dtype == destination.dtype) and value.is_pinned():
            # torch would gather or cast on the CPU first. A GPU can read pinned memory itself.
            value = alias(value, destination.device)
    destination.copy_(value, non_blocking=destination.is_cuda)


def gpu_identity(device: torch.device) -> str | None:
    """Equal in processes that share a GPU, unless they pose to NCCL as different hosts."""
    if device.type != "cuda":
        return None
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def frees_so_far(device: torch.device) -> int:
    """How often this process has given GPU memory back to the driver."""
    count: int = torch.cuda.memory_stats_as_nested_dict(device)["num_device_free"]
    return count


def is_unmapped(tensor: torch.Tensor) -> bool:
    """torch_memory_saver and a sleeping vLLM take memory away unknown to torch. A use is fatal."""
    if not (tensor.is_cuda and torch.version.cuda and tensor.data_ptr()):
        return False
    mapped, address = ctypes.c_int(), ctypes.c_uint64(tensor.data_ptr())
    ask = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    status = ask(ctypes.byref(mapped), _CU_POINTER_ATTRIBUTE_MAPPED, address)
    return status in (_CUDA_SUCCESS, _CUDA_ERROR_INVALID_VALUE) and not mapped.value


def alias(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The same memory, as that of this device. It owns nothing."""
    storage = tensor.untyped_storage()
    same = _STORAGE_AT.get()(storage.data_ptr(), device, storage.nbytes())
    return _view(same, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def share_tensors(tensors: Sequence[torch.Tensor]) -> Shared:
    """For one other process. The memory stays allocated until that has let go of it."""
    handles, views = {}, []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        address, dtype = str(storage.data_ptr()), str(tensor.dtype).removeprefix("torch.")
        if address not in handles:
            handles[address] = _share(storage)
        views.append((address, dtype, tensor.storage_offset(), tensor.shape, tensor.stride()))
    return handles, views


def open_tensors(shared: Shared, device: torch.device) -> list[torch.Tensor]:
    """The mapping lasts as long as they do. The GPU's number may differ between processes."""
    handles, views = shared
    storages = {address: _open(handle, device) for address, handle in handles.items()}
    return [_view(storages[at], getattr(torch, dtype), *rest) for at, dtype, *rest in views]


def _share(storage: torch.UntypedStorage) -> list[Any]:
    _, *fields = _SHARE.of(storage)()
    return [{"hex": f.hex()} if isinstance(f, bytes) else f for f in fields]


def _open(handle: list[Any], device: torch.device) -> Any:
    fields = [bytes.fromhex(f["hex"]) if isinstance(f, dict) else f for f in handle]
    return _OPEN_SHARED.get()(device.index, *fields)


def _view(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    """``geometry`` is an offset, a shape and strides."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)

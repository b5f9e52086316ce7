"""Copy many tensors at once, and reach another process's GPU memory."""

import os
from collections.abc import Sequence
from typing import Any

import torch

#: What another process needs to map one allocation, as JSON.
IpcHandle = list[Any]


def copy_all(destinations: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """A few kernels in all, if every tensor is contiguous and of one dtype on one GPU."""
    torch._foreach_copy_(list(destinations), list(values))


def gpu_identity(device: torch.device) -> str:
    """Equal in processes that share a GPU, unless they pose to NCCL as different hosts."""
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def frees_so_far(device: torch.device) -> int:
    """How often this process has given GPU memory back to the driver."""
    count: int = torch.cuda.memory_stats_as_nested_dict(device)["num_device_free"]
    return count


def share(storage: torch.UntypedStorage) -> tuple[IpcHandle, object]:
    """A handle for one reader, and an object to keep until that reader has let go.

    Sharing the storage itself would leave a record in it for each call, and would keep its memory
    allocated for ever if the reader died. So an alias that owns nothing is shared.
    """
    make_alias = torch._C._construct_storage_from_data_pointer
    alias: Any = make_alias(storage.data_ptr(), storage.device, storage.nbytes())
    _, *fields = alias._share_cuda_()
    return [{"hex": f.hex()} if isinstance(f, bytes) else f for f in fields], alias


def open_shared(handle: IpcHandle, device: torch.device) -> torch.UntypedStorage:
    """The mapping lasts as long as the storage. The GPU's number may differ between processes."""
    fields = [bytes.fromhex(f["hex"]) if isinstance(f, dict) else f for f in handle]
    return torch.UntypedStorage._new_shared_cuda(device.index, *fields)

"""The transports, one file each, behind `protocol.Backend`."""

from pgcollection.sync.backends.broadcast import BroadcastBackend
from pgcollection.sync.backends.cuda_ipc import CudaIpcBackend
from pgcollection.sync.backends.direct import DirectBackend
from pgcollection.sync.backends.m2n import M2NBackend
from pgcollection.sync.backends.protocol import Backend

BY_NAME: dict[str, type[Backend]] = {
    "broadcast": BroadcastBackend,
    "direct": DirectBackend,
    "nccl-m2n": M2NBackend,
    "cuda-ipc": CudaIpcBackend,
}

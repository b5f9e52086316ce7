"""Time `direct`, `broadcast` and megatron.core.resharding in one run: TP4 to TP4 on other ranks.

    python benchmarks/weight_sync.py                  # eight Gloo ranks
    benchmarks/one_gpu.sh 8 benchmarks/weight_sync.py # eight NCCL ranks on one GPU
    torchrun --nproc-per-node 8 benchmarks/weight_sync.py

Megatron's peer needs megatron-core 0.21. The contenders take turns, and each one's result is
checked. A time is the median, over the repeats, of the slowest rank's. The floor is one bare send,
from each source rank to its target rank, of all the bytes that it lacks.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.resharding.copy_services.base import CopyService
from megatron.core.resharding.refit import swap_model_weights
from tabulate import tabulate

from pgcollection import build_process_group_collection, use_process_groups
from pgcollection.sync import WeightSync
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from sync_models import LLAMA_3_8B, megatron_gpt, slowest

TP = 4


class InPlaceGloo(CopyService):  # type: ignore[misc]
    """Megatron's Gloo service needs CUDA. This one spares it even that service's staging copies."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[dist.P2POp] = []

    def submit_send(self, tensor: torch.Tensor, rank: int, task_id: int | None = None) -> None:
        self.operations.append(dist.P2POp(dist.isend, tensor, rank))

    def submit_recv(self, tensor: torch.Tensor, rank: int, task_id: int | None = None) -> None:
        self.operations.append(dist.P2POp(dist.irecv, tensor, rank))

    def run(self) -> None:
        operations, self.operations = self.operations, []
        for work in dist.batch_isend_irecv(operations):
            work.wait()


def llama_shape(options: argparse.Namespace) -> dict[str, Any]:
    hidden = options.hidden
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 7 // 2, "head_dim": hidden // 32}
    return LLAMA_3_8B | sizes | {"num_hidden_layers": options.layers, "vocab_size": 8 * hidden}


def fill(model: torch.nn.Module, tp_rank: int, zero: bool) -> None:
    for n, parameter in enumerate(model.parameters()):
        parameter.fill_(0 if zero else value(n, parameter, tp_rank))


def value(n: int, parameter: torch.Tensor, tp_rank: int) -> int:
    return 1 + (n * TP + tp_rank * (parameter.ndim > 1)) % 251


def bare_send(buffer: torch.Tensor) -> None:
    rank = dist.get_rank()
    operation = dist.P2POp(dist.isend if rank < TP else dist.irecv, buffer, (rank + TP) % (2 * TP))
    for work in dist.batch_isend_irecv([operation]):
        work.wait()


def announce(step: str) -> None:
    """Before each step, so that a run that stalls shows where."""
    if dist.get_rank() == 0:
        print(f"{time.strftime('%X')} {step}", file=sys.stderr, flush=True)


def main(options: argparse.Namespace) -> None:
    announce("building the grids and the model")
    train, serve = (
        build_process_group_collection(
            TP, local_world_size=TP, rank_offset=offset, create_gloo_process_groups=False
        )
        for offset in (0, TP)
    )
    trains, tp_rank = dist.get_rank() < TP, dist.get_rank() % TP
    groups, extras = train if trains else serve
    with use_process_groups(groups, extras):
        model = megatron_gpt(llama_shape(options), groups).requires_grad_(False)
    source, target = (model, None) if trains else (None, model)
    sides = {"source": source, "source_groups": train[0], "target": target}
    service = "nccl" if dist.get_backend() == "nccl" else InPlaceGloo()
    contenders: dict[str, Callable[[], Any]] = {
        "megatron": lambda: swap_model_weights(source, target, service)
    }
    for backend in ("direct", "broadcast"):
        for mib in options.bucket_mib:
            announce(f"planning {backend}, {mib} MiB")
            sync = WeightSync(
                **sides, target_groups=serve[0], backend=backend, bucket_bytes=mib * 2**20
            )
            contenders[f"{backend}, {mib} MiB"] = sync.run

    moved = {}
    for name, function in contenders.items():  # also plans and connects
        fill(model, tp_rank, zero=not trains)
        announce(f"first run of {name}")
        report = function()
        moved[name] = report and report.bytes_moved
        for n, parameter in enumerate(model.parameters()):
            if not (parameter == value(n, parameter, tp_rank)).all():
                raise RuntimeError(f"{name} gave wrong weights")
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    contenders["floor"] = partial(bare_send, torch.zeros(nbytes, dtype=torch.uint8, device="cuda"))
    contenders["floor"]()
    moved["floor"] = TP * nbytes
    announce(f"timing {options.repeats} runs of each")
    times = [
        [slowest(function) for function in contenders.values()] for _ in range(options.repeats)
    ]
    if dist.get_rank() == 0:
        show(dict(zip(contenders, zip(*times, strict=True), strict=True)), moved, TP * nbytes)


def show(times: dict[str, tuple[float, ...]], moved: dict[str, int | None], lacking: int) -> None:
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    direct = next(seconds for name, seconds in medians.items() if name.startswith("direct"))
    rows = [
        (name, medians[name], min(s), max(s), medians[name] / direct, (moved[name] or 0) / lacking)
        for name, s in times.items()
    ]
    headers = ("", "median s", "least", "most", "time ÷ direct", "bytes ÷ lacking")
    print(f"{dist.get_backend()}, torch {torch.__version__}, {os.cpu_count()} cores")
    print(f"The targets lack {lacking:,} bytes.")
    print(tabulate([[cell or None for cell in row] for row in rows], headers, floatfmt=".3f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--bucket-mib", type=int, nargs="+", default=[256, 32])
    arguments = parser.parse_args()
    with megatron_on_cpu():
        if "RANK" not in os.environ:
            run_on_ranks(main, 2 * TP, args=[arguments], timeout=900)
        else:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("nccl")
            main(arguments)
            dist.destroy_process_group()

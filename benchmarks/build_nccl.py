"""Build time, time to the first collective on every group, and GPU memory, on real NCCL ranks.

    python benchmarks/build_nccl.py

Needs one GPU that nothing else is using. Each row is a fresh job of 8 ranks that share it (see
one_gpu.sh): TP2 PP2 EP2, a tiny MoE GPT, the distributed optimizer, 3 steps.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

from tabulate import tabulate

HERE = Path(__file__).parent
RANKS = 8
GRID = {
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
    "expert_model_parallel_size": 2,
}
ROWS = [
    *(f"{mode}/{way}" for mode in ("eager", "lazy") for way in ("stock", "ours", "shared")),
    "eager-overlap/stock",
    "eager-overlap/shared",
]
# Gradient reduction, parameter all-gather and pipeline sends all overlap with computation.
OVERLAP = {"overlap": True, "virtual_pipeline_model_parallel_size": 2}


def one_rank(row: str) -> None:
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(HERE.parent / "examples"))
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state

    import pgcollection
    from pgcollection.compat.megatron.globals import snapshot
    from pgcollection.testing import megatron_on_cpu
    from tiny_gpt import Trainer

    mode, way = row.split("/")
    settings = OVERLAP if "overlap" in mode else {}
    grid = GRID | {key: value for key, value in settings.items() if key != "overlap"}
    if way == "shared":
        grid["share_communicators"] = True
    initialize = (parallel_state if way == "stock" else pgcollection).initialize_model_parallel

    torch.cuda.set_device(0)
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0) if "eager" in mode else None)
    store = dist.group.WORLD.get_group_store()

    def checkpoint(name: str) -> tuple[float, float]:
        """(seconds, MiB in use a rank) once all ranks are here. It starts no communicator."""
        torch.cuda.synchronize()
        for phase in ("arrive", "leave"):
            if store.add(f"{name}/{phase}", 1) == RANKS:
                store.set(f"{name}/{phase}/all", "")
            store.wait([f"{name}/{phase}/all"])
            if phase == "arrive":
                now, (free, total) = time.perf_counter(), torch.cuda.mem_get_info()
        return now, (total - free) / RANKS / 2**20

    torch.zeros(1, device="cuda")
    _, before = checkpoint("before")
    initialize(**grid)
    _, idle = checkpoint("idle")
    with megatron_on_cpu(), torch.compiler.set_stance("force_eager"):
        trainer = Trainer(num_moe_experts=4, distributed_optimizer=True, **settings)
        history = [trainer.step() for _ in range(3)]
    _, after = checkpoint("trained")
    parallel_state.destroy_model_parallel()

    # Times come from a second build: touching every group would change the memory above.
    start, _ = checkpoint("start")
    initialize(**grid)
    built, _ = checkpoint("built")
    for group in snapshot()["_global_process_group_list"][1:]:
        device = "cpu" if dist.get_backend(group) == "gloo" else "cuda"
        dist.all_reduce(torch.ones(1, device=device), group=group)
        torch.cuda.synchronize()
    reached, _ = checkpoint("reached")
    if dist.get_rank() == 0:
        result = {"build": built - start, "first": reached - start, "memory": after - before}
        print(
            "RESULT", json.dumps(result | {"idle": idle - before, "history": history}), flush=True
        )
    dist.destroy_process_group()


def launch(row: str) -> dict:
    command = [HERE / "one_gpu.sh", str(RANKS), __file__, row]
    started = time.monotonic()
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    if "RESULT" not in run.stdout:
        sys.exit(f"{row} failed:\n{run.stderr[-5000:]}")
    result = json.loads(run.stdout.partition("RESULT")[2].splitlines()[0])
    print(f"{row} took {time.monotonic() - started:.0f} s:", result, file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="MODE/WAY, with stock first")
    rows = parser.parse_args().rows
    if "RANK" in os.environ:
        return one_rank(*rows)
    results = {row: launch(row) for row in rows}
    table = []
    for row, result in results.items():
        stock = results[row.split("/")[0] + "/stock"]
        figures = [result[key] for key in ("build", "first", "idle", "memory")]
        same = result["history"] == stock["history"]
        table.append([row, *figures, result["memory"] / stock["memory"], "yes" if same else "NO"])
    headers = [
        "",
        "build s",
        "all groups s",
        "MiB built",
        "MiB trained",
        "of stock's",
        "same numbers",
    ]
    print(tabulate(table, headers, floatfmt=("", ".2f", ".2f", ".0f", ".0f", ".3f")))


if __name__ == "__main__":
    main()

"""Losses and GPU memory of an unedited `pretrain` script, under python and `pgcollection run`.

    python benchmarks/pretrain_nccl.py

Needs megatron-core 0.21, and one GPU that nothing else is using. Each row is a fresh job of 8 NCCL
ranks that share it (see one_gpu.sh): examples/pretrain.py as a MoE model, TP2 PP2 EP2, 6 steps.
Allow each job a minute.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

HERE = Path(__file__).parent
RANKS = 8
FLAGS = """
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --expert-model-parallel-size 2
    --sequence-parallel --num-experts 4 --disable-bias-linear --moe-token-dispatcher-type alltoall
    --use-distributed-optimizer --overlap-grad-reduce --disable-jit-fuser
""".split()  # noqa: SIM905
ROWS = {
    "stock": [],
    "run --share-communicators": ["-m", "pgcollection", "run", "--share-communicators"],
}


def one_rank() -> None:
    """Run the example, noting each step's exact loss and the memory in use on the whole GPU."""
    import torch
    from megatron.training import training

    from pgcollection.testing import megatron_on_cpu

    train_step, losses, used = training.train_step, [], []

    def watched(*args, **kwargs):
        result = train_step(*args, **kwargs)
        losses.extend(loss.item() for loss in result[0].values())
        free, total = torch.cuda.mem_get_info()
        used.append((total - free) / RANKS / 2**20)
        return result

    training.train_step = watched
    sys.argv = ["pretrain.py", *FLAGS]
    # With a GPU, it only fills in for a missing Transformer Engine. Compiling would take minutes.
    with megatron_on_cpu(), torch.compiler.set_stance("force_eager"):
        runpy.run_path(str(HERE.parent / "examples/pretrain.py"), run_name="__main__")
    if int(os.environ["RANK"]) == RANKS - 1:
        Path(os.environ["RESULT"]).write_text(json.dumps([losses, max(used)]))


def launch(prefix: list[str]) -> tuple[list[float], float]:
    command = [HERE / "one_gpu.sh", str(RANKS), *prefix, __file__]
    with tempfile.NamedTemporaryFile() as result:
        environment = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "RESULT": result.name}
        environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        if run.returncode:
            sys.exit(f"The job failed:\n{run.stderr[-5000:]}")
        return json.load(result)


def main() -> None:
    results = {}
    for row, prefix in ROWS.items():
        results[row] = launch(prefix)
        print(row, results[row], file=sys.stderr, flush=True)
    stock_losses, stock_memory = results["stock"]
    table = [
        [row, memory, memory / stock_memory, losses[-1], "yes" if losses == stock_losses else "NO"]
        for row, (losses, memory) in results.items()
    ]
    print(tabulate(table, ["", "MiB a rank", "of stock's", "last loss", "same losses"]))


if __name__ == "__main__":
    one_rank() if "RANK" in os.environ else main()

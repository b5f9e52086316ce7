"""Two Megatron GPTs on two grids take turns training in one job.

    python examples/two_grids.py                         # 4 Gloo ranks on a CPU
    torchrun --nproc-per-node 4 examples/two_grids.py    # 4 GPUs, with NCCL

Stock ``initialize_model_parallel`` is never called. The trainer is ordinary Megatron code that
reads ``parallel_state``; ``use_process_groups`` points that at each model's grid in turn.
"""

import os
import warnings
from typing import Any

import torch
import torch.distributed as dist

with warnings.catch_warnings(action="ignore"):  # Megatron lists the accelerators that it lacks.
    from tiny_gpt import Trainer

from pgcollection import (
    build_process_group_collection,
    destroy_process_group_collection,
    use_process_groups,
)
from pgcollection.testing import megatron_on_cpu, run_on_ranks

STEPS = 8

#: For each model, its grid and its trainer's settings.
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "dense": (
        {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2},
        {"seed": 1, "dropout": 0.1},
    ),
    "moe": (
        {"expert_model_parallel_size": 2},
        {"seed": 2, "dropout": 0.1, "num_moe_experts": 4, "distributed_optimizer": True},
    ),
}


def train_both() -> dict[str, list[tuple[float, float]]]:
    """Each model's (loss, gradient norm) at each step."""
    grids, trainers = {}, {}
    for name, (grid, settings) in MODELS.items():
        _, extras = grids[name] = build_process_group_collection(**grid)
        with use_process_groups(*grids[name]):
            trainers[name] = Trainer(**settings)
        say(f"{name}: {extras.plan}")
        for field in ("tp", "pp", "dp", "ep", "expt_dp"):
            say(f"  {field:8}{extras.plan.groups(field)}")

    say("\nstep" + "".join(f"{name + ' loss':>13}{'grad norm':>11}" for name in MODELS))
    history: dict[str, list[tuple[float, float]]] = {name: [] for name in MODELS}
    for step in range(1, STEPS + 1):
        for name, trainer in trainers.items():
            with use_process_groups(*grids[name]):
                history[name].append(trainer.step())
        say(f"{step:4}" + "".join("{:13.4f}{:11.4f}".format(*h[-1]) for h in history.values()))

    for grid in grids.values():
        destroy_process_group_collection(*grid)
    return history


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", module=r"megatron\.|torch\.|tiny_gpt")
    with megatron_on_cpu():
        if "RANK" not in os.environ:
            run_on_ranks(train_both, 4, timeout=110)
            return
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        train_both()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""What the checks add to a training step, on a model so small that Python is all of its time.

    python benchmarks/step_overhead.py

One rank, on the CPU. The ways take turns, and each is given its fastest step. "Stock" has the hooks
set but idle, since they cannot be taken out of a process again.
"""

import contextlib
import sys
import time
from pathlib import Path

from megatron.core import parallel_state
from tabulate import tabulate

from pgcollection import build_process_group_collection, patch_megatron, use_process_groups
from pgcollection.testing import megatron_on_cpu, run_on_ranks

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from tiny_gpt import Trainer

TURNS, STEPS, LAYERS = 8, 10, 8


def measure():
    parallel_state.initialize_model_parallel()
    grid = build_process_group_collection()
    ways = {
        "stock": (contextlib.nullcontext, None),
        "patched": (patch_megatron, None),
        "in a block": (lambda: use_process_groups(*grid), None),
        "patched, on its own collection": (patch_megatron, grid[0]),
    }
    trainers, fastest = {}, dict.fromkeys(ways, float("inf"))
    for name, (context, groups) in ways.items():
        with context():
            trainers[name] = Trainer(groups, num_layers=LAYERS)
    for _ in range(TURNS):
        for name, (context, _) in ways.items():
            with context():
                for _ in range(STEPS):
                    start = time.process_time()
                    trainers[name].step()
                    fastest[name] = min(fastest[name], time.process_time() - start)
    return [[name, 1000 * seconds, seconds / fastest["stock"]] for name, seconds in fastest.items()]


if __name__ == "__main__":
    with megatron_on_cpu():
        (rows,) = run_on_ranks(measure, 1, timeout=600)
    print(tabulate(rows, ["", "ms a step", "of stock's"], floatfmt=".3f"))

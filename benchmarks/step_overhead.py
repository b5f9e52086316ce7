"""What the checks add to a training step, on a model so small that Python is all of its time.

    python benchmarks/step_overhead.py

One model, on one CPU rank. The ways take turns, and each step is compared with stock's of the same
turn. "Stock" has the hooks set but idle, since they cannot be taken out of a process again.
"""

import contextlib
import statistics
import sys
import time
from pathlib import Path

from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from tabulate import tabulate

from pgcollection import build_process_group_collection, patch_megatron, use_process_groups
from pgcollection.testing import megatron_on_cpu, run_on_ranks

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from tiny_gpt import Trainer

TURNS, LAYERS = 150, 8


def measure():
    parallel_state.initialize_model_parallel()
    groups = ProcessGroupCollection.use_mpu_process_groups()
    trainer, other = Trainer(groups, num_layers=LAYERS), build_process_group_collection()
    with use_process_groups(*other):
        Trainer()  # For its seeding.
    ways = {
        "stock": list,
        "patched": lambda: [patch_megatron()],
        "in a block": lambda: [use_process_groups(groups)],
        "patched, beside another grid": lambda: [patch_megatron(), use_process_groups(*other)],
    }
    seconds = {name: [] for name in ways}
    for _ in range(TURNS):
        for name, contexts in ways.items():
            with contextlib.ExitStack() as stack:
                for context in contexts():
                    stack.enter_context(context)
                trainer.step()
                start = time.process_time()
                trainer.step()
                seconds[name].append(time.process_time() - start)
    rows = []
    for name, own in seconds.items():
        ratios = [ours / stock for ours, stock in zip(own, seconds["stock"], strict=True)]
        rows.append([name, 1000 * statistics.median(own), *statistics.quantiles(ratios)])
    return rows


if __name__ == "__main__":
    with megatron_on_cpu():
        (rows,) = run_on_ranks(measure, 1, timeout=600)
    print(
        tabulate(
            rows, ["", "ms a step", "of stock's: lower quartile", "median", "upper"], floatfmt=".3f"
        )
    )

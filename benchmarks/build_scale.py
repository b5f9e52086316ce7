"""CPU time for one rank to build a grid, from 64 to 1,048,576 ranks, on torch's fake backend.

    python benchmarks/build_scale.py [--plot docs/build-time.svg]

TP8 CP2 PP8 EP8 with no Gloo mirrors (CP1 at 64 ranks, which hold no more). The floor makes only
the rank's own groups, from lists prepared beforehand. Each figure is the best of several runs,
each in a fresh fork; a run of over a second is made once.
"""

import argparse
import gc
import math
import multiprocessing
import time
import tracemalloc
import warnings

import megatron.core
import torch.distributed as dist
from tabulate import tabulate
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

with warnings.catch_warnings(action="ignore"):
    from megatron.core import parallel_state
    from megatron.core.hyper_comm_grid import HyperCommGrid

from pgcollection import build_process_group_collection, plan_grid
from pgcollection.compat.megatron import release
from pgcollection.grid.options import Options
from pgcollection.grid.schedule import schedule

WORLDS = (64, 512, 4096, 16_384, 131_072)
LARGEST = 1_048_576


def arguments(world):
    return {
        "tensor_model_parallel_size": 8,
        "context_parallel_size": 2 if world > 64 else 1,
        "pipeline_model_parallel_size": 8,
        "expert_model_parallel_size": 8,
        "expert_tensor_parallel_size": 8 if world > 64 else 1,
        "create_gloo_process_groups": False,
    }


def axes(world):
    """The dense and the expert axes, the fastest first."""
    plan = plan_grid(world, **arguments(world))
    layouts = (("tp", "cp", "dp", "pp"), ("expt_tp", "ep", "expt_dp", "pp"))
    return [{axis: len(plan.ranks(axis, 0)) for axis in layout} for layout in layouts]


def ours(world):
    return lambda: build_process_group_collection(**arguments(world))


def stock(world):
    return lambda: parallel_state.initialize_model_parallel(**arguments(world))


def floor(world):
    steps = schedule(
        plan_grid(world, **arguments(world)), Options(gloo=False), release.collection_fields()
    )
    lists = [step.groups.ranks(dist.get_rank()) for step in steps if not step.same_as]
    return lambda: [dist.new_group(ranks) for ranks in lists if ranks]


def device_mesh(world):
    """Eight axes and three flattened ones: 11 kinds of group."""
    dense, expert = (dict(reversed(layout.items())) for layout in axes(world))

    def build():
        mesh = init_device_mesh("cpu", tuple(dense.values()), mesh_dim_names=tuple(dense))
        mesh["dp", "cp"]._flatten()
        mesh["cp", "tp"]._flatten()
        mesh = init_device_mesh("cpu", tuple(expert.values()), mesh_dim_names=tuple(expert))
        mesh["ep", "expt_tp"]._flatten()

    return build


def hyper_comm_grid(world):
    """14 kinds of group."""
    dense, expert = axes(world)
    kinds = (
        (dense, ["tp", "cp", "dp", "pp", "dp cp", "tp pp", "tp cp", "tp dp", "tp dp cp"]),
        (expert, ["expt_tp", "ep", "expt_dp", "expt_tp ep", "expt_tp ep pp"]),
    )

    def build():
        for layout, names in kinds:
            grid = HyperCommGrid(list(layout.values()), list(layout))
            for name in names:
                grid.create_pg(name.split())

    return build


WAYS = {
    "stock Megatron": stock,
    "DeviceMesh": device_mesh,
    "HyperCommGrid": hyper_comm_grid,
    "pgcollection": ours,
    "floor": floor,
}


def run(way, world, traced):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    build = WAYS[way](world)
    gc.freeze()  # Or a collection would walk all of torch's objects, and copy their pages.
    if traced:
        tracemalloc.start()
    start = time.process_time()
    build()
    return tracemalloc.get_traced_memory()[1] if traced else time.process_time() - start


def forked(*call):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(run, call)


def seconds(way, world):
    first = forked(way, world, False)
    return min(first, *(forked(way, world, False) for _ in range(4))) if first < 1 else first


def plot(times, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axis = plt.subplots(figsize=(7, 4), layout="constrained")
    for way, by_world in times.items():
        style = "k--" if way == "floor" else "o-"
        axis.loglog(list(by_world), list(by_world.values()), style, label=way)
    axis.set_xticks([*WORLDS, LARGEST], [f"{world:,}" for world in (*WORLDS, LARGEST)])
    axis.set(xlabel="ranks", ylabel="CPU seconds a rank", title="Building a grid (fake backend)")
    axis.minorticks_off()
    axis.grid(alpha=0.3)
    axis.legend()
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="build-time.svg", help="where to draw the plot")
    path = parser.parse_args().plot
    for way in WAYS:  # Whatever is imported on first use is not the build's cost.
        run(way, 64, False)
        dist.destroy_process_group()
    parallel_state.destroy_model_parallel()

    times = {way: {world: seconds(way, world) for world in WORLDS} for way in WAYS}
    for way in ("pgcollection", "floor"):
        times[way][LARGEST] = seconds(way, LARGEST)
    rows = []
    for world in (*WORLDS, LARGEST):
        row = [times[way].get(world, math.nan) for way in WAYS]
        rows.append([world, *row, row[0] / row[3], row[3] / row[4]])
    print(f"megatron-core {megatron.core.__version__}; CPU seconds")
    print(tabulate(rows, ["ranks", *WAYS, "stock / ours", "ours / floor"], floatfmt=".3g"))
    theirs, mine = (forked(way, WORLDS[-1], True) for way in ("stock Megatron", "pgcollection"))
    print(
        f"Peak Python memory at {WORLDS[-1]:,} ranks: {mine / 2**20:.1f} MiB against stock's "
        f"{theirs / 2**20:.1f} MiB ({mine / theirs:.2f})"
    )
    plot(times, path)


if __name__ == "__main__":
    main()

"""The cost of require and resolve beside stock Megatron's accessors.

    python benchmarks/helpers.py

With a collection the peer is one `parallel_state.get_tensor_model_parallel_group()`. For a fallback
it is `use_mpu_process_groups` with the same fields. Best of 100 interleaved rounds, under the
default warning filters.
"""

import timeit
import warnings

import torch.distributed as dist
from tabulate import tabulate
from torch.testing._internal.distributed.fake_pg import FakeStore

with warnings.catch_warnings(action="ignore"):
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection import initialize_model_parallel, require_process_groups, resolve_process_groups

FIELDS = ("tp", "pp", "cp", "dp_cp")
STATEMENTS = {
    "accessor": ("parallel_state.get_tensor_model_parallel_group()", 5000),
    "require": ("require(groups, names, owner='Layer')", 5000),
    "resolve": ("resolve(groups, owner='Layer', required=names)", 5000),
    "use_mpu": ("Collection.use_mpu_process_groups(names)", 100),
    "fallback": ("resolve(None, owner='Layer', required=names)", 400),
}


def nanoseconds(groups, names):
    scope = {
        "parallel_state": parallel_state,
        "Collection": ProcessGroupCollection,
        "require": require_process_groups,
        "resolve": resolve_process_groups,
        "groups": groups,
        "names": names,
    }
    best = dict.fromkeys(STATEMENTS, float("inf"))
    for _ in range(100):
        for name, (statement, count) in STATEMENTS.items():
            timer = timeit.Timer(statement, globals=scope)
            best[name] = min(best[name], timer.timeit(count) / count * 1e9)
    return best


def main():
    warnings.showwarning = lambda *args, **kwargs: None
    rows = []
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    groups = initialize_model_parallel(2, 2, create_gloo_process_groups=False)
    for count in (1, 2, 4):
        cost = nanoseconds(groups, FIELDS[:count])
        ratios = (cost[name] / cost["accessor"] for name in ("require", "resolve"))
        rows.append([count, *cost.values(), *ratios, cost["fallback"] / cost["use_mpu"]])
    ratio_names = ["require / accessor", "resolve / accessor", "fallback / use_mpu"]
    formats = [".0f"] * (1 + len(STATEMENTS)) + [".2f"] * 3
    print(
        tabulate(rows, ["fields", *(f"{n} ns" for n in STATEMENTS), *ratio_names], floatfmt=formats)
    )


if __name__ == "__main__":
    main()

"""Random grids that are possible, for the arguments that a release has."""

import math

from hypothesis import assume
from hypothesis import strategies as st

from pgcollection import GridError, plan_grid
from pgcollection.grid.arguments import DEFAULTS
from pgcollection.grid.remedies import divisors

CALLBACKS = [
    None,
    lambda ranks: ranks[-1:],
    lambda ranks: ranks[:2],
    lambda ranks: sorted({ranks[0], ranks[ranks[0] % len(ranks)]}),  # Differs by pipeline.
]


@st.composite
def grids(draw, names=tuple(DEFAULTS)):
    """(world size, arguments), with only the arguments in `names`."""
    chosen = {}

    def pick(name, choices, default=1):
        if name in names:
            chosen[name] = draw(st.sampled_from(choices))
        return chosen.get(name, default)

    def rarely(name, choices, default=1):
        return pick(name, choices, default) if draw(st.integers(0, 2)) == 0 else default

    tp = pick("tensor_model_parallel_size", [1, 2, 3])
    pp = pick("pipeline_model_parallel_size", [1, 2, 3])
    cp = pick("context_parallel_size", [1, 2, 4, 6])
    gtp = rarely("gtp_remat_size", [2, 4])
    seq = pick("gtp_remat_num_sequence_shards", divisors(math.gcd(cp, gtp)))
    dp = draw(st.sampled_from([1, 2, 3, 4]))
    stage = tp * cp * gtp * dp // seq
    assume(stage * pp <= 150)

    etp = pick("expert_tensor_parallel_size", [None, *divisors(stage)[:3]]) or tp
    ep = pick("expert_model_parallel_size", divisors(stage // etp))
    egtp = rarely("expert_gtp_remat_size", divisors(stage // etp // ep))
    if gtp == egtp == 1:
        expert_dp = stage // etp // ep
        pick("num_distributed_optimizer_instances", divisors(math.gcd(dp * cp, expert_dp)))
        rarely("expert_num_distributed_optimizer_instances", divisors(expert_dp))
    if pp > 1:
        rarely("virtual_pipeline_model_parallel_size", [1, 2])
    rarely("hierarchical_context_parallel_sizes", [[d, cp // d] for d in divisors(cp)])
    if gtp == 1 and not (dp * cp % 2 == 0 and rarely("hybrid_context_parallel", [True], False)):
        rarely("dynamic_context_parallel", [True])
        pick("min_dynamic_context_parallel_size", [1, dp * cp])
    if not rarely("create_all_gather_group", [True], False):
        rarely("create_separate_param_all_gather_groups", [True])
    pick("get_embedding_ranks", CALLBACKS)
    pick("get_position_embedding_ranks", CALLBACKS)
    if draw(st.booleans()):
        inner = draw(st.permutations(["tp", "cp", "ep", "dp"]))
        inner.insert(draw(st.sampled_from([4, 4, 0, 3])), "pp")
        chosen["order"] = "-".join(inner)

    world_size = stage * pp
    if offset := rarely("rank_offset", [1, 5], 0):
        chosen["local_world_size"] = world_size
        world_size += offset + draw(st.integers(0, 2))
    try:
        plan_grid(world_size, **chosen)
    except GridError as error:
        assume("must share their" not in str(error))  # Only the order can be at fault.
        raise
    return world_size, chosen


def any_grids(names=tuple(DEFAULTS)):
    """(world size, arguments) of the right types, most of them impossible."""
    sizes = st.sampled_from([1, 2, 2, 3, 4, 6])
    orders = ["cp-tp-ep-dp-pp", "tp-cp-dp-ep-pp", "tp-ep-pp-cp-dp", "tp-dp", "tp-dpp", "dp-dp"]
    choices = {name: sizes for name in DEFAULTS if name.endswith(("_size", "shards", "instances"))}
    choices |= {name: st.booleans() for name in DEFAULTS if name.endswith("context_parallel")}
    choices |= {
        "order": st.sampled_from(orders),
        "rank_offset": sizes,
        "hierarchical_context_parallel_sizes": st.lists(sizes, min_size=1, max_size=2),
    }
    pairs = [st.tuples(st.just(name), choices[name]) for name in names if name in choices]
    arguments = st.lists(st.one_of(pairs), min_size=1, max_size=5).map(dict)
    return st.tuples(st.sampled_from([1, 4, 6, 8, 12, 24]), arguments)

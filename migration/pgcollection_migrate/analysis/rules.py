"""The codes of findings. A code never changes its meaning."""

from __future__ import annotations

import enum


class Rule(enum.Enum):
    GROUP = "PG001"
    COORDINATE = "PG002"
    STAGE = "PG003"
    SHIM = "PG004"
    PRIVATE = "PG005"
    INDIRECT = "PG006"
    NO_FIELD = "PG007"
    FALLBACK = "PG008"

    @property
    def title(self) -> str:
        return _TEXTS[self][0]

    @property
    def explanation(self) -> str:
        return _TEXTS[self][1]


_TEXTS = {
    Rule.GROUP: (
        "global-group",
        """\
A process group is taken from the global grid. In a job with two grids, the collective that
follows runs over the wrong ranks, and gives wrong numbers or hangs with no error.

    - group = parallel_state.get_tensor_model_parallel_group()
    + group = pg_collection.tp

From megatron-core 0.19 the data-parallel accessors span the GTP axis, which `dp`, `dp_cp` and
`expt_dp` do not. The fields that equal them end in `_gtp_remat`.""",
    ),
    Rule.COORDINATE: (
        "global-size-or-rank",
        """\
A size or a rank is taken from the global grid. Ask the group instead.

    - size = parallel_state.get_tensor_model_parallel_world_size()
    + size = pg_collection.tp.size()

The source, first, last, next and previous ranks are ranks in the whole job, not in the group:

    - source = parallel_state.get_tensor_model_parallel_src_rank()
    + source = torch.distributed.get_global_rank(pg_collection.tp, 0)""",
    ),
    Rule.STAGE: (
        "global-stage-predicate",
        """\
The global grid is asked whether this rank holds the first stage, the last, or an embedding.

    - if parallel_state.is_pipeline_first_stage():
    + if pg_collection.pp.rank() == 0:

With `ignore_virtual=False` the answer also depends on the global number of virtual stages.
Compare `vp_stage` with `config.virtual_pipeline_model_parallel_size` instead.""",
    ),
    Rule.SHIM: (
        "use-mpu-process-groups",
        """\
`ProcessGroupCollection.use_mpu_process_groups()` gives a collection, but of the global grid.
Take the collection from the caller, and fall back with a warning.

    - pg_collection = ProcessGroupCollection.use_mpu_process_groups(["tp"])
    + pg_collection = resolve_process_groups(pg_collection, owner="Layer", required=["tp"])""",
    ),
    Rule.PRIVATE: (
        "private-global",
        """\
A private global of `parallel_state` is read or written. These change between releases.
To read one, use the collection's field. To run code on another grid, replace the writes with

    with pgcollection.use_process_groups(pg_collection):
        ...""",
    ),
    Rule.INDIRECT: (
        "indirect-access",
        """\
An accessor or the whole module is used as a value, or reached through `getattr`, so the read
happens somewhere else. Hand over the group, or a function of the collection.

    - register(parallel_state.get_data_parallel_group)
    + register(lambda: pg_collection.dp)""",
    ),
    Rule.NO_FIELD: (
        "global-state-without-field",
        """\
The global grid is asked for something that no field of a collection holds.

For virtual pipeline stages, use `config.virtual_pipeline_model_parallel_size` and pass
`vp_stage` down. Gloo mirrors and the tensor-and-data group are in the extras that
`build_process_group_collection` returns.""",
    ),
    Rule.FALLBACK: (
        "fallback",
        """\
`resolve_process_groups` reads the global grid when it is given None. That is the right state
while callers migrate, so it is guarded and fails only under `--strict`. Once every caller
passes a collection, use `require_process_groups`.""",
    ),
}

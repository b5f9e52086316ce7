from __future__ import annotations

from pgcollection.accessors import ACCESSORS, Reads
from pgcollection_migrate.rules._accessors import AccessorRule


class GlobalGroup(AccessorRule):
    """A process group is taken from the global grid. In a job with two grids, the collective that
    follows runs over the wrong ranks, and gives wrong numbers or hangs with no error.

        - group = parallel_state.get_tensor_model_parallel_group()
        + group = pg_collection.tp

    From megatron-core 0.19 the data-parallel accessors span a further axis, GTP, which `dp`,
    `dp_cp` and `expt_dp` do not. The fields that equal them there end in `_gtp_remat`.
    """

    code = "PG001"
    name = "global-group"
    gives_group = True
    words = frozenset(
        name for name, accessor in ACCESSORS.items() if accessor.reads in (Reads.GROUP, Reads.OTHER)
    )

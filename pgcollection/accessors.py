"""What each name in ``megatron.core.parallel_state`` means in collection terms.

This is the one table that the bridge, the test guard and the codemod read. It is the union of
megatron-core 0.16 to 0.21 and imports neither torch nor Megatron.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping

from pgcollection.grid.table import ROWS

#: The fields of ``ProcessGroupCollection``, with the minor release that added each.
FIELDS: Mapping[str, int] = {
    **dict.fromkeys(("tp", "pp", "mp", "embd", "pos_embd", "cp", "tp_cp", "hcp", "tp_dp_cp"), 16),
    **dict.fromkeys(("ep", "expt_tp", "tp_ep", "tp_ep_pp", "dp", "dp_cp", "expt_dp"), 16),
    **dict.fromkeys(("intra_dp_cp", "intra_expt_dp", "inter_dist_opt", "intra_dist_opt"), 16),
    **dict.fromkeys(("dp_cp_ag", "expt_dp_ag"), 18),
    **dict.fromkeys(("gtp_remat", "expt_gtp_remat", "tp_ep_pp_with_egtp_remat"), 19),
    **dict.fromkeys(("dp_cp_gtp_remat", "expt_dp_gtp_remat"), 19),
    "dp_gtp_remat": 20,
    **dict.fromkeys(("dynamic_cp", "dynamic_tp_cp", "inter_expt_dist_opt"), 21),
    **dict.fromkeys(("intra_dp_cp_gloo", "intra_expt_dp_gloo"), 21),
}

#: The fields that tell one grid from another.
AXES = ("tp", "pp", "dp", "cp", "ep")

#: Groups that span a GTP axis: the group they equal without one, and the axis's own field.
SPANS_GTP: Mapping[str, tuple[str, str]] = {
    "dp_gtp_remat": ("dp", "gtp_remat"),
    "dp_cp_gtp_remat": ("dp_cp", "gtp_remat"),
    "intra_dp_cp_gtp_remat": ("intra_dp_cp", "gtp_remat"),
    "expt_dp_gtp_remat": ("expt_dp", "expt_gtp_remat"),
    "intra_expt_dp_gtp_remat": ("intra_expt_dp", "expt_gtp_remat"),
    "tp_ep_pp_with_egtp_remat": ("tp_ep_pp", "expt_gtp_remat"),
}

#: What the data-parallel accessors return by default. pgcollection supplies these fields on the
#: releases that lack them, so that one piece of code is exact on all.
BACKPORTED_FIELDS = ("dp_gtp_remat", "dp_cp_gtp_remat", "expt_dp_gtp_remat")


class Reads(enum.Enum):
    """What an accessor tells about its group."""

    GROUP = "the group"
    SIZE = "its size"
    RANK = "this rank's place in it"
    MEMBERS = "its global ranks"
    FIRST = "the global rank of its first member"
    LAST = "the global rank of its last member"
    NEXT = "the global rank of the next member"
    PREVIOUS = "the global rank of the previous member"
    IS_FIRST = "whether this rank is its first member"
    IS_LAST = "whether this rank is its last member"
    IS_MEMBER = "whether this rank is a member"
    OTHER = "state of the global grid that no group holds"


@dataclasses.dataclass(frozen=True)
class Accessor:
    """One function that reads the global grid.

    ``field`` is the group that it reads with default arguments. It names a collection field
    where it is in `FIELDS`, and otherwise a group that only the extras hold. ``variants`` maps a
    set of boolean arguments, each flipped from its default, to the group read then.
    """

    reads: Reads
    field: str | None
    variants: Mapping[frozenset[str], str] = dataclasses.field(default_factory=dict)

    def field_for(self, flags: Mapping[str, object]) -> str | None:
        """The group read under these arguments, by name; None if the combination has none."""
        if not flags:
            return self.field
        selectors = frozenset().union(*self.variants)
        flipped = frozenset(
            name
            for name, value in flags.items()
            if name in selectors and bool(value) != (name == "with_gtp_remat")
        )
        return self.variants.get(flipped) if flipped else self.field


def _accessor(reads: Reads, field: str, /, **variants: str) -> Accessor:
    """Each keyword is another group, with the arguments that select it."""
    return Accessor(reads, field, {frozenset(flags.split()): f for f, flags in variants.items()})


def _trio(stem: str, field: str, **variants: str) -> dict[str, Accessor]:
    kinds = {"group": Reads.GROUP, "world_size": Reads.SIZE, "rank": Reads.RANK}
    return {f"get_{stem}_{end}": _accessor(kinds[end], field, **variants) for end in kinds}


_group = functools.partial(_accessor, Reads.GROUP)
_NO_GROUP = Accessor(Reads.OTHER, None)

ACCESSORS: Mapping[str, Accessor] = {
    **_trio("tensor_model_parallel", "tp"),
    **_trio("pipeline_model_parallel", "pp"),
    **_trio("context_parallel", "cp"),
    **_trio("tensor_and_context_parallel", "tp_cp"),
    **_trio("gtp_weight_remat", "gtp_remat"),
    **_trio("expert_gtp_weight_remat", "expt_gtp_remat"),
    **_trio("expert_model_parallel", "ep"),
    **_trio("expert_tensor_parallel", "expt_tp"),
    **_trio("expert_tensor_and_model_parallel", "tp_ep"),
    **_trio(
        "data_parallel",
        "dp_gtp_remat",
        dp="with_gtp_remat",
        dp_cp_gtp_remat="with_context_parallel",
        dp_cp="with_context_parallel with_gtp_remat",
        intra_dp_cp_gtp_remat="with_context_parallel partial_data_parallel",
        intra_dp_cp="with_context_parallel partial_data_parallel with_gtp_remat",
        dp_cp_ag="with_context_parallel independent_all_gather",
    ),
    **_trio(
        "expert_data_parallel",
        "expt_dp_gtp_remat",
        expt_dp="with_gtp_remat",
        intra_expt_dp_gtp_remat="partial_expert_data_parallel",
        intra_expt_dp="partial_expert_data_parallel with_gtp_remat",
    ),
    "get_data_modulo_expert_parallel_group": _group(
        "expt_dp", intra_expt_dp="partial_expert_data_parallel"
    ),
    "get_data_parallel_group_gloo": _group(
        "dp_gloo",
        dp_cp_gloo="with_context_parallel",
        intra_dp_cp_gloo="with_context_parallel partial_data_parallel",
    ),
    "get_expert_data_parallel_group_gloo": _group(
        "expt_dp_gloo", intra_expt_dp_gloo="partial_expert_data_parallel"
    ),
    "get_model_parallel_group": _group("mp"),
    "get_embedding_group": _group("embd"),
    "get_position_embedding_group": _group("pos_embd"),
    "get_hierarchical_context_parallel_groups": _group("hcp"),
    "get_tensor_and_data_parallel_group": _group("tp_dp", tp_dp_cp="with_context_parallel"),
    "get_amax_reduction_group": _group(
        "tp_dp",
        tp_dp_cp="with_context_parallel",
        tp="tp_only_amax_red",
        tp_cp="with_context_parallel tp_only_amax_red",
    ),
    "get_expert_tensor_model_pipeline_parallel_group": _group(
        "tp_ep_pp", tp_ep_pp_with_egtp_remat="with_egtp_remat"
    ),
    "get_intra_distributed_optimizer_instance_group": _group("intra_dist_opt"),
    "get_inter_distributed_optimizer_instance_group": _group(
        "inter_dist_opt", inter_expt_dist_opt="expert"
    ),
    "get_hybrid_data_context_parallel_groups": Accessor(Reads.OTHER, "dynamic_cp"),
    "get_dynamic_data_context_parallel_groups": Accessor(Reads.OTHER, "dynamic_cp"),
    "get_dynamic_data_context_parallel_group_map": _group("dynamic_cp"),
    "get_dynamic_tensor_data_context_parallel_group": Accessor(Reads.OTHER, "dynamic_tp_cp"),
    "get_dynamic_tensor_data_context_parallel_group_map": _group("dynamic_tp_cp"),
    "get_context_parallel_global_ranks": Accessor(Reads.MEMBERS, "cp"),
    "get_gtp_weight_remat_global_ranks": Accessor(Reads.MEMBERS, "gtp_remat"),
    "get_expert_gtp_weight_remat_global_ranks": Accessor(Reads.MEMBERS, "expt_gtp_remat"),
    "get_tensor_model_parallel_src_rank": Accessor(Reads.FIRST, "tp"),
    "get_model_parallel_src_rank": Accessor(Reads.FIRST, "mp"),
    "get_expert_model_parallel_src_rank": Accessor(Reads.FIRST, "ep"),
    "get_data_parallel_src_rank": _accessor(Reads.FIRST, "dp", dp_cp="with_context_parallel"),
    "get_pipeline_model_parallel_first_rank": Accessor(Reads.FIRST, "pp"),
    "get_pipeline_model_parallel_last_rank": Accessor(Reads.LAST, "pp"),
    "get_pipeline_model_parallel_next_rank": Accessor(Reads.NEXT, "pp"),
    "get_pipeline_model_parallel_prev_rank": Accessor(Reads.PREVIOUS, "pp"),
    "is_pipeline_first_stage": Accessor(Reads.IS_FIRST, "pp"),
    "is_pipeline_last_stage": Accessor(Reads.IS_LAST, "pp"),
    "is_rank_in_embedding_group": Accessor(Reads.IS_MEMBER, "embd"),
    "is_rank_in_position_embedding_group": Accessor(Reads.IS_MEMBER, "pos_embd"),
    "has_separate_all_gather_group": Accessor(Reads.IS_MEMBER, "dp_cp_ag"),
    "get_virtual_pipeline_model_parallel_rank": _NO_GROUP,
    "get_virtual_pipeline_model_parallel_world_size": _NO_GROUP,
    "get_all_ranks": _NO_GROUP,
    "create_all_gather_groups": Accessor(Reads.OTHER, "dp_cp_ag"),
}

STAGE_PREDICATES = frozenset(name for name in ACCESSORS if name.startswith("is_"))

#: Functions that override what a size or rank accessor answers, with the group concerned.
SETTERS: Mapping[str, str | None] = {
    "set_tensor_model_parallel_world_size": "tp",
    "set_tensor_model_parallel_rank": "tp",
    "set_pipeline_model_parallel_world_size": "pp",
    "set_pipeline_model_parallel_rank": "pp",
    "set_data_parallel_rank": "dp",
    "set_expert_model_parallel_world_size": "ep",
    "set_expert_model_parallel_rank": "ep",
    "set_expert_tensor_parallel_world_size": "expt_tp",
    "set_expert_tensor_parallel_rank": "expt_tp",
    "set_virtual_pipeline_model_parallel_world_size": None,
    "set_virtual_pipeline_model_parallel_rank": None,
}

#: Functions that ask only whether there is a global grid.
INITIALIZATION_TESTS = frozenset(
    {"is_initialized", "is_unitialized", "model_parallel_is_initialized"}
)

#: The remaining public names: life cycle, buffers and pure helpers. None tells of the grid.
NOT_READS = frozenset(
    {
        "RankGenerator",
        "TeardownStage",
        "create_dynamic_dp_cp_groups",
        "create_group",
        "create_hierarchical_groups",
        "create_hybrid_dp_cp_groups",
        "default_embedding_ranks",
        "default_position_embedding_ranks",
        "destroy_global_memory_buffer",
        "destroy_global_symmetric_memory_buffer",
        "destroy_model_parallel",
        "generate_masked_orthogonal_rank_groups",
        "get_global_memory_buffer",
        "get_global_symmetric_memory_buffer",
        "get_nccl_options",
        "get_valid_dynamic_context_parallel_group_sizes",
        "initialize_model_parallel",
        "overwrite_nccl_comm_cfgs",
        "register_model_parallel_teardown",
        "update_pg_timeout",
    }
)


def _globals_named_as_described() -> Iterator[tuple[str, str]]:
    """Megatron names most globals as it describes their groups. ``expt_dp_ag`` has none."""
    for row in ROWS:
        if not row.description.endswith(("{}", "_L0", "_L1")) and row.field != "expt_dp_ag":
            yield f"_{row.description}", row.field
            if row.gloo:
                yield f"_{row.description}_GLOO", f"{row.field}_gloo"


#: The private globals that hold a group, or a list or dict of groups.
GROUP_GLOBALS: Mapping[str, str] = {
    **dict(_globals_named_as_described()),
    "_HIERARCHICAL_CONTEXT_PARALLEL_GROUPS": "hcp",
    "_HYBRID_DP_CP_GROUPS": "dynamic_cp",
    "_DYNAMIC_DP_CP_GROUPS": "dynamic_cp",
    "_DYNAMIC_TENSOR_DATA_CONTEXT_PARALLEL_GROUPS": "dynamic_tp_cp",
    "_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT": "intra_dp_cp_gtp_remat",
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP": "intra_expt_dp",
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP_GLOO": "intra_expt_dp_gloo",
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP_WITH_GTP_REMAT": "intra_expt_dp_gtp_remat",
    "_INTER_PARTIAL_EXPERT_DATA_PARALLEL_GROUP": "inter_expt_dist_opt",
}

#: The private globals that hold the global ranks of this rank's group.
RANKS_GLOBALS: Mapping[str, str] = {
    "_TENSOR_MODEL_PARALLEL_GLOBAL_RANKS": "tp",
    "_PIPELINE_GLOBAL_RANKS": "pp",
    "_MODEL_PARALLEL_GLOBAL_RANKS": "mp",
    "_EMBEDDING_GLOBAL_RANKS": "embd",
    "_POSITION_EMBEDDING_GLOBAL_RANKS": "pos_embd",
    "_CONTEXT_PARALLEL_GLOBAL_RANKS": "cp",
    "_DATA_PARALLEL_GLOBAL_RANKS": "dp",
    "_DATA_PARALLEL_GLOBAL_RANKS_WITH_CP": "dp_cp",
    "_EXPERT_MODEL_PARALLEL_RANKS": "ep",
    "_GTP_WEIGHT_REMAT_GLOBAL_RANKS": "gtp_remat",
    "_EXPERT_GTP_WEIGHT_REMAT_GLOBAL_RANKS": "expt_gtp_remat",
}

#: The private globals that hold the setters' overrides and the rest of one grid's state.
STATE_GLOBALS: Mapping[str, str | None] = {
    **{f"_MPU_{name[4:].upper()}": field for name, field in SETTERS.items() if field},
    "_MPU_DATA_PARALLEL_WORLD_SIZE": "dp",
    "_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE": None,
    "_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK": None,
    "_WEIGHT_REPLICA_RANK_SETS": "dp_cp",
    "_global_process_group_list": None,
}

#: Accessors that answer 0 until ``torch.distributed`` is initialised, where the others assert.
ANSWER_BEFORE_DISTRIBUTED = frozenset(
    name
    for name, accessor in ACCESSORS.items()
    if accessor.reads in (Reads.SIZE, Reads.RANK) and accessor.field not in ("tp", "pp", "expt_tp")
)

#: Accessors that answer None or False until the grid is initialised.
ANSWER_BEFORE_GRID = frozenset(
    {
        "get_expert_tensor_parallel_world_size",
        "get_expert_tensor_parallel_rank",
        "is_rank_in_embedding_group",
        "is_rank_in_position_embedding_group",
    }
)

#: Fields of every release that a whole grid may hold as None, where their accessors assert.
ASSERTED_OPTIONAL_FIELDS = frozenset({"embd", "pos_embd", "hcp", "inter_dist_opt"})


def positional_parameters(name: str) -> tuple[str, ...]:
    """An accessor's leading parameters, as far as they mean the same on every release."""
    if name in STAGE_PREDICATES:
        return ("ignore_virtual", "vp_stage")
    if name == "get_tensor_and_data_parallel_group":
        return ("check_initialized", "with_context_parallel")
    if name == "get_amax_reduction_group":
        return ("with_context_parallel", "tp_only_amax_red")
    if name.startswith("get_data_parallel_"):
        return ("with_context_parallel",)
    if name.endswith(("_group", "_groups", "_global_ranks")) and "modulo" not in name:
        return ("check_initialized",)
    return ()

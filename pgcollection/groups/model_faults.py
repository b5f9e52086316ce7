"""What a model's config asks of its grid, and of the resources that a process has only once."""

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.patches import Feature
from pgcollection.compat.torch import c10d
from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import name_ranks
from pgcollection.groups.state import models_are_watched, ranks_in, state_of

_END_NCCL_EP = Feature("The ncclep dispatcher on one grid after another").needs(
    "megatron.core.transformer.moe.fused_a2a:nccl_ep_finalize", releases=">=0.19"
)
# These scale each block by itself. Any other recipe may reduce its largest values over a group.
_RECIPES_WITHOUT_AMAX = ("blockwise", "mxfp8")

#: The resources that serve one group a process, each with a config and the group that use it.
_claims: list[tuple[str, weakref.ref[Any], weakref.ref[dist.ProcessGroup]]] = []


def check_model(fields: Mapping[str, Any], config: object, known: Iterable[str] = ()) -> None:
    """Refuse a config with ``known`` faults or others on this grid, or note what it claims."""
    faults = [*known, *_embedding_faults(fields, config), *_amax_faults(fields, config)]
    wanted = {}
    if getattr(config, "tp_comm_overlap", False) and len(ranks_in(fields, "tp")) > 1:
        faults += _userbuffer_faults(fields)
        wanted["userbuffers"] = fields["tp"]
    is_flex = getattr(config, "moe_token_dispatcher_type", None) == "flex"
    backend = getattr(config, "moe_flex_dispatcher_backend", None)
    if is_flex and backend == "ncclep" and c10d.is_alive(fields.get("tp_ep")):
        wanted["ncclep"] = fields["tp_ep"]
        if any(group is not fields["tp_ep"] for group in _claimed("ncclep")):
            faults.append(
                "the ncclep dispatcher is also on for another grid, and it serves one group a "
                "process. Choose another moe_flex_dispatcher_backend for one of the two models"
            )
    if faults:
        raise GridError("\n  - ".join(["This config would give wrong results:", *faults]))
    _claims[:] = [claim for claim in _claims if claim[1]() is not None]
    for resource, group in wanted.items():
        _claims.append((resource, weakref.ref(config), weakref.ref(group)))
    if "ncclep" in wanted and _END_NCCL_EP.exists():
        state_of(fields).releases["ncclep"] = lambda state: _END_NCCL_EP.get()()


def _claimed(resource: str) -> Iterator[dist.ProcessGroup]:
    """A claim ends with its config or its group."""
    for claimed, config, reference in _claims:
        if claimed == resource and config() and (group := reference()) and c10d.is_alive(group):
            yield group


def grid_size(fields: Mapping[str, Any]) -> int | None:
    """None where a hand-made collection has too few fields to tell."""
    for axes in (("pp", "tp_dp_cp"), ("mp", "dp_cp"), ("pp", "tp", "dp_cp")):
        if all(isinstance(fields.get(axis), dist.ProcessGroup) for axis in axes):
            return math.prod(fields[axis].size() for axis in axes)
    return None


def _embedding_faults(fields: Mapping[str, Any], config: object) -> Iterator[str]:
    """A stage with MTP layers has a copy of the embedding, which only ``embd`` fills."""
    layout = getattr(getattr(config, "pipeline_model_parallel_layout", None), "layout", None)
    if not layout or not getattr(config, "mtp_num_layers", None) or "embd" not in fields:
        return
    pipeline = ranks_in(fields, "pp")
    if len(pipeline) != len(layout):
        return
    mtp_stages = set()
    for stage, chunks in enumerate(layout):
        if any(layer.name == "mtp" for chunk in chunks for layer in chunk):
            mtp_stages.add(stage)
    if fields["embd"]:
        inside = {pipeline.index(rank) for rank in ranks_in(fields, "embd") if rank in pipeline}
    elif (built := state_of(fields).embedding_stages) is not None:
        inside = set(built)
    else:  # All that this rank knows is that it is outside.
        inside = set(range(len(pipeline))) - {pipeline.index(dist.get_rank())}
    for stage in sorted(mtp_stages - inside - {0}):
        yield (
            f"the MTP layers are on pipeline stage {stage}, which is outside embd, so their copy "
            "of the embedding would never be filled. Build the grid with a get_embedding_ranks "
            "that includes that stage"
        )


def _amax_faults(fields: Mapping[str, Any], config: object) -> Iterator[str]:
    """Megatron takes this group from the globals, and the whole job where there are none."""
    recipe = getattr(config, "fp8_recipe", "delayed")
    fp8 = getattr(config, "fp8", None) and recipe not in _RECIPES_WITHOUT_AMAX
    if not (fp8 or getattr(config, "fp4", None) or getattr(config, "quant_recipe", None)):
        return
    name = "tp_cp" if getattr(config, "tp_only_amax_red", False) else "tp_dp_cp"
    theirs = megatron_globals.read_fields([name])
    used = ranks_in(theirs, name) if theirs else list(range(dist.get_world_size()))
    if fields.get(name):
        if not models_are_watched() and sorted(ranks_in(fields, name)) != sorted(used):
            yield (
                f"Megatron would reduce the quantisation's amax over {name_ranks(used)}, and not "
                f"over the collection's {name}, because it takes that group from the global grid. "
                "Call patch_megatron() first, or make this call inside use_process_groups"
            )
    elif len(set(used) & set(ranks_in(fields, "pp"))) > 1:  # Stages do not reduce in step.
        yield f"the quantisation's amax is reduced over {name}, which the collection lacks. Set it"


def _userbuffer_faults(fields: Mapping[str, Any]) -> Iterator[str]:
    ranks = ranks_in(fields, "tp")
    first = dist.get_rank() - dist.get_rank() % len(ranks)
    is_partial = (grid_size(fields) or dist.get_world_size()) < dist.get_world_size()
    if is_partial or ranks != list(range(first, first + len(ranks))):
        yield (
            "tp_comm_overlap uses Transformer Engine's userbuffers, which cut the whole job into "
            f"runs of consecutive ranks from 0. This grid's tp is {name_ranks(ranks)}"
            f"{', and it covers a part of the job' if is_partial else ''}. Set "
            "tp_comm_overlap=False"
        )
    elif any(c10d.ranks_of(group) != ranks for group in _claimed("userbuffers")):
        yield (
            "tp_comm_overlap is also on for a grid with other tensor-parallel ranks, and "
            "Transformer Engine's userbuffers serve one such group a process. Set "
            "tp_comm_overlap=False for one of the two models"
        )

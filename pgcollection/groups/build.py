"""Build a collection from ``initialize_model_parallel``'s arguments, and destroy it."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar, Unpack

import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection.compat.megatron import release
from pgcollection.compat.megatron.layout import installed_grid
from pgcollection.compat.torch import c10d, dynamo
from pgcollection.grid.arguments import Arguments, switch
from pgcollection.grid.errors import GridError
from pgcollection.grid.options import Options, options_of, timeout_of
from pgcollection.grid.plan import GridPlan, shape_in
from pgcollection.grid.schedule import Step, schedule
from pgcollection.grid.table import FIELDS
from pgcollection.groups.create import create, destroy, require_distributed
from pgcollection.groups.extras import StandardGridExtras, all_fields, created_in, each_group
from pgcollection.groups.state import forget_grids_of, jobs_with_partial_grids, state_of
from pgcollection.ranks.agreement import Peers, digest

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: By this process, for `pgcollection run` to say when it has done nothing.
grids_built = 0

# What stock Megatron exports for UCC: the first only where the user has not, the second always.
_UCC_DEFAULTS = {
    "TORCH_UCC_BLOCKING_WAIT": "none",
    "UCC_EC_CUDA_STREAM_TASK_MODE": "driver",
    "UCX_TLS": "ib,cuda_copy",
}
_UCC_SETTINGS = {
    "NSYS_UCP_COMM_PARAMS": "1",
    "UCX_RNDV_THRESH": "0",
    "UCX_NET_DEVICES": "all",
    "UCC_CL_BASIC_TLS": "^sharp,nccl",
}


def with_stock_signature(function: _Function) -> _Function:
    """Have ``help`` and ``inspect`` show the installed release's parameters."""
    own = inspect.signature(function)
    parameters = [
        *release.stock_signature().parameters.values(),
        *(p for p in own.parameters.values() if p.kind > p.VAR_POSITIONAL),
    ]
    vars(function)["__signature__"] = own.replace(parameters=parameters)
    return function


@with_stock_signature
def build_process_group_collection(
    *args: Any, share_communicators: bool = False, **kwargs: Unpack[Arguments]
) -> tuple[ProcessGroupCollection, StandardGridExtras]:
    """Make the groups that ``initialize_model_parallel`` would, and touch none of its globals.

    Every rank of the job calls this with the same arguments. A rank outside the grid (see
    ``rank_offset`` and ``local_world_size``) gets a collection whose groups are all None.

    Args:
        *args: The arguments of the installed Megatron's function, by position.
        share_communicators: Let fields with the same ranks and options use one group, except
            where Megatron overlaps their traffic. This saves GPU memory and start-up time.
        **kwargs: The same arguments, by keyword.

    Returns:
        Megatron's collection, and the extras: the plan, and the groups that have no field.

    Raises:
        GridError: On every rank, if any rank's arguments are invalid, the ranks disagree, or one
            does not arrive within ``distributed_timeout_minutes``, or else the job's timeout.

    Example:
        ```python
        from pgcollection import build_process_group_collection

        pg_collection, extras = build_process_group_collection(tensor_model_parallel_size=2)
        assert pg_collection.tp.size() == 2
        ```
    """
    return build(args, kwargs, share_communicators)


def build(
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    share: bool,
    precondition: Callable[[], None] = lambda: None,
) -> tuple[ProcessGroupCollection, StandardGridExtras]:
    require_distributed()
    c10d.GROUPS.check()
    peers = Peers.of_job(_timeout_if_given(args, kwargs))
    try:
        values = release.bind_arguments(args, kwargs)
        timeout = timeout_of(values["distributed_timeout_minutes"])
        plan, unknown_fields = installed_grid(dist.get_world_size(), values)
        options = options_of(values, shape_in(plan), switch("share_communicators", share))
        _check_backends(options)
        precondition()
    except Exception as error:
        raise peers.refuse(error)  # noqa: B904 (it sets the cause)
    steps = schedule(plan, options, release.collection_fields())
    _export_environment(options)
    made = create(peers, steps, _statement(plan, values, options), timeout)
    dynamo.guard_on_groups()
    fields = _by_field(made, steps)
    _note_grid(plan, fields)
    return _collection({**fields, **unknown_fields}), _extras(plan, fields, made)


def destroy_process_group_collection(
    pg_collection: ProcessGroupCollection, extras: StandardGridExtras | None
) -> None:
    """Free each group of a grid once, and its random state, FP8 state and CUDA graphs.

    Every rank of the grid calls this. The job's own group stays, and a second call does nothing.
    The fields keep their dead groups, on which a collective raises; None would quietly mean the
    whole job. Gloo closes a group's sockets when the last reference to it goes.

    Args:
        pg_collection: The grid's groups.
        extras: The builder's second result, or None for a collection that has none.

    Raises:
        TypeError: ``pg_collection`` is no collection.
        GridError: ``extras`` belong to another grid.

    Example:
        ```python
        from pgcollection import build_process_group_collection, destroy_process_group_collection

        grid = build_process_group_collection(tensor_model_parallel_size=2)
        destroy_process_group_collection(*grid)
        ```
    """
    fields = all_fields(pg_collection, extras, "destroy_process_group_collection")
    groups = [*created_in(extras), *(group for _, group in each_group(fields))]
    forget_grids_of(group for group in groups if group is not dist.group.WORLD)
    destroy(dict.fromkeys(groups))
    c10d.forget_meshes()


def _timeout_if_given(args: tuple[object, ...], kwargs: Mapping[str, object]) -> timedelta | None:
    given = dict(zip(release.stock_signature().parameters, args, strict=False), **kwargs)
    with contextlib.suppress(GridError):
        return timeout_of(given.get("distributed_timeout_minutes"))
    return None


def _check_backends(options: Options) -> None:
    backend = options.pipeline_backend
    if backend == "ucc" and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        raise GridError(
            "The UCC pipeline backend needs CUDA_DEVICE_MAX_CONNECTIONS above 1, but it is 1. "
            "Raise or unset it, or use the default backend."
        )
    if backend is not None and not dist.is_backend_available(backend):
        raise GridError(
            f"pipeline_model_parallel_comm_backend is {backend!r}, but this torch was built "
            "without it. Pass None for the job's own backend."
        )


def _export_environment(options: Options) -> None:
    # As in stock: left set, it would hand SHARP to whichever communicator happens to start first.
    os.environ.pop("NCCL_COLLNET_ENABLE", None)
    if options.pipeline_backend == "ucc":
        os.environ.update({k: v for k, v in _UCC_DEFAULTS.items() if k not in os.environ})
        os.environ.update(_UCC_SETTINGS)


def _statement(plan: GridPlan, values: Mapping[str, object], options: Options) -> dict[str, str]:
    """All that decides which calls a rank makes, whatever the spelling of its arguments."""
    shape = shape_in(plan)
    sizes = ("tensor_model", "pipeline_model", "context", "expert_model")
    settings = {
        "fields of Megatron's collection": len(release.collection_fields()),
        **{f"{axis}_parallel_size": values[f"{axis}_parallel_size"] for axis in sizes},
        "rank_offset": plan.rank_offset,
        **{field.name: getattr(shape, field.name) for field in dataclasses.fields(shape)},
        "create_gloo_process_groups": options.gloo,
        "pipeline_model_parallel_comm_backend": options.pipeline_backend,
        "SHARP group": options.sharp_field,
        "share_communicators": options.share,
        "NCCL settings": sorted(options.nccl.items()) if options.share else "any",
    }
    return {name: _brief(str(value)) for name, value in settings.items()}


def _brief(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:100]}... (digest {digest(text)})"


def _by_field(made: Mapping[str, dist.ProcessGroup], steps: list[Step]) -> dict[str, Any]:
    """Every field of the table, in the form that Megatron gives it."""
    named = dict(made)
    fields: dict[str, Any] = dict.fromkeys(FIELDS)
    fields |= {"hcp": {}, "dynamic_cp": {}, "dynamic_tp_cp": {}}
    for step in steps:
        if step.groups.index_of(dist.get_rank()) is None:
            continue
        named[step.name] = named[step.same_as or step.name]
        field, _, key = step.name.removesuffix("]").partition("[")
        if key:
            fields[field][int(key)] = named[step.name]
        else:
            fields[field] = named[step.name]
    return fields | {"hcp": list(fields["hcp"].values()) or None}


def _note_grid(plan: GridPlan, fields: Mapping[str, Any]) -> None:
    global grids_built
    grids_built += 1
    if plan.local_world_size < dist.get_world_size() and dist.group.WORLD:
        jobs_with_partial_grids.add(dist.group.WORLD)
    if pipeline := plan.ranks("pp", dist.get_rank()):
        inside = [stage for stage, rank in enumerate(pipeline) if plan.ranks("embd", rank)]
        state_of(fields).embedding_stages = frozenset(inside)


def _collection(fields: Mapping[str, object]) -> ProcessGroupCollection:
    names = release.collection_fields()
    collection = release.collection_class()(**{name: fields[name] for name in names})
    if "dp_gtp_remat" not in names and fields["dp_gtp_remat"] is not fields["dp"]:
        collection.dp_gtp_remat = fields["dp_gtp_remat"]  # 0.19 has the group but no field.
    return collection


def _extras(
    plan: GridPlan, fields: Mapping[str, Any], made: Mapping[str, dist.ProcessGroup]
) -> StandardGridExtras:
    return StandardGridExtras(
        plan=plan,
        virtual_pipeline_model_parallel_size=shape_in(plan).virtual_pipeline_size,
        tp_dp=fields["tp_dp"],
        amax=fields["tp_dp"],
        hybrid_cp=fields["dynamic_cp"],
        dp_cp_ag=fields["dp_cp_ag"],
        **{name: group for name, group in fields.items() if name.endswith("_gloo")},
        _fields=fields,
        _created=tuple(made.values()),
    )

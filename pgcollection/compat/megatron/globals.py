"""``parallel_state``'s private globals, read and written as collection fields."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pgcollection.accessors import (
    AXES,
    FIELDS,
    GROUP_GLOBALS,
    RANKS_GLOBALS,
    SPANS_GTP,
    STATE_GLOBALS,
)
from pgcollection.compat.megatron import release
from pgcollection.compat.megatron.layout import unknown_globals
from pgcollection.compat.patches import Feature, Handler, intercept_function
from pgcollection.grid.plan import GridPlan, shape_in, table_of

if TYPE_CHECKING:
    import torch.distributed as dist

#: Fields that are None or empty on some rank of some initialised grid.
OPTIONAL_FIELDS = frozenset(
    {"embd", "pos_embd", "hcp", "dynamic_cp", "dynamic_tp_cp", "dp_cp_ag", "expt_dp_ag"}
    | {"inter_dist_opt", "inter_expt_dist_opt", "intra_dp_cp_gloo", "intra_expt_dp_gloo"}
)
_DICT_FIELDS = ("dynamic_cp", "dynamic_tp_cp")
#: The globals that a program sets on a grid which is built, with the releases that have each.
SETTINGS = {name: ">=0.16" for name in STATE_GLOBALS if name.startswith(("_MPU_", "_VIRTUAL_"))}
SETTINGS["_GLOBAL_SYMMETRIC_MEMORY_BUFFER"] = "<0.17"  # It belongs to one tensor-parallel group.
VIRTUAL_SIZE = "_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE"

_STATE = "megatron.core.parallel_state"
GLOBAL_GRID = Feature("Reading or setting Megatron's global grid")
_CREATED = GLOBAL_GRID.needs(f"{_STATE}:_global_process_group_list")
for _field, _since in FIELDS.items():
    _paths = [f"{_STATE}:{name}" for name, field in GROUP_GLOBALS.items() if field == _field]
    if _paths and _field not in OPTIONAL_FIELDS:
        GLOBAL_GRID.needs(*_paths, releases=f">=0.{_since}" if _since > 16 else "")


@functools.cache
def _namespace() -> dict[str, Any]:
    GLOBAL_GRID.check()
    return vars(release.module("parallel_state"))


@functools.cache
def _tables() -> tuple[dict[str, Any], dict[str, str]]:
    """The module's namespace, and for each field the global that holds it in this release."""
    homes = {field: name for name, field in GROUP_GLOBALS.items() if name in _namespace()}
    homes.setdefault("inter_dist_opt", homes["inter_expt_dist_opt"])
    for field, (plain, _) in SPANS_GTP.items():
        homes.setdefault(field, homes[plain])
    return _namespace(), {field: name for field, name in homes.items() if field not in _DICT_FIELDS}


def read_fields(names: Iterable[str]) -> dict[str, Any] | None:
    """These fields of the global grid, or None if it is not initialised."""
    namespace, homes = _tables()
    fields = {}
    for name in names:
        group = fields[name] = namespace[homes[name]] if name in homes else _computed(name)
        if group is None and (name not in OPTIONAL_FIELDS or not _has_any_group()):
            return None
    return fields


def global_of(field: str) -> str | None:
    """The one global that holds this field, if there is one."""
    return _tables()[1].get(field)


def _computed(name: str) -> dict[int, dist.ProcessGroup] | None:
    """A field that no single global holds. Stock keeps its all-gather groups in none."""
    if name not in _DICT_FIELDS or not _has_any_group():
        return None
    namespace = _namespace()
    with_tp = name == "dynamic_tp_cp" and namespace["_DYNAMIC_TENSOR_DATA_CONTEXT_PARALLEL_GROUPS"]
    return dict(with_tp or namespace["_DYNAMIC_DP_CP_GROUPS"])


def _has_any_group() -> bool:
    namespace, homes = _tables()
    return any(namespace[homes[field]] is not None for field in ("tp", "pp", "dp"))


def axes() -> dict[str, Any]:
    """The global grid's groups on the five axes, which are None if there is none."""
    namespace, homes = _tables()
    return {field: namespace[homes[field]] for field in AXES}


def known_fields() -> dict[str, Any]:
    """Every field of the global grid that one global holds, or nothing if there is no grid."""
    namespace, homes = _tables()
    return {field: namespace[name] for field, name in homes.items()} if _has_any_group() else {}


def intercept(names: Iterable[str], handler: Handler, innermost: bool = False) -> ExitStack:
    """Send these functions' calls to ``handler(name, proceed, ...)``, until the result is closed.

    Those that the release lacks, or that a mock has replaced, are left out.
    """
    hooks = ExitStack()
    for name in names:
        if inspect.isfunction(function := _namespace().get(name)):
            named = functools.partial(handler, name)
            hooks.enter_context(intercept_function(function, named, innermost))
    return hooks


def created_groups() -> list[dist.ProcessGroup]:
    """The groups that Megatron lists as its own, but for the job's."""
    return [group for group in _CREATED.get() or () if group is not None]


def snapshot() -> dict[str, Any]:
    """Every global that belongs to one grid."""
    namespace = _namespace()
    names = (*GROUP_GLOBALS, *RANKS_GLOBALS, *STATE_GLOBALS, *SETTINGS, *unknown_globals())
    return {name: namespace[name] for name in names if name in namespace}


def assign(values: Mapping[str, object]) -> None:
    namespace = _namespace()
    namespace.update({name: value for name, value in values.items() if name in namespace})


def clear() -> None:
    assign(dict.fromkeys(snapshot()))


def has_overrides() -> bool:
    """Whether a ``set_*`` function has changed what some accessor of a rank or a size answers."""
    return any(_namespace().get(name) is not None for name in SETTINGS if name.startswith("_MPU_"))


def default_settings(values: Mapping[str, object]) -> None:
    """Give the `SETTINGS` that the program has not set these values."""
    assign({name: values.get(name) for name in SETTINGS if _namespace().get(name) is None})


def group_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The globals that hold groups and their ranks; None for a field that is not there."""
    import torch.distributed as dist

    from pgcollection.compat.torch import c10d

    groups = {name: group for name, group in fields.items() if isinstance(group, dist.ProcessGroup)}
    for field, (plain, axis) in SPANS_GTP.items():
        if plain in groups and (axis not in groups or groups[axis].size() == 1):
            groups.setdefault(field, groups[plain])
    if "dp_cp_gtp_remat" in groups and "gtp_remat" in groups and groups["gtp_remat"].size() > 1:
        groups["intra_dp_cp_gtp_remat"] = groups["dp_cp_gtp_remat"]  # GTP has one instance.
    if "expt_dp_gtp_remat" in groups:
        groups.setdefault("intra_expt_dp_gtp_remat", groups["expt_dp_gtp_remat"])
    # Before 0.21 one global serves both, and the collection has only the dense field.
    if "inter_expt_dist_opt" not in release.collection_fields() and "inter_dist_opt" in groups:
        groups["inter_expt_dist_opt"] = groups["inter_dist_opt"]
    bound = {**groups, "hcp": fields.get("hcp")}
    bound |= {field: dict(fields.get(field) or {}) for field in _DICT_FIELDS}
    values: dict[str, Any] = {name: bound.get(field) for name, field in GROUP_GLOBALS.items()}
    for name, field in RANKS_GLOBALS.items():
        values[name] = c10d.ranks_of(groups[field]) if field in groups else None
    return {**values, **unknown_globals()}


def plan_values(plan: GridPlan, created: Iterable[dist.ProcessGroup]) -> dict[str, object]:
    """The other globals that stock initialisation sets."""
    values: dict[str, object] = {
        "_WEIGHT_REPLICA_RANK_SETS": table_of(plan)["dp_cp"].groups,
        "_global_process_group_list": [None, *created],
    }
    if (size := shape_in(plan).virtual_pipeline_size) is not None:
        values[VIRTUAL_SIZE] = size
        values["_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK"] = 0
    return values

"""How the installed Megatron lays a grid out, found by letting it do so.

Its own ``initialize_model_parallel`` does a dry run on a miniature of the job's grid. The miniature
has the job's order and features, but every axis is at most 2 long, so this takes milliseconds. An
axis that the job does not use is not compared: a fork may do with it as it likes.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from pgcollection.compat.megatron import release
from pgcollection.compat.megatron.dry_run import DryRun, dry_run
from pgcollection.grid.arguments import DEFAULTS, complete
from pgcollection.grid.errors import GridError
from pgcollection.grid.plan import GridPlan
from pgcollection.grid.shape import Shape, shape_of

#: The dense axis that GTP comes after: cp from megatron-core 0.20, and tp before.
_GTP_PLACES = ("cp", "tp")
#: Each callback, with the function of Megatron's that stands in for it, and the field it decides.
_CALLBACKS = {
    "get_embedding_ranks": ("default_embedding_ranks", "embd"),
    "get_position_embedding_ranks": ("default_position_embedding_ranks", "pos_embd"),
}


class UnknownGroup:
    """Stands where the installed Megatron has a group that we cannot make, and raises when used.

    None would be read as "no parallelism" by Megatron, and as "the whole job" by torch.
    """

    def __init__(self, name: str) -> None:
        self._unknown = name

    def __repr__(self) -> str:
        return f"<{self._unknown}, which pgcollection does not make>"

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__") or attribute == "_unknown":  # copy and pickle look around.
            raise AttributeError(attribute)
        self._refuse()

    def _refuse(self, *ignored: object) -> NoReturn:
        raise GridError(
            f"This job uses {self._unknown}, which the installed Megatron sets up but pgcollection "
            "does not know. Set it yourself, or initialise with stock Megatron."
        )

    __bool__ = __getitem__ = __len__ = _refuse


_unknown_globals: dict[str, UnknownGroup] = {}


def installed_grid(
    world_size: int, values: Mapping[str, Any]
) -> tuple[GridPlan, dict[str, UnknownGroup | None]]:
    """`plan_grid` for completed arguments, checked against the installed Megatron.

    With it come the collection's fields that we do not know, None where stock leaves them empty.
    """
    _warn_of_bypassed_wrappers()
    shape = shape_of(world_size, {**values, **dict.fromkeys(_CALLBACKS)})
    values = {**values, **_unusual_default_callbacks(GridPlan(shape), values)}
    size, small = _miniature(shape, values["order"])
    stock = _run_stock(size, small)
    differences = {}
    for place in _GTP_PLACES:
        ours = GridPlan(shape_of(size, complete(small), gtp_follows=place))
        differences[place] = list(_differences(ours, stock))
    best = min(differences, key=lambda place: len(differences[place]))
    if differences[best]:
        raise GridError(
            "The installed Megatron lays this kind of grid out in a way that pgcollection does not "
            f"know. On {size} ranks with {_spelled(small)}: {'; '.join(differences[best])}. "
            "Initialise this grid with stock Megatron; the helpers and use_process_groups work on "
            "its groups too."
        )
    unknown = {f: UnknownGroup(f) if is_set else None for f, is_set in stock.unknown_fields.items()}
    return GridPlan(shape_of(world_size, values, gtp_follows=best)), unknown


@functools.cache
def unknown_globals() -> Mapping[str, UnknownGroup]:
    """Stand-ins for the globals that we do not know, to which each later dry run adds."""
    with contextlib.suppress(GridError):  # Whoever builds is told. Binding groups needs no layout.
        _run_stock(2, {})
    return _unknown_globals


def _run_stock(world_size: int, arguments: Mapping[str, Any]) -> DryRun:
    try:
        stock = dry_run(world_size, _as_stock_takes(arguments))
    except Exception as error:
        raise GridError(
            "pgcollection cannot check its layout against the installed Megatron, whose "
            f"initialize_model_parallel raised {error!r} in a dry run on {world_size} ranks with "
            f"{_spelled(arguments)}. Initialise this grid with stock Megatron."
        ) from error
    for name in stock.unknown_globals:
        _unknown_globals.setdefault(name, UnknownGroup(name))
    return stock


def _as_stock_takes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are at their default, which the installed Megatron may not even have."""
    parameters = release.stock_signature().parameters
    defaults = {**DEFAULTS, **{name: parameter.default for name, parameter in parameters.items()}}
    return {name: value for name, value in arguments.items() if value != defaults[name]}


def _unusual_default_callbacks(plan: GridPlan, values: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron's default callbacks, where they apply and choose other stages than we do."""
    state, first = release.module("parallel_state"), plan.rank_offset
    unusual = {}
    for argument, (name, field) in _CALLBACKS.items():
        default = values[argument] is None and getattr(state, name, None)
        if default and sorted(default(plan.ranks("pp", first))) != plan.ranks(field, first):
            unusual[argument] = default
    return unusual


def _warn_of_bypassed_wrappers() -> None:
    state = vars(release.module("parallel_state"))
    for name in ("create_group", "get_nccl_options"):
        if name in state and getattr(state[name], "__globals__", None) is not state:
            warnings.warn(
                f"parallel_state.{name} has been replaced, but pgcollection does not call it. To "
                "see or change every group, wrap torch.distributed.new_group instead.",
                stacklevel=2,
            )


def _miniature(shape: Shape, order: str) -> tuple[int, dict[str, Any]]:
    """A small world, and the arguments for it."""

    def dense(axis: str) -> int:
        return min(shape.dense.size(axis), 2)

    def expert(axis: str) -> int:
        return min(shape.expert.size(axis), 2)

    # Two levels of hierarchical context parallelism show their order.
    levels = (2, 2) if shape.hierarchical_cp_sizes and dense("seq") == 1 < dense("cp") else None
    cp = 4 if levels else dense("cp")
    instances = min(shape.optimizer_instances, 2), min(shape.expert_optimizer_instances, 2)
    small = {
        "tensor_model_parallel_size": dense("tp"),
        "pipeline_model_parallel_size": dense("pp"),
        "context_parallel_size": cp * dense("seq"),
        "hierarchical_context_parallel_sizes": levels,
        "gtp_remat_size": dense("gtp_remat") * dense("seq"),
        "gtp_remat_num_sequence_shards": dense("seq"),
        "expert_model_parallel_size": expert("ep"),
        "expert_tensor_parallel_size": expert("tp") if expert("tp") != dense("tp") else None,
        "expert_gtp_remat_size": expert("gtp_remat"),
        "num_distributed_optimizer_instances": instances[0],
        "expert_num_distributed_optimizer_instances": (
            instances[1] if instances[0] != instances[1] else None
        ),
        "hybrid_context_parallel": bool(shape.hybrid_cp_sizes),
        "dynamic_context_parallel": bool(shape.dynamic_cp_sizes) and dense("seq gtp_remat") == 1,
        "order": order.lower(),
    }
    dense_ranks = cp * math.prod(map(dense, ("tp", "seq", "gtp_remat", "pp")))
    expert_ranks = math.prod(map(expert, ("tp", "ep", "gtp_remat", "pp")))
    size = max(dense_ranks, expert_ranks) * 2 * max(instances)
    # An order that suits the job's sizes may not suit the miniature's, by stock's rule or by ours.
    if dense("pp") == 1 or dense_ranks == expert_ranks or order.lower().endswith("pp"):
        with contextlib.suppress(GridError):
            for place in _GTP_PLACES:
                shape_of(size, complete(small), gtp_follows=place)
            return size, small
    return size, small | {"order": DEFAULTS["order"]}


def _spelled(arguments: Mapping[str, object]) -> str:
    chosen = (f"{name}={value!r}" for name, value in _as_stock_takes(arguments).items())
    return ", ".join(chosen) or "the defaults"


def _differences(ours: GridPlan, stock: DryRun) -> Iterator[str]:
    """Where rank 0 holds another group than in our plan, or another rank's was never made."""
    for field in filter(stock.held.__contains__, ours.fields):
        missing = [ranks for ranks in ours.groups(field) if tuple(ranks) not in stock.created]
        if stock.held[field] != ours.ranks(field, 0):
            yield f"rank 0's {field} is {stock.held[field]}, not {ours.ranks(field, 0)}"
        elif missing:
            yield f"it makes no {field} group {missing[0]}"

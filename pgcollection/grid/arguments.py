"""The arguments of ``initialize_model_parallel``, in any release since 0.16."""

import contextlib
import math
import operator
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from pgcollection.grid.errors import GridError, UnknownArgument, suggest

RanksCallback = Callable[[list[int]], Iterable[int]]


class Arguments(TypedDict, total=False):
    """The keywords. Their types serve type checkers, and also give the defaults and checks."""

    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int
    virtual_pipeline_model_parallel_size: int | None
    context_parallel_size: int
    hierarchical_context_parallel_sizes: Sequence[int] | None
    hybrid_context_parallel: bool
    dynamic_context_parallel: bool
    min_dynamic_context_parallel_size: int
    expert_model_parallel_size: int
    expert_tensor_parallel_size: int | None
    gtp_remat_size: int
    expert_gtp_remat_size: int
    gtp_remat_num_sequence_shards: int
    num_distributed_optimizer_instances: int
    expert_num_distributed_optimizer_instances: int | None
    order: str
    get_embedding_ranks: RanksCallback | None
    get_position_embedding_ranks: RanksCallback | None
    rank_offset: int
    local_world_size: int | None
    create_all_gather_group: bool | None
    create_separate_param_all_gather_groups: bool
    # How the groups are made, not who is in them:
    create_gloo_process_groups: bool
    distributed_timeout_minutes: float
    pipeline_model_parallel_comm_backend: str | None
    nccl_communicator_config_path: str | os.PathLike[str] | None
    high_priority_stream_groups: Sequence[str] | None
    use_sharp: bool
    sharp_enabled_group: str | None


_TYPES = Arguments.__annotations__
_DEFAULT_OF_TYPE = {int: 1, bool: False, bool | None: False}
DEFAULTS: Mapping[str, Any] = {
    **{name: _DEFAULT_OF_TYPE.get(kind) for name, kind in _TYPES.items()},
    "order": "tp-cp-ep-dp-pp",
    "rank_offset": 0,
    "create_gloo_process_groups": True,
    "distributed_timeout_minutes": 30,
}
#: The arguments that later releases replace.
SUCCESSORS = {
    "hybrid_context_parallel": "dynamic_context_parallel",
    "create_all_gather_group": "create_separate_param_all_gather_groups",
}


def complete(given: Mapping[str, object]) -> dict[str, Any]:
    """Every argument, with defaults filled in and the numbers and switches checked one by one."""
    values = {**DEFAULTS, **given}
    for name, value in values.items():
        if name not in _TYPES:
            raise UnknownArgument(f"There is no argument {name!r}. {suggest(name, DEFAULTS)}")
        kind = _TYPES[name]
        if kind is int or (kind == int | None and value is not None):
            values[name] = integer(name, value, least=0 if name == "rank_offset" else 1)
        elif kind in (bool, bool | None):
            values[name] = switch(name, value)
        elif kind == Sequence[int] | None:
            sizes = [integer(f"Each of {name}", size) for size in items(name, value, "sizes")]
            values[name] = sizes or None
        elif kind is str and not isinstance(value, str):
            raise wrong(name, f"text like {DEFAULTS[name]!r}", value)
    return values


def wrong(name: str, expected: str, value: object) -> GridError:
    return GridError(f"{name} must be {expected}, but is {reprlib.repr(value)}.")


def integer(name: str, value: Any, least: int = 1) -> int:
    """``value`` as an int. NumPy's integers pass; a bool or a float is a mistake."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    is_number = isinstance(value, int | float) and abs(value) < math.inf
    raise GridError(
        f"{name} must be an integer of at least {least}, but is {reprlib.repr(value)} "
        f"({type(value).__name__}). The nearest that is: "
        f"{max(least, round(value)) if is_number else least}."
    )


def switch(name: str, value: object) -> bool:
    if value not in (None, True, False):
        raise wrong(name, "True or False", value)
    return bool(value)


def items(name: str, value: object, of: str) -> list[Any]:
    """An optional list argument as a list."""
    if value is None:
        return []
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise wrong(name, f"a list of {of}", value)
    return list(value)


def require_divisor(name: str, value: int, whole: str, total: int) -> None:
    if total % value:
        raise GridError(f"{name} must divide {whole}, but {total} % {value} = {total % value}.")

"""Megatron's seeds say which ranks draw the same numbers, so they are right for one layout only.

Seeded from a grid with other ranks, a model's shards start equal, or its replicas differ. So such
a model draws its weights from the same seed with its own ranks. Its dropout is refused.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from pgcollection.bridge import variables
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron import release
from pgcollection.grid.errors import GridError
from pgcollection.groups.state import ranks_in

#: The arguments that Megatron takes from the globals if they are left out, each with its axis.
_AXIS_OF = {
    "tp_rank": "tp",
    "ep_rank": "ep",
    "etp_rank": "expt_tp",
    "gtp_remat_rank": "gtp_remat",
    "egtp_remat_rank": "expt_gtp_remat",
    "gtp_remat_world_size": "gtp_remat",
    "egtp_remat_world_size": "expt_gtp_remat",
}
#: The axes that a model has groups for, each with its ranks.
_Layout = frozenset[tuple[object, ...]]


@dataclasses.dataclass
class _Seeding:
    """The last call of ``model_parallel_cuda_manual_seed``, and what has become of its state."""

    repeat: Callable[..., object] | None = None
    #: The arguments that it left out, each with the ranks of the global group that answered.
    assumed: Mapping[str, list[int]] = dataclasses.field(default_factory=dict)
    global_layout: _Layout = frozenset()
    #: The tracker's dict. Drawing changes it in place; seeding and ``set_states`` replace it.
    tracked: object = None
    #: Those of the models built since, until one trains with dropout.
    layouts: set[_Layout] = dataclasses.field(default_factory=set)
    #: The state of each other layout, so that its next chunk does not get the same weights.
    streams: dict[_Layout, Any] = dataclasses.field(default_factory=dict)


def note_seeding(seed: Callable[..., object], arguments: Mapping[str, object]) -> None:
    grid, assumed = megatron_globals.known_fields(), {}
    if not megatron_globals.has_overrides():  # Or the program has chosen the ranks itself.
        left_out = [name for name in _AXIS_OF if arguments.get(name, 0) is None]
        assumed = {name: ranks_in(grid, _AXIS_OF[name]) for name in left_out}
    repeat = functools.partial(seed, **arguments)
    _saved()[__name__] = _Seeding(repeat, assumed, _layout(grid), _tracked())


@contextlib.contextmanager
def drawing_weights(fields: Mapping[str, Any], config: object) -> Iterator[None]:
    """Around the building of a model on these groups."""
    seeding, layout = _last_seeding(), _layout(fields)
    is_misfit = _assumed_other_ranks(seeding, fields, config)
    seeding.layouts.add(seeding.global_layout if is_misfit else layout)
    # On the CPU, every rank draws the whole tensor and keeps its shard.
    if not (is_misfit and seeding.repeat) or getattr(config, "use_cpu_initialization", False):
        yield
        return
    outer = _random_state()
    _saved()[__name__] = _Seeding()  # The model's parts go on in this state.
    try:
        if layout in seeding.streams:
            _set_random_state(*seeding.streams[layout])
        else:
            seeding.repeat(**{name: _argument(name, fields) for name in seeding.assumed})
        yield
        seeding.streams[layout] = _random_state()
    finally:
        _saved()[__name__] = seeding
        _set_random_state(*outer)
        seeding.tracked = _tracked()


def claim_for_dropout(model_name: str, fields: Mapping[str, Any]) -> None:
    layout, seeding = _layout(fields), _last_seeding()
    # A hand-made collection may leave axes out.
    fits = any(layout <= other or other <= layout for other in seeding.layouts)
    if seeding.layouts and not fits:
        raise GridError(
            f"This {model_name} trains with dropout, but the random state was last seeded or used "
            "for a grid with other ranks. Seed, build and train each model in a "
            "use_process_groups block of its grid, which has a random state of its own."
        )
    seeding.layouts = {layout}


def _assumed_other_ranks(seeding: _Seeding, fields: Mapping[str, Any], config: object) -> bool:
    has_experts = bool(getattr(config, "num_moe_experts", None))
    for name, ranks in seeding.assumed.items():
        axis = _AXIS_OF[name]
        matters = has_experts or axis in ("tp", "gtp_remat")
        if matters and fields.get(axis) and ranks_in(fields, axis) != ranks:
            return _tracked() is seeding.tracked
    return False


def _argument(name: str, fields: Mapping[str, Any]) -> int:
    ranks = ranks_in(fields, _AXIS_OF[name])
    return len(ranks) if name.endswith("size") else ranks.index(dist.get_rank())


def _layout(fields: Mapping[str, Any]) -> _Layout:
    axes = [axis for axis in ("tp", "pp", "cp", "ep") if fields.get(axis)]
    return frozenset((axis, *ranks_in(fields, axis)) for axis in axes)


def _saved() -> dict[object, Any]:
    """Each grid's blocks have a random state of their own."""
    return variables.trackers.installed.saved


def _last_seeding() -> _Seeding:
    seeding: _Seeding = _saved().setdefault(__name__, _Seeding())
    return seeding


def _tracker() -> Any:
    return release.module("tensor_parallel.random").get_cuda_rng_tracker()


def _tracked() -> object:
    return getattr(_tracker(), "states_", None)


def _random_state() -> tuple[torch.Tensor, object]:
    return torch.cuda.get_rng_state(), _tracker().get_states()


def _set_random_state(default: torch.Tensor, tracked: object) -> None:
    torch.cuda.set_rng_state(default)
    _tracker().set_states(tracked)

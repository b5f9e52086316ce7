"""The nearest arguments that make an impossible grid possible. Each is tried before it is named."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pgcollection.grid.arguments import DEFAULTS

#: Whether these completed arguments, with ``world_size`` among them, describe a possible grid.
Fits = Callable[[Mapping[str, Any]], bool]

# To either side of the job's size. Rules beyond divisibility reject only some of them.
_MULTIPLES_TRIED = 32


def remedies(values: Mapping[str, Any], fits: Fits) -> str:
    """A sentence that offers every single change that fits, or else several changes together."""
    chosen = [name for name in DEFAULTS if values[name] != DEFAULTS[name]]
    # Unset, these follow another argument, and setting them is a common way out.
    if values["expert_model_parallel_size"] > 1:
        chosen.append("expert_tensor_parallel_size")
    if values["rank_offset"]:
        chosen.append("local_world_size")
    offers = []
    for name in dict.fromkeys([*chosen, "world_size"]):
        if fitting := _nearest(name, values, fits):
            offers.append(f"{name} {' or '.join(map(repr, fitting))}")
    return f"Nearest values that fit: {'; '.join(offers) or _together(chosen, values, fits)}."


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _nearest(name: str, values: Mapping[str, Any], fits: Fits) -> list[object]:
    """The fitting value next below the given one and next above it, or else the default."""

    def first_of(candidates: Iterable[object]) -> list[object]:
        return next(([tried] for tried in candidates if fits({**values, name: tried})), [])

    value = values[name]
    if value is None:
        value = values["tensor_model_parallel_size" if "tensor" in name else "world_size"]
    sizes = _sizes(name, values) if type(value) is int else []
    below = first_of(size for size in reversed(sizes) if size < value)
    above = first_of(size for size in sizes if size > value)
    return below + above or first_of([DEFAULTS.get(name, value)])


def _sizes(name: str, values: Mapping[str, Any]) -> list[int]:
    """The values worth trying for an integer argument, ascending."""
    world_size, offset = values["world_size"], values["rank_offset"]
    ranks = values["local_world_size"] or world_size
    if name == "rank_offset":
        return [max(world_size - ranks, 0)]
    if name not in ("world_size", "local_world_size"):
        return divisors(ranks)
    if name == "world_size" and values["local_world_size"]:
        return [offset + ranks]
    dense = values["tensor_model_parallel_size"] * values["context_parallel_size"]
    stage = math.lcm(dense, values["expert_model_parallel_size"], values["gtp_remat_size"])
    unit = stage * values["pipeline_model_parallel_size"]
    nearest = min(ranks, world_size - offset) // unit
    return [unit * n for n in range(max(nearest - _MULTIPLES_TRIED, 1), nearest + _MULTIPLES_TRIED)]


def _together(chosen: list[str], values: Mapping[str, Any], fits: Fits) -> str:
    """Start from the defaults, which always fit, and take back each argument that still does."""
    grid = {**values, **{name: DEFAULTS[name] for name in chosen}}
    # Where the grid lies comes first, since the sizes must divide its ranks.
    for name in sorted(chosen, key=lambda name: name != "local_world_size"):
        if fits(grid | {name: values[name]}):
            grid[name] = values[name]
        elif type(values[name]) is int:
            grid[name] = _nearest(name, grid | {name: values[name]}, fits)[0]
    changes = (f"{name} {grid[name]!r}" for name in grid if grid[name] != values[name])
    return " with ".join(changes)

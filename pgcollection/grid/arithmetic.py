"""Divisibility rules, whose errors show the arithmetic and the nearest sizes that fit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from pgcollection.grid.errors import GridError


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def nearest(value: int, fitting: Iterable[int]) -> str:
    """The neighbours of ``value`` among ``fitting``, as in ``"2 or 4"``."""
    ordered = sorted(fitting)
    below = [size for size in ordered if size < value][-1:]
    above = [size for size in ordered if size > value][:1]
    return " or ".join(map(str, below + above))


def require_divisor(name: str, value: int, whole: str, total: int) -> None:
    if total % value:
        raise GridError(
            f"{name} must divide {whole}, but {total} % {value} = {total % value}. "
            f"Nearest sizes that fit: {name} {nearest(value, divisors(total))}."
        )


def replicas(kind: str, world: tuple[str, int], factors: Mapping[str, int], unit: int) -> int:
    """How many copies of a model with these ``factors`` the world holds.

    ``unit`` is the smallest world that holds both the dense and the expert layers.
    """
    world_name, ranks = world
    used = {name: size for name, size in factors.items() if size > 1}
    product = math.prod(used.values())
    if ranks % product == 0:
        return ranks // product
    remedies = [
        f"{name} {nearest(size, divisors(ranks // (product // size)))}"
        for name, size in used.items()
        if ranks % (product // size) == 0
    ]
    worlds = {ranks // unit * unit, (ranks // unit + 1) * unit} - {0}
    remedies.append(f"{world_name} {nearest(ranks, worlds)}")
    terms = " × ".join(f"{name} {size}" for name, size in used.items())
    raise GridError(
        f"{world_name} must be a multiple of the ranks that one copy of the {kind} layers takes, "
        f"but {terms} = {product} and {ranks} % {product} = {ranks % product}. "
        f"Nearest sizes that fit: {'; '.join(remedies)}."
    )

"""Megatron's functions and classes that take a group, or read the global grid.

There is one table for each release, in this folder. ``tools/write_megatron_table.py`` writes it.
"""

import dataclasses
import functools
import itertools
import json
from pathlib import Path

FOLDER = Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class GroupParameter:
    """An optional parameter that takes a group, or something that a group tells."""

    name: str
    #: Its index among the positional arguments, unless it is keyword-only.
    position: int | None
    #: "collection", "group", "size" or "rank".
    takes: str
    #: The field that Megatron reads from the global grid in its place, if that can be seen.
    field: str | None = None
    #: Whether ``is_expert=True`` makes that ``expt_tp``.
    follows_is_expert: bool = False
    #: Whether the call always fails if it gets no group and there is no global grid.
    needs_grid: bool = False

    @property
    def is_understood(self) -> bool:
        return self.takes == "collection" or self.field is not None


@dataclasses.dataclass(frozen=True)
class MegatronCallable:
    module: str
    #: Without any, it reads the global grid whatever it is given.
    parameters: tuple[GroupParameter, ...] = ()
    #: For a class that sets ``self.pg_collection``, the fields that its fallback holds, or "*".
    holds: tuple[str, ...] = ()
    #: The index of ``is_expert`` among the positional arguments.
    is_expert_position: int | None = None
    #: Whether the release defines something else of this name too.
    has_namesake: bool = False

    @property
    def is_understood(self) -> bool:
        return any(parameter.is_understood for parameter in self.parameters)


@functools.cache
def tables() -> dict[str, dict[str, list[MegatronCallable]]]:
    """For each release such as "0.16", oldest first, its callables by their bare name."""
    found: dict[str, dict[str, list[MegatronCallable]]] = {}
    for path in sorted(FOLDER.glob("*.json")):
        table = found[path.stem] = {}
        for dotted, row in json.loads(path.read_bytes()).items():
            module, _, name = f"megatron.{dotted}".rpartition(".")
            parameters = tuple(GroupParameter(**item) for item in row.get("parameters", ()))
            row |= {"parameters": parameters, "holds": tuple(row.get("holds", ()))}
            table.setdefault(name, []).append(MegatronCallable(module, **row))
    return found


@functools.cache
def names() -> frozenset[str]:
    return frozenset(name for table in tables().values() for name in table)


def find(dotted: str, release: str) -> MegatronCallable | None:
    """The entry for an imported name. Megatron hands its names on through many modules."""
    package, _, name = dotted.rpartition(".")
    for entry in tables()[release].get(name, ()):
        is_above = f"{entry.module}.".startswith(f"{package}.")
        is_near = package.split(".")[:2] == entry.module.split(".")[:2]
        if is_above or (is_near and not entry.has_namesake):
            return entry
    return None


@functools.cache
def in_any_release(dotted: str) -> list[MegatronCallable]:
    return [entry for release in tables() if (entry := find(dotted, release))]


def common(dotted: str, releases: tuple[str, ...]) -> MegatronCallable | None:
    """What the entries of all these releases share."""
    entries = [entry for release in releases if (entry := find(dotted, release))]
    return functools.reduce(_shared, entries) if len(entries) == len(releases) else None


def _shared(older: MegatronCallable, newer: MegatronCallable) -> MegatronCallable:
    parameters = []
    for new, old in itertools.product(newer.parameters, older.parameters):
        if new.name == old.name:
            # Before GTP, a field is the same with its suffix and without.
            is_same = new.field in (old.field, f"{old.field}_gtp_remat")
            positions = [item.position for item in (old, new) if item.position is not None]
            shared = dataclasses.replace(
                new,
                position=min(positions, default=None),
                field=new.field if is_same else None,
                needs_grid=old.needs_grid and new.needs_grid,
            )
            parameters.append(shared)
    holds = min(older.holds, newer.holds, key=lambda held: (held == ("*",), len(held)))
    return dataclasses.replace(older, parameters=tuple(parameters), holds=holds)

"""The installed Megatron: the fields and arguments that it has.

Nothing here reads a version number. A checkout of Megatron's main calls itself by the next
release's number for months, and a fork may say anything.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import importlib
import inspect
import types
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from pgcollection.accessors import BACKPORTED_FIELDS, FIELDS
from pgcollection.compat.patches import MissingName
from pgcollection.grid.arguments import DEFAULTS, SUCCESSORS, complete
from pgcollection.grid.errors import UnknownArgument, suggest

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_MODULE_ATTRIBUTES = ("__name__", "__package__", "__spec__", "__file__")


@functools.cache
def module(name: str) -> types.ModuleType:
    """``megatron.core.<name>``."""
    return importlib.import_module(f"megatron.core.{name}")


def private_copy(name: str) -> dict[str, Any]:
    """The namespace of that module, run afresh: with nobody's patches, and nobody's state."""
    copy = types.ModuleType(name)
    run_afresh(module(name), copy)
    return vars(copy)


def run_afresh(original: Any, copy: types.ModuleType) -> None:
    vars(copy).update({key: vars(original)[key] for key in _MODULE_ATTRIBUTES})
    exec(original.__spec__.loader.get_code(original.__name__), vars(copy))


@functools.cache
def collection_class() -> type[ProcessGroupCollection]:
    cls: type[ProcessGroupCollection] = module("process_groups_config").ProcessGroupCollection
    return cls


@functools.cache
def collection_fields() -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(collection_class()))


def check_field_names(names: object, owner: str) -> None:
    """Raise unless a caller may ask a collection for these fields."""
    if isinstance(names, str | bytes) or not isinstance(names, Collection):
        example = (names,) if isinstance(names, str) else ("tp", "pp")
        raise TypeError(
            f"{owner} must name its process groups in a tuple or list, as in {example!r}, "
            f"but gave {names!r}."
        )
    known = collection_fields() + BACKPORTED_FIELDS
    for name in names:
        if not isinstance(name, str) or name not in FIELDS:
            raise ValueError(f"{owner} asks for the unknown group {name!r}. {suggest(name, known)}")
        if name not in known:
            raise ValueError(
                f"{owner} asks for {name!r}, a field of megatron-core 0.{FIELDS[name]} and later, "
                "which the installed Megatron lacks."
            )


@functools.cache
def stock_signature() -> inspect.Signature:
    return inspect.signature(private_copy("parallel_state")["initialize_model_parallel"])


def stock_function(owner: types.ModuleType, name: str) -> Callable[..., Any]:
    """The module's own function, also where a framework has put a wrapper in its place."""
    namespace = vars(owner)
    # Breadth first through all that the wrapper refers to: its closure, its globals, and so on.
    seen: set[int] = set()
    nearest = [namespace[name]]
    while nearest:
        for candidate in nearest:
            if (
                type(candidate) is types.FunctionType
                and candidate.__globals__ is namespace
                and candidate.__code__.co_name == name
            ):
                return candidate
        seen.update(map(id, nearest))
        further = {id(referent): referent for referent in gc.get_referents(*nearest)}
        nearest = [referent for key, referent in further.items() if key not in seen]
    raise MissingName(f"{owner.__name__}.{name} was replaced by other code.")


def bind_arguments(args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Name and complete the arguments of a call of the installed ``initialize_model_parallel``."""
    defaults = {name: p.default for name, p in stock_signature().parameters.items()}
    if len(args) > len(defaults):
        raise UnknownArgument(f"At most {len(defaults)} arguments are positional, not {len(args)}.")
    given = dict(zip(defaults, args, strict=False))
    if twice := given.keys() & kwargs.keys():
        raise UnknownArgument(f"{min(twice)} is given both by position and by keyword.")
    given = {**defaults, **given, **kwargs}
    for name in sorted(defaults.keys() - DEFAULTS.keys()):
        if given.pop(name) != defaults[name]:
            raise UnknownArgument(
                f"The installed Megatron takes {name}, but pgcollection does not know what it "
                f"does to a grid. Leave it at {defaults[name]!r}, or use stock Megatron."
            )
    values = complete(given)
    # The builder serves these even where Megatron's own function lacks them.
    served = {*defaults, "rank_offset", "local_world_size"}
    if "dp_cp_ag" in collection_fields():
        served.add("create_separate_param_all_gather_groups")
    for name in sorted(kwargs.keys() - served):
        if values[name] != DEFAULTS[name]:
            remedy = f"Use {SUCCESSORS[name]}" if name in SUCCESSORS else "Upgrade Megatron"
            raise UnknownArgument(
                f"The installed Megatron cannot use {name}. {remedy}, or leave it out."
            )
    # A Megatron that has both keeps the old name as an alias.
    only_old = values["hybrid_context_parallel"] and not values["dynamic_context_parallel"]
    if only_old and "dynamic_context_parallel" in defaults:
        values |= {"hybrid_context_parallel": False, "dynamic_context_parallel": True}
    return values

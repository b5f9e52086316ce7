"""Take groups from a collection, or fall back to the globals, loudly.

Libraries import this at the top of their modules, Megatron's own included, so it imports neither
torch nor Megatron until it must. They call it in forward passes, so a sound collection passes
one short loop that ``torch.compile`` can trace, and a fault is explained elsewhere.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from pgcollection.accessors import BACKPORTED_FIELDS, SPANS_GTP
from pgcollection.compat.megatron.release import check_field_names
from pgcollection.groups.fallback import fall_back

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection

_NON_MEMBER = -100  # torch.distributed.GroupMember.NON_GROUP_MEMBER
# Anything else passes for a group, so that tests can use mocks.
_NOT_GROUPS = (int, float, str)
_NAME_COLLECTIONS = (tuple, list, set, frozenset)


class NotAGroupError(TypeError, ValueError):
    """A field holds a size or the like. It is both errors, since callers may catch either."""


def require_process_groups(
    pg_collection: ProcessGroupCollection | None, names: Collection[str], *, owner: str
) -> tuple[Any, ...]:
    """Take the named groups from a collection, or say which it lacks.

    A field that was set to None passes: that is how a rank outside the embedding group holds it.
    The call does not communicate.

    Args:
        pg_collection: The collection that the caller was given.
        names: The fields to take, such as ``("tp", "dp_cp")``.
        owner: The caller's name, for the error.

    Returns:
        The groups, in the order of ``names``.

    Raises:
        ValueError: There is no collection, or fields are unset, unknown or hold torch's
            non-member sentinel. The message names ``owner`` and every such field.
        TypeError: ``names`` is a bare string, ``pg_collection`` is not one grid's collection, or
            a field holds a number.

    Example:
        ```python
        from pgcollection import build_process_group_collection, require_process_groups

        groups, _ = build_process_group_collection(tensor_model_parallel_size=2)
        tp, dp = require_process_groups(groups, ("tp", "dp"), owner="MyLayer")
        assert tp.size() == 2
        ```
    """
    if not _has_all(pg_collection, names):
        _complete_or_raise(pg_collection, names, owner)
    fields = pg_collection.__dict__
    return tuple([fields[name] for name in names])


def resolve_process_groups(
    pg_collection: ProcessGroupCollection | None,
    *,
    owner: str,
    required: Collection[str],
    deprecated_in: str | None = None,
    removed_in: str | None = None,
) -> ProcessGroupCollection:
    """Check the caller's collection or, given None, warn and fall back on the global grid.

    The call does not communicate.

    Args:
        pg_collection: The collection that the caller was given, or None.
        owner: The caller's name, for the warning and the errors.
        required: The fields that the caller uses.
        deprecated_in: The caller's release that deprecated the fallback, for the warning.
        removed_in: The caller's release that will remove it.

    Returns:
        ``pg_collection`` itself. Given None, a collection of just the required fields from
        ``parallel_state``, after a `ProcessGroupFallbackWarning`.

    Raises:
        RuntimeError: There is no collection, and the globals are not initialised either. It is
            also an ``AssertionError``, as an accessor's is.
        ValueError: As for `require_process_groups`.
        TypeError: As for `require_process_groups`.

    Example:
        ```python
        from pgcollection import build_process_group_collection, resolve_process_groups


        def replicas(pg_collection=None):
            groups = resolve_process_groups(pg_collection, owner="replicas", required=("dp",))
            return groups.dp.size()


        assert replicas(build_process_group_collection()[0]) == 4
        ```
    """
    if pg_collection is None:
        import torch  # A fallback needs Megatron, and so torch, in any case.

        if torch.compiler.is_dynamo_compiling() and isinstance(required, _NAME_COLLECTIONS):
            from pgcollection.groups.compiled_fallback import trace_fallback

            return trace_fallback(owner, tuple(required), deprecated_in, removed_in)
        return fall_back(owner, required, deprecated_in, removed_in)
    if not _has_all(pg_collection, required):
        _complete_or_raise(pg_collection, required, owner)
    return pg_collection


def _has_all(pg_collection: object, names: Collection[str]) -> bool:
    if not isinstance(names, _NAME_COLLECTIONS):
        return False
    try:
        fields = pg_collection.__dict__  # From 0.19 `getattr` reads an unset field as None.
        for name in names:
            if name not in fields or isinstance(fields[name], _NOT_GROUPS):
                return False
    except (AttributeError, TypeError):
        return False
    return len(names) > 0


def check_is_collection(value: object, owner: str) -> None:
    # Not `hasattr`: torch.compile cannot trace the collection's `__getattr__` on 0.19.
    if modules := getattr(value, "__dict__", {}).get("module_pgs"):
        raise TypeError(
            f"{owner} needs one grid's ProcessGroupCollection, but got a multi-module collection. "
            f"Pass one module's, as in pg_collection[{next(iter(modules))!r}]."
        )
    if not any(cls.__name__ == "ProcessGroupCollection" for cls in type(value).__mro__):
        raise TypeError(
            f"{owner} needs a ProcessGroupCollection, but got {type(value).__name__}. Pass the "
            "first of the two values that build_process_group_collection returns."
        )


def _complete_or_raise(pg_collection: object, names: Collection[str], owner: str) -> None:
    """Fill in the fields that follow from others, and say what is wrong if that is not enough."""
    if pg_collection is None:
        check_field_names(names, owner)
        raise ValueError(
            f"{owner} needs the process groups {', '.join(names)}, but pg_collection is None. "
            "Pass the ProcessGroupCollection of the model's grid."
        )
    check_is_collection(pg_collection, owner)
    fields = pg_collection.__dict__
    for name in BACKPORTED_FIELDS:
        plain, axis = SPANS_GTP[name]
        if isinstance(names, Collection) and name in list(names) and name not in fields:
            has_axis = fields.get(axis) is not None and fields[axis].size() > 1
            if plain in fields and not has_axis:  # Then a group that spans it is the plain one.
                setattr(pg_collection, name, fields[plain])
    if not _has_all(pg_collection, names):
        check_field_names(names, owner)
        _check_fields(fields, names, owner)


def _check_fields(fields: dict[str, object], names: Collection[str], owner: str) -> None:
    faults, error = [], ValueError
    if unset := [name for name in names if name not in fields]:
        faults.append(f"{', '.join(unset)} {'is' if len(unset) == 1 else 'are'} not set")
    for name in names:
        value = fields.get(name)
        if isinstance(value, int) and value == _NON_MEMBER:
            faults.append(f"torch's non-member sentinel stands in {name}, and ignores collectives")
        elif isinstance(value, _NOT_GROUPS):
            faults.append(f"a number or text, not a group, stands in {name}={value!r}")
            error = NotAGroupError
    if faults:
        raise error(
            f"{owner} needs process groups that its pg_collection lacks: {'; '.join(faults)}. "
            "Set each to this rank's group, or to None on a rank that is in none."
        )

"""The fallback for a caller that passed no collection: the global grid, and a warning."""

import functools
import sys
import warnings
from collections.abc import Collection
from types import FrameType
from typing import Any

from pgcollection.compat import stack
from pgcollection.compat.megatron import release
from pgcollection.compat.megatron.globals import read_fields
from pgcollection.compat.patches import Feature

_CONFIG = "megatron.core.process_groups_config"
_FEATURE = Feature("Filtering Megatron's own fallback warnings")
_THEIR_CLASS = _FEATURE.needs(f"{_CONFIG}:ProcessGroupFallbackWarning", releases=">=0.22")
_THEIR_WARNER = _FEATURE.needs(f"{_CONFIG}:warn_process_group_deprecation", releases=">=0.21")


class _AlsoMegatronsWarning(type):
    """Lets a filter on our class match the warnings of Megatron's own fallbacks.

    A filter asks ``issubclass(category, its class)``. Until Megatron has a class of its own, its
    category is that of many other warnings, and only the function that warns tells them apart.
    """

    def __subclasscheck__(cls, category: type) -> bool:
        if cls is ProcessGroupFallbackWarning:
            if category is FutureWarning:
                return _THEIR_WARNER.runs_in(sys._getframe(1))
            if _THEIR_CLASS.is_imported() and issubclass(category, _THEIR_CLASS.get()):
                return True
        return super().__subclasscheck__(category)


class ProcessGroupFallbackWarning(FutureWarning, metaclass=_AlsoMegatronsWarning):
    """Code was given no ``pg_collection``, and read Megatron's global grid instead.

    A warning filter on this class also covers the warning that Megatron itself gives for a
    fallback.

    Example:
        ```python
        import warnings
        from pgcollection import ProcessGroupFallbackWarning

        warnings.simplefilter("error", ProcessGroupFallbackWarning)
        ```
    """

    __module__ = "pgcollection"


class NoGridError(RuntimeError, AssertionError):
    """Also what an accessor raises, so that code which catches that works after its migration."""


def fall_back(
    owner: str, names: Collection[str], deprecated_in: str | None, removed_in: str | None
) -> Any:
    """`resolve_process_groups` given None: a collection of these fields of the global grid."""
    release.check_field_names(names, owner)
    fields = read_fields(names)
    if fields is None:
        raise NoGridError(
            f"{owner} got no pg_collection, and Megatron's global grid has no "
            f"{', '.join(names)} to fall back on. Pass pg_collection=<the model's collection>, "
            "or call initialize_model_parallel first."
        )
    # Counted from here: resolve_process_groups, the owner, the owner's caller.
    caller = sys._getframe(2).f_back
    level = 4 + frames_that_only_forward(caller) if caller else 3
    text = message(owner, ", ".join(names), deprecated_in, removed_in)
    warnings.warn(text, warning_class(), stacklevel=level)
    collection = object.__new__(release.collection_class())  # Its constructor is slow.
    collection.__dict__ = fields
    return collection


@functools.cache
def warning_class() -> type[Warning]:
    """What we warn with: ours, and also Megatron's class if it has one, for either's filter."""
    if not _THEIR_CLASS.exists():
        return ProcessGroupFallbackWarning
    bases = (ProcessGroupFallbackWarning, _THEIR_CLASS.get())
    return type("ProcessGroupFallbackWarning", bases, {"__module__": "pgcollection"})


def message(owner: str, fields: str, deprecated_in: str | None, removed_in: str | None) -> str:
    dates = [f"is deprecated since {deprecated_in}"] if deprecated_in else []
    dates += [f"will be removed in {removed_in}"] if removed_in else []
    return (
        f"{owner} got no pg_collection and reads {fields} from Megatron's global grid, which is "
        "the wrong one in a job with several. Pass pg_collection=<the model's collection>."
        + (f" This fallback {' and '.join(dates)}." if dates else "")
    )


def frames_that_only_forward(start: FrameType, *libraries: str) -> int:
    """How many frames, from ``start`` outward, lie before the call that left the argument out.

    Those of torch or the ``libraries``, a decorator, and a function that was given None did not.
    """

    def forwards(frame: FrameType) -> bool:
        if stack.only_forwards(frame) or stack.is_in(frame, "torch", *libraries):
            return True
        if "pg_collection" not in frame.f_code.co_varnames:  # Quicker than reading its values.
            return False
        return stack.arguments_of(frame).get("pg_collection", False) is None

    return stack.first_caller(forwards, start)[1]

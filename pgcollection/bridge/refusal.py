"""Fail a collective call of Megatron's on every rank, for a fault that only some can see.

A vote of our own would hang, since no rank can tell whether the others are patched, and so vote.
But all that make the call join its ``all_gather_object``. The error travels there in place of this
rank's object, and raises where it is unpickled. A healthy job makes no further call.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

from pgcollection.compat.patches import Feature, Handler
from pgcollection.grid.errors import GridError

_GATHER = Feature("Refusing on every rank").needs("torch.distributed:all_gather_object")


def tell_the_other_ranks(fault: GridError, call: Callable[[], object]) -> None:
    """Run ``call`` up to its first gather, from which the other ranks then raise ``fault``."""

    class Refusal:
        def __reduce__(self) -> tuple[object, ...]:
            return _raise, (str(fault),)

    def gather(proceed: Handler, objects: list[Any], own: object, **options: object) -> None:
        proceed(objects, Refusal(), **options)

    with contextlib.suppress(Exception), _GATHER.intercept(gather):
        call()


def _raise(message: str) -> NoReturn:
    raise GridError(message)

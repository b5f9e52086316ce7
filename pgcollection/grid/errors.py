"""The errors that planning and building raise, and the hints that go with them."""

import difflib
from collections.abc import Iterable


class GridError(ValueError):
    """An impossible or inconsistent grid. A collective call raises it on every rank or on none.

    Example:
        ```python
        from pgcollection import GridError, plan_grid

        try:
            plan_grid(4, tensor_model_parallel_size=3)
        except GridError as error:
            assert "4 % 3 = 1" in str(error)
        ```
    """

    __module__ = "pgcollection"


class UnknownArgument(GridError, TypeError):
    """A bad call: a ``TypeError`` as from any function, and a fault of the grid's description."""


class InitializationError(
    GridError, RuntimeError, AssertionError, KeyError, ZeroDivisionError, FileNotFoundError
):
    """A `GridError` that is also whatever stock ``initialize_model_parallel`` would have raised.

    Stock raises one of these for each bad grid, and callers' ``except`` clauses name them.
    """

    __str__ = GridError.__str__  # KeyError's would quote the message.


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    names = sorted(set(known))
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."

"""A drop-in for ``parallel_state.initialize_model_parallel``."""

from typing import Any, Unpack

from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection.bridge import blocks, variables
from pgcollection.bridge.models import watch_models
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.patches import MissingName
from pgcollection.compat.torch import c10d
from pgcollection.grid.arguments import Arguments
from pgcollection.grid.errors import GridError, InitializationError, UnknownArgument
from pgcollection.groups.buffer import make_buffer_if_needed
from pgcollection.groups.build import build, with_stock_signature
from pgcollection.groups.extras import created_in, fields_in
from pgcollection.groups.state import GridState, identity, registered_groups, state_of


@with_stock_signature
def initialize_model_parallel(
    *args: Any, share_communicators: bool = False, **kwargs: Unpack[Arguments]
) -> ProcessGroupCollection:
    """Build a grid, then make it the global one, as Megatron's function of this name does.

    Every rank of the job calls this. If building fails, nothing is registered. Stock
    ``parallel_state.destroy_model_parallel`` undoes it. While the grid is the global one, models
    are checked as under `patch_megatron`.

    Args:
        *args: The arguments of the installed Megatron's function, by position.
        share_communicators: As for `build_process_group_collection`.
        **kwargs: The same arguments, by keyword.

    Returns:
        The collection of the new global grid.

    Raises:
        GridError: On every rank, where `build_process_group_collection` would, or if a global grid
            exists. An ``except`` clause that caught stock's error catches it too.

    Example:
        ```python
        from megatron.core import parallel_state
        from pgcollection import initialize_model_parallel

        pg_collection = initialize_model_parallel(tensor_model_parallel_size=2)
        assert parallel_state.get_tensor_model_parallel_group() is pg_collection.tp
        ```
    """
    # Before any group is made, so that a missing name leaves nothing behind.
    megatron_globals.GLOBAL_GRID.check()
    watch_models()
    with blocks.lock:
        blocks.forget_ended_job()
    try:
        collection, extras = build(args, kwargs, share_communicators, _require_no_global_grid)
    except (UnknownArgument, MissingName):  # The first is a TypeError, as in stock.
        raise
    except GridError as error:
        raise InitializationError(str(error)) from error.__cause__
    c10d.forget_meshes()
    make_buffer_if_needed()
    fields = fields_in(extras)
    if megatron_globals.axes()["dp"] is not None:  # Of a job that has been restarted since.
        megatron_globals.clear()
    created = [*megatron_globals.created_groups(), *created_in(extras)]
    values = megatron_globals.group_values(fields)
    megatron_globals.assign(values | megatron_globals.plan_values(extras.plan, created))
    if fields["dp"] is not None:
        registered_groups.add(fields["dp"])
        state_of(fields).releases[__name__] = _release_if_global
    return collection


def _release_if_global(state: GridState) -> None:
    """The global grid's FP8 state and CUDA graphs are the process's own."""
    if state.identity == identity(blocks.global_fields()):
        variables.release(variables.PROCESS)


def _require_no_global_grid() -> None:
    if c10d.is_alive(megatron_globals.axes()["dp"]):
        raise GridError(
            "Megatron's global grid is already initialised. Call destroy_model_parallel first, "
            "or make a second grid with build_process_group_collection."
        )

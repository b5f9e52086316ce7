"""Observe what an initialisation does, in terms that can be compared with stock Megatron's."""

import contextlib
import inspect
import itertools
import os
import types
import warnings
from unittest import mock

import megatron.core
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from pgcollection.accessors import ACCESSORS, INITIALIZATION_TESTS
from pgcollection.compat.torch import c10d

# The tests know which wheel they run on. The product never asks.
MINOR = int(megatron.core.__version__.split(".")[1])
STOCK_ARGUMENTS = tuple(inspect.signature(parallel_state.initialize_model_parallel).parameters)
PRISTINE = {
    name: value
    for name, value in vars(parallel_state).items()
    if name.startswith("_") and not name.startswith("__") and (value is None or value == {})
}


def reset_globals():
    """Stock `destroy_model_parallel` leaves some of them behind."""
    vars(parallel_state).update({name: v if v is None else {} for name, v in PRISTINE.items()})


class _Options:
    """NCCL's options, for a torch that was built without them."""

    def __init__(self, is_high_priority_stream=False):
        self.is_high_priority_stream = is_high_priority_stream
        self.config = types.SimpleNamespace()


def _settings(options):
    keys = ("min_ctas", "max_ctas", "cga_cluster_size", "net_name")
    return options and (
        options.is_high_priority_stream,
        *(getattr(options.config, key, None) for key in keys),
    )


@contextlib.contextmanager
def recorded_calls():
    """{group: how it was asked for}, for this rank's groups in order of creation."""
    made, real = {}, dist.new_group

    def new_group(ranks, timeout=None, backend=None, pg_options=None, group_desc=None, **rest):
        fake = dist.get_backend() == "fake"
        group = real(ranks, timeout, None if fake else backend, group_desc=group_desc, **rest)
        if isinstance(group, dist.ProcessGroup):
            made[group] = {
                "description": group_desc,
                "name": group.group_name,
                "ranks": dist.get_process_group_ranks(group),
                "backend": backend,
                "timeout": timeout,
                # Stock also hands NCCL's options to some Gloo groups, which pass over them.
                "options": None if backend == "gloo" else _settings(pg_options),
                "sharp": "NCCL_COLLNET_ENABLE" in os.environ,
            }
        return group

    nccl = getattr(dist, "ProcessGroupNCCL", types.SimpleNamespace(Options=_Options))
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(dist, "new_group", new_group),
        mock.patch.object(c10d, "new_group_is_wrapped", return_value=False),  # Only watched.
        mock.patch.object(dist, "ProcessGroupNCCL", nccl, create=True),
        mock.patch.object(dist, "is_backend_available", return_value=True),
        mock.patch.object(dist, "barrier"),
        mock.patch.object(torch.cuda, "current_device"),
        mock.patch.object(torch.cuda, "synchronize"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield made


def described(value, made):
    """A group as its description and ranks. Descriptions are unique, so sharing shows too."""
    if isinstance(value, dist.ProcessGroup):
        return made[value]["description"], made[value]["ranks"]
    if isinstance(value, dict):
        return {key: described(item, made) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item, made) for item in value]
    return value


def answers(made):
    """What every accessor says, or raises, for every combination of its arguments."""
    values = {"vp_stage": [0, 1], "group_size": [1, 2, 3, 4, 6, 8, 12]}
    results = {}
    for name in sorted({*ACCESSORS, *INITIALIZATION_TESTS} - {"create_all_gather_groups"}):
        if accessor := getattr(parallel_state, name, None):
            parameters = list(inspect.signature(accessor).parameters)
            for call in itertools.product(*(values.get(p, [False, True]) for p in parameters)):
                try:
                    results[name, call] = described(accessor(*call), made)
                except (AssertionError, KeyError, TypeError, AttributeError) as error:
                    results[name, call] = type(error)
    return results


def observe(initialize, arguments):
    """Run an `initialize_model_parallel` in a world that is set up, then stock's destroy."""
    with recorded_calls() as made:
        try:
            collection = initialize(**arguments)
            if collection is None and parallel_state.is_initialized():
                collection = ProcessGroupCollection.use_mpu_process_groups()
            seen = {
                "calls": list(made.values()),
                "answers": answers(made),
                "fields": collection and described(vars(collection), made),
                "groups counted": dist.get_pg_count(),
                "environment": {k: v for k, v in os.environ.items() if "UC" in k or "NCCL" in k},
            }
            parallel_state.destroy_model_parallel()
            return seen | {"left": [m["description"] for g, m in made.items() if _alive(g)]}
        finally:
            reset_globals()


def _alive(group):
    return group in dist.distributed_c10d._world.pg_map

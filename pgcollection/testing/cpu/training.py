"""What ``megatron.training.pretrain`` needs on a CPU, or without Transformer Engine."""

import argparse
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from pgcollection.compat.imports import when_imported
from pgcollection.compat.intercept import intercept
from pgcollection.compat.overlay import Overlay

_ARGUMENTS, _INITIALIZE = "megatron.training.arguments", "megatron.training.initialize"


class _Need(NamedTuple):
    """An argument that cannot work as it stands."""

    argument: str
    remedy: str
    #: The values that do work. An argument that the installed Megatron lacks counts as None.
    working: tuple[object, ...] = (None, False)


_NEED_TRANSFORMER_ENGINE = (
    _Need("transformer_impl", "pass --transformer-impl local", (None, "local")),
    _Need("no_persist_layer_norm", "pass --no-persist-layer-norm", (None, True)),
    _Need("gradient_accumulation_fusion", "pass --no-gradient-accumulation-fusion"),
    _Need("apply_rope_fusion", "pass --no-rope-fusion"),
    _Need("context_parallel_size", "pass --context-parallel-size 1", (None, 1)),
    _Need("fp8", "leave out --fp8-format"),
    _Need("fp4", "leave out --fp4-format"),
    _Need("tp_comm_overlap", "leave out --tp-comm-overlap"),
    _Need("te_rng_tracker", "leave out --te-rng-tracker"),
    _Need("moe_permute_fusion", "leave out --moe-permute-fusion"),
    _Need("moe_router_fusion", "leave out --moe-router-fusion"),
    _Need("use_precision_aware_optimizer", "leave out --use-precision-aware-optimizer"),
)
_NEED_GPU = (
    _Need("cuda_graph_impl", "pass --cuda-graph-impl none", (None, "none")),
    _Need("enable_cuda_graph", "leave out --enable-cuda-graph"),
    _Need("nccl_ub", "leave out --use-nccl-ub"),
    _Need("use_sharp", "leave out --use-sharp"),
    _Need("use_megatron_fsdp", "leave out --use-megatron-fsdp"),
    _Need("use_torch_fsdp2", "leave out --use-torch-fsdp2"),
    _Need("async_save", "leave out --async-save"),
    _Need("profile", "leave out --profile"),
    _Need("optimizer_cpu_offload", "leave out --optimizer-cpu-offload"),
    _Need(
        "pipeline_model_parallel_comm_backend", "leave out --pipeline-model-parallel-comm-backend"
    ),
    _Need(
        "moe_token_dispatcher_type",
        "pass --moe-token-dispatcher-type alltoall",
        (None, "allgather", "alltoall"),
    ),
)


@contextmanager
def training_stand_ins(on_cpu: bool) -> Iterator[None]:
    """They wait for the program to import ``megatron.training``, which not every wheel has."""
    needs = [*_NEED_GPU] if on_cpu else []
    if find_spec("transformer_engine") is None:
        needs += _NEED_TRANSFORMER_ENGINE

    def validate_args(
        proceed: Callable[..., object], args: argparse.Namespace, *rest: object, **options: object
    ) -> object:
        _check_flags(args, needs)
        return proceed(args, *rest, **options)

    def check_flags_first() -> None:
        arguments = importlib.import_module(_ARGUMENTS)
        stack.enter_context(intercept(arguments.validate_args, validate_args))

    def let_initialize() -> None:
        datasets = importlib.import_module("megatron.core.datasets.utils")
        # A wheel comes with the helper built, and without the Makefile that this would run.
        if not os.path.exists(os.path.join(os.path.dirname(datasets.__file__ or ""), "Makefile")):
            stack.enter_context(patch.object(datasets, "compile_helpers", lambda: None))
        if on_cpu:
            # It builds no grid unless it sees a GPU. torch itself must go on seeing none.
            cuda = Overlay(torch.cuda, is_available=lambda: True, device_count=lambda: 1)
            stack.enter_context(patch(f"{_INITIALIZE}.torch", Overlay(torch, cuda=cuda)))
            stack.enter_context(intercept(DataLoader.__iter__, _keep_random_state))

    # Not the package: its own import may be what brought in megatron.core, and so this block.
    with (
        ExitStack() as stack,
        when_imported(_ARGUMENTS, check_flags_first),
        when_imported(_INITIALIZE, let_initialize),
    ):
        yield


def _keep_random_state(proceed: Callable[..., Any], loader: object) -> Any:
    """A loader draws a seed when it starts, as after resuming. Here that would shift dropout."""
    with torch.random.fork_rng(devices=[]):
        return proceed(loader)


def _check_flags(args: argparse.Namespace, needs: list[_Need]) -> None:
    """Name them all at once: Megatron would fail on one at a time, deep inside and minutes in."""
    remedies = [n.remedy for n in needs if getattr(args, n.argument, None) not in n.working]
    if needs and set(getattr(args, "hybrid_layer_pattern", None) or "") - set("*+-E|/"):
        remedies.append("pass a --hybrid-layer-pattern of attention, MLP and MoE layers: * + - E")
    if remedies:
        headline = "These settings need a GPU or Transformer Engine. Under megatron_on_cpu:"
        raise SystemExit("\n  ".join([headline, *remedies]))

"""What ``megatron.training.pretrain`` needs on a CPU, or without Transformer Engine."""

import argparse
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from pgcollection.compat.imports import when_imported
from pgcollection.compat.overlay import Overlay
from pgcollection.compat.patches import Feature

_FEATURE = Feature("megatron_on_cpu")
# Checkouts of every release have `megatron.training`, but not their wheels.
VALIDATE_ARGS = _FEATURE.needs("megatron.training.arguments:validate_args", releases=">=0.21")
_TORCH_OF_INITIALIZE = _FEATURE.needs("megatron.training.initialize:torch", releases=">=0.21")
COMPILE_HELPERS = _FEATURE.needs("megatron.core.datasets.utils:compile_helpers")
_START_LOADER = _FEATURE.needs("torch.utils.data:DataLoader.__iter__")

#: In a hybrid model's pattern, all but attention, MLP and MoE layers and the separators.
GPU_LAYERS = re.compile(r"[^*+\-E|/]")


class Need(NamedTuple):
    """An argument that must be off, or have this value."""

    argument: str
    remedy: str
    value: object = None
    also_works: object = None

    def is_met(self, args: argparse.Namespace) -> bool:
        given = getattr(args, self.argument, None)
        return given in (None, self.value or False, self.also_works)


NEED_TRANSFORMER_ENGINE = (
    Need("transformer_impl", "pass --transformer-impl local", "local"),
    Need("no_persist_layer_norm", "pass --no-persist-layer-norm", True),
    Need("gradient_accumulation_fusion", "pass --no-gradient-accumulation-fusion"),
    Need("apply_rope_fusion", "pass --no-rope-fusion"),
    Need("fp8", "leave out --fp8-format"),
    Need("fp4", "leave out --fp4-format"),
    Need("tp_comm_overlap", "leave out --tp-comm-overlap"),
    Need("te_rng_tracker", "leave out --te-rng-tracker"),
    Need("moe_permute_fusion", "leave out --moe-permute-fusion"),
    Need("moe_router_fusion", "leave out --moe-router-fusion"),
    Need("use_precision_aware_optimizer", "leave out --use-precision-aware-optimizer"),
)
NEED_GPU = (
    Need("cuda_graph_impl", "pass --cuda-graph-impl none", "none"),
    Need("enable_cuda_graph", "leave out --enable-cuda-graph"),
    Need("nccl_ub", "leave out --use-nccl-ub"),
    Need("use_sharp", "leave out --use-sharp"),
    Need("use_megatron_fsdp", "leave out --use-megatron-fsdp"),
    Need("use_torch_fsdp2", "leave out --use-torch-fsdp2"),
    Need("async_save", "leave out --async-save"),
    Need("profile", "leave out --profile"),
    Need("optimizer_cpu_offload", "leave out --optimizer-cpu-offload"),
    Need(
        "pipeline_model_parallel_comm_backend", "leave out --pipeline-model-parallel-comm-backend"
    ),
    Need(
        "moe_token_dispatcher_type",
        "pass --moe-token-dispatcher-type alltoall",
        "alltoall",
        also_works="allgather",
    ),
)


@contextmanager
def training_stand_ins(on_cpu: bool) -> Iterator[None]:
    """They wait for the program to import ``megatron.training``, which not every wheel has."""
    needs = [*NEED_GPU] if on_cpu else []
    if find_spec("transformer_engine") is None:
        needs += NEED_TRANSFORMER_ENGINE

    def validate_args(
        proceed: Callable[..., object], args: argparse.Namespace, *rest: object, **options: object
    ) -> object:
        _check_flags(args, needs)
        return proceed(args, *rest, **options)

    def let_initialize() -> None:
        # A wheel comes with the helper built, and without the Makefile that this would run.
        datasets, _ = COMPILE_HELPERS.locate()
        if not os.path.exists(os.path.join(os.path.dirname(datasets.__file__), "Makefile")):
            stack.enter_context(COMPILE_HELPERS.replace(lambda: None))
        if on_cpu:
            # It builds no grid unless it sees a GPU. torch itself must go on seeing none.
            cuda = Overlay(torch.cuda, is_available=lambda: True, device_count=lambda: 1)
            stack.enter_context(_TORCH_OF_INITIALIZE.replace(Overlay(torch, cuda=cuda)))
            stack.enter_context(_START_LOADER.intercept(_keep_random_state))

    # Not the package: its own import may be what brought in megatron.core, and so this block.
    with (
        ExitStack() as stack,
        VALIDATE_ARGS.intercept_when_imported(validate_args),
        when_imported("megatron.training.initialize", let_initialize),
    ):
        yield


def _keep_random_state(proceed: Callable[..., Any], loader: object) -> Any:
    """A loader draws a seed when it starts, as after resuming. Here that would shift dropout."""
    with torch.random.fork_rng(devices=[]):
        return proceed(loader)


def _check_flags(args: argparse.Namespace, needs: list[Need]) -> None:
    """Name them all at once: Megatron would fail on one at a time, deep inside and minutes in."""
    remedies = [need.remedy for need in needs if not need.is_met(args)]
    if needs and GPU_LAYERS.search(getattr(args, "hybrid_layer_pattern", None) or ""):
        remedies.append("pass a --hybrid-layer-pattern of attention, MLP and MoE layers: * + - E")
    if remedies:
        headline = "These settings need a GPU or Transformer Engine. Under megatron_on_cpu:"
        raise SystemExit("\n  ".join([headline, *remedies]))

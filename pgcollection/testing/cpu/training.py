"""What ``megatron.training.pretrain`` needs on a CPU, or without Transformer Engine."""

import argparse
import os
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from pgcollection.compat.patches import Feature, Handler, Target
from pgcollection.testing.cpu import cuda, without_te

FEATURE = Feature("megatron_on_cpu")
# Checkouts of every release have `megatron.training`, but not their wheels.
VALIDATE_ARGS = FEATURE.needs("megatron.training.arguments:validate_args", releases=">=0.21")
COMPILE_HELPERS = FEATURE.needs("megatron.core.datasets.utils:compile_helpers")

#: In a hybrid model's pattern, all but attention, MLP and MoE layers and the separators.
GPU_LAYERS = re.compile(r"[^*+\-E|/]")


class Need(NamedTuple):
    """An argument that must be off, or have this value."""

    argument: str
    #: By default, to leave out the flag of the argument's name.
    remedy: str = ""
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
    *map(Need, ("tp_comm_overlap", "te_rng_tracker", "use_precision_aware_optimizer")),
    *map(Need, ("moe_permute_fusion", "moe_router_fusion")),
)
NEED_GPU = (
    Need("cuda_graph_impl", "pass --cuda-graph-impl none", "none"),
    Need(
        "moe_token_dispatcher_type",
        "pass --moe-token-dispatcher-type alltoall",
        "alltoall",
        "allgather",
    ),
    Need("nccl_ub", "leave out --use-nccl-ub"),
    *map(Need, ("enable_cuda_graph", "use_sharp", "use_megatron_fsdp", "use_torch_fsdp2")),
    *map(Need, ("async_save", "profile", "optimizer_cpu_offload")),
    Need("pipeline_model_parallel_comm_backend"),
)


@FEATURE.intercepts(*VALIDATE_ARGS.paths, releases=VALIDATE_ARGS.releases)
def _check_flags(proceed: Handler, args: argparse.Namespace, *rest: Any, **options: Any) -> object:
    """Name them all at once: Megatron would fail on one at a time, deep inside and minutes in."""
    needs = [*NEED_GPU] if cuda.FEATURE.users else []
    if without_te.FEATURE.users:
        needs += NEED_TRANSFORMER_ENGINE
    remedies = []
    for need in needs:
        if not need.is_met(args):
            remedies.append(need.remedy or f"leave out --{need.argument.replace('_', '-')}")
    if needs and GPU_LAYERS.search(getattr(args, "hybrid_layer_pattern", None) or ""):
        remedies.append("pass a --hybrid-layer-pattern of attention, MLP and MoE layers: * + - E")
    if remedies:
        headline = "These settings need a GPU or Transformer Engine. Under megatron_on_cpu:"
        raise SystemExit("\n  ".join([headline, *remedies]))
    return proceed(args, *rest, **options)


@FEATURE.patches(*COMPILE_HELPERS.paths)
def _use_built_helpers(target: Target) -> AbstractContextManager[object]:
    """A wheel comes with the helper built, and without the Makefile that this would run."""
    makefile = os.path.join(os.path.dirname(target.locate()[0].__file__), "Makefile")
    return nullcontext() if os.path.exists(makefile) else target.replace(lambda: None)

"""Cut a `megatron.training` recipe down to what a CPU runs in seconds.

All that decides who talks to whom stays: the grid, the layers and their placement, experts,
multi-token prediction and overlap. This module is pure: arguments in, changes out.
"""

import math
import re
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pgcollection.grid.arguments import Arguments
from pgcollection.grid.errors import GridError
from pgcollection.grid.plan import plan_grid
from pgcollection.testing.cpu.training import GPU_LAYERS, NEED_GPU, NEED_TRANSFORMER_ENGINE

# The first step differs from all later ones: it sets up buckets, and gathers no parameters.
STEPS = 2
_VOCABULARY = 127
_HEAD_WIDTH = 8
_MAY_INTERLEAVE = (
    *("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"),
    *("pipeline_model_parallel_layout", "hybrid_layer_pattern", "hybrid_override_pattern"),
)
_RECOMPUTED_WITHOUT_TE = ("core_attn", "mlp", "moe", "shared_experts")
_WIDTHS = re.compile(
    r"(\w*ffn_)?hidden_size|moe_(shared_expert_intermediate|latent)_size|\w+_lora_rank"
)
_HEAD_WIDTHS = re.compile(r"kv_channels|(qk|qk_pos_emb|v)_head_dim")

# What goes unchecked, and the arguments that get Megatron's default for it.
_DATA, _SIZES, _LENGTH = "real data", "real sizes and memory", "later steps, and larger batches"
_GPU = "GPU kernels and Transformer Engine's layers, with the calls that they make"
_LEFT_OUT = {
    _DATA: r"\w*data_(args_|cache_)?path|per_dataset_\w+|(vocab|merge)_file|tokenizer_\w+|fim_\w+"
    r"|padded_vocab_size|sft\w*|dataloader_(fast|defer|inter)\w+|\w+_validation(_sets)?"
    r"|use_varlen_dataset|sequence_packing_scheduler",
    "saving and loading": r"save\w*|load|pretrained_checkpoint|finetune|non_persistent_\w+"
    r"|async_\w+|use_persistent_ckpt_worker|ckpt_(format|step|convert\w+)|exit_on_missing\w+"
    r"|moe_use_upcycling|replication|verify_integrity|log_progress",
    _LENGTH: r"\w+_samples|lr_\w+_iters|rampup_batch_size|step_batch_size_schedule"
    r"|eval_\w+_batch_size|exit_(interval|duration_in_mins)|phase_transition_iterations",
    "checks of values, and restarts": r"check_weight_hash\w+|error_injection\w+|inprocess_restart"
    r"|enable_ft_package|log_straggler|deterministic_mode",
    "reports to W&B, and of the hardware": r"wandb_\w+|log_energy|record_memory_history",
    _GPU: r"\w*(fp8|fp4|cuda_graph|_offload|fsdp|_ub\b)\w*|offload_\w+|tp_comm_overlap_cfg"
    r"|first_last_layers_bf16|attention_backend|use_flash_attn|use_(te|fused|transformer_engine)_\w+"
    r"|moe_(grouped_gemm|single_grouped|flex_dispatcher|enable_deepep|router_padding)\w*"
    r"|(main|exp_avg)_\w*dtype|(defer_embedding|delay)_wgrad_compute|layernorm_zero_centered_gamma|apply_layernorm_1p"
    r"|qk_clip|log_max_attention_logit|(?!cross_entropy)\w+_fusion|cross_entropy_fusion_impl",
}


class Change(NamedTuple):
    argument: str
    given: object
    value: object
    unchecked: str


@dataclass(frozen=True)
class Shrinking:
    given_world_size: int
    world_size: int
    replicas: int
    changes: list[Change]

    def notes(self) -> Iterator[str]:
        if self.world_size < self.given_world_size:
            given = self.replicas * self.given_world_size // self.world_size
            yield (
                f"Checked on {self.world_size} of {self.given_world_size} ranks: {self.replicas} "
                f"of {given} data-parallel replicas, the fewest that keep every kind of group. The "
                "ranks above are those of the smaller job."
            )
        lines = ["--shrink changed these arguments, and so did not check:"]
        for topic in dict.fromkeys(change.unchecked for change in self.changes):
            changed = [_describe(change) for change in self.changes if change.unchecked == topic]
            line = f"    {topic}: {', '.join(changed)}"
            lines.append(textwrap.fill(line, 100, subsequent_indent=" " * 8))
        yield "\n".join(lines)


def shrink(args: Namespace, defaults: Mapping[str, Any], world_size: int, folder: str) -> Shrinking:
    """`args` is what Megatron parsed, and `defaults` what it parses from an empty command.

    Raises:
        GridError: The recipe's grid does not fit `world_size`.
    """
    grid = _grid_arguments(args)
    small_world = _fewest_ranks(world_size, grid)
    replicas = _replicas(small_world, grid)
    wanted = [
        *_left_out(args, defaults),
        *_without_gpu(args),
        *_narrow(args, grid),
        *_short(args, _replicas(world_size, grid), replicas),
        *_mock_data(args, folder),
    ]
    changes = {}
    for argument, value, unchecked in wanted:
        if hasattr(args, argument):
            changes[argument] = Change(argument, getattr(args, argument), value, unchecked)
    differing = [change for change in changes.values() if change.given != change.value]
    return Shrinking(world_size, small_world, replicas, differing)


def _describe(change: Change) -> str:
    if type(change.given) is int and type(change.value) is int:
        return f"{change.argument}={change.given}->{change.value}"
    return f"{change.argument}={getattr(change.value, 'name', change.value)}"


def _grid_arguments(args: Namespace) -> dict[str, Any]:
    grid: dict[str, Any] = {}
    for name, value in vars(args).items():
        if value and name in Arguments.__annotations__ and re.search("parallel|instances", name):
            grid[name] = value
    tp = args.tensor_model_parallel_size
    for prefix, size in (("", tp), ("expert_", args.expert_tensor_parallel_size or tp)):
        # Megatron's flag counts the shards over TP and GTP together.
        if shards := getattr(args, f"{prefix}tensor_parallel_num_weight_shards", None):
            grid[f"{prefix}gtp_remat_size"] = shards // size
    return grid


def _fewest_ranks(world_size: int, grid: dict[str, Any]) -> int:
    """The smallest job in which every group that has several members still has."""
    needed = _groups_that_talk(world_size, grid)
    step = world_size // _replicas(world_size, grid)
    for size in range(step, world_size, step):
        with suppress(GridError):
            if _groups_that_talk(size, grid) >= needed:
                return size
    return world_size


def _groups_that_talk(world_size: int, grid: dict[str, Any]) -> set[str]:
    plan = plan_grid(world_size, **grid)
    return {field for field in plan.fields if len(plan.ranks(field, 0) or ()) > 1}


def _replicas(world_size: int, grid: dict[str, Any]) -> int:
    """How many ranks read different samples."""
    sizes = ("tensor_model_parallel_size", "context_parallel_size", "pipeline_model_parallel_size")
    return world_size // math.prod(int(grid[name]) for name in sizes)


_Wanted = Iterator[tuple[str, object, str]]
"""An argument, its new value, and what then goes unchecked. A later one overrides an earlier."""


def _left_out(args: Namespace, defaults: Mapping[str, Any]) -> _Wanted:
    for unchecked, pattern in _LEFT_OUT.items():
        for name, value in vars(args).items():
            if value and name in defaults and re.fullmatch(pattern, name):
                yield name, defaults[name], unchecked


def _without_gpu(args: Namespace) -> _Wanted:
    for need in (*NEED_TRANSFORMER_ENGINE, *NEED_GPU):
        if not need.is_met(args):
            yield need.argument, need.value or _off(getattr(args, need.argument)), _GPU
    for name, value in vars(args).items():
        if name == "recompute_modules" and value:
            yield name, [module for module in value if module in _RECOMPUTED_WITHOUT_TE], _GPU
        elif name in ("hybrid_layer_pattern", "hybrid_override_pattern") and value:
            # Attention is cut among the ranks as Mamba is: by columns, and then by rows.
            yield name, GPU_LAYERS.sub("*", value), "Mamba and its kin, now attention layers"
    if args.fp16:  # A dynamic scale overflows at first, and the optimizer would skip each step.
        yield "loss_scale", 1.0, "checks of values, and restarts"


def _off(value: object) -> bool | None:
    return False if value is True else None


def _narrow(args: Namespace, grid: dict[str, Any]) -> _Wanted:
    tp = args.tensor_model_parallel_size
    dense = tp * grid.get("gtp_remat_size", 1)
    expert = grid.get("expert_tensor_parallel_size", tp) * grid.get("expert_gtp_remat_size", 1)
    width = 16 * math.lcm(dense, expert)
    # Context parallelism cuts a sequence in twice its size, and sequence parallelism each part.
    length = max(16, 4 * tp * args.context_parallel_size)
    for name, value in vars(args).items():
        if _WIDTHS.fullmatch(name) and value:
            yield name, min(value, width), _SIZES
        elif _HEAD_WIDTHS.fullmatch(name) and getattr(args, "multi_latent_attention", False):
            yield name, _HEAD_WIDTH, _SIZES
        elif name in ("seq_length", "encoder_seq_length", "decoder_seq_length") and value:
            yield name, min(value, length), _SIZES
    # Too few heads or groups for the ranks stay too few: that changes the calls, or is an error.
    yield "num_attention_heads", math.gcd(args.num_attention_heads, 2 * tp), _SIZES
    if args.group_query_attention and args.num_query_groups:
        yield "num_query_groups", math.gcd(args.num_query_groups, tp), _SIZES
    yield "ffn_hidden_size", width, _SIZES
    yield "kv_channels", _HEAD_WIDTH, _SIZES
    yield "max_position_embeddings", length, _SIZES
    if args.overlap_grad_reduce and not getattr(args, "ddp_num_buckets", None):
        # The usual bucket would hold this whole model, and nothing would overlap.
        yield "ddp_bucket_size", 16 * width * width // tp, _SIZES


def _short(args: Namespace, given_replicas: int, replicas: int) -> _Wanted:
    """Keep the micro-batches that take the schedule through warm-up, steady state and cool-down."""
    given = max((args.global_batch_size or 0) // (args.micro_batch_size * given_replicas), 1)
    group = args.pipeline_model_parallel_size
    count = group + 1
    if any(getattr(args, name, None) for name in _MAY_INTERLEAVE):
        group = getattr(args, "microbatch_group_size_per_vp_stage", None) or group
        count = 2 * group + given % group
    if not getattr(args, "step_batch_size_schedule", None):
        count = min(count, given)
    yield "micro_batch_size", 1, _LENGTH
    yield "global_batch_size", count * replicas, _LENGTH
    yield "eval_global_batch_size", min(count, group) * replicas, _LENGTH
    yield "train_iters", STEPS, _LENGTH
    yield "log_interval", 1, _LENGTH
    yield "eval_iters", min(args.eval_iters, 1), _LENGTH
    yield "eval_interval", STEPS + 1, _LENGTH  # Megatron also validates after the last step.


def _mock_data(args: Namespace, folder: str) -> _Wanted:
    yield "mock_data", True, _DATA
    yield "num_workers", 0, _DATA
    yield "tokenizer_type", "NullTokenizer", _DATA
    yield "vocab_size", _VOCABULARY, _DATA
    if args.tensorboard_dir:  # It stays on, since one rank alone has a writer.
        yield "tensorboard_dir", folder, _DATA

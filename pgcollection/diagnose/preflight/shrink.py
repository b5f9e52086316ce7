"""Cut a `megatron.training` recipe down to what a CPU runs in seconds.

All that decides who talks to whom stays: the grid, the layers and their placement, experts,
multi-token prediction and overlap. This module is pure: arguments in, changes out.
"""

import math
import re
import textwrap
from argparse import Namespace
from contextlib import suppress
from typing import Any, NamedTuple

from pgcollection.grid.arguments import Arguments
from pgcollection.grid.errors import GridError
from pgcollection.grid.plan import plan_grid
from pgcollection.testing.cpu.training import GPU_LAYERS, NEED_GPU, NEED_TRANSFORMER_ENGINE

# The first step differs from all later ones: it sets up buckets, and gathers no parameters.
_STEPS = 2
_HEAD_WIDTH = 8
_MOCK_DATA = {"mock_data": True, "num_workers": 0, "tokenizer_type": "NullTokenizer"}
_RECOMPUTED_WITHOUT_TE = ("core_attn", "mlp", "moe", "shared_experts")
_HYBRID_PATTERNS = r"hybrid_(layer|override)_pattern"
_MAY_INTERLEAVE = rf"num_\w*virtual_\w*stage\w*|pipeline_model_parallel_layout|{_HYBRID_PATTERNS}"
_WIDTHS = r"(\w*ffn_)?hidden_size|moe_(shared_expert_intermediate|latent)_size|\w+_lora_rank"

# What goes unchecked, and the arguments that get Megatron's default for it.
_DATA, _CHECKS = "real data", "checks of values, and restarts"
_LENGTH = "later steps, and larger batches"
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
    _CHECKS: r"check_weight_hash\w+|error_injection\w+|inprocess_restart|enable_ft_package"
    r"|log_straggler|deterministic_mode|test_mode",
    "reports to W&B, and of the hardware": r"wandb_\w+|log_energy|record_memory_history",
    _GPU: r"\w*(fp8|fp4|cuda_graph|_offload|fsdp|_ub\b)\w*|offload_\w+|tp_comm_overlap_cfg"
    r"|first_last_layers_bf16|attention_backend|use_flash_attn|use_(te|fused|transformer_engine)_\w+"
    r"|moe_(grouped_gemm|single_grouped|flex_dispatcher|enable_deepep|router_padding)\w*"
    r"|(main|exp_avg)_\w*dtype|(defer_embedding|delay)_wgrad_compute|qk_clip|apply_layernorm_1p"
    r"|layernorm_zero_centered_gamma|log_max_attention_logit|(?!cross_entropy)\w+_fusion"
    r"|cross_entropy_fusion_impl|experimental_attention_variant",
}

_Values = dict[str, Any]
"""Of arguments, by their names."""


class Shrinking(NamedTuple):
    world_size: int
    changes: _Values
    notes: list[str]


def shrink(args: Namespace, defaults: _Values, world_size: int, folder: str) -> Shrinking:
    """`args` is what Megatron parsed, and `defaults` what it parses from an empty command.

    Raises:
        GridError: The recipe's grid does not fit `world_size`.
    """
    grid = _grid_arguments(args)
    replica = args.tensor_model_parallel_size * args.context_parallel_size
    replica *= args.pipeline_model_parallel_size
    small = _fewest_ranks(world_size, replica, grid)

    wanted = {"real sizes and memory": _narrow(args, grid)}
    for topic, pattern in _LEFT_OUT.items():
        wanted[topic] = {name: defaults[name] for name in _given(args, pattern) if name in defaults}
    wanted[_GPU] |= _without_gpu(args)
    wanted[_LENGTH] |= _short(args, world_size // replica, small // replica)
    wanted[_DATA] |= _MOCK_DATA | {"vocab_size": 127}
    if args.tensorboard_dir:  # It stays on, since one rank alone has a writer.
        wanted[_DATA]["tensorboard_dir"] = f"{folder}/tensorboard"
    if args.fp16:  # A dynamic scale overflows at first, and the optimizer would skip each step.
        wanted[_CHECKS]["loss_scale"] = 1.0
    for name, layers in _given(args, _HYBRID_PATTERNS).items():
        # Attention is cut among the ranks as Mamba is: by columns, and then by rows.
        wanted["Mamba and its kin, now attention layers"] = {name: GPU_LAYERS.sub("*", layers)}

    changes, listing = _differences(args, wanted)
    fewer = (
        f"Checked on {small} of {world_size} ranks: {small // replica} of {world_size // replica} "
        "data-parallel replicas, the fewest that keep every kind of group. The ranks above are "
        "those of the smaller job."
    )
    return Shrinking(small, changes, [fewer, listing] if small < world_size else [listing])


def _given(args: Namespace, pattern: str) -> _Values:
    matches = re.compile(pattern).fullmatch
    return {name: value for name, value in vars(args).items() if value and matches(name)}


def _differences(args: Namespace, wanted: dict[str, _Values]) -> tuple[_Values, str]:
    """The wanted values that change something, and the note that lists them by topic."""
    changes, lines = {}, ["--shrink changed these arguments, and so did not check:"]
    for topic, values in wanted.items():
        words = []
        for name, value in values.items():
            if name not in changes and (given := getattr(args, name, value)) != value:
                changes[name] = value
                before = f"{given}->" if type(given) is type(value) is int else ""
                words.append(f"{name}={before}{getattr(value, 'name', value)}")
        if words:
            line = f"    {topic}: {', '.join(words)}"
            lines.append(textwrap.fill(line, 100, subsequent_indent=" " * 8))
    return changes, "\n".join(lines)


def _grid_arguments(args: Namespace) -> _Values:
    given = _given(args, r"\w*(parallel|instances)\w*")
    grid = {name: value for name, value in given.items() if name in Arguments.__annotations__}
    tp = args.tensor_model_parallel_size
    for prefix, size in (("", tp), ("expert_", args.expert_tensor_parallel_size or tp)):
        # Megatron's flag counts the shards over TP and GTP together.
        if shards := given.get(f"{prefix}tensor_parallel_num_weight_shards"):
            grid[f"{prefix}gtp_remat_size"] = shards // size
    return grid


def _fewest_ranks(world_size: int, replica: int, grid: _Values) -> int:
    """The smallest job in which every group that has several members still has."""

    def groups_that_talk(size: int) -> set[str]:
        plan = plan_grid(size, **grid)
        return {field for field in plan.fields if len(plan.ranks(field, 0) or ()) > 1}

    needed = groups_that_talk(world_size)
    for size in range(replica, world_size, replica):
        with suppress(GridError):
            if groups_that_talk(size) >= needed:
                return size
    return world_size


def _without_gpu(args: Namespace) -> _Values:
    values: _Values = {}
    for need in (*NEED_TRANSFORMER_ENGINE, *NEED_GPU):
        if not need.is_met(args):
            off = False if getattr(args, need.argument) is True else None
            values[need.argument] = need.value or off
    for name, modules in _given(args, "recompute_modules").items():
        values[name] = [module for module in modules if module in _RECOMPUTED_WITHOUT_TE]
    return values


def _narrow(args: Namespace, grid: _Values) -> _Values:
    tp = args.tensor_model_parallel_size
    dense = tp * grid.get("gtp_remat_size", 1)
    expert = grid.get("expert_tensor_parallel_size", tp) * grid.get("expert_gtp_remat_size", 1)
    width = 16 * math.lcm(dense, expert)
    # Context parallelism cuts a sequence in twice its size, and sequence parallelism each part.
    length = max(16, 4 * tp * args.context_parallel_size)
    values: _Values = {}
    for pattern, most in ((_WIDTHS, width), (r"(encoder_|decoder_)?seq_length", length)):
        values |= {name: min(value, most) for name, value in _given(args, pattern).items()}
    values.update(ffn_hidden_size=width, kv_channels=_HEAD_WIDTH, max_position_embeddings=length)
    if args.multi_latent_attention:
        values |= dict.fromkeys(_given(args, r"(qk|qk_pos_emb|v)_head_dim"), _HEAD_WIDTH)
    # Too few heads or groups for the ranks stay too few: that changes the calls, or is an error.
    values["num_attention_heads"] = math.gcd(args.num_attention_heads, 2 * tp)
    if args.group_query_attention and args.num_query_groups:
        values["num_query_groups"] = math.gcd(args.num_query_groups, tp)
    if args.overlap_grad_reduce and not _given(args, "ddp_num_buckets"):
        # The usual bucket would hold this whole model, and nothing would overlap.
        values["ddp_bucket_size"] = 16 * width * width // tp
    return values


def _short(args: Namespace, given_replicas: int, replicas: int) -> _Values:
    """Keep the micro-batches that take the schedule through warm-up, steady state and cool-down."""
    group = args.pipeline_model_parallel_size
    given = max((args.global_batch_size or 0) // (args.micro_batch_size * given_replicas), 1)
    if _given(args, "step_batch_size_schedule"):  # It has no one size, so any valid one does.
        given = 2 * group * (getattr(args, "microbatch_group_size_per_vp_stage", None) or 1)
    count = group + 1
    if _given(args, _MAY_INTERLEAVE):
        group = getattr(args, "microbatch_group_size_per_vp_stage", None) or group
        count = 2 * group + given % group
    return {
        "micro_batch_size": 1,
        "global_batch_size": min(count, given) * replicas,
        "eval_global_batch_size": min(given, group) * replicas,
        "train_iters": _STEPS,
        "log_interval": 1,
        "eval_iters": min(args.eval_iters, 1),
        "eval_interval": _STEPS + 1,  # Megatron also validates after the last step.
    }

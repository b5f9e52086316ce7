"""What the weight-sync benchmarks share: models of real shapes, and a clock for several ranks."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
QWEN3_30B_A3B = {  # with 16 of its 48 layers
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
SHAPES = {"dense": LLAMA_3_8B, "MoE": QWEN3_30B_A3B}


def megatron_gpt(shape: Mapping[str, Any], groups: Any) -> torch.nn.Module:
    """In bf16, with random weights. Call it inside ``use_process_groups``."""
    # Imported here, so that a process that plays an engine does without Megatron.
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    experts = shape.get("num_experts")
    config = TransformerConfig(
        num_layers=shape["num_hidden_layers"],
        hidden_size=shape["hidden_size"],
        ffn_hidden_size=shape["intermediate_size"],
        num_attention_heads=shape["num_attention_heads"],
        num_query_groups=shape["num_key_value_heads"],
        kv_channels=shape["head_dim"],
        num_moe_experts=experts,
        moe_ffn_hidden_size=shape.get("moe_intermediate_size"),
        qk_layernorm=bool(experts),
        moe_router_topk=shape.get("num_experts_per_tok", 2),
        activation_func=torch.nn.functional.silu,
        layernorm_epsilon=1e-6,
        gated_linear_unit=True,
        add_bias_linear=False,
        normalization="RMSNorm",
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        tensor_model_parallel_size=groups.tp.size(),
        pipeline_model_parallel_size=groups.pp.size(),
        expert_model_parallel_size=groups.ep.size(),
        expert_tensor_parallel_size=groups.expt_tp.size(),
        perform_initialization=False,
    )
    model: torch.nn.Module = GPTModel(
        config,
        get_gpt_layer_local_spec(experts, qk_layernorm=bool(experts), normalization="RMSNorm"),
        vocab_size=shape["vocab_size"],
        max_sequence_length=8,
        pre_process=groups.pp.rank() == 0,
        post_process=groups.pp.rank() == groups.pp.size() - 1,
        position_embedding_type="rope",
        pg_collection=groups,
    )
    model.cuda().bfloat16()
    for parameter in model.parameters():
        parameter.data.normal_() if parameter.ndim > 1 else parameter.data.fill_(2)
    return model


def slowest(function: Callable[[], object]) -> float:
    """The seconds that the slowest rank of the job takes."""
    seconds = torch.zeros(1, device="cuda")
    dist.all_reduce(seconds)
    torch.cuda.synchronize()
    started = time.perf_counter()
    function()
    torch.cuda.synchronize()
    dist.all_reduce(seconds.fill_(time.perf_counter() - started), dist.ReduceOp.MAX)
    return seconds.item()


def median_seconds(function: Callable[[], object], repeats: int) -> float:
    """After two runs that plan, connect and map."""
    return statistics.median([slowest(function) for _ in range(2 + repeats)][2:])


def checksum(tensors: Any) -> int:
    """Of the bits of bf16 tensors, whatever their order and their shapes."""
    sums = [tensor.detach().view(torch.int16).sum() for tensor in tensors]
    return int(torch.stack(sums).sum())

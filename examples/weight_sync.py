"""Train a MoE GPT on ranks 0-1, and after each step sync it to another grid on ranks 2-3.

python examples/weight_sync.py [backend]                        # four Gloo ranks, no GPU needed
torchrun --nproc-per-node 4 examples/weight_sync.py [backend]   # NCCL where there are GPUs
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from pgcollection import build_process_group_collection, use_process_groups
from pgcollection.sync import WeightSync
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tiny_gpt import SEQUENCE_LENGTH, Trainer

MODEL = {"num_moe_experts": 4, "num_query_groups": 2, "gated_linear_unit": True}


def main(backend: str = "direct") -> list[float]:
    """Returns how far the two sides' logits are apart: before the first sync, then after each."""
    # Every rank builds both grids. Outside a grid, the fields of its collection are None.
    train = build_process_group_collection(expert_model_parallel_size=2, local_world_size=2)
    serve = build_process_group_collection(
        tensor_model_parallel_size=2,
        expert_tensor_parallel_size=1,
        local_world_size=2,
        rank_offset=2,
    )
    trains = dist.get_rank() < 2
    groups, extras = train if trains else serve
    with use_process_groups(groups, extras):
        # The serving ranks borrow a trainer for its model alone, with other initial weights.
        trainer = Trainer(
            groups, seed=int(trains), distributed_optimizer=trains, overlap=trains, **MODEL
        )
        sync = WeightSync(
            source=trainer.model if trains else None,
            source_groups=train[0],
            target=None if trains else trainer.model,
            target_groups=serve[0],
            backend=backend,
        )
        gaps = [logit_gap(trainer)]
        say(f"before any sync, the logits differ by {gaps[-1]:.1e}")
        for step in range(1, 4):
            loss = trainer.step()[0] if trains else None
            report = sync.run()
            gaps.append(logit_gap(trainer))
            say(f"step {step}: loss {loss or 0:.3f}; {report}; the logits differ by {gaps[-1]:.1e}")
        sync.close()
    if max(gaps[1:]) > 1e-4:
        raise RuntimeError(f"the logits do not match: {gaps}")
    return gaps


def logit_gap(trainer: Trainer) -> float:
    """The largest difference between any rank's logits and those of rank 0."""
    tokens = torch.arange(SEQUENCE_LENGTH, device="cuda")[None]
    own = logits(trainer.model, trainer.groups, tokens)
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    return max((other - everyone[0]).abs().max().item() for other in everyone)


@torch.no_grad()
def logits(model: Sequence[Any], groups: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The whole vocabulary's logits from a model of one chunk with no pipeline."""
    length = tokens.size(1)
    positions = torch.arange(length, device=tokens.device).expand_as(tokens)
    future = torch.ones(1, 1, length, length, device=tokens.device).triu(1).bool()
    shard = model[0](tokens, positions, future).contiguous()
    shards = [torch.empty_like(shard) for _ in range(groups.tp.size())]
    dist.all_gather(shards, shard, group=groups.tp)
    return torch.cat(shards, dim=-1)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    with megatron_on_cpu():
        if "RANK" not in os.environ:
            run_on_ranks(main, 4, args=sys.argv[1:])
        else:
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
            main(*sys.argv[1:])
            dist.destroy_process_group()

"""Run on 4 NCCL ranks: `check_replicas` and its GPU kernel."""

import pytest
import torch
import torch.distributed as dist

from launch import launch
from pgcollection import (
    GridError,
    build_process_group_collection,
    check_replicas,
    use_process_groups,
)
from pgcollection.bridge.replicas.checksum import checksums
from tiny_gpt import Trainer


def main():
    torch.manual_seed(0)
    dtypes = (torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64)
    for dtype in dtypes:
        whole = torch.randn(400_000).to(dtype)
        parts = (slice(0), slice(1), slice(3, 70_001), slice(None, None, 2), slice(None))
        on_gpu = whole.cuda()
        assert checksums([on_gpu[part] for part in parts]) == checksums([whole[p] for p in parts])

    grid = build_process_group_collection(
        2, expert_model_parallel_size=2, expert_tensor_parallel_size=1, share_communicators=True
    )
    with use_process_groups(*grid) as groups:
        trainer = Trainer(num_moe_experts=4, bf16=True, distributed_optimizer=True, overlap=True)
        for _ in range(2):
            trainer.step()
            check_replicas(trainer.model, groups)
        (model,) = trainer.model
        model.ddp_config.overlap_param_gather = False  # Or the gather would mend the damage.
        name = "decoder.layers.0.mlp.experts.local_experts.0.linear_fc1.weight"
        if dist.get_rank() == 3:
            model.module.module.get_parameter(name).data.view(torch.int16)[1, 1] ^= 1
        with pytest.raises(GridError, match=rf"expt_dp \(ranks 1, 3\), rank 3 differs in {name}$"):
            check_replicas(model, groups)
    print("passed\n", end="", flush=True)


launch(main, ranks=4)

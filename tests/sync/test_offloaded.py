"""A trainer whose parameters, DDP buffers or process groups are gone between its steps."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

from pgcollection import use_process_groups
from pgcollection.sync import LayoutError
from tests.sync.ranks import EXPERTS, Grid, assert_same_bits, checkpoint_of, make_sync, on_ranks

LLAMA = {"model_type": "llama"}


def copy_of(chunk):
    return {name: parameter.detach().clone() for name, parameter in chunk.named_parameters()}


def free(chunk):
    for parameter in chunk.parameters():
        parameter.untyped_storage().resize_(0)


@on_ranks
def test_weights_are_read_in_place_of_a_freed_model():
    options = EXPERTS | {"moe_router_enable_expert_bias": True, "num_layers": 4}
    options["moe_router_score_function"] = "sigmoid"
    source = Grid(pp=2, vp=2, ep=2).with_gpt(**options, tied=True)
    target = Grid(ep=4).with_gpt(1, **options, tied=True)
    expected, weights = source.logits(), list(map(copy_of, source.model))
    for chunk in source.model:
        free(chunk)
    sync = make_sync(source, target, backend="direct")  # it is first made while they are freed
    with pytest.raises(LayoutError, match=r"has no memory.*run\(weights=\.\.\.\)"):
        sync.run()

    name = next(name for name in weights[0] if "linear_qkv" in name)
    for bad, message in (
        (weights[0], "one for each of the source's chunks, of which this rank has 2"),
        ([weights[0] | {name: None}, weights[1]], f"no tensor with memory for {name}"),
        ([weights[0] | {name: torch.ones(3)}, weights[1]], rf"{name} with the shape \[3\]"),
    ):
        with pytest.raises(LayoutError, match=f"(?s){message}.*rank 1"):
            sync.run(bad if dist.get_rank() == 1 else weights)
    sync.run(weights)
    torch.testing.assert_close(target.logits(), expected, atol=1e-4, rtol=1e-4)

    narrow = [{name: tensor.bfloat16() for name, tensor in own.items()} for own in weights]
    sync.run(narrow)
    assert all(torch.equal(p, p.bfloat16().float()) for p in target.model[0].parameters())


@on_ranks
def test_a_pending_gather_says_what_it_lacks_and_weights_need_none_of_it():
    source, got = Grid(tp=2).with_gpt(), {}
    expected, (core,) = checkpoint_of(source, config=LLAMA), source.model
    config = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_param_gather=True
    )
    with use_process_groups(source.groups, source.extras):
        ddp = DistributedDataParallel(source.config, config, core, pg_collection=source.groups)
    source.model = [ddp]
    sync = make_sync(source, got.update, config=LLAMA)
    sync.run()

    dist.destroy_process_group(source.groups.dp_cp)
    with pytest.raises(LayoutError, match=r"source_groups\.\w+ has been destroyed, but overlap_"):
        sync.run()
    weights = copy_of(ddp), copy_of(core)  # with the wrapper's prefix, or without
    for parameter in core.parameters():
        parameter.data = parameter.data.clone()
    ddp.buffers[0].param_data.untyped_storage().resize_(0)
    with pytest.raises(LayoutError, match="source is offloaded, but overlap_param_gather"):
        sync.run()
    for named in weights:
        got.clear()
        sync.run(named)
        assert_same_bits(got, expected)

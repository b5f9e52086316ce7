"""Real Megatron and transformers models: after a sync, the logits match."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import weight_sync as example
from pgcollection import use_process_groups
from pgcollection.sync import Family, LayoutError, WeightSync
from tests.sync.families import QWEN_EXPERTS, assert_close, tiny_config, transformers_model
from tests.sync.ranks import (
    EXPERTS,
    VOCABULARY,
    Grid,
    assert_same_bits,
    checkpoint_of,
    make_sync,
    on_ranks,
    on_two_ranks,
    sync_once,
    tensors,
    tokens,
)
from tiny_gpt import Trainer

SHARED = {"moe_shared_expert_intermediate_size": 24, "moe_shared_expert_gate": True}


def qwen2_moe():
    """A Megatron source, and a transformers model of the same shape."""
    source = Grid(tp=2, ep=4).with_gpt(**EXPERTS, **SHARED, add_qkv_bias=True)
    config = tiny_config("qwen2_moe", **QWEN_EXPERTS, shared_expert_intermediate_size=24)
    return source, transformers_model(config)


@pytest.mark.any_release
@on_ranks
def test_a_callable_gets_a_checkpoint_that_transformers_loads():
    source, model = qwen2_moe()

    class Engine:
        config = model.config

        def load_weights(self, pairs):
            checkpoint.update(pairs)

    checkpoint = {}
    sync_once(source, Engine().load_weights, backend="direct", bucket_bytes=20_000)
    assert checkpoint["lm_head.weight"].shape == (VOCABULARY, 32)
    assert "model.layers.1.mlp.experts.3.gate_proj.weight" in checkpoint
    assert_same_bits(checkpoint, checkpoint_of(source, vocab_size=VOCABULARY, bucket_bytes=20_000))
    loaded = type(model).from_pretrained(None, config=model.config, state_dict=checkpoint)
    assert_close(loaded.cuda()(tokens()).logits, source.logits())


@on_ranks
def test_to_sharded_tensors_and_dtensors():
    source, model = qwen2_moe()
    sync_once(source, model)
    whole = {name: tensor.detach() for name, tensor in tensors(model).items()}
    mesh = init_device_mesh(tokens().device.type, (2, 2))

    def placements(name):
        if name.endswith("experts.gate_up_proj"):
            return Shard(0), _StridedShard(1, split_factor=2)
        if name.endswith("experts.down_proj"):
            return Shard(0), Shard(2)
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            return Replicate(), Shard(1)
        return Replicate(), Shard(0) if "_proj." in name or "lm_head" in name else Replicate()

    def distribute(value):
        return {
            name: distribute_tensor(value(tensor), mesh, placements(name))
            for name, tensor in whole.items()
        }

    def local(dtensors):
        return {name: tensor.to_local() for name, tensor in dtensors.items()}

    expected = local(distribute(torch.clone))
    dtensors, plain = distribute(torch.zeros_like), local(distribute(torch.zeros_like))
    sync_once(source, dtensors, backend="direct")
    assert_same_bits(local(dtensors), expected)
    groups = SimpleNamespace(ep=mesh.get_group(0), tp=mesh.get_group(1))
    sync_once(source, plain, groups, vocab_size=VOCABULARY)
    assert_same_bits(plain, expected)


@on_ranks
def test_a_dtensor_whose_mesh_leaves_this_rank_out_is_refused():
    source, model = qwen2_moe()
    mesh = DeviceMesh(tokens().device.type, [0, 1])
    target = {
        name: distribute_tensor(tensor.detach(), mesh, [Shard(0)])
        for name, tensor in tensors(model).items()
    }
    with pytest.raises(LayoutError, match=r"outside its mesh.*target=None"):
        make_sync(source, target)
    sync_once(source, target if mesh.get_coordinate() else None, vocab_size=VOCABULARY)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="transformers shards only from torch 2.8")
@on_ranks
def test_to_a_model_that_transformers_has_sharded():
    source, model = qwen2_moe()
    # What from_pretrained(distributed_config=...) does, less its need for accelerate.
    config, _, mesh = model.prepare_distribute_model({"tp_size": 2, "fsdp_size": 2})
    if getattr(mesh, "ndim", 2) == 1:  # transformers 5.17 shards along one axis only
        config, _, mesh = model.prepare_distribute_model({"fsdp_size": 4})
    model = model.maybe_distribute_model(model, config, mesh)
    assert any(isinstance(parameter, DTensor) for parameter in model.parameters())
    sync = make_sync(source, model, backend="direct")
    for _ in range(2):  # a forward pass leaves FSDP holding gathered copies
        for parameter in source.model[0].parameters():
            parameter.data *= 0.9
        sync.run()
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        with torch.no_grad():
            assert_close(model(tokens()).logits, source.logits())


ROUTER_BIAS = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
GPT2 = {
    "normalization": "LayerNorm",
    "gated_linear_unit": False,
    "add_bias_linear": True,
    "num_query_groups": 8,
    "tied": True,
}


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        pytest.param({"tp": 2, "pp": 2}, {"tp": 4}, GPT2, id="same ranks"),
        pytest.param(
            {"ranks": range(2), "ep": 2},
            {"ranks": range(2, 4), "tp": 2},
            EXPERTS | SHARED | ROUTER_BIAS,
            id="other ranks",
        ),
        pytest.param(
            {"ranks": range(2), "tp": 2},
            {"ranks": range(1, 3), "pp": 2},
            {"attention_output_gate": True},
            id="overlapping, with an idle rank",
        ),
    ],
)
@on_ranks
def test_to_another_megatron_grid(ours, theirs, options):
    source, target = Grid(**ours).with_gpt(**options), Grid(**theirs)
    expected = source.logits()
    for backend in ("broadcast", "direct"):
        target.with_gpt(seed=1, vocabulary=128, **options)
        assert not torch.allclose(target.logits(), expected, atol=0.1)
        sync_once(source, target, backend=backend, bucket_bytes=20_000)
        assert_close(target.logits(), expected)


@on_ranks
def test_there_and_back_through_expert_tp_and_multi_token_prediction():
    """Expert TP does not run forward on Gloo, so the check is that no bit is lost on the way."""
    options = EXPERTS | {"mtp_num_layers": 1, "tied": True}
    first, last = (Grid(pp=2, ep=2).with_gpt(seed, **options) for seed in (0, 1))
    between = Grid(tp=2, ep=2, expt_tp=2).with_gpt(2, **options)
    sync_once(first, between, backend="direct")
    sync_once(between, last)
    assert_same_bits(tensors(last.model[0]), tensors(first.model[0]))
    assert_same_bits(checkpoint_of(between, skip="mtp.*"), checkpoint_of(first, skip=["mtp.*"]))


@on_two_ranks
def test_a_pending_parameter_gather_is_finished_and_training_is_undisturbed():
    grid = Grid(ep=2)
    with use_process_groups(grid.groups, grid.extras):
        options = {"distributed_optimizer": True, "num_moe_experts": 4, "gated_linear_unit": True}
        plain = Trainer(grid.groups, **options)
        overlapped = Trainer(grid.groups, overlap=True, **options)
        synced = {}
        grid.model = overlapped.model
        sync = make_sync(grid, synced.update, family=Family())
        for _ in range(3):
            assert overlapped.step() == pytest.approx(plain.step(), rel=1e-4)
            stale = [parameter.clone() for parameter in overlapped.model[0].parameters()]
            sync.run()
            assert not all(map(torch.equal, stale, overlapped.model[0].parameters()))
            grid.model = plain.model
            torch.testing.assert_close(synced, checkpoint_of(grid), atol=1e-4, rtol=0)
    with pytest.raises(LayoutError, match="Pass the wrapper"):
        WeightSync(
            source=overlapped.model[0].module,
            source_groups=grid.groups,
            target=synced.update,
            family=Family(),
            target_groups=None,
        )


@pytest.mark.any_release
@on_ranks
def test_the_example():
    before, *after = example.main()
    assert before > 0.1
    assert len(after) == 3
    assert max(after) < 1e-4


@on_two_ranks
def test_a_tied_model_with_multi_token_prediction_sends_the_output_layer_that_it_uses():
    """Its last stage also allocates an output_layer.weight, which is never read or trained."""
    source = Grid(pp=2).with_gpt(tied=True, mtp_num_layers=1)
    if source.model[0].post_process and source.model[0].output_layer.weight is not None:
        source.model[0].output_layer.weight.data.fill_(7)
    target = Grid(pp=2).with_gpt(1, tied=True)
    sync_once(source, target, backend="direct", skip="mtp.*")
    ours, theirs = (grid.model[0].shared_embedding_or_output_weight() for grid in (source, target))
    assert torch.equal(theirs, ours)


@pytest.mark.any_release
@on_ranks
def test_a_critics_value_head_is_not_taken_for_a_vocabulary():
    source, target = Grid(tp=2).with_gpt(), Grid(tp=4).with_gpt(1)
    for value, grid in enumerate((target, source)):
        grid.model[0].output_layer = torch.nn.Linear(32, 1, bias=False).cuda()
        grid.model[0].output_layer.weight.data.fill_(value)
    with pytest.raises(LayoutError, match=r"output_layer\.weight: it has no Hugging Face name"):
        checkpoint_of(source)
    family = Family(names={"score.weight": "output_layer.weight"})
    assert checkpoint_of(source, family=family)["score.weight"].shape == (1, 32)
    sync_once(source, target, vocab_size=VOCABULARY)
    assert (target.model[0].output_layer.weight == 1).all()

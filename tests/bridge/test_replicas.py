"""`check_replicas` on real models: silent when they are healthy, exact when they are not."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import (
    get_cuda_rng_tracker,
    model_parallel_cuda_manual_seed,
)
from megatron.core.transformer import (
    MLATransformerConfig,
    TransformerConfig,
    multi_latent_attention,
)
from megatron.core.transformer.transformer_block import TransformerBlock
from torch.distributed.tensor import Shard, distribute_tensor

import tiny_gpt
from pgcollection import (
    GridError,
    build_process_group_collection,
    check_replicas,
    destroy_process_group_collection,
    initialize_model_parallel,
    to_device_mesh,
    use_process_groups,
)
from pgcollection.bridge.replicas import report
from pgcollection.compat.megatron.parameters import local_tensors
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tiny_gpt import Trainer


@pytest.fixture(autouse=True)
def _on_cpu():
    with megatron_on_cpu():
        yield


def grid(tp=1, pp=1, vp=None, ep=1, etp=None, **more):
    return build_process_group_collection(
        tp,
        pp,
        vp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        share_communicators=True,
        **more,
    )


def fault(model, groups):
    with pytest.raises(GridError) as caught:
        check_replicas(model, groups)
    return str(caught.value)


def on_every_rank(function, world_size=4):
    first, *others = run_on_ranks(function, world_size, timeout=240)
    assert all(other == first for other in others)
    return first


MOE = {"num_moe_experts": 4}
BIASED = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
OVERLAP = {"distributed_optimizer": True, "overlap": True}
HEALTHY = [
    ({"tp": 2, "pp": 2}, {"dropout": 0.1, "softmax_type": "learnable"}),
    ({"tp": 2}, {"sequence_parallel": True, "bf16": True, "qk_layernorm": True, **OVERLAP}),
    ({"tp": 4}, {"num_query_groups": 2, "gated_linear_unit": True}),
    ({"pp": 2, "vp": 2}, {"bf16": True}),
    ({"pp": 4}, {"mtp_num_layers": 1}),
    ({"pp": 2, "vp": 2, "ep": 2}, MOE | OVERLAP),
    ({"tp": 2, "ep": 2, "etp": 1}, MOE | BIASED | {"moe_shared_expert_intermediate_size": 16}),
    ({"ep": 4}, MOE | {"recompute_granularity": "selective"}),
    ({"tp": 2, "rank_offset": 1, "local_world_size": 2}, {}),
]


def test_healthy_training_passes_and_is_not_changed_by_the_check():
    def train(sizes, settings, checks):
        built = grid(**sizes)
        history = []
        with use_process_groups(*built, as_whole_job=True) as groups:
            trainer = groups.tp and Trainer(**settings)
            for _ in range(2):
                if checks:
                    check_replicas(trainer and trainer.model, groups)
                history.append(trainer and trainer.step())
            check_replicas(trainer and trainer.model, groups)
        dist.barrier()
        destroy_process_group_collection(*built)
        return history

    def rank():
        for sizes, settings in HEALTHY:
            checked = train(sizes, settings, checks=True)
            if "overlap" in settings:
                assert checked == train(sizes, settings, checks=False)

    run_on_ranks(rank, 4, timeout=240)


def swap_two(tensor):
    elements = tensor.data.view(-1)
    elements[[0, 1]] = elements[[1, 0]]


def flip_a_bit(tensor):
    tensor.data.view(-1).view(torch.int32)[-1] ^= 1


def damaged(model, groups, name, ranks, damage=flip_a_bit):
    """The message while these ranks' copies are damaged. Each damage undoes itself."""
    tensor = model.module.state_dict(keep_vars=True).get(name)
    if dist.get_rank() in ranks:
        damage(tensor)
    message = fault(model, groups)
    if dist.get_rank() in ranks:
        damage(tensor)
    check_replicas(model, groups)
    return message.split("\n  - ")[1:]


FC1 = "decoder.layers.0.mlp.linear_fc1.weight"
NORM = "decoder.layers.0.input_layernorm.weight"


def test_two_swapped_elements_are_named_on_every_rank_with_the_minority():
    def rank():
        with use_process_groups(*grid()) as groups:
            return damaged(Trainer().model[0], groups, FC1, [0], swap_two)

    assert on_every_rank(rank, 3) == [f"across dp_cp (ranks 0-2), rank 0 differs in {FC1}"]


def test_what_is_not_sharded_and_what_is_tied():
    def rank():
        with use_process_groups(*grid(tp=2, pp=2)) as groups:
            (model,) = Trainer().model
            tied = damaged(model, groups, "output_layer.weight", [3])
            without_embd = copy.copy(groups)
            without_embd.embd = None
            assert damaged(model, without_embd, "output_layer.weight", [3]) == tied
            return damaged(model, groups, NORM, [1]) + tied

    assert on_every_rank(rank) == [
        f"across tp (ranks 0-1), rank 1 differs in {NORM}",
        "across embd (ranks 1, 3), rank 3 differs in the tied embedding of the model",
    ]


def test_experts_and_buffers_whatever_allreduce_says():
    expert = "decoder.layers.1.mlp.experts.local_experts.1.linear_fc2.weight"
    buffer = "decoder.layers.0.mlp.router.expert_bias"

    def rank():
        with use_process_groups(*grid(ep=2)) as groups:
            (model,) = Trainer(**MOE, **BIASED).model
            for parameter in model.parameters():
                parameter.allreduce = not getattr(parameter, "allreduce", True)
            return damaged(model, groups, expert, [3]) + damaged(model, groups, buffer, [2])

    assert on_every_rank(rank) == [
        f"across expt_dp (ranks 1, 3), rank 3 differs in {expert}",
        f"across dp_cp (ranks 0-3), rank 2 differs in {buffer}",
    ]


def test_experts_that_drift_for_want_of_expt_dp_are_found_with_that_very_collection():
    def rank():
        built, alone = grid(ep=2), grid(pp=4)[0].dp
        with use_process_groups(*built):
            groups = copy.copy(built[0])
            groups.expt_dp = groups.intra_expt_dp = groups.expt_dp_gtp_remat = alone
            with mock.patch("pgcollection.bridge.models.validate_for_training"):  # It would refuse.
                trainer = Trainer(groups, **MOE)
            groups.expt_dp = None
            check_replicas(trainer.model, groups)
            trainer.step()
            return fault(trainer.model, groups)

    message = on_every_rank(rank)
    assert "across expt_dp (ranks 0, 2), rank 2 differs in decoder.layers.0.mlp.experts" in message


def test_a_dp_cp_that_is_too_small_hides_nothing():
    def rank():
        groups, _ = grid(context_parallel_size=2)
        groups.dp_cp = groups.dp
        torch.manual_seed(groups.cp.rank())
        return fault(torch.nn.Linear(2, 2), groups)

    assert "across dp_cp (ranks 0-1), rank 1 differs in weight, bias" in on_every_rank(rank, 2)


def test_a_model_seeded_from_another_grid_is_found_also_after_training():
    def seed_as_if_tp_were_1(seed, groups):
        torch.manual_seed(seed)
        with use_process_groups(*other):
            model_parallel_cuda_manual_seed(seed)
            states = get_cuda_rng_tracker().get_states()
        get_cuda_rng_tracker().set_states(states)

    def rank():
        nonlocal other
        other = grid()
        with use_process_groups(*grid(tp=2)) as groups:
            with mock.patch.object(tiny_gpt, "_seed", seed_as_if_tp_were_1):
                trainer = Trainer()
            trainer.step()
            return fault(trainer.model, groups)

    other = None
    message = on_every_rank(rank, 2)
    assert "across tp, ranks 0-1 hold equal shards of decoder.layers.0.self_attention" in message


def test_constant_shards_pass():
    def rank():
        with use_process_groups(*grid(tp=2)) as groups:
            (model,) = Trainer().model
            for fill in (0, 1):
                model.module.get_parameter(FC1).data.fill_(fill)
                check_replicas(model, groups)

    run_on_ranks(rank, 2, timeout=240)


def test_a_rank_that_cannot_read_its_model_stops_them_all():
    def rank():
        groups, _ = grid()
        offloaded, sharded = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        if dist.get_rank() == 1:
            offloaded.bias.untyped_storage().resize_(0)
        mesh = to_device_mesh(groups, ["dp"])
        sharded.weight = torch.nn.Parameter(distribute_tensor(sharded.weight, mesh, [Shard(0)]))
        with pytest.raises(ValueError, match="dp_cp is not set"):
            check_replicas(sharded, ProcessGroupCollection(tp=groups.tp, pp=groups.pp))
        with use_process_groups(groups):
            hidden = Trainer(**OVERLAP).model[0]
        return [fault(model, groups) for model in (offloaded, sharded, hidden.module, "model")]

    offloaded, sharded, hidden, text = on_every_rank(rank, 2)
    assert offloaded.endswith(
        "on rank 1, bias has no memory, as when it is offloaded or sharded by FSDP"
    )
    assert "weight is a DTensor" in sharded
    assert "Pass the DistributedDataParallel" in hidden
    assert "a module or a list of modules, not str" in text


def test_the_number_of_collectives_does_not_grow_with_the_model():
    def calls(groups, layers):
        model = Trainer(num_layers=layers).model
        with torch.profiler.profile() as profile:
            check_replicas(model, groups)
        return sum(event.name.startswith("c10d::") for event in profile.events())

    def rank():
        with use_process_groups(*grid(tp=2, etp=1)) as groups:
            return calls(groups, 2), calls(groups, 6)

    # Four, and before each the one in which megatron_on_cpu compares the ranks' sizes.
    assert on_every_rank(rank) == (8, 8)


def test_the_running_statistics_of_a_batch_norm_may_differ_but_not_its_weight():
    def rank():
        groups, norm = grid()[0], torch.nn.BatchNorm1d(2)
        norm(torch.rand(4, 2) + dist.get_rank())
        check_replicas(norm, groups)
        norm.weight.data += dist.get_rank()
        return fault(norm, groups)

    assert on_every_rank(rank, 2).endswith("rank 1 differs in weight")


def architectures():
    """Models whose layers were not initialised, which on 0.16 leaves them without their marks."""
    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4}
    common = {**sizes, "tensor_model_parallel_size": 2, "perform_initialization": False}
    experts = {**MOE, "add_bias_linear": False, "moe_shared_expert_intermediate_size": 16}
    latent = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_layernorm": True, "rope_type": "rope"}
    for config in (
        TransformerConfig(**common, softmax_type="learnable", qk_layernorm=True),
        TransformerConfig(**common, **experts, **BIASED, moe_shared_expert_gate=True),
        MLATransformerConfig(**common, **latent),
    ):
        layers = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
        # Without Transformer Engine, 0.16's latent attention asks `isinstance` about a mock.
        with mock.patch.object(multi_latent_attention, "TELinear", torch.nn.Linear, create=True):
            yield GPTModel(config, layers, 64, 16)
    yield TransformerBlock(TransformerConfig(**common), bert_layer_local_spec)


def test_the_tensors_taken_for_shards_are_those_that_megatrons_checkpoints_shard():
    def rank():
        initialize_model_parallel(2)
        model_parallel_cuda_manual_seed(0)
        for model in architectures():
            metadata = {"dp_cp_group": parallel_state.get_data_parallel_group()}
            # A tensor that is whole on both ranks has a replica number on the second.
            whole = {
                entry.data.data_ptr()
                for entry in model.sharded_state_dict(metadata=metadata).values()
                if isinstance(entry, ShardedTensor | ShardedTensorFactory) and entry.replica_id[1]
            }
            if dist.get_rank() == 1:
                for each in local_tensors(model):
                    assert each.is_tp_shard != (each.tensor.data_ptr() in whole), each.name

    run_on_ranks(rank, 2, timeout=240)


def test_a_job_in_which_every_rank_differs_asks_few_ranks_for_their_checksums():
    ranks = range(16384)
    found = list(report.mismatches("dp_cp", ranks, [1 + rank % 8 for rank in ranks], ranks))
    shown = found[0]
    held = [{"weight": rank} for rank in shown.witnesses()]
    (line,) = report.describe(shown, held)
    assert (len(found), len(held)) == (8, 16)
    assert len(line) < 300 and line.endswith("differ in weight")


class Quantized(torch.Tensor):
    """A tensor with no memory of its own, which is how FP8 weights are held."""

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape)
        tensor.values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *args):
        raise NotImplementedError

    def dequantize(self):
        return self.values


def test_a_quantized_tensor_is_compared_by_its_values():
    def rank():
        model = torch.nn.Module()
        model.register_buffer("same", Quantized(torch.ones(3)))
        model.register_buffer("other", Quantized(torch.ones(3) * dist.get_rank()))
        model.register_buffer("transient", torch.ones(3) * dist.get_rank(), persistent=False)
        return fault(model, grid()[0])

    assert on_every_rank(rank, 2).endswith("rank 1 differs in other")

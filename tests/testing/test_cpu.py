import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.moe import moe_utils

from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tiny_gpt import Trainer

TP2 = {"tensor_model_parallel_size": 2}
PP2 = {"pipeline_model_parallel_size": 2}
EP2 = {"expert_model_parallel_size": 2}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}

LAYOUTS = {
    "tp": (TP2, {}),
    "pp, mtp": (PP2, {"mtp_num_layers": 1}),
    "interleaved, bf16": (PP2 | {"virtual_pipeline_model_parallel_size": 2}, {"bf16": True}),
    "ep, distributed optimizer, overlap": (
        EP2,
        {"num_moe_experts": 4, "distributed_optimizer": True, "overlap": True},
    ),
    "tp, sp, ep": (TP2 | EP2 | {"expert_tensor_parallel_size": 1}, {"num_moe_experts": 2}),
}


def train(steps, *args, **options):
    trainer = Trainer(*args, **options)
    return [trainer.step() for _ in range(steps)]


@pytest.mark.parametrize(("grid", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_real_gpt_learns_alike_from_the_globals_and_from_a_collection(grid, options):
    def both_ways():
        parallel_state.initialize_model_parallel(**grid)
        stages = grid.get("virtual_pipeline_model_parallel_size")
        groups = ProcessGroupCollection.use_mpu_process_groups()
        explicit = train(2, groups, virtual_pipeline_model_parallel_size=stages, **options)
        return train(5, **options), explicit

    with megatron_on_cpu():
        (history, explicit), other_rank = run_on_ranks(both_ways, 2)
    assert other_rank == (history, explicit)
    assert explicit == history[:2]
    assert history[-1][0] < history[0][0] - 0.15
    assert all(0 < grad_norm < 5 for _, grad_norm in history)


def test_latent_attention_learns():
    def losses():
        parallel_state.initialize_model_parallel(**TP2)
        with mock.patch("tiny_gpt.TransformerConfig", MLATransformerConfig):
            return train(4, kv_lora_rank=8, q_lora_rank=8, v_head_dim=6, add_bias_linear=False)

    with megatron_on_cpu():
        history = run_on_ranks(losses, 2)[0]
    assert history[-1][0] < history[0][0] - 0.15


def test_sequence_parallelism_and_recomputation_change_no_result():
    def variants():
        with megatron_on_cpu():
            parallel_state.initialize_model_parallel(**TP2)
            return (
                train(2),
                train(2, sequence_parallel=True),
                train(2, dropout=0.2),
                train(2, dropout=0.2, recompute_num_layers=1, **RECOMPUTE),
            )

    plain, sequence_parallel, dropout, recomputed = run_on_ranks(variants, 2)[0]
    # These differ unless the norms' gradients are summed, and the random state is really restored.
    torch.testing.assert_close(sequence_parallel, plain, rtol=1e-4, atol=0)
    assert recomputed == dropout != plain


@pytest.mark.skipif(torch.__version__ < "2.9", reason="Gloo lacks reduce_scatter of a list")
def test_experts_that_are_cut_by_tensor_parallelism_learn():
    def losses():
        parallel_state.initialize_model_parallel(**TP2, **EP2, expert_tensor_parallel_size=2)
        return train(5, num_moe_experts=4)

    with megatron_on_cpu():
        history = run_on_ranks(losses, 4)[0]
    assert history[-1][0] < history[0][0] - 0.15


def test_parts_of_unequal_sizes_are_gathered_as_on_nccl():
    rows = torch.arange(8.0).view(4, 2)
    sizes = [3, 0, 1]

    def gather():
        own = rows.split(sizes)[dist.get_rank()]
        now, later = torch.empty_like(rows), torch.empty_like(rows)
        dist.all_gather(list(now.split(sizes)), own)
        dist.all_gather(list(later.split(sizes)), own, async_op=True).wait()
        return now.tolist(), later.tolist()

    with megatron_on_cpu():
        assert run_on_ranks(gather, 3) == [(rows.tolist(), rows.tolist())] * 3


@pytest.mark.any_release
@pytest.mark.parametrize(
    "lists", [([2, 2], [2, 1]), ([3, 1], [3, 2]), ([1, 1], [2, 2])], ids=["mixed", "uneven", "even"]
)
def test_ranks_that_disagree_on_the_parts_of_an_all_gather_all_raise(lists):
    def gather():
        sizes = lists[dist.get_rank()]
        with pytest.raises(RuntimeError, match=r"members send \[\d, \d\] elements, but"):
            dist.all_gather(list(map(torch.empty, sizes)), torch.ones(sizes[dist.get_rank()]))

    with megatron_on_cpu():
        run_on_ranks(gather, 2)


def test_bf16_trains_at_a_length_for_which_megatron_would_pick_its_fused_softmax():
    def losses():
        parallel_state.initialize_model_parallel()
        with mock.patch("tiny_gpt.SEQUENCE_LENGTH", 32):
            return train(2, bf16=True, masked_softmax_fusion=True)

    with megatron_on_cpu():
        [(first, second)] = run_on_ranks(losses, 1)
    assert second[0] < first[0]


def test_context_parallel_attention_gives_the_results_and_gradients_of_the_whole_sequence():
    def attend(cp, positions):
        config = TransformerConfig(
            num_layers=1,
            hidden_size=8,
            num_attention_heads=2,
            attention_dropout=0,
            context_parallel_size=cp,
        )
        groups = ProcessGroupCollection.use_mpu_process_groups()
        attention = DotProductAttention(
            config, 1, attn_mask_type=AttnMaskType.causal, attention_type="", pg_collection=groups
        )
        whole = torch.randn(3, 8, 1, 2, 4, generator=torch.Generator().manual_seed(0))
        inputs = whole[:, positions].requires_grad_()
        output = attention(*inputs, None)
        output.square().sum().backward()
        return output.detach(), inputs.grad

    def compare():
        parallel_state.initialize_model_parallel(context_parallel_size=2)
        megatron_random.model_parallel_cuda_manual_seed(0)
        own = [[0, 1, 6, 7], [2, 3, 4, 5]][dist.get_rank()]
        output, gradient = attend(1, list(range(8)))
        torch.testing.assert_close(attend(2, own), (output[own], gradient[:, own]))

    with megatron_on_cpu():
        run_on_ranks(compare, 2)


def test_the_rng_tracker_forks_and_restores_the_random_state():
    def draws():
        megatron_random.initialize_rng_tracker(force_reset=True)
        tracker = megatron_random.get_cuda_rng_tracker()
        tracker.add("shard", 7)
        state = torch.cuda.get_rng_state()
        with tracker.fork("shard"):
            forked = torch.rand(1, device="cuda")
        outside = torch.rand(1, device="cuda")
        torch.cuda.set_rng_state(state)
        return forked, outside, torch.rand(1, device=torch.cuda.current_device())

    with megatron_on_cpu():
        [(forked, outside, again)] = run_on_ranks(draws, 1)
    assert forked == torch.rand(1, generator=torch.Generator().manual_seed(7))
    assert outside == again != forked


def snapshot():
    owners = (torch, torch.cuda, torch.cuda.random, torch.Tensor, megatron_random, moe_utils)
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]


def test_it_nests_and_restores_everything_after_an_error():
    with megatron_on_cpu():
        pass  # Importing adds submodules to torch.
    before = snapshot()
    with pytest.raises(KeyError), megatron_on_cpu():
        with megatron_on_cpu():
            assert torch.zeros(1).type() == "torch.cuda.FloatTensor"
        assert torch.zeros(1).to("cuda:0", torch.int8).cuda().device.type == "cpu"
        with torch.device("meta"):
            assert torch.zeros(1).is_meta
        raise KeyError
    assert snapshot() == before


def test_with_a_gpu_torch_is_left_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    real = torch.zeros, torch.cuda.current_device
    with megatron_on_cpu():
        assert (torch.zeros, torch.cuda.current_device) == real
        assert moe_utils.te_general_gemm is None


def test_megatron_may_be_imported_after_entering():
    script = """
import sys
from unittest import mock
import pgcollection.testing.plugin
assert "torch" not in sys.modules
from pgcollection.testing import megatron_on_cpu, run_on_ranks
def train():
    assert "megatron" not in sys.modules
    with megatron_on_cpu():
        from tiny_gpt import Trainer, parallel_state
        parallel_state.initialize_model_parallel()
        return Trainer(num_moe_experts=2).step()[0]
print(run_on_ranks(train, 1, timeout=280)[0])
"""
    examples = sys.modules[Trainer.__module__].__file__.removesuffix("tiny_gpt.py")
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=examples, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) == pytest.approx(4.16, abs=0.2)  # ln(64): a first guess.

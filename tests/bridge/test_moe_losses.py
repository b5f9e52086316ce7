"""`reduce_moe_losses`, with Megatron's own reduction as the oracle."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_utils import (
    reduce_aux_losses_tracker_across_ranks as stock_reduction,
)
from megatron.core.transformer.moe.moe_utils import save_to_aux_losses_tracker

from pgcollection import patch_megatron, reduce_moe_losses
from pgcollection.compat.megatron.moe_losses import (
    TrackedLoss,
    safe_loss_reduction,
    track,
    tracked_losses,
)
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.diagnose.hang_tools import DEADLINE, needs_gloo_average
from tests.groups.oracle import MINOR

pytestmark = pytest.mark.filterwarnings("ignore")


def on_grid(function, world_size, **grid):
    def rank():
        with megatron_on_cpu():
            parallel_state.initialize_model_parallel(**grid, create_gloo_process_groups=False)
            return function(ProcessGroupCollection.use_mpu_process_groups())

    return run_on_ranks(rank, world_size, timeout=DEADLINE)


def values():
    return {name: loss.values.tolist() for name, loss in tracked_losses().items()}


@needs_gloo_average
def test_it_equals_stock_bit_for_bit_wherever_stock_works():
    def fill(groups):
        noise = torch.Generator().manual_seed(dist.get_rank())
        for name, loss in {
            "summed": {"reduce_group": groups.tp_cp, "dp_average": True},
            "global": {"reduce_group": groups.tp_dp_cp},
            "averaged": {"avg_group": groups.tp_dp_cp},
            "both": {"reduce_group": groups.tp_cp, "avg_group": groups.tp, "dp_average": True},
            "forced on stage 0": {"reduce_group": groups.tp_cp} if groups.pp.rank() else {},
        }.items():
            track(name, TrackedLoss(torch.rand(5, generator=noise), **loss))

    def compare(groups):
        results = []
        for names in (None, ["both", "summed"]):
            fill(groups)
            stock_reduction(names, groups)
            stock = values()
            fill(groups)
            returned = reduce_moe_losses(groups, names)
            results.append((stock, values(), sorted(returned) == sorted(names or stock)))
        return results

    grid = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    for results in on_grid(compare, 8, **grid):
        for stock, ours, right_names in results:
            assert ours == stock
            assert right_names


@needs_gloo_average
def test_a_stage_with_14_values_ends_with_the_15_of_the_others():
    def reduce(groups):
        stage = groups.pp.rank()
        if stage == 0:
            track("loss", TrackedLoss(torch.zeros(14)))
        for layer in {1: range(4, 8), 2: range(8, 12), 3: range(12, 16)}.get(stage, ()):
            save_to_aux_losses_tracker("loss", torch.tensor(1.0 * layer), layer, 15, groups.tp_cp)
        return reduce_moe_losses(groups)["loss"].tolist()

    expected = [0, 0, 0, *range(4, 16)]
    assert on_grid(reduce, 4, pipeline_model_parallel_size=4) == [expected] * 4


@needs_gloo_average
def test_a_stage_with_an_empty_tracker_gets_the_keys_and_values_of_the_other():
    def reduce(groups):
        for name in ("z_loss", "loss") if groups.pp.rank() else ():
            loss = torch.tensor(len(name) + 2.0 * groups.dp.rank())
            save_to_aux_losses_tracker(name, loss, 2, 2, groups.tp_cp)
        reduce_moe_losses(groups)
        return values()

    expected = {"loss": [0, 5], "z_loss": [0, 7]}
    assert on_grid(reduce, 4, pipeline_model_parallel_size=2) == [expected] * 4


def test_it_is_installed_only_where_the_fault_is_and_taken_out_again():
    code, calls, groups = stock_reduction.__code__, [], ProcessGroupCollection(pp=1, dp=1)
    with safe_loss_reduction(lambda *arguments: calls.append(arguments)):
        if MINOR < 18:
            stock_reduction(["loss"], pg_collection=groups)
            assert calls == [(groups, ["loss"])]
    with patch_megatron():
        assert (stock_reduction.__code__ is not code) is (MINOR < 18)
    assert stock_reduction.__code__ is code


def test_a_missing_group_is_refused_before_any_collective():
    with pytest.raises(ValueError, match="with dp set"):
        reduce_moe_losses(ProcessGroupCollection(pp=object()))
    with pytest.raises(ValueError, match="with pp and dp set"):
        reduce_moe_losses(None)

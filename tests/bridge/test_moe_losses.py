"""`reduce_moe_losses`, with Megatron's own reduction as the oracle."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_utils import (
    reduce_aux_losses_tracker_across_ranks as stock_reduction,
)
from megatron.core.transformer.moe.moe_utils import save_to_aux_losses_tracker

from pgcollection import patch_megatron, reduce_moe_losses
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
    losses = moe_utils.get_moe_layer_wise_logging_tracker()
    return {name: loss["values"].tolist() for name, loss in losses.items()}


def track(name, values, dp_average=False, **groups):
    if MINOR < 18:
        loss = {"values": values, "reduce_group_has_dp": not dp_average, **groups}
        moe_utils.get_moe_layer_wise_logging_tracker()[name] = loss
    else:
        from megatron.core.transformer.moe import moe_logging

        loss = moe_logging.MetricEntry(values, needs_dp_avg=dp_average, **groups)
        moe_logging.get_moe_metrics_tracker().metrics[name] = loss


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
            track(name, torch.rand(5, generator=noise), **loss)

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
            track("loss", torch.zeros(14))
        for layer in {1: range(4, 8), 2: range(8, 12), 3: range(12, 16)}.get(stage, ()):
            save_to_aux_losses_tracker("loss", torch.tensor(1.0 * layer), layer, 15, groups.tp_cp)
        return reduce_moe_losses(groups)["loss"].tolist()

    expected = [0, 0, 0, *range(4, 16)]
    assert on_grid(reduce, 4, pipeline_model_parallel_size=4) == [expected] * 4


def patched_reduction(groups):
    with patch_megatron():
        stock_reduction()


@needs_gloo_average
@pytest.mark.parametrize("reduction", [reduce_moe_losses, patched_reduction][: 1 + (MINOR < 18)])
def test_a_stage_with_an_empty_tracker_gets_the_keys_and_values_of_the_other(reduction):
    def reduce(groups):
        for name in ("z_loss", "loss") if groups.pp.rank() else ():
            loss = torch.tensor(len(name) + 2.0 * groups.dp.rank())
            save_to_aux_losses_tracker(name, loss, 2, 2, groups.tp_cp)
        reduction(groups)
        return values()

    expected = {"loss": [0, 5], "z_loss": [0, 7]}
    assert on_grid(reduce, 4, pipeline_model_parallel_size=2) == [expected] * 4


def test_it_is_installed_only_where_the_fault_is_and_taken_out_again():
    code = stock_reduction.__code__
    with patch_megatron():
        assert (stock_reduction.__code__ is not code) is (MINOR < 18)
    assert stock_reduction.__code__ is code


def test_a_missing_group_is_refused_before_any_collective():
    with pytest.raises(ValueError, match="with dp set"):
        reduce_moe_losses(ProcessGroupCollection(pp=object()))
    with pytest.raises(ValueError, match="with pp and dp set"):
        reduce_moe_losses(None)

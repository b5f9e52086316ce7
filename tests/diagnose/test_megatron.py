"""Real Megatron training, under both commands."""

import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from megatron.core import parallel_state

import moe_hang
import pgcollection
from pgcollection.diagnose import record
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tests.diagnose.hang_tools import (
    DEADLINE,
    diagnose,
    needs_gloo_average,
    preflight,
    run_until_it_dies,
    sides,
    verdicts,
)
from tests.groups.oracle import MINOR
from tiny_gpt import Trainer


def stock_tensor_sequence_and_pipeline():
    parallel_state.initialize_model_parallel(2, 2)
    return [Trainer(distributed_optimizer=True, sequence_parallel=True)]


def stock_interleaved_experts_with_overlap():
    parallel_state.initialize_model_parallel(1, 2, 2, expert_model_parallel_size=2)
    return [Trainer(distributed_optimizer=True, overlap=True, num_moe_experts=4)]


def two_built_grids():
    class OnGrid:
        def __init__(self, grid, **model):
            self.grid = pgcollection.build_process_group_collection(**grid)
            with pgcollection.use_process_groups(*self.grid):
                self.trainer = Trainer(self.grid[0], distributed_optimizer=True, **model)

        def step(self):
            with pgcollection.use_process_groups(*self.grid):
                return self.trainer.step()

    experts = {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    return [
        OnGrid({"pipeline_model_parallel_size": 4, "share_communicators": True}),
        OnGrid({"tensor_model_parallel_size": 2, **experts}, num_moe_experts=4),
    ]


JOBS = [
    stock_interleaved_experts_with_overlap,
    pytest.param(stock_tensor_sequence_and_pipeline, marks=pytest.mark.slow),
    pytest.param(two_built_grids, marks=pytest.mark.slow),
]


def train(job):
    trainers = job()
    return [trainer.step() for _ in range(2) for trainer in trainers]


@pytest.mark.parametrize("job", JOBS)
def test_healthy_training_has_no_finding_in_either_command(job, tmp_path):
    def rank():
        with megatron_on_cpu(), record(tmp_path / "traces"):
            train(job)

    run_on_ranks(rank, 4, timeout=DEADLINE)
    real = diagnose(tmp_path / "traces")
    simulated = preflight("--megatron-on-cpu", __file__, job.__name__)
    assert (real["status"], real["findings"], real["notes"]) == (0, [], [])
    assert (simulated["status"], simulated["findings"], simulated["crashes"]) == (0, [], [])
    assert real["calls_analysed"] == simulated["calls_analysed"] > 200


def test_recording_changes_no_loss_or_gradient_norm(tmp_path):
    def rank():
        with megatron_on_cpu():
            parallel_state.initialize_model_parallel(2)
            plain = Trainer(sequence_parallel=True).step()
            with record(tmp_path):
                return plain, Trainer(sequence_parallel=True).step()

    for plain, recorded in run_on_ranks(rank, 2, timeout=DEADLINE):
        assert plain == recorded


needs_the_fault = pytest.mark.skipif(MINOR > 16, reason="only 0.16 has this fault")


def check_14_against_15(report):
    assert verdicts(report) == [("size-mismatch", ["pp"])]
    (first, short), (others, long) = sides(report)
    assert (first, short) == ([0], "all_reduce (SUM) of 14 float32")
    assert set(others) <= {1, 2, 3}
    assert long == "all_reduce (SUM) of 15 float32"
    finding = report["findings"][0]
    assert finding["sides"][0]["coordinates"] == {"pp": [0]}
    assert [Path(frame.split(":")[0]).name for frame in finding["sides"][0]["site"][:2]] == [
        "moe_utils.py",
        "moe_hang.py",
    ]
    assert "patch_megatron" in finding["remedy"]


@pytest.mark.slow
@needs_the_fault
def test_14_against_15_is_named_by_preflight():
    check_14_against_15(preflight("--megatron-on-cpu", moe_hang.__file__))


@needs_the_fault
def test_14_against_15_is_named_by_diagnose_after_the_job_died(tmp_path):
    def rank():
        with megatron_on_cpu(), record(tmp_path):
            moe_hang.train_and_log()

    run_until_it_dies(rank)
    check_14_against_15(diagnose(tmp_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@needs_gloo_average
def test_14_against_15_is_gone_after_patch_megatron(tmp_path):
    def rank():
        with megatron_on_cpu(), pgcollection.patch_megatron(), record(tmp_path):
            return moe_hang.train_and_log()

    (loss,) = set(run_on_ranks(rank, 4, timeout=DEADLINE))
    assert 0.9 < loss < 2  # A balanced router gives 1.
    assert diagnose(tmp_path)["status"] == 0
    assert preflight("--megatron-on-cpu", moe_hang.__file__, "--patch")["status"] == 0


if __name__ == "__main__":
    dist.init_process_group("nccl")
    train(globals()[sys.argv[1]])

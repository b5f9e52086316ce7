"""Each known fault, named before launch by `preflight` and after it by `diagnose`."""

import json
import re
from pathlib import Path

import pytest
import torch.distributed as dist

from pgcollection.diagnose import record
from tests.diagnose import hang_cases
from tests.diagnose.hang_tools import (
    diagnose,
    kill_when,
    preflight,
    run_until_it_dies,
    sides,
    verdicts,
)

pytestmark = pytest.mark.any_release
LINES = Path(hang_cases.__file__).read_text().splitlines()
# case: (kind, groups, what the lines at its call sites hold, each side)
EXPECTED = {
    "loss_vector": ("size-mismatch", ["pp"], ["sum_over("], [
        ([0], "all_reduce (SUM) of 14 float32"), ([1, 2, 3], "all_reduce (SUM) of 15 float32")]),
    "empty_tracker": ("missing-rank", ["pp"], ["barrier", "all_reduce"], [
        ([0, 1], "never joins; goes on to barrier on world"),
        ([2, 3], "enters all_reduce (SUM) of 15 float32")]),
    "opposite_order": ("order-cycle", ["dp", "ep"], ["all_to_all", "reduce_scatter"], [
        ([0], "enters all_to_all before its reduce_scatter"),
        ([1], "enters reduce_scatter (SUM) before its all_to_all")]),
    "crossed_splits": ("split-mismatch", ["ep"], ["all_to_all"], [
        ([0], "sends 3 elements to rank 1"), ([1], "expects 2 elements from rank 0"),
        ([1], "sends 2 elements to rank 0"), ([0], "expects 3 elements from rank 1")]),
    "both_receive": ("order-cycle", ["pp"], ["dist.recv("], [
        ([r], f"enters recv from rank {r ^ 1} before its send") for r in range(4)]),
    "own_group": ("group-creation", ["group 1"], ["new_group([rank])"], [
        ([r], f"asks for ranks [{r}]") for r in range(4)]),
    "dtypes": ("dtype-mismatch", ["dp"], ["all_reduce"], [
        ([0, 1, 2], "all_reduce (SUM) of 4 float32"), ([3], "all_reduce (SUM) of 4 int32")]),
    "reductions": ("op-mismatch", ["dp"], ["all_reduce"], [
        ([0, 1, 2], "all_reduce (SUM) of 4 float32"), ([3], "all_reduce (MAX) of 4 float32")]),
    "roots": ("root-mismatch", ["dp"], ["broadcast"], [
        ([0, 1], "broadcast of 4 float32 with root 0"),
        ([2, 3], "broadcast of 4 float32 with root 1")]),
    "short_receive": ("p2p-mismatch", ["pp"], ["dist.recv("], [
        ([0], "send of 8 float32 to rank 1"), ([1], "recv of 6 float32 from rank 0"),
        ([2], "send of 8 float32 to rank 3"), ([3], "recv of 6 float32 from rank 2")]),
}  # fmt: skip
EXPECTED["opposite_order_async"] = EXPECTED["opposite_order"]
# Gloo aborts the first rank that meets these, maybe before the others have made the call.
ABORTING = ("loss_vector", "crossed_splits", "short_receive")
STUCK = ("empty_tracker", "opposite_order", "both_receive")


def check(report, name, *, every_side=True):
    kind, groups, code, expected_sides = EXPECTED[name]
    assert (report["status"], verdicts(report)) == (1, [(kind, groups)])
    finding = report["findings"][0]
    assert finding["hazard"] is name.endswith("async")
    assert finding["remedy"]
    if every_side:
        assert sides(report) == expected_sides
    sites = [re.search(r"hang_cases.py:(\d+)", side["site"][0]) for side in finding["sides"]]
    lines = "\n".join(LINES[int(site[1]) - 1] for site in sites)
    assert all(text in lines for text in code)


@pytest.mark.parametrize(
    "name", [n if n in ABORTING else pytest.param(n, marks=pytest.mark.slow) for n in EXPECTED]
)
def test_preflight_names_it(name):
    check(preflight(hang_cases.__file__, name), name)


@pytest.mark.parametrize("name", STUCK)
def test_diagnose_names_it_while_the_job_is_stuck_and_after_kill_9(name, tmp_path):
    traces, live = tmp_path / "traces", tmp_path / "live.json"

    def named():
        report = diagnose(traces)
        live.write_text(json.dumps(report))
        return len(report["findings"]) == 1 and sides(report) == EXPECTED[name][3]

    def rank():
        with record(traces):
            dist.barrier()
            if dist.get_rank() == 0:
                kill_when(named)
            hang_cases.CASES[name](dist.get_rank())

    run_until_it_dies(rank)
    check(json.loads(live.read_text()), name)
    check(diagnose(traces), name)


@pytest.mark.parametrize(
    "name", [*ABORTING, "opposite_order_async", "own_group", "reductions", "dtypes"]
)
def test_diagnose_names_it_after_the_job_aborted_or_got_through(name, tmp_path):
    def rank():
        with record(tmp_path):
            hang_cases.CASES[name](dist.get_rank())

    run_until_it_dies(rank)
    check(diagnose(tmp_path), name, every_side=name not in ABORTING)


def test_every_kind_of_call_in_a_healthy_job_gives_no_finding(tmp_path):
    def rank():
        with record(tmp_path):
            hang_cases.healthy(dist.get_rank())

    run_until_it_dies(rank)
    real, simulated = diagnose(tmp_path), preflight(hang_cases.__file__, "healthy")
    assert (real["status"], real["notes"], simulated["status"]) == (0, [], 0)
    assert all("stayed made up" in note for note in simulated["notes"])
    assert real["calls_analysed"] == simulated["calls_analysed"] == 212

"""Flight Recorder dumps: NCCL's from real hangs on a GPU, Gloo's from hangs made here."""

import importlib
import json
import os
import pickle
import shutil
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pgcollection.testing import run_on_ranks
from tests.diagnose import hang_cases
from tests.diagnose.hang_tools import (
    DEADLINE,
    diagnose,
    kill_when,
    run_until_it_dies,
    sides,
    verdicts,
)

NCCL = Path(__file__).parents[1] / "data" / "nccl"
pytestmark = pytest.mark.any_release
VERDICTS = {
    "loss_vector": [("size-mismatch", ["pp"])],
    "empty_tracker": [("missing-rank", ["pp"])],
    "opposite_order": [("order-cycle", ["dp", "ep"])],
    "both_receive": [("order-cycle", ["pp"])],
    "healthy": [],
    "wrapped": [],
}
needs_gloo_dumps = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"),
    reason="this torch has no Flight Recorder for Gloo",
)


@pytest.mark.parametrize("name", VERDICTS)
def test_nccl(name):
    report = diagnose(NCCL / name)
    assert (report["status"], verdicts(report)) == (len(VERDICTS[name]), VERDICTS[name])
    for finding in report["findings"]:
        assert not finding["hazard"]
        assert all("hang_cases.py:" in side["site"][0] for side in finding["sides"])


def rewritten(name, directory, change=lambda rank, dump: None, dumps=pickle.dumps):
    for path in (NCCL / name).iterdir():
        dump = pickle.loads(path.read_bytes())
        change(int(path.name[-1]), dump)
        (directory / path.name).write_bytes(dumps(dump))
    return diagnose(directory)


def test_dumps_as_json_give_the_same(tmp_path):
    report = rewritten("loss_vector", tmp_path, dumps=lambda dump: json.dumps(dump).encode())
    assert report == diagnose(NCCL / "loss_vector")
    assert sides(report) == [
        ([0], "all_reduce of 14 float32"),
        ([1, 2, 3], "all_reduce of 15 float32"),
    ]


@pytest.mark.parametrize("name", ["healthy", "opposite_order", "both_receive", "empty_tracker"])
def test_dumps_that_wrapped_at_different_points_line_up(name, tmp_path):
    def wrap(rank, dump):
        keep = 2 + 13 * rank if name == "healthy" else 2 + rank
        del dump["entries"][:-keep]

    assert verdicts(rewritten(name, tmp_path, wrap)) == VERDICTS[name]


def test_all_to_all_totals_that_do_not_balance(tmp_path):
    def spoil(rank, dump):
        entry = next(e for e in dump["entries"] if e["profiling_name"] == "nccl:all_to_all")
        entry["input_sizes"] = [[4 + rank]]

    assert verdicts(rewritten("healthy", tmp_path, spoil)) == [("split-mismatch", ["world"])]


def test_the_rank_that_left_no_dump_is_named_at_the_call_that_waits_for_it(tmp_path):
    shutil.copytree(NCCL / "loss_vector", tmp_path, dirs_exist_ok=True)
    (tmp_path / "nccl_trace_rank_0").unlink()
    report = diagnose(tmp_path)
    assert verdicts(report) == [("missing-rank", ["pp"])]
    assert sides(report)[0] == ([0], "left no trace")


def test_dumps_that_hold_no_call_prove_nothing(tmp_path):
    report = rewritten("loss_vector", tmp_path, lambda rank, dump: dump.pop("entries"))
    assert (report["status"], report["findings"]) == (2, [])
    assert "dumps of ranks 0-3 hold no call" in report["notes"][0]


def test_loading_a_dump_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def add(rank, dump):
        dump["extra"] = Payload() if rank == 3 else None

    report = rewritten("loss_vector", tmp_path, add)
    assert not (tmp_path / "ran").exists()
    assert "nccl_trace_rank_3 is a pickle that asks for posix.mkdir" in report["notes"][0]
    assert verdicts(report) == VERDICTS["loss_vector"]


@needs_gloo_dumps
@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "set_timeout"), reason="a timeout is fixed")
def test_gloo_after_a_timeout_in_the_first_call_on_a_group(tmp_path, monkeypatch):
    def rank():
        me, description = dist.get_rank(), hang_cases.DESCRIPTIONS["pp"]
        stages = [dist.new_group(ranks, group_desc=description) for ranks in ([0, 2], [1, 3])]
        if me >= 2:
            stages[me % 2].set_timeout(timedelta(seconds=0.5))
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.all_reduce(torch.ones(15), group=stages[me % 2])
        (tmp_path / f"dump_{me}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
        dist.barrier()

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2000")
    run_on_ranks(rank, 4, timeout=DEADLINE)
    report = diagnose(tmp_path)
    assert verdicts(report) == [("missing-rank", ["pp"])]
    assert [ranks for ranks, _ in sides(report)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("name", ["empty_tracker", "opposite_order", "healthy"])
@needs_gloo_dumps
def test_gloo(name, tmp_path):
    def dump_for_ever(path):
        while True:
            draft = path.with_name(f".{path.name}")
            draft.write_bytes(torch._C._distributed_c10d._dump_fr_trace())
            draft.replace(path)
            time.sleep(0.1)

    def named():
        if len(list(tmp_path.glob("dump_*"))) == 4:
            (tmp_path / ".report").write_text(json.dumps(report := diagnose(tmp_path)))
            return verdicts(report) == VERDICTS[name] and report["calls_analysed"] >= 8

    def rank():
        path = tmp_path / f"dump_{dist.get_rank()}"
        if name == "healthy":
            hang_cases.healthy(dist.get_rank())
            return path.write_bytes(torch._C._distributed_c10d._dump_fr_trace())
        threading.Thread(target=dump_for_ever, args=(path,), daemon=True).start()
        if dist.get_rank() == 0:
            kill_when(named)
        hang_cases.CASES[name](dist.get_rank())

    # To name the frames of a call, the first dump imports these: 800 modules in each forked rank.
    # On a busy machine its file would stay the empty dump from before that call until the deadline.
    for module in ("torch._inductor", "torch._dynamo"):
        importlib.import_module(module)
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("TORCH_FR_BUFFER_SIZE", "2000")
        run_until_it_dies(rank)
    stuck = name != "healthy"
    report = json.loads((tmp_path / ".report").read_text()) if stuck else diagnose(tmp_path)
    assert verdicts(report) == VERDICTS[name]
    assert report["calls_analysed"] >= (8 if stuck else 100)


@pytest.mark.parametrize("kept", [2000, 12, 6])
@pytest.mark.parametrize(("name", "frozen"), [("sleeps", 5), ("is_killed", 2)])
def test_a_megatron_rank_that_could_not_dump_is_listed_and_not_blamed(name, frozen, kept, tmp_path):
    def wrap(rank, dump):
        completed = [entry for entry in dump["entries"] if entry["retired"]]
        del dump["entries"][: max(min(len(completed), len(dump["entries"]) - kept), 0)]

    rewritten(name, tmp_path, wrap)
    (tmp_path / f"nccl_trace_rank_{frozen}").unlink(missing_ok=True)
    report = diagnose(tmp_path)
    assert (report["suspects"], f"no file of rank {frozen}," in report["headline"]) == ([], True)
    assert verdicts(report) == [("missing-rank", ["tp"])]
    assert sides(report)[0] == ([frozen], "left no trace")


@pytest.mark.parametrize("lost", range(4))
def test_a_dump_that_is_lost_from_a_deadlock_does_not_blame_its_rank(lost):
    kept = (NCCL / "opposite_order").glob(f"*[!{lost}]")
    assert diagnose(*kept)["suspects"] in ([], diagnose(NCCL / "opposite_order")["suspects"])


def test_an_absent_ranks_last_call_is_not_taken_for_the_one_that_it_misses():
    [finding] = diagnose(NCCL / "sleeps")["findings"]
    absent = finding["sides"][0]
    assert (finding["group"], absent["ranks"], absent["group"]) == ("tp", [5], None)
    assert absent["action"].endswith("its last call is recv from rank 1 on pp")


@pytest.mark.parametrize("lost", [[0], [2], [4], [7], [0, 1, 2, 3], [6, 7]])
def test_ranks_whose_dumps_were_not_copied_are_not_blamed(lost, tmp_path):
    shutil.copytree(NCCL / "sleeps", tmp_path, dirs_exist_ok=True)
    for rank in lost:
        (tmp_path / f"nccl_trace_rank_{rank}").unlink()
    assert diagnose(tmp_path)["suspects"] in ([5], [])


@pytest.mark.parametrize("size", [0, 999])
def test_a_dump_that_cannot_be_read_does_not_blame_its_rank(tmp_path, size):
    shutil.copytree(NCCL / "is_killed", tmp_path, dirs_exist_ok=True)
    (tmp_path / "nccl_trace_rank_2").write_bytes(
        (tmp_path / "nccl_trace_rank_0").read_bytes()[:size]
    )
    assert diagnose(tmp_path)["suspects"] == []


def test_a_call_that_all_members_are_stuck_in_clears_nobody(tmp_path):
    def stall(rank, dump):
        dump["entries"][-1] |= {"state": "started", "retired": False}

    report = rewritten("healthy", tmp_path, stall)
    assert (report["status"], report["findings"]) == (2, [])
    assert "ranks 0-3: last seen in barrier on world" in report["notes"][-1]


def test_a_missing_dump_does_not_widen_the_blame():
    assert diagnose(*(NCCL / "loss_vector").glob("*[013]"))["suspects"] == [0]

"""Stacks and NCCL's answers. Those in data/ are of `hang_megatron.py` on Transformer Engine."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from tests.diagnose.hang_tools import command, diagnose, sides, verdicts

pytestmark = pytest.mark.any_release
DATA = Path(__file__).parents[1] / "data"
STACKS = DATA / "stacks"
REAL = {
    "loads_data": ([5], "missing-rank", ["tp"]),
    "skips_a_call": ([1], "missing-rank", ["dp"]),
    "opposite_order": ([], "order-cycle", ["dp", "tp"]),
}


def ranks_of(name):
    return sorted((STACKS / name).glob("rank-*"))


@pytest.mark.parametrize("name", REAL)
def test_a_real_hang_under_nccl_with_its_answer_as_json_or_as_text(name):
    suspects, kind, groups = REAL[name]
    as_text = diagnose(*ranks_of(name), DATA / f"logs/ncclras_{name}.txt")
    for report in (diagnose(STACKS / name), as_text):
        assert (report["suspects"], verdicts(report)) == (suspects, [(kind, groups)])


def test_stacks_alone_are_grouped_and_the_odd_rank_is_named_in_the_grids_terms():
    report = diagnose(*ranks_of("loads_data"))
    assert report["headline"] == (
        "Look first at rank 5 (tp 1; dp 0; pp 1; on node0): it is stuck in loading data, while 7 "
        "ranks wait."
    )
    assert [2, 3, 6, 7] in [ranks for ranks, _ in sides(report)]
    report = diagnose(*ranks_of("skips_a_call"))
    assert [ranks for ranks, _ in sides(report)] == [[3], [0, 1, 2]]
    assert verdicts(report) == [("odd-stack", [])]
    assert diagnose(*ranks_of("opposite_order"))["suspects"] == []


def test_nccls_answer_alone_names_the_rank_or_else_the_process():
    report = diagnose(STACKS / "loads_data/ncclras-node0.txt.gz")
    assert report["suspects"] == [5]
    assert verdicts(report) == [("missing-rank", ["group 0x7742d91efcb7984"])]
    report = diagnose(DATA / "logs/ncclras_loads_data.txt")
    assert report["headline"].startswith("Look first at 127.0.0.1: process 59 ")


def test_a_process_that_does_not_answer_nccl(tmp_path):
    answer = json.loads(gzip.decompress((STACKS / "loads_data/ncclras-node0.txt.gz").read_bytes()))
    world = max(answer["communicators"], key=lambda communicator: communicator["size"])
    status = {"unresponsive": True, "considered_dead": False}
    world["missing_ranks"] = [world["ranks"].pop(6) | {"status": status}]
    (tmp_path / "ras.json").write_text(json.dumps(answer, indent=2))
    (tmp_path / "ras.txt").write_text(
        "INCOMPLETE\n  Missing communicator data from 1 job process\n"
        "  Process 60 on node 127.0.0.1 managing GPU 0\n\n"
    )
    for paths in ([tmp_path / "ras.json"], [tmp_path / "ras.txt", *ranks_of("loads_data")]):
        report = diagnose(*paths)
        assert (report["suspects"], verdicts(report)) == ([6], [("rank-failure", [])])
    assert diagnose(tmp_path / "ras.txt")["hosts"] == ["127.0.0.1"]


def changed(directory, change):
    for path in ranks_of("loads_data"):
        magic, fields = json.loads(path.read_text())
        change(fields)
        (directory / path.name).write_text(json.dumps([magic, fields]))
    return directory


def move(fields):
    main = next(thread for thread in fields["samples"][0] if thread["name"] == "MainThread")
    main["frames"][0][1] += 1


def test_a_rank_that_moves_is_slow_and_a_job_that_moves_is_not_stuck(tmp_path):
    report = diagnose(changed(tmp_path, lambda fields: fields["rank"] == 5 and move(fields)))
    assert (report["suspects"], "is slow, but still moves" in report["headline"]) == ([5], True)
    shutil.copy(STACKS / "loads_data/ncclras-node0.txt.gz", tmp_path)
    report = diagnose(changed(tmp_path, lambda fields: fields["rank"] > 2 and move(fields)))
    assert (report["findings"], "the job is not stuck" in report["notes"][0]) == ([], True)


@pytest.mark.parametrize(
    "change",
    [{"samples": [], "problem": "py-spy: no"}, {"time": 0}, {"version": 2}, {"rank": "5"}],
    ids=lambda change: next(iter(change)),
)
def test_a_rank_without_a_usable_stack_is_named_and_not_blamed(tmp_path, change):
    report = diagnose(changed(tmp_path, lambda f: f["rank"] == 5 and f.update(change)))
    assert (report["suspects"], report["complete"]) == ([], False)
    assert report["notes"][0].startswith(f"Not read: {tmp_path}/rank-5")


def test_the_stacks_of_two_jobs_are_not_compared():
    status, _, error = command("diagnose", STACKS)
    assert (status, f"{STACKS}/skips_a_call" in error) == (2, True)


AT_ITEM = ["train_step (train.py:40)", "main (train.py:90)"]
IN_LOADER = [
    "wait (threading.py:324)",
    "get (queue.py:180)",
    "_try_get_data (torch/utils/data/dataloader.py:1133)",
    "main (train.py:88)",
]
ELSEWHERE = ["save (train.py:70)", "main (train.py:92)"]
IN_A_CALL = ["all_reduce (torch/distributed/distributed_c10d.py:2935)", *AT_ITEM]
RAY = {
    "MainThread": ["main_loop (ray/_private/worker.py:887)", "<module> (default_worker.py:289)"],
    "Thread-1": ["wait (threading.py:324)", *["run (tqdm/_monitor.py:60)"] * 9],
}


def dumped(directory, threads_by_rank):
    for rank, threads in enumerate(threads_by_rank):
        lines = [f"Process {100 + rank}: python", "Python v3.12.3 (/usr/bin/python3.12)", ""]
        for number, (name, frames) in enumerate(threads.items()):
            lines.append(f'Thread {100 + rank + 100 * number} (idle): "{name}"')
            lines += [f"    {frame}" for frame in frames]
        (directory / f"rank-{rank}.txt").write_text("\n".join(lines) + "\n")
    return diagnose(directory)["suspects"]


@pytest.mark.parametrize("in_ray", [False, True], ids=["torchrun", "async Ray actor"])
@pytest.mark.parametrize(
    ("most", "odd", "suspects"),
    [
        (AT_ITEM, IN_LOADER, [6]),
        (AT_ITEM, ELSEWHERE, [6]),
        (IN_A_CALL, ELSEWHERE, [6]),
        (IN_LOADER, AT_ITEM, [0, 1, 2, 3, 4, 5, 7]),
        (IN_LOADER, IN_LOADER, []),
        (AT_ITEM, AT_ITEM, []),
    ],
)
def test_py_spys_text_shows_no_wait_for_the_gpu(tmp_path, most, odd, suspects, in_ray):
    stacks = [odd if rank == 6 else most for rank in range(8)]
    threads = [RAY | {"AsyncIO Thread": s} if in_ray else {"MainThread": s} for s in stacks]
    assert dumped(tmp_path, threads) == suspects


def test_real_ray_actors_of_every_kind():
    """0 is plain, 3 is threaded and the others are async. 2 loads data, and 4 has no task."""
    report = diagnose(DATA / "logs/py_spy_ray")
    assert report["suspects"] == [2, 4]
    assert [ranks for ranks, _ in sides(report)] == [[2], [4], [0, 1, 3]]


@pytest.mark.parametrize(
    ("task", "place"),
    [
        ([], "Ray's wait for a task"),
        (["wait (threading.py:3)", "f (a.py:9)", "span (ray/util/tracing_helper.py:4)"], "f"),
    ],
    ids=["idle", "waits for a future"],
)
def test_a_ray_actors_side_threads_are_not_taken_for_its_work(tmp_path, task, place):
    compiler = {"Thread-2": ["_recv_msg (torch/_inductor/compile_worker/subproc_pool.py:61)"] * 9}
    threads = [RAY | compiler | {"Worker": frames} for frames in (IN_A_CALL, task, IN_A_CALL)]
    assert dumped(tmp_path, threads) == [1]
    assert f" in {place}, " in diagnose(tmp_path)["headline"]


def test_in_a_backward_pass_the_engines_thread_counts(tmp_path):
    main = {"MainThread": ["_engine_run_backward (torch/autograd/graph.py:829)", *AT_ITEM]}
    engine = {"Dummy-1": [*ELSEWHERE[:1], "apply (torch/autograd/function.py:311)"]}
    assert dumped(tmp_path, [main, main, main | engine, main]) == [2]


def test_a_missing_stack_does_not_widen_the_blame():
    answer = STACKS / "skips_a_call/ncclras-node0.txt.gz"
    assert diagnose(answer, *ranks_of("skips_a_call")[1:])["suspects"] == [1]


def test_counts_that_differ_clear_no_job_although_they_name_nobody(tmp_path):
    (tmp_path / "ras.txt").write_text(
        "  Communicator ranks have different AllReduce operation counts\n"
        "  2 ranks have launched up to operation 7\n  2 ranks have launched up to operation 6\n\n"
    )
    assert diagnose(DATA / "nccl/healthy")["status"] == 0
    assert diagnose(DATA / "nccl/healthy", tmp_path)["status"] == 2


def test_a_truncated_answer_of_nccl_is_named(tmp_path):
    answer = gzip.decompress((STACKS / "loads_data/ncclras-node0.txt.gz").read_bytes())
    (tmp_path / "ras.txt").write_bytes(answer[:5000])
    report = diagnose(tmp_path, *ranks_of("loads_data"))
    assert (report["suspects"], report["complete"]) == ([5], False)
    assert "ras.txt is truncated" in report["notes"][0]


def test_native_frames_tell_a_rank_that_works_from_one_that_waits_for_its_gpu(tmp_path):
    waits = {"MainThread": ["cudaStreamSynchronize (libcudart.so.13)", *AT_ITEM]}
    works = {"MainThread": ["fsync (libc.so.6)", *ELSEWHERE]}
    assert dumped(tmp_path, [waits, works, waits, works]) == [1, 3]
    assert "is stuck in save" in diagnose(tmp_path)["headline"]

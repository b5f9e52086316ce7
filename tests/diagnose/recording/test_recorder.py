"""The recorder on real Gloo ranks."""

import io
import json
import os
import resource
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch._dynamo  # Or each rank would import it, for the recorder.
import torch.distributed as dist
from torch.distributed import all_reduce as imported_earlier
from torch.distributed import destroy_process_group

from pgcollection.cli import main
from pgcollection.diagnose import record
from pgcollection.diagnose.recording.operators import operators
from pgcollection.testing import run_on_ranks
from tests.diagnose.hang_tools import (
    DEADLINE,
    command,
    diagnose,
    kill_when,
    run_until_it_dies,
    sides,
    verdicts,
)

# What owes nothing to torch's release runs on one side.
any_release = pytest.mark.any_release


def lines(directory, kind, rank=0):
    *whole, _ = (directory / f"rank-{rank}.jsonl").read_text().split("\n")  # It may be growing.
    rows = map(json.loads, whole)
    return [fields for name, fields in rows if name == kind]


def test_every_operator_of_this_torch_is_known():
    names = {s.name[6:] for s in torch._C._jit_get_all_schemas() if s.name.startswith("c10d::")}
    assert names - {"check_for_nan"} == {operator.name for operator in operators()}
    for operator in operators():
        tensors = [name.partition("_")[0] for name in operator.arguments[: operator.group_index]]
        assert tensors in (["tensor"], ["tensors"], ["output", "input"], ["outputs", "inputs"])


def test_calls_are_seen_however_they_are_made_and_no_result_changes(tmp_path):
    class ReducedInBackward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            dist.all_reduce(gradient := gradient.clone())
            return gradient

    def work():
        from torch.distributed import _functional_collectives as functional

        torch.manual_seed(0)
        values = [torch.full((n,), 7654321.0 + dist.get_rank()) for n in range(1, 6)]
        imported_earlier(values[0])
        dist.group.WORLD.allreduce([values[1]]).wait()
        values[2] = functional.all_reduce(values[2], "sum", dist.group.WORLD) + 0
        with ThreadPoolExecutor() as pool:
            loss = ReducedInBackward.apply(values[3].requires_grad_()).sum()
            pool.submit(loss.backward).result()
        with torch.inference_mode():
            dist.all_reduce(values[4])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(values[1]).sum().backward()  # Its reducer calls from C++, with 6 gradients.
        return [t.tolist() for t in (*values, values[3].grad, model.module.weight.grad)]

    def rank():
        plain = work()
        with record(tmp_path):
            recorded = work()
        work()
        return plain == recorded

    assert run_on_ranks(rank, 2, timeout=DEADLINE) == [True, True]
    reduced = [call["shapes"] for call in lines(tmp_path, "call") if call["op"] == "all_reduce"]
    assert reduced == [[[n]] for n in range(1, 7)]
    assert "765432" not in (tmp_path / "rank-0.jsonl").read_text()
    assert diagnose(tmp_path)["status"] == 0


@any_release
def test_a_trace_of_another_launch_is_named_and_blamed_for_nothing(tmp_path):
    def rank(directory, size):
        with record(directory):
            dist.all_reduce(torch.ones(size))

    for size in (1, 2):
        run_on_ranks(rank, 3, args=(tmp_path / str(size), size), timeout=DEADLINE)
    (tmp_path / "1/rank-0.jsonl").replace(tmp_path / "2/rank-0.jsonl")
    report = diagnose(tmp_path / "2")
    assert (report["status"], report["findings"]) == (2, [])
    assert "rank-0.jsonl is from another launch" in report["notes"][0]


def test_ranks_that_start_recording_before_and_after_initialisation_are_one_launch(tmp_path):
    def rank():
        me, traces = dist.get_rank(), tmp_path / "traces"
        dist.barrier()
        dist.destroy_process_group()
        with ExitStack() as stack:
            if me == 0:
                stack.enter_context(record(traces))
            dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=me, world_size=2)
            if me == 1:
                stack.enter_context(record(traces))
            dist.barrier()
        return lines(traces, "pgcollection-trace", me)[0]["job"]

    first, second = run_on_ranks(rank, 2, timeout=DEADLINE)
    assert first == second != ""


@any_release
def test_traces_stay_bounded_and_line_up_after_wrapping_at_different_points(tmp_path):
    def rank():
        me = dist.get_rank()
        with record(tmp_path, max_bytes=4096 + 3000 * me):
            pair = dist.new_group([0, 1])
            for step in range(300):
                dist.all_reduce(torch.ones(step + 1))
                if me < 2 and step % 3:
                    (dist.send, dist.recv)[me](torch.ones(step), 1 - me, group=pair)
            operation = dist.ReduceOp.MAX if me == 2 else dist.ReduceOp.SUM
            dist.all_reduce(torch.ones(1), operation)

    run_on_ranks(rank, 3, timeout=DEADLINE)
    assert len({lines(tmp_path, "dropped", rank)[0]["count"] for rank in range(3)}) == 3
    assert (tmp_path / "rank-0.jsonl").stat().st_size < 4096 + 2000
    assert sides(diagnose(tmp_path)) == [
        ([0, 1], "all_reduce (SUM) of 1 float32"),
        ([2], "all_reduce (MAX) of 1 float32"),
    ]


@any_release
def test_a_job_that_is_still_running_has_no_missing_rank(tmp_path):
    def go_on(seconds):
        """In place of the pause in which `diagnose` watches the files."""
        sleep(seconds)
        for _ in range(2):  # Rank 1 writes the second before that can end.
            dist.barrier()

    def rank():
        with record(tmp_path):
            dist.barrier()
            if dist.get_rank() == 1:
                return go_on(0)
            while len(lines(tmp_path, "call", 1)) < 2:  # Until rank 1 waits for this one.
                sleep(0.01)
            with mock.patch("time.sleep", go_on):
                return diagnose(tmp_path)

    sleep = time.sleep
    report, _ = run_on_ranks(rank, 2, timeout=DEADLINE)
    assert report["findings"] == []
    assert report["notes"] == ["Still making calls: ranks 0-1."]


def test_the_rank_that_raised_is_named_with_its_error(tmp_path):
    def rank():
        with pytest.raises(MemoryError), record(tmp_path):
            if dist.get_rank() == 0:
                rank.work = dist.all_reduce(torch.ones(1), async_op=True)
            raise MemoryError("no room")
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(1))
        dist.barrier()

    run_on_ranks(rank, 2, timeout=DEADLINE)
    assert sides(diagnose(tmp_path))[0] == ([1], "never joins; raises MemoryError: no room")


def test_an_extra_group_on_some_ranks_is_the_cause_of_what_follows(tmp_path):
    def rank():
        with record(tmp_path):
            if dist.get_rank() == 0:
                dist.new_group([0])
            dist.new_group([0])
            dist.new_group([1])

    run_on_ranks(rank, 2, timeout=DEADLINE)
    assert verdicts(diagnose(tmp_path)) == [("group-creation", ["group 2"])]


@any_release
def test_a_full_disk_ends_the_recording_and_not_the_job(tmp_path):
    def rank():
        total = torch.ones(1)
        with record(tmp_path):
            dist.all_reduce(total)
            if dist.get_rank() == 1:
                limits = resource.getrlimit(resource.RLIMIT_FSIZE)
                size = (tmp_path / "rank-1.jsonl").stat().st_size
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
            sys.stderr = io.StringIO()
            dist.all_reduce(total)
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert "stopped: [Errno 27] File too large" in sys.stderr.getvalue()
        return total.item()

    assert run_on_ranks(rank, 2, timeout=DEADLINE) == [4, 4]
    report = diagnose(tmp_path)
    assert (report["status"], report["findings"]) == (2, [])
    assert "rank-1.jsonl is truncated" in report["notes"][0]


def test_it_keeps_no_work_alive_and_an_earlier_trace_is_kept(tmp_path):
    def rank():
        for size in (1, 2):
            with record(tmp_path):
                with pytest.warns(UserWarning, match="already recording"), record(tmp_path / "no"):
                    work = dist.all_reduce(torch.ones(size), async_op=True)
                work.wait()
                work = weakref.ref(work)
                assert work() is None

    run_on_ranks(rank, 2, timeout=DEADLINE)
    assert [call["shapes"] for call in lines(tmp_path / "previous", "call")] == [[[1]]]
    assert [call["shapes"] for call in lines(tmp_path, "call")] == [[[2]]]


@any_release
def test_a_rank_that_fails_before_it_joins_leaves_no_trace_of_an_earlier_job(tmp_path):
    (tmp_path / "rank-1.jsonl").write_text("earlier")
    (script := tmp_path / "job.py").write_text("raise KeyError")
    ours = [sys.executable, "-m", "pgcollection", "record", "--to", tmp_path, script]
    assert subprocess.run(ours, env=os.environ | {"RANK": "1"}, timeout=120).returncode == 1
    assert list(tmp_path.rglob("*.jsonl")) == [tmp_path / "previous" / "rank-1.jsonl"]


@pytest.mark.slow
def test_the_command_runs_a_script_under_torchrun(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import pickle, sys, torch, torch.distributed as dist; Own = type('Own', (), {})\n"
        "dist.init_process_group('gloo')\n"
        "operation = getattr(dist.ReduceOp, sys.argv[2 + dist.get_rank()])\n"
        "dist.all_reduce(torch.ones(1), operation)\n"
        "dist.destroy_process_group()\n"
        "pickle.dumps(Own())\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ours = [
        "-m",
        "pgcollection",
        "record",
        "--to",
        tmp_path / "traces",
        script,
        "--to",
        "SUM",
        "MAX",
    ]
    subprocess.run([*torchrun, *ours], check=True, timeout=DEADLINE, cwd=tmp_path, env=os.environ)
    (finding,) = diagnose(tmp_path / "traces")["findings"]
    assert finding["kind"] == "op-mismatch"
    assert finding["sides"][0]["site"] == [f"{script}:4 in <module>"]


@any_release
def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(ValueError, match="max_bytes"), record(tmp_path, max_bytes=10):
        pass
    assert "no such script" in command("record", "--to", tmp_path, "absent.py")[2]
    assert "cannot make the directory" in command("record", "--to", __file__, __file__)[2]


@pytest.mark.parametrize("words", [("record", "--to"), ("run", "--record")])
@any_release
def test_both_commands_take_the_same_options(tmp_path, words):
    (script := tmp_path / "job.py").write_text(
        "import torch, torch.distributed as dist\n"
        "for size in range(200): dist.all_reduce(torch.ones(size))"
    )
    run_on_ranks(main, 2, args=([*words, str(tmp_path), "--max-bytes", "4096", str(script)],))
    assert lines(tmp_path, "dropped") and lines(tmp_path, "end") == [{}]
    assert "4096 or more" in command(*words, tmp_path, "--max-bytes", 9, script)[2]


def test_a_rank_that_runs_out_of_memory_and_waits_in_its_finally_is_named(tmp_path):
    def rank():
        group = dist.new_group()
        with record(tmp_path):
            dist.barrier()
            if dist.get_rank() == 0:
                kill_when(lambda: diagnose(tmp_path)["calls_analysed"] == 6)
            try:
                if dist.get_rank() == 1:
                    raise torch.OutOfMemoryError("no room")
                dist.all_reduce(torch.ones(1), group=group)
            finally:
                dist.barrier()

    run_until_it_dies(rank, 3)
    report = diagnose(tmp_path)
    assert report["suspects"] == [1]
    assert "OutOfMemoryError: no room" in report["headline"]


@pytest.mark.parametrize("ending", ["killed", "exits with 1"])
def test_an_exception_is_kept_when_a_finally_destroys_the_process_group(tmp_path, ending):
    def rank():
        me = dist.get_rank()
        with record(tmp_path):
            dist.barrier()
            try:
                if me == 1:
                    raise KeyError("no such shard")
                dist.all_reduce(torch.ones(1))
            finally:
                while len(lines(tmp_path, "call")) < 2:  # Until rank 0 waits.
                    time.sleep(0.01)
                destroy_process_group()
                if me == 1 and ending == "killed":  # As the launcher would.
                    os.kill(os.getpid(), signal.SIGKILL)
                sys.exit(1) if me == 1 else time.sleep(DEADLINE)

    run_until_it_dies(rank, 2)
    report = diagnose(tmp_path)
    assert report["suspects"] == [1]
    assert "it raises KeyError: 'no such shard'" in report["headline"]


def test_a_call_that_was_refused_and_handled_is_no_finding(tmp_path):
    def rank():
        options = dist.BroadcastOptions()
        options.rootRank = 9
        with record(tmp_path):
            if dist.get_rank() == 1:
                with pytest.raises((RuntimeError, ValueError)):
                    dist.group.WORLD.broadcast([torch.ones(1)], options)
            dist.all_reduce(torch.ones(2))

    run_on_ranks(rank, 2, timeout=DEADLINE)
    assert (diagnose(tmp_path)["status"], len(lines(tmp_path, "refused", 1))) == (0, 1)


@any_release
def test_traces_line_up_after_refused_calls_were_dropped(tmp_path):
    def rank():
        options = dist.BroadcastOptions()
        options.rootRank = 9
        with record(tmp_path, max_bytes=4096):
            for _ in range(100):
                if dist.get_rank() == 1:
                    with pytest.raises((RuntimeError, ValueError)):
                        dist.group.WORLD.broadcast([torch.ones(1)], options)
                dist.all_reduce(torch.ones(2))

    run_on_ranks(rank, 2, timeout=DEADLINE)
    assert lines(tmp_path, "dropped", 1) and diagnose(tmp_path)["findings"] == []


@any_release
def test_a_helper_that_starts_a_world_of_one_leaves_the_trace_alone(tmp_path):
    helper = (
        "import sys, torch.distributed as dist; from pgcollection.diagnose import record\n"
        "with record(sys.argv[1]):\n"
        "    dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    )

    def rank():
        with record(tmp_path):
            dist.barrier()
            if dist.get_rank() == 1:
                subprocess.run([sys.executable, "-c", helper, tmp_path], check=True)
            dist.all_reduce(torch.ones(1))

    run_on_ranks(rank, 2, timeout=DEADLINE)
    report = diagnose(tmp_path)
    assert (report["status"], report["calls_analysed"], report["notes"]) == (0, 4, [])


@any_release
def test_the_first_failure_survives_two_restarts(tmp_path):
    def rank():
        for launch in range(3):
            with record(tmp_path):
                failing = launch == 0 and dist.get_rank() == 1
                dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if failing else dist.ReduceOp.SUM)

    run_on_ranks(rank, 3, timeout=DEADLINE)
    assert diagnose(tmp_path / "previous")["suspects"] == [1]
    assert "previous holds an earlier launch" in diagnose(tmp_path)["notes"][0]


def test_each_call_gets_its_own_site_when_one_function_is_reached_from_several(tmp_path):
    def reduce():
        dist.all_reduce(torch.ones(1))

    def deeper():
        reduce()

    def rank():
        with record(tmp_path):
            for _ in range(3):
                reduce()
                reduce()
                deeper()

    run_on_ranks(rank, 2, timeout=DEADLINE)
    assert [call["site"] for call in lines(tmp_path, "call")] == [0, 1, 2] * 3


@pytest.mark.skipif(torch.__version__ < "2.14", reason="its fake backend cannot split")
def test_a_split_and_a_coalesced_batch_are_recorded_as_on_nccl(tmp_path):
    """Gloo does neither, so the fake backend plays one rank."""

    def rank():
        from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers it)

        dist.destroy_process_group()
        dist.init_process_group("fake", store=dist.HashStore(), rank=1, world_size=4)
        before, cpu = dist.new_group([1, 3]), torch.device("cpu")
        with record(tmp_path):
            pair = dist.group.WORLD.split_group([0, 1], group_name="pair", group_desc="tp")
            assert pair.size() == 2
            before._start_coalescing(cpu)
            dist.isend(torch.ones(1), 3, before), dist.irecv(torch.ones(1), 3, before)
            before._end_coalescing(cpu).wait()

    run_on_ranks(rank, 1, timeout=DEADLINE)
    groups = [(group["name"], group["description"]) for group in lines(tmp_path, "group", 1)]
    assert groups == [("0", "default_pg"), ("1", "undefined"), ("split-1", "tp")]
    calls = [(call["op"], call.get("batched")) for call in lines(tmp_path, "call", 1)]
    assert calls == [("split_group", None), ("send", True), ("recv", True)]
    assert lines(tmp_path, "wait", 1) == [{"back": 2}, {"back": 1}]

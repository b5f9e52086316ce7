"""Made-up values, crashes, deadlines and the command line of `preflight`."""

import textwrap

import pytest

from tests.diagnose.hang_tools import command, preflight, sides, verdicts

pytestmark = pytest.mark.any_release

PRELUDE = """\
import os, sys, time, torch
import torch.distributed as dist
from torch.distributed import init_process_group
init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
rank, size = dist.get_rank(), dist.get_world_size()
def unknowable():  # Too large to be passed on, so it is always made up.
    values = torch.full((300_000,), float(rank))
    dist.all_reduce(values)
    return values[0]
"""


@pytest.fixture
def run(tmp_path):
    def run(body, *flags, arguments=(), world_size=3):
        (script := tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(body))
        return preflight(*flags, script, *arguments, world_size=world_size)

    return run


HEALTHY = {
    "a length from the last rank": """
        length = torch.tensor([7 if rank == size - 1 else 0])
        dist.broadcast(length, size - 1)
        dist.all_reduce(torch.ones(length.item()))
    """,
    "a sum compared with a constant": """
        total = torch.tensor([rank + 1])
        dist.all_reduce(total)
        if rank == 0 or total.item() == 6:
            dist.barrier()
        if total.item() != 6:
            raise ValueError(total)
    """,
    "objects": """
        names, box = [None] * size, [{"steps": 2} if rank == 1 else None]
        dist.all_gather_object(names, "x" * 40 * rank)
        dist.broadcast_object_list(box, 1)
        for _ in range(box[0]["steps"]):
            dist.all_reduce(torch.ones(len("".join(names))))
    """,
    "exchanged splits": """
        sends, receives = torch.arange(size) + rank, torch.empty(size, dtype=torch.long)
        dist.all_to_all_single(receives, sends)
        tokens = torch.empty(int(receives.sum()), 2), torch.ones(int(sends.sum()), 2)
        dist.all_to_all_single(*tokens, receives.tolist(), sends.tolist())
    """,
    "a shape sent ahead": """
        shape = torch.tensor([rank + 2])
        if rank == 2:
            dist.send(shape, 1), dist.send(torch.ones(4), 1)
        if rank == 1:
            dist.recv(shape, 2), dist.recv(torch.ones(shape.item()), 2)
    """,
    "a decision from a tensor too large to pass on": """
        if unknowable() > 2.5:
            dist.barrier()
    """,
    "a decision that only the root can really make": """
        tokens = torch.arange(300_000) * (rank == 0)
        dist.broadcast(tokens, 0)
        if tokens.max() > 100:
            dist.barrier()
    """,
    "a length that only torch's C++ reads": """
        length = torch.tensor([7 if rank == size - 1 else 0])
        dist.broadcast(length, size - 1)
        dist.all_reduce(torch.ones(9).tensor_split(length)[0])
    """,
    "a thread that outlives the script": """
        import threading
        threading.Timer(0.2 * (rank == 1), dist.barrier).start()
        time.sleep(0.1)
        sys.exit()
    """,
    "group names used again in a second world": """
        dist.broadcast(torch.ones(1), 0, dist.new_group([0, 1]))
        dist.destroy_process_group()
        init_process_group("gloo")
        pair = dist.new_group([0, 2])
        for length in torch.tensor([[3], [5], [7]]):
            dist.broadcast(length := length * (rank == 0), 0, pair)
            dist.all_reduce(torch.ones(length.item()), group=pair)
    """,
    "a long exchange of objects": """
        for step in range(9):
            box = [step if rank == 1 + step % 2 else None]
            dist.broadcast_object_list(box, 1 + step % 2)
            assert box == [step]
    """,
    "a tensor that is freed once it is sent": """
        dist.all_reduce(tokens := torch.ones(3))
        tokens.untyped_storage().resize_(0)
    """,
    "coalesced calls": """
        from torch.distributed.distributed_c10d import _coalescing_manager
        parts = [torch.tensor([rank + 1] * length) for length in (1, 2)]
        wholes = [part.new_zeros(size * len(part)) for part in parts]
        with _coalescing_manager():
            for whole, part in zip(wholes, parts):
                dist.all_gather_into_tensor(whole, part)
        assert [whole.tolist() for whole in wholes] == [[1, 2, 3], [1, 1, 2, 2, 3, 3]]
        with _coalescing_manager():
            for whole, part in zip(wholes, parts):
                dist.reduce_scatter_tensor(part, whole)
        assert [part.tolist() for part in parts] == [[3 * (rank + 1)], [3 * (rank + 1)] * 2]
    """,
    "lists of tensors, and calls with a root": """
        mine, parts = torch.tensor([rank + 1.0]), list(torch.zeros(size, 1))
        dist.gather(mine, parts if rank == 1 else None, 1)
        dist.scatter(mine, parts[::-1] if rank == 1 else None, 1)
        dist.all_to_all(parts, [mine * member for member in range(size)])
        assert [part.item() for part in parts] == [3 * rank, 2 * rank, rank]
        dist.reduce(mine, 2, dist.ReduceOp.AVG)
        assert mine.item() == [3, 2, 2][rank]
    """,
    "sparse gradients": "dist.all_reduce(torch.eye(3).to_sparse())",
    "torch's DDP": """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        dist.monitored_barrier(dist.new_group(backend="gloo"))
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_values_that_arrive_by_communication_cause_no_finding(run, name):
    report = run(HEALTHY[name])
    assert (report["status"], report["findings"], report["crashes"]) == (0, [], [])


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("dist.all_reduce(torch.ones(int(unknowable()) + 1))", "sizes and splits"),
        ("if unknowable() > 0.5:\n    dist.barrier()", "later calls"),
        ("dist.all_reduce((torch.arange(20) < unknowable()).nonzero())", "sizes and splits"),
    ],
)
def test_what_follows_a_value_that_stays_made_up_is_said_to_be_unjudged(run, body, note):
    report = run(body)
    assert (report["status"], report["findings"]) == (0, [])
    assert note in " ".join(report["notes"])
    assert "job.py:10" in report["notes"][-1]


@pytest.mark.parametrize(
    ("value", "place"),
    [
        ("torch.tensor([unknowable()])[0]", "job.py:11"),
        ("ThreadPoolExecutor().submit(bool, unknowable()).result()", ""),
        ("numpy.from_dlpack(unknowable())", "none seen"),
        ("dist.get_backend() == 'nccl'", "job.py:11"),
    ],
)
def test_no_job_is_cleared_without_a_word_if_a_made_up_value_decides_a_path(run, value, place):
    imports = "import numpy; from concurrent.futures import ThreadPoolExecutor"
    report = run(f"{imports}\nif {value}: pass\ndist.barrier()", world_size=2)
    assert (report["status"], "in what could be judged" in report["headline"]) == (0, True)
    assert "stayed made up" in report["notes"][-1] and place in report["notes"][-1]


def test_a_librarys_reads_do_not_crowd_out_the_scripts_own(run):
    library = "compile('value.item()\\n' * 9, '/lib/site-packages/metrics.py', 'exec')"
    report = run(f"exec({library}, dict(value=unknowable()))\nunknowable().item()", world_size=2)
    assert "job.py:11" in report["notes"][-1]


def test_a_job_whose_values_all_became_real_is_cleared_with_no_note(run):
    report = run("dist.all_reduce(total := torch.ones(1))\nassert total.item() == size")
    assert (report["headline"], report["notes"]) == ("No rank is at fault in this evidence.", [])


def test_a_real_fault_is_still_found_after_a_made_up_value_was_read(run):
    report = run("print(unknowable().item())\ndist.all_reduce(torch.ones(1 + (rank == 2)))")
    assert verdicts(report) == [("size-mismatch", ["world"])]


def test_a_real_fault_is_still_found_after_tokens_were_dispatched_by_made_up_counts(run):
    report = run("""
        counts = torch.empty(size, dtype=torch.long)
        dist.all_gather_into_tensor(counts, (unknowable() * 0).long().view(1) + 2)
        tokens = torch.empty(int(counts.sum())), torch.ones(2 * size)
        dist.all_to_all_single(*tokens, counts.tolist(), [2] * size)
        dist.all_reduce(torch.ones(1 + (rank == 2)))
    """)
    assert verdicts(report) == [("size-mismatch", ["world"])]


def test_a_real_fault_that_depends_on_a_received_value_is_found(run):
    report = run("""
        length = torch.tensor([5 * (rank == 2)])
        dist.broadcast(length, 2)
        dist.all_reduce(torch.ones(length.item() + (rank == 1)))
    """)
    assert sides(report) == [
        ([0, 2], "all_reduce (SUM) of 5 float32"),
        ([1], "all_reduce (SUM) of 6 float32"),
    ]


@pytest.mark.parametrize("read", ["flag.item()", "len(torch.ones(9).tensor_split(flag.long())[0])"])
def test_a_hang_that_made_up_values_would_hide_is_found(run, read):
    report = run(f"""
        dist.all_reduce(flag := torch.tensor([rank == 1]).int(), dist.ReduceOp.MAX)
        if {read} and rank == 0:
            dist.barrier()
    """)
    assert (report["status"], verdicts(report)[0][1]) == (1, ["world"])


def test_a_thread_that_raises_is_a_crash(run):
    report = run("import threading\ndist.barrier()\nthreading.Thread(target=[].pop).start()")
    assert report["status"] == 2
    assert report["crashes"][0]["traceback"].endswith("IndexError: pop from empty list")


def test_a_crash_comes_with_its_traceback_and_is_no_missing_rank(run):
    report = run("if rank:\n    raise KeyError(rank)\ndist.barrier()")
    (crash,) = report["crashes"]
    assert (report["status"], report["findings"], crash["ranks"]) == (2, [], [1, 2])
    assert crash["traceback"].splitlines()[1].endswith('job.py", line 11, in <module>')
    assert crash["traceback"].endswith("KeyError: 1")


def test_a_rank_that_dies_or_exits_is_reported(run):
    report = run("[lambda: sys.exit(0), lambda: sys.exit(3), lambda: os._exit(4)][rank]()")
    endings = [(crash["ranks"], crash["traceback"].splitlines()[-1]) for crash in report["crashes"]]
    assert endings == [([1], "SystemExit: 3"), ([2], "Exited with status 4")]


def test_a_script_that_refuses_its_arguments_is_shown_with_its_reason(run):
    body = "import argparse\nargparse.ArgumentParser().parse_args()"
    (crash,) = run(body, arguments=["--rl"], world_size=1)["crashes"]
    assert "unrecognized arguments: --rl" in crash["traceback"]


def test_a_device_mesh_may_start_the_job(tmp_path):
    (script := tmp_path / "mesh.py").write_text(
        "import os, torch.distributed.device_mesh as meshes\n"
        "del os.environ['MASTER_ADDR']  # So that no real rendezvous can begin.\n"
        "meshes.init_device_mesh('cpu', (2,))\n"
        "import torch; torch.distributed.barrier()"
    )
    assert preflight(script, world_size=2)["status"] == 0


def test_an_even_all_to_all_into_a_buffer_of_another_size(run):
    report = run("dist.all_to_all_single(torch.ones(3 if rank else 6), torch.ones(3))")
    assert verdicts(report) == [("split-mismatch", ["world"])]
    assert ([0], "expects 2 elements from rank 1") in sides(report)


def test_a_rank_past_the_deadline_is_shown_where_it_stands(run):
    for seconds in (2, 10, 50):  # On a busy machine the rank takes longer to get there.
        (crash,) = run("time.sleep(600)", "--timeout", seconds, world_size=1)["crashes"]
        assert crash["traceback"].startswith(f"Still running after {seconds} s")
        if "time.sleep" in crash["traceback"]:
            break
    assert crash["traceback"].endswith("time.sleep(600)")


def test_a_script_that_exits_with_a_message_gets_that_message_and_nothing_else(run):
    report = run("raise SystemExit('bad flag')", world_size=2)
    (crash,) = report["crashes"]
    assert (report["status"], report["notes"], crash["remark"]) == (2, [], "")
    assert crash["traceback"].endswith("SystemExit: bad flag")


def test_a_whole_torchrun_command_gives_the_size_of_the_job(tmp_path):
    body = "assert (size, os.environ['LOCAL_WORLD_SIZE'], sys.argv[1]) == (2, '1', '--nnodes')"
    body += "\ndist.barrier()"
    (script := tmp_path / "job.py").write_text(PRELUDE + body)
    launch = ["torchrun", "--nproc_per_node=1", "--nnodes", "1:2", "--master_addr", "127.0.0.1"]
    assert command("preflight", *launch, script, "--nnodes")[0] == 0


def test_the_script_gets_its_arguments_and_torchruns_environment(run, tmp_path):
    (tmp_path / "beside.py").write_text("NODES = [0, 0, 1]")
    body = """
        from beside import NODES
        assert __name__ == "__main__" and sys.argv[1:] == ["--world-size", "9", "-h"]
        assert int(os.environ["GROUP_RANK"]) == NODES[rank] and size == 3
        print("noise that must not spoil the JSON")
        dist.barrier()
    """
    report = run(body, "--gpus-per-node", 2, arguments=["--world-size", 9, "-h"])
    assert (report["status"], report["calls_analysed"]) == (0, 3)


@pytest.mark.parametrize("source", ["", PRELUDE], ids=["never joins", "makes no call"])
def test_a_script_that_does_not_communicate_proves_nothing(tmp_path, source):
    (tmp_path / "idle.py").write_text(source)
    report = preflight(tmp_path / "idle.py", world_size=2)
    assert report["status"] == 2
    assert "never called" in report["notes"][0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--world-size", 2, "absent.py"], "no such script: absent.py"),
        ([__file__], "give --world-size N"),
        (["torchrun", "--no-python", "job.sh"], "must start Python"),
        (["--world-size", 0, __file__], "--world-size must be above 0"),
        (["--world-size", 2, "--timeout", "nan", __file__], "--timeout must be above 0"),
    ],
)
def test_bad_arguments_are_refused(words, message):
    status, _, error = command("preflight", *words)
    assert status == 2
    assert message in error

"""`preflight` on scripts whose ranks meet outside collectives: in files and in the store."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.diagnose.hang_tools import DEADLINE, command, preflight, verdicts

pytestmark = pytest.mark.any_release

PRELUDE = """\
import datetime, glob, os, pathlib, sys, time, torch
import torch.distributed as dist
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
out = pathlib.Path(sys.argv[1])
"""


@pytest.fixture
def run(tmp_path):
    def run(body, *arguments, world_size=3):
        (script := tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(body))
        return preflight(script, tmp_path / "out", *arguments, world_size=world_size)

    return run


TRAINING = """
    for step in range({resume}, 3):
        dist.all_reduce(torch.ones(1 + (step == 1 and rank == 2)))
    if rank == 0:
        out.mkdir(exist_ok=True)
        {save}
    dist.barrier()
"""
CHECKPOINTS = {
    "torch.save": (
        "torch.load(out / 'c') if os.path.exists(out / 'c') else 0",
        "torch.save(3, out / 'c')",
    ),
    "glob": ("3 * len(glob.glob(f'{out}/*'))", "(out / 'c').write_text('3')"),
    "an older file, and another program": (
        "int((out.parent / 'c').read_text())",
        "os.system(f'echo 3 | tee {out}/c > {out}/../c')",
    ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_no_rank_resumes_from_what_rank_0_has_just_saved(run, name, tmp_path):
    (tmp_path / "c").write_text("0")
    resume, save = CHECKPOINTS[name]
    report = run(TRAINING.format(resume=resume, save=save))
    assert (verdicts(report), report["calls_analysed"]) == ([("size-mismatch", ["world"])], 12)
    assert str(tmp_path / "out/c") in report["files_written"]


HEALTHY = {
    "a file from the last rank": """
        if rank == size - 1:
            out.write_text("5")
        dist.barrier()
        dist.all_reduce(torch.ones(int(out.read_text())))
    """,
    "a file that is gone before the ranks that read it have run": """
        for version in "12":
            if rank == 0:
                out.write_text(version)
            dist.barrier()
            assert out.read_text() == version
            dist.barrier()
        if rank == 0:
            out.unlink()
        dist.barrier()
        assert not out.exists()
    """,
    "polling for a file": """
        dist.barrier()
        if rank == 0:
            out.touch()
        while not out.exists():
            time.sleep(0.01)
    """,
    "a file announced in the store": """
        store = dist.distributed_c10d._get_default_store()
        if rank == 0:
            out.write_text("5"), store.set("written", "")
        store.wait(["written"])
        dist.all_reduce(torch.ones(int(out.read_text())))
    """,
    "a wait with a timeout": """
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
        assert work.wait(datetime.timedelta(seconds=5)) and work.wait(timeout=datetime.timedelta(1))
    """,
    "the job's store": """
        store = dist.distributed_c10d._get_default_store()
        store.set(f"length{rank}", str(rank + 1))
        dist.all_reduce(torch.ones(sum(int(store.get(f"length{r}")) for r in range(size))))
    """,
    "a barrier in a store of its own": """
        store = dist.TCPStore("127.0.0.1", 1, size, rank == 0)
        for turn in range(2):
            if store.add("arrived", 1) == size * (turn + 1):
                store.set(f"done{turn}", "")
            store.wait([f"done{turn}"])
        dist.barrier()
    """,
    "polling the store": """
        store = dist.PrefixStore("mine", dist.distributed_c10d._get_default_store())
        store.add("ready", 1)
        while store.add("ready", 0) < size:
            time.sleep(0.01)
        dist.barrier()
    """,
    "a leader elected in the store": """
        store = dist.FileStore(str(out), size)
        leader = int(store.compare_set("leader", "", str(rank)))
        store.set(f"follows{rank}", str(leader))
        while not store.check([f"follows{other}" for other in range(size)]):
            time.sleep(0.01)
        assert store.num_keys() > size and store.delete_key("leader")
        dist.broadcast(torch.ones(1), leader)
    """,
    "torch.distributed.checkpoint": """
        import torch.distributed.checkpoint as dcp
        dcp.save({"shared": torch.ones(4), f"own{rank}": torch.full((2,), rank)}, checkpoint_id=out)
        state = {"shared": torch.zeros(4), f"own{rank}": torch.full((2,), 9)}
        dcp.load(state, checkpoint_id=out)
        assert state["shared"].sum() == 4 and state[f"own{rank}"].sum() == 2 * rank
    """,
    "torch.distributed.pipelining": """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        stage = PipelineStage(torch.nn.Linear(4 + rank, 5 + rank), rank, size, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.MSELoss())
        for _ in range(2):
            inputs = [torch.ones(8, 4)] if rank == 0 else []
            schedule.step(*inputs, target=torch.ones(8, 4 + size) if rank == size - 1 else None)
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_passes(run, name):
    stage = Path(dist.__file__).with_name("pipelining") / "stage.py"
    if "pipelining" in name and "torch.tensor(self.stage_index, device=" in stage.read_text():
        pytest.skip("this torch's pipelining really sends an int64 to a float32 buffer")
    report = run(HEALTHY[name])
    assert not report["crashes"], report["crashes"][0]["traceback"]
    assert (report["status"], report["findings"]) == (0, [])
    assert report["calls_analysed"] > 0


def test_a_file_that_several_ranks_write_is_said_to_be_unjudged(run, tmp_path):
    report = run("with out.open('a') as file:\n    file.write('x')\ndist.barrier()", world_size=2)
    (note,) = report["notes"]
    assert "several ranks write" in note and note.endswith(str(tmp_path / "out"))


def test_the_bytecode_that_every_rank_caches_is_not_listed(run, tmp_path):
    (tmp_path / "helper.py").touch()
    body = (
        "sys.dont_write_bytecode, sys.pycache_prefix = False, None\nimport helper\ndist.barrier()"
    )
    report = run(body, world_size=2)
    assert (report["status"], report["notes"], report["files_written"]) == (0, [], [])


def test_a_store_key_that_no_rank_sets_is_named(run):
    report = run("dist.distributed_c10d._get_default_store().get('absent')")
    assert report["status"] == 2
    assert "absent', which no rank provides" in report["crashes"][0]["traceback"]


def checkout(folder):
    (core := folder / "megatron/core").mkdir(parents=True)
    (core / "__init__.py").write_text("IS_THE_CHECKOUT = open('run.log', 'w').write('new')")
    (core.parent / "__init__.py").touch()


def test_the_checkout_beside_the_script_is_imported_and_changes_no_file(tmp_path):
    (tmp_path / "run.log").write_text("old")
    checkout(tmp_path)
    (tmp_path / "job.py").write_text(PRELUDE + "from megatron.core import IS_THE_CHECKOUT")
    words = [sys.executable, "-m", "pgcollection", "preflight", "--world-size=1", "job.py", "out"]
    done = subprocess.run(words, cwd=tmp_path, timeout=DEADLINE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "round 1, every rank" in done.stderr
    assert (tmp_path / "run.log").read_text() == "old" and not list(tmp_path.rglob("__pycache__"))


def test_a_checkout_that_the_script_itself_puts_on_the_path_is_not_passed_over(tmp_path):
    checkout(tmp_path / "vendor")
    (script := tmp_path / "job.py").write_text(
        f"import sys; sys.path.insert(0, '{tmp_path}/vendor')"
    )
    status, out, error = command("preflight", "--world-size", 1, script)
    assert (status, out, "PYTHONPATH" in error) == (2, "", True)


def test_help_needs_no_sched_getaffinity(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    status, out, _ = command("preflight", "--help")
    assert (status, "--jobs" in out) == (0, True)

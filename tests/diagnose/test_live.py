"""`pgcollection stacks` on real processes. It is only ever shown those that these tests start."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pgcollection.diagnose import live
from pgcollection.testing import run_on_ranks
from tests.diagnose.hang_tools import DEADLINE, command, diagnose, sides, verdicts

DATA = Path(__file__).parent / "data"
PY_SPY = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
pytestmark = [pytest.mark.any_release, pytest.mark.skipif(not PY_SPY, reason="needs py-spy")]


@pytest.fixture
def start():
    started = []

    def start(code, **variables):
        """A process that runs `code`, which prints one line when it is ready."""
        words = [sys.executable, "-c", f"import os, sys, time\n{code}\nsys.stdin.read()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(process := subprocess.Popen(words, env=variables, **pipes))
        process.said = os.read(process.stdout.fileno(), 100)
        try:
            live.read_process(process.pid)
        except PermissionError:
            pytest.skip(live.missing_permission(process.pid))
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


READY = "print(flush=True)"


def stacks(directory, *pids):
    return command("stacks", "--to", directory, "--interval", 0.2, *pids)


def saved(directory):
    return [json.loads(path.read_text())[1] for path in sorted(directory.rglob("*.json"))]


def test_the_rank_is_read_as_it_is_now_and_nothing_else_is_saved(start, tmp_path):
    code = f"def f(key):\n os.environ['RANK'] = '3'\n {READY}\n sys.stdin.read()\nf('loc' + 'al9')"
    process = start(code, RANK="0", WORLD_SIZE="8", RANK_TOKEN="hush", MASTER_ADDR="hush")
    assert stacks(tmp_path, process.pid)[0] == 0
    (snapshot,) = saved(tmp_path)
    assert (snapshot["rank"], snapshot["world_size"], len(snapshot["samples"])) == (3, 8, 2)
    assert "hush" not in str(snapshot) and "local9" not in str(snapshot)
    assert process.poll() is None


def test_a_stopped_rank_is_read_and_named_and_stays_stopped(start, tmp_path):
    process = start(READY, SLURM_PROCID="1", SLURM_NTASKS="2")
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    assert stacks(tmp_path, process.pid)[0] == 0
    assert "rank 1 " in diagnose(tmp_path)["headline"]
    assert live.status(process.pid)["State"][0] == "T"


def test_launchers_and_data_loaders_are_no_ranks(start):
    def child(**variables):
        return f"if os.fork(): sys.stdin.read(); os._exit(0)\nos.environ.update({variables})\n"

    code = "pids = [os.getpid()]\n"
    code += child(RANK="0", LOCAL_RANK="0") + "pids.append(os.getpid())\n"
    code += child() + "print(*pids, os.getpid(), flush=True)"
    launcher, rank, loader = map(int, start(code, RANK="0").said.split())
    under_srun = start(READY, SLURM_PROCID="0").pid
    found = map(live.read_process, [launcher, rank, loader, under_srun])
    assert [process.pid for process in live.ranks_among(found)] == [rank]


def test_what_cannot_be_read_is_named_and_the_rest_saved(start, tmp_path):
    process, gone = start(READY, RANK="0"), start(READY)
    gone.communicate()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["cat"], env={"RANK": "1"}, **pipes) as not_python:
        not_python.stdin.write(b"\n")
        not_python.stdout.read(1)  # Before that, its C library may not have the environment yet.
        status, _, error = stacks(tmp_path, process.pid, gone.pid, not_python.pid)
    assert status == 2
    assert f"process {gone.pid}: it does not exist" in error
    assert f"process {not_python.pid}: py-spy" in error
    assert ["samples" in snapshot for snapshot in saved(tmp_path)] == [True, False]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a process of another user")
def test_a_missing_permission_is_named(start, tmp_path):
    process = start(READY, RANK="0")
    stacks(tmp_path, process.pid)  # The other user may be unable to read our modules.
    os.seteuid(65534)
    try:
        status, _, error = stacks(Path("/"), process.pid)
    finally:
        os.seteuid(0)
    assert status == 2
    assert "belongs to user 0" in error and "CAP_SYS_PTRACE" in error


def test_nccl_is_asked_only_on_a_port_that_the_ranks_alone_listen_on(start, tmp_path, monkeypatch):
    answer = DATA / "logs/ncclras_loads_data.txt"
    code = (
        "import socket\nserver = socket.create_server(('127.0.0.1', 0), reuse_port=True)\n"
        "print(server.getsockname()[1], flush=True)\n"
        "with server.accept()[0] as client:\n"
        "    assert client.recv(99).endswith(b'status\\n')\n"
        f"    client.sendall(b'ERROR: Unknown command\\n' + open('{answer}', 'rb').read())"
    )
    process = start(code, RANK="0")
    monkeypatch.setenv("NCCL_RAS_ADDR", f"localhost:{int(process.said)}")
    with socket.create_server(("127.0.0.1", int(process.said)), reuse_port=True):
        assert "NCCL" not in stacks(tmp_path, process.pid)[1]
    assert "NCCL" in stacks(tmp_path, process.pid)[1]
    assert next(tmp_path.rglob("ncclras-*")).read_bytes() == answer.read_bytes()


class Gate(torch.utils.data.IterableDataset):
    def __init__(self, opened):
        self.opened = opened

    def __iter__(self):
        yield self.opened.wait()


def loads_data(rank, opened, _):
    if rank == 2:
        next(iter(torch.utils.data.DataLoader(Gate(opened))))
    dist.all_reduce(torch.ones(1))


def skips_a_call(rank, _, groups):
    if rank != 2:
        dist.all_reduce(torch.ones(1), group=groups[0])
    dist.barrier()


def deadlocks(rank, _, groups):
    if rank < 2:
        dist.all_reduce(torch.ones(1), group=groups[0])
    dist.all_reduce(torch.ones(1), group=groups[1])
    dist.all_reduce(torch.ones(1), group=groups[0])


def is_blocked_in(hang):
    """Whether the main thread has reached the line at which it stays."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
    has_begun = any(frame.name == hang.__name__ for frame in stack)
    return has_begun and stack[-1].line in ("work.wait()", "waiter.acquire()")


@pytest.mark.parametrize(
    ("hang", "kind", "suspects", "first_side"),
    [
        (loads_data, "missing-rank", [2], [2]),
        pytest.param(skips_a_call, "odd-stack", [2], [2], marks=pytest.mark.slow),
        pytest.param(deadlocks, "timeout", [], [0, 1], marks=pytest.mark.slow),
    ],
)
def test_a_real_hang_on_gloo(hang, kind, suspects, first_side, start, tmp_path):
    start(READY)  # Skips where processes may not be read.
    opened = threading.Event()

    def when_saved(rank, groups):
        """The job outlives `stacks`: undo the fault, and it runs to its end."""
        while not is_blocked_in(hang):
            time.sleep(0.01)
        (tmp_path / f"{os.getpid()}.pid").touch()
        while not (tmp_path / "saved").exists():
            time.sleep(0.1)
        opened.set()
        if (hang, rank) in ((skips_a_call, 2), (deadlocks, 2), (deadlocks, 3)):
            dist.all_reduce(torch.ones(1), group=groups[0])

    def rank():
        me, groups = dist.get_rank(), [dist.new_group(), dist.new_group()]
        os.environ.update(RANK=str(me), WORLD_SIZE="4")
        threading.Thread(target=when_saved, args=(me, groups), daemon=True).start()
        hang(me, opened, groups)
        return "ended"

    def watch():
        deadline = time.monotonic() + DEADLINE
        while len(list(tmp_path.glob("*.pid"))) < 4 and time.monotonic() < deadline:
            time.sleep(0.1)
        words = ["stacks", "--to", tmp_path / "out", "--interval", "0.2"]
        if pids := [path.stem for path in tmp_path.glob("*.pid")]:
            subprocess.run([sys.executable, "-m", "pgcollection", *words, *pids])
        (tmp_path / "saved").touch()

    threading.Thread(target=watch, daemon=True).start()
    assert run_on_ranks(rank, 4, timeout=DEADLINE) == ["ended"] * 4
    report = diagnose(tmp_path / "out")
    assert (verdicts(report), report["suspects"]) == ([(kind, [])], suspects)
    assert sides(report)[0][0] == first_side

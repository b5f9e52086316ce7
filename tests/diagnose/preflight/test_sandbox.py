"""`preflight` leaves every file as it was, or does not run the script."""

import ctypes
import json
import multiprocessing
import os
import socket
import struct
from pathlib import Path

import pytest

from pgcollection.diagnose.preflight import sandbox
from pgcollection.diagnose.preflight.coordinator import import_ahead
from tests.diagnose.hang_tools import DEADLINE, command, preflight

pytestmark = pytest.mark.any_release

PRELUDE = """\
import ctypes, mmap, os, pathlib, shutil, sys, time, torch
import torch.distributed as dist
dist.init_process_group("nccl")
"""
KEEPS_ITS_LAST_TWO = """
import beside
saved = pathlib.Path("checkpoints")
assert sorted(os.listdir(saved)) == ["1", "2", "latest"] and (saved / "latest").read_text() == "2"
for step in (3, 4):
    dist.barrier()
    if dist.get_rank() == 0:
        (saved / "draft").mkdir()
        torch.save(step, saved / "draft/weights")
        (saved / "draft").rename(saved / str(step))
        (saved / "latest").write_text(str(step))
        shutil.rmtree(saved / str(step - 2))
dist.barrier()
assert sorted(os.listdir(saved)) == ["3", "4", "latest"] and torch.load(saved / "4/weights") == 4
dist.barrier()
if dist.get_rank() == 1:
    libc = ctypes.CDLL(None)
    assert libc.truncate(b"data/a", 1) == libc.unlink(b"data/b") == libc.chmod(b"data/c", 0) == 0
    with open("data/d", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = 0
    os.utime("data/e", (0, 0))
    assert os.system("echo more >> link && mv data/e data/f && ln data/f hard") == 0
    os.rename("data", "moved")
    shutil.rmtree("logs"), os.mkdir("logs")
    open(sys.argv[1], "w").close()
dist.barrier()
assert (os.path.exists("data"), os.path.getsize("moved/a"), os.listdir("logs")) == (False, 1, [])
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A real job's folder, with a name that a mount's options could not hold."""
    folder = tmp_path / "shared" / "run 1,a:b"
    names = ["checkpoints/1/weights", "checkpoints/2/weights", "logs/old", "beside.py"]
    for name in (*names, *(f"data/{letter}" for letter in "abcde")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("1234")
    (folder / "checkpoints/latest").write_text("2")
    (folder / "link").symlink_to("logs/old")
    monkeypatch.chdir(folder)
    return folder


def everything_in(folder):
    def state(path):
        status = path.lstat()
        return status.st_mode, status.st_ctime_ns, path.is_file() and path.read_bytes()

    return {path: state(path) for path in (folder, *folder.rglob("*"))}


def in_a_fork(function):
    import_ahead()
    reader, writer = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork").Process(target=lambda: writer.send(function()))
    fork.start()
    writer.close()
    try:
        assert reader.poll(DEADLINE)
        return reader.recv()
    finally:
        fork.kill()
        fork.join()


def give_up_mounting():
    """Drop CAP_SYS_ADMIN, so that root too needs a user namespace."""
    libc, header = ctypes.CDLL(None), ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    sets = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << 21)
    assert libc.capset(header, sets) == 0


@pytest.mark.parametrize("privileged", [True, False], ids=["as it is", "unprivileged"])
def test_whatever_the_script_does_every_file_is_as_it_was(job, privileged):
    def run():
        if not privileged:
            give_up_mounting()
        return preflight("train.py", in_memory, world_size=2)

    if os.geteuid() == 0:
        os.chown(job.parent, 54321, 54321)  # As /scratch/users is not the user's own.
    in_memory = Path(f"/dev/shm/pgcollection-test-{os.getpid()}")
    (job / "train.py").write_text(PRELUDE + KEEPS_ITS_LAST_TWO)
    before = everything_in(job)
    report = in_a_fork(run)
    assert (report["status"], report["crashes"]) == (0, [])
    assert everything_in(job) == before and not in_memory.exists()
    assert {str(job / "checkpoints/4/weights"), str(in_memory)} <= set(report["files_written"])


def test_a_rank_that_is_killed_leaves_nothing_either(job):
    (job / "train.py").write_text("import os; os.system('rm -r data; touch new'); os.abort()")
    before = everything_in(job)
    assert preflight("train.py", world_size=1)["status"] == 2
    assert everything_in(job) == before


def test_a_file_that_the_shell_opened_for_the_command_is_left_alone(job):
    (job / "train.py").write_text(PRELUDE + "open(sys.argv[1], 'w').write('new')")
    with open("logs/old", "a") as log:
        os.set_inheritable(log.fileno(), True)
        assert preflight("train.py", f"/dev/fd/{log.fileno()}", world_size=1)["status"] == 0
    assert (job / "logs/old").read_text() == "1234"


def test_where_no_overlay_can_be_mounted_a_write_fails_and_the_report_says_why(job, monkeypatch):
    monkeypatch.setattr(sandbox, "_OVERLAY", "lowerdir=absent")
    (job / "train.py").write_text(PRELUDE + "assert os.listdir('logs'); os.unlink('data/a')")
    before = everything_in(job)
    (crash,) = preflight("train.py", world_size=1)["crashes"]
    assert "Read-only file system" in crash["traceback"] and "under /tmp" in crash["remark"]
    assert everything_in(job) == before


def test_where_namespaces_are_forbidden_the_script_is_not_run(job):
    def run():
        assert ctypes.CDLL(None).unshare(0x10000000) == 0  # The limit is then this fork's alone.
        Path("/proc/sys/user/max_mnt_namespaces").write_text("0")
        return command("preflight", "--world-size", 1, "train.py")

    (job / "train.py").write_text("open('ran', 'w')")
    status, out, error = in_a_fork(run)
    assert (status, out, (job / "ran").exists()) == (2, "", False)
    assert "was not run" in error and "SYS_ADMIN" in error


def test_a_store_of_checkpoints_on_the_network_is_out_of_reach(job):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = json.dumps(server.getsockname())
        (job / "train.py").write_text(f"import socket; socket.create_connection(tuple({address}))")
        (crash,) = preflight("train.py", world_size=1)["crashes"]
    assert "ConnectionRefusedError" in crash["traceback"]

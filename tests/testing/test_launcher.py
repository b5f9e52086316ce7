import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from pgcollection.testing import run_on_ranks

pytestmark = pytest.mark.any_release


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def nothing_left_behind():
    me = psutil.Process()
    children = set(me.children())
    yield
    assert set(me.children()) <= children


def test_results_come_back_by_rank_with_closures_arguments_and_large_tensors():
    base = 10

    def add_up(scale):
        total = torch.tensor([dist.get_rank() + base])
        dist.all_reduce(total)
        return os.environ["RANK"], total * scale, torch.ones(300_000)

    results = run_on_ranks(add_up, 3, args=(2,))
    assert [(rank, total.item(), len(big)) for rank, total, big in results] == [
        (str(rank), 66, 300_000) for rank in range(3)
    ]
    assert run_on_ranks(lambda: None, 1) == [None]


def test_a_failure_keeps_its_type_and_gains_rank_and_traceback():
    def fail_on_one():
        if dist.get_rank() == 1:
            raise KeyError("the cause")
        dist.barrier()

    with pytest.raises(KeyError, match="the cause") as caught:
        run_on_ranks(fail_on_one, 3)
    [note] = caught.value.__notes__
    assert "rank 1" in note
    assert "in fail_on_one" in note


def test_the_cause_wins_over_an_earlier_lost_connection():
    def close_then_fail():
        if dist.get_rank() == 1:
            dist.destroy_process_group()
            time.sleep(0.3)
            raise ValueError("the cause")
        dist.all_reduce(torch.ones(1))

    with pytest.raises(ValueError, match="the cause"):
        run_on_ranks(close_then_fail, 2)


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_(error):
    raise error


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by signal 9"),
        (os.abort, r"(?s)rank 1 was killed by signal 6.*in end_on_one"),
        (lambda: os._exit(3), "rank 1 exited with status 3"),
        (lambda: sys.exit(0), "rank 1 raised SystemExit"),
        (lambda: raise_(NeedsTwoArguments(1, 2)), "rank 1 raised NeedsTwoArguments: 1 and 2"),
    ],
)
def test_a_rank_that_ends_otherwise_is_named(end, message):
    def end_on_one():
        if dist.get_rank() == 1:
            end()
        dist.barrier()

    with pytest.raises(RuntimeError, match=message):
        run_on_ranks(end_on_one, 2)


def test_an_unpicklable_result_is_explained():
    with pytest.raises(TypeError, match="cannot be pickled"):
        run_on_ranks(lambda: dist.group.WORLD, 1)


def test_the_deadline_says_who_is_stuck_and_where():
    def never_joined():
        if dist.get_rank() != 1:
            dist.barrier()

    with pytest.raises(TimeoutError) as caught:
        run_on_ranks(never_joined, 3, timeout=5)
    headline, place = str(caught.value).split("\n\n")
    assert headline == "ranks [0, 2] did not finish in 5 s; ranks [1] returned"
    assert place.startswith(f'Ranks [0, 2] are at:\n  File "{__file__}"')
    assert "in barrier" in place


def test_what_a_rank_started_ends_with_it():
    [pid] = run_on_ranks(lambda: subprocess.Popen(["sleep", "100"]).pid, 1)
    eventually(lambda: is_gone(pid))


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_when_the_launcher_is_interrupted_or_killed(tmp_path, signum):
    def sleep():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(100)

    def strike():
        eventually(lambda: len(os.listdir(tmp_path)) == 3)
        os.kill(os.getpid(), signum)

    def launcher():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=strike).start()
        run_on_ranks(sleep, 3)

    if (pid := os.fork()) == 0:
        try:
            launcher()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert len(os.listdir(tmp_path)) == 3
    eventually(lambda: all(is_gone(int(name)) for name in os.listdir(tmp_path)))


def test_a_process_that_has_trained_and_used_threads_can_launch():
    def work():
        weight = torch.ones(400, 400, requires_grad=True)
        (weight @ weight).exp().clamp(max=1).sum().backward()
        return weight.grad.shape

    def used_parent():
        with pytest.raises(RuntimeError, match=r"destroy_process_group\(\) first"):
            run_on_ranks(work, 2)
        dist.destroy_process_group()
        torch.set_num_threads(2)
        work()
        return run_on_ranks(work, 2, timeout=60)

    assert run_on_ranks(used_parent, 1) == [[(400, 400)] * 2]


@pytest.mark.parametrize(
    "arguments", [{"world_size": 0}, {"world_size": True}, {"world_size": 1, "timeout": 0}]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="must be a positive"):
        run_on_ranks(print, **arguments)

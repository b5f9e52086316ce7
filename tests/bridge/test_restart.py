"""In-process restarts by nvidia-resiliency-ext's own wrapper, wherever the fault is."""

import os
import socket
import sys
import time
from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from pgcollection import build_process_group_collection, patch_megatron, use_process_groups
from pgcollection.groups import create
from pgcollection.testing import megatron_on_cpu, run_on_ranks
from tiny_gpt import Trainer

sys.path.append(f"{sys.prefix}/restarter")  # where the Makefile puts it
inprocess = pytest.importorskip("nvidia_resiliency_ext.inprocess")
pytestmark = pytest.mark.any_release

PLACES = ["before a build", "in a build", "in a save", "with a block left open", "nowhere"]


@pytest.fixture
def ports():
    """A socket that is bound, and does not listen, keeps its port from all but a server."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(1 + len(PLACES))]
        for each in sockets:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        yield [each.getsockname()[1] for each in sockets]


def end_the_job(state):
    """The wrapper's own abort, less its call of each group's CUDA backend, which Gloo lacks."""
    if dist.is_initialized():
        dist.destroy_process_group()
    return state


def until_interrupted(*args, **kwargs):
    while True:
        time.sleep(0.05)


def test_the_next_attempt_runs_wherever_the_fault_was(tmp_path, ports):
    wrapper_port = ports.pop()
    attempts = []

    def train(call_wrapper: inprocess.CallWrapper = None):
        place, rank = PLACES[call_wrapper.iteration], int(os.environ["RANK"])
        attempts.append(place)
        dist.init_process_group(
            "gloo", f"tcp://127.0.0.1:{ports[call_wrapper.iteration]}", rank=rank, world_size=2
        )
        dist.barrier()  # A fault must not cut a peer's start short, which torch cannot clean up.

        def fail_here(here):
            if place == here and rank == 0:
                time.sleep(0 if here != "in a save" else 1)
                raise RuntimeError(f"a fault {here}")

        fail_here("before a build")
        with pytest.MonkeyPatch.context() as monkeypatch:
            if place == "in a build":
                stop = until_interrupted if rank else lambda *args: fail_here(place)
                monkeypatch.setattr(create, "_ready", stop)
            parallel_state.initialize_model_parallel(2)
        critic = build_process_group_collection(rank_offset=1, local_world_size=1)
        if place == "with a block left open":
            use_process_groups(*critic).__enter__()
            dist.barrier()
            fail_here(place)
            until_interrupted()
        if rank == 1:
            with use_process_groups(*critic, as_whole_job=True):
                state = Trainer().model[0].module.sharded_state_dict()
                folder = tmp_path / str(call_wrapper.iteration)
                folder.mkdir()

                def stall(common):
                    (tmp_path / "saving").touch()
                    until_interrupted()

                hook = stall if place == "in a save" else None
                dist_checkpointing.save(
                    state, folder, preprocess_common_before_consistancy_check=hook
                )
        while place == "in a save" and not (tmp_path / "saving").exists():
            time.sleep(0.05)
        fail_here("in a save")
        assert dist.get_world_size() == 2
        return Trainer().step()

    def rank():
        dist.barrier()
        dist.destroy_process_group()
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(wrapper_port))
        often = timedelta(seconds=0.2)
        wrapper = inprocess.Wrapper(
            store_kwargs={"port": wrapper_port},
            initialize=inprocess.initialize.RetryController(max_iterations=len(PLACES)),
            abort=type(
                "Abort", (inprocess.abort.Abort,), {"__call__": staticmethod(end_the_job)}
            )(),
            monitor_thread_interval=often,
            last_call_wait=often,
            soft_timeout=timedelta(seconds=200),
            hard_timeout=timedelta(seconds=300),
            heartbeat_timeout=timedelta(seconds=200),
            barrier_timeout=timedelta(seconds=400),
            completion_timeout=timedelta(seconds=400),
        )
        with patch_megatron():
            return wrapper(train)(), attempts

    with megatron_on_cpu():
        first, second = run_on_ranks(rank, 2, timeout=400)
    assert first == second and first[1] == PLACES

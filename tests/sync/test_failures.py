"""What goes wrong on one rank is raised on all of them."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.module import Float16Module

from pgcollection.sync import Family, LayoutError, SyncError, WeightSync
from pgcollection.sync.backends.communicator import Communicator
from pgcollection.sync.planning.routes import route_weights
from pgcollection.testing import megatron_on_cpu
from tests.sync.ranks import (
    EXPERTS,
    Grid,
    assert_same_bits,
    checkpoint_of,
    make_sync,
    on_ranks,
    sync_once,
    tensors,
)


def zeros_like(checkpoint):
    return {name: torch.zeros_like(tensor) for name, tensor in checkpoint.items()}


async def load_later(pairs):
    pass


@on_ranks
def test_one_ranks_bad_argument_is_refused_on_every_rank():
    source, other = Grid(tp=2).with_gpt(), Grid(pp=2)
    target = zeros_like(checkpoint_of(source))
    good = {"source": source.model, "source_groups": source.groups}
    good |= {"target": target, "target_groups": None}
    norm = "model.norm.weight"
    for bad, message in (
        ({"backend": "mpi"}, "backend must be one of"),
        ({"backend": "direct"}, "'broadcast' on ranks 0-2; 'direct' on"),
        ({"bucket_bytes": 1e9, "timeout": 5}, "bucket_bytes must be.*timeout must be"),
        ({"source": torch.nn.Linear(1, 1)}, "must be a Megatron model"),
        ({"source": None}, "source is None although"),
        ({"source_groups": None}, "must be its collection"),
        ({"source_groups": other.groups}, "source_groups.tp has this rank as 0 of 1"),
        ({"target": 7}, "target must be"),
        ({"target": load_later}, "target must load the weights when it is called"),
        ({"target": target | {norm: torch.zeros(32, dtype=torch.int8)}}, "norm.weight: it is int8"),
        ({"target_groups": dist.group.WORLD}, "must be a ProcessGroupCollection"),
        ({"target": target | {norm: "x"}}, "must be a tensor"),
        ({"target": target | {"head.weight": torch.ones(2)}}, "head.weight: no known"),
        ({"target": target | {norm: target["lm_head.weight"][0]}}, "shares its memory"),
    ):
        with pytest.raises(LayoutError, match=f"(?s){message}.*rank 3"):
            WeightSync(**good | (bad if dist.get_rank() == 3 else {}))
    assert not any(tensor.any() for tensor in target.values())


@on_ranks
def test_one_chunk_of_several_is_not_taken_for_the_model():
    source = Grid(pp=2, vp=2).with_gpt(num_layers=4)
    source.model = source.model[0]
    with pytest.raises(LayoutError, match="source has 1 of the model's 2 virtual-pipeline chunks"):
        checkpoint_of(source)


class Quantised(torch.Tensor):
    """Like Transformer Engine's fp8 parameters, a subclass that dispatches for itself."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


@on_ranks
def test_gtp_shards_quantised_and_interleaved_weights_are_refused_by_name():
    source = Grid(ep=4).with_gpt(**EXPERTS)
    layers = source.model[0].decoder.layers
    source.config.moe_mlp_glu_interleave_size = 4
    with pytest.raises(LayoutError, match=r"linear_fc1\.weight: moe_mlp_glu_interleave_size"):
        checkpoint_of(source)
    source.config.moe_mlp_glu_interleave_size = None
    router = layers[1].mlp.router
    router._parameters["weight"] = Quantised._make_wrapper_subclass(Quantised, (4, 32))
    with pytest.raises(LayoutError, match=r"layers\.1\..*: its layer has a Quantised"):
        checkpoint_of(source)
    layers[0].self_attention.linear_qkv.weight.is_gtp_weight_remat = True
    with pytest.raises(LayoutError, match=r"layers\.0\..*: its layer is sharded by GTP"):
        checkpoint_of(source)


@on_ranks
def test_tensors_may_be_replaced_or_freed_between_runs():
    source = Grid(tp=4).with_gpt()
    expected = checkpoint_of(source)
    target = zeros_like(expected)
    with patch("pgcollection.sync.transfer.route_weights", wraps=route_weights) as planner:
        sync = make_sync(source, target, backend="direct")
        sync.run()
        for tensor in tensors(source.model[0]).values():
            tensor.data = tensor.data.cpu() * 2  # as when it is offloaded
        with torch.inference_mode():
            target.update(zeros_like(expected))
        sync.run()
        assert_same_bits(target, {name: tensor * 2 for name, tensor in expected.items()})
        assert planner.call_count == 1

    target.update(zeros_like(expected))
    storage = target["lm_head.weight"].untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0 if dist.get_rank() == 2 else nbytes)
    with pytest.raises(LayoutError, match=r"lm_head\.weight has no memory.*rank 2"):
        sync.run()
    assert not target["model.norm.weight"].any()
    storage.resize_(nbytes)
    sync.run()
    assert_same_bits(target, {name: tensor * 2 for name, tensor in expected.items()})
    sync.close()
    sync.close()
    with pytest.raises(SyncError, match="is closed"):
        sync.run()


@on_ranks
def test_a_router_bias_keeps_its_precision_in_a_bf16_model():
    options = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    source = Grid(ep=4).with_gpt(**EXPERTS, **options)
    target = Grid(ep=2).with_gpt(1, **EXPERTS, **options, bf16=True)
    ours, theirs = (grid.model[0].decoder.layers[1].mlp.router for grid in (source, target))
    target.model = Float16Module(target.config, target.model[0])
    assert theirs.expert_bias.dtype == torch.bfloat16
    sync_once(source, target)
    assert torch.equal(theirs.expert_bias, ours.expert_bias)
    assert torch.equal(theirs.weight, ours.weight.bfloat16())


@on_ranks
def test_a_failing_callable_is_raised_on_every_rank_and_the_next_run_works():
    source, engine = Grid(tp=4).with_gpt(), SimpleNamespace(full=dist.get_rank() == 1, weights={})

    def load(pairs):
        if engine.full and engine.weights:
            raise MemoryError("no room")
        engine.weights.update(pairs)

    sync = make_sync(source, load, family=Family(), bucket_bytes=20_000)
    with pytest.raises(SyncError, match=r"(?s)partly written.*no room.*rank 1"):
        sync.run()
    engine.full = False
    sync.run()
    assert_same_bits(engine.weights, checkpoint_of(source))


def open_sockets():
    return len(psutil.Process().net_connections())


def lose_a_rank(backend, victim, die, seconds):
    """The victim stops in the midst of a run. The others return how long they took to raise."""
    source, target = Grid(range(2), tp=2).with_gpt(), Grid(range(2, 4), pp=2).with_gpt(1)
    sockets = open_sockets()
    sync = make_sync(source, target, backend=backend, bucket_bytes=8192)
    sync.run()
    watchdog, move = sync._transfer.watchdog, sync._transfer.move
    exchange, calls = Communicator.exchange, iter(range(1000))

    def move_in_a_hurry(*tensors):
        """The timeout is short only from here, however late a rank has begun the run."""
        watchdog.timeout = timedelta(seconds=seconds)
        watchdog.restart()
        move(*tensors)

    def exchange_until_death(*arguments):
        if dist.get_rank() == victim and next(calls) == 2:
            watchdog.stop_heartbeat()  # or it could freeze with the lock of the store's file
            for thread in threading.enumerate():
                if thread.name.endswith("(_beat)"):
                    thread.join()
            die()
        return exchange(*arguments)

    started = time.monotonic()
    with (
        patch.object(sync._transfer, "move", move_in_a_hurry),
        patch.object(Communicator, "exchange", exchange_until_death),
        pytest.raises(SyncError, match="target may be partly written"),
    ):
        sync.run()
    took = time.monotonic() - started
    with pytest.raises(SyncError, match="has failed"):
        sync.run()
    sync.close()
    assert open_sockets() <= sockets
    return took


@pytest.mark.parametrize(
    ("backend", "victim", "how"),
    [("broadcast", 3, "killed"), ("direct", 0, "killed"), ("direct", 2, "frozen")],
)
def test_a_lost_rank_makes_the_others_raise_within_the_timeout(backend, victim, how, tmp_path):
    """Forks its own ranks, because run_on_ranks ends a job at the first death."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def die():
        os.kill(os.getpid(), signal.SIGKILL if how == "killed" else signal.SIGSTOP)

    def rank(index):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=index, world_size=4)
        try:
            results.put(lose_a_rank(backend, victim, die, seconds=2))
        except BaseException:
            results.put(traceback.format_exc())
        time.sleep(300)  # so that no rank is set free by another's exit

    with megatron_on_cpu():
        ranks = [context.Process(target=rank, args=(index,)) for index in range(4)]
        for process in ranks:
            process.start()
    try:
        outcomes = [results.get(timeout=120) for _ in range(3)]
    finally:
        for process in ranks:
            process.kill()
            process.join()
    assert all(isinstance(took, float) and took < 30 for took in outcomes), outcomes


@on_ranks
def test_runs_do_not_fill_the_store():
    source, store = Grid(tp=2).with_gpt(), dist.distributed_c10d._get_default_store()
    sync, counts = make_sync(source, zeros_like(checkpoint_of(source))), []
    for _ in range(2):
        for _ in range(20):
            sync.run()
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
    assert counts[1] <= counts[0] + 4  # a slow run adds each rank's heartbeat, once

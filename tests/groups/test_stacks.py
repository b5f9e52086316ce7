"""The stacks that people have: checkouts and forks of Megatron, and a wrapped torch."""

import functools
import os
import socket
import subprocess
import sys
import time
import tomllib
from datetime import timedelta
from importlib.machinery import SourceFileLoader
from pathlib import Path

import megatron.core
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, process_groups_config
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from packaging.requirements import Requirement

import pgcollection
from pgcollection import GridError, patch_megatron, use_process_groups, validate_process_groups
from pgcollection import build_process_group_collection as build
from pgcollection.compat.megatron import layout, release
from pgcollection.testing import run_on_ranks
from tests.fake_backend import fake_world
from tests.groups.oracle import STOCK_ARGUMENTS, recorded_calls, reset_globals
from tests.groups.wiring import assert_grid_wired, assert_plain_new_group_works

ROOT = Path(__file__).parents[2]
FIRST_STEP = "    if get_embedding_ranks is None:\n"


@pytest.fixture
def with_fork(tmp_path):
    """Run a function where Megatron's source has these edits, and its version says nothing."""

    def run(function, edits=()):
        def in_own_process():
            dist.destroy_process_group()
            megatron.core.__version__ = "0.20.0+main"
            for module, old, new in edits:
                source = module.__spec__.loader.get_source(module.__name__)
                assert old in source
                path = tmp_path / f"{module.__name__}.{len(source)}.py"
                path.write_text(source.replace(old, new, 1), encoding="utf-8")
                module.__spec__.loader = SourceFileLoader(module.__name__, str(path))
                module.__spec__.loader.exec_module(module)
            for cached in (*vars(release).values(), *vars(layout).values()):
                getattr(cached, "cache_clear", bool)()
            return function()

        return run_on_ranks(in_own_process, 1, timeout=120)[0]

    return run


@pytest.mark.skipif("gtp_remat_size" not in STOCK_ARGUMENTS, reason="this release has no GTP")
def test_gtp_goes_where_the_installed_code_puts_it_whatever_its_version(with_fork):
    def context_groups():
        found = []
        for module in (parallel_state, pgcollection):
            with fake_world(5, 8), recorded_calls():
                module.initialize_model_parallel(context_parallel_size=2, gtp_remat_size=2)
                found.append(parallel_state.get_context_parallel_global_ranks())
            reset_globals()
        return found

    as_in_0_19 = (parallel_state, '(order, after="cp")', '(order, after="tp")')
    edits = [as_in_0_19] if as_in_0_19[1] in Path(parallel_state.__file__).read_text() else []
    assert with_fork(context_groups, edits) == [[5, 7], [5, 7]]


def test_a_layout_that_we_do_not_know_stops_only_the_jobs_that_have_it(with_fork, monkeypatch):
    def jobs():
        with fake_world(0, 4), recorded_calls():
            assert build(2)[0].tp.size() == 2
            with pytest.raises(GridError, match=r"rank 0's pp is \[0, 2\], not \[0, 4\]"):
                build(2, 2)

    monkeypatch.setenv("ORDER", "tp-cp-ep-pp-dp")
    with_fork(
        jobs, [(parallel_state, FIRST_STEP, f"    order = os.environ['ORDER']\n{FIRST_STEP}")]
    )


def test_a_forks_defaults_are_followed_and_its_own_calls_reach_no_job(with_fork):
    def jobs():
        parallel_state.default_embedding_ranks = lambda ranks: [ranks[0], *ranks[-2:]]
        with fake_world(0, 8), recorded_calls() as made:
            plans = [build(1, 4, **order)[1].plan for order in ({}, {"order": "tp-cp-ep-dp-pp"})]
        assert all(call["description"] for call in made.values())
        return [plan.ranks("embd", 0) for plan in plans]

    own_calls = "    import torch.distributed as d; torch.cuda.is_available(); d.new_group([0])\n"
    edits = [
        (parallel_state, 'order: str = "tp-cp-ep-dp-pp"', 'order: str = "tp-cp-ep-pp-dp"'),
        (parallel_state, FIRST_STEP, own_calls + FIRST_STEP),
    ]
    assert with_fork(jobs, edits) == [[0, 2, 3], [0, 4, 6]]


@pytest.mark.filterwarnings("error")
def test_on_stock_megatron_a_build_warns_of_nothing():
    with fake_world(0, 2):
        assert build(2, create_gloo_process_groups=False)[0].tp.size() == 2


def test_a_wrapper_that_is_not_called_is_named(monkeypatch):
    monkeypatch.setattr(parallel_state, "create_group", lambda *args, **kwargs: None)
    with fake_world(0, 2), recorded_calls(), pytest.warns(match="create_group has been replaced"):
        build()


def test_a_rank_generator_that_a_framework_replaced_is_noticed(with_fork):
    def job():
        class Reordered(parallel_state.RankGenerator):
            def __init__(self, order, **sizes):
                super().__init__(order="dp-" + order.replace("-dp", ""), **sizes)

        with fake_world(0, 4), recorded_calls():
            build(2)
        parallel_state.RankGenerator = Reordered
        with fake_world(0, 4), pytest.raises(GridError, match=r"rank 0's tp is \[0, 2\], not"):
            build(2)

    with_fork(job)


def test_an_argument_that_we_do_not_know_stops_only_the_jobs_that_pass_it(with_fork):
    def jobs():
        with fake_world(0, 4), recorded_calls():
            assert build(1, 2)[0].tp.size() == 2
            with pytest.raises(GridError, match="takes ring_size, but pgcollection does not know"):
                build(ring_size=2)

    start = "def initialize_model_parallel("
    with_fork(jobs, [(parallel_state, start, start + "ring_size=1,")])


def test_a_group_that_we_do_not_know_stops_only_the_jobs_that_use_it(with_fork):
    def jobs():
        with fake_world(0, 4), recorded_calls():
            groups = pgcollection.initialize_model_parallel(2)
            validate_process_groups(groups)
            assert groups.unused is None
            with pytest.raises(GridError, match="This job uses ring,"):
                dist.all_reduce(torch.ones(1), group=groups.ring)
            with pytest.raises(GridError, match="This job uses _RING,"):
                parallel_state._RING.size()
            parallel_state._RING = groups.tp  # It belongs to the global grid, and no other.
            with use_process_groups(*build()), pytest.raises(GridError, match="_RING"):
                parallel_state._RING.size()
            assert parallel_state._RING is groups.tp

    last_step, field = "    _set_global_memory_buffer()\n", "    tp: torch.distributed.ProcessGroup"
    make_ring = (
        "    global _RING\n    if tensor_model_parallel_size > 1: _RING = create_group([0])\n"
    )
    getters = "        pg_to_func = {"
    new_fields = "    ring: object = field(init=False)\n    unused: object = field(init=False)\n"
    new_getters = "'ring': lambda: parallel_state._RING, 'unused': lambda: None,"
    edits = [
        (parallel_state, "\n_MODEL_PARALLEL_GROUP =", "\n_RING = _MODEL_PARALLEL_GROUP ="),
        (parallel_state, last_step, last_step + make_ring),
        (process_groups_config, field, new_fields + field),
        (process_groups_config, getters, getters + new_getters),
    ]
    with_fork(jobs, edits)


def test_a_wrapper_of_initialize_model_parallel_keeps_doing_its_work(with_fork):
    def job():
        seen, stock = [], parallel_state.initialize_model_parallel
        parallel_state.initialize_model_parallel = lambda *args, **kwargs: (
            seen.append(args) or stock(*args, **kwargs)
        )
        del sys.modules["pgcollection.groups.build"]
        from pgcollection.groups.build import build_process_group_collection

        with fake_world(0, 4), recorded_calls(), patch_megatron(share_communicators=True):
            assert build_process_group_collection(1, 2)[0].pp.size() == 2
            groups = parallel_state.initialize_model_parallel(2)
        return seen, groups.tp is groups.mp

    assert with_fork(job) == ([(2,)], True)


@pytest.mark.parametrize(
    ("name", "kept", "replaced"),
    [
        ("megatron-core", ["0.16.0rc0", "0.22.0", "1.0.0"], "0.15.3"),
        ("torch", ["2.6.0a0"], "2.5.1"),
    ],
)
def test_pip_keeps_what_is_installed(name, kept, replaced):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (wanted,) = (r for r in map(Requirement, project["dependencies"]) if r.name == name)
    assert list(wanted.specifier.filter([*kept, replaced], prereleases=True)) == kept


class Reloadable(dist.ProcessGroup):
    """What frameworks hand out, so that they can free a group and make it again."""

    def __init__(self, group, request):
        super().__init__(dist.get_rank(group), dist.get_world_size(group))
        self.group, self.request = group, request

    def __getattr__(self, name):
        return getattr(self.group, name)


def wrap_torch():
    """Returns every group that was asked for. Like those frameworks, it wraps some functions."""
    handed_out, new_group = [], dist.new_group

    def unwrapping(function, *args, **kwargs):
        def real(value):
            return value.group if isinstance(value, Reloadable) else value

        return function(*map(real, args), **{name: real(v) for name, v in kwargs.items()})

    def wrapper(*args, **kwargs):
        request = functools.partial(new_group, *args, **kwargs)
        handed_out.append(Reloadable(request(), request))
        return handed_out[-1]

    dist.new_group = functools.wraps(new_group)(wrapper)
    for name in ("all_reduce", "all_gather", "get_rank", "get_backend", "get_process_group_ranks"):
        setattr(dist, name, functools.partial(unwrapping, getattr(dist, name)))
    return handed_out


def test_a_wrapper_of_new_group_sees_every_call_and_its_groups_are_accepted():
    def rank():
        handed_out = wrap_torch()
        groups, extras = build(1, 4, create_gloo_process_groups=False)
        calls = [group.request.keywords["ranks"] for group in handed_out]
        assert isinstance(groups.pp, Reloadable)
        for group in handed_out:
            if isinstance(group.group, dist.ProcessGroup):
                dist.destroy_process_group(group.group)
        for group in handed_out:
            group.group = group.request()
        pgcollection.connect_process_groups(groups, extras)
        assert_grid_wired(extras)
        validate_process_groups(groups)
        with use_process_groups(groups, extras):
            assert parallel_state.get_pipeline_model_parallel_world_size() == 4
        pgcollection.destroy_process_group_collection(groups, extras)
        assert len(dist.distributed_c10d._world.pg_map) == 1
        assert_plain_new_group_works()
        return calls

    first, *others = run_on_ranks(rank, 4, timeout=120)
    assert others == [first] * 3


def test_a_grid_keeps_its_state_while_a_framework_makes_the_whole_job_again():
    def rank():
        handed_out = wrap_torch()
        grid = build(create_gloo_process_groups=False)
        with use_process_groups(*grid):
            tracker = get_cuda_rng_tracker()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        grid_wrappers = list(handed_out)
        build(create_gloo_process_groups=False)
        for group in grid_wrappers:
            group.group = group.request()
        with use_process_groups(*grid):
            assert get_cuda_rng_tracker() is tracker

    run_on_ranks(rank, 1, timeout=120)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def rejoin(port, **options):
    """Leave the launcher's world, and make one as a torchrun script does."""
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("gloo", **options)


def test_a_store_without_libuv_builds_at_once(monkeypatch):
    def rank(port):
        rejoin(port)
        assert_grid_wired(build(2)[1])
        dist.barrier()

    monkeypatch.setenv("USE_LIBUV", "0")
    run_on_ranks(rank, 4, args=(free_port(),), timeout=90)


def test_the_wait_for_an_absent_rank_ends_by_the_jobs_timeout(tmp_path):
    def rank():
        store = dist.FileStore(str(tmp_path / "store"), 2)
        rejoin(0, store=store, rank=dist.get_rank(), world_size=2, timeout=timedelta(seconds=4))
        if dist.get_rank() == 1:
            return time.sleep(4)
        with pytest.raises(GridError, match="After 4 s, rank 1 had not arrived"):
            build()

    run_on_ranks(rank, 2, timeout=90)


RESTARTED = """
import os, pathlib, sys, time, torch.distributed as dist
from pgcollection.ranks.agreement import Peers

attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
store, _, size = next(dist.rendezvous("env://"))
peers = Peers(store, rank, size, dist.default_pg_timeout)
if attempt == "0" and rank == 0:  # It dies once rank 1 has voted.
    store.wait(["pgcollection/all/0/1"])
    os._exit(1)
if attempt == "1" and rank == 1:  # Rank 0 arrives first, and finds that vote.
    store.wait(["pgcollection/all/0/verdict"])
print("gathered", peers.gather(attempt), flush=True)
"""


def test_a_job_that_torchrun_restarts_does_not_meet_its_earlier_votes(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    rendezvous = (
        f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --local-addr 127.0.0.1"
    )
    torchrun = f"-m torch.distributed.run {rendezvous} --nproc-per-node 2 --max-restarts 1"
    command = [sys.executable, *torchrun.split(), tmp_path / "job.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.stdout.count("['1', '1']") == done.stdout.count("gathered") == 2, done.stderr

import asyncio
import contextlib
import functools
import inspect
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import mpu, parallel_state
from megatron.core.parallel_state import get_tensor_model_parallel_group
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import moe_utils

import pgcollection
from pgcollection import accessors
from pgcollection.testing import (
    build_test_pg_collection,
    forbid_global_process_groups,
    megatron_on_cpu,
    run_on_ranks,
)
from tiny_gpt import Trainer

TP = "get_tensor_model_parallel_group"
PUBLIC = {
    name: value
    for name, value in vars(parallel_state).items()
    if inspect.isfunction(value) and value.__module__ == parallel_state.__name__ and name[0] != "_"
}


def read_tp():
    return get_tensor_model_parallel_group(check_initialized=False)


def swallow(read=read_tp):
    with contextlib.suppress(Exception):
        read()


def message_of(read, **options):
    with pytest.raises(AssertionError) as caught, forbid_global_process_groups(**options):
        read()
    return str(caught.value)


def test_every_function_of_this_release_is_forbidden_or_known_to_read_nothing():
    harmless = accessors.NOT_READS | accessors.INITIALIZATION_TESTS | accessors.SETTERS.keys()
    reads = PUBLIC.keys() - harmless
    assert len(reads) > 50
    for name in reads:
        assert f": {name} reads the global grid; use " in message_of(PUBLIC[name])


def test_the_error_has_the_accessor_the_place_and_the_field():
    line = read_tp.__code__.co_firstlineno + 1
    expected = f"{__file__}:{line}: {TP} reads the global grid; use pg_collection.tp"
    assert message_of(read_tp) == expected


def imported_inside():
    from megatron.core.parallel_state import get_context_parallel_rank as cp_rank

    cp_rank()


def resolving(pg_collection=None):
    return pgcollection.resolve_process_groups(pg_collection, owner="Layer", required=["tp", "cp"])


@pytest.mark.parametrize(
    ("read", "remedy"),
    [
        (lambda: mpu.get_expert_model_parallel_world_size(), "pg_collection.ep.size()"),
        (imported_inside, "pg_collection.cp.rank()"),
        (functools.partial(mpu.get_data_parallel_group, True), "pg_collection.dp_cp (with GTP"),
        (lambda: mpu.get_amax_reduction_group(), "the tp_dp group of"),
        (lambda: mpu.is_pipeline_first_stage(), "pg_collection.pp.rank() == 0"),
        (lambda: mpu._MODEL_PARALLEL_GROUP, "pg_collection.mp"),
        (lambda: ProcessGroupCollection.use_mpu_process_groups(["pp"]), "the caller, with pp"),
        (resolving, "the caller, with tp, cp"),
    ],
)
def test_each_way_of_reading_is_caught_in_the_readers_file(read, remedy):
    message = message_of(read)
    assert message.startswith(f"{__file__}:")
    assert remedy in message


def in_thread():
    thread = threading.Thread(target=swallow)
    thread.start()
    thread.join()


@pytest.mark.parametrize("hide", [swallow, in_thread, lambda: run_on_ranks(swallow, 2)])
def test_a_swallowed_read_is_raised_at_exit(hide):
    message = message_of(hide)
    assert "the error was caught" in message
    assert message.count(TP) == 1


def test_a_swallowed_read_is_noted_on_the_error_that_it_led_to():
    with pytest.raises(KeyError) as caught, forbid_global_process_groups():
        swallow()
        raise KeyError
    assert TP in caught.value.__notes__[0]


@pytest.mark.parametrize("leave", [sys.exit, pytest.skip], ids=["exit", "skip"])
def test_a_quiet_way_out_does_not_hide_a_swallowed_read(leave):
    def leave_after(read):
        with pytest.raises(BaseException) as caught, forbid_global_process_groups():
            read()
            leave()
        return caught.value

    assert TP in str(leave_after(swallow))
    assert not isinstance(leave_after(lambda: None), Exception)


def test_allowed_reads_work_with_all_that_they_call():
    def allowed():
        mpu.initialize_model_parallel()
        with forbid_global_process_groups(allow=["get_tensor_model_parallel_world_size"]):
            assert mpu.get_tensor_model_parallel_world_size() == 1
        with forbid_global_process_groups(forbid_stage_predicates=False):
            assert mpu.is_pipeline_last_stage()
        with forbid_global_process_groups(forbid_shim=False), pytest.warns(FutureWarning):
            assert ProcessGroupCollection.use_mpu_process_groups().tp is resolving().tp
        return message_of(read_tp, forbid_shim=False, forbid_stage_predicates=False)

    assert TP in run_on_ranks(allowed, 1)[0]


def test_setting_up_binding_and_the_buffer_are_not_reads():
    @forbid_global_process_groups()
    def keep_house():
        for initialize in (mpu.initialize_model_parallel, pgcollection.initialize_model_parallel):
            initialize()
            assert mpu.model_parallel_is_initialized()
            groups, extras = pgcollection.build_process_group_collection()
            with pgcollection.use_process_groups(groups, extras):
                assert mpu.get_global_memory_buffer() is pgcollection.get_global_memory_buffer()
            assert resolving(groups) is groups
            mpu.destroy_model_parallel()

    run_on_ranks(keep_house, 1)


def test_the_shim_is_caught_on_either_side_of_patch_megatron():
    def shim():
        return ProcessGroupCollection.use_mpu_process_groups(["tp"])

    def patch_then_shim():
        with pgcollection.patch_megatron():
            shim()

    assert message_of(patch_then_shim).startswith(__file__)
    with pgcollection.patch_megatron():
        assert message_of(shim).startswith(__file__)


def test_the_reads_of_a_patched_function_are_caught():
    def reduce_losses():
        mpu.initialize_model_parallel()
        with megatron_on_cpu(), pgcollection.patch_megatron():
            moe_utils.save_to_aux_losses_tracker("loss", torch.ones(()), 1, 2)
            return message_of(lambda: moe_utils.reduce_aux_losses_tracker_across_ranks())

    (message,) = run_on_ranks(reduce_losses, 1)
    assert "get_pipeline_model_parallel_group reads" in message
    assert not message.startswith(pgcollection.__path__[0])


@pytest.mark.parametrize("options", [{}, {"autospec": True}, {"new": lambda: None}])
def test_a_mocked_accessor_leaves_the_real_one_guarded(options):
    with (
        mock.patch.object(mpu, TP, **options),
        mock.patch.object(ProcessGroupCollection, "use_mpu_process_groups"),
    ):
        with forbid_global_process_groups():
            mpu.get_tensor_model_parallel_group()
        assert TP in message_of(read_tp)


def test_a_read_in_compiled_code_is_caught_or_allowed():
    @torch.compile(backend="eager")
    def forward(x):
        return x + mpu.get_tensor_model_parallel_world_size()

    def rank():
        mpu.initialize_model_parallel()
        call = functools.partial(forward, torch.ones(1))
        cold = message_of(call)
        assert call() == 2
        with forbid_global_process_groups(allow=["get_tensor_model_parallel_world_size"]):
            assert call() == 2
        return cold, message_of(call)

    first = inspect.unwrap(forward).__code__.co_firstlineno
    # torch 2.6 gives the code before a graph break the function's first line.
    places = [f"{__file__}:{line}: " for line in (first + 2, first)]
    for message in run_on_ranks(rank, 1)[0]:
        assert message.partition("get_tensor_model_parallel_world_size reads")[0] in places


def test_code_that_was_compiled_under_the_guard_compiles_whole_after_it():
    def forward(x):
        return x + get_tensor_model_parallel_group().size()

    def rank():
        mpu.initialize_model_parallel()
        with forbid_global_process_groups(allow=[TP]):
            torch.compile(forward, backend="eager")(torch.ones(1))
        torch.compiler.reset()
        return torch.compile(forward, backend="eager", fullgraph=True)(torch.ones(1))

    assert run_on_ranks(rank, 1) == [2]


def test_it_nests_and_restores_everything():
    def state():
        functions = {name: (f.__code__, dict(vars(f))) for name, f in PUBLIC.items()}
        return functions, type(parallel_state), inspect.signature(get_tensor_model_parallel_group)

    before, guard = state(), forbid_global_process_groups()
    with pytest.raises(AssertionError, match=TP), guard:
        with guard:
            assert inspect.signature(get_tensor_model_parallel_group) == before[-1]
        with forbid_global_process_groups(allow=[TP]):
            read_tp()
    assert state() == before
    assert read_tp() is None
    with guard:
        pass


def test_as_a_decorator():
    async def later():
        await asyncio.sleep(0)
        read_tp()

    guard = forbid_global_process_groups()
    assert guard(lambda number: number + 1)(1) == 2
    for call in (guard(swallow), lambda: asyncio.run(guard(later)())):
        with pytest.raises(AssertionError, match=TP):
            call()
    for unguardable in (Trainer, lambda: (yield)):
        with pytest.raises(TypeError, match="`with` block"):
            guard(unguardable)


def test_a_mistake_in_allow_is_refused():
    with pytest.raises(TypeError, match="list of names"):
        forbid_global_process_groups(allow=TP)
    with pytest.raises(ValueError, match=f"Did you mean '{TP}'"):
        forbid_global_process_groups(allow=["get_tensor_parallel_group"])


def test_a_test_collection_is_complete_apart_from_the_globals_and_can_be_freed():
    def build():
        mpu.initialize_model_parallel(2)
        stock = ProcessGroupCollection.use_mpu_process_groups()
        before = set(dist.distributed_c10d._world.pg_map)
        groups = build_test_pg_collection(tp=2)
        assert vars(groups).keys() >= vars(stock).keys()
        assert not before & {g for g in vars(groups).values() if isinstance(g, dist.ProcessGroup)}
        pgcollection.validate_process_groups(groups)
        pgcollection.destroy_process_group_collection(groups, None)
        assert set(dist.distributed_c10d._world.pg_map) == before

        twin = pgcollection.testing.new_group_with_same_ranks(stock.tp)
        assert twin is not stock.tp
        return dist.get_process_group_ranks(twin)

    assert run_on_ranks(build, 4) == [[0, 1], [0, 1], [2, 3], [2, 3]]

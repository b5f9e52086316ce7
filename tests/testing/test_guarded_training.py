import re
import sys
from pathlib import Path

import pytest
from megatron.core import parallel_state
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import (
    GPTInferenceWrapper,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import RowParallelLinear, model_parallel_cuda_manual_seed

import pgcollection
from pgcollection.accessors import ACCESSORS
from pgcollection.testing import (
    build_test_pg_collection,
    forbid_global_process_groups,
    megatron_on_cpu,
    run_on_ranks,
)
from tests.groups.oracle import MINOR
from tiny_gpt import Trainer

ROW_OPTIONS = {"bias": False, "input_is_parallel": True, "skip_bias_add": True}


def train(*args):
    trainer = Trainer(*args, sequence_parallel=True, dropout=0.1)
    return [trainer.step() for _ in range(2)]


@pytest.mark.skipif(MINOR < 21, reason="earlier releases still read the globals")
def test_a_sequence_parallel_gpt_trains_under_the_guard_and_matches_stock():
    def guarded_then_stock():
        with forbid_global_process_groups():
            guarded = train(build_test_pg_collection(tp=2))
        assert not parallel_state.is_initialized()
        pgcollection.destroy_global_memory_buffer()
        parallel_state.initialize_model_parallel(2)
        return guarded, train()

    with megatron_on_cpu():
        for guarded, stock in run_on_ranks(guarded_then_stock, 4):
            assert guarded == stock


def accessors_called_by(function):
    """What Python's profiler, a witness apart from the guard, sees enter parallel_state."""
    called = set()

    def profile(frame, event, arg):
        files = (frame.f_code.co_filename, frame.f_back and frame.f_back.f_code.co_filename)
        if event == "call" and files[0] == parallel_state.__file__ != files[1]:
            called.add(frame.f_code.co_name)

    sys.setprofile(profile)
    function()
    sys.setprofile(None)
    return called & ACCESSORS.keys()


@pytest.mark.skipif(MINOR != 16, reason="these are the reads of 0.16")
def test_the_guard_names_each_read_that_0_16_still_makes():
    def allow_one_by_one():
        groups, extras = pgcollection.build_process_group_collection(2)
        found = {}
        with pgcollection.use_process_groups(groups, extras):
            called = accessors_called_by(lambda: train(groups))
            for _ in called:
                guard = forbid_global_process_groups(allow=found)
                with pytest.raises(AssertionError) as caught, guard:
                    train(groups)
                file, name = re.search(r"(\S+):\d+: (\w+) reads", str(caught.value)).groups()
                found[name] = Path(file).name
            with forbid_global_process_groups(allow=found):
                train(groups)
        return found, called

    with megatron_on_cpu():
        found, called = run_on_ranks(allow_one_by_one, 2)[0]
    assert found.keys() == called
    assert found["get_tensor_model_parallel_rank"] == "cross_entropy.py"


def message_under_guard(function, **options):
    with pytest.raises(AssertionError) as caught, forbid_global_process_groups(**options):
        function()
    return str(caught.value)


def test_a_read_inside_megatron_names_the_users_line_and_what_to_pass():
    def rank():
        with pgcollection.use_process_groups(build_test_pg_collection()) as groups:
            (chunk,) = Trainer(groups).model
            model = chunk.module
            calls = {
                "tp_group=": lambda: RowParallelLinear(
                    2, 2, config=model.config, init_method=None, **ROW_OPTIONS
                ),
                "pg_collection=": lambda: GPTModel(model.config, None, 8, 8),
                "tp_rank=": lambda: model_parallel_cuda_manual_seed(0),
                "metadata={'dp_cp_group'": lambda: model.sharded_state_dict(),
            }
            for argument, call in calls.items():
                message = message_under_guard(call, forbid_unavoidable=False)
                line = f"{__file__}:{call.__code__.co_firstlineno}"
                assert f"called at {line}. Pass {argument}" in message
                assert "or write allow=['" in message

    with megatron_on_cpu():
        run_on_ranks(rank, 1)


def test_one_setting_lets_through_what_megatron_reads_of_its_own_accord():
    def rank():
        groups = build_test_pg_collection(ep=2)

        def train_and_describe():
            trainer = Trainer(groups, num_moe_experts=2, mtp_num_layers=1)
            trainer.step()
            trainer.model[0].module.sharded_state_dict(metadata={"dp_cp_group": groups.dp_cp})

        with pgcollection.use_process_groups(groups):
            with forbid_global_process_groups(forbid_unavoidable=False):
                train_and_describe()
            own = message_under_guard(Trainer, forbid_unavoidable=False)
            return message_under_guard(train_and_describe), own

    with megatron_on_cpu():
        megatrons, own = run_on_ranks(rank, 2)[0]
    assert re.search(r"called at \S+tiny_gpt.py:\d+, and no argument prevents it", megatrons)
    assert re.search(r"write allow=\['\w+'\] or forbid_unavoidable=False", megatrons)
    assert re.match(r"\S+tiny_gpt.py:\d+: \w+ reads the global grid; use pg_collection", own)


@pytest.mark.skipif(MINOR < 21, reason="inference took its groups in other ways")
def test_inference_is_told_to_put_the_collection_in_its_config():
    def rank():
        with pgcollection.use_process_groups(build_test_pg_collection()) as groups:
            model, context = Trainer(groups).model[0].module, StaticInferenceContext(1, 16)
            message = message_under_guard(lambda: GPTInferenceWrapper(model, context))
            context.config.pg_collection = groups
            with forbid_global_process_groups():
                GPTInferenceWrapper(model, context)
            return message

    with megatron_on_cpu():
        assert "Pass pg_collection= in the InferenceConfig" in run_on_ranks(rank, 1)[0]

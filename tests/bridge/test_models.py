"""Models are checked when they are built, and run on their own grid. Stock is the oracle."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import (
    get_cuda_rng_tracker,
    model_parallel_cuda_manual_seed,
)
from megatron.core.transformer import TransformerConfig

import tiny_gpt
from pgcollection import (
    GridError,
    build_process_group_collection,
    check_replicas,
    destroy_process_group_collection,
    initialize_model_parallel,
    patch_megatron,
    use_process_groups,
    validate_process_groups,
)
from pgcollection.testing import forbid_global_process_groups, megatron_on_cpu, run_on_ranks
from tests.fake_backend import fake_world
from tests.groups.oracle import recorded_calls, reset_globals
from tiny_gpt import Trainer


@pytest.fixture(autouse=True)
def _on_cpu():
    with megatron_on_cpu():
        yield


def steps(*groups, **settings):
    trainer = Trainer(*groups, **settings)
    return [trainer.step() for _ in range(2)]


def on_stock(grid, run):
    parallel_state.initialize_model_parallel(**grid)
    result = run()
    reset_globals()
    parallel_state.destroy_global_memory_buffer()
    return result


TP2_PP2 = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
EXPERT_BIAS = {
    "num_moe_experts": 4,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
}


def test_a_model_on_its_own_collection_needs_no_global_grid_and_ignores_another():
    def rank():
        interleaved = {"virtual_pipeline_model_parallel_size": 2}
        layout = {"pipeline_model_parallel_layout": "Et|t|tt|tmL", "num_layers": 5}
        cases = [
            (TP2_PP2, {"mtp_num_layers": 1}),
            (TP2_PP2 | interleaved, {"mtp_num_layers": 1} | interleaved | layout),
            ({"expert_model_parallel_size": 2}, EXPERT_BIAS),
        ]
        expected = [on_stock(grid, lambda s=settings: steps(**s)) for grid, settings in cases]
        with patch_megatron():
            built = [build_process_group_collection(**grid)[0] for grid, _ in cases]
            for _ in ("no global grid", "another"):
                for groups, (_, settings), stock in zip(built, cases, expected, strict=True):
                    assert steps(groups, **settings) == stock
                if not parallel_state.is_initialized():
                    parallel_state.initialize_model_parallel(4)
            assert parallel_state.get_tensor_model_parallel_world_size() == 4

    run_on_ranks(rank, 4, timeout=400)


def test_dropout_is_refused_on_a_random_state_that_serves_another_grid():
    def rank():
        alone = on_stock({"tensor_model_parallel_size": 2}, lambda: steps(dropout=0.1))
        with patch_megatron():
            tensor, data = (build_process_group_collection(tp)[0] for tp in (2, 1))
            reference = Trainer(data)
            actor = Trainer(tensor, dropout=0.1)
            assert [(actor.step(), reference.step())[0] for _ in alone] == alone
            critic = Trainer(data, dropout=0.1)
            for run in (actor.step, lambda: loss_of(actor.model[0])):
                with pytest.raises(GridError, match=r"trains with dropout.* use_process_groups"):
                    run()
            critic.step()
            loss_of(actor.model[0].eval())
            actor.model[0].train()
            tiny_gpt._seed(0, tensor)
            actor.step()
            with pytest.raises(GridError, match="trains with dropout"):
                critic.step()

    run_on_ranks(rank, 2, timeout=300)


@pytest.mark.parametrize(
    ("own", "bound", "settings"),
    [
        ({"tensor_model_parallel_size": 2}, {}, {}),
        ({}, {"tensor_model_parallel_size": 2}, {}),
        ({"expert_model_parallel_size": 2}, {}, {"num_moe_experts": 2}),
    ],
    ids=["shards", "replicas", "experts"],
)
def test_a_model_seeded_from_the_globals_starts_as_it_does_alone(own, bound, settings, monkeypatch):
    def weights(*groups):
        """Of two models that are built in turn, as the chunks of a pipeline are."""
        first = Trainer(*groups, **settings)
        with monkeypatch.context() as patch:
            patch.setattr(tiny_gpt, "_seed", lambda seed, groups: None)
            second = Trainer(*groups, **settings)
        return [[p.tolist() for p in each.model[0].parameters()] for each in (first, second)]

    def rank():
        alone = on_stock(own, weights)
        initialize_model_parallel(**bound)
        groups, _ = build_process_group_collection(**own)
        assert weights(groups) == alone and alone[0] != alone[1]
        untouched = tracked_states()
        model_parallel_cuda_manual_seed(0)
        assert tracked_states() == untouched
        with pytest.raises(GridError, match="trains with dropout"):
            Trainer(groups, dropout=0.1, **settings).step()

    def tracked_states():
        return {name: s.tolist() for name, s in get_cuda_rng_tracker().get_states().items()}

    monkeypatch.setattr(tiny_gpt, "_seed", lambda seed, _: model_parallel_cuda_manual_seed(seed))
    run_on_ranks(rank, 2, timeout=300)


@pytest.mark.parametrize("way", ["set_states", "an override", "unwatched"])
def test_seeds_that_the_program_has_put_right_are_left_alone(way, monkeypatch):
    def rank():
        alone = on_stock({"tensor_model_parallel_size": 2}, lambda: steps(seed=7, dropout=0.1))
        parallel_state.initialize_model_parallel()
        groups, _ = build_process_group_collection(2)
        seed, tracker = tiny_gpt._seed, get_cuda_rng_tracker()
        with patch_megatron():
            if way == "an override":
                parallel_state.set_tensor_model_parallel_rank(groups.tp.rank())
                model_parallel_cuda_manual_seed(7)
                parallel_state.set_tensor_model_parallel_rank(None)
            else:
                seed(7, groups)
                states = tracker.get_states()
                model_parallel_cuda_manual_seed(1)
        if way == "set_states":
            torch.cuda.manual_seed(7)
            tracker.set_states(states)
        elif way == "unwatched":
            seed(7, groups)
        monkeypatch.setattr(tiny_gpt, "_seed", lambda seed, groups: None)
        with patch_megatron():
            assert steps(groups, seed=7, dropout=0.1) == alone

    run_on_ranks(rank, 2, timeout=300)


def test_a_collection_with_fewer_axes_shares_the_random_state_of_its_grid():
    def rank():
        initialize_model_parallel(expert_model_parallel_size=2)
        experts = Trainer(dropout=0.1, num_moe_experts=2)
        few = ProcessGroupCollection.use_mpu_process_groups(["tp", "pp", "cp", "embd"])
        config = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=4)
        dense = GPTModel(config, get_gpt_layer_local_spec(), 64, 16, pg_collection=few)
        for _ in range(2):
            experts.step()
            loss_of(dense)

    run_on_ranks(rank, 2, timeout=300)


def optimizer_for(trainer, names, **others):
    fields = {name: getattr(trainer.groups, name) for name in names.split()}
    given = {"use_gloo_process_groups": False}
    given["pg_collection"] = ProcessGroupCollection(**fields, **others)
    return get_megatron_optimizer(OptimizerConfig(lr=1e-2), trainer.model, **given)


def test_an_optimizer_takes_a_collection_that_lacks_only_what_it_does_not_use():
    def rank():
        def outcome(grid, settings, names, **others):
            """Whether it is refused, and else whether it trains as the whole collection does."""
            groups, _ = build_process_group_collection(**grid)
            expected, trainer = steps(groups, **settings), Trainer(groups, **settings)
            try:
                trainer.optimizer = optimizer_for(trainer, names, **others)
            except GridError as error:
                return str(error).splitlines()[1]
            return [trainer.step() for _ in expected] == expected

        tp, ep = {"tensor_model_parallel_size": 2}, {"expert_model_parallel_size": 2}
        moe, per_token = {"num_moe_experts": 2}, {"calculate_per_token_loss": True}
        with patch_megatron():
            groups, _ = build_process_group_collection(2)
            with pytest.raises(GridError, match="token counts"):
                optimizer_for(Trainer(groups, **per_token), "dp mp", expt_dp=None, tp_ep_pp=None)
            return [
                outcome({}, {}, "dp mp", expt_dp=None, tp_ep_pp=None),
                outcome(tp, {}, "tp pp dp dp_cp", mp=None, expt_dp=None, tp_ep_pp=None),
                outcome({}, moe, "dp dp_cp mp expt_dp", tp_ep_pp=None),
                outcome({}, {}, "dp dp_cp", mp=None, expt_dp=None, tp_ep_pp=None),
                outcome(ep, moe, "dp dp_cp mp expt_dp ep expt_tp pp", tp_ep_pp=groups.dp),
            ]

    *healthy, whole_job, too_small = run_on_ranks(rank, 2, timeout=400)[0]
    assert healthy == [True, True, True]
    assert whole_job == "  - mp is None, which torch reads as the whole job"
    assert too_small.startswith("  - tp_ep_pp (rank 0) must have as many ranks as")


def loss_of(model):
    tokens = torch.arange(16)[None]
    future = torch.ones(1, 1, 16, 16).triu(1).bool()
    return model(tokens, tokens, future, labels=tokens + 1).mean()


def test_the_grid_follows_a_model_into_a_backward_pass_of_the_users_own():
    def sizes_seen(model, fails=False):
        """By the model's last backward node, and meanwhile by a thread of the user's."""
        seen = []

        def look(*_):
            seen.append(parallel_state.get_tensor_model_parallel_world_size())

        def hook(gradient):
            look()
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
            if fails:
                raise KeyError

        weight = model.decoder.layers[0].mlp.linear_fc1.weight
        return seen, weight.register_hook(hook)

    def rank():
        initialize_model_parallel()
        own = Trainer(build_process_group_collection(2)[0]).model[0].module
        on_globals = Trainer().model[0].module
        (own_sizes, handle), (global_sizes, _) = sizes_seen(own), sizes_seen(on_globals)
        (loss_of(on_globals) + loss_of(own)).backward()
        assert (own_sizes, global_sizes) == ([2, 1], [1, 1])
        handle.remove()
        sizes_seen(own, fails=True)
        with pytest.raises(KeyError):
            loss_of(own).backward()
        assert parallel_state.get_tensor_model_parallel_world_size() == 1

        def reads_the_globals(*_):
            parallel_state.get_tensor_model_parallel_group()

        own.register_forward_hook(reads_the_globals)
        with (
            pytest.raises(AssertionError, match="reads the global"),
            forbid_global_process_groups(),
        ):
            loss_of(own)

    run_on_ranks(rank, 2, timeout=300)


def test_another_threads_model_does_not_lend_its_grid_to_a_backward_pass():
    def rank():
        initialize_model_parallel()
        own, trainer = Trainer(build_process_group_collection(2)[0]).model[0].module, Trainer()
        inside, done, seen = threading.Event(), threading.Event(), set()
        own.register_forward_hook(lambda *_: inside.set() or (done.wait(60) and None))
        thread = threading.Thread(target=torch.no_grad()(loss_of), args=(own,))
        thread.start()
        inside.wait(60)
        size = parallel_state.get_tensor_model_parallel_world_size
        next(trainer.model[0].parameters()).register_hook(lambda _: seen.add(size()))
        trainer.step()
        done.set()
        thread.join()
        assert seen == {1}

    run_on_ranks(rank, 2, timeout=300)


def test_each_grid_has_its_own_record_of_cuda_graphs_and_threads_must_take_turns():
    def warm_up(model, during=lambda: None):
        """How many steps the wrapper had counted, and the size that its step saw."""

        def step(**_):
            during()
            size = parallel_state.get_tensor_model_parallel_world_size()
            return FullCudaGraphWrapper.curr_iteration["training"], size

        options = {"data_iterator": None, "num_microbatches": 1, "seq_length": 1}
        return FullCudaGraphWrapper(step, 99)(model=model, forward_only=False, **options)

    def rank():
        with patch_megatron(), ThreadPoolExecutor(1) as pool:
            one, two = (Trainer(build_process_group_collection(tp)[0]).model for tp in (1, 2))
            assert [warm_up(model) for model in (one, one, two)] == [(0, 1), (1, 1), (0, 2)]
            assert FullCudaGraphWrapper.curr_iteration["training"] == 0
            with pytest.raises(GridError, match="cannot run while the thread MainThread"):
                warm_up(one, lambda: pool.submit(warm_up, two).result())

    run_on_ranks(rank, 2, timeout=300)


def test_a_model_may_outlive_its_grid_and_an_optimizer_is_not_kept():
    def rank():
        with patch_megatron():
            groups = parallel_state.initialize_model_parallel()
            trainer = Trainer()
            model, optimizer = trainer.model[0].module, weakref.ref(trainer.optimizer)
            loss = loss_of(model).item()
            destroy_process_group_collection(groups, None)
            parallel_state.initialize_model_parallel()
            assert loss_of(model).item() == loss
            del trainer, model
            gc.collect()
            assert optimizer() is None

    run_on_ranks(rank, 1, timeout=300)


def test_a_model_in_the_block_of_another_grid_raises_and_names_both():
    def rank():
        tensor, data, twin = (build_process_group_collection(tp) for tp in (2, 1, 2))
        with use_process_groups(*tensor):
            trainer = Trainer()
            expected = loss_of(trainer.model[0])
        both = r"grid with tp 2 \(ranks 0-1\) and dp 1 .* whose grid has tp 1 .* and dp 2"
        compiled = torch.compile(trainer.model[0].module)
        for run in (trainer.step, lambda: loss_of(trainer.model[0]), lambda: loss_of(compiled)):
            with pytest.raises(GridError, match=both), use_process_groups(*data):
                run()
        with use_process_groups(*twin):  # The same ranks give the same numbers.
            Trainer()  # For its seeding.
            assert loss_of(trainer.model[0]) == expected

    run_on_ranks(rank, 2, timeout=300)


def test_two_interleaved_stages_are_right_with_the_default_sends():
    def rank():
        grid = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
        right = on_stock(grid, steps)
        with patch_megatron():
            parallel_state.initialize_model_parallel(**grid)
            defaults = {"batch_p2p_comm": True, "overlap_p2p_comm": False}
            assert steps(**defaults) == right
            variable = {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}
            assert steps(**defaults, **variable) == right

    run_on_ranks(rank, 2, timeout=300)


def test_experts_with_a_tensor_parallelism_of_their_own_do_not_drift():
    def rank():
        grid = build_process_group_collection(2, expert_tensor_parallel_size=1)
        with use_process_groups(*grid):
            trainer = Trainer(num_moe_experts=4)
            validate_process_groups(grid[0], trainer.config)
            history = [trainer.step() for _ in range(2)]
            check_replicas(trainer.model, grid[0])
            (model,) = trainer.model
            elements = 0
            for name, parameter in model.named_parameters():
                parameter.main_grad.fill_(1)
                is_split = (
                    getattr(parameter, "tensor_model_parallel", False) and "experts" not in name
                )
                elements += parameter.numel() * (2 if is_split else 1)
            trainer.optimizer.prepare_grads()
            assert float(trainer.optimizer.get_grad_norm()) == pytest.approx(elements**0.5)
        assert history[1] < history[0]

    run_on_ranks(rank, 2, timeout=300)


@pytest.mark.parametrize("rank", range(4))
def test_an_mtp_stage_outside_embd_is_refused_on_every_rank(rank):
    settings = {"pipeline_model_parallel_layout": "Et|t|tm|L", "mtp_num_layers": 1, "num_layers": 3}
    with fake_world(rank, 4), recorded_calls():
        grid = build_process_group_collection(1, 4)
        with pytest.raises(GridError, match="stage 2, which is outside"), use_process_groups(*grid):
            Trainer(**settings)
        groups, _ = build_process_group_collection(1, 4, get_embedding_ranks=lambda r: [0, 2, 3])
        validate_process_groups(groups, config(groups, **settings))


def config(groups, **settings):
    sizes = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 4}
    made = TransformerConfig(
        **sizes | {name: settings.pop(name) for name in list(settings) if "moe_" not in name},
        tensor_model_parallel_size=groups.tp.size(),
        pipeline_model_parallel_size=groups.pp.size(),
        pipeline_dtype=torch.float32,
    )
    vars(made).update(settings)  # Its constructor would ask for the dispatcher's library.
    return made


@pytest.fixture
def world():
    with fake_world(2, 4), recorded_calls():
        yield
    reset_globals()


def test_validation_names_the_amax_group_unless_the_model_will_get_its_own(world):
    grid = groups, _ = build_process_group_collection(1, 2)
    delayed = config(groups, fp8="hybrid")
    with pytest.raises(GridError, match=r"amax over ranks 0-3, .* Call patch_megatron"):
        validate_process_groups(groups, delayed)
    validate_process_groups(groups, config(groups, fp8="hybrid", fp8_recipe="blockwise"))
    with patch_megatron():
        validate_process_groups(groups, delayed)
    with use_process_groups(*grid):
        validate_process_groups(groups, delayed)
    parallel_state.destroy_global_memory_buffer()
    parallel_state.initialize_model_parallel(1, 2)
    validate_process_groups(groups, delayed)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"order": "dp-tp-cp-ep-pp"}, "tp is ranks 0, 2"),
        ({"rank_offset": 1, "local_world_size": 2}, "tp is ranks 1-2, and it covers a part"),
    ],
)
def test_userbuffers_are_refused_where_they_would_meet_the_wrong_peers(world, layout, cause):
    grid = build_process_group_collection(2, **layout)
    with pytest.raises(GridError, match=cause), use_process_groups(*grid):
        Trainer(tp_comm_overlap=True, sequence_parallel=True)


@pytest.mark.parametrize(
    ("settings", "resource"),
    [
        ({"tp_comm_overlap": True}, "userbuffers"),
        ({"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "ncclep"}, "ncclep"),
    ],
)
def test_what_a_process_has_once_serves_one_grid_at_a_time(world, settings, resource):
    first, second = build_process_group_collection(2), build_process_group_collection(4)
    claimant = config(first[0], **settings)
    validate_process_groups(first[0], claimant)
    validate_process_groups(first[0], config(first[0], **settings))
    with pytest.raises(GridError, match=resource):
        validate_process_groups(second[0], config(second[0], **settings))
    destroy_process_group_collection(*first)
    validate_process_groups(second[0], config(second[0], **settings))


def test_a_timeout_update_reaches_every_grid_also_from_a_partial_one():
    def seconds(group):
        return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()

    def rank():
        with patch_megatron():
            parallel_state.initialize_model_parallel(3)
            second, extras = build_process_group_collection()
            parallel_state.update_pg_timeout(timedelta(seconds=501))
            groups = [dist.group.WORLD, parallel_state.get_tensor_model_parallel_group()]
            groups += [second.dp, extras.dp_gloo]
            assert set(map(seconds, groups)) == {501}
            partial = build_process_group_collection(2, rank_offset=1, local_world_size=2)
            if dist.get_rank() > 0:
                with use_process_groups(*partial):
                    parallel_state.update_pg_timeout(timedelta(seconds=502))
                assert set(map(seconds, [*groups, partial[0].tp])) == {502}
            dist.barrier()
            destroy_process_group_collection(*partial)
            parallel_state.update_pg_timeout(timedelta(seconds=503))
            assert set(map(seconds, groups)) == {503}
            dist.barrier()

    run_on_ranks(rank, 3, timeout=200)

import inspect
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, process_groups_config
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.process_groups_config import ProcessGroupCollection

import pgcollection
from pgcollection import ProcessGroupFallbackWarning, require_process_groups, resolve_process_groups
from pgcollection.compat.megatron import release
from pgcollection.testing import run_on_ranks
from tests.fake_backend import fake_world
from tests.groups.oracle import recorded_calls, reset_globals


@pytest.fixture
def groups():
    with fake_world(2, 4), recorded_calls():
        yield pgcollection.build_process_group_collection(2, 2)[0]


@pytest.fixture
def global_grid():
    with fake_world(2, 8):
        with recorded_calls():
            parallel_state.initialize_model_parallel(2, 4)
        yield
    reset_globals()


def resolve(pg_collection, names, *, owner):
    resolved = resolve_process_groups(pg_collection, owner=owner, required=names)
    assert resolved is pg_collection
    return tuple(getattr(resolved, name) for name in names)


both = pytest.mark.parametrize("take", [require_process_groups, resolve])


@both
def test_groups_come_in_the_order_asked_and_none_passes(take, groups):
    with warnings.catch_warnings(action="error"):
        assert take(groups, ["pp", "pos_embd", "tp"], owner="f") == (groups.pp, None, groups.tp)
        assert take(groups, (), owner="f") == ()


@both
def test_every_missing_field_is_named(take, groups):
    del groups.dp_cp, groups.mp
    groups.embd = dist.GroupMember.NON_GROUP_MEMBER
    with pytest.raises(
        ValueError, match=r"^Loss .*dp_cp, mp are not set; .*sentinel stands in embd"
    ):
        take(groups, ("dp_cp", "tp", "embd", "mp"), owner="Loss")


@both
def test_misuse_says_what_to_pass(take, groups):
    with pytest.raises(ValueError, match=r"unknown group 'expert_dp'. Did you mean 'expt_dp'"):
        take(groups, ("expert_dp",), owner="f")
    with pytest.raises(TypeError, match=r"as in \('tp',\)"):
        take(groups, "tp", owner="f")
    multi = getattr(
        process_groups_config, "MultiModuleProcessGroupCollection", types.SimpleNamespace
    )
    with pytest.raises(TypeError, match=r"multi-module.*pg_collection\['llm'\]"):
        take(multi(module_pgs={"llm": groups}), ("tp",), owner="f")
    with pytest.raises(TypeError, match=r"but got tuple. Pass the first"):
        take((groups, None), ("tp",), owner="f")


def test_no_collection_is_an_error_for_require():
    with pytest.raises(ValueError, match=r"^Loss needs the process groups tp, dp, but"):
        require_process_groups(None, ("tp", "dp"), owner="Loss")


@both
def test_the_gtp_spanning_fields_work_on_every_release(take, groups):
    assert take(ProcessGroupCollection(dp=groups.dp), ["dp_gtp_remat"], owner="f") == (groups.dp,)
    with_gtp = ProcessGroupCollection(dp=groups.dp)
    with_gtp.gtp_remat = groups.tp
    with pytest.raises(ValueError, match="dp_gtp_remat is not set"):
        take(with_gtp, ["dp_gtp_remat"], owner="f")


def layer(pg_collection=None, required=("tp", "embd")):
    return resolve_process_groups(
        pg_collection, owner="layer", required=required, deprecated_in="1.2", removed_in="2.0"
    )


def test_the_fallback_holds_just_what_stock_would_give(global_grid):
    with pytest.warns(FutureWarning, match=r"^layer .* tp, embd .*Pass pg_collection=.*1\.2.*2\.0"):
        fallback = layer()
    assert type(fallback) is ProcessGroupCollection
    assert vars(fallback) == {"tp": parallel_state.get_tensor_model_parallel_group(), "embd": None}
    with pytest.warns(ProcessGroupFallbackWarning):
        everything = layer(required=list(release.collection_fields()))
        assert (
            layer(required={"dp_gtp_remat"}).dp_gtp_remat
            is parallel_state.get_data_parallel_group()
        )
    assert vars(everything) == vars(ProcessGroupCollection.use_mpu_process_groups())


@pytest.mark.parametrize("required", [("tp",), ("embd",)])
def test_with_no_globals_the_error_gives_both_remedies(required):
    with pytest.raises(
        RuntimeError, match=r"^layer .*Pass pg_collection=.*initialize_model_parallel"
    ):
        layer(required=required)


class Module(torch.nn.Module):
    @torch.no_grad()
    def forward(self, pg_collection=None):
        return layer(pg_collection)


@pytest.mark.parametrize("callee", [layer, Module()])
def test_the_warning_points_at_the_call_that_left_the_argument_out(global_grid, callee):
    with warnings.catch_warnings(record=True, action="default") as caught:
        line = inspect.currentframe().f_lineno
        for _ in range(3):
            callee()
            callee()
    assert [(w.filename, w.lineno - line) for w in caught] == [(__file__, 2), (__file__, 3)]


def test_as_an_error_it_raises_where_it_warned_before(global_grid):
    raised = 0
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            try:
                layer()
            except ProcessGroupFallbackWarning:
                raised += 1
            warnings.simplefilter("error", ProcessGroupFallbackWarning)
    assert (len(caught), raised) == (1, 2)


def test_every_rank_warns():
    def rank():
        pgcollection.initialize_model_parallel(share_communicators=True)
        with warnings.catch_warnings(record=True, action="default") as caught:
            layer()
        return len(caught)

    assert run_on_ranks(rank, 2, timeout=60) == [1, 1]


def test_a_collection_causes_no_graph_break():
    def rank():
        groups, _ = pgcollection.build_process_group_collection(create_gloo_process_groups=False)

        @torch.compile(backend="eager", fullgraph=True)
        def forward(x, pg_collection):
            resolved = resolve_process_groups(pg_collection, owner="f", required=("tp", "embd"))
            dp, spanning = require_process_groups(resolved, ["dp", "dp_gtp_remat"], owner="f")
            for names in (["tp"], ["tp", "pp", "pos_embd"], ["tp", "pp", "dp_cp_gtp_remat"]):
                x = x * require_process_groups(resolved, names, owner="f")[0].size()
            return x * dp.size() + spanning.size() + resolved.tp.size()

        return forward(torch.ones(1), groups).item()

    assert run_on_ranks(rank, 2, timeout=120) == [5, 5]


def test_the_buffer_is_lazy_and_shared_with_megatron():
    for _ in range(2):
        pgcollection.destroy_global_memory_buffer()
    buffer = pgcollection.get_global_memory_buffer()
    assert buffer is parallel_state.get_global_memory_buffer()
    assert buffer is pgcollection.get_global_memory_buffer()
    parallel_state.destroy_global_memory_buffer()
    assert pgcollection.get_global_memory_buffer() is not buffer
    pgcollection.destroy_global_memory_buffer()
    with pytest.raises(AssertionError):
        parallel_state.get_global_memory_buffer()


@pytest.mark.skipif("gtp_remat" in release.collection_fields(), reason="the release has the field")
def test_a_field_of_a_later_release_is_refused_as_such(groups):
    with pytest.raises(ValueError, match=r"'gtp_remat', a field of megatron-core 0\.19"):
        require_process_groups(groups, ["gtp_remat"], owner="f")


@both
@pytest.mark.parametrize("names", [["tp"], ["tp", "pp"], ["tp", "pp", "dp"]], ids=len)
def test_a_number_is_neither_a_collection_nor_a_group(take, names, groups):
    with pytest.raises(TypeError, match="but got int"):
        take(2, names, owner="f")
    for size in (2, True, 2.0, "2"):
        groups.tp = size
        with pytest.raises(TypeError, match=f"stands in tp={size!r}") as caught:
            take(groups, names, owner="f")
        assert isinstance(caught.value, ValueError)


def test_a_fallback_causes_no_graph_break_and_follows_the_globals():
    @torch.compile(backend="eager", fullgraph=True)
    def forward(x):
        (tp,) = require_process_groups(layer(), ["tp"], owner="forward")
        return x * tp.size() * layer().tp.size()

    def rank():
        results = []
        for size in (1, 2):
            pgcollection.initialize_model_parallel(size, create_gloo_process_groups=False)
            with pytest.warns(ProcessGroupFallbackWarning):
                results.append(forward(torch.ones(())).item())
            parallel_state.destroy_model_parallel()
        return results

    assert run_on_ranks(rank, 2, timeout=120) == [[1, 4]] * 2


@pytest.mark.skipif(
    not hasattr(process_groups_config, "warn_global_process_group_fallback"),
    reason="the release does not warn of its fallbacks",
)
def test_the_documented_filter_covers_megatrons_own_warning_and_no_other(global_grid):
    process_groups_config._warned_global_process_group_fallbacks.clear()
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", ProcessGroupFallbackWarning)
        warnings.warn("Something else is deprecated.", FutureWarning, stacklevel=1)
        with pytest.raises(FutureWarning, match="RotaryEmbedding was called without `cp_group`"):
            RotaryEmbedding(8, 1.0, use_cpu_initialization=True)
    assert not issubclass(FutureWarning, ProcessGroupFallbackWarning)

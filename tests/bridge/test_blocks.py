"""Blocks of `use_process_groups` in generators, tasks and threads."""

import asyncio
import contextlib
import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker

from pgcollection import (
    GridError,
    build_process_group_collection,
    destroy_process_group_collection,
    use_process_groups,
)
from pgcollection.testing import run_on_ranks
from tests.fake_backend import fake_world
from tests.groups.oracle import recorded_calls, reset_globals

tp_size = parallel_state.get_tensor_model_parallel_world_size


@pytest.fixture
def grids():
    with fake_world(0, 4), recorded_calls():
        yield build_process_group_collection(2), build_process_group_collection(4)
        assert not parallel_state.is_initialized()
    reset_globals()


def place(function):
    """Where the function enters its block."""
    lines, first = inspect.getsourcelines(function)
    offset = next(n for n, line in enumerate(lines) if "use_process_groups(" in line)
    return f"{__file__}:{first + offset}"


def assert_names(caught, *functions):
    assert all(place(function) in str(caught.value) for function in functions)


def sizes(grid):
    with use_process_groups(*grid):
        yield tp_size()
        yield tp_size()


def other_sizes(grid):
    with use_process_groups(*grid):
        yield tp_size()


def size_in(grid):
    with use_process_groups(*grid):
        return tp_size()


def test_generators_that_take_turns_on_two_grids_raise(grids):
    first, second = sizes(grids[0]), other_sizes(grids[1])
    assert (next(first), next(second)) == (2, 4)
    with pytest.raises(GridError, match="ended before") as caught:
        next(first)
    assert "a task paused" in str(caught.value.__context__)
    assert_names(caught, sizes, other_sizes)
    assert list(second) == []


def test_the_consumer_of_a_paused_generator_may_use_another_grid(grids):
    assert [(size, size_in(grids[1])) for size in sizes(grids[0])] == [(2, 4)] * 2


@pytest.mark.parametrize("read", [tp_size, get_cuda_rng_tracker])
def test_a_generator_that_is_resumed_on_another_grid_raises(grids, read):
    def reads():
        with use_process_groups(*grids[0]):
            while True:
                try:
                    yield read()
                except GridError as error:
                    yield error

    def resume(generator):
        with use_process_groups(*grids[1]):
            return next(generator)

    with contextlib.closing(reads()) as generator:
        next(generator)
        error = resume(generator)
    assert isinstance(error, GridError)
    assert place(reads) in str(error) and place(resume) in str(error)


def test_generators_on_one_grid_end_in_any_order(grids):
    first, second = sizes(grids[0]), sizes(grids[0])
    assert [next(first), next(second), *first, *second] == [2] * 4


def test_a_block_does_not_run_on_the_grid_of_a_generator_that_it_consumes(grids):
    def steps(grid):
        for _ in range(2):
            try:
                with use_process_groups(*grid), contextlib.suppress(KeyError):
                    size = tp_size()
            finally:
                yield size

    def guarded(grid):
        with use_process_groups(*grid):
            try:
                raise KeyError
            except KeyError:
                yield

    with use_process_groups(*grids[0]):
        assert [(size, tp_size()) for size in steps(grids[1])] == [(4, 2)] * 2
        assert (list(sizes(grids[1])), tp_size()) == ([4, 4], 2)
        for generator in (sizes, guarded):
            for _ in generator(grids[1]):
                assert size_in(grids[0]) == 2
                with pytest.raises(GridError, match="a task paused") as caught:
                    tp_size()
                assert_names(caught, generator)


def test_a_context_manager_of_the_users_own_nests(grids):
    @contextlib.contextmanager
    def on(grid):
        with use_process_groups(*grid):
            yield

    def paused(grid):
        with on(grid):
            yield

    with on(grids[0]), on(grids[1]):
        assert tp_size() == 4
        for _ in paused(grids[0]):
            with pytest.raises(GridError, match="a task paused"):
                tp_size()


@pytest.fixture
def inside_a_block(grids):
    with use_process_groups(*grids[0]):
        yield


def test_a_fixture_is_such_a_context_manager(grids, inside_a_block):
    assert (size_in(grids[1]), tp_size()) == (4, 2)


async def task(grid, pauses):
    with use_process_groups(*grid):
        for _ in range(pauses):
            await asyncio.sleep(0)
        return tp_size()


async def other_task(grid):
    with use_process_groups(*grid):
        await asyncio.sleep(0)


def test_tasks_may_share_a_grid_and_nest_but_not_interleave_two(grids):
    async def nested():
        with use_process_groups(*grids[0]):
            return await task(grids[1], 1), tp_size()

    async def main():
        assert await asyncio.gather(task(grids[0], 1), task(grids[0], 2)) == [2, 2]
        assert await nested() == (4, 2)
        first = asyncio.create_task(task(grids[0], 2))
        await asyncio.sleep(0)
        assert (size_in(grids[1]), await task(grids[1], 0), await first) == (4, 4, 2)
        turns = asyncio.gather(task(grids[0], 1), other_task(grids[1]), return_exceptions=True)
        return await turns

    error, _ = asyncio.run(main())
    assert "a task paused" in str(error.__context__)


def test_a_coroutine_in_another_grids_block_lends_its_grid_to_its_own_tasks_only(grids):
    async def read():
        return tp_size()

    async def parent():
        with use_process_groups(*grids[1]):
            return await asyncio.gather(read(), asyncio.to_thread(tp_size))

    async def main():
        return await asyncio.gather(parent(), read(), return_exceptions=True)

    with use_process_groups(*grids[0]):
        own, sibling = asyncio.run(main())
    assert own == [4, 4]
    assert isinstance(sibling, GridError) and place(parent) in str(sibling)


def test_a_block_that_a_finished_coroutine_left_on_a_stack_is_not_paused(grids):
    async def set_up(stack):
        stack.enter_context(use_process_groups(*grids[0]))

    with contextlib.ExitStack() as stack:
        asyncio.run(set_up(stack))
        assert size_in(grids[1]) == 4


def test_blocks_that_end_out_of_order_name_both_places_and_leave_the_open_one_bound(grids):
    def enter_first(stack):
        stack.enter_context(use_process_groups(*grids[0]))

    def enter_second(stack):
        stack.enter_context(use_process_groups(*grids[1]))

    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        enter_first(first)
        enter_second(second)
        with pytest.raises(GridError, match="ended before") as caught:
            first.close()
        assert_names(caught, enter_first, enter_second)
        assert tp_size() == 4


def test_the_decorator_takes_plain_functions_only(grids):
    async def stream():
        yield

    scope = use_process_groups(*grids[0])
    assert [scope(tp_size)(), scope(scope(tp_size))()] == [2, 2]
    for runs_later in (sizes, task, stream, contextlib.contextmanager(sizes)):
        with pytest.raises(TypeError, match="runs after the call returns"):
            scope(runs_later)


def test_a_second_thread_cannot_enter_another_grid(grids):
    def main():
        with use_process_groups(*grids[0]), ThreadPoolExecutor(1) as pool:
            with pytest.raises(GridError, match="open in the thread MainThread") as caught:
                pool.submit(size_in, grids[1]).result()
            assert_names(caught, main, size_in)
            assert tp_size() == 2

    main()


def test_autograds_thread_may_enter_another_grid_while_its_caller_waits():
    def rank():
        outer, inner, seen = build_process_group_collection(2), build_process_group_collection(), []

        def backward(depth):
            def hook(_):
                if depth:
                    return backward(depth - 1)
                seen.extend([threading.get_ident(), size_in(inner), tp_size()])

            leaf = torch.ones((), requires_grad=True)
            leaf.register_hook(hook)
            leaf.backward()

        with use_process_groups(*outer):
            backward(65)  # On a CPU, only a pass that is nested this deep goes to another thread.
        assert seen[0] != threading.get_ident() and seen[1:] == [1, 2]

    run_on_ranks(rank, 2, timeout=240)  # A process that has used autograd's threads cannot fork.


def test_threads_that_race_on_one_grid_keep_its_extras_and_its_random_stream(grids):
    groups, extras = grids[0]
    start = threading.Barrier(3)

    def draw(own_extras):
        start.wait(30)
        draws = []
        for _ in range(100):
            with use_process_groups(groups, own_extras):
                draws.append(torch.rand((), dtype=torch.float64).item())
                if own_extras:
                    assert parallel_state.get_data_parallel_group_gloo() is extras.dp_gloo
        return draws

    with ThreadPoolExecutor(3) as pool:
        draws = [value for part in pool.map(draw, [extras, None, None]) for value in part]
    assert sorted(draws) == sorted(torch.rand((), dtype=torch.float64).item() for _ in draws)


class ModelGrid:
    """What the model knows of a grid. Its groups outlive the collection that is dropped."""

    def __init__(self, tp):
        self.tp = tp
        self.built = build_process_group_collection(tp, create_gloo_process_groups=False)
        self.groups = dict(vars(self.built[0]))
        self.destroyed, self.stream, self.tracker = False, None, None

    def scope(self):
        if self.built:
            return use_process_groups(*self.built)
        return use_process_groups(ProcessGroupCollection(**self.groups))


def pick(items, number):
    return items[number % len(items)]


numbers, threads = st.integers(0, 5), st.sampled_from([0, 0, 0, 1, 2])


class Blocks(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.stack.callback(reset_globals)
        self.stack.enter_context(fake_world(0, 4))
        self.threads = [self.stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]
        self.grids, self.open = [], []  # An open block is (grid, thread, scope).
        self.outside = torch.Generator().set_state(torch.get_rng_state())

    def teardown(self):
        with self.stack:
            for _, _, scope in reversed(self.open):
                scope.__exit__(None, None, None)

    def bound(self):
        return self.open[-1][0] if self.open else None

    def stream(self):
        return self.bound().stream if self.open else self.outside

    @initialize()
    def build_two(self):
        self.grids += [ModelGrid(2), ModelGrid(4)]

    @precondition(lambda self: len(self.grids) < 4)
    @rule(tp=st.sampled_from([1, 2, 4]))
    def build(self, tp):
        self.grids.append(ModelGrid(tp))

    @rule(number=numbers, thread=threads)
    def enter(self, number, thread):
        grid = pick(self.grids, number)
        scope = grid.scope()
        entry = self.threads[thread].submit(scope.__enter__)
        others_are_in_blocks = any(owner != thread for _, owner, _ in self.open)
        if grid.destroyed or (others_are_in_blocks and grid is not self.bound()):
            assert isinstance(entry.exception(60), GridError)
            return
        entry.result(60)
        if grid.stream is None:
            grid.stream = torch.Generator().set_state(self.stream().get_state())
            grid.tracker = weakref.ref(get_cuda_rng_tracker())
        self.open.append((grid, thread, scope))

    @rule(number=numbers, thread=threads)
    def enter_again(self, number, thread):
        """More entries than exits, so that blocks pile up."""
        self.enter(number, thread)

    @precondition(lambda self: self.open)
    @rule(number=numbers, raises=st.booleans())
    def leave(self, number, raises):
        index = len(self.open) - 1 - number % len(self.open)
        grid, thread, scope = self.open.pop(index)
        error = (KeyError, KeyError(), None) if raises else (None, None, None)
        leaving = self.threads[thread].submit(scope.__exit__, *error)
        covered = any(later is not grid for later, _, _ in self.open[index:])
        own = [each for each, owner, _ in self.open if owner == thread]
        stranded = self.open[index:] and own and own[-1] is not self.bound()
        if covered or stranded:
            assert isinstance(leaving.exception(60), GridError)
        else:
            assert not leaving.result(60)

    @rule(number=numbers)
    def drop(self, number):
        pick(self.grids, number).built = None

    @rule()
    def collect(self):
        gc.collect(1)

    @rule(number=numbers)
    def destroy(self, number):
        grid = pick(self.grids, number)
        if all(grid is not each for each, _, _ in self.open):
            destroy_process_group_collection(ProcessGroupCollection(**grid.groups), None)
            grid.destroyed = True
            if grid.tracker and grid.tracker():
                gc.collect()  # The traceback of a refusal is a cycle.
            assert not (grid.tracker and grid.tracker())

    @invariant()
    def the_newest_block_has_the_globals_the_tracker_and_the_random_state(self):
        assert torch.rand(2).equal(torch.rand(2, generator=self.stream()))
        assert parallel_state.is_initialized() == bool(self.open)
        if grid := self.bound():
            assert parallel_state.get_tensor_model_parallel_group() is grid.groups["tp"]
            assert get_cuda_rng_tracker() is grid.tracker()


TestBlocks = Blocks.TestCase
TestBlocks.settings = settings(max_examples=40, stateful_step_count=30)

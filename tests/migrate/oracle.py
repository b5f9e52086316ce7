"""Run a caller before and after its rewrite, with stock Megatron's accessors as the oracle.

One process plays one rank of a large job on torch's fake backend. Call `compare` in a fork.
"""

import contextlib
import importlib
import inspect
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore

import pgcollection
from pgcollection.testing import forbid_global_process_groups
from tests.migrate import projects

WORLD, RANK = 48, 27
#: On the first grid this rank is in the last stage; on the second, in a middle one.
GLOBAL_GRID = {
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
    "context_parallel_size": 3,
    "expert_model_parallel_size": 4,
    "virtual_pipeline_model_parallel_size": 2,
    "create_gloo_process_groups": False,
}
OTHER_GRID = {
    "tensor_model_parallel_size": 4,
    "pipeline_model_parallel_size": 3,
    "context_parallel_size": 2,
    "expert_model_parallel_size": 2,
    "expert_tensor_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": 2,
    "create_gloo_process_groups": False,
}


def _state():
    return {name: value for name, value in vars(parallel_state).items() if name.isupper()}


class Oracle:
    def __init__(self):
        warnings.simplefilter("ignore")
        sys.dont_write_bytecode = True
        dist.destroy_process_group()
        dist.init_process_group("fake", rank=RANK, world_size=WORLD, store=FakeStore())
        self.states = {"no grid": _state()}
        for name, grid in (("global", GLOBAL_GRID), ("other", OTHER_GRID)):
            with self.state("no grid"):
                parallel_state.initialize_model_parallel(**grid)
                # The fake backend makes no Gloo group. What matters is that it is this grid's.
                parallel_state._DATA_PARALLEL_GROUP_GLOO = parallel_state.get_data_parallel_group()
                self.states[name] = _state()
        self.states["no job"] = self.states["no grid"]
        self.other, _ = pgcollection.build_process_group_collection(**OTHER_GRID)
        self.peers = []
        torch.cuda.synchronize = lambda: None
        dist.batch_isend_irecv = lambda operations: self.peers.append(operations[0].peer) or []

    @contextlib.contextmanager
    def state(self, name):
        vars(parallel_state).update(self.states[name])
        world = dist.GroupMember.WORLD
        dist.GroupMember.WORLD = None if name == "no job" else world
        try:
            yield
        finally:
            dist.GroupMember.WORLD = world

    def compare(self, files, call, *flags, follows=True):
        """``call`` is an expression in m.py, whose ``**given`` is empty or holds the collection.

        Without ``follows``, `fix` may leave the function `f`, but must not migrate it by half.
        """
        with tempfile.TemporaryDirectory() as root:
            projects.write(root, files)
            expected = self.results(root, call)
            took_one = self.takes_collection(root, "f")
            assert projects.run(root, "fix", "--no-respect-gitignore", *flags).status < 2
            if not follows and not took_one and "**given" in call:
                follows = self.takes_collection(root, "f")
            self.check(root, call, expected, flags, follows)

    def results(self, root, call):
        found = {name: self._result(root, call, name) for name in self.states}
        assert found["global"] != "not initialised"
        return found

    def check(self, root, call, expected, flags, follows):
        text = b"\n".join(projects.contents(root).values()).decode()
        for name in ["global"] if flags else ["global", "no grid", "no job"]:
            after = self._result(root, call, name)
            assert after == expected[name], f"{name}: {after} != {expected[name]}\n{text}"
        for name in ("global", "no grid") if follows else ():
            after = self._result(root, call, name, pg_collection=self.other)
            assert after == expected["other"], f"given: {after} != {expected['other']}\n{text}"

    def takes_collection(self, root, name):
        with _importable(root):
            function = getattr(importlib.import_module("m"), name, None)
            return bool(function) and "pg_collection" in inspect.signature(function).parameters

    def _result(self, root, call, state, **given):
        guard = forbid_global_process_groups() if given else contextlib.nullcontext()
        with self.state(state), _importable(root), guard:
            names = vars(importlib.import_module("m")) | {"given": given, "oracle": self}
            self.peers.clear()
            try:
                return _plain(eval(call, names)), list(self.peers)
            except (AssertionError, AttributeError, RuntimeError, ValueError):
                if state in ("global", "other") or given:
                    raise
                return "not initialised"


@contextlib.contextmanager
def _importable(root):
    sys.path.insert(0, root)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(root)
        ours = {path.stem for path in Path(root).iterdir()}
        for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
            del sys.modules[name]


def _plain(value):
    if isinstance(value, dist.ProcessGroup):
        return "group", dist.get_process_group_ranks(value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value

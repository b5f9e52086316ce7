"""The tables of Megatron's group-taking callables, and a trainer that `fix` alone migrates."""

import importlib.metadata
import inspect
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from megatron.core import parallel_state
from megatron.core.models import gpt  # noqa: F401  (imported once, not in every rank)

import pgcollection
from pgcollection.testing import forbid_global_process_groups, megatron_on_cpu, run_on_ranks
from pgcollection_migrate import megatron_tables
from tests.migrate.projects import contents, findings, fix, write

HERE = Path(__file__).parent
INSTALLED = importlib.metadata.distribution("megatron-core")
RELEASE = ".".join(INSTALLED.version.split(".")[:2])


@pytest.mark.slow
def test_the_table_is_what_the_script_writes_from_the_installed_release():
    script = [sys.executable, str(HERE.parents[1] / "tools/write_megatron_table.py"), "--print"]
    written = subprocess.check_output(script, text=True, timeout=600)
    assert written == (megatron_tables.FOLDER / f"{RELEASE}.json").read_text()


def test_every_optional_group_of_the_real_signatures_is_in_the_table():
    """Of the modules that import without Transformer Engine, and whose functions all fall back."""
    compared = 0
    for name in (
        "tensor_parallel",
        "distributed",
        "inference.communication_utils",
        "transformer.mlp",
    ):
        for value in vars(importlib.import_module(f"megatron.core.{name}")).values():
            if not callable(value) or not getattr(value, "__module__", "").startswith("megatron"):
                continue
            if value.__name__ in TAKE_NONE_OTHERWISE or value.__name__.startswith("_"):
                continue
            real = inspect.signature(value).parameters
            entry = megatron_tables.find(f"{value.__module__}.{value.__name__}", RELEASE)
            listed = {item.name: item.position for item in entry.parameters} if entry else {}
            for index, parameter in enumerate(real.values()):
                if parameter.default is None and parameter.name.endswith(
                    ("group", "pg_collection")
                ):
                    by_position = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                    assert listed[parameter.name] == (index if by_position else None), value
                    compared += 1
    assert compared > 20


TAKE_NONE_OTHERWISE = {"get_pg_rank", "get_pg_size", "apply_swiglu_sharded_factory"}
HEAD = """\
from megatron.core import tensor_parallel as tp
from megatron.core.models.gpt import GPTModel
"""


CALLS = {
    "tp.gather_from_tensor_model_parallel_region(x)": "PG009",
    "tp.gather_from_tensor_model_parallel_region(x, g)": "",
    "tp.gather_from_tensor_model_parallel_region(x, group=g)": "",
    "tp.gather_from_tensor_model_parallel_region(*x)": "PG012",
    "other.gather_from_tensor_model_parallel_region(x)": "",
    "tp.ColumnParallelLinear(1, 1, tp_group=g)": "",
    "GPTModel(config)": "PG009",
    "GPTModel(config, pg_collection=None)": "PG012",
    "tp.gather_from_tensor_model_parallel_region(x, group=None)": "PG012",
    "def f(x):\n  g = None\n  if x: g = other()\n  tp.broadcast_data(1, 2, 3, g)": "PG012",
    "def f(x):\n  g = None\n  if g is None: g = other()\n  tp.broadcast_data(1, 2, 3, g)": "",
    "def f(bridge): bridge.get_model(wrap_with_ddp=True)": "PG012",
    "def f(provider): provider.provide_distributed_model()": "PG012",
    "def f(provider, g): provider.provide_distributed_model(pg_collection=g)": "",
    "GPTModel(config, **options)": "PG012",
    "GPTModel(config, pg_collection=groups, **options)": "",
    "with use_process_groups(groups):\n  GPTModel(config, **options)": "",
    "def f(x):\n  k = {'a': 1} if x else {}\n  k['b'] = 2\n  GPTModel(**k)": "PG009",
    "def f(x):\n  options = {}\n  options.update(x)\n  GPTModel(**options)": "PG012",
    "def f(x):\n  options = dict(pg_collection=x)\n  GPTModel(**options)": "",
    "def f(**options): GPTModel(**options)": "PG012",
    "class A(GPTModel): pass\nA(config)": "PG009",
    "class A(GPTModel):\n  def __init__(self): GPTModel.__init__(self, config)": "PG009",
    "class A(GPTModel):\n  def __init__(self): super().__init__(config)": "PG009",
    "class A(GPTModel):\n  def __init__(self, *a, **k): super().__init__(*a, **k)": "",
    "class A(GPTModel):\n  def __init__(self, **k): super().__init__(**k)\nA(config=1)": "PG013",
    "class A(GPTModel):\n  def __init__(self, **k): super().__init__(**k)\nA(pg_collection=g)": "",
    "def f(x):\n  cls = GPTModel if x else Other\n  cls(config)": "PG012",
    "def f(x):\n  cls = GPTModel if x else Other\n  cls(config, pg_collection=x)": "",
    "def f(x):\n  cls = GPTModel if x else None\n  cls(config)": "PG009",
    "MODELS = {'gpt': GPTModel}\ndef f(x): MODELS[x](config)": "PG012",
    "def f(cls=GPTModel): cls(config)": "PG012",
    "def f(config, cls): cls(config)\nf(config, GPTModel)": "PG012",
    "class A:\n  cls = GPTModel\n  def f(self): self.cls(config)": "PG012",
    "isinstance(model, GPTModel), ModuleSpec(module=GPTModel)": "",
    "from megatron.core.transformer import build_module\nbuild_module(spec, config=c)": "PG012",
    "from megatron.core.transformer import build_module\nbuild_module(spec, tp_group=g)": "",
    "from megatron.training import get_model\nget_model(provider)": "PG012",
    "from megatron.training import get_model\nget_model(provider, pg_collection=g)": "",
    "from megatron.core.fp8_utils import get_fp8_context\nget_fp8_context(config)": "PG012",
    "from megatron.core.pipeline_parallel import get_forward_backward_func as choose\n"
    "choose(2, None)(**options)": "PG011",
}


@pytest.mark.any_release
@pytest.mark.parametrize("source", CALLS)
def test_a_call_is_reported_unless_its_group_is_seen_to_arrive(tmp_path, source):
    write(tmp_path, HEAD + source)
    assert "".join(item["code"] for item in findings(tmp_path)) == CALLS[source]


def test_own_kwargs_give_way_to_the_collection(tmp_path):
    write(tmp_path, f"{HEAD}def f(**options): return GPTModel(**options)")
    fix(tmp_path)
    assert b"GPTModel(pg_collection=pg_collection, **options)" in contents(tmp_path)["m.py"]


@pytest.mark.parametrize("release", ["==0.16.1", "0.16", "0.21"])
@pytest.mark.parametrize("passed", ["", "tp_group=None, "])
def test_a_subclass_does_not_swallow_what_its_base_takes(tmp_path, release, passed):
    source = f"""
        from megatron.core import mpu
        from megatron.core.transformer.mlp import MLP
        class A(MLP):
            def __init__(self, config, **kwargs):
                super().__init__(config, {passed}**kwargs)
            def size(self):
                return mpu.get_tensor_model_parallel_world_size()
    """
    write(tmp_path, source)
    fix(tmp_path, "--unsafe-fixes", "--megatron-version", release)
    text = contents(tmp_path)["m.py"].decode()
    assert ("pg_collection=None" in text) == ("pg_collection=pg_collection, **kwargs" in text)


@pytest.mark.parametrize(("release", "is_passed"), [("0.16", False), ("0.21.0", True)])
def test_only_arguments_that_the_release_takes_are_passed(tmp_path, release, is_passed):
    write(tmp_path, f"{HEAD}def f(x, y): return tp.vocab_parallel_cross_entropy(x, y)")
    result = fix(tmp_path, "--megatron-version", release)
    assert (b"tp_group=pg_collection.tp" in contents(tmp_path)["m.py"]) == is_passed
    assert ("takes this argument" in result.out) != is_passed


def test_a_call_behind_a_probe_of_the_signature_is_left(tmp_path):
    call = "tp.broadcast_data(1, 2, 3)"
    write(tmp_path, f"{HEAD}def f(): return 'tp_group' in signature(tp.broadcast_data) or {call}")
    assert [item["reason"] for item in findings(tmp_path)] == ["probed-signature"]


def test_a_class_whose_mixin_only_hands_arguments_on_is_listed():
    for release in megatron_tables.tables():
        assert megatron_tables.find("megatron.core.transformer.TransformerLayer", release).holds


#: Earlier releases read the tensor-parallel globals themselves, so there both grids agree on that.
IS_FREE = RELEASE >= "0.21"
GRID = {"tensor_model_parallel_size": 2 if IS_FREE else 1, "pipeline_model_parallel_size": 2}
#: If there is a global grid, 0.21's RowParallelLinear still looks up a group that it never uses.
KINDS_READ = ("group",) if IS_FREE else ("group", "rank", "world_size")
STILL_READ = [f"get_tensor_model_parallel_{kind}" for kind in KINDS_READ]


def train(path, **given):
    return runpy.run_path(str(path))["train"](3, **given)


def solo(path):
    parallel_state.initialize_model_parallel(**GRID)
    return train(path)


def beside_another_grid(path):
    parallel_state.initialize_model_parallel()
    groups, _ = pgcollection.build_process_group_collection(**GRID)
    with forbid_global_process_groups(allow=STILL_READ):
        return train(path, pg_collection=groups)


def without_a_global_grid(path):
    groups, _ = pgcollection.build_process_group_collection(**GRID)
    pgcollection.get_global_memory_buffer()
    with forbid_global_process_groups():
        return train(path, pg_collection=groups)


def test_a_trainer_that_fix_alone_migrated_trains_on_another_grid(tmp_path):
    path = Path(shutil.copy(HERE / "pipeline_trainer.py", tmp_path))
    with megatron_on_cpu():
        before = run_on_ranks(solo, 4, args=(path,), timeout=300)
        assert before[0][-1][0] < before[0][0][0]
        if RELEASE < "0.19":  # The cross entropy takes no group, and holds back its callers.
            assert "takes this argument" in fix(tmp_path).out
            call = "labels).mean()\n    return"
            waived = call.replace("\n", "  # pgcollection: ignore\n")
            path.write_text(path.read_text().replace(call, waived))
        assert fix(tmp_path).status == 0
        assert all(item["guarded"] for item in findings(tmp_path))
        assert run_on_ranks(solo, 4, args=(path,), timeout=300) == before
        assert run_on_ranks(beside_another_grid, 4, args=(path,), timeout=300) == before
        if IS_FREE:
            assert run_on_ranks(without_a_global_grid, 4, args=(path,), timeout=300) == before

"""How far the argument goes, and which files a run on some of a project's folders changes."""

import itertools
import signal
import subprocess
import sys

import pytest

from pgcollection_migrate import fix as fix_command
from pgcollection_migrate.syntax.source import SourceFile
from tests.migrate.projects import MPU, contents, findings, fix, run, write

pytestmark = pytest.mark.any_release

PROJECT = {
    "pyproject.toml": "",
    "a/__init__.py": "",
    "a/base.py": f"""
        {MPU}
        def size():
            return mpu.get_tensor_model_parallel_world_size()

        def forward(**options):
            return size(**options)

        class Layer:
            def __init__(self, x):
                self.x = x

            def depth(self):
                return mpu.get_pipeline_model_parallel_world_size()
    """,
    "a/alone.py": f"{MPU}def rank(): return mpu.get_tensor_model_parallel_rank()",
    "b/__init__.py": "",
    "b/middle.py": f"""
        {MPU}
        from a.base import Layer, size

        class Wide(Layer):
            def width(self):
                return mpu.get_tensor_model_parallel_rank() + size()

        class Deep(Layer):
            def __init__(self):
                super().__init__(2)

            def last(self):
                return mpu.is_pipeline_last_stage()

        def build():
            return mpu.get_model_parallel_group(), size(), Wide(1), Deep()
    """,
    "c/top.py": """
        from a.base import forward
        from b import middle

        def run():
            return middle.build()

        def through_kwargs():
            return forward()
    """,
}


@pytest.mark.parametrize("order", ["".join(order) for order in itertools.permutations("abc")])
def test_runs_on_each_folder_equal_one_run_on_all(tmp_path, order):
    for name in ("apart", "together"):
        write(tmp_path / name, PROJECT)
    fix(tmp_path / "together", *order)
    for folder in order:
        fix(tmp_path / "apart", folder)
    assert contents(tmp_path / "apart") == contents(tmp_path / "together")
    assert contents(tmp_path / "apart")["c/top.py"].count(b"pg_collection=pg_collection") == 2


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        (["a/base.py"], {"a/base.py"}),
        (["b"], {"b/middle.py", "a/base.py"}),
        (["b", "--exclude=a"], {"b/middle.py"}),
    ],
)
def test_beyond_its_paths_fix_changes_only_the_callees_that_it_passes_to(
    tmp_path, arguments, changed
):
    write(tmp_path, PROJECT)
    before = contents(tmp_path)
    result = fix(tmp_path, *arguments)
    assert {name for name, data in contents(tmp_path).items() if data != before[name]} == changed
    assert ("pass them the collection: a/base.py" in result.out) == (arguments == ["b"])


def test_the_argument_stops_at_code_that_serves_other_back_ends(tmp_path):
    shared = """
        def step(backend):
            if backend == "megatron":
                from lib import size
                return size() + size()
        def loop():
            return step("fsdp")
    """
    library = f"{MPU}def size(): return mpu.get_tensor_model_parallel_world_size()"
    write(tmp_path, {"lib.py": library, "shared.py": shared})
    before = contents(tmp_path)["shared.py"]
    result = fix(tmp_path)
    assert contents(tmp_path)["shared.py"] == before
    assert result.out.count("also serves back ends other than Megatron") == 1
    assert "by hand: where the Megatron back end is chosen" in result.out


def test_a_call_through_a_table_needs_an_assumption(tmp_path):
    source = f"""
        {MPU}
        def entry(x): return mpu.get_model_parallel_group()
        TABLE = {{"name": entry}}
        def f(name, x): return mpu.get_tensor_model_parallel_rank(), TABLE[name](x)
    """
    write(tmp_path, source)
    assert "PG010 `entry` gets no collection" in fix(tmp_path).out
    [read] = [item for item in findings(tmp_path) if not item["guarded"]]
    assert (read["scope"], read["assumption"]) == ("f", "flexible-signatures")
    assert fix(tmp_path, "--assume=flexible-signatures").status == 0
    assert b"TABLE[name](x, pg_collection=pg_collection)" in contents(tmp_path)["m.py"]


def test_a_callee_with_its_own_meaning_for_none_is_reported_and_left(tmp_path):
    source = """
        def g(model, pg_collection=None):
            pg_collection = pg_collection or model.pg_collection
        def f(model, pg_collection):
            g(model), g(model, pg_collection), g(model, **options)
        def without(model):
            g(model)
    """
    write(tmp_path, source)
    assert [(item["line"], item["reason"]) for item in findings(tmp_path)] == [(4, "other-default")]


def test_diff_makes_no_remark_on_a_call_that_it_goes_on_to_fix(tmp_path):
    """Only once its base class keeps the collection does the method have something to pass."""
    source = f"""
        {MPU}
        def size():
            return mpu.get_tensor_model_parallel_group().size()

        class Engine:
            def __init__(self):
                self.steps = 0

            def group(self):
                return mpu.get_tensor_model_parallel_group()

        class Sharded(Engine, dict):
            def __getitem__(self, index):
                return size()
    """
    write(tmp_path, source)
    announced = run(tmp_path, "fix", "--diff").err
    assert announced.replace("Would fix", "Fixed") == fix(tmp_path).out
    assert b"size(pg_collection=" in contents(tmp_path)["m.py"]


def test_what_is_left_for_another_read_names_that_read(tmp_path):
    source = f"""
        {MPU}
        def by_flag(flag):
            return mpu.get_data_parallel_group(with_context_parallel=flag)
        def between(flag):
            return by_flag(flag)
        def step(flag):
            return mpu.get_tensor_model_parallel_group(), between(flag)
    """
    write(tmp_path, {"m.py": source.replace(MPU, MPU.strip())})
    assert "by hand: start at m.py:3: its arguments are not literals" in fix(tmp_path).out
    assert b"pg_collection" not in contents(tmp_path)["m.py"]


@pytest.mark.parametrize("reverted", ["a/base.py", "b/middle.py", "c/top.py"])
def test_a_run_after_a_revert_ends_in_the_same_files(tmp_path, reverted):
    write(tmp_path, PROJECT)
    original = contents(tmp_path)
    fix(tmp_path)
    fixed = contents(tmp_path)
    assert fixed[reverted] != original[reverted]
    write(tmp_path, {reverted: original[reverted]})
    fix(tmp_path)
    assert contents(tmp_path) == fixed


KILLED = """
import os, signal, sys
from pathlib import Path
from pgcollection_migrate.cli import main

replace, done = Path.replace, []
def replace_or_die(draft, target):
    if len(done) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGTERM)
    done.append(replace(draft, target))
Path.replace = replace_or_die
main(["fix"])
"""


def test_a_run_that_is_killed_leaves_no_caller_ahead_of_its_callee(tmp_path):
    chain = {
        "a.py": "from b import g\ndef f(): return g()",
        "b.py": "from c import h\ndef g(): return h()",
        "c.py": f"{MPU}def h(): return mpu.get_model_parallel_group()",
    }
    for name in ("killed", "whole"):
        write(tmp_path / name, chain)
    fix(tmp_path / "whole")
    child = subprocess.run(
        [sys.executable, "-c", KILLED, "1"], cwd=tmp_path / "killed", timeout=120
    )
    assert child.returncode == -signal.SIGTERM
    done = [name for name, data in contents(tmp_path / "killed").items() if b"pg_coll" in data]
    assert done == ["c.py"]
    fix(tmp_path / "killed")
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")
    assert len(list((tmp_path / "killed").iterdir())) == 3


@pytest.mark.parametrize("moment", ["migrate", "write"])
def test_a_file_that_is_saved_meanwhile_keeps_the_edit(tmp_path, monkeypatch, moment):
    write(tmp_path, PROJECT)
    edited = contents(tmp_path) | {"c/top.py": b"EDITED = True\n"}
    module = {"migrate": fix_command, "write": SourceFile}[moment]
    original = getattr(module, moment)

    def save_first(*arguments):
        write(tmp_path, {"c/top.py": edited["c/top.py"]})
        return original(*arguments)

    monkeypatch.setattr(module, moment, save_first)
    result = run(tmp_path, "fix")
    assert (result.status, contents(tmp_path)) == (2, edited)
    assert "c/top.py:1:1: error: was saved while `fix` ran" in result.err


def test_a_failed_write_takes_back_the_others(tmp_path):
    write(tmp_path, PROJECT)
    before = contents(tmp_path)
    (tmp_path / "c/.top.py.pgcollection.tmp").symlink_to(tmp_path / "missing/folder")
    result = run(tmp_path, "fix")
    assert (result.status, contents(tmp_path)) == (2, before)
    assert "top.py:1:1: error: cannot be written" in result.err


def test_nothing_is_written_if_a_file_would_not_compile(tmp_path):
    broken = f"{MPU}def f(): return mpu.get_model_parallel_group()\nreturn"
    write(tmp_path, {"a.py": broken, "b.py": "from a import f\ndef g(): return f()"})
    before, result = contents(tmp_path), run(tmp_path, "fix")
    assert (result.status, contents(tmp_path)) == (2, before)
    assert "would not compile" in result.err

"""The text that `fix` writes. Each case is a diff: `-` lines are before, `+` lines after."""

import ast
import textwrap

import pytest

from migrate_tools import MPU, contents, findings, fix, run, write
from pgcollection_migrate.planning.plan import MAX_CALLERS
from pgcollection_migrate.rewrite.wrap import wrap

DIFFS = {
    "function, comments and import order": '''
         """Module."""

         import os

         import torch
        -from megatron.core import mpu, utils
        +from megatron.core import utils
        +from pgcollection import resolve_process_groups
         from yaml import load

         from . import sibling


        -def f(x):  # stays
        +def f(x, *, pg_collection=None):  # stays
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["tp"])
             # About the next line.
        -    return 'x', mpu.get_tensor_model_parallel_rank()  # stays
        +    return 'x', pg_collection.tp.rank()  # stays
    ''',
    "annotations and one argument a line": '''
        -from megatron.core.parallel_state import (
        -    get_tensor_model_parallel_group,
        -)
        +from megatron.core.process_groups_config import ProcessGroupCollection
        +from pgcollection import resolve_process_groups


         def f(
             x: int,  # stays
        +    *,
        +    pg_collection: ProcessGroupCollection | None = None,
             **options,
         ):
             """Do it.

             Args:
                 x (int): A number
                     on two lines.
        +        pg_collection (ProcessGroupCollection, optional): Defaults to the global grid.
                 **options: More.

             Returns:
                 A group.
             """
        -    return get_tensor_model_parallel_group()
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["tp"])
        +    return pg_collection.tp
    ''',
    "numpy and Sphinx docstrings": '''
        -from megatron.core import mpu
        +from pgcollection import resolve_process_groups


        -def f(x):
        +def f(x, *, pg_collection=None):
             """Do it.

             Parameters
             ----------
             x : int
                 A number.
        +    pg_collection : ProcessGroupCollection, optional
        +        Process groups. Defaults to the global grid.

             Returns
             -------
             int
             """
        -    return g(x)
        +    return g(x, pg_collection=pg_collection)


        -def g(x):
        +def g(x, *, pg_collection=None):
             """Do it.

             :param x: A number.
        +    :param pg_collection: Process groups. Defaults to the global grid.
             :return: A group.
             """
        -    return mpu.get_model_parallel_group()
        +    pg_collection = resolve_process_groups(pg_collection, owner="g", required=["mp"])
        +    return pg_collection.mp
    ''',
    "an optional Megatron stays optional": """
        -def f(x: int):
        -    from megatron.core import mpu
        +def f(x: int, *, pg_collection=None):
        +    from pgcollection import resolve_process_groups

        -    state = mpu
        -    return state.get_model_parallel_group()
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["mp"])
        +    return pg_collection.mp
    """,
    "so does torch, and a function's imports stay sorted": """
        -def f():
        +def f(*, pg_collection=None):
        -    from megatron.core import mpu
        +    import torch
             from megatron.core.utils import divide
        +    from pgcollection import resolve_process_groups
             from yaml import load

        -    return mpu.get_pipeline_model_parallel_first_rank(), divide, load
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["pp"])
        +    return torch.distributed.get_global_rank(pg_collection.pp, 0), divide, load


        -def g():
        +def g(*, pg_collection=None):
        -    from megatron.core import mpu
        +    from pgcollection import resolve_process_groups
             from yaml import load

        -    return mpu.get_model_parallel_group(), load
        +    pg_collection = resolve_process_groups(pg_collection, owner="g", required=["mp"])
        +    return pg_collection.mp, load
    """,
    "Megatron is imported no sooner than what patches it": """
         import numpy
        +from pgcollection import resolve_process_groups

         prepare()

         from vendor import adaptor  # noqa: E402
        -from megatron.core.utils import get_model_parallel_group, divide  # noqa: E402
        +from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
        +from megatron.core.utils import divide  # noqa: E402


        -def f() -> int:
        -    return get_model_parallel_group()
        +def f(*, pg_collection: ProcessGroupCollection | None = None) -> int:
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["mp"])
        +    return pg_collection.mp
    """,
    "an import that probes for Megatron stays": """
        +from pgcollection import resolve_process_groups
        +
         try:
        -    from megatron.core import mpu
        +    from megatron.core import mpu  # noqa: F401
         except ImportError:
             HAVE_MEGATRON = False


        -def f():
        -    return mpu.get_model_parallel_group()
        +def f(*, pg_collection=None):
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["mp"])
        +    return pg_collection.mp
    """,
    "classes": """
        -from megatron.core import mpu
        +from pgcollection import resolve_process_groups


         class A(Outside):
        -    def __init__(self, x):
        +    _pg_collection = None
        +
        +    def __init__(self, x, *, pg_collection=None):
                 super().__init__(x)
        +        self._pg_collection = pg_collection

             def f(self):
        -        return not mpu.is_pipeline_first_stage()
        +        groups = resolve_process_groups(self._pg_collection, owner="A", required=["pp"])
        +        return groups.pp.rank() != 0


         class B(A):
        -    def __init__(self):
        -        super().__init__(1)
        +    def __init__(self, *, pg_collection=None):
        +        super().__init__(1, pg_collection=pg_collection)

             def g(self):
        -        return mpu.get_model_parallel_group()
        +        groups = resolve_process_groups(self._pg_collection, owner="B", required=["mp"])
        +        return groups.mp
    """,
    "a hand-written fallback becomes the helper": """
        -from megatron.core import mpu
        -from megatron.core.process_groups_config import ProcessGroupCollection
        +from pgcollection import resolve_process_groups


         class A:
             def __init__(self, pg_collection=None):
        -        if pg_collection is None:
        -            # Old callers.
        -            pg_collection = ProcessGroupCollection.use_mpu_process_groups(["tp"])
        +        # Old callers.
        +        pg_collection = resolve_process_groups(
        +            pg_collection, owner="A", required=["tp", "pp"]
        +        )
                 self.pg_collection = pg_collection

             def f(self):
        -        return mpu.get_pipeline_model_parallel_rank()
        +        return self.pg_collection.pp.rank()


         def g(pg_collection=None):
        -    if pg_collection is not None:
        -        size = pg_collection.tp.size()
        -    else:
        -        size = mpu.get_tensor_model_parallel_world_size()
        +    groups = resolve_process_groups(pg_collection, owner="g", required=["tp"])
        +    size = groups.tp.size()
             return size
    """,
    "a group at hand": """
         import torch
        -from megatron.core import mpu


         def f(x, cp_group):
        -    return x // mpu.get_context_parallel_world_size()
        +    return x // cp_group.size()


         class A:
             def __init__(self, pp_group):
                 self.pp_group = pp_group

             def f(self):
        -        return mpu.get_pipeline_model_parallel_first_rank()
        +        return torch.distributed.get_global_rank(self.pp_group, 0)
    """,
    "an accessor that answers early is kept": """
         from megatron.core import mpu
        +from pgcollection import resolve_process_groups


        -def f():
        -    return mpu.get_context_parallel_rank()
        +def f(*, pg_collection=None):
        +    pgs = pg_collection and resolve_process_groups(
        +        pg_collection, owner="f", required=["cp"]
        +    )
        +    return pgs.cp.rank() if pgs else mpu.get_context_parallel_rank()
    """,
    "a collection from elsewhere may lack the field": """
         from megatron.core import mpu


         class A(Outside):
             def f(self):
        -        return self.pg_collection, mpu.get_model_parallel_group()
        +        mp_group = getattr(getattr(self, "pg_collection", None), "mp", None)
        +        return self.pg_collection, mp_group or mpu.get_model_parallel_group()
    """,
    "a patch serves every grid, so its installer passes none": """
        -from megatron.core import mpu
        +from pgcollection import resolve_process_groups


         def install(layer):
        -    def forward(self):
        -        return mpu.get_model_parallel_group()
        +    def forward(self, *, pg_collection=None):
        +        pg_collection = resolve_process_groups(
        +            pg_collection, owner="forward", required=["mp"]
        +        )
        +        return pg_collection.mp

             layer.forward = forward
    """,
}


def side(diff, mark):
    lines = [line[8:] for line in diff.strip("\n").rstrip().splitlines()]
    return "".join(f"{line[1:]}\n" for line in lines if line[:1] in ("", " ", mark))


@pytest.mark.parametrize("name", DIFFS)
def test_diffs(tmp_path, name):
    write(
        tmp_path,
        {"m.py": side(DIFFS[name], "-"), "pyproject.toml": "[tool.ruff]\nline-length = 88"},
    )
    fix(tmp_path)
    assert (tmp_path / "m.py").read_text() == side(DIFFS[name], "+")


READ = "mpu.get_model_parallel_group()"
LEFT = {
    "outside-function": f"GROUP = {READ}\ndef f(group={READ}): pass",
    "virtual-stage": "def f(): return mpu.is_pipeline_last_stage(False, 1)",
    "no-field": "def f(): return mpu.get_tensor_and_data_parallel_group()",
    "arguments": "def f(x): return mpu.get_data_parallel_group(x)",
    "not-called": "def f(): return mpu.get_model_parallel_group",
    "private-global": "def f(): return mpu._MODEL_PARALLEL_GROUP",
    "fixed-signature": f"def f(): return {READ}, locals()",
    "f-string": f"def f(): return f'{{{READ}=}}'",
    "name-taken": f"pg_collection = 1\ndef f(): return pg_collection, {READ}",
    "builds-collection": f"def f():\n  pg_collection = new()\n  pg_collection.mp = {READ}",
    "means-the-globals": f"def f(g):\n  with use_process_groups(g):\n    return {READ}",
    "autograd": f"class F(torch.autograd.Function):\n  def forward(ctx, *x): return {READ}",
    "decorator": f"@outside\ndef f(): return {READ}",
    "forwarded-kwargs": f"def f(call, **kwargs): return call({READ}, **kwargs)",
    "sets-up-grid": f"def f():\n  mpu.initialize_model_parallel()\n  return {READ}",
    "local-collection": f"def f(model):\n  pg_collection = model.groups\n  return {READ}",
}
GIVE_WAY = {"decorator", "forwarded-kwargs", "sets-up-grid", "local-collection"}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_is_listed_with_its_reason(tmp_path, reason):
    write(tmp_path, f"{MPU}{LEFT[reason]}\n")
    before, found = contents(tmp_path), findings(tmp_path)
    assert {item["reason"] for item in found} == {reason}
    result = fix(tmp_path)
    assert (result.status, contents(tmp_path)) == (1, before)
    assert result.out.count("by hand: ") == len(found)
    assert result.out.endswith(f"Fixed 0 reads in 0 files; {len(found)} left.\n")
    assert ("--unsafe-fixes assumes" in result.out) == (reason in GIVE_WAY)
    assert fix(tmp_path, "--unsafe-fixes").status == (reason not in GIVE_WAY)


VIRTUAL = "mpu.get_virtual_pipeline_model_parallel_world_size()"
SIZE = "virtual_pipeline_model_parallel_size"
MODULE = "class A(MegatronModule):\n  def f(self): return READ\n"
CONFIGS = {
    "def f(cfg: TransformerConfig): return READ or 1": "cfg",
    "def f(cfg: TransformerConfig):\n  def g(): return READ": "cfg",
    "class C(TransformerConfig): pass\ndef f(c: C): return READ": "c",
    MODULE: "self.config",
    MODULE + "  def __init__(self, c: TransformerConfig): self.config = c": "self.config",
    MODULE + "  def __init__(self, hf_config): self.config = hf_config": None,
    "class A(MegatronModule):\n  def __init__(self): self.size = READ": None,
    "class A(Outside):\n  def f(self): return self.config, READ": None,
    "def f(config): return READ": None,
    "def f(config: TransformerConfig = None): return READ": None,
    "def f(config: TransformerConfig | None): return READ": None,
    "def f(a: TransformerConfig, b: TransformerConfig): return READ": None,
    "def f(config: TransformerConfig): return [READ for config in others]": None,
    "def f(config: TransformerConfig):\n  config = other\n  return READ": None,
    f"def f(config: TransformerConfig): assert config.{SIZE} == READ": None,
    f"def f(config: TransformerConfig):\n  size = READ\n  config.{SIZE} = size": None,
}


@pytest.mark.parametrize("source", CONFIGS)
def test_virtual_stages_are_counted_by_the_one_config_at_hand(tmp_path, source):
    head = f"{MPU}from megatron.core.transformer import MegatronModule, TransformerConfig\n"
    write(tmp_path, head + source.replace("READ", VIRTUAL))
    before, config = contents(tmp_path), CONFIGS[source]
    assert findings(tmp_path)[0]["reason"] == ("config-at-hand" if config else "virtual-stage")
    assert (fix(tmp_path).status, contents(tmp_path)) == (1, before)
    assert fix(tmp_path, "--unsafe-fixes").status == (not config)
    after = source.replace("READ", f"{config}.{SIZE}" if config else VIRTUAL)
    assert (tmp_path / "m.py").read_text().endswith(after)


def test_two_imports_in_a_function_bring_one_of_the_helper(tmp_path):
    imports = f"  {MPU}  from megatron.core import parallel_state as ps\n"
    write(tmp_path, f"def f(x):\n{imports}  return {READ} if x else ps.get_model_parallel_group()")
    fix(tmp_path)
    assert (tmp_path / "m.py").read_text().count("import") == 1


def test_every_accessor_that_stays_is_counted(tmp_path):
    write(tmp_path, f"{MPU}def f(x):\n    return x and mpu.is_pipeline_last_stage()\n")
    assert fix(tmp_path).out.startswith("Kept the accessor as the fallback of 1 read: ")


def test_an_ignored_read_is_not_rewritten(tmp_path):
    write(tmp_path, f"{MPU}def f():\n    return {READ}  # pgcollection: ignore[PG001]\n")
    before = contents(tmp_path)
    assert (fix(tmp_path).status, contents(tmp_path)) == (0, before)


def test_an_import_that_another_module_takes_stays(tmp_path):
    write(tmp_path, {"a.py": f"{MPU}def f():\n    return {READ}\n", "b.py": "from a import mpu\n"})
    fix(tmp_path)
    assert MPU.encode() in contents(tmp_path)["a.py"]


def test_calls_that_get_no_collection_are_listed_at_their_new_lines(tmp_path):
    write(tmp_path, f"{MPU}def f():\n    return {READ}\nregister(f)\nf()\n")
    assert run(tmp_path, "fix", "--diff").err.startswith("m.py:4:10: ")
    lines = fix(tmp_path).out.splitlines()
    assert lines[0].startswith("m.py:5:10: `f` gets no collection: the function is handed over")
    assert lines[2].startswith("m.py:6:1: `f` gets no collection: it is outside any function")


def test_only_the_named_files_change(tmp_path):
    caller = "from p.a import f\ndef g():\n    return f()\n"
    write(
        tmp_path, {"p/__init__.py": "", "p/a.py": f"{MPU}def f(): return {READ}", "p/b.py": caller}
    )
    assert "p/b.py:3:12: `f` gets no collection" in fix(tmp_path, "p/a.py").out
    assert contents(tmp_path)["p/b.py"].decode() == caller


def test_a_function_with_very_many_callers_is_not_threaded(tmp_path):
    caller = "from a import f\ndef g():\n" + "    f()\n" * (MAX_CALLERS + 1)
    write(tmp_path, {"a.py": f"{MPU}def f(): return {READ}", "b.py": caller})
    assert "so many callers" in fix(tmp_path).out
    assert contents(tmp_path)["b.py"].decode() == caller


def test_a_later_run_lengthens_the_list_of_an_earlier_one(tmp_path):
    write(tmp_path, f"{MPU}def f():\n    a = {READ}\n    return a\n")
    fix(tmp_path)
    text = (
        (tmp_path / "m.py").read_text().replace("return a", "return mpu.is_pipeline_first_stage()")
    )
    write(tmp_path, MPU + text)
    fix(tmp_path)
    assert (tmp_path / "m.py").read_text().count("required=") == 1
    assert '["mp", "pp"]' in (tmp_path / "m.py").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "result = function(first_argument, 'a, string (with', key=lambda a, b: a, *rest)  # (",
        "result = first_operand if some_condition_holds else other_operand, second_item",
        "return table[first_long_index_name, second_long_index_name][third_long_index]",
        "if first_condition and (second_condition or third_condition) or fourth_one: pass",
        "call(element for element, other in some_long_iterable if a_long_condition(element))",
        "call(key=first_long_operand if some_condition_holds else another_long_operand)",
        "first, second = yield some_long_operand if some_condition_holds else other, more",
    ],
)
def test_wrapping_keeps_the_meaning(line):
    text = f"def f():\n{textwrap.indent(line, '    ')}\n"
    for limit in (20, 40, 60):
        assert ast.dump(ast.parse(wrap(text, "", limit, "    "))) == ast.dump(ast.parse(text))

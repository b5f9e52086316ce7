# ruff: noqa: E501  (`fix` leaves long lines to the formatter.)
"""The text that `fix` writes. Each case is a diff: `-` lines are before, `+` lines after."""

import subprocess
import sys

import pytest

from tests.migrate.projects import MPU, contents, findings, fix, run, write

pytestmark = pytest.mark.any_release

DIFFS = {
    "function, comments and import order": '''
         """Module."""

         import os

         import torch
         from megatron.core import mpu, utils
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
         from megatron.core.parallel_state import (
             get_tensor_model_parallel_group,
         )
         from megatron.core.utils import divide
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
                 **options: More.

             Returns:
                 A group.
             """
        -    return get_tensor_model_parallel_group()
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["tp"])
        +    return pg_collection.tp
    ''',
    "an optional Megatron stays optional": """
         from typing import Any
        +from typing import TYPE_CHECKING
        +
        +if TYPE_CHECKING:
        +    from megatron.core.process_groups_config import ProcessGroupCollection


        -def f(x: Any):
        +def f(x: Any, *, pg_collection: "ProcessGroupCollection | None" = None):
             from megatron.core import mpu

             state = mpu
        -    return state.get_model_parallel_group()
        +    from pgcollection import resolve_process_groups
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["mp"])
        +    return pg_collection.mp
    """,
    "one call of the helper, then the collection": """
         import torch
         from megatron.core import mpu
        +from pgcollection import resolve_process_groups


        -def f(x):
        +def f(x, *, pg_collection=None):
             pieces = []
        -    size = mpu.get_pipeline_model_parallel_world_size()
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["pp"])
        +    size = pg_collection.pp.size()
             if size > 1:
        -        torch.distributed.all_gather(pieces, x, group=mpu.get_pipeline_model_parallel_group())
        +        torch.distributed.all_gather(pieces, x, group=pg_collection.pp)
    """,
    "the latest point before all reads": """
         from megatron.core import mpu
        +from pgcollection import resolve_process_groups


        -def f(x):
        +def f(x, *, pg_collection=None):
             if x is None:
                 return
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["tp", "mp"])
             if x:
        -        a = mpu.get_tensor_model_parallel_rank()
        +        a = pg_collection.tp.rank()
             else:
        -        a = mpu.get_model_parallel_group()
        +        a = pg_collection.mp
             yield a
    """,
    "calls into Megatron get their group": """
         from megatron.core import mpu, tensor_parallel as tp
         from megatron.core.extensions.transformer_engine import TELinear
        +from megatron.core.pipeline_parallel.utils import is_pp_last_stage
        +from pgcollection import resolve_process_groups


        -def f(x):
        -    if mpu.is_pipeline_last_stage():
        +def f(x, *, pg_collection=None):
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["pp", "tp", "expt_tp"])
        +    if is_pp_last_stage(pg_collection.pp):
        -        x = tp.gather_from_tensor_model_parallel_region(x)
        +        x = tp.gather_from_tensor_model_parallel_region(x, group=pg_collection.tp)
             TELinear(1, 1, parallel_mode="duplicated")
        -    return TELinear(1, 1, parallel_mode="row", is_expert=True)
        +    return TELinear(1, 1, parallel_mode="row", is_expert=True, tp_group=pg_collection.expt_tp)
    """,
    "a subclass of a Megatron module uses the collection that its base keeps": """
         from megatron.core import mpu
         from megatron.core.transformer.attention import SelfAttention


         class A(SelfAttention):
             def forward(self, x):
        -        return x * mpu.get_context_parallel_world_size()
        +        return x * self.pg_collection.cp.size()
    """,
    "so does torch": """
        -def f():
        +def f(*, pg_collection=None):
             from megatron.core import mpu
        +    from pgcollection import resolve_process_groups
        +    import torch
             from megatron.core.utils import divide
             from yaml import load

        -    return mpu.get_pipeline_model_parallel_first_rank(), divide, load
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["pp"])
        +    return torch.distributed.get_global_rank(pg_collection.pp, 0), divide, load


        -def g():
        +def g(*, pg_collection=None):
             from megatron.core import mpu
        +    from pgcollection import resolve_process_groups
             from yaml import load

        -    return mpu.get_model_parallel_group(), load
        +    pg_collection = resolve_process_groups(pg_collection, owner="g", required=["mp"])
        +    return pg_collection.mp, load
    """,
    "Megatron is imported no sooner than what patches it": """
         import numpy

         prepare()

         from vendor import adaptor  # noqa: E402
         from megatron.core.utils import get_model_parallel_group, divide  # noqa: E402
        +from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
        +from pgcollection import resolve_process_groups  # noqa: E402


        -def f() -> int:
        -    return get_model_parallel_group()
        +def f(*, pg_collection: ProcessGroupCollection | None = None) -> int:
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["mp"])
        +    return pg_collection.mp
    """,
    "an import that probes for Megatron stays": """
         try:
             from megatron.core import mpu
        +    from pgcollection import resolve_process_groups
         except ImportError:
             HAVE_MEGATRON = False


        -def f():
        -    return mpu.get_model_parallel_group()
        +def f(*, pg_collection=None):
        +    pg_collection = resolve_process_groups(pg_collection, owner="f", required=["mp"])
        +    return pg_collection.mp
    """,
    "classes": """
         from megatron.core import mpu
        +from pgcollection import resolve_process_groups


         class A(torch.nn.Module):
        -    def __init__(self, x):
        +    _pg_collection = None
        +
        +    def __init__(self, x, *, pg_collection=None):
        +        if pg_collection is not None:
        +            self._pg_collection = pg_collection
                 super().__init__()

             def f(self):
        -        return not mpu.is_pipeline_first_stage()
        +        pg_collection = resolve_process_groups(self._pg_collection, owner="A", required=["pp"])
        +        return pg_collection.pp.rank() != 0


         class B(A):
        -    def __init__(self):
        -        super().__init__(1)
        +    def __init__(self, *, pg_collection=None):
        +        super().__init__(1, pg_collection=pg_collection)

             def g(self):
        -        return mpu.get_model_parallel_group()
        +        pg_collection = resolve_process_groups(self._pg_collection, owner="B", required=["mp"])
        +        return pg_collection.mp
    """,
    "a hand-written fallback": """
         from megatron.core import mpu
         from megatron.core.process_groups_config import ProcessGroupCollection
        +from pgcollection import resolve_process_groups


         class A:
             def __init__(self, pg_collection=None):
                 if pg_collection is None:
                     # Old callers.
                     pg_collection = ProcessGroupCollection.use_mpu_process_groups(["dp"])
                 self.pg_collection = pg_collection

             def f(self):
                 return mpu.get_pipeline_model_parallel_rank()


         def g(*, pg_collection=None):
        -    return pg_collection.pp if pg_collection else mpu.get_pipeline_model_parallel_group()
        +    pg_collection = resolve_process_groups(pg_collection, owner="g", required=["pp"])
        +    return pg_collection.pp
    """,
    "comments within a read, and the file's own typing": """
         from typing import TYPE_CHECKING, Optional

         from megatron.core import mpu
        +from pgcollection import resolve_process_groups as pgcollection_resolve_process_groups

         if TYPE_CHECKING:
        +    from megatron.core.process_groups_config import ProcessGroupCollection
             import yaml

         resolve_process_groups = None


        -def f(x: int):
        +def f(x: int, *, pg_collection: Optional["ProcessGroupCollection"] = None):
        -    return mpu.get_data_parallel_group(
        -        True,  # Why.
        -    )
        +    pg_collection = pgcollection_resolve_process_groups(pg_collection, owner="f", required=["dp_cp_gtp_remat"])
        +    # Why.
        +    return pg_collection.dp_cp_gtp_remat
    """,
    "an __init__ uses the collection that its base has stored by then": """
         from megatron.core import mpu
         from megatron.core.transformer.attention import SelfAttention


         class A(SelfAttention):
             def __init__(self, config, groups):
                 super().__init__(config, pg_collection=groups)
        -        self.size = mpu.get_context_parallel_world_size()
        +        self.size = self.pg_collection.cp.size()
    """,
    "an accessor that answers early is kept": """
         from megatron.core import mpu


        -def f():
        -    return mpu.get_context_parallel_rank()
        +def f(*, pg_collection=None):
        +    return pg_collection.cp.rank() if pg_collection is not None else mpu.get_context_parallel_rank()
    """,
}


def side(diff, mark):
    lines = [line[8:] for line in diff.strip("\n").rstrip().splitlines()]
    return "".join(f"{line[1:]}\n" for line in lines if line[:1] in ("", " ", mark))


@pytest.mark.parametrize("name", DIFFS)
def test_diffs(tmp_path, name):
    write(tmp_path, side(DIFFS[name], "-"))
    fix(tmp_path, "--megatron-version=0.21")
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
    "wrapper": f"def get_model_parallel_group(): return {READ}",
    "overridden": "mpu.set_tensor_model_parallel_rank(1)\ndef f(): return mpu.get_tensor_model_parallel_rank()",
    "early-answer": "def f(): return " + "mpu.get_context_parallel_rank(), " * 3,
    "sets-up-grid": f"def f():\n  mpu.initialize_model_parallel()\n  return {READ}",
    "local-collection": f"def f(model):\n  pg_collection = model.groups\n  return {READ}",
}
GIVE_WAY = {
    "decorator": "flexible-signatures",
    "forwarded-kwargs": "flexible-signatures",
    "local-collection": "complete-collections",
    "wrapper": "no-overrides",
    "overridden": "no-overrides",
    "early-answer": "grid-initialized",
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_is_listed_with_its_reason(tmp_path, reason):
    write(tmp_path, f"{MPU}{LEFT[reason]}\n")
    before, found = contents(tmp_path), findings(tmp_path)
    assert {item["reason"] for item in found} == {reason}
    result = fix(tmp_path)
    assert (result.status, contents(tmp_path)) == (1, before)
    assert result.out.count("by hand: ") == len(found)
    assert result.out.endswith(f"Fixed 0 reads in 0 files; {len(found)} left.\n")
    assert {item["assumption"] for item in found} == {GIVE_WAY.get(reason)}
    if reason in GIVE_WAY:
        assert f"`--assume {GIVE_WAY[reason]}` would fix {len(found)} more" in result.out
        assert f"Fixed {len(found)} read" in fix(tmp_path, "--assume", GIVE_WAY[reason]).out
    else:
        assert (fix(tmp_path, "--unsafe-fixes").status, contents(tmp_path)) == (1, before)


CORE = "from megatron.core import"
INIT = "class A:\n  def f(self): return READ\n  def __init__(self, pg_collection=None):\n    "
AUTOGRAD = (
    "class F(torch.autograd.Function):\n  def forward(ctx, x, y=default): return READ\n"
    "  def backward(ctx, grad): return "
)
SCHEDULE = "from megatron.core.pipeline_parallel import get_forward_backward_func as choose\n"
#: Forms for which `fix` has no rewrite, with the reason of the last finding.
RARE = {
    "def f(pg_collection): return lambda pg_collection: READ": "name-taken",
    "def f(pg_collection):\n  del pg_collection\n  return READ": "name-taken",
    "def f(pg_collection):\n  pg_collection = other()\n  return READ": "local-collection",
    "def f(pg_collection): return hasattr(pg_collection, 'cp'), READ": "fallback-lacks-it",
    "def f(pg_collection): assert pg_collection.mp is READ": "means-the-globals",
    INIT + "if x: self.pg_collection = pg_collection": "name-taken",
    INIT + "setattr(self, 'pg_collection', pg_collection)": "name-taken",
    "class A(nemo.MegatronModel):\n  def f(self): return READ": "foreign-base",
    "def g(): return READ\nsetattr(other, 'g', g)": "fixed-signature",
    "import other\ndef f(**options): return other.g(READ, **options)": "forwarded-kwargs",
    "def f(**options): return mpu.get_data_parallel_group(**options)": "arguments",
    AUTOGRAD + "(grad,) + (None,)": "autograd",
    AUTOGRAD + "tuple(grads)": "autograd",
    f"{CORE} tensor_parallel as t\ndef f(x): t.RowParallelLinear(is_expert=x)": "arguments",
    f"{CORE} optimizer as o\ndef f(): o.get_megatron_optimizer(1, 2, 3, True)": "gloo-groups",
    f"{SCHEDULE}def f(models): choose()(model=models[0])": "schedule",
    f"{SCHEDULE}def f():\n  run = choose()\n  model = build()\n  run(model=model)": "schedule",
    "def f(n):\n  for i in range(n):\n    n = mpu.is_pipeline_last_stage(False, i)": "virtual-stage",
}


@pytest.mark.parametrize("source", RARE)
def test_a_rare_form_is_left_with_its_reason(tmp_path, source):
    write(tmp_path, MPU + source.replace("READ", READ))
    before, release = contents(tmp_path), "--megatron-version=<0.21"
    assert findings(tmp_path, release)[-1]["reason"] == RARE[source]
    fix(tmp_path, release)
    assert contents(tmp_path) == before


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
    fix(tmp_path, "--unsafe-fixes")
    assert (tmp_path / "m.py").read_text().count("import resolve_process_groups") == 1


def test_a_kept_accessor_is_not_counted_as_fixed_and_an_assumption_later_removes_it(tmp_path):
    source = f"{MPU}\n\ndef f():\n    return mpu.get_context_parallel_rank()\n"
    write(tmp_path, {"twice/m.py": source, "once/m.py": source})
    out = fix(tmp_path / "twice").out
    assert out.endswith("Fixed 0 reads in 1 file; 1 kept; 0 left.\n")
    assert "`--assume grid-initialized` would fix 1 more" in out
    for folder in ("twice", "once"):
        write(
            tmp_path / folder,
            {"pyproject.toml": "[tool.pgcollection]\nassume = ['grid-initialized']"},
        )
        fix(tmp_path / folder)
    assert contents(tmp_path / "twice") == contents(tmp_path / "once")
    assert b"mpu." not in contents(tmp_path / "once")["m.py"]


def test_a_subclass_that_skips_its_megatron_base_does_not_use_its_collection(tmp_path):
    source = f"""
        {MPU}
        from megatron.core.transformer import TransformerLayer
        class A(TransformerLayer):
            def __init__(self, config): super(TransformerLayer, self).__init__(config)
            def f(self): return {READ}
    """
    write(tmp_path, source)
    assert fix(tmp_path).status == 0
    assert b"self.pg_collection" not in contents(tmp_path)["m.py"]


@pytest.mark.parametrize(
    ("init", "is_base_left"),
    [
        ("pass", True),
        ("def __init__(self, **options): super().__init__(**options)", True),
        ("def __init__(self): super().__init__(1)", False),
    ],
)
def test_a_subclass_that_is_left_inherits_no_way_to_take_a_collection(tmp_path, init, is_base_left):
    source = f"""
        {MPU}
        class Base:
            def __init__(self, x): self.group = {READ}
        class A(Base):
            {init}
            def gloo(self): return mpu.get_data_parallel_group_gloo()
    """
    write(tmp_path, source)
    result = fix(tmp_path)
    assert (b"pg_collection" not in contents(tmp_path)["m.py"]) == is_base_left
    assert ("start at m.py:7: no field holds this" in result.out) == is_base_left


def test_a_subclass_in_a_test_holds_back_no_base(tmp_path):
    base = f"{MPU}class Base:\n  def __init__(self): self.group = {READ}"
    fake = f"{MPU}from m import Base\nclass Fake(Base):\n  def f(self): return {READ}"
    write(tmp_path, {"m.py": base, "test_m.py": fake})
    fix(tmp_path)
    assert b"pg_collection.mp" in contents(tmp_path)["m.py"]


def test_no_assumption_moves_a_read_out_of_the_try_that_expects_no_grid(tmp_path):
    source = f"""
        {MPU}
        def f():
            try:
                group = {READ}
            except AssertionError:
                return None
            return group, {READ}
    """
    write(tmp_path, source)
    fix(tmp_path, "--unsafe-fixes")
    text = contents(tmp_path)["m.py"].decode()
    assert text.index("try:") < text.index(READ) < text.index("resolve_process_groups(")


def test_a_caller_of_a_function_that_is_left_is_left(tmp_path):
    write(
        tmp_path,
        f"{MPU}def g(): return mpu.is_pipeline_last_stage(False, 1)\ndef f(): return g(), {READ}",
    )
    assert [item["reason"] for item in findings(tmp_path)] == ["virtual-stage", "other-read"]


@pytest.mark.parametrize(
    "source",
    [
        f"def get_pg_collection(model): pass\ndef f(megatron_model): return {READ}",
        f"class A:\n  def g(self): return self.config._pg_collection\n  def f(self): return {READ}",
    ],
)
def test_code_that_can_reach_a_collection_gains_no_second_one(tmp_path, source):
    write(tmp_path, f"{MPU}{source}\n")
    assert [item["reason"] for item in findings(tmp_path)] == ["has-another-source"]


def test_a_function_is_migrated_whole_or_not_at_all(tmp_path):
    write(tmp_path, f"{MPU}def f(): return {READ}, mpu.is_pipeline_last_stage(False, 1)\n")
    before = contents(tmp_path)
    assert [item["reason"] for item in findings(tmp_path)] == ["other-read", "virtual-stage"]
    assert (fix(tmp_path).status, contents(tmp_path)) == (1, before)


@pytest.mark.parametrize(
    "source",
    [
        f"def install(layer):\n  def forward(x): return {READ}\n  layer.forward = forward",
        f"def forward(self): return {READ}",
        f"def forward(model): return {READ}\ndef bind(model): return forward.__get__(model)",
    ],
)
def test_a_patch_gains_no_argument_since_nobody_could_pass_one(tmp_path, source):
    write(tmp_path, f"{MPU}{source}\n")
    assert [item["reason"] for item in findings(tmp_path)] == ["fixed-signature"]


@pytest.mark.parametrize(
    "words",
    ["expert", "locals()", "pg_collection = ProcessGroupCollection()", "yield", "tp_group or"],
)
def test_comments_and_strings_steer_nothing(tmp_path, words):
    source = f"""
        {MPU}
        class A:
            def f(self, tp_group):
                "WORDS"
                rank = mpu.get_tensor_model_parallel_rank()  # WORDS
                return {READ}  # WORDS self.__dict__ initialize_model_parallel() torch.compile(f)
    """
    write(tmp_path, {"a.py": source.replace("WORDS", "x"), "b.py": source.replace("WORDS", words)})
    fix(tmp_path)
    plain, worded = (data.decode() for data in contents(tmp_path).values())
    assert "pg_collection.tp.rank()" in plain
    assert worded.replace(f'"{words}"', '"x"').replace(f"# {words}", "# x") == plain


STUB = "import sys, types\nfor name in ('megatron', 'megatron.core'):\n    sys.modules[name] = types.ModuleType(name)\n"


@pytest.mark.parametrize(
    ("imports", "body", "prelude"),
    [
        ("", MPU, "import sys\nsys.modules['megatron'] = None\n"),
        (MPU, "pass\n", f"{STUB}sys.modules['megatron.core'].mpu = None\n"),
    ],
    ids=["lazy", "stubbed"],
)
def test_a_module_imports_as_before_without_the_real_megatron(tmp_path, imports, body, prelude):
    write(tmp_path, f"{imports}def f(x: int):\n    {body}    return mpu.is_pipeline_last_stage()\n")
    assert fix(tmp_path).status == 0
    subprocess.run([sys.executable, "-B", "-c", f"{prelude}import m"], cwd=tmp_path, check=True)


def test_a_new_import_precedes_a_read_on_the_line_of_the_old_one(tmp_path):
    write(tmp_path, f"def f():\n    {MPU.strip()}; return {READ}\n")
    fix(tmp_path)
    text = (tmp_path / "m.py").read_text()
    assert text.index("import resolve_process_groups") < text.index("resolve_process_groups(")


def test_an_ignored_read_is_not_rewritten(tmp_path):
    write(tmp_path, f"{MPU}def f():\n    return {READ}  # pgcollection: ignore[PG001]\n")
    before = contents(tmp_path)
    assert (fix(tmp_path).status, contents(tmp_path)) == (0, before)


def test_calls_that_get_no_collection_are_listed_at_their_new_lines(tmp_path):
    write(tmp_path, f"{MPU}def f():\n    return {READ}\nf()\nf()\n")
    assert run(tmp_path, "fix", "--diff").err.startswith("m.py:4:1: ")
    lines = fix(tmp_path).out.splitlines()
    assert lines[0].startswith("m.py:6:1: PG010 `f` gets no collection, here and in 1 more place")
    assert run(tmp_path, "fix").out.splitlines()[:2] == lines[:2]


@pytest.mark.parametrize(
    "fallback",
    [
        'resolve_process_groups(pg_collection, owner="f", required=["dp"])',
        'pg_collection or ProcessGroupCollection.use_mpu_process_groups(["dp"])',
    ],
)
def test_a_fallback_is_asked_only_for_the_fields_that_it_lists(tmp_path, fallback):
    """From 0.19 the accessor equals `dp_gtp_remat`, which a fallback for `dp` does not hold."""
    source = f"""
        {MPU}
        from megatron.core.process_groups_config import ProcessGroupCollection
        from pgcollection import resolve_process_groups
        def f(*, pg_collection=None):
            pg_collection = {fallback}
            return pg_collection.dp, mpu.get_data_parallel_group()
    """
    write(tmp_path, source)
    found = findings(tmp_path, "--megatron-version=0.21")
    assert [item["reason"] for item in found if not item["guarded"]] == ["fallback-lacks-it"]
    assert fix(tmp_path, "--megatron-version=<0.19").status == 0

"""What `check` takes for a read. Lines marked `# read` or `# guarded` are the only findings."""

import re
import textwrap

import pytest

from tests.migrate.projects import MPU, contents, findings, write

pytestmark = pytest.mark.any_release

GET = "get_tensor_model_parallel_group"
FORMS = {
    "imports": """
        import megatron.core.parallel_state
        import megatron.core as mcore
        import megatron.core.parallel_state as ps
        from megatron import core
        from megatron.core import mpu, parallel_state as state
        from megatron.core.parallel_state import GET as renamed, get_model_parallel_group
        megatron.core.parallel_state.GET()  # read
        mcore.mpu.GET()  # read
        ps.GET()  # read
        core.parallel_state.GET()  # read
        mpu.GET()  # read
        state.is_pipeline_first_stage()  # read
        renamed()  # read
        (mpu
            .GET())  # read
    """,
    "star": """
        from megatron.core.parallel_state import *
        GET()  # read
        def get_model_parallel_group(): pass
        get_model_parallel_group()
    """,
    "star of a module that imports accessors by name": """
        from megatron.core.tensor_parallel.layers import *
        GET()  # read
        is_pipeline_last_stage()  # read
        parallel_state.GET()  # read
    """,
    "late and optional imports": """
        try:
            from megatron.core import mpu
        except ImportError:
            mpu = None
        def f():
            from megatron.core import parallel_state
            return parallel_state.GET()  # read
        def g(parallel_state):
            parallel_state.GET()
            return mpu.GET()  # read
        def load():
            global late
            from megatron.core import parallel_state as late
        def h():
            return late.GET()  # read
    """,
    "module in a variable": """
        import importlib, sys
        from megatron.core import mpu
        ps = mpu
        ps.GET()  # read
        importlib.import_module("megatron.core.parallel_state").GET()  # read
        __import__("megatron.core.parallel_state", fromlist=["_"]).GET()  # read
        __import__("megatron.core.parallel_state").core.parallel_state.GET()  # read
        sys.modules["megatron.core.parallel_state"].GET()  # read
        def lazy():
            return mpu
        lazy().GET()  # read
        def f(state=mpu):
            return state.GET()  # read
        class A:
            def __init__(self):
                self.state = mpu
            def f(self):
                return self.state.GET()  # read
        class B(A):
            def g(self, x):
                state = mpu if x else other()
                getattr(importlib.import_module("megatron.core"), "mpu").GET()  # read
                state.GET()  # read
                return self.state.GET()  # read
    """,
    "values, getattr and private globals": """
        from megatron.core import mpu
        from megatron.core.parallel_state import _DATA_PARALLEL_GROUP
        def f(name):
            register(mpu.GET)  # read
            getter = mpu.GET  # read
            getter()
            getattr(mpu, "GET")()  # read
            getattr(mpu, name)  # read
            configure(mpu=mpu)  # read
            hasattr(mpu, "GET"), inspect.signature(mpu.GET)
            getattr(mpu, "initialize_model_parallel")
            group = mpu._TENSOR_MODEL_PARALLEL_GROUP  # read
            mpu._TENSOR_MODEL_PARALLEL_GROUP = group  # read
            mpu.get_pipeline_model_parallel_split_rank()  # read
            return _DATA_PARALLEL_GROUP  # read
    """,
    "the shim and the helper": """
        from megatron.core.process_groups_config import ProcessGroupCollection as Groups
        from pgcollection import resolve_process_groups
        class Other:
            @classmethod
            def use_mpu_process_groups(cls): pass
        Groups.use_mpu_process_groups()  # read
        Other.use_mpu_process_groups()
        unknown().use_mpu_process_groups()  # read
        resolve_process_groups(None, owner="m", required=["tp"])  # guarded
    """,
    "not reads": '''
        from megatron.core import mpu
        from vllm.distributed import parallel_state
        from megatron.core.inference.communication_utils import is_pipeline_first_stage
        """mpu.GET()"""  # mpu.GET()
        parallel_state.GET()
        is_pipeline_first_stage(group)
        mpu.initialize_model_parallel(2), mpu.is_initialized(), mpu.get_global_memory_buffer()
        [mpu.GET() for mpu in others]
        lambda mpu: mpu.GET()
        def f():
            with other() as mpu:
                mpu.GET()
        def g():
            if (mpu := other()):
                mpu.GET()
        class A:
            mpu = other()
            mpu.GET()
            def GET(self):
                self.GET()
        mpu = other()
        mpu.GET()
    ''',
    "class scope is not enclosing": """
        from megatron.core import mpu
        class A:
            mpu = other()
            def f(self, mpu=mpu):
                pass
            def g(self):
                return mpu.GET()  # read
        def h(mpu=mpu.GET()):  # read
            return mpu.GET()
    """,
    "guards": """
        from megatron.core import mpu
        def f(tp_group=None, pg_collection=None, g=None, x=None, **kwargs):
            a = tp_group or mpu.GET()  # guarded
            a = tp_group if tp_group is not None else mpu.GET()  # guarded
            a = mpu.GET() if not tp_group else tp_group  # guarded
            a = mpu.GET() or tp_group  # read
            a = kwargs.get("tp_group", mpu.GET())  # read
            if g is None:
                g = mpu.GET()  # guarded
            if x is None:
                a = mpu.GET()  # read
            a = x or mpu.GET()  # guarded
            if (group := kwargs.get("x")) is None:
                a = mpu.GET()  # guarded
            if tp_group is None or x:
                a = mpu.GET()  # read
            if x and tp_group is None:
                a = mpu.GET()  # guarded
            if pg_collection is None or pg_collection.tp is None:
                a = mpu.GET()  # guarded
            if not hasattr(pg_collection, "tp"):
                a = mpu.GET()  # guarded
            if tp_group is not None:
                return mpu.GET()  # read
            return mpu.GET()  # guarded
        def g(is_expert_group, own_group: bool, tp_group=False):
            a = None if is_expert_group else mpu.GET()  # read
            a = None if own_group else mpu.GET()  # read
            a = None if tp_group else mpu.GET()  # read
        GROUP = None
        def h(tp_group):
            a = GROUP or mpu.GET()  # read
            if tp_group is None:
                pass
            else:
                return
            return mpu.GET()  # guarded
        class Cache:
            def __init__(self):
                self.group = None
            def f(self):
                if self.group is None:
                    self.group = mpu.GET()  # read
    """,
    "comments that silence": """
        from megatron.core import mpu
        mpu.GET()  # pgcollection: ignore
        mpu.GET()  # noqa # pgcollection: ignore[PG002, PG001]
        mpu.GET()  # pgcollection: ignore[PG002]  # read
        mpu.GET(), "# pgcollection: ignore"  # read
    """,
    "re-exports": {
        "pkg/__init__.py": "from .state import *",
        "pkg/state.py": """
            from megatron.core import parallel_state as ps
            from megatron.core.parallel_state import GET as tp_group, get_model_parallel_group
            def get_data_parallel_group(): pass
            def __getattr__(name):
                return getattr(ps, name)  # read
        """,
        "pkg/sub/user.py": """
            from .. import state, get_model_parallel_group
            from ..state import ps
            state.GET()  # read
            state.get_data_parallel_group()
            ps.get_data_parallel_group()  # read
            get_model_parallel_group()  # read
        """,
        "script.py": "from pkg.state import tp_group\ntp_group()  # read",
    },
    "a project's unrelated parallel_state": {
        "pkg/__init__.py": "",
        "pkg/parallel_state.py": "def GET(): pass",
        "pkg/m.py": "from . import parallel_state\nparallel_state.GET()",
    },
    "relative imports within Megatron": {
        "megatron/core/__init__.py": "",
        "megatron/core/parallel_state.py": "def GET(): pass\nGET()",
        "megatron/core/layers/m.py": """
            from .. import mpu
            from ..parallel_state import GET
            mpu.GET()  # read
            GET()  # read
        """,
    },
    "cycles": {
        "a.py": "from b import mpu\nfrom b import *\nclass A(A): pass\nmpu.GET()\nA.GET()",
        "b.py": "from a import mpu\nfrom a import *\nx = y\ny = x\nx.GET()",
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(tmp_path, name):
    files = FORMS[name] if isinstance(FORMS[name], dict) else {"m.py": FORMS[name]}
    write(tmp_path, {path: textwrap.dedent(t).replace("GET", GET) for path, t in files.items()})
    expected = [
        (path, number, mark[1] == "guarded")
        for path, data in contents(tmp_path).items()
        for number, line in enumerate(data.decode().splitlines(), 1)
        if (mark := re.search("# (read|guarded)$", line))
    ]
    found = [(item["path"], item["line"], item["guarded"]) for item in findings(tmp_path)]
    assert sorted(found) == sorted(expected)


def test_packages_under_two_src_folders_see_each_other(tmp_path):
    state = f"from megatron.core.parallel_state import {GET} as tp"
    user = "from base.state import tp\ntp()"
    write(
        tmp_path,
        {"a/src/base/state.py": state, "b/src/app/__init__.py": user, "pyproject.toml": ""},
    )
    for path in (".", "b"):
        assert [item["path"] for item in findings(tmp_path, path)] == ["b/src/app/__init__.py"]


def test_one_named_file_sees_its_packages_re_exports(tmp_path):
    state = f"from megatron.core.parallel_state import {GET} as tp"
    write(tmp_path, {"p/__init__.py": "", "p/s.py": state, "p/m.py": "from p.s import tp\ntp()"})
    assert [item["accessor"] for item in findings(tmp_path, "p/m.py")] == [GET]


@pytest.mark.parametrize(
    ("expression", "code", "field", "fixable"),
    [
        (f"mpu.{GET}()", "PG001", "tp", True),
        ("mpu.get_data_parallel_group(True, with_gtp_remat=False)", "PG001", "dp_cp", True),
        ("mpu.get_data_parallel_group(True, True)", "PG001", "dp_gtp_remat", False),
        ("mpu.get_pipeline_model_parallel_rank()", "PG002", "pp", True),
        ("mpu.is_pipeline_last_stage(ignore_virtual=False)", "PG003", "pp", False),
        ("mpu._MODEL_PARALLEL_GROUP", "PG005", "mp", False),
        (f"mpu.{GET}", "PG006", "tp", False),
        ("mpu.get_data_parallel_group_gloo()", "PG007", None, False),
    ],
)
def test_codes_and_fields(tmp_path, expression, code, field, fixable):
    write(tmp_path, f"{MPU}def f():\n    return 'é', {expression}\n")
    [item] = findings(tmp_path, "--megatron-version=0.21")
    assert (item["code"], item["field"], item["fixable"]) == (code, field, fixable)
    assert (item["line"], item["column"], item["scope"]) == (3, 21, "f")
